"""Programs with random fusion and schedules, and ways to run one on NumPy arrays."""

import contextlib
import random
from dataclasses import replace
from math import prod
from unittest import mock

import numpy as np

from fusec.codegen import emulator
from fusec.ir.expr import Var
from fusec.ir.graph import Inversion, Tensor
from fusec.passes import facts as facts_module
from fusec.passes.liveness import Pointer
from fusec.passes.plan.binding import FixedLaunches, Launch, bind
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.kernel_or_library import Assigner
from fusec.passes.plan.planner import assemble
from fusec.passes.plan.scheduler import Scheduled
from fusec.passes.tile.flattening import ways_to_fuse_indices
from fusec.passes.tile.fusion import Declined, fusions
from fusec.runtime.devices.device import device_for
from fusec.support.scripts import Script
from tests.kits.random_graphs import allocation


def facts_for(graph, target, largest_exact):
    """The facts that a large graph would get, or with `largest_exact=None` those of a tiny one."""
    threshold = 1 << 62 if largest_exact is None else 0
    uncached = facts_module._classify.__wrapped__  # or one test would get the size classes of another
    with mock.patch.multiple(
        facts_module, _WORTH_SPECIALISING=threshold, LARGEST_EXACT=largest_exact, _classify=uncached
    ):
        return facts_module.facts_of(graph, target)


def random_program(graph, target, seed, fusing=0.8, largest_tile=32, most_threads=128, tries=20):
    chooser = random.Random(seed)
    target = replace(target, processors=chooser.choice([1, 2, 3]))
    if target.device == "cuda":
        # With one block on each SM, a random schedule has all the registers, and does not spill.
        sizes = tuple(size for size in target.block_sizes if size <= most_threads)
        target = replace(target, block_sizes=sizes, blocks_per_sm=1)
    facts = facts_for(graph, target, chooser.choice([None, 0, 0, 8, 32]))
    definitions = {op.out: op for op in graph.ops}
    stored = {tensor for tensor in definitions if tensor in graph.outputs or chooser.random() > fusing}

    def members(root):
        needed = {root}
        for op in reversed(graph.ops):
            if op.out in needed:
                needed |= {tensor for tensor in op.operands if tensor in definitions and tensor not in stored}
        return [op for op in graph.ops if op.out in needed]

    kernels, assigner = {}, Assigner(facts, target, Policy())
    while pending := [tensor for tensor in definitions if tensor in stored and tensor not in kernels]:
        ops = members(pending[0])
        if len(ops) == 1 and isinstance(ops[0].body, Inversion):
            kernels[pending[0]] = assigner.assign(ops)
            continue
        try:
            group = fusions(ops, facts)[0]
            ways = ways_to_fuse_indices(group, facts) if assigner.scheduler.space_type.fuses_indices else []
            space = assigner.scheduler.space(group, chooser.choice([(), *ways, *ways]))
            choice, fused = random_choice(space, chooser, largest_tile, tries), tuple(op.out for op in ops[:-1])
            kernels[pending[0]] = Scheduled(space, choice, fused) if choice else assigner.assign(ops)
        except Declined:
            stored.add(chooser.choice(ops[:-1]).out)
    program = assemble([kernels[tensor] for tensor in definitions if tensor in kernels], assigner, {}, "by chance")
    for step in program.kernels:
        planned = kernels.get(step.result)
        if target.device == "cuda" and planned and planned.choice.schedule is step.schedule:
            assert step.kernel.shared_bytes <= planned.space.cost(step.schedule).occupancy.shared_bytes, step.nest
    return program


def random_choice(space, chooser, largest_tile, tries=20):
    for _ in range(tries):
        tiles = {
            index: chooser.choice([size for size in menu if size <= largest_tile] or menu)
            for index, menu in space.menus.items()
        }
        if space.symmetric and chooser.random() < 0.8:
            tiles |= dict.fromkeys(space.symmetric, tiles[space.symmetric[0]])
        schedule = with_random_choices(replace(next(space.starts()), tiles=tuple(tiles.items())), space, chooser)
        choice = space.evaluate(schedule)
        cost = space.cost(choice.schedule)
        # The emulator takes its time over each trip.
        if choice.excess <= 1 and cost.blocks <= 64 and prod(cost.trips.values()) <= 600:
            blocks = chooser.choice([0, 3, 40])
            return choice._replace(
                schedule=replace(choice.schedule, blocks_per_processor=blocks if cost.splits(blocks) else 0)
            )
    return None


def with_random_choices(schedule, space, chooser):
    if space.target.device == "cpu":
        return replace(schedule, vectors=tuple(chooser.choice(op.free + op.summed) for op in space.group.products))
    threads, atom, stages = map(chooser.choice, (space.target.block_sizes, space.atoms, [1, *space.stages]))
    schedule = replace(schedule, threads=threads, atom=atom, stages=stages)
    for switch in space.switches():
        schedule = switch(schedule) if chooser.random() < 0.3 else schedule
    return schedule


def run(program, graph, arguments, outputs, launch):
    """`launch(kernel, blocks, arguments)` takes pointers as the emulator does."""
    binding = bind(program, graph)
    given = dict(zip((*graph.inputs, *graph.outputs), (*arguments, *outputs), strict=True))
    memory = {each.name: allocation(array) for each, array in given.items() if isinstance(each, Tensor) and array.size}
    workspace = np.full(binding.workspace_bytes + 16, 0xFF, np.uint8)
    memory |= {name: (workspace, -workspace.ctypes.data % 16 + start) for name, start in binding.temporaries.items()}

    def resolve(argument):
        if isinstance(argument, Pointer):
            whole, start = memory[argument.tensor_name]
            return whole, start + argument.byte_offset
        return {**given, **graph.numbers}[argument] if isinstance(argument, Var) else argument

    for step, bound in zip(program.steps, binding.launches, strict=True):
        for kernel, each in bound.launches if isinstance(bound, FixedLaunches) else [(step.kernel, bound)]:
            launch(kernel, each.blocks, [resolve(argument) for argument in each.arguments])


def emulated(kernel, blocks, arguments):
    emulator.run(kernel, blocks, arguments)


def on_cpu(kernel, blocks, arguments):
    _launch(
        None, kernel, blocks, [each[0].ctypes.data + each[1] if isinstance(each, tuple) else each for each in arguments]
    )


def on_gpu(kernel, blocks, arguments):
    """Uploads each allocation at the alignment that it has, and downloads those that can be written."""
    import cupy

    hosts = {each[0].ctypes.data: each[0] for each in arguments if isinstance(each, tuple)}
    copies = {
        address: cupy.empty(address % 16 + host.size, np.uint8)[address % 16 :] for address, host in hosts.items()
    }
    for address, host in hosts.items():
        copies[address].set(host)
    values = [copies[each[0].ctypes.data].data.ptr + each[1] if isinstance(each, tuple) else each for each in arguments]
    _launch(cupy.cuda.runtime.getDevice(), kernel, blocks, values)
    for address, host in hosts.items():
        with contextlib.suppress(ValueError):
            host[...] = copies[address].get()


def _launch(card, kernel, blocks, values):
    gpu = device_for(card, None, None)
    script = Script(["values", "stream"])
    spelled = [f"values[{position}]" for position in range(len(values))]
    code = gpu.toolchain.compile(gpu.toolchain.source(kernel))
    gpu.emit_launch(script, code, kernel, Launch(blocks, (), lambda: 0), spelled)
    script.function()(values, 0)
