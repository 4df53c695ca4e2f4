"""The cost model's view of main memory: what a kernel's accesses move, and how fast a unit can get it."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from fusec.ir.graph import Index, Read
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Contract, Map, Nest, Reduce, operations
from fusec.passes.layouts import Layouts
from fusec.passes.planning.occupancy import Occupancy

# Each separate run of memory costs as much as this many more cache lines.
_RUN_OVERHEAD = 0.8
# How much of the time in the faster of cache and main memory is not hidden behind the slower.
_SERIAL_SHARE = 0.25
# The share of the first-level cache that can wait for loads.
_IN_FLIGHT = 0.5


class Traffic:
    def __init__(self, nest: Nest, layouts: Layouts, trips: Mapping[Index, int], occupancy: Occupancy) -> None:
        self.nest, self.layouts, self.facts, self.target = nest, layouts, layouts.facts, layouts.target
        self.trips, self.occupancy = trips, occupancy
        self.miss_ratio = self._miss_ratio()

    def pieces(self, access: Read, layout: Layout) -> tuple[int, int]:
        """The instructions that a thread spends on an access, and the bytes of cache lines that each one touches."""
        along, layout = self.facts.contiguous_run(access)[0], layout.along(self.facts.order(access))
        if self.target.is_simd:
            return count(layout.registers) if all(digit.index == along for digit in layout.vector) else layout.slots, 0
        is_whole = self.layouts.moves_whole_vectors(access, layout)
        rows, lanes, run = 1, self.target.warp, count(layout.vector) if is_whole else 1
        for digit in layout.threads:
            size, lanes = min(digit.size, lanes), max(1, lanes // digit.size)
            if digit.index and digit.index == along and size > 1:
                run = max(run, size * digit.step)
            elif digit.index:
                rows *= size
        lines = rows * ceil_div(run * access.dtype.itemsize, self.target.line_bytes)
        return count(layout.registers) if is_whole else layout.slots, lines * self.target.line_bytes

    def cycles(self, access: Read, operation: Map | Reduce) -> float:
        """To move one tile of an access, while all the other units do the same."""
        target, order = self.target, self.facts.order(access)
        elements = self._tile_elements(order)
        size, (run, cut) = elements * access.dtype.itemsize, self._run(access, order)
        moved = size + elements / run * _RUN_OVERHEAD * target.line_bytes
        # The rest of a line is wasted, unless the next block or the next trip of a loop wants it.
        missed = max(size, elements / run * target.line_bytes) if cut in self.nest.grid[1:] else size
        rate = target.fetch_rate
        is_wide = count(self.layouts.of[operation].vector) * access.dtype.itemsize == target.vector_bytes
        if (
            target.latency
            and access != operation.target
            and not (is_wide and access == self.layouts.copied_ahead(operation))
        ):
            # All but the widest copies wait in the first-level cache, which is what shared memory leaves over.
            spare = target.on_chip_bytes - self.occupancy.resident * self.occupancy.shared_bytes
            rate = min(rate, _IN_FLIGHT * max(spare, target.on_chip_bytes - target.shared_bytes) / target.latency)
        times = moved / rate, missed * self.miss_ratio * target.units / target.memory_rate
        return max(times) + _SERIAL_SHARE * min(times)

    def _tile_elements(self, indices: list[Index]) -> int:
        return prod([min(self.nest.tiles[index], self.facts.bound(index)) for index in indices])

    def _trips(self, indices: list[Index]) -> int:
        return prod([self.trips[index] for index in indices])

    def _run(self, access: Read, order: list[Index]) -> tuple[int, Index | None]:
        """How many of a tile's elements are adjacent in memory, and the index whose tile ends the run."""
        if not self.facts.memory(access.tensor).is_contiguous:
            return 1, None
        for length, index in enumerate(order, 1):
            if self.nest.tiles[index] < self.facts.bound(index):
                return self._tile_elements(order[:length]), index
        return self._tile_elements(order), None

    def _miss_ratio(self) -> float:
        """The share of all accesses that reaches main memory. Blocks that run together share what they read through
        the cache, but what a loop reads again is still there only if all the running blocks' parts fit."""
        grid, running = list(self.nest.grid), self.target.units * self.occupancy.resident
        missed: dict[object, float] = {}
        accessed = 0
        for operation, loops in operations(self.nest.body):
            around = [loop.index for loop in loops]
            for access in [] if isinstance(operation, Contract) else self.layouts.memory_accesses(operation):
                order, itemsize = self.facts.order(access), access.dtype.itemsize
                accessed += self._tile_elements(order) * itemsize * self._trips(grid + around)
                size = min(prod(map(self.facts.bound, order)), self.facts.elements(access.tensor)) * itemsize
                parts = self._trips([index for index in grid if index in order])
                evicted = min(1, size * min(1, running / parts) / self.target.cache_bytes) ** 2
                times = 1 + evicted * (self._trips([index for index in around if index not in order]) - 1)
                key = access.tensor, tuple([at.offset for at in access.subscripts])
                missed[key] = max(missed.get(key, 0), size * times)
        total = sum(missed.values())
        return total * min(1, total / self.target.cache_bytes) / accessed
