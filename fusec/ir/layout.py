"""Layouts: an index within a tile splits into digits, and each digit is bound to a thread, a register or a loop."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div


class Digit(NamedTuple):
    """Takes `size` values, each worth `step` along `index`. Without an index, its values are copies of each other."""

    index: Index | None  # type: ignore[assignment]
    size: int
    step: int


Digits = tuple[Digit, ...]


def count(digits: Digits) -> int:
    total = 1
    for digit in digits:  # the search's most frequent call, and twice as fast so as with `prod`
        total *= digit.size
    return total


class DigitAllocator:
    """Hands out the digits of a tile's indices, least significant first."""

    def __init__(self, tiles: Mapping[Index, int]) -> None:
        self.left = dict(tiles)
        """How many values of each index the digits so far do not tell apart."""
        self._steps = dict.fromkeys(tiles, 1)

    def digit(self, index: Index, size: int) -> Digit:
        """The next digit of an index."""
        step = self._steps[index]
        self.left[index], self._steps[index] = ceil_div(self.left[index], size), step * size
        return Digit(index, size, step)

    def take(self, sizes: Mapping[Index, int]) -> Digits:
        """The next digit of each of these indices, with these sizes."""
        return tuple([self.digit(index, size) for index, size in sizes.items() if size > 1])

    def rest(self, indices: Iterable[Index]) -> Digits:
        return tuple([self.digit(index, size) for index in indices if (size := self.left[index]) > 1])


class Layout(NamedTuple):
    """Which thread holds each element of a tile, and in which slot. Digits come least significant first.

    The digits may reach past the tile, and may need fewer threads than the block has; masks see to both.
    """

    vector: Digits = ()
    """At most one digit, of step 1, for the slots that are loaded, or on a CPU computed, at once."""
    registers: Digits = ()
    threads: Digits = ()
    outer: Digits = ()
    """The digits that a loop around the tile's users runs through, so that they take no slots."""

    @property
    def slots(self) -> int:
        return count(self.vector + self.registers)

    @property
    def digits(self) -> Digits:
        return self.vector + self.registers + self.threads + self.outer

    def reach(self, index: Index) -> int:
        return max([size * step for own, size, step in self.digits if own == index], default=1)

    def reaches(self) -> dict[Index | None, int]:
        """How many values the digits cover of each index that has any."""
        reaches: dict[Index | None, int] = {}
        for index, size, step in self.digits:
            if size * step > reaches.get(index, 1):
                reaches[index] = size * step
        return reaches

    def along(self, indices: Collection[Index | int]) -> Layout:
        """The layout of a tile that has only these indices, for the same threads."""
        for digit in self.digits:
            if digit.index not in indices:
                break
        else:
            return self

        def keep(digits: Digits) -> Digits:
            return digits and tuple([digit for digit in digits if digit.index in indices])

        threads = tuple([digit if digit.index in indices else Digit(None, digit.size, 1) for digit in self.threads])
        return Layout(keep(self.vector), keep(self.registers), threads, keep(self.outer))

    def exchanges(self, indices: Collection[Index], warp: int) -> tuple[list[int], list[tuple[int, int]]]:
        """How the threads that differ only along `indices` meet: the distances of shuffles within a warp, and
        the distance and number of those that must go through shared memory."""
        shuffles, rounds, distance = [], [], 1
        for digit in self.threads:
            size = digit.size
            while digit.index in indices and size % 2 == 0 and distance < warp and distance.bit_count() == 1:
                shuffles.append(distance)
                size, distance = size // 2, distance * 2
            if digit.index in indices and size > 1:
                rounds.append((distance, size))
            distance *= size
        return shuffles, rounds

    def renamed(self, names: Mapping[Index | None, Index]) -> Layout:
        return Layout(*(tuple([Digit(names.get(index), size, step) for index, size, step in part]) for part in self))
