"""The cost model's view of main memory: what each access moves between the caches, and what misses them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import takewhile
from math import ceil, prod
from typing import NamedTuple

from fusec.ir.graph import Index, Read, Tensor
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Access, Loop, Map, Nest, Reduce
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.facts import Axis, coverage, run_length
from fusec.passes.gpu.layout_choices import Side
from fusec.passes.gpu.layouts import Layouts
from fusec.passes.gpu.occupancy import Occupancy

_SECTOR_BYTES = 32
# Subscripts are seldom wholly random, so single elements that are gathered are taken to lie in square patches,
# whose rows are runs of at most this many.
_MOST_NEIGHBOURS = 16


class Transfer(NamedTuple):
    """What it takes to move one tile of an access."""

    instructions: int
    """The instructions that each thread issues."""
    lines: float
    """The cache lines that a warp's instructions touch in all."""
    moved: float
    """The bytes on the way between the L2 cache and the SM, with what each run wastes."""
    waits_in_cache: bool
    """Whether it needs room in the L1 cache while it is under way, as all loads but the widest copies do."""


class _Stream(NamedTuple):
    access: Access
    levels: tuple[Index, ...]
    """The indices of the grid and of the loops around it, slowest first."""
    part: Hashable
    """What streams have in common if they go through the same part of one array."""
    order: list[Index]
    size: int
    is_store: bool
    outermost: Loop | None
    """The first loop around it that is not persistent. Each such loop is a pass of its own over the array."""


def eviction(footprint: float, target: GpuTarget) -> float:
    """The chance that something has left the L2 cache after so many bytes have been touched."""
    return min(1, footprint * target.costs.crowding / target.cache_bytes) ** 2


class Traffic:
    def __init__(self, nest: Nest, layouts: Layouts, trips: Mapping[Index, int], occupancy: Occupancy) -> None:
        self.nest, self.layouts, self.facts, self.target = nest, layouts, layouts.facts, layouts.target
        self.trips, self.occupancy, self.costs = trips, occupancy, self.target.costs
        # Persistent blocks are spread along their index, as those of a grid are.
        self._persistent = nest.scheduler.persistent
        self._grid = (*nest.grid, self._persistent) if self._persistent else nest.grid
        self._footprints: dict[tuple[Index, ...], float] = {}
        self._running = self.target.processors * occupancy.resident
        self._streams = layouts.memo.recall((nest.body, self._grid), self._list_streams)

    def transfer(self, access: Access, operation: Map | Reduce) -> Transfer:
        target, whole = self.target, self.layouts.of[operation]
        layout = whole.along(self.facts.order(access))
        runs, size = self._runs(access, self.nest.tiles)
        is_whole = self.layouts.moves_whole_vectors(access, layout)
        instructions = count(layout.registers) if is_whole else layout.slots
        warp_runs, warp_run = self._runs(access, self._spans(layout, is_whole))
        if self.layouts.arrangement.fastest is Side.ROWS and access is operation.target:
            # A lane's other columns are in runs that this instruction skips.
            along = self.facts.contiguous_run(access)[0]
            warp_runs /= count(tuple([digit for digit in layout.vector if digit.index != along]))
        lines = instructions * warp_runs * self._padded(access, warp_run, target.line_bytes) / target.line_bytes
        is_wide = count(layout.vector) * access.dtype.itemsize == target.vector_bytes
        if access is operation.target:
            # No cache on the SM gathers stores, so each instruction sends its own sectors.
            sent = instructions * warp_runs * ceil(count(layout.threads) / target.warp_size)
            sectors = self._padded(access, warp_run, _SECTOR_BYTES)
            moved = sent * (sectors + self.costs.store_run + (sectors > warp_run) * self.costs.ragged)
            return Transfer(instructions, lines * self.costs.stored_line, moved * self.costs.sent, False)
        moved = runs * (self._padded(access, size, _SECTOR_BYTES) + self.costs.load_run)
        is_direct = is_wide and access is self.layouts.placements[operation].copied
        return Transfer(instructions, lines * self.costs.loaded_line, moved, not is_direct)

    def fetch_cycles(self, transfer: Transfer) -> float:
        """The time on the way between the L2 cache and the SM. The L1 cache is what shared memory leaves over."""
        target, rate = self.target, self.target.fetch_rate
        if transfer.waits_in_cache:
            spare = target.on_chip_bytes - self.occupancy.resident * self.occupancy.shared_bytes
            room = max(spare, target.on_chip_bytes - target.shared_bytes)
            rate = min(rate, self.costs.in_flight * room / target.latency)
        return transfer.moved / rate

    def memory_cycles(self) -> float:
        """The whole kernel's time in main memory. What is wanted again is cached if little was touched in between."""
        total = self.layouts.memo.recall(self.nest.body, self._touched_bytes)
        parts: dict[Hashable, dict[Loop | None, float]] = defaultdict(dict)
        for stream in self._streams:
            passes = parts[stream.part]
            passes[stream.outermost] = max(passes.get(stream.outermost, 0), self._missed(stream))
        missed = 0.0
        for passes in parts.values():
            missed += max(passes.values())
            if later := sorted([size for loop, size in passes.items() if loop])[:-1]:
                missed += sum(later) * eviction(self._running_bytes(total), self.target)
        return missed * eviction(total, self.target) / self.target.memory_rate

    def _touched_bytes(self) -> int:
        """Different parts of one array, such as `a[0]` and `a[1]`, each count, as far as the array has room."""
        parts: dict[Tensor, dict[Hashable, int]] = defaultdict(dict)
        for stream in self._streams:
            parts[stream.access.tensor][stream.part] = stream.size
        room = {tensor: self.facts.elements(tensor) * tensor.dtype.itemsize for tensor in parts}
        return sum([min(sum(sizes.values()), room[tensor]) for tensor, sizes in parts.items()])

    def _running_bytes(self, total: float) -> float:
        """What the blocks that run together touch between one of their passes over an array and the next."""
        return min(total, self._footprint(self._grid[::-1]) * self._running) if self._grid else total

    def _list_streams(self) -> list[_Stream]:
        outline, streams = self.layouts.outline, []
        for operation, accesses in outline.accesses.items():
            loops = [loop for loop in outline.loops[operation] if loop.index not in self._grid]
            levels = (*reversed(self._grid), *[loop.index for loop in loops])
            for access in accesses:
                key = (
                    (access.tensor.name, *[at.offset for at in access.subscripts])
                    if isinstance(access, Read)
                    else access
                )
                about = self.facts.order(access), self.facts.size(access), access is operation.target
                streams.append(_Stream(access, levels, key, *about, next(iter(loops), None)))
        return streams

    def _missed(self, stream: _Stream) -> float:
        access, levels, _, order, size, is_store, _ = stream
        times = self.costs.written if is_store else 1
        for depth, index in enumerate(levels, 1):
            if index not in order and (together := self._together(index)) < self.trips[index]:
                evicted = eviction(self._footprint(levels[:depth]) * together, self.target)
                times *= 1 + evicted * (self.trips[index] / together - 1)
        if not isinstance(access, Read):  # a Gather may want an element many times, at moments that are far apart
            wanted = prod([axis.extent for axis in self.facts.axes(access)]) * access.dtype.itemsize
            times *= 1 + eviction(size, self.target) * (wanted / size - 1)
        run, cut = run_length(self.facts.axes(access), self.nest.tiles)
        if cut and cut.is_indirect:
            times *= 1 + self.costs.load_page / max(_SECTOR_BYTES, self._runs(access, self.nest.tiles)[1])
        elif cut:
            times *= 1 + self._waste(access, run * access.dtype.itemsize, cut, levels, is_store)
        if is_store:
            times += self._torn_sectors(access) * self.costs.torn
        return size * times

    def _torn_sectors(self, result: Access) -> float:
        """The sectors for each byte that are evicted half written, and so must be read back, which is very slow."""
        store = self.nest.stores[self.nest.results.index(result)]
        run = self.layouts.memo.recall(self.layouts.placements[store], self._stored_run, store, result)
        if self._padded(result, run, _SECTOR_BYTES) == run:
            return 0
        tile_runs, tile_run = self._runs(result, self.nest.tiles)
        open_bytes = tile_runs * tile_run * self._running
        crowding = open_bytes * self.costs.open_crowding / self.target.cache_bytes
        # A sector at the edge of a tile also waits for the neighbouring block.
        return max(min(1, crowding) ** 2 / run, min(1, crowding * self._drift(result)) ** 2 / max(run, tile_run))

    def _stored_run(self, store: Map, result: Access) -> float:
        """The adjacent bytes that one instruction of a warp stores."""
        layout = self.layouts.of[store].along(self.facts.order(result))
        return self._runs(result, self._spans(layout, self.layouts.moves_whole_vectors(result, layout)))[1]

    def _drift(self, result: Access) -> float:
        """The tiles by which persistent blocks that write the same sectors come apart, as in a random walk."""
        run, cut = run_length(self.facts.axes(result), self.nest.tiles)
        size = run * result.dtype.itemsize
        meets_in_sectors = cut and cut.index in self.nest.grid and self._padded(result, size, _SECTOR_BYTES) > size
        if not (self._persistent and meets_in_sectors):
            return 1
        return max(1, self.trips[self._persistent] / self._together(self._persistent)) ** 0.5

    def _waste(self, access: Access, run: float, cut: Axis, levels: tuple[Index, ...], is_store: bool) -> float:
        """The extra cost of each byte of a short run. It is less if the runs beside it are moved at the same time."""
        index, together, evicted = cut.index, 1.0, 1.0
        if index in levels:
            apart = max(1, cut.step / self.nest.tiles[index])
            if index in self.nest.grid:
                power = self.costs.persistent_togetherness if self._persistent else self.costs.togetherness
                together = max(1, min(self.trips[index], self._together(index)) / apart) ** power
            elif index == self._persistent:
                together = self.costs.persistent_store if is_store else self.costs.persistent_load
            evicted = eviction(self._footprint(levels[: levels.index(index) + 1]) * apart, self.target)
        if is_store:
            is_ragged = self._padded(access, run, _SECTOR_BYTES) > run
            wasted = self.costs.store_page + is_ragged * self.costs.ragged_page + evicted * self.costs.store_waste
        else:
            wasted = self.costs.load_page + evicted * self.costs.load_waste
        return wasted / (run * together)

    def _together(self, index: Index) -> float:
        """How many tiles along an index are worked on at once."""
        if index not in self._grid:
            return 1
        faster = self._grid[: self._grid.index(index)]
        return max(1, self._running / prod(map(self.trips.__getitem__, faster)))

    def _footprint(self, fixed: tuple[Index, ...]) -> float:
        """The bytes touched in one step of the last of these indices. A loop's step is taken by all running blocks."""
        if fixed not in self._footprints:
            grid, sizes = self._grid, {}
            running = 1 if fixed[-1] in grid else self._running
            for stream in self._streams:
                if fixed[-1] in stream.levels:
                    parts = blocks = 1
                    for index in stream.order:
                        if index in fixed:
                            parts *= self.trips[index]
                            blocks *= self.trips[index] if index in grid else 1
                    sizes[stream.access.tensor.name] = stream.size / (parts / min(running, blocks))
            self._footprints[fixed] = sum(sizes.values())
        return self._footprints[fixed]

    def _runs(self, access: Access, counts: Mapping[Index, int]) -> tuple[float, float]:
        """The separate runs of memory among so many values of each index, and the bytes in one."""
        axes = self.facts.axes(access)
        run = run_length(axes, counts)[0] if self.facts.memory(access.tensor).is_contiguous else 1
        elements = prod([coverage(axis, counts) for axis in axes])
        if axes and axes[0].is_indirect:
            patch = prod([coverage(axis, counts) for axis in takewhile(lambda axis: axis.is_indirect, axes)])
            run = min(patch**0.5, _MOST_NEIGHBOURS)
        return elements / run, run * access.dtype.itemsize

    def _spans(self, layout: Layout, is_whole: bool) -> dict[Index, int]:
        """How far one instruction of a warp reaches along each index."""
        spans = {digit.index: digit.size for digit in layout.vector if digit.index and is_whole}
        lanes = self.target.warp_size
        for index, size, step in layout.threads:
            if index and lanes > 1:
                spans[index] = min(size, lanes) * step
            lanes = ceil(lanes / size)
        return spans

    def _padded(self, access: Access, size: float, grain: int) -> float:
        """The bytes of the whole sectors or lines that a run touches, on average."""
        aligned = min(grain, self.layouts.memo.recall((_SECTOR_BYTES, access.tensor), self._alignment, access.tensor))
        weight = self.costs.straddling if grain > _SECTOR_BYTES else 1
        return ceil(size / aligned) * aligned + (grain - aligned) * weight

    def _alignment(self, tensor: Tensor) -> int:
        """Rows that are aligned for vectors are taken to start on sectors, unless a result's likely length says no."""
        order, _, elements, _ = self.facts.memory(tensor)
        if (known := elements * tensor.dtype.itemsize) < self.target.vector_bytes:
            return known
        lengths = [self.facts.likely_extents[tensor.shape[axis]] for axis in order]
        row = tensor.dtype.itemsize * prod(lengths[: 2 if lengths[0] == 2 else 1])
        is_ragged = row % _SECTOR_BYTES and any(tensor == each.tensor for each in self.nest.results)
        return known if is_ragged else 2 * known
