"""Integers that are made of positions, as an iota's are.

JAX counts in int32, but only comparisons of int64 positions tell a kernel which tiles a mask hides. So such integers
stay int64 for as long as they are known to fit their own dtype.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from fusec.frontend.casting import fits
from fusec.frontend.operands import Operand, axes
from fusec.frontend.tracing.buffers import Buffer, Storage
from fusec.frontend.tracing.operations.creation import positions
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation.arrays import converted, defined
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Var, apply, cast

Span = tuple[int, int]
"""The least and the greatest value."""

_OPERATORS: dict[str, Callable[..., int]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negative": operator.neg},
    **{"absolute": abs, "maximum": max, "minimum": min},
}


class _Counted(Buffer):
    """Its elements are casts of int64s, which those casts do not change."""

    def __init__(self, wide: Operand, dtype: DType, span: Span) -> None:
        super().__init__(Operand(cast(wide.element, dtype), wide.shape), Storage(), 0)
        self.wide, self.span = wide, span


def _narrowed(wide: Operand, dtype: DType, span: Span) -> TracedArray:
    if dtype.kind in "iu" and all(fits(end, dtype) for end in span):
        return TracedArray(_Counted(wide, dtype, span), axes(len(wide.shape)), wide.shape)
    return converted(TracedArray.of(wide), dtype)


def iota(length: int, dtype: DType) -> TracedArray:
    return _narrowed(positions([length], 0).operand, dtype, (0, max(length - 1, 0)))


def is_counted(a: TracedArray) -> bool:
    return isinstance(a.buffer, _Counted)


def span_of(a: TracedArray) -> Span | None:
    """It is known for positions and for literal integers."""
    if isinstance(a.buffer, _Counted):
        return a.buffer.span
    match element := a.operand.element:
        case Const(int(number)) if element.dtype.kind in "iu":
            return number, number
        case Var() if element.dtype.kind in "iu":
            return (int(recording().builder.numbers[element].real),) * 2
    return None


def as_int64(a: TracedArray) -> Operand:
    """The same integers, but for a uint64 that is too large."""
    if isinstance(a.buffer, _Counted):
        return Operand(a.buffer.wide.at(a.subscripts), a.shape)
    element = a.operand.element
    is_fixed = isinstance(element, Const) and fits(int(element.value.real), DType.INT64)
    return Operand(Const(element.value, DType.INT64) if is_fixed else cast(element, DType.INT64), a.shape)  # type: ignore[attr-defined]


def retyped(a: TracedArray, dtype: DType) -> TracedArray:
    """A conversion, after which positions are still known as such."""
    return _narrowed(as_int64(a), dtype, a.buffer.span) if isinstance(a.buffer, _Counted) else converted(a, dtype)


def counted(name: str, arrays: Sequence[TracedArray]) -> TracedArray | None:
    """The result of an elementwise step, if it is made of positions too."""
    if name not in _OPERATORS or not any(map(is_counted, arrays)):
        return None
    spans = [span for each in arrays if (span := span_of(each))]
    if len(spans) < len(arrays):
        return None
    ends = [_OPERATORS[name](*corner) for corner in product(*spans)] + [0] * (name == "absolute")
    if not all(fits(end, DType.INT64) for span in (ends, *spans) for end in span):
        return None
    wide = defined(partial(apply, name), [*map(as_int64, arrays)])
    return _narrowed(wide, arrays[0].ir_dtype, (min(ends), max(ends)))


def compared(arrays: Sequence[TracedArray]) -> Sequence[TracedArray]:
    """The operands of a comparison, in int64 if one is made of positions."""
    is_widened = any(map(is_counted, arrays)) and arrays[0].ir_dtype is not DType.UINT64
    return [TracedArray.of(as_int64(each)) for each in arrays] if is_widened else arrays
