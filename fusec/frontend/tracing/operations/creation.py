"""Arrays that a traced function makes from nothing, from numbers or by a change of dtype."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import as_dtype, can_cast, convert, is_scalar, limits, scalar_dtype
from fusec.frontend.operands import ZERO, Operand, axes
from fusec.frontend.tracing.buffers import Storage
from fusec.frontend.tracing.context import classes
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Alias, TracedArray, has_array, is_number, is_traced_scalar, pinned
from fusec.ir.dtypes import DType
from fusec.ir.expr import apply
from fusec.ir.graph import Affine, Position

_MADE_FROM_NUMBERS = "an array that this function made from plain numbers cannot be changed in place"


def operand_of(value: Any) -> Operand:
    """The Operand for a traced value, or for anything that `numpy.asarray` takes."""
    if isinstance(value, TracedArray):
        return value.operand
    if is_traced_scalar(value):
        return Operand(value.expr())
    if is_scalar(value):
        return Operand(recording().number(value, scalar_dtype(value)))
    if has_array(value):
        return operand_of(np.stack([*map(array_of, value)]))  # type: ignore[misc]
    if value is None or isinstance(value, str):
        raise FusecTypeError(f"expected an array or a number, not {value!r}")
    return constants.operand(value)


def array_of(value: Any) -> TracedArray:
    if isinstance(value, TracedArray):
        return value
    return TracedArray.of(operand_of(value), None if isinstance(value, list | tuple) else Storage(_MADE_FROM_NUMBERS))


def fresh(result: Operand) -> TracedArray:
    """A result of one of fusec's own calls, which gives a NumPy scalar in place of a NumPy array of rank 0."""
    array = TracedArray.of(result)
    return TracedArray.of(result, origin=classes.scalar_origin(array))


def flat(subscripts: Sequence[Affine], shape: Sequence[int]) -> Affine:
    """The position of an element in C order."""
    position = ZERO
    for subscript, extent in zip(subscripts, shape):
        position = position * extent + subscript
    return position


def whole_numbers(values: Any) -> tuple[int, ...]:
    """A shape or axes, given as one number or a sequence."""
    is_sequence = isinstance(values, Sequence) or np.ndim(pinned(values)) > 0
    return tuple(map(operator.index, values if is_sequence else [values]))


def spread(values: Sequence[Any]) -> tuple[int, ...]:
    """A shape or axes, given as one argument or as several."""
    return whole_numbers(values[0] if len(values) == 1 else values)


def astype(
    a: Any, dtype: Any, order: Any = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
) -> TracedArray:
    a, target = array_of(a), as_dtype(dtype)
    source = a.operand
    if not can_cast(source.dtype, target, casting):
        raise FusecTypeError(f"{source.dtype} cannot be cast to {target} under casting='{casting}'")
    if source.dtype is target:
        if copy:
            return TracedArray.of(source)
        # Whether asking for a layout copies depends on strides, which a trace does not know.
        if order in (None, "K") or not a.shape:
            return a
        return Alias(a, source, order, partial(a.__setitem__, ...)).as_array()
    return TracedArray.of(recording().define(a.shape, lambda at: convert(source.at(at), target)))


def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None, device: Any = None
) -> TracedArray:
    a = array_of(a)
    return astype(a, a.ir_dtype if dtype is None else dtype, order, copy=bool(copy))


def detach(a: TracedArray) -> TracedArray:
    def write_back(value: TracedArray) -> None:
        with recording().gradients(False):
            a[...] = value

    return Alias(a, recording().detach(a.operand), None, write_back).as_array()


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None) -> TracedArray:
    shape, fill = whole_numbers(shape), operand_of(fill_value)
    if min(shape, default=0) < 0 or np.broadcast_shapes(fill.shape, shape) != shape:
        raise FusecValueError(f"cannot fill an array of shape {shape} with values of shape {fill.shape}")
    target = fill.dtype if dtype is None else as_dtype(dtype)
    if is_number(fill_value) and target is not fill.dtype:
        _check_fits(fill_value, target)
    return TracedArray.of(Operand(convert(fill.broadcast_at(axes(len(shape)), shape), target), shape))


def _check_fits(number: Any, dtype: DType) -> None:
    """Both libraries refuse to store a Python number in a dtype that has no such value."""
    kind = number.__class__
    if kind is complex and dtype.kind in "iuf" and not recording().is_torch:
        raise FusecTypeError(f"a complex number cannot be stored in an array of {dtype}")
    if dtype.kind in "iu" and (kind is float or (kind is int and dtype.itemsize < 4)):
        (least, most), value = limits(dtype), pinned(number)
        if dtype.kind == "u" and recording().is_torch:  # PyTorch lets a negative number wrap around
            least = -most
        if not least - 1 < value < most + 1:
            raise FusecValueError(f"the number {value} does not fit {dtype}, so this cannot be traced")


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> TracedArray:
    model = operand_of(a)
    filled = full(model.shape if shape is None else shape, fill_value, model.dtype if dtype is None else dtype)
    return TracedArray.of(recording().lined_up(filled.operand, model)) if shape is None else filled


def positions(shape: Sequence[int], *along: int) -> TracedArray:
    """An array that holds each element's position along an axis, or along several in C order."""
    extents = [shape[axis] for axis in along]
    return TracedArray.of(recording().define(shape, lambda at: Position(flat([at[axis] for axis in along], extents))))


def band(shape: Sequence[int], k: int, relation: str) -> TracedArray:
    """A mask that is true where the column minus the row stands in `relation` to k."""
    record = recording()
    offset = record.number(operator.index(k), DType.INT64)
    return TracedArray.of(record.define(shape, lambda at: apply(relation, Position(at[1] + at[0] * -1), offset)))


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, order: str = "C", *, device: Any = None
) -> TracedArray:
    return astype(band(whole_numbers([N, N if M is None else M]), k, "equal"), dtype or float)
