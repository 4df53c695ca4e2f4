"""Each choice of a Schedule, each kind of symmetry and each way to flatten really runs, and gives exact results."""

from dataclasses import replace

import numpy as np
import pytest

from fusec.benchmarking import workloads
from fusec.ir.integers import reciprocal
from fusec.ir.lanes import Scope, statements
from fusec.ir.nest import Contract, operations
from fusec.ir.nest.printer import show as show_nest
from fusec.passes.gpu import cost
from fusec.passes.gpu.banks import Pattern, padded_strides, passes
from fusec.passes.gpu.layout_choices import LayoutChoices, Side, Via
from fusec.passes.gpu.layouts import Layouts
from fusec.passes.plan.binding import bind
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.kernel_or_library import Assigner
from fusec.passes.plan.planner import assemble
from fusec.passes.plan.scheduler import Scheduled
from fusec.passes.rewrite import rewrite
from fusec.passes.rewrite.paths import Variant
from fusec.passes.schedule.memo import Memo
from fusec.passes.tile.fusion import fusions
from fusec.passes.tile.members import Members
from tests.kits.random_programs import emulated, facts_for, on_cpu, on_gpu, random_program
from tests.passes.test_schedules import TARGETS, check_program, scaled_product, traced

GPUS = [
    pytest.param(launch, TARGETS[name], id=f"{launch.__name__}-{name}", marks=marks)
    for launch, marks in ((emulated, ()), (on_gpu, pytest.mark.gpu))
    for name in ("sm_90", "sm_80")
]
ALL = [*GPUS, pytest.param(on_cpu, TARGETS["avx2"], id="on_cpu")]


def as_one_kernel(graph, target, tile=32, summed_tile=None, batch_tile=None, way=None, persistent=False, **choices):
    """All Ops fused, with tiles of up to `tile`, and the indices joined in the `way` of that number."""
    if target.device == "cuda":
        target = replace(target, blocks_per_sm=1)  # so that no kernel spills
    facts = facts_for(graph, target, largest_exact=8)
    assigner, group = Assigner(facts, target, Policy()), fusions(Members.of(graph.ops), facts)[0]
    space = assigner.scheduler.space(group, () if way is None else assigner.scheduler.ways_to_fuse_indices(group)[way])
    most = {index: summed_tile for op in space.group.products for index in op.summed if summed_tile}
    most |= {group.root.free[0]: batch_tile} if batch_tile and len(group.root.free) > 2 else {}
    tiles = tuple((i, max([n for n in menu if n <= most.get(i, tile)] or menu)) for i, menu in space.menus.items())
    schedule = replace(next(space.starts()), tiles=tiles)
    if target.device == "cuda":
        index = max(space.group.root.free, key=facts.bound) if persistent else None
        schedule = replace(
            schedule, threads=target.block_sizes[0], atom=space.atoms[len(space.warpgroup_atoms)], persistent=index
        )
    choice = space.adopt(replace(schedule, **choices))
    assert choice.excess <= 1
    return assemble([Scheduled(space, choice, Members.of(graph.ops))], assigner, {}, "")


def run_as_one_kernel(chain, dtype, operands, extents, launch, target, **choices):
    graph, arrays = traced(chain, dtype, operands, extents, seed=0)
    program = as_one_kernel(rewritten := rewrite(graph), target, **choices)
    check_program(program, graph, rewritten, arrays, launch)
    return program.kernels[0], program


def einsum_of(subscripts):
    return lambda einsum, *operands: einsum(subscripts, *operands)


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize("way", [0, -1])
@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
@pytest.mark.parametrize("extents", [{"a": 5, "b": 11, "c": 3, "d": 10, "e": 9, "f": 6}, dict.fromkeys("abcdef", 4)])
def test_fused_indices_span_axes_that_are_apart_in_memory(launch, target, way, dtype, extents):
    step, _ = run_as_one_kernel(
        einsum_of("aebf,fdec->cabd"),
        dtype,
        "aebf,fdec",
        extents,
        launch,
        target,
        way=way,
        blocks_per_processor=2,
        tile=8,
    )
    fused = [index for index, _ in step.schedule.tiles if len(index.pieces) > 1]
    assert len(fused) == 3 or way


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 497, 4096, 4097, 2**30 - 1, 2**30])
def test_a_reciprocal_divides_exactly(divisor):
    multiplier, shift = reciprocal(divisor)
    last = (2**31 - 1) // divisor * divisor
    numbers = [0, 1, divisor - 1, divisor, last - 1, last, 2**31 - 1]
    assert multiplier < 2**32 and [n * multiplier >> 31 + shift for n in numbers] == [n // divisor for n in numbers]


def shifted_chain(einsum, a, b, c):
    """Padding that was not masked would add 1 for each element."""
    return einsum("ml,ln->mn", einsum("mk,lk->ml", a, b) + 1, c + 1)


@pytest.mark.parametrize(("launch", "target"), [*GPUS, pytest.param(emulated, TARGETS["tf32"], id="tf32")])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("atom", [{}, {"atom": "fma", "tile": 16}], ids=["mma", "fma"])
def test_sums_feed_the_next_product_from_registers(launch, target, dtype, atom):
    extents, layout = {"m": 70, "l": 43, "k": 12, "n": 20}, LayoutChoices(to_product=Via.REGISTERS)
    step, program = run_as_one_kernel(shifted_chain, dtype, "mk,lk,ln", extents, launch, target, layout=layout, **atom)
    last = [each for each, _ in operations(step.nest.body) if isinstance(each, Contract)][-1]
    layouts = Layouts(step.nest, step.schedule, program.facts, target, Memo())
    assert [read.tile in layouts.in_shared for read in last.tile_reads] == [False, True]
    assert [move.via for move in layouts.moves[last]] == [Via.REGISTERS, Via.SHARED]


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize("to_store", Via)
@pytest.mark.parametrize("k", [8, 70])
def test_a_persistent_loop_covers_every_tile(launch, target, to_store, k):
    extents, choices = (
        {"i": 300, "j": 37, "k": k},
        {"persistent": True, "blocks_per_processor": 1, "layout": LayoutChoices(to_store)},
    )
    few = replace(target, processors=7)
    step, program = run_as_one_kernel(einsum_of("ik,kj->ji"), "float64", "ik,kj", extents, launch, few, **choices)
    assert "split by" in show_nest(step.nest) and len(program.steps) == 1
    assert str(step.nest.scheduler).endswith(f"each block loops over {step.schedule.persistent}")


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize("dtype", ["float64", "int8", "complex64"])
def test_a_permutation_through_shared_memory(launch, target, dtype):
    extents, layout = {"i": 37, "j": 3, "k": 50}, LayoutChoices(to_store=Via.SHARED)
    step, _ = run_as_one_kernel(einsum_of("ijk->kji"), dtype, "ijk", extents, launch, target, layout=layout)
    assert step.kernel.shared_bytes


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize(("dtype", "blocks"), [("float64", 0), ("float64", 2), ("float16", 0), ("complex64", 0)])
def test_a_transposed_atom_has_its_lanes_along_odd_rows(launch, target, dtype, blocks):
    extents = {"i": 45, "j": 51, "k": 70}
    choices = {"layout": LayoutChoices(fastest=Side.ROWS), "blocks_per_processor": blocks}
    step, program = run_as_one_kernel(einsum_of("ik,jk->ij"), dtype, "ik,jk", extents, launch, target, **choices)
    stores = [
        Layouts(step.nest, schedule, program.facts, target, Memo()).of[step.nest.stores[0]]
        for schedule in (step.schedule, replace(step.schedule, layout=LayoutChoices()))
    ]
    assert stores[0].vector[0].index != stores[1].vector[0].index


def weighted(einsum, w, a):
    return einsum("g,ig,jg->ij", w.real, a, a.conj())


def complex_weights(einsum, w, a):
    return einsum("g,ig,jg->ij", w, a, a.conj())


def commutator(einsum, w, a):
    b = a * a
    return einsum("ig,jg->ij", a, b) - einsum("ig,jg->ij", b, a)


def plus_its_row_sums(einsum, w, a):
    return einsum("ig,jg->ij", a, a) + a.sum(axis=1)


@pytest.mark.parametrize(("launch", "target"), ALL)
@pytest.mark.parametrize("blocks", [0, 16])
@pytest.mark.parametrize(
    ("chain", "dtype", "is_mirrored"),
    [
        (weighted, "complex128", True),
        (weighted, "float64", True),
        (weighted, "float16", True),
        (workloads.potential_symmetric, "complex128", True),
        (commutator, "float64", True),
        (complex_weights, "complex128", False),
        (plus_its_row_sums, "float64", False),
    ],
)
def test_a_triangle_is_enough_only_for_symmetric_and_hermitian_results(
    launch, target, blocks, chain, dtype, is_mirrored
):
    step, _ = run_as_one_kernel(
        chain, dtype, "g,ig", {"i": 41, "g": 40}, launch, target, tile=16, blocks_per_processor=blocks
    )
    assert bool(step.nest.scheduler.triangle) == is_mirrored


def bent(einsum, w, a):
    product = einsum("ig,jg->ij", a, a)
    return product * product + (a[:, 0, None] + a[None, :, 0])


def normalised(einsum, w, a):
    product = einsum("ig,jg->ij", a, a)
    return product - einsum("ii->", product)


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize(
    ("chain", "dtype", "extent", "choices", "is_halved"),
    [
        (weighted, "float64", 61, {}, True),
        (weighted, "float64", 62, {"blocks_per_processor": 16, "threads": 128}, True),
        (weighted, "float32", 45, {"layout": LayoutChoices(fastest=Side.ROWS)}, True),
        (weighted, "complex128", 41, {"threads": 256}, True),
        (weighted, "float16", 56, {}, True),
        (bent, "float64", 40, {}, True),
        (normalised, "float64", 40, {}, False),
        (complex_weights, "complex128", 41, {"threads": 256}, False),
    ],
)
def test_a_symmetric_tile_leaves_out_the_atoms_below_its_diagonal(
    launch, target, chain, dtype, extent, choices, is_halved
):
    graph, arrays = traced(chain, dtype, "g,ig", {"i": extent, "g": 70}, seed=0)
    program = as_one_kernel(rewritten := rewrite(graph), target, tile=64, summed_tile=16, **choices)
    check_program(program, graph, rewritten, arrays, launch)
    labels = {each.label for each in statements(program.kernels[0].kernel.body) if isinstance(each, Scope)}
    assert ("cell" in labels) == ("mirror" in labels) == is_halved


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize(
    ("subscripts", "dtype", "extents", "processors", "ways"),
    [
        ("ig,jg->ij", "float64", {"i": 100, "g": 130}, 12, 4),
        ("ig,jg->ij", "float32", {"i": 150, "g": 130}, 28, 5),
        ("ig,jg->ij", "float64", {"i": 70, "g": 130}, 3, 1),
        ("big,bjg->bij", "float64", {"b": 2, "i": 70, "g": 130}, 22, 4),
    ],
)
def test_the_diagonal_of_a_triangle_leaves_out_atoms_and_gets_fewer_blocks(
    launch, target, subscripts, dtype, extents, processors, ways, monkeypatch
):
    monkeypatch.setattr(cost, "_LEAST_DIAGONAL_GAIN", 0)
    monkeypatch.setattr(cost, "_FEWEST_SPARED_TRIPS", 0)
    graph, arrays = traced(lambda einsum, a: einsum(subscripts, a, a), dtype, subscripts.split(",")[0], extents, seed=0)
    rewritten, target = rewrite(graph), replace(target, processors=processors)
    blocks = 2 if ways == 1 else 1
    program = as_one_kernel(rewritten, target, tile=64, summed_tile=16, blocks_per_processor=blocks, batch_tile=1)
    program = program.resplit({name: replace(each, blocks_per_processor=1) for name, each in program.choices})
    check_program(program, graph, rewritten, arrays, launch)
    step, binding = program.kernels[0], bind(program, rewritten)
    assert "fewer blocks on the diagonal" in show_nest(step.nest)
    assert "cell" in {each.label for each in statements(step.kernel.body) if isinstance(each, Scope)}
    assert binding.extents[step.nest.scheduler.splits[0].size] == ways
    assert binding.launches[0].blocks <= processors


def row_maxima(einsum, a, b):
    return (a * b).max(axis=1)


def two_sums(einsum, a, b):
    return einsum("ig,ig->i", a, b) * a.sum(axis=1)


@pytest.mark.parametrize(("launch", "target"), [each for each in GPUS if each.values[1].cluster_sizes])
@pytest.mark.parametrize(
    ("chain", "dtype", "operands", "extents", "cluster"),
    [
        (workloads.potential, "float64", "g,ig,jg", {"i": 34, "j": 21, "g": 150}, 2),
        (workloads.potential, "complex64", "g,ig,jg", {"i": 9, "j": 21, "g": 70}, 8),
        (workloads.potential_symmetric, "float64", "g,ig", {"i": 70, "g": 64}, 8),
        (workloads.potential_symmetric, "float16", "g,ig", {"i": 30, "g": 100}, 4),
        (workloads.density, "float64", "ig,ij,jg", {"i": 70, "j": 70, "g": 40}, 2),
        (scaled_product, "float32", "ik,kj,ij", {"i": 20, "j": 12, "k": 200}, 4),
        (row_maxima, "int8", "ig,ig", {"i": 5, "g": 200}, 4),
        (two_sums, "float32", "ig,ig", {"i": 40, "g": 100}, 8),
    ],
)
def test_a_cluster_finishes_a_split_sum_in_the_same_launch(launch, target, chain, dtype, operands, extents, cluster):
    """Some of these sums have fewer trips than their clusters have blocks."""
    _, program = run_as_one_kernel(chain, dtype, operands, extents, launch, target, summed_tile=16, cluster=cluster)
    assert [step.kernel.cluster for step in program.kernels] == [cluster]


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
def test_warps_that_a_small_tile_leaves_idle_divide_its_terms(launch, target, dtype):
    extents, chain = {"i": 7, "j": 8, "g": 300}, einsum_of("ig,jg->ij")
    step, _ = run_as_one_kernel(chain, dtype, "ig,jg", extents, launch, target, summed_tile=64, threads=128)
    assert "sum the block" in {each.label for each in statements(step.kernel.body) if isinstance(each, Scope)}


@pytest.mark.parametrize(("launch", "target"), ALL)
@pytest.mark.parametrize(("dtype", "columns", "row_bytes"), [("float64", 77, 640), ("complex64", 75, 608)])
def test_the_rows_of_partial_sums_start_on_whole_sectors(launch, target, dtype, columns, row_bytes):
    graph, arrays = traced(einsum_of("ig,jg->ij"), dtype, "ig,jg", {"i": 3, "j": columns, "g": 70}, seed=0)
    rewritten = rewrite(graph, device=target.device)
    program = as_one_kernel(rewritten, target, summed_tile=16, blocks_per_processor=16)
    check_program(program, graph, rewritten, arrays, launch)
    binding = bind(program, rewritten)
    (partial_sums,), ways = binding.lives, binding.extents[program.kernels[0].nest.scheduler.splits[0].size]
    assert ways > 1 and partial_sums.bytes >= ways * 3 * row_bytes


def pair_sum(einsum, b, u, v):
    g, gap = einsum("Pia,Pjb->ijab", b, b), u[:, None] + v[None, :]
    return einsum("ijab,ijab->", g, g * (gap[:, None, :, None] + gap[None, :, None, :]))


def lopsided_sum(einsum, b, u, v):
    g, gap = einsum("Pia,Pjb->ijab", b, b), u[:, None] + v[None, :]
    return einsum("ijab,ijab->", g, g * (gap[:, None, :, None] - gap[None, :, None, :] ** 2))


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize("units", [3, 7, 132])
@pytest.mark.parametrize(("chain", "is_mirrored"), [(pair_sum, True), (lopsided_sum, False)])
def test_a_symmetric_sum_takes_one_triangle_of_its_terms(launch, target, units, chain, is_mirrored):
    extents, target = {"P": 6, "i": 5, "a": 13}, replace(target, processors=units)
    step, _ = run_as_one_kernel(
        chain, "float64", "Pia,i,a", extents, launch, target, tile=16, way=0, blocks_per_processor=1
    )
    assert bool(step.nest.scheduler.triangle) == is_mirrored


@pytest.mark.parametrize(("itemsize", "sizes"), [(4, (32, 32)), (8, (16, 32)), (8, (2, 8, 32))])
def test_padding_frees_rows_and_columns_of_bank_conflicts(itemsize, sizes):
    axes = range(len(sizes))
    steps = [tuple(int(axis == other) for other in axes) for axis in axes]
    patterns = Pattern(tuple(zip(sizes, steps)), 1, 1), Pattern(((32, steps[-1]),), 1, 1)
    strides = padded_strides(sizes, patterns, itemsize)
    assert [passes(pattern, strides, itemsize) for pattern in patterns] == [itemsize // 4] * 2
    assert strides[-1] < 1.1 * np.prod(sizes)


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
@pytest.mark.parametrize("seed", range(2))
def test_copies_take_the_batch_index_out_of_the_way(launch, target, dtype, seed):
    graph, arrays = traced(einsum_of("ikb,bkj->ijb"), dtype, "ikb,bkj", {"b": 5, "i": 19, "j": 12, "k": 9}, seed)
    rewritten = rewrite(graph, variant=Variant(is_repacked=True))
    program = random_program(rewritten, target, seed, fusing=seed / 2)
    check_program(program, graph, rewritten, arrays, launch)
    packed = [op.out for op in rewritten.ops if op.out.name.startswith("packed")]
    assert [rewritten.shape(each)[program.facts.memory(each).order[-1]] for each in packed] == [5, 5]
