"""Chooses among ever finer slicings the first that fits in memory, and has as many slices as are wanted."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from sys import maxsize
from typing import NamedTuple

from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Read, Size, accesses
from fusec.passes.parts.networks import is_large
from fusec.passes.parts.slicing import Slicer, Slicing, Tiles
from fusec.passes.rewrites import ordered, ordered_views, paths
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


@dataclass
class Fitting:
    graph: Graph
    site: Site
    room: Room
    late: Collection[str] = ()
    """The inputs that are the old values of outputs."""
    twins: Mapping[str, str] | None = None
    """Inputs that are the same array as another, where the graph does not say so."""
    workers: int = 1

    def choose(self, whole: Routine | None = None) -> tuple[Routine, Decision | None]:
        """`whole` is the graph in one Program, if that has been tried already."""
        site, options = self.site, self.site.options
        graph, given = ordered(self.graph, options.optimize), _sliced_by_tree(self.graph, options.optimize)
        slices = self._fewest_slices
        if not whole and slices == 1 and not given and (options.schedule or not is_large(graph)):
            # An optimizer is not asked twice.
            own = (graph, replace(options, optimize=None)) if callable(options.optimize) else (self.graph, options)
            whole = launches_of(Compilation(own[0], site.machine, own[1]), site, self.room.given)
            if self.room.admits(whole.workspace_bytes):
                return whole, None

        slicer, aim = self._slicer(graph), maxsize
        needs = [whole.workspace_bytes] if whole else []
        for slicing in slicer.ever_finer(given):
            if slicing.peak_bytes <= aim and self.room.admits(slicing.peak_bytes) and (slicing.tiles or not whole):
                best = slicer.improved(slicing, min(aim, self.room.bytes), given) if slicing.tiles else slicing
                routine, decision = self._made(slicer, graph, slicer.at_least(slices, best))
                if self.room.admits(routine.workspace_bytes):
                    return routine, decision
                aim = best.peak_bytes * self.room.bytes // routine.workspace_bytes
        routine, decision = self._made(slicer, graph, slicer.at_least(slices, slicing))
        needs.append(max(slicing.peak_bytes, routine.workspace_bytes))
        if self.room.admits(needs[-1]):
            return routine, decision
        if self.room.is_default:  # it is only a share of what is free, so the allocator has the last word
            return (whole, None) if whole and needs[0] <= needs[-1] else (routine, decision)
        raise self.room.refusal(min(needs))

    def follow(self, decision: Decision, wanted: range | None = None) -> Routine:
        """Another rank's operands, or another out, may lie differently."""
        graph = replace(decision.ordered, views=ordered_views(self.graph))
        return self._routine(self._slicer(graph), graph, decision.tiles, wanted)

    @property
    def _fewest_slices(self) -> int:
        return max(self.site.options.min_slices, self.workers)

    def _slicer(self, graph: Graph) -> Slicer:
        return Slicer(graph, self.site.machine.target, self.late, self._fewest_slices)

    def _made(self, slicer: Slicer, graph: Graph, slicing: Slicing) -> tuple[Routine, Decision]:
        return self._routine(slicer, graph, slicing.tiles), Decision(graph, slicing.tiles, slicing.microseconds)

    def _routine(self, slicer: Slicer, graph: Graph, tiles: Tiles, wanted: range | None = None) -> Routine:
        if not tiles:
            return routine_of(graph, self.site.for_parts, self.room.given)
        return sliced(slicer, tiles, self.site, self.room.given, self.twins or {}, wanted)


def _sliced_by_tree(graph: Graph, optimize: object) -> list[Size]:
    if not isinstance(optimize, paths.Tree):
        return []
    products = [each for op in graph.ops if len(each := factors_of(op.body)) == paths.operand_count(optimize.path)]
    reads = [
        (next(accesses(factors[operand]), None), axis) for factors in products for operand, axis in optimize.sliced
    ]
    subscripts = [access.subscripts[axis : axis + 1] for access, axis in reads if isinstance(access, Read)]
    return [at.index.size for each in subscripts for at in each if at.index]
