"""Lowers a Lookahead to bursts of prefetches."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, Var, cast, either
from fusec.ir.graph import Index
from fusec.ir.integers import Int
from fusec.ir.lanes import Body, Let, Load, Prefetch, Ref, Space, Statement, Store, counted_loop
from fusec.ir.layout import Digit, Layout
from fusec.ir.nest import Operation
from fusec.passes.cpu.prefetching import Lookahead
from fusec.passes.lower.addressing import Addressing

# A cursor takes so many steps to a segment, so that a burst can have any average length.
_STEPS = 1024


class Cursor:
    """Goes through the segments of a tile as they are fetched."""

    def __init__(self, lookahead: Lookahead, address: Addressing) -> None:
        self.lookahead, self._address = lookahead, address
        self._position = Ref(address.allocate("cursor", DType.INT64, Space.PRIVATE, 1), ints.integer(0))
        self._end = prod(lookahead.counts) * _STEPS

    def rewind(self) -> Store:
        """Starts on a new tile. After the last tile along an index there is nothing to fetch."""
        first: Expr = Const(0, DType.INT64)
        if index := self.lookahead.ahead:
            exists = ints.less(ints.add(self._address.tile_number(index), 1), self._address.tile_count(index))
            first = either(exists, first, Const(self._end, DType.INT64))
        return Store(self._position, first)

    def burst(self, segments: float) -> Body:
        """Moves on by so many segments, and fetches those whose ends it passes."""
        position, segment = Load(self._position), Var("segment", DType.INT64)
        further = ints.binary("minimum", ints.add(position, ceil(segments * _STEPS)), self._end)
        first, stop = (ints.quotient(each, _STEPS) for each in (position, further))
        return counted_loop(segment, first, stop, self._fetch(segment)), Store(self._position, ints.integer(further))

    def _fetch(self, segment: Var) -> Body:
        address, read, lines = self._address, self.lookahead.read, self.lookahead.lines
        along, *rows = ints.digits_of(segment, [*self.lookahead.counts])
        steps: dict[Index, Int] = dict.fromkeys(address.facts.order(read), 0)
        steps.update(zip(self.lookahead.rows, rows))
        if index := self.lookahead.ahead:
            steps[index] = ints.add(steps[index], address.tiles[index])
        row, line = address.in_memory(read, Layout(), steps), address.target.line_bytes // read.dtype.itemsize
        start, offset = Var("start", DType.INT64), ints.add(row.offset, ints.multiply(along, lines * line))
        hints = [Prefetch(Ref(row.buffer, ints.integer(ints.add(start, n * line)))) for n in range(lines)]
        return Let(start, cast(ints.integer(offset), DType.INT64)), *hints


class Bursts:
    """Places the bursts that one operation issues among its loops."""

    def __init__(self, cursors: Sequence[Cursor], issuer: Operation) -> None:
        self._bursts = {each: each.lookahead.bursts[issuer] for each in cursors if issuer in each.lookahead.bursts}

    def before(self, loop: Digit) -> Body:
        own = [(cursor, burst) for cursor, burst in self._bursts.items() if burst.loop == loop and not burst.strip]
        return tuple([statement for cursor, burst in own for statement in cursor.burst(burst.segments)])

    def within(self, loop: Digit, counter: Var, trips: Int, body: Body) -> Statement:
        """Makes a loop, which is cut into strips if there are bursts to stand between them."""
        own = [(cursor, burst) for cursor, burst in self._bursts.items() if burst.loop == loop and burst.strip]
        if not own:
            return counted_loop(counter, 0, trips, body)
        length, strip = min([burst.strip for _, burst in own]), Var(f"{counter.name}_strip", counter.dtype)
        fetches = [each for cursor, burst in own for each in cursor.burst(burst.segments * length / burst.strip)]
        start = ints.multiply(strip, length)
        inner = counted_loop(counter, start, ints.binary("minimum", ints.add(start, length), trips), body)
        return counted_loop(strip, 0, ints.quotient(ints.add(trips, length - 1), length), (*fetches, inner))
