"""Counts the cycles of a micro-kernel's instructions, as if all its data were in the first cache."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from fusec.ir.integers import ceil_div
from fusec.ir.layout import count
from fusec.ir.nest import Contract, Map, Operation, Reduce, TileRead
from fusec.ir.operators import COSTLY
from fusec.ir.target.cpu import CpuCosts
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.micro_kernel import MicroKernel, Reach
from fusec.passes.roofline import overlapped

_FUNCTIONS = {"power", "remainder", "floor_divide", "fmod", *COSTLY}


class Work(NamedTuple):
    """What an operation takes for an average tile."""

    cycles: float
    trips: float
    """Those of its innermost loop."""


def work_of(blocking: Blocking) -> dict[Operation, Work]:
    return {operation: _work(operation, micro, blocking) for operation, micro in blocking.micro_kernels.items()}


def _work(operation: Operation, micro: MicroKernel, blocking: Blocking) -> Work:
    nest, costs = blocking.nest, blocking.target.costs
    cycles, trips, passes = costs.operation, 1.0, 1.0
    for index, size, step in reversed(micro.layout.outer):
        assert index
        cycles += trips * costs.loop * (size > 1)
        tiles, rest = divmod(blocking.facts.likely(index), nest.tiles[index])
        trips *= (tiles * ceil_div(nest.tiles[index], step) + ceil_div(rest, step)) / blocking.trips[index]
        passes = passes if index in micro.summed else trips
    cycles += trips * _trip(operation, micro, blocking)
    if micro.epilogue:
        cycles += passes * _trip(nest.stores[-1], micro.epilogue, blocking)
    elif micro.summed:
        cycles += passes * _end_of_pass(micro, costs)
    return Work(cycles, trips)


def _trip(operation: Operation, micro: MicroKernel, blocking: Blocking) -> float:
    """The cycles of one trip of a micro-kernel's innermost loop."""
    layout, costs = micro.layout, blocking.target.costs
    width = _width(micro, costs)
    lanes, vectors = count(layout.vector), count(layout.registers)
    loads = stores = turns = 0.0
    for access, reach in micro.reach.items():
        indices = blocking.indices(access)
        own: float = prod([digit.size for digit in layout.registers if digit.index in indices])
        if reach is Reach.PATCH:
            rows = count(micro.patch.registers)
            shuffles = (rows + vectors) / 2 * (min(lanes, rows).bit_length() - 1) + max(0, lanes - rows)
            turns, own = turns + shuffles * width * costs.shuffle, max(lanes / width, vectors)
        elif reach is Reach.ELEMENTS:
            turns += own * lanes * (costs.scattered if access is micro.target else costs.element)
        if not isinstance(access, TileRead):
            turns += costs.piece * sum([len(index.pieces) for index in indices if index.fused_from])
        if access is not micro.target:
            loads += own * (costs.broadcast if reach is Reach.BROADCAST else width * costs.load)
        elif not micro.summed:
            stores += own * width * costs.store * (operation.elements if isinstance(operation, Map) else 1)
    if isinstance(operation, Contract):
        arithmetic = vectors * width * costs.arithmetic
    elif operation.gathers:  # much of the arithmetic is on subscripts, which serve many elements
        arithmetic = vectors * width * costs.arithmetic
        for name, varying in operation.varying:
            times = count(layout.along(varying).registers) * (2 * width if micro.along in varying else 0.5)
            arithmetic += times * _cycles_of(name, costs)
    else:
        each = sum([_cycles_of(name, costs) for name in operation.operators])
        arithmetic = vectors * width * (each + costs.arithmetic * isinstance(operation, Reduce))
    waiting = costs.latency * bool(micro.summed)
    return overlapped(arithmetic + turns, loads, stores, waiting, norm=costs.overlap) + costs.trip


def _end_of_pass(micro: MicroKernel, costs: CpuCosts) -> float:
    sums = prod([digit.size for digit in micro.layout.registers if digit.index not in micro.summed])
    if micro.along in micro.summed:
        return sums * count(micro.layout.vector).bit_length() * costs.halving + 3 * costs.latency
    return sums * _width(micro, costs) * costs.store


def _cycles_of(operator: str, costs: CpuCosts) -> float:
    if operator in ("divide", "sqrt"):
        return costs.division
    return costs.function if operator in _FUNCTIONS else costs.arithmetic


def _width(micro: MicroKernel, costs: CpuCosts) -> float:
    return costs.width(count(micro.layout.vector) * micro.value.dtype.itemsize)
