"""Estimates a kernel's time from what one block asks of a unit, and from how many blocks share the machine."""

from __future__ import annotations

from itertools import chain, repeat
from math import prod
from typing import NamedTuple

from fusec.ir.expr import Apply
from fusec.ir.graph import Read
from fusec.ir.integers import ceil_div
from fusec.ir.layout import count
from fusec.ir.nest import Body, Contract, Fold, Loop, Map, Nest, Reduce, Schedule
from fusec.ir.operators import FLOATING
from fusec.ir.target import Target
from fusec.passes.atoms import CHAINS_IN_FLIGHT
from fusec.passes.facts import Facts
from fusec.passes.layouts import Layouts
from fusec.passes.planning.occupancy import occupancy, pipelined_loops
from fusec.passes.planning.traffic import Traffic
from fusec.passes.splitting import share_counts, splittable_loops

# Instructions, or cycles where named so. These were fitted to timings of many schedules on Hopper.
_ADDRESS = 6
_FUNCTION_CALL = 25
_WIDENING = 6
# Storing a tile's mirror image takes this many times as long as storing the tile.
_MIRROR = 2
_LOOP_STEP = 24
_BLOCK_START = 45
_BARRIER_CYCLES = 45
_SHUFFLE_CYCLES = 30
# A GPU unit needs this many warps to keep its arithmetic, or its instruction issue, busy.
_WARPS_FOR_ARITHMETIC = 3.2
_WARPS_FOR_ISSUE = 13.5
# The norm in which simultaneous things add up: 1 would be no overlap at all, and infinity a perfect one.
_OVERLAP = 2.6


class Demand(NamedTuple):
    """Cycles of each of a unit's resources, and the cycles that it all takes for a block alone on its unit."""

    arithmetic: float = 0
    issue: float = 0
    shared: float = 0
    fetch: float = 0
    alone: float = 0

    def plus(self, other: Demand, times: float = 1) -> Demand:
        return Demand(*[own + times * added for own, added in zip(self, other)])

    def waiting(self, cycles: float) -> Demand:
        return Demand(*self[:-1], self.alone + cycles)


def overlapped(*cycles: float) -> float:
    return sum([each**_OVERLAP for each in cycles]) ** (1 / _OVERLAP)


class Cost:
    """The cost of a Nest before its sum is split, for any split."""

    def __init__(self, nest: Nest, schedule: Schedule, facts: Facts, target: Target) -> None:
        self.nest, self.stages, self.facts, self.target = nest, schedule.stages, facts, target
        self.layouts = Layouts(nest, schedule, facts, target)
        self.trips = {index: ceil_div(facts.bound(index), tile) for index, tile in nest.tiles.items()}
        self.blocks = nest.blocks(self.trips.__getitem__)
        self.occupancy = occupancy(nest, self.layouts, self.blocks, schedule.stages, target)
        self.traffic = Traffic(nest, self.layouts, self.trips, self.occupancy)
        self.warps = schedule.threads // target.warp
        self.barrier = _BARRIER_CYCLES * (self.warps > 1)
        self.pipelined = pipelined_loops(nest) if schedule.stages > 1 else set()
        # What a block does once, and what it does in each trip of the loops that can be split.
        self.once, self.each_trip = self._demand(_BLOCK_START), dict.fromkeys(splittable_loops(nest), Demand())
        body = self._body(nest.body, None)
        self.once = self.once.plus(body)
        if nest.mirrored and isinstance(store := nest.body[-1], Map):
            self.once = self.once.plus(self._pointwise(store), _MIRROR)

    def shares(self, fill: int) -> list[int]:
        """How many ways each of the outer loops is split."""
        trips = [self.trips[loop.index] for loop in self.each_trip]
        return [each for each in share_counts(fill * self.target.units, self.blocks, trips) if each > 1]

    def microseconds(self, fill: int) -> float:
        """With a split, this includes the kernel that adds the shares."""
        target, counts, block, trips = self.target, self.shares(fill), self.once, 1
        for (loop, trip), ways in zip(self.each_trip.items(), chain(counts, repeat(1))):
            trips *= ceil_div(self.trips[loop.index], ways)
            block = block.plus(trip, trips)
        shares = prod(counts)
        waves, rest = divmod(ceil_div(self.blocks * shares, target.units), self.occupancy.resident)
        cycles = waves * _wave(block, self.occupancy.resident) + (_wave(block, rest) if rest else 0)
        launches = 1
        if shares > 1:
            moved = self.facts.elements(self.nest.result.tensor) * self.nest.result.dtype.itemsize
            cycles, launches = cycles + (shares + 1) * moved / target.memory_rate + target.latency, 2
        return launches * target.launch_us + cycles / target.cycles_per_us

    def _body(self, body: Body, loop: Loop | None) -> Demand:
        """One trip. Its fetches wait together, or run beside all the rest if the loop is pipelined."""
        work = fetches = Demand()
        for statement in body:
            match statement:
                case Loop():
                    trip = self._body(statement.body, statement).plus(self._demand(_LOOP_STEP))
                    if statement in self.each_trip:
                        self.each_trip[statement] = trip
                    else:
                        work = work.plus(trip, self.trips[statement.index])
                case Fold(step, inner):
                    work = work.plus(self._body(inner, loop)).plus(self._ends_of_sum(step))
                case Contract():
                    work = work.plus(self._contract(statement))
                case Map() if statement.is_fetch:
                    fetches = fetches.plus(self._pointwise(statement))
                case Map() | Reduce():
                    waits = self.layouts.batches(statement)[1] if statement.reads or statement.gathers else 0
                    work = work.plus(self._pointwise(statement)).waiting(waits * self.target.latency)
        if not fetches.alone:
            return work
        arrival = self.target.latency + fetches.alone
        if loop not in self.pipelined:
            return work.plus(fetches).waiting(self.target.latency + 2 * self.barrier)
        self.once = self.once.waiting(arrival)
        alone = overlapped(work.alone, max(fetches.alone, arrival / (self.stages - 1))) + self.barrier
        return work.plus(fetches)._replace(alone=alone)

    def _demand(self, instructions: float, shared_bytes: float = 0, arithmetic: float = 0, fetch: float = 0) -> Demand:
        """From one warp's instructions and bytes, and the whole block's cycles of arithmetic and fetching."""
        target = self.target
        issue, shared = self.warps * instructions / target.issue_rate, self.warps * shared_bytes / target.shared_rate
        if target.is_simd:
            return Demand(arithmetic, issue, shared, fetch, overlapped(arithmetic, issue, shared, fetch))
        starved = arithmetic * max(1, _WARPS_FOR_ARITHMETIC / self.warps), issue * max(1, _WARPS_FOR_ISSUE / self.warps)
        return Demand(arithmetic, issue, shared, fetch, overlapped(*starved, shared, fetch))

    def _contract(self, contract: Contract) -> Demand:
        covering, target = self.layouts.coverings[contract], self.target
        atom = contract.atom
        products = prod([size for _, size in atom.digits]) * (1 if atom.instruction else target.warp)
        arithmetic = self.warps * covering.instructions * products / atom.rate
        if target.is_simd:
            arithmetic *= max(1, CHAINS_IN_FLIGHT / count(covering.repeats))
        loads = moved = 0
        for operand, layout in zip(covering.operands, (covering.a, covering.b)):
            matrices = self.layouts.matrices(operand, layout, atom.operands) if atom.instruction else None
            loads += count((matrices.rows if matrices else layout).registers)
            loads += layout.slots * _WIDENING * (operand.dtype is not atom.operands)
            moved += layout.slots * operand.dtype.itemsize
        loads, moved = (each * count(covering.passes + covering.slices) for each in (loads, moved))
        if target.is_simd:
            loads, moved = loads + 2 * count(covering.c.registers), moved + 2 * covering.c.slots * atom.dtype.itemsize
        return self._demand(covering.instructions + loads, moved * target.warp, arithmetic)

    def _pointwise(self, operation: Map | Reduce) -> Demand:
        layout, target = self.layouts.of[operation], self.target
        vectors, lanes = (count(layout.registers), count(layout.vector)) if target.is_simd else (layout.slots, 1)
        operators = [node.operator for node in operation.nodes if isinstance(node, Apply)]
        calls = sum([name in FLOATING and name != "fma" and not (name == "divide" and lanes > 1) for name in operators])
        instructions = vectors * (
            1 + len(operators) + lanes * (calls * _FUNCTION_CALL + len(operation.gathers) * _ADDRESS)
        )

        on_chip = [read.dtype for read in operation.tile_reads if not self.layouts.is_in_registers(read, layout)]
        if operation.target in self.layouts.in_shared:
            is_reworked = self.layouts.copied_ahead(operation) and not isinstance(operation.value, Read)
            on_chip += [operation.value.dtype] * (3 if is_reworked else 1)
        instructions += len(on_chip) * count(layout.registers)
        shared_bytes = sum([dtype.itemsize for dtype in on_chip]) * layout.slots * target.warp
        fetch = 0.0
        for access in self.layouts.memory_accesses(operation):
            pieces, line_bytes = self.traffic.pieces(access, layout)
            instructions += pieces * (2 if target.is_simd else _ADDRESS)
            shared_bytes += pieces * line_bytes
            fetch += self.traffic.cycles(access, operation)
        demand = self._demand(instructions, shared_bytes, fetch=fetch)
        return demand.waiting(self.barrier) if on_chip and operation.tile_reads else demand

    def _ends_of_sum(self, step: Contract | Reduce) -> Demand:
        layout = self.layouts.in_registers[step.target]
        moves, waits = layout.slots * (step.target in self.layouts.in_shared), 0
        if isinstance(step, Reduce):
            shuffles, rounds = self.layouts.of[step].exchanges(step.summed, self.target.warp)
            lanes = count(self.layouts.of[step].vector) // count(layout.vector)
            moves += layout.slots * (lanes - 1 + len(shuffles) + sum([size + 1 for _, size in rounds]))
            waits = len(shuffles) * _SHUFFLE_CYCLES + len(rounds) * _BARRIER_CYCLES
        start = count(layout.registers) if self.target.is_simd else layout.slots
        return self._demand(start + 2 * moves, moves * self.target.warp * step.target.dtype.itemsize).waiting(waits)


def _wave(block: Demand, together: int) -> float:
    """Blocks on one unit fill each other's waits, until some resource is always busy."""
    return overlapped(block.alone, (together**_OVERLAP - 1) ** (1 / _OVERLAP) * overlapped(*block[:-1]))
