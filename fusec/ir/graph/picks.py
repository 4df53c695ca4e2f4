"""Parts of arrays that a call's numbers pick, as in `b[i]` and `w[:, p:p + 64]`. Only their lengths shape a trace."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from fusec.ir.expr import Var
from fusec.ir.graph import Affine, Index, Tensor
from fusec.support.scripts import Script
from fusec.support.terms import Applied, Term, emit_term, moved, positions_in, value_of

OUTSIDE = -1
"""The length of a pick that is out of range."""


class Pick(NamedTuple):
    """`length` elements of an axis, `step` apart. What it emits can be compiled by Numba too."""

    extent: int
    start: Term
    stop: Term
    step: int
    length: int
    example: int
    """The first position in the call that was traced."""
    is_clipped: bool = True
    """If not, it has no stop, and the elements must all lie inside the axis, as the one of `b[i]` must."""
    assumed_divisor: int = 1
    """A bound call may assume that this divides the first position, if it tests that."""

    @property
    def positions(self) -> list[int]:
        """Those of the numbers that it depends on."""
        return positions_in(self.start) + positions_in(self.stop)

    def first(self, arguments: Sequence[Any]) -> int:
        return slice(value_of(self.start, arguments), None, self.step).indices(self.extent)[0]

    def emit_first(self, script: Script, letter: str) -> str:
        """Emits the position of the first element, given the letter of the script's arguments."""
        return f"{self._emit_indices(script, letter)}[0]"

    def emit_length(self, script: Script, letter: str) -> str:
        """Emits the length that the pick has in a call. The trace holds only where that is `length`."""
        if self.is_clipped:
            return f"len(range(*{self._emit_indices(script, letter)}))"
        start, extent, length = emit_term(self.start, script, letter), self.extent, script.name(self.length)
        from_the_front = f"0 <= {start} <= {script.name(extent - self.length)}"
        from_the_end = f"{script.name(-extent)} <= {start} <= -{length}"
        return f"({length} if {from_the_front} or {from_the_end} else {OUTSIDE})"

    def _emit_indices(self, script: Script, letter: str) -> str:
        bounds = ", ".join([emit_term(each, script, letter) for each in (self.start, self.stop, self.step)])
        return f"slice({bounds}).indices({script.name(self.extent)})"

    @property
    def divisor(self) -> int:
        """A power of 2 that divides the first position in every call."""
        return max(gcd(_divisor(self.start), self.extent, 16) if self.step > 0 else 1, self.assumed_divisor)


def _divisor(term: Term) -> int:
    if type(term) is not Applied:
        return 1 if positions_in(term) else int(term or 0)
    divisors = [*map(_divisor, term.operands)]
    if term.function is operator.mul:
        return prod(divisors)
    return gcd(*divisors) if term.function in (operator.add, operator.sub, operator.neg) else 1


def first_of(number: int) -> Index:
    """Stands for the first position of the pick with this number, in a Window. It never reaches a Graph."""
    return Index(f"first{number}", "")


class Window(NamedTuple):
    """A view of an array argument. Its shape and strides are the same in every call, but not its address."""

    position: int
    axes: tuple[Index, ...]
    subscripts: tuple[Affine, ...]
    """The argument's axes, in terms of the window's own and of the picks' first positions."""

    def elements(self, whole: Any, shape: Sequence[int], firsts: Sequence[int]) -> Any:
        """A copy of the window, from an array of NumPy or CuPy."""
        at: dict[Index, Any] = {first_of(number): first for number, first in enumerate(firsts)}
        at |= dict(zip(self.axes, np.indices(shape, sparse=True)))
        return whole[(*[sum([at[i] * step for i, step in each.terms], each.offset) for each in self.subscripts], ...)]


class Store(NamedTuple):
    """An output of a Graph that goes into an array argument, or into a window of one."""

    output: int
    """Its number among the outputs."""
    position: int
    window: Tensor | None = None
    """The input that has the window's old values."""
    is_deferred: bool = False
    """Whether the call may read that memory in another way, so that it must be written last, from a temporary."""


class Picked(NamedTuple):
    """A trace's picks, in order, and the inputs that its graph has for them."""

    picks: tuple[Pick, ...] = ()
    windows: Mapping[Tensor, Window] = {}
    firsts: Mapping[Var, int] = {}
    """The scalars that are the first position of a pick, each with that pick's number."""
    comparisons: tuple[tuple[Term, bool], ...] = ()
    """Those that the trace has made to clamp a slice, as `min(p + 64, n)` does, each with its outcome."""

    @property
    def positions(self) -> list[int]:
        """Those of the numbers that the picks depend on."""
        if not self.picks and not self.comparisons:
            return []
        compared = [position for term, _ in self.comparisons for position in positions_in(term)]
        return compared + [position for pick in self.picks for position in pick.positions]

    def moved(self, place_of: Callable[[int], int]) -> Picked:
        picks = [
            pick._replace(start=moved(pick.start, place_of), stop=moved(pick.stop, place_of)) for pick in self.picks
        ]
        windows = {tensor: each._replace(position=place_of(each.position)) for tensor, each in self.windows.items()}
        comparisons = tuple([(moved(term, place_of), outcome) for term, outcome in self.comparisons])
        return Picked(tuple(picks), windows, self.firsts, comparisons)

    def compiled_test(self) -> Callable[[Sequence[Any]], tuple[int, int] | None]:
        """A function of a call's arguments that gives None if the trace holds for them.

        Otherwise it gives the number of the first comparison or pick that differs, and the outcome or length.
        """
        script = Script(["arguments"])
        script.lines += [f"a{position} = arguments[{position}]" for position in sorted(set(self.positions))]
        tests: list[tuple[str, int]] = [(emit_term(term, script, "a"), outcome) for term, outcome in self.comparisons]
        tests += [(pick.emit_length(script, "a"), pick.length) for pick in self.picks]
        for number, (found, expected) in enumerate(tests):
            script.lines.append(f"if (found := {found}) != {script.name(expected)}: return {number}, found")
        return script.function("return None")


class Coverage:
    """The numbers for which one of several traces holds. They form a tree, which branches at the first difference."""

    def __init__(self, picked: Picked) -> None:
        self._difference = picked.compiled_test()
        self._others: dict[tuple[int, int], Coverage] = {}

    def includes(self, arguments: Sequence[Any]) -> bool:
        difference = self._difference(arguments)
        return not difference or (difference in self._others and self._others[difference].includes(arguments))

    def add(self, picked: Picked, arguments: Sequence[Any]) -> None:
        """Adds the trace for these arguments."""
        if (difference := self._difference(arguments)) in self._others:
            self._others[difference].add(picked, arguments)
        elif difference:
            self._others[difference] = Coverage(picked)
