"""Reading parts of arrays, and writing them: a write defines a new value for the whole Buffer."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import convert
from fusec.frontend.operands import ZERO, Operand, axes
from fusec.frontend.tracing import creation, views
from fusec.frontend.tracing.creation import array_of, operand_of
from fusec.frontend.tracing.elementwise import where
from fusec.frontend.tracing.recording import check_rank, recording
from fusec.frontend.tracing.values import TracedArray, is_number
from fusec.ir.dtypes import DType, promote
from fusec.ir.expr import TRUE, Const, Expr, apply, cast, product
from fusec.ir.graph import Affine, Gather, Position, indices_in

_ALL = slice(None)


def get_item(a: TracedArray, key: Any) -> TracedArray:
    given = key if isinstance(key, tuple) else (key,)
    keys = _one_for_each_axis(given, a.shape)
    arrays = [number for number, each in enumerate(keys) if _is_array(each)]
    if not arrays:
        view = _sliced(a, keys)
        is_numpy_scalar = not view.shape and all(map(is_number, given)) and not recording().is_torch
        return TracedArray.of(view.operand) if is_numpy_scalar else view
    if len(arrays) > 1:
        raise FusecTypeError("indexing with more than one array cannot be traced")
    (number,) = arrays
    axis, indices = sum(not is_number(each) for each in keys[:number]), array_of(keys[number])
    result = take(_sliced(a, [*keys[:number], _ALL, *keys[number + 1 :]]), indices, axis)
    # NumPy counts integers as index arrays here, and puts the new axes first unless all of them are adjacent.
    advanced = [number for number, each in enumerate(given) if is_number(each) or _is_array(each)]
    if advanced[-1] - advanced[0] < len(advanced) or recording().is_torch:
        return result
    return views.moveaxis(result, range(axis, axis + indices.ndim), range(indices.ndim))


def _is_array(key: Any) -> bool:
    return not (key is None or key is ... or isinstance(key, slice) or is_number(key))


def _one_for_each_axis(keys: Sequence[Any], shape: Sequence[int]) -> list[Any]:
    if any(isinstance(each, bool | np.bool_) for each in keys):
        raise FusecTypeError("indexing with True or False cannot be traced")
    dots = [number for number, each in enumerate(keys) if each is ...] or [len(keys)]
    spare = len(shape) - sum(each is not None and each is not ... for each in keys)
    if spare < 0 or len(dots) > 1:
        raise FusecValueError(f"too many indices for an array of shape {tuple(shape)}")
    return [*keys[: dots[0]], *[_ALL] * spare, *keys[dots[0] + 1 :]]


def _sliced(a: TracedArray, keys: Sequence[Any]) -> TracedArray:
    subscripts: list[Affine] = []
    shape: list[int] = []
    new_axes = axes(len(keys))
    for key in keys:
        if key is None:
            shape.append(1)
            continue
        extent = a.shape[len(subscripts)]
        if isinstance(key, slice):
            picked = range(extent)[key]
            step, start = picked.step if len(picked) > 1 else 1, picked.start if picked else 0
            subscripts.append(new_axes[len(shape)] * step + start)
            shape.append(len(picked))
        elif -extent <= (position := operator.index(key)) < extent:
            subscripts.append(Affine.of(position % extent))
        else:
            raise FusecValueError(f"index {position} is out of range for axis {len(subscripts)} of shape {a.shape}")
    check_rank(shape)
    return a.seen_as(subscripts, shape)


def cut(a: TracedArray, bounds: Sequence[int], axis: int = 0) -> list[TracedArray]:
    """The views from each of `bounds` to the next."""
    before = [_ALL] * views.axis_number(axis, a.ndim)
    return [get_item(a, (*before, slice(start, stop))) for start, stop in pairwise(bounds)]


def take(a: Any, indices: Any, axis: int | None = None) -> TracedArray:
    """An index out of range gives 0: a kernel cannot raise."""
    a, chosen, record = array_of(a), operand_of(indices), recording()
    if chosen.dtype.kind not in "iu":
        raise FusecTypeError(f"indexing with a {chosen.dtype} array cannot be traced: use integers, or where()")
    if axis is None:
        a, axis = views.reshape(a, -1), 0
    start = views.axis_number(axis, a.ndim)
    stop, tensor = start + len(chosen.shape), record.stored(a.operand)

    def element(at: Sequence[Affine]) -> Expr:
        index, extent = cast(chosen.at(at[start:stop]), DType.INT64), record.builder.number(a.shape[start], DType.INT64)
        wrapped = apply("select", apply("less", index, Const(0, DType.INT64)), apply("add", index, extent), index)
        return Gather(tensor, (*map(Position, at[:start]), wrapped, *map(Position, at[stop:])))

    return TracedArray.of(record.define([*a.shape[:start], *chosen.shape, *a.shape[start + 1 :]], element))


def set_item(a: TracedArray, key: Any, value: Any) -> None:
    if isinstance(key, TracedArray) and key.operand.dtype is DType.BOOL and key.shape == a.shape and is_number(value):
        return write(a, where(key, value, a))
    keys = _one_for_each_axis(key if isinstance(key, tuple) else (key,), a.shape)
    if any(map(_is_array, keys)):
        raise FusecTypeError("assigning through an index array cannot be traced: use slices, or where()")
    target = _sliced(a, keys)
    # After `a[i] += b` Python stores the view that it has just changed.
    if not (isinstance(value, TracedArray) and vars(value) == vars(target)):
        write(target, value)


def write(target: TracedArray, value: Any) -> None:
    source = array_of(value)
    while source.ndim > target.ndim and source.shape[0] == 1:
        source = views.squeeze(source, 0)
    old = target.buffer.read()
    new = views.broadcast_to(creation.astype(source, old.dtype, copy=False), target.shape).operand
    if target.subscripts == axes(target.ndim) and target.shape == old.shape:
        target.buffer.write(new)
    elif all(target.shape):
        target.buffer.write(recording().define(old.shape, lambda at: _updated(target, old, new, at)))


def _updated(target: TracedArray, old: Operand, new: Operand, at: Sequence[Affine]) -> Expr:
    """The buffer's element at `at`: from `new` if `target` covers it."""
    record = recording()
    conditions: list[Expr] = []
    places: dict[Affine, Expr] = {}  # where along each of the target's axes the element is

    def number(value: int) -> Expr:
        return record.number(value, DType.INT64)

    lengths = dict(zip(axes(target.ndim), target.shape))
    for subscript, extent, own in zip(target.subscripts, old.shape, at):
        if not subscript.terms:
            conditions.append(apply("equal", Position(own), number(subscript.offset)))
            continue
        ((index, step),) = subscript.terms
        axis, place = Affine.of(index), Position((own + -subscript.offset) * (1 if step > 0 else -1))
        if lengths[axis] < extent:
            conditions.append(apply("less_equal", number(0), place))
            conditions.append(apply("less", place, number(lengths[axis] * abs(step))))
        if abs(step) > 1:
            conditions.append(apply("equal", apply("remainder", place, number(abs(step))), number(0)))
        along = place if abs(step) == 1 else apply("floor_divide", place, number(abs(step)))
        if places.setdefault(axis, along) is not along:
            conditions.append(apply("equal", places[axis], along))
    if any(axis not in places and length > 1 for axis, length in lengths.items()):
        raise FusecTypeError("a broadcast array cannot be changed in place: take a .copy() first")

    subscripts = [places.get(axis, Position(ZERO)) for axis in lengths]
    is_in_range = all(
        lengths[Affine.of(index)] == extent
        for each, extent in zip(target.subscripts, old.shape)
        for index, _ in each.terms
    )
    if is_in_range or not indices_in(new.element):
        fresh = new.at([each.at if isinstance(each, Position) else ZERO for each in subscripts])
    else:
        fresh = Gather(record.stored(new), tuple(subscripts))
    wide = old.dtype.arithmetic
    return convert(apply("select", product(conditions or [TRUE]), cast(fresh, wide), cast(old.at(at), wide)), old.dtype)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    parts = [array_of(each) for each in arrays]
    along, first = views.axis_number(axis, parts[0].ndim), parts[0].shape
    for part in parts:
        if part.ndim != len(first) or any(n != first[axis] for axis, n in enumerate(part.shape) if axis != along):
            raise FusecValueError(f"shapes {first} and {part.shape} cannot be joined along axis {along}")
    bounds = [0, *accumulate(part.shape[along] for part in parts)]
    dtype = promote(*{part.operand.dtype for part in parts})
    result = creation.full([*first[:along], bounds[-1], *first[along + 1 :]], 0, dtype)
    for target, part in zip(cut(result, bounds, along), parts):
        write(target, part)
    return result


def stack(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    return concatenate([views.expand_dims(array_of(each), axis) for each in arrays], axis)
