"""Estimates a kernel's time from what one block asks of a unit, and from how many blocks share the machine."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, repeat
from math import prod
from typing import NamedTuple

from fusec.ir.expr import Apply
from fusec.ir.graph import Index, Read
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Body, Contract, CrossRead, Fold, Loop, Map, Nest, Reduce, Schedule, Tile
from fusec.ir.operators import FLOATING
from fusec.ir.target import Target
from fusec.passes.atoms import CHAINS_IN_FLIGHT
from fusec.passes.banks import BANK_BYTES
from fusec.passes.facts import Facts
from fusec.passes.layouts import Layouts
from fusec.passes.planning.constants import constants_for
from fusec.passes.planning.occupancy import occupancy, pipelined_loops
from fusec.passes.planning.traffic import Traffic
from fusec.passes.splitting import block_count, share_counts, splittable_loops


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


def overlapped(*cycles: float, norm: float) -> float:
    return sum([each**norm for each in cycles]) ** (1 / norm)


class Cost:
    """The cost of a Nest before its outer loops are shared out, for any such split."""

    def __init__(self, nest: Nest, schedule: Schedule, facts: Facts, target: Target) -> None:
        self.nest, self.schedule, self.facts, self.target = nest, schedule, facts, target
        self.constants = constants_for(target)
        self.layouts = Layouts(nest, schedule, facts, target)
        self.trips = {index: ceil_div(facts.likely(index), tile) for index, tile in nest.tiles.items()}
        self.blocks = nest.blocks(self.trips.__getitem__)
        self.occupancy = occupancy(nest, self.layouts, schedule.stages, target)
        self.traffic = Traffic(nest, self.layouts, self.trips, self.occupancy, schedule.swept)
        self.warps = schedule.threads // target.warp
        self.pipelined = pipelined_loops(nest) if schedule.stages > 1 else set()

    def add_up(self) -> None:
        """What a block does once, and in each trip of the loops that can be split. `microseconds` needs it."""
        self.barrier = self.constants.barrier * (self.warps > 1)
        self.once = self._demand(self.constants.block_start).waiting(self.constants.block_launch)
        self.each_trip = dict.fromkeys(splittable_loops(self.nest), Demand())
        body = self._body(self.nest.body, ())
        self.once = self.once.plus(body)
        if self.nest.mirrored:
            self.once = self.once.plus(self._pointwise(self.nest.store, ()), self.constants.mirror)
        self.memory_cycles = self.traffic.memory_cycles()

    def shares(self, fill: int) -> list[int]:
        """How many ways each of the outer loops is split."""
        counts = share_counts(self.nest, fill * self.target.units, self.trips.__getitem__)
        while counts and counts[-1] == 1:
            counts.pop()
        return counts

    def microseconds(self, fill: int) -> float:
        """With a split sum, this includes the kernel that adds the shares."""
        target, counts, block, trips = self.target, self.shares(fill), self.once, 1
        for (loop, trip), ways in zip(self.each_trip.items(), chain(counts, repeat(1))):
            trips *= ceil_div(self.trips[loop.index], ways)
            block = block.plus(trip, trips)
        blocks, resident = self.blocks * block_count(self.nest, counts), self.occupancy.resident
        waves, rest = divmod(ceil_div(blocks, target.units), resident)
        # The last wave may be too thin to keep main memory busy.
        in_full = min(1, waves * resident * target.units / blocks)
        parts = [(waves * self._wave(block, resident), in_full), (self._wave(block, rest) if rest else 0, 1 - in_full)]
        cycles = sum(
            [overlapped(own, share * self.memory_cycles, norm=self.constants.memory_overlap) for own, share in parts]
        )
        launches = 1
        if counts and not isinstance(self.nest.body[-1], Loop):
            moved = (prod(counts) + 1) * self.facts.size(self.nest.result)
            cycles, launches = cycles + moved / target.memory_rate + target.latency, 2
        return launches * target.launch_us + cycles / target.cycles_per_us

    def _body(self, body: Body, loops: tuple[Loop, ...]) -> Demand:
        """One trip. Its fetches wait together, or run beside all the rest if the loop is pipelined."""
        work = fetches = Demand()
        ahead, exposed = self.schedule.stages - 1, 0.0
        for statement in body:
            match statement:
                case Loop():
                    trip = self._body(statement.body, (*loops, statement)).plus(self._demand(self.constants.loop_step))
                    if statement in self.each_trip:
                        self.each_trip[statement] = trip
                    else:
                        work = work.plus(trip, self.trips[statement.index])
                case Fold(step, inner):
                    work = work.plus(self._body(inner, loops)).plus(self._ends_of_sum(step))
                case Contract():
                    work = work.plus(self._contract(statement))
                case Map() if statement.is_fetch:
                    fetches = fetches.plus(fetch := self._pointwise(statement, loops))
                    if statement.value != (copied := self.layouts.copied_ahead(statement)):
                        # All warps finish the tile just before the barrier, and registers hold only one step's loads.
                        exposed += self.constants.producing * self._overlapped(fetch.issue, fetch.shared)
                        loaded = [read for read in statement.reads if read != copied]
                        ahead = (
                            1 if any(len(self.facts.order(read)) == len(statement.domain) for read in loaded) else ahead
                        )
                case Map() | Reduce():
                    waits = self.layouts.batches(statement)[1] if statement.reads or statement.gathers else 0
                    work = work.plus(self._pointwise(statement, loops)).waiting(
                        waits * self.target.latency * self.constants.wait
                    )
        if not fetches.alone:
            return work
        latency = self.target.latency * self.constants.copy_wait
        arrival = latency + fetches.alone
        if not loops or loops[-1] not in self.pipelined:
            return work.plus(fetches).waiting(latency + 2 * self.barrier)
        self.once = self.once.waiting(arrival)
        exposed += self.constants.two_stages * arrival * (self.schedule.stages == 2)
        alone = self._overlapped(work.alone, max(fetches.alone, arrival / ahead)) + exposed + self.barrier
        return work.plus(fetches)._replace(alone=alone)

    def _demand(self, instructions: float, shared_bytes: float = 0, arithmetic: float = 0, fetch: float = 0) -> Demand:
        """From one warp's instructions and bytes, and the whole block's cycles of arithmetic and fetching."""
        target = self.target
        issue, shared = self.warps * instructions / target.issue_rate, self.warps * shared_bytes / target.shared_rate
        if target.is_simd:
            return Demand(arithmetic, issue, shared, fetch, self._busy((arithmetic, issue, shared), fetch))
        issue, shared, fetch = (
            issue * self.constants.issue,
            shared * self.constants.shared,
            fetch * self.constants.fetch,
        )
        needs = (self.constants.warps_for_arithmetic, self.constants.warps_for_issue, self.constants.warps_for_shared)
        starved = [cycles * max(1, warps / self.warps) for cycles, warps in zip((arithmetic, issue, shared), needs)]
        return Demand(arithmetic, issue, shared, fetch, self._busy(starved, fetch))

    def _shared_bytes(self, tile: Tile, layout: Layout) -> float:
        """What a warp's part of a tile takes of the shared memory's rate."""
        if self.target.is_simd:
            return layout.slots * count(layout.outer) * tile.dtype.itemsize
        return self.layouts.in_shared[tile].passes[layout] * BANK_BYTES

    def _contract(self, contract: Contract) -> Demand:
        covering, target = self.layouts.coverings[contract], self.target
        atom = contract.atom
        products = prod([size for _, size in atom.digits]) * (1 if atom.instruction else target.warp)
        arithmetic = self.warps * covering.instructions * products / atom.rate
        if target.is_simd:
            arithmetic *= max(1, CHAINS_IN_FLIGHT / count(covering.repeats))
        elif atom.instruction:
            arithmetic *= self.constants.half_arithmetic if atom.operands.itemsize < 8 else self.constants.arithmetic
        else:
            arithmetic *= self.constants.scalar_arithmetic
        loads = moved = 0.0
        for operand, layout in zip(covering.operands, (covering.a, covering.b)):
            loads += (
                layout.slots
                * self.constants.widening
                * ((operand.dtype is not atom.operands) + isinstance(operand, CrossRead))
            )
            if operand.tile in self.layouts.in_shared:
                matrices = self.layouts.matrices.get((operand, layout))
                loads += count((matrices.rows if matrices else layout).registers)
                moved += (
                    self._shared_bytes(operand.tile, layout)
                    * count(covering.passes + covering.slices)
                    / count(layout.outer)
                )
        loads *= count(covering.passes + covering.slices)
        if target.is_simd:
            loads, moved = loads + 2 * count(covering.c.registers), moved + 2 * covering.c.slots * atom.dtype.itemsize
        issued = covering.instructions * (self.constants.matrix if atom.instruction else 1)
        demand = self._demand(issued + loads, moved, arithmetic)
        if target.is_simd:
            return demand
        # Each slice's sums wait for the last one's. Unless slices are unrolled in pairs, so do their reads.
        slices = count(covering.slices)
        reading = self.constants.shared_wait * (slices if not covering.is_unrolled else slices % 2)
        chained = slices * (self.constants.matrix_wait if atom.instruction else 0)
        return demand._replace(alone=overlapped(demand.alone, chained, norm=self.constants.memory_overlap) + reading)

    def _pointwise(self, operation: Map | Reduce, loops: tuple[Loop, ...]) -> Demand:
        layouts, target = self.layouts, self.target
        layout = layouts.of[operation]
        vectors, lanes = (count(layout.registers), count(layout.vector)) if target.is_simd else (layout.slots, 1)
        operators = [node.operator for node in operation.nodes if isinstance(node, Apply)]
        calls = sum([name in FLOATING and name != "fma" and not (name == "divide" and lanes > 1) for name in operators])
        slow = lanes * (calls * self.constants.function_call + len(operation.gathers) * self.constants.address)
        is_only_copied = operation.value == layouts.copied_ahead(operation)
        instructions = 0 if is_only_copied else vectors * (self.constants.operation + len(operators) + slow)

        reads = [read for read in operation.tile_reads if not layouts.is_in_registers(read, layout)]
        on_chip = [(read.tile, layout.along(read.subscripts)) for read in reads]
        if isinstance(tile := operation.target, Tile) and tile in layouts.in_shared and isinstance(operation, Map):
            is_reworked = layouts.copied_ahead(operation) and not is_only_copied
            on_chip += [(tile, layout.along(tile.indices))] * (3 if is_reworked else 1)
        instructions += sum([count(each.registers) for _, each in on_chip])
        shared_bytes, fetch = sum([self._shared_bytes(*each) for each in on_chip]), 0.0
        for access in layouts.memory_accesses(operation):
            transfer = self.traffic.transfer(access, operation)
            address = self.constants.store_address if access == operation.target else self.constants.address
            instructions += transfer.instructions * (2 if target.is_simd else address)
            instructions += self._decodes(access, layout, [loop.index for loop in loops]) * self.constants.decode
            shared_bytes += transfer.lines * BANK_BYTES
            fetch += transfer.cycles
        if not target.is_simd:
            instructions *= 1 + instructions / self.constants.long_code
        demand = self._demand(instructions, shared_bytes, fetch=fetch)
        return demand.waiting(self.barrier) if on_chip and operation.tile_reads else demand

    def _decodes(self, access: Read, layout: Layout, loops: list[Index]) -> float:
        """The pieces of joints that a thread works out in each trip. What no loop changes is worked out once."""
        total = 0.0
        for index in self.facts.order(access):
            if pieces := len(index.pieces) - 1:
                own = layout.along([index])
                positions = count(own.registers) if self.layouts.moves_whole_vectors(access, layout) else own.slots
                total += pieces * positions / (1 if index in loops else prod([self.trips[each] for each in loops]))
        return total

    def _ends_of_sum(self, step: Contract | Reduce) -> Demand:
        layout = self.layouts.in_registers[step.target]
        moves, waits, stores, stored = 0, 0.0, 0, 0.0
        if step.target in self.layouts.in_shared:
            stores, stored = layout.slots, self._shared_bytes(step.target, layout)
        if isinstance(step, Reduce):
            shuffles, rounds = self.layouts.of[step].exchanges(step.summed, self.target.warp)
            lanes = count(self.layouts.of[step].vector) // count(layout.vector)
            moves = layout.slots * (lanes - 1 + len(shuffles) + sum([size + 1 for _, size in rounds]))
            waits = len(shuffles) * self.constants.shuffle + len(rounds) * self.constants.barrier
        start = count(layout.registers) if self.target.is_simd else layout.slots
        moved = moves * self.target.warp * step.target.dtype.itemsize + stored
        return self._demand(start + 2 * (moves + stores), moved).waiting(waits)

    def _wave(self, block: Demand, together: int) -> float:
        """Blocks on one unit fill each other's waits, until some resource is always busy."""
        norm = self.constants.block_overlap
        others = (together**norm - 1) ** (1 / norm) * self._busy(block[:3], block.fetch)
        return overlapped(block.alone, others, norm=norm)

    def _busy(self, own: Sequence[float], fetch: float) -> float:
        return overlapped(self._overlapped(*own), fetch, norm=self.constants.fetch_overlap)

    def _overlapped(self, *cycles: float) -> float:
        return overlapped(*cycles, norm=self.constants.overlap)
