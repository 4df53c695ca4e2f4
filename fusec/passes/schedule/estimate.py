"""What the search asks of a cost model, a GPU's or a CPU's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import ceil, log, prod, sqrt

from fusec.ir.integers import ceil_div
from fusec.ir.nest import Loop, Nest, operations
from fusec.ir.nest.tile_scheduler import WHOLE_TILE
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.schedule.memo import Memo
from fusec.passes.tile.loop_splitting import split_counts, splittable_loops

_MOST_BLOCKS = 2**31 - 1


class Estimate(ABC):
    """The cost of a Nest before its outer loops are split among blocks, for any such split."""

    needs: dict[str, float]
    """For each scarce resource, what the kernel needs over what it may have. Above 1, the kernel cannot run."""
    work: int
    """The number of operations that were priced, by which the search counts its effort."""

    def __init__(self, nest: Nest, facts: Facts, target: Target) -> None:
        self.nest, self.facts, self.target = nest, facts, target
        self.result = nest.results[-1].tensor
        """The tensor after which the kernel's splits are named."""
        self.trips = {index: ceil_div(facts.likely(index), tile) for index, tile in nest.tiles.items()}
        self.blocks, self.splittable = nest.scheduler.tiles(self.trips.__getitem__), splittable_loops(nest)
        largest_grid = nest.scheduler.tiles(lambda index: ceil_div(facts.bound(index), nest.tiles[index]))
        self.needs = {"blocks": largest_grid / _MOST_BLOCKS}

    @property
    def result_bytes(self) -> int:
        return sum(map(self.facts.size, self.nest.results))

    def reach(self, loop: Loop) -> float:
        """How far a loop with bounds is likely to go: half way in a window, and else as a tile of random sums does."""
        mean, rows = self.facts.likely(loop.index), 1
        if loop.window:
            return (mean + self._diagonal(loop)) / 2
        for operation, _ in operations(self.nest.body):
            if operation.target == loop.stop:
                rows = prod([min(self.nest.tiles[index], self.facts.likely(index)) for index in operation.summed])
        return min(mean + sqrt(2 * mean * log(rows)), self.facts.bound(loop.index))

    def trips_of(self, loop: Loop, ways: int) -> float:
        """The trips that one block is likely to take of a loop that is split so many ways."""
        if not loop.window:
            return ceil_div(self.trips[loop.index], ways)
        tile = self.nest.tiles[loop.index]
        trips = (self.reach(loop) + (tile - 1) / 2) / tile
        return trips if ways == 1 else ceil(trips / ways)

    def _diagonal(self, loop: Loop) -> int:
        """If a window leaves a triangle of one sum's terms: by how much its tiles overhang the diagonal."""
        steps = [operation for operation, _ in operations(self.nest.body)]
        rows = [index for each in steps if each.target in loop.bounds for index in each.summed]
        if not any(rows and {loop.index, *rows}.issubset(each.summed) for each in steps):
            return 0
        return min(max([self.nest.tiles[index] for index in (loop.index, *rows)]), self.facts.likely(loop.index)) - 1

    def splits(self, blocks_per_processor: int) -> list[int]:
        """How many ways each of the outer loops is split. A kernel made with a split keeps it, if only of 1."""
        counts = split_counts(self.nest, blocks_per_processor * self.target.processors, self.trips.__getitem__)
        if made_for := self.facts.most_splits(self.result):
            return list(map(min, counts, made_for))
        while counts and counts[-1] == 1:
            counts.pop()
        return counts

    def ways_to_split(self, block_counts: Sequence[int], memo: Memo) -> dict[tuple[int, ...], int]:
        """The distinct splits that these numbers of blocks give, each with the first number that gives it."""
        trips = [self.trips[loop.index] for loop in self.splittable]
        # Beyond the blocks that are wanted, the size of the grid makes no difference.
        blocks = min(self.blocks, max(block_counts) * self.target.processors + 1)
        spared = self.nest.scheduler.spared(self.trips.__getitem__, WHOLE_TILE)
        key = block_counts, self.nest.body, self.nest.merges, self.nest.symmetry is None, blocks, spared, *trips
        return memo.recall(key, self._ways_to_split, block_counts)

    def _ways_to_split(self, block_counts: Sequence[int]) -> dict[tuple[int, ...], int]:
        ways: dict[tuple[int, ...], int] = {}
        for count in block_counts if self.splittable else [0]:
            splits = tuple(self.splits(count))
            ways.setdefault(splits, count if splits else 0)
        return ways

    @abstractmethod
    def add_up(self, memo: Memo) -> None:
        """Prices the operations, for `microseconds`. It is a step apart, as only a kernel that fits needs it.

        The memo may hold earlier prices, if the target's constants have not changed since.
        """

    @abstractmethod
    def microseconds(self, counts: Sequence[int]) -> float:
        """The kernel's time with these `splits`. For split-K, it includes the kernel that adds up the partial sums."""
