"""Binds a whole call in either tier: its graph, the checks of its subscripts, and any copy into its arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fusec.driver.memory import OverLimit, Room
from fusec.frontend.source import Traced
from fusec.ir.graph import Graph, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.picks import Picked, Store
from fusec.ir.graph.updates import updates_in_place
from fusec.runtime.arrays import NUMPY, Library
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.checks import Checker, verdict_graph
from fusec.runtime.execute.constants import Constant
from fusec.runtime.execute.placement import left_on_host, uploaded_bytes, ways_to_place
from fusec.runtime.execute.routines import Routine, Site
from fusec.runtime.execute.windows import bound_windows
from fusec.runtime.options import Options

if TYPE_CHECKING:
    from fusec.passes.partition.sections import Cuts


class Form(NamedTuple):
    """All that it takes to bind a call. It keeps no array of the user's alive."""

    traced: Traced
    arguments: Sequence[Any]
    """Each array is a Strided."""
    library: Library
    options: Options
    order: str
    """That of the fresh results."""
    constants: Mapping[str, Constant]
    """The graph's constants, which all bindings of the call share."""
    outs: int | None = None
    """How many of the last arguments are the arrays of `out`, if there is one."""
    may_overlap: bool = True
    """Whether each call must test if the arrays that it writes share memory with others."""

    def without_picks(self) -> Form:
        """A call that needs the same kernels, and is given this one's windows and first positions as arguments."""
        traced, picked = self.traced, self.traced.picked
        if not (picked.windows or picked.positions):
            return self
        added = [each.array for each in bound_windows(traced, self.arguments).values()] + [0] * len(picked.firsts)
        places = range(len(self.arguments), len(self.arguments) + len(added))
        place_of = dict(zip(picked.windows, places))
        stores = [
            each._replace(position=place_of[each.window], window=None) if each.window else each
            for each in traced.stores
        ]
        traced = replace(traced, feeds=(*traced.feeds, *places), picked=Picked(), stores=tuple(stores))
        return self._replace(traced=traced, arguments=[*self.arguments, *added])


@dataclass
class Partition:
    """How a call's graph was cut into parts. The call keeps to it when it is bound again."""

    cuts: Cuts | None = None
    """None if it was bound as one Program."""
    token: str = ""
    """A digest that is the same on all ranks of a group that have the same graph and the same slices."""
    is_partial: bool = False
    """Whether the call runs only the WANTED slices."""
    of_checks: Partition | None = None
    """The partition of the graph that checks the call's subscripts."""
    is_streamed: bool | None = None
    """Whether the call's host arrays stay on the host. It is None until that has been chosen."""


class Tier(ABC):
    """A way to make a routine of a graph."""

    def site(self, library: Library, options: Options) -> Site:
        return Site(library, options)

    def graph_as_run(self, argument_map: ArgumentMap) -> Graph:
        """The graph whose Ops tell in what order memory is read and written."""
        return argument_map.graph

    @abstractmethod
    def routine(self, argument_map: ArgumentMap, graph: Graph, site: Site, partition: Partition, room: Room) -> Routine:
        """Binds the argument map's own graph, or else that of its checks."""


class BoundGraph(NamedTuple):
    argument_map: ArgumentMap
    routine: Routine
    checker: Checker | None

    @property
    def routines(self) -> list[Routine]:
        return [self.routine, self.checker.routine] if self.checker else [self.routine]


def bind(form: Form, tier: Tier, partition: Partition) -> list[BoundGraph]:
    """The call's graph, and then copies for the stores that could otherwise change what is still to be read.

    A memory limit is refused only if neither whole uploads nor streaming meets it.
    """
    if partition.is_streamed is not None:
        return _bound_as_placed(form, tier, partition)
    site, refusals = tier.site(form.library, form.options), list[OverLimit]()
    for is_streamed in ways_to_place(form.traced, form.arguments, site):
        if refusals and not is_streamed and refusals[0].least_bytes <= uploaded_bytes(form.arguments, site):
            break
        partition.is_streamed = is_streamed
        try:
            return _bound_as_placed(form, tier, partition)
        except OverLimit as refusal:
            refusals.append(refusal)
            partition.cuts = partition.of_checks = partition.is_streamed = None
    raise min(refusals, key=lambda each: each.least_bytes)


def _bound_as_placed(form: Form, tier: Tier, partition: Partition) -> list[BoundGraph]:
    traced, arguments, library, options, order, constants, outs, _ = form
    site, to_host = tier.site(library, options), list[Store]()
    if partition.is_streamed:
        traced, arguments = left_on_host(traced, arguments)
        to_host = [each for each in traced.stores if arguments[each.position].library is NUMPY]
    made_on_host = [traced.graph.outputs[each.output] for each in to_host]
    # All ranks must add up dense arrays that lie alike.
    direct = [each for each in traced.stores if not (each.is_deferred or options.comm)]
    while True:  # an output that becomes a temporary lies in another way, so the rewrites may then differ
        own = traced if len(direct) == len(traced.stores) else replace(traced, stores=tuple(direct))
        computing = ArgumentMap(own, arguments, site, order, constants, made_on_host)
        if len(direct := _in_place(computing, tier)) == len(own.stores):
            break
    if own is traced:
        return [_bound(computing, tier, partition)]

    if options.comm and outs:  # each rank adds the total to its own out, which must stay out of the others' slices
        is_out = range(len(arguments) - outs, len(arguments)).__contains__
        computing.late = [each.name for each in computing.inputs if is_out(computing.arrays.get(each.name, -1))]
    copies, held_bytes = list[ArgumentMap](), 0
    if stores := [each for each in traced.stores if each not in direct and each not in to_host]:
        copy = _copy_of(computing, stores)
        copies.append(ArgumentMap(copy, computing.arguments, tier.site(library.native, Options(target=options.target))))
        held_bytes = sum([computing.arguments[at].nbytes for at in copy.feeds])
    if stores := [each for each in to_host if each not in direct]:
        copies.append(ArgumentMap(_copy_of(computing, stores), computing.arguments, tier.site(NUMPY, Options())))
    return [_bound(computing, tier, partition, held_bytes), *[_bound(each, tier, Partition()) for each in copies]]


def _in_place(argument_map: ArgumentMap, tier: Tier) -> list[Store]:
    """The stores that the graph's own steps can make."""
    traced = argument_map.traced
    if not argument_map.late:
        return [*traced.stores]
    graph = tier.graph_as_run(argument_map)
    as_run = {each.name: each for each in graph.arrays}

    def is_safe(store: Store) -> bool:
        output = traced.graph.outputs[store.output]
        new = as_run.get(output.name)  # the rewrites drop an empty one
        return not new or all(updates_in_place(graph, new, as_run[old.name]) for old in argument_map.olds[output])

    return [*filter(is_safe, traced.stores)]


def _bound(argument_map: ArgumentMap, tier: Tier, partition: Partition, held_bytes: int = 0) -> BoundGraph:
    """The memory limit also covers the held bytes and the uploads."""
    site = argument_map.site
    result_bytes = sum([each.nbytes for each in argument_map.fresh if each.library is site.library])
    room = site.room(result_bytes, held_bytes + uploaded_bytes(argument_map.arguments, site))
    routine = tier.routine(argument_map, argument_map.graph, site, partition, room)
    checker = _checker(argument_map, tier, partition, room) if argument_map.traced.checks else None
    return BoundGraph(argument_map, routine, checker)


def _checker(argument_map: ArgumentMap, tier: Tier, partition: Partition, room: Room) -> Checker:
    """Each rank checks all its own subscripts. Only shards make that a task for the group."""
    site, checks = argument_map.site, argument_map.traced.checks
    options = site.options
    own = Options(target=options.target, backend="generated", precision=options.precision)
    if options.sharded is not None:
        own = replace(own, comm=options.comm, sharded=options.sharded)
    graph = verdict_graph(argument_map.graph, checks, is_sharded=options.sharded is not None)
    partition.of_checks = partition.of_checks or Partition()
    routine = tier.routine(argument_map, graph, site._replace(options=own), partition.of_checks, room)
    return Checker(routine, tuple(check.message for check in checks), site)


def _copy_of(computing: ArgumentMap, stores: Sequence[Store]) -> Traced:
    """Makes these stores from the fresh arrays that took their place. It has the arguments of the computing graph."""
    graph, picked = computing.traced.graph, computing.traced.picked
    builder, copies, feeds = GraphBuilder(), [], []
    for output in [graph.outputs[each.output] for each in stores]:
        source, free = builder.array(output.dtype, graph.shape(output)), [*map(builder.index, graph.shape(output))]
        copies.append(builder.define(free, read(source, *free)))
        feeds.append(computing.arrays[output.name])
    windows = {
        each.window: builder.array(each.window.dtype, graph.shape(each.window)) for each in stores if each.window
    }
    own = Picked(picked.picks, {tensor: picked.windows[old] for old, tensor in windows.items()})
    moved = [Store(number, each.position, each.window and windows[each.window]) for number, each in enumerate(stores)]
    return Traced(builder.finish(copies), tuple(feeds), picked=own, stores=tuple(moved))
