"""The host's cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, groupby

from fusec.codegen.llvm import native
from fusec.codegen.targets import named_target
from fusec.driver.toolchains import Toolchain
from fusec.driver.toolchains.llvm import LlvmToolchain
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.plan.binding import Launch, LibraryCall
from fusec.passes.plan.choices import LibraryExclusion
from fusec.passes.plan.library_routes import Routed
from fusec.runtime.devices.itineraries import Table, steps_of
from fusec.runtime.devices.parameters import packing
from fusec.runtime.devices.pending import PendingLaunch
from fusec.runtime.devices.pool import pool
from fusec.runtime.devices.vendors import Prepared, blas
from fusec.support.caches import MachineCode
from fusec.support.interrupts import uninterrupted
from fusec.support.scripts import Script

# Each thread must get this much work, or waking it would take longer than it saves.
_MICROSECONDS_A_THREAD = 15
# A short kernel never looks for signals, so a run of them returns to Python now and then.
_LONGEST_RUN_US = 20_000

load = lru_cache(maxsize=1024)(uninterrupted(native.load))


class Cpu:
    exclusions: frozenset[LibraryExclusion] = frozenset()

    @uninterrupted
    def __init__(self, target: str | None, cores: int) -> None:
        own = named_target(target or native.host_name(), cores)
        if own.name == "avx512" and blas.lacks_avx512():
            own = replace(own, library_rates=tuple((dtype, rate / 2) for dtype, rate in own.library_rates))
        self.toolchain: Toolchain = LlvmToolchain(own)

    def threads(self, launch: Launch) -> int:
        cores = 1 if launch.is_serial else min(self.toolchain.target.processors, launch.blocks)
        return min(cores, int(cores * launch.microseconds / _MICROSECONDS_A_THREAD))

    def emit_launch(
        self, script: Script, code: MachineCode, kernel: Kernel, launch: Launch, arguments: Sequence[str]
    ) -> None:
        script.name(loaded := load(code.image))  # keeps the code loaded
        layout, packed = packing(script, kernel, launch, arguments)
        address, blocks, threads = map(script.name, (loaded.addresses[0], launch.blocks, self.threads(launch)))
        parameters = f"{script.name(layout.pack)}({packed})"
        script.lines.append(f"{script.name(pool().run)}({address}, {parameters}, {blocks}, {threads})")

    def emit_run(self, script: Script, launches: Sequence[PendingLaunch]) -> None:
        """A kernel that fails has set an exception."""
        script.name(loaded := {each.code.image: load(each.code.image) for each in launches})  # keeps the code loaded
        ends = accumulate([each.launch.microseconds for each in launches])
        for _, timed in groupby(zip(ends, launches), lambda pair: pair[0] // _LONGEST_RUN_US):
            steps, bases = steps_of(script, [each for _, each in timed], packing, lambda _, own: self.threads(own))
            table = Table(steps, lambda step: loaded[step.image].addresses[0], pool().address)
            script.lines.append(table.emit_walk(script, bases))

    def prepare(self, step: Routed, call: LibraryCall, may_round: bool) -> Prepared:
        return blas.prepare(step, call, self.toolchain.target)
