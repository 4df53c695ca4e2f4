"""Runs of adjacent elements, which are given by their starts."""

from __future__ import annotations

from fusec.frontend.operands import Operand
from fusec.frontend.tracing.operations import scans, scatters
from fusec.frontend.tracing.operations.creation import full
from fusec.frontend.tracing.operations.elementwise import on_arrays
from fusec.frontend.tracing.operations.gathers import select_along
from fusec.frontend.tracing.values import TracedArray
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const


def segment_numbers(starts: TracedArray, length: int) -> TracedArray:
    """For each position below `length`, the number of the last start that is not after it, or else -1.

    The starts run along their last axis, and must be in order.
    """
    marks = select_along(full((*starts.shape[:-1], length), 0), starts, starts.ndim - 1, "forward", is_checked=False)
    counts = scatters.accumulated(marks, Operand(Const(1, DType.INT64), marks.shape))
    return on_arrays("subtract", scans.scan("add", counts, -1), 1)
