"""The schedules of one Group: where to start, which are neighbours, and what each costs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from math import inf, prod
from typing import NamedTuple

from fusec.ir.graph import Index, Read, accesses, indices_in
from fusec.ir.integers import ceil_div
from fusec.ir.nest import Body, Schedule
from fusec.ir.target import Target
from fusec.passes.atoms import atoms_for
from fusec.passes.facts import Facts
from fusec.passes.fusion import Group, factors
from fusec.passes.planning.cost import Cost
from fusec.passes.tiling import looped_indices, nest_around, statements_of

_TILE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048, 4096, 8192)
# With this many multiply-adds, a tile may fit a size class exactly, though then fewer extents share the kernel.
_WORTH_A_SNUG_TILE = 1 << 30
_MOST_EVEN_PARTS = 4
_CROSSING_RUN = 64
_STAGES = (2, 3, 4)
FILLS = (1, 2, 3, 4, 6, 8, 16)
# A move, or a further block on each unit, must gain this much, so that near ties fall the same way for nearby extents.
WORTHWHILE = 0.995

Move = Callable[[Schedule], Schedule]


class Choice(NamedTuple):
    schedule: Schedule
    microseconds: float
    resident: int
    excess: float
    scarcest: str


class Space:
    def __init__(
        self, group: Group, facts: Facts, target: Target, spilled: Collection[Schedule] = (), may_split: bool = True
    ) -> None:
        self.group, self.facts, self.target, self.spilled = group, facts, target, spilled
        self.fills = FILLS if may_split else ()
        self.menus = {index: self._menu(index) for index in self._loop_order()}
        atoms = [atom.name for op in group.ops for atom in atoms_for(op, target)]
        self.atoms = list(dict.fromkeys(atoms)) or ["none"]
        self.stages = _STAGES if atoms and not target.is_simd else (1,)
        self.symmetric = group.symmetry.pair if group.symmetry else ()
        self.work_done = 0
        """The operations in all the Nests that have been evaluated."""
        self._bodies: dict[Hashable, Body] = {}
        self._choices: dict[Schedule, Choice] = {}

    def evaluate(self, schedule: Schedule) -> Choice:
        """With the best way to share out its outer loops."""
        schedule = self._tidied(schedule)._replace(fill=0)
        if schedule not in self._choices:
            self._choices[schedule] = self._choice(schedule, (0, *self.fills))
        return self._choices[schedule]

    def adopt(self, schedule: Schedule) -> Choice | None:
        """A schedule that was made for other extents, if it has the same indices. Its tiles are brought to fit."""
        sizes = {index.name: size for index, size in schedule.tiles}
        own = {index.name: index for index in self.menus}
        is_offered = schedule.threads in self.target.block_sizes and schedule.fill in (0, *FILLS)
        if sizes.keys() != own.keys() or not is_offered or schedule.stages not in self.stages:
            return None
        tiles = tuple((index, self._nearest(index, sizes[index.name])) for index in self.menus)
        swept = own.get(schedule.swept.name) if schedule.swept else None
        return self._choice(self._tidied(schedule._replace(tiles=tiles, swept=swept)), [schedule.fill])

    def cost(self, schedule: Schedule) -> Cost:
        context = self.group, schedule, self.facts, self.target
        form = looped_indices(schedule, self.facts), schedule.atom, schedule.swept, schedule.relayed
        if form not in self._bodies:
            self._bodies[form] = statements_of(*context)
        return Cost(nest_around(self._bodies[form], *context), schedule, self.facts, self.target)

    def _tidied(self, schedule: Schedule) -> Schedule:
        can_sweep = schedule.swept in self.group.root.free and schedule.swept in looped_indices(schedule, self.facts)
        return schedule if can_sweep else schedule._replace(swept=None)

    def _choice(self, schedule: Schedule, fills: Collection[int]) -> Choice:
        cost = self.cost(schedule)
        self.work_done += len(cost.layouts.operations)
        fit, time, fill = cost.occupancy, inf, 0
        if fit.excess <= 1:
            cost.add_up()
            fills = {fill if fill and cost.each_trip and cost.shares(fill) else 0 for fill in fills}
            _, time, fill = min((us / WORTHWHILE**n, us, n) for n in fills for us in [cost.microseconds(n)])
        choice = Choice(schedule._replace(fill=fill), time, fit.resident, fit.excess, fit.scarcest)
        if any(each._replace(fill=schedule.fill, stages=schedule.stages) == schedule for each in self.spilled):
            return choice._replace(excess=max(choice.excess, 1.01), scarcest="registers")
        return choice

    def starts(self) -> Iterator[Schedule]:
        """Small tiles for few threads on the plainest atom, then small and large tiles on the fastest.
        A permutation also starts from a square that passes through shared memory."""
        few, many = (self.target.block_sizes[len(self.target.block_sizes) // part] for part in (4, 2))
        kinds = [(self.atoms[-1], few, 32), (self.atoms[0], few, 32), (self.atoms[0], many, 128)]
        for atom, threads, side in dict.fromkeys(kinds):
            tiles = self._starting_tiles(side, threads)
            yield Schedule(tuple(tiles.items()), threads, atom, self.stages[len(self.stages) // 2])
        if not self.target.is_simd and self.atoms == ["none"] and (tiles := self._crossing_tiles()):
            yield Schedule(tuple(tiles.items()), many, "none", 1, relayed=True)

    def single_moves(self) -> Iterator[list[Move]]:
        """Each list has the ways to change one thing."""
        for index, menu in self.menus.items():
            if len(menu) > 1:
                yield [
                    partial(self._resized, index=index, factor=factor) for factor in (0.25, 0.5, 0.7, 0.85, 1.4, 2, 4)
                ]
        yield [partial(Schedule._replace, threads=threads) for threads in self.target.block_sizes]
        yield [partial(Schedule._replace, stages=stages) for stages in self.stages]
        yield [partial(Schedule._replace, atom=atom) for atom in self.atoms]
        yield from ([move] for move in self.switches())

    def double_moves(self) -> Iterator[list[Move]]:
        """A tile changes together with the threads, the stages or a switch, or at another tile's expense."""
        free = [index for index, menu in self.menus.items() if len(menu) > 1]
        for index in free:
            grow, shrink = (partial(self._resized, index=index, factor=factor) for factor in (2, 0.5))
            pairs: list[tuple[Move, Move]] = [
                (grow, partial(self._rethreaded, factor=2)),
                (shrink, partial(self._rethreaded, factor=0.5)),
                *((resize, partial(Schedule._replace, stages=n)) for resize in (grow, shrink) for n in self.stages),
                *((grow, partial(self._resized, index=other, factor=0.5)) for other in free if other != index),
                *((shrink, switch) for switch in self.switches()),
            ]
            yield [_both(*pair) for pair in pairs]

    def switches(self) -> Iterator[Move]:
        if self.target.is_simd:
            return
        yield lambda schedule: schedule._replace(relayed=not schedule.relayed)
        products = [op for op in self.group.ops if factors(op)]
        if len(products) > 1:
            yield lambda schedule: schedule._replace(chained=not schedule.chained)
        if products and self.fills:
            for index in (None, *sorted(self.group.root.free, key=self.facts.bound)[-2:]):
                yield partial(Schedule._replace, swept=index)

    def _rethreaded(self, schedule: Schedule, factor: float) -> Schedule:
        threads = int(schedule.threads * factor)
        return schedule._replace(threads=threads if threads in self.target.block_sizes else schedule.threads)

    def _resized(self, schedule: Schedule, index: Index, factor: float) -> Schedule:
        tiles = dict(schedule.tiles)
        is_square = index in self.symmetric and len({tiles[each] for each in self.symmetric}) == 1
        resized = self.symmetric if is_square else (index,)
        tiles |= dict.fromkeys(resized, self._nearest(index, tiles[index] * factor))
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
        whole = [extent.bound] if is_snug else _TILE_SIZES[len(smaller) : len(smaller) + 1]
        parts = range(1, _MOST_EVEN_PARTS + 1) if self.facts.met and work >= _WORTH_A_SNUG_TILE else ()
        even = [ceil_div(self.facts.likely(index), 8 * count) * 8 for count in parts]
        return sorted({*smaller, *whole, *(size for size in even if 32 < size <= min(256, extent.bound))})

    def _loop_order(self) -> list[Index]:
        """Outermost are the loops that on-chip tiles depend on, so as not to compute those again; then the longest.
        A symmetric pair comes before all."""
        indices = dict.fromkeys(index for op in reversed(self.group.ops) for index in op.free + op.summed)
        users = {index: sum(index in op.free for op in self.group.ops[:-1]) for index in indices}
        pair = self.group.symmetry.pair if self.group.symmetry else ()
        return sorted(indices, key=lambda index: (index not in pair, -users[index], -self.facts.bound(index)))

    def _starting_tiles(self, side: int, threads: int) -> dict[Index, int]:
        """Each product gets `side` rows and columns and 16 terms, along the indices that run fastest."""
        tiles = {index: menu[0] for index, menu in self.menus.items() if len(menu) == 1}

        def spend(indices: list[Index], volume: float) -> None:
            ranks = {i: (i not in tiles, -self.facts.speed(i), -place) for place, i in enumerate(indices)}
            for index in sorted(indices, key=ranks.__getitem__):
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
            main = max([self.group.result] * (op is self.group.root) + reads, key=self.facts.size, default=None)
            volume = max(threads, 32) * side / 8
            for index in dict.fromkeys([*(self.facts.order(main) if main else ()), *op.free, *op.summed]):
                volume /= tiles.setdefault(index, self._nearest(index, max(1, volume)))
        return {index: tiles[index] for index in self.menus}

    def _crossing_tiles(self) -> dict[Index, int]:
        """Long runs for the result and for the largest read, if those run along different indices."""
        reads = [access for access in accesses(self.group.root.body) if isinstance(access, Read)]
        orders = [self.facts.order(each) for each in (self.group.result, *sorted(reads, key=self.facts.size)[-1:])]
        if self.group.root.summed or len({tuple(order[:1]) for order in orders}) < 2:
            return {}
        tiles: dict[Index, int] = {}
        for order in orders:
            run: float = _CROSSING_RUN
            for index in order:
                tiles[index] = max(tiles.get(index, 1), self._nearest(index, max(1, run)))
                run /= tiles[index]
        return {index: tiles.get(index, menu[0]) for index, menu in self.menus.items()}


def _both(first: Move, second: Move) -> Move:
    return lambda schedule: second(first(schedule))
