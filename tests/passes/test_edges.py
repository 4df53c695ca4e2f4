"""The quicker forms that a GPU gives to most tiles: without masks, with short exponentials, in another order."""

import numpy as np
import pytest

import fusec
from fusec.ir.lanes import Edge, statements
from fusec.ir.lanes.printer import show
from tests.kits.random_programs import emulated, on_gpu
from tests.passes.test_running import compared, operands, outcome, softmax
from tests.passes.test_schedules import TARGETS, runs

RUNS = pytest.mark.parametrize(
    ("launch", "target", "seed"), runs(emulated, {"sm_90": 2}) + runs(on_gpu, {"sm_90": 4}, pytest.mark.gpu)
)
MASKS = {
    "causal": lambda i, j: j > i,
    "band": lambda i, j: ~((i - j < 40) & (j <= i + 3)),
    "either": lambda i, j: (j + 30 < i) | (j >= 90 - i),
    "wrapping": lambda i, j: j + (2**63 - 50) < i,
}


@pytest.mark.parametrize("name", MASKS)
@RUNS
def test_tiles_clear_of_a_mask_do_without_it(name, launch, target, seed):
    def masked(q, k, v):
        return np.where(MASKS[name](np.arange(len(q))[:, None], np.arange(len(k))), 0.5, q @ k.T) @ v

    program = compared(masked, operands(seed), launch, target, seed)
    assert any(isinstance(each, Edge) and each.clear for each in statements(program.kernels[0].kernel.body))


def scores(q, k):
    return q.astype("f4") @ k.astype("f4").T


@RUNS
def test_a_short_exponential_keeps_special_values_and_subnormal_numbers(launch, target, seed):
    def total(q, k):
        return np.exp(scores(q, k)).sum(1)

    q, k = np.zeros((70, 16), "f2"), np.ones((24, 16), "f2")
    q[:, 0] = [-np.inf, np.inf, np.nan, 0, 89, -95, *np.linspace(-80, 80, 64)]
    (got,), program = outcome(total, [q, k], launch, target, seed, atom="m16n8k16_f16")
    assert "quick_exp(" in show(program.kernels[0].kernel)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, total(q, k), rtol=1e-5, atol=1e-43)


@pytest.mark.parametrize(
    ("function", "is_short"),
    [
        (lambda q, k: (np.exp(scores(q, k)) * 3).sum(1), True),
        (lambda q, k: (np.exp(scores(q, k)) - 1).sum(1), False),
        (lambda q, k: np.exp(scores(q, k)).max(1), False),
        (lambda q, k: np.exp(scores(q, k)), False),
        (lambda q, k: np.exp(scores(q + np.float32(0.1), k)).sum(1), False),
    ],
)
def test_only_a_factor_of_terms_that_comes_from_halves_is_short(function, is_short):
    pytest.importorskip("cuda.bindings")
    plan = fusec.fuse(function, target="sm_80").plan(*np.empty((2, 256, 32), "f2"))
    assert any("quick_exp(" in kernel.source for kernel in plan.kernels) == is_short


def test_the_longest_blocks_under_a_causal_mask_start_first():
    def attention(q, k, v):
        return softmax(np.where(np.arange(200) > np.arange(200)[:, None], -np.inf, q @ k.T)) @ v

    def first_block(kernel, blocks, arguments):
        emulated(kernel, 1, arguments)

    arrays = [*np.random.default_rng(0).normal(size=(3, 200, 4))]
    outcomes = (outcome(attention, arrays, first_block, TARGETS["sm_90"], seed, persistent=None) for seed in range(9))
    got = next(got for (got,), program in outcomes if len(program.kernels) == 1)
    is_done = np.isclose(got, attention(*arrays)).any(-1)
    assert is_done[-1] and not is_done[0]
