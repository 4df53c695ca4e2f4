"""The sum of a SparseTerm, as elementwise steps on one slab for each value of the table's indices."""

from __future__ import annotations

from collections.abc import Iterable

from fusec.ir.expr import Apply, Const, Expr, Var
from fusec.ir.graph import Op, SparseTerm
from fusec.ir.graph.unrolling import Point, unrolled_sums
from fusec.runtime.interpreter.builder import Builder
from fusec.runtime.interpreter.expressions import Expressions
from fusec.runtime.interpreter.steps import NO_AXIS, Array, Axis, Value


def sparse_sum(op: Op, term: SparseTerm, builder: Builder, expressions: Expressions) -> Array:
    """Each factor is copied first, so that the slabs which it is read in again and again are dense."""
    table, dtype = [*map(expressions.axis, term.indices)], term.dtype
    slabs: dict[Expr, Array] = {}

    def copy(value: Value, axes: Iterable[Axis]) -> Array:
        order = sorted(builder.as_written({*axes} - {NO_AXIS}), key=lambda axis: axis not in table)
        return builder.copy(value, builder.temporary(dtype, order))

    def slab(array: Array, point: Point) -> Array:
        shift = sum([array.strides.get(expressions.axis(index), 0) * value for index, value in point])
        return array.along({axis: stride for axis, stride in array.strides.items() if axis not in table}, shift)

    def element(factor: Expr, point: Point) -> Expr:
        name = Var(f"slab{len(slabs)}", dtype)
        slabs[name] = slab(copies[factor], point)
        return name

    def value(node: Expr, into: Array | None = None) -> Value:
        if isinstance(node, Apply):
            return builder.apply(node.operator, [*map(value, node.arguments)], dtype, into)
        return builder.constant(node.value, dtype) if isinstance(node, Const) else slabs[node]

    factors = {factor: builder.stored(expressions.value(factor)) for factor in term.factors}
    copies = {factor: copy(array, array.strides) for factor, array in factors.items()}
    result = copy(builder.constant(0, dtype), map(expressions.axis, op.free))
    for point, total in unrolled_sums(op, element).items():
        value(total, slab(result, point))
    return result
