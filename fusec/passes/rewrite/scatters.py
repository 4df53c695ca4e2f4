"""Makes ordinary Ops of a Scatter: as a rule, sums over each row's terms, which an Inversion lists."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast, identity, product
from fusec.ir.graph import (
    Affine,
    Derivation,
    Gather,
    Graph,
    Index,
    Inversion,
    Op,
    Position,
    Read,
    Scatter,
    Size,
    Tensor,
    accesses,
    indices_in,
    position,
    read,
    reindexed,
    substitute,
    usual_size,
)
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.inversions import TableShape, key_indices, with_table
from fusec.passes.rewrite.puts import NOWHERE, overwrite

# With so few rows, or so little work, comparing each key with each place is quicker than an inversion.
_FEW_ROWS, _FEW_COMPARISONS = 4, {"cpu": 1 << 14, "cuda": 1 << 24}
# One core adds up terms of so few elements in less time than it would take to invert their keys.
_NARROW_ROW = 16
# A divisor up to this is compiled in, as an extent of that size is.
_LARGEST_CONSTANT = 32
# Pieces are seldom there at all, but their kernel should not be planned for nothing.
_SHORTEST_USUAL_PIECE = 8


def lower_scatters(graph: Graph, device: str) -> Graph:
    """The graph is canonical, and its new names also depend on its structure alone."""
    if not any(isinstance(op.body, Scatter) for op in graph.ops):
        return graph
    return _Lowerer(graph, device, "scatter").run()


def lower_complex_products(graph: Graph, device: str) -> Graph:
    """No real reducer multiplies complex numbers, so such Scatters are lowered while the numbers are still whole."""
    if not any(map(_is_complex_product, graph.ops)):
        return graph
    return _Lowerer(graph, device, "product").with_product_trees()


def _is_complex_product(op: Op) -> bool:
    return isinstance(op.body, Scatter) and op.reducer == "multiply" and op.out.dtype.kind == "c"


def invert_keys(graph: Graph, device: str) -> Graph:
    """Makes the Inversions ahead of the rest, so that Scatters still share them after the graph is cut into parts."""
    if not any(isinstance(op.body, Scatter) for op in graph.ops):
        return graph
    return _Lowerer(graph, device, "inverted").with_inversions()


class _Terms(NamedTuple):
    """A Scatter's terms, numbered by their `indices` in C order, and the table that lists them by row."""

    op: Op
    value: Expr
    indices: list[Index]
    table: Tensor
    shape: TableShape


class _Lowerer:
    def __init__(self, graph: Graph, device: str, prefix: str) -> None:
        self._device = device
        self._graph, self._builder = graph, GraphBuilder.rewriting(graph, prefix)
        self._tables: list[tuple[object, Tensor]] = []
        self._slow_sizes: set[Size] = set(graph.slow_sizes)
        self._summed_in_two_places: set[Tensor] = set()

    def run(self) -> Graph:
        for op in self._graph.ops:
            self._builder.ops.append(self._scatter(op, op.body) if isinstance(op.body, Scatter) else op)
        ops = [replace(op, is_named=False) if op.out in self._summed_in_two_places else op for op in self._builder.ops]
        return replace(
            self._builder.finish(self._graph.outputs), ops=tuple(ops), slow_sizes=frozenset(self._slow_sizes)
        )

    def with_inversions(self) -> Graph:
        for op in self._graph.ops:
            if (
                isinstance(scatter := op.body, Scatter)
                and set(key_indices(op)) == set(op.summed)
                and self._inverts(op, scatter)
            ):
                terms = self._terms(op, scatter, [*scatter.keys], [*scatter.places])
                op = with_table(op, terms.table, terms.indices, self._graph)
            self._builder.ops.append(op)
        provenance = self._graph.provenance and Derivation(self._graph)
        return replace(self._builder.finish(self._graph.outputs), provenance=provenance)

    def with_product_trees(self) -> Graph:
        for op in self._graph.ops:
            if isinstance(scatter := op.body, Scatter) and _is_complex_product(op):
                is_small = self._is_small(op, scatter)
                op = replace(op, body=scatter.written_out(op.reducer)) if is_small else self._by_tree(op, scatter)
            self._builder.ops.append(op)
        return self._builder.finish(self._graph.outputs)

    def _inverts(self, op: Op, scatter: Scatter) -> bool:
        return not (self._is_small(op, scatter) or self._is_for_one_core(op, scatter))

    def _is_small(self, op: Op, scatter: Scatter) -> bool:
        rows = prod(map(self._extent, scatter.places))
        return rows <= _FEW_ROWS or self._builder.volume(op.indices) <= _FEW_COMPARISONS[self._device]

    def _is_for_one_core(self, op: Op, scatter: Scatter) -> bool:
        row = [index for index in op.free if position(index) not in scatter.places and index not in key_indices(op)]
        return self._device == "cpu" and self._builder.volume(row) <= _NARROW_ROW

    def _number(self, value: int) -> Expr:
        return self._builder.number(value, DType.INT64)

    def _extent(self, place: Expr) -> int:
        return self._builder.volume(indices_in(place))

    def _scatter(self, op: Op, scatter: Scatter) -> Op:
        """A row is the sum of its head, and of the sums of its pieces."""
        builder = self._builder
        if self._is_small(op, scatter):
            return replace(op, body=scatter.written_out(op.reducer))
        if self._is_for_one_core(op, scatter):
            empty = builder.define(op.free, identity(op.reducer, op.out.dtype))
            return overwrite(op, scatter.value, scatter.keys, scatter.places, empty, op.reducer)
        terms, kept, start, end = self._rows(op, scatter)
        shape = terms.shape
        if kept and len(terms.indices) == 1:
            self._slow_sizes.add(terms.indices[0].size)
        if isinstance(scatter.value, Const) and op.reducer == "add" and op.out.dtype.kind in "biu":
            count = cast(apply("subtract", end, start), op.out.dtype)  # as a bool, whether the row has any term
            return Op(op.out, op.free, apply("multiply", count, scatter.value))
        longest = shape.piece_length if shape.pieces else shape.terms
        usual = _usual(shape.terms, shape.rows, longest)
        head = self._sum_of_terms(terms, op.free, start, apply("subtract", end, start), longest, usual)
        if not shape.pieces:
            return replace(op, body=head[0], summed=head[1])
        parts = builder.define(op.free, *head, op.reducer), self._tail(terms, kept, start, end)
        self._share_producers(terms)
        return Op(op.out, op.free, apply(op.reducer, *[read(each, *op.free) for each in parts]))

    def _by_tree(self, op: Op, scatter: Scatter) -> Op:
        """Neighbours in the table's order are multiplied, level by level. A row needs at most two nodes of a level."""
        builder, (terms, kept, start, end) = self._builder, self._rows(op, scatter)
        one, order_at = Const(1, DType.INT64), self._number(terms.shape.order_at)
        node = builder.index(terms.shape.terms)
        level = builder.define([node, *kept], self._term_at(terms, kept, apply("add", order_at, position(node))))
        start, end = (apply("subtract", each, order_at) for each in (start, end))
        total: Expr = identity(op.reducer, op.out.dtype)
        for height in range(terms.shape.terms.bit_length()):
            # The nodes from `first` up to `past` lie within the row. Those without a sibling there have no parent.
            first = apply("right_shift", apply("add", start, self._number(2**height - 1)), self._number(height))
            past = apply("right_shift", end, self._number(height))
            for bound, at in (first, first), (past, apply("subtract", past, one)):
                is_odd = apply("equal", apply("bitwise_and", bound, one), one)
                grown = apply(op.reducer, total, Gather(level, (at, *map(position, kept))))
                is_taken = product([is_odd, apply("less", first, past)])
                total = builder.element(op.free, apply("select", is_taken, grown, total))
            node = builder.index(max(terms.shape.terms >> height + 1, 2))  # no extent may be 1
            pair = [Gather(level, (Position(Affine.of(node) * 2 + side), *map(position, kept))) for side in (0, 1)]
            level = builder.define([node, *kept], apply(op.reducer, *pair))
        return Op(op.out, op.free, total)

    def _rows(self, op: Op, scatter: Scatter) -> tuple[_Terms, list[Index], Expr, Expr]:
        """The terms, the indices within a row, and where the table's list of a row's terms starts and ends."""
        # A kept index on which the keys depend is both a place and its own key.
        batch = [position(index) for index in key_indices(op) if index in op.free]
        terms = self._terms(op, scatter, [*scatter.keys, *batch], places := [*scatter.places, *batch])
        bounds: list[Expr]
        if len(places) == 1 and isinstance(place := places[0], Position):
            bounds = [read(terms.table, place.at + step) for step in (0, 1)]
        else:
            row = self._flat(places, [*map(self._extent, places)])
            bounds = [Gather(terms.table, (each,)) for each in (row, apply("add", row, Const(1, DType.INT64)))]
        start, end = (cast(each, DType.INT64) for each in bounds)
        return terms, [index for index in op.free if position(index) not in places], start, end

    def _terms(self, op: Op, scatter: Scatter, keys: list[Expr], places: list[Expr]) -> _Terms:
        extents = [*map(self._extent, places)]
        match scatter.inverse:
            case Read(table), Position(serial):
                indices = [index for index, _ in sorted(serial.terms, key=lambda term: -term[1])]
            case _:
                indices = list(dict.fromkeys([*key_indices(op), *op.summed]))
                table = self._inversion(keys, extents, indices)
        return _Terms(op, scatter.value, indices, table, TableShape.of(prod(extents), self._builder.volume(indices)))

    def _inversion(self, keys: list[Expr], extents: list[int], indices: list[Index]) -> Tensor:
        """The table for these keys. Scatters that have the same keys share one."""
        builder = self._builder
        names = {index: Affine.of(Index(str(number), "")) for number, index in enumerate(indices)}
        meaning = [substitute(key, names) for key in keys], extents, [builder.extents[each.size] for each in indices]
        if known := next((table for other, table in self._tables if other == meaning), None):
            return known
        rows, checks = prod(extents), list[Expr]()
        for key, extent in zip(keys, extents):
            checks += apply("less", NOWHERE, key), apply("less", key, self._number(extent))
        row, term = apply("select", product(checks), self._flat(keys, extents), self._number(rows)), indices[0]
        if len(indices) > 1:
            term = builder.index(builder.volume(indices))
            row = reindexed(row, self._digits(position(term), indices))
        inversion = Inversion(read(builder.define([term], row), 0), builder.number(rows, DType.INT64))
        table = builder.define([builder.index(TableShape.of(rows, builder.volume(indices)).length)], inversion)
        self._tables.append((meaning, table))
        return table

    def _sum_of_terms(
        self, terms: _Terms, free: Sequence[Index], start: Expr, count: Expr, longest: int, usual: int
    ) -> tuple[Expr, tuple[Index]]:
        """The body and the summed index of a sum of the terms that the table lists from `start` on."""
        return self._bounded_sum(terms.op, partial(self._term_at, terms, free), start, count, longest, usual)

    def _term_at(self, terms: _Terms, free: Sequence[Index], at: Expr) -> Expr:
        """The term that the table lists at this position."""
        digits = self._digits(cast(Gather(terms.table, (at,)), DType.INT64), terms.indices)
        return reindexed(terms.value, {index: digit for index, digit in digits.items() if index not in free})

    def _tail(self, terms: _Terms, kept: list[Index], start: Expr, end: Expr) -> Tensor:
        """For each row, the sum of all that lies past its head."""
        builder, (op, _, _, table, shape) = self._builder, terms
        piece, offset = builder.index(shape.pieces), self._number(shape.pieces_at)
        entries = [apply("add", offset, Position(Affine.of(piece) * 2 + step)) for step in (0, 1)]
        begin, count = (cast(Gather(table, (each,)), DType.INT64) for each in entries)
        length, shortest = shape.piece_length, _SHORTEST_USUAL_PIECE
        usual = length if shape.terms > 2 * length * shape.rows else shortest
        sums = builder.define([piece, *kept], *self._sum_of_terms(terms, kept, begin, count, length, usual), op.reducer)

        shift, order_at = self._number(next(n for n in range(32) if length == 1 << n)), self._number(shape.order_at)
        past_head, one = apply("add", start, self._number(length)), Const(1, DType.INT64)
        first, last = (
            apply("right_shift", apply("subtract", each, order_at), shift)
            for each in (past_head, apply("subtract", end, one))
        )
        pieces = apply("add", apply("subtract", last, first), one)
        pieces = apply("select", apply("less", past_head, end), pieces, Const(0, DType.INT64))

        def sum_at(at: Expr) -> Expr:
            return Gather(sums, (at, *map(position, kept)))

        usual = _usual(shape.pieces, shape.rows, shape.pieces)
        return builder.define(op.free, *self._bounded_sum(op, sum_at, first, pieces, shape.pieces, usual), op.reducer)

    def _bounded_sum(
        self, op: Op, term_at: Callable[[Expr], Expr], start: Expr, count: Expr, longest: int, usual: int
    ) -> tuple[Expr, tuple[Index]]:
        """Past its count a sum looks nowhere, so that it brings no other row's terms from memory."""
        step = self._builder.index(longest)
        self._builder.extents[usual_size(step.size)] = usual
        exists = apply("less", position(step), count)
        term = term_at(apply("select", exists, apply("add", start, position(step)), NOWHERE))
        return apply("select", exists, term, identity(op.reducer, op.out.dtype)), (step,)

    def _share_producers(self, terms: _Terms) -> None:
        """Lets heads and pieces both compute what only these terms need. Each element is still summed only once."""
        graph, sizes = self._graph, {index.size for index in terms.indices}
        readers = Counter([*graph.outputs, *(tensor for op in graph.ops for tensor in op.operands)])
        wanted = {access.tensor for access in accesses(terms.value)}
        for op in reversed(graph.ops):
            if op.out in wanted and readers[op.out] == 1 and sizes & set(op.out.shape):
                self._summed_in_two_places.add(op.out)
                wanted.update(op.operands)

    # Mixed radices.

    def _flat(self, digits: Sequence[Expr], extents: Sequence[int]) -> Expr:
        """The number that has these digits, most significant first."""
        number = digits[0]
        for digit, extent in zip(digits[1:], extents[1:]):
            number = apply("add", apply("multiply", number, self._number(extent)), digit)
        return number

    def _digits(self, number: Expr, indices: Sequence[Index]) -> dict[Index, Expr]:
        """The value of each index at a term's number. A narrow division is much the quicker."""
        digits, rest = {}, cast(number, DType.INT32)
        for index in reversed(indices[1:]):
            extent = self._builder.extents[index.size]
            radix = (
                Const(extent, DType.INT32) if extent <= _LARGEST_CONSTANT else self._builder.number(extent, DType.INT32)
            )
            digits[index], rest = cast(apply("modulo", rest, radix), DType.INT64), apply("quotient", rest, radix)
        return digits | {indices[0]: cast(rest, DType.INT64) if digits else number}


def _usual(terms: int, rows: int, longest: int) -> int:
    """The power of two that is nearest to the mean length of a row, so that few kernels serve all means."""
    usual = 1
    while 3 * usual * rows < 2 * terms and 2 * usual <= longest:
        usual *= 2
    return usual
