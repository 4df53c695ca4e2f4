"""What the runtime asks of a processor."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from struct import Struct
from types import ModuleType
from typing import Any, Protocol

from fusec.ir.lanes import Kernel
from fusec.ir.target import Target
from fusec.runtime.caches import MachineCode, digest

Launcher = Callable[[tuple[Any, ...], int], None]
"""Starts a kernel on its arguments, on a stream."""


class Machine(Protocol):
    target: Target
    """What schedules are chosen for."""
    toolchain: str
    """All but the source that shapes machine code: the architecture, the compiler's version and its flags."""
    suffix: str
    """Of a source file."""

    def source(self, kernel: Kernel) -> str: ...

    def compile(self, source: str) -> MachineCode: ...

    def launcher(self, code: MachineCode, kernel: Kernel, layout: Struct, blocks: int, microseconds: float) -> Launcher:
        """`layout` packs the kernel's arguments, and `microseconds` estimates its time on the whole machine."""


@cache
def module_digest(module: ModuleType) -> str:
    """Stands for the flags that a module gives to its compiler."""
    return digest(Path(module.__file__ or "").read_bytes().hex())
