"""Views that see an array's bytes as another dtype, such as complex numbers as pairs of real ones.

Those between real and complex numbers are written in forms that both tiers turn into plain reads.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import as_dtype
from fusec.frontend.operands import Operand, axes
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.buffers import DerivedBuffer, Patch
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.context.handlers import eager_too
from fusec.frontend.tracing.operations.indexing import write
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, is_under_no_grad
from fusec.ir.dtypes import BY_NAME, DType
from fusec.ir.expr import Const, Expr, apply, bitcast, cast
from fusec.ir.graph import Affine, Gather, Position
from fusec.ir.graph.parts import part_at

Conversion = Callable[[Operand], Operand]


class _Converted(DerivedBuffer):
    """The elements of a base array, as a conversion shows them. It sees writes to the base, and passes on its own."""

    def __init__(self, base: TracedArray, forth: Conversion, back: Conversion) -> None:
        super().__init__(lambda: forth(base.operand), base.buffer.storage)
        self._base, self._back = base, back

    def write(self, value: Operand, patch: Patch | None = None) -> None:
        write(self._base, TracedArray.of(self._back(value)))
        self.value, self.writes = value, self.storage.writes


def converted_view(base: TracedArray, forth: Conversion, back: Conversion) -> TracedArray:
    buffer = _Converted(base, forth, back)
    return TracedArray(buffer, axes(len(buffer.value.shape)), buffer.value.shape, is_detached=is_under_no_grad())


def view_as_real(a: TracedArray) -> TracedArray:
    if a.ir_dtype.kind != "c":
        raise FusecTypeError(f"an array of {a.ir_dtype} has no real and imaginary parts to view")
    return converted_view(a, _to_parts, _from_parts)


def view_as_complex(a: TracedArray) -> TracedArray:
    if a.ir_dtype.kind != "f" or a.ir_dtype.is_half or a.shape[-1:] != (2,):
        raise FusecValueError(f"an array of {a.ir_dtype} with shape {a.shape} is not made of pairs of floats")
    return converted_view(a, _from_parts, _to_parts)


def view_as(a: TracedArray, dtype: Any = None, type: Any = None) -> TracedArray:
    """NumPy's `view`, and PyTorch's with a dtype. If the itemsize changes, so does the last extent."""
    if inspect.isclass(dtype) and dtype not in (bool, int, float, complex) and not issubclass(dtype, np.generic):
        dtype, type = None, dtype
    if type not in (None, np.ndarray):
        raise FusecTypeError(f"a view as {type.__name__} cannot be traced: return the array, and convert it outside")
    source, target, record = a.ir_dtype, a.ir_dtype if dtype is None else as_dtype(dtype), recording()
    if not (record.is_torch or dtype is None or (np.dtype(dtype).isnative and _are_native(source))):
        raise FusecTypeError("a view that involves the other byte order cannot be traced: make it outside the function")
    if target is DType.BOOL and source is not target:
        raise FusecTypeError(f"a view of {source} as bool cannot be traced: compare it with 0")
    if source.itemsize != target.itemsize and (not a.shape or a.shape[-1] * source.itemsize % target.itemsize):
        error = FusecValueError(f"the last axis of a {source} array of shape {a.shape} cannot be viewed as {target}")
        raise error if record.is_torch else eager_too(error)
    has_gradient = source.real is target.real and not record.is_torch
    if DIFFERENTIATING.get() and not has_gradient:  # a write through it would cut the gradient of `a`
        return TracedArray.of(record.detach(reinterpreted(target, a.operand)), a.buffer.storage)
    whole = a.seen_as(axes(a.ndim), a.shape)
    view = (
        whole if source is target else converted_view(a, partial(reinterpreted, target), partial(reinterpreted, source))
    )
    return view if type is None else view.as_instance_of(type)


def _are_native(dtype: DType) -> bool:
    """Whether the arrays from outside have the machine's byte order, if one of this dtype could be made of theirs."""
    scene, layouts = environment().scene, environment().layouts
    slots = [slot for each, slot in layouts.items() if isinstance(slot, int) and each.value.dtype.real is dtype.real]
    return all(scene.ask_leaf(slot, _is_native) for slot in slots)


def _is_native(array: Any) -> bool:
    return getattr(getattr(array, "dtype", None), "isnative", True)


def reinterpreted(dtype: DType, value: Operand) -> Operand:
    """A complex64 has the size of a float64, so it can be viewed as one at any rank, by way of a new last axis."""
    if value.dtype is dtype:
        return value
    if value.dtype.itemsize == dtype.itemsize and "c" in (value.dtype.kind, dtype.kind):
        if dtype.kind == "c":
            return _from_parts(bits_as(dtype.real, _to_words(value, dtype.real.unsigned)))
        return bits_as(dtype, _from_words(_to_parts(value), dtype.unsigned))
    if value.dtype.kind == "c":
        return reinterpreted(dtype, _merged(_to_parts(value)))
    if dtype.kind == "c":
        return _from_parts(_split(reinterpreted(dtype.real, value), 2))
    if dtype.itemsize < value.dtype.itemsize:
        value = _merged(_to_words(value, dtype.unsigned))
    elif dtype.itemsize > value.dtype.itemsize:
        value = _from_words(_split(value, dtype.itemsize // value.dtype.itemsize), dtype.unsigned)
    return bits_as(dtype, value)


def _to_parts(value: Operand) -> Operand:
    return recording().define((*value.shape, 2), lambda at: part_at(value.at(at[:-1]), at[-1]))


def _from_parts(value: Operand) -> Operand:
    return recording().define(value.shape[:-1], lambda at: apply("complex", *_along_last_axis(value, at)))


def _to_words(value: Operand, word: DType) -> Operand:
    """Each element as shorter words, along a new last axis. Every target is little-endian."""
    whole = BY_NAME[f"int{8 * value.dtype.itemsize}"]  # PyTorch cannot shift unsigned ones to the right

    def element(at: Sequence[Affine]) -> Expr:
        shift = cast(Position(at[-1] * (8 * word.itemsize)), whole)
        return cast(apply("right_shift", _bits(value.at(at[:-1]), whole), shift), word)

    return recording().define((*value.shape, whole.itemsize // word.itemsize), element)


def _from_words(value: Operand, whole: DType) -> Operand:
    word = value.dtype.unsigned

    def element(at: Sequence[Affine]) -> Expr:
        shifted = [
            apply("left_shift", cast(_bits(each, word), whole), Const(8 * word.itemsize * place, whole))
            for place, each in enumerate(_along_last_axis(value, at))
        ]
        return reduce(partial(apply, "bitwise_or"), shifted)

    return recording().define(value.shape[:-1], element)


def _along_last_axis(value: Operand, at: Sequence[Affine]) -> list[Expr]:
    return [value.at([*at, Affine.of(place)]) for place in range(value.shape[-1])]


def _bits(value: Expr, dtype: DType) -> Expr:
    return cast(value, dtype) if value.dtype is DType.BOOL else bitcast(value, dtype)


def bits_as(dtype: DType, value: Operand) -> Operand:
    return value if value.dtype is dtype else recording().define(value.shape, lambda at: _bits(value.at(at), dtype))


def _split(value: Operand, row: int) -> Operand:
    """Cuts the last axis into rows. It is an Op of its own, so that the rewrites cut the axis wherever it is used."""
    *outer, last = value.shape
    return recording().define((*outer, last // row, row), lambda at: value.at([*at[:-2], at[-2] * row + at[-1]]))


def _merged(value: Operand) -> Operand:
    """Joins the last two axes. The length of the rows follows from the dtypes, so it is compiled in."""
    record, shape = recording(), value.shape
    tensor, row = record.stored(value), Const(shape[-1], DType.INT64)

    def element(at: Sequence[Affine]) -> Expr:
        *outer, last = map(Position, at)
        return Gather(tensor, (*outer, apply("quotient", last, row), apply("modulo", last, row)))

    return record.define((*shape[:-2], math.prod(shape[-2:])), element)
