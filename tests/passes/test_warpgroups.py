"""Hopper's warpgroup instructions: any tiles and layouts give the right sums, and the emulator sees a missing wait."""

from dataclasses import replace

import numpy as np
import pytest

import fusec
from fusec.benchmarking import workloads
from fusec.codegen.cuda import nvrtc
from fusec.errors import CompilerFault
from fusec.ir.lanes import Barrier, Let, statements
from fusec.ir.lanes.hopper import Arrival, MmaWait, Refill, WarpgroupMma
from fusec.passes.gpu.layout_choices import LayoutChoices, Via
from fusec.passes.rewrite import rewrite
from tests.kits.random_programs import emulated, on_gpu, random_program
from tests.passes.test_mechanisms import as_one_kernel
from tests.passes.test_running import outcome, softmax
from tests.passes.test_schedules import TARGETS, check_program, runs, traced

WIDE = {"fusing": 1, "joining": 1, "largest_tile": 256, "most_threads": 256, "tries": 1000}


def product_of(subscripts):
    return lambda einsum, a, b: einsum(subscripts, a, b)


def siblings(einsum, x, gate, up):
    return np.maximum(einsum("ik,kj->ij", x, gate), 0) * einsum("ik,kj->ij", x, up)


def shifted(einsum, a, b):
    return einsum("ik,jk->ij", a + 1, b)


CHAINS = {
    "rows": (product_of("ik,jk->ij"), "bfloat16", "ik,jk", {"i": 136, "j": 104, "k": 200}),
    "columns": (product_of("ki,kj->ji"), "float16", "ki,kj", {"i": 136, "j": 200, "k": 72}),
    "odd": (product_of("bik,bkj->bij"), "float16", "bik,bkj", {"b": 2, "i": 71, "j": 45, "k": 77}),
    "two sums": (product_of("ilk,ljk->ij"), "bfloat16", "ilk,ljk", {"i": 70, "j": 40, "k": 24, "l": 3}),
    "shifted": (shifted, "float16", "ik,jk", {"i": 72, "j": 72, "k": 104}),
    "siblings": (siblings, "float16", "ik,kj,kj", {"i": 130, "j": 56, "k": 88}),
    "gated": (workloads.gated_chain, "float16", "bmk,blk,bln", {"b": 2, "m": 136, "l": 120, "k": 32, "n": 40}),
}
RUNS = runs(emulated, {"sm_90": 2}) + runs(on_gpu, {"sm_90": 8}, pytest.mark.gpu)


def products_in(program):
    return [each for step in program.kernels for each in statements(step.kernel.body) if isinstance(each, WarpgroupMma)]


def scheduled(name, seed, **fixed):
    """The arguments of `check_program`, but for the launch."""
    graph, arrays = traced(*CHAINS[name], seed)
    rewritten, atom = rewrite(graph, device="cuda"), f"wgmma_{CHAINS[name][1].replace('float', 'f')}"
    return random_program(rewritten, TARGETS["sm_90"], seed, atom=atom, **WIDE, **fixed), graph, rewritten, arrays


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(("launch", "target", "seed"), RUNS)
def test_random_schedules(name, launch, target, seed):
    program, *others = scheduled(name, seed)
    assert products_in(program)
    check_program(program, *others, launch)


@pytest.mark.parametrize("depth", [40, 41])
@pytest.mark.parametrize(
    ("launch", "target", "seed"), runs(emulated, {"tf32": 2}) + runs(on_gpu, {"tf32": 5}, pytest.mark.gpu)
)
def test_tf32_operands_are_rounded_to_nearest(depth, launch, target, seed):
    def linear(x, w):
        return x @ w.T

    rng = np.random.default_rng(seed)
    nearest, w = 4 * rng.integers(1100, 2000, (70, depth)), rng.integers(-1, 2, (50, depth)).astype("f4")
    x = (nearest + rng.choice([-1, 1], nearest.shape)).astype("f4")
    (got,), program = outcome(linear, [x, w], launch, target, seed, atom="wgmma_tf32", **WIDE)
    assert products_in(program)
    np.testing.assert_array_equal(got, linear(nearest, w), err_msg=str(program))


VIEWS = {
    "part": lambda a: a[:, 8:-16, 24:96],
    "repeated": lambda a: np.broadcast_to(a[:1, :, :72], (2, 160, 72)),
    "overlapping": lambda a: np.ndarray((2, 160, 72), a.dtype, a, strides=(32, 16, 2)),
    "reversed": lambda a: a[:, ::-1, :72],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("launch", [emulated, pytest.param(on_gpu, marks=pytest.mark.gpu)])
def test_the_copy_engine_takes_views_whose_strides_are_not_negative(view, launch):
    whole = np.random.default_rng(0).integers(-2, 3, (2, 2, 160, 104)).astype("f2")
    arrays = [*map(VIEWS[view], whole)]
    function, has_maps = (lambda a, b: np.einsum("bik,bjk->bij", a, b)), set()
    for seed in range(4):
        (got,), program = outcome(function, arrays, launch, TARGETS["sm_90"], seed, atom="wgmma_f16", stages=2, **WIDE)
        np.testing.assert_array_equal(got, function(*arrays), err_msg=str(program))
        has_maps |= {bool(each.kernel.tensor_maps) for each in program.kernels}
    assert any(has_maps) == (view != "reversed")


@pytest.mark.parametrize(("launch", "target", "seed"), RUNS)
def test_weights_stay_in_registers(launch, target, seed):
    def attention(q, k, v):
        scores = np.where(np.arange(len(k)) <= np.arange(len(q))[:, None], (q @ k.T).astype("f4"), -np.inf)
        return softmax(scores).astype("f2") @ v

    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape).astype("f2") for shape in ((150, 24), (200, 24), (200, 40))]
    layout = LayoutChoices(to_product=Via.REGISTERS)
    (got,), program = outcome(attention, arrays, launch, target, seed, atom="wgmma_f16", layout=layout, **WIDE)
    assert any(each.a_panels is None for each in products_in(program))
    np.testing.assert_allclose(got, attention(*arrays), atol=0.03, err_msg=str(program))


@pytest.mark.parametrize(("launch", "target", "seed"), RUNS)
def test_a_warpgroup_s_sums_have_the_bits_of_a_warp_s(launch, target, seed):
    def greatest(q, k):
        s = q.astype("f4") @ k.astype("f4").T
        return s.max(1), s.min(0)

    rng = np.random.default_rng(seed)
    arrays = [(rng.normal(size=(rows, 200)) * 2.0 ** rng.integers(-6, 6, 200)).astype("f2") for rows in (70, 80)]
    wide, program = outcome(greatest, arrays, launch, target, seed, atom="wgmma_f16", **WIDE | {"joining": 0})
    narrow, other = outcome(greatest, arrays, launch, target, seed, atom="m16n8k16_f16", joining=0, largest_tile=64)
    assert products_in(program) and not products_in(other)
    np.testing.assert_array_equal(np.concatenate(wide), np.concatenate(narrow))


def changed(body, rule):
    inner = [replace(each, body=changed(each.body, rule)) if hasattr(each, "body") else each for each in body]
    return tuple(filter(None, map(rule, inner)))


def without(is_dropped):
    return lambda each: None if is_dropped(each) else each


def later(kind):
    return lambda each: replace(each, pending=each.pending + 1) if isinstance(each, kind) else each


# The threads fill the ring of the first chain, and the copy engine that of the second.
FAULTS = [
    ("shifted", without(lambda each: isinstance(each, MmaWait) and not each.pending), "no wait for the product"),
    ("shifted", lambda each: MmaWait(2) if each == MmaWait(1) else each, "no barrier"),
    ("shifted", lambda each: Barrier() if isinstance(each, Barrier) else each, "published"),
    ("rows", later(MmaWait), "refilled with no wait for the products"),
    ("rows", lambda each: replace(each, departures=None) if isinstance(each, Refill) else each, "refilled"),
    ("rows", without(lambda each: isinstance(each, Arrival)), "no wait for its last arrival"),
]


@pytest.mark.parametrize(("name", "fault", "message"), FAULTS)
def test_the_emulator_sees_what_is_missing(name, fault, message):
    def broken(kernel, *others):
        emulated(replace(kernel, body=changed(kernel.body, fault)), *others)

    def has_long_ring(kernel):
        depth = min(size for _, size in kernel.schedule.tiles)
        is_bulk = bool(kernel.kernel.tensor_maps)
        return MmaWait(1) in statements(kernel.kernel.body) and depth == 16 and is_bulk == (name == "rows")

    cases = (scheduled(name, seed, stages=3, persistent=None, blocks_per_processor=0) for seed in range(99))
    program, *others = next(each for each in cases if has_long_ring(each[0].kernels[0]))
    with pytest.raises(CompilerFault, match=message):
        check_program(program, *others, broken)


def attention(q, k, v):
    return softmax((q @ k.swapaxes(1, 2)).astype("f4")).astype("f2") @ v


@pytest.mark.parametrize(("function", "shapes"), [(np.matmul, [(4096, 4096)] * 2), (attention, [(32, 4096, 128)] * 3)])
def test_large_products_take_them_and_the_assembler_lets_them_overlap(function, shapes):
    pytest.importorskip("cuda.bindings")
    arrays = [np.empty(shape, "f2") for shape in shapes]
    fused = fusec.fuse(lambda *given: function(*given), backend="generated")
    (kernel,) = fused.with_options(target="sm_90").plan(*arrays).kernels
    assert "wgmma.mma_async" in kernel.source and "serialized" not in nvrtc.compile(kernel.source, "sm_90").log
    assert "wgmma" not in fused.with_options(target="sm_100").plan(*arrays).explain()


@pytest.mark.parametrize(("atom", "has_bands"), [("wgmma_f16", True), ("m16n8k16_f16", False)])
def test_their_blocks_go_in_bands(atom, has_bands):
    graph, _ = traced(product_of("ik,jk->ij"), "float16", "ik,jk", {"i": 256, "j": 256, "k": 128}, seed=0)
    (step,) = as_one_kernel(rewrite(graph), TARGETS["sm_90"], tile=64, atom=atom, threads=128).kernels
    assert ("in bands of" in str(step.nest.scheduler)) == has_bands
    assert any(isinstance(each, Let) and "band" in each.var.name for each in step.kernel.body) == has_bands
