"""NumPy's ufuncs, with its promotion, in terms of the IR's operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend import activations
from fusec.frontend.casting import as_dtype, convert, for_kinds, is_scalar, promote_weakly, scalar_dtype, widened
from fusec.frontend.operands import Operand
from fusec.frontend.tracing.creation import array_of, operand_of
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, TracedScalar, is_traced_scalar, pinned
from fusec.ir import operators
from fusec.ir.dtypes import DType, promote
from fusec.ir.expr import Const, Expr, apply, cast, has_more_nodes, product

_MAX_INLINE_NODES = 32


def _like(value: float, x: Expr) -> Expr:
    return Const(value, x.dtype)


def _truth(x: Expr) -> Expr:
    return x if x.dtype is DType.BOOL else apply("not_equal", x, _like(0, x))


def _on_parts(test: Callable[[Expr], Expr], join: str) -> Callable[[Expr], Expr]:
    def tested(x: Expr) -> Expr:
        if x.dtype.kind == "c":
            return apply(join, test(apply("real", x)), test(apply("imag", x)))
        return test(x if x.dtype.kind == "f" else cast(x, DType.FLOAT32))

    return tested


def _sign(x: Expr) -> Expr:
    if x.dtype.kind == "c":
        return apply("select", _truth(x), apply("divide", x, cast(apply("absolute", x), x.dtype)), x)
    negative = x if x.dtype.kind == "u" else apply("select", apply("less", x, _like(0, x)), _like(-1, x), x)
    return apply("select", apply("less", _like(0, x), x), _like(1, x), negative)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    # Equal infinities would give NaN for a difference.
    gap = apply("select", apply("equal", x, y), _like(0, x), apply("absolute", apply("subtract", x, y)))
    return apply("add", apply("maximum", x, y), apply("log1p", apply("exp", apply("negative", gap))))


def _reciprocal(x: Expr) -> Expr:
    if x.dtype.kind not in "fc":
        raise FusecTypeError(f"reciprocal of {x.dtype} cannot be traced: write 1 / x")
    return apply("divide", _like(1, x), x)


_PRIMITIVES = {*operators.PREDICATES, *operators.ARITHMETIC, *operators.BITWISE, *operators.FLOATING} - {"fma"}

FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, name) for name in _PRIMITIVES},
    **{name: for_kinds("fc", name, lambda x: x) for name in ("floor", "ceil", "trunc")},
    "fmin": for_kinds("fc", "fmin", partial(apply, "minimum")),
    "fmax": for_kinds("fc", "fmax", partial(apply, "maximum")),
    "positive": lambda x: x,
    "conjugate": for_kinds("c", "conjugate", lambda x: x),
    "fabs": partial(apply, "absolute"),
    "float_power": partial(apply, "power"),
    "square": lambda x: product([x, x]),
    "reciprocal": _reciprocal,
    "sign": _sign,
    "greater": lambda x, y: apply("less", y, x),
    "greater_equal": lambda x, y: apply("less_equal", y, x),
    "logical_and": lambda x, y: apply("multiply", _truth(x), _truth(y)),
    "logical_or": lambda x, y: apply("add", _truth(x), _truth(y)),
    "logical_xor": lambda x, y: apply("not_equal", _truth(x), _truth(y)),
    "logical_not": lambda x: apply("equal", x, _like(0, x)),
    "isnan": _on_parts(lambda x: apply("not_equal", x, x), "add"),
    "isinf": _on_parts(lambda x: apply("equal", apply("absolute", x), _like(math.inf, x)), "add"),
    "isfinite": _on_parts(lambda x: apply("less", apply("absolute", x), _like(math.inf, x)), "multiply"),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: product([x, _like(math.pi / 180, x)])),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: product([x, _like(180 / math.pi, x)])),
    "heaviside": lambda x, y: apply("select", _truth(x), apply("maximum", _sign(x), _like(0, x)), y),
    "logaddexp": _logaddexp,
    "expit": activations.sigmoid,
}

_ON_COMPLEX = {
    *("add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "conjugate", "square", "reciprocal"),
    *("power", "float_power", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rint", "sign"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "equal", "not_equal"),
    *("isnan", "isinf", "isfinite", "logical_and", "logical_or", "logical_xor", "logical_not"),
}
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def _weak_type(value: Any) -> type | None:
    """int, float or complex for a Python number, whose size does not count in promotion."""
    kind = type(value.value if is_traced_scalar(value) else value)
    return kind if kind in (int, float, complex) else None


def _prepared(values: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
    """Operands, other than the Python numbers, which have no dtype yet; and the dtype or weak type of each."""
    prepared = [value if _weak_type(value) else operand_of(value) for value in values]
    return prepared, tuple(_weak_type(each) or each.dtype for each in prepared)


def _in_dtype(value: Any, dtype: DType) -> Operand:
    if isinstance(value, Operand):
        return value
    # A narrow integer type may not hold the next call's value.
    is_narrow = dtype.kind in "iu" and dtype is not DType.INT64
    if is_traced_scalar(value) and not is_narrow:
        return Operand(value.expr())
    return Operand(recording().number(pinned(value), dtype))


@lru_cache(maxsize=1024)
def _signature(ufunc: np.ufunc, name: str, types: tuple[Any, ...]) -> tuple[DType, ...]:
    """The dtypes that NumPy converts the arguments to, and the result's."""
    halves = {each for each in types if isinstance(each, DType) and each.is_half}
    half = promote(*halves) if halves else DType.FLOAT16
    stand_ins = {DType.BFLOAT16: DType.FLOAT16} if half.is_half else dict.fromkeys(halves, half)
    given = [stand_ins.get(each, each).numpy if isinstance(each, DType) else each for each in types]
    spelled = " and ".join(getattr(each, "__name__", str(each)) for each in types)
    try:
        dtypes = [as_dtype(each) for each in ufunc.resolve_dtypes((*given, None))]
    except TypeError:
        raise FusecTypeError(f"{name} is not defined for {spelled}") from None
    if name not in _ON_COMPLEX and any(dtype.kind == "c" for dtype in dtypes):
        raise FusecTypeError(f"{name} of {spelled} cannot be traced: use the real and imaginary parts")
    if name == "nextafter" and dtypes[-1] is DType.FLOAT16:
        raise FusecTypeError("nextafter of halves cannot be traced, since they are computed as float32")
    return tuple(half if dtype is DType.FLOAT16 else dtype for dtype in dtypes)


def _plan(name: str, values: Sequence[Any], ufunc: np.ufunc | None) -> tuple[list[Operand], Callable[..., Expr]]:
    """The operands of a ufunc, and its element in terms of theirs."""
    # The special functions promote as exp does, unless SciPy's own ufunc is the caller.
    ufunc = ufunc or getattr(np, name if isinstance(getattr(np, name, None), np.ufunc) else "exp")
    if len(values) != ufunc.nin:
        raise FusecTypeError(f"{name} takes {ufunc.nin} operand(s), not {len(values)}")
    prepared, types = _prepared(values)
    *dtypes, result = _signature(ufunc, name, types)
    formula = FORMULAS[name]
    if name in _COMPARISONS and int in types and dtypes[0].kind in "iu":  # the number need not fit the array's dtype
        dtypes = [DType.INT64 if kind is int or kind is not DType.UINT64 else kind for kind in types]
    if name in _COMPARISONS and dtypes[0] is not dtypes[1]:
        formula = partial(_compare_mixed, formula)
    if name == "power" and is_scalar(values[1]) and (power := _small_power(values[1], result)):
        formula, prepared = power, prepared[:1]

    def element(*arguments: Expr) -> Expr:
        return convert(formula(*map(widened, arguments, dtypes)), result)

    return list(map(_in_dtype, prepared, dtypes)), element


def _compare_mixed(compare: Callable[..., Expr], *arguments: Expr) -> Expr:
    """An int64 with a uint64. A negative one settles it, and rounding cannot change that answer."""
    (signed,) = (each for each in arguments if each.dtype is DType.INT64)
    rounded, exact = (compare(*(cast(each, dtype) for each in arguments)) for dtype in (DType.FLOAT32, DType.UINT64))
    return apply("select", apply("less", signed, _like(0, signed)), rounded, exact)


def _small_power(exponent: Any, dtype: DType) -> Callable[[Expr], Expr] | None:
    if exponent in (1, 2, 3, 4):
        return lambda x: product([x] * int(exponent.real))
    if dtype.kind in "fc":
        roots: dict[float, Callable[[Expr], Expr]] = {0: partial(_like, 1), 0.5: FORMULAS["sqrt"]}
        if exponent in (-0.5, -1, -2) and (inverse := _small_power(-exponent, dtype)):
            return lambda x: _reciprocal(inverse(x))
        return roots.get(exponent)
    if exponent < 0:
        raise FusecValueError("integers cannot be raised to a negative integer power")
    return None


def _broadcast(operands: Sequence[Operand], element: Callable[..., Expr]) -> TracedArray:
    rank = max(len(operand.shape) for operand in operands)
    shape = [1] * rank
    for operand in operands:
        for axis, extent in enumerate(operand.shape, rank - len(operand.shape)):
            if shape[axis] == 1:
                shape[axis] = extent
            elif extent not in (1, shape[axis]):
                shapes = " and ".join(str(each.shape) for each in operands)
                raise FusecValueError(
                    f"shapes {shapes} do not broadcast: axis {axis - rank} is {shape[axis]} and {extent}"
                )
    value = recording().define(shape, lambda at: element(*(operand.broadcast_at(at, shape) for operand in operands)))
    return TracedArray.of(value)


def on_arrays(name: str, *values: Any, ufunc: np.ufunc | None = None) -> TracedArray:
    return _broadcast(*_plan(name, values, ufunc))


def on_numbers(name: str, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """`function` of numbers, some of them traced. Floating-point arithmetic is left to run time; all else pins."""
    result = function(*(each.value if is_traced_scalar(each) else each for each in values))
    # The type of a power depends on the values, unless it is a float to a known whole exponent.
    is_unsteady = name == "power" and not (isinstance(values[0], float) and type(values[1]) is int)
    if name not in FORMULAS or is_unsteady or not isinstance(result, float | complex | np.inexact):
        pinned(values)
        return result
    operands, element = _plan(name, values, function if isinstance(function, np.ufunc) else None)
    expr = convert(element(*(operand.element for operand in operands)), scalar_dtype(result))
    if has_more_nodes(expr, _MAX_INLINE_NODES):
        expr = recording().define((), lambda at: expr).element
    positions = frozenset().union(*(each.positions for each in values if is_traced_scalar(each)))
    return TracedScalar(result, positions, lambda: expr)


def where(condition: Any, x: Any, y: Any) -> TracedArray:
    prepared, types = _prepared([x, y])
    strong = [each for each in types if isinstance(each, DType)]
    dtype = promote(*strong) if strong else DType.BOOL
    for kind in set(types) - set(strong):
        dtype = promote_weakly(dtype, scalar_dtype(kind()))

    def element(chosen: Expr, *branches: Expr) -> Expr:
        truth = _truth(widened(chosen, chosen.dtype))
        return cast(apply("select", truth, *(widened(branch, dtype) for branch in branches)), dtype)

    return _broadcast([operand_of(condition), *(_in_dtype(each, dtype) for each in prepared)], element)


def relu(a: TracedArray) -> TracedArray:
    if (dtype := a.operand.dtype).kind == "c":
        raise FusecTypeError(f"relu is not defined for {dtype}")
    return _broadcast([a.operand], lambda x: cast(activations.relu(widened(x, dtype)), dtype))


def clip(a: Any, min: Any = None, max: Any = None) -> TracedArray:
    raised = on_arrays("positive", a) if min is None else on_arrays("maximum", a, min)
    return raised if max is None else on_arrays("minimum", raised, max)


def part(name: str, val: Any) -> TracedArray:
    """The real or the imaginary part, which NumPy gives as a view."""
    a = array_of(val)
    source = a.operand
    if source.dtype.kind == "c":
        return TracedArray.of(recording().define(a.shape, lambda at: apply(name, source.at(at))), a.buffer.memory)
    return a if name == "real" else TracedArray.of(Operand(recording().number(0, source.dtype), a.shape))


def join_parts(real: Any, imag: Any) -> TracedArray:
    parts = [operand_of(real), operand_of(imag)]
    dtype = promote(DType.FLOAT32, *(each.dtype for each in parts))
    return _broadcast(parts, lambda *values: apply("complex", *(convert(each, dtype) for each in values)))
