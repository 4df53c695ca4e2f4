"""A micro-kernel is one operation of a Nest as a core runs it."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from math import prod
from typing import NamedTuple

from fusec.ir.expr import Expr
from fusec.ir.graph import Gather, Index, Read
from fusec.ir.layout import Digit, Layout
from fusec.ir.nest import TileRead

Access = Read | Gather | TileRead


class Reach(Enum):
    """How an access gets a vector's elements."""

    BROADCAST = "broadcast"
    VECTOR = "vector"
    PATCH = "patch"
    """The access's own vectors run along the crossing index, and are transposed in registers."""
    ELEMENTS = "elements"
    """One by one, or for a Gather with the instruction of that name."""


class MicroKernel(NamedTuple):
    """`for passes: for k-steps: for registers: target += value`, a vector at a time. A Map has no k-steps."""

    target: Access
    value: Expr
    summed: tuple[Index, ...]
    layout: Layout
    """The vector, the register block, and as `outer` digits the loops, innermost first."""
    reach: Mapping[Access, Reach]
    """How it reaches all that it reads or writes, in the cache or in main memory."""
    epilogue: MicroKernel | None = None
    """A Map that takes each pass's sums from their registers, so that they are never a tile."""

    @property
    def along(self) -> Index | None:
        """The index that its vectors run along."""
        return self.layout.vector[0].index if self.layout.vector else None

    @property
    def crossing(self) -> Index | None:
        """The other index of its patches, if it has any."""
        return self.layout.registers[0].index if Reach.PATCH in self.reach.values() else None

    @property
    def patch(self) -> Layout:
        """The vector and the register block that a patch has room for. Both its sides are powers of two."""
        ((crossing, rows, _),) = self.layout.registers
        return Layout(self.layout.vector, (Digit(crossing, 1 << (rows - 1).bit_length(), 1),))

    @property
    def passes(self) -> list[Digit]:
        """The loops around its passes, innermost first."""
        return [digit for digit in self.layout.outer if digit.index not in self.summed]

    @property
    def terms(self) -> int:
        """The most trips that one pass takes."""
        return prod([digit.size for digit in self.layout.outer if digit.index in self.summed])

    @property
    def parts(self) -> tuple[MicroKernel, ...]:
        return (self, self.epilogue) if self.epilogue else (self,)
