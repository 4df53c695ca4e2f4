"""Makes a Graph of some of another's Ops."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from fusec.ir.expr import Expr, Var, transform
from fusec.ir.graph import Gather, Graph, Op, Read, Size, Tensor, View
from fusec.passes.program import Pointer


class Part(NamedTuple):
    """Its names depend on its structure alone, so parts of one form share their kernels."""

    graph: Graph
    sources: Mapping[str, Pointer]
    """What each input and output is in the whole."""


def cut(
    whole: Graph, ops: Sequence[Op], outputs: Sequence[Tensor], origins: Mapping[str, str], apart: Collection[Size] = ()
) -> Part:
    """The whole has a view of each tensor that crosses the cut.

    Inputs that have one of `origins` in common become one again, unless they differ in the sizes that are `apart`.
    """
    names = {tensor: tensor._replace(name=f"y{number}") for number, tensor in enumerate(outputs)}
    names = {op.out: op.out for op in ops} | names
    inputs: dict[object, Tensor | Var] = {}
    sources = {names[tensor].name: tensor.name for tensor in outputs}

    def as_input(old: Tensor | Var) -> Tensor | Var:
        origin, name = origins.get(old.name, old.name), f"x{len(inputs)}"
        key = origin if isinstance(old, Var) else (origin, *[size in apart and size for size in old.shape])
        if key not in inputs:
            inputs[key] = Var(name, old.dtype) if isinstance(old, Var) else old._replace(name=name)
            sources[name] = old.name
        return inputs[key]

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read | Gather):
            return replace(node, tensor=names.get(node.tensor) or as_input(node.tensor))  # type: ignore[arg-type]
        return as_input(node) if isinstance(node, Var) and node not in whole.numbers else node  # type: ignore[return-value]

    renamed = tuple(replace(op, out=names[op.out], body=transform(op.body, rule)) for op in ops)
    extents = {index.size: whole.extents[index.size] for op in ops for index in op.free + op.summed}
    graph = Graph(tuple(inputs.values()), renamed, tuple(map(names.__getitem__, outputs)), extents, whole.numbers)
    extents |= {size: whole.extents[size] for tensor in graph.arrays for size in tensor.shape}
    graph = replace(graph, views={tensor.name: whole.views[sources[tensor.name]] for tensor in graph.arrays})
    return Part(graph, {name: Pointer(origins.get(source, source), 0) for name, source in sources.items()})


def needed_later(ops: Sequence[Op], later: Sequence[Op], outputs: Sequence[Tensor]) -> list[Tensor]:
    wanted = {*outputs, *(operand for op in later for operand in op.operands)}
    return [op.out for op in ops if op.out in wanted]


def dense_view(tensor: Tensor, order: Sequence[int], extents: Mapping[Size, int]) -> View:
    """With its axes in this order, fastest first."""
    strides, stride = [0] * len(order), tensor.dtype.itemsize
    for axis in order:
        strides[axis], stride = stride, stride * max(1, extents[tensor.shape[axis]])
    return View(tuple(strides))


def bytes_of(tensor: Tensor, extents: Mapping[Size, int]) -> int:
    return prod(map(extents.__getitem__, tensor.shape)) * tensor.dtype.itemsize
