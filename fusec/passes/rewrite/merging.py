"""Merges axes that are adjacent in memory and are used together everywhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from math import prod
from typing import TypeVar

from fusec.ir.expr import Expr, transform, walk
from fusec.ir.graph import Affine, Gather, Graph, Index, Op, Position, Read, Tensor, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.passes.rewrite.links import Slot, spanning_index

T = TypeVar("T")

Pair = tuple[Slot, Slot]
"""An outer slot and the inner one that it takes in."""


def merge_axes(graph: Graph) -> Graph:
    seeds = [pair for tensor in graph.arrays for pair in _adjacent_axes(tensor, graph)]
    inner_of = _mergeable(seeds, graph) if seeds else {}
    return _Merger(graph, inner_of).run() if inner_of else graph


def _adjacent_axes(tensor: Tensor, graph: Graph) -> Iterator[Pair]:
    strides = graph.views[tensor.name].strides
    for inner, (stride, size) in enumerate(zip(strides, tensor.shape)):
        span = stride * graph.extents[size]
        for outer, outer_stride in enumerate(strides):
            # Broadcast axes are adjacent in any order, and must not form a ring.
            if outer != inner and outer_stride == span and (stride or outer + 1 == inner):
                yield (tensor.name, outer), (tensor.name, inner)


def _ties(graph: Graph) -> tuple[dict[Slot, dict[int, Slot]], set[Slot]]:
    """For each slot, the slot that each access ties it to; and the slots that some access uses in another way."""
    ties: dict[Slot, dict[int, Slot]] = defaultdict(dict)
    pinned: set[Slot] = set()
    serials = count()
    for op in graph.ops:
        for node in (read(op.out, *op.free), *walk(op.body)):
            if isinstance(node, Position):
                pinned.update((op.out.name, index) for index, _ in node.at.terms)
            elif isinstance(node, Gather):
                pinned.update((node.tensor.name, axis) for axis in range(len(node.subscripts)))
            elif isinstance(node, Read):
                access = next(serials)
                for axis, (at, size) in enumerate(zip(node.subscripts, node.tensor.shape)):
                    theirs, spanning = (node.tensor.name, axis), spanning_index(at, size, graph)
                    if spanning and access not in ties[op.out.name, spanning]:
                        ours = op.out.name, spanning
                        ties[ours][access], ties[theirs][access] = theirs, ours
                    else:
                        pinned.update([theirs, *((op.out.name, index) for index, _ in at.terms)])
    return ties, pinned


def _mergeable(seeds: list[Pair], graph: Graph) -> dict[Slot, Slot]:
    """For each outer slot that merges, its inner one. A pair merges with all that accesses tie it to, or not at all."""
    ties, pinned = _ties(graph)
    adjacent, refused = set(seeds), set[Pair]()
    inner_of: dict[Slot, Slot] = {}
    taken: set[Slot] = set()

    def is_allowed(pair: Pair) -> bool:
        outer, inner = pair
        if pair in refused or outer in pinned or inner in pinned or outer in inner_of or inner in taken:
            return False
        has_layout = outer[0] in graph.views and isinstance(outer[1], int)
        return bool(ties[outer]) and ties[outer].keys() == ties[inner].keys() and (pair in adjacent or not has_layout)

    for seed in filter(is_allowed, seeds):
        group, pending = {seed}, [seed]
        while pending and is_allowed(pending[-1]):
            outer, inner = pending.pop()
            tied = {(slot, ties[inner][access]) for access, slot in ties[outer].items()} - group
            group |= tied
            pending += tied
        outers, inners = map(set, zip(*group))
        if pending or not len(outers) == len(inners) == len(group):
            refused |= group
        else:
            inner_of.update(group)
            taken |= inners
    return inner_of


class _Merger:
    """Of each run of merged slots, the innermost stays, with the extent of the whole run."""

    def __init__(self, graph: Graph, inner_of: Mapping[Slot, Slot]) -> None:
        self._graph, self._builder, self._inner_of = graph, GraphBuilder.rewriting(graph, "merge"), inner_of
        self._outer_of = {inner: outer for outer, inner in inner_of.items()}
        self._tensors: dict[str, Tensor] = {}

    def run(self) -> Graph:
        self._builder.ops = [self._op(op) for op in self._graph.ops]
        for name, view in self._graph.views.items():
            self._builder.views[name] = view._replace(strides=self._kept(view.strides, name))
        return self._builder.finish(self._graph.outputs, self._tensor)

    def _kept(self, per_axis: Sequence[T], name: str) -> tuple[T, ...]:
        return tuple([item for axis, item in enumerate(per_axis) if (name, axis) not in self._inner_of])

    def _run_from(self, slot: Slot | None) -> Iterator[int | Index]:
        while slot:
            yield slot[1]
            slot = self._outer_of.get(slot)

    def _tensor(self, old: Tensor) -> Tensor:
        if old.name not in self._tensors:
            extents: dict[int | Index, int] = dict(enumerate(self._graph.shape(old)))
            runs = [self._run_from((old.name, axis)) for axis in self._kept(range(len(old.shape)), old.name)]
            shape = tuple(self._builder.size(prod(extents[axis] for axis in run)) for run in runs)
            self._tensors[old.name] = old._replace(shape=shape)
        return self._tensors[old.name]

    def _op(self, op: Op) -> Op:
        name = op.out.name
        extents: dict[int | Index, int] = {index: self._graph.extents[index.size] for index in op.indices}
        indices = {
            index: self._builder.index(prod(extents[each] for each in self._run_from((name, index))))
            for index in op.indices
            if (name, index) in self._outer_of
        }
        subscripts = {old: Affine.of(new) for old, new in indices.items()}

        def rule(node: Expr) -> Expr:
            if isinstance(node, Read):
                kept = self._kept(node.subscripts, node.tensor.name)
                return Read(self._tensor(node.tensor), tuple([at.substitute(subscripts) for at in kept]))
            return Gather(self._tensor(node.tensor), node.subscripts) if isinstance(node, Gather) else node

        free, summed = (
            tuple([indices.get(index, index) for index in each if (name, index) not in self._inner_of])
            for each in (op.free, op.summed)
        )
        return Op(self._tensor(op.out), free, transform(op.body, rule), summed, op.reducer, op.is_named)
