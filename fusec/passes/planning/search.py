"""Chooses a Group's Schedule: descents on the cost model, from a few starting points."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from itertools import chain
from math import inf
from typing import NamedTuple

from fusec.ir.graph import Op, Tensor, accesses
from fusec.ir.nest import Schedule
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.fusion import Declined, Group, fuse, node_count
from fusec.passes.planning.space import WORTHWHILE, Choice, Space

# A kernel is searched in proportion to its time, counted in operations whose cost is evaluated.
_MOST_WORK = 3000
_WORK_A_US = 800
_NEGLIGIBLE_US = 0.4
# A descent is given up when it is this many times slower than its rival, and a round gains less than that.
_HOPELESS = 1.5
_FEW_INDICES = 4


class Scheduled(NamedTuple):
    group: Group
    choice: Choice
    fused: tuple[Tensor, ...]


class Scheduler:
    def __init__(self, facts: Facts, target: Target, refused: Collection[Schedule] = ()) -> None:
        self.facts, self.target, self.refused = facts, target, refused
        self._found: dict[Hashable, Schedule] = {}

    def schedule(self, ops: Sequence[Op], rival_us: float = inf, may_split: bool = True) -> Scheduled:
        """One kernel for the last of `ops`. It gets little search if it has no chance against the rival."""
        group = fuse(ops, self.facts)
        space = Space(group, self.facts, self.target, self.refused, may_split)
        form, best = self._form(group), None
        if known := self._found.get(form):
            sizes = {index.name: size for index, size in known.tiles}
            best = space.evaluate(known._replace(tiles=tuple((index, sizes[index.name]) for index in space.menus)))
        if best is None or (best.excess > 1 and len(ops) == 1):
            best = _search(space, rival_us)
            self._found[form] = best.schedule
        if best.excess > 1:
            raise Declined(f"it would need {best.excess:.1f} times the {best.scarcest} that a kernel may have")
        return Scheduled(group, best, tuple(op.out for op in ops[:-1]))

    def _form(self, group: Group) -> Hashable:
        """Groups that agree in this, such as the layers of a network, are searched once."""
        form: list[Hashable] = [bool(group.symmetric)]
        for op in group.ops:
            form += op.out.dtype, self.facts.memory(op.out), len(op.summed), node_count(op.body)
            form += [(i.name, self.facts.extents[i.size], i in group.whole) for i in op.free + op.summed]
            form += [(a.dtype, self.facts.memory(a.tensor), *map(str, a.subscripts)) for a in accesses(op.body)]
        return tuple(form)


def _search(space: Space, rival_us: float) -> Choice:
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
