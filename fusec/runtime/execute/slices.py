"""A graph that is computed slice by slice."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from fusec.errors import FusecValueError
from fusec.ir.graph import Graph, Size
from fusec.passes.liveness import Pointer
from fusec.passes.partition.axis_orders import AxisOrders
from fusec.passes.partition.cutting import Part
from fusec.passes.partition.host_arrays import buffered
from fusec.passes.partition.recomputing import repeated_sums, with_sums_apart
from fusec.passes.partition.slice_grid import Tiles
from fusec.passes.partition.slice_loop import LoopParts
from fusec.passes.partition.slicing import Slicer
from fusec.runtime.execute.collectives import sum_over_ranks
from fusec.runtime.execute.progress import counting
from fusec.runtime.execute.regions import Unsliced
from fusec.runtime.execute.routines import WANTED, Frame, Routine, Series, Site, Use
from fusec.runtime.execute.streaming import ClearedOnHost, Streaming
from fusec.support.scripts import Script


class Slices(NamedTuple):
    """How a graph has been sliced."""

    slicer: Slicer
    tiles: Tiles


def sliced(slicer: Slicer, tiles: Tiles, site: Site, room: int, twins: Mapping[str, str], is_partial: bool) -> Routine:
    """Runs all slices, or if it is partial the WANTED ones. Under `comm`, each rank takes a run of those."""
    ranks, origins = site.options.comm, {name: twins.get(origin, origin) for name, origin in slicer.origins.items()}
    orders = None if ranks else AxisOrders(slicer.graph, site.target)  # the ranks' totals must lie alike
    if is_partial and slicer.updates_in_pieces(tiles):
        raise FusecValueError("this plan updates a host array slice by slice, so it runs only as a whole")
    passes, loops = slicer.passes(tiles), list[LoopParts]()
    for phases in passes:
        loops.append(LoopParts(loops[-1].whole if loops else slicer.graph, phases, tiles, origins, orders))
    temporaries = {name: size for parts in loops for name, size in parts.temporaries.items()}
    room, sums = room - sum(temporaries.values()), repeated_sums(passes)
    titled = [pair for parts in loops for pair in _one_pass(parts, sums, site, room, is_partial).items()]
    contents: list[object] = [Slices(slicer, tiles)]
    contents += [item for title, each in titled for use in each for item in (f"{title}:", *use.routine.contents())]
    return Series([use for _, each in titled for use in each], temporaries, contents)


def _one_pass(parts: LoopParts, sums: Collection[str], site: Site, room: int, is_partial: bool) -> dict[str, list[Use]]:
    """Its routines in order, by their titles. Other passes take the `sums` too."""
    ranks = site.options.comm
    runs_all = not (is_partial or ranks)

    def uses(part: Part) -> list[Use]:
        return [Use(Unsliced(part.graph, site).bound(room), part.sources)] if part.graph.ops else []

    loop = _Loop(parts, partial(_one_slice, sums=sums, site=site), site, room, is_partial)
    cleared_on_host = [
        Use(ClearedOnHost(each, parts.whole), {each.name: Pointer(each.name, 0)})
        for each in parts.cleared(runs_all, is_on_host=True)
    ]
    return {
        "before the slices": uses(parts.before()),
        "to clear the totals": uses(parts.clearing(runs_all)) + cleared_on_host,
        "in each slice": [Use(loop, {name: Pointer(name, 0) for name in loop.names})],
        "over the ranks": [sum_over_ranks(total, parts.whole, site) for total in parts.totals if ranks],
        "after the slices": uses(parts.after()),
    }


def _one_slice(graph: Graph, room: int, sums: Collection[str], site: Site) -> Routine:
    if not any(op.out.name in sums for op in graph.ops):
        return Unsliced(graph, site).bound(room)
    parts, temporaries = with_sums_apart(graph, sums)
    # The room differs between passes, and must not choose the kernels.
    uses = [Use(Unsliced(part.graph, site).bound(room=0), part.sources) for part in parts]
    return Series(uses, temporaries, [item for use in uses for item in use.routine.contents()])


class _Loop(Routine):
    """The loop over slices. It has a routine for each kind of slice, and those differ only in their extents."""

    def __init__(
        self, parts: LoopParts, bind: Callable[[Graph, int], Routine], site: Site, room: int, is_partial: bool
    ) -> None:
        self._grid, self._flags, self._site, self._is_partial = parts.grid, parts.flags, site, is_partial
        slices = {kind: parts.one_slice(kind) for kind in self._grid.kinds()}
        self._part, self._graphs = slices[self._grid.usual], {kind: part.graph for kind, part in slices.items()}
        sources = {own: source.tensor_name for own, source in self._part.sources.items()}
        self._streaming = streaming = Streaming(self._part.graph, site, self._grid.tiles, sources)
        self._routines = {kind: bind(buffered(graph), room - streaming.bytes) for kind, graph in self._graphs.items()}
        self._shapes = {each.name: each.shape for each in self._part.graph.arrays}
        self.names = list(dict.fromkeys(name for name, _ in self._part.sources.values() if name not in self._flags))
        self.slices = self._grid.slices
        self.workspace_bytes = streaming.bytes + max(each.workspace_bytes for each in self._routines.values())

    def emit(self, frame: Frame) -> None:
        """The loop is written into the script, in lines that Numba can compile too."""
        script, grid, options = frame.script, self._grid, self._site.options
        wholes = {name: frame.value_of(name) for name in self.names}
        is_plain = not (self._is_partial or options.comm or options.progress)
        numbers = f"range({script.name(self.slices)})" if is_plain else f"{script.name(self._own_numbers)}()"
        starts = {size: f"piece{number}" for number, size in enumerate(grid.tiles)}
        in_slice = frame._replace(value_of=partial(self._value_of, script, starts, wholes))
        with self._streaming.around_slices(frame), script.block(f"for slice_number in {numbers}:"):
            for size, tile in grid.tiles.items():
                step, pieces, length = map(script.name, (grid.steps[size], grid.pieces[size], tile))
                script.lines.append(f"{starts[size]} = slice_number // {step} % {pieces} * {length}")
            for kind, routine in self._routines.items():
                tests = [
                    f"{starts[size]} {'<' if length == tile else '=='} {script.name(grid.short_starts[size])}"
                    for (size, tile), length in zip(grid.tiles.items(), kind)
                    if size in grid.short_starts
                ]
                with script.block(f"if {' and '.join(tests) or True}:"):
                    self._streaming.emit_slice(in_slice, self._graphs[kind], routine)

    def contents(self) -> Sequence[object]:
        return [*self._streaming.contents(), *self._routines[self._grid.usual].contents()]

    def parts(self) -> Iterable[tuple[Routine, int]]:
        """All slices count, whichever rank runs them."""
        return [(self._routines[kind], slices) for kind, slices in self._grid.kinds().items()]

    def _value_of(self, script: Script, starts: Mapping[Size, str], wholes: Mapping[str, str], own: str) -> str:
        graph, sources = self._part
        if (name := sources[own].tensor_name) in self._flags:
            return f"({' + '.join(starts[size] for size in self._flags[name])} == 0)"
        axes = zip(self._shapes[own], graph.views[own].strides) if own in self._shapes else ()
        steps = [f"{starts[size]} * {script.name(stride)}" for size, stride in axes if size in starts]
        return " + ".join([wholes[name], *steps])

    def _own_numbers(self) -> Iterable[int]:
        numbers, options = WANTED.get() if self._is_partial else range(self.slices), self._site.options
        return counting(options.comm.part_of(numbers) if options.comm else numbers, options, self._site.library)
