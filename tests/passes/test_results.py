"""Kernels that store several results."""

import numpy as np
import pytest

import fusec
from fusec.ir.nest import Fold
from fusec.passes.rewrite import variances
from tests.kits.random_programs import on_cpu
from tests.passes.test_running import LAUNCHES, compared, log_sum_exp, outcome, softmax, statements_of, weights
from tests.passes.test_schedules import TARGETS

# Each takes a matrix with long rows, and two narrow ones that it can be multiplied by.
SEVERAL = {
    "elementwise": lambda x, a, b: (x + 1, x * x, x.T - 2),
    "one reads another": lambda x, a, b: ((y := np.tanh(x) * 3), y * x),
    "a gate": lambda x, a, b: (x @ a, x @ b),
    "a product and its epilogue": lambda x, a, b: ((y := x @ a), np.maximum(y, 0)),
    "a product and its rows' sums": lambda x, a, b: (x @ a, x.sum(1)),
    "a result between two products": lambda x, a, b: ((y := x @ a), y @ b[: a.shape[1]]),
    "two moments": lambda x, a, b: (x.sum(1), (x * x).sum(1)),
    "moments of all": lambda x, a, b: (x.sum(), (x * x).sum(), x.max()),
    "an extreme and its position": lambda x, a, b: (x.max(1), x.argmax(1)),
    "a softmax's statistics": lambda x, a, b: (x.max(1), weights(x).sum(1)),
    "attention and its normaliser": lambda x, a, b: (softmax(x) @ a, log_sum_exp(x)),
}


def operands(seed):
    rng = np.random.default_rng(seed)
    m, n, i, j = rng.integers((20, 72, 3, 3), (50, 110, 9, 9))
    return [rng.normal(size=shape) for shape in ((m, n), (n, i), (n, j))]


@LAUNCHES
@pytest.mark.parametrize("name", SEVERAL)
def test_one_kernel_stores_them_all(name, launch, target, seed):
    seed += list(SEVERAL).index(name)
    program = compared(SEVERAL[name], operands(seed), launch, target, seed, joining=1)
    (kernel,) = [each for each in program.kernels if each not in program.totals]
    assert set(kernel.results) >= set(program.facts.outputs)


@LAUNCHES
def test_sibling_sums_are_split_among_blocks_together(launch, target, seed):
    def moments(x, a, b):
        return x.sum(0), (x * x).sum(0), x.max(0)

    arrays = [each.T[:6].T.repeat(2, 0) for each in operands(0)[1:] * 2][:3]
    programs = [compared(moments, arrays, launch, target, 10 * seed + each, joining=1) for each in range(4)]
    split = [each for each in programs if each.totals]
    assert split and all(len(each.kernels) == 2 and len(each.totals[0].results) == 3 for each in split)
    assert any(isinstance(each, Fold) and len(each.steps) == 3 for each in statements_of(split[0]))


@pytest.mark.parametrize("target", ["sm_90", "avx2"])
@pytest.mark.parametrize("name", [name for name in SEVERAL if name != "elementwise"])
def test_the_planner_reads_a_large_operand_once(name, target):
    x, a, b = (np.empty(shape, "f4") for shape in [(1 << 19, 256), (256, 8), (256, 4)])
    program = fusec.fuse(SEVERAL[name], target=target).plan(x, a, b)._launchers[0].artifact.program
    assert sum(any(tensor.name == "x0" for tensor in step.tensors) for step in program.steps) == 1


def test_a_step_between_two_results_joins_them_or_keeps_them_apart():
    def function(x):
        total = x.sum(1)
        return total, (x * np.cumsum(total)[:, None]).sum(1)

    x = np.random.default_rng(0).normal(size=(3000, 2000))
    assert all(map(np.allclose, fusec.fuse(function, jit="wait")(x), function(x)))


def test_joint_results_are_explained_given_as_a_schedule_and_tuned():
    @fusec.fuse
    def moments(x):
        first, second = x.sum(1), (x * x).sum(1)
        return first, second

    x = np.random.default_rng(0).normal(size=(4000, 4000))
    plan = moments.plan(x)
    assert len(plan.kernels) == 1 and "computes first and second" in plan.explain()
    assert len(fusec.fuse(moments.__wrapped__, schedule=plan).plan(x[:3000]).kernels) == 1
    for each in (plan, moments.tune(x, seconds=1), moments.plan(x)):
        assert all(map(np.allclose, each(x), moments.__wrapped__(x)))


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setattr(variances, "_LONGEST_CACHED_ROW", 0)
    monkeypatch.setattr(variances, "_MOST_CACHED_BYTES", 0)


@pytest.mark.usefixtures("no_cache")
@LAUNCHES
@pytest.mark.parametrize("axis", [None, 0, (0, 2)])
def test_a_variance_shares_the_pass_of_its_mean(axis, launch, target, seed):
    x = np.random.default_rng(seed).normal(5, 2, size=(70, 3, 5))
    program = compared(lambda x: ((2 * x).mean(axis), (2 * x).std(axis)), [x], launch, target, seed)
    assert sum(bool(op.summed) for op in program.facts.ops) == 4


@pytest.mark.usefixtures("no_cache")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_variance_in_one_pass_keeps_its_digits_and_its_special_values():
    x = np.random.default_rng(0).normal(size=(12, 4000)).astype("f4")
    x[0] += 1e5
    x[1, :500] += 1e4
    x[2], x[3], x[4] = np.arange(4000), 0.1, 1
    x[5] *= 1e25
    x[6, 0], x[7, -1], x[8, 0], x[9, -1], x[10, 0] = np.inf, np.inf, np.nan, -np.inf, 1e7
    (got,), program = outcome(lambda x: x.var(1), [x], on_cpu, TARGETS["avx2"], 0)
    assert sum(bool(op.summed) for op in program.facts.ops) == 4
    exact = x.astype("f8").var(1).astype("f4")
    np.testing.assert_allclose(got[1:], exact[1:], rtol=1e-5, atol=1e-11)
    assert got[0] == pytest.approx(exact[0], rel=1e-2) and got[4] == 0 and not (got < 0).any()


@pytest.mark.parametrize("target", ["sm_90", "avx2"])
def test_a_large_variance_reads_its_data_little_more_than_once(target):
    plan = fusec.fuse(lambda x: (x.mean(0), x.var(0)), target=target).plan(np.empty((1 << 20, 64), "f4"))
    folds = [each for each in statements_of(plan._launchers[0].artifact.program) if isinstance(each, Fold)]
    assert max(len(each.steps) for each in folds) == 3
