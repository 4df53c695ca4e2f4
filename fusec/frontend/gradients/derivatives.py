"""The derivatives of the elementwise operators. Complex numbers and kinks follow PyTorch's conventions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from fusec.frontend.casting import convert
from fusec.ir.expr import Apply, Const, Expr, apply, cast
from fusec.ir.formulas import Term

_STEPWISE = ("floor", "ceil", "trunc", "rint", "floor_divide")
_ERF_SLOPE = 2 / math.sqrt(math.pi)
# Of the asymptotic series of digamma, B(2n) / 2n. From `_DIGAMMA_SHIFT` on, they reach float64's precision.
_DIGAMMA_TERMS = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10


def conjugate(value: Expr) -> Expr:
    if isinstance(value, Apply) and value.operator == "conjugate":
        return value.arguments[0]
    return apply("conjugate", value) if value.dtype.kind == "c" else value


def argument_cotangents(node: Apply, result: Expr, cotangent: Expr, keep_small: Callable[[Expr], Expr]) -> list[Expr]:
    """The cotangent of each argument of `node`, which is not a product. `result` has the node's value."""
    first, zero = node.arguments[0], Const(0, cotangent.dtype)
    match node.operator:
        case "add":
            return [cotangent, cotangent]
        case "subtract":
            return [cotangent, apply("negative", cotangent)]
        case operator if operator in _STEPWISE:
            return [zero] * len(node.arguments)
        case "negative":
            return [apply("negative", cotangent)]
        case "cast" | "real":
            return [convert(cotangent, first.dtype.arithmetic)]
        case "imag":
            return [apply("complex", zero, cotangent)]
        case "conjugate":
            return [conjugate(cotangent)]
        case "complex":
            return [apply("real", cotangent), apply("imag", cotangent)]
        case "select":
            return [zero, apply("select", first, cotangent, zero), apply("select", first, zero, cotangent)]
        case "absolute" if first.dtype.kind == "c":
            direction = _ratio(Term(first, keep_small), Term(cast(result, first.dtype), keep_small), at_zero=0)
            return [apply("multiply", cast(cotangent, first.dtype), direction.expr)]
    incoming, value = Term(cotangent, keep_small), Term(result, keep_small)
    arguments = [Term(argument, keep_small) for argument in node.arguments]
    if route := _ROUTES.get(node.operator):
        return [each.expr for each in route(incoming, value, *arguments)]
    if divisor := _DIVISORS.get(node.operator):
        return [apply("divide", cotangent, conjugate(divisor(value, *arguments).expr))]
    slopes = _SLOPES[node.operator](value, *arguments)
    slopes = [slopes] if isinstance(slopes, Term) else slopes
    return [apply("multiply", cotangent, conjugate(slope.expr)) for slope in slopes]


def _conjugate(x: Term) -> Term:
    return x.call("conjugate") if x.dtype.kind == "c" else x


def _ratio(x: Term, y: Term, at_zero: float) -> Term:
    """The quotient, or `at_zero` where y is 0. A division by 0 would make the next derivative NaN."""
    return y.equals(0).select(at_zero, x / y.equals(0).select(1, y))


def _sign(x: Term) -> Term:
    """The sign of x, which is 0 for NaN."""
    return (x > 0).select(1, (x < 0).select(x.constant(-1), 0))


def _through_power(cotangent: Term, result: Term, x: Term, y: Term) -> tuple[Term, Term]:
    """The cotangents of a power. That of x is 0 where y is 0, and that of y is 0 where x is 0 and y is not negative."""
    if isinstance(y.expr, Const) and y.expr.value:
        to_base = cotangent * _conjugate(y * x.call("power", y.expr.value - 1))  # type: ignore[arg-type]
    else:
        lowered = y.equals(0).select(0, y - 1)
        to_base = y.equals(0).select(0, cotangent * _conjugate(y * x.call("power", lowered)))
    real = y.call("real") if y.dtype.kind == "c" else y
    is_flat = x.equals(0) * real.constant(0).call("less_equal", real)
    return to_base, cotangent * _conjugate(is_flat.select(0, result * is_flat.select(1, x).call("log")))


def _through_quotient(cotangent: Term, result: Term, x: Term, y: Term) -> tuple[Term, Term]:
    return cotangent / _conjugate(y), cotangent * _conjugate(-result / y)


def digamma(x: Term) -> Term:
    """The digamma function. Its argument is reflected, and then shifted to where the asymptotic series holds."""
    is_left = x < 0.5
    y = is_left.select(1 - x, x)
    far = y + _DIGAMMA_SHIFT
    step = 1 / (far * far)
    series = reduce(lambda total, term: (total + term) * step, _DIGAMMA_TERMS[::-1], x.constant(0))
    near = reduce(lambda total, shift: total - 1 / (y + shift), range(_DIGAMMA_SHIFT), far.call("log") - 0.5 / far)
    angle = is_left.select(x - x.call("rint"), 0.25) * math.pi
    regular = near - series - is_left.select(angle.call("cos") / angle.call("sin") * math.pi, 0)
    is_pole = is_left * x.equals(x.call("rint"))
    return is_pole.select(x.equals(0).select(x.constant(math.inf).call("copysign", -x), math.nan), regular)


_SLOPES: dict[str, Callable[..., Term | Sequence[Term]]] = {
    "absolute": lambda r, x: _sign(x),
    "remainder": lambda r, x, y: (x.constant(1), -x.call("floor_divide", y)),
    "fmod": lambda r, x, y: (x.constant(1), -(x / y).call("trunc")),
    "fma": lambda r, x, y, z: (y, x, z.constant(1)),
    "copysign": lambda r, x, y: (_ratio(r, x, at_zero=0), y.constant(0)),
    "nextafter": lambda r, x, y: (x.equals(y).select(x.constant(0), 1), y.constant(0)),
    "hypot": lambda r, x, y: (x / r, y / r),
    "cbrt": lambda r, x: 1 / (r * r * 3),
    "exp": lambda r, x: r,
    "exp2": lambda r, x: r * math.log(2),
    "expm1": lambda r, x: x.call("exp"),
    "sin": lambda r, x: x.call("cos"),
    "cos": lambda r, x: -x.call("sin"),
    "tan": lambda r, x: r * r + 1,
    "sinh": lambda r, x: x.call("cosh"),
    "cosh": lambda r, x: x.call("sinh"),
    "tanh": lambda r, x: 1 - r * r,
    "arcsin": lambda r, x: 1 / ((1 - x) * (x + 1)).call("sqrt"),
    "arccos": lambda r, x: -1 / ((1 - x) * (x + 1)).call("sqrt"),
    "arctan": lambda r, x: 1 / (x * x + 1),
    "arctan2": lambda r, y, x: (_ratio(x, x * x + y * y, at_zero=0), _ratio(-y, x * x + y * y, at_zero=0)),
    "arcsinh": lambda r, x: 1 / x.call("hypot", 1),
    "arccosh": lambda r, x: 1 / ((x - 1) * (x + 1) + 0).call("sqrt"),
    "arctanh": lambda r, x: 1 / ((1 - x) * (x + 1)),
    "erf": lambda r, x: (-x * x).call("exp") * _ERF_SLOPE,
    "erfc": lambda r, x: (-x * x).call("exp") * -_ERF_SLOPE,
    "erfcx": lambda r, x: x * r * 2 - _ERF_SLOPE,
    "erfinv": lambda r, x: (r * r).call("exp") / _ERF_SLOPE,
    "erfcinv": lambda r, x: (r * r).call("exp") / -_ERF_SLOPE,
    "gamma": lambda r, x: r * digamma(x),
    "gammaln": lambda r, x: digamma(x),
    "j0": lambda r, x: -x.call("j1"),
    "j1": lambda r, x: x.call("j0") - _ratio(r, x, at_zero=0.5),
    "y0": lambda r, x: -x.call("y1"),
    "y1": lambda r, x: x.call("y0") - r / x,
    "i0": lambda r, x: x.call("i1"),
    "i1": lambda r, x: x.call("i0") - _ratio(r, x, at_zero=0.5),
}
"""The derivative by each argument, given the result and the arguments."""

_DIVISORS: dict[str, Callable[..., Term]] = {
    "sqrt": lambda r, x: r * 2,
    "log": lambda r, x: x,
    "log2": lambda r, x: x * math.log(2),
    "log10": lambda r, x: x * math.log(10),
    "log1p": lambda r, x: x + 1,
}
"""The reciprocal of each derivative. A cotangent is divided by it, since the derivative itself could overflow."""


def _to_larger(cotangent: Term, x: Term, y: Term) -> tuple[Term, Term]:
    portion = x.equals(y).select(cotangent * 0.5, cotangent)
    return (x < y).select(0, portion), (y < x).select(0, portion)


def _to_one(cotangent: Term, is_first: Term) -> tuple[Term, Term]:
    return is_first.select(cotangent, 0), is_first.select(0, cotangent)


_ROUTES: dict[str, Callable[..., Sequence[Term]]] = {
    "maximum": lambda cotangent, r, x, y: _to_larger(cotangent, x, y),
    "minimum": lambda cotangent, r, x, y: _to_larger(cotangent, y, x),
    "fmax": lambda cotangent, r, x, y: _to_one(cotangent, y.call("less_equal", x) + y.call("not_equal", y)),
    "fmin": lambda cotangent, r, x, y: _to_one(cotangent, x.call("less_equal", y) + y.call("not_equal", y)),
    "power": _through_power,
    "divide": _through_quotient,
}
"""The cotangent of each argument, where it is not a product with a slope. An argument that has no effect on the result
gets 0, even of an infinite cotangent."""
