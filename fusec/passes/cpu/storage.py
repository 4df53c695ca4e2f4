"""Where the elements of each tile lie in a core's cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div
from fusec.ir.nest import Contract, Operation, Tile, TileRead
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.micro_kernel import MicroKernel, Reach
from fusec.passes.liveness import Life, peak_bytes


class Storage(NamedTuple):
    """A tile's strides and length, in elements, and which of its axes is the fastest."""

    strides: tuple[int, ...]
    length: int
    fastest: int = 0
    panel: int = 0
    """If not 0, the fastest axis is cut into panels of this width, which lie one after the other."""
    panel_stride: int = 0
    users: tuple[Operation, ...] = ()


class _Use(NamedTuple):
    operation: Operation
    micro: MicroKernel
    read: TileRead


def storage_of(blocking: Blocking) -> dict[Tile, Storage]:
    stored = {}
    for tile, uses in _uses(blocking).items():
        storage = _storage(tile, uses, blocking) if tile.indices else Storage((), 1)
        stored[tile] = storage._replace(users=tuple([use.operation for use in uses]))
    return stored


def live_bytes(stored: Mapping[Tile, Storage], sizes: Mapping[Tile, int], blocking: Blocking) -> int:
    """The most bytes of tiles that are needed at once. The others share their memory, and so take no more cache."""
    loops = [blocking.loops[operation] for operation in blocking.micro_kernels]
    steps = {operation: step for step, operation in enumerate(blocking.micro_kernels)}
    lives = []
    for tile, storage in stored.items():
        own = [steps[user] for user in storage.users]
        # A tile outlives each loop that has only some of its uses.
        outlived = {loop for step in own for loop in loops[step] if any(loop not in loops[other] for other in own)}
        own += [step for step, around in enumerate(loops) if not outlived.isdisjoint(around)]
        lives.append(Life("", sizes[tile], min(own), max(own)))
    return peak_bytes(lives)


def _uses(blocking: Blocking) -> dict[Tile, list[_Use]]:
    uses: dict[Tile, list[_Use]] = defaultdict(list)
    for operation, micro in blocking.micro_kernels.items():
        for part in micro.parts:
            for access in part.reach:
                if isinstance(access, TileRead):
                    uses[access.tile].append(_Use(operation, part, access))
    return uses


def _storage(tile: Tile, uses: list[_Use], blocking: Blocking) -> Storage:
    """Lays out a tile whose first use is its writer. Each axis is as long as any use reaches, so none needs a mask."""
    sizes, fastest = list(map(blocking.longest, tile.indices)), blocking.fastest_axes[tile]
    for _, micro, read in uses:
        reaches = micro.layout.reaches()
        if (
            micro.crossing and micro.reach[read] is Reach.PATCH
        ):  # its vectors are whole, even where the register block is shorter
            reaches[micro.crossing] = max(reaches[micro.crossing], micro.patch.reach(micro.crossing))
        for axis, at in enumerate(read.subscripts):
            if isinstance(at, Index) and reaches.get(at, 1) > sizes[axis]:
                sizes[axis] = reaches[at]
    writer, *readers = uses
    is_revisited = _revisits(writer, blocking) and not any(_sums_along(fastest, each) for each in readers)
    panel = _panel([writer] if is_revisited else readers if tile.staged else [])
    panel = panel if panel < sizes[fastest] and panel % blocking.target.lanes(tile.dtype) == 0 else 0
    line = blocking.target.line_bytes // tile.dtype.itemsize
    strides, stride = [0] * len(sizes), 1
    for axis in _order(writer if (is_revisited and panel) or not readers else readers[0], fastest):
        strides[axis], stride = stride, panel if axis == fastest and panel else stride * sizes[axis]
        if stride % (4 * line) == 0 and stride != panel:  # such rows would start in the same few sets of the cache
            stride += line
    return Storage(tuple(strides), stride * (ceil_div(sizes[fastest], panel) if panel else 1), fastest, panel, stride)


def _revisits(writer: _Use, blocking: Blocking) -> bool:
    """Whether a product comes back to the tile for each part of its sum, with passes that go across the vectors.

    In rows, each pass would end by waiting for lines that no prefetcher foresees.
    """
    operation, micro, _ = writer
    if not (isinstance(operation, Contract) and blocking.comes_in_parts(operation)):
        return False
    passes = [digit.index for digit in micro.layout.outer if digit.index not in micro.summed and digit.size > 1]
    return passes[:1] != [micro.along]


def _sums_along(axis: int, reader: _Use) -> bool:
    """Whether the reader is a product that sums along this axis. It would have to find the panel of each term."""
    return isinstance(reader.operation, Contract) and reader.read.subscripts[axis] in reader.micro.summed


def _panel(products: list[_Use]) -> int:
    """The width of a tile's panels, or 0. It is that of a product's register block, so that each pass reads one run."""
    for _, micro, read in products:
        if micro.reach[read] is Reach.VECTOR and micro.along not in micro.summed:
            return next(digit.step for digit in micro.layout.outer if digit.index == micro.along)
    return 0


def _order(use: _Use, fastest: int) -> list[int]:
    """A tile's axes in the order in which this use walks them, fastest first."""
    _, micro, read = use
    walked = [*micro.summed, *(digit.index for digit in micro.layout.registers + micro.layout.outer)]
    places = [[*walked, at].index(at) for at in read.subscripts]
    return sorted(range(len(places)), key=lambda axis: (axis != fastest, places[axis]))
