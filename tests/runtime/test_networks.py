"""Networks of many tensors: their paths, their shared kernels, and ncon."""

import gc

import cotengra
import numpy as np
import opt_einsum
import pytest

import fusec
from benchmarks.lattices import lattice
from fusec.runtime.dispatch.calls import Call
from tests.conftest import Cuda
from tests.kits.runtime_kit import assert_same, whole


def sources(plan):
    return {kernel.source for kernel in plan.kernels}


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_two_hundred_tensors_share_a_few_kernels(device, dtype):
    subscripts, operands = lattice(5, 40, dtype=dtype)
    plan = fusec.compile(subscripts).plan(*(placed := list(map(device.put, operands))))
    assert len(plan.kernels) >= 199 and len(sources(plan)) <= 8
    assert "through tables of offsets" in plan.explain()
    wanted = opt_einsum.contract(subscripts, *[each.astype(complex) for each in operands])
    np.testing.assert_allclose(device.get(plan(*placed)), wanted, rtol=1e-11 if dtype == "float64" else 1e-3)


def test_small_steps_take_any_view_and_any_pattern(device):
    """A ring with a diagonal, an index on three tensors, a broadcast axis and an index that only one has."""
    ring = [[at, (at + 1) % 20] for at in range(20)]
    ring[3], ring[5], ring[9], ring[12], ring[15] = [3, 4, 3], [5, 6, 30], [9, 30, 10], [30, 12, 13], [15, 31, 16]
    views = [lambda a: a, lambda a: a[::-1].copy()[::-1], np.asfortranarray, lambda a: np.repeat(a, 2, 0)[::2]]
    operands = [views[at % 4](whole(*[3] * len(term), dtype=np.int64, seed=at)) for at, term in enumerate(ring)]
    operands[7] = np.broadcast_to(operands[7][0], (3, 3))
    operands[8] = operands[8].astype(np.int8)
    got = fusec.einsum(*[each for pair in zip(map(device.put, operands), ring) for each in pair], [0, 30])
    assert_same(device.get(got), opt_einsum.contract(*[each for pair in zip(operands, ring) for each in pair], [0, 30]))


@pytest.mark.parametrize(("length", "columns"), [(3000, 3), (40, 70)])
def test_long_sums_and_wide_steps_go_through_tables_too(device, length, columns):
    chain = [whole(columns, length), whole(length, columns, seed=1), *[np.eye(columns)[::-1]] * 34]
    network = [[-1, 1], *([at, at + 1] for at in range(1, 35)), [35, -2]]
    got = fusec.ncon(list(map(device.put, chain)), network, order=range(1, 36))
    assert_same(device.get(got), chain[0] @ chain[1])


def test_heavy_steps_of_one_form_share_a_kernel_of_their_own():
    @fusec.fuse(target="sm_90")
    def power(state, matrices):
        for matrix in matrices:
            state = np.tanh(fusec.einsum("ij,jk->ik", state, matrix))
        return state

    plan = power.plan(np.empty((8192, 512)), [np.empty((512, 512)) for _ in range(40)])
    assert len(plan.kernels) == 40 and len(sources(plan)) <= 3 and "tables" not in plan.explain()
    assert plan.workspace_bytes == 2 * 8192 * 512 * 8


def test_alpha_beta_and_gradients_of_a_network():
    subscripts, operands = lattice(3, 6)
    wanted = opt_einsum.contract(subscripts, *operands)
    out = np.ones(wanted.shape[::-1]).T
    np.testing.assert_allclose(fusec.einsum(subscripts, *operands, alpha=2.5, beta=3, out=out), 2.5 * wanted + 3)
    gradients = fusec.vjp(fusec.compile(subscripts))(*operands, np.ones_like(wanted))
    np.testing.assert_allclose([np.vdot(*pair) for pair in zip(gradients, operands)], wanted.sum())


def test_a_path_of_opt_einsum_is_followed():
    subscripts, operands = lattice(2, 3)
    path, found = opt_einsum.contract_path(subscripts, *operands, optimize=[(0, 5), *[(0, 1)] * 4])
    plans = [
        fusec.compile(subscripts, optimize=each, backend="library").plan(*operands) for each in (path, found, None)
    ]
    assert plans[0].flops == plans[1].flops > plans[2].flops


def test_an_optimizer_is_asked_once():
    def optimizer(*network):
        asked.append(network)
        return opt_einsum.paths.greedy(*network)

    subscripts, operands, asked = *lattice(3, 6), []
    got = fusec.einsum(subscripts, *operands, optimize=optimizer, min_slices=2)
    np.testing.assert_allclose(got, opt_einsum.contract(subscripts, *operands))
    assert len(asked) == 1


@pytest.mark.filterwarnings("ignore")
def test_cotengra_gives_trees_slices_and_searches():
    subscripts, operands = lattice(3, 6)
    wanted = opt_einsum.contract(subscripts, *operands)
    tree = cotengra.einsum_tree(subscripts, *[each.shape for each in operands], optimize="greedy")
    tree.slice_(target_slices=6, seed=0)
    plan = fusec.compile(subscripts, optimize=tree).plan(*operands)
    assert plan.slices == tree.nslices >= 6
    np.testing.assert_allclose(plan(*operands), wanted)
    search = cotengra.HyperOptimizer(methods=["greedy"], max_repeats=2, parallel=False, optlib="random")
    np.testing.assert_allclose(fusec.einsum(subscripts, *operands, optimize=search), wanted)


A, B, C = whole(3, 4, dtype=complex), whole(4, 5, 6, dtype=complex), whole(5, 7, 7)
NETWORK = [[-2, 1], [1, 2, -1], [2, 3, 3]]


def test_ncon(device):
    tensors, wanted = list(map(device.put, (A, B, C))), np.einsum("bi,ija,jkk->ab", A, B.conj(), C)
    assert_same(device.get(fusec.ncon(tensors, NETWORK, conj=[False, True, True])), wanted)
    assert_same(device.get(fusec.ncon(tensors, NETWORK, [0, 1, 0], order=[3, 2, 1], output=[-2, -1])), wanted.T)
    assert_same(device.get(fusec.ncon(tensors[:1], [[-2, -1]])), A.T)


def test_ncon_inside_a_fused_function():
    function = fusec.fuse(lambda a, b, c: 2 * fusec.ncon([a, b, c], NETWORK, conj=[True, False, False]))
    assert_same(function(A, B, C), 2 * np.einsum("bi,ija,jkk->ab", A.conj(), B, C))


@pytest.mark.parametrize(
    ("network", "keywords", "message"),
    [
        ([[-2, 1], [1, 2, -1], [2, 3, 4]], {}, "label 3 is on 1 of the axes"),
        ([[-1, 1], [1, 2, -1], [2, 3, 3]], {}, "label -1 is on 2 of the axes"),
        ([[0, 1], [1, 2, -1], [2, 3, 3]], {}, "0 is no label"),
        ([[-2, 2], [1, 2, -1], [1, 3, 3]], {}, "index 2 is 4 in operand 0 but 5 in operand 1"),
        (NETWORK[:2], {}, "label 2 is on 1"),
        (["ab", [1], [1]], {}, "tensor 0 must be a sequence of integers"),
        (NETWORK, {"conj": [True]}, "each of the 3 tensors"),
        (NETWORK, {"order": [1, 2]}, r"each of the labels \[1, 2, 3\] once"),
        (NETWORK, {"output": [-1]}, "output must have each"),
        (NETWORK, {"order": [1, 2, 3], "optimize": "greedy"}, "use one of them"),
    ],
)
def test_ncon_names_the_mistake(network, keywords, message):
    with pytest.raises(fusec.FusecError, match=message):
        fusec.ncon([A, B, C], network, **keywords)


@pytest.mark.gpu
def test_a_captured_network_keeps_its_tables_after_its_call_is_forgotten():
    cupy = (card := Cuda()).cupy
    subscripts, operands = lattice(4, 6)
    placed, function, pool = list(map(card.put, operands)), fusec.compile(subscripts), cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        assert "through tables of offsets" in function.plan(*placed).explain()
        function(*placed)
        stream.begin_capture()
        result = function(*placed)
        graph = stream.end_capture()
    for cache in (function._dispatcher.calls, function._dispatcher.shortcuts, Call._recent_launchers):
        cache.clear()
    gc.collect()
    others = lattice(3, 8)
    fusec.einsum(others[0], *map(card.put, others[1]))  # its tables would take the place of freed ones
    graph.launch(stream)
    np.testing.assert_allclose(card.get(result), opt_einsum.contract(subscripts, *operands), rtol=1e-11)
