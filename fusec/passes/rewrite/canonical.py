"""Names everything by structure alone, so that one chain has the same Ops at all extents."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from fusec.ir.expr import Expr, Var, transform
from fusec.ir.graph import Affine, Derivation, Gather, Graph, Index, Op, Position, Read, Size, Tensor
from fusec.passes.rewrite.links import Links, Slot


def canonicalize(graph: Graph) -> Graph:
    """Afterwards, linked axes and indices have one size, and no others do."""
    names = _Names(graph)
    inputs = tuple([names.tensor(each) if isinstance(each, Tensor) else each for each in graph.inputs])
    ops = tuple(map(names.op, graph.ops))
    numbers = {new: graph.numbers[old] for old, new in names.numbers.items()}
    outputs, provenance = tuple(map(names.tensor, graph.outputs)), graph.provenance and Derivation(graph, graph.ops)
    return Graph(inputs, ops, outputs, names.extents, numbers, graph.views, provenance=provenance)


def renamed_sizes(graph: Graph, canonical: Graph) -> list[tuple[Size, Size]]:
    """For each index of each Op, its size in `graph` and its size in the canonical form of that."""
    ops = zip(graph.ops, canonical.ops)
    return [(a.size, b.size) for old, new in ops for a, b in zip(old.indices, new.indices)]


class _Names:
    """Hands out names in order of first appearance."""

    def __init__(self, graph: Graph) -> None:
        self.extents: dict[Size, int] = {}
        self.numbers: dict[Var, Var] = {}
        self._graph, self._links = graph, Links(graph)
        self._sizes: dict[Slot, Size] = {}
        self._tensors: dict[str, Tensor] = {}
        self._fixed = {each.name for each in (*graph.inputs, *graph.outputs)}
        self._temporary_names, self._number_names = self._fresh("t"), self._fresh("c")

    def _fresh(self, letter: str) -> Iterator[str]:
        return (name for serial in count() if (name := f"{letter}{serial}") not in self._fixed)

    def _size(self, slot: Slot, old: Size) -> Size:
        root = self._links.root(slot)
        if root not in self._sizes:
            self._sizes[root] = f"n{len(self._sizes)}"
            self.extents[self._sizes[root]] = self._graph.extents[old]
        return self._sizes[root]

    def tensor(self, old: Tensor) -> Tensor:
        if old.name not in self._tensors:
            shape = tuple([self._size((old.name, axis), size) for axis, size in enumerate(old.shape)])
            name = old.name if old.name in self._fixed else next(self._temporary_names)
            self._tensors[old.name] = Tensor(name, old.dtype, shape)
        return self._tensors[old.name]

    def _indices(self, op: Op) -> dict[Index, Index]:
        """The indices of size n3 are i3, j3, k3, i3_3, i3_4, ..."""
        indices, seen = {}, dict[Size, int]()
        for old in op.indices:
            size = self._size((op.out.name, old), old.size)
            repeat, serial = seen.get(size, 0), size[1:]
            indices[old] = Index(f"{'ijk'[repeat]}{serial}" if repeat < 3 else f"i{serial}_{repeat}", size)
            seen[size] = repeat + 1
        return indices

    def op(self, old: Op) -> Op:
        indices = self._indices(old)
        bare = {index: Affine(((new, 1),)) for index, new in indices.items()}

        def renamed(at: Affine) -> Affine:
            if index := at.index:
                return bare[index]
            return Affine(tuple(sorted([(indices[index], factor) for index, factor in at.terms])), at.offset)

        def rule(node: Expr) -> Expr:
            match node:
                case Read(tensor, subscripts):
                    return Read(self.tensor(tensor), tuple(map(renamed, subscripts)))
                case Gather(tensor, subscripts):
                    return Gather(self.tensor(tensor), subscripts)
                case Position(at):
                    return Position(renamed(at))
                case Var() if node in self._graph.numbers:
                    if node not in self.numbers:
                        self.numbers[node] = Var(next(self._number_names), node.dtype)
                    return self.numbers[node]
            return node

        free, summed = (tuple([indices[index] for index in each]) for each in (old.free, old.summed))
        reducer = old.reducer if summed else "add"
        return Op(self.tensor(old.out), free, transform(old.body, rule), summed, reducer, old.is_named)
