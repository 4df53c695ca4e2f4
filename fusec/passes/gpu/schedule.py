"""The choices that make a GPU kernel."""

from __future__ import annotations

from fusec.ir.graph import Index
from fusec.ir.nest import Schedule, Tiling
from fusec.ir.nodes import value_class
from fusec.passes.gpu.layout_choices import LayoutChoices, Via

NO_ATOM = "none"
"""The atom of a kernel without products."""


@value_class
class GpuSchedule(Schedule):
    threads: int = 128
    atom: str = NO_ATOM
    stages: int = 1
    """The depth of the pipelines."""
    persistent: Index | None = None
    """An index of the result that each block loops over, so that one tile's loads hide behind the tile before."""
    layout: LayoutChoices = LayoutChoices()
    cluster: int = 1
    """So many blocks divide each tile's sum, and finish it in the same launch. It excludes any other split."""

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tiles, self.atom, self.persistent, stages_result=self.layout.to_store is Via.SHARED)

    def __str__(self) -> str:
        return self._described(
            f"{self.threads} threads, atom {self.atom}, {self.stages} stages",
            f"persistent along {self.persistent}" if self.persistent else None,
            self._split_phrase("an SM"),
            f"split within clusters of {self.cluster} blocks" if self.cluster > 1 else None,
            str(self.layout),
        )
