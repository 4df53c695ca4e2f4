"""Inverts keys on a CPU, by a counting sort on one core."""

from __future__ import annotations

from collections.abc import Iterator

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Var
from fusec.ir.graph.inversions import TableShape
from fusec.ir.lanes import Buffer, Space, counted_loop
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.liveness import Pointer
from fusec.passes.lower.inversion import (
    KEYS,
    ROWS,
    TABLE,
    TABLE_SO_FAR,
    TERMS,
    Inverter,
    Run,
    fixed_kernel,
    let,
    load,
    pieces_kernel,
    runs_for_pieces,
    store,
)

_TERM_US, _ROW_US = 0.004, 0.001


def _counting_sort() -> Kernel:
    """Each start first counts its row's terms, then marks its row's end, and then moves back as the row is filled."""
    step, entries = Var("step", DType.INT32), ints.add(ROWS, 1)
    clear = counted_loop(step, 0, entries, (store(TABLE, step, 0),))

    row, define_row = let("row", load(KEYS, step))
    count = counted_loop(step, 0, TERMS, (define_row, store(TABLE, row, ints.add(load(TABLE_SO_FAR, row), 1))))

    total = Buffer("total", DType.INT32, Space.PRIVATE, 1)
    add_row = store(total, 0, ints.add(load(total), load(TABLE_SO_FAR, step))), store(TABLE, step, load(total))
    add_up = store(total, 0, entries), counted_loop(step, 0, entries, add_row)

    term, define_term = let("term", ints.subtract(ints.subtract(TERMS, 1), step))
    row, define_row = let("row", load(KEYS, term))
    place, define_place = let("place", ints.subtract(load(TABLE_SO_FAR, row), 1))
    enter = define_term, define_row, define_place, store(TABLE, row, place), store(TABLE, place, term)
    body = clear, count, *add_up, counted_loop(step, 0, TERMS, enter)
    return fixed_kernel((KEYS, TABLE, TABLE_SO_FAR, ROWS, TERMS), body, threads=1)


_SORT, _PIECES = _counting_sort(), pieces_kernel(threads=1)


def _runs(shape: TableShape, keys: Pointer, table: Pointer, scratch: Pointer) -> Iterator[Run]:
    yield Run(_SORT, 1, (keys, table, table, shape.rows, shape.terms))
    yield from runs_for_pieces(_PIECES, shape, keys, table)


INVERTER = Inverter(
    (_SORT, _PIECES), _runs, lambda _: 0, lambda shape: 1 + shape.terms * _TERM_US + shape.rows * _ROW_US
)
