"""Estimates a kernel's time from what one block asks of a unit, and from how many blocks share the machine."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from fusec.ir.expr import Apply
from fusec.ir.graph import Index, Read
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Body, Contract, Fold, Loop, Map, Nest, Reduce, Schedule, operations
from fusec.ir.operators import FLOATING
from fusec.ir.target import Target
from fusec.passes.atoms import CHAINS_IN_FLIGHT
from fusec.passes.facts import Facts
from fusec.passes.layouts import Layouts
from fusec.passes.occupancy import occupancy, pipelined_loops
from fusec.passes.tiling import outermost_sum

# Instructions, or cycles where named so.
_ADDRESS = 5
_FUNCTION_CALL = 25
_LOOP_STEP = 25
_BLOCK_START = 100
_BARRIER_CYCLES = 60
_SHUFFLE_CYCLES = 30
# A GPU unit needs this many warps to keep its arithmetic, or its instruction issue, busy.
_WARPS_FOR_ARITHMETIC = 5
_WARPS_FOR_ISSUE = 12
_LINE_BYTES = 128
# Each separate run of memory costs as much as this many more bytes.
_RUN_OVERHEAD_BYTES = 24


class Demand(NamedTuple):
    """Cycles of each of a unit's resources, and the cycles that it all takes for a block alone on its unit."""

    arithmetic: float = 0
    issue: float = 0
    shared: float = 0
    fetch: float = 0
    alone: float = 0

    def plus(self, other: Demand, times: float = 1) -> Demand:
        return Demand(*[own + times * added for own, added in zip(self, other)])


def overlapped(*cycles: float) -> float:
    """The time of things that run side by side, though never perfectly."""
    return sum([each**3 for each in cycles]) ** (1 / 3)


def share_count(fill: int, units: int, tiles: int, trips: int) -> int:
    """How many ways a sum of `trips` steps is split, when the result has `tiles` tiles."""
    return max(1, min(fill * units // tiles, trips))


class Cost:
    """The cost of a Nest before its sum is split, for any split."""

    def __init__(self, nest: Nest, schedule: Schedule, facts: Facts, target: Target) -> None:
        self.nest, self.stages, self.facts, self.target = nest, schedule.stages, facts, target
        self.layouts = Layouts(nest, schedule, facts, target)
        self.occupancy = occupancy(nest, self.layouts, schedule.stages, target)
        self.warps = schedule.threads // target.warp
        self.pipelined = pipelined_loops(nest) if schedule.stages > 1 else set()
        self.blocks = prod(map(self.trips, nest.grid))
        self.splittable = outermost_sum(nest)
        self.split_step = Demand()
        self.fixed = self._body(nest.body, None).plus(self._instructions(_BLOCK_START))
        self.traffic = self._traffic()

    def trips(self, index: Index) -> int:
        return ceil_div(self.facts.bound(index), self.nest.tiles[index])

    def shares(self, fill: int) -> int:
        return (
            share_count(fill, self.target.units, self.blocks, self.trips(self.splittable.index))
            if self.splittable
            else 1
        )

    def microseconds(self, fill: int) -> float:
        """With a split, this includes the kernel that adds the shares."""
        target, shares, block = self.target, self.shares(fill), self.fixed
        if self.splittable:
            block = block.plus(self.split_step, ceil_div(self.trips(self.splittable.index), shares))
        waves, rest = divmod(ceil_div(self.blocks * shares, target.units), self.occupancy.resident)
        cycles = waves * self._wave(block, self.occupancy.resident) + (self._wave(block, rest) if rest else 0)
        cycles = overlapped(cycles, self.traffic / target.memory_rate)
        launches = 1
        if shares > 1:
            store = self.nest.body[-1]
            assert isinstance(store, Map) and isinstance(store.target, Read)
            moved = (shares + 1) * self.facts.elements(store.target.tensor) * store.target.dtype.itemsize
            cycles, launches = cycles + target.latency + moved / target.memory_rate, 2
        return launches * target.launch_us + cycles / target.cycles_per_us

    @staticmethod
    def _wave(block: Demand, together: int) -> float:
        """Blocks on one unit fill each other's waits, until some resource is always busy."""
        return (block.alone**3 + (together**3 - 1) * overlapped(*block[:-1]) ** 3) ** (1 / 3)

    def _body(self, body: Body, loop: Loop | None) -> Demand:
        """One trip. Fetches wait together, or run beside everything else if the loop is pipelined."""
        total = fetches = Demand()
        for statement in body:
            match statement:
                case Loop():
                    step = self._body(statement.body, statement).plus(self._instructions(_LOOP_STEP))
                    if statement is self.splittable:
                        self.split_step = step
                    else:
                        total = total.plus(step, self.trips(statement.index))
                    if statement in self.pipelined and loop is None:
                        total = total.plus(Demand(alone=self.target.latency))
                case Fold(step, inner):
                    total = total.plus(self._body(inner, loop)).plus(self._finish(step))
                case Contract():
                    total = total.plus(self._contract(statement))
                case Map() if statement.is_fetch:
                    fetches = fetches.plus(self._pointwise(statement))
                case Map() | Reduce():
                    waits = (
                        self.target.latency
                        * self.layouts.batches(statement)[1]
                        * bool(statement.reads or statement.gathers)
                    )
                    total = total.plus(self._pointwise(statement)).plus(Demand(alone=waits))
        if not fetches.alone:
            return total
        both = total.plus(fetches)
        if loop not in self.pipelined:
            return both.plus(Demand(alone=self.target.latency + 2 * self._barrier))
        return both._replace(
            alone=overlapped(total.alone, fetches.alone, self.target.latency / (self.stages - 1)) + self._barrier
        )

    @property
    def _barrier(self) -> float:
        return _BARRIER_CYCLES * (self.warps > 1)

    def _demand(
        self, instructions: float, arithmetic: float = 0, shared_bytes: float = 0, fetched_bytes: float = 0
    ) -> Demand:
        """`instructions` and `shared_bytes` are one warp's; the others are the block's."""
        target = self.target
        issue = self.warps * instructions / target.issue_rate
        shared, fetch = self.warps * shared_bytes / target.shared_rate, fetched_bytes / target.fetch_rate
        starved = [
            1 if target.is_simd else max(1, need / self.warps) for need in (_WARPS_FOR_ARITHMETIC, _WARPS_FOR_ISSUE)
        ]
        return Demand(
            arithmetic, issue, shared, fetch, overlapped(arithmetic * starved[0], issue * starved[1], shared, fetch)
        )

    def _instructions(self, instructions: int) -> Demand:
        return self._demand(instructions / 5 if self.target.is_simd else instructions)

    def _contract(self, contract: Contract) -> Demand:
        covering, target = self.layouts.coverings[contract], self.target
        atom, passes = covering.atom, count(covering.passes)
        products = prod([size for _, size in atom.digits]) * (1 if atom.instruction else target.warp)
        arithmetic = self.warps * covering.instructions * products / atom.rate
        if target.is_simd:
            arithmetic *= max(1, CHAINS_IN_FLIGHT / count(covering.repeats))
        moves = [(layout, passes * count(covering.slices)) for layout in (covering.a, covering.b)]
        moves += [(covering.accumulators, 2 * passes)] if covering.passes else []
        loads = sum([count(layout.registers) * times for layout, times in moves])
        elements = sum([layout.slots * times for layout, times in moves])
        return self._demand(covering.instructions + loads, arithmetic, elements * target.warp * atom.dtype.itemsize)

    def _pointwise(self, operation: Map | Reduce) -> Demand:
        layout, target = self.layouts.of[operation], self.target
        calls = _FUNCTION_CALL * (count(layout.vector) if target.is_simd else 1)
        operators = [node.operator for node in operation.nodes if isinstance(node, Apply)]
        each = sum([calls if name in FLOATING and name not in ("divide", "fma") else 1 for name in operators])
        each += _ADDRESS * len(operation.gathers) * count(layout.vector) + 1
        instructions = each * (count(layout.registers) if target.is_simd else layout.slots)

        on_chip = [read.dtype for read in operation.tile_reads if not self.layouts.is_in_registers(read, layout)]
        if operation.target in self.layouts.in_shared:
            is_copy = isinstance(operation.value, Read)
            on_chip += [operation.value.dtype] * (1 if is_copy or not operation.reads or target.is_simd else 3)
        shared_bytes = sum([dtype.itemsize for dtype in on_chip]) * layout.slots * target.warp
        instructions += len(on_chip) * count(layout.registers)
        fetched = 0.0
        for access in self.layouts.memory_accesses(operation):
            order = self.facts.order(access)
            pieces, lines = self._pieces(access, layout.along(order))
            instructions += pieces * (2 if target.is_simd else _ADDRESS)
            shared_bytes += 0 if target.is_simd else pieces * lines * _LINE_BYTES
            fetched += self._tile_bytes(access, order)
        demand = self._demand(instructions, 0, shared_bytes, fetched)
        return demand.plus(Demand(alone=self._barrier)) if on_chip and operation.tile_reads else demand

    def _pieces(self, access: Read, layout: Layout) -> tuple[int, int]:
        """How many instructions one thread spends on an access, and how many cache lines a warp touches in each."""
        along = self.facts.contiguous_run(access)[0]
        if self.target.is_simd:
            return count(layout.registers) if all(digit.index == along for digit in layout.vector) else layout.slots, 1
        is_whole = self.layouts.moves_whole_vectors(access, layout)
        lines, lanes, run = 1, self.target.warp, count(layout.vector) if is_whole else 1
        for digit in layout.threads:
            size, lanes = min(digit.size, lanes), max(1, lanes // digit.size)
            if digit.index is not None and digit.index == along:
                run = max(run, size * digit.step) if size > 1 else run
            elif digit.index is not None:
                lines *= size
        return count(layout.registers) if is_whole else layout.slots, lines * ceil_div(
            run * access.dtype.itemsize, _LINE_BYTES
        )

    def _tile_bytes(self, access: Read, order: list[Index]) -> float:
        sizes = [min(self.nest.tiles[index], self.facts.bound(index)) for index in order]
        run = 1
        if self.facts.memory(access.tensor).is_contiguous:
            for index, size in zip(order, sizes):
                run *= size
                if size < self.facts.bound(index):
                    break
        return prod(sizes) * (access.dtype.itemsize + _RUN_OVERHEAD_BYTES / run)

    def _finish(self, step: Contract | Reduce) -> Demand:
        layout = self.layouts.in_registers[step.target]
        moves, waits = layout.slots * (step.target in self.layouts.in_shared), 0.0
        if isinstance(step, Reduce):
            shuffles, rounds = self.layouts.of[step].exchanges(step.summed, self.target.warp)
            moves += layout.slots * (len(shuffles) + sum([size + 1 for _, size in rounds]))
            moves += layout.slots * (count(self.layouts.of[step].vector) // count(layout.vector) - 1)
            waits = len(shuffles) * _SHUFFLE_CYCLES + len(rounds) * _BARRIER_CYCLES
        start = count(layout.registers) if self.target.is_simd else layout.slots
        return self._demand(start + 2 * moves, 0, moves * self.target.warp * step.target.dtype.itemsize).plus(
            Demand(alone=waits)
        )

    def _traffic(self) -> float:
        """Bytes to and from main memory. Blocks that run together share what they read through the cache, but what
        a loop reads again is still cached only if all the running blocks' parts fit."""
        running = min(self.blocks, self.target.units * self.occupancy.resident)
        moved: dict[object, float] = {}
        for operation, loops in operations(self.nest.body):
            for access in [] if isinstance(operation, Contract) else self.layouts.memory_accesses(operation):
                order = self.facts.order(access)
                size = (
                    min(prod(map(self.facts.bound, order)), self.facts.elements(access.tensor)) * access.dtype.itemsize
                )
                parts = prod([self.trips(index) for index in self.nest.grid if index in order])
                is_evicted = size * min(1, running / parts) > self.target.cache_bytes
                times = prod([self.trips(loop.index) for loop in loops if loop.index not in order]) if is_evicted else 1
                key = access.tensor, tuple([at.offset for at in access.subscripts])
                moved[key] = max(moved.get(key, 0), size * times)
        return sum(moved.values())
