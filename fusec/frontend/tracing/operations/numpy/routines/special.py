"""The functions of `scipy.special` that are no ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.operations import reductions
from fusec.frontend.tracing.operations.creation import detach
from fusec.frontend.tracing.operations.numpy.routines.operands import Array, alike, traced
from fusec.frontend.tracing.values import Operation


def softmax(x: Any, axis: Any = None) -> Array:
    x = traced(x)
    terms = np.exp(x - detach(x.max(axis, keepdims=True)))
    return terms / terms.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Array:
    x = traced(x)
    shifted = x - reductions.peak(x, axis, finite=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    """Terms at the peak are summed apart from the others, so that a result near 0 keeps its digits."""
    a, *weights, _ = alike(traced(a), *([] if b is None else [b]), 1.0)
    a, *weights = map(np.atleast_1d, np.broadcast_arrays(a, *weights))
    if a.dtype.kind == "c":
        raise FusecTypeError("logsumexp of complex numbers cannot be traced: write it with exp() and log()")
    counted: Array = np.where(weights[0] == 0, -math.inf, a) if weights else a
    shift = reductions.peak(counted, axis, finite=True)
    terms = math.prod(weights, start=np.exp(counted - shift))
    first, rest = (terms.sum(axis, keepdims=True, where=mask) for mask in (counted == shift, counted != shift))
    total = first + rest
    if weights:  # a weight of 0 hides an infinity only from a result that is finite
        is_finite = np.isfinite(total) & (total != 0)
        hidden = ((weights[0] == 0) & ~(a < math.inf)).any(axis, keepdims=True)
        total = np.where(hidden & ~is_finite, math.nan, total)
    is_led = (abs(rest) < abs(first)) & np.isfinite(total)
    size = np.where(is_led, np.log(abs(first)) + np.log1p(rest / np.where(is_led, first, 1)), np.log(abs(total)))
    sign = np.sign(total if a.size else size)
    results = [size + shift, sign] if return_sign else [np.where(total < 0, math.nan, size + shift)]
    results = [each if keepdims else each.squeeze(axis) for each in results]
    return tuple(results) if return_sign else results[0]


FUNCTIONS: dict[str, Operation] = {
    **{f"special.{each.__name__}": each for each in (softmax, log_softmax, logsumexp)},
    "special.softplus": lambda x: np.logaddexp(0, traced(x)),
}
