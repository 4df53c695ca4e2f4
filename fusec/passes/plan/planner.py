"""The middle of the compiler, in order. It makes a Program of the facts of a rewritten Graph.

1. `Grouping` decides which tensors are stored. It gives each of those a library, or a kernel with a Schedule.
2. `tile` makes each kernel's Nest.
3. `split` divides the Nest's outer loops among blocks. For split-K, one more kernel adds up the partial sums.
4. The device's `dealt_out` orders and groups the blocks, and its `lower` makes the kernel's Lanes.

The first step makes every choice, and the others apply them.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from fusec.errors import CompilerFault
from fusec.ir.graph import Tensor
from fusec.ir.nest.verifier import verify
from fusec.ir.target import Target
from fusec.ir.verification import verified
from fusec.passes.facts import Facts, split_index
from fusec.passes.plan.choices import Beside, Policy
from fusec.passes.plan.grouping import Grouping
from fusec.passes.plan.inverting import Inverting
from fusec.passes.plan.kernel_or_library import Assigned, Assigner, choices_of, results_of
from fusec.passes.plan.library_routes import Routed
from fusec.passes.plan.program import Program, Step
from fusec.passes.plan.races import time_of
from fusec.passes.plan.scheduler import Scheduled, Scheduler, Searches
from fusec.passes.rewrite.paths import PLAIN, Variant
from fusec.passes.tile.loop_splitting import split
from fusec.passes.tile.members import Declined, Members
from fusec.passes.tile.tiling import tile

# Another variant is taken only if it wins by more than the cost model's error.
_CLEARLY_BETTER = 0.95
_HARDLY_SLOWER = 1.02


class NothingFits(CompilerFault):
    """Not even one Op alone has a schedule."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Keeps Python's collector of cycles out of a search, of whose time it would take a sixth.

    A search makes millions of tuples that live until it ends, so a collection would only go through them in vain.
    """
    if not gc.isenabled():  # another thread may be about to enable it, and then it must stay so
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def make_program(facts: Facts, target: Target, policy: Policy, searches: Searches | None = None) -> Program:
    return fastest_program(facts, lambda _: (), target, policy, {} if searches is None else searches)[1]


@_collector_paused()
def replanned(program: Program, facts: Facts, policy: Policy, searches: Searches) -> Program:
    """The program under a stricter policy. It keeps its fusions if it is then hardly slower, which spares most work."""
    if not policy.steps:
        grouping = Grouping(Assigner(facts, program.target, policy, searches))
        fusions = tuple([(name, choice if isinstance(choice, Beside) else None) for name, choice in program.choices])
        with suppress(Declined):
            if time_of(steps := grouping.follow(fusions)) < _HARDLY_SLOWER * program.microseconds:
                return assemble(steps, grouping.assigner, program.reasons, "")
    return make_program(facts, program.target, policy, searches)


@_collector_paused()
def fastest_program(
    plain: Facts,
    variants: Callable[[float], Iterable[tuple[Variant, Facts]]],
    target: Target,
    policy: Policy,
    searches: Searches,
) -> tuple[Variant, Program]:
    """The program of the best variant. `variants` gives those that are worth planning, for the plain one's time.

    A variant is planned only as far as it takes to see that it loses, and only the winner is lowered. The
    searches are added to `searches`, for a later attempt.
    """
    grouping, note = Grouping(Assigner(plain, target, policy, searches)), ""
    if policy.steps:
        with suppress(Declined):
            return PLAIN, assemble(grouping.follow(policy.steps), grouping.assigner, {}, "the given schedule has it so")
        note = "these extents do not allow the given schedule's fusions"
    try:
        winner, steps = PLAIN, grouping.choose()
        time_to_beat = time_of(steps) * _CLEARLY_BETTER
        for variant, facts in variants(time_of(steps)):
            if (other := Grouping(Assigner(facts, target, policy, searches))).beats(time_to_beat):
                winner, grouping, steps = variant, other, other.choose()
                time_to_beat = time_of(steps)
        # All else is weighed by its time on the device, so the host's counts only now.
        steps = [step.for_the_host() if isinstance(step, Scheduled) else step for step in steps]
        program = assemble(steps, grouping.assigner, grouping.reasons, "fusion is off")
    except Declined as reason:
        raise NothingFits(f"no schedule fits a single step: {reason}") from None
    for search in searches.values():
        search.release()
    return winner, replace(program, note=note)


def assemble(assigned: list[Assigned], assigner: Assigner, reasons: Mapping[Tensor, str], default: str) -> Program:
    """Makes the Program of steps whose choices are made. `reasons`, or else `default`, says why a tensor is stored."""
    facts, target = assigner.facts, assigner.target
    steps: list[Step | Routed | Inverting] = []
    stored, pending = list[Tensor](), list(assigned)
    while pending:
        chosen, totals = pending.pop(0), None
        if not isinstance(chosen, Scheduled):
            steps.append(chosen)
        else:
            step, totals, facts = _generate(chosen, facts, target)
            steps.append(step)
        if totals:
            pending = _with_totals(totals, pending, Scheduler(facts, target), assigner.policy)
        else:
            stored += results_of(chosen)
    why = {tensor: reasons.get(tensor, default) for tensor in stored if tensor not in facts.outputs}
    return Program(tuple(steps), facts, target, why, choices_of(assigned), time_of(assigned))


def _generate(chosen: Scheduled, facts: Facts, target: Target) -> tuple[Step, Members | None, Facts]:
    """One kernel, the Ops that add up its partial sums if it has any, and the facts with the sizes of its splits."""
    space, schedule, totals = chosen.space, chosen.choice.schedule, None
    nest = unsplit = tile(space.group, schedule.tiling, facts, target)
    verified(nest, verify, after="tiling", always=True)  # it takes next to nothing beside the search
    if schedule.blocks_per_processor:
        estimate = space.cost(schedule)
        unsplit, counts = (
            replace(nest, scheduler=estimate.nest.scheduler),
            estimate.splits(schedule.blocks_per_processor),
        )
        splits = {split_index(chosen.result, loop): ways for loop, ways in enumerate(counts)}
        nest, partials, totals = split(unsplit, list(splits), space.group)
        verified(nest, verify, after="splitting loops", always=True)
        facts = facts.with_splits(splits, partials)
    nest = space.dealt_out(nest, schedule)
    kernel, parameters, spare_bytes = space.lower(nest, schedule, facts)
    fused = chosen.members.fused
    step = Step(nest, unsplit, schedule, kernel, parameters, fused, chosen.microseconds, chosen.note, spare_bytes)
    return step, totals, facts


def _with_totals(totals: Members, later: list[Assigned], scheduler: Scheduler, policy: Policy) -> list[Assigned]:
    """The later steps with `totals` among them: as one more kernel, or fused into their one elementwise reader."""
    sums = totals.results
    alone = scheduler.schedule(totals, may_split=False, given=policy.total)._replace(note="")
    readers = [step for step in later if not set(sums).isdisjoint(_operands_of(step))]
    match readers:
        case [Scheduled(members=Members(ops, results)) as reader] if not any(op.summed for op in ops):
            if policy.backend != "library" and set(sums).isdisjoint(scheduler.facts.outputs):
                with suppress(Declined):
                    both = scheduler.schedule(Members((*totals.ops, *ops), results), may_split=False)
                    if both.microseconds < alone.microseconds + reader.microseconds:
                        return [both if step is reader else step for step in later]
    return [alone, *later]


def _operands_of(step: Assigned) -> list[Tensor]:
    if isinstance(step, Scheduled):
        return [tensor for op in step.members.ops for tensor in op.operands]
    return step.tensors
