"""What the rules share: constants, elementwise formulas, conversions and derivatives that are given."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fusec.errors import CompilerFault
from fusec.frontend.casting import convert, limits, widened
from fusec.frontend.operands import ZERO, Operand, axes
from fusec.frontend.source import DERIVATIVES, DIFFERENTIATING, derivatives
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.operations.elementwise import with_slopes
from fusec.frontend.tracing.operations.formulas import FORMULAS
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, cast
from fusec.ir.formulas import Term
from fusec.ir.graph import Affine, indices_in


def constant(value: Any, dtype: DType) -> TracedArray:
    """An infinity or a NaN is compiled in, since the planner looks for those in masks and shifts."""
    values = np.asarray(value).astype(dtype.numpy, copy=False)
    if not values.shape and dtype.kind == "f" and not math.isfinite(number := float(values)):
        return TracedArray.of(Operand(cast(Const(number, dtype.arithmetic), dtype)))
    return TracedArray.of(constants.operand(values))


def known_number(a: TracedArray) -> Any:
    """The value of an array of rank 0, or None if it depends on an argument."""
    values = constants.host_values(a)
    return None if values is None else values.item()


def inserted_axes(a: TracedArray) -> list[int]:
    """The axes of extent 1 that a view has added. An Op that kept one would cost its gradient a copy."""
    used = indices_in(a.operand.element)
    return [axis for axis, own in enumerate(axes(a.ndim)) if a.shape[axis] == 1 and own.index not in used]


def defined(element: Callable[..., Expr], operands: Sequence[Operand]) -> Operand:
    """An elementwise Op. JAX broadcasts its operands first, so the Op leaves out the axes along which none changes."""
    shape = np.broadcast_shapes(*[each.shape for each in operands])
    own = axes(len(shape))
    used = {index for each in operands for index in indices_in(each.broadcast_at(own, shape))}
    kept = [axis for axis in range(len(shape)) if own[axis].index in used]

    def body(at: Sequence[Affine]) -> Expr:
        subscripts = [at[kept.index(axis)] if axis in kept else ZERO for axis in range(len(shape))]
        return element(*[each.broadcast_at(subscripts, shape) for each in operands])

    return Operand(recording().define([shape[axis] for axis in kept], body).at([own[axis] for axis in kept]), shape)


def mapped(formula: Callable[..., Term], *arrays: TracedArray, dtype: DType | None = None) -> TracedArray:
    """Applies a formula, in which halves are float32. The result has the last array's dtype unless another is given."""

    def element(*values: Expr) -> Expr:
        return convert(formula(*[Term(widened(x, x.dtype)) for x in values]).expr, dtype or arrays[-1].ir_dtype)

    return TracedArray.of(defined(element, [each.operand for each in arrays]))


def named(name: str) -> Callable[..., Term]:
    """The tracer's formula for the function that NumPy calls so."""
    return lambda *terms: Term(FORMULAS[name](*[each.expr for each in terms]))


def applied(name: str, *arrays: TracedArray) -> TracedArray:
    return mapped(named(name), *arrays)


def tested(name: str, *arrays: TracedArray) -> TracedArray:
    return mapped(named(name), *arrays, dtype=DType.BOOL)


def chosen(condition: TracedArray, x: TracedArray, y: TracedArray) -> TracedArray:
    return mapped(Term.select, condition, x, y)


def converted(a: TracedArray, dtype: DType) -> TracedArray:
    """A complex number loses its imaginary part, also on its way to a bool, and a float saturates an integer."""
    if a.ir_dtype is dtype:
        return a
    if a.ir_dtype.kind == "c" and dtype.kind != "c":
        return converted(mapped(lambda z: z.call("real"), a, dtype=a.ir_dtype.real), dtype)
    if a.ir_dtype.kind == "f" and dtype.kind in "iu":
        return mapped(lambda x: _saturated(x, dtype), a, dtype=dtype)
    return TracedArray.of(defined(lambda x: convert(x, dtype), [a.operand]))


def _saturated(x: Term, dtype: DType) -> Term:
    """Both bounds are powers of two or 0, and so are exact. NaN fails each comparison, and gives 0."""
    least, most = limits(dtype)
    is_below = x < most + 1
    inside = is_below.select(x.call("maximum", least), 0).to(dtype)
    return x.constant(most + 1).call("less_equal", x).select(most, inside)


def order() -> int:
    """How many derivatives will be taken of what is traced now."""
    return max(DERIVATIVES.get(), 1) if DIFFERENTIATING.get() else 0


def one_fewer() -> AbstractContextManager[None]:
    """The context for a slope. What is traced in it is right only for so many derivatives, so those must be counted."""
    if not DERIVATIVES.get():
        raise CompilerFault("a jaxpr must be traced anew for each order of derivative, with DERIVATIVES set to that")
    return derivatives(order() - 1)


def sloped(value: TracedArray, *slopes: tuple[TracedArray, Callable[[], TracedArray]]) -> TracedArray:
    """The value, with only these derivatives. A slope needs one derivative fewer, so it may use the function itself."""
    if not order():
        return value
    with one_fewer():
        found = [(x, slope()) for x, slope in slopes if varies(x)]
    return with_slopes(value, *[(x, lambda slope=slope: slope) for x, slope in found])  # type: ignore[misc]


def following(value: TracedArray, model: TracedArray) -> TracedArray:
    """The value, with the derivatives of the model."""
    return with_slopes(value, (model, lambda: 1))


def varies(a: TracedArray) -> bool:
    """Whether a derivative may be taken by the array."""
    return a.ir_dtype.kind in "fc" and not recording().is_known(a.operand)
