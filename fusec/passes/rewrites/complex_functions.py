"""Functions of complex numbers, as formulas on their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from fusec.ir.expr import Const
from fusec.ir.formulas import Value


class Complex(NamedTuple):
    re: Value
    im: Value

    def scaled(self, factor: float) -> Complex:
        return Complex(self.re * factor, self.im * factor)


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing and so does not overflow early."""
    is_steep = abs(w.re) < abs(w.im)
    large, small = is_steep.select(w.im, w.re), is_steep.select(w.re, w.im)
    first, second = is_steep.select(z.im, z.re), is_steep.select(z.re, z.im)
    ratio = small.equals(0).select(0, small / large)
    scale = large + small * ratio
    im = (second - first * ratio) / scale
    return Complex((first + second * ratio) / scale, is_steep.select(-im, im))


def absolute(z: Complex) -> Value:
    return z.re.call("hypot", z.im)


def equal(z: Complex, w: Complex) -> Value:
    return z.re.equals(w.re) * z.im.equals(w.im)


def not_equal(z: Complex, w: Complex) -> Value:
    return z.re.call("not_equal", w.re) + z.im.call("not_equal", w.im)


def exp(z: Complex) -> Complex:
    radius = z.re.call("exp")
    return Complex(radius * z.im.call("cos"), z.im.equals(0).select(z.im, radius * z.im.call("sin")))


def expm1(z: Complex) -> Complex:
    half = (z.im * 0.5).call("sin")
    return Complex(z.re.call("expm1") * z.im.call("cos") - half * half * 2, exp(z).im)


def log(z: Complex) -> Complex:
    return Complex(absolute(z).call("log"), z.im.call("arctan2", z.re))


def sqrt(z: Complex) -> Complex:
    large = (abs(z.re) * 0.5 + absolute(z) * 0.5).call("sqrt")
    small = large.equals(0).select(0, abs(z.im) / (large * 2))
    is_left = z.re < 0
    return Complex(is_left.select(small, large), is_left.select(large, small).call("copysign", z.im))


def power(z: Complex, w: Complex) -> Complex:
    match w.re.expr, w.im.expr:
        case Const(float(exponent)), Const(0.0) if exponent.is_integer() and abs(exponent) <= 100:
            return _whole_power(z, int(exponent))
    general, is_zero = exp(multiply(w, log(z))), absolute(z).equals(0)
    at_zero = absolute(w).equals(0).select(1, (-w.re < 0).select(0, z.re.constant(math.nan)))
    return Complex(is_zero.select(at_zero, general.re), is_zero.select(at_zero * 0, general.im))


def _whole_power(z: Complex, exponent: int) -> Complex:
    if exponent <= 0:
        one = Complex(z.re.constant(1), z.re.constant(0))
        return divide(one, _whole_power(z, -exponent)) if exponent else one
    if exponent == 1:
        return z
    root = _whole_power(z, exponent // 2)
    return multiply(multiply(root, root), z) if exponent % 2 else multiply(root, root)


def sinh(z: Complex) -> Complex:
    return Complex(z.re.call("sinh") * z.im.call("cos"), z.re.call("cosh") * z.im.call("sin"))


def cosh(z: Complex) -> Complex:
    return Complex(z.re.call("cosh") * z.im.call("cos"), z.re.call("sinh") * z.im.call("sin"))


def tanh(z: Complex) -> Complex:
    x = z.re.call("minimum", 20).call("maximum", -20)  # further out the result is 1 to the last bit, and sinh overflows
    sine, cosine = x.call("sinh"), z.im.call("cos")
    scale = sine * sine + cosine * cosine
    return Complex(sine * x.call("cosh") / scale, z.im.call("sin") * cosine / scale)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _over_i(z: Complex) -> Complex:
    return Complex(z.im, -z.re)


FORMULAS: dict[str, Callable[..., Complex | Value]] = {
    **{formula.__name__: formula for formula in (multiply, divide, absolute, equal, not_equal, power)},
    **{formula.__name__: formula for formula in (exp, expm1, log, sqrt, sinh, cosh, tanh)},
    "exp2": lambda z: exp(z.scaled(math.log(2))),
    "log2": lambda z: log(z).scaled(1 / math.log(2)),
    "log10": lambda z: log(z).scaled(1 / math.log(10)),
    "log1p": lambda z: log(Complex(z.re + 1, z.im)),
    "sin": lambda z: _over_i(sinh(_times_i(z))),
    "cos": lambda z: cosh(_times_i(z)),
    "tan": lambda z: _over_i(tanh(_times_i(z))),
    "rint": lambda z: Complex(z.re.call("rint"), z.im.call("rint")),
}
