"""How well kernels that were planned for some extents suit others. It needs no planner and no cost model."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from math import log2, prod

from fusec.ir.graph import Size, usual_extents
from fusec.ir.integers import ceil_div
from fusec.passes.facts import Facts
from fusec.passes.plan.program import Program, Step

_MOST_NEAR_DOUBLINGS = 2
# Kernels are of no use where they take so many times longer than their share of the work, and not just a moment.
_FAR_SLOWER, _A_MOMENT_US = 4, 25


class Suitability(IntEnum):
    OWN = 0
    """The artifact was made for these very facts."""
    NEAR = 1
    FAR = 2


def distance(likely: Mapping[Size, int], alignments: tuple[int, ...], facts: Facts) -> tuple[Suitability, float]:
    """How far the facts are from the extents and alignments that kernels were planned for. It ranks artifacts."""
    doublings = [abs(log2(likely[size] / extent)) for size, extent in facts.likely_extents.items()]
    unused = [log2(memory.alignment / alignment) for (_, memory), alignment in zip(facts.arrays, alignments)]
    is_near = max(doublings, default=0) <= _MOST_NEAR_DOUBLINGS
    return Suitability.NEAR if is_near else Suitability.FAR, sum(doublings) + sum(unused)


def is_wasteful(program: Program, facts: Facts) -> bool:
    """Whether short extents would leave most of the processors idle, or on a GPU most of each tile empty."""
    planned, target = program.facts.likely_extents, program.target
    given = usual_extents({**planned, **{size: extent.bound for size, extent in facts.sizes}})
    share = program.facts.share_of_work(given)
    expected_us = fair_us = 0.0
    for step in program.kernels:
        tiles, busy = _load(step, given, target.processors)
        planned_tiles, planned_busy = _planned_load(step, program.facts, target.processors)
        work = share if target.device == "cpu" else tiles / planned_tiles  # a CPU's kernel stops at a tile's edge
        expected_us += step.microseconds * work * planned_busy / busy
        fair_us += step.microseconds * share
    return expected_us > _FAR_SLOWER * fair_us + _A_MOMENT_US * len(program.kernels)


@lru_cache(maxsize=1024)
def _planned_load(step: Step, facts: Facts, processors: int) -> tuple[int, int]:
    return _load(step, facts.likely_extents, processors)


def _load(step: Step, extents: Mapping[Size, int], processors: int) -> tuple[int, int]:
    """A kernel's tiles, and the processors that share them. If its sums may be split, each tile can have one."""
    trips = {index: ceil_div(extents[index.size], tile) for index, tile in step.looped}
    tiles, blocks = prod(trips.values()), prod([trips[index] for index in step.unsplit.grid])
    return tiles, min(tiles if step.schedule.blocks_per_processor else blocks, processors)
