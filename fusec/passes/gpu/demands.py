"""What each operation of a Nest asks of an SM, for one tile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.graph import Index
from fusec.ir.lanes import QuickExp
from fusec.ir.lanes.hopper import WARPGROUP
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Access, Cases, Contract, CrossRead, Map, Reduce, Step, Tile
from fusec.ir.operators import FLOATING
from fusec.ir.target import Atom
from fusec.ir.target.gpu import GpuCosts
from fusec.passes.gpu.assembler import SHORT_FUNCTIONS
from fusec.passes.gpu.banks import BANK_BYTES
from fusec.passes.gpu.covering import Covering
from fusec.passes.gpu.layout_choices import Via
from fusec.passes.gpu.layouts import Layouts, patch_of
from fusec.passes.gpu.swizzles import Matrix
from fusec.passes.gpu.traffic import Traffic, Transfer
from fusec.passes.roofline import overlapped
from fusec.passes.schedule.memo import Memo

_SHORT_FUNCTION_INSTRUCTIONS = 8  # in float32
_QUICK_EXP_INSTRUCTIONS = 3


class Demand(NamedTuple):
    """The cycles of each of an SM's resources, and the cycles that it all takes for a block alone on its SM."""

    arithmetic: float = 0
    issue: float = 0
    shared: float = 0
    fetch: float = 0
    alone: float = 0

    def plus(self, other: Demand, times: float = 1) -> Demand:
        arithmetic, issue, shared, fetch, alone = other
        return Demand(
            self.arithmetic + times * arithmetic,
            self.issue + times * issue,
            self.shared + times * shared,
            self.fetch + times * fetch,
            self.alone + times * alone,
        )

    def waiting(self, cycles: float) -> Demand:
        return Demand(self.arithmetic, self.issue, self.shared, self.fetch, self.alone + cycles)


class _Access(NamedTuple):
    transfer: Transfer
    instructions: float
    """The instructions that each of the transfer's own stands for, with its address and mask."""
    decodes: list[tuple[Index, int]]


def slowness(atom: Atom, costs: GpuCosts) -> float:
    """The factor on the time that an atom's nominal rate gives."""
    if not atom.instruction:
        return costs.scalar_arithmetic
    return costs.half_arithmetic if atom.operands.itemsize < 8 else costs.arithmetic


class Demands:
    def __init__(self, layouts: Layouts, traffic: Traffic, memo: Memo) -> None:
        self.layouts, self.traffic, self.target = layouts, traffic, layouts.target
        self.costs, self.memo = self.target.costs, memo
        self._has_warpgroups = bool(layouts.warpgroups)
        self.parts = layouts.threads // WARPGROUP if layouts.drifts else 1
        """Warpgroups that drift apart fill each other's waits as blocks do, so a Demand is then that of one of them."""
        self.warps = layouts.threads // self.target.warp_size // self.parts

    @property
    def barrier(self) -> float:
        return self.costs.barrier * (self.warps > 1)

    def of(self, instructions: float, shared_bytes: float = 0, arithmetic: float = 0, fetch: float = 0) -> Demand:
        """The instructions and bytes are each warp's. The cycles of arithmetic and fetching are the whole block's."""
        key = self.warps, instructions, shared_bytes, arithmetic, fetch / self.parts
        return self.memo.recall((self._has_warpgroups, *key), self._of, *key[1:])

    def _of(self, instructions: float, shared_bytes: float, arithmetic: float, fetch: float) -> Demand:
        target = self.target
        issue, shared = self.warps * instructions / target.issue_rate, self.warps * shared_bytes / target.shared_rate
        issue, shared, fetch = issue * self.costs.issue, shared * self.costs.shared, fetch * self.costs.fetch
        for_issue = self.costs.warps_among_products if self._has_warpgroups else self.costs.warps_for_issue
        needs = (self.costs.warps_for_arithmetic, for_issue, self.costs.warps_for_shared)
        starved = [cycles * max(1, warps / self.warps) for cycles, warps in zip((arithmetic, issue, shared), needs)]
        return Demand(arithmetic, issue, shared, fetch, self.busy(starved, fetch))

    def busy(self, own: Sequence[float], fetch: float) -> float:
        """The cycles in which some resource of the SM, or its way to the L2 cache, is at work."""
        costs, (arithmetic, issue, shared) = self.costs, own
        if self._has_warpgroups:
            products = overlapped(arithmetic, shared, norm=costs.operand_overlap)
            return overlapped(overlapped(products, issue, norm=costs.product_overlap), fetch, norm=costs.fetch_overlap)
        return overlapped(overlapped(*own, norm=costs.overlap), fetch, norm=costs.fetch_overlap)

    def contract(self, contract: Contract) -> Demand:
        covering, in_shared = self.layouts.coverings[contract], self.layouts.in_shared
        share = self.layouts.share(contract)
        key = covering, share, self.parts, in_shared.get(contract.left.tile), in_shared.get(contract.right.tile)
        return self.memo.recall(key, self._contract, covering, share)

    def _contract(self, covering: Covering, share: float) -> Demand:
        if covering.matrices:
            return self._warpgroups(covering, *covering.matrices)
        atom = covering.atom
        products = prod([size for _, size in atom.digits]) * (1 if atom.instruction else self.target.warp_size)
        arithmetic = self.warps * share * covering.instructions * products / atom.rate
        loads, moved = self._operands(covering)
        issued = share * covering.instructions * (self.costs.matrix if atom.instruction else 1)
        demand = self.of(issued + loads, moved, arithmetic * slowness(atom, self.costs))
        # Each k-step's sums wait for the last one's. Unless k-steps are unrolled in pairs, so do their reads.
        k_steps = count(covering.k_steps)
        reading = self.costs.shared_wait * (k_steps % 2 if covering.is_unrolled else k_steps)
        summing = k_steps * self.costs.matrix_wait if atom.instruction else 0
        return demand._replace(alone=overlapped(demand.alone, summing, norm=self.costs.memory_overlap) + reading)

    def _warpgroups(self, covering: Covering, rows: Matrix, columns: Matrix) -> Demand:
        """The four warps share each instruction's arithmetic, and its reads of shared memory."""
        atom, each_warp = covering.atom, covering.instructions * self.target.warp_size / WARPGROUP
        arithmetic = self.warps * each_warp * rows.side.size * columns.side.size * atom.depth / atom.rate
        sides = columns.side.size + rows.side.size * (self.layouts.moves[covering.contract][0].via is Via.SHARED)
        moved = each_warp * sides * atom.depth * atom.operands.itemsize
        issued = covering.instructions * self.costs.warpgroup
        return self.of(issued, moved, arithmetic * slowness(atom, self.costs)).waiting(self.costs.warpgroup_wait)

    def pointwise(self, operation: Map | Reduce, loops: Sequence[Index]) -> Demand:
        if isinstance(operation, Map) and isinstance(operation.value, Cases):
            return self._cases(operation)
        layouts, placement = self.layouts, self.layouts.placements[operation]
        instructions, accesses = self.memo.recall(
            (placement, layouts.arrangement.fastest, layouts.schedule.atom), self._own_work, operation
        )

        on_chip = [(read.tile, layout) for read, layout, via in layouts.moves[operation] if via is Via.SHARED]
        if isinstance(tile := operation.target, Tile) and tile in layouts.in_shared and isinstance(operation, Map):
            is_reworked = placement.copied and operation.value is not placement.copied
            on_chip += [(tile, placement.written)] * (
                3 if is_reworked and not patch_of(operation, placement.copied) else 1
            )
        shared_bytes = fetch = 0.0
        for tile, layout in on_chip:
            instructions += count(layout.registers)
            shared_bytes += self._shared_bytes(tile, layout)
        for transfer, each_access, decodes in accesses:
            instructions += transfer.instructions * each_access
            for index, pieces in decodes:
                # What no loop changes is worked out once.
                uses = 1 if index in loops else prod([self.traffic.trips[each] for each in loops])
                instructions += pieces / uses * self.costs.decode
            shared_bytes += transfer.lines * BANK_BYTES
            fetch += self.traffic.fetch_cycles(transfer)
        # Long code runs at the full rate if it touches only registers, or has its loads made early.
        if on_chip or (accesses and not (loops and layouts.warpgroups and operation.tile_reads)):
            instructions *= 1 + instructions / self.costs.long_code
        demand = self.of(instructions, shared_bytes, fetch=fetch)
        return demand.waiting(self.barrier) if on_chip and operation.tile_reads else demand

    def bulk(self, fetch: Map) -> Demand:
        assert isinstance(fetch.target, Tile)
        placed, itemsize = self.layouts.in_shared[fetch.target], fetch.target.dtype.itemsize
        assert placed.swizzle
        size, rows = placed.length * itemsize, placed.length // placed.swizzle.width
        # The copy engine takes as long over a short row as over one of a certain length.
        moved = overlapped(size * self.costs.bulk_fetch, rows * self.costs.bulk_row, norm=self.costs.fetch_overlap)
        return self.of(self.costs.bulk, size / self.warps / self.parts, fetch=moved / self.target.fetch_rate)

    def _cases(self, operation: Map) -> Demand:
        """Teams share the work. Though the code is long, it was measured to run at the full rate."""
        placement, teams = self.layouts.placements[operation], self.layouts.teams(operation)
        instructions, shared_bytes = self._arithmetic(operation, placement.layout), 0.0
        for (tile, layout), times in self.memo.recall(placement, self._moves_of_cases, operation).items():
            if tile in self.layouts.in_shared:
                instructions += times * count(layout.registers)
                shared_bytes += times * self._shared_bytes(tile, layout)
        at_once = teams.at_once(self.target.warp_size)
        return self.of(instructions / at_once, shared_bytes / at_once).waiting(self.barrier)

    def _moves_of_cases(self, operation: Map) -> Counter[tuple[Tile, Layout]]:
        """How often all teams together read or write each tile."""
        placement, runs = self.layouts.placements[operation], chain(*self.layouts.teams(operation).runs)
        moves = Counter((read.tile, placement.layout.along(read.subscripts)) for run in runs for read in run.reads)
        assert isinstance(operation.target, Tile)
        moves[operation.target, placement.written] = operation.elements
        return moves

    def _own_work(self, operation: Map | Reduce) -> tuple[float, list[_Access]]:
        """The instructions for an operation's arithmetic, and its accesses to main memory."""
        placement, accesses = self.layouts.placements[operation], []
        for access in self.layouts.outline.accesses[operation]:
            each_access = self.costs.store if access is operation.target else self.costs.load
            decodes = self._decodes(access, placement.layout)
            accesses.append(_Access(self.traffic.transfer(access, operation), each_access, decodes))
        return 0 if operation.value is placement.copied else self._arithmetic(operation, placement.layout), accesses

    def ends_of_sum(self, step: Step) -> Demand:
        layout = self.layouts.in_registers[step.target]
        moves, waits, stores, stored = 0, 0.0, 0, 0.0
        if step.target in self.layouts.in_shared:
            stores, stored = layout.slots, self._shared_bytes(step.target, layout)
        if isinstance(step, Contract | Reduce):
            shuffles, rounds = self.layouts.exchanges(step)
            lanes = count(self.layouts.of[step].vector) // count(layout.vector) if isinstance(step, Reduce) else 1
            moves = layout.slots * (lanes - 1 + len(shuffles) + sum([size + 1 for _, size in rounds]))
            waits = len(shuffles) * self.costs.shuffle + len(rounds) * self.costs.barrier
        moved = moves * self.target.warp_size * step.target.dtype.itemsize + stored
        return self.of(layout.slots + 2 * (moves + stores), moved).waiting(waits)

    def _operands(self, covering: Covering) -> tuple[float, float]:
        """The instructions, and the bytes of shared memory, that a warp takes to get its fragments."""
        loads = moved = 0.0
        for operand, layout, via in self.layouts.moves[covering.contract]:
            conversions = (operand.dtype is not covering.atom.operands) + isinstance(operand, CrossRead)
            loads += layout.slots * conversions * self.costs.conversion
            if via is Via.SHARED:
                matrices = self.layouts.in_shared[operand.tile].as_matrices(operand, layout)
                loads += count((matrices.rows if matrices else layout).registers)
                moved += self._shared_bytes(operand.tile, layout) / count(layout.outer)
        times = count(covering.k_steps)
        return loads * times, moved * times

    def _arithmetic(self, operation: Map | Reduce, layout: Layout) -> float:
        is_single = all(node.dtype is not DType.FLOAT64 for node in operation.nodes)
        if operation.gathers:  # much of the arithmetic is on subscripts, which serve many elements
            steps = [(self._instructions(name, is_single), indices) for name, indices in operation.varying]
            steps += [(self.costs.gather, set(self.layouts.facts.order(each))) for each in operation.gathers]
            return layout.slots * self.costs.operation + sum([each * layout.along(at).slots for each, at in steps])
        usual = self.layouts.outline.as_usual(operation)
        quick = _QUICK_EXP_INSTRUCTIONS * sum([isinstance(node, QuickExp) for node in usual.nodes])
        own = quick + sum([self._instructions(x, is_single) for x in usual.operators])
        if self.layouts.warpgroups and operation.tile_reads:
            return layout.slots * (self.costs.among_products * own + self.costs.operation_among_products)
        return layout.slots * (self.costs.operation + own)

    def _instructions(self, operator: str, is_single: bool) -> float:
        if is_single and operator in SHORT_FUNCTIONS:
            return _SHORT_FUNCTION_INSTRUCTIONS
        return 1 + (operator in FLOATING) * self.costs.function_call

    def _shared_bytes(self, tile: Tile, layout: Layout) -> float:
        """The bytes of shared memory's bandwidth that a warp's part of a tile takes, with its bank conflicts."""
        return self.layouts.in_shared[tile].passes[layout] * BANK_BYTES

    def _decodes(self, access: Access, layout: Layout) -> list[tuple[Index, int]]:
        """For each fused index of an access, the pieces that a thread works out."""
        decodes = []
        for index in self.layouts.facts.order(access):
            if index.fused_from:
                own = layout.along([index])
                positions = count(own.registers) if self.layouts.moves_whole_vectors(access, layout) else own.slots
                decodes.append((index, (len(index.fused_from) - 1) * positions))
        return decodes
