"""The middle of the compiler, in order: group, schedule, tile, lay out, lower, pipeline, synchronise."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from fusec.errors import CompilerFault
from fusec.ir import nest as tiled
from fusec.ir.graph import Index, Tensor
from fusec.ir.lanes import Kernel, Space, references
from fusec.ir.nest import Contract, Nest, Schedule, operations
from fusec.ir.target import Target
from fusec.passes.addressing import Addressing, Parameter
from fusec.passes.cost import Cost
from fusec.passes.facts import Extent, Facts, facts_of
from fusec.passes.fusion import Declined
from fusec.passes.grouping import Grouping, Scheduled
from fusec.passes.layouts import Layouts
from fusec.passes.lowering import Lowering
from fusec.passes.pipeline import pipeline
from fusec.passes.program import Binding, Launch, Pointer, Program, Step
from fusec.passes.sharing import allocate, insert_barriers
from fusec.passes.tiling import split_sum, tile

__all__ = ["Binding", "Facts", "Launch", "Pointer", "Program", "facts_of", "make_program"]


def make_program(facts: Facts, target: Target, fuse: bool = True, refused: Collection[Schedule] = ()) -> Program:
    grouping = Grouping(facts.ops, facts, target, refused)
    if fuse:
        grouping.improve(grouping.definitions)
    try:
        kernels = grouping.kernels()
    except Declined as reason:
        raise CompilerFault(f"no schedule fits a single step: {reason}") from None
    return assemble(kernels, facts, target, grouping.reasons)


def assemble(kernels: list[Scheduled], facts: Facts, target: Target, reasons: dict[Tensor, str]) -> Program:
    """The Program of kernels that have their schedules. One whose sum is split is followed by the sum of the shares."""
    steps = []
    stored = {}
    for kernel in kernels:
        group, choice, fused = kernel
        nest, out = tile(group, choice.schedule, facts), group.root.out
        if out not in facts.outputs:
            stored[out] = reasons.get(out, "fusion is off")
        total = None
        if choice.schedule.fill:
            shares = Cost(nest, choice.schedule, facts, target).shares(choice.schedule.fill)
            share = Index("share", f"{out.name}_shares")
            nest, total = split_sum(nest, share)
            facts = replace(facts, sizes=(*facts.sizes, (share.size, Extent(max(2, shares)))))
        steps.append(
            Step(
                nest,
                choice.schedule,
                *lower(nest, choice.schedule, choice.resident, facts, target),
                fused,
                choice.microseconds,
            )
        )
        if total:
            program = assemble(Grouping([total], facts, target, ()).kernels(), facts, target, reasons)
            steps += program.steps
            facts = program.facts
    return Program(tuple(steps), facts, target, stored)


def lower(
    nest: Nest, schedule: Schedule, resident: int, facts: Facts, target: Target
) -> tuple[Kernel, tuple[Parameter, ...]]:
    tiled.verify(nest)
    layouts = Layouts(nest, schedule, facts, target)
    steps = [operation for operation, _ in operations(nest.body) if not isinstance(operation, Contract)]
    tensors = [access.tensor for step in steps for access in (*layouts.memory_accesses(step), *step.gathers)]
    address = Addressing(nest, schedule.threads, facts, target, any(map(facts.needs_wide_offsets, tensors)))
    body, rings = pipeline(Lowering(nest, address, layouts).body, schedule.stages)
    offsets = allocate(body)
    if schedule.threads > 1:
        body = insert_barriers(body, offsets, rings)
    private = dict.fromkeys(ref.buffer for ref, _ in references(body) if ref.buffer.space is Space.PRIVATE)
    parameters = tuple(address.parameters.values())
    kernel = Kernel(parameters, body, schedule.threads, resident, tuple(private), tuple(offsets.items()))
    return kernel, tuple(address.parameters)
