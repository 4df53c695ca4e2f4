"""Arrays whose elements are another's, padded, rotated or repeated."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.operands import axes as own_axes
from fusec.frontend.tracing.operations import constants, indexing, views
from fusec.frontend.tracing.operations.creation import array_of, full, positions, whole_numbers
from fusec.frontend.tracing.operations.elementwise import on_arrays
from fusec.frontend.tracing.operations.indexing import sliced
from fusec.frontend.tracing.values import TracedArray, pinned

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(a: TracedArray, widths: Sequence[Sequence[int]], mode: str = "constant", value: Any = 0) -> TracedArray:
    """A new array. `widths` has the numbers of elements to add before and after, for each axis."""
    for axis, (before, after) in zip(range(a.ndim), widths, strict=True):
        a = pad_axis(a, axis, before, after, mode, value)
    return TracedArray.of(a.operand)


def pad_axis(a: TracedArray, axis: int, before: int, after: int, mode: str = "constant", value: Any = 0) -> TracedArray:
    """Pads one axis, in one of NumPy's modes. Gives the array itself if there is nothing to add."""
    (before, after), length = whole_numbers([before, after]), a.shape[axis]
    if min(before, after) < 0:
        raise FusecValueError(f"an axis cannot be padded by a negative width, as in {(before, after)}")
    if not (before or after):
        return a
    if mode == "constant":
        result = full(_with_extent(a, axis, before + length + after), value, a.ir_dtype)
        indexing.write(sliced(result, axis, before, before + length), a)
        return result
    if not length:
        raise FusecValueError(f"an empty axis cannot be padded in the mode {mode!r}")
    if mode == "edge" or length == 1:
        head = views.broadcast_to(sliced(a, axis, 0, 1), _with_extent(a, axis, before))
        tail = views.broadcast_to(sliced(a, axis, -1, length), _with_extent(a, axis, after))
        return indexing.concatenate([head, a, tail], axis)
    source, skipped = a if mode == "wrap" else views.flip(a, axis), int(mode == "reflect")
    if max(before, after) <= length - skipped:
        head = sliced(source, axis, length - skipped - before, length - skipped)
        return indexing.concatenate([head, a, sliced(source, axis, skipped, skipped + after)], axis)
    period = a if mode == "wrap" else indexing.concatenate([a, sliced(source, axis, skipped, length - skipped)], axis)
    places = on_arrays("subtract", positions([before + length + after], 0), before)
    return indexing.take(period, places, axis, mode="wrap")


def _with_extent(a: TracedArray, axis: int, extent: int) -> list[int]:
    return [*a.shape[:axis], extent, *a.shape[axis + 1 :]]


def roll(a: Any, shift: Any, axis: Any = None) -> TracedArray:
    a = array_of(a)
    if axis is None:
        return TracedArray.of(views.reshape(roll(views.reshape(a, -1), shift, 0), a.shape).operand)
    for steps, each in np.broadcast(whole_numbers(shift), whole_numbers(axis)):
        along = views.axis_number(each, a.ndim)
        if (length := a.shape[along]) and steps % length:
            a = indexing.concatenate(indexing.cut(a, [0, int(-steps % length), length], along)[::-1], along)
    return TracedArray.of(a.operand)


def repeat(a: Any, repeats: Any, axis: int | None = None) -> TracedArray:
    """Repeats each element. The counts are one number, or one for each element."""
    a = array_of(a)
    if axis is None or not a.ndim:
        a, axis = views.reshape(a, -1), axis or 0
    axis = views.axis_number(axis, a.ndim)
    if isinstance(repeats, TracedArray) and (repeats := constants.known_values(repeats)) is None:
        raise FusecTypeError("counts that are an argument's data give a shape that is not known: pass them as a tuple")
    counts = whole_numbers(pinned(repeats))
    if len(counts) != 1:
        return indexing.take(a, np.repeat(np.arange(a.shape[axis]), counts), axis)
    if counts[0] < 0:
        raise FusecValueError(f"an element cannot be repeated {counts[0]} times")
    copies = views.broadcast_to(views.expand_dims(a, axis + 1), [*a.shape[: axis + 1], *counts, *a.shape[axis + 1 :]])
    return TracedArray.of(views.reshape(copies, _with_extent(a, axis, a.shape[axis] * counts[0])).operand)


def tile(A: Any, reps: Any) -> TracedArray:
    """Repeats the whole array along each axis. The array or the counts get leading ones to match the other."""
    a, counts = array_of(A), whole_numbers(reps)
    a = views.expand_dims(a, range(len(counts) - a.ndim))
    for axis, count in enumerate(counts, a.ndim - len(counts)):
        if count != 1:
            copies = views.broadcast_to(views.expand_dims(a, axis), [*a.shape[:axis], count, *a.shape[axis:]])
            a = views.reshape(copies, _with_extent(a, axis, count * a.shape[axis]))
    return TracedArray.of(a.operand)


def windows(a: TracedArray, axis: int, size: int, step: int = 1) -> TracedArray:
    """The windows along an axis, whose elements make a new last axis. They cost no Op."""
    axis, size, step = views.axis_number(axis, a.ndim), operator.index(size), operator.index(step)
    if not 0 <= size <= a.shape[axis] or step < 1:
        raise FusecValueError(f"an axis of {a.shape[axis]} has no windows of size {size} and step {step}")
    *subscripts, within = own_axes(a.ndim + 1)
    subscripts[axis] = subscripts[axis] * step + within
    view = a.seen_as(subscripts, [*_with_extent(a, axis, (a.shape[axis] - size) // step + 1), size])
    return TracedArray.of(view.operand, a.buffer.storage)
