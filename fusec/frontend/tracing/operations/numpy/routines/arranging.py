"""Functions that put arrays together, or take them apart."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.tracing.operations import copies, views
from fusec.frontend.tracing.operations.creation import asarray, full, whole_numbers
from fusec.frontend.tracing.operations.indexing import sliced
from fusec.frontend.tracing.operations.numpy.routines.operands import (
    Array,
    alike,
    checked,
    counted,
    known,
    traced,
)
from fusec.frontend.tracing.operations.parts import Flat
from fusec.frontend.tracing.values import Operation, TracedArray, is_number, pinned


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Array, ...]:
    arrays = [*map(traced, args)]
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    return tuple(each if each.shape == shape else np.broadcast_to(each, shape) for each in arrays)


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise FusecValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    places = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [traced(x).reshape([-1 if axis == own else 1 for axis in range(len(xi))]) for x, own in zip(xi, places)]
    return tuple(each.copy() if copy else each for each in (lines if sparse else broadcast_arrays(*lines)))


def block(arrays: Any) -> Array:
    def rank(item: Any) -> int:
        return max(map(rank, item)) if isinstance(item, list) else traced(item).ndim

    def depth(item: Any) -> int:
        if not isinstance(item, list):
            return 0
        if len(depths := {*map(depth, item)}) != 1:
            raise FusecValueError("the lists that block() joins must be equally deep, and not empty")
        return 1 + depths.pop()

    def joined(item: Any, levels: int) -> Array:
        if not levels:
            return _with_rank(traced(item), ndim)
        return np.concatenate([joined(each, levels - 1) for each in item], -levels)

    ndim = max(depth(arrays), rank(arrays))
    return joined(arrays, depth(arrays)).copy()


def _with_rank(a: Array, rank: int) -> Array:
    return np.expand_dims(a, tuple(range(rank - a.ndim)))


def _along(a: Any, axis: int | None) -> tuple[Array, int]:
    """The array and its axis, where no axis means the flattened array."""
    a = traced(a)
    return (a.reshape(-1), 0) if axis is None else (a, views.axis_number(axis, a.ndim))


def append(arr: Any, values: Any, axis: int | None = None) -> Array:
    return np.concatenate([traced(arr), traced(values)], axis)


def require(a: Any, dtype: Any = None, requirements: Any = None) -> Array:
    asked = {each[0].upper() for each in requirements or ()}
    if not asked.isdisjoint("OW"):
        raise FusecTypeError("whether an array owns its memory or may be written cannot be traced: take a .copy()")
    order = next(iter(asked & {"C", "F"}), None)
    return asarray(a, dtype, order).in_order(order)


def delete(arr: Any, obj: Any, axis: int | None = None) -> Array:
    a, axis = _along(arr, axis)
    return a.take(np.delete(np.arange(a.shape[axis]), known(obj, "a position")), axis)


def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Array:
    (a, axis), places = _along(arr, axis), known(obj, "a position")
    length, new = a.shape[axis], _with_rank(traced(values).astype(a.dtype), a.ndim)
    places = np.arange(length)[places] if isinstance(places, slice) else np.asarray(places)
    new = new if places.ndim else np.moveaxis(new, 0, axis)
    places = np.flatnonzero(places) if places.dtype == bool else places.astype(np.intp).ravel()
    count = new.shape[axis] if places.size == 1 else places.size
    new = np.broadcast_to(new, [*a.shape[:axis], count, *a.shape[axis + 1 :]])
    return np.concatenate([a, new], axis).take(np.insert(np.arange(length), places, length + np.arange(count)), axis)


def compress(condition: Any, a: Any, axis: int | None = None) -> Array:
    return traced(a).take(np.flatnonzero(known(condition, "a condition")), axis)


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Array:
    x = traced(x)
    along = range(x.ndim) if axis is None else [views.axis_number(each, x.ndim) for each in whole_numbers(axis)]
    for each, size in zip(along, whole_numbers(window_shape), strict=True):
        x = copies.windows(x, each, size)
    return x


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Array:
    """The function is traced once for each slice."""
    a, axis = _along(arr, axis)
    rows = np.moveaxis(a, axis, -1)
    results = [traced(func1d(rows[at], *args, **kwargs)) for at in np.ndindex(rows.shape[:-1])]
    if not results:
        raise FusecValueError("apply_along_axis needs at least one slice")
    first = results[0]
    table = np.stack(results, dtype=first.dtype, casting="unsafe").reshape(rows.shape[:-1] + first.shape)
    return np.moveaxis(table, range(a.ndim - 1, table.ndim), range(axis, axis + first.ndim))


def copyto(dst: Array, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, TracedArray):
        raise FusecTypeError("only arrays from zeros(), empty() and the like can take a traced result in place")
    if is_number(src):  # a Python number adapts to any dtype of its own kind or above
        src = full((), src, dst.dtype) if casting == "unsafe" else alike(dst, src)[1]
    values = traced(src).astype(dst.dtype, casting=casting)
    dst[...] = values if where is True else np.where(where, values, dst)


def putmask(a: Array, mask: Any, values: Any) -> None:
    values = np.resize(traced(values), a.shape) if np.ndim(values) else values
    copyto(a, values, "unsafe", traced(mask).reshape(a.shape))


def fill_diagonal(a: Array, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise FusecValueError(f"an array of shape {a.shape} has no main diagonal")
    if wrap and a.ndim == 2:
        Flat(a)[:: a.shape[1] + 1] = val
        return
    while a.ndim > 1:
        a = views.diagonal(a)
    copyto(a, np.resize(traced(val), a.shape) if np.ndim(val) else val, "unsafe")


def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Array, ...]:
    shape, step = whole_numbers(shape), 1 if order == "F" else -1
    rest: Array = checked(traced(indices), math.prod(shape))
    digits = []
    for extent in shape[::step]:
        rest, digit = np.divmod(rest, extent)
        digits.append(digit)
    return tuple(digits[::step])


def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Array:
    dims = whole_numbers(dims)
    terms = list(
        zip(map(traced, multi_index), dims, [mode] * len(dims) if isinstance(mode, str) else mode, strict=True)
    )
    position: Array = 0
    for index, extent, each in terms[:: -1 if order == "F" else 1]:
        position = position * extent + (
            checked(index, extent) if each == "raise" else counted(extent).take(index, mode=each)
        )
    return position


def _bits(order: str) -> np.ndarray:
    return np.arange(8, dtype=np.uint8)[:: -1 if order == "big" else 1]


def packbits(a: Any, axis: int | None = None, bitorder: str = "big") -> Array:
    a, axis = _along(a, axis)
    bits = np.moveaxis(traced(copies.pad_axis(a != 0, axis, 0, -a.shape[axis] % 8)), axis, -1)
    octets = bits.reshape(*bits.shape[:-1], bits.shape[-1] // 8, 8)
    return np.moveaxis((octets << _bits(bitorder)).sum(-1, np.uint8), -1, axis)


def unpackbits(a: Any, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    a, axis = _along(a, axis)
    octets = np.moveaxis(a, axis, -1)
    bits = ((octets[..., None] >> _bits(bitorder)) & 1).reshape(*octets.shape[:-1], 8 * a.shape[axis])
    padded = copies.pad_axis(bits, bits.ndim - 1, 0, max((count or 0) - bits.shape[-1], 0))
    return np.moveaxis(sliced(padded, -1, 0, pinned(count)), -1, axis)


FUNCTIONS: dict[str, Operation] = {
    **{
        each.__name__: each
        for each in (broadcast_arrays, meshgrid, block, append, require, delete, insert, compress, apply_along_axis)
    },
    **{each.__name__: each for each in (copyto, putmask, fill_diagonal, unravel_index, ravel_multi_index)},
    **{
        "packbits": packbits,
        "unpackbits": unpackbits,
        "lib.stride_tricks.sliding_window_view": views.read_only(sliding_window_view),
    },
    "from_dlpack": asarray,
    "extract": lambda condition, arr: compress(condition, arr),
    "diagflat": lambda v, k=0: np.diag(traced(v).reshape(-1), k),
}
