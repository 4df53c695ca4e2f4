"""Cuts a network that has too many products to plan as a whole into steps, and says which get their own kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from fusec.ir.graph import Gather, Graph, Op, Scatter, Tensor, bytes_of, points_of
from fusec.ir.target import Target
from fusec.passes.facts import facts_of
from fusec.passes.partition.cutting import Part, cut, dense_view, needed_later
from fusec.passes.partition.offset_tables import Tabulation, is_plain_product, tabulation_of
from fusec.passes.rewrite.paths import FEWEST_IN_A_NETWORK
from fusec.passes.rewrite.scatters import invert_keys
from fusec.passes.roofline import unfused_us

_MOST_PRODUCTS = 32
_TINY_POINTS = 1 << 20
# A form of step gets its own kernels if it is among the few that take longest, or takes very long.
_MOST_FORMS, _WORTH_A_KERNEL_US, _ALWAYS_WORTH_US = 3, 50, 100_000


class Network(NamedTuple):
    whole: Graph
    """The whole graph, with a view of each tensor that passes between steps."""
    steps: list[Part | Tabulation]
    temporaries: list[Tensor]


def is_large(ordered: Graph) -> bool:
    points = [points_of(op, ordered.extents) for op in ordered.ops if op.summed and is_plain_product(op)]
    return len(points) > _MOST_PRODUCTS or sum(each < _TINY_POINTS for each in points) >= FEWEST_IN_A_NETWORK


def network_of(graph: Graph, target: Target) -> Network:
    """The steps of an ordered, canonical graph. An Op that is no plain product may fuse with the step before it."""
    graph = invert_keys(graph, target.device)
    views, facts, heavy = dict(graph.views), facts_of(graph, target), _heavy_ops(graph, target)
    whole = replace(graph, views=views)
    runs: list[list[Op] | Tabulation] = []
    for op in _with_late_expansions(graph):
        is_light = is_plain_product(op) and op.out not in heavy and op.out not in graph.outputs
        tabulation = tabulation_of(op, whole) if is_light else None
        if tabulation:
            runs.append(tabulation)
        elif runs and isinstance(run := runs[-1], list) and _may_join(op, run):
            run.append(op)
        else:
            runs.append([op])
        order = tabulation.order if tabulation else facts.memory(op.out).order
        views.setdefault(op.out.name, dense_view(op.out, order, graph.extents))

    steps: list[Part | Tabulation] = []
    made: list[Tensor] = []
    for run in runs:
        if isinstance(run, Tabulation):
            steps.append(run)
            made.append(run.op.out)
        else:
            own = {op.out for op in run}
            outputs = needed_later(run, [op for op in graph.ops if op.out not in own], graph.outputs)
            steps.append(cut(whole, run, outputs, {}))
            made += outputs
    return Network(whole, steps, [tensor for tensor in made if tensor not in graph.outputs])


def _may_join(op: Op, run: list[Op]) -> bool:
    """A step has one sum, and may then scatter that."""
    sums = [each for each in run if each.summed]
    if isinstance(op.body, Scatter) and len(sums) == 1:
        return not isinstance(sums[0].body, Scatter) and any(each.out in op.operands for each in run)
    return not (op.summed and sums)


def _with_late_expansions(graph: Graph) -> list[Op]:
    """The Ops, of which each that only pads or spreads a smaller tensor waits for its first reader, to fuse with it."""
    waiting: dict[Tensor, Op] = {}
    ops: list[Op] = []
    for op in graph.ops:
        ops += [waiting.pop(tensor) for tensor in op.operands if tensor in waiting]
        is_larger = bytes_of(op.out, graph.extents) > sum([bytes_of(each, graph.extents) for each in op.operands])
        if isinstance(op.body, Gather) and is_larger:
            waiting[op.out] = op
        else:
            ops.append(op)
    return [*ops, *waiting.values()]


def _heavy_ops(graph: Graph, target: Target) -> set[Tensor]:
    """The results of the products that take long enough to be worth kernels of their own."""
    times = {op: unfused_us(op, graph.extents, target) for op in graph.ops if is_plain_product(op)}
    forms = {op: _form(op, graph) for op, time in times.items() if time > _WORTH_A_KERNEL_US}
    totals: Counter[Hashable] = Counter()
    for op, form in forms.items():
        totals[form] += round(times[op])
    ranked = totals.most_common()
    chosen = {form for rank, (form, time) in enumerate(ranked) if rank < _MOST_FORMS or time > _ALWAYS_WORTH_US}
    return {op.out for op, form in forms.items() if form in chosen}


def _form(op: Op, graph: Graph) -> Sequence[Hashable]:
    """Steps that agree in this are likely to use the same kernel."""
    terms = [[at.index for at in each.subscripts] for each in op.reads]
    numbers = {index: number for number, index in enumerate(dict.fromkeys(chain(*terms, op.free)))}
    octaves = [graph.extents[index.size].bit_length() for index in numbers if index]
    return *(tuple(map(numbers.get, term)) for term in (*terms, op.free)), *octaves
