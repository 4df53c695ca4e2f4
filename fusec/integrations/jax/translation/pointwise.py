"""The elementwise primitives. Where JAX's derivative at a kink is not PyTorch's, the step is written to give JAX's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
from jax import lax

from fusec.frontend.tracing.operations import special
from fusec.frontend.tracing.operations.creation import detach
from fusec.frontend.tracing.operations.formulas import ON_COMPLEX, small_power
from fusec.frontend.tracing.operations.numpy.routines.inverse_trigonometry import OF_COMPLEX
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation import bits, counters
from fusec.integrations.jax.translation.arrays import (
    applied,
    chosen,
    converted,
    known_number,
    mapped,
    named,
    order,
    sloped,
    tested,
)
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule
from fusec.integrations.jax.translation.steps import Step
from fusec.ir.dtypes import DType
from fusec.ir.formulas import Term

_AS_IN_NUMPY = {
    **{name: name for name in "add sqrt cbrt exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh".split()},  # noqa: SIM905
    **{name: name for name in ("erf", "erfc", "floor", "ceil", "square")},
    **{"add_any": "add", "sub": "subtract", "neg": "negative", "atan2": "arctan2", "erf_inv": "erfinv"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "not": "invert", "shift_left": "left_shift"},
}
_COMPARISONS = {
    **{"eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}
_INVERSE_SLOPES: dict[str, Callable[[Term], Term]] = {
    "asin": lambda z: 1 / (1 - z * z).call("sqrt"),
    "acos": lambda z: -1 / (1 - z * z).call("sqrt"),
    "atan": lambda z: 1 / (z * z + 1),
    "asinh": lambda z: 1 / (z * z + 1).call("sqrt"),
    "acosh": lambda z: 1 / ((z - 1).call("sqrt") * (z + 1).call("sqrt")),
    "atanh": lambda z: 1 / ((1 - z) * (z + 1)),
}


def _plain(name: str, step: Step, *arrays: TracedArray) -> TracedArray:
    if arrays[0].ir_dtype.kind == "c" and name not in ON_COMPLEX:
        raise refusal(step, "its operands are complex")
    result = counters.counted(name, arrays)
    return applied(name, *arrays) if result is None else result


def _multiply(step: Step, *arrays: TracedArray) -> TracedArray:
    """The step may ask for a wider dtype than that of its operands."""
    return _plain("multiply", step, *[converted(each, step.dtype) for each in arrays])


def _compare(name: str, step: Step, *arrays: TracedArray) -> TracedArray:
    if arrays[0].ir_dtype.kind == "c" and name not in ON_COMPLEX:
        raise refusal(step, "its operands are complex")
    return tested(name, *counters.compared(arrays))


def _inverse(step: Step, x: TracedArray) -> TracedArray:
    """The formulas for complex numbers have kinks on the axes, where the functions have none."""
    name = f"arc{step.name[1:]}"
    if x.ir_dtype.kind != "c":
        return applied(name, x)
    return sloped(OF_COMPLEX[name](x), (x, lambda: mapped(_INVERSE_SLOPES[step.name], x)))


def _absolute(step: Step, x: TracedArray) -> TracedArray:
    if x.ir_dtype.kind == "c":
        return mapped(abs, x, dtype=step.dtype)
    if order():  # the slope at 0 is 1, and adding 0 drops the sign of -0.0
        return mapped(lambda v: v.constant(0).call("less_equal", v).select(v + 0, -v), x)
    return _plain("absolute", step, x)


def _sign(step: Step, x: TracedArray) -> TracedArray:
    """A zero keeps its sign."""
    if x.ir_dtype.kind == "f":
        return mapped(lambda v: (v > 0).select(1, (v < 0).select(-1, v)), x)
    return applied("sign", x)


def _away_from_zero(x: Term) -> Term:
    whole = x.call("trunc")
    return x.constant(0.5).call("less_equal", abs(x - whole)).select(whole + x.constant(1).call("copysign", x), whole)


def _round(step: Step, x: TracedArray) -> TracedArray:
    is_to_even = step.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return applied("rint", x) if is_to_even else mapped(_away_from_zero, x)


def _is_before(x: Term, y: Term) -> Term:
    """Complex numbers are ordered by their real parts, and then by their imaginary parts."""
    (a, b), (c, d) = ((each.call("real"), each.call("imag")) for each in (x, y))
    return a.equals(c).select(b < d, a < c)


def extreme(name: str, x: TracedArray, y: TracedArray) -> TracedArray:
    """Ties share the derivative, and a NaN passes on none."""
    if x.ir_dtype.kind == "c":
        result = mapped(lambda a, b: (_is_before(b, a) if name == "maximum" else _is_before(a, b)).select(a, b), x, y)
        return mapped(lambda a, b, c: a.equals(b).select(a + (b - a) * 0.5, c), x, y, result) if order() else result
    if (counted := counters.counted(name, [x, y])) is not None:
        return counted
    result = applied(name, x, y)
    return chosen(tested("isnan", result), detach(result), result) if order() else result


def _clamp(step: Step, low: TracedArray, x: TracedArray, high: TracedArray) -> TracedArray:
    """On a bound no operand gets a derivative."""

    def routed(least: Term, value: Term, most: Term, fixed: Term) -> Term:
        bound = (most < value).select(most, ((value < least) * (least < most)).select(least, fixed))
        return fixed.differs(fixed).select(fixed, ((least < value) * (value < most)).select(value, bound))

    result = extreme("minimum", extreme("maximum", x, low), high)
    return mapped(routed, low, x, high, detach(result)) if order() else result


def select(which: TracedArray, *cases: TracedArray) -> TracedArray:
    """A number that is out of range takes the nearest case."""
    if which.ir_dtype is DType.BOOL:
        return chosen(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:]):
        result = mapped(lambda at, new, old, last=number: (at > last).select(new, old), which, case, result)
    return result


def _integer_power(step: Step, x: TracedArray) -> TracedArray:
    """Squares repeatedly, as JAX does. The product rule would make NaN of the slope at 0 of a negative power."""

    def power(exponent: int) -> TracedArray:
        if exponent < 0:
            value = applied("reciprocal", power(-exponent))
            return sloped(value, (x, lambda: mapped(lambda v: v * exponent, power(exponent - 1))))
        squares = [x]
        while 1 << len(squares) <= exponent:
            squares.append(applied("square", squares[-1]))
        factors = [each for bit, each in enumerate(squares) if exponent >> bit & 1]
        return reduce(partial(applied, "multiply"), factors) if factors else mapped(lambda v: v.constant(1), x)

    return power(int(step.params["y"]))


def _power(step: Step, x: TracedArray, y: TracedArray) -> TracedArray:
    is_whole, y = y.ir_dtype.kind in "iu", converted(y, x.ir_dtype)
    if not order():
        is_literal = not y.shape and x.ir_dtype.kind == "f" and (exponent := known_number(y)) is not None
        if is_literal and exponent != -2 and (formula := small_power(exponent, x.ir_dtype, takes_root=False)):
            return mapped(lambda v: Term(formula(v.expr)), x)
        return applied("power", x, y)

    def by_base(exponent: TracedArray) -> TracedArray:
        slope = applied("multiply", exponent, power(mapped(lambda v: v - 1, exponent)))
        return mapped(lambda v, s: v.equals(0).select(0, s), exponent, slope) if is_whole else slope

    def by_exponent(exponent: TracedArray) -> TracedArray:
        return mapped(lambda v, result: v.equals(0).select(1, v).call("log") * result, x, power(exponent))

    def power(exponent: TracedArray) -> TracedArray:
        value = applied("power", x, exponent)
        return sloped(value, (x, lambda: by_base(exponent)), (exponent, lambda: by_exponent(exponent)))

    return power(y)


def _one_minus_square(x: Term) -> Term:
    """The product keeps its digits near 1 and -1."""
    return (1 - x) * (x + 1)


def _logistic(step: Step, x: TracedArray) -> TracedArray:
    return mapped(lambda z: 1 / ((-z).call("exp") + 1), x) if x.ir_dtype.kind == "c" else applied("expit", x)


def _digamma(x: TracedArray) -> TracedArray:
    """JAX takes no notice of a zero's sign before version 0.12, and gives NaN there before 0.11."""
    if jax.__version_info__ >= (0, 12):
        return special.digamma(x)
    at_zero = -math.inf if jax.__version_info__ >= (0, 11) else math.nan
    return mapped(lambda v, y: v.equals(0).select(at_zero, y), x, special.digamma(x))


def _rounded_once(function: Callable[[Any], TracedArray]) -> Rule:
    return lambda step, x: converted(function(converted(x, x.ir_dtype.arithmetic)), x.ir_dtype)


def _by_kind(of_floats: str, of_integers: Callable[..., Term]) -> Rule:
    return lambda step, x, y: mapped(of_integers if x.ir_dtype.kind in "iu" else named(of_floats), x, y)


def _operator(name: str) -> Rule:
    return lambda step, *arrays: mapped(lambda first, *others: first.call(name, *others), *arrays, dtype=step.dtype)


def _conjugate(step: Step, x: TracedArray) -> TracedArray:
    return applied("conjugate", converted(x, step.dtype))


RULES: dict[str, Rule] = {
    **{primitive: partial(_plain, name) for primitive, name in _AS_IN_NUMPY.items()},
    **{primitive: partial(_compare, name) for primitive, name in _COMPARISONS.items()},
    **dict.fromkeys(_INVERSE_SLOPES, _inverse),
    **{name: _operator(name) for name in ("real", "imag", "complex")},
    **{"mul": _multiply, "div": _by_kind("divide", bits.quotient), "rem": _by_kind("fmod", bits.remainder)},
    **{"abs": _absolute, "sign": _sign, "round": _round, "clamp": _clamp, "conj": _conjugate},
    **{"integer_pow": _integer_power, "pow": _power, "logistic": _logistic},
    **{f"bessel_i{n}e": _rounded_once(partial(special.scaled_bessel, n)) for n in (0, 1)},
    "digamma": _rounded_once(_digamma),
    "lgamma": lambda step, x: mapped(lambda v: v.equals(-math.inf).select(math.inf, v).call("gammaln"), x),
    "max": lambda step, x, y: extreme("maximum", x, y),
    "min": lambda step, x, y: extreme("minimum", x, y),
    "rsqrt": lambda step, x: mapped(lambda v: 1 / v.call("sqrt"), x),
    "one_minus_square": lambda step, x: mapped(_one_minus_square, x),
    "is_finite": lambda step, x: tested("isfinite", x),
    "select_n": lambda step, *arrays: select(*arrays),
    "convert_element_type": lambda step, x: counters.retyped(x, step.dtype),
}
