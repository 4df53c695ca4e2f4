"""What each device's kernels for an Inversion have in common. They are written in Lanes, and suit any extents."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Expr, Var, cast
from fusec.ir.graph.inversions import TableShape
from fusec.ir.integers import Int
from fusec.ir.lanes import BLOCK, THREAD, Body, Buffer, Let, Load, Ref, Space, Store, references
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.liveness import Pointer, aligned

KEYS = Buffer("keys", DType.INT64, Space.GLOBAL)
"""The row of each term."""
# A kernel either reads a buffer or writes it, so one that does both is given the table twice.
TABLE, TABLE_SO_FAR = (Buffer(name, DType.INT32, Space.GLOBAL) for name in ("table", "table_so_far"))
ROWS, TERMS, PIECES, PIECE_LENGTH = (Var(name, DType.INT32) for name in ("rows", "terms", "pieces", "piece_length"))


class Run(NamedTuple):
    """One launch of a fixed kernel."""

    kernel: Kernel
    blocks: int
    arguments: tuple[Pointer | int, ...]


class Inverter(NamedTuple):
    """A device's way to invert keys."""

    kernels: tuple[Kernel, ...]
    runs: Callable[[TableShape, Pointer, Pointer, Pointer], Iterator[Run]]
    """The launches for a table, given the addresses of the keys, of the table and of the scratch."""
    scratch_bytes: Callable[[TableShape], int]
    microseconds: Callable[[TableShape], float]


def at(buffer: Buffer, offset: Int = 0) -> Ref:
    return Ref(buffer, ints.integer(offset))


def load(buffer: Buffer, offset: Int = 0, mask: Expr = TRUE) -> Load:
    return Load(at(buffer, offset), mask)


def store(buffer: Buffer, offset: Int, value: Int, mask: Expr = TRUE) -> Store:
    return Store(at(buffer, offset), cast(ints.integer(value), buffer.dtype), mask)


def let(name: str, value: Int) -> tuple[Var, Let]:
    variable = Var(name, ints.integer(value).dtype)
    return variable, Let(variable, ints.integer(value))


def fixed_kernel(parameters: tuple[Buffer | Var, ...], body: Body, threads: int) -> Kernel:
    """Declares what a body uses."""
    buffers = dict.fromkeys(ref.buffer for ref, _ in references(body))
    private, shared = ([each for each in buffers if each.space is space] for space in (Space.PRIVATE, Space.SHARED))
    offsets = accumulate([aligned(each.length * each.dtype.itemsize) for each in shared], initial=0)
    return Kernel(parameters, body, threads, 1, tuple(private), tuple(zip(shared, offsets)))


def pieces_kernel(threads: int) -> Kernel:
    """Each thread enters one piece in a table that has its starts and its order."""
    piece, define_piece = let("piece", ints.add(ints.multiply(BLOCK, threads), THREAD))
    exists, order_at = ints.less(piece, PIECES), ints.add(ROWS, 1)
    stretch, define_stretch = let("stretch", ints.add(order_at, ints.multiply(piece, PIECE_LENGTH)))
    row, define_row = let("row", cast(load(KEYS, load(TABLE_SO_FAR, stretch, exists)), DType.INT32))
    start, end = (load(TABLE_SO_FAR, each) for each in (row, ints.binary("minimum", ints.add(row, 1), ROWS)))
    begin, define_begin = let("begin", ints.binary("maximum", stretch, ints.add(start, PIECE_LENGTH)))
    count = ints.subtract(ints.binary("minimum", ints.add(stretch, PIECE_LENGTH), end), begin)
    entry = ints.add(order_at, TERMS, ints.multiply(piece, 2))
    stores = (
        store(TABLE, entry, begin, exists),
        store(TABLE, ints.add(entry, 1), ints.binary("maximum", count, 0), exists),
    )
    body = define_piece, define_stretch, define_row, define_begin, *stores
    return fixed_kernel((KEYS, TABLE, TABLE_SO_FAR, ROWS, TERMS, PIECES, PIECE_LENGTH), body, threads)


def runs_for_pieces(kernel: Kernel, shape: TableShape, keys: Pointer, table: Pointer) -> Iterator[Run]:
    if shape.pieces:
        arguments = keys, table, table, shape.rows, shape.terms, shape.pieces, shape.piece_length
        yield Run(kernel, ints.ceil_div(shape.pieces, kernel.threads), arguments)
