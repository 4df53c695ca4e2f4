"""Finds which of two ways to compute something is faster, with only as much search as it takes to tell."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Protocol

# A step whose search has not begun counts as uncertain by this fraction of its time.
_UNKNOWN = 0.3


class Timed(Protocol):
    @property
    def microseconds(self) -> float:
        """The least time that has been found for a step, which is infinite until something fits."""


class Contender(Timed, Protocol):
    """A step whose search may be under way. The search is over when the time and the hope have met."""

    @property
    def hope_us(self) -> float:
        """A time that the rest of the search is unlikely to beat."""

    def advance(self) -> None:
        """Searches a little more."""


class Settled(NamedTuple):
    """A contender whose time is known."""

    microseconds: float

    @property
    def hope_us(self) -> float:
        return self.microseconds

    def advance(self) -> None:
        pass


class Weighted(NamedTuple):
    """A contender whose times count so many times over, to give it a handicap or an advantage."""

    step: Contender
    factor: float

    @property
    def microseconds(self) -> float:
        return self.factor * self.step.microseconds

    @property
    def hope_us(self) -> float:
        return self.factor * self.step.hope_us

    def advance(self) -> None:
        self.step.advance()


def is_faster(ours: Sequence[Contender], theirs: Sequence[Contender]) -> bool:
    """Whether our steps take less time in all. It searches whichever step is most uncertain until that is clear."""
    while True:
        our_hope, their_hope = hope_of(ours), hope_of(theirs)
        if time_of(ours) < their_hope:
            return True
        if our_hope >= time_of(theirs):
            return False
        # The favourite can win only with steps that fit.
        favourite = ours if our_hope < their_hope else theirs
        unsettled = [each for each in (*ours, *theirs) if each.hope_us < each.microseconds]
        unfit = [each for each in favourite if each.hope_us < each.microseconds == inf]
        max(unfit or unsettled, key=_uncertainty).advance()


def time_of(steps: Sequence[Timed]) -> float:
    return sum([each.microseconds for each in steps])


def hope_of(steps: Sequence[Contender]) -> float:
    return sum([each.hope_us for each in steps])


def about(steps: Sequence[Contender]) -> str:
    """Their time in words, for `explain()`. Of steps that lost before they were priced, only a bound is known."""
    return f"about {time_of(steps):.3g} µs" if time_of(steps) < inf else f"at least {hope_of(steps):.3g} µs"


def _uncertainty(step: Contender) -> float:
    return step.microseconds - step.hope_us if step.microseconds < inf else _UNKNOWN * step.hope_us
