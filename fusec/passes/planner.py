"""The middle of the compiler, in order: group, schedule, tile, lay out, lower, pipeline, synchronise."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from fusec.errors import CompilerFault
from fusec.ir import nest as tiled
from fusec.ir.graph import Index, Op, Tensor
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
from fusec.passes.splitting import split_sum
from fusec.passes.tiling import tile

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
    steps, stored, pending = [], [], list(kernels)
    while pending:
        group, choice, fused = pending.pop(0)
        nest, out = tile(group, choice.schedule, facts, target), group.root.out
        if choice.schedule.fill:
            counts = Cost(nest, choice.schedule, facts, target).shares(choice.schedule.fill)
            shares = [Index(f"share{n}", f"{out.name}_shares{n}") for n in range(len(counts))]
            facts = replace(facts, sizes=(*facts.sizes, *((i.size, Extent(n)) for i, n in zip(shares, counts))))
            nest, total = split_sum(nest, shares)
            pending = _with_total(total, pending, facts, target)
        elif out not in facts.outputs:
            stored.append(out)
        steps.append(_step(nest, choice, fused, facts, target))
    return Program(tuple(steps), facts, target, {tensor: reasons.get(tensor, "fusion is off") for tensor in stored})


def _with_total(total: Op, later: list[Scheduled], facts: Facts, target: Target) -> list[Scheduled]:
    """The sum of the shares is a kernel of its own, or part of an elementwise one that alone reads it."""

    def scheduled(ops: list[Op], fused: tuple[Tensor, ...]) -> Scheduled:
        group = fusion.fuse(ops, facts)
        return Scheduled(group, best_schedule(group, facts, target, may_split=False), fused)

    alone = scheduled([total], ())
    readers = [kernel for kernel in later if any(total.out in op.operands for op in kernel.group.ops)]
    if len(readers) == 1 and total.out not in facts.outputs and not any(op.summed for op in readers[0].group.ops):
        with suppress(Declined):
            both = scheduled([total, *readers[0].group.ops], (total.out, *readers[0].fused))
            if both.choice.microseconds < alone.choice.microseconds + readers[0].choice.microseconds:
                return [both if kernel is readers[0] else kernel for kernel in later]
    return [alone, *later]


def _step(nest: Nest, choice: Choice, fused: tuple[Tensor, ...], facts: Facts, target: Target) -> Step:
    schedule = choice.schedule
    tiled.verify(nest)
    layouts = Layouts(nest, schedule, facts, target)
    steps = [operation for operation, _ in operations(nest.body) if not isinstance(operation, Contract)]
    tensors = [access.tensor for step in steps for access in layouts.memory_accesses(step)]
    tensors += [gather.tensor for step in steps for gather in step.gathers]
    address = Addressing(nest, schedule.threads, facts, target, any(map(facts.needs_wide_offsets, tensors)))
    body, rings = pipeline(Lowering(nest, address, layouts).body, schedule.stages)
    offsets = allocate(body)
    if schedule.threads > 1:
        body = insert_barriers(body, offsets, rings)
    private = dict.fromkeys(ref.buffer for ref, _ in references(body) if ref.buffer.space is Space.PRIVATE)
    parameters = tuple(address.parameters.values())
    kernel = Kernel(parameters, body, schedule.threads, choice.resident, tuple(private), tuple(offsets.items()))
    return Step(nest, schedule, kernel, tuple(address.parameters), fused, choice.microseconds)
