"""A tensor that is read at permuted indices is computed by matching tiles, and has one value in all of them."""

import numpy as np
import pytest

import fusec
from fusec.ir.nest import Contract, Loop
from fusec.passes.tile import permutations, triangles
from tests.passes.test_running import FEW_LAUNCHES, compared, in_turns, outcome, statements_of


@pytest.fixture
def short_tiles(monkeypatch):
    """No axis is left whole, so that small arrays get twins."""
    monkeypatch.setattr(permutations.matched, "__defaults__", (1,))
    monkeypatch.setattr(triangles, "MOST_WHOLE", 1)


def pairs(b, c):
    return np.einsum("Pia,Pjb->iajb", b, c)


def pair_terms(g, gap, axes=(0, 3, 2, 1)):
    return g * (2 * g - g.transpose(axes)) / (9 + gap[:, :, None, None] - gap / 2)


def triples(b, gap):
    w = np.einsum("Pa,Pb,Pc->abc", b[:, 0, :7], b[:, 1, :7], b[:, 2, :7])
    return (w * (4 * w + w.transpose(1, 2, 0) - 2 * w.transpose(2, 1, 0)) * gap[0, :7]).sum()


# Each has its count of products, whether it is symmetric, and whether a window leaves a second triangle.
CASES = {
    "two spins": (lambda b, c, gap: pair_terms(pairs(b, c), gap).sum(), 2, True, False),
    "one spin": (lambda b, c, gap: pair_terms(pairs(b, b), gap).sum(), 2, True, True),
    "the short pair": (lambda b, c, gap: pair_terms(pairs(b, b), gap, (2, 1, 0, 3)).sum(), 2, True, True),
    "both pairs": (lambda b, c, gap: pair_terms(pairs(b, c), gap, (2, 3, 0, 1)).sum(), 2, True, False),
    "its own mirror image": (lambda b, c, gap: pair_terms(pairs(b, b), gap, (2, 3, 0, 1)).sum(), 1, True, False),
    "each pair's energy": (lambda b, c, gap: pair_terms(pairs(b, b), gap).sum((1, 3)), 2, True, False),
    "rows": (lambda b, c, gap: pair_terms(pairs(b, c), gap).max(3), 2, False, False),
    "no sum": (lambda b, c, gap: pair_terms(pairs(b, c), gap), 2, False, False),
    "a function between": (lambda b, c, gap: pair_terms(np.tanh(pairs(b, c)), gap).sum(), 2, True, False),
}


@in_turns(CASES)
def test_twins(name, launch, target, seed, short_tiles):
    function, products, is_symmetric, has_window = CASES[name]
    rng = np.random.default_rng(seed := seed + list(CASES).index(name))
    arrays = [rng.normal(size=shape) / 2 for shape in ((4, 3, 5), (4, 3, 5), (3, 5))]
    program = compared(function, arrays, launch, target, seed, largest_tile=2)
    found = statements_of(program)
    assert [each.in_order for each in found if isinstance(each, Contract)] == [True] * products
    assert len(program.kernels) == 1 + len(program.totals)
    assert is_symmetric or not program.kernels[0].nest.symmetry
    assert has_window == any(isinstance(each, Loop) and each.window for each in found)


@FEW_LAUNCHES
def test_cycles_of_three_indices(launch, target, seed, short_tiles):
    rng = np.random.default_rng(seed)
    program = compared(triples, [rng.normal(size=(5, 3, 9)), rng.normal(size=(3, 9))], launch, target, seed)
    assert "twin2" in str([each.target for each in statements_of(program) if isinstance(each, Contract)])


@FEW_LAUNCHES
def test_an_element_has_one_value_in_both_tiles(launch, target, seed, short_tiles):
    def antisymmetric(x, y, scale):
        return ((g := x @ y) - g.T) * scale

    rng = np.random.default_rng(seed)
    x, y, scale = (each.astype("f4") for each in (*map(rng.random, [(11, 270), (270, 11)]), np.full(11, 2)))
    (got,), program = outcome(antisymmetric, [x, y, scale], launch, target, seed, largest_tile=64)
    assert len(program.kernels) == 1 and np.array_equal(got, -got.T)
    np.testing.assert_allclose(got, antisymmetric(x, y, scale), atol=1e-3)


@FEW_LAUNCHES
@pytest.mark.parametrize("shape", [(5, 6, 6), (2, 131, 131)])
def test_a_stored_array_is_loaded_along_its_rows(shape, launch, target, seed):
    x = np.random.default_rng(seed).normal(size=shape) / 9
    program = compared(lambda x: (x * np.exp(x.transpose(0, 2, 1))).sum(), [x], launch, target, seed)
    assert not any(getattr(each, "summed", ()) and "x0[" in str(each.value) for each in statements_of(program))


def test_a_sum_that_has_no_fixed_order_is_stored(short_tiles):
    x = np.random.default_rng(0).normal(size=(5, 600, 7))
    function = fusec.fuse(lambda x: ((g := np.einsum("kal,lbk->ab", x, x.T**2)) * np.exp(g.T / 99)).sum())
    assert "is stored" in function.plan(x).explain()


def energy(b, gap):
    return pair_terms(pairs(b, b), gap).sum()


def test_a_large_energy_stores_nothing_and_takes_two_triangles():
    plan = fusec.fuse(energy, target="sm_90").plan(np.empty((800, 40, 400)), np.empty((40, 400)))
    (kernel, *_) = [each for each in plan._launchers[0].artifact.program.kernels if each.nest.symmetry]
    assert plan.workspace_bytes < 1 << 20 and "twin(" in plan.explain()
    assert any(isinstance(each, Loop) and each.window for each in statements_of(plan._launchers[0].artifact.program))
    assert kernel.nest.scheduler.triangle


def test_an_energy_on_a_device(device):
    rng = np.random.default_rng(0)
    b, gap = rng.normal(size=(12, 7, 301)), rng.random((7, 301))
    plan = fusec.fuse(energy).plan(device.put(b), device.put(gap))
    assert plan.workspace_bytes < 1 << 20
    np.testing.assert_allclose(device.get(plan(device.put(b), device.put(gap))), energy(b, gap), rtol=1e-11)
