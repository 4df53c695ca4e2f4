"""Lowers a Lookahead to bursts of prefetches."""

from __future__ import annotations

from math import prod

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Var, cast, either
from fusec.ir.graph import Index
from fusec.ir.integers import Int
from fusec.ir.lanes import Body, Let, Load, Prefetch, Ref, Space, Store, counted_loop
from fusec.ir.layout import Layout
from fusec.ir.nest import Operation
from fusec.passes.cpu.prefetching import Lookahead
from fusec.passes.lower.addressing import Addressing


class Cursor:
    """Counts down the segments of a tile that are left to fetch."""

    def __init__(self, lookahead: Lookahead, address: Addressing) -> None:
        self.lookahead, self._address = lookahead, address
        self._left = Ref(address.allocate("cursor", DType.INT64, Space.PRIVATE, 1), ints.integer(0))

    def rewind(self) -> Store:
        """Starts on a new tile. After the last tile along an index there is nothing to fetch."""
        left = ints.integer(prod(self.lookahead.counts), DType.INT64)
        if index := self.lookahead.ahead:
            exists = ints.less(ints.add(self._address.tile_number(index), 1), self._address.tile_count(index))
            left = either(exists, left, Const(0, DType.INT64))
        return Store(self._left, left)

    def burst(self, issuer: Operation, loops: int) -> Body:
        """Gives the prefetches that go before so many of an operation's loops over passes."""
        if not (burst := self.lookahead.bursts.get(issuer)) or burst.loops != loops:
            return ()
        left, segment = Load(self._left), Var("segment", DType.INT64)
        first = ints.subtract(prod(self.lookahead.counts), left)
        length = ints.binary("minimum", left, burst.segments)
        fetches = counted_loop(segment, first, ints.add(first, length), self._fetch(segment))
        return fetches, Store(self._left, ints.integer(ints.subtract(left, length)))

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
