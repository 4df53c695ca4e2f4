"""LLVM, for this computer's processor."""

from __future__ import annotations

from fusec.codegen.llvm import native, printer
from fusec.driver.toolchains import Toolchain, module_digest
from fusec.ir.lanes.kernel import Kernel
from fusec.support.caches import MachineCode
from fusec.support.interrupts import uninterrupted


class LlvmToolchain(Toolchain):
    suffix = ".ll"

    def source(self, kernel: Kernel) -> str:
        return printer.source(kernel)

    @uninterrupted
    def compile(self, source: str) -> MachineCode:
        return MachineCode(native.compile(source))

    @uninterrupted
    def _installed_version(self) -> str:
        return f"{native.version()} {module_digest(native)}"
