"""What the passes decide, as seen in plans and results."""

import re

import numpy as np
import pytest

import fusec
from fusec.ir.lanes import Barrier, Copy, Loop, Mma, Pace, statements
from fusec.passes.plan import scheduler
from fusec.passes.plan.search import Search
from tests.kits.runtime_kit import assert_same, whole


def plan_for(function, *shapes, dtype=np.float64, target="sm_90", **options):
    pytest.importorskip("cuda.bindings")
    function = fusec.compile(function) if isinstance(function, str) else fusec.fuse(function)
    return function.with_options(target=target, **options).plan(*(np.empty(shape, dtype) for shape in shapes))


def kernels_of(plan):
    return [step.kernel for step in plan._launchers[0].artifact.program.steps]


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ig,ij,jg->g", [(512, 16384), (512, 512), (512, 16384)]),
        ("g,ig,jg->ij", [(16384,), (512, 16384), (512, 16384)]),
    ],
)
def test_a_step_of_the_main_loop_has_one_barrier_and_copies_between_its_products(subscripts, shapes):
    loops = [each for each in statements(kernels_of(plan_for(subscripts, *shapes))[0].body) if isinstance(each, Loop)]
    *_, main = (loop for loop in loops if loop.pace is Pace.SERIAL and Mma in map(type, statements(loop.body)))
    order = "".join({Mma: "m", Copy: "c", Barrier: "|"}.get(type(each), "") for each in statements(main.body))
    assert order.count("|") == 1
    assert "mcm" in order.replace("cc", "c") and order.endswith("|m")


def test_an_operand_given_twice_makes_a_triangle_enough(device):
    weights, a, b = whole(3000), whole(500, 3000), whole(500, 3000, seed=1)
    w, x, y = map(device.put, (weights, a, b))
    potential = fusec.compile("g,ig,jg->ij")
    symmetric, general = potential.plan(w, x, x), potential.plan(w, x, y)
    assert "mirrored" in symmetric.explain() and "mirrored" not in general.explain()
    assert symmetric.flops < 0.8 * general.flops
    assert_same(device.get(symmetric(w, x, x)), (a * weights) @ a.T)
    assert_same(device.get(symmetric(w, x, y)), (a * weights) @ b.T)


def test_an_update_joins_the_kernel_that_adds_partial_sums():
    plan = plan_for(lambda a, b, old: 2 * a @ b.T + 3 * old, (64, 100_000), (64, 100_000), (64, 64))
    assert len(plan.kernels) == 2 and "partial(" in plan.explain()


def test_explain_says_why_a_tensor_is_stored():
    def exchange(a, b):
        c = np.einsum("ijk,ko->ijo", a, b)
        return np.einsum("ijo,ilo->jl", c, c)

    assert "is stored: its readers need all of an index" in plan_for(exchange, (8, 600, 600), (600, 16)).explain()


@pytest.mark.parametrize(
    ("target", "dtype", "precision", "instruction"),
    [
        ("sm_90", np.float16, "full", "wgmma.mma_async.sync.aligned.m64nNk16.f32.f16.f16"),
        ("sm_90", np.float32, "tf32", "wgmma.mma_async.sync.aligned.m64nNk8.f32.tf32.tf32"),
        ("sm_90", np.float64, "tf32", "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"),
        ("sm_80", np.float16, "full", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("sm_80", np.float32, "tf32", "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"),
    ],
)
def test_the_atom_follows_the_dtype_and_precision(target, dtype, precision, instruction):
    plan = plan_for("ik,jk->ij", (512, 256), (512, 256), dtype=dtype, target=target, precision=precision)
    source = re.sub(r"m64n\d+", "m64nN", plan.kernels[0].source)  # the tile decides a warpgroup's columns
    assert set(re.findall(r"(?:wgmma\.mma_async|mma)\.sync[\w.]+", source)) == {instruction}


def test_nothing_is_rounded_unasked():
    assert "tf32" not in plan_for("ik,jk->ij", (512, 256), (512, 256), dtype=np.float32).kernels[0].source


def test_padding_beside_infinities_adds_no_nan(device):
    a, b, c = np.abs(whole(37, 50)) + 1, np.abs(whole(50, 43)) + 1, np.abs(whole(43, 700)) + 1
    a[3, 49] = b[49, 42] = c[42, 699] = np.inf
    assert_same(
        device.get(fusec.einsum("ij,jk,kl->il", *map(device.put, (a, b, c)))), np.einsum("ij,jk,kl->il", a, b, c)
    )


def test_scalar_strides_share_kernels(device):
    sample, x = (
        fusec.compile("def sample(float(N) X, int s) -> (Y) { Y(i) = X(s * i) + s * i where i in 0:10 }"),
        whole(400, dtype="f4"),
    )
    sources = set()
    for stride in range(3, 23):
        plan = sample.plan(device.put(x), stride)
        sources |= {kernel.source for kernel in plan.kernels}
        assert_same(device.get(plan(device.put(x), stride)), x[::stride][:10] + stride * np.arange(10, dtype="f4"))
    assert len(sources) == 1


def test_long_float32_sums_keep_their_digits(device):
    tenths = device.put(np.broadcast_to(np.float32(0.1), (2, 2**25)))
    np.testing.assert_allclose(device.get(fusec.einsum("ik->i", tenths)), 0.1 * 2**25, rtol=1e-4)
    np.testing.assert_allclose(device.get(fusec.einsum("ik,jk->ij", tenths, tenths)), 0.01 * 2**25, rtol=1e-3)


def test_equal_layers_are_searched_once(monkeypatch):
    def layers(x, w):
        for _ in range(60):
            x = np.tanh(x @ w)
        return x

    searches = []
    monkeypatch.setattr(scheduler, "Search", lambda spaces: searches.append(1) or Search(spaces))
    x, w = whole(4, 3) / 4, whole(3, 3) / 4
    np.testing.assert_allclose(fusec.fuse(layers)(x, w), layers(x, w), atol=1e-9)
    assert 0 < len(searches) < 60


def test_a_grid_stays_under_its_limit():
    pytest.importorskip("cuda.bindings")
    rows = np.broadcast_to(np.float32(1), (2**35, 512))
    plan = fusec.compile("bi,bi->b", target="sm_90").plan(rows, rows)
    (step,) = plan._launchers[0].artifact.program.steps
    assert 2**35 / step.nest.tiles[step.nest.grid[0]] < 2**31


def test_a_whole_index_and_a_summed_one_of_the_same_size():
    def fourth_power(a):
        square = np.einsum("bik,bkj->bij", a, a)
        return np.einsum("bij,bjl->bil", square, square)

    a = whole(400, 56, 56, dtype="f4") % 2
    assert_same(fusec.fuse(fourth_power)(a), (a @ a) @ (a @ a))


def test_a_long_chain_that_fans_out_is_not_computed_again_and_again():
    text = "\n".join(f"S{k}(i) +=! T{k}(i,j)\nT{k + 1}(i,j) = T{k}(i,j) - S{k}(i) / 8" for k in range(40))
    x = whole(8, 8)
    plan = fusec.compile(text).plan(x)
    assert plan.flops < 10 * 40 * x.size
    np.testing.assert_allclose(plan(x), x - x.mean(axis=1, keepdims=True), atol=1e-12)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ig,ij,jg->g", lambda g: [(128, g), (128, 128), (128, g)]),
        ("g,ig,jg->ij", lambda g: [(g,), (128, g), (128, g)]),
    ],
)
def test_temporary_memory_does_not_grow_with_the_long_index(subscripts, shapes):
    sizes = [plan_for(subscripts, *shapes(g)).workspace_bytes for g in (1 << 17, 1 << 20, 1 << 23)]
    assert sizes[0] == sizes[1] == sizes[2] < 128 * 8 << 16


def test_of_several_paths_the_one_that_fuses_best_is_taken(device):
    chain, shapes = "ijk,jr,kr->ir", [(256, 256, 256), (256, 32), (256, 32)]
    ranked, cheapest = (plan_for(chain, *shapes, optimize=each)._launchers[0].artifact for each in (None, "optimal"))
    assert ranked.plan_choices.variant.paths and not cheapest.plan_choices.variant.paths
    assert ranked.program.microseconds < 0.95 * cheapest.program.microseconds
    operands = [whole(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_same(device.get(fusec.einsum(chain, *map(device.put, operands))), np.einsum(chain, *operands, optimize=True))


def test_an_array_is_copied_only_where_that_is_faster():
    assert "packed(operand0)" in plan_for("ikb,jkb->bij", *[(1024, 512, 64)] * 2, dtype=np.float16).explain()
    assert "packed" not in plan_for("ikb,jkb->ijb", *[(16, 16, 50_000)] * 2, dtype=np.float32).explain()


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype"),
    [
        ("afcb,fade->debca", [(49, 14, 13, 5), (14, 49, 204, 63)], np.float64),
        ("ecba,de->cabd", [(8, 828, 33, 14), (317, 8)], np.float32),
    ],
)
def test_blocks_that_share_sectors_of_a_large_result_do_not_sweep(subscripts, shapes, dtype):
    plan = plan_for(subscripts, *shapes, dtype=dtype)
    assert "tiles" in plan.explain() and "persistent" not in plan.explain()
