"""Fetches that Hopper's copy engine does by itself, from an array with aligned strides into a swizzled tile."""

from __future__ import annotations

from collections.abc import Mapping

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import cast
from fusec.ir.graph import Index, Read
from fusec.ir.lanes import Buffer, Ref
from fusec.ir.lanes.hopper import CHUNK_BYTES, BulkCopy, TensorMap
from fusec.ir.lanes.plain import Fetch
from fusec.ir.nest import Map, Tile
from fusec.passes.facts import Facts
from fusec.passes.gpu.swizzles import Swizzle
from fusec.passes.lower.addressing import Addressing

_MOST_AXES, _LONGEST_SIDE, _LONGEST_EXTENT = 5, 256, 1 << 30


def suits_copy_engine(fetch: Map, swizzle: Swizzle, tiles: Mapping[Index, int], facts: Facts) -> bool:
    read, tile = fetch.value, fetch.target
    if not (isinstance(read, Read) and isinstance(tile, Tile) and facts.memory(read.tensor).is_forward):
        return False
    fastest, rows, *others = _axes(tile, swizzle)
    return (
        facts.contiguous_run(read) == (fastest, CHUNK_BYTES // read.dtype.itemsize)
        and len(tile.indices) <= _MOST_AXES
        and tiles[rows] <= _LONGEST_SIDE
        and all(tiles[index] == 1 for index in others)
        and all(min(read.factors(index)) >= 0 for index in tile.indices)
        and not any(index.fused_from or facts.is_masked(index) for index in tile.indices)
        and max(map(facts.bound, tile.indices)) < _LONGEST_EXTENT
    )


def fetch(operation: Map, buffer: Buffer, swizzle: Swizzle, leading_bits: int | None, address: Addressing) -> Fetch:
    """Each panel takes one copy."""
    read, tile = operation.value, operation.target
    assert isinstance(read, Read) and isinstance(tile, Tile)
    axes = _axes(tile, swizzle)
    source = TensorMap(
        name=f"{buffer.name}_source",
        array=address.pointer(read.tensor, tuple([at.offset for at in read.subscripts])),
        extents=tuple([ints.integer(address.extent(index.size)) for index in axes]),
        strides=tuple([ints.integer(address.stride(read.tensor, read.factors(index))) for index in axes[1:]]),
        box=(swizzle.width, *[address.tiles[index] for index in axes[1:]]),
        leading_bits=leading_bits,
    )
    copies = []
    for panel in range(address.tiles[axes[0]] // swizzle.width):
        starts = [ints.add(address.origin(axes[0]), panel * swizzle.width), *map(address.origin, axes[1:])]
        corner = tuple([cast(ints.integer(start), DType.INT32) for start in starts])
        copies.append(BulkCopy(Ref(buffer, ints.integer(panel * swizzle.panel_stride)), source, corner))
    return Fetch((buffer,), (), (), (), bulk=tuple(copies))


def _axes(tile: Tile, swizzle: Swizzle) -> list[Index]:
    return [*dict.fromkeys([tile.indices[swizzle.fastest], tile.indices[swizzle.rows], *tile.indices])]
