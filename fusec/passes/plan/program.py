"""The planner's result: a Program, which is the kernels and library calls for all Graphs that have the same facts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from fusec.ir.graph import Index, Size, Tensor, usual_extents
from fusec.ir.integers import ceil_div
from fusec.ir.lanes.kernel import Kernel
from fusec.ir.nest import Contract, Nest, Reduce, Schedule, operations
from fusec.ir.nodes import value_class
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.lower.addressing import AddressOf, Parameter
from fusec.passes.plan.choices import Spill, StepChoice
from fusec.passes.plan.inverting import Inverting, inverter_for
from fusec.passes.plan.library_routes import Routed


@dataclass(frozen=True, eq=False)
class Step:
    """A step of a Program that is a generated kernel."""

    nest: Nest
    unsplit: Nest
    """The Nest before its outer loops were split among blocks."""
    schedule: Schedule
    kernel: Kernel
    parameters: tuple[Parameter, ...]
    fused: tuple[Tensor, ...]
    """The tensors that the kernel computes and does not store."""
    microseconds: float
    note: str
    spare_bytes: int
    """The registers that a thread has beyond the cost model's estimate of its need."""

    @property
    def results(self) -> list[Tensor]:
        """The tensors that the kernel stores, or whose partial sums it stores."""
        return [each.tensor for each in self.unsplit.results]

    @property
    def result(self) -> Tensor:
        """The last result, after which the kernel is named."""
        return self.results[-1]

    def spill(self, spilled_bytes: int) -> Spill:
        """What follows if the kernel spills so much. A register may be spilled many times, so only a part counts."""
        return Spill(self.result.name, self.spare_bytes + min(max(spilled_bytes, 32), 128))

    @cached_property
    def looped(self) -> list[tuple[Index, int]]:
        """The indices of the unsplit Nest's grid and loops, each with its tile size."""
        return [(index, self.nest.tiles[index]) for index in self.unsplit.looped]

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that the kernel reads or writes in main memory."""
        return [parameter.tensor for parameter in self.parameters if isinstance(parameter, AddressOf)]

    def flops(self, extents: Mapping[Size, int]) -> int:
        """The count includes what each trip of an outer loop computes again, but not the padding of tiles."""
        nest, total = self.nest, 0

        def trips(index: Index) -> int:
            return ceil_div(extents[index.size], nest.tiles[index])

        for per_point, repeated, domain in self._work:
            total += per_point * prod(map(trips, repeated)) * prod(map(extents.__getitem__, domain))
        return total * nest.scheduler.tiles(trips) // prod(map(trips, nest.grid))

    @cached_property
    def _work(self) -> list[tuple[int, list[Index], list[Size]]]:
        """For each operation: its flops at a point, the loops that repeat it, and the sizes of its domain."""
        work = []
        for operation, loops in operations(self.nest.body):
            around = [*self.nest.grid, *(loop.index for loop in loops)]
            divided = {*operation.domain, *(loop.split for loop in loops)}
            per_point = 2
            if not isinstance(operation, Contract):
                per_point = len(operation.operators) + isinstance(operation, Reduce)
            repeated = [index for index in around if index not in divided]
            work.append((per_point, repeated, [index.size for index in operation.domain]))
        return work


@value_class
class Program:
    steps: tuple[Step | Routed | Inverting, ...]
    facts: Facts
    target: Target
    reasons: Mapping[Tensor, str]
    """Why each temporary is in main memory."""
    choices: tuple[tuple[str, StepChoice], ...]
    """The `steps` of the PlanChoices that would make this Program again."""
    microseconds: float
    note: str = ""

    @cached_property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step, Step)]

    @cached_property
    def lanes(self) -> list[Kernel]:
        """All that must be compiled: the `kernels`, and then the device's fixed ones if there is an inversion."""
        inverts = any(isinstance(step, Inverting) for step in self.steps)
        return [*(step.kernel for step in self.kernels), *(inverter_for(self.target).kernels if inverts else ())]

    @cached_property
    def partials(self) -> dict[Tensor, Step]:
        """The tensors of partial sums, each with the split-K kernel that writes it."""
        writers = {each.tensor: step for step in self.kernels for each in step.nest.results}
        return {tensor: step for tensor, step in writers.items() if tensor not in step.results}

    @property
    def totals(self) -> list[Step]:
        """The kernels that add up partial sums."""
        return [
            step for step in self.kernels if any(self.partials.get(each, step) is not step for each in step.tensors)
        ]

    @cached_property
    def lives(self) -> dict[Tensor, tuple[int, int]]:
        """The first and the last step that uses each temporary."""
        lives: dict[Tensor, tuple[int, int]] = {}
        for number, step in enumerate(self.steps):
            for own in filter(self.facts.is_temporary, step.tensors):
                tensor = self.facts.homes.get(own, own)
                first = lives[tensor][0] if tensor in lives else number
                lives[tensor] = first, number
        return lives

    @cached_property
    def axis_orders(self) -> dict[Tensor, tuple[int, ...]]:
        """The axes of each temporary, slowest first."""
        return {tensor: self.facts.memory(tensor).order[::-1] for tensor in self.lives}

    def resplit(self, schedules: Mapping[str, Schedule]) -> Program:
        """The same kernels with other numbers of blocks. `schedules` has those, by the name of each kernel's result."""
        steps = [
            replace(step, schedule=schedules.get(step.result.name, step.schedule))
            if isinstance(step, Step) and step.schedule.blocks_per_processor
            else step
            for step in self.steps
        ]
        return replace(self, steps=tuple(steps), choices=tuple({**dict(self.choices), **schedules}.items()))

    def flops(self, extents: Mapping[Size, int]) -> int:
        usual = usual_extents(extents)
        return sum([step.flops(usual) for step in self.steps])

    def microseconds_of(self, step: Step | Routed | Inverting, extents: Mapping[Size, int]) -> float:
        """A step's estimate, scaled from the extents that it was scheduled for to these."""
        flops = step.flops(usual_extents(extents))
        return step.microseconds * (flops / self._likely_flops[step] if flops else 1)

    @cached_property
    def _likely_flops(self) -> dict[Step | Routed | Inverting, int]:
        return {step: step.flops(self.facts.likely_extents) for step in self.steps}

    def __str__(self) -> str:
        """A line for each step and each stored tensor, in the compiler's own names."""
        lines = []
        for step in self.steps:
            if isinstance(step, Routed):
                work = f"{step.library}, {step.product}"
            elif isinstance(step, Inverting):
                work = f"{step.result.name}, the inversion of {step.keys.name}"
            else:
                work = f"{' and '.join(map(str, step.nest.results))}, {step.schedule}"
            fused = "".join(f", fusing {tensor.name}" for tensor in step.fused)
            lines.append(f"{step.microseconds:.3g} µs: {work}{fused}" + (f" ({step.note})" if step.note else ""))
        return "\n".join([*lines, *(f"{tensor.name} is stored: {reason}" for tensor, reason in self.reasons.items())])
