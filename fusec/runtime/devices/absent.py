"""Stand-ins for the devices of another process. Calls can be bound for them, but not run."""

from __future__ import annotations

from functools import cache
from typing import Any, NoReturn

from fusec.driver.toolchains import Toolchain
from fusec.errors import DeviceError
from fusec.passes.plan.binding import LibraryCall
from fusec.passes.plan.choices import LibraryExclusion
from fusec.passes.plan.library_routes import Routed
from fusec.runtime.devices.device import Device
from fusec.runtime.devices.vendors import Prepared


class _Absent:
    def __init__(self, machine: Toolchain | int, exclusions: frozenset[LibraryExclusion]) -> None:
        self._cpu = _cpu(machine) if isinstance(machine, int) else None
        self.toolchain: Toolchain = _cpu(machine).toolchain if isinstance(machine, int) else machine
        self.exclusions, self.emit_launch = exclusions, _refuse

    def emit_run(self, *_: Any) -> None:
        _refuse()

    def prepare(self, step: Routed, call: LibraryCall, may_round: bool) -> Prepared:
        """A GPU's libraries are taken to accept every call. If they do not, the call's process sends another job."""
        return self._cpu.prepare(step, call, may_round) if self._cpu else Prepared(_refuse, 0)


def absent_device(machine: Toolchain | int, exclusions: frozenset[LibraryExclusion]) -> Device:
    """The machine is a GPU's toolchain, or the number of cores of a CPU like this one."""
    return _Absent(machine, exclusions)


@cache
def _cpu(cores: int) -> Device:
    from fusec.runtime.devices.cpu import Cpu  # a GPU's jobs need no LLVM

    return Cpu(None, cores)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise DeviceError("this device is another process's")
