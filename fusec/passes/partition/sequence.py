"""Puts a Graph's steps in an order in which few temporaries are alive at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from fusec.ir.graph import Derivation, Gather, Graph, Op, Tensor, bytes_of
from fusec.passes.liveness import Life, peak_bytes
from fusec.passes.partition.cutting import results_of

Step = Sequence[Op]
"""Ops that stay together."""

# The written order keeps sibling steps side by side, so another must be clearly better.
_CLEARLY_LESS = 0.9


def sequenced(graph: Graph) -> Graph:
    steps = with_least_memory([[op] for op in _with_late_expansions(graph)], graph)
    ops = tuple([op for (op,) in steps])
    return graph if ops == graph.ops else replace(graph, ops=ops, provenance=Derivation(graph))


def with_least_memory(steps: Sequence[Step], graph: Graph) -> Sequence[Step]:
    """The steps as they are, or depth first if that takes less memory. Each must follow those that it reads."""
    sizes = _passed_bytes(steps, graph)
    other = _depth_first(steps, sizes)
    return other if _peak(other, sizes) < _CLEARLY_LESS * _peak(steps, sizes) else steps


def _passed_bytes(steps: Sequence[Step], graph: Graph) -> Counter[Tensor]:
    """The size of each temporary that one step passes to another."""
    passed = [each for results in results_of(steps, ()) for each in results if each not in graph.outputs]
    return Counter({each: bytes_of(each, graph.extents) for each in passed})


def _makers(steps: Sequence[Step]) -> dict[Tensor, int]:
    return {op.out: at for at, step in enumerate(steps) for op in step}


def _depth_first(steps: Sequence[Step], sizes: Counter[Tensor]) -> list[Step]:
    """Of a step's operands, that one comes first whose making takes most memory beyond its own.

    For a tree, no order that finishes one branch before the next is better (Liu, 1986).
    """
    makers, held = _makers(steps), [sum([sizes[op.out] for op in step]) for step in steps]
    peaks: list[int] = []
    sources: list[list[int]] = []
    for at, step in enumerate(steps):
        own = {makers.get(each, at) for op in step for each in op.operands} - {at}
        sources.append(sorted(own, key=lambda each: (held[each] - peaks[each], each)))
        before = list(accumulate([held[each] for each in sources[at]], initial=0))
        peaks.append(max([before[-1] + held[at], *(done + peaks[each] for done, each in zip(before, sources[at]))]))
    read = {each for own in sources for each in own}
    pending = [at for at in reversed(range(len(steps))) if at not in read]
    done: dict[int, Step] = {}
    while pending:  # a chain can be too long for recursion
        if missing := [each for each in sources[pending[-1]] if each not in done]:
            pending += missing[::-1]
        else:
            done.setdefault(at := pending.pop(), steps[at])
    return list(done.values())


def _peak(steps: Sequence[Step], sizes: Counter[Tensor]) -> int:
    last = {each: at for at, step in enumerate(steps) for op in step for each in op.operands}
    return peak_bytes([Life(each.name, sizes[each], at, last.get(each, at)) for each, at in _makers(steps).items()])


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
