"""A launch whose lines are not yet in a script."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # an interpreted call must not import the planner
    from fusec.ir.lanes.kernel import Kernel
    from fusec.passes.plan.binding import Launch
    from fusec.support.caches import MachineCode


class PendingLaunch(NamedTuple):
    """What a LaunchEmitter takes beside the script."""

    code: MachineCode
    kernel: Kernel
    launch: Launch
    arguments: Sequence[str]
