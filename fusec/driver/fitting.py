"""The retries for memory: ways to cut a graph are ranked by estimates, and bound until a real workspace fits."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf
from sys import maxsize
from typing import Generic, NamedTuple, Protocol, TypeVar

from fusec.driver.memory import NotEnoughMemory, Room
from fusec.ir.graph import Size
from fusec.passes.partition.sections import Cuts
from fusec.passes.partition.slice_grid import Tiles
from fusec.passes.partition.slicing import Slicer, Slicing

# Unless the user has set a limit, slicing for memory may multiply the arithmetic by so much at most.
_MOST_WORK = 2
# No other way is looked for once one takes so many times the unsliced time, and no other path below the second figure.
_CHEAP, _WORTH_ANOTHER_PATH = 1.1, 1.3
# After so many ways that are no faster than an earlier one, the rest are not estimated.
_PATIENCE = 3


class BoundGraph(Protocol):
    workspace_bytes: int
    slices: int

    @property
    def flops(self) -> int: ...


Bound = TypeVar("Bound", bound=BoundGraph)


class Fit(NamedTuple, Generic[Bound]):
    bound: Bound
    cuts: Cuts | None
    """None if the graph was bound as it is."""
    needed_bytes: int
    """The least limit under which this fit is chosen."""
    microseconds: float = inf
    """The estimate for one loop around the whole graph, by which ranks compare their choices."""


class Way(Protocol[Bound]):
    """A way to cut a graph. What it tries does not depend on the room, so it meets all limits from the least on."""

    held_bytes: int
    """It needs at least so much."""

    def microseconds(self, room: Room, most_us: float) -> float:
        """An estimate that binds nothing. It is infinite unless the way seems to fit within `most_us`."""

    def nearest(self, room: Room) -> Fit[Bound]: ...


def fastest_fit(
    ways: Sequence[Way[Bound]], plain: Way[Bound], other_paths: Iterable[Way[Bound]], room: Room, unsliced_us: float
) -> Fit[Bound]:
    """The fastest of the ways that fits, or if none does, the one that needs least memory.

    The likeliest come first, and `plain` is among them. Under the default limit, that one is the last resort.
    """
    times: dict[Way[Bound], float] = {}
    best_us, in_vain = inf, 0
    for way in ways:
        if room.admits(way.held_bytes) and best_us > _CHEAP * unsliced_us and in_vain < _PATIENCE:
            times[way] = way.microseconds(room, best_us)
            best_us, in_vain = (times[way], 0) if times[way] < best_us else (best_us, in_vain + (best_us < inf))
    fits: dict[Way[Bound], Fit[Bound]] = {}
    # Another path depends on the room, so it may not decide whether a limit that the user gives is met.
    if best_us > _WORTH_ANOTHER_PATH * unsliced_us and (best_us < inf or room.is_default):
        times |= {way: way.microseconds(room, best_us) for way in other_paths}
    for way in sorted([way for way in times if times[way] < inf], key=times.__getitem__):
        if room.admits((fit := way.nearest(room)).needed_bytes):
            return fit
        fits[way] = fit
    if room.is_default:
        return fits.get(plain) or plain.nearest(room)
    least: Fit[Bound] | None = None
    for way in sorted(ways, key=lambda way: (not room.admits(way.held_bytes), abs(way.held_bytes - room.bytes))):
        if not least or way.held_bytes < least.needed_bytes:
            if room.admits((fit := fits.get(way) or way.nearest(room)).needed_bytes):
                return fit
            least = fit if not least or fit.needed_bytes < least.needed_bytes else least
    assert least
    return least


def required_fit(nearest: Callable[[Room], Fit[Bound]], room: Room) -> Fit[Bound]:
    """The `nearest` fit for a room if it can run, or else an error that names a limit that works."""
    fit = nearest(room)
    room.require(fit.needed_bytes)
    if room.admits(fit.needed_bytes) or fit.needed_bytes + room.held <= room.free.bytes:
        return fit
    # Only a search under the very limit that is named shows that it works, and what it costs.
    named = room.of_size(room.bytes)
    while not named.admits((other := nearest(named)).needed_bytes):
        named = room.of_size(other.needed_bytes)
    limit, ratio = named.bytes + named.held, other.bound.flops / max(1, fit.bound.flops)
    raise NotEnoughMemory(
        f"this call needs {fit.needed_bytes + room.held:,} bytes of workspace, {room.free.bytes:,} are free,"
        f" and no slicing meets the default limit within {_MOST_WORK} times the arithmetic:"
        f" memory_limit={limit} would work{', once that much is free' if limit > room.free.bytes else ''},"
        f" at {ratio:,.1f} times the arithmetic in {other.bound.slices:,} slice{'s' * (other.bound.slices > 1)}",
        limit,
    )


@dataclass
class SlicingSearch(Generic[Bound]):
    slicer: Slicer
    bind: Callable[[Tiles], Bound]
    """Builds and binds the parts of one slicing. Only that shows the real workspace, of which fusion saves much."""
    room: Room
    fewest_slices: int
    given: Collection[Size]
    """The sizes that the path is made to have sliced."""
    whole: Bound | None
    """The graph without slices, if that has been tried and does not fit."""

    def nearest(self) -> Fit[Bound]:
        """A slicing that fits, if there is one.

        If there is none, it gives the one that needs least memory, or under the default limit the coarsest.
        """
        if found := self._first_that_fits():
            return found
        coarsest, *finer = self._slicings()
        uncut = Fit(self.whole, None, 0) if self.whole else self._bound(coarsest)
        uncut = uncut._replace(needed_bytes=uncut.bound.workspace_bytes)
        return min(uncut, self._bound(finer[-1]), key=lambda fit: fit.needed_bytes) if finer else uncut

    def microseconds(self, most_us: float) -> float:
        """The estimate for the first slicing that seems to fit. It is infinite unless that is within `most_us`."""
        most_points = _MOST_WORK * self.slicer.points({}) if self.room.is_default else None
        for slicing in self.slicer.ever_finer(self.given):
            if slicing.microseconds > most_us or (most_points and self.slicer.points(slicing.tiles) > most_points):
                break
            if self.room.admits(slicing.peak_bytes):
                return slicing.microseconds
        return inf

    def _slicings(self) -> list[Slicing]:
        slicings = self.slicer.ever_finer(self.given)
        return [next(slicings)] if self.room.is_default else list(slicings)

    def _first_that_fits(self) -> Fit[Bound] | None:
        """Under the default limit, the search ends at the first slicing that would cost too much arithmetic."""
        slicer, room, whole = self.slicer, self.room, self.whole
        aim, finer = maxsize, slicer.ever_finer(self.given)
        coarsest = next(finer)
        for slicing in finer if whole else chain([coarsest], finer):
            if slicing.peak_bytes > aim or not room.admits(slicing.peak_bytes):
                continue
            best = slicer.improved(slicing, min(aim, room.bytes), self.given) if slicing.tiles else slicing
            if room.is_default and best is not coarsest and self._points(best) > _MOST_WORK * self._points(coarsest):
                break
            fit = self._bound(best)
            if room.is_default and whole and fit.bound.flops > _MOST_WORK * whole.flops:
                break
            if room.admits(fit.needed_bytes):
                return fit
            aim = best.peak_bytes * room.bytes // fit.needed_bytes  # it took more than was estimated
        return None

    def _points(self, slicing: Slicing) -> int:
        return self.slicer.points(self.slicer.at_least(self.fewest_slices, slicing).tiles)

    def _bound(self, coarsest: Slicing) -> Fit[Bound]:
        slicing = self.slicer.at_least(self.fewest_slices, coarsest)
        bound = self.bind(slicing.tiles)
        cuts = Cuts(self.slicer.ordered, (slicing.tiles,), recomputes=self.slicer.recomputes)
        return Fit(bound, cuts, max(coarsest.peak_bytes, bound.workspace_bytes), slicing.microseconds)
