"""Divides a graph that takes too much memory into sections, each of which may have its own loop over slices.

A temporary above a certain size is never whole, so the Ops that make and read it share a section. Only the smaller
temporaries pass between sections.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import NamedTuple

from fusec.ir.graph import Graph, Op, Tensor, bytes_of
from fusec.passes.liveness import Pointer, held_bytes, lives_of
from fusec.passes.partition.axis_orders import AxisOrders
from fusec.passes.partition.cutting import Part, cut, dense_view, results_of
from fusec.passes.partition.host_arrays import host_arrays
from fusec.passes.partition.sequence import Step, with_least_memory
from fusec.passes.partition.slice_grid import Tiles


class Cuts(NamedTuple):
    """All that was chosen to make a graph fit."""

    ordered: Graph
    """The graph with its path."""
    tiles: tuple[Tiles, ...]
    """There is one for each section. It is empty if that has no loop."""
    largest_whole: int | None = None
    """The bytes of the largest temporary that may pass between sections, or None if there is one section."""
    recomputes: bool = False
    """Whether a loop may make several passes over its slices."""


class Division:
    """The sections of a canonical graph, between which temporaries of at most `largest_whole` bytes pass."""

    def __init__(self, graph: Graph, largest_whole: int) -> None:
        self._graph, self.largest_whole = graph, largest_whole
        self.sections: list[list[Op]] = []
        self.is_bulky: list[bool] = []
        """For each section, whether it is held together by large temporaries, or streams large host arrays."""
        for step in with_least_memory(_steps(graph, largest_whole), graph):
            streamed = [bytes_of(each, graph.extents) for each in host_arrays(graph, step)]
            is_bulky = len(step) > 1 or max(streamed, default=0) > largest_whole
            if not is_bulky and self.sections and not self.is_bulky[-1]:
                self.sections[-1] += step
            else:
                self.sections.append(list(step))
                self.is_bulky.append(is_bulky)
        self._results = results_of(self.sections, graph.outputs)
        self._passed = [each for own in self._results for each in own if each not in graph.outputs]
        self.temporaries = {each.name: bytes_of(each, graph.extents) for each in self._passed}
        used = [[Pointer(each.name, 0) for op in ops for each in (op.out, *op.operands)] for ops in self.sections]
        self.held_bytes = held_bytes(lives_of(used, self.temporaries), len(used))
        """For each section, the memory that it must leave to the temporaries that pass."""

    def parts(self, orders: AxisOrders, origins: Mapping[str, str]) -> list[Part]:
        graph = self._graph
        views = {each.name: dense_view(each, orders.of(each), graph.extents) for each in self._passed}
        whole = replace(graph, views={**graph.views, **views})
        return [cut(whole, ops, results, origins) for ops, results in zip(self.sections, self._results)]


def divisions(graph: Graph) -> list[Division]:
    """The divisions into several sections, by ever smaller temporaries. They do not depend on any limit."""
    tensors = [op.out for op in graph.ops if op.out not in graph.outputs] + host_arrays(graph, graph.ops)
    sizes = sorted({bytes_of(each, graph.extents) for each in tensors}, reverse=True)
    found: dict[object, Division] = {}
    before = sizes[0] if sizes else 0
    for size in [*sizes[1:], 0] if sizes else ():
        if 2 * size <= before:
            division, before = Division(graph, size), size
            found.setdefault(tuple(map(tuple, division.sections)), division)
    return [each for each in found.values() if len(each.sections) > 1]


def _steps(graph: Graph, largest_whole: int) -> list[Step]:
    """Groups the Ops that larger temporaries tie together, with all that must run between two Ops of a group."""
    places = {op.out: place for place, op in enumerate(graph.ops)}
    leaders = list(range(len(graph.ops)))
    edges = [(each, place) for place, op in enumerate(graph.ops) for each in op.operands if each in places]

    def leader(place: int) -> int:
        while leaders[place] != place:
            leaders[place] = leaders[leaders[place]]
            place = leaders[place]
        return place

    def join(some: Sequence[int]) -> None:
        *others, last = sorted(map(leader, some))
        for each in others:
            leaders[each] = last

    def is_bulky(tensor: Tensor) -> bool:
        return tensor not in graph.outputs and bytes_of(tensor, graph.extents) > largest_whole

    for tensor, reader in edges:
        if is_bulky(tensor):
            join([places[tensor], reader])
    while True:
        groups: dict[int, list[Op]] = {}
        for place, op in enumerate(graph.ops):
            groups.setdefault(leader(place), []).append(op)
        sorter = TopologicalSorter[int](dict.fromkeys(groups, ()))
        for tensor, reader in edges:
            sorter.add(leader(reader), *{leader(places[tensor])} - {leader(reader)})
        try:
            return [groups[each] for each in _lowest_first(sorter)]
        except CycleError as cycle:
            join(cycle.args[1])


def _lowest_first(sorter: TopologicalSorter[int]) -> list[int]:
    sorter.prepare()
    ready, ordered = list[int](), list[int]()
    while sorter.is_active():
        for each in sorter.get_ready():
            heappush(ready, each)
        ordered.append(heappop(ready))
        sorter.done(ordered[-1])
    return ordered
