"""The schedules of a Group on a GPU: tiles, threads, atom, pipeline depth, layout choices and persistence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cached_property, partial
from math import inf, isqrt, prod
from typing import Any

from fusec.ir.dtypes import DType
from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div
from fusec.ir.nest import Access, Nest, Schedule
from fusec.ir.target import Atom
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.facts import WORTH_FITTING, Facts
from fusec.passes.gpu.assembler import blocks_to_ask_for
from fusec.passes.gpu.cost import GpuEstimate, floor_us
from fusec.passes.gpu.layout_choices import LayoutChoices, Side, Via
from fusec.passes.gpu.lowering import lower_kernel
from fusec.passes.gpu.prefetching import MOST_MEMORY_SHARE
from fusec.passes.gpu.rasters import raster_for
from fusec.passes.gpu.schedule import NO_ATOM, GpuSchedule
from fusec.passes.lower import Lowered
from fusec.passes.schedule.estimate import Estimate
from fusec.passes.schedule.space import Choice, Effort, Move, Moves, ScheduleSpace, sizes_for
from fusec.passes.tile.loop_splitting import in_clusters
from fusec.passes.tile.matching import atoms_for
from fusec.passes.tile.tiling import looped_indices

_TILE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
# A tile that is fitted to an extent has one of these sizes. With more trips than these, little is to be gained.
_FITTED_SIZES, _MOST_FITTED_TRIPS = range(40, 257, 8), 8
# The ways to fit a tile: the trips to spare, and a number that is to divide its size.
_ROUND = 32
_FITS = ((0, 8), (0, 16), (0, _ROUND), (1, 8), (1, _ROUND))
_SNUG_THREADS, _DIVIDED_SIDES, _WHOLE_SIDES, _WORTH_SNUG_TILES = 128, (96, 64), (96, 80, 64), 1.1
_CROSSING_RUN = 64
_FEW_READS = 3
# If a result is spread over the SMs: the most and the fewest elements of it in a block, and the terms in a thread.
_FEW_RESULTS, _SHORTEST_RUN, _TERMS_A_THREAD = 2048, 16, 32
_STAGES = (2, 3, 4)
# A call with two launches and a workspace takes the host so long. Only this share of the GPU's wait for that counts,
# since a captured graph has none.
_HOST_US, _HOST_SHARE = 16, 0.6


class GpuSpace(ScheduleSpace[GpuSchedule]):
    target: GpuTarget
    effort = Effort(most_work=1200, work_a_us=300, least_waste=1, early_gain=2.2, late_gain=1.25, width=1.1)

    @cached_property
    def atoms(self) -> list[str]:
        ops = [op for op in self.group.ops if not self.group.is_in_order(op)]
        names = [atom.name for op in ops for atom in atoms_for(op, self.target)]
        names = names or [atom.name for op in self.group.in_order for atom in atoms_for(op, self.target)[:1]]
        return list(dict.fromkeys([*self.warpgroup_atoms, *names])) or [NO_ATOM]

    @cached_property
    def warpgroup_atoms(self) -> list[str]:
        own = filter(None, [self.group.atom_for(op, None, self.target) for op in self.group.products])
        return [*dict.fromkeys([atom.name for atom in map(self.target.standing_in, own) if atom.most_columns])]

    @property
    def stages(self) -> tuple[int, ...]:
        return (1,) if self.atoms == [NO_ATOM] else _STAGES

    def evaluate(self, schedule: GpuSchedule) -> Choice:
        """It also finds the best size of a cluster."""
        return super().evaluate(replace(schedule, cluster=1) if schedule.cluster > 1 else schedule)

    def allowance_us(self, choice: Choice) -> float:
        """A sum that is finished in its own launch spares the host a launch and a workspace, which a brief call feels.

        The totals of any other result than the graph's own may have a later step fused into them.
        """
        schedule, results = choice.schedule, {each.tensor for each in self.group.results}
        assert isinstance(schedule, GpuSchedule)
        has_totals = schedule.blocks_per_processor and not schedule.persistent and results <= {*self.facts.outputs}
        return _HOST_SHARE * max(0, _HOST_US - choice.microseconds) if has_totals and self._may_cluster else 0

    def _priced(self, cost: Estimate, schedule: GpuSchedule, block_counts: tuple[int, ...]) -> Choice:
        """Clusters gain a GPU nothing over a second kernel, so they are tried only where that is not to be had."""
        assert isinstance(cost, GpuEstimate)
        if schedule.cluster > 1 and not cost.for_clusters:
            return self._choice(replace(schedule, cluster=1), block_counts)
        choice = super()._priced(cost, schedule, block_counts)
        is_open = block_counts == (0, *self.block_counts) and schedule.cluster == 1 and choice.excess <= 1
        if not (is_open and cost.for_clusters and self._may_cluster) or (cost.splittable and self.block_counts):
            return choice
        trips = cost.trips[cost.for_clusters[0].index]
        times = {size: cost.in_clusters(size) for size in self.target.cluster_sizes if size <= trips}
        if min(times.values(), default=inf) >= min(choice.microseconds, _HOST_US):
            return choice
        other = self._choice(replace(schedule, cluster=min(times, key=times.__getitem__)), (0,))
        return other if other.microseconds < choice.microseconds else choice

    @cached_property
    def _may_cluster(self) -> bool:
        """Only if all of the graph, and not just this Group, might take the GPU less time than its launches take."""
        if not (self.target.cluster_sizes and self.may_split):
            return False
        points, moved_bytes = self.facts.work
        fastest = [atom for atom in self.target.atoms if atom.dtype is DType.FLOAT64][:1]
        return floor_us([(atom, points) for atom in fastest], moved_bytes, self.target) < _HOST_US / 2

    def dealt_out(self, nest: Nest, schedule: GpuSchedule) -> Nest:
        estimate = self._final_estimate(schedule)
        occupancy = estimate.occupancy
        resident = blocks_to_ask_for(schedule.threads, occupancy.resident, occupancy.register_bytes, self.target)
        raster = raster_for(nest, estimate.layouts, resident * self.target.processors)
        nest = replace(nest, scheduler=nest.scheduler._replace(raster=raster))
        return in_clusters(nest, schedule.cluster) if schedule.cluster > 1 else nest

    def lower(self, nest: Nest, schedule: GpuSchedule, facts: Facts) -> Lowered:
        estimate = self._final_estimate(schedule)
        estimate.add_up(self.memo)
        may_prefetch = estimate.memory_share(estimate.splits(schedule.blocks_per_processor)) < MOST_MEMORY_SHARE
        return lower_kernel(nest, schedule, facts, self.target, estimate.occupancy, self.surplus_bytes, may_prefetch)

    def _final_estimate(self, schedule: GpuSchedule) -> GpuEstimate:
        """It is kept, because both the raster and the lowering need it."""
        estimate = self.memo.recall(schedule, self.cost, schedule)
        assert isinstance(estimate, GpuEstimate)
        return estimate

    def _estimate(self, nest: Nest, schedule: GpuSchedule) -> GpuEstimate:
        return GpuEstimate(nest, schedule, self.facts, self.target, self.memo, self.surplus_bytes)

    def starts(self) -> Iterator[GpuSchedule]:
        """The search starts from small tiles on the plainest atom, from small and large tiles on a warp's fastest, and
        from large ones on a warpgroup's.

        A product of many reads also starts from deep tiles, and a brief one from tiles that give each SM a block of a
        cluster. A permutation starts from a square that passes through shared memory, and a sum with a small result
        from tiles that spread it over the SMs. Products around a running extreme, or that follow one whose sums are
        computed again, start with each row in one warp. So do any of a warpgroup's that follow each other.
        """
        sizes = self.target.block_sizes
        few, many = sizes[len(sizes) // 4], sizes[len(sizes) // 2]
        fastest = self.atoms[len(self.warpgroup_atoms)]
        kinds = [(self.atoms[-1], few, 32, 16), (fastest, few, 32, 16), (fastest, many, 128, 16)]
        kinds += [(atom, many, 128, 64) for atom in self.warpgroup_atoms]
        kinds += [(fastest, many, 64, 32) for op in self.group.products if len(op.reads) > _FEW_READS]
        stages = self.stages[len(self.stages) // 2]
        for atom, threads, side, depth in dict.fromkeys(kinds):
            tiles = self._starting_tiles(side, volume=threads * side / 8, depth=depth)
            yield self._in_whole_matrices(GpuSchedule(tuple(tiles.items()), threads=threads, atom=atom, stages=stages))
        has_totals = self.block_counts and self.group.root.summed
        if len(self.group.products) == 1 and self._may_cluster and not has_totals:
            results = prod(map(self.facts.likely, self.group.products[0].free))
            side = max(8, isqrt(results * self.target.cluster_sizes[-1] // self.target.processors))
            tiles = self._starting_tiles(side, volume=4 * few, depth=4096 // (2 * side))
            yield GpuSchedule(tuple(tiles.items()), threads=few, atom=fastest, stages=stages)
        has_rows = self.group.weightings or self.group.in_order
        if len(self.group.products) > 1 and (has_rows or self.warpgroup_atoms):
            tiles = self._starting_tiles(128, volume=16 * many, depth=128)
            last_sum = [op for op in self.group.ops if op.summed][-1]
            tiles |= {index: self._nearest(index, tiles[index] / 2) for index in last_sum.summed}
            layout = LayoutChoices(to_product=Via.REGISTERS)
            for atom in (fastest, *self.warpgroup_atoms) if has_rows else self.warpgroup_atoms:
                start = GpuSchedule(tuple(tiles.items()), threads=many, atom=atom, stages=stages, layout=layout)
                yield self._in_whole_matrices(start)
        if self.atoms == [NO_ATOM] and (tiles := self._crossing_tiles()):
            yield GpuSchedule(tuple(tiles.items()), threads=many, layout=LayoutChoices(to_store=Via.SHARED))
        if self.atoms == [NO_ATOM] and (tiles := self._spread_tiles(few)):
            yield GpuSchedule(tuple(tiles.items()), threads=few)

    def _in_whole_matrices(self, schedule: GpuSchedule) -> GpuSchedule:
        """A warpgroup's atom takes no tile that cuts its terms or a panel's row, and no one move would mend that."""
        if atom := self.target.warpgroup_atom(schedule.atom):
            for index, tile in schedule.tiles:
                if tile > atom.depth and self._allows(index, size := ceil_div(tile, atom.depth) * atom.depth):
                    schedule = self._with_tile(schedule, index, size)
        return schedule

    def _floor_us(self, products: Sequence[tuple[Atom, float]], moved_bytes: int) -> float:
        return floor_us(
            [(self.target.standing_in(atom), points) for atom, points in products], moved_bytes, self.target
        )

    @cached_property
    def moves(self) -> Moves:
        (coarse, fine, pairs, fine_pairs, _), tiles = self._tile_moves()
        more, fewer = (Move(partial(self._rethreaded, factor=factor), factor > 1) for factor in (2, 0.5))
        shallower, deeper = (Move(partial(self._restaged, step=step)) for step in (-1, 1))
        atoms = [Move(partial(replace, atom=atom)) for atom in self.atoms]
        with_threads = [pair for each in tiles for pair in ((each.doubled, more), (each.halved, fewer))]
        fits = [
            Move(partial(self._fitted, index=index, spared=spared, grain=grain))
            for index in self.menus
            for spared, grain in (_FITS if self._is_worth_fitting else ())
        ]
        # If a sum is one tile, a loop around it need not fetch its other operand again. No small step leads there.
        summed = {index for op in self.group.products for index in op.summed}
        short = [(index, menu[-1]) for index, menu in self.menus.items() if index in summed and menu[-1] <= 128]
        fits += [Move(partial(self._with_tile, index=index, size=size)) for index, size in short]
        return Moves(
            [*coarse, more, fewer, *atoms, *map(Move, self.rearrangements())],
            [shallower, deeper, *fine, *fits],
            [*pairs, *with_threads, *((each.doubled, shallower) for each in tiles)],
            [*fine_pairs, *((each.smaller, fewer) for each in tiles)],
            [Move(partial(replace, tiles=tuple(each.items()), threads=_SNUG_THREADS)) for each in self._snug_tiles()],
        )

    def rearrangements(self) -> Iterator[Callable[[GpuSchedule], GpuSchedule]]:
        """The changes of a layout choice or of the persistent index that can make a difference to this Group."""
        yield partial(_with_other, name="to_store", values=Via)
        products = self.group.products
        if len(products) > 1:
            yield partial(_with_other, name="to_product", values=Via)
        if products and self.facts.contiguous_run(self._largest_result)[1] == 1:
            yield partial(_with_other, name="fastest", values=Side)
        # The tiles within a window take unequal times, so equal shares of them would leave most blocks idle.
        if products and self.may_split and not self.group.has_window:
            for index in (None, *sorted(self.group.root.free, key=self.facts.bound)[-2:]):
                yield partial(replace, persistent=index)

    def _rethreaded(self, schedule: GpuSchedule, factor: float) -> GpuSchedule:
        threads = int(schedule.threads * factor)
        return replace(schedule, threads=threads if threads in self.target.block_sizes else schedule.threads)

    def _restaged(self, schedule: GpuSchedule, step: int) -> GpuSchedule:
        return replace(schedule, stages=schedule.stages + step) if schedule.stages + step in self.stages else schedule

    def _adapted(self, given: Schedule, own: dict[str, Index]) -> GpuSchedule | None:
        if isinstance(given, GpuSchedule) and given.threads in self.target.block_sizes and given.stages in self.stages:
            may_cluster = given.cluster in self.target.cluster_sizes and self.may_split
            cluster = given.cluster if may_cluster and not given.blocks_per_processor else 1
            persistent = own.get(given.persistent.name) if given.persistent else None
            return replace(given, persistent=persistent, cluster=cluster)
        return None

    def _tidied(self, schedule: GpuSchedule) -> GpuSchedule:
        index = schedule.persistent
        if index is None:
            return schedule
        is_loop = index in self.group.root.free and index in looped_indices(schedule.tiling, self.facts)
        return (
            schedule if is_loop and self.group.unshared.isdisjoint(index.pieces) else replace(schedule, persistent=None)
        )

    def _menu(self, index: Index) -> list[int]:
        extent = self.facts.extents[index.size]
        is_snug = extent.is_exact or (extent.bound <= _FITTED_SIZES[-1] and self._is_worth_fitting)
        # Many warps share a tile evenly only if it is a round number. The search may fit it more tightly later.
        whole = ceil_div(extent.bound, _ROUND) * _ROUND if is_snug and extent.bound > 128 else extent.bound
        return sizes_for(extent.bound if extent.is_exact else whole, _TILE_SIZES, is_snug)

    @cached_property
    def _is_worth_fitting(self) -> bool:
        return max(prod(map(self.facts.bound, op.indices)) for op in self.group.ops) >= WORTH_FITTING

    def _allows(self, index: Index, size: int) -> bool:
        is_fitted = size in _FITTED_SIZES and size < self.facts.bound(index) + _ROUND
        return super()._allows(index, size) or (is_fitted and self._is_worth_fitting and self._is_free(index))

    def _fitted(self, schedule: GpuSchedule, index: Index, spared: int, grain: int) -> GpuSchedule:
        """Divides an extent that a tile leaves a remainder of into even parts: as many as before, or fewer."""
        extent, tile = self.facts.likely(index), dict(schedule.tiles)[index]
        trips = ceil_div(extent, tile) - spared
        if extent % tile == 0 or not 0 < trips <= _MOST_FITTED_TRIPS:
            return schedule
        size = ceil_div(extent, trips * grain) * grain
        return self._with_tile(schedule, index, size) if self._allows(index, size) else schedule

    def _menu_in_order(self, index: Index, menu: list[int]) -> list[int]:
        """The sums stay in their registers from tile to tile, so it is enough that no tile cuts an atom's terms."""
        depth = max([atom.depth for op in self.group.in_order for atom in atoms_for(op, self.target)[:1]])
        return [size for size in menu if size % depth == 0 or size == menu[-1]]

    @property
    def _largest_result(self) -> Access:
        return max(self.group.results, key=self.facts.size)

    def _snug_tiles(self) -> Iterator[dict[Index, int]]:
        """Tiles for four warps that overshoot a product's extents least, if large ones overshoot them by much.

        The sides, the depth and the threads must all change together, so no small step leads there. The warps divide
        all sides but one, which may therefore have a finer size.
        """
        may_fit = self._is_worth_fitting and _SNUG_THREADS in self.target.block_sizes and not self.warpgroup_atoms
        if len(self.group.products) != 1 or not may_fit:
            return
        large = self._starting_tiles(128, volume=4096, depth=16)

        def covered(index: Index, size: int) -> int:
            return ceil_div(self.facts.likely(index), size) * size

        def snug(index: Index, sizes: Sequence[int]) -> int:
            allowed = [size for size in sizes if self._allows(index, size)]
            return min(allowed, key=partial(covered, index), default=large[index])

        sides = [index for index in self.group.products[0].free if large[index] >= max(_DIVIDED_SIDES)]
        for whole in sides:
            tiles = {index: snug(index, _WHOLE_SIDES if index == whole else _DIVIDED_SIDES) for index in sides}
            if prod([covered(i, large[i]) / covered(i, size) for i, size in tiles.items()]) > _WORTH_SNUG_TILES:
                yield large | tiles

    def _spread_tiles(self, threads: int) -> dict[Index, int]:
        """Tiles that give each SM a part of a small result, and leave the rest of their threads to the sums."""
        order = self.facts.order(self._largest_result)
        results = prod(map(self.facts.likely, order)) / self.target.processors
        if results > _FEW_RESULTS or not any(op.summed for op in self.group.ops):
            return {}
        tiles: dict[Index, int] = {}
        self._spend(max(results, _SHORTEST_RUN), order, tiles)
        summed = sorted(self.menus.keys() - tiles, key=lambda index: (-self.facts.speed(index), index.name))
        self._spend(_TERMS_A_THREAD * threads / prod(tiles.values()), summed, tiles)
        return {index: tiles[index] for index in self.menus}

    def _crossing_tiles(self) -> dict[Index, int]:
        """Tiles with long runs for the result and for the largest read, if those run along different indices."""
        largest = sorted(self.group.root.reads, key=self.facts.size)[-1:]
        orders = [self.facts.order(each) for each in (self._largest_result, *largest)]
        if self.group.root.summed or len({tuple(order[:1]) for order in orders}) < 2:
            return {}
        tiles: dict[Index, int] = {}
        for order in orders:
            run: float = _CROSSING_RUN
            for index in order:
                tiles[index] = max(tiles.get(index, 1), self._nearest(index, run))
                run /= tiles[index]
        return {index: tiles.get(index, menu[0]) for index, menu in self.menus.items()}


def _with_other(schedule: GpuSchedule, name: str, values: type[StrEnum]) -> GpuSchedule:
    """Gives one of the layout choices the other of its two values."""
    (other,) = set(values) - {getattr(schedule.layout, name)}
    changed: dict[str, Any] = {name: other}
    return replace(schedule, layout=schedule.layout._replace(**changed))
