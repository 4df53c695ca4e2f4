"""The cost model's view of a CPU's caches: from which one each access gets its lines, and in what runs."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from fusec.ir.expr import Expr
from fusec.ir.graph import Gather, Index, Read
from fusec.ir.layout import Layout, count
from fusec.ir.nest import TileRead
from fusec.passes.cpu.blocking import FILL_BUFFERS, LONG_PASS, Blocking
from fusec.passes.cpu.micro_kernel import Access, MicroKernel
from fusec.passes.cpu.prefetching import Lookahead, anonymous
from fusec.passes.facts import run_length

_FIRST_CACHE_BYTES = 32 << 10
# A core's prefetchers follow this many runs of memory at once.
_STREAMS = 12
_SHORT_ROW_BYTES = 1024


class Stalls:
    """Prices a kernel's accesses one by one, and keeps totals of what prefetching hides and main memory brings."""

    def __init__(self, blocking: Blocking, held_bytes: int, live_bytes: int, lookaheads: Iterable[Lookahead]) -> None:
        self._blocking, self._facts, self._target = blocking, blocking.facts, blocking.target
        self._trips, self._held, self._costs = blocking.trips, held_bytes, blocking.target.costs
        self._reads = {
            read.tensor: read for micro in blocking.parts for read in micro.reach if not isinstance(read, TileRead)
        }
        self._prefetched: dict[Access, float] = {each.read: each.fraction for each in lookaheads}
        self._evicted = 1 - self._cached(held_bytes, _FIRST_CACHE_BYTES)
        """The fraction of the tiles that the first cache cannot hold."""
        self._spilled = max(0, 1 - _FIRST_CACHE_BYTES / max(1, live_bytes))
        """The same fraction of only those tiles that are needed at once."""
        self._further = self._prices(held_bytes)[0] - self._costs.second_byte
        """The cycles that a byte of those costs beyond one from the second cache."""
        self.hidden_cycles = 0.0
        """The cycles of the accesses priced so far that prefetching hides behind the products."""
        self._footprints: dict[tuple[Index, ...], float] = {}
        self._met: set[tuple[Expr, tuple[Index, ...]]] = set()
        self.missed_bytes = 0.0
        """The bytes that the accesses priced so far bring from main memory."""

    def cycles(self, access: Access, micro: MicroKernel, levels: tuple[Index, ...], trips: float) -> float:
        """The wait for one access of a micro-kernel with so many innermost `trips` in all, inside the `levels` of
        loops."""
        if not isinstance(access, TileRead):
            cycles = self._from_memory(access, micro, levels)
            hidden = cycles * self._prefetched.get(access, 0) * self._costs.prefetched
            self.hidden_cycles += hidden
            return cycles - hidden
        return self._from_cache(access, micro, prod([self._trips[index] for index in levels]), trips)

    def _from_cache(self, read: TileRead, micro: MicroKernel, calls: float, trips: float) -> float:
        """The wait for a tile. It comes once for each call, or for each pass if too much lies between two uses."""
        indices, itemsize = read.indices, read.dtype.itemsize
        size = prod([self._facts.likely(index) / self._trips[index] for index in indices]) * itemsize
        moved = calls * size * self._evicted
        further = moved * self._further
        if read is micro.target and micro.summed and micro.terms < LONG_PASS:  # its few terms cannot hide its stores
            further += calls * size * self._spilled * self._costs.second_store_byte
        if micro.summed and read is not micro.target:
            part = itemsize * prod([d.size for d in micro.layout.vector + micro.layout.registers if d.index in indices])
            again = trips * part
            for digit in micro.layout.outer:
                if digit.index not in indices and digit.size > 1:
                    moved = max(moved, again * (1 - self._cached(part, _FIRST_CACHE_BYTES)))
                    break
                part *= digit.size
        return moved * self._costs.second_byte + further

    def _from_memory(self, read: Read | Gather, micro: MicroKernel, levels: tuple[Index, ...]) -> float:
        """Gives the cycles spent waiting for an array.

        A loop that does not index the array reads it again, from whichever cache holds one trip's data. So does a later
        operation of the same block.
        """
        size, (run, streams) = self._facts.size(read), self._run(read, micro, levels)
        ragged = 1 + (self._target.line_bytes - read.dtype.itemsize) / run
        unforeseen = self._costs.unforeseen_byte / (1 + run * streams / self._costs.ramp_bytes)

        def each_byte(footprint: float, times: float) -> float:
            moving, starting = self._prices(footprint)
            missed = 1 - self._cached(footprint, self._target.cache_bytes)
            self.missed_bytes += times * size * missed
            return times * ((moving + missed * unforeseen) * ragged + starting / run)

        if read is not micro.target and (since := self._last_met(read, levels)) is not None:
            trips = prod([self._trips[index] for index in levels if index not in self._facts.order(read)])
            return size * each_byte(self._footprint(since) + self._held, trips)
        cycles, times = each_byte(self._footprint(()), 1), 1.0
        if isinstance(read, Gather):  # it may want an element many times
            times = prod([axis.extent for axis in self._facts.axes(read)]) * read.dtype.itemsize / size
            cycles += each_byte(size, times - 1)
        order = self._facts.order(read)
        for depth, index in enumerate(levels, 1):
            if index not in order:
                between = min(self._footprint(levels[:depth]) * self._costs.conflicts, self._footprint(())) + self._held
                cycles += each_byte(between, times * (self._trips[index] - 1))
                times *= self._trips[index]
        if read is micro.target:
            fresh = 1 - self._cached(size, 2 * self._target.cache_bytes)
            cycles = cycles * self._costs.written + self._costs.fresh_byte * fresh
        return size * cycles

    def _last_met(self, read: Read | Gather, levels: tuple[Index, ...]) -> tuple[Index, ...] | None:
        """If an earlier operation has read the same elements: the levels in one trip of which both do so."""
        grid = self._blocking.nest.grid[::-1]
        own = [index for index in self._facts.order(read) if index not in grid]
        keys = {(read, levels): levels, (anonymous(read, own), grid): grid}
        found = next((since for key, since in keys.items() if key in self._met), None)
        self._met.update(keys)
        return found

    def _prices(self, footprint: float) -> tuple[float, float]:
        """The cycles for a byte and for a run's start, among data of this size."""
        second = self._cached(footprint, self._target.l2_bytes)
        last = (1 - second) * self._cached(footprint, self._target.cache_bytes)
        memory = 1 - second - last
        return (
            second * self._costs.second_byte + last * self._costs.last_byte + memory * self._costs.memory_byte,
            second * self._costs.second_run + last * self._costs.last_run + memory * self._costs.memory_run,
        )

    def _footprint(self, fixed: tuple[Index, ...]) -> float:
        """The bytes of main memory that are touched within one tile of these indices."""
        if fixed not in self._footprints:
            self._footprints[fixed] = sum(
                self._facts.size(read) / prod([self._trips[i] for i in self._facts.order(read) if i in fixed])
                for read in self._reads.values()
            )
        return self._footprints[fixed]

    def _run(self, read: Read | Gather, micro: MicroKernel, levels: tuple[Index, ...]) -> tuple[float, float]:
        """Gives the bytes in a run of adjacent elements, and the number of runs that are read in turns.

        A run ends where the core has touched more other runs than its prefetcher can follow.
        """
        itemsize, axes, spans = read.dtype.itemsize, self._facts.axes(read), self._blocking.spans
        if not self._facts.memory(read.tensor).is_contiguous:
            return itemsize, 1
        if any(axis.is_indirect for axis in axes):  # subscripts are seldom so random that no line serves twice
            return max(run_length(axes, spans)[0] * itemsize, self._target.line_bytes / 2), FILL_BUFFERS
        inner = Layout(micro.layout.vector, micro.layout.registers)
        counts = {index: min(inner.reach(index), spans[index]) for index in self._facts.order(read)}
        # Rows that are taken by turns are separate runs, though one may follow the other in memory.
        rows = {index: 1 for index in counts if index != axes[0].index and counts[index] > 1}
        loops = [(digit.index, spans[digit.index]) for digit in micro.layout.outer if digit.index]
        run = run_length(axes, counts | rows)[0]
        streams, most_runs = prod(counts.values()) / run, max(_STREAMS, count(inner.vector))
        for index, length in (*loops, *((index, self._facts.likely(index)) for index in reversed(levels))):
            if index in counts:
                if (open_runs := prod(counts.values()) / run) > most_runs:
                    break
                counts[index], before = length, run
                run = run_length(axes, counts | rows)[0]
                # A sum's loop that hops between short rows teaches the prefetchers its stride, and they fetch in vain.
                hops = index in micro.summed and length > 1 and run == before and run * itemsize < _SHORT_ROW_BYTES
                if hops and read not in self._prefetched:
                    break
                streams = open_runs if run > before else streams
        # What a short run leaves of its lines is still cached when the rest of the tile wants it.
        least = min(run_length(axes, spans)[0] * itemsize, self._target.line_bytes)
        return max(run * itemsize, least), min(streams, FILL_BUFFERS)

    def _cached(self, size: float, room: float) -> float:
        """The fraction of data of this size that stays in a cache."""
        return 1 - min(1, size * self._costs.crowding / room) ** 3
