"""Cuts a run of Ops at its narrow places into regions, each of which is fused and planned as one Program.

Each cut depends only on the Ops since the last one. So a loop that was unrolled gives the same region again and again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusec.ir.graph import Graph, Op, Tensor, bytes_of

_USUAL_LOAD, _MOST_LOAD = 12, 32
_MOST_OPS = 200
_MOST_INDICES = 12
# A place is narrow if what crosses it is at most so many times the largest input or output.
_NARROW = 2


class _Place(NamedTuple):
    crossing_bytes: int
    end: int
    load: int


def is_wide(op: Op) -> bool:
    """Whether it has so many indices that planning is quick only if they merge."""
    return len(op.indices) > _MOST_INDICES


def load_of(op: Op) -> int:
    """What an Op adds to the work of planning, in plain sums. The indices that a wide one changes cannot merge."""
    if not (op.summed and op.operands and is_wide(op)):
        return int(bool(op.summed))
    kept = max([len(each.shape) for each in op.operands]) - len(op.summed)
    return max(1, (len(op.indices) - kept) // 2)


class Regions:
    def __init__(self, graph: Graph) -> None:
        self._extents, self._outputs = graph.extents, set(graph.outputs)
        self._readers = Counter([each for op in graph.ops for each in op.operands])
        self._narrow_bytes = _NARROW * max([bytes_of(each, graph.extents) for each in graph.arrays])

    def of(self, run: Sequence[Op]) -> Iterator[Sequence[Op]]:
        start = 0
        while start < len(run):
            end = self._best_end(run, start)
            yield run[start:end]
            start = end

    def _best_end(self, run: Sequence[Op], start: int) -> int:
        """The narrowest place near the usual length. If that is not narrow, as in a backward pass, it looks further."""
        places = list(self._places(run, start))
        usual = [each for each in places if each.load <= _USUAL_LOAD] or places[:1]
        if usual[-1].end == len(run):
            return len(run)
        late = [each for each in usual if 2 * each.load >= usual[-1].load]
        best = _narrowest(late)
        if best.crossing_bytes > self._narrow_bytes and not any(map(is_wide, run[start : places[-1].end])):
            best = _narrowest(late + places[len(usual) :])
        return best.end

    def _places(self, run: Sequence[Op], start: int) -> Iterator[_Place]:
        unread: dict[Tensor, int] = {}
        crossing = load = 0
        for end, op in enumerate(run[start : start + _MOST_OPS], start + 1):
            load += load_of(op)
            if unread and load > _MOST_LOAD:
                return
            for each in filter(unread.__contains__, op.operands):
                unread[each] -= 1
                crossing -= 0 if unread[each] else self._bytes(each)
            unread[op.out] = self._readers[op.out]
            crossing += self._bytes(op.out)
            yield _Place(crossing, end, load)

    def _bytes(self, tensor: Tensor) -> int:
        """An output is stored anyway."""
        return 0 if tensor in self._outputs else bytes_of(tensor, self._extents)


def _narrowest(places: Sequence[_Place]) -> _Place:
    """Of equal places it is the last, so that elementwise steps stay with the sum before them."""
    return min(places, key=lambda each: (each.crossing_bytes, -each.end))
