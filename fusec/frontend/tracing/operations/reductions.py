"""Sums, products, extremes and statistics along axes, with NumPy's signatures."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import as_dtype, widened
from fusec.frontend.operands import Operand
from fusec.frontend.rules import rules
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.operations import views
from fusec.frontend.tracing.operations.creation import array_of, astype, detach, full, full_like, operand_of
from fusec.frontend.tracing.operations.elementwise import on_arrays, part, where
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, pinned
from fusec.ir.dtypes import DType, promote
from fusec.ir.expr import cast, identity


def summed_axes(a: TracedArray, axis: Any) -> tuple[int, ...]:
    """The axes of a reduction, checked. In both libraries an array of rank 0 may be reduced along axis 0 or -1."""
    return views.axis_numbers(axis, a.ndim or 1)[: a.ndim]


def reduced(reducer: str, a: Any, axis: Any, dtype: DType, keepdims: bool) -> TracedArray:
    """Reduces along axes. An empty axis gives the reducer's identity, and a half result is not rounded yet."""
    source = operand_of(a)
    summed = sorted(summed_axes(array_of(a), axis))
    value = recording().define(source.shape, lambda at: widened(source.at(at), dtype), summed, reducer)
    return views.expand_dims(TracedArray.of(value), summed) if keepdims else TracedArray.of(value)


def accumulate(
    reducer: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> TracedArray:
    """A sum or a product."""
    a = array_of(a)
    dtype = rules().total(a.ir_dtype) if dtype is None else as_dtype(dtype)
    total = reduced(reducer, _masked(reducer, a, where), axis, dtype, keepdims)
    return astype(_with_initial(reducer, total, initial, dtype), dtype, copy=False)


def extreme(
    reducer: str, a: Any, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> TracedArray:
    """A maximum or a minimum."""
    a = array_of(a)
    dtype = a.ir_dtype
    if dtype.kind == "c":
        raise FusecValueError(f"there is no {reducer} of complex numbers, so it cannot be traced: use abs() or .real")
    if initial is None and where is not True:
        raise FusecValueError(f"a {reducer} with where= needs initial= too")
    if initial is None and not _count(a, axis):
        raise FusecValueError(f"there is no {reducer} of an empty axis")
    result = reduced(reducer, _masked(reducer, a, where), axis, dtype, keepdims)
    return astype(_with_initial(reducer, result, initial, dtype), dtype, copy=False)


def quantify(reducer: str, a: Any, axis: Any = None, keepdims: bool = False, *, where: Any = True) -> TracedArray:
    """Traces `any` or `all`, whose reducers are the sum and the product of bools."""
    return reduced(reducer, _masked(reducer, array_of(a), where), axis, DType.BOOL, keepdims)


def neutral(reducer: str, dtype: DType) -> TracedArray:
    """The value that a reduction is not changed by."""
    return TracedArray.of(Operand(cast(identity(reducer, dtype.arithmetic), dtype)))


def _masked(reducer: str, a: TracedArray, mask: Any) -> TracedArray:
    """The terms, of which those outside the mask change nothing."""
    if mask is True:
        return a
    if np.broadcast_shapes((mask := array_of(mask)).shape, a.shape) != a.shape:
        raise FusecValueError(f"a mask of shape {mask.shape} cannot be broadcast to {a.shape}")
    return where(mask, a, neutral(reducer, a.ir_dtype))


def _with_initial(reducer: str, result: TracedArray, initial: Any, dtype: DType) -> TracedArray:
    return result if initial is None else on_arrays(reducer, result, full((), initial, dtype))


def mean(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False, *, where: Any = True) -> TracedArray:
    a = array_of(a)
    dtype = _inexact(a) if dtype is None else as_dtype(dtype)
    total = reduced("add", _masked("add", a, where), axis, dtype, keepdims)
    return astype(_averaged(total, a, axis, keepdims, mask=where), dtype, copy=False)


def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
) -> TracedArray:
    a = array_of(a)
    variance = _variance(_wide(a, dtype), axis, ddof, keepdims, where, mean)
    return _rounded_like(a if mean is None else variance, variance, dtype)


def std(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
) -> TracedArray:
    a = array_of(a)
    wide, may_shift = _wide(a, dtype), where is True and mean is None and not recording().builder.is_sharded
    # The mean of equal values may be rounded to another value. PyTorch still gives them a spread of exactly 0, and
    # so the gradient 0. Their distances from the first of them do that too. A shard does not have the first.
    if (recording().is_torch or DIFFERENTIATING.get()) and _count(a, axis) and may_shift:
        summed = summed_axes(a, axis)
        first = wide[tuple(slice(1 if each in summed else None) for each in range(a.ndim))]
        wide = on_arrays("subtract", wide, detach(array_of(first)))
    spread = _root(_variance(wide, axis, ddof, keepdims, where, mean))
    return _rounded_like(a if mean is None else spread, spread, dtype)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> TracedArray:
    x = array_of(x)
    if ord is not None and ord != {1: 2, 2: "fro"}.get(len(summed_axes(x, axis))):
        raise FusecValueError(f"a norm with ord={ord!r} cannot be traced: only the Euclidean and Frobenius norms can")
    if axis is None and not recording().is_torch:  # NumPy takes a dot product, which rounds only its total
        total = _sum_of_squares(astype(x, _inexact(x).arithmetic, copy=False), axis, keepdims)
        return _root(_rounded_like(x, total))
    return _rounded_like(x, _root(_sum_of_squares(_wide(x), axis, keepdims)))


def peak(a: TracedArray, axis: Any, finite: bool = False) -> TracedArray:
    """The largest real part, which keeps exponentials in range. With `finite`, 0 stands for any that is not.

    It cancels, so its gradient would be wasted work.
    """
    real = part("real", a)
    top = astype(detach(reduced("maximum", real, axis, real.ir_dtype, keepdims=True)), real.ir_dtype, copy=False)
    return where(on_arrays("isfinite", top), top, 0) if finite else top


def log_sum_exp(a: TracedArray, axis: Any, keepdims: bool = False) -> TracedArray:
    wide = astype(a, a.ir_dtype.arithmetic, copy=False)
    shift = peak(wide, axis, finite=True)
    total = accumulate("add", on_arrays("exp", on_arrays("subtract", wide, shift)), axis, keepdims=True)
    result = astype(on_arrays("add", on_arrays("log", total), shift), a.ir_dtype, copy=False)
    return result if keepdims else views.squeeze(result, summed_axes(a, axis))


def _count(a: TracedArray, axis: Any) -> int:
    return math.prod(a.shape[each] for each in summed_axes(a, axis))


def _inexact(a: TracedArray) -> DType:
    return rules().inexact(a.ir_dtype)


def _wide(a: TracedArray, asked: Any = None) -> TracedArray:
    """PyTorch computes the statistics of halves in float32. NumPy rounds each step, so its squares can overflow."""
    if asked is not None and as_dtype(asked).kind not in ("c" if a.ir_dtype.kind == "c" else "fc"):
        raise FusecTypeError(f"a variance of {a.ir_dtype} in {as_dtype(asked)} cannot be traced: leave out the dtype")
    dtype = _inexact(a) if asked is None else promote(a.ir_dtype, as_dtype(asked))
    return astype(a, dtype.arithmetic if recording().is_torch else dtype, copy=False)


def _rounded_like(a: TracedArray, statistic: TracedArray, asked: Any = None) -> TracedArray:
    return astype(statistic, _inexact(a).real if asked is None else asked, copy=False)


def _averaged(
    total: TracedArray, a: TracedArray, axis: Any, keepdims: bool, less: float = 0, mask: Any = True
) -> TracedArray:
    """A sum over those axes of `a`, divided by so many less than the number of its terms."""
    builder, dtype = recording().builder, _inexact(total).real.arithmetic
    if builder.is_sharded or mask is not True:  # the other ranks' terms count too
        count = accumulate("add", full_like(a, 1, DType.INT64), axis, keepdims=keepdims, where=mask)
        freedom = on_arrays("subtract", astype(count, dtype), less)
        divisor = where(on_arrays("less", freedom, 0), 0, freedom)
    else:
        divisor = TracedArray.of(Operand(builder.number(float(max(_count(a, axis) - less, 0)), dtype)))
    return on_arrays("divide", total, divisor)


def _sum_of_squares(a: TracedArray, axis: Any, keepdims: bool) -> TracedArray:
    parts = [part("real", a), part("imag", a)] if a.ir_dtype.kind == "c" else [a]
    squares = [on_arrays("multiply", each, each) for each in parts]
    return accumulate("add", on_arrays("add", *squares) if len(squares) > 1 else squares[0], axis, keepdims=keepdims)


def _variance(a: TracedArray, axis: Any, ddof: float, keepdims: bool, mask: Any, centre: Any) -> TracedArray:
    if centre is None:
        total = accumulate("add", a, axis, keepdims=True, where=mask)
        centre = astype(_averaged(total, a, axis, keepdims=True, mask=mask), a.ir_dtype, copy=False)
    deviation = _masked("add", on_arrays("subtract", a, centre), mask)
    variance = _averaged(_sum_of_squares(deviation, axis, keepdims), a, axis, keepdims, pinned(ddof), mask)
    return astype(variance, deviation.ir_dtype.real, copy=False)


def _root(square: TracedArray) -> TracedArray:
    """A square root whose slope at 0 is 0, as that of PyTorch's norms and standard deviations is."""
    if not DIFFERENTIATING.get():
        return on_arrays("sqrt", square)
    is_zero = on_arrays("equal", square, 0)
    return where(is_zero, 0, on_arrays("sqrt", where(is_zero, 1, square)))
