"""Runs Lanes with NumPy, and reports as a `CompilerFault` what a real machine would get wrong in silence."""

from fusec.codegen.emulator.machine import run

__all__ = ["run"]
