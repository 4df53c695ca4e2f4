"""Convolutions and pooling, as products and reductions over a view of overlapping windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from fusec.frontend.operands import axes
from fusec.frontend.tracing.operations import reductions, scatters, views
from fusec.frontend.tracing.operations.creation import full, positions
from fusec.frontend.tracing.operations.gathers import Key, Selection
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation import folds
from fusec.integrations.jax.translation.arrays import chosen, constant, following, mapped, order, tested
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule
from fusec.integrations.jax.translation.shapes import padded
from fusec.integrations.jax.translation.steps import Step
from fusec.ir.dtypes import DType
from fusec.ir.expr import apply
from fusec.ir.graph import Affine, Position

_SELECTORS = {"ge": "maximum", "le": "minimum"}


def _taken(
    a: TracedArray, fill: TracedArray, sizes: Sequence[int], strides: Sequence[int], *spacing: Sequence
) -> TracedArray:
    """Each of the last axes keeps one place for each window, and a further axis runs within it.

    The spacing is the padding, the dilation of the array and that of the windows.
    """
    (padding, spread, dilations), first = spacing, a.ndim - len(sizes)
    widths = [(int(before), int(after), int(step) - 1) for (before, after), step in zip(padding, spread)]
    a, own = padded(a, fill, [(0, 0, 0)] * first + widths), axes(a.ndim + len(sizes))
    subscripts, shape = list(own[: a.ndim]), list(a.shape)
    for axis, (size, stride, dilation) in enumerate(zip(*(map(int, x) for x in (sizes, strides, dilations))), first):
        shape[axis] = max((a.shape[axis] - max((size - 1) * dilation + 1, 0)) // stride + 1, 0)
        subscripts[axis] = own[axis] * stride + own[axis + len(sizes)] * (dilation if size > 1 else 0)
    shape += map(int, sizes)
    return a.seen_as(subscripts, shape) if all(shape) else full(shape, fill)


def _convolution(step: Step, a: TracedArray, filters: TracedArray) -> TracedArray:
    params, (their_order, filters_order, result_order) = step.params, step.params["dimension_numbers"]
    if not all((*step.shape, *filters.shape)):
        return full(step.shape, 0, step.dtype)
    a, filters = views.transpose(a, their_order), views.transpose(filters, filters_order)
    spacing = params["padding"], params["lhs_dilation"], params["rhs_dilation"]
    patches = _taken(a, constant(0, a.ir_dtype), filters.shape[2:], params["window_strides"], *spacing)
    groups, rank = params["feature_group_count"] * params["batch_group_count"], a.ndim - 2
    group, batch, channel, feature, *spatial = range(4 + 2 * rank)
    axis, labels = (0, [group, batch, channel]) if params["batch_group_count"] > 1 else (1, [batch, group, channel])
    terms = [*labels, *spatial], [group, feature, channel, *spatial[rank:]], [batch, group, feature, *spatial[:rank]]
    result = folds.product(_grouped(patches, axis, groups), _grouped(filters, 0, groups), terms, step.dtype)
    merged = views.reshape(result, [step.shape[each] for each in result_order])
    return views.moveaxis(merged, range(merged.ndim), result_order)


def _grouped(a: TracedArray, axis: int, groups: int) -> TracedArray:
    return views.reshape(a, [*a.shape[:axis], groups, a.shape[axis] // groups, *a.shape[axis + 1 :]])


def _pooled(step: Step, a: TracedArray, fill: TracedArray) -> TracedArray:
    params, ones = step.params, [1] * a.ndim
    spacing = params["padding"], params.get("base_dilation", ones), params.get("window_dilation", ones)
    return _taken(a, fill, params["window_dimensions"], params["window_strides"], *spacing)


def _within(windows: TracedArray) -> range:
    return range(windows.ndim // 2, windows.ndim)


def _ranks(windows: TracedArray) -> TracedArray:
    """The position of each element in its window, in C order."""
    sizes = windows.shape[windows.ndim // 2 :]
    return positions(sizes, *range(len(sizes)))


def _first_extreme(reducer: str, step: Step, a: TracedArray) -> TracedArray:
    """For each window, the rank of the element that takes its whole derivative."""
    windows = _pooled(step, a, reductions.neutral(reducer, a.ir_dtype))
    extremes = views.expand_dims(folds.reduced(reducer, windows, _within(windows)), _within(windows))
    is_extreme = mapped(lambda x, top: x.equals(top) + x.differs(x), windows, extremes, dtype=DType.BOOL)
    ranks = chosen(is_extreme, _ranks(windows), constant(math.prod(_ranks(windows).shape), DType.INT64))
    return folds.reduced("minimum", ranks, _within(windows))


def _at_extremes(reducer: str, step: Step, values: TracedArray, a: TracedArray) -> TracedArray:
    """The values at the places of the array's extremes."""
    windows = _pooled(step, values, zero := constant(0, values.ir_dtype))
    first = views.expand_dims(_first_extreme(reducer, step, a), _within(windows))
    return folds.reduced("add", chosen(tested("equal", _ranks(windows), first), windows, zero), _within(windows))


def _pool(reducer: str, step: Step, a: TracedArray) -> TracedArray:
    if reducer != "add" and a.ir_dtype.kind == "c":
        raise refusal(step, "its operand is complex")
    windows = _pooled(step, a, reductions.neutral(reducer, a.ir_dtype))
    result = folds.reduced(reducer, windows, _within(windows))
    return following(result, _at_extremes(reducer, step, a, a)) if order() and reducer != "add" else result


def _pool_by_function(step: Step, *operands: TracedArray) -> Sequence[TracedArray]:
    if step.params["consts"]:
        raise refusal(step, "its function reads other arrays")
    starts = operands[len(operands) // 2 :]
    windows = [_pooled(step, a, start) for a, start in zip(operands, starts)]
    return folds.by_function(step, windows, starts, _within(windows[0]))


def _gather_extremes(step: Step, values: TracedArray, a: TracedArray) -> TracedArray:
    return _at_extremes(_SELECTORS[step.params["select_prim"].name], step, values, a)


def _scatter_extremes(step: Step, values: TracedArray, a: TracedArray) -> TracedArray:
    """Adds each window's value at the place of its extreme, as the gradient of pooling does."""
    params, record = step.params, recording()
    rest = _first_extreme(_SELECTORS[params["select_prim"].name], step, a).operand.element
    subscripts: list[Affine | Key] = []
    for axis, own in reversed([*enumerate(axes(a.ndim))]):
        size, stride = int(params["window_dimensions"][axis]), int(params["window_strides"][axis])
        start, extent = own * stride + -int(params["padding"][axis][0]), record.number(size, DType.INT64)
        is_kept = size == 1 and start == own and values.shape[axis] == a.shape[axis]
        key = Key(apply("add", Position(start), apply("remainder", rest, extent)), is_checked=False)
        subscripts.insert(0, own if is_kept else key)
        rest = apply("floor_divide", rest, extent) if size > 1 else rest
    selection = Selection(full(a.shape, constant(0, values.ir_dtype)), values.shape, tuple(subscripts))
    return scatters.accumulated(selection, values.operand)


RULES: dict[str, Rule] = {
    **{f"reduce_window_{name}": partial(_pool, folds.REDUCERS[name]) for name in ("sum", "max", "min")},
    **{"conv_general_dilated": _convolution, "reduce_window": _pool_by_function},
    **{"select_and_gather_add": _gather_extremes, "select_and_scatter_add": _scatter_extremes},
}
