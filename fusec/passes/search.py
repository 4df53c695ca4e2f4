"""Chooses a Group's Schedule: a descent on the cost model, from a few starting points."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from math import prod
from typing import NamedTuple

from fusec.ir.graph import Index, Read, accesses, indices_in, read
from fusec.ir.nest import Nest, Schedule
from fusec.ir.target import Target
from fusec.passes.atoms import atoms_for
from fusec.passes.cost import Cost
from fusec.passes.facts import Facts
from fusec.passes.fusion import Declined, Group, factors
from fusec.passes.tiling import looped_indices, tile

_TILE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
# With this many multiply-adds, a tile may fit a size class exactly, though then fewer extents share the kernel.
_WORTH_A_SNUG_TILE = 1 << 30
_STAGES = (2, 3, 4)
_FILLS = (1, 2, 3, 4, 8, 16)
# A kernel gets search in proportion to its time.
_MOST_EVALUATIONS = 400
_EVALUATIONS_A_US = 200
_NEGLIGIBLE_US = 0.4
# A move must gain this much, so that near ties fall the same way for nearby extents and share kernels.
_WORTHWHILE = 0.995


class Choice(NamedTuple):
    schedule: Schedule
    microseconds: float
    resident: int
    shared_bytes: int
    excess: float
    scarcest: str

    @property
    def rank(self) -> tuple[float, float]:
        """Schedules that do not fit are ranked too, so that a descent can find its way to one that does."""
        return max(1, self.excess), self.microseconds


def best_schedule(
    group: Group, facts: Facts, target: Target, refused: Collection[Schedule] = (), may_split: bool = True
) -> Choice:
    space = Space(group, facts, target, refused, _FILLS if may_split else ())
    best = min((space.descend(start) for start in space.starts()), key=lambda choice: choice.rank)
    if best.excess > 1:
        raise Declined(f"it would need {best.excess:.1f} times the {best.scarcest} that a block may use")
    return best


class Space:
    """The schedules of one group."""

    def __init__(
        self,
        group: Group,
        facts: Facts,
        target: Target,
        refused: Collection[Schedule] = (),
        fills: Sequence[int] = _FILLS,
    ) -> None:
        self.group, self.facts, self.target, self.refused, self.fills = group, facts, target, refused, fills
        self.menus = {index: self._menu(index) for index in self._loop_order()}
        atoms = [atom.name for op in group.ops for atom in atoms_for(op, target)]
        self.atoms = list(dict.fromkeys(atoms)) or ["none"]
        self.stages = _STAGES if atoms and not target.is_simd else (1,)
        self._nests: dict[tuple[tuple[Index, ...], str], Nest] = {}
        self._choices: dict[Schedule, Choice] = {}

    def evaluate(self, schedule: Schedule) -> Choice:
        """With the best way to split its sum."""
        schedule = schedule._replace(fill=0)
        if schedule not in self._choices:
            cost = self.cost(schedule)
            fills = [0, *(fill for fill in self.fills if cost.shares(fill))]
            time, fill = min((cost.microseconds(fill) / _WORTHWHILE**fill, fill) for fill in fills)
            choice = Choice(schedule._replace(fill=fill), time, *cost.occupancy)
            if any(each._replace(fill=0, stages=schedule.stages) == schedule for each in self.refused):
                choice = choice._replace(excess=max(choice.excess, 1.01), scarcest="registers")
            self._choices[schedule] = choice
        return self._choices[schedule]

    def cost(self, schedule: Schedule) -> Cost:
        form = looped_indices(schedule, self.facts), schedule.atom
        if form not in self._nests:
            self._nests[form] = tile(self.group, schedule, self.facts, self.target)
        nest = self._nests[form]
        return Cost(replace(nest, tiles=dict(schedule.tiles)), schedule, self.facts, self.target)

    def starts(self) -> Iterator[Schedule]:
        """Small tiles for few threads on the plainest atom, then small and large tiles on the fastest."""
        few, many = (self.target.block_sizes[len(self.target.block_sizes) // part] for part in (4, 2))
        for atom, threads, side in dict.fromkeys(
            [(self.atoms[-1], few, 32), (self.atoms[0], few, 32), (self.atoms[0], many, 128)]
        ):
            tiles = self._starting_tiles(side, threads)
            yield Schedule(tuple(tiles.items()), threads, atom, self.stages[len(self.stages) // 2])

    def descend(self, start: Schedule) -> Choice:
        best, before = self.evaluate(start), len(self._choices)
        while True:
            # Moves of two things at once are many, so they are tried only where single ones lead nowhere.
            for moves in (self.single_moves, self.double_moves):
                at_stake = best.microseconds - self.target.launch_us - _NEGLIGIBLE_US
                if best.excess <= 1 and len(self._choices) - before > min(
                    _MOST_EVALUATIONS, at_stake * _EVALUATIONS_A_US
                ):
                    return best
                found = min(map(self.evaluate, moves(best.schedule)), key=lambda choice: choice.rank, default=best)
                if found.rank < (best.rank[0], best.microseconds * _WORTHWHILE):
                    best = found
                    break
            else:
                return best

    def single_moves(self, schedule: Schedule) -> Iterator[Schedule]:
        for index in self.menus:
            for factor in (0.25, 0.5, 0.75, 1.5, 2, 4):
                yield self._resized(schedule, index, factor)
        yield from (schedule._replace(threads=threads) for threads in self.target.block_sizes)
        yield from (schedule._replace(stages=stages) for stages in self.stages)
        yield from (schedule._replace(atom=atom) for atom in self.atoms)

    def double_moves(self, schedule: Schedule) -> Iterator[Schedule]:
        for index in self.menus:
            for factor in (0.5, 2):
                resized = self._resized(schedule, index, factor)
                if (threads := int(schedule.threads * factor)) in self.target.block_sizes:
                    yield resized._replace(threads=threads)
                yield from (resized._replace(stages=stages) for stages in self.stages)
        for grown, shrunk in permutations(self.menus, 2):
            grown_only = self._resized(schedule, grown, 2)
            if grown_only != schedule:
                yield self._resized(grown_only, shrunk, 0.5)

    def _resized(self, schedule: Schedule, index: Index, factor: float) -> Schedule:
        tiles = dict(schedule.tiles)
        is_square = index in self.group.symmetric and len({tiles[each] for each in self.group.symmetric}) == 1
        tiles |= dict.fromkeys(
            self.group.symmetric if is_square else [index], self._nearest(index, tiles[index] * factor)
        )
        return schedule._replace(tiles=tuple(tiles.items()))

    def _nearest(self, index: Index, size: float) -> int:
        return min(self.menus[index], key=lambda offered: max(offered / size, size / offered))

    def _menu(self, index: Index) -> list[int]:
        extent = self.facts.extents[index.size]
        if index in self.group.whole:
            return [extent.bound]
        smaller = [size for size in _TILE_SIZES if size < extent.bound]
        work = max(prod(map(self.facts.bound, op.free + op.summed)) for op in self.group.ops)
        is_snug = extent.is_exact or (extent.bound <= 256 and work >= _WORTH_A_SNUG_TILE)
        return [*smaller, *([extent.bound] if is_snug else _TILE_SIZES[len(smaller) : len(smaller) + 1])]

    def _loop_order(self) -> list[Index]:
        """Outermost are the loops that on-chip tiles depend on, so as not to compute those again; then the longest."""
        indices = dict.fromkeys(index for op in reversed(self.group.ops) for index in op.free + op.summed)
        users = {index: sum(index in op.free for op in self.group.ops[:-1]) for index in indices}
        return sorted(indices, key=lambda index: (-users[index], -self.facts.bound(index)))

    def _starting_tiles(self, side: int, threads: int) -> dict[Index, int]:
        """Each product gets `side` rows and columns and 16 terms, along the indices that run fastest."""
        tiles = {index: menu[0] for index, menu in self.menus.items() if len(menu) == 1}

        def spend(indices: list[Index], volume: float) -> None:
            for index in sorted(
                indices, key=lambda i: (i not in tiles, -self.facts.locality[i.size], -indices.index(i))
            ):
                volume /= tiles.setdefault(index, self._nearest(index, max(1, volume)))

        for op in self.group.ops:
            if operands := factors(op):
                left, right = map(indices_in, operands)
                spend([index for index in op.free if index not in right], side)
                spend([index for index in op.free if index not in left], side)
                spend(list(op.summed), 16)
                spend(list(op.free), 1)
        for op in self.group.ops:
            reads = [access for access in accesses(op.body) if isinstance(access, Read)]
            main = max([read(op.out, *op.free), *reads], key=lambda each: len(self.facts.order(each)))
            volume = max(threads, 32) * side / 8
            for index in dict.fromkeys([*self.facts.order(main), *op.free, *op.summed]):
                volume /= tiles.setdefault(index, self._nearest(index, max(1, volume)))
        return {index: tiles[index] for index in self.menus}
