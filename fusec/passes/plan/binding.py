"""Binds a Program to one Graph's extents and strides, which gives each launch its grid and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache, partial
from math import gcd
from operator import mul
from sys import maxsize
from typing import NamedTuple

from fusec.ir.expr import Var
from fusec.ir.graph import Extents, Graph, Index, Read, Size, Tensor, indices_in
from fusec.ir.integers import ceil_div, nearest_power_of_two, reciprocal
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.facts import Facts
from fusec.passes.liveness import WORKSPACE_ALIGNMENT, Life, Pointer, aligned, lay_out
from fusec.passes.lower.addressing import AddressOf, ExtentOf, MultiplierOf, Parameter, ShiftOf, StrideOf
from fusec.passes.plan.inverting import Inverting, inverter_for
from fusec.passes.plan.library_routes import Routed
from fusec.passes.plan.program import Program, Step
from fusec.passes.tile.loop_splitting import split_counts

Argument = Pointer | Var | int

_LINE_BYTES, _MOST_PADDING = 128, 1 / 16


class Launch(NamedTuple):
    blocks: int
    arguments: tuple[Argument, ...]
    estimate: Callable[[], float]
    is_serial: bool = False
    """Whether one thread must run all blocks, in order."""

    @property
    def microseconds(self) -> float:
        return self.estimate()


class Array(NamedTuple):
    """How an operand or the result of a library call lies in memory."""

    strides: Mapping[Index, int]
    """The strides count real elements, also in a complex array."""
    alignment: int
    """A number of bytes that divides the address."""


class LibraryCall(NamedTuple):
    arrays: Mapping[Read, Array]
    extents: Mapping[Index, int]
    arguments: tuple[Argument, ...]
    """The two operands and the result."""


class FixedLaunches(NamedTuple):
    """The launches of an inversion, each with its kernel."""

    launches: tuple[tuple[Kernel, Launch], ...]


class Binding(NamedTuple):
    launches: tuple[Launch | LibraryCall | FixedLaunches, ...]
    temporaries: Mapping[str, int]
    """The byte offset of each temporary in one workspace."""
    workspace_bytes: int
    extents: Mapping[Size, int]
    """The Graph's extents, and the number of ways in which each loop is split."""
    lives: Sequence[Life]
    """Those of the temporaries."""


def bind(program: Program, graph: Graph, most_blocks: int = maxsize) -> Binding:
    """`most_blocks` limits how far loops are split, and so the memory that partial sums take."""
    extents = Extents(graph.extents)
    binder = _Binder(graph, extents, program.axis_orders, program.facts.homes, program.partials)
    launches: list[Launch | LibraryCall | FixedLaunches] = []
    scratches: list[Life] = []
    for number, step in enumerate(program.steps):
        if isinstance(step, Inverting):
            inverter, shape = inverter_for(program.target), step.shape(graph)
            scratches.append(Life(f"{step.result.name}_scratch", inverter.scratch_bytes(shape), number, number))
            runs = [*inverter.runs(shape, *[Pointer(each.name, 0) for each in (step.keys, step.result, scratches[-1])])]
            estimate = partial(float, inverter.microseconds(shape) / len(runs))
            launches.append(
                FixedLaunches(tuple([(run.kernel, Launch(run.blocks, run.arguments, estimate)) for run in runs]))
            )
            continue
        if isinstance(step, Routed):
            launches.append(binder.library_call(step))
            continue
        trips = [ceil_div(extents[index.size], tile) for index, tile in step.looped]
        wanted_blocks = min(most_blocks, step.schedule.blocks_per_processor * program.target.processors)
        splits, blocks = _grid(step, program.facts, wanted_blocks, *trips)
        extents.update(splits)
        arguments = tuple(map(binder.argument, step.parameters))
        launches.append(
            Launch(blocks, arguments, partial(program.microseconds_of, step, extents), bool(step.nest.serial))
        )
    lives = [Life(tensor.name, binder.bytes_of(tensor), *steps) for tensor, steps in program.lives.items()]
    return Binding(tuple(launches), *lay_out(lives + scratches), extents, lives + scratches)


@lru_cache(maxsize=1024)
def _grid(step: Step, facts: Facts, wanted_blocks: int, *own_trips: int) -> tuple[dict[Size, int], int]:
    """How many ways each loop is split, and the number of blocks.

    The splits suit the trips, but give no more partial sums than the kernel that adds those up was made for.
    """
    trips = {index: count for (index, _), count in zip(step.looped, own_trips)}
    scheduler = step.nest.scheduler
    counts = split_counts(step.unsplit, wanted_blocks, trips.__getitem__) if scheduler.splits else ()
    splits = {index: min(ways, facts.bound(index)) for index, ways in zip(scheduler.splits, counts)}
    return {index.size: ways for index, ways in splits.items()}, scheduler.blocks((trips | splits).__getitem__)


@lru_cache(maxsize=1024)
def _moves(read: Read) -> list[tuple[Index, tuple[int, ...]]]:
    """Each of a read's indices, with how far it moves each subscript."""
    return [(index, read.factors(index)) for index in indices_in(read)]


class _Binder(NamedTuple):
    graph: Graph
    extents: Mapping[Size, int]
    axis_orders: Mapping[Tensor, tuple[int, ...]]
    homes: Mapping[Tensor, Tensor]
    partials: Container[Tensor]

    def bytes_of(self, temporary: Tensor) -> int:
        return self._strides(temporary)[-1] * temporary.dtype.itemsize

    def argument(self, parameter: Parameter) -> Argument:
        # A match statement would take several times as long.
        if isinstance(parameter, StrideOf):
            return self._offset(parameter.tensor, parameter.factors)
        if isinstance(parameter, ExtentOf):
            return self.extents[parameter.size]
        if isinstance(parameter, AddressOf):
            return self._pointer(parameter.tensor, parameter.element)
        if isinstance(parameter, (MultiplierOf, ShiftOf)):
            multiplier, shift = reciprocal(ceil_div(self.extents[parameter.size], parameter.tile))
            return shift if isinstance(parameter, ShiftOf) else multiplier
        return parameter

    def library_call(self, step: Routed) -> LibraryCall:
        arrays, starts = {}, []
        for read, _ in step.product.operands:
            start = self._start(read)
            view = self.graph.views.get(start.tensor_name)
            strides = {index: self._offset(read.tensor, factors) for index, factors in _moves(read)}
            arrays[read] = Array(strides, gcd(view.alignment if view else WORKSPACE_ALIGNMENT, start.byte_offset))
            starts.append(start)
        extents = {index: self.extents[index.size] for array in arrays.values() for index in array.strides}
        return LibraryCall(arrays, extents, tuple(starts))

    def _start(self, read: Read) -> Pointer:
        return self._pointer(read.tensor, [at.offset for at in read.subscripts])

    def _pointer(self, tensor: Tensor, element: Sequence[int]) -> Pointer:
        tensor = self.homes.get(tensor, tensor) if self.homes else tensor
        return Pointer(tensor.name, self._offset(tensor, element) * tensor.dtype.itemsize if any(element) else 0)

    def _offset(self, tensor: Tensor, element: Sequence[int]) -> int:
        tensor = self.homes.get(tensor, tensor) if self.homes else tensor
        if view := self.graph.views.get(tensor.name):
            return sum(map(mul, element, view.strides)) // tensor.dtype.itemsize
        return sum(map(mul, element, self._strides(tensor)))

    def _strides(self, temporary: Tensor) -> list[int]:
        """The stride of each axis in elements, and then the length of the whole.

        Long rows of partial sums start on whole sectors or lines, which no two blocks then share.
        """
        strides, stride = [0] * len(temporary.shape), 1
        for axis in reversed(self.axis_orders[temporary]):
            strides[axis], stride = stride, stride * self.extents[temporary.shape[axis]]
            if temporary in self.partials:
                grain = nearest_power_of_two(max(1, stride * _MOST_PADDING))
                stride = aligned(stride, min(grain, _LINE_BYTES // temporary.dtype.itemsize))
        return [*strides, stride]
