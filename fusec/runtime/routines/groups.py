"""A graph that a group of ranks computes together: each some of its slices, or each on its own shards."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import zip_longest

from fusec.errors import FusecValueError
from fusec.ir.expr import factors_of
from fusec.ir.graph import Graph, Size
from fusec.passes.liveness import aligned
from fusec.passes.parts.cutting import bytes_of, cut, dense_view
from fusec.passes.parts.sharding import rounds_of, sharded_sizes
from fusec.passes.rewrites.paths import operand_count
from fusec.passes.rewrites.strategies import strategy_for
from fusec.runtime.caches import digest
from fusec.runtime.ranks import Ranks
from fusec.runtime.routines.base import Routine, Series, Use
from fusec.runtime.routines.fitting import Decision, Fitting
from fusec.runtime.routines.sums import sum_over_ranks


def require_alike(fitting: Fitting, order: str | None, ranks: Ranks) -> str:
    """Raises on all ranks unless they make the same call, but for the lengths of their shards. Gives its digest."""
    graph, label = fitting.graph, fitting.site.options.sharded
    graph, sizes = (graph, set[Size]()) if label is None else sharded_sizes(graph, label)
    steps = digest(repr((graph.ops, graph.numbers)))[:8]
    lines = [f"sharded={label!r}", *_arrays(graph, sizes, label), f"a result in order {order}"]
    lines += [f"steps and constants of digest {steps}"]
    lines += [f"min_slices={fitting.site.options.min_slices}"] if label is None else []  # each shard has its own
    if not ranks.agree("compare", whole := digest(*lines)):
        first, *others = ranks.gather(lines)
        pairs = [(rank, *pair) for rank, theirs in enumerate(others, 1) for pair in zip_longest(first, theirs)]
        rank, ours, theirs = next(each for each in pairs if each[1] != each[2])
        raise FusecValueError(f"the ranks make different calls: rank 0 has {ours}, but rank {rank} has {theirs}")
    return whole


def _arrays(graph: Graph, sizes: Collection[Size], label: str | None) -> list[str]:
    used = {*graph.outputs, *(operand for op in graph.ops for operand in op.operands)}
    names = [f"operand {number}" for number in range(len(graph.arrays) - len(graph.outputs))]
    shapes = [", ".join(str(label if size in sizes else graph.extents[size]) for size in x.shape) for x in graph.arrays]
    arrays = zip([*names, *["a result"] * len(graph.outputs)], graph.arrays, shapes)
    return [f"{name} of {each.dtype} and shape ({shape})" for name, each, shape in arrays if each in used]


def agreed(fitting: Fitting, ranks: Ranks) -> tuple[Routine, Decision]:
    """Each rank searches within the least room that any has, and all take the best that is found."""
    fitting = replace(fitting, room=min(ranks.gather(fitting.room.measured()), key=lambda room: room.bytes))
    routine, own = fitting.choose()
    assert own
    offers = ranks.gather((own.microseconds, mine := digest(repr((own.ordered.ops, own.tiles)))))
    best = ranks.broadcast(own, offers.index(min(offers)))
    if mine != min(offers)[1]:
        routine = fitting.follow(best)
        fitting.room.require(routine.workspace_bytes)
    return routine, best


def sharded(fitting: Fitting) -> Routine:
    """Each rank fits its own rounds in its own memory."""
    site, options = fitting.site, fitting.site.options
    assert options.sharded is not None
    graph, sizes = sharded_sizes(fitting.graph, options.sharded)
    rounds = rounds_of(graph, sizes)
    temporaries = [tensor for each in rounds for tensor in each.results if tensor not in graph.outputs]
    views = {each.name: dense_view(each, range(len(each.shape))[::-1], graph.extents) for each in temporaries}
    graph = replace(graph, views={**graph.views, **views})
    held = {tensor.name: aligned(bytes_of(tensor, graph.extents)) for tensor in temporaries}
    room, uses, needs = fitting.room.without(sum(held.values())), list[Use](), [0]
    alone = replace(options, sharded=None, comm=None, schedule=None)
    path = strategy_for(options.optimize, graph).path
    for number, (ops, results, partial) in enumerate(rounds):
        part = cut(graph, ops, results, fitting.twins)
        is_on_path = not path or any(len(factors_of(op.body)) == operand_count(path) for op in ops)
        own = replace(alone, optimize=alone.optimize if is_on_path else None, progress=alone.progress and not number)
        routine, _, needed_bytes = Fitting(part.graph, site._replace(options=own), room).nearest()
        uses += [Use(routine, part.sources), *(sum_over_ranks(tensor, graph, site) for tensor in partial)]
        needs.append(needed_bytes)
    series = Series(uses, held, lambda: "\n\nand then:\n\n".join(use.routine.explain() for use in uses))
    fitting.room.require(max(sum(held.values()) + max(needs), series.workspace_bytes))
    return series
