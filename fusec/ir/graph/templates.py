"""Spares new extents a transformation of Graphs, by running it once on stand-ins that note each question asked."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat
from math import inf
from typing import Any, Generic, NamedTuple, TypeVar

from fusec.ir.expr import Expr, walk
from fusec.ir.graph import Graph, Position, Read, View
from fusec.ir.graph.chains import interned
from fusec.support.caches import BoundedCache
from fusec.support.stand_ins import NeedsNumber, StandIn, Tape

_MOST_TEMPLATES = 32
# To make a template takes about four times as long as the transformation itself.
_CREDIT_FOR_A_HIT, _CREDIT_FOR_A_MISS = 1 / 4, 1 / 6

Remark = TypeVar("Remark")


class Transformed(NamedTuple, Generic[Remark]):
    graph: Graph
    remark: Remark
    """Whatever else the transformation has found. Its numbers are kept apart, in `numbers`."""
    numbers: Sequence[Any] = ()


Transformation = Callable[[Graph, bool], Transformed[Remark]]
"""A pure function of a graph. It is also told whether the graph's numbers are stand-ins."""


class _Template(NamedTuple, Generic[Remark]):
    graph: Graph
    remark: Remark
    tape: Tape
    places: list[int]
    """Those of the result's numbers among the tape's values."""

    def filled(self, given: list[Any]) -> Transformed[Remark] | None:
        if (values := self.tape.replayed(given)) is None:
            return None
        rest = map(values.__getitem__, self.places)
        return Transformed(_with_numbers(self.graph, rest), self.remark, [*rest])


@dataclass
class _Structure(Generic[Remark]):
    """The graphs that differ only in their extents, strides and numbers."""

    templates: list[_Template[Remark]] = field(default_factory=list)
    credit: float = 1
    """How many more templates are worth making. It is -inf if the transformation needs the very numbers."""


class Templates(Generic[Remark]):
    """A structure gets a template when it is met a second time, and more as long as those are of use."""

    def __init__(self) -> None:
        self.structures: BoundedCache[Hashable, _Structure[Remark]] = BoundedCache(1024)

    def apply(self, transform: Transformation[Remark], graph: Graph, *settings: Hashable) -> Transformed[Remark]:
        """The `settings` are all that the transformation depends on, besides the graph."""
        views = [(name, len(view.strides), *view[1:]) for name, view in graph.views.items()]
        key = graph.inputs, graph.ops, graph.outputs, *graph.extents, *graph.numbers, *views, *settings
        if not (structure := self.structures.get(key)):
            self.structures.remember(key, _Structure())
            return transform(graph, False)
        given = _numbers_of(graph)
        for template in structure.templates:
            if result := template.filled(given):
                structure.credit += _CREDIT_FOR_A_HIT
                return result
        if structure.credit < 1:
            structure.credit += _CREDIT_FOR_A_MISS
            return transform(graph, False)
        try:
            template = _template(transform, graph)
        except NeedsNumber:
            structure.credit = -inf
            return transform(graph, False)
        structure.credit -= 1
        structure.templates = [template, *structure.templates[: _MOST_TEMPLATES - 1]]
        return template.filled(given) or transform(graph, False)


def _template(transform: Transformation[Remark], graph: Graph) -> _Template[Remark]:
    values = _numbers_of(graph)
    tape = Tape(values)
    stand_ins = [StandIn(value, place, tape) for place, value in enumerate(values)]
    result, remark, numbers = transform(_with_numbers(graph, iter(stand_ins)), True)
    if any(isinstance(each, StandIn) for op in result.ops for node in walk(op.body) for each in _numbers_in(node)):
        raise NeedsNumber
    places = [tape.place_of(each) for each in (*_numbers_of(result), *numbers)]
    like = interned(_with_numbers(result, repeat(0)))
    return _Template(like, remark, tape, places)


def _numbers_in(node: Expr) -> Iterator[Any]:
    """The numbers in a node's subscripts, which are part of a graph's structure."""
    for at in node.subscripts if isinstance(node, Read) else [node.at] if isinstance(node, Position) else ():
        yield at.offset
        yield from (factor for _, factor in at.terms)


def _numbers_of(graph: Graph) -> list[Any]:
    strides = [stride for view in graph.views.values() for stride in view.strides]
    return [*graph.extents.values(), *graph.numbers.values(), *strides]


def _with_numbers(graph: Graph, rest: Iterator[Any]) -> Graph:
    extents, numbers = dict(zip(graph.extents, rest)), dict(zip(graph.numbers, rest))
    views = {name: View((*islice(rest, len(view.strides)),), *view[1:]) for name, view in graph.views.items()}
    return Graph(graph.inputs, graph.ops, graph.outputs, extents, numbers, views, graph.slow_sizes, graph.labels)
