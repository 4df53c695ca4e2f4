"""NVRTC, for one architecture of NVIDIA's GPUs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from fusec.codegen.cuda import hazards, nvrtc, printer
from fusec.driver.toolchains import Toolchain, module_digest
from fusec.ir.lanes.kernel import Kernel
from fusec.support.caches import MachineCode
from fusec.support.interrupts import uninterrupted


@dataclass(frozen=True, eq=False)
class CudaToolchain(Toolchain):
    architecture: str
    """The GPU's own architecture, which may be newer than the target."""
    library: str = field(default_factory=nvrtc.location)
    """The file of NVRTC. A worker must take the same one, or the calls would never find its kernels."""
    suffix = ".cu"
    _is_warm = False

    def __post_init__(self) -> None:
        nvrtc.prefer(self.library)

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
