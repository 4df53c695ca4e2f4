"""A graph that a group of ranks computes together: each some of its slices, or each on its own shards."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from fusec.driver.fitting import Fit, required_fit
from fusec.driver.memory import Room
from fusec.ir.expr import factors_of
from fusec.ir.graph import Tensor, bytes_of
from fusec.passes.liveness import aligned
from fusec.passes.partition.cutting import cut, dense_view
from fusec.passes.partition.sections import Cuts
from fusec.passes.partition.sharding import rounds_of, sharded_sizes
from fusec.passes.rewrite.paths import operand_count
from fusec.passes.rewrite.strategies import strategy_for
from fusec.runtime.execute.collectives import require_same_graph, sum_over_ranks
from fusec.runtime.execute.partitioning import Partitioner
from fusec.runtime.execute.routines import Routine, Series, Use
from fusec.runtime.mpi.ranks import Ranks
from fusec.support.caches import digest


def require_alike(
    partitioner: Partitioner, order: str | None, ranks: Ranks, constants: Mapping[Tensor, np.ndarray] | None = None
) -> str:
    """Gives a digest of what all ranks have in common."""
    return require_same_graph(partitioner.graph, constants or {}, partitioner.site, order)


def agreed(partitioner: Partitioner, ranks: Ranks) -> tuple[Routine, Cuts]:
    """Each rank searches within the least room that any has, and all take the best that is found."""
    rooms = ranks.gather(partitioner.room.measured(partitioner.unsliced_bytes))
    partitioner.room = min(rooms, key=lambda room: room.bytes)
    routine, own, _, microseconds = partitioner.choose()
    assert own
    own_offer = microseconds, digest(repr((own.ordered.ops, own.tiles, own.recomputes)))
    offers = ranks.gather(own_offer)
    best_offer = min(offers)
    cuts = ranks.broadcast(own, offers.index(best_offer))
    if own_offer[1] != best_offer[1]:
        routine = partitioner.follow(cuts)
        partitioner.room.require(routine.workspace_bytes)
    return routine, cuts


def sharded(partitioner: Partitioner) -> Routine:
    return partitioner.compared(required_fit(partial(_in_rounds, partitioner), partitioner.room).bound)


def _in_rounds(partitioner: Partitioner, room: Room) -> Fit[Routine]:
    """Each rank fits its own rounds in its own memory."""
    site, options = partitioner.site, partitioner.site.options
    assert options.sharded is not None
    graph, sizes = sharded_sizes(partitioner.graph, options.sharded)
    rounds = rounds_of(graph, sizes)
    temporaries = [tensor for each in rounds for tensor in each.results if tensor not in graph.outputs]
    views = {each.name: dense_view(each, range(len(each.shape))[::-1], graph.extents) for each in temporaries}
    graph = replace(graph, views={**graph.views, **views})
    held = {tensor.name: aligned(bytes_of(tensor, graph.extents)) for tensor in temporaries}
    room, uses, needs = room.without(sum(held.values())), list[Use](), [0]
    alone = replace(options, sharded=None, comm=None)
    path = strategy_for(options.optimize, graph).path
    for number, (ops, results, unfinished) in enumerate(rounds):
        part = cut(graph, ops, results, partitioner.twins)
        is_on_path = not path or any(len(factors_of(op.body)) == operand_count(path) for op in ops)
        own = replace(alone, optimize=alone.optimize if is_on_path else None, progress=alone.progress and not number)
        routine, _, needed_bytes, _ = Partitioner(part.graph, site._replace(options=own), room).nearest(room)
        uses += [Use(routine, part.sources), *(sum_over_ranks(tensor, graph, site) for tensor in unfinished)]
        needs.append(needed_bytes)
    series = Series(uses, held, [item for use in uses for item in ("and then:", *use.routine.contents())][1:])
    return Fit(series, None, max(sum(held.values()) + max(needs), series.workspace_bytes))
