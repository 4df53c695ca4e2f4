"""Chooses a Group's Schedule: descents on the cost model, from a few starting points."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from itertools import chain
from math import inf
from typing import NamedTuple

from fusec.ir.graph import Index, Op, Tensor, accesses
from fusec.ir.nest import Schedule
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.flattening import flatten, joints_named, ways_to_join
from fusec.passes.fusion import Declined, Group, fuse, node_count
from fusec.passes.planning.space import WORTHWHILE, Choice, Space

# A kernel is searched in proportion to its time, counted in operations whose cost is evaluated.
_MOST_WORK = 3000
_WORK_A_US = 800
_NEGLIGIBLE_US = 0.4
_WORTH_FLATTENING_US = 3
# A descent is given up when it is this many times slower than its rival, and a round gains less than that.
_HOPELESS = 1.5
# Of two ways to flatten a kernel, one that starts this many times slower than the other ended is not searched.
_OUT_OF_REACH = 2
_FEW_INDICES = 4


class Scheduled(NamedTuple):
    space: Space
    choice: Choice
    fused: tuple[Tensor, ...]
    note: str = ""

    @property
    def microseconds(self) -> float:
        return self.choice.microseconds


class Scheduler:
    def __init__(self, facts: Facts, target: Target, spilled: Collection[Schedule] = ()) -> None:
        self.facts, self.target, self.spilled = facts, target, spilled
        self._found: dict[Hashable, Schedule] = {}

    def schedule(
        self, ops: Sequence[Op], rival_us: float = inf, may_split: bool = True, given: Schedule | None = None
    ) -> Scheduled:
        """One kernel for the last of `ops`. It gets little search if it has no chance against the rival."""
        group, fused = fuse(ops, self.facts), tuple(op.out for op in ops[:-1])
        if given and (found := self._adopt(group, given, may_split)) and found[1].excess <= 1:
            return Scheduled(*found, fused)
        plain = self.space(group, (), may_split)
        form = self._form(plain.group), may_split
        found = self._adopt(group, self._found[form], may_split) if form in self._found else None
        if found is None or (found[1].excess > 1 and len(ops) == 1):
            found = self._search(group, plain, rival_us)
            self._found[form] = found[1].schedule
        space, best = found
        if best.excess > 1:
            raise Declined(f"it would need {best.excess:.1f} times the {best.scarcest} that a kernel may have")
        return Scheduled(space, best, fused, "the given schedule does not suit these extents" if given else "")

    def space(self, group: Group, joints: Sequence[Index], may_split: bool = True) -> Space:
        return Space(flatten(group, joints, self.facts), self.facts, self.target, self.spilled, may_split)

    def _adopt(self, group: Group, schedule: Schedule, may_split: bool) -> tuple[Space, Choice] | None:
        joints = joints_named([index.name for index, _ in schedule.tiles], group, self.facts)
        space = self.space(group, () if self.target.is_simd else joints, may_split)
        return (space, choice) if (choice := space.adopt(schedule)) else None

    def _search(self, group: Group, plain: Space, rival_us: float) -> tuple[Space, Choice]:
        spaces = [plain]
        is_brief = _best_start(plain) < (1, self.target.launch_us + _WORTH_FLATTENING_US)
        if not is_brief and not self.target.is_simd:
            spaces += [self.space(group, joints, bool(plain.fills)) for joints in ways_to_join(group, self.facts)]
        found: list[tuple[Space, Choice]] = []
        for space in sorted(spaces, key=_best_start):
            rival_us = min([rival_us, *(each.microseconds for _, each in found if each.excess <= 1)])
            if found and _best_start(space) > (1, _OUT_OF_REACH * rival_us):
                break
            found.append((space, descend_from_starts(space, rival_us)))
        return min(found, key=lambda each: _rank(each[1]))

    def _form(self, group: Group) -> Hashable:
        """Groups that agree in this, such as the layers of a network, are searched once."""
        form: list[Hashable] = [bool(group.symmetry)]
        for op in group.ops:
            form += op.out.dtype, self.facts.memory(op.out), len(op.summed), node_count(op.body)
            form += [(i.name, self.facts.extents[i.size], i in group.whole) for i in op.free + op.summed]
            form += [(a.dtype, self.facts.memory(a.tensor), *map(str, a.subscripts)) for a in accesses(op.body)]
        return tuple(form)


def _best_start(space: Space) -> tuple[float, float]:
    return min(_rank(space.evaluate(start)) for start in space.starts())


def descend_from_starts(space: Space, rival_us: float = inf) -> Choice:
    best, *others = sorted(map(space.evaluate, space.starts()), key=_rank)
    for start in (best, *others):
        rival = min(rival_us, best.microseconds if best.excess <= 1 else inf)
        best = min(best, _descend(space, start, rival), key=_rank)
    return best


def _descend(space: Space, best: Choice, rival_us: float) -> Choice:
    """Moves of two things at once are many, so they are tried only where single ones lead nowhere."""
    kinds = [space.single_moves, space.double_moves]
    kind = 0
    while kind < len(kinds):
        before = best
        lists = list(kinds[kind]())
        # The steepest move leads to better places than the first that gains, but only few indices can afford it.
        for moves in [list(chain(*lists))] if len(space.menus) <= _FEW_INDICES else lists:
            at_stake = best.microseconds - space.target.launch_us - _NEGLIGIBLE_US
            # A single Op has no other way to run, so its search goes on until it fits.
            if space.work_done > min(_MOST_WORK, at_stake * _WORK_A_US) and (best.excess <= 1 or _is_spent(space)):
                return best
            found = min((space.evaluate(move(best.schedule)) for move in moves), key=_rank, default=best)
            if _rank(found) < (max(1, best.excess), best.microseconds * WORTHWHILE):
                best = found
        if best.excess <= 1 and best.microseconds > max(_HOPELESS * rival_us, before.microseconds / _HOPELESS):
            break
        kind = kind + 1 if best is before else 0
    return best


def _is_spent(space: Space) -> bool:
    return len(space.group.ops) > 1 and space.work_done > _MOST_WORK


def _rank(choice: Choice) -> tuple[float, float]:
    """Schedules that do not fit are ranked too, so that a descent can find its way to one that does."""
    return max(1, choice.excess), choice.microseconds
