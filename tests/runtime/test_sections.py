"""Sections: under a memory limit, only the steps around a large temporary are sliced."""

import re

import numpy as np
import opt_einsum
import pytest

import fusec
from benchmarks.lattices import lattice
from fusec.runtime.execute.launches import leaves_of
from tests.kits.runtime_kit import assert_same, whole


def pair_energy(b, occupied, virtual):
    g, gap = np.einsum("iaL,jbL->iajb", b, b), occupied[:, None] - virtual
    t = g / (gap[:, :, None, None] + gap)
    return 2 * np.einsum("iajb,iajb", t, g) - np.einsum("iajb,ibja", t, g)


def test_a_tensor_that_is_also_read_transposed_is_computed_pair_by_pair(device):
    operands = whole(6, 40, 5), np.arange(6.0), 10 + np.arange(40.0)
    function, placed = fusec.fuse(pair_energy, backend="library"), list(map(device.put, operands))
    plan = function.with_options(memory_limit="100 kB").plan(*placed)
    assert plan.workspace_bytes <= 100_000 and plan.flops <= 1.1 * function.plan(*placed).flops
    np.testing.assert_allclose(device.get(plan(*placed)), pair_energy(*operands))


def two_ladders(total, x, y):
    """No index of one large term is the other's, and the step between them takes its values in pairs."""
    first = np.einsum("ab,bc->ac", abs(x @ x.T), x)
    mixed = first.T @ first
    return total + np.einsum("ab,bc->ac", abs(y @ y.T), y @ mixed)


LADDERS = whole(90, 4), whole(120, 4), whole(90, 4, seed=1)


def test_each_large_term_has_its_own_loop_and_costs_no_more_arithmetic(device):
    function, placed = fusec.fuse(two_ladders, backend="library"), list(map(device.put, map(np.copy, LADDERS)))
    plan = function.with_options(memory_limit=40_000).plan(*placed, out=placed[0])
    assert plan.workspace_bytes <= 40_000 and plan.flops <= 1.1 * function.plan(*placed).flops
    assert len(re.findall(r"^\d+ slices: index", plan.explain(), re.MULTILINE)) == 2
    plan(*placed, out=placed[0])
    assert_same(device.get(placed[0]), two_ladders(*LADDERS))


def test_the_least_limit_that_is_named_is_true_of_all_divisions():
    function = fusec.fuse(two_ladders, backend="library")
    with pytest.raises(ValueError, match="the least that works") as refusal:
        function.with_options(memory_limit=0).plan(*LADDERS)
    least = int(re.search(r"works is (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match=f"works is {least} bytes"):
        function.with_options(memory_limit=least - 1).plan(*LADDERS)
    plan = function.with_options(memory_limit=least).plan(*LADDERS)
    assert plan.workspace_bytes <= least < 10_000
    assert_same(plan(*LADDERS), two_ladders(*LADDERS))


def test_the_ranges_of_a_chain_with_two_loops_add_up(device):
    """The path keeps two large intermediates, between which a small one passes."""
    shapes = [(64, 2), (2, 64), (64, 64, 2), (2, 80, 80), (80, 80)]
    operands = [whole(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    subscripts, placed = "ab,bc,acd,def,fe->", list(map(device.put, operands))
    function = fusec.compile(subscripts, optimize=[(0, 1), (0, 3), (0, 2), (0, 1)], backend="library")
    plan = function.with_options(memory_limit=12_000).plan(*placed)
    parts = [device.get(plan.run_slices(each, *placed)) for each in (range(1), range(1, plan.slices))]
    assert "section 2" in plan.explain() and all(parts) and sum(parts) == opt_einsum.contract(subscripts, *operands)


def test_slices_that_cost_much_get_a_path_of_their_own():
    subscripts, operands = lattice(4, 10, bonds=[4])
    plan = fusec.compile(subscripts, memory_limit=150_000).plan(*operands)
    greedy = opt_einsum.contract_path(subscripts, *operands, optimize="greedy")[1]
    assert plan.slices > 1 and plan.workspace_bytes <= 150_000 and plan.flops < greedy.opt_cost
    np.testing.assert_allclose(plan(*operands), opt_einsum.contract(subscripts, *operands))


def rescaled(a, b):
    v = np.tanh(a @ b)
    return v * np.cos(v.sum()), ((v - v.mean()) * v).sum(1) / (v - v.mean() > 0).sum()


def test_a_temporary_that_is_needed_after_its_own_sum_is_computed_again(device):
    operands = whole(96, 5) / 4, whole(5, 80) / 4
    function, placed = fusec.fuse(rescaled, backend="library"), list(map(device.put, operands))
    plan = function.with_options(memory_limit=20_000).plan(*placed)
    assert plan.workspace_bytes <= 20_000 and plan.flops <= 2 * function.plan(*placed).flops
    for got, wanted in zip(plan(*placed), rescaled(*operands), strict=True):
        np.testing.assert_allclose(device.get(got), wanted, atol=1e-12)


def test_a_sum_that_is_computed_again_has_the_same_kernel():
    def function(a, b):
        v = a @ b
        return v * np.cos(v.sum())

    plan = fusec.fuse(function, memory_limit=20_000, backend="generated").plan(whole(96, 50), whole(50, 80))
    products = [
        each for each, _ in leaves_of(plan._launchers[0].routine) if len(each.request.traced.ops[0].indices) == 3
    ]
    assert len(products) == 2 and products[0].artifact is products[1].artifact
