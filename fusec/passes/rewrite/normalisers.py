"""Moves a softmax's normaliser out of the sums that it weights, so that those need not wait for it.

This is the only factor that crosses a sum. It is safe, since the weights are at most 1 without it too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from fusec.ir.expr import Apply, Const, Expr, Var, apply, cast
from fusec.ir.graph import Graph, Tensor, indices_in
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.dependent_sums import SCORE, SHIFT, WEIGHT, Dependent, dependent_sums, filled, has_weight
from fusec.passes.rewrite.simplify import simplify


def move_normalisers(graph: Graph) -> Graph:
    """Leaves alone a softmax that anything else reads, or that would be computed in both forms."""
    sums = {each.op.out: each for each in dependent_sums(graph.ops) if each.normaliser and _is_at_most_one(each, graph)}
    while sums:
        moved = simplify(_moved(graph, sums))
        live = {op.out for op in moved.ops}
        freed = {out: each for out, each in sums.items() if each.normaliser and each.normaliser.quotient not in live}
        if len(freed) == len(sums):
            return moved
        sums = freed
    return graph


def _is_at_most_one(found: Dependent, graph: Graph) -> bool:
    """Whether the extreme is that of all the sum's scores, and the weights' exponent is known not to be positive."""

    def sign(expr: Expr) -> int:
        match expr:
            case Apply("subtract", (Var(name), Var())) if name in (SCORE, SHIFT):
                return -1 if (name == SCORE) == (found.extreme.reducer == "maximum") else 1
            case Apply("cast" | "multiply" | "divide" | "negative" as operator, arguments):
                return prod(map(sign, arguments), start=-1 if operator == "negative" else 1)
            case Const() | Var():
                number: Any = expr.value if isinstance(expr, Const) else graph.numbers.get(expr, 0)
                return 1 if number > 0 else -1 if number < 0 else 0
        return 0

    pairs = zip(found.at, found.extreme.indices)
    is_whole = all(graph.extents[ours.size] == graph.extents[theirs.size] for ours, theirs in pairs)
    return is_whole and sign(found.weight.children[0]) < 0


def _moved(graph: Graph, sums: Mapping[Tensor, Dependent]) -> Graph:
    builder = GraphBuilder.rewriting(graph, "normalisers")
    for op in graph.ops:
        if (found := sums.get(op.out)) and found.normaliser:
            total = builder.element(op.free, _with_named_operands(found.term, found, builder), op.summed)
            body = apply(found.normaliser.operator, total, cast(found.normaliser.value, total.dtype))
            op = replace(op, body=body, summed=())
        builder.ops.append(op)
    return builder.finish(graph.outputs)


def _with_named_operands(term: Expr, found: Dependent, builder: GraphBuilder, is_operand: bool = False) -> Expr:
    """Gives the weighted operand of a product an Op of its own, in its narrowest dtype, as a front end would."""
    match term:
        case Apply("multiply", operands) if not is_operand:
            return term.with_children(tuple([_with_named_operands(each, found, builder, True) for each in operands]))
        case Apply("cast", (source,), dtype) if dtype.holds(source.dtype):
            return cast(_with_named_operands(source, found, builder, is_operand), dtype)
    if not has_weight(term):
        return term
    value = filled(term, WEIGHT, lambda _: found.written)
    return builder.element(indices_in(value), value)
