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
from fusec.passes.facts import Extent, Facts
from fusec.passes.fusion import Declined
from fusec.passes.layouts import Layouts
from fusec.passes.lowering import lower
from fusec.passes.lowering.addressing import Addressing
from fusec.passes.pipeline import pipeline
from fusec.passes.planning.cost import Cost
from fusec.passes.planning.grouping import Grouping
from fusec.passes.planning.search import Scheduled, Scheduler
from fusec.passes.planning.space import Choice
from fusec.passes.program import Program, Step
from fusec.passes.sharing import allocate, insert_barriers
from fusec.passes.splitting import split_sum
from fusec.passes.tiling import tile


def make_program(facts: Facts, target: Target, fuse: bool = True, refused: Collection[Schedule] = ()) -> Program:
    grouping = Grouping(Scheduler(facts, target, refused))
    if fuse:
        grouping.improve()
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
            pending = _with_total(total, pending, Scheduler(facts, target))
        elif out not in facts.outputs:
            stored.append(out)
        steps.append(_step(nest, choice, fused, facts, target))
    return Program(tuple(steps), facts, target, {tensor: reasons.get(tensor, "fusion is off") for tensor in stored})


def _with_total(total: Op, later: list[Scheduled], scheduler: Scheduler) -> list[Scheduled]:
    """The sum of the shares is a kernel of its own, or part of an elementwise one that alone reads it."""
    alone = scheduler.schedule([total], may_split=False)
    match [kernel for kernel in later if any(total.out in op.operands for op in kernel.group.ops)]:
        case [reader] if total.out not in scheduler.facts.outputs and not any(op.summed for op in reader.group.ops):
            with suppress(Declined):
                both = scheduler.schedule([total, *reader.group.ops], may_split=False)
                if both.choice.microseconds < alone.choice.microseconds + reader.choice.microseconds:
                    both = both._replace(fused=(total.out, *reader.fused))
                    return [both if kernel is reader else kernel for kernel in later]
    return [alone, *later]


def _step(nest: Nest, choice: Choice, fused: tuple[Tensor, ...], facts: Facts, target: Target) -> Step:
    schedule = choice.schedule
    tiled.verify(nest)
    layouts = Layouts(nest, schedule, facts, target)
    steps = [operation for operation, _ in operations(nest.body) if not isinstance(operation, Contract)]
    tensors = [access.tensor for step in steps for access in layouts.memory_accesses(step)]
    tensors += [gather.tensor for step in steps for gather in step.gathers]
    address = Addressing(nest, schedule.threads, facts, target, any(map(facts.needs_wide_offsets, tensors)))
    body, rings = pipeline(lower(nest, address, layouts), schedule.stages)
    offsets = allocate(body)
    if schedule.threads > 1:
        body = insert_barriers(body, offsets, rings)
    private = dict.fromkeys(ref.buffer for ref, _ in references(body) if ref.buffer.space is Space.PRIVATE)
    parameters = tuple(address.parameters.values())
    kernel = Kernel(parameters, body, schedule.threads, choice.resident, tuple(private), tuple(offsets.items()))
    if kernel.shared_bytes > target.shared_bytes:
        raise CompilerFault(f"a kernel was thought to fit, but needs {kernel.shared_bytes} bytes of shared memory")
    return Step(nest, schedule, kernel, tuple(address.parameters), fused, choice.microseconds)
