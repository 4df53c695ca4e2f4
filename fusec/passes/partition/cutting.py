"""Makes a Graph of some of another's Ops."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusec.ir.expr import Expr, Var, transform
from fusec.ir.graph import Derivation, Gather, Graph, Op, Read, Size, Tensor, View
from fusec.ir.graph.verifier import verify
from fusec.ir.verification import verified
from fusec.passes.liveness import Pointer


class Part(NamedTuple):
    """A Graph cut from a larger one. Its names depend on its structure alone, so equal parts use the same kernels."""

    graph: Graph
    sources: Mapping[str, Pointer]
    """What each input and output is in the whole."""


def cut(
    whole: Graph, ops: Sequence[Op], outputs: Sequence[Tensor], origins: Mapping[str, str], apart: Collection[Size] = ()
) -> Part:
    """The Part that computes `outputs` by `ops`. The `whole` must have a view of each tensor that crosses the cut.

    Inputs that have one of `origins` in common become one again, unless they differ in the sizes that are `apart`.
    """
    names = {op.out: op.out for op in ops} | {each: each._replace(name=f"y{n}") for n, each in enumerate(outputs)}
    sources = {names[tensor].name: tensor.name for tensor in outputs}
    input_names: dict[Hashable, str] = {}
    arrays: dict[str, Tensor] = {}
    scalars: dict[str, Var] = {}

    def name_of(old: str, *kind: Hashable) -> str:
        name = input_names.setdefault((origins.get(old, old), *kind), f"x{len(input_names)}")
        sources.setdefault(name, old)
        return name

    def array(old: Tensor) -> Tensor:
        name = name_of(old.name, *[size in apart and size for size in old.shape])
        return arrays.setdefault(name, old._replace(name=name))

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read | Gather):
            return replace(node, tensor=names.get(node.tensor) or array(node.tensor))
        if isinstance(node, Var) and node not in whole.numbers:
            return scalars.setdefault(name := name_of(node.name), Var(name, node.dtype))
        return node

    renamed = tuple(replace(op, out=names[op.out], body=transform(op.body, rule)) for op in ops)
    extents = {index.size: whole.extents[index.size] for op in ops for index in op.indices}
    inputs = tuple(arrays.get(name) or scalars[name] for name in input_names.values())
    results = tuple([names[tensor] for tensor in outputs])
    crossing = [*arrays.values(), *results]
    extents |= {size: whole.extents[size] for tensor in crossing for size in tensor.shape}
    views = {tensor.name: whole.views[sources[tensor.name]] for tensor in crossing}
    renaming = {origins.get(sources[name], sources[name]): name for name in arrays}
    views = {name: view._replace(over=renaming.get(view.over, "")) for name, view in views.items()}
    graph = Graph(inputs, renamed, results, extents, whole.numbers, views, provenance=Derivation(whole, ops))
    verified(graph, verify, after="cutting out a part")
    return Part(graph, {name: Pointer(origins.get(source, source), 0) for name, source in sources.items()})


def needed_later(ops: Sequence[Op], later: Sequence[Op], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The results of `ops` that are outputs, or that the `later` Ops read."""
    wanted = {*outputs, *(operand for op in later for operand in op.operands)}
    return [op.out for op in ops if op.out in wanted]


def results_of(groups: Sequence[Sequence[Op]], outputs: Sequence[Tensor]) -> list[list[Tensor]]:
    """For each group of Ops, its results that are outputs, or that another group reads."""
    wanted = set(outputs)
    for ops in groups:
        wanted |= {operand for op in ops for operand in op.operands}.difference(op.out for op in ops)
    return [[op.out for op in ops if op.out in wanted] for ops in groups]


def dense_view(tensor: Tensor, order: Sequence[int], extents: Mapping[Size, int]) -> View:
    """The view of a dense tensor whose axes lie in this order, fastest first."""
    strides, stride = [0] * len(order), tensor.dtype.itemsize
    for axis in order:
        strides[axis], stride = stride, stride * max(1, extents[tensor.shape[axis]])
    return View(tuple(strides))
