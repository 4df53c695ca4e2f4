"""Which tiles each block of a kernel takes, and in what order."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from fusec.ir.graph import Index


class Raster(NamedTuple):
    """The order in which blocks take the grid's tiles. A row holds the tiles along the grid's fastest index."""

    band: int = 1
    """So many rows are gone through together, column by column."""
    backwards: Index | None = None
    """An index whose last tiles come first."""


class TileScheduler(NamedTuple):
    grid: tuple[Index, ...]
    """The indices whose tiles go to different blocks, fastest first."""
    persistent: Index | None = None
    """An index of the result that is not in the grid, since the Nest's last statement is a loop over it."""
    triangle: tuple[Index, ...] = ()
    """Two symmetric indices of the grid, or none. Each block also stores its tile's mirror image."""
    splits: tuple[Index, ...] = ()
    """The last indices of the grid, which say what part a block takes of the persistent loop, or else of a sum's."""
    raster: Raster = Raster()

    def blocks(self, trips: Callable[[Index], int]) -> int:
        side = trips(self.triangle[0]) if self.triangle else 1
        return side * (side + 1) // 2 * prod([trips(index) for index in self.grid if index not in self.triangle])

    def __str__(self) -> str:
        phrases = [
            f"grid {','.join(map(str, self.grid)) or 'of one block'}",
            f"one triangle of {' and '.join(map(str, self.triangle))}, mirrored" if self.triangle else None,
            f"in bands of {self.raster.band} rows" if self.raster.band > 1 else None,
            f"{self.raster.backwards} backwards" if self.raster.backwards else None,
            f"each block loops over {self.persistent}" if self.persistent else None,
        ]
        return ", ".join(filter(None, phrases))
