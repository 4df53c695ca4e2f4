"""The planner's one interface to a device: the schedules of a Group, what each costs, and the kernel that it gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from math import inf
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from fusec.ir.graph import Index, SparseTerm, accesses, indices_in, points_of
from fusec.ir.graph.products import matrix_operands
from fusec.ir.nest import Nest, Operation, Schedule
from fusec.ir.target import Atom, Target
from fusec.passes.facts import Facts
from fusec.passes.lower import Lowered
from fusec.passes.schedule.estimate import Estimate
from fusec.passes.schedule.memo import Memo
from fusec.passes.tile.fusion import Group
from fusec.passes.tile.loop_splitting import body_of_a_part
from fusec.passes.tile.tiling import looped_indices, nest_around, statements_of

# The numbers of blocks for each SM or core that a kernel's outer loops may be split for.
_BLOCK_COUNTS = (1, 2, 3, 4, 6, 8, 16)
# A move, or a further block on each processor, must gain this much, so that near ties fall alike for nearby extents.
WORTHWHILE = 0.995
# A merge is more than the cost model counts for it, which is a plain sum of the parts.
_WORTH_A_MERGE = 0.97
# The factors by which the Resizings change a tile.
_FACTORS = (2, 0.5, 1.4, 0.7, 0.85)

S = TypeVar("S", bound=Schedule)


class Choice(NamedTuple):
    """A schedule with its estimates."""

    schedule: Schedule
    microseconds: float
    excess: float
    """What the kernel needs of the `scarcest` resource, over what it may have. Above 1, it cannot run."""
    scarcest: str


@dataclass(eq=False)
class Move:
    """A small change by which a search, or the tuner, goes from one schedule to another."""

    apply: Callable[[Any], Any]
    """It takes and gives the device's own kind of Schedule, unchanged if the move does not apply."""
    is_growth: bool = False
    """Whether it makes something larger, which may pay only when it is done twice."""


class Moves(NamedTuple):
    """A space's moves, in order of how often they gain. A search tries later ones only where the earlier fail."""

    coarse: Sequence[Move]
    fine: Sequence[Move]
    pairs: Sequence[tuple[Move, Move]]
    """Two of the single moves, of which one makes up for the other."""
    fine_pairs: Sequence[tuple[Move, Move]]
    leaps: Sequence[Move] = ()
    """Each leads far away, to where no small step does."""


class Resizings(NamedTuple):
    """The moves of one index's tile."""

    doubled: Move
    halved: Move
    larger: Move
    smaller: Move
    trimmed: Move


class Effort(NamedTuple):
    """How far it pays to search a device's schedules. The factors are found by trial on the benchmarks' suites."""

    most_work: int
    work_a_us: float
    """A kernel is searched in proportion to its time, counted in operations whose cost is evaluated."""
    least_waste: float
    """Few kernels take less than this many times their floor."""
    early_gain: float
    """A descent seldom gains more than this factor on its start."""
    late_gain: float
    """A search seldom gains more than this factor once each of its descents has had a round."""
    width: float
    """Away from the floor, a descent goes on while it hopes for this many times the leader's time."""


class ScheduleSpace(ABC, Generic[S]):
    """Each device has a subclass, for its own type of Schedule."""

    effort: ClassVar[Effort]

    def __init__(
        self, group: Group, facts: Facts, target: Target, surplus_bytes: int = 0, may_split: bool = True
    ) -> None:
        self.group, self.facts, self.target, self.surplus_bytes = group, facts, target, surplus_bytes
        # A kernel that computes a product again is there to spare memory, which many partial sums would take back.
        counts = _BLOCK_COUNTS[:4] if group.in_order and not group.symmetry else _BLOCK_COUNTS
        self.may_split, self.block_counts = may_split, counts if may_split else ()
        self.symmetric = group.symmetry.pair if group.symmetry else ()
        self.menus = {i: self._sizes_for(i) for i in self._loop_order()}
        """The sizes that each index's tile may have, smallest first."""
        self.work_done = 0
        """The number of operations in all the Nests that have been evaluated."""
        self.memo = Memo()
        self._floors: dict[str | None, float] = {}
        self._operations: dict[Hashable, Operation] = {}
        self._choices: dict[S, Choice] = {}

    @staticmethod
    def fusible_indices(group: Group, facts: Facts, target: Target) -> Collection[Index]:
        """The indices that the device's kernels may take as pieces of a fused index."""
        return {index for op in group.ops for index in op.indices}

    def evaluate(self, schedule: S) -> Choice:
        """Prices a schedule, with the best way to split its outer loops."""
        schedule = replace(self._tidied(schedule), blocks_per_processor=0)
        if schedule not in self._choices:
            self._choices[schedule] = self._choice(schedule, (0, *self.block_counts))
        return self._choices[schedule]

    def adopt(self, given: Schedule) -> Choice | None:
        """Prices a schedule that was made for other extents, with its tiles brought to fit, if it suits this Group."""
        sizes = {index.name: size for index, size in given.tiles}
        own = {index.name: index for index in self.menus}
        if sizes.keys() != own.keys() or given.blocks_per_processor not in (0, *_BLOCK_COUNTS):
            return None
        if (schedule := self._adapted(given, own)) is None:
            return None
        wanted = [(index, sizes[index.name]) for index in self.menus]
        tiles = tuple((i, size if self._allows(i, size) else self._nearest(i, size)) for i, size in wanted)
        return self._choice(self._tidied(replace(schedule, tiles=tiles)), (schedule.blocks_per_processor,))

    def resplit(self, schedule: S) -> Choice:
        """Prices the same kernel with the best number of blocks, which only its arguments depend on."""
        return self._choice(schedule, _BLOCK_COUNTS)

    def allowance_us(self, choice: Choice) -> float:
        """How much longer than `choice` a kernel may take on the device, if it needs no second one for its totals."""
        return 0

    def in_one_launch(self) -> Self:
        """The same space, but with no split that needs a second kernel."""
        other = type(self)(self.group, self.facts, self.target, self.surplus_bytes, self.may_split)
        other.block_counts = ()
        return other

    def cost(self, schedule: S) -> Estimate:
        tiling = schedule.tiling
        context = self.group, tiling, self.facts, self.target
        form = looped_indices(tiling, self.facts), tiling._replace(tiles=())
        body = self.memo.recall(form, statements_of, *context, self._operations)
        nest = nest_around(body, *context)
        if nest.merges and schedule.blocks_per_processor:
            nest = replace(nest, body=self.memo.recall(body, body_of_a_part, nest, self.group))
        estimate = self._estimate(nest, schedule)
        estimate.result = self.group.results[-1].tensor
        return estimate

    def _choice(self, schedule: S, block_counts: tuple[int, ...]) -> Choice:
        """A kernel whose parts are merged has other stores than the whole one, so it is priced again if it wins."""
        cost = self.cost(schedule)
        choice = self._priced(cost, schedule, block_counts)
        if not (cost.nest.merges and choice.schedule.blocks_per_processor and 0 in block_counts):
            return choice
        parted = self._priced(self.cost(replace(schedule, blocks_per_processor=1)), schedule, block_counts[1:])
        whole = self._priced(cost, schedule, (0,))
        return parted if parted.microseconds < _WORTH_A_MERGE * whole.microseconds else whole

    def _priced(self, cost: Estimate, schedule: S, block_counts: tuple[int, ...]) -> Choice:
        self.work_done += cost.work
        excess, scarcest = max((ratio, resource) for resource, ratio in cost.needs.items())
        time, blocks = inf, 0
        if excess <= 1:
            cost.add_up(self.memo)
            ways = cost.ways_to_split(block_counts, self.memo)
            times = {count: cost.microseconds(splits) for splits, count in ways.items()}
            _, time, blocks = min([(us / WORTHWHILE**count, us, count) for count, us in times.items()])
        return Choice(replace(schedule, blocks_per_processor=blocks), time, excess, scarcest)

    def dealt_out(self, nest: Nest, schedule: S) -> Nest:
        """The schedule's Nest, after any split, with the device's own order and grouping of its blocks."""
        return nest

    @abstractmethod
    def lower(self, nest: Nest, schedule: S, facts: Facts) -> Lowered:
        """Makes the kernel. `nest` is the schedule's after any split, and `facts` know the partial sums too."""

    @abstractmethod
    def _estimate(self, nest: Nest, schedule: S) -> Estimate: ...

    @abstractmethod
    def starts(self) -> Iterator[S]:
        """The schedules that the search begins from."""

    @property
    @abstractmethod
    def moves(self) -> Moves: ...

    def floor_us(self, atom: str | None = None) -> float:
        """A time that no schedule beats, or none with this atom: that of the products at the peak rate, and of moving
        each array once."""
        if atom not in self._floors:
            facts, fraction = self.facts, 0.5 if self.symmetric or self.group.has_window else 1
            fraction /= 2 if self.group.upper else 1
            arrays = sorted([*self.group.results, *self.group.inputs], key=facts.size)
            products = [
                (own, fraction * points_of(op, facts.likely_extents))
                for op in self.group.products
                if (own := self.group.atom_for(op, atom, self.target))
            ]
            moved_bytes = sum({each.tensor: facts.size(each) for each in arrays}.values())
            self._floors[atom] = self._floor_us(products, moved_bytes)
        return self._floors[atom]

    @abstractmethod
    def _floor_us(self, products: Sequence[tuple[Atom, float]], moved_bytes: int) -> float:
        """The cost model's least time for so many multiply-adds with each atom, and so many bytes."""

    @abstractmethod
    def _menu(self, index: Index) -> list[int]:
        """The sizes for the tile of an index that can be a loop."""

    @abstractmethod
    def _menu_in_order(self, index: Index, menu: list[int]) -> list[int]:
        """The sizes for a product's summed index that all give the same bits."""

    @abstractmethod
    def _adapted(self, given: Schedule, own: dict[str, Index]) -> S | None:
        """`given` with this Group's `own` indices for those of the same names, or None if it is not in this space."""

    def _sizes_for(self, index: Index) -> list[int]:
        """An index whose sum a mask ends early always has a loop, or there would be nothing to end."""
        bound, longest = self.facts.bound(index), 2 * self.facts.likely(index)
        if index in self.group.whole:
            return [bound]
        menu = self._menu(index)
        if self._is_in_order(index):
            return self._menu_in_order(index, menu)
        return [size for size in menu if size < bound and size <= longest] if self.facts.is_masked(index) else menu

    def _is_in_order(self, index: Index) -> bool:
        return any(index in op.summed and self.group.is_in_order(op) for op in self.group.products)

    def _is_free(self, index: Index) -> bool:
        """Whether a tile of any size would give the right result."""
        return not (index in self.group.whole or self._is_in_order(index) or self.facts.is_masked(index))

    def _allows(self, index: Index, size: int) -> bool:
        """A device may allow sizes beside the menu's, which only its own moves lead to."""
        return size in self.menus[index]

    def _tidied(self, schedule: S) -> S:
        """`schedule` without the choices that have no effect, so that equal kernels have equal schedules."""
        return schedule

    def _tile_moves(self) -> tuple[Moves, list[Resizings]]:
        """The moves that change only tiles, and those of each index. In a pair, one tile grows at another's expense."""
        tiles = [
            Resizings(*[Move(partial(self._resized, index=index, factor=by), is_growth=by == 2) for by in _FACTORS])
            for index, menu in self.menus.items()
            if len(menu) > 1
        ]
        coarse = [move for each in tiles for move in (each.doubled, each.halved)]
        coarse += [Move(partial(self._squared, pick=pick)) for pick in (min, max) if self.symmetric]
        fine = [move for each in tiles for move in (each.smaller, each.trimmed, each.larger)]
        pairs = [(one.doubled, other.halved) for one, other in permutations(tiles, 2)]
        fine_pairs = [(one.larger, by) for one, other in permutations(tiles, 2) for by in (other.smaller, other.halved)]
        return Moves(coarse, fine, pairs, fine_pairs), tiles

    def _squared(self, schedule: S, pick: Callable[[list[int]], int]) -> S:
        """Gives the symmetric indices tiles of one size, without which the symmetry is not used."""
        tiles = dict(schedule.tiles)
        tiles |= dict.fromkeys(self.symmetric, pick([tiles[index] for index in self.symmetric]))
        return replace(schedule, tiles=tuple(tiles.items()))

    def _resized(self, schedule: S, index: Index, factor: float) -> S:
        return self._with_tile(schedule, index, self._nearest(index, dict(schedule.tiles)[index] * factor))

    def _with_tile(self, schedule: S, index: Index, size: int) -> S:
        """A square tile of symmetric indices stays square."""
        tiles = dict(schedule.tiles)
        if size == tiles[index]:
            return schedule
        is_square = index in self.symmetric and len({tiles[each] for each in self.symmetric}) == 1
        resized = self.symmetric if is_square else (index,)
        return replace(schedule, tiles=tuple((tiles | dict.fromkeys(resized, size)).items()))

    def _nearest(self, index: Index, size: float) -> int:
        menu = self.menus[index]
        above = min(bisect_left(menu, size), len(menu) - 1)
        below = menu[max(0, above - 1)]
        return below if size / below <= menu[above] / size else menu[above]

    def _loop_order(self) -> list[Index]:
        """The indices, outermost first: a symmetric pair, then those that on-chip tiles depend on, so as not to
        compute those tiles again, and then the longest."""
        indices = dict.fromkeys(index for op in reversed(self.group.ops) for index in op.indices)
        users = {index: sum(index in op.free for op in self.group.ops[:-1]) for index in indices}
        return sorted(indices, key=lambda index: (index not in self.symmetric, -users[index], -self.facts.bound(index)))

    def _starting_tiles(self, side: int, volume: float, depth: int, first: Collection[Index] = ()) -> dict[Index, int]:
        """Tiles that give each product `side` rows and columns and `depth` terms, and any other Op `volume` elements.

        They go first to the indices in `first`, then to those that run fastest, and among equals to the later.
        """
        tiles = {index: menu[0] for index, menu in self.menus.items() if len(menu) == 1}

        def spend(indices: list[Index], volume: float) -> None:
            ranks = {i: (i not in tiles, i not in first, -self.facts.speed(i), -at) for at, i in enumerate(indices)}
            self._spend(volume, sorted(indices, key=ranks.__getitem__), tiles)

        for op in self.group.ops:
            if operands := matrix_operands(op):
                left, right = map(indices_in, operands)
                spend([index for index in op.free if index not in right], side)
                spend([index for index in op.free if index not in left], side)
                spend(list(op.summed), depth)
                spend(list(op.free), 1)
            elif isinstance(op.body, SparseTerm):
                spend([index for index in op.free if index not in op.body.indices], 2 * side)
        for op in self.group.ops:
            arrays = [*(each for each in self.group.results if each.tensor == op.out), *accesses(op.body)]
            order = self.facts.order(max(arrays, key=self.facts.size)) if arrays else []
            self._spend(volume, dict.fromkeys([*order, *op.indices]), tiles)
        return {index: tiles[index] for index in self.menus}

    def _spend(self, volume: float, indices: Iterable[Index], tiles: dict[Index, int]) -> None:
        """Gives each index in turn as much of the volume as is left, unless it has a tile already."""
        for index in indices:
            volume /= tiles.setdefault(index, self._nearest(index, volume))


def sizes_for(bound: int, usual: Sequence[int], is_snug: bool) -> list[int]:
    """The `usual` tile sizes below an extent's bound, and one that holds it all: if snug, the bound itself."""
    below = bisect_left(usual, bound)
    return [*usual[:below], bound] if is_snug else list(usual[: below + 1])
