"""Transposes, reshapes and the like, with NumPy's signatures. All but a merging reshape cost no Op."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import numpy as np

from fusec.errors import FusecIndexError, FusecValueError
from fusec.frontend.operands import ZERO, Operand
from fusec.frontend.operands import axes as own_axes
from fusec.frontend.tracing.context import classes
from fusec.frontend.tracing.operations.creation import array_of, flat, whole_numbers
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Alias, TracedArray
from fusec.ir.dtypes import DType
from fusec.ir.expr import Expr, apply
from fusec.ir.graph import Affine, Gather, Position


def axis_numbers(axis: Any, rank: int) -> tuple[int, ...]:
    """The axes, checked and counted from the front. None stands for all of them."""
    given = range(rank) if axis is None else whole_numbers(axis)
    for number in given:
        if not -rank <= number < rank:
            raise FusecIndexError(f"axis {number} is out of range for an array of {rank} dimension(s)")
    numbers = tuple(number % rank for number in given)
    if len(set(numbers)) < len(numbers):
        raise FusecValueError(f"an axis is repeated in {given}")
    return numbers


def axis_number(axis: Any, rank: int) -> int:
    return axis_numbers(operator.index(axis), rank)[0]


def rearranged(a: TracedArray, sources: Sequence[int | None]) -> TracedArray:
    """The view whose axes are these of `a`. None is a new axis, and those left out are read at 0."""
    subscripts = dict(zip(sources, own_axes(len(sources))))
    shape = [1 if source is None else a.shape[source] for source in sources]
    return a.seen_as([subscripts.get(axis, ZERO) for axis in range(a.ndim)], shape)


def transpose(a: TracedArray, axes: Any = None) -> TracedArray:
    order = range(a.ndim)[::-1] if axes is None else axis_numbers(axes, a.ndim)
    if len(order) != a.ndim:
        raise FusecValueError(f"{len(order)} axes cannot order an array of shape {a.shape}")
    return rearranged(a, order)


def swapaxes(a: TracedArray, axis1: int, axis2: int) -> TracedArray:
    first, second = axis_number(axis1, a.ndim), axis_number(axis2, a.ndim)
    return rearranged(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def moveaxis(a: TracedArray, source: Any, destination: Any) -> TracedArray:
    moved = dict(zip(axis_numbers(destination, a.ndim), axis_numbers(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return rearranged(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


def expand_dims(a: TracedArray, axis: Any) -> TracedArray:
    rank = a.ndim + len(whole_numbers(axis))
    new, old = axis_numbers(axis, rank), iter(range(a.ndim))
    return rearranged(a, [None if each in new else next(old) for each in range(rank)])


def squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    chosen = axis_numbers(axis, a.ndim)
    if axis is not None and any(a.shape[each] != 1 for each in chosen):
        raise FusecValueError(f"cannot squeeze axis {axis} of shape {a.shape}: its extent is not 1")
    return rearranged(a, [each for each in range(a.ndim) if each not in chosen or a.shape[each] != 1])


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> TracedArray:
    a, shape = array_of(array), whole_numbers(shape)
    if np.broadcast_shapes(a.shape, shape) != shape:
        raise FusecValueError(f"shape {a.shape} cannot be broadcast to {shape}")
    ends = zip(a.shape[::-1], shape[::-1], own_axes(len(shape))[::-1])
    return a.seen_as([axis if old == new else ZERO for old, new, axis in ends][::-1], shape)


def read_only(function: Callable[..., TracedArray]) -> Callable[..., TracedArray]:
    """Adapts a function whose views NumPy, unlike other libraries, does not let be written."""

    @wraps(function)
    def adapted(*args: Any, **kwargs: Any) -> TracedArray:
        view = function(*args, **kwargs)
        object.__setattr__(view, "is_read_only", np.ndarray in classes.possible_classes(view))
        return view

    return adapted


def flip(m: TracedArray, axis: Any = None) -> TracedArray:
    subscripts = list(own_axes(m.ndim))
    for each in axis_numbers(axis, m.ndim):
        subscripts[each] = subscripts[each] * -1 + max(m.shape[each] - 1, 0)
    return m.seen_as(subscripts, m.shape)


def diagonal(a: TracedArray, offset: int = 0, axis1: int = 0, axis2: int = 1) -> TracedArray:
    (row, column), offset = axis_numbers([axis1, axis2], a.ndim), operator.index(offset)
    starts = {row: max(-offset, 0), column: max(offset, 0)}
    length = max(min(a.shape[axis] - start for axis, start in starts.items()), 0)
    others, (*kept, along) = [axis for axis in range(a.ndim) if axis not in starts], own_axes(a.ndim - 1)
    subscripts = dict(zip(others, kept)) | {axis: along + start for axis, start in starts.items()}
    return a.seen_as([subscripts[axis] for axis in range(a.ndim)], [*(a.shape[axis] for axis in others), length])


def reshape(a: TracedArray, shape: Any, order: str = "C") -> TracedArray:
    wanted, size = whole_numbers(shape), math.prod(a.shape)
    known = math.prod(extent for extent in wanted if extent != -1)
    shape = tuple(size // known if extent == -1 and known else extent for extent in wanted)
    if wanted.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != size:
        raise FusecValueError(f"an array of shape {a.shape} cannot be reshaped to {wanted}")
    if order == "F":
        return transpose(reshape(transpose(a), shape[::-1]))
    if order != "C":
        raise FusecValueError(f"order={order!r} cannot be traced, since it depends on strides: use 'C' or 'F'")
    if not size:
        return TracedArray.of(Operand(recording().number(0, a.ir_dtype), shape), a.buffer.storage)
    groups = list(_groups(a.shape, shape))
    if any(len(old) > 1 for old, _ in groups):
        return _alias(a, _merged(a.operand, shape, groups), "C")
    subscripts = {old[0]: _flat_within(new, own_axes(len(shape)), shape) for old, new in groups}
    view = a.seen_as([subscripts.get(axis, ZERO) for axis in range(a.ndim)], shape)
    return view if all(len(new) == 1 for _, new in groups) else _alias(a, view.operand, None)


def _alias(a: TracedArray, reshaped: Operand, order: str | None) -> TracedArray:
    return Alias(a, reshaped, order, lambda value: a.__setitem__(..., reshape(value, a.shape))).as_array()


def ravel(a: TracedArray, order: str = "C") -> TracedArray:
    """Flattens an array. Unlike a reshape, it copies a vector whose elements are not adjacent."""
    vector = reshape(a, -1, order)
    is_whole = a.subscripts == own_axes(a.ndim) and a.shape == a.buffer.value.shape
    return vector if is_whole else TracedArray.of(vector.operand, a.buffer.storage)


Group = tuple[list[int], list[int]]


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[Group]:
    """The shortest runs of old and of new axes that hold the same elements. Extents of 1 are in none."""
    olds, news = (iter([axis for axis, extent in enumerate(shape) if extent > 1]) for shape in (old, new))
    for first in olds:
        left, right = [first], [next(news)]
        while excess := math.prod(old[axis] for axis in left) - math.prod(new[axis] for axis in right):
            run, more = (right, news) if excess > 0 else (left, olds)
            run.append(next(more))
        yield left, right


def _flat_within(run: Sequence[int], at: Sequence[Affine], shape: Sequence[int]) -> Affine:
    return flat([at[axis] for axis in run], [shape[axis] for axis in run])


def _merged(source: Operand, shape: Sequence[int], groups: Sequence[Group]) -> Operand:
    record = recording()
    tensor = record.stored(source)

    def element(at: Sequence[Affine]) -> Expr:
        subscripts: list[Expr] = [Position(ZERO)] * len(source.shape)
        for old, new in groups:
            rest: Expr = Position(_flat_within(new, at, shape))
            for axis in old[:0:-1]:
                extent = record.builder.number(source.shape[axis], DType.INT64)
                subscripts[axis], rest = apply("modulo", rest, extent), apply("quotient", rest, extent)
            subscripts[old[0]] = rest
        return Gather(tensor, tuple(subscripts))

    return record.define(shape, element)
