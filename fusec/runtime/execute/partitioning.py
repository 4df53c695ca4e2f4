"""Binds a graph that may have to be cut into parts: regions, sections or slices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from fusec.driver.fitting import Fit, Way, fastest_fit, required_fit
from fusec.driver.memory import Room
from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Read, Size, accesses
from fusec.passes.partition.axis_orders import AxisOrders
from fusec.passes.partition.large_graphs import is_large
from fusec.passes.partition.sections import Cuts, Division, divisions
from fusec.passes.partition.sequence import sequenced
from fusec.passes.rewrite import ordered, ordered_views, paths
from fusec.passes.rewrite.canonical import canonicalize
from fusec.passes.rewrite.strategies import Strategy, strategy_for
from fusec.runtime.execute.collectives import SameNumbers
from fusec.runtime.execute.loops import InOneLoop, InSections
from fusec.runtime.execute.regions import Unsliced
from fusec.runtime.execute.routines import Routine, Site

# A path that is made for slices leaves room for so many of its largest intermediates.
_ALIVE_AT_ONCE = 3


@dataclass
class Partitioner:
    """The driver searches for what fits. This class gives it the ways to cut the graph."""

    graph: Graph
    site: Site
    room: Room
    late: Collection[str] = ()
    """The inputs that are the old values of outputs."""
    twins: Mapping[str, str] = field(default_factory=dict)
    """Inputs that are the same array as another, where the graph does not say so."""
    workers: int = 1
    _ordered: Graph | None = field(default=None, init=False)

    def choose(self, whole: Routine | None = None) -> Fit[Routine]:
        """`whole` is the graph in one Program, if that has been tried already."""
        fit = required_fit(lambda room: self.nearest(room, whole if room is self.room else None), self.room)
        cuts = fit.cuts or (None if fit.bound.artifact else Cuts(self.ordered, ({},)))
        return fit._replace(bound=self.compared(fit.bound), cuts=cuts)

    def nearest(self, room: Room, whole: Routine | None = None) -> Fit[Routine]:
        """The whole graph if that fits, or else the cuts that come nearest to fitting.

        Slices that are asked for, or that ranks share, are those of one loop around the whole graph.
        Pieces are computed again in further passes only if nothing else fits.
        """
        given = _sliced_by_tree(self.graph, self.site.options.optimize)
        loop = replace(self._loop(self.ordered), given=given)
        if not (given or self._fewest_slices > 1):
            loop.whole = whole = whole or self._whole(room)
            if whole and room.admits(whole.workspace_bytes):
                return Fit(whole, None, whole.workspace_bytes)
        fit = self._cut(loop, self._with_other_paths(room), room)
        if room.admits(fit.needed_bytes) or not _has_shared_temporaries(self.ordered):
            return fit
        other = self._cut(replace(loop, recomputes=True), (), room)
        is_nearer = not room.is_default and other.needed_bytes < fit.needed_bytes
        return other if is_nearer or room.admits(other.needed_bytes) else fit

    def follow(self, cuts: Cuts, is_partial: bool = False) -> Routine:
        """Binds an earlier choice. It may be another rank's, whose arrays have other strides."""
        loop = self._loop(replace(cuts.ordered, views=ordered_views(self.graph)))
        loop.recomputes = cuts.recomputes
        if cuts.largest_whole is None:
            return self.compared(loop.bound(cuts.tiles[0], self.room, is_partial))
        graph = canonicalize(loop.ordered)
        sections = InSections(loop, Division(graph, cuts.largest_whole), AxisOrders(graph, self.site.target))
        return self.compared(sections.bound(cuts.tiles, self.room, is_partial))

    def compared(self, routine: Routine) -> Routine:
        """In a group of ranks, a routine first checks that all have the same numbers."""
        ranks = self.site.options.comm
        return SameNumbers(routine, self.graph, self.late, self.site) if ranks and ranks.size > 1 else routine

    @property
    def unsliced_bytes(self) -> int:
        """An estimate of the workspace without slices."""
        return self._loop(self.ordered).slicer.estimate({}).peak_bytes

    @property
    def ordered(self) -> Graph:
        """The graph with pairwise products. An optimizer is asked for its path only once."""
        if self._ordered is None:  # on Python 3.11, a cached_property would make other threads wait for the search
            self._ordered = sequenced(ordered(self.graph, self._strategy))
        return self._ordered

    @property
    def _strategy(self) -> Strategy:
        return strategy_for(self.site.options.optimize, self.graph).on(self.site.target, self.graph)

    @property
    def _fewest_slices(self) -> int:
        return max(self.site.options.min_slices, self.workers)

    def _cut(self, loop: InOneLoop, other_paths: Iterable[InOneLoop], room: Room) -> Fit[Routine]:
        if loop.given or self._fewest_slices > 1:
            return loop.nearest(room)
        graph = canonicalize(self.ordered)
        orders = AxisOrders(graph, self.site.target)
        ways: list[Way[Routine]] = [InSections(loop, each, orders) for each in divisions(graph)]
        ways.insert(len(ways) if is_large(graph) else 0, loop)
        return fastest_fit(ways, loop, other_paths, room, loop.slicer.estimate({}).microseconds)

    def _whole(self, room: Room) -> Routine | None:
        """A request can hold the user's path, but not the user's function."""
        as_written = None if callable(self.site.options.optimize) else self.graph
        return Unsliced(self.ordered, self.site, as_written).within(room)

    def _loop(self, graph: Graph) -> InOneLoop:
        return InOneLoop(graph, self.site, self.late, self.twins, self._fewest_slices)

    def _with_other_paths(self, room: Room) -> Iterator[InOneLoop]:
        """One loop along a path that is made for its slices, if the graph has a network whose path is ours."""
        sizes: list[Size] = []
        largest = room.bytes // (_ALIVE_AT_ONCE * max([op.out.dtype.itemsize for op in self.graph.ops]))
        if isinstance(self.site.options.optimize, bool | None):
            other = ordered(self.graph, self._strategy._replace(largest=largest, observe_sliced=sizes.extend))
            if sizes:
                yield replace(self._loop(sequenced(other)), given=sizes)


def _has_shared_temporaries(graph: Graph) -> bool:
    readers = Counter([each for op in graph.ops for each in op.operands])
    return any(readers[op.out] > 1 for op in graph.ops if op.out not in graph.outputs)


def _sliced_by_tree(graph: Graph, optimize: object) -> list[Size]:
    """The sizes of the indices that a tree of cotengra's has sliced."""
    if not isinstance(optimize, paths.Tree):
        return []
    products = [each for op in graph.ops if len(each := factors_of(op.body)) == paths.operand_count(optimize.path)]
    reads = [
        (next(accesses(factors[operand]), None), axis) for factors in products for operand, axis in optimize.sliced
    ]
    subscripts = [access.subscripts[axis : axis + 1] for access, axis in reads if isinstance(access, Read)]
    return [at.index.size for each in subscripts for at in each if at.index]
