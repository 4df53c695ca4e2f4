"""One descent on the cost model, from a starting schedule to one that no move improves."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from fusec.passes.schedule.space import WORTHWHILE, Choice, Move, ScheduleSpace

# A move that lost more than this is not tried again until the others have no more to give.
_BAD_MOVE = 1.08
# A move that loses less than this is tried twice over.
_NEUTRAL_MOVE = 1.03
# Two moves are tried together only if their own losses multiply to less than this.
_BAD_PAIR = 1.3
# A descent seldom gains more than this factor if each kind of moves is next, from coarse to fine.
_PROMISES = (1.2, 1.06, 1.06, 1.0)
# A round that only made room counts as having gained this factor.
_GAIN_OF_A_REPAIR = 1.25


def rank(choice: Choice) -> tuple[float, float]:
    """Schedules that do not fit are ranked too, so that a descent can find its way to one that does."""
    return max(1, choice.excess), choice.microseconds


class Descent:
    """Each round tries one kind of moves. If they gain, the next round has the coarse ones, and else a finer kind."""

    def __init__(self, space: ScheduleSpace, start: Choice, is_reversed: bool = False, is_bold: bool = False) -> None:
        self.space, self.start, self.choice = space, start, start
        self.rounds, self.is_over = 0, False
        self._coarse = space.moves.coarse[:: -1 if is_reversed else 1]
        self._is_bold = is_bold
        """Whether it tries every coarse move twice over, however much the move loses once."""
        self._failed_rounds, self._last_gain = 0, 1.0
        self._losses: dict[Move, float] = {}
        """The factor by which each move changed the time when it was last tried, which is a good guess of the next."""

    @property
    def hope_us(self) -> float:
        """A time that the descent is unlikely to beat. It allows for two more rounds that gain as the last did."""
        if self.choice.excess > 1:
            return 0
        promise = _PROMISES[self._failed_rounds] * self._last_gain**2 if self.rounds else self.space.effort.early_gain
        return self.choice.microseconds / promise

    def step(self) -> None:
        before, moves = self.choice, self.space.moves
        if self._failed_rounds == 0:
            self._try_coarse()
        elif self._failed_rounds == 1:
            self._take(min([self._after(move) for move in (*moves.coarse, *moves.fine)], key=rank, default=before))
        else:
            self._try_pairs(moves.pairs if self._failed_rounds == 2 else moves.fine_pairs)
        if self._failed_rounds == len(_PROMISES) - 1 and self.choice is before:
            self._take(min(map(self._after, moves.leaps), key=rank, default=before))
        self.rounds += 1
        self._failed_rounds = self._failed_rounds + 1 if self.choice is before else 0
        self._last_gain = before.microseconds / self.choice.microseconds if before.excess <= 1 else _GAIN_OF_A_REPAIR
        self.is_over = self._failed_rounds == len(_PROMISES)

    def _try_coarse(self) -> None:
        """The first round takes each move that gains as it comes. Later ones begin with the steepest."""
        moves = [move for move in self._coarse if self._losses.get(move, 1) < _BAD_MOVE]
        if self.rounds:
            found = {move: choice for move in moves if self._gains(choice := self._after_repeating(move))}
            moves = sorted(found, key=lambda move: rank(found[move]))
        for move in moves:
            self._take(self._after_repeating(move))

    def _try_pairs(self, pairs: Sequence[tuple[Move, Move]]) -> None:
        """Takes the first pair that gains. A move that does not fit alone may well gain with another."""
        losses = {move: 1 if loss == inf else loss for move, loss in self._losses.items()}
        guesses = {(one, other): losses.get(one, inf) * losses.get(other, inf) for one, other in pairs}
        for one, other in sorted([pair for pair in pairs if guesses[pair] <= _BAD_PAIR], key=guesses.__getitem__):
            if self._take(self.space.evaluate(other.apply(one.apply(self.choice.schedule)))):
                return

    def _after(self, move: Move) -> Choice:
        now = self.choice
        if (schedule := move.apply(now.schedule)) == now.schedule:
            self._losses.pop(move, None)
            return now
        if now.excess <= 1 and self.space.floor_us(schedule.tiling.atom) > now.microseconds:
            self._losses[move] = inf
            return now
        choice = self.space.evaluate(schedule)
        if now.excess > 1:
            self._losses[move] = max(1, choice.excess) / now.excess
        else:
            self._losses[move] = choice.microseconds / now.microseconds if choice.excess <= 1 else inf
        return choice

    def _after_repeating(self, move: Move) -> Choice:
        """The better of making a move once and twice."""
        once = self._after(move)
        may_lose = (move.is_growth or self._is_bold) and once.excess <= 1
        if self._losses.get(move, inf) < (inf if may_lose else _NEUTRAL_MOVE):
            return min(once, self.space.evaluate(move.apply(once.schedule)), key=rank)
        return once

    def _gains(self, choice: Choice) -> bool:
        return rank(choice) < (max(1, self.choice.excess), self.choice.microseconds * WORTHWHILE)

    def _take(self, choice: Choice) -> bool:
        if not self._gains(choice):
            return False
        if self.choice.excess > 1:  # those losses were in room, and not in time
            self._losses.clear()
        self.choice = choice
        return True
