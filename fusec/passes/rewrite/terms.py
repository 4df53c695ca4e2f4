"""Gives the value of each Scatter and Put an Op of its own, which the later rewrites treat like any other."""

from __future__ import annotations

from dataclasses import replace

from fusec.ir.dtypes import DType
from fusec.ir.expr import Expr, Var, transform
from fusec.ir.graph import Graph, Index, Op, Put, Scatter, indices_in, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.inversions import key_indices


def separate_terms(graph: Graph) -> Graph:
    """Afterwards a Scatter sums only over the indices of its keys, and keys that are equal look alike."""
    if not any(isinstance(op.body, Scatter | Put) for op in graph.ops):
        return graph
    graph = _with_merged_integers(graph)
    builder = GraphBuilder.rewriting(graph, "terms")
    for op in graph.ops:
        if isinstance(op.body, Scatter | Put) and ((inner := _inner_sums(op)) or op.body.value.children):
            free = [index for index in (*op.summed, *op.free) if index in indices_in(op.body.value)]
            free = [index for index in free if index not in inner]
            terms = builder.define(free, op.body.value, inner, op.reducer)
            body, summed = replace(op.body, value=read(terms, *free)), tuple([i for i in op.summed if i not in inner])
            op = replace(op, body=body, summed=summed)
        if isinstance(op.body, Scatter) and not op.summed:
            op = replace(op, body=op.body.written_out(op.reducer))
        builder.ops.append(op)
    return builder.finish(graph.outputs)


def _with_merged_integers(graph: Graph) -> Graph:
    """Each use of an index array has a number of its own for the extent that it wraps round."""
    firsts: list[Var] = []
    twins: dict[Expr, Expr] = {}
    for number, value in graph.numbers.items():
        if number.dtype is DType.INT64:
            twins[number] = next((each for each in firsts if graph.numbers[each] == value), number)
            firsts += [number] * (twins[number] is number)

    def rule(node: Expr) -> Expr:
        return twins.get(node, node) if isinstance(node, Var) else node

    return replace(graph, ops=tuple([replace(op, body=transform(op.body, rule)) for op in graph.ops]))


def _inner_sums(op: Op) -> list[Index]:
    return [index for index in op.summed if index not in key_indices(op)] if isinstance(op.body, Scatter) else []
