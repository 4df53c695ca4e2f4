"""Lowers a TileScheduler's grid: a block finds the tile of each index from its own number."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fusec.ir import integers as ints
from fusec.ir.expr import Expr, cast, either
from fusec.ir.graph import Index
from fusec.ir.lanes import BLOCK, Let
from fusec.ir.nest.tile_scheduler import RANK, WHOLE_TILE, TileScheduler
from fusec.passes.lower.addressing import Addressing


def number_tiles(scheduler: TileScheduler, address: Addressing) -> None:
    def define(index: Index, number: ints.Int) -> None:
        if index == scheduler.raster.backwards:
            number = ints.subtract(ints.subtract(address.tile_count(index), 1), number)
        address.definitions.append(Let(address.tile_number(index), ints.integer(number, address.offset_type)))

    plain = [index for index in scheduler.grid if index not in scheduler.triangle]
    block: ints.Int = cast(BLOCK, address.offset_type)
    address.ways |= {index: address.extent(index.size) for index in scheduler.splits}
    if scheduler.cluster > 1:
        define(RANK, ints.modulo(block, scheduler.cluster))
        address.ways[RANK], block = scheduler.cluster, ints.quotient(block, scheduler.cluster)
    if scheduler.triangle:
        side = address.tile_count(scheduler.triangle[0])
        pairs = ints.quotient(ints.multiply(side, ints.add(side, 1)), 2)
        if scheduler.diagonal < WHOLE_TILE:
            pair, part, block = _with_fewer_on_diagonal(block, side, pairs, scheduler, address)
            define(plain.pop(), part)
        else:
            pair, block = ints.modulo(block, pairs), ints.quotient(block, pairs)
        # Going round the diagonals in turn meets each unordered pair of tiles once.
        for index, number in zip(scheduler.triangle, (pair, ints.add(pair, ints.quotient(pair, side)))):
            define(index, ints.modulo(number, side))
    elif scheduler.raster.band > 1:
        block = _in_bands(block, [*map(address.tile_count, plain)], scheduler.raster.band, address)
    for index, number in zip(plain, address.digits(block, [(index.size, address.tiles[index]) for index in plain])):
        define(index, number)


def _with_fewer_on_diagonal(
    block: ints.Int, side: ints.Int, pairs: ints.Int, scheduler: TileScheduler, address: Addressing
) -> tuple[ints.Int, ints.Int, ints.Int]:
    """A block's pair of tiles, its part of their sum, and its number among the grid's other indices.

    First come the parts that all pairs have, and then the others, of the pairs that are off the diagonal.
    """
    (split,), dtype = scheduler.splits, address.offset_type
    ways, off = address.ways[split], ints.subtract(pairs, side)
    work = ints.multiply(ways, scheduler.diagonal)
    fewer = address.named("fewer", ints.quotient(ints.add(work, WHOLE_TILE - 1), WHOLE_TILE))
    common = address.named("common", ints.multiply(pairs, fewer))
    each = address.named("each", ints.add(common, ints.multiply(off, ints.subtract(ways, fewer))))
    within = address.named("within", ints.modulo(block, each))

    def choose(condition: Expr, first: ints.Int, second: ints.Int) -> ints.Int:
        return address.named(
            "chosen", either(condition, *[cast(ints.integer(x, dtype), dtype) for x in (first, second)])
        )

    is_common = ints.less(within, common)
    number, count = choose(is_common, within, ints.subtract(within, common)), choose(is_common, pairs, off)
    pair = address.named("pair", ints.add(choose(is_common, 0, side), ints.modulo(number, count)))
    part = ints.add(choose(is_common, 0, fewer), ints.quotient(number, count))
    address.ways[split] = choose(ints.less(pair, side), fewer, ways)
    return pair, part, ints.quotient(block, each)


def _in_bands(block: ints.Int, counts: Sequence[ints.Int], band: int, address: Addressing) -> ints.Int:
    """The number that a block's tile would have if the blocks went row by row."""
    across, rows = counts[0], reduce(ints.multiply, counts[1:])
    first = address.named("band", ints.multiply(ints.quotient(block, ints.multiply(across, band)), band))
    height = address.named("height", ints.binary("minimum", ints.subtract(rows, first), band))
    within = ints.subtract(block, ints.multiply(first, across))
    row = ints.add(first, ints.modulo(within, height))
    return address.named("place", ints.add(ints.multiply(row, across), ints.quotient(within, height)))
