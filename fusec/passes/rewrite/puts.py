"""Makes each Put an Overwrite, which stores at its keys and nowhere else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast, identity, product
from fusec.ir.graph import Gather, Graph, Op, Overwrite, Put, Tensor, accesses, indices_in, position, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.in_place import overwritable, spent_rest

NOWHERE = Const(-1, DType.INT64)
"""A subscript at which nothing is loaded or stored."""


def lower_puts(graph: Graph) -> Graph:
    """A Put's rest is copied first, unless it is a temporary that nothing else needs, or the output's own memory."""
    if not any(isinstance(op.body, Put) for op in graph.ops):
        return graph
    builder = GraphBuilder.rewriting(graph, "put")
    pairs = [(overwritable(graph, output), graph.views[output.name].over) for output in graph.outputs]
    to_keep = set(graph.inputs) - {old for old, over in pairs if old and old.name == over}
    for op in graph.ops:
        if isinstance(put := op.body, Put) and not op.free:
            op = _in_one_element(op, put, builder)
        elif isinstance(put, Put):
            rest = spent_rest(op, graph)
            rest = rest if rest and rest not in to_keep else builder.define(op.free, put.rest)
            value, *keys = [_read_first(each, rest, builder) for each in (put.value, *put.keys)]
            op = overwrite(op, value, keys, put.places, rest)
        builder.ops.append(op)
    return replace(builder.finish(graph.outputs), slow_sizes=graph.slow_sizes)


def overwrite(op: Op, value: Expr, keys: Sequence[Expr], places: Sequence[Expr], rest: Tensor, reducer: str = "") -> Op:
    """The Op of a Put or Scatter as an Overwrite of `rest`."""
    key_at = dict(zip(places, keys))
    subscripts = [key_at.get(position(index), position(index)) for index in op.free]
    # The axes of extent 1 are gone, but still have their bounds.
    if tests := [apply("equal", key, place) for key, place in zip(keys, places) if not indices_in(place)]:
        subscripts[0] = apply("select", product(tests), subscripts[0], NOWHERE)
    kept = [index for index in op.free if position(index) not in key_at]
    return Op(op.out, (*op.summed, *kept), Overwrite(value, Gather(rest, tuple(subscripts)), reducer))


def _read_first(expr: Expr, rest: Tensor, builder: GraphBuilder) -> Expr:
    """What depends on the old elements gets an Op of its own, so that it can be done by an earlier kernel."""
    reads_rest = any(access.tensor == rest for access in accesses(expr))
    return builder.element(indices_in(expr), expr) if reads_rest else expr


def _in_one_element(op: Op, put: Put, builder: GraphBuilder) -> Op:
    """A Gather needs an axis. At most one term is a hit, so a maximum finds its value."""
    is_hit, dtype = product([apply("equal", *pair) for pair in zip(put.keys, put.places)]), put.dtype.arithmetic
    term = apply("select", is_hit, cast(put.value, dtype), identity("maximum", dtype))
    has_hit, value = (read(builder.define((), each, op.summed, "maximum")) for each in (is_hit, term))
    return Op(op.out, (), cast(apply("select", has_hit, value, cast(put.rest, dtype)), put.dtype))
