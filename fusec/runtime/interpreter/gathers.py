"""Gathers. One that reshapes or pads is a view. The others are look-ups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from math import prod
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.runtime.interpreter.builder import Builder
from fusec.runtime.interpreter.reads import Form, Stored, positions, readable, take
from fusec.runtime.interpreter.steps import (
    NO_AXIS,
    Array,
    Axis,
    Kind,
    Step,
    Value,
    dense_strides,
)

# A tensor is padded with zeros only if that makes it at most so many times the tensor and the result together.
_MOST_PADDING = 4
_MOST_UNREAD_ROWS = 8
_INT = DType.INT64


class Digit(NamedTuple):
    """The subscript `form // weight % base`, of which reshapes are made. Without a base it is the leading digit."""

    form: Form
    weight: int = 1
    base: int | None = None


def gather(builder: Builder, tensor: Stored, digits: Sequence[Digit | None], value: Callable[[int], Value]) -> Value:
    """A Gather. Each subscript is a digit if it is one, and `value` computes the subscript of one dimension."""
    extents = builder.extents
    if not all(tensor.shape):
        return builder.constant(0, tensor.dtype)
    if tensor.dtype.is_half:  # not all libraries have a number for its zero
        bits = gather(builder, tensor._replace(dtype=DType.INT16), digits, value)
        return builder.stored(bits).as_dtype(tensor.dtype)
    tensor, forms = _reshaped(builder, tensor, digits)
    if all(forms) and (view := _padded(builder, tensor, [form for form in forms if form])):
        return readable(builder, view)

    keys = {
        at: value(at) for at, form in enumerate(forms) if not (form and _is_within(form, tensor.shape[at], extents))
    }
    # An axis of the keys is no axis of the table, so a subscript that has one is a key too.
    while True:
        keyed = {axis for key in keys.values() if isinstance(key, Array) for axis in key.strides}
        tied = [at for at, form in enumerate(forms) if form and at not in keys and keyed.intersection(dict(form.terms))]
        if not tied:
            break
        keys |= {at: positions(builder, forms[at] or Form()) for at in tied}
    axes = {at: builder.axis(tensor.shape[at]) for at in sorted(keys, key=lambda at: -abs(tensor.strides[at]))}
    table = tensor.at([Form(((axes[at], 1),)) if at in keys else form or Form() for at, form in enumerate(forms)])

    subscripts = [(keys[at], tensor.shape[at]) for at in axes]
    key = flat_key(builder, subscripts) if len(subscripts) > 1 else subscripts[0][0]
    has_gaps = _is_too_large_to_copy(builder, table, [*axes.values()], key)
    if builder.backend.takes_zeros and not has_gaps:
        return take(builder, readable(builder, table), [*axes.values()], builder.stored(key))
    is_outside = strays(builder, key, builder.volume(axes.values()))
    if has_gaps:
        table, key = _flattened(builder, table, {axes[at]: keys[at] for at in axes})
        axes = dict(enumerate(table.strides))
    if has_gaps or not builder.backend.takes_any_position:  # the gaps in a table are not ours to read
        key = builder.apply("select", [is_outside, builder.constant(0, _INT), key], _INT)
    result = take(builder, readable(builder, table), [*axes.values()], builder.stored(key))
    _zero_where(builder, builder.stored(is_outside), result)
    return result


def _is_too_large_to_copy(builder: Builder, table: Array, keyed: list[Axis], key: Value) -> bool:
    """A library looks up only in a table without gaps, so it would copy all of any other for the sake of a few rows."""
    rows = builder.volume(key.strides) if isinstance(key, Array) else 1
    if builder.volume(keyed) <= _MOST_UNREAD_ROWS * rows:
        return False
    varying = [axis for axis in table.order if axis in keyed or table.strides[axis]]
    strides, _ = dense_strides(varying, builder.extents, table.dtype.itemsize)
    return any(table.strides[axis] != strides[axis] and builder.extents[axis] > 1 for axis in varying)


def _flattened(builder: Builder, table: Array, keys: dict[Axis, Value]) -> tuple[Array, Value]:
    """All the memory that a table spans as one vector, and the place in it of each element that the keys choose."""
    size = table.dtype.itemsize
    terms = [(axis, stride // size) for axis, stride in table.strides.items() if stride]
    low, high = Form(tuple(terms)).span(builder.extents)
    place: Value = builder.constant(-low, _INT)
    for axis, key in keys.items():
        step = builder.apply("multiply", [key, builder.constant(table.strides[axis] // size, _INT)], _INT)
        place = builder.apply("add", [place, step], _INT)
    within = positions(builder, Form(tuple([term for term in terms if term[0] not in keys])))
    place = builder.stored(builder.apply("add", [place, within], _INT))
    broadcast = [axis for axis in table.strides if axis not in keys]
    vector = table.along({builder.axis(high - low + 1): size}, low * size)
    return vector, place.along(dict.fromkeys(broadcast, 0) | place.strides)


def strays(builder: Builder, subscript: Value, extent: int) -> Value:
    """A negative subscript is huge as an unsigned number, so one comparison sees both ends."""
    unsigned = builder.apply("cast", [subscript], DType.UINT64)
    return builder.apply("less_equal", [builder.constant(extent, DType.UINT64), unsigned], DType.BOOL)


def flat_key(builder: Builder, subscripts: Sequence[tuple[Value, int]]) -> Value:
    """One key for subscripts, each with its extent and the slowest first. If any strays, it is past the last row.

    Each is checked before they broadcast together, when it has far fewer elements.
    """
    step = prod([extent for _, extent in subscripts])
    count, parts = builder.constant(step, _INT), []
    for subscript, extent in subscripts:
        step //= max(extent, 1)
        scaled = subscript if step == 1 else builder.apply("multiply", [subscript, builder.constant(step, _INT)], _INT)
        parts.append(builder.apply("select", [strays(builder, subscript, extent), count, scaled], _INT))
    return reduce(lambda key, part: builder.apply("add", [key, part], _INT), parts)


def _is_within(form: Form, extent: int, extents: Sequence[int]) -> bool:
    low, high = form.span(extents)
    return low >= 0 and high < extent


def _whole(builder: Builder, tensor: Stored) -> tuple[list[Axis], Array]:
    axes = [builder.axis(extent) for extent in tensor.shape]
    strides = {axis: stride for axis, stride, extent in zip(axes, tensor.strides, tensor.shape) if extent > 1}
    return axes, readable(builder, Array(tensor.buffer, tensor.offset, tensor.dtype, strides))


def _reshaped(builder: Builder, tensor: Stored, digits: Sequence[Digit | None]) -> tuple[Stored, list[Form | None]]:
    """Merges the dimensions that are read at all the digits of one number. Gives each subscript that is then affine."""
    forms = [digit.form if digit and digit.weight == 1 and not digit.base else None for digit in digits]
    numbers: dict[Form, list[tuple[int, int, int | None]]] = {}
    for at, digit in enumerate(digits):
        if digit and not forms[at]:
            numbers.setdefault(digit.form, []).append((digit.weight, at, digit.base))
    merged: list[tuple[Form, list[int]]] = []
    for form, places in numbers.items():
        places.sort()
        weight = 1
        for own, at, base in places:
            weight = weight * tensor.shape[at] if own == weight and base in (None, tensor.shape[at]) else 0
        if _is_within(form, weight, builder.extents) and all(base for _, _, base in places[:-1]):
            merged.append((form, [at for _, at, _ in reversed(places)]))
    strides, shape = tensor.strides, list(tensor.shape)
    if any(strides[slow] != strides[fast] * shape[fast] for _, run in merged for slow, fast in pairwise(run)):
        axes, source = _whole(builder, tensor)
        runs: dict[int, list[int]] = {run[0]: run for _, run in merged} | {
            at: [] for _, run in merged for at in run[1:]
        }
        copy = builder.temporary(tensor.dtype, [axes[each] for at in range(len(axes)) for each in runs.get(at, [at])])
        builder.copy(source, copy)
        tensor = Stored(copy.buffer, 0, tensor.dtype, shape, [copy.strides[axis] for axis in axes])
    for form, run in merged:
        extent = prod([shape[at] for at in run])
        for at in run:
            forms[at], shape[at] = (form, extent) if at == run[-1] else (Form(), 1)
    return tensor._replace(shape=shape), forms


def _padded(builder: Builder, tensor: Stored, forms: list[Form]) -> Array | None:
    """A view for affine subscripts. If some lie outside the tensor, it is a view of a copy that has zeros there."""
    spans = [form.span(builder.extents) for form in forms]
    if all(low >= 0 and high < extent for (low, high), extent in zip(spans, tensor.shape)):
        return tensor.at(forms)
    lengths = [high - low + 1 for low, high in spans]
    points = builder.volume({axis for form in forms for axis, _ in form.terms})
    if prod(lengths) > _MOST_PADDING * (points + prod(tensor.shape)):
        return None
    axes = [builder.axis(length) for length in lengths]
    whole = builder.temporary(tensor.dtype, axes)
    builder.copy(builder.constant(0, tensor.dtype), whole)
    strides = [whole.strides[axis] for axis in axes]
    padded = Stored(
        whole.buffer, -sum(low * stride for (low, _), stride in zip(spans, strides)), whole.dtype, (), strides
    )
    inside = [range(max(low, 0), min(high + 1, extent)) for (low, high), extent in zip(spans, tensor.shape)]
    if all(inside):
        part = [Form(((builder.axis(len(each)), 1),) if len(each) > 1 else (), each.start) for each in inside]
        builder.copy(readable(builder, tensor.at(part)), padded.at(part))
    return padded.at(forms)


def _zero_where(builder: Builder, mask: Array, array: Array) -> None:
    view = builder.view(array, [axis for axis in array.order if array.strides[axis]])
    strides = tuple([mask.strides.get(axis, 0) for axis in view.axes])
    axes = tuple([axis if stride else NO_AXIS for axis, stride in zip(view.axes, strides)])
    shape = tuple([extent if stride else 1 for extent, stride in zip(view.shape, strides)])
    masks = view._replace(buffer=mask.buffer, offset=mask.offset, dtype=mask.dtype, axes=axes, shape=shape)
    bind, seconds = builder.backend.zero_where(), builder.backend.rates.call
    builder.steps.append(Step("zero where", Kind.STREAMING, bind, (masks._replace(strides=strides), view), seconds))
