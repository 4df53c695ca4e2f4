"""Products and reductions, with NumPy's signatures."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any

from fusec.errors import FusecValueError
from fusec.frontend.casting import as_dtype, convert, widened
from fusec.frontend.einsum import EinsumSource, Factor, effective, factor_dtype
from fusec.frontend.operands import Operand
from fusec.frontend.operands import axes as own_axes
from fusec.frontend.source import ArrayType
from fusec.frontend.subscripts import Subscripts, Term, match, split_call
from fusec.frontend.tracing import views
from fusec.frontend.tracing.creation import array_of, astype, full_like, operand_of
from fusec.frontend.tracing.elementwise import on_arrays, part
from fusec.frontend.tracing.indexing import write
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, is_traced_scalar, pinned
from fusec.ir.dtypes import DType


def contract(
    source: EinsumSource, values: Sequence[Any], out: TracedArray | None = None, alpha: Any = 1, beta: Any = 0
) -> TracedArray:
    record, operands = recording(), [operand_of(value) for value in values]
    # Whether `out` is read depends on beta's value, and whether integers stay integers on alpha's.
    if all(operand.dtype.kind in "biu" for operand in operands):
        alpha = pinned(alpha)
    alpha, beta = _factor("alpha", effective(alpha, 1)), _factor("beta", effective(pinned(beta), 0))
    out_type = None if out is None else ArrayType(out.buffer.value.dtype, out.shape)
    old = out.operand if beta and out is not None else None
    result = TracedArray.of(record.operand(source.add_to(record.builder, operands, out_type, old, alpha, beta)))
    if out is None:
        return result
    write(out, result)
    return out


def _factor(name: str, value: Any) -> Factor | None:
    if is_traced_scalar(value) or (name == "alpha" and isinstance(value, TracedArray) and not value.shape):
        element = operand_of(value).element
        return Factor(element.dtype, partial(convert, element))
    return None if value is None else Factor(factor_dtype(name, value), lambda dtype: recording().number(value, dtype))


def einsum(*args: Any, dtype: Any = None, casting: str = "safe", order: str = "K", optimize: Any = None) -> TracedArray:
    subscripts, values = split_call(args)
    return einsum_of(EinsumSource(subscripts, dtype, casting), values)


def einsum_of(source: EinsumSource, values: Sequence[Any]) -> TracedArray:
    if len(values) == 1 and source.dtype is None:
        a = array_of(values[0])
        (labels,), output, extents = match(source.subscripts, [a.shape])
        if len(output) == len(extents):  # NumPy and PyTorch give a view here, and a later write can tell
            if recording().builder.is_sharded:  # nothing reads this, but it has the names of the indices
                contract(source, values)
            subscript = dict(zip(output, own_axes(len(output))))
            return a.seen_as([subscript[label] for label in labels], [extents[label] for label in output])
    return contract(source, values)


def _product(a: Any, left: Term, b: Any, right: Term, output: Term) -> TracedArray:
    return contract(EinsumSource(Subscripts((left, right), output)), [a, b])


def _check_summed(name: str, a: TracedArray, left: int, b: TracedArray, right: int) -> None:
    """Unlike einsum, these products do not broadcast along a summed axis."""
    if a.shape[left] != b.shape[right]:
        raise FusecValueError(
            f"{name} of shapes {a.shape} and {b.shape}: the summed axis is {a.shape[left]} in the first operand but "
            f"{b.shape[right]} in the second"
        )


def matmul(x1: Any, x2: Any) -> TracedArray:
    a, b = array_of(x1), array_of(x2)
    if not a.shape or not b.shape:
        raise FusecValueError("matmul needs operands of at least one dimension: use * for a scalar")
    _check_summed("matmul", a, -1, b, -min(b.ndim, 2))
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return _product(a, (..., *rows, "k"), b, (..., "k", *columns), (..., *rows, *columns))


def tensordot(a: Any, b: Any, axes: Any = 2) -> TracedArray:
    a, b = array_of(a), array_of(b)
    if isinstance(axes, Integral):
        axes = range(-operator.index(axes), 0), range(operator.index(axes))
    left, right = (views.axis_numbers(each, array.ndim) for each, array in zip(axes, (a, b), strict=True))
    if len(left) != len(right):
        raise FusecValueError(f"tensordot cannot pair {len(left)} axes with {len(right)}")
    paired = dict(zip(right, left))
    for theirs, ours in paired.items():
        _check_summed("tensordot", a, ours, b, theirs)
    first, second = tuple(range(a.ndim)), tuple(paired.get(axis, a.ndim + axis) for axis in range(b.ndim))
    return _product(a, first, b, second, tuple(label for label in first + second if label not in left))


def dot(a: Any, b: Any) -> TracedArray:
    a, b = array_of(a), array_of(b)
    return tensordot(a, b, (-1, -min(b.ndim, 2)) if a.shape and b.shape else 0)


def inner(a: Any, b: Any) -> TracedArray:
    a, b = array_of(a), array_of(b)
    return tensordot(a, b, (-1, -1) if a.shape and b.shape else 0)


def outer(a: Any, b: Any) -> TracedArray:
    return tensordot(views.reshape(array_of(a), -1), views.reshape(array_of(b), -1), 0)


def kron(a: Any, b: Any) -> TracedArray:
    a, b = array_of(a), array_of(b)
    rank = max(a.ndim, b.ndim)
    a, b = (views.expand_dims(each, range(rank - each.ndim)) for each in (a, b))
    blocks = _product(a, tuple(range(0, 2 * rank, 2)), b, tuple(range(1, 2 * rank, 2)), tuple(range(2 * rank)))
    return views.reshape(blocks, [*map(operator.mul, a.shape, b.shape)])


def multi_dot(arrays: Sequence[Any]) -> TracedArray:
    """One product, so that its order is searched for."""
    operands, last = [*map(array_of, arrays)], len(arrays)
    for a, b in pairwise(operands):
        _check_summed("multi_dot", a, -1, b, 0)
    terms: list[Term] = [(number, number + 1) for number in range(last)]
    terms[0], terms[-1] = terms[0][-operands[0].ndim :], terms[-1][: operands[-1].ndim]
    return contract(EinsumSource(Subscripts(tuple(terms), terms[0][:-1] + terms[-1][1:])), operands)


def conjugate(a: Any) -> TracedArray:
    """As the method: a real array is its own conjugate."""
    a = array_of(a)
    return on_arrays("conjugate", a) if a.operand.dtype.kind == "c" else a


def vdot(a: Any, b: Any) -> TracedArray:
    a = conjugate(a)
    return tensordot(a, views.reshape(array_of(b), a.shape), a.ndim)


def vecdot(x1: Any, x2: Any, axis: int = -1) -> TracedArray:
    a, b = views.moveaxis(conjugate(x1), axis, -1), views.moveaxis(array_of(x2), axis, -1)
    _check_summed("vecdot", a, -1, b, -1)
    return _product(a, (..., "k"), b, (..., "k"), (...,))


def _reduced(reducer: str, a: Any, axis: Any, dtype: DType, keepdims: bool) -> TracedArray:
    """A half result is not rounded yet."""
    source = operand_of(a)
    summed = sorted(views.axis_numbers(axis, len(source.shape)))
    value = recording().define(source.shape, lambda at: widened(source.at(at), dtype), summed, reducer)
    return views.expand_dims(TracedArray.of(value), summed) if keepdims else TracedArray.of(value)


def accumulate(reducer: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> TracedArray:
    """A sum or a product."""
    own = operand_of(a).dtype
    default = {"b": DType.INT64, "i": DType.INT64, "u": DType.UINT64}.get(own.kind, own)
    dtype = default if dtype is None else as_dtype(dtype)
    return astype(_reduced(reducer, a, axis, dtype, keepdims), dtype, copy=False)


def extreme(reducer: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> TracedArray:
    """A maximum or a minimum."""
    a = array_of(a)
    dtype = a.operand.dtype
    if dtype.kind == "c" or not _count(a, axis):
        raise FusecValueError(f"there is no {reducer} of {'complex numbers' if dtype.kind == 'c' else 'an empty axis'}")
    return astype(_reduced(reducer, a, axis, dtype, keepdims), dtype, copy=False)


def quantify(reducer: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> TracedArray:
    """any or all."""
    return _reduced(reducer, a, axis, DType.BOOL, keepdims)


def _count(a: TracedArray, axis: Any) -> int:
    return math.prod(a.shape[each] for each in views.axis_numbers(axis, a.ndim))


def _inexact(a: TracedArray) -> DType:
    return a.operand.dtype if a.operand.dtype.kind in "fc" else DType.FLOAT64


def _averaged(total: TracedArray, a: TracedArray, axis: Any, keepdims: bool, less: float = 0) -> TracedArray:
    """A sum over those axes of `a`, divided by so many less than the number of its terms."""
    builder, dtype = recording().builder, _inexact(total).real
    if builder.is_sharded:  # the other ranks' terms count too
        count = accumulate("add", full_like(a, 1, DType.INT64), axis, keepdims=keepdims)
        divisor = astype(on_arrays("maximum", on_arrays("subtract", count, less), 0), dtype)
    else:
        divisor = TracedArray.of(Operand(builder.number(float(max(_count(a, axis) - less, 0)), dtype)))
    return on_arrays("divide", total, divisor)


def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> TracedArray:
    a = array_of(a)
    dtype = _inexact(a) if dtype is None else as_dtype(dtype)
    return astype(_averaged(_reduced("add", a, axis, dtype, keepdims), a, axis, keepdims), dtype, copy=False)


def _sum_of_squares(a: TracedArray, axis: Any, keepdims: bool) -> TracedArray:
    wide = astype(a, _inexact(a).arithmetic, copy=False)
    return accumulate("add", part("real", on_arrays("multiply", conjugate(wide), wide)), axis, keepdims=keepdims)


def var(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> TracedArray:
    a = array_of(a)
    deviation = on_arrays("subtract", a, mean(a, axis, _inexact(a).arithmetic, keepdims=True))
    total = _sum_of_squares(deviation, axis, keepdims)
    return astype(_averaged(total, a, axis, keepdims, pinned(ddof)), _inexact(a).real, copy=False)


def norm(x: Any, ord: None = None, axis: Any = None, keepdims: bool = False) -> TracedArray:
    if ord is not None and ord != {1: 2, 2: "fro"}.get(len(views.axis_numbers(axis, x.ndim))):
        raise FusecValueError(f"a norm with ord={ord!r} cannot be traced: only the Euclidean and Frobenius norms can")
    return astype(on_arrays("sqrt", _sum_of_squares(x, axis, keepdims)), _inexact(x).real, copy=False)
