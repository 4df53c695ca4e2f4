"""A Program is the kernels for all Graphs with the same facts. Binding one to a Graph's numbers gives launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from textwrap import indent
from typing import NamedTuple

from fusec.ir.expr import Apply, Var
from fusec.ir.graph import Graph, Index, Size, Tensor
from fusec.ir.integers import ceil_div
from fusec.ir.lanes import Kernel
from fusec.ir.nest import Contract, Nest, Reduce, Schedule, operations
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.lowering.addressing import AddressOf, ExtentOf, Parameter, StrideOf
from fusec.passes.splitting import share_counts

_WORKSPACE_ALIGNMENT = 256


class Pointer(NamedTuple):
    tensor_name: str
    byte_offset: int


Argument = Pointer | Var | int


class Launch(NamedTuple):
    blocks: int
    arguments: tuple[Argument, ...]
    microseconds: float
    """An estimate."""


class Binding(NamedTuple):
    launches: tuple[Launch, ...]
    temporaries: Mapping[str, int]
    """Byte offsets into one workspace."""
    workspace_bytes: int
    flops: int


@dataclass(frozen=True)
class Step:
    nest: Nest
    schedule: Schedule
    kernel: Kernel
    parameters: tuple[Parameter, ...]
    fused: tuple[Tensor, ...]
    microseconds: float


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    facts: Facts
    target: Target
    reasons: Mapping[Tensor, str]
    """Why each temporary is in main memory."""

    def bind(self, graph: Graph) -> Binding:
        extents = dict(graph.extents)
        for step in self.steps:
            extents.update(self._shares(step, extents))

        def strides(tensor: Tensor) -> list[int]:
            if tensor.name in graph.views:
                return [stride // tensor.dtype.itemsize for stride in graph.views[tensor.name].strides]
            order = self.facts.memory(tensor).order
            return [prod(extents[tensor.shape[a]] for a in order[: order.index(axis)]) for axis in range(len(order))]

        def argument(parameter: Parameter) -> Argument:
            match parameter:
                case AddressOf(tensor, element):
                    return Pointer(tensor.name, _dot(element, strides(tensor)) * tensor.dtype.itemsize)
                case StrideOf(tensor, factors):
                    return _dot(factors, strides(tensor))
                case ExtentOf(size):
                    return extents[size]
            return parameter

        launches, flops = [], 0
        for step, estimated in zip(self.steps, self._flops_at_bounds):
            blocks = step.nest.blocks(partial(_trips, step.nest, extents))
            flops += (own := _flops(step.nest, extents))
            scale = own / estimated if own else 1
            launches.append(Launch(blocks, tuple(map(argument, step.parameters)), step.microseconds * scale))
        return Binding(tuple(launches), *self._workspace(extents), flops)

    def explain(self) -> str:
        lines = ["path:", *(f"  {op}" for op in self.facts.ops)]
        for number, step in enumerate(self.steps, 1):
            fused = f", fusing {', '.join(tensor.name for tensor in step.fused)}" if step.fused else ""
            lines += [f"kernel {number} for {self.target.name}{fused}, estimated at {step.microseconds:.3g} µs:"]
            lines += [f"  {step.schedule}", indent(str(step.nest), "  ")]
        return "\n".join([*lines, *(f"{tensor.name} is stored: {reason}" for tensor, reason in self.reasons.items())])

    @cached_property
    def _flops_at_bounds(self) -> list[int]:
        """What each step's estimate was made for."""
        bounds = {size: known.bound for size, known in self.facts.sizes}
        return [_flops(step.nest, bounds) for step in self.steps]

    def _shares(self, step: Step, extents: Mapping[Size, int]) -> Iterator[tuple[Size, int]]:
        """As many as suit these extents, but no more than the kernel that adds them was made for."""
        shares = {loop.share: loop.index for _, loops in operations(step.nest.body) for loop in loops if loop.share}
        if shares:
            tiles = step.nest.blocks(lambda index: 1 if index in shares else _trips(step.nest, extents, index))
            trips = [_trips(step.nest, extents, index) for index in shares.values()]
            for share, ways in zip(shares, share_counts(step.schedule.fill * self.target.units, tiles, trips)):
                yield share.size, min(ways, self.facts.bound(share))

    def _workspace(self, extents: Mapping[Size, int]) -> tuple[dict[str, int], int]:
        """Each temporary takes the first gap among those that are still needed."""
        used = [[each.tensor for each in step.parameters if isinstance(each, AddressOf)] for step in self.steps]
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
                            offset = max(offset, ceil_div(end, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT)
                    offsets[tensor.name], peak = offset, max(peak, offset + size)
                    live.append((offset, offset + size, last_use[tensor]))
        return offsets, peak


def _dot(left: tuple[int, ...], right: list[int]) -> int:
    return sum([a * b for a, b in zip(left, right)])


def _trips(nest: Nest, extents: Mapping[Size, int], index: Index) -> int:
    return ceil_div(extents[index.size], nest.tiles[index])


def _flops(nest: Nest, extents: Mapping[Size, int]) -> int:
    """Counts what is computed again in each trip of an outer loop, but not the padding of tiles."""
    total, trips = 0, partial(_trips, nest, extents)
    for operation, loops in operations(nest.body):
        around = [*nest.grid, *(loop.index for loop in loops)]
        shares = {loop.share for loop in loops}
        repeats = prod([trips(index) for index in around if index not in operation.domain and index not in shares])
        each = 2
        if not isinstance(operation, Contract):
            each = sum(isinstance(node, Apply) for node in operation.nodes) + isinstance(operation, Reduce)
        total += each * repeats * prod([extents[index.size] for index in operation.domain])
    return total * nest.blocks(trips) // prod(map(trips, nest.grid))
