"""Shares the Cases of a Map among teams of threads, where a block has more threads than the Map has points."""

from __future__ import annotations

from typing import NamedTuple

from fusec.ir.expr import Expr, walk
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Cases, TileRead

# What one thread may hold of the operands of Cases.
HELD_OPERAND_BYTES = 384


class Run(NamedTuple):
    """Cases that share what they read from shared memory, since registers can hold it all."""

    numbers: list[int]
    reads: set[TileRead]


class Teams(NamedTuple):
    size: int
    """Each team has so many consecutive threads, in the Map's layout."""
    runs: list[list[Run]]
    """The work of each team."""

    def at_once(self, warp_size: int) -> float:
        """The teams in one warp take turns."""
        return max(1, len(self.runs) * min(1, self.size / warp_size))


def teams_for(cases: Cases, layout: Layout, threads: int) -> Teams:
    """Neighbouring cases tend to read the same elements, so they stay together. Teams get about equally many reads."""
    size = count(layout.threads)
    reads = list(map(_reads, cases.values))
    work, done = sum([len(each) + 1 for each in reads]), 0
    teams: dict[int, list[Run]] = {}
    for number, wanted in enumerate(reads):
        runs = teams.setdefault(done * (threads // size) // work, [])
        if not runs or len(runs[-1].reads | wanted) * cases.dtype.itemsize > HELD_OPERAND_BYTES:
            runs.append(Run([], set()))
        runs[-1].numbers.append(number)
        runs[-1].reads.update(wanted)
        done += len(wanted) + 1
    return Teams(size, [*teams.values()])


def _reads(value: Expr) -> set[TileRead]:
    return {node for node in walk(value) if isinstance(node, TileRead)}
