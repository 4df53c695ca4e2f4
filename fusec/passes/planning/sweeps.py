"""Keeps the kernels few when one chain is called with many nearby extents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod

from fusec.ir.nest import Schedule
from fusec.passes.facts import Extent, Facts
from fusec.passes.fusion import Declined
from fusec.passes.planning.assigning import Assigner
from fusec.passes.planning.grouping import Grouping
from fusec.passes.planning.policy import Policy
from fusec.passes.program import Program

# A shorter index may be one whole tile, or let a fusion through, so each of its classes is planned for itself.
_SHORTEST_SHARED, _LONGEST_WHOLE = 128, 256
_NEARBY = 3.75
_MOST_KERNELS = 8
# Of the flop rate that a program has on its own extents, what it must keep: as a rule, and once the kernels are many.
_AS_GOOD, _TOLERABLE = 0.9, 0.5


def are_nearby(one: Facts, other: Facts) -> bool:
    """Of facts that have the same Ops."""

    def is_near(a: Extent, b: Extent) -> bool:
        low, high = sorted((a.bound, b.bound))
        return high <= _NEARBY * low if low > _SHORTEST_SHARED else low == high and a.is_exact == b.is_exact

    layouts = [[memory[:2] for _, memory in facts.arrays] for facts in (one, other)]
    return layouts[0] == layouts[1] and all(is_near(extent, other.extents[size]) for size, extent in one.sizes)


def best_served(facts: Facts, programs: Sequence[Program], kernels: int) -> Program | None:
    """Among the programs of nearby extents, which have so many kernels in all. None if a new one is worth making."""
    if not (fitting := [program for program in programs if program.facts.admits(facts)]):
        return None
    time, best = min(((_microseconds(program, facts), program) for program in fitting), key=lambda pair: pair[0])
    kept = _work(facts) / time / (_work(best.facts) / best.microseconds)
    # Until some program admits all that may come, room is left for one.
    wanted = 1 if any(_is_general(program.facts, facts) for program in programs) else 2
    if kernels + wanted * max(2, *(len(program.kernels) for program in programs)) > _MOST_KERNELS:
        return best if kept >= _TOLERABLE else None
    may_be_whole = any(extent.bound <= _LONGEST_WHOLE < best.facts.extents[size].bound for size, extent in facts.sizes)
    return best if kept >= _AS_GOOD and not may_be_whole else None


def _is_general(wide: Facts, own: Facts) -> bool:
    long = [extent for size, extent in wide.sizes if size in own.extents and extent.bound > wide.likely_extents[size]]
    return wide.is_swept and bool(long) and all(extent.multiple == 1 for extent in long)


def widened(facts: Facts, others: Sequence[Facts]) -> Facts:
    """Facts that admit all these, and whatever else is near them in the sizes that differ."""

    def widest(size: str, own: Extent) -> Extent:
        extents = {own, *(other.extents[size] for other in others)}
        bound = max(extent.bound for extent in extents)
        is_long = len(extents) > 1 and own.bound > _LONGEST_WHOLE
        return Extent(4 * bound if is_long else own.bound, gcd(*(extent.multiple for extent in extents)))

    arrays = [
        (tensor, memory._replace(alignment=gcd(*(each.memory(tensor).alignment for each in (facts, *others)))))
        for tensor, memory in facts.arrays
    ]
    sizes = tuple((size, widest(size, extent)) for size, extent in facts.sizes)
    return replace(facts, sizes=sizes, arrays=tuple(arrays), met=dict(facts.likely_extents), is_swept=True)


def _microseconds(program: Program, facts: Facts) -> float:
    """Of a program's choices, on other extents."""
    known = replace(program.facts, met={**program.facts.likely_extents, **facts.likely_extents})
    backend = "generated" if all(isinstance(choice, Schedule) for _, choice in program.choices) else "auto"
    try:
        return sum(
            each.microseconds
            for each in Grouping(Assigner(known, program.target, Policy(backend))).follow(program.choices)
        )
    except Declined:
        return float("inf")


def _work(facts: Facts) -> int:
    return sum(prod(map(facts.likely, op.free + op.summed)) for op in facts.ops)
