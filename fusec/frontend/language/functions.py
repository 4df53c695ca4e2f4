"""The operators and built-in functions: how each is typed, and what it is in the IR."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from fusec.frontend.activations import relu, sigmoid
from fusec.frontend.casting import for_kinds
from fusec.frontend.operands import long_product
from fusec.ir.dtypes import BY_NAME, DType
from fusec.ir.expr import Const, Expr, apply
from fusec.ir.formulas import Term, call

TYPES = {**BY_NAME, "float": DType.FLOAT32, "double": DType.FLOAT64}
TYPES |= {"half": DType.FLOAT16, "int": DType.INT32, "byte": DType.UINT8}


class Rule(Enum):
    """How the type that a function works in, and its result's, follow from the common type of its arguments."""

    SAME = auto()
    NUMERIC = auto()  # bool becomes int32
    FLOATING = auto()  # bool and integers become floats
    PART = auto()  # the result is real
    COMPARISON = auto()  # the result is bool
    LOGICAL = auto()  # the arguments must be bool
    CHOICE = auto()  # the first argument must be bool, and has no say in the type


class BuiltIn(NamedTuple):
    arity: int
    rule: Rule
    build: Callable[..., Expr]
    takes_complex: bool = False
    repeats: bool = False
    """Whether `build` uses an argument several times."""


def _half_turns(x: Term, sine: Term) -> Term:
    """Negates the sine where the integer nearest to x is odd."""
    half = x.call("rint") * 0.5
    return sine * (1 - call("multiply", 4, half - half.call("floor")))


def _sinpi(x: Term) -> Term:
    rest = x - x.call("rint")
    return rest.equals(0).select(call("copysign", 0, x), _half_turns(x, (rest * math.pi).call("sin")))


def _cospi(x: Term) -> Term:
    rest = 0.5 - abs(x - x.call("rint"))
    return rest.equals(0).select(0, _half_turns(x, (rest * math.pi).call("sin")))


def _round(x: Term) -> Term:
    """Rounds to the nearest integer, and away from zero on a tie."""
    whole = x.call("trunc")
    return (abs(x - whole) < 0.5).select(whole, whole + call("copysign", 1, x))


def _logb(x: Term) -> Term:
    # log2 may round across an integer, so take the nearest power of two and compare.
    nearest = abs(x).call("log2").call("rint")
    return (abs(x) < nearest.call("exp2")).select(nearest - 1, nearest)


def _remainder(x: Term, y: Term) -> Term:
    """Subtracts the nearest multiple of y from x, or the even one on a tie. Every step is exact."""
    step = abs(y)
    none = abs(x).call("fmod", step * 2)
    once = none - step
    beyond = (once * 2 < step).select(once, once - step)
    return (step < none * 2).select(beyond, none) * call("copysign", 1, x)


def _normcdf(x: Term) -> Term:
    # In the lower tail erfc magnifies the rounding of x / sqrt(2) by x * x. `error` is that rounding, to take it back.
    high = float(np.array(math.sqrt(0.5), x.dtype.numpy))
    low = math.sqrt(0.5) - high - 4.833646656726457e-17
    tail = x.call("maximum", -40).call("minimum", 0)
    error = tail.call("fma", low, tail.call("fma", high, tail * -high))
    return (x * -high).call("erfc") * (0.5 - tail * high * error)


def _lgamma(x: Term) -> Term:
    """C gives infinity at both infinities, but SciPy, which the interpreter calls, keeps the sign."""
    return x.equals(-math.inf).select(math.inf, x).call("gammaln")


def _norm(*values: Term) -> Term:
    return reduce(partial(call, "hypot"), values)


def _direct(names: str, arity: int, rule: Rule, takes_complex: bool = False) -> dict[str, BuiltIn]:
    """Functions that are one operator of the IR, each given as `name` or `name:operator`."""
    pairs = [(name.partition(":")[0], name.rpartition(":")[2]) for name in names.split()]
    return {name: BuiltIn(arity, rule, partial(apply, operator), takes_complex) for name, operator in pairs}


def _floating(arity: int, formula: Callable[..., Term], repeats: bool = False) -> BuiltIn:
    return BuiltIn(arity, Rule.FLOATING, lambda *values: formula(*map(Term, values)).expr, repeats=repeats)


OPERATORS = {
    **_direct("+:add", 2, Rule.SAME, takes_complex=True),
    **_direct("-:subtract", 2, Rule.NUMERIC, takes_complex=True),
    **_direct("%:remainder", 2, Rule.NUMERIC),
    **_direct("==:equal !=:not_equal", 2, Rule.COMPARISON, takes_complex=True),
    **_direct("<:less <=:less_equal", 2, Rule.COMPARISON),
    **_direct("&&:bitwise_and ||:bitwise_or", 2, Rule.LOGICAL),
    **_direct("!:invert", 1, Rule.LOGICAL),
    **_direct("?:select", 3, Rule.CHOICE, takes_complex=True),
    ">": BuiltIn(2, Rule.COMPARISON, lambda x, y: apply("less", y, x)),
    ">=": BuiltIn(2, Rule.COMPARISON, lambda x, y: apply("less_equal", y, x)),
    "*": BuiltIn(2, Rule.SAME, long_product, takes_complex=True),
    "/": BuiltIn(2, Rule.NUMERIC, for_kinds("iu", "floor_divide", partial(apply, "divide")), takes_complex=True),
    "unary -": BuiltIn(1, Rule.NUMERIC, partial(apply, "negative"), takes_complex=True),
}

BUILT_INS = {
    **_direct("min:minimum max:maximum", 2, Rule.SAME),
    **_direct("exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh", 1, Rule.FLOATING, True),
    **_direct("pow:power", 2, Rule.FLOATING, takes_complex=True),
    **_direct("cbrt fabs:absolute floor ceil trunc", 1, Rule.FLOATING),
    **_direct("asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh atanh:arctanh", 1, Rule.FLOATING),
    **_direct("erf erfc erfcx erfinv erfcinv tgamma:gamma", 1, Rule.FLOATING),
    **_direct("j0 j1 y0 y1 cyl_bessel_i0:i0 cyl_bessel_i1:i1", 1, Rule.FLOATING),
    **_direct("atan2:arctan2 fmin fmax fmod fdivide:divide copysign nextafter hypot", 2, Rule.FLOATING),
    **_direct("fma", 3, Rule.FLOATING),
    "abs": BuiltIn(1, Rule.PART, for_kinds("ifc", "absolute", lambda x: x), takes_complex=True),
    "real": BuiltIn(1, Rule.PART, for_kinds("c", "real", lambda x: x), takes_complex=True),
    "imag": BuiltIn(1, Rule.PART, for_kinds("c", "imag", lambda x: Const(0, x.dtype)), takes_complex=True),
    "conj": BuiltIn(1, Rule.SAME, for_kinds("c", "conjugate", lambda x: x), takes_complex=True),
    "relu": BuiltIn(1, Rule.SAME, relu, repeats=True),
    "sigmoid": BuiltIn(1, Rule.FLOATING, sigmoid, repeats=True),
    "exp10": _floating(1, partial(call, "power", 10)),
    "normcdfinv": _floating(1, lambda x: (x * 2).call("erfcinv") * -math.sqrt(2)),
    "rsqrt": _floating(1, lambda x: 1 / x.call("sqrt")),
    "rcbrt": _floating(1, lambda x: 1 / x.call("cbrt")),
    "rhypot": _floating(2, lambda *values: 1 / _norm(*values)),
    "norm3d": _floating(3, _norm),
    "norm4d": _floating(4, _norm),
    "rnorm3d": _floating(3, lambda *values: 1 / _norm(*values)),
    "rnorm4d": _floating(4, lambda *values: 1 / _norm(*values)),
    "sinpi": _floating(1, _sinpi, repeats=True),
    "cospi": _floating(1, _cospi, repeats=True),
    "round": _floating(1, _round, repeats=True),
    "lgamma": _floating(1, _lgamma, repeats=True),
    "logb": _floating(1, _logb, repeats=True),
    "normcdf": _floating(1, _normcdf, repeats=True),
    "remainder": _floating(2, _remainder, repeats=True),
    "fdim": _floating(2, lambda x, y: x.call("less_equal", y).select(0, x - y), repeats=True),
}

FUNCTIONS = OPERATORS | BUILT_INS
