"""The array API namespace of a traced array, and einops and opt_einsum inside a fused function."""

import subprocess
import sys

import numpy as np
import opt_einsum
import pytest

import fusec
from fusec.frontend.tracing.operations.numpy.routines.left_out import reason_against
from tests.kits.eager_cases import lines
from tests.kits.eager_kit import differences, unused_names
from tests.kits.interpreted import Interpreted, as_numpy, assert_same, data

_UNARY = """
abs acos acosh asin asinh atan atanh ceil conj cos cosh exp expm1 floor isfinite isinf isnan log log1p log2 log10
negative positive real reciprocal round sign signbit sin sinh square sqrt tan tanh trunc
matrix_transpose flip argmax argmin count_nonzero max mean min prod std sum var diff unstack zeros_like ones_like tril
"""
_BINARY = """
add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp maximum minimum
multiply nextafter not_equal pow remainder subtract matmul vecdot tensordot broadcast_arrays
"""
STANDARD = [
    *(f"xp.{name}(x)" for name in _UNARY.split()),
    *(f"xp.{name}(x, y)" for name in _BINARY.split()),
    *(f"xp.logical_{name}(x > 0, y > 0)" for name in ("and", "or", "xor")),
    *(f"xp.bitwise_{name}(xp.astype(x, xp.int32), 1)" for name in ("and", "or", "xor", "left_shift", "right_shift")),
    *lines("""
xp.isin(xp.astype(x, xp.int8), xp.arange(2, dtype=xp.int8))
xp.bitwise_invert(x > 0); xp.logical_not(x > 0); xp.imag(x * 1j); xp.clip(x, min=-1); xp.where(x > 0, x, 0.5)
xp.all(x > 0, axis=0); xp.any(x > 0, axis=(0, 1), keepdims=True); xp.sum(x, axis=1, dtype=xp.float64)
xp.std(x, axis=0, correction=1); xp.cumulative_sum(x, axis=1, include_initial=True); xp.cumulative_prod(x[0, :])
xp.concat([x, y], axis=None); xp.stack([x, y], axis=-1); xp.expand_dims(x, axis=1); xp.squeeze(x[:1, :], axis=0)
xp.moveaxis(x, 0, 1); xp.permute_dims(x, (1, 0)); xp.repeat(x, 2, axis=0); xp.reshape(x, (-1,), copy=True)
xp.roll(x, 1, axis=0); xp.tile(x, (2,)); xp.triu(x, k=1); xp.broadcast_to(x, xp.broadcast_shapes((2, 1, 1), x.shape))
xp.take_along_axis(x, xp.argmax(y, axis=1, keepdims=True), axis=1)
xp.take(x, xp.asarray([2, 0]), axis=1); xp.searchsorted(xp.arange(3, dtype=x.dtype), x, side="right")
xp.meshgrid(x[0, :], y[1, :], indexing="ij"); xp.asarray(x, dtype=xp.float64, copy=True); x.mT @ y.T
xp.from_dlpack(x)
x + xp.zeros((3,), dtype=x.dtype, device=x.device); x * xp.ones(3, dtype=xp.float64); xp.empty((2,)).ndim * x
x @ xp.eye(3, 2, k=1, dtype=x.dtype); xp.full((3,), 0.1, dtype=xp.float64) * x; xp.full_like(x, xp.pi, dtype=xp.float64)
xp.empty_like(x).ndim * x; x * xp.linspace(0, 1, 3, endpoint=False, dtype=x.dtype); x * xp.asarray(2.5, dtype=x.dtype)
xp.astype(x, xp.result_type(x, xp.float64)); x * float(xp.finfo(x.dtype).eps); x * xp.iinfo(xp.int8).max
x * float(xp.can_cast(x.dtype, xp.float64)); x * float(xp.isdtype(x.dtype, "real floating")); x[:, xp.newaxis, :] * xp.e
xp.linalg.cross(x, y); xp.linalg.diagonal(x, offset=1); xp.linalg.matmul(x, y); xp.linalg.matrix_norm(x, ord=1)
xp.linalg.matrix_power(x, 3); xp.linalg.matrix_transpose(x); xp.linalg.outer(x[0, :], y[0, :]); xp.linalg.trace(x)
xp.linalg.tensordot(x, y, axes=1); xp.linalg.vecdot(x, y, axis=-2); xp.linalg.vector_norm(x, axis=0, ord=xp.inf)
"""),
]
NEWEST_REVIEWED = "2025.12"


def in_namespace(texts):
    return eval(f"lambda x, y: (lambda xp: [{', '.join(texts)}])(x.__array_namespace__())")


def placed(library, *arrays):
    return arrays if library == "numpy" else [*map(pytest.importorskip("torch").from_numpy, arrays)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.skipif(not hasattr(np, "unstack"), reason="NumPy 2.0 has an older standard")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_namespace_gives_what_the_strict_one_does(library):
    strict = pytest.importorskip("array_api_strict")
    function, operands = in_namespace(STANDARD), (data(3, 3, dtype="f4") / 2, data(3, 3, dtype="f4", seed=1))

    def plain(value):
        return [*map(plain, value)] if isinstance(value, list | tuple) else np.from_dlpack(value)

    wanted = plain(function(*map(strict.asarray, operands)))
    results = zip(STANDARD, Interpreted(function)(*placed(library, *operands)), wanted, strict=True)
    assert not {text: fault for text, got, want in results if (fault := differences(got, want, scale=1.0))}


def test_every_function_of_the_standard_has_a_case_or_a_reason():
    strict = pytest.importorskip("array_api_strict")
    names = [name for name in strict.__all__ if callable(getattr(strict, name)) and "strict" not in name.lower()]
    names += [f"linalg.{name}" for name in strict.linalg.__all__]
    untested = unused_names(STANDARD, [name.replace(".", "_") for name in names if reason_against(name) is None])
    untested -= {"Device", "__array_namespace_info__"}  # they take no array
    if untested and strict.__array_api_version__ > NEWEST_REVIEWED:
        pytest.skip(f"this standard has new names: {', '.join(sorted(untested))}")
    assert not untested


def test_the_namespace_of_tensors_has_their_dtypes():
    torch = pytest.importorskip("torch")
    function = in_namespace(["xp.ones(2)", "xp.arange(2)", "xp.asarray([1j])", "x * (x.dtype == xp.float64)"])
    x = torch.ones(2, dtype=torch.float64)
    assert not differences(Interpreted(function)(x, x), [torch.ones(2), torch.arange(2), torch.tensor([1j]), x])
    with pytest.raises(fusec.FusecError, match="it sorts"):
        Interpreted(in_namespace(["xp.sort(x)"]))(x, x)


def test_einops_takes_arrays_and_tensors_in_one_process():
    einops = pytest.importorskip("einops")
    rearrange = einops.rearrange

    def function(x, heads):
        packed, shapes = einops.pack([x, x[:, 0], x[..., None]], "b *")
        return (
            rearrange(x, "b n (h d) -> (b h) d n", h=heads),
            rearrange([x, x * 2], "k b n c -> b (k n) c"),
            *(einops.reduce(x, "b n (h d) -> h b", how, h=2) for how in ("sum", "mean", "max", "prod")),
            einops.repeat(x, "b n c -> b (n r) c k", r=2, k=3),
            einops.einsum(x, x, "b row c, b column c -> row column"),
            x * einops.parse_shape(x, "b _ c")["c"],
            *einops.unpack(packed * 2, shapes, "b *"),
        )

    for library, heads in [("numpy", 2), ("torch", 2), ("numpy", 4)]:
        (x,) = placed(library, data(2, 3, 4))
        assert not differences(Interpreted(function)(x, heads), function(x, heads))


def test_einops_may_first_be_imported_inside_the_function():
    pytest.importorskip("einops")
    program = """
import numpy as np
from tests.kits.interpreted import Interpreted
def function(x):
    from einops import rearrange
    return rearrange(x, "a b -> (b a)")
x = np.arange(6).reshape(2, 3)
assert Interpreted(function)(x).tolist() == function(x).tolist() == [0, 3, 1, 4, 2, 5]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_opt_einsum(library):
    a, b = placed(library, data(3, 4), data(4, 4))
    expression = opt_einsum.contract_expression("ij,jk,kl->li", a.shape, b.shape, b.shape)
    with_constant = opt_einsum.contract_expression("ij,jk,kl->il", a.shape, b, b, constants=[1, 2])

    def function(a, b):
        own = opt_einsum.contract_expression("ij,jj->i", a.shape, b, constants=[1])
        contracted = opt_einsum.contract("ij,jk,lk->il", a, b, a, optimize="optimal")
        return expression(a, b, b), own(a), contracted, opt_einsum.contract(a, [0, 1], b, [1, 1], [0])

    assert_same(Interpreted(function)(a, b), function(a, b))
    assert_same(Interpreted(lambda a: with_constant(a))(a), as_numpy(with_constant(a)))


def test_opt_einsum_follows_autocast():
    torch = pytest.importorskip("torch")
    expression, a = opt_einsum.contract_expression("ij,jk", (3, 3), (3, 3)), torch.from_numpy(data(3, 3, dtype="f4"))
    with torch.autocast("cpu"):
        got, want = fusec.fuse(lambda a: expression(a, a))(a), expression(a, a)
    torch.testing.assert_close(got, want)
