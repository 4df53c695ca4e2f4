"""Lowers a TileScheduler's grid: a block finds the tile of each index from its own number."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fusec.ir import integers as ints
from fusec.ir.expr import cast
from fusec.ir.graph import Index
from fusec.ir.lanes import BLOCK, Let
from fusec.ir.nest.tile_scheduler import TileScheduler
from fusec.passes.lower.addressing import Addressing


def number_tiles(scheduler: TileScheduler, address: Addressing) -> None:
    def define(index: Index, number: ints.Int) -> None:
        if index == scheduler.raster.backwards:
            number = ints.subtract(ints.subtract(address.tile_count(index), 1), number)
        address.definitions.append(Let(address.tile_number(index), ints.integer(number, address.offset_type)))

    plain = [index for index in scheduler.grid if index not in scheduler.triangle]
    block: ints.Int = cast(BLOCK, address.offset_type)
    if scheduler.triangle:
        # Going round the diagonals in turn meets each unordered pair of tiles once.
        side = address.tile_count(scheduler.triangle[0])
        pairs = ints.quotient(ints.multiply(side, ints.add(side, 1)), 2)
        pair, block = ints.modulo(block, pairs), ints.quotient(block, pairs)
        for index, number in zip(scheduler.triangle, (pair, ints.add(pair, ints.quotient(pair, side)))):
            define(index, ints.modulo(number, side))
    elif scheduler.raster.band > 1:
        block = _in_bands(block, [*map(address.tile_count, plain)], scheduler.raster.band, address)
    for index, number in zip(plain, address.digits(block, [(index.size, address.tiles[index]) for index in plain])):
        define(index, number)


def _in_bands(block: ints.Int, counts: Sequence[ints.Int], band: int, address: Addressing) -> ints.Int:
    """The number that a block's tile would have if the blocks went row by row."""
    across, rows = counts[0], reduce(ints.multiply, counts[1:])
    first = address.named("band", ints.multiply(ints.quotient(block, ints.multiply(across, band)), band))
    height = address.named("height", ints.binary("minimum", ints.subtract(rows, first), band))
    within = ints.subtract(block, ints.multiply(first, across))
    row = ints.add(first, ints.modulo(within, height))
    return address.named("place", ints.add(ints.multiply(row, across), ints.quotient(within, height)))
