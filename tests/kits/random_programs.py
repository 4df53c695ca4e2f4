"""Programs with random fusion and schedules, and ways to run one on NumPy arrays."""

import contextlib
import random
from dataclasses import replace
from itertools import combinations
from math import prod
from unittest import mock

import numpy as np

from fusec.codegen import emulator
from fusec.ir.expr import Var
from fusec.ir.graph import Inversion, Tensor
from fusec.ir.lanes import Buffer
from fusec.passes import facts as facts_module
from fusec.passes.liveness import Pointer
from fusec.passes.plan.binding import FixedLaunches, Launch, bind
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.kernel_or_library import Assigner
from fusec.passes.plan.planner import assemble
from fusec.passes.plan.scheduler import Scheduled
from fusec.passes.plan.steps import PossibleSteps
from fusec.passes.tile.fusion import fusions
from fusec.passes.tile.members import Declined, Members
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


def random_program(
    graph,
    target,
    seed,
    fusing=0.8,
    joining=0.5,
    largest_tile=32,
    most_threads=128,
    tries=20,
    exact=(None, 0, 0, 8, 32),
    **fixed,
):
    """`fusing` is each tensor's chance not to be stored, and `joining` each two results' chance to share a kernel.

    The largest extent that is known exactly is one of `exact`.
    The `fixed` fields are those of every schedule with products.
    """
    chooser = random.Random(seed)
    target = replace(target, processors=chooser.choice([1, 2, 3]))
    if target.device == "cuda":
        # With one block on each SM, a random schedule has all the registers, and does not spill.
        sizes = tuple(size for size in target.block_sizes if size <= most_threads)
        target = replace(target, block_sizes=sizes, blocks_per_sm=1)
    facts = facts_for(graph, target, chooser.choice(exact))
    assigner = Assigner(facts, target, Policy())
    possible = PossibleSteps(assigner)
    fused = {op.out for op in graph.ops if op.out not in graph.outputs and chooser.random() <= fusing}

    def random_step(members):
        if len(members.ops) == 1 and isinstance(members.ops[0].body, Inversion):
            return assigner.assign(members)
        group = fusions(members, facts)[0]
        ways = assigner.scheduler.ways_to_fuse_indices(group)
        space = assigner.scheduler.space(group, chooser.choice([(), *ways, *ways]))
        choice = random_choice(space, chooser, largest_tile, tries, **(fixed if group.products else {}))
        return Scheduled(space, choice, members) if choice else assigner.assign(members)

    def members_of(results):
        return Members(tuple(map(possible.definitions.get, possible.computed(results, fused))), results)

    kernels = {}
    while pending := [(op.out,) for op in graph.ops if op.out not in fused and (op.out,) not in kernels]:
        members = members_of(pending[0])
        try:
            kernels[pending[0]] = random_step(members)
        except Declined:
            fused.remove(tensor := chooser.choice(members.fused))
            kernels = {results: step for results, step in kernels.items() if tensor not in fused_in(step)}
    for pair in [pair for pair in combinations(kernels, 2) if chooser.random() < joining]:
        parts = {results for results in kernels for (tensor,) in pair if tensor in results}
        if len(parts) == 2:
            both, others = possible.in_order(sum(parts, ())), {each: kernels[each] for each in kernels.keys() - parts}
            with contextlib.suppress(Declined):
                possible.sequence([both, *others], fused)
                kernels = others | {both: random_step(members_of(both))}
    program = assemble([kernels[each] for each in possible.sequence(list(kernels), fused)], assigner, {}, "by chance")
    for step in program.kernels:
        planned = kernels.get(tuple(step.results))
        if target.device == "cuda" and planned and planned.choice.schedule is step.schedule:
            assert step.kernel.shared_bytes <= planned.space.cost(step.schedule).occupancy.shared_bytes, step.nest
    return program


def fused_in(step):
    return step.members.fused if isinstance(step, Scheduled) else ()


def random_choice(space, chooser, largest_tile, tries=20, **fixed):
    for _ in range(tries):
        tiles = {
            index: chooser.choice([size for size in menu if size <= largest_tile] or menu)
            for index, menu in space.menus.items()
        }
        if space.symmetric and chooser.random() < 0.8:
            tiles |= dict.fromkeys(space.symmetric, tiles[space.symmetric[0]])
        schedule = with_random_choices(replace(next(space.starts()), tiles=tuple(tiles.items())), space, chooser)
        choice = space.evaluate(replace(schedule, **fixed))
        cost = space.cost(choice.schedule)
        # The emulator takes its time over each trip.
        if choice.excess <= 1 and cost.blocks <= 64 and prod(cost.trips.values()) <= 600:
            blocks = chooser.choice([0, 3, 40])
            schedule = replace(choice.schedule, blocks_per_processor=blocks if cost.splits(blocks) else 0)
            if space.target.device == "cpu":
                return choice._replace(schedule=schedule)
            cluster = 1 if schedule.blocks_per_processor or not cost.for_clusters else [2, 4, 8, 1][cost.work % 4]
            schedule = replace(schedule, cluster=cluster)
            return choice._replace(schedule=schedule) if space.cost(schedule).needs["shared memory"] <= 1 else None
    return None


def with_random_choices(schedule, space, chooser):
    if space.target.device == "cpu":
        allowed = [op.free if space.group.is_in_order(op) else op.indices for op in space.group.products]
        return replace(schedule, vectors=tuple(map(chooser.choice, allowed)))
    threads, atom, stages = map(chooser.choice, (space.target.block_sizes, space.atoms, [1, *space.stages]))
    schedule = replace(schedule, threads=threads, atom=atom, stages=stages)
    for change in space.rearrangements():
        schedule = change(schedule) if chooser.random() < 0.3 else schedule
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
    # A tensor map is made of the launch's constants.
    pairs = zip(kernel.parameters, values) if kernel.tensor_maps else ()
    known = tuple(None if isinstance(each, Buffer) else value for each, value in pairs)
    code = gpu.toolchain.compile(gpu.toolchain.source(kernel))
    gpu.emit_launch(script, code, kernel, Launch(blocks, known, lambda: 0), spelled)
    script.function()(values, 0)
