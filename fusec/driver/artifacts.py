"""What the driver makes of a request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusec.passes.plan.choices import PlanChoices, Spill
from fusec.passes.plan.program import Program, Step
from fusec.passes.rewrite.paths import Variant
from fusec.support.caches import MachineCode


class Artifact(NamedTuple):
    """A compiled Program. It holds no exact extents, so it serves every graph whose facts the Program admits."""

    variant: Variant
    program: Program
    """The recipe for the launches. If it has been serialised, its kernels have parameters but no bodies."""
    sources: Sequence[str]
    codes: Sequence[MachineCode]
    """There is a source and a code for each of the Program's `lanes`."""
    spilled: frozenset[Spill] = frozenset()
    """There is one for each kernel that was compiled on the way to this artifact, and spilled registers."""
    origin: str = ""
    """Where the choices come from, in words, unless that is the cost model."""

    @property
    def plan_choices(self) -> PlanChoices:
        return PlanChoices(self.variant, self.program.choices)

    @property
    def spilling_kernels(self) -> list[Step]:
        return [step for step, code in zip(self.program.kernels, self.codes) if code.spill_bytes]

    def spills(self, only_matrix_units: bool = False) -> frozenset[Spill]:
        """What its own kernels have shown by spilling. Those that add up partial sums have no choice to revise."""
        return frozenset(
            step.spill(code.spill_bytes)
            for step, code in zip(self.program.kernels, self.codes)
            if code.spill_bytes
            and step not in self.program.totals
            and (step.kernel.uses_matrix_units or not only_matrix_units)
        )
