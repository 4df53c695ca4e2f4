"""The middle of the compiler, in order: group, schedule, tile, lay out, lower, pipeline, synchronise."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from fusec.errors import CompilerFault
from fusec.ir import nest as tiled
from fusec.ir.graph import Index, Tensor
from fusec.ir.lanes import Kernel, Space, references
from fusec.ir.nest import Contract, Nest, Schedule, operations
from fusec.ir.target import Target
from fusec.passes import fusion
from fusec.passes.addressing import Addressing
from fusec.passes.cost import Cost
from fusec.passes.facts import Extent, Facts, facts_of
from fusec.passes.fusion import Declined
from fusec.passes.grouping import Grouping, Scheduled
from fusec.passes.layouts import Layouts
from fusec.passes.lowering import Lowering
from fusec.passes.pipeline import pipeline
from fusec.passes.program import Binding, Launch, Pointer, Program, Step
from fusec.passes.search import Choice, best_schedule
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


def assemble(kernels: list[Scheduled], facts: Facts, target: Target, reasons: Mapping[Tensor, str]) -> Program:
    """The Program of kernels that have their schedules. One whose sum is split is followed by the sum of the shares."""
    steps = []
    for group, choice, fused in kernels:
        nest = tile(group, choice.schedule, facts)
        if choice.schedule.fill:
            shares = Cost(nest, choice.schedule, facts, target).shares(choice.schedule.fill)
            share = Index("share", f"{group.root.out.name}_shares")
            facts = replace(facts, sizes=(*facts.sizes, (share.size, Extent(shares))))
            nest, total = split_sum(nest, share)
            steps.append(_step(nest, choice, fused, facts, target))
            group, fused = fusion.fuse([total], facts), ()
            choice = best_schedule(group, facts, target, may_split=False)
            nest = tile(group, choice.schedule, facts)
        steps.append(_step(nest, choice, fused, facts, target))
    stored = [kernel.group.root.out for kernel in kernels if kernel.group.root.out not in facts.outputs]
    return Program(tuple(steps), facts, target, {tensor: reasons.get(tensor, "fusion is off") for tensor in stored})


def _step(nest: Nest, choice: Choice, fused: tuple[Tensor, ...], facts: Facts, target: Target) -> Step:
    schedule = choice.schedule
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
    kernel = Kernel(parameters, body, schedule.threads, choice.resident, tuple(private), tuple(offsets.items()))
    return Step(nest, schedule, kernel, tuple(address.parameters), fused, choice.microseconds)
