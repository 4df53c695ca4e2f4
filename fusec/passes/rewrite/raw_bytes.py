"""Reads and writes byte by byte the arrays that are misaligned or byte-swapped."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, bitcast, cast, transform
from fusec.ir.graph import Affine, Gather, Graph, Op, Position, Read, Tensor, View, read
from fusec.ir.graph.builder import GraphBuilder


def expose_bytes(graph: Graph) -> Graph:
    """Such an array becomes one of uint8, with a last axis over the bytes of an element."""
    irregular = [tensor for tensor in graph.arrays if _is_irregular(tensor.dtype, graph.views[tensor.name])]
    if not irregular:
        return graph
    builder, raw = GraphBuilder.rewriting(graph, "bytes"), {}
    for tensor in irregular:
        strides, alignment, *_ = graph.views[tensor.name]
        raw[tensor] = Tensor(tensor.name, DType.UINT8, (*tensor.shape, builder.size(tensor.dtype.itemsize)))
        builder.views[tensor.name] = View((*strides, 1), alignment)
    written: dict[Tensor, Tensor] = {}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read | Gather) and node.tensor in written:
            return replace(node, tensor=written[node.tensor])
        if isinstance(node, Read | Gather) and node.tensor in raw:
            return _assemble(node, raw[node.tensor], graph.views[node.tensor.name].swapped)
        return node

    for op in graph.ops:
        body = transform(op.body, rule)
        if op.out in raw:
            value = read(builder.define(op.free, body, op.summed, op.reducer), *op.free)
            written[op.out] = value.tensor
            byte = builder.index(value.dtype.itemsize)
            place = _significance(Affine.of(byte), value.dtype, graph.views[op.out.name].swapped)
            builder.ops.append(Op(raw[op.out], (*op.free, byte), _byte_of(value, place)))
        else:
            builder.ops.append(replace(op, body=body))
    return builder.finish(graph.outputs, lambda tensor: raw.get(tensor, tensor))


def _is_irregular(dtype: DType, view: View) -> bool:
    return view.swapped or any(step % dtype.itemsize for step in (view.alignment, *view.strides))


def _significance(byte: Affine, dtype: DType, swapped: bool) -> Affine:
    """The lowest bit of an element that its `byte` in memory holds. Every target is little-endian."""
    return (byte * -1 + (dtype.itemsize - 1) if swapped else byte) * 8


def _byte_of(value: Expr, bit: Affine) -> Expr:
    word = value.dtype.unsigned
    return cast(apply("right_shift", bitcast(value, word), cast(Position(bit), word)), DType.UINT8)


def _assemble(access: Read | Gather, raw: Tensor, swapped: bool) -> Expr:
    word = access.dtype.unsigned

    def shifted(byte: int) -> Expr:
        value: Expr
        if isinstance(access, Read):
            value = Read(raw, (*access.subscripts, Affine.of(byte)))
        else:
            value = Gather(raw, (*access.subscripts, Const(byte, DType.INT64)))
        bit = _significance(Affine.of(byte), access.dtype, swapped).offset
        return apply("left_shift", cast(value, word), Const(bit, word))

    return bitcast(reduce(partial(apply, "bitwise_or"), map(shifted, range(word.itemsize))), access.dtype)
