"""The functions whose special values or kinks differ between PyTorch's releases. Each follows the installed one."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.operations import elementwise
from fusec.frontend.tracing.operations.creation import array_of, astype, detach
from fusec.frontend.tracing.operations.elementwise import on_arrays, part, promoted, where, with_slopes
from fusec.frontend.tracing.values import TracedArray, is_number, pinned


def is_at_least(major: int, minor: int) -> bool:
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2])) >= (major, minor)


def angle(a: Any) -> TracedArray:
    """Before 2.16 it is 0 for -0.0."""
    if a.ir_dtype.kind == "c":
        return on_arrays("arctan2", part("imag", a), part("real", a))
    is_negative = on_arrays("signbit", a) & (a == a) if is_at_least(2, 16) else a < 0
    return where(is_negative, math.pi, on_arrays("absolute", on_arrays("minimum", on_arrays("sign", a), 0)))


def bessel(formula: str, x: Any) -> TracedArray:
    """Before 2.15 these have no gradient."""
    result = on_arrays(formula, x)
    return result if is_at_least(2, 15) else detach(result)


def extreme_of_numbers(name: str, a: Any, other: Any) -> TracedArray:
    """`fmax` or `fmin`. Before 2.14 the gradient of a tie goes to the first, and since then it is halved."""
    result = on_arrays(name, a, other)
    if not (DIFFERENTIATING.get() and is_at_least(2, 14)):
        return result
    return where(on_arrays("equal", a, other), on_arrays("maximum", a, other), result)


def clamp(a: Any, min: Any = None, max: Any = None) -> TracedArray:
    """Before 2.14 the gradient on a bound goes to the value. Since then it is halved, or 0 if the bound is a number."""
    if is_at_least(2, 15):
        min, max = _saturated(array_of(a), min, max)
    clipped, bounds = elementwise.clip(a, min, max), [each for each in (min, max) if each is not None]
    if not (bounds and DIFFERENTIATING.get() and is_at_least(2, 14)):
        return clipped
    x, *arrays = promoted(a, *bounds)
    if all(map(is_number, bounds)):
        tests = [] if min is None else [on_arrays("less", arrays[0], x)]
        tests += [] if max is None else [on_arrays("less", x, arrays[-1])]
        return where(on_arrays("logical_and", tests[0], tests[-1]), x, detach(clipped))
    return _between(x, *arrays) if arrays[1:] else on_arrays("minimum" if min is None else "maximum", x, *arrays)


def _saturated(a: TracedArray, low: Any, high: Any) -> tuple[Any, Any]:
    """Since 2.15 a bound that a narrow integer cannot reach has no effect. Before, it wraps or is refused."""
    dtype = a.ir_dtype
    if dtype.kind not in "iu" or dtype.itemsize == 8:
        return low, high
    limits, (low, high) = np.iinfo(dtype.numpy), pinned([low, high])
    low = max(low, limits.min) if isinstance(low, int) else low
    return low, min(high, limits.max) if isinstance(high, int) else high


def _between(x: Any, low: Any, high: Any) -> TracedArray:
    """Only bounds that lie apart share the gradient of a tie. At a NaN it goes to an `x` that is outside neither."""
    shared = on_arrays("minimum", on_arrays("maximum", x, low), high)
    to_one = where((high < low) | (high < x), high, where(x < low, low, x))
    by_x = x, lambda: astype(~((x < low) | (high < x)), x.ir_dtype)
    undefined = with_slopes(shared, by_x, (high, lambda: astype(high < low, x.ir_dtype)))
    return where(on_arrays("isnan", shared), undefined, where(low < high, shared, to_one))
