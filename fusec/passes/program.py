"""A Program is the kernels for all Graphs with the same facts. Binding one to a Graph's numbers gives launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import gcd, prod
from textwrap import indent
from typing import NamedTuple

from fusec.ir.expr import Apply, Var
from fusec.ir.graph import Extents, Graph, Index, Read, Size, Tensor, indices_in
from fusec.ir.integers import ceil_div, reciprocal
from fusec.ir.lanes import Kernel
from fusec.ir.nest import Contract, Nest, Reduce, Schedule, operations
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.lowering.addressing import AddressOf, ExtentOf, MultiplierOf, Parameter, ShiftOf, StrideOf
from fusec.passes.planning.routes import Routed
from fusec.passes.splitting import share_counts

WORKSPACE_ALIGNMENT = 256


class Pointer(NamedTuple):
    tensor_name: str
    byte_offset: int


Argument = Pointer | Var | int


class Launch(NamedTuple):
    blocks: int
    arguments: tuple[Argument, ...]
    microseconds: float
    """An estimate."""


class Array(NamedTuple):
    strides: Mapping[Index, int]
    """In real elements."""
    alignment: int
    """In bytes."""


class LibraryCall(NamedTuple):
    arrays: Mapping[Read, Array]
    extents: Mapping[Index, int]
    arguments: tuple[Argument, ...]
    """The two operands and the result."""


class Binding(NamedTuple):
    launches: tuple[Launch | LibraryCall, ...]
    temporaries: Mapping[str, int]
    """Byte offsets into one workspace."""
    workspace_bytes: int
    flops: int


@dataclass(frozen=True, eq=False)
class Step:
    nest: Nest
    unsplit: Nest
    """Before its outer loops were shared out."""
    schedule: Schedule
    kernel: Kernel
    parameters: tuple[Parameter, ...]
    fused: tuple[Tensor, ...]
    microseconds: float
    note: str


@dataclass(frozen=True)
class Program:
    steps: tuple[Step | Routed, ...]
    facts: Facts
    target: Target
    reasons: Mapping[Tensor, str]
    """Why each temporary is in main memory."""
    choices: tuple[tuple[str, Schedule | str], ...]
    """The steps of its Blueprint."""
    microseconds: float
    note: str = ""

    @cached_property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step, Step)]

    @property
    def totals(self) -> list[Step]:
        """The kernels that add up the shares of a split sum."""
        shares = {step.nest.result.tensor for step in self.kernels if step.nest.result != step.unsplit.result}
        return [step for step in self.kernels if shares.intersection(_tensors(step)) - {step.nest.result.tensor}]

    def bind(self, graph: Graph) -> Binding:
        extents = Extents(graph.extents)
        for kernel in self.kernels:
            extents.update(self._shares(kernel, extents))
        numbers, flops = _Numbers(graph, extents, self.facts), 0
        launches: list[Launch | LibraryCall] = []
        for step, estimated in zip(self.steps, self._likely_flops):
            flops += (own := _flops(step, extents))
            if isinstance(step, Routed):
                launches.append(numbers.library_call(step))
                continue
            blocks, scale = step.nest.blocks(partial(_trips, step.nest, extents)), own / estimated if own else 1
            launches.append(Launch(blocks, tuple(map(numbers.argument, step.parameters)), step.microseconds * scale))
        return Binding(tuple(launches), *self._workspace(extents), flops)

    def explain(self) -> str:
        lines = ["path:", *(f"  {op}" for op in self.facts.ops)]
        for step in self.steps:
            fused = f", fusing {', '.join(tensor.name for tensor in step.fused)}" if step.fused else ""
            estimate = f"{fused}, estimated at {step.microseconds:.3g} µs:"
            if isinstance(step, Routed):
                lines += [f"{step.library}{estimate}", f"  {step.product}"]
            else:
                lines += [f"kernel {self.kernels.index(step) + 1} for {self.target.name}{estimate}"]
                lines += [f"  {step.schedule}", indent(str(step.nest), "  ")]
            lines += [f"  ({step.note})"] * bool(step.note)
        lines += [f"{tensor.name} is stored: {reason}" for tensor, reason in self.reasons.items()]
        return "\n".join([*lines, *filter(None, [self.note])])

    @cached_property
    def _likely_flops(self) -> list[int]:
        """What each step's estimate was made for."""
        return [_flops(step, self.facts.likely_extents) for step in self.steps]

    def _shares(self, step: Step, extents: Mapping[Size, int]) -> Iterator[tuple[Size, int]]:
        """As many as suit these extents, but no more than the kernel that adds them was made for."""
        counts = share_counts(step.unsplit, step.schedule.fill * self.target.units, partial(_trips, step.nest, extents))
        for share, ways in zip(step.nest.grid[len(step.unsplit.grid) :], counts):
            yield share.size, min(ways, self.facts.bound(share))

    def _workspace(self, extents: Mapping[Size, int]) -> tuple[dict[str, int], int]:
        """Each temporary takes the first gap among those that are still needed."""
        used = [_tensors(step) for step in self.steps]
        last_use = {tensor: number for number, tensors in enumerate(used) for tensor in tensors}
        offsets: dict[str, int] = {}
        live: list[tuple[int, int, int]] = []
        peak = 0
        for number, tensors in enumerate(used):
            live = [entry for entry in live if entry[2] >= number]
            for tensor in tensors:
                if self.facts.is_temporary(tensor) and tensor.name not in offsets:
                    size, offset = prod(extents[size] for size in tensor.shape) * tensor.dtype.itemsize, 0
                    for start, end, _ in sorted(live):
                        if offset + size > start:
                            offset = max(offset, ceil_div(end, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT)
                    offsets[tensor.name], peak = offset, max(peak, offset + size)
                    live.append((offset, offset + size, last_use[tensor]))
        return offsets, peak


class _Numbers(NamedTuple):
    """Works out a call's arguments."""

    graph: Graph
    extents: Mapping[Size, int]
    facts: Facts

    def argument(self, parameter: Parameter) -> Argument:
        match parameter:
            case AddressOf(tensor, element):
                return self._pointer(tensor, element)
            case StrideOf(tensor, factors):
                return self._offset(tensor, factors)
            case ExtentOf(size):
                return self.extents[size]
            case MultiplierOf(size, tile) | ShiftOf(size, tile):
                return reciprocal(ceil_div(self.extents[size], tile))[isinstance(parameter, ShiftOf)]
        return parameter

    def library_call(self, step: Routed) -> LibraryCall:
        arrays = {operand.read: self._array(operand.read) for operand in step.product.operands}
        extents = {index: self.extents[index.size] for array in arrays.values() for index in array.strides}
        return LibraryCall(arrays, extents, tuple(self._start(operand.read) for operand in step.product.operands))

    def _start(self, read: Read) -> Pointer:
        return self._pointer(read.tensor, [at.offset for at in read.subscripts])

    def _array(self, read: Read) -> Array:
        tensor, view = read.tensor, self.graph.views.get(read.tensor.name)
        strides = {
            i: self._offset(tensor, [dict(at.terms).get(i, 0) for at in read.subscripts]) for i in indices_in(read)
        }
        return Array(strides, gcd(view.alignment if view else WORKSPACE_ALIGNMENT, self._start(read).byte_offset))

    def _pointer(self, tensor: Tensor, element: Sequence[int]) -> Pointer:
        return Pointer(tensor.name, self._offset(tensor, element) * tensor.dtype.itemsize)

    def _offset(self, tensor: Tensor, element: Sequence[int]) -> int:
        if view := self.graph.views.get(tensor.name):
            return sum([at * stride for at, stride in zip(element, view.strides)]) // tensor.dtype.itemsize
        offset = 0
        for axis in reversed(self.facts.memory(tensor).order):
            offset = offset * self.extents[tensor.shape[axis]] + element[axis]
        return offset


def _tensors(step: Step | Routed) -> list[Tensor]:
    if isinstance(step, Routed):
        return [operand.read.tensor for operand in step.product.operands]
    return [each.tensor for each in step.parameters if isinstance(each, AddressOf)]


def _trips(nest: Nest, extents: Mapping[Size, int], index: Index) -> int:
    return ceil_div(extents[index.size], nest.tiles[index])


def _flops(step: Step | Routed, extents: Mapping[Size, int]) -> int:
    """Counts what is computed again in each trip of an outer loop, but not the padding of tiles."""
    if isinstance(step, Routed):
        points = prod([extents[index.size] for indices in step.product.roles.values() for index in indices])
        return points * (8 if step.product.dtype.kind == "c" else 2)
    nest, total, trips = step.nest, 0, partial(_trips, step.nest, extents)
    for operation, loops in operations(nest.body):
        around = [*nest.grid, *(loop.index for loop in loops)]
        shares = {loop.share for loop in loops}
        repeats = prod([trips(index) for index in around if index not in operation.domain and index not in shares])
        each = 2
        if not isinstance(operation, Contract):
            each = sum(isinstance(node, Apply) for node in operation.nodes) + isinstance(operation, Reduce)
        total += each * repeats * prod([extents[index.size] for index in operation.domain])
    return total * nest.blocks(trips) // prod(map(trips, nest.grid))
