"""Chooses among ever finer slicings the first that fits in memory, and has as many slices as are wanted."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from sys import maxsize
from typing import NamedTuple

from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Read, Size, accesses
from fusec.passes.parts.grids import Tiles
from fusec.passes.parts.networks import is_large
from fusec.passes.parts.slicing import Slicer, Slicing
from fusec.passes.rewrites import ordered, ordered_views, paths
from fusec.passes.rewrites.canonical import canonicalize
from fusec.runtime.compilation import Compilation
from fusec.runtime.memory import Room
from fusec.runtime.routines.base import Routine, Site
from fusec.runtime.routines.launches import launches_of
from fusec.runtime.routines.networks import routine_of
from fusec.runtime.routines.slices import sliced


class Decision(NamedTuple):
    """The path and the slices. A call that is bound again keeps to them, and so do all ranks."""

    ordered: Graph
    tiles: Tiles
    microseconds: float


class Attempt(NamedTuple):
    routine: Routine
    decision: Decision | None
    needed_bytes: int
    """The least limit under which it is chosen."""


@dataclass
class Fitting:
    graph: Graph
    site: Site
    room: Room
    late: Collection[str] = ()
    """The inputs that are the old values of outputs."""
    twins: Mapping[str, str] = field(default_factory=dict)
    """Inputs that are the same array as another, where the graph does not say so."""
    workers: int = 1

    def choose(self, whole: Routine | None = None) -> tuple[Routine, Decision | None]:
        """`whole` is the graph in one Program, if that has been tried already."""
        routine, decision, needed_bytes = self.nearest(whole)
        self.room.require(needed_bytes)
        return routine, decision

    def nearest(self, whole: Routine | None = None) -> Attempt:
        """What fits, or else what needs least."""
        optimize = self.site.options.optimize
        graph, given = ordered(self.graph, optimize), _sliced_by_tree(self.graph, optimize)
        if not (whole or given) and self._fewest_slices == 1:
            whole = self._whole(graph)
        unsliced = [Attempt(whole, None, whole.workspace_bytes)] if whole else []
        if whole and self.room.admits(whole.workspace_bytes):
            return unsliced[0]
        return min([*unsliced, self._first_that_fits(graph, given, bool(whole))], key=lambda each: each.needed_bytes)

    def follow(self, decision: Decision, is_partial: bool = False) -> Routine:
        """Another rank's operands, or another out, may lie differently."""
        graph = replace(decision.ordered, views=ordered_views(self.graph))
        return self._routine(self._slicer(graph), graph, decision.tiles, is_partial)

    @property
    def _fewest_slices(self) -> int:
        return max(self.site.options.min_slices, self.workers)

    def _whole(self, graph: Graph) -> Routine | None:
        """In one Program, unless the ordered graph is too large for that."""
        site, options = self.site, self.site.options
        if is_large(graph) and not options.schedule:
            return None
        if callable(options.optimize):  # it is not asked twice
            compilation = Compilation(canonicalize(graph), site.machine, replace(options, optimize=None))
        else:
            compilation = Compilation(self.graph, site.machine, options)
        return launches_of(compilation, site, self.room.given)

    def _first_that_fits(self, graph: Graph, given: Collection[Size], has_whole: bool) -> Attempt:
        """Or else the finest. A routine can take more than was estimated, and then the aim is lowered in proportion."""
        slicer, room, aim = self._slicer(graph), self.room, maxsize
        for slicing in slicer.ever_finer(given):
            if slicing.peak_bytes <= aim and room.admits(slicing.peak_bytes) and (slicing.tiles or not has_whole):
                best = slicer.improved(slicing, min(aim, room.bytes), given) if slicing.tiles else slicing
                if room.admits((attempt := self._attempt(slicer, graph, best)).needed_bytes):
                    return attempt
                aim = best.peak_bytes * room.bytes // attempt.needed_bytes
        return self._attempt(slicer, graph, slicing)

    def _attempt(self, slicer: Slicer, graph: Graph, coarsest: Slicing) -> Attempt:
        slicing = slicer.at_least(self._fewest_slices, coarsest)
        routine, decision = (
            self._routine(slicer, graph, slicing.tiles),
            Decision(graph, slicing.tiles, slicing.microseconds),
        )
        return Attempt(routine, decision, max(coarsest.peak_bytes, routine.workspace_bytes))

    def _slicer(self, graph: Graph) -> Slicer:
        return Slicer(graph, self.site.machine.target, self.late, self._fewest_slices)

    def _routine(self, slicer: Slicer, graph: Graph, tiles: Tiles, is_partial: bool = False) -> Routine:
        if not tiles:
            return routine_of(graph, self.site.for_parts, self.room.given)
        return sliced(slicer, tiles, self.site, self.room.given, self.twins, is_partial)


def _sliced_by_tree(graph: Graph, optimize: object) -> list[Size]:
    if not isinstance(optimize, paths.Tree):
        return []
    products = [each for op in graph.ops if len(each := factors_of(op.body)) == paths.operand_count(optimize.path)]
    reads = [
        (next(accesses(factors[operand]), None), axis) for factors in products for operand, axis in optimize.sliced
    ]
    subscripts = [access.subscripts[axis : axis + 1] for access, axis in reads if isinstance(access, Read)]
    return [at.index.size for each in subscripts for at in each if at.index]
