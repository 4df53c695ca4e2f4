"""The elementwise steps, under NumPy's names, in terms of the IR's operators.

Each is written so that its special values are NumPy's and its derivatives are PyTorch's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend import activations
from fusec.frontend.casting import for_kinds
from fusec.ir import operators
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast, product

Formula = Callable[..., Expr]


def _like(value: float, x: Expr) -> Expr:
    return Const(value, x.dtype)


def truth(x: Expr) -> Expr:
    return x if x.dtype is DType.BOOL else apply("not_equal", x, _like(0, x))


def _on_parts(test: Callable[[Expr], Expr], join: str) -> Callable[[Expr], Expr]:
    def tested(x: Expr) -> Expr:
        if x.dtype.kind == "c":
            return apply(join, test(apply("real", x)), test(apply("imag", x)))
        return test(x if x.dtype.kind == "f" else cast(x, DType.FLOAT32))

    return tested


def _is_nan(x: Expr) -> Expr:
    return apply("not_equal", x, x)


def _sign(x: Expr) -> Expr:
    if x.dtype.kind == "c":
        return _direction(x)
    # What is neither positive nor negative gives 0 or NaN, and the floor gives those the slope 0.
    neither = apply("floor", apply("absolute", x)) if x.dtype.kind == "f" else x
    negative = x if x.dtype.kind in "bu" else apply("select", apply("less", x, _like(0, x)), _like(-1, x), neither)
    return apply("select", apply("less", _like(0, x), x), _like(1, x), negative)


def _direction(z: Expr) -> Expr:
    """The sign of a complex number, which is z over its modulus. One infinite part gives the direction of its axis."""
    modulus, parts = apply("absolute", z), [apply("real", z), apply("imag", z)]
    is_infinite = [FORMULAS["isinf"](part) for part in parts]
    is_on_axis = apply("not_equal", *is_infinite)
    divisor = apply("select", truth(modulus), modulus, _like(1, modulus))
    on_axis = [apply("select", flag, _sign(part), _like(0, part)) for part, flag in zip(parts, is_infinite)]
    quotients = [apply("divide", part, divisor) for part in parts]
    return apply("complex", *(apply("select", is_on_axis, *pair) for pair in zip(on_axis, quotients)))


def _logaddexp(x: Expr, y: Expr) -> Expr:
    """A formula for `logaddexp` that has no kink, so that its second derivative is right where x equals y."""
    is_less = apply("less", x, y)
    larger, smaller = apply("select", is_less, y, x), apply("select", is_less, x, y)
    tail = apply("log1p", apply("exp", apply("subtract", smaller, larger)))
    is_same_infinity = apply("multiply", apply("equal", x, y), FORMULAS["isinf"](x))
    return apply("select", is_same_infinity, x, apply("add", larger, tail))


def _reciprocal(x: Expr) -> Expr:
    if x.dtype.kind not in "fc":
        raise FusecTypeError(f"reciprocal of {x.dtype} cannot be traced: write 1 / x")
    return apply("divide", _like(1, x), x)


def _bessel(operator: str, x: Expr) -> Expr:
    """SciPy gives NaN at infinity, where the C library gives 0."""
    return apply("select", FORMULAS["isinf"](x), _like(math.nan, x), apply(operator, x))


def _log_gamma(x: Expr) -> Expr:
    """SciPy gives minus infinity back, where the C library gives infinity."""
    is_lowest = apply("equal", x, _like(-math.inf, x))
    return apply("select", is_lowest, x, apply("gammaln", x))


_PRIMITIVES = {*operators.PREDICATES, *operators.ARITHMETIC, *operators.BITWISE, *operators.FLOATING} - {"fma"}

FORMULAS: dict[str, Formula] = {
    **{name: partial(apply, name) for name in _PRIMITIVES},
    **{name: for_kinds("fc", name, lambda x: x) for name in ("floor", "ceil", "trunc")},
    **{name: partial(_bessel, name) for name in ("j0", "j1", "y0", "y1")},
    "gammaln": _log_gamma,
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
    "logical_and": lambda x, y: apply("multiply", truth(x), truth(y)),
    "logical_or": lambda x, y: apply("add", truth(x), truth(y)),
    "logical_xor": lambda x, y: apply("not_equal", truth(x), truth(y)),
    "logical_not": lambda x: apply("equal", x, _like(0, x)),
    "isnan": _on_parts(_is_nan, "add"),
    "isinf": _on_parts(lambda x: apply("equal", apply("absolute", x), _like(math.inf, x)), "add"),
    "isfinite": _on_parts(lambda x: apply("less", apply("absolute", x), _like(math.inf, x)), "multiply"),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: product([x, _like(math.pi / 180, x)])),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: product([x, _like(180 / math.pi, x)])),
    "heaviside": lambda x, y: apply("select", truth(x), apply("maximum", _sign(x), _like(0, x)), y),
    "logaddexp": _logaddexp,
    "expit": activations.sigmoid,
}

ON_COMPLEX = {
    *("add", "subtract", "multiply", "divide", "negative", "positive", "absolute", "conjugate", "square", "reciprocal"),
    *("power", "float_power", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rint", "sign"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "equal", "not_equal"),
    *("isnan", "isinf", "isfinite", "logical_and", "logical_or", "logical_xor", "logical_not"),
}


def across_signs(compare: Formula, *arguments: Expr) -> Expr:
    """Compares an int64 with a uint64. A negative one settles it, and rounding cannot change that answer."""
    (signed,) = (each for each in arguments if each.dtype is DType.INT64)
    rounded, exact = (compare(*(cast(each, dtype) for each in arguments)) for dtype in (DType.FLOAT32, DType.UINT64))
    return apply("select", apply("less", signed, _like(0, signed)), rounded, exact)


def small_power(exponent: Any, dtype: DType, takes_root: bool) -> Formula | None:
    """A quicker formula for a power with this known exponent, if there is one.

    With `takes_root`, a power of 0.5 has the special values of a square root.
    """
    if exponent == 0.5 and takes_root:
        return FORMULAS["sqrt"]
    if exponent in (1, 2, 3, 4):
        return lambda x: product([x] * int(exponent.real))
    if dtype.kind not in "fc" and exponent < 0:
        raise FusecValueError("integers cannot be raised to a negative integer power")
    return _INEXACT_POWERS.get(exponent) if dtype.kind in "fc" else None


def _root_as_power(x: Expr) -> Expr:
    """Unlike a square root, a power of 0.5 is 0.0 at -0.0, and infinite at minus infinity."""
    if x.dtype.kind == "f":
        is_lowest = apply("equal", x, _like(-math.inf, x))
        x = apply("select", is_lowest, _like(math.inf, x), apply("add", x, _like(0, x)))
    return apply("sqrt", x)


def power_or_root(x: Expr, exponent: Expr) -> Expr:
    """A real power that has the special values of a square root if its exponent turns out to be 0.5."""
    is_root = apply("equal", exponent, _like(0.5, x))
    is_lowest, is_zero = (apply("multiply", is_root, apply("equal", x, _like(each, x))) for each in (-math.inf, 0))
    return apply("select", is_zero, x, apply("select", is_lowest, _like(math.nan, x), apply("power", x, exponent)))


_INEXACT_POWERS: dict[float, Formula] = {
    0.5: _root_as_power,
    -0.5: lambda x: _reciprocal(_root_as_power(x)),
    -1: _reciprocal,
    -2: lambda x: product([_reciprocal(x)] * 2),
}
