"""Rough times from a device's peak rates, for choices made before planning, and how simultaneous times add up."""

from __future__ import annotations

from collections.abc import Container, Mapping

from fusec.ir.dtypes import DType
from fusec.ir.graph import Op, Size, bytes_of, points_of
from fusec.ir.integers import nearest_power_of_two
from fusec.ir.target import Target


def peak_rate(dtypes: Container[DType], target: Target) -> float:
    """The real multiply-adds that the whole device does in a cycle, with the fastest atom for any of these dtypes."""
    rates = [atom.rate for atom in target.atoms if atom.operands in dtypes]
    return target.processors * max(rates, default=target.atoms[-1].rate)


def floor_cycles(points: float, moved_bytes: float, rate: float, target: Target) -> float:
    """The least time for this work, in which arithmetic at `rate` and main memory overlap fully."""
    return max(points / rate, moved_bytes / target.memory_rate)


def element_cost(dtype: DType, target: Target) -> int:
    """The multiply-adds that take as long as writing an element to main memory and reading it, as a power of 2."""
    return nearest_power_of_two(_rate_for(dtype, target) * 2 * dtype.itemsize / target.memory_rate)


def _rate_for(dtype: DType, target: Target) -> float:
    return peak_rate([dtype.real], target) / (4 if dtype.kind == "c" else 1)


def arithmetic_us(op: Op, extents: Mapping[Size, int], target: Target) -> float:
    return points_of(op, extents) / _rate_for(op.out.dtype, target) / target.cycles_per_us


def unfused_us(op: Op, extents: Mapping[Size, int], target: Target, wasted_bytes: float = 0) -> float:
    """The time of an Op as a kernel of its own, in which arithmetic and main memory do not overlap."""
    moved = sum([bytes_of(tensor, extents) for tensor in (op.out, *op.operands)]) + wasted_bytes
    return arithmetic_us(op, extents, target) + moved / target.memory_rate / target.cycles_per_us


def overlapped(*cycles: float, norm: float) -> float:
    """The time of simultaneous things. A norm of 1 gives their sum, and infinity the longest."""
    total = 0.0
    for each in cycles:
        total += each**norm
    return total ** (1 / norm)
