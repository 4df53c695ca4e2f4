"""Numbers the slices of a sliced chain, and says where each lies."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, product
from math import prod
from operator import mul

from fusec.ir.graph import Size
from fusec.ir.integers import ceil_div

Tiles = Mapping[Size, int]
"""The length of a piece along each sliced size. The last piece may be shorter."""

Kind = tuple[int, ...]
"""The lengths of one slice's pieces."""


class Grid:
    """A slice's number has a digit for each sliced size."""

    def __init__(self, tiles: Tiles, extents: Mapping[Size, int]) -> None:
        self.tiles, self.usual = tiles, tuple(tiles.values())
        self.pieces = {size: ceil_div(extents[size], tile) for size, tile in tiles.items()}
        self.slices = prod(self.pieces.values())
        self.steps = dict(zip(tiles, accumulate(self.pieces.values(), mul, initial=1)))
        """What a step to the next piece along each size adds to a slice's number."""
        self.short_starts = {size: extents[size] // n * n for size, n in tiles.items() if extents[size] % n}
        """Where the last piece starts, along each size on which it is shorter."""
        self._axes = [(extents[size], tile) for size, tile in tiles.items()]

    def kinds(self) -> dict[Kind, int]:
        """The kinds of slice, each with the number of its slices."""
        axes = []
        for extent, tile in self._axes:
            whole, rest = divmod(extent, tile)
            axes.append([(tile, whole), (rest, 1)] if rest else [(tile, whole)])
        return {tuple(length for length, _ in each): prod(count for _, count in each) for each in product(*axes)}
