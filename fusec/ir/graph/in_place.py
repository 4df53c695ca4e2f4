"""Finds where a Put may store into the memory of its `rest`, and so leave all other elements alone."""

from __future__ import annotations

from fusec.ir.graph import Graph, Op, Put, Read, Tensor, read


def overwritable(graph: Graph, output: Tensor) -> Tensor | None:
    """The input over which an output may be bound, because it is made of that input by Puts alone."""
    definitions, tensor = {op.out: op for op in graph.ops}, output
    while tensor in definitions:
        if not (rest := spent_rest(definitions[tensor], graph)):
            return None
        tensor = rest
    return tensor


def spent_rest(op: Op, graph: Graph) -> Tensor | None:
    """The whole tensor that is the `rest` of a Put, if all that reads it serves that Put alone."""
    if not (isinstance(op.body, Put) and isinstance(op.body.rest, Read)):
        return None
    rest = op.body.rest.tensor
    if op.body.rest != read(rest, *op.free) or graph.shape(rest) != graph.shape(op.out):
        return None
    needed_elsewhere = set(graph.outputs)
    for other in reversed(graph.ops):
        if other.out in needed_elsewhere and other is not op:
            needed_elsewhere.update(other.operands)
    return None if rest in needed_elsewhere else rest
