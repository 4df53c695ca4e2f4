"""The ufuncs of NumPy and of `scipy.special` that are made of several others."""

from __future__ import annotations

import math
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.casting import as_dtype
from fusec.frontend.rules import Category
from fusec.frontend.tracing.operations import special
from fusec.frontend.tracing.operations.creation import astype, full
from fusec.frontend.tracing.operations.elementwise import number_or_array, on_arrays, type_of
from fusec.frontend.tracing.operations.numpy.routines.operands import Array
from fusec.frontend.tracing.values import Operation, is_number


def call_by_name(name: str, *values: Any, **kwargs: Any) -> Any:
    return call_ufunc(getattr(np, name, None) or getattr(import_module("scipy.special"), name), *values, **kwargs)


def call_ufunc(ufunc: np.ufunc, *given: Any, dtype: Any = None, casting: Any = "same_kind") -> Any:
    """The ufunc itself says which dtypes its operands and results have."""
    name, values = ufunc.__name__, [*map(number_or_array, given)]
    types = [*map(_as_numpy_sees, values), *[None] * ufunc.nout]
    try:
        signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
        dtypes = ufunc.resolve_dtypes(tuple(types), signature=signature, casting=casting)
    except TypeError:
        raise FusecTypeError(f"{name} is not defined for {' and '.join(str(type_of(x)) for x in values)}") from None
    if any(each.kind == "c" for each in dtypes):
        raise FusecTypeError(f"{name} of complex numbers cannot be traced: use the real and imaginary parts")
    operands = [full((), x, each) if is_number(x) else astype(x, each, copy=False) for x, each in zip(values, dtypes)]
    if name != "spacing":
        operands = [astype(each, each.ir_dtype.arithmetic, copy=False) for each in operands]
    results = UFUNCS[name](*operands)
    if ufunc.nout == 1:
        return astype(results, as_dtype(dtypes[-1]))
    return tuple(map(astype, results, dtypes[ufunc.nin :]))


def _as_numpy_sees(value: Any) -> Any:
    dtype, category = type_of(value)
    weak = {"i": int, "f": float, "c": complex} if category is Category.NUMBER else {}
    return weak.get(dtype.kind, dtype.numpy)


def _modf(x: Array) -> tuple[Array, Array]:
    whole = np.trunc(x)
    return np.copysign(np.where(np.isinf(x), 0, x - whole), x), whole


def _ldexp(x: Array, exponent: Array) -> Array:
    """No factor may leave the normal numbers, and only the last product may round."""
    limits = np.finfo(x.dtype)
    rest, steps = exponent.astype(np.int64), []
    for _ in range(3):
        steps.append(np.clip(rest, limits.minexp, limits.maxexp - 1))
        rest = rest - steps[-1]
    for step in steps[::-1]:
        x = x * np.exp2(step.astype(x.dtype))
    return x


def _frexp(x: Array) -> tuple[Array, Array]:
    """The logarithm may be rounded across a power of two, so its exponent is only a guess."""
    is_usual = np.isfinite(x) & (x != 0)
    guess = np.floor(np.log2(abs(np.where(is_usual, x, 1)))).astype(np.int32)
    size = abs(_ldexp(x, -guess))
    exponent = np.where(is_usual, guess + (size >= 1) + (size >= 2), 0)
    return _ldexp(x, -exponent), exponent


def _spacing(x: Array) -> Array:
    return np.nextafter(x, np.where(x < 0, -math.inf, math.inf).astype(x.dtype)) - x


def _bitwise_count(x: Array) -> Array:
    """Counts in pairs of bits, then in fours and in bytes. The product adds the bytes up in the highest one."""
    bits = abs(x.astype(np.int64) if x.dtype.kind != "u" else x).astype(np.uint64)
    for width, pattern in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        mask = np.uint64(pattern * 0x0101010101010101)
        bits = (bits & mask) + ((bits >> width) & mask)
    return (bits * np.uint64(0x0101010101010101)) >> 56


def _logaddexp2(x: Array, y: Array) -> Array:
    larger = np.maximum(x, y)
    return np.where((x == y) & np.isinf(x), x, larger + np.log1p(np.exp2(-abs(x - y))) / math.log(2))


def _times_log(x: Array, y: Array, log: Operation) -> Array:
    is_zero = (x == 0) & ~np.isnan(y)
    return np.where(is_zero, 0, x * log(np.where(is_zero, 1, y)))


def _log_ratio(x: Array, y: Array) -> Array:
    """The logarithm of x / y, which neither cancels near 1 nor overflows."""
    ratio = x / y
    is_normal = (ratio > np.finfo(x.dtype).tiny) & (ratio < math.inf)
    far = np.where(is_normal, np.log(ratio), np.log(x) - np.log(y))
    return np.where((ratio > 0.5) & (ratio < 2), np.log1p((x - y) / y), far)


def _divergence(x: Array, y: Array, inside: Array, at_zero: Any) -> Array:
    value = np.where((x > 0) & (y > 0), inside, np.where((x == 0) & (y >= 0), at_zero, math.inf))
    return np.where(np.isnan(x) | np.isnan(y), math.nan, value)


def _kl_div(x: Array, y: Array) -> Array:
    """The terms cancel, so they are taken in double precision, as SciPy takes them."""
    x, y = x.astype(float), y.astype(float)
    return _divergence(x, y, x * np.log(x / y) - x + y, y)


def _logit(p: Array) -> Array:
    centred = 2 * (p - 0.5)
    return np.where(abs(centred) < 0.4, np.log1p(centred) - np.log1p(-centred), np.log(p / (1 - p)))


def _ndtr(x: Array) -> Array:
    return np.multiply(on_arrays("erfc", x * -math.sqrt(0.5)), 0.5)


def _exprel(x: Array) -> Array:
    return np.where(x == 0, 1, np.where(x == math.inf, x, np.expm1(x) / np.where(x == 0, 1, x)))


def _huber(delta: Array, r: Array) -> Array:
    return np.where(delta < 0, math.inf, np.where(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta)))


UFUNCS: dict[str, Operation] = {
    **{"modf": _modf, "ldexp": _ldexp, "frexp": _frexp, "spacing": _spacing, "bitwise_count": _bitwise_count},
    **{"logaddexp2": _logaddexp2, "logit": _logit, "ndtr": _ndtr, "log_ndtr": special.log_ndtr},
    **{"exprel": _exprel, "huber": _huber, "kl_div": _kl_div, "psi": lambda x: special.digamma(x.astype(float))},
    "divmod": lambda x, y: (x // y, x % y),
    "xlogy": lambda x, y: _times_log(x, y, np.log),
    "xlog1py": lambda x, y: _times_log(x, y, np.log1p),
    "entr": lambda x: np.where(x < 0, -math.inf, _times_log(-x, x, np.log)),
    "rel_entr": lambda x, y: _divergence(x, y, x * _log_ratio(x, y), 0),
    "log_expit": lambda x: -np.logaddexp(0, -x),
    **{"ndtri": special.ndtri, "i0e": partial(special.scaled_bessel, 0), "i1e": partial(special.scaled_bessel, 1)},
    "exp10": lambda x: np.power(10.0, x),
}
"""Their operands have the dtypes of the ufunc's loop, but that halves are float32."""
