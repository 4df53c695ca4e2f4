"""The compiled tier: a graph as one Program, or else in parts."""

from __future__ import annotations

from functools import lru_cache

from fusec.driver.binding_retries import Supplier
from fusec.driver.memory import Room
from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Op
from fusec.passes.rewrite.paths import FEWEST_IN_A_NETWORK, MOST_SUMS_AS_A_WHOLE, Tree
from fusec.runtime.arrays import Library, Strided
from fusec.runtime.devices.device import Device
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.forms import Partition, Tier
from fusec.runtime.execute.launches import launches_of
from fusec.runtime.execute.routines import Routine, Site
from fusec.runtime.options import Options
from fusec.support.caches import digest


class Compiled(Tier):
    """By default, it waits for the driver to build each artifact, and binds that for the arrays' own device."""

    def __init__(self, supplier: Supplier | None = None, stand_in: Device | None = None) -> None:
        self._supplier, self._stand_in = supplier, stand_in

    def site(self, library: Library, options: Options) -> Site:
        return Site(library, options, self._supplier, self._stand_in)

    def graph_as_run(self, argument_map: ArgumentMap) -> Graph:
        if not argument_map.is_streamed:
            return argument_map.request.graph
        from fusec.passes.partition.host_arrays import buffered  # most programs never need it

        return argument_map.site.request(buffered(argument_map.graph)).graph

    def routine(self, argument_map: ArgumentMap, graph: Graph, site: Site, partition: Partition, room: Room) -> Routine:
        """Most graphs are one Program. The modules for the others are imported only when they are needed."""
        whole = None
        if schedule := site.options.schedule:
            schedule.require_alike(graph, site.kind)
        if not (partition.cuts or argument_map.is_streamed) and _is_plain(graph, site.options):
            request = argument_map.request if graph is argument_map.graph else site.request(graph)
            whole = launches_of(site, request, room.given)
            if room.admits(whole.workspace_bytes):
                return whole

        from fusec.runtime.execute import rank_groups
        from fusec.runtime.execute.partitioning import Partitioner

        firsts: dict[Strided, str] = {}
        twins = {tensor.name: firsts.setdefault(array, tensor.name) for tensor, array in argument_map.inputs.items()}
        ranks = site.options.comm
        partitioner = Partitioner(graph, site, room, argument_map.late, twins, ranks.size if ranks else 1)
        if partition.cuts:
            return partitioner.follow(partition.cuts, partition.is_partial)
        if ranks and not partition.token:
            constants = argument_map.traced.constants
            partition.token = rank_groups.require_alike(partitioner, argument_map.order, ranks, constants)
        if site.options.sharded is not None:
            return rank_groups.sharded(partitioner)
        if ranks and ranks.size > 1:
            routine, partition.cuts = rank_groups.agreed(partitioner, ranks)
        else:
            routine, partition.cuts, *_ = partitioner.choose(whole)
        if ranks and partition.cuts:
            partition.token = digest(partition.token, repr((partition.cuts.ordered.ops, partition.cuts.tiles)))
        return routine


def _is_plain(graph: Graph, options: Options) -> bool:
    """Whether the graph is surely one Program, unless memory is short."""
    if options.min_slices > 1 or options.comm or isinstance(options.optimize, Tree) or callable(options.optimize):
        return False
    return _is_short(graph.ops)


@lru_cache(maxsize=1024)
def _is_short(ops: tuple[Op, ...]) -> bool:
    products = [len(factors_of(op.body)) - 1 for op in ops if op.summed]
    return sum(products) < FEWEST_IN_A_NETWORK and len(products) <= MOST_SUMS_AS_A_WHOLE
