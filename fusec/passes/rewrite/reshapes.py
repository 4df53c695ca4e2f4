"""Undoes reshapes: an axis that is read as rows of some length becomes two axes, in all that is linked to it.

Any axis can be split, whatever its stride, so a reshape ends as a plain read. `merge_axes` later joins what it can.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fusec.ir.expr import Apply, Const, Expr, Var, transform, walk
from fusec.ir.graph import (
    Affine,
    Gather,
    Graph,
    Index,
    Inversion,
    Op,
    Position,
    Put,
    Read,
    Scatter,
    Tensor,
    accesses,
    indices_in,
    substitute,
)
from fusec.ir.graph.builder import GraphBuilder
from fusec.passes.rewrite.links import Links, Slot, spanning_index


def split_axes(graph: Graph) -> Graph:
    rounds = 0
    while candidates := [found for op in graph.ops for found in _candidates(op, graph)]:
        links = Links(graph)
        rows = _row_lengths(candidates, links, graph)
        after = _Splitter(graph, links, rows, f"split{rounds}").run() if rows else graph
        after = replace(after, ops=tuple(_without_divisions(op, after) for op in after.ops))
        if after.ops == graph.ops:
            break
        graph, rounds = after, rounds + 1
    return graph


def _divided(at: Affine, row: int, graph: Graph) -> tuple[Affine, Affine] | None:
    """`divmod(at, row)`, if both are affine."""
    rest = Affine(tuple(term for term in at.terms if term[1] % row), at.offset)
    first, last = (end // row for end in rest.span(graph.extents))
    whole = tuple((index, factor // row) for index, factor in at.terms if not factor % row)
    return (Affine(whole, first), rest + -first * row) if first == last else None


def division_of(node: Expr, graph: Graph) -> tuple[Affine, int] | None:
    """The dividend and the divisor, if `node` divides a subscript by a known number."""
    match node:
        case Apply("quotient" | "modulo", (Position(at), Var() as divisor)) if divisor in graph.numbers:
            return at, int(graph.numbers[divisor].real)
        case Apply("quotient" | "modulo", (Position(at), Const(int(number)))) if number > 0:
            return at, number
    return None


def _candidates(op: Op, graph: Graph) -> Iterator[tuple[Slot, int, int]]:
    """Slots, each with its extent and a length of rows that would make a subscript plainer."""
    for node in walk(op.body):
        if division := division_of(node, graph):
            at, divisor = division
            for index, factor in at.terms:
                yield (op.out.name, index), graph.extents[index.size], 0 if divisor % factor else divisor // abs(factor)
        elif isinstance(node, Read):
            for axis, (at, size) in enumerate(zip(node.subscripts, node.tensor.shape)):
                if len(at.terms) > 1:
                    yield (node.tensor.name, axis), graph.extents[size], max(abs(factor) for _, factor in at.terms)


def _row_lengths(candidates: Sequence[tuple[Slot, int, int]], links: Links, graph: Graph) -> dict[Slot, int]:
    """The length of rows for each root that is to be split. No access may straddle them, nor is a key split."""
    rows = {links.root(slot): row for slot, extent, row in candidates if 1 < row < extent and not extent % row}
    for access in (access for op in graph.ops for access in accesses(op.body)):
        for axis, (at, size) in enumerate(zip(access.subscripts, access.tensor.shape)):
            row = rows.get(root := links.root((access.tensor.name, axis)))
            if row and not (isinstance(at, Affine) and (spanning_index(at, size, graph) or _divided(at, row, graph))):
                del rows[root]
    for op in graph.ops:
        if isinstance(op.body, Inversion):
            rows.pop(links.root((op.body.keys.tensor.name, 0)), None)
        for place in op.body.places if isinstance(op.body, Scatter | Put) else ():
            for index in indices_in(place):
                rows.pop(links.root((op.out.name, index)), None)
    return rows


def _without_divisions(op: Op, graph: Graph) -> Op:
    def rule(node: Expr) -> Expr:
        if (division := division_of(node, graph)) and (parts := _divided(*division, graph)):
            quotient, remainder = parts
            return Position(remainder if isinstance(node, Apply) and node.operator == "modulo" else quotient)
        if isinstance(node, Gather):
            subscripts = [each.at for each in node.subscripts if isinstance(each, Position)]
            spans = zip((at.span(graph.extents) for at in subscripts), graph.shape(node.tensor))
            if len(subscripts) == len(node.subscripts) and all(0 <= low <= high < n for (low, high), n in spans):
                return Read(node.tensor, tuple(subscripts))
        return node

    return replace(op, body=transform(op.body, rule))


class _Splitter:
    def __init__(self, graph: Graph, links: Links, rows: Mapping[Slot, int], prefix: str) -> None:
        self._graph, self._builder, self._links, self._rows = graph, GraphBuilder.rewriting(graph, prefix), links, rows
        self._tensors: dict[str, Tensor] = {}

    def run(self) -> Graph:
        self._builder.ops = [self._op(op) for op in self._graph.ops]
        for tensor in self._graph.arrays:
            view = self._graph.views[tensor.name]
            pairs = zip(view.strides, self._rows_of(tensor))
            strides = [each for stride, row in pairs for each in ((stride * row, stride) if row else (stride,))]
            self._builder.views[tensor.name] = view._replace(strides=tuple(strides))
        return self._builder.finish(self._graph.outputs, self._tensor)

    def _rows_of(self, tensor: Tensor) -> list[int | None]:
        return [self._rows.get(self._links.root((tensor.name, axis))) for axis in range(len(tensor.shape))]

    def _tensor(self, old: Tensor) -> Tensor:
        if old.name not in self._tensors:
            pairs = zip(self._graph.shape(old), self._rows_of(old))
            shape = [each for extent, row in pairs for each in ((extent // row, row) if row else (extent,))]
            self._tensors[old.name] = old._replace(shape=tuple(map(self._builder.size, shape)))
        return self._tensors[old.name]

    def _op(self, op: Op) -> Op:
        halves: dict[Index, list[Index]] = {}
        joined: dict[Index, Affine] = {}
        for index in op.indices:
            if row := self._rows.get(self._links.root((op.out.name, index))):
                rows = self._graph.extents[index.size] // row
                outer, inner = halves[index] = [self._builder.index(rows), self._builder.index(row)]
                joined[index] = Affine.of(outer) * row + inner

        def subscripts(at: Affine, row: int | None) -> Sequence[Affine]:
            if not row:
                return [at]
            return _divided(at, row, self._graph) or [Affine.of(half) for half in halves[at.terms[0][0]]]

        def rule(node: Expr) -> Expr:
            if isinstance(node, Read):
                parts = map(subscripts, node.subscripts, self._rows_of(node.tensor))
                return Read(self._tensor(node.tensor), tuple([at for part in parts for at in part]))
            return Gather(self._tensor(node.tensor), node.subscripts) if isinstance(node, Gather) else node

        free, summed = (
            tuple([half for index in each for half in halves.get(index, [index])]) for each in (op.free, op.summed)
        )
        body = substitute(transform(op.body, rule), joined)
        return Op(self._tensor(op.out), free, body, summed, op.reducer, op.is_named)
