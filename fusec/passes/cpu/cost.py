"""Estimates a CPU kernel's time: the instructions of each micro-kernel, and the lines that it waits for."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from fusec.ir.dtypes import DType
from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div
from fusec.ir.nest import Nest
from fusec.ir.target import Atom
from fusec.ir.target.cpu import CpuTarget
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.instructions import Work, work_of
from fusec.passes.cpu.micro_kernel import MicroKernel
from fusec.passes.cpu.prefetching import lookaheads
from fusec.passes.cpu.schedule import CpuSchedule
from fusec.passes.cpu.stalls import Stalls
from fusec.passes.cpu.storage import live_bytes, storage_of
from fusec.passes.facts import Facts
from fusec.passes.lower.shared_memory import aligned_bytes
from fusec.passes.roofline import overlapped
from fusec.passes.schedule.estimate import Estimate
from fusec.passes.schedule.memo import Memo
from fusec.passes.tile.loop_splitting import block_count
from fusec.passes.tile.tiling import LONGEST_SINGLE_SUM


def floor_us(products: Sequence[tuple[Atom, float]], moved_bytes: int, target: CpuTarget) -> float:
    """The time of a kernel that wastes nothing, with so many multiply-adds for each atom."""
    costs = target.costs
    vectors = sum(points * atom.dtype.itemsize for atom, points in products) / max(32, target.vector_bytes)
    arithmetic = vectors * costs.arithmetic * costs.width(target.vector_bytes)
    each_byte = costs.memory_byte if moved_bytes > target.cache_bytes else costs.second_byte
    cycles = overlapped(arithmetic, moved_bytes * each_byte, norm=costs.memory_overlap)
    memory = moved_bytes / target.peak_memory_rate if moved_bytes > target.cache_bytes else 0
    on_all_cores = overlapped(cycles / target.processors, memory, norm=costs.overlap) + costs.waking
    return target.launch_us + min(cycles, on_all_cores) / target.cycles_per_us


class CpuEstimate(Estimate):
    target: CpuTarget

    def __init__(self, nest: Nest, schedule: CpuSchedule, facts: Facts, target: CpuTarget, memo: Memo) -> None:
        super().__init__(nest, facts, target)
        self.costs = target.costs
        self.blocking = blocking = Blocking(nest, schedule, facts, target, memo)
        self.work = len(blocking.micro_kernels)
        self._stored = storage_of(blocking)
        stored = self._stored.items()
        self._tile_bytes = {tile: aligned_bytes(storage.length * tile.dtype.itemsize) for tile, storage in stored}
        self.needs["cache"] = sum(self._tile_bytes.values()) / target.tile_bytes
        self.needs["terms"] = max(map(_single_terms, blocking.micro_kernels.values())) / LONGEST_SINGLE_SUM

    def add_up(self, memo: Memo) -> None:
        """Adds up the cycles of all blocks, by how many of the splittable loops are around them."""
        work = work_of(self.blocking)
        held, live = sum(self._tile_bytes.values()), live_bytes(self._stored, self._tile_bytes, self.blocking)
        self._stalls = Stalls(self.blocking, held, live, lookaheads(self.blocking, work))
        self._cycles = [self.blocks * self.costs.block] + [0.0] * len(self.splittable)
        triangle = self.blocks / prod([self.trips[index] for index in self.nest.grid])
        for operation, micro in self.blocking.micro_kernels.items():
            loops = self.blocking.loops[operation]
            levels = (*reversed(self.nest.grid), *[loop.index for loop in loops])
            depth = sum([loop in self.splittable for loop in loops])
            further = prod([self.reach(loop) / self.facts.likely(loop.index) for loop in loops if loop.bounds])
            self._cycles[depth] += further * triangle * self._operation(micro, work[operation], levels)

    def microseconds(self, counts: Sequence[int]) -> float:
        target = self.target
        blocks, cycles = self.blocks * block_count(self.nest, counts), self.cycles_on_one_core(counts)
        cores = 1 if self.nest.serial else min(target.processors, blocks)
        # Cores take blocks as they come, and end together but for the last few, which may be longer than the average.
        longest = cycles / blocks * self._unevenness(counts)
        rounds = (ceil_div(blocks, cores) + blocks / cores) / 2
        busy = max(longest, cycles / blocks * rounds) + self.costs.straggling * longest * (1 - 1 / cores)
        # Cores that only just keep up with main memory fall short of its rate.
        memory = self._stalls.missed_bytes / target.peak_memory_rate
        on_all_cores = overlapped(busy, memory, norm=self.costs.overlap) + self.costs.waking
        time = min(cycles, on_all_cores) / target.cycles_per_us + target.launch_us
        if counts:
            moved = (prod(counts) + 1) * self.result_bytes
            time += target.launch_us + moved * self.costs.last_byte / target.cycles_per_us / cores
        return time

    def cycles_on_one_core(self, counts: Sequence[int]) -> float:
        """The cycles of the whole kernel on one core, with its outer loops split `counts` ways."""
        cycles = sum([each * prod(counts[depth:]) for depth, each in enumerate(self._cycles)])
        triangle = block_count(self.nest, counts) / prod(counts)
        return triangle * overlapped(cycles, self._stalls.hidden_cycles, norm=self.costs.prefetch_overlap)

    def _unevenness(self, counts: Sequence[int]) -> float:
        """The work of the largest block over that of the average one."""
        tiles = [self.trips[i] * self.blocking.spans[i] / self.facts.likely(i) for i in self.nest.grid]
        trips = [self.trips[loop.index] for loop in self.splittable]
        return prod(tiles) * prod([ceil_div(each, ways) * ways / each for each, ways in zip(trips, counts)])

    def _operation(self, micro: MicroKernel, work: Work, levels: tuple[Index, ...]) -> float:
        calls = prod([self.trips[index] for index in levels])
        trips = calls * work.trips
        stalls = sum([self._stalls.cycles(each, part, levels, trips) for part in micro.parts for each in part.reach])
        return overlapped(calls * work.cycles, stalls, norm=self.costs.memory_overlap)


def _single_terms(micro: MicroKernel) -> float:
    """The number of terms that one float32 total takes."""
    return micro.terms if micro.value.dtype is DType.FLOAT32 else 0
