"""The compiled tier: a graph as one Program, or else in parts."""

from __future__ import annotations

from functools import lru_cache

from fusec.driver.binding_retries import Supplier
from fusec.driver.memory import Room
from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Op
from fusec.passes.rewrite.paths import FEWEST_IN_A_NETWORK, Tree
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
        return argument_map.request.graph

    def routine(self, argument_map: ArgumentMap, graph: Graph, site: Site, partition: Partition, room: Room) -> Routine:
        """Most graphs are one Program. The modules for the others are imported only when they are needed."""
        whole = None
        if not partition.ordered and _may_be_plain(graph, site.options):
            request = argument_map.request if graph is argument_map.graph else site.request(graph)
            if not _is_network(graph, request.graph):
                whole = launches_of(site, request, room.given)
                if room.admits(whole.workspace_bytes):
                    return whole

        from fusec.runtime.execute import rank_groups
        from fusec.runtime.execute.partitioning import Partitioner

        firsts: dict[Strided, str] = {}
        twins = {tensor.name: firsts.setdefault(array, tensor.name) for tensor, array in argument_map.inputs.items()}
        ranks = site.options.comm
        partitioner = Partitioner(graph, site, room, argument_map.late, twins, ranks.size if ranks else 1)
        if partition.ordered:
            return partitioner.follow(partition.ordered, partition.tiles or {}, partition.is_partial)
        if ranks and not partition.token:
            constants = argument_map.traced.constants
            partition.token = rank_groups.require_alike(partitioner, argument_map.order, ranks, constants)
        if site.options.sharded is not None:
            return rank_groups.sharded(partitioner)
        if ranks and ranks.size > 1:
            routine, partition.ordered, partition.tiles = rank_groups.agreed(partitioner, ranks)
        else:
            routine, slicing, _ = partitioner.choose(whole)
            if slicing:
                partition.ordered, partition.tiles = partitioner.ordered, slicing.tiles
        if ranks and partition.ordered:
            partition.token = digest(partition.token, repr((partition.ordered.ops, partition.tiles)))
        return routine


def _may_be_plain(graph: Graph, options: Options) -> bool:
    """Whether the graph is likely to be one Program, unless memory is short, and its rewritten form tells if it is."""
    if options.min_slices > 1 or options.comm or isinstance(options.optimize, Tree) or callable(options.optimize):
        return False
    products = _products(graph.ops)
    if sum(products) < FEWEST_IN_A_NETWORK:
        return True
    # The rewrites split complex products, which a network's steps keep whole.
    return max(products) < FEWEST_IN_A_NETWORK and all(op.out.dtype.kind != "c" for op in graph.ops)


def _is_network(graph: Graph, rewritten: Graph) -> bool:
    if sum(_products(graph.ops)) < FEWEST_IN_A_NETWORK:
        return False
    from fusec.passes.partition.network_steps import is_large

    return is_large(rewritten)


@lru_cache(maxsize=1024)
def _products(ops: tuple[Op, ...]) -> list[int]:
    """The pairwise products in each sum."""
    return [len(factors_of(op.body)) - 1 for op in ops if op.summed]
