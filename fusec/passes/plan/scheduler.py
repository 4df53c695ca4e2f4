"""Gives a group of Ops a kernel: by a search, by an equal group's search, or with a schedule that is given."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from math import inf
from typing import NamedTuple

from fusec.ir.expr import node_count
from fusec.ir.graph import Index, Tensor, accesses
from fusec.ir.nest import Schedule
from fusec.ir.target import Target
from fusec.passes.cpu.space import CpuSpace
from fusec.passes.facts import Facts
from fusec.passes.gpu.space import GpuSpace
from fusec.passes.plan.choices import Spill
from fusec.passes.plan.descent import rank
from fusec.passes.plan.search import Search
from fusec.passes.schedule.space import Choice, ScheduleSpace
from fusec.passes.tile.flattening import flatten, fused_like, ways_to_fuse_indices
from fusec.passes.tile.fusion import Group, fusions
from fusec.passes.tile.members import Declined, Members

_SPACES: dict[str, type[ScheduleSpace]] = {"cuda": GpuSpace, "cpu": CpuSpace}
"""All that the planner knows of each kind of device."""
_WORTH_A_LONGER_KERNEL = 0.98

Searches = dict[Hashable, Search]
"""The searches for one target, by the forms of their groups. Variants and later attempts have many in common."""


class Scheduled(NamedTuple):
    """A step that is to be a generated kernel, with its chosen schedule."""

    space: ScheduleSpace
    choice: Choice
    members: Members
    note: str = ""

    @property
    def result(self) -> Tensor:
        return self.members.results[-1]

    @property
    def microseconds(self) -> float:
        return self.choice.microseconds

    def for_the_host(self) -> Scheduled:
        """The kernel in a form that needs no second one for its totals, if that is worth its time on the device."""
        if allowance_us := self.space.allowance_us(self.choice):
            space, choice = Search([self.space.in_one_launch()]).finish()
            if choice.excess <= 1 and choice.microseconds < self.microseconds + allowance_us:
                return self._replace(space=space, choice=choice)
        return self


class Scheduler:
    """Makes the ScheduleSpaces of groups, and keeps their searches."""

    def __init__(
        self, facts: Facts, target: Target, spilled: Collection[Spill] = (), searches: Searches | None = None
    ) -> None:
        self.facts, self.target, self.spilled = facts, target, spilled
        self.space_type = _SPACES[target.device]
        self._searches = {} if searches is None else searches

    def schedule(self, members: Members, may_split: bool = True, given: Schedule | None = None) -> Scheduled:
        """One kernel for these Ops."""
        if given:
            for group in fusions(members, self.facts):
                if (found := self.adopt(group, given, may_split)) and found[1].excess <= 1:
                    return Scheduled(*found, members)
        scheduled = Draft(self, members, may_split).finish()
        return scheduled._replace(note="the given schedule does not suit these extents" if given else "")

    def space(self, group: Group, fused_indices: Sequence[Index], may_split: bool = True) -> ScheduleSpace:
        surplus = max([each.surplus_bytes for each in self.spilled if each.result == group.root.out.name], default=0)
        return self.space_type(flatten(group, fused_indices, self.facts), self.facts, self.target, surplus, may_split)

    def adopt(self, group: Group, schedule: Schedule, may_split: bool) -> tuple[ScheduleSpace, Choice] | None:
        """Fits a schedule that was made for another group, or for other extents, to this group."""
        fused_indices = fused_like([index for index, _ in schedule.tiles], group, self._fusible(group), self.facts)
        space = self.space(group, fused_indices, may_split)
        return (space, choice) if (choice := space.adopt(schedule)) else None

    def ways_to_fuse_indices(self, group: Group) -> list[tuple[Index, ...]]:
        return ways_to_fuse_indices(group, self._fusible(group), self.facts)

    def _fusible(self, group: Group) -> Collection[Index]:
        return self.space_type.fusible_indices(group, self.facts, self.target)

    def new_search(self, group: Group, plain: ScheduleSpace) -> Search:
        return Search([plain, *(self.space(group, each, plain.may_split) for each in self.ways_to_fuse_indices(group))])

    def search_for(self, group: Group, plain: ScheduleSpace) -> Search:
        """Groups of one form, such as the layers of a network, share a search."""
        form: list[Hashable] = [bool(plain.group.symmetry), plain.may_split, plain.surplus_bytes]
        for op in group.ops:
            form += op.out.dtype, self.facts.memory(op.out), len(op.summed), node_count(op.body)
            form += group.is_in_order(op), any(each.tensor == op.out for each in group.results)
            for index in op.indices:
                form += index.name, self.facts.extents[index.size], self.facts.likely(index), index in group.whole
            form += [(a.dtype, self.facts.memory(a.tensor), *map(str, a.subscripts)) for a in accesses(op.body)]
        if (key := tuple(form)) not in self._searches:
            self._searches[key] = self.new_search(group, plain)
        return self._searches[key]


class Draft:
    """A kernel whose search is under way, in each of its Groups. Making one raises Declined if there is none."""

    def __init__(self, scheduler: Scheduler, members: Members, may_split: bool = True) -> None:
        groups = fusions(members, scheduler.facts)
        self._rivals = [_GroupDraft(scheduler, members, group, may_split) for group in groups]

    @property
    def microseconds(self) -> float:
        return min([each.microseconds for each in self._rivals])

    @property
    def hope_us(self) -> float:
        return min([each.hope_us for each in self._rivals])

    def advance(self) -> None:
        min(self._rivals, key=lambda each: each.hope_us).advance()

    def finish(self) -> Scheduled:
        """Ends the search. Raises Declined if no schedule fits."""
        while self.hope_us < self.microseconds:
            self.advance()
        # Shared loops and matching tiles make a longer kernel than the plain one, so they have to be worth it.
        best, plain = min(self._rivals, key=lambda each: each.microseconds), self._rivals[-1]
        return (best if best.microseconds < _WORTH_A_LONGER_KERNEL * plain.microseconds else plain).result()


class _GroupDraft:
    def __init__(self, scheduler: Scheduler, members: Members, group: Group, may_split: bool) -> None:
        self._scheduler, self._members, self._group = scheduler, members, group
        self._plain = scheduler.space(self._group, (), may_split)
        self._search = scheduler.search_for(self._group, self._plain)
        self._best: tuple[ScheduleSpace, Choice] | None = None
        self._seen: tuple[ScheduleSpace, Choice] | None = None
        """The search's best when `_best` was last brought up to date."""

    @property
    def microseconds(self) -> float:
        self._catch_up()
        return self._best[1].microseconds if self._best and self._best[1].excess <= 1 else inf

    @property
    def hope_us(self) -> float:
        time, search = self.microseconds, self._search
        return min(search.hope_us, 0.999 * time) if search.hope_us < search.microseconds else time

    def advance(self) -> None:
        self._search.advance()

    def result(self) -> Scheduled:
        assert self._best
        if (best := self._best[1]).excess > 1:
            raise Declined(f"it would need {best.excess:.1f} times the {best.scarcest} that a kernel may have")
        return Scheduled(*self._best, self._members)

    def _catch_up(self) -> None:
        """Takes the search's best. If another group's schedule does not suit this one, it gets a search of its own."""
        search = self._search
        if search.best is None or search.best == self._seen:
            return
        found: tuple[ScheduleSpace, Choice] | None = search.best
        self._seen = search.best
        if search.spaces[0] is not self._plain:
            found = self._scheduler.adopt(self._group, search.best[1].schedule, self._plain.may_split)
            if found is None or rank(found[1])[0] > rank(search.best[1])[0]:
                self._search, self._seen = self._scheduler.new_search(self._group, self._plain), None
        if found and (self._best is None or rank(found[1]) < rank(self._best[1])):
            self._best = found
