"""Slices: under a memory limit, on request, and a range at a time."""

import random
import re
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import opt_einsum
import pytest

import fusec
from benchmarks.lattices import lattice
from fusec.api.options import parse_options
from fusec.driver import memory
from fusec.frontend.source import Traced
from fusec.ir.dtypes import DType
from fusec.ir.graph.evaluate import evaluate
from fusec.passes.liveness import Life, lay_out
from fusec.runtime.arrays import base
from fusec.runtime.execute.compiled import Compiled
from fusec.runtime.options import Options
from fusec.support.limits import free_host_bytes
from fusec.support.structures import tuple_of
from tests.conftest import Cpu
from tests.kits.random_graphs import REAL, random_case
from tests.kits.runtime_kit import assert_same, whole

RING = "abc,cde,efg,ghi,ibj,jdk,kfl,lha->"
CHAIN = "ij,jk,kl->il"


def peak_of(call, device):
    """The most bytes that the arrays' allocator has out at once."""
    if device.name == "cuda":
        with device.cupy.cuda.using_allocator((pool := device.cupy.cuda.MemoryPool()).malloc):
            call()
        return pool.total_bytes()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["auto", "library"])
def test_the_real_peak_is_within_the_limit(device, backend):
    subscripts, operands = (
        lattice(4, 5, bonds=[8]) if backend == "auto" else (RING, [whole(12, 12, 12, seed=n) for n in range(8)])
    )
    placed, function = list(map(device.put, operands)), fusec.compile(subscripts, backend=backend)
    unlimited = function.plan(*placed)
    limit = min(unlimited.workspace_bytes // 4, 160 << 10 if backend == "library" else 1 << 20)
    plan = function.with_options(memory_limit=limit).plan(*placed)
    np.testing.assert_allclose(device.get(plan(*placed)), opt_einsum.contract(subscripts, *operands), rtol=1e-11)
    plan(*placed)
    assert plan.slices > 1 and plan.workspace_bytes <= limit
    assert plan.workspace_bytes <= peak_of(lambda: plan(*placed), device) <= limit + 8192
    assert peak_of(lambda: unlimited(*placed), device) > 3 * limit


def test_an_impossible_limit_names_the_least_that_works(device):
    a, b, c = whole(40, 50), whole(50, 60), whole(60, 30)
    placed, out = list(map(device.put, (a, b, c))), device.put(np.ones((40, 30)))

    def call(limit):
        return fusec.einsum(CHAIN, *placed, out=out, beta=1, backend="library", memory_limit=limit)

    with pytest.raises(fusec.FusecError, match="the least that works is") as refusal:
        call(1)
    least = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    with pytest.raises(ValueError, match=f"is {least} bytes"):
        call(least - 1)
    assert_same(device.get(call(least)), a @ b @ c + 1)


def test_a_chain_that_fuses_needs_no_slices():
    ao = np.empty((200, 1 << 14))
    assert fusec.compile("ig,ij,jg->g", memory_limit=0).plan(ao, np.empty((200, 200)), ao).slices == 1


def test_a_split_sum_takes_fewer_shares_before_anything_is_sliced():
    a, function = np.empty((64, 1 << 18)), fusec.compile("g,ig,jg->ij", target="sm_90")
    free, tight = (function.with_options(memory_limit=n).plan(a[0], a, a.copy()) for n in (None, "256 KiB"))
    assert free.workspace_bytes > 1 << 18 >= tight.workspace_bytes and (tight.slices, tight.kernels) == (
        1,
        free.kernels,
    )


@pytest.mark.parametrize(("limit", "free"), [(None, 1 << 26), ("25%", 1 << 28)])
def test_a_share_of_what_is_free(monkeypatch, limit, free):
    monkeypatch.setattr(base, "free_host_bytes", lambda: free)
    a = np.empty((4096, 4096))
    plan = fusec.compile("ij,jk,ki->", backend="library", memory_limit=limit).plan(a, a.T, a[::-1])
    assert plan.slices > 1 and plan.workspace_bytes <= 1 << 26


@pytest.fixture
def plan_with_free(monkeypatch):
    """Plans a ring of tensors, whose slices cost ever more arithmetic, with so much free memory beside the result."""
    operands = [whole(12, 12, 12, seed=n) for n in range(8)]
    wanted = opt_einsum.contract(RING, *operands)
    monkeypatch.setattr(memory, "SURELY_FREE", 0)

    def plan(free, is_run=True, **options):
        monkeypatch.setattr(base, "free_host_bytes", lambda: free + wanted.nbytes)
        made = fusec.compile(RING, backend="library", **options).plan(*operands)
        assert not is_run or made(*operands) == wanted
        return made

    return plan


@pytest.mark.parametrize("share", [0.5, 0.05, 0.001])
def test_by_default_slicing_meets_the_limit_within_twice_the_work_or_names_a_limit_that_works(plan_with_free, share):
    unsliced = plan_with_free(1 << 40)
    free = int(unsliced.workspace_bytes * share)
    if share >= 0.5:
        plan = plan_with_free(free)
        assert plan.workspace_bytes <= 0.8 * free and plan.flops <= 2 * unsliced.flops
        return
    with pytest.raises(MemoryError, match=f" {free:,} are free") as refusal:
        plan_with_free(free)
    limit, ratio = re.search(r"memory_limit=(\d+) would work.* at (\S+) times", str(refusal.value)).groups()
    plan = plan_with_free(free, is_run=False, memory_limit=int(limit))
    assert isinstance(refusal.value, fusec.FusecError) and plan.workspace_bytes <= int(limit)
    assert f"{plan.flops / unsliced.flops:,.1f}" == ratio and (int(limit) > free) == ("once" in str(refusal.value))


def test_by_default_a_call_that_cheap_slices_do_not_help_may_take_all_that_is_free(monkeypatch):
    def function(x):
        y = np.tanh(x @ x.T)
        return y @ y.T

    x, fused = whole(64, 64), partial(fusec.fuse, function, backend="library")
    needed = fused().plan(x).workspace_bytes
    monkeypatch.setattr(memory, "SURELY_FREE", 0)
    monkeypatch.setattr("fusec.driver.fitting._MOST_WORK", 0.5)
    monkeypatch.setattr(base, "free_host_bytes", lambda: needed + x.nbytes)
    assert fused().plan(x).slices == 1
    monkeypatch.setattr(base, "free_host_bytes", lambda: needed + x.nbytes - 1)
    with pytest.raises(MemoryError, match=f"needs {needed:,} bytes"):
        fused().plan(x)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype"),
    [
        (CHAIN, [(37, 53), (53, 41), (41, 29)], "float64"),
        ("g,ig,jg->ij", [(1009,), (3, 1009), (2, 1009)], "complex128"),
        ("iij,jk->", [(7, 7, 3), (3, 2)], "int32"),
        ("ij,jk->ik", [(2, 3), (3, 2)], "float16"),
        ("ij,jk->ik", [(2, 3), (3, 2)], "bool"),
    ],
)
def test_ranges_of_slices_add_up_to_the_whole(device, subscripts, shapes, dtype):
    operands = [whole(*shape, dtype=dtype, seed=seed)[::-1] for seed, shape in enumerate(shapes)]
    placed, wanted = list(map(device.put, operands)), np.einsum(subscripts, *operands)
    plan = fusec.compile(subscripts, min_slices=7).plan(*placed)
    assert plan.slices >= 7
    assert_same(device.get(plan(*placed)), wanted)
    parts = [device.get(plan.run_slices(each, *placed)) for each in (range(0), range(3), range(3, plan.slices))]
    assert not parts[0].any() and (dtype == "bool" or (parts[1] != wanted).any())
    assert_same(parts[1] + parts[2], wanted)


def normalised(x, w):
    scores = np.exp(x @ w / 50)
    return scores / scores.sum(0)


def independent(x, w):
    return (x @ w).sum(0) * 2, (w * w).sum(1), x.max(0)


def shifted(x, w):
    y = x @ w
    return (y[1:] - y[:-1]).T @ y[1:]


def squared(x, w):
    return (x.sum(0) @ w) ** 2 + 1


@pytest.mark.parametrize("function", [normalised, independent, shifted, squared])
def test_what_is_not_linear_waits_for_its_sums(function):
    x, w = whole(23, 4), whole(4, 3)
    plan = fusec.fuse(function, min_slices=24).plan(x, w)
    assert plan.slices > 1
    got, wanted = (each if isinstance(each, tuple) else (each,) for each in (plan(x, w), function(x, w)))
    for pair in zip(got, wanted, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-13)


def test_an_operand_that_is_given_twice_and_an_out_that_overlaps_it(device):
    a = whole(20, 20)
    placed = device.put(a.copy())
    fusec.einsum(CHAIN, placed, placed, placed, out=placed, alpha=2, beta=3, min_slices=400)
    assert_same(device.get(placed), 2 * a @ a @ a + 3 * a)


def test_the_copy_for_an_overlapping_out_is_within_the_limit():
    a, b, c = whole(100, 100), whole(100, 800), whole(800, 100)
    limit, outs = a.nbytes * 5 // 2, [a.copy() for _ in range(3)]
    function = fusec.compile(CHAIN, backend="library", optimize=[(0, 1), (0, 1)], memory_limit=limit)
    peaks = [peak_of(partial(function, out, b, c, out=out), Cpu()) for out in outs]
    assert peaks[-1] <= limit + 8192
    assert_same(outs[-1], a @ b @ c)


def test_slices_on_request_may_be_tiny():
    assert fusec.compile("ij,jk->ik", min_slices=10**5).plan(np.empty((300, 40)), np.empty((40, 500))).slices >= 10**5


def test_ranges_are_bound_once(monkeypatch):
    a = whole(12, 12)
    plan = fusec.compile("ij,jk->ik", min_slices=4).plan(a, a)
    first = plan.run_slices(range(1), a, a)
    monkeypatch.setattr(Compiled, "routine", lambda *_: pytest.fail("it was bound again"))
    assert_same(first + sum(plan.run_slices(range(n, n + 1), a, a) for n in range(1, plan.slices)), a @ a)


class Given:
    """A Graph as a Source."""

    def __init__(self, graph):
        self.graph = replace(graph, views={})

    def arguments(self, args, kwargs):
        return args

    def steadiness(self, args):
        return ()

    def trace(self, arguments, outs):
        return Traced(self.graph, tuple(range(len(arguments))), structure=tuple_of(len(self.graph.outputs)))


@pytest.mark.parametrize("seed", range(88, 100))
def test_random_graphs_are_exact_in_slices_and_at_the_least_limit(seed):
    dtypes = [REAL, (DType.COMPLEX64, DType.FLOAT32), (DType.FLOAT16, DType.BOOL, DType.INT8)][seed % 3]
    graph, arguments = random_case(seed, dtypes, largest_extent=[4, 19][seed % 2], steps=4, raw=seed % 5 == 0)
    function = fusec.Function(
        Given(graph), Options(backend="library", min_slices=random.Random(seed).choice([1, 2, 9]))
    )
    try:
        least, plan = 0, function.with_options(memory_limit=0).plan(*arguments)
    except fusec.FusecError as refusal:
        least = int(re.search(r"works is (\d+) bytes", str(refusal))[1])
        with pytest.raises(ValueError, match=f"works is {least} bytes"):
            function.with_options(memory_limit=least - 1).plan(*arguments)
        plan = function.with_options(memory_limit=least).plan(*arguments)
    assert plan.workspace_bytes <= least
    for results in (plan(*arguments), plan.run_slices(range(plan.slices)[::-1], *arguments)):
        for got, wanted in zip(results, evaluate(graph, arguments), strict=True):
            assert_same(got, wanted)


def test_what_no_slice_changes_runs_once():
    a, b, c = np.empty((50, 50)), np.empty((50, 60)), np.empty((60, 100_000))
    plans = [fusec.compile(CHAIN, backend="library", min_slices=n).plan(a, b, c) for n in (1, 10)]
    assert plans[0].flops == plans[1].flops
    for text in ("10 slices: index l (100000) in pieces of 10000", "costs 1 times the arithmetic", "run once: 1"):
        assert text in plans[1].explain()


def test_explain_gives_the_arithmetic_that_slicing_adds():
    operands = [np.empty((6, 6, 6))] * 8
    plans = [fusec.compile(RING, backend="library", min_slices=n).plan(*map(np.copy, operands)) for n in (1, 200)]
    ratio = float(re.search(r"costs (\S+) times", plans[1].explain())[1])
    assert ratio > 1 and ratio == pytest.approx(plans[1].flops / plans[0].flops, rel=0.15)


@pytest.mark.parametrize("slices", [1, 5])
def test_progress_counts_the_slices(capsys, slices):
    a = whole(10, 10)
    assert_same(fusec.einsum("ij,jk->ik", a, a, min_slices=slices, progress=True), a @ a)
    assert f"{slices}/{slices}" in capsys.readouterr().err


def test_temporaries_overlap_only_if_they_are_never_needed_together():
    lives = [Life("a", 300, 0, 1), Life("b", 100, 1, 2), Life("c", 512, 2, 3), Life("d", 10, 0, 3)]
    assert lay_out(lives) == ({"a": 0, "b": 512, "c": 0, "d": 768}, 778)


def test_limits_are_read_as_bytes_sizes_and_shares():
    given = [1000, 2e9, "512", "2 GiB", "1.5kb", " 16MiB ", "1e6 B"]
    *sizes, share = [parse_options({"memory_limit": each}).memory_limit for each in (*given, "12.5 %")]
    assert [each.bytes for each in sizes] == [1000, 2 * 10**9, 512, 2 << 30, 1500, 16 << 20, 10**6]
    assert share.fraction == 0.125 and free_host_bytes() > 1 << 20


@pytest.mark.parametrize(
    "options",
    [
        *({"memory_limit": each} for each in (-1, "lots", "120%", "0%", "2 GiBs", float("nan"), True, [1])),
        *({"min_slices": each} for each in (0, 1.5, "2", None)),
        {"progress": "yes"},
        {"comm": "world"},
        {"sharded": "g"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(fusec.FusecError, match=next(iter(options))):
        fusec.einsum("i->", np.ones(3), **options)


def test_what_a_sliced_plan_refuses():
    function, a = fusec.compile("ij,jk->ik", min_slices=2), whole(8, 8)
    plan = function.plan(a, a)
    with pytest.raises(ValueError, match=r"has the slices range\(2\)"):
        plan.run_slices(range(1, 3), a, a)
    with pytest.raises(TypeError, match="must be a range"):
        plan.run_slices([0], a, a)
