"""A graph that is computed slice by slice."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

from fusec.ir.graph import Graph, Op, Size
from fusec.ir.integers import ceil_div
from fusec.passes.facts import facts_of
from fusec.passes.parts.cutting import Part, bytes_of, cut, dense_view, needed_later
from fusec.passes.parts.estimates import points_of
from fusec.passes.parts.phases import Phases
from fusec.passes.parts.slicing import Slicer, Tiles
from fusec.passes.parts.totals import clearing, flag_of, idle_sizes, is_written_once, one_slice
from fusec.passes.program import Pointer
from fusec.runtime.progress import counting
from fusec.runtime.routines.base import Frame, Routine, Series, Site, Use
from fusec.runtime.routines.launches import Launches
from fusec.runtime.routines.networks import routine_of
from fusec.runtime.routines.sums import sum_over_ranks
from fusec.runtime.scripts import Script


def sliced(
    slicer: Slicer, tiles: Tiles, site: Site, room: int, twins: Mapping[str, str], wanted: range | None = None
) -> Routine:
    """Runs the `wanted` slices, or all. Under `comm`, each rank takes a run of those."""
    graph, phases, ranks = slicer.graph, slicer.phases(tiles), site.options.comm
    origins = {name: twins.get(origin, origin) for name, origin in slicer.origins.items()}
    hoisted = needed_later(phases.before, phases.each + phases.after, graph.outputs)
    totals = needed_later(phases.each, phases.after, graph.outputs)
    temporaries = [tensor for tensor in hoisted + totals if tensor not in graph.outputs]
    facts, views = facts_of(graph, site.machine.target), dict(graph.views)
    for tensor in temporaries:  # the ranks' operands may lie differently, but their totals must not
        order = range(len(tensor.shape))[::-1] if ranks else facts.memory(tensor).order
        views[tensor.name] = dense_view(tensor, order, graph.extents)
    graph, sizes = replace(graph, views=views), {tensor.name: bytes_of(tensor, graph.extents) for tensor in temporaries}

    def use(part: Part) -> Use:
        return Use(routine_of(part.graph, site.for_parts, room - sum(sizes.values())), part.sources)

    every = range(prod(ceil_div(graph.extents[size], tile) for size, tile in tiles.items()))
    numbers = every if wanted is None else wanted
    numbers = ranks.share_of(numbers) if ranks else numbers
    cleared = [total for total in totals if numbers != every or not is_written_once(total, tiles)]
    kinds = product(*[{tile, graph.extents[size] % tile or tile} for size, tile in tiles.items()])
    parts = {kind: one_slice(graph, phases, totals, origins, tiles, dict(zip(tiles, kind))) for kind in kinds}
    loop = _Loop({kind: use(part) for kind, part in parts.items()}, parts, graph, tiles, numbers, site)
    loop.flags = {flag_of(total).name: idle_sizes(total, phases, tiles) for total in totals}
    rest = [tensor for tensor in graph.outputs if tensor not in hoisted + totals]
    titled = [("before the slices", use(cut(graph, phases.before, hoisted, origins)))] if phases.before else []
    titled += [("to clear the totals", use(clearing(graph, phases, cleared)))] if cleared else []
    titled += [("in each slice", Use(loop, {name: Pointer(name, 0) for name in loop.names}))]
    titled += [("over the ranks", sum_over_ranks(total, graph, site)) for total in totals if ranks]
    titled += [("after the slices", use(cut(graph, phases.after, rest, origins)))] if phases.after else []

    def explain() -> str:
        texts = [f"{title}:\n{each.routine.explain()}" for title, each in titled]
        return "\n\n".join([_cost(slicer, phases, tiles, len(every)), *texts])

    return Series([each for _, each in titled], sizes, explain)


class _Loop(Routine):
    """A slice's number has a digit for each sliced size. Its kind is the lengths of its pieces."""

    def __init__(
        self,
        uses: Mapping[tuple[int, ...], Use],
        parts: Mapping[tuple[int, ...], Part],
        whole: Graph,
        tiles: Tiles,
        numbers: range,
        site: Site,
    ) -> None:
        self._uses, self._tiles, self._numbers, self._site = uses, tiles, numbers, site
        self._extents = {size: whole.extents[size] for size in tiles}
        graph, self._sources = parts[tuple(tiles.values())]
        self._strides = {
            each.name: [pair for pair in zip(each.shape, graph.views[each.name].strides) if pair[0] in tiles]
            for each in graph.arrays
        }
        self.flags: Mapping[str, list[Size]] = {}
        """Scalars that are true in the first piece of these sizes."""
        self.slices = prod(ceil_div(self._extents[size], tile) for size, tile in tiles.items())
        self.workspace_bytes = max(use.routine.workspace_bytes for use in uses.values())

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._sources.values() if name not in self.flags))

    def spell(self, frame: Frame) -> None:
        runs = {kind: self._function(use.routine) for kind, use in self._uses.items()}
        values = "".join(f"{frame.spell(name)}, " for name in self.names)
        frame.script.lines.append(f"{frame.script.name(partial(self._run, runs))}({frame.workspace}, stream, {values})")

    def explain(self) -> str:
        return self._uses[tuple(self._tiles.values())].routine.explain()

    def leaves(self) -> Iterator[tuple[Launches, int]]:
        """Of all slices, whoever runs them."""
        for kind, use in self._uses.items():
            pieces = zip(kind, self._tiles.values(), self._extents.values())
            slices = prod(extent // tile if length == tile else 1 for length, tile, extent in pieces)
            yield from ((leaf, times * slices) for leaf, times in use.routine.leaves())

    def _function(self, routine: Routine) -> Callable[..., None]:
        """It takes where each piece starts, and then the whole arrays."""
        starts = {size: f"start{number}" for number, size in enumerate(self._tiles)}
        wholes = {name: f"v{number}" for number, name in enumerate(self.names)}
        script = Script(["workspace", "stream", *starts.values(), *wholes.values()])

        def spell(own: str) -> str:
            if (name := self._sources[own].tensor_name) in self.flags:
                return f"(not ({' or '.join(starts[size] for size in self.flags[name])}))"
            steps = [f"{starts[size]} * {script.name(stride)}" for size, stride in self._strides.get(own, ())]
            return " + ".join([wholes[name], *steps])

        routine.spell(Frame(script, spell, "workspace"))
        return script.function("return")

    def _run(
        self, runs: Mapping[tuple[int, ...], Callable[..., None]], workspace: int, stream: int, *wholes: Any
    ) -> None:
        axes = [(self._extents[size], tile, ceil_div(self._extents[size], tile)) for size, tile in self._tiles.items()]
        for number in counting(self._numbers, self._site.options, self._site.library):
            starts, kind = [], []
            for extent, tile, pieces in axes:
                number, digit = divmod(number, pieces)
                starts.append(digit * tile)
                kind.append(min(tile, extent - digit * tile))
            runs[tuple(kind)](workspace, stream, *starts, *wholes)


def _cost(slicer: Slicer, phases: Phases, tiles: Tiles, slices: int) -> str:
    extents = slicer.graph.extents

    def points(op: Op) -> int:
        """What does not depend on a sliced index is done again for each of its pieces."""
        own = {index.size for index in op.free + op.summed}
        repeats = [ceil_div(extents[size], tile) for size, tile in tiles.items() if size not in own]
        return points_of(op, extents) * (prod(repeats) if op.out in phases.summed else 1)

    ratio = sum(map(points, slicer.graph.ops)) / sum(points_of(op, extents) for op in slicer.graph.ops)
    cuts = [f"{slicer.spelled(size)} ({extents[size]}) in pieces of {tile}" for size, tile in tiles.items()]
    return (
        f"{slices:,} slices: {', '.join(cuts)}\n"
        f"slicing costs {ratio:.3g} times the arithmetic; steps that no slice changes, and that run once:"
        f" {len(phases.before)}"
    )
