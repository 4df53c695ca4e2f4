"""Expressions in `x` and `y` that together use every operator that is traced, and all of NumPy's names."""

import re

import numpy as np
import scipy.special

from fusec.frontend.tracing.operations.formulas import FORMULAS


def lines(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


def _ufunc_call(name):
    module = "np" if isinstance(getattr(np, name, None), np.ufunc) else "special"
    ufunc = getattr(np if module == "np" else scipy.special, name)
    return f"{module}.{name}({'x, y' if ufunc.nin == 2 else 'x'})"


_BINARY_OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"]
OPERATORS = [
    *(f"x {symbol} y" for symbol in (*_BINARY_OPERATORS, "<", "<=", ">", ">=", "==", "!=")),
    *lines("-x; +x; ~x; abs(x); x ** 0; x ** 1; x ** 2; x ** 3; x ** 4; x ** 0.5; x ** -0.5; x ** -1; x ** -2.0"),
    *lines("x * 0.1; 100000 * x; x / 100000; 100000 / x; x // 100000; x + 300; x - -1; x < 300; x == 0.1; 2 ** x"),
]

IN_PLACE_OPERATORS = [
    f"operator.i{name}(copy.deepcopy(x), y)"
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
]

NUMPY_ELEMENTWISE = [
    *map(_ufunc_call, sorted(FORMULAS)),
    *OPERATORS,
    *lines("""
np.abs(x); np.conj(x); np.true_divide(x, y); np.mod(x, y); np.pow(x, y); np.atan2(x, y); np.asin(x); np.acos(x)
np.atan(x); np.asinh(x); np.acosh(x); np.atanh(x); np.real(x); np.imag(x); x.real; x.imag; np.angle(x)
x.conj(); x.conjugate(); np.round(x); x.round(1); np.around(x, -1); np.power(x, 0.5); np.add(x, y, dtype="f8")
np.where(x, x, y); np.where(x != 0, y, 2.5); np.where(x, 1, 2.0); np.multiply(x, 3, dtype="u8")
np.clip(x, y, 2); x.clip(y); np.clip(x, None, y); np.clip(x, -1, 1); np.clip(x, a_min=-300, a_max=300)
np.divide(x, y, out=np.ones(np.shape(x + y), "f4"), where=y != 0); np.multiply(x, 1, out=np.zeros(x.shape, "c8"))
x.astype("f4"); x.astype(bool); np.astype(x, "c16"); np.full_like(x, 2); np.full(2, x[..., None])
"""),
]

NUMPY_ARRAYS = lines("""
x.view(); x.astype("c16", order="C")[..., None].view("f8")
np.sum(x); x.sum(0); x.sum((0, -1), keepdims=True); x.sum(()); np.prod(x); x.prod(-1); x.sum(0, dtype="c16")
np.max(x); x.max(0); np.min(x, -1); x.min(keepdims=True); np.amax(x, 0); np.amin(x); np.any(x); x.any(0); np.all(x)
x.all(-1); np.mean(x); x.mean(0); x.mean(-1, "f8"); np.var(x); x.var(0, ddof=1); np.std(x, -1); x.std(ddof=3)
np.linalg.norm(x); np.linalg.norm(x, axis=0, keepdims=True); np.linalg.norm(x, 2, -1); np.trace(x); x.trace(1)
np.add.reduce(x); np.multiply.reduce(x, axis=-1); np.maximum.reduce(x); np.minimum.reduce(x, axis=None)
np.logical_or.reduce(x); np.logical_and.reduce(x); np.subtract.outer(x, y); np.sum(x, out=np.zeros((), "c16"))
x @ y; np.matmul(x, y); np.dot(x, y); x.dot(y); np.dot(x, 2.0); np.inner(x, y); np.outer(x, y); np.vdot(x, y)
np.vecdot(x, y); np.tensordot(x, y, 1); np.tensordot(x, y, 0); np.kron(x, y); np.linalg.multi_dot([x, y, x])
np.einsum("...i,...i", x, y); np.einsum("ij->j", x); np.einsum("ii->i", x); np.einsum("...,", x, 2.5)
np.einsum("...->...", x, dtype="c16"); np.einsum("i,i", x * 50, y * 50, out=np.zeros((), "c16"))
x.T; x.mT; np.transpose(x); x.transpose(); np.permute_dims(x, (1, 0)); np.matrix_transpose(x); x.swapaxes(0, -1)
np.swapaxes(x, 0, 0); np.moveaxis(x, 0, -1); np.expand_dims(x, 0); np.squeeze(x); x[None].squeeze(0); np.flip(x)
np.broadcast_to(x, (2, *x.shape)); np.diagonal(x); x.diagonal(1); np.diag(x); np.diag(x, -1); np.reshape(x, -1)
x.reshape(*x.shape, 1); np.ravel(x); x.ravel("F"); x[::2].ravel(); x.flatten(); np.split(x, [1, 2]); x[0]; x[...]
x[..., ::-1]; x[[0, -1]]; np.take(x, [0]); x.take([0], 0); np.tril(x); np.triu(x, 1); np.copy(x); x.copy()
np.concatenate([x, y]); np.concat([x, y], -1); np.stack([x, y], -1); np.array([x, y]); np.array(x); np.asarray(x)
np.asanyarray(x, "c16"); np.ascontiguousarray(x); np.asfortranarray(x); x.astype(x.dtype, copy=False)
x.T.astype(x.dtype, "C", copy=False); x.real; x.imag; x.conj(); +x; np.round(x)
np.zeros_like(x); np.ones_like(x, "f4"); np.empty_like(x).shape; x + np.zeros(1); x * np.ones((), "f2")
x * np.eye(1, dtype="i1"); x * np.identity(1); x * np.full((), 2); np.empty(2).ndim; ((t := x.copy()).fill(2), t)[1]
np.shape(x); np.ndim(x); np.size(x); x.size; x.itemsize; np.iscomplexobj(x); np.isrealobj(x)
np.ones(1, np.result_type(x, y, 1.0), device=x.device)
""")
NUMPY_ARRAYS += IN_PLACE_OPERATORS
if hasattr(np, "matvec"):
    NUMPY_ARRAYS += ["np.matvec(x, y)", "np.vecmat(x, y)"]

ALIAS = re.compile(
    r"np\.(a(sin|cos|tan)|abs\b|pow\b|mod|true_|conj\b)"
    r"|torch\.(arc|special\.(?!erfcx|i1)|less|greater|not_|absolute|negative|subtract|multiply|divide|true_|tensor\(\[6)"
)
"""Finds the cases that only give another name to a function that has a case."""

FINITE_ONLY = re.compile(r"int\(|long\(|ij,jk|multi_dot|i,j->i|linear_ramp|matrix_power|unsafe")
"""An integer from NaN is not defined, and whether infinities give NaN depends on the order of a sum's products."""
