"""Large graphs: the order of their steps, their regions, and what can be done with their plans."""

from functools import partial

import numpy as np
import opt_einsum
import pytest

import fusec
from benchmarks.lattices import circuit, lattice
from fusec.codegen.targets import cuda_target
from fusec.driver import build, records
from fusec.ir.graph.evaluate import evaluate
from fusec.passes.partition import light_steps, regions
from fusec.passes.rewrite import ordered
from fusec.passes.rewrite.strategies import Strategy
from fusec.runtime.execute import compiled
from fusec.runtime.execute.given_plans import own_programs
from fusec.runtime.execute.trials import Trials
from fusec.runtime.options import Options
from tests.kits.random_graphs import random_case
from tests.kits.runtime_kit import assert_same, whole
from tests.passes.test_indexed import graph_of
from tests.runtime.test_slicing import Given

X, W = whole(8, 8) / 4, whole(8, 8, seed=1) / 4


def layers(count, x, w):
    for _ in range(count):
        x = np.tanh(x @ w)
    return x


def choices_of(plan):
    """On a GPU, two schedules may have the same source, and differ in their launches alone."""
    return [each.artifact.plan_choices for each, _ in own_programs(plan._launchers[0].routine)]


@pytest.fixture
def short_regions(monkeypatch):
    """Regions of two sums, which are quick to plan."""
    monkeypatch.setattr(regions, "_USUAL_LOAD", 2)
    monkeypatch.setattr(regions, "_MOST_LOAD", 2)


def test_an_unrolled_loop_fuses_at_any_length_and_is_planned_once(device, short_regions, monkeypatch):
    placed = device.put(X), device.put(W / 4)
    short = fusec.fuse(partial(layers, 24)).plan(*placed)
    monkeypatch.setattr(build, "make_artifact", lambda *_: pytest.fail("a region was planned again"))
    long = fusec.fuse(partial(layers, 336)).plan(*placed)
    assert len(short.kernels) == 12 and len(long.kernels) == 14 * len(short.kernels)
    np.testing.assert_allclose(device.get(long(*placed)), layers(336, X, W / 4), rtol=1e-9)


def test_the_temporaries_of_an_unrolled_loop_share_memory():
    def function(x, w):
        total = 0
        for k in range(12):
            h = np.tanh(x * (k + 1.5)) @ w
            total = total + (h[1:] * h[:-1]).sum(0)
        return total

    x = np.empty((100_000, 32))
    assert fusec.fuse(function).plan(x, np.empty((32, 32))).workspace_bytes < 3 * x.nbytes


def test_steps_are_ordered_for_least_memory():
    def function(x, ws):
        products = [x @ w for w in ws]
        return sum(each.max(0) for each in products)

    x, ws = whole(500, 8), [whole(8, 8, seed=seed) for seed in range(12)]
    plan = fusec.fuse(function, backend="library").plan(x, ws)
    assert plan.workspace_bytes < 2 * x.nbytes
    assert_same(plan(x, ws), function(x, ws))


def test_a_long_run_of_gates_takes_fewer_passes_than_gates(short_regions):
    def function(state, gate):
        for qubit in [1, 4] * 18:
            state = fusec.einsum(state, [*range(10)], gate, [10, qubit], [*range(qubit), 10, *range(qubit + 1, 10)])
        return state

    plan = fusec.fuse(function).plan(np.empty((*[2] * 9, 1 << 15), "f4"), np.empty((2, 2), "f4"))
    assert len(plan.kernels) == 18


def test_on_a_gpu_a_long_sum_with_a_small_result_is_no_light_step(monkeypatch):
    """Through tables, one block would take all its terms. It moves too little to be planned for that reason alone."""
    monkeypatch.setattr(light_steps, "_FEW_FORMS", 0)

    def function(large, wide, small):
        return np.tanh(large @ large), np.tanh(wide @ wide.T), np.tanh(small @ small)

    graph = ordered(graph_of(function, *map(np.empty, [(8000, 8000), (20, 300_000), (20, 20)])), Strategy())
    light = light_steps.light_products(graph, cuda_target("sm_90"))
    assert [graph.extents[op.summed[0].size] for op in graph.ops if op.out in light] == [20]


def test_wide_steps_get_layouts_in_which_their_indices_merge(device, short_regions, monkeypatch):
    monkeypatch.setitem(light_steps._WORTH_A_KERNEL_US, device.name, 1e-9)
    monkeypatch.setattr(light_steps, "_NEGLIGIBLE", 0.7)
    subscripts, operands = circuit(4, 8)
    plan = fusec.compile(subscripts, optimize="greedy").plan(*(placed := list(map(device.put, operands))))
    requests = [each.request for each, _ in own_programs(plan._launchers[0].routine)]
    before, after = (
        max(len(op.indices) for each in requests for op in getattr(each, graph).ops) for graph in ("traced", "graph")
    )
    assert before > 12 and after < before and "light steps" in plan.explain()
    wanted = opt_einsum.contract(subscripts, *[each.astype(complex) for each in operands])
    np.testing.assert_allclose(device.get(plan(*placed)), wanted, rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_are_exact_in_regions(seed, short_regions, monkeypatch):
    monkeypatch.setattr(compiled, "_is_short", lambda ops: False)
    monkeypatch.setattr("fusec.runtime.execute.regions.is_large", lambda graph: True)
    monkeypatch.setattr(regions, "_MOST_OPS", 2)
    graph, arguments = random_case(seed, steps=8, indexed=seed % 2)
    plan = fusec.Function(Given(graph), Options()).plan(*arguments)
    for got, wanted in zip(plan(*arguments), evaluate(graph, arguments), strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize(("count", "options"), [(12, {}), (1, {"min_slices": 3})], ids=["regions", "slices"])
def test_a_plan_of_parts_can_be_tuned_and_given(device, short_regions, monkeypatch, tmp_path, count, options):
    def later_is_faster(self, candidate, best_us=None):
        seen.extend([candidate] * (candidate not in seen))
        return 1000 * 0.9 ** seen.index(candidate)

    seen, placed = [], (device.put(x := whole(90, 8) / 4), device.put(W))
    monkeypatch.setattr(Trials, "microseconds", later_is_faster)
    function = fusec.fuse(partial(layers, count), backend="generated", **options)
    untuned = function.plan(*placed)
    with monkeypatch.context() as patch:
        patch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
        tuned = function.tune(*placed, population=2, generations=1, seconds=600, progress=False)
        assert tuned.tuning.microseconds < 1000 and function.plan(*placed).kernels == tuned.kernels
        assert choices_of(tuned) != choices_of(untuned)
    records.forget_records()
    given = function.with_options(schedule=tuned).plan(*placed)
    assert choices_of(given) == choices_of(tuned) and given.kernels == tuned.kernels
    np.testing.assert_allclose(device.get(given(*placed)), layers(count, x, W), atol=1e-12)
    with pytest.raises(ValueError, match="schedule= is a plan for"):
        function.with_options(schedule=tuned)(placed[0][0], placed[1])


@pytest.mark.parametrize("kind", ["tables", "slices"])
def test_numba_calls_a_plan_of_parts(kind):
    numba = pytest.importorskip("numba")
    subscripts, (first, *rest) = lattice(2, 7, bonds=[3]) if kind == "tables" else ("ij,jk->k", (whole(37, 8), W))
    function = fusec.fuse(lambda first: fusec.einsum(subscripts, first, *rest), min_slices=1 + 2 * (kind == "slices"))
    plan = function.plan(first)
    assert kind in plan.explain()
    np.testing.assert_allclose(numba.njit(lambda a: plan(a))(first), opt_einsum.contract(subscripts, first, *rest))
