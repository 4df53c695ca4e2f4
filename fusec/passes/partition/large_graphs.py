"""Cuts a graph that is too large to plan as a whole into regions, and light steps that go through tables of offsets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusec.ir.graph import Derivation, Graph, Op, Tensor, indices_in, read, with_tensors
from fusec.ir.target import Target
from fusec.passes.partition.axis_orders import AxisOrders
from fusec.passes.partition.cutting import Part, cut, dense_view, results_of
from fusec.passes.partition.light_steps import is_tiny, light_products
from fusec.passes.partition.offset_tables import Tabulation, is_plain_product, tabulated_copy, tabulation_of
from fusec.passes.partition.regions import Regions, is_wide, load_of
from fusec.passes.rewrite.paths import FEWEST_IN_A_NETWORK, MOST_SUMS_AS_A_WHOLE
from fusec.passes.rewrite.scatters import invert_keys

_MOST_PRODUCTS = 32


class Pieces(NamedTuple):
    whole: Graph
    """The whole graph, with a view of each tensor that passes between steps."""
    steps: list[Part | Tabulation]
    temporaries: list[Tensor]


def is_large(ordered: Graph) -> bool:
    """Whether it has too many sums or products to plan as a whole, or many products that are tiny or wide."""
    products = [op for op in ordered.ops if op.summed and is_plain_product(op)]
    tiny, wide = [op for op in products if is_tiny(op, ordered)], [op for op in products if is_wide(op)]
    is_long = len(products) > _MOST_PRODUCTS or sum([bool(op.summed) for op in ordered.ops]) > MOST_SUMS_AS_A_WHOLE
    return is_long or max(len(tiny), sum(map(load_of, wide))) >= FEWEST_IN_A_NETWORK


def pieces_of(graph: Graph, target: Target) -> Pieces:
    """The steps of an ordered, canonical graph."""
    whole, tabulations = _with_tabulations(invert_keys(graph, target.device), target)
    groups = _in_regions(whole, tabulations)
    results = results_of(groups, whole.outputs)
    steps = [tabulations.get(ops[0].out) or cut(whole, ops, own, {}) for ops, own in zip(groups, results)]
    return Pieces(whole, steps, [each for own in results for each in own if each not in whole.outputs])


def _with_tabulations(graph: Graph, target: Target) -> tuple[Graph, dict[Tensor, Tabulation]]:
    """Gives each tensor a view. A wide step reads a light one's result through a copy, in which its indices merge."""
    views, orders, light = dict(graph.views), AxisOrders(graph, target), light_products(graph, target)
    whole, ops = replace(graph, views=views), list[Op]()
    tabulations: dict[Tensor, Tabulation] = {}

    def add(op: Op, tabulation: Tabulation | None) -> None:
        ops.append(op)
        if tabulation:
            tabulations[op.out] = tabulation
        order = tabulation.order if tabulation else orders.of(op.out)
        views.setdefault(op.out.name, dense_view(op.out, order, graph.extents))

    for op in graph.ops:
        tabulation = tabulation_of(op, whole) if op.out in light else None
        for access in op.reads if not tabulation and is_plain_product(op) and is_wide(op) else ():
            tensor, free = access.tensor, tuple(indices_in(access))
            is_misplaced = tensor in tabulations and tabulations[tensor].order != orders.of(tensor)
            if is_misplaced and access == read(tensor, *free) and tuple([each.size for each in free]) == tensor.shape:
                copy = Op(tensor._replace(name=f"{tensor.name}_{len(ops)}"), free, access, is_named=False)
                if copying := tabulated_copy(copy, orders.of(tensor), whole):
                    add(copy, copying)
                    op = replace(op, body=with_tensors(op.body, {tensor: copy.out}))
        add(op, tabulation)
    return replace(whole, ops=tuple(ops), provenance=Derivation(graph)), tabulations


def _in_regions(graph: Graph, tabulations: dict[Tensor, Tabulation]) -> list[Sequence[Op]]:
    """Each light step is a group of its own. It ends a run of other Ops only if it depends on that run."""
    regions, places = Regions(graph), {op.out: place for place, op in enumerate(graph.ops)}
    groups: list[Sequence[Op]] = []
    run: dict[Tensor, Op] = {}
    light: list[Op] = []

    def end_run() -> None:
        for region in regions.of(list(run.values())):
            while light and places[light[0].out] < places[region[-1].out]:
                groups.append([light.pop(0)])
            groups.append(region)
        groups.extend([op] for op in light)
        run.clear()
        light.clear()

    for op in graph.ops:
        if op.out not in tabulations:
            run[op.out] = op
            continue
        if not run.keys().isdisjoint(op.operands):
            end_run()
        light.append(op)
    end_run()
    return groups
