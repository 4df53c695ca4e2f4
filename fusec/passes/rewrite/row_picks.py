"""Lets the pick of one element from each long row share a pass with the row's other sums, as in a cross-entropy.

A pick is a Gather along one axis, or a sum of which a comparison leaves one term. It moves inwards through elementwise
steps, so that it waits for no sum over its row. Of a sum's result it becomes a masked maximum, which gives the
element's own bits without that result being stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, apply, cast, identity, transform
from fusec.ir.graph import (
    Affine,
    Gather,
    Graph,
    Index,
    Op,
    Position,
    Put,
    Read,
    Scatter,
    Tensor,
    accesses,
    indices_in,
    position,
    read,
    reindexed,
)
from fusec.ir.graph.builder import GraphBuilder
from fusec.passes.rewrite.simplify import simplify

# A shorter row fits in one tile.
_SHORTEST_ROW = 65
_MOST_READS = 64


class _Pick(NamedTuple):
    """`value` where the index `along` is at the key, or 0 if it never is."""

    value: Expr
    along: Index
    key: Expr


def share_passes_of_picks(graph: Graph) -> Graph:
    if sum([bool(op.summed) for op in graph.ops]) < 2:
        return graph
    picker = _Picker(graph)
    for op in graph.ops:
        picker.builder.ops.append(op if isinstance(op.body, Scatter | Put) else picker.rewritten(op))
    return simplify(picker.builder.finish(graph.outputs)) if picker.has_moved else graph


class _Picker:
    def __init__(self, graph: Graph) -> None:
        self.builder, self.has_moved = GraphBuilder.rewriting(graph, "picks"), False
        self._graph, self._definitions = graph, {op.out: op for op in graph.ops}
        self._picked: dict[_Pick, Expr] = {}

    def rewritten(self, op: Op) -> Op:
        if (pick := self._masked_sum(op)) and self._is_short(pick) and self._waits(pick):
            # A sum starts from +0, which a term of -0 leaves as it is.
            body = apply("add", Const(0, op.out.dtype), self._moved(pick))
            return replace(op, body=body, summed=tuple([index for index in op.summed if index != pick.along]))
        gathers = [each for each in accesses(op.body) if isinstance(each, Gather) and each.tensor in self._definitions]
        picks: dict[Expr, _Pick] = {each: pick for each in gathers if (pick := self._gathered(each))}
        values = {
            each: self._moved(pick) for each, pick in picks.items() if self._is_short(pick) and self._shares(pick)
        }
        return replace(op, body=transform(op.body, lambda node: values.get(node, node))) if values else op

    def _masked_sum(self, op: Op) -> _Pick | None:
        match _opened(op.body, self._definitions) if op.summed and op.reducer == "add" else None:
            case Apply("select", (test, value, Const(0))) if value.dtype.kind == "f":
                match _opened(test, self._definitions):
                    case Apply("equal", sides):
                        for key, place in (sides, sides[::-1]):
                            at = _opened(place, self._definitions)
                            along = at.at.index if isinstance(at, Position) else None
                            if along in op.summed and along and along not in indices_in(key):
                                return _Pick(value, along, key) if self._is_long(along.size) else None
        return None

    def _gathered(self, gather: Gather) -> _Pick | None:
        """The pick, if all subscripts but one are affine and within bounds, and each row has one key."""
        shape, extents = gather.tensor.shape, self._graph.extents
        computed = [axis for axis, at in enumerate(gather.subscripts) if not isinstance(at, Position)]
        if len(computed) != 1 or gather.dtype.kind != "f" or not self._is_long(shape[computed[0]]):
            return None
        key, along = gather.subscripts[computed[0]], Index(f"picks_along_{shape[computed[0]]}", shape[computed[0]])
        subscripts = [at.at if isinstance(at, Position) else Affine.of(along) for at in gather.subscripts]
        spans = [at.span(extents) for at in subscripts]
        is_inside = all(least >= 0 and greatest < extents[size] for (least, greatest), size in zip(spans, shape))
        row = Read(gather.tensor, tuple(subscripts))
        return _Pick(row, along, key) if is_inside and set(indices_in(key)) <= set(indices_in(row)) else None

    def _is_long(self, size: str) -> bool:
        return self._graph.extents[size] >= _SHORTEST_ROW

    def _reached(self, value: Expr, along: Index) -> Iterator[Read | Gather]:
        """All that a value reads, also through the elementwise steps that vary along an index."""
        for each in accesses(value):
            yield each
            if along in indices_in(each) and (inner := _step_of(each, self._definitions)):
                yield from self._reached(inner, along)

    def _is_short(self, pick: _Pick) -> bool:
        return not any(islice(self._reached(pick.value, pick.along), _MOST_READS, None))

    def _waits(self, pick: _Pick) -> bool:
        """Whether it needs a computed value of its whole row."""
        reads = self._reached(pick.value, pick.along)
        return any(each.tensor in self._definitions and pick.along not in indices_in(each) for each in reads)

    def _shares(self, pick: _Pick) -> bool:
        """Whether it comes from a sum's result, of which another sum takes rows that are as long."""
        sources = {each.tensor for each in self._reached(pick.value, pick.along) if self._is_source(each, pick.along)}
        if not sources or not sources.isdisjoint(self._graph.outputs):
            return False
        extents = self._graph.extents
        return any(
            each.tensor in sources and index in indices_in(each) and extents[index.size] == extents[pick.along.size]
            for op in self._graph.ops
            for index in op.summed
            for each in islice(self._reached(op.body, index), _MOST_READS)
        )

    def _is_source(self, node: Expr, along: Index) -> bool:
        """Whether it reads a row of a sum's result."""
        op = _definition(node, self._definitions)
        return bool(op and op.summed) and node.dtype.kind == "f" and along in indices_in(node)

    def _moved(self, pick: _Pick) -> Expr:
        self.has_moved = True
        length = self.builder.number(self._graph.extents[pick.along.size], DType.INT64)
        is_inside = apply("multiply", apply("less", Const(-1, DType.INT64), pick.key), apply("less", pick.key, length))
        value, dtype = self._at_key(pick), pick.value.dtype.arithmetic
        return cast(apply("select", is_inside, cast(value, dtype), Const(0, dtype)), value.dtype)

    def _at_key(self, pick: _Pick) -> Expr:
        """The value at a key that is within bounds."""
        _, along, key = pick

        def rule(node: Expr) -> Expr:
            if not isinstance(node, Read) or along not in indices_in(node):
                return node
            if (own := _Pick(node, along, key)) not in self._picked:
                free = [index for index in dict.fromkeys([*indices_in(node), *indices_in(key)]) if index != along]
                if self._is_source(node, along):
                    term = apply("select", apply("equal", key, position(along)), node, identity("maximum", node.dtype))
                    self._picked[own] = read(self.builder.define(free, term, [along], "maximum"), *free)
                elif step := _step_of(node, self._definitions):
                    self._picked[own] = self.builder.element(free, self._at_key(_Pick(step, along, key)))
            return self._picked.get(own, node)

        return reindexed(transform(pick.value, rule), {along: key})


def _definition(value: Expr, definitions: Mapping[Tensor, Op]) -> Op | None:
    op = definitions.get(value.tensor) if isinstance(value, Read) else None
    return None if op and isinstance(op.body, Scatter | Put) else op


def _step_of(value: Expr, definitions: Mapping[Tensor, Op]) -> Expr | None:
    """If it reads the result of an elementwise step: that step's body there."""
    op = _definition(value, definitions)
    return op.element(value.subscripts) if op and not op.summed and isinstance(value, Read) else None


def _opened(value: Expr, definitions: Mapping[Tensor, Op]) -> Expr:
    return _step_of(value, definitions) or value
