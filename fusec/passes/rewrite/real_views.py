"""Reads a complex input as rows of real numbers, where a view of it as those is cut between any two of them.

`split_axes` undoes such a view unless a slice straddles its pairs. It would then be a Gather, and so a copy.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from fusec.ir.expr import Apply, Expr, transform, walk
from fusec.ir.graph import Affine, ComplexMatrix, Gather, Graph, Op, Position, Read, Tensor, accesses, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.passes.rewrite.reshapes import division_of


def flatten_pairs(graph: Graph, names: Collection[str]) -> Graph:
    """The graph is real, and the inputs with these names were complex."""
    views = {op.out: op for op in graph.ops if not op.summed and isinstance(op.body, Read)}
    found = {
        op.out: flat for op in graph.ops if (flat := _as_flat_read(op, views, graph)) and flat.tensor.name in names
    }
    if not found:
        return graph
    nodes = [node for op in graph.ops for node in walk(op.body) if isinstance(node, Gather | ComplexMatrix)]
    needs_pairs = {access.tensor for node in nodes for access in accesses(node)}
    builder, flattened = GraphBuilder.rewriting(graph, "pairs"), dict[Tensor, Tensor]()
    for tensor in dict.fromkeys(each.tensor for each in found.values()):
        view = graph.views[tensor.name]
        *outer, of_pair, of_part = view.strides
        if tensor not in needs_pairs and of_pair == 2 * of_part:
            row = builder.size(2 * graph.extents[tensor.shape[-2]])
            flattened[tensor] = tensor._replace(shape=(*tensor.shape[:-2], row))
            builder.views[tensor.name] = view._replace(strides=(*outer, of_part))

    def rule(node: Expr) -> Expr:
        match node:
            case Read(tensor, (*outer, pair, part)) if tensor in flattened:
                return read(flattened[tensor], *outer, pair * 2 + part)
        return node

    for op in graph.ops:
        body = found[op.out] if op.out in found and found[op.out].tensor in flattened else op.body
        builder.ops.append(replace(op, body=transform(body, rule)))
    return builder.finish(graph.outputs, lambda tensor: flattened.get(tensor, tensor))


def _as_flat_read(op: Op, views: dict[Tensor, Op], graph: Graph) -> Read | None:
    """If `op` joins the last two axes of a view of pairs: that as a read whose last subscript runs past its pair."""
    match op.body:
        case Gather(source, (*outer, Apply("quotient") as high, Apply("modulo") as low)) if source in views and op.free:
            *rows, place = map(Affine.of, op.free)
            view, divisions = views[source], {division_of(each, graph) for each in (high, low)}
            is_join = outer == [*map(Position, rows)] and divisions == {(place, 2)}
            *shape, pairs, parts = graph.shape(source)
            if not is_join or parts != 2 or graph.shape(op.out) != (*shape, 2 * pairs):
                return None
            element = view.element([*rows, Affine(), place])
            assert isinstance(view.body, Read) and isinstance(element, Read)
            others = (0,) * (len(element.subscripts) - 2)
            steps = [view.body.factors(index) for index in view.free[-2:]]
            return element if steps == [(*others, 1, 0), (*others, 0, 1)] else None
    return None
