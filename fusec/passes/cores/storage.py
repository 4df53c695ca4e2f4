"""Where the elements of each tile lie in a core's cache."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div
from fusec.ir.nest import Tile, TileRead
from fusec.passes.cores.blocking import Blocking
from fusec.passes.cores.blocks import Block, Reach

_Use = tuple[Block, TileRead]


class Storage(NamedTuple):
    strides: tuple[int, ...]
    length: int
    fastest: int = 0
    panel: int = 0
    """If not 0, the fastest axis is cut into panels of this width, which lie one after the other."""
    panel_stride: int = 0


def storage_of(blocking: Blocking) -> dict[Tile, Storage]:
    uses: dict[Tile, list[_Use]] = defaultdict(list)
    for block in blocking.parts:
        for access in block.reach:
            if isinstance(access, TileRead):
                uses[access.tile].append((block, access))
    return {tile: _storage(tile, each, blocking) if tile.indices else Storage((), 1) for tile, each in uses.items()}


def _storage(tile: Tile, uses: list[_Use], blocking: Blocking) -> Storage:
    """Each axis is as long as any Block reaches, so no access to a tile needs a mask. The writer is the first use."""
    sizes, fastest = list(map(blocking.longest, tile.indices)), blocking.fastest_axes[tile]
    for block, read in uses:
        for axis, at in enumerate(read.subscripts):
            if isinstance(at, Index):
                sizes[axis] = max(sizes[axis], block.layout.reach(at))
    line, panel = blocking.target.line_bytes // tile.dtype.itemsize, _panel(tile, uses, blocking)
    panel = panel if panel < sizes[fastest] else 0
    strides, stride = [0] * len(sizes), 1
    for axis in _order(*uses[min(1, len(uses) - 1)], fastest):
        strides[axis], stride = stride, panel if axis == fastest and panel else stride * sizes[axis]
        if stride % (4 * line) == 0 and stride != panel:  # such rows would start in the same few sets of the cache
            stride += line
    return Storage(tuple(strides), stride * (ceil_div(sizes[fastest], panel) if panel else 1), fastest, panel, stride)


def _panel(tile: Tile, uses: list[_Use], blocking: Blocking) -> int:
    """As wide as a product's register block, so that each of its passes reads one run."""
    for block, read in uses[1:] if tile.staged else ():
        if block.reach[read] is Reach.VECTOR and block.along not in block.summed:
            width = next(digit.step for digit in block.layout.outer if digit.index == block.along)
            return width if width % blocking.width(tile.dtype) == 0 else 0
    return 0


def _order(reader: Block, read: TileRead, fastest: int) -> list[int]:
    """The axes as the first reader walks them."""
    walked = [*reader.summed, *(digit.index for digit in reader.layout.registers + reader.layout.outer)]
    places = [[*walked, at].index(at) for at in read.subscripts]
    return sorted(range(len(places)), key=lambda axis: (axis != fastest, places[axis]))
