"""The elementwise operators of all three IRs, each defined by the NumPy function that computes it.

All arguments of an operator have one dtype, which is the result's too, except as noted here:
  - `cast` and `bitcast` give any dtype (`bitcast`: of the same size);
  - `select` takes a bool first;
  - the predicates give bool;
  - `real`, `imag` and `absolute` of a complex number give its real type, and `complex` joins two reals.
Integers wrap, an integer divided by zero gives 0, and an integer to a negative power is truncated towards 0.
Half types only pass through `cast` and `bitcast`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np


def _special(name: str) -> Callable[..., Any]:
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


def _ufuncs(names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(np, name) for name in names.split()}


PREDICATES = _ufuncs("less less_equal equal not_equal signbit")

# These take every real dtype on which NumPy defines them. On bool, `add` is "or" and `multiply` is "and".
ARITHMETIC = _ufuncs("add subtract multiply negative absolute minimum maximum floor_divide remainder fmod power")

BITWISE = _ufuncs("bitwise_and bitwise_or bitwise_xor invert left_shift right_shift")

FLOATING = {
    **_ufuncs("divide sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil trunc rint"),
    **_ufuncs("sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh"),
    **_ufuncs("arctan2 hypot copysign nextafter fmin fmax"),
    **{name: _special(name) for name in "erf erfc erfcx erfinv erfcinv gamma gammaln j0 j1 y0 y1 i0 i1".split()},  # noqa: SIM905
    "fma": lambda a, b, c: a * b + c,
}

COSTLY = frozenset(FLOATING) - {"floor", "ceil", "trunc", "rint", "copysign", "fmin", "fmax"}
"""The floating operators, but for those that cost no more than an addition."""
COMPLEX = {**_ufuncs("real imag conjugate"), "complex": lambda re, im: _join(re, im)}

# Integer arithmetic that optimisers can reason about. It is undefined on overflow, and for a dividend < 0 or a
# divisor <= 0; only an access that is masked off may have an undefined offset.
ADDRESSING = {
    **{"plus": np.add, "minus": np.subtract, "times": np.multiply},
    **{"quotient": np.floor_divide, "modulo": np.remainder, "shift_down": np.right_shift},
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **PREDICATES,
    **ARITHMETIC,
    **BITWISE,
    **FLOATING,
    **COMPLEX,
    **ADDRESSING,
    "select": np.where,
}

REDUCERS = ("add", "multiply", "maximum", "minimum")


def _join(re: Any, im: Any) -> Any:
    # re + 1j * im would turn an infinite part into NaN.
    result = np.empty(np.broadcast(re, im).shape, np.result_type(re, np.complex64))
    result.real, result.imag = re, im
    return result


def _signed_power(base: Any, exponent: Any) -> Any:
    # NumPy refuses a negative exponent; a kernel cannot.
    is_negative = exponent < 0
    power = np.power(base, np.where(is_negative, exponent & 1, exponent))
    return np.where(is_negative & (np.absolute(base) != 1), 0, power)


def compute(operator: str, arguments: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Applies `operator` with NumPy. This defines what it means."""
    with np.errstate(all="ignore"):
        if operator == "bitcast":
            return np.asarray(arguments[0]).view(dtype)
        if operator == "power" and dtype.kind == "i":
            return _signed_power(*arguments).astype(dtype, copy=False)
        result = arguments[0] if operator == "cast" else OPERATORS[operator](*arguments)
        return np.asarray(result).astype(dtype, copy=False)
