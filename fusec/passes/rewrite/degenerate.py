"""Removes the indices and axes of extent 1, and whatever has extent 0."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast, identity, transform
from fusec.ir.graph import Affine, Gather, Graph, Index, Op, Put, Read, Scatter, Tensor, substitute
from fusec.ir.graph.builder import GraphBuilder

T = TypeVar("T")


def drop_degenerate_axes(graph: Graph) -> Graph:
    if all(extent > 1 for extent in graph.extents.values()):
        return graph
    graph = replace(graph, outputs=tuple(tensor for tensor in graph.outputs if all(graph.shape(tensor))))
    builder = GraphBuilder.rewriting(graph, "degenerate")
    builder.ops = [_squeeze_op(op, graph) for op in graph.ops if all(graph.shape(op.out))]
    builder.views = {}
    for tensor in graph.arrays:
        view = graph.views[tensor.name]
        builder.views[tensor.name] = view._replace(strides=_kept(view.strides, tensor, graph))
    return builder.finish(graph.outputs, lambda tensor: _squeeze(tensor, graph))


def _kept(per_axis: Sequence[T], tensor: Tensor, graph: Graph) -> tuple[T, ...]:
    return tuple([item for item, size in zip(per_axis, tensor.shape) if graph.extents[size] != 1])


def _squeeze(tensor: Tensor, graph: Graph) -> Tensor:
    return tensor._replace(shape=_kept(tensor.shape, tensor, graph))


def _squeeze_op(op: Op, graph: Graph) -> Op:
    def of_extent(extent: int) -> list[Index]:
        return [index for index in op.indices if graph.extents[index.size] == extent]

    out, free = _squeeze(op.out, graph), _kept(op.free, op.out, graph)
    if of_extent(0) and not isinstance(op.body, Put):
        return Op(out, free, identity(op.reducer, out.dtype))
    if of_extent(0) and isinstance(op.body, Put):
        return _squeeze_op(Op(op.out, op.free, op.body.rest), graph)
    fixed = dict.fromkeys(of_extent(1), Affine())
    body = transform(substitute(op.body, fixed), lambda node: _squeeze_access(node, graph))
    summed = tuple(index for index in op.summed if index not in fixed)
    if isinstance(body, Put):
        return Op(out, free, body, summed)
    if isinstance(body, Scatter) and not summed:
        body = body.written_out(op.reducer)
    if op.summed and not summed and op.reducer == "add" and out.dtype.kind in "fc":
        body = apply("add", Const(0, out.dtype), body)  # the sum of the one term -0 is +0
    return Op(out, free, body, summed, op.reducer, op.is_named)


def _squeeze_access(node: Expr, graph: Graph) -> Expr:
    match node:
        case Read(tensor, subscripts):
            return Read(_squeeze(tensor, graph), _kept(subscripts, tensor, graph))
        case Gather(tensor, subscripts):
            zero = Const(0, tensor.dtype.arithmetic)
            if not all(graph.shape(tensor)):
                return cast(zero, tensor.dtype)
            squeezed, kept = _squeeze(tensor, graph), _kept(subscripts, tensor, graph)
            value: Expr = Gather(squeezed, kept) if kept else Read(squeezed, ())
            # The axes that go still have their bounds.
            for subscript, extent in zip(subscripts, graph.shape(tensor)):
                if extent == 1:
                    is_inside = apply("equal", subscript, Const(0, DType.INT64))
                    value = apply("select", is_inside, cast(value, zero.dtype), zero)
            return cast(value, tensor.dtype)
    return node
