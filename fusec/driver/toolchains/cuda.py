"""NVRTC, for one architecture of NVIDIA's GPUs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

from fusec.codegen.cuda import hazards, nvrtc, printer
from fusec.driver.toolchains import Toolchain, module_digest
from fusec.ir.lanes.kernel import Kernel
from fusec.support.caches import MachineCode
from fusec.support.interrupts import uninterrupted


@dataclass(frozen=True, eq=False)
class CudaToolchain(Toolchain):
    architecture: str
    """The GPU's own architecture, which may be newer than the target."""
    suffix = ".cu"
    _is_warm = False

    def source(self, kernel: Kernel) -> str:
        return printer.source(kernel)

    @uninterrupted
    def compile(self, source: str) -> MachineCode:
        return nvrtc.compile(source, self.architecture)

    def warming_up(self) -> AbstractContextManager[object]:
        """Compiles an empty kernel, because NVRTC's first kernel takes a tenth of a second more than the others."""
        pool = ThreadPoolExecutor(1)
        if not CudaToolchain._is_warm:
            CudaToolchain._is_warm = True
            pool.submit(self.compile, "__global__ void empty() {}")
        return pool

    @uninterrupted
    def _installed_version(self) -> str:
        return f"{self.architecture} {nvrtc.version()} {module_digest(nvrtc)} {module_digest(hazards)}"
