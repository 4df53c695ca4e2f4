"""What the runtime asks of a device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol

from fusec.errors import FusecValueError
from fusec.support.caches import MachineCode
from fusec.support.limits import core_count
from fusec.support.scripts import Script

if TYPE_CHECKING:
    from fusec.driver.toolchains import Toolchain
    from fusec.ir.lanes.kernel import Kernel
    from fusec.passes.plan.binding import Launch, LibraryCall
    from fusec.passes.plan.choices import LibraryExclusion
    from fusec.passes.plan.library_routes import Routed
    from fusec.runtime.devices.pending import PendingLaunch
    from fusec.runtime.devices.vendors import Prepared


class LaunchEmitter(Protocol):
    def __call__(
        self, script: Script, code: MachineCode, kernel: Kernel, launch: Launch, arguments: Sequence[str], /
    ) -> None:
        """Adds the lines that start a kernel on the script's `stream`. The text of a constant argument is empty."""


class Device(Protocol):
    toolchain: Toolchain
    """What compiles for this device."""
    exclusions: frozenset[LibraryExclusion]
    """The libraries that have been found missing."""

    @property
    def emit_launch(self) -> LaunchEmitter: ...

    def emit_run(self, script: Script, launches: Sequence[PendingLaunch], /) -> None:
        """Adds the lines that make these launches from native code."""

    def prepare(self, step: Routed, call: LibraryCall, may_round: bool) -> Prepared:
        """Raises a Refusal if the library cannot take the call."""


@cache
def device_for(device_id: int | None, target: str | None, cores: int | None) -> Device:
    """The device for arrays on a GPU, or on the host. Each back end is imported only when it is needed."""
    from fusec.codegen.targets import named_target

    kind = named_target(target).device if target else None
    if device_id is None and kind != "cuda":
        from fusec.runtime.devices.cpu import Cpu

        return Cpu(target, min(cores or core_count(), core_count()))
    if kind == "cpu":
        raise FusecValueError(f"target {target!r} is a CPU, but the arrays are on cuda:{device_id}")
    from fusec.runtime.devices.cuda import Gpu

    return Gpu(device_id, target)
