"""Goes over the slices several times, so that a piece which is needed again after a finished sum need not be kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import groupby

from fusec.ir.graph import Graph, Tensor, bytes_of
from fusec.ir.graph.updates import needed_ops
from fusec.passes.partition.cutting import Part, cut, dense_view, needed_later, results_of
from fusec.passes.partition.phases import Phases


def in_passes(graph: Graph, phases_of: Callable[[Graph], Phases]) -> list[Phases]:
    """The phases of each pass. Only the last has Ops `after` its loop, and those read no pieces."""
    passes, phases = list[Phases](), phases_of(graph)
    while True:
        pieces = [op for op in phases.each if not phases.summed[op.out] and op.out not in graph.outputs]
        if not (again := needed_ops(pieces, needed_later(pieces, phases.after, ()))):
            return [*passes, phases]
        later = (*again, *phases.after)
        following = phases_of(replace(graph, ops=later))
        if len(following.after) == len(phases.after):  # they wait for a late input, so the pieces must be kept
            return [phases_of(graph)]
        read = {each for op in later for each in op.operands}.difference(op.out for op in later)
        kept = [op.out for op in phases.before + phases.each if op.out in read]
        each = needed_ops(phases.each, [*kept, *graph.outputs])
        passes.append(Phases(phases.before, each, [], phases.summed, kept))
        phases = following


def repeated_sums(passes: Sequence[Phases]) -> set[str]:
    """The names of the sums that more than one pass takes."""
    counts = Counter([op.out.name for phases in passes for op in phases.each if op.summed])
    return {name for name, count in counts.items() if count > 1}


def with_sums_apart(graph: Graph, sums: Collection[str]) -> tuple[list[Part], dict[str, int]]:
    """Parts in which each of these sums is alone, and the bytes of the temporaries between them.

    Such a sum is the same part in each pass. So it has the same kernels, which round alike, and has one value.
    """
    groups = [list(ops) for _, ops in groupby(graph.ops, lambda op: op.out.name in sums and op.out.name)]
    results = results_of(groups, graph.outputs)
    passed: list[Tensor] = [each for own in results for each in own if each not in graph.outputs]
    views = {each.name: dense_view(each, range(len(each.shape))[::-1], graph.extents) for each in passed}
    whole = replace(graph, views={**graph.views, **views})
    parts = [cut(whole, ops, own, {}) for ops, own in zip(groups, results)]
    return parts, {each.name: bytes_of(each, graph.extents) for each in passed}
