"""The schedules of a Group on a CPU: its tiles, and the index that each product's vectors run along."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import contains

from fusec.ir.graph import Index, Op, accesses, indices_in
from fusec.ir.integers import ceil_div
from fusec.ir.nest import Nest, Schedule
from fusec.ir.target import Atom, Target
from fusec.ir.target.cpu import CpuTarget
from fusec.passes.cpu.cost import CpuEstimate, floor_us
from fusec.passes.cpu.lowering import lower_kernel
from fusec.passes.cpu.schedule import CpuSchedule
from fusec.passes.facts import Facts
from fusec.passes.lower import Lowered
from fusec.passes.schedule.space import Effort, Move, Moves, ScheduleSpace, sizes_for
from fusec.passes.tile.fusion import Group

# Most tile sizes are multiples of the register blocks' sides.
_TILE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 16384)
_MOST_DIRECTIONS = 3
_TERMS_IN_ORDER = 256
# The sides and the depths of the products' first tiles.
_STARTS = ((32, 64), (192, 192))


class CpuSpace(ScheduleSpace[CpuSchedule]):
    target: CpuTarget
    effort = Effort(most_work=1200, work_a_us=1, least_waste=1.27, early_gain=1.35, late_gain=1.05, width=1)

    @staticmethod
    def fusible_indices(group: Group, facts: Facts, target: Target) -> Collection[Index]:
        """Only short powers of two, whose pieces of an address take a shift and a mask."""
        extents = {index: facts.extents[index.size] for op in group.products for index in op.indices}
        return {index for index, extent in extents.items() if extent.is_exact and extent.bound in (2, 4, 8, 16, 32)}

    def lower(self, nest: Nest, schedule: CpuSchedule, facts: Facts) -> Lowered:
        return lower_kernel(nest, schedule, facts, self.target)

    def _estimate(self, nest: Nest, schedule: CpuSchedule) -> CpuEstimate:
        return CpuEstimate(nest, schedule, self.facts, self.target, self.memo)

    def starts(self) -> Iterator[CpuSchedule]:
        """The vectors start along the index that suits each product, or all along a long one that is common to them."""
        best, longest = self._best_vectors, max(self.menus, key=self.facts.bound, default=None)
        common = tuple(longest if longest in op.free else own for op, own in zip(self.group.products, best))
        for vectors in dict.fromkeys([best, common]):
            for side, depth in _STARTS:
                tiles = self._starting_tiles(side, volume=16 * side, depth=depth, first=vectors)
                yield CpuSchedule(tuple(tiles.items()), vectors=vectors)

    def _floor_us(self, products: Sequence[tuple[Atom, float]], moved_bytes: int) -> float:
        return floor_us(products, moved_bytes, self.target)

    @cached_property
    def moves(self) -> Moves:
        """Beside the tiles, the vectors of one product may turn, or those of all that have the index."""
        moves, offered = self._tile_moves()[0], [indices[:_MOST_DIRECTIONS] for indices in self._directions]
        turns = [(index, [place]) for place, indices in enumerate(offered) for index in indices]
        common = {index: [place for place, each in enumerate(offered) if index in each] for index in self.menus}
        turns += [(index, places) for index, places in common.items() if places[1:]]
        turned = [Move(partial(self._turned, index=index, places=places)) for index, places in turns]
        return moves._replace(coarse=[*moves.coarse, *turned])

    def _adapted(self, given: Schedule, own: dict[str, Index]) -> CpuSchedule | None:
        if not isinstance(given, CpuSchedule):
            return None
        # A tuning record may lack the vectors.
        vectors = tuple(own.get(index.name, index) for index in given.vectors) or self._best_vectors
        is_offered = len(vectors) == len(self._directions) and all(map(contains, self._directions, vectors))
        return replace(given, vectors=vectors) if is_offered else None

    def _turned(self, schedule: CpuSchedule, index: Index, places: list[int]) -> CpuSchedule:
        """Puts the vectors of the products at `places` along `index`, whose tile grows to hold one."""
        vectors = tuple(index if place in places else own for place, own in enumerate(schedule.vectors))
        return self._resized(replace(schedule, vectors=vectors), index, max(1, 16 / dict(schedule.tiles)[index]))

    @property
    def _best_vectors(self) -> tuple[Index, ...]:
        return tuple(indices[0] for indices in self._directions)

    @cached_property
    def _directions(self) -> list[list[Index]]:
        """For each product, the indices that its vectors may run along, the most promising first."""
        directions = []
        for op in self.group.products:
            # A vector along the two parts of a complex number would need shuffles for each term.
            allowed = op.free if self.group.is_in_order(op) else op.indices
            indices = [index for index in allowed if self.facts.bound(index) > 2] or allowed
            directions.append(sorted(indices, key=partial(self._fitness, op=op), reverse=True))
        return directions

    def _fitness(self, index: Index, op: Op) -> float:
        """How well an index suits a product's vectors: how full they would be, less for arrays that run across them."""
        reads = [*self.group.results, *accesses(op.body)]
        crossed = [each for each in reads if index in indices_in(each) and self.facts.order(each)[0] != index]
        extent, width = self.facts.likely(index), self.target.lanes(op.out.dtype)
        return extent / (ceil_div(extent, width) * width) - 0.1 * len(crossed) - 0.3 * (index in op.summed)

    def _menu(self, index: Index) -> list[int]:
        """The sizes for an index's tile. Loops stop at the extent, so a tile that is too large costs only room."""
        extent = self.facts.extents[index.size]
        return sizes_for(extent.bound, _TILE_SIZES, is_snug=extent.is_exact)

    def _menu_in_order(self, index: Index, menu: list[int]) -> list[int]:
        """Each tile's terms are summed apart, so there can be only one size."""
        return [min(menu[-1], _TERMS_IN_ORDER)]
