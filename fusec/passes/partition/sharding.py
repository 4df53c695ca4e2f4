"""Cuts a Graph whose arrays are one rank's shards along an index, at the first sums that all ranks must add up."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from fusec.errors import FusecValueError
from fusec.ir.graph import Graph, Op, Size, Tensor
from fusec.ir.graph.inversions import without_tables
from fusec.passes.partition.cutting import needed_later
from fusec.passes.partition.phases import obstacles, phases_of
from fusec.passes.rewrite.canonical import canonicalize, renamed_sizes
from fusec.passes.rewrite.simplify import live_ops


class Round(NamedTuple):
    """What each rank computes between two sets of allreduces."""

    ops: list[Op]
    results: list[Tensor]
    partial: list[Tensor]
    """The results that are added up over the ranks."""


def sharded_sizes(traced: Graph, label: str) -> tuple[Graph, set[Size]]:
    """The canonical graph, and its sizes that are linked to an index of this label."""
    graph = canonicalize(without_tables(traced))
    sizes = {new for old, new in renamed_sizes(traced, graph) if traced.labels.get(old) == label}
    if not sizes:
        known = ", ".join(sorted(set(traced.labels.values()))) or "none"
        raise FusecValueError(f"sharded={label!r} is no index of this chain; its einsums and statements have {known}")
    graph = replace(graph, ops=tuple(live_ops(graph.ops, graph)))
    reasons = [reason for size, reason in obstacles(graph).items() if size in sizes]
    if any(sum(index.size in sizes for index in op.indices) > 1 for op in graph.ops):
        reasons.append("one step takes its values in pairs")
    if reasons:
        raise FusecValueError(f"index {label} cannot be sharded: {reasons[0]}")
    return graph, sizes


def rounds_of(graph: Graph, sizes: Collection[Size]) -> list[Round]:
    rounds = []
    while graph.ops:
        phases = phases_of(graph, dict.fromkeys(sizes, "ranks"))
        ops = phases.before + phases.each
        results = needed_later(ops, phases.after, graph.outputs)
        rounds.append(Round(ops, results, [tensor for tensor in results if phases.summed.get(tensor)]))
        graph = replace(graph, ops=tuple(phases.after))
    return rounds
