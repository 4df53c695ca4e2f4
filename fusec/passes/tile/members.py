"""The Ops that one step of a plan is to compute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusec.ir.graph import Op, Tensor


class Declined(Exception):
    """These Ops cannot be one kernel. The message says why, for `explain()`."""


class Members(NamedTuple):
    ops: tuple[Op, ...]
    """Producers come first."""
    results: tuple[Tensor, ...]
    """The tensors that go to main memory, in the order of their Ops. The last is that of the last Op."""

    @staticmethod
    def of(ops: Sequence[Op]) -> Members:
        """Those that store only the result of their last Op."""
        return Members(tuple(ops), (ops[-1].out,))

    @property
    def fused(self) -> tuple[Tensor, ...]:
        """The tensors that are computed and not stored."""
        return tuple([op.out for op in self.ops if op.out not in self.results])
