"""Which tiles each block of a kernel takes, and in what order."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div

RANK = Index("rank", "cluster")
"""The split of a loop whose trips the blocks of a cluster divide among them."""
WHOLE_TILE = 32
"""The work on one tile, in the unit of a TileScheduler's `diagonal`."""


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
    cluster: int = 1
    """So many adjacent blocks share each tile and divide its last sums. The last of them adds up, and stores."""
    diagonal: int = WHOLE_TILE
    """The work on a tile of the triangle's diagonal. If it is less, such a tile's sum is split fewer ways."""

    def tiles(self, trips: Callable[[Index], int]) -> int:
        """The points of the grid."""
        side = trips(self.triangle[0]) if self.triangle else 1
        return side * (side + 1) // 2 * prod([trips(index) for index in self.grid if index not in self.triangle])

    def blocks(self, trips: Callable[[Index], int]) -> int:
        spared = self.spared(trips, trips(self.splits[0])) if self.splits else 0
        return self.cluster * self.tiles(trips) - spared

    def spared(self, trips: Callable[[Index], int], ways: int) -> int:
        """The blocks that the diagonal does without, if the other tiles' sums are split so many ways."""
        if self.diagonal == WHOLE_TILE:
            return 0
        on_diagonal = prod([trips(index) for index in self.grid if index not in (self.triangle[1], *self.splits)])
        return on_diagonal * (ways - ceil_div(ways * self.diagonal, WHOLE_TILE))

    def __str__(self) -> str:
        phrases = [
            f"grid {','.join(map(str, self.grid)) or 'of one block'}",
            f"one triangle of {' and '.join(map(str, self.triangle))}, mirrored" if self.triangle else None,
            "with fewer blocks on the diagonal" if self.diagonal < WHOLE_TILE else None,
            f"in clusters of {self.cluster} blocks" if self.cluster > 1 else None,
            f"in bands of {self.raster.band} rows" if self.raster.band > 1 else None,
            f"{self.raster.backwards} backwards" if self.raster.backwards else None,
            f"each block loops over {self.persistent}" if self.persistent else None,
        ]
        return ", ".join(filter(None, phrases))
