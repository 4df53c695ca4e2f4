"""Makes new PlanChoices from good ones, for the tuner: other schedules, groupings, library routes and paths."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from random import Random

from fusec.ir.nest import Schedule
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.plan.choices import Beside, PlanChoices, Policy
from fusec.passes.plan.grouping import Grouping
from fusec.passes.plan.kernel_or_library import Assigned, Assigner, choice_of, choices_of
from fusec.passes.plan.planner import assemble
from fusec.passes.plan.program import Program
from fusec.passes.plan.races import time_of
from fusec.passes.plan.scheduler import Scheduled
from fusec.passes.plan.search import Search
from fusec.passes.rewrite.paths import PLAIN, Variant
from fusec.passes.tile.fusion import fusions
from fusec.passes.tile.members import Declined

# A child that the cost model thinks this many times slower than its parent is not worth a compilation.
# Libraries need none, and their times are hard to foresee.
_HOPELESS = 2
_TRIES = 200
_MOST_VARIANTS = 4


class Breeder:
    """The tuner's source of candidates. Each child is a parent with one random change."""

    def __init__(
        self, facts_along: Callable[[Variant], Facts], variants: Sequence[Variant], target: Target, policy: Policy
    ) -> None:
        self._facts_along, self._target, self._policy = facts_along, target, policy
        self._untried_variants = [PLAIN, *variants[:_MOST_VARIANTS]]
        self._random, self._groupings = Random(0), dict[Variant, Grouping]()
        self._steps: dict[PlanChoices, list[Assigned]] = {}
        self._seen: set[PlanChoices] = set()

    def program(self, plan_choices: PlanChoices) -> Program:
        self._seen.add(plan_choices)
        return assemble(self._assigned(plan_choices), self._grouping(plan_choices.variant).assigner, {}, "")

    def child(self, parents: Sequence[PlanChoices]) -> PlanChoices | None:
        """New choices, or None if there seem to be no more. Earlier parents are preferred."""
        changes = {self._rescheduled: 70, self._crossed: 12, self._reflattened: 4, self._rerouted: 6, self._varied: 3}
        changes[self._regrouped] = 8 * (self._policy.backend != "library")
        for _ in range(_TRIES):
            parent, other = self._random.choices(parents, [1 / (rank + 1) for rank in range(len(parents))], k=2)
            (change,) = self._random.choices(list(changes), list(changes.values()))
            with suppress(Declined):
                steps = self._assigned(draft := change(parent, other))
                child = PlanChoices(draft.variant, choices_of(steps))
                is_hopeful = change == self._rerouted or time_of(steps) < _HOPELESS * time_of(self._assigned(parent))
                if is_hopeful and child not in self._seen:
                    self._steps[child] = steps
                    self._seen.add(child)
                    return child
        return None

    def _grouping(self, variant: Variant) -> Grouping:
        if variant not in self._groupings:
            self._groupings[variant] = Grouping(Assigner(self._facts_along(variant), self._target, self._policy))
        return self._groupings[variant]

    def _assigned(self, plan_choices: PlanChoices) -> list[Assigned]:
        if plan_choices not in self._steps:
            self._steps[plan_choices] = self._grouping(plan_choices.variant).follow(plan_choices.steps)
        return self._steps[plan_choices]

    def _some_step(self, parent: PlanChoices) -> tuple[str, Assigned]:
        """The longer a step takes, the more often it is chosen."""
        steps = self._assigned(parent)
        (step,) = self._random.choices(steps, [step.microseconds for step in steps])
        return step.result.name, step

    def _rescheduled(self, parent: PlanChoices, _: PlanChoices) -> PlanChoices:
        name, step = self._some_step(parent)
        if not isinstance(step, Scheduled):
            return _with(parent, name, Schedule(()))  # it suits no kernel, so the cost model's is taken
        space, schedule = step.space, step.choice.schedule
        for _move in range(self._random.choice([1, 1, 2, 2, 3, 4])):
            schedule = self._random.choice([*space.moves.coarse, *space.moves.fine]).apply(schedule)
        if (choice := space.evaluate(schedule)).excess > 1:
            return parent
        if self._random.random() < 0.7:
            return _with(parent, name, choice.schedule)
        blocks = self._random.choice([0, *space.block_counts])
        return _with(parent, name, replace(choice.schedule, blocks_per_processor=blocks))

    def _crossed(self, parent: PlanChoices, other: PlanChoices) -> PlanChoices:
        """Each tile, and each other choice, comes from either parent."""
        name, step = self._some_step(parent)
        ours, theirs = choice_of(step), dict(other.steps).get(name) if other.variant == parent.variant else None
        if not (isinstance(ours, Schedule) and isinstance(theirs, Schedule)):
            return parent if isinstance(theirs, Beside) else _with(parent, name, theirs or ours)
        if dict(ours.tiles).keys() == dict(theirs.tiles).keys():
            tiles = tuple(map(self._random.choice, zip(ours.tiles, theirs.tiles)))
            mixed = {each.name: getattr(self._random.choice([ours, theirs]), each.name) for each in fields(ours)}
            theirs = replace(replace(ours, **mixed), tiles=tiles)
        return _with(parent, name, theirs)

    def _reflattened(self, parent: PlanChoices, _: PlanChoices) -> PlanChoices:
        name, step = self._some_step(parent)
        if not isinstance(step, Scheduled):
            return parent
        grouping = self._grouping(parent.variant)
        group = self._random.choice(fusions(step.members, grouping.facts))
        fused_indices = self._random.choice([(), *grouping.assigner.scheduler.ways_to_fuse_indices(group)])
        space = grouping.assigner.scheduler.space(
            group, [each for each in fused_indices if self._random.random() < 0.8]
        )
        return _with(parent, name, Search([space]).finish()[1].schedule)

    def _rerouted(self, parent: PlanChoices, _: PlanChoices) -> PlanChoices:
        (name, step), grouping = self._some_step(parent), self._grouping(parent.variant)
        members = step.members if isinstance(step, Scheduled) else grouping.steps.members([step.result], {*step.fused})
        routes = grouping.assigner.routes(members)[0]
        return _with(parent, name, self._random.choice(routes).library) if routes else parent

    def _regrouped(self, parent: PlanChoices, _: PlanChoices) -> PlanChoices:
        """One tensor is stored that was fused, or the other way round."""
        if not (tensors := self._grouping(parent.variant).open_tensors):
            return parent
        name, steps = self._random.choice(tensors).name, dict(parent.steps)
        if steps.pop(name, None) is None:
            steps[name] = None
        return parent._replace(steps=tuple(steps.items()))

    def _varied(self, parent: PlanChoices, _: PlanChoices) -> PlanChoices:
        if not self._untried_variants:
            return parent
        grouping = self._grouping(variant := self._untried_variants.pop(0))
        return PlanChoices(variant, choices_of(grouping.choose()))


def _with(plan_choices: PlanChoices, name: str, choice: Schedule | str) -> PlanChoices:
    return plan_choices._replace(steps=tuple((dict(plan_choices.steps) | {name: choice}).items()))
