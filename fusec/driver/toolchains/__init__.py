"""The compilers that turn a Lanes kernel into machine code. None of them needs a device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Self

from fusec.ir.lanes.kernel import Kernel
from fusec.ir.target import Target
from fusec.support.caches import MachineCode, digest


@dataclass(frozen=True, eq=False)
class Toolchain:
    """A compiler, and the target that its kernels are planned for."""

    target: Target
    suffix: ClassVar[str]
    """The ending of a source file's name."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Toolchain) and self.identity == other.identity

    def __hash__(self) -> int:
        # Every look-up of an artifact hashes its toolchain, and a whole Target is slow to hash.
        return hash(self.target.name)

    @cached_property
    def version(self) -> str:
        """All but the source that shapes machine code: the architecture, the compiler's version and its flags."""
        return self._installed_version()

    @cached_property
    def identity(self) -> str:
        """All that shapes a plan and its machine code. Two texts are far quicker to compare than two Targets."""
        return f"{self.version} {self.target!r}"

    @cached_property
    def with_rounding(self) -> Self:
        """The same compiler, for a target that may round the operands of products."""
        return replace(self, target=self.target.with_rounding())

    def source(self, kernel: Kernel) -> str:
        raise NotImplementedError

    def compile(self, source: str) -> MachineCode:
        """Compiles without any cache. Threads may call this at once."""
        raise NotImplementedError

    def warming_up(self) -> AbstractContextManager[object]:
        """Lets the compiler start in the background while a first plan is made."""
        return nullcontext()

    def _installed_version(self) -> str:
        raise NotImplementedError


def module_digest(module: ModuleType) -> str:
    """A digest of a module's source, which stands for the flags that the module gives to its compiler."""
    return digest(Path(module.__file__ or "").read_text(encoding="utf-8"))
