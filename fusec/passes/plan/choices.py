"""What a plan may use, and the choices that an earlier plan made."""

from __future__ import annotations

from typing import NamedTuple

from fusec.ir.nest import Schedule
from fusec.passes.rewrite.paths import PLAIN, Variant


class Beside(NamedTuple):
    """The choice for a tensor that is stored by the kernel of a later one."""

    result: str


StepChoice = Schedule | Beside | str
"""A string names a library."""
Steps = tuple[tuple[str, StepChoice | None], ...]
"""The name of each tensor that is stored, with what computes it, or None for the cost model's choice. All other tensors
are fused. With no steps at all, the cost model chooses everything."""


class PlanChoices(NamedTuple):
    """All of a plan's choices, free of its extents."""

    variant: Variant = PLAIN
    steps: Steps = ()


class LibraryExclusion(NamedTuple):
    """A library that is missing or has refused a call, and so may not be planned with."""

    library: str
    reason: str
    tensor: str | None = None
    """The one result that the library cannot make, or None if it can make none."""


class Spill(NamedTuple):
    """What a kernel that spilled registers has shown. It holds for all schedules, so that none like it is tried."""

    result: str
    """The name of the tensor that the kernel computes."""
    surplus_bytes: int
    """The registers that each of its threads needs beyond the cost model's estimate."""


class Policy(NamedTuple):
    """What the planner must keep to."""

    backend: str = "generated"
    steps: Steps = ()
    exclusions: frozenset[LibraryExclusion] = frozenset()
    spilled: frozenset[Spill] = frozenset()
    total: Schedule | None = None
    """The schedule for the kernels that add up partial sums, if those are not to be searched."""
