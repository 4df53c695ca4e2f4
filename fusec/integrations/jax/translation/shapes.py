"""The primitives that make arrays, or that only move their elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from fusec.frontend.operands import ZERO, axes
from fusec.frontend.tracing.buffers import Buffer, Storage
from fusec.frontend.tracing.operations import copies, creation, indexing, views
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation import counters
from fusec.integrations.jax.translation.arrays import constant
from fusec.integrations.jax.translation.running import Rule
from fusec.integrations.jax.translation.steps import Step

_IDENTITIES = (
    *("copy", "stop_gradient", "name", "optimization_barrier", "stage"),
    *("device_put", "sharding_constraint", "reshard", "pvary"),
)
"""They say where a value lies, or how to compile it. The caller detaches the result of `stop_gradient`."""


class _Columns(Buffer):
    """Index arrays that have been joined along a last axis, only for a gather or a scatter to take them apart."""

    def __init__(self, joined: TracedArray, columns: Sequence[TracedArray]) -> None:
        super().__init__(joined.operand, Storage(), 0)
        self.columns = columns


def columns_of(a: TracedArray) -> Sequence[TracedArray]:
    """The slices along the last axis. Each of those that were joined keeps the axes along which it is broadcast."""
    is_whole = a.subscripts == axes(a.ndim) and a.shape == a.buffer.value.shape
    return a.buffer.columns if is_whole and isinstance(a.buffer, _Columns) else unstacked(a, a.ndim - 1)


def unstacked(a: TracedArray, axis: int) -> list[TracedArray]:
    return [views.squeeze(indexing.sliced(a, axis, at, at + 1), axis) for at in range(a.shape[axis])]


def spread(a: TracedArray, shape: Sequence[int], places: Sequence[int]) -> TracedArray:
    """A view of this shape, in which the array's axes have these places."""
    own = axes(len(shape))
    return a.seen_as([own[at] if extent == shape[at] else ZERO for at, extent in zip(places, a.shape)], shape)


def window(a: TracedArray, slices: Sequence[slice]) -> TracedArray:
    return indexing.get_item(a, (*slices, ...))


def padded(a: TracedArray, fill: TracedArray, widths: Sequence[Sequence[int]]) -> TracedArray:
    """Each axis has the numbers to add before, after and between its elements. The first two may be negative."""
    if not any(map(any, widths)):
        return a
    shape, inside, kept = [], [], []
    for extent, (before, after, between) in zip(a.shape, widths, strict=True):
        start, span = max(before, 0), extent + max(extent - 1, 0) * between
        shape.append(start + span + max(after, 0))
        inside.append(slice(start, start + span, between + 1))
        kept.append(slice(start - before, start + span + after))
    if tuple(shape) == a.shape:
        return window(a, kept)
    result = creation.full(shape, fill)
    indexing.write(window(result, inside), a)
    return window(TracedArray.of(result.operand), kept)


def _concatenate(step: Step, *parts: TracedArray) -> TracedArray:
    joined = indexing.concatenate(parts, axis := step.params["dimension"])
    if joined.ir_dtype.kind in "iu" and axis == joined.ndim - 1 and joined.shape[axis] == len(parts):
        columns = [column for part in parts for column in unstacked(part, axis)]
        return TracedArray(_Columns(joined, columns), axes(joined.ndim), joined.shape)
    return joined


def _reshape(step: Step, a: TracedArray) -> TracedArray:
    order = step.params["dimensions"]
    return views.reshape(a if order is None else views.transpose(a, order), step.shape)


def _slice(step: Step, a: TracedArray) -> TracedArray:
    strides = step.params["strides"] or [1] * a.ndim
    return window(a, [*map(slice, step.params["start_indices"], step.params["limit_indices"], strides)])


def _split(step: Step, a: TracedArray) -> list[TracedArray]:
    return indexing.cut(a, [0, *accumulate(map(int, step.params["sizes"]))], step.params["axis"])


def _iota(step: Step) -> TracedArray:
    axis = step.params["dimension"]
    return spread(counters.iota(step.shape[axis], step.dtype), step.shape, [axis])


RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES, lambda step, *arrays: arrays[0] if len(arrays) == 1 else arrays),
    **dict.fromkeys(("empty", "empty2"), lambda step: spread(constant(0, step.dtype), step.shape, ())),
    **{"concatenate": _concatenate, "reshape": _reshape, "slice": _slice, "split": _split, "iota": _iota},
    "broadcast_in_dim": lambda step, a: spread(a, step.shape, step.params["broadcast_dimensions"]),
    "transpose": lambda step, a: views.transpose(a, step.params["permutation"]),
    "squeeze": lambda step, a: views.squeeze(a, step.params["dimensions"]),
    "rev": lambda step, a: views.flip(a, step.params["dimensions"]),
    "pad": lambda step, a, fill: padded(a, fill, [[*map(int, each)] for each in step.params["padding_config"]]),
    "stack": lambda step, *parts: indexing.stack(parts, step.params["axis"]),
    "unstack": lambda step, a: unstacked(a, step.params["axis"]),
    "tile": lambda step, a: copies.tile(a, step.params["reps"]),
}
