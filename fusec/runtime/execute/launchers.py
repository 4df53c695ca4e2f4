"""A bound graph as one Python script: the allocations, the checks, and then the routine."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any

from fusec.runtime.arrays import NUMPY, Strided
from fusec.runtime.devices.streams import keep_if_captured
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.checks import Checker
from fusec.runtime.execute.launch_runs import LaunchRuns
from fusec.runtime.execute.progress import counting
from fusec.runtime.execute.routines import Frame, Routine
from fusec.runtime.execute.scalars import converter
from fusec.runtime.execute.windows import emit_firsts
from fusec.support.scripts import Script

if TYPE_CHECKING:
    from fusec.driver.artifacts import Artifact


class Launcher:
    """Its script takes the address, ForeignArray or value of each given argument, and makes the fresh arrays."""

    def __init__(
        self,
        argument_map: ArgumentMap,
        routine: Routine,
        checker: Checker | None = None,
        count: Callable[[float], None] | None = None,
    ) -> None:
        """`count` is told the host's seconds for each run."""
        self.argument_map, self.routine, self.checker = argument_map, routine, checker
        self.workspace_bytes = max(routine.workspace_bytes, checker.routine.workspace_bytes if checker else 0)
        arguments, given, site = argument_map.arguments, argument_map.given_count, argument_map.site
        self.script = script = Script([f"v{position}" for position in range(given)])
        self.results = [f"owner{position}" for position in range(given, len(arguments))]
        """The script's names for the fresh arrays."""
        # A borrowed array is waited for just before its first use.
        arrays, windows = argument_map.arrays.values(), argument_map.windows.values()
        read = [*[at for at in argument_map.feeds if at in arrays], *[each.position for each in windows]]
        self._not_arrived = {at for at in read if arguments[at].is_borrowed}

        self._emit_preamble()
        workspace = f"v{len(arguments)}" if self.workspace_bytes else "0"
        runs = LaunchRuns(site)
        frame = Frame(script, self._value_of, workspace, runs.mark)
        if count:
            script.lines.append(f"began = {script.name(perf_counter)}()")
        if checker:
            checker.emit(frame)
        if site.options.progress and routine.slices == 1:  # a loop over slices has a bar of its own
            steps = f"{script.name(counting)}(range(1), {script.name(site.options)}, {script.name(site.library)})"
            with script.block(f"for _ in {steps}:"):
                routine.emit(frame)
        else:
            routine.emit(frame)
        if count:
            script.lines.append(f"{script.name(count)}({script.name(perf_counter)}() - began)")
        runs.emit(script)

    @property
    def artifact(self) -> Artifact:
        """That of a graph that is bound as one Program."""
        assert self.routine.artifact
        return self.routine.artifact

    @cached_property
    def run(self) -> Callable[..., Any]:
        """The script as a function, which gives a tuple of the fresh arrays."""
        return self.script.function(f"return ({''.join(result + ', ' for result in self.results)})")

    def _emit_preamble(self) -> None:
        """Selects the device, allocates, converts the scalars, and finds the stream."""
        script, argument_map, library = self.script, self.argument_map, self.argument_map.library
        if library.device_id is not None:
            again = f"{script.name(library.on_device)}(run, *given)"
            script.lines.append(f"if {script.name(library.current_device)}() != {library.device_id}: return {again}")
        for position, array in enumerate(argument_map.arguments):
            if type(array) is Strided and array.origin:
                script.lines.append(f"v{position}.{'stay_on_host' if array.library is NUMPY else 'allocate'}()")
        allocators = [array.library.result_allocator(array) for array in argument_map.fresh]
        allocators += [library.workspace_allocator(self.workspace_bytes)] if self.workspace_bytes else []
        for position, (allocate, address_of) in enumerate(allocators, argument_map.given_count):
            script.lines.append(f"owner{position} = {script.name(allocate)}()")
            script.lines.append(f"v{position} = {script.name(address_of)}(owner{position})")
        for scalar, position in argument_map.scalars.items():  # before any launch, so that a bad one stops them all
            script.lines.append(f"{scalar.name} = {script.name(converter(scalar.dtype))}(v{position})")
        emit_firsts(argument_map.traced, script, "v")
        for scalar, number in argument_map.traced.picked.firsts.items():
            script.lines.append(f"{scalar.name} = {script.name(converter(scalar.dtype))}(first{number})")
        script.lines.append(f"stream = {library.emit_stream(script)}")
        for tensor, table in argument_map.traced.tables.items():
            arrays = ", ".join([f"v{position}" for position in table.positions])
            script.lines.append(f"{tensor.name} = {script.name(table.address)}(stream, {arrays})")
        if library.device_id is not None:
            for constant in map(script.name, argument_map.constants.values()):
                script.lines.append(f"{script.name(keep_if_captured)}({library.device_id}, {constant}, stream)")

    def _value_of(self, name: str) -> str:
        if constant := self.argument_map.constants.get(name):
            return f"{self.script.name(constant)}.address"
        if window := self.argument_map.windows.get(name):
            return f"({self._address_of(window.position)} + {window.emit_offset(self.script)})"
        position = self.argument_map.arrays.get(name)
        return name if position is None else self._address_of(position)  # a scalar or a table has its own variable

    def _address_of(self, position: int) -> str:
        if position in self._not_arrived:
            self._not_arrived.remove(position)
            self.script.lines.append(f"v{position}.arrive()")
        return self.argument_map.arguments[position].emit_address(f"v{position}")
