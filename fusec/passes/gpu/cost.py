"""Estimates a GPU kernel's time from what one block asks of an SM, and from how many blocks run at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, repeat
from math import ceil, prod

from fusec.ir.integers import ceil_div
from fusec.ir.nest import Body, Contract, Fold, Loop, Map, Nest, Reduce, depth_of
from fusec.ir.nest.tile_scheduler import WHOLE_TILE
from fusec.ir.target import Atom
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.facts import Facts
from fusec.passes.gpu.assembler import register_limit
from fusec.passes.gpu.demands import Demand, Demands, slowness
from fusec.passes.gpu.layouts import Layouts
from fusec.passes.gpu.occupancy import loaded_bytes, occupancy, posted_bytes
from fusec.passes.gpu.schedule import GpuSchedule
from fusec.passes.gpu.traffic import Traffic, eviction
from fusec.passes.roofline import overlapped
from fusec.passes.schedule.estimate import Estimate
from fusec.passes.schedule.memo import Memo
from fusec.passes.tile.loop_splitting import block_count, fold_for_clusters

# The fraction of all work, and the trips of each SM, that a light diagonal must spare.
_LEAST_DIAGONAL_GAIN, _FEWEST_SPARED_TRIPS = 0.1, 3


def floor_us(products: Sequence[tuple[Atom, float]], moved_bytes: int, target: GpuTarget) -> float:
    """The time of a kernel that wastes nothing, with so many multiply-adds for each atom."""
    costs = target.costs
    arithmetic = sum(points / atom.rate * slowness(atom, costs) for atom, points in products) / target.processors
    fetch = moved_bytes * costs.fetch / target.fetch_rate / target.processors
    memory = moved_bytes * eviction(moved_bytes, target) / target.memory_rate
    cycles = overlapped(arithmetic, max(fetch, memory), norm=costs.memory_overlap)
    return target.launch_us + cycles / target.cycles_per_us


class GpuEstimate(Estimate):
    target: GpuTarget

    def __init__(
        self, nest: Nest, schedule: GpuSchedule, facts: Facts, target: GpuTarget, memo: Memo, surplus_bytes: int
    ) -> None:
        super().__init__(nest, facts, target)
        self.schedule, self.costs = schedule, target.costs
        self.layouts = Layouts(nest, schedule, facts, target, memo)
        self.work = len(self.layouts.outline.loops)
        self.occupancy = occupancy(nest, self.layouts, schedule.stages, target, surplus_bytes)
        self.needs |= self.occupancy.needs
        self.nest = self._with_light_diagonal(nest)
        may_cluster = target.cluster_sizes and not self.layouts.warpgroups
        fold = memo.recall(nest.body, fold_for_clusters, nest) if may_cluster else None
        self.for_clusters = [each for each in fold.body if isinstance(each, Loop)] if fold else []
        """The loop that a cluster can divide, if there is one."""

    def _with_light_diagonal(self, nest: Nest) -> Nest:
        """Gives the diagonal fewer blocks, if their sums are long enough to repay the second form of the code."""
        upper, pair = self.layouts.upper, nest.scheduler.triangle
        if not (upper and pair and len(self.splittable) == 1) or nest.merges or self.splittable[0].bounds:
            return nest
        work = ceil(WHOLE_TILE * (upper.share + self.costs.left_out * (1 - upper.share)))
        scheduler = nest.scheduler._replace(diagonal=work)
        gain = scheduler.spared(self.trips.__getitem__, WHOLE_TILE) / WHOLE_TILE / self.blocks
        trips = self.trips[self.splittable[0].index] * self.blocks / self.target.processors
        is_worthwhile = gain >= _LEAST_DIAGONAL_GAIN and gain * trips >= _FEWEST_SPARED_TRIPS
        return replace(nest, scheduler=scheduler) if is_worthwhile else nest

    def add_up(self, memo: Memo) -> None:
        """Adds up what a block does once, and in each trip of the loops that can be split."""
        self.traffic = Traffic(self.nest, self.layouts, self.trips, self.occupancy)
        self.demands = Demands(self.layouts, self.traffic, memo)
        self.pipelined = self.layouts.outline.pipelined if self.schedule.stages > 1 else set()
        self.once = self.demands.of(self.costs.block_start).waiting(self.costs.block_launch)
        self.each_trip = dict.fromkeys(self.splittable or self.for_clusters, Demand())
        body = self._body(self.nest.body, ())
        self.once = self.once.plus(body)
        if self.nest.scheduler.triangle:
            self.once = self.once.plus(self.demands.pointwise(self.nest.stores[0], ()), self.costs.mirror)
        self.memory_cycles = self.traffic.memory_cycles()

    def microseconds(self, counts: Sequence[int]) -> float:
        if self.schedule.cluster > 1:
            return self.in_clusters(self.schedule.cluster)
        target, scheduler = self.target, self.nest.scheduler
        spared = scheduler.spared(self.trips.__getitem__, counts[0]) if counts else 0
        cycles = self._cycles(self._block(counts), self.blocks * block_count(self.nest, counts) - spared)
        if counts and not scheduler.persistent:
            moved = (prod(counts) + 1) * self.result_bytes
            cycles += moved / target.memory_rate + target.latency + target.launch_us * target.cycles_per_us
        return target.launch_us + cycles / target.cycles_per_us

    def in_clusters(self, size: int) -> float:
        """The kernel's time in microseconds, if so many blocks divide each tile's sum and then add up."""
        costs = self.costs
        adding = costs.cluster_wait + (size - 1) * posted_bytes(self.nest, self.layouts) / costs.peer_rate
        blocks = ceil(self.blocks * size / (costs.clustered if size > 2 else 1))
        cycles = self._cycles(self._block([size]).waiting(adding), blocks)
        return self.target.launch_us + cycles / self.target.cycles_per_us

    def _block(self, counts: Sequence[int]) -> Demand:
        """The demand of one block, if the outer loops are split so many ways."""
        block, trips = self.once, 1.0
        for (loop, trip), ways in zip(self.each_trip.items(), chain(counts, repeat(1))):
            trips *= self.trips_of(loop, ways)
            block = block.plus(trip, trips)
        return block

    def memory_share(self, counts: Sequence[int]) -> float:
        """The fraction of the kernel's time for which main memory is busy."""
        return self.memory_cycles / self.target.cycles_per_us / self.microseconds(counts)

    def _cycles(self, block: Demand, blocks: int) -> float:
        """The cycles of all blocks. The last wave is priced apart, as it may be too thin to keep main memory busy."""
        resident, norm = self.occupancy.resident, self.costs.memory_overlap
        waves, rest = divmod(ceil_div(blocks, self.target.processors), resident)
        memory = self.memory_cycles * min(1, waves * resident * self.target.processors / blocks)
        # The blocks on one SM fill each other's waits, until some resource is always busy.
        busy = self.demands.busy((block.arithmetic, block.issue, block.shared), block.fetch)
        full = overlapped(waves * self._wave(block.alone, busy, resident), memory, norm=norm) if waves else 0
        last = overlapped(self._wave(block.alone, busy, rest), self.memory_cycles - memory, norm=norm) if rest else 0
        return full + last

    def _wave(self, alone: float, busy: float, together: int) -> float:
        """The cycles of so many blocks on one SM."""
        norm, parts = self.costs.block_overlap, self.demands.parts
        return overlapped(
            alone * parts**self.costs.lockstep, ((together * parts) ** norm - 1) ** (1 / norm) * busy, norm=norm
        )

    def _body(self, body: Body, loops: tuple[Loop, ...]) -> Demand:
        """The demand of one trip. Its fetches wait together, or run beside all the rest if the loop is pipelined."""
        demands, around = self.demands, [loop.index for loop in loops]
        work, fetches = Demand(), dict[Map, Demand]()
        for statement in body:
            match statement:
                case Loop():
                    trip = self._body(statement.body, (*loops, statement)).plus(demands.of(self.costs.loop_step))
                    if statement in self.each_trip:
                        self.each_trip[statement] = trip
                    elif statement.bounds:
                        tile = self.nest.tiles[statement.index]
                        slow = self.costs.masked_trip if self.layouts.warpgroups else 0
                        work = work.plus(trip, (self.reach(statement) + (tile - 1) / 2) / tile + slow)
                    else:
                        work = work.plus(trip, self.trips[statement.index])
                case Fold(steps, inner):
                    work = reduce(Demand.plus, map(demands.ends_of_sum, steps), work.plus(self._body(inner, loops)))
                case Contract():
                    work = work.plus(demands.contract(statement))
                case Map() if statement in self.layouts.bulk:
                    fetches[statement] = demands.bulk(statement)
                case Map() if statement in self.layouts.outline.fetches:
                    fetches[statement] = demands.pointwise(statement, around)
                case Map() | Reduce():
                    waits = 0
                    if statement.loads:
                        placement = self.layouts.placements[statement]
                        waits = self.layouts.memo.recall(placement, self.layouts.batches, statement)[1]
                        waits *= depth_of(statement.loads[-1])
                    is_early = waits and loops and self.layouts.warpgroups and self._has_room_to_load(statement)
                    waiting = waits * self.target.latency * (self.costs.early_wait if is_early else self.costs.wait)
                    work = work.plus(demands.pointwise(statement, around)).waiting(waiting)
        if fetches and loops and loops[-1] not in self.pipelined and self.layouts.warpgroups:
            work = work.waiting(self.target.latency * self.costs.restart)
        return self._with_fetches(work, fetches, bool(loops) and loops[-1] in self.pipelined) if fetches else work

    def _has_room_to_load(self, operation: Map | Reduce) -> bool:
        """Whether all of an operation's loads can wait in registers."""
        limit = register_limit(self.schedule.threads, self.occupancy.resident, self.target)
        return self.occupancy.register_bytes + loaded_bytes(operation.loads, self.layouts.of[operation]) <= limit

    def _with_fetches(self, work: Demand, fetches: dict[Map, Demand], is_pipelined: bool) -> Demand:
        barrier, total = self.demands.barrier, Demand(*map(sum, zip(*fetches.values())))
        latency = self.target.latency * self.costs.copy_wait
        depth = max([depth_of(fetch.loads[-1]) for fetch in fetches if fetch.gathers], default=1)
        if not is_pipelined:
            return work.plus(total).waiting(depth * latency + 2 * barrier)
        arrival, ahead = latency + total.alone, self.schedule.stages - 1
        if self.layouts.bulk.issuperset(fetches):
            barrier = 0
        elif self.layouts.warpgroups and ahead > 1:  # the products that run on keep a stage
            ahead -= 1
        self.once = self.once.waiting(arrival + (depth - 1) * latency)
        exposed = barrier + (self.costs.two_stages * arrival if ahead == 1 else 0)
        for fetch, demand in fetches.items():
            if fetch.value is not (copied := self.layouts.placements[fetch].copied):
                # All warps finish the tile just before the barrier, and registers hold only one step's loads.
                exposed += self.costs.producing * overlapped(demand.issue, demand.shared, norm=self.costs.overlap)
                if any(len(self.facts.order(read)) == len(fetch.domain) for read in fetch.loads if read is not copied):
                    ahead = 1
        alone = overlapped(work.alone, max(total.alone, arrival / ahead), norm=self.costs.overlap)
        return work.plus(total)._replace(alone=alone + exposed)
