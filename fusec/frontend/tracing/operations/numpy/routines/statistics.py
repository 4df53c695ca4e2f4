"""Averages, covariances, and the reductions that pass over NaN."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecValueError
from fusec.frontend.tracing.operations import reductions, views
from fusec.frontend.tracing.operations.indexing import sliced
from fusec.frontend.tracing.operations.numpy.routines.operands import Array, raise_where, traced
from fusec.frontend.tracing.values import Operation


def ptp(a: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return np.subtract(np.max(traced(a), axis, keepdims=keepdims), np.min(traced(a), axis, keepdims=keepdims))


def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return traced(a).astype(bool).sum(axis, np.intp, keepdims=keepdims)


def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = traced(a)
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        return (mean, np.ones_like(a, np.int64).sum(axis, keepdims=keepdims).astype(mean.dtype)) if returned else mean
    weights = traced(weights)
    if weights.shape != a.shape:
        along = views.axis_numbers(axis, a.ndim)
        if axis is None or weights.shape != tuple(a.shape[each] for each in along):
            raise FusecValueError(f"weights of shape {weights.shape} do not fit shape {a.shape} along axis {axis}")
        weights = np.moveaxis(np.expand_dims(weights, tuple(range(len(along), a.ndim))), range(len(along)), along)
    dtype = np.result_type(a, weights, *([float] if a.dtype.kind in "biu" else []))
    total = weights.sum(axis, dtype, keepdims=keepdims)
    raise_where(total == 0, "the weights of an average must not sum to 0")
    mean = np.multiply(a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape).copy()) if returned else mean


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    given = [traced(each) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in given):
        raise FusecValueError("cov takes arrays of at most 2 dimensions")
    tables = [_variables(each, rowvar, is_first=not number) for number, each in enumerate(given)]
    if not len(tables[0]):
        return np.zeros_like(tables[0], float, shape=(0, 0))
    rows = np.concatenate(tables).astype(np.result_type(*given, float) if dtype is None else dtype)
    if (less := int(not bias) if ddof is None else ddof) != int(less):
        raise FusecValueError(f"ddof must be a whole number, not {float(less)}")
    factors = [_weights(each, rows.shape[1]) for each in (fweights, aweights) if each is not None]
    if fweights is not None:
        raise_where(factors[0] != np.rint(factors[0]), "fweights must be whole numbers")
    weights: Any = math.prod(factors) if factors else None
    if weights is None:
        freedom = np.maximum(np.ones_like(rows[0], float).sum() - less, 0)  # a sum counts other ranks' shards too
    else:
        total = weights.sum()
        freedom = np.maximum(total - (less if aweights is None else less * (weights * factors[-1]).sum() / total), 0)
    rows -= average(rows, 1, weights, keepdims=True)
    products = rows @ (rows if weights is None else rows * weights).T.conj()
    products *= np.divide(1, freedom)
    return products.squeeze()


def _weights(given: Any, count: int) -> Array:
    weights = traced(given).astype(float)
    if weights.shape != (count,):
        raise FusecValueError(f"weights of shape {weights.shape} do not fit {count} observations")
    raise_where(weights < 0, "the weights of a covariance must not be negative")
    return weights


def _variables(a: Array, rowvar: bool, is_first: bool) -> Array:
    """A table with one row for each variable. NumPy itself says whether it turns a table of one row."""
    table = np.atleast_2d(a)
    if rowvar or a.ndim < 2:
        return table
    is_turned = len(a) != 1 or (is_first and np.cov(np.ones((1, 2)), rowvar=False, bias=True).ndim == 2)
    return table.T if is_turned else table


def cumulative(
    function: Operation, x: Any, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    x = np.atleast_1d(traced(x))
    if axis is None and x.ndim > 1:
        raise FusecValueError("a running total of an array with several dimensions needs an axis")
    totals, axis = function(x, axis or 0, dtype), axis or 0
    if not include_initial:
        return totals
    reduce = np.sum if function is np.cumsum else np.prod
    return np.concatenate([reduce(sliced(totals, axis, 0, 0), axis, totals.dtype, keepdims=True), totals], axis)


def _without_nan(a: Any, value: float) -> Array:
    a = traced(a)
    return np.where(np.isnan(a), value, a) if a.dtype.kind in "fc" else a


def _nan_total(
    function: Operation, neutral: int, a: Any, axis: Any = None, dtype: Any = None, *rest: Any, **kwargs: Any
) -> Array:
    return function(_without_nan(a, neutral), axis, dtype, None, *rest, **kwargs)


def nanmean(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False, *, where: Any = True) -> Array:
    return reductions.mean(a, axis, dtype, keepdims, where=~np.isnan(traced(a)) & where)


def _nan_spread(
    function: Operation,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    **kwargs: Any,
) -> Array:
    """Unlike `var`, it is NaN wherever there are too few terms."""
    a = traced(a)
    if a.dtype.kind not in "fc":
        return function(a, axis, dtype, ddof, keepdims, **kwargs)
    counted = ~np.isnan(a) & kwargs.pop("where", True)
    spread = function(a, axis, dtype, ddof, keepdims, where=counted, **kwargs)
    return np.where(counted.sum(axis, keepdims=keepdims) > ddof, spread, math.nan)


def _nan_extreme(
    reducer: str, a: Any, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    a = traced(a)
    if a.dtype.kind != "f":
        return reductions.extreme(reducer, a, axis, keepdims, initial, where)
    worst = -math.inf if reducer == "maximum" else math.inf
    best: Array = reductions.extreme(
        reducer, _without_nan(a, worst), axis, keepdims, None if initial is None else worst, where
    )
    best = np.where(np.isnan(a).all(axis, keepdims=keepdims, where=where), math.nan, best)
    return best if initial is None else getattr(np, f"f{reducer[:3]}")(best, traced(initial).astype(a.dtype))


def _nan_position(function: Operation, worst: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Array:
    a = traced(a)
    if a.dtype.kind == "f":
        raise_where(np.isnan(a).all(axis), "a slice that is all NaN has no extreme")
    return function(_without_nan(a, worst), axis, keepdims=keepdims)


FUNCTIONS: dict[str, Operation] = {
    **{each.__name__: each for each in (ptp, count_nonzero, average, cov, nanmean)},
    **{"cumulative_sum": partial(cumulative, np.cumsum), "cumulative_prod": partial(cumulative, np.cumprod)},
    **{"nansum": partial(_nan_total, np.sum, 0), "nancumsum": partial(_nan_total, np.cumsum, 0)},
    **{"nanprod": partial(_nan_total, np.prod, 1), "nancumprod": partial(_nan_total, np.cumprod, 1)},
    **{"nanvar": partial(_nan_spread, reductions.var), "nanstd": partial(_nan_spread, reductions.std)},
    **{"nanmax": partial(_nan_extreme, "maximum"), "nanmin": partial(_nan_extreme, "minimum")},
    "nanargmax": partial(_nan_position, np.argmax, -math.inf),
    "nanargmin": partial(_nan_position, np.argmin, math.inf),
}
