"""Keeps the kernels few in a sweep, where one chain is called with many nearby extents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import gcd, inf

from fusec.passes.facts import Extent, Facts
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.program import Program
from fusec.passes.tile.members import Declined

_MOST_KERNELS = 8
# A shorter index may be one whole tile, so each of its classes is planned for itself. A longer one never is.
_SHORTEST_MERGED, _LONGEST_WHOLE = 128, 256
_NEARBY, _HEADROOM = 3.75, 4
# A new program must take less than this fraction of an old one's time: as a rule, and once the kernels are many.
_WORTH_A_KERNEL, _WORTH_ONE_TOO_MANY = 0.96, 0.6


def are_nearby(one: Facts, other: Facts) -> bool:
    """Whether two facts, which must have the same Ops, are close enough to belong to one sweep."""

    def is_near(a: Extent, b: Extent) -> bool:
        low, high = sorted((a.bound, b.bound))
        return high <= _NEARBY * low if low > _SHORTEST_MERGED else low == high and a.is_exact == b.is_exact

    layouts = [[memory._replace(alignment=1) for _, memory in facts.arrays] for facts in (one, other)]
    return layouts[0] == layouts[1] and all(is_near(extent, other.extents[size]) for size, extent in one.sizes)


def widened(facts: Facts, others: Sequence[Facts]) -> Facts:
    """Facts for a sweep's next program. A size that has had two classes may have any parity, and if long any length."""

    def bound(extents: Sequence[Extent]) -> int:
        may_grow = len(set(extents)) > 1 and extents[0].bound > _LONGEST_WHOLE
        return _HEADROOM * max(each.bound for each in extents) if may_grow else extents[0].bound

    return _with_common_alignment(facts, others, bound)


def covering(facts: Facts, others: Sequence[Facts]) -> Facts:
    """Facts that admit the first, and the others of the same Ops and layouts. A long size that varies may grow."""
    alike = [each for each in others if _structure(each) == _structure(facts)]
    if all(each == facts for each in alike):
        return facts

    def bound(extents: Sequence[Extent]) -> int:
        highest = max(each.bound for each in extents)
        return _HEADROOM * highest if len(set(extents)) > 1 and highest > _LONGEST_WHOLE else highest

    return replace(_with_common_alignment(facts, alike, bound), is_wide=any(each.is_wide for each in (facts, *alike)))


def _structure(facts: Facts) -> object:
    return facts.ops, facts.outputs, [(tensor, memory[:2]) for tensor, memory in facts.arrays]


def _with_common_alignment(facts: Facts, others: Sequence[Facts], bound: Callable[[Sequence[Extent]], int]) -> Facts:
    """Keeps only the multiples and alignments that all have. `bound` takes a size's classes, that of `facts` first."""
    every, sizes = (facts, *others), []
    for size, _ in facts.sizes:
        extents = [each.extents[size] for each in every]
        sizes.append((size, Extent(bound(extents), gcd(*(extent.multiple for extent in extents)))))
    arrays = [
        (tensor, memory._replace(alignment=gcd(*(each.memory(tensor).alignment for each in every))))
        for tensor, memory in facts.arrays
    ]
    return replace(facts, sizes=tuple(sizes), arrays=tuple(arrays), met=dict(facts.likely_extents), serves_sweep=True)


def following(policy: Policy, programs: Sequence[Program]) -> Policy:
    """Gives a policy that reuses these programs' kernel for adding up partial sums."""
    totals = [step.schedule for program in programs for step in program.totals]
    return policy._replace(total=totals[-1] if totals else None)


def is_worth_making(new: Program, old_us: float, kernels: int, programs: Sequence[Program]) -> bool:
    """Whether a new program gains enough, if the sweep would then have so many `kernels`.

    Until a program admits any length, three kernels are held in reserve: two for that program, and one for a spill.
    """
    is_covered = any(_admits_any_length(program.facts) for program in (new, *programs))
    has_room = kernels + (0 if is_covered else 3) <= _MOST_KERNELS
    return new.microseconds < old_us * (_WORTH_A_KERNEL if has_room else _WORTH_ONE_TOO_MANY)


def refitted(program: Program, facts: Facts) -> tuple[float, Program]:
    """A program's time on other extents, and its kernels with as many blocks as suit those."""
    # A program from disk needs no search, which is slow to import.
    from fusec.passes.plan.grouping import Grouping
    from fusec.passes.plan.kernel_or_library import Assigner
    from fusec.passes.plan.scheduler import Scheduled

    if not program.facts.admits(facts):
        return inf, program
    known = replace(program.facts, met={**program.facts.likely_extents, **facts.likely_extents})
    policy = Policy("auto" if any(isinstance(choice, str) for _, choice in program.choices) else "generated")
    try:
        steps = Grouping(Assigner(known, program.target, policy)).follow(program.choices)
    except Declined:
        return inf, program
    total, schedules = 0.0, {}
    for step, (name, given) in zip(steps, program.choices):
        if isinstance(step, Scheduled) and step.choice.schedule == given and given.blocks_per_processor:
            step = step._replace(choice=step.space.resplit(step.choice.schedule))
            schedules[name] = step.choice.schedule
        total += step.microseconds
    return total, program.resplit(schedules)


def _admits_any_length(facts: Facts) -> bool:
    axes = {size for tensor, _ in facts.arrays for size in tensor.shape}
    long = [facts.extents[size] for size in axes if facts.extents[size].bound > facts.likely_extents[size]]
    return facts.serves_sweep and bool(long) and all(extent.multiple == 1 for extent in long)
