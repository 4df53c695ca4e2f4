"""Proposes variants of a chain, since the fewest flops and no copies are not always the fastest once fused."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations
from math import inf, prod
from typing import NamedTuple

from fusec.ir.graph import Graph, bytes_of, points_of
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.rewrite.paths import Einsum, Path, Variant
from fusec.passes.rewrite.repacking import arrays_to_repack
from fusec.passes.roofline import floor_cycles, peak_rate

# A plan must take so many times its floor for other paths to be planned, and for the repacked chain.
_FAR, _FAR_ENOUGH_TO_COPY = 1.15, 1.5
# Planning takes longer with each Op, so more must be at stake.
_WORTH_AN_OP_US = 4
_MOST_PLANNED = _MOST_PRODUCTS = 2
_LIGHT = 1 / 5


class _OtherPath(NamedTuple):
    stepwise_us: float
    """What the path adds to the time, if each step were at its own floor."""
    arithmetic_us: float
    """The least time that the path's arithmetic takes."""
    variant: Variant


class _Step(NamedTuple):
    operands: frozenset[int]
    """The einsum's inputs that the step's result is made of."""
    products: int
    elements: int


def worth_planning(
    graph: Graph, taken: Mapping[Einsum, Path], microseconds: float, facts: Facts, target: Target
) -> list[Variant]:
    """The few variants that might beat a plain plan of so many `microseconds`.

    There are none if that plan is near its floor. Where arithmetic is the limit, the cheapest path is the best.
    """
    floor = _floor_us(facts, target) if facts.ops else inf
    if microseconds < max(_FAR * floor, floor + _WORTH_AN_OP_US * len(facts.ops)):
        return []
    # Another path for one product changes little of a long chain, and all of that is planned again.
    others = _other_paths(taken, facts, target) if len(taken) <= _MOST_PRODUCTS else []
    hopeful = [each for each in others if each.arithmetic_us < microseconds / 2]
    paths = [each for each in hopeful[:_MOST_PLANNED] if each.stepwise_us < microseconds]
    # The steps' own memory traffic vanishes if they fuse, so the path with the least arithmetic is planned too.
    light = [each for each in hopeful if each not in paths and each.arithmetic_us < _LIGHT * microseconds]
    paths += sorted(light, key=lambda each: each.arithmetic_us)[:1]
    repacked = _repacked(graph, target) if microseconds > _FAR_ENOUGH_TO_COPY * floor else []
    return [each.variant for each in paths] + repacked


def all_variants(graph: Graph, taken: Mapping[Einsum, Path], facts: Facts, target: Target) -> list[Variant]:
    """All variants but the plain one, the most promising first."""
    return _repacked(graph, target) + [each.variant for each in _other_paths(taken, facts, target)]


def _repacked(graph: Graph, target: Target) -> list[Variant]:
    """Only a GPU gains by repacking, since a CPU's vectors can run along a batch index."""
    return [Variant(is_repacked=True)] if target.aligns_vectors and arrays_to_repack(graph) else []


def _floor_us(facts: Facts, target: Target) -> float:
    extents = facts.likely_extents
    points = sum(points_of(op, extents) for op in facts.ops if op.summed)
    moved = sum(bytes_of(tensor, extents) for tensor, _ in facts.arrays)
    return floor_cycles(points, moved, _rate(facts, target), target) / target.cycles_per_us


def _other_paths(taken: Mapping[Einsum, Path], facts: Facts, target: Target) -> list[_OtherPath]:
    """The variants that change the path of one product, the most promising first."""
    if not taken:
        return []
    rate, itemsize = _rate(facts, target), max(tensor.dtype.itemsize for tensor, _ in facts.arrays)

    def microseconds(steps: list[_Step]) -> tuple[float, float]:
        stepwise = sum(floor_cycles(step.products, step.elements * itemsize, rate, target) for step in steps)
        return stepwise / target.cycles_per_us, sum(step.products for step in steps) / rate / target.cycles_per_us

    found = []
    for einsum, path in taken.items():
        own = _steps(einsum, path)
        seen, own_us = {frozenset(own)}, microseconds(own)[0]
        for other in _paths(len(einsum.inputs)):
            if (tree := frozenset(steps := _steps(einsum, other))) not in seen:
                seen.add(tree)
                stepwise, arithmetic = microseconds(steps)
                found.append(_OtherPath(stepwise - own_us, arithmetic, Variant(((einsum.name, other),))))
    return sorted(found)


def _rate(facts: Facts, target: Target) -> float:
    return peak_rate({tensor.dtype for tensor, _ in facts.arrays}, target)


def _paths(operands: int) -> Iterator[Path]:
    if operands < 2:
        yield ()
    for pair in combinations(range(operands), 2):
        yield from ((pair, *rest) for rest in _paths(operands - 1))


def _steps(einsum: Einsum, path: Path) -> list[_Step]:
    terms = [(frozenset([place]), labels) for place, labels in enumerate(einsum.inputs)]
    steps = []
    for positions in path:
        origins, labels = zip(*[terms.pop(place) for place in sorted(positions, reverse=True)])
        involved = frozenset[int]().union(*labels)
        kept = involved & einsum.output.union(*(labels for _, labels in terms))
        terms.append((frozenset[int]().union(*origins), kept))
        products, *elements = (prod([einsum.sizes[label] for label in each]) for each in (involved, kept, *labels))
        steps.append(_Step(terms[-1][0], products, sum(elements)))
    return steps
