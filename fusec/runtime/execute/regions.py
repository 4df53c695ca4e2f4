"""A graph without slices: one Program, or if it is large, one for each region."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from fusec.driver.artifacts import Artifact
from fusec.driver.build import build, build_side_by_side
from fusec.driver.memory import Room
from fusec.driver.requests import Request
from fusec.driver.toolchains import Toolchain
from fusec.ir.expr import Expr
from fusec.ir.graph import Graph, bytes_of
from fusec.passes.facts import Extent
from fusec.passes.liveness import Pointer, held_bytes, lives_of, peak_bytes
from fusec.passes.partition.cutting import Part
from fusec.passes.partition.host_arrays import buffered
from fusec.passes.partition.large_graphs import Pieces, is_large, pieces_of
from fusec.passes.partition.offset_tables import Form, Tabulation, tabulated
from fusec.passes.plan.choices import Policy
from fusec.passes.rewrite.canonical import canonicalize
from fusec.runtime.devices import streams
from fusec.runtime.execute.constants import Constant
from fusec.runtime.execute.launches import Launches, launches_of
from fusec.runtime.execute.routines import Frame, Routine, Series, Site, Use
from fusec.runtime.execute.streaming import Streamed, Streaming
from fusec.support.wording import counted

_TABLES = "tables"
_TYPICAL_SPAN, _LONGEST_SPAN = 1 << 14, 1 << 30


class Unsliced:
    """A graph whose products are pairwise, to be bound as one Program, or if it is large, region by region."""

    def __init__(self, ordered: Graph, site: Site, as_written: Graph | None = None) -> None:
        """One Program is asked for `as_written` if that is given, so that its path can still be tuned."""
        self._graph, self._site = canonicalize(ordered), site  # the rewrites would make their names again
        self._streaming, graph = Streaming(self._graph, site, {}, {}), buffered(self._graph)
        pieces = pieces_of(graph, site.target) if is_large(graph) else None
        self._regions = _InRegions(pieces, site) if pieces and len(pieces.steps) > 1 else None
        self._program = (graph, site.for_parts) if self._streaming or not as_written else (as_written, site)

    def bound(self, room: int) -> Routine:
        (graph, site), room = self._program, room - self._streaming.bytes
        routine = self._regions.bound(room) if self._regions else launches_of(site, site.request(graph), room)
        return Streamed(self._streaming, self._graph, routine) if self._streaming else routine

    def within(self, room: Room) -> Routine | None:
        """Nothing is planned if its host arrays and what passes between its regions are too large already."""
        least_bytes = self._streaming.bytes + (self._regions.least_bytes if self._regions else 0)
        return None if least_bytes and not room.admits(least_bytes) else self.bound(room.given)


class _InRegions:
    """A large graph that has been cut, and for which nothing has been planned yet."""

    def __init__(self, pieces: Pieces, site: Site) -> None:
        (self._whole, self._steps, temporaries), self._site = pieces, site.for_parts
        self._tables = _Tables()
        self._parts = [self._as_part(step) for step in self._steps]
        self._sizes = {tensor.name: bytes_of(tensor, self._whole.extents) for tensor in temporaries}
        lives = lives_of([sources.values() for _, sources in self._parts], self._sizes)
        self._held = held_bytes(lives, len(self._steps))
        self.least_bytes = peak_bytes([life._replace(last=life.last - 1) for life in lives])
        """The most that is alive between two steps. No workspace is less."""

    def bound(self, room: int) -> Routine:
        site, uses = self._site, list[Use]()
        requests = [self._request(step, graph) for step, (graph, _) in zip(self._steps, self._parts)]
        if not site.supplier:
            build_side_by_side(requests)
        for step, request, (graph, sources), held in zip(self._steps, requests, self._parts, self._held):
            if isinstance(step, Part):
                uses.append(Use(launches_of(site, request, room - held), sources))
            else:
                own = replace(request, traced=graph, graph=_with_numbers(request.graph, graph))
                artifact = (site.supplier or build)(request)
                uses.append(Use(ThroughTables(site, own, artifact, self._whole, step), sources))
        placed = self._tables.placed(device_id := site.library.device_id)
        keeping = [Use(_KeepIfCaptured(placed, device_id), {})] if device_id is not None and placed.values.size else []
        contents = [self._heading, *(item for use in uses for item in use.routine.contents())]
        return Series([*uses, *keeping], self._sizes, contents, {_TABLES: placed})

    @property
    def _heading(self) -> str:
        regions = sum([isinstance(step, Part) for step in self._steps])
        light = f" and {counted(len(self._steps) - regions, 'light step')}" if regions < len(self._steps) else ""
        return f"a large graph of {counted(regions, 'region')}{light}:"

    def _as_part(self, step: Part | Tabulation) -> Part:
        if isinstance(step, Part):
            return step
        extents, sources = dict(step.extents), {"result": Pointer(step.op.out.name, 0)}
        for side, access in step.reads.items():
            own, first, extents[side] = step.tables(side, self._whole)
            sources |= {name: self._tables.add(table) for name, table in own.items()}
            sources[side] = Pointer(access.tensor.name, first * access.dtype.itemsize)
        return Part(tabulated(step.body, extents), sources)

    def _request(self, step: Part | Tabulation, graph: Graph) -> Request:
        if isinstance(step, Part):
            return self._site.request(canonicalize(graph))
        return _typical_request(step.body, step.form, self._site.device.toolchain)


class ThroughTables(Launches):
    """A step of the `whole` graph, run by a kernel that knows its operands only through tables of offsets."""

    def __init__(self, site: Site, request: Request, artifact: Artifact, whole: Graph, tabulation: Tabulation) -> None:
        super().__init__(site, request, artifact)
        self.whole, self.tabulation = whole, tabulation


class _Tables:
    """All the tables of offsets of one graph, in one allocation that lasts as long as its bound call."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._bytes = bytearray()

    def add(self, table: np.ndarray) -> Pointer:
        if (data := table.tobytes()) not in self._offsets:
            self._offsets[data] = len(self._bytes)
            self._bytes += data
        return Pointer(_TABLES, self._offsets[data])

    def placed(self, device_id: int | None) -> Constant:
        return Constant(np.frombuffer(self._bytes, np.uint8), device_id)


class _KeepIfCaptured(Routine):
    def __init__(self, tables: Constant, device_id: int) -> None:
        self._keep = partial(streams.keep_if_captured, device_id, tables)

    def emit(self, frame: Frame) -> None:
        frame.script.lines.append(f"{frame.script.name(self._keep)}(stream)")


@lru_cache(maxsize=256)
def _typical_request(body: Expr, form: Form, toolchain: Toolchain) -> Request:
    """The rewrites see typical extents, so that they drop and merge nothing. The kernel assumes only the bounds."""
    graph, widest = (
        tabulated(body, dict(zip(form.roles, extents), left=span, right=span))
        for extents, span in ((form.typical, _TYPICAL_SPAN), (form.bounds, _LONGEST_SPAN))
    )
    request = Request.of(graph, None, toolchain, "full", Policy(), None)
    bounds = _with_numbers(request.graph, widest).extents
    sizes = tuple((size, Extent(bound, 2 if bound == 2 else 1)) for size, bound in bounds.items())
    arrays = tuple((tensor, memory._replace(alignment=1)) for tensor, memory in request.facts.arrays)
    facts = replace(request.facts, sizes=sizes, arrays=arrays, met=request.graph.extents, serves_sweep=True)
    return replace(request, facts=facts, uses_records=False, may_vary=False)


def _with_numbers(rewritten: Graph, given: Graph) -> Graph:
    """The rewritten graph with the given one's extents and strides. Only a complex array has gained an axis."""
    extents, views = dict(rewritten.extents), {}
    for old, new in zip(given.arrays, rewritten.arrays, strict=True):
        extents.update(zip(new.shape, given.shape(old)))
        view = given.views[old.name]
        views[new.name] = view._replace(strides=view.strides + rewritten.views[new.name].strides[len(old.shape) :])
    return replace(rewritten, extents=extents, views=views)
