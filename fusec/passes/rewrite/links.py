"""Which axes and indices must keep one extent: an index is linked to the axes that it defines or reads whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fusec.ir.graph import Affine, Graph, Index, Read, Size

Slot = tuple[str, int | Index]
"""An axis of the named tensor, or an index of the Op that defines it."""


def spanning_index(subscript: Affine, size: Size, graph: Graph) -> Index | None:
    """The index that is the whole subscript, if it runs over the whole axis."""
    index = subscript.index
    return index if index and graph.extents[index.size] == graph.extents[size] else None


def spanned_axes(reads: Iterable[Read], graph: Graph) -> Iterator[tuple[Slot, Index]]:
    """Each axis that these reads go through whole, with the index that does so."""
    for access in reads:
        for axis, (subscript, size) in enumerate(zip(access.subscripts, access.tensor.shape)):
            if index := spanning_index(subscript, size, graph):
                yield (access.tensor.name, axis), index


class Links:
    """A union-find of a graph's slots."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Slot, Slot] = {}
        for op in graph.ops:
            for axis, index in enumerate(op.free):
                self._join((op.out.name, axis), (op.out.name, index))
            for axis_slot, index in spanned_axes(op.reads, graph):
                self._join(axis_slot, (op.out.name, index))

    def root(self, slot: Slot) -> Slot:
        """The one slot that stands for all that are linked to `slot`."""
        root = slot
        while root in self._parents:
            root = self._parents[root]
        while slot != root:
            self._parents[slot], slot = root, self._parents[slot]
        return root

    def _join(self, first: Slot, second: Slot) -> None:
        first, second = self.root(first), self.root(second)
        if first != second:
            self._parents[second] = first
