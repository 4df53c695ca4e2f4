"""Functions that read or write at index arrays, and the methods `at` and `reduceat` of ufuncs."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecIndexError, FusecTypeError, FusecValueError
from fusec.frontend.casting import as_dtype, can_cast
from fusec.frontend.tracing.operations import constants, gathers, indexing, scatters, views
from fusec.frontend.tracing.operations.creation import full
from fusec.frontend.tracing.operations.numpy.routines.operands import Array, checked, counted, raise_where, traced
from fusec.frontend.tracing.operations.scatter_views import unravelled
from fusec.frontend.tracing.operations.segments import segment_numbers
from fusec.frontend.tracing.values import Operation, TracedArray, has_array, is_number
from fusec.ir.expr import identity

_REDUCERS = {name: name for name in ("add", "multiply", "maximum", "minimum")}
_ON_BOOLS = {"logical_or": "add", "logical_and": "multiply", "bitwise_or": "add", "bitwise_and": "multiply"}


def ix_(*vectors: Any) -> tuple[Array, ...]:
    lines = []
    for axis, vector in enumerate(vectors):
        line = traced(vector if has_array(vector) else np.ix_(vector)[0])
        if line.ndim != 1:
            raise FusecValueError(f"ix_ takes vectors, not an array of shape {line.shape}")
        if line.dtype == bool:
            if (values := constants.host_values(line)) is None:
                raise FusecTypeError("ix_ of a mask cannot be traced, since a shape depends on it: pass its indices")
            line = traced(np.flatnonzero(values))
        lines.append(views.expand_dims(line, [other for other in range(len(vectors)) if other != axis]))
    return tuple(lines)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    a = traced(arr).reshape(-1) if axis is None else traced(arr)
    return gathers.read(gathers.select_along(a, indices, views.axis_number(axis or 0, a.ndim)))


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    if axis is None:
        raise FusecTypeError("put_along_axis without an axis cannot be traced: use put()")
    indexing.assign(gathers.select_along(_written(arr), indices, views.axis_number(axis, arr.ndim)), values)


def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """The values are used again, in turn, if there are too few."""
    elements, places = full(_written(a).size, 0), traced(ind).reshape(-1)
    values = (full((), v, a.dtype) if is_number(v) else traced(v)).reshape(-1)
    if len(values) and len(places):
        values = values[: len(places)] if len(values) >= len(places) else values.take(counted(len(places)), mode="wrap")
        indexing.assign(unravelled(gathers.select(elements, {0: places}, 0, mode), a), values)


def place(arr: Any, mask: Any, vals: Any) -> None:
    is_set = traced(mask).astype(bool).reshape(-1)
    values = traced(vals).astype(_written(arr).dtype).take(is_set.cumsum() - 1, mode="wrap")
    indexing.write(arr, np.where(is_set.reshape(arr.shape), values.reshape(arr.shape), arr))


def _written(a: Any) -> Array:
    if not isinstance(a, TracedArray):
        raise FusecTypeError("only arrays from zeros(), empty() and the like can take a traced result in place")
    return a


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    bins, length = traced(x), operator.index(minlength)
    if not length:
        raise FusecTypeError("bincount cannot be traced without minlength, since its shape depends on data: give it")
    if bins.ndim != 1 or (weights is not None and traced(weights).shape != bins.shape):
        raise FusecValueError("bincount takes a vector, and as many weights")
    bins = bins.astype(np.int64, casting="safe")
    raise_where((bins < 0) | (bins >= length), f"bincount is traced only for values from 0 to below minlength={length}")
    terms = full(bins.shape, 1) if weights is None else traced(weights).astype(float, casting="safe")
    selection = gathers.select(full(length, 0, terms.ir_dtype), {0: bins}, 0, "forward", unchecked=[0])
    return scatters.accumulated(selection, terms.operand)


def _reducer(name: str, method: str, dtype: np.dtype) -> str:
    reducer = _REDUCERS.get(name) or (_ON_BOOLS.get(name) if dtype.kind == "b" else None)
    if reducer is None or (dtype.kind == "c" and reducer not in ("add", "multiply")):
        raise FusecTypeError(
            f"{name}.{method} cannot be traced for {dtype}: use add, multiply, maximum or minimum, "
            "or call it outside the fused function"
        )
    return reducer


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    dtype, name = _written(a).dtype, ufunc.__name__
    reducer = _reducer("add" if name == "subtract" and dtype.kind != "b" else name, "at", dtype)
    values = full((), b, np.result_type(dtype, b)) if is_number(b) else traced(b)
    # NumPy converts after each step. For these that comes to the same as converting the values first.
    is_ring = reducer in ("add", "multiply") and {dtype.kind, values.ir_dtype.kind} <= set("iu")
    is_ring &= np.result_type(dtype, values.dtype).kind in "iu"
    if not (is_ring or can_cast(values.ir_dtype, a.ir_dtype, "same_kind" if dtype.kind in "fc" else "safe")):
        raise FusecTypeError(f"{name}.at cannot be traced for {values.ir_dtype} values in {dtype}: use astype() first")
    values = values.astype(dtype, copy=False)
    indexing.accumulate_item(a, indices, np.negative(values) if name == "subtract" else values, reducer)


def _scatter(ufunc: np.ufunc, a: Any, slices: Any, value: Any) -> None:
    at(ufunc, a, slices, value if is_number(value) else traced(value).astype(_written(a).dtype, copy=False))


def reduceat(ufunc: np.ufunc, a: Array, indices: Any, axis: int = 0) -> Array:
    """A segment runs up to the next start. If that is not after its own, it is its first element alone."""
    reducer, axis = _reducer(ufunc.__name__, "reduceat", a.dtype), views.axis_number(axis, a.ndim)
    starts, length = traced(indices), a.shape[axis]
    if starts.ndim != 1:
        raise FusecValueError(f"reduceat takes a vector of starts, not an array of shape {starts.shape}")
    start = identity(reducer, as_dtype(a.dtype)).value
    totals: Array = full([*a.shape[:axis], len(starts), *a.shape[axis + 1 :]], np.asarray(start, a.dtype))
    if not len(starts):
        return totals
    if (known := constants.host_values(starts)) is not None:
        rows, numbers = _members(known, length)
        terms = a if np.array_equal(rows, np.arange(length)) else a.take(rows, axis)
        return scatters.accumulated(gathers.select(totals, {axis: numbers}, axis), terms.operand, reducer)
    starts = checked(starts, length)
    raise_where(starts[1:] < starts[:-1], "reduceat is traced only for starts that are in order, or are constants")
    selection = gathers.select(totals, {axis: segment_numbers(starts, length)}, axis, "forward", unchecked=[axis])
    is_empty = starts == np.append(starts[1:], length)
    totals = scatters.accumulated(selection, a.operand, reducer)
    return np.where(is_empty.reshape(-1, *[1] * (a.ndim - axis - 1)), gathers.gather(a, starts, axis, "clip"), totals)


def _members(starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of all segments' elements, and the number of each one's segment."""
    for start in starts[(starts < 0) | (starts >= length)]:
        raise FusecIndexError(f"index {start} is out of range for an extent of {length}")
    starts = starts.astype(np.int64, casting="same_kind")
    counts = np.maximum(np.diff(starts, append=length), 1)
    numbers = np.repeat(np.arange(len(starts)), counts)
    return np.arange(len(numbers)) + (starts + counts - counts.cumsum())[numbers], numbers


FUNCTIONS: dict[str, Operation] = {
    each.__name__: each for each in (ix_, take_along_axis, put_along_axis, put, place, bincount)
}

OF_CUPYX: dict[str, Operation] = {
    f"scatter_{name[:3]}": partial(_scatter, getattr(np, name)) for name in ("add", "maximum", "minimum")
}
