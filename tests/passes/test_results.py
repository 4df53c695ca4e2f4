"""Kernels that store several results."""

import numpy as np
import pytest

import fusec
from fusec.ir.nest import Fold
from tests.passes.test_running import LAUNCHES, compared, log_sum_exp, softmax, statements_of, weights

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
