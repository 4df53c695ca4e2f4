"""Swizzled tiles, which a warpgroup's matrix instruction reads from shared memory by itself.

Such a tile is cut along its fastest index into panels, whose rows have 32, 64 or 128 bytes and no padding. Within each
8 rows, the chunks of 16 bytes are permuted instead, so that a column meets every bank.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import gcd
from typing import NamedTuple

from fusec.ir import integers as ints
from fusec.ir.expr import Expr
from fusec.ir.graph import Index
from fusec.ir.lanes.hopper import CHUNK_BYTES, PANEL_ROW_BYTES, SWIZZLED_ROWS
from fusec.ir.layout import Digit, Layout
from fusec.ir.nest import Tile
from fusec.passes.lower.addressing import Addressing

Subscripts = tuple[Index | int, ...]


class Matrix(NamedTuple):
    """What one instruction reads of an operand."""

    side: Digit
    """The rows of `a`, or the columns of `b`."""
    depth: Digit
    starts: Layout
    """The layout in which each thread stands at the first element of its warpgroup's matrices."""


class Swizzle(NamedTuple):
    fastest: int
    rows: int
    """These are two axes of the tile."""
    width: int
    """The elements in a row of a panel."""
    panel_stride: int
    strides: tuple[int, ...]
    """For each axis, within a panel."""
    itemsize: int

    def offset(self, subscripts: Subscripts, layout: Layout, address: Addressing) -> Expr:
        """Digits that step over whole patterns stay out of the permutation, so that they become constants."""
        chunk = CHUNK_BYTES // self.itemsize

        def is_linear(digit: Digit) -> bool:
            is_in_chunk = digit in layout.vector and chunk % digit.size == 0
            along_rows = digit.index != subscripts[self.rows] or digit.step % SWIZZLED_ROWS == 0
            return along_rows and (
                digit.index != subscripts[self.fastest] or digit.step % self.width == 0 or is_in_chunk
            )

        steps = layout.vector + layout.registers + layout.outer
        within = Layout((), tuple([each for each in steps if not is_linear(each)]), layout.threads)
        beyond = Layout((), tuple(filter(is_linear, steps)))
        plain = self._plain([at if isinstance(at, int) else address.coordinate(within, at) for at in subscripts])
        line = ints.quotient(plain, max(PANEL_ROW_BYTES) // self.itemsize)
        flipped = ints.multiply(ints.modulo(line, self.width // chunk), chunk)
        rest = self._plain([0 if isinstance(at, int) else address.steps(beyond, at) for at in subscripts])
        return ints.integer(ints.add(ints.binary("bitwise_xor", plain, flipped), rest))

    def _plain(self, positions: list[ints.Int]) -> ints.Int:
        """An element's offset before the chunks are permuted."""
        panel = ints.quotient(positions[self.fastest], self.width)
        positions[self.fastest] = ints.modulo(positions[self.fastest], self.width)
        return ints.add(ints.multiply(panel, self.panel_stride), *map(ints.multiply, positions, self.strides))


def swizzle_for(
    tile: Tile, axes: Sequence[int], reads: Sequence[tuple[Subscripts, Matrix]], tiles: Mapping[Index, int]
) -> Swizzle | None:
    """The Swizzle in which all these reads find their matrices, if there is one. `axes` come fastest first."""
    fastest, itemsize, sizes = axes[0], tile.dtype.itemsize, [tiles[index] for index in tile.indices]
    width, spanned = gcd(sizes[fastest], max(PANEL_ROW_BYTES) // itemsize), set[int]()
    for subscripts, (side, depth, _) in reads:
        spanned |= {axis for axis, at in enumerate(subscripts) if at in (side.index, depth.index)}
        if subscripts[fastest] == side.index:
            width = gcd(width, side.size) if tile.dtype.is_half else 0  # only halves can be transposed
    if len(spanned) != 2 or fastest not in spanned or width * itemsize not in PANEL_ROW_BYTES:
        return None
    (rows,) = spanned - {fastest}
    strides, length = {fastest: 1, rows: width}, sizes[fastest] * sizes[rows]
    for axis in axes:
        if axis not in strides:
            strides[axis], length = length, length * sizes[axis]
    in_order = tuple([strides[axis] for axis in range(len(axes))])
    return Swizzle(fastest, rows, width, width * sizes[rows], in_order, itemsize)
