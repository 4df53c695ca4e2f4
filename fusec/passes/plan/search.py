"""Chooses a Group's Schedule by descents from a few starting points. A search can be left, and taken up again."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from fusec.passes.plan.descent import Descent, rank
from fusec.passes.schedule.space import Choice, ScheduleSpace

_NEGLIGIBLE_US = 0.4
_WORTH_FLATTENING_US = 3
# A search ends at this many times the floor.
_AT_THE_FLOOR = 1.02
# If the leader is this near the floor, another descent goes on only while it hopes for this fraction of its time.
_NEAR_THE_FLOOR, _NARROW = 1.2, 0.91
# A search that ends this far from the floor may have missed a valley, and starts again in other ways.
_FAR_FROM_THE_FLOOR, _VERY_FAR = 1.3, 1.5
# A start that needs more than this many times the room that there is, is given up once another fits.
_FAR_TOO_LARGE = 2.5
# Starts within this factor are as good as each other.
_PEER = 1.05
# A search seldom gains more than this factor once something fits.
_MOST_GAIN = 8


class Search:
    """A search in some spaces of one Group. The first is the plain one, and the others have fused indices."""

    def __init__(self, spaces: Sequence[ScheduleSpace]) -> None:
        self.spaces, self.floor_us = spaces, min(space.floor_us() for space in spaces)
        self._effort = spaces[0].effort
        self.best: tuple[ScheduleSpace, Choice] | None = None
        self.microseconds = inf
        """The least time that has been found, which is infinite until something fits."""
        self.hope_us = self._least_us = self.floor_us * self._effort.least_waste
        """A time that the rest of the search is unlikely to beat. It is below `microseconds` until the end."""
        self._descents: list[Descent] = []
        self._open: list[Descent] = []
        self._restarts = 0

    def advance(self) -> None:
        """Prices the starts, or makes one round. Each hopeful start has a round before the best gets a second."""
        if not self._descents:
            self._start()
        elif self._open:
            min(self._open, key=lambda each: (min(each.rounds, 1), rank(each.choice))).step()
        leader = min(self._descents, key=lambda each: rank(each.choice))
        self.best = leader.space, leader.choice
        self.microseconds = leader.choice.microseconds if leader.choice.excess <= 1 else inf
        self._open = []
        if self._has_effort_left(leader.choice):
            self._open = self._hopeful(leader) or self._restarted(leader.space)
        self.hope_us = self._hope_us(leader) if self._open else self.microseconds
        if not self._open:
            self.release()

    def release(self) -> None:
        """Frees what only makes the search faster, which is most of its memory."""
        for space in self.spaces:
            space.memo.clear()

    def finish(self) -> tuple[ScheduleSpace, Choice]:
        while self.best is None or self._open:
            self.advance()
        return self.best

    def _start(self) -> None:
        """The starts with the fastest atom come last. Another is left out if its floor is above the time of one."""
        brief_us = self.spaces[0].target.launch_us + _WORTH_FLATTENING_US
        best_us = inf
        for space in self.spaces:
            descents: list[Descent] = []
            for start in reversed(list(space.starts())):
                if space.floor_us(start.tiling.atom) <= best_us:
                    descents.insert(0, Descent(space, choice := space.evaluate(start)))
                    best_us = min(best_us, choice.microseconds if choice.excess <= 1 else inf)
            self._descents += descents
            if best_us < brief_us:
                break

    def _has_effort_left(self, best: Choice) -> bool:
        """A kernel is searched in proportion to its time. A single Op has no other way to run, so it must fit."""
        plain = self.spaces[0]
        if best.excess > 1 and len(plain.group.ops) == 1:
            return True
        at_stake = self.microseconds - plain.target.launch_us - _NEGLIGIBLE_US
        allowed = min(self._effort.most_work, at_stake * self._effort.work_a_us)
        is_at_floor = self.microseconds < _AT_THE_FLOOR * self.floor_us
        return not is_at_floor and sum([space.work_done for space in self.spaces]) <= allowed

    def _hopeful(self, leader: Descent) -> list[Descent]:
        """The descents that may yet take the lead. Of those that have met, one goes on."""
        places = {(leader.space, leader.choice.schedule): leader}
        for each in self._descents:
            each.is_over |= places.setdefault((each.space, each.choice.schedule), each) is not each
        is_near = self.microseconds < _NEAR_THE_FLOOR * self.floor_us
        to_beat = self.microseconds * (_NARROW if is_near else self._effort.width)

        def is_hopeful(each: Descent) -> bool:
            if each.choice.excess > _FAR_TOO_LARGE and self.microseconds < inf:
                return False
            # A start in another space that is as good as the leader's was may go as far.
            is_peer = (
                each.space is not leader.space and each.start.microseconds < _PEER * leader.start.microseconds < inf
            )
            return each is leader or each.hope_us < to_beat or (is_peer and not each.rounds and not is_near)

        return [each for each in self._descents if not each.is_over and is_hopeful(each)]

    def _restarted(self, space: ScheduleSpace) -> list[Descent]:
        """Further descents: one with the moves in the opposite order, a bold one, and then the neglected starts."""
        distance = self.microseconds / self.floor_us
        if not (_VERY_FAR if self._restarts else _FAR_FROM_THE_FLOOR) < distance < inf:
            return []
        self._restarts += 1
        if self._restarts > 2:
            return [each for each in self._descents if not (each.rounds or each.is_over) and each.choice.excess <= 1]
        start = min([each.start for each in self._descents if each.space is space], key=rank)
        self._descents.append(Descent(space, start, is_reversed=self._restarts == 1, is_bold=self._restarts == 2))
        return self._descents[-1:]

    def _hope_us(self, leader: Descent) -> float:
        """The starts of a fused kernel can be far off, so the descents' own hopes count only after a round."""
        if self.microseconds == inf:
            return self._least_us
        most_gain = self._effort.late_gain if all(each.rounds for each in self._open) else _MOST_GAIN
        hope = min([each.hope_us for each in self._open]) if leader.rounds else 0
        return min(max(self._least_us, hope, self.microseconds / most_gain), 0.999 * self.microseconds)
