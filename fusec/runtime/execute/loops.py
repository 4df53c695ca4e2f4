"""The ways to bind an ordered graph within a room: in one loop over slices, or in sections that have one each."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from fusec.driver.fitting import Fit, SlicingSearch
from fusec.driver.memory import Room
from fusec.ir.graph import Graph, Size
from fusec.passes.partition.axis_orders import AxisOrders
from fusec.passes.partition.cutting import Part
from fusec.passes.partition.sections import Cuts, Division
from fusec.passes.partition.slice_grid import Grid, Tiles
from fusec.passes.partition.slicing import Slicer
from fusec.runtime.execute.regions import Unsliced
from fusec.runtime.execute.routines import Routine, Series, Site, Use
from fusec.runtime.execute.slices import sliced


@dataclass(eq=False)
class InOneLoop:
    ordered: Graph
    site: Site
    late: Collection[str]
    """The inputs that are the old values of outputs."""
    twins: Mapping[str, str]
    """Inputs that are the same array as another, where the graph does not say so."""
    fewest_slices: int = 1
    given: Collection[Size] = ()
    whole: Routine | None = None
    """The graph without slices, if that has been tried and does not fit."""
    recomputes: bool = False
    held_bytes = 0
    _slicer: Slicer | None = field(default=None, init=False)

    @property
    def slicer(self) -> Slicer:
        if not self._slicer:
            is_shared = self.site.options.comm is not None
            target, workers = self.site.target, self.fewest_slices
            self._slicer = Slicer(self.ordered, target, self.late, workers, is_shared, self.recomputes)
        return self._slicer

    def microseconds(self, room: Room, most_us: float) -> float:
        return self._search(room).microseconds(most_us)

    def nearest(self, room: Room) -> Fit[Routine]:
        return self._search(room).nearest()

    def bound(self, tiles: Tiles, room: Room, is_partial: bool = False) -> Routine:
        if not tiles:
            return Unsliced(self.ordered, self.site).bound(room.given)
        return sliced(self.slicer, tiles, self.site, room.given, self.twins, is_partial)

    def _search(self, room: Room) -> SlicingSearch[Routine]:
        def bind(tiles: Tiles) -> Routine:
            return self.bound(tiles, room)

        return SlicingSearch(self.slicer, bind, room, self.fewest_slices, self.given, self.whole)


class InSections:
    """Each section is bound as it is if that fits beside the temporaries that pass, and is sliced otherwise."""

    def __init__(self, whole: InOneLoop, division: Division, orders: AxisOrders) -> None:
        self._whole, self._division, self._orders = whole, division, orders
        self.held_bytes = max(division.held_bytes)
        self._known: list[tuple[Part, InOneLoop]] = []

    def microseconds(self, room: Room, most_us: float) -> float:
        """If a section of small temporaries needs slices, another division suits the room better."""
        total = 0.0
        for (_, loop), held, is_bulky in zip(self._sections, self._division.held_bytes, self._division.is_bulky):
            if not (is_bulky or room.without(held).admits(loop.slicer.estimate({}).peak_bytes)):
                return inf
            if (total := total + loop.microseconds(room.without(held), most_us - total)) == inf:
                break
        return total

    def nearest(self, room: Room) -> Fit[Routine]:
        routines, tiles, needed = list[Routine](), list[Tiles](), 0
        for (_, loop), held in zip(self._sections, self._division.held_bytes):
            own = room.without(held)
            loop.whole = Unsliced(loop.ordered, loop.site).within(own)
            if loop.whole and own.admits(loop.whole.workspace_bytes):
                fit = Fit(loop.whole, None, loop.whole.workspace_bytes)
            else:
                fit = loop.nearest(own)
            routines.append(fit.bound)
            tiles.append(fit.cuts.tiles[0] if fit.cuts else {})
            needed = max(needed, held + fit.needed_bytes)
        cuts = Cuts(self._whole.ordered, tuple(tiles), self._division.largest_whole, self._whole.recomputes)
        return Fit(self._series(routines), cuts, needed)

    def bound(self, tiles: Sequence[Tiles], room: Room, is_partial: bool) -> Routine:
        """The WANTED slices are those of the longest loop."""
        loops = [loop for _, loop in self._sections]
        counts = [Grid(own, loop.slicer.graph.extents).slices if own else 1 for loop, own in zip(loops, tiles)]
        longest = loops[counts.index(max(counts))]
        sections = zip(loops, tiles, map(room.without, self._division.held_bytes))
        return self._series([loop.bound(own, left, is_partial and loop is longest) for loop, own, left in sections])

    @property
    def _sections(self) -> list[tuple[Part, InOneLoop]]:
        whole = self._whole
        for part in () if self._known else self._division.parts(self._orders, whole.twins):
            late = [name for name, source in part.sources.items() if source.tensor_name in whole.late]
            self._known.append((part, replace(whole, ordered=part.graph, late=late, twins={}, whole=None)))
        return self._known

    def _series(self, routines: Sequence[Routine]) -> Routine:
        uses = [Use(routine, part.sources) for routine, (part, _) in zip(routines, self._sections)]
        contents = [
            item for number, each in enumerate(routines, 1) for item in (f"section {number}:", *each.contents())
        ]
        return Series(uses, self._division.temporaries, contents)
