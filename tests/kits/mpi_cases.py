"""What test_mpi.py runs on each rank. A failed assertion aborts them all."""

import re
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import opt_einsum
import pytest
from mpi4py import MPI

import fusec
from benchmarks.lattices import lattice
from fusec.runtime.arrays import NUMPY
from fusec.runtime.devices import cuda_driver
from fusec.runtime.mpi.ranks import Ranks
from fusec.support import limits
from tests.conftest import Cpu, Cuda
from tests.kits.runtime_kit import assert_same, whole

COMM = MPI.COMM_WORLD
RANK, LAST = COMM.rank, COMM.size - 1
POTENTIAL, DENSITY = "g,ig,jg->ij", "ig,ij,jg->g"
AO, DM, W = whole(6, 41), whole(6, 6), whole(41)


def all_ranks_share_one_plan(device):
    a = whole(30, 30)
    # Only one rank has the same array twice, and the ranks' arrays lie differently.
    placed = [device.put(a)] * 3 if RANK == 0 else [device.put(np.asfortranarray(a)) for _ in range(3)]
    plan = fusec.compile("ij,jk,kl->il", comm=COMM).plan(*placed)
    assert plan.slices >= COMM.size and len(set(COMM.allgather(plan.slices))) == 1
    assert_same(device.get(plan(*placed)), a @ a @ a)
    parts = [device.get(plan.run_slices(each, *placed)) for each in (range(1), range(1, plan.slices)) if each]
    assert_same(sum(parts), a @ a @ a)
    out = device.put(np.ones((30, 60))[:, ::2] if RANK else np.ones((30, 30)))
    fusec.einsum("ij,jk,kl->il", *placed, out=out, beta=2, comm=COMM)
    assert_same(device.get(out), a @ a @ a + 2)


def any_dtype_and_too_few_slices(device):
    for dtype in ("float16", "bool", "complex64"):
        a = whole(5, 2, dtype=dtype)
        assert_same(device.get(fusec.einsum("ij->ji", device.put(a), comm=COMM)), a.T)
    assert_same(device.get(fusec.einsum("i->", device.put(W[:2]), comm=COMM)), W[:2].sum())
    assert_same(device.get(fusec.einsum("i->", device.put(W[:1]), comm=COMM)), W[0])


def ranks_that_find_different_paths_take_one(device):
    subscripts, operands = lattice(3, 6)
    optimize = "greedy" if RANK else [(0, 1), *((0, last) for last in range(16, 0, -1))]
    got = fusec.einsum(subscripts, *map(device.put, operands), comm=COMM, optimize=optimize, min_slices=4)
    np.testing.assert_allclose(device.get(got), opt_einsum.contract(subscripts, *operands))


def shards_of_any_length(device):
    for ends in ([0, 20, 33, 35], [0, 0, 40, 40], [0, 40, 41, 41]):
        own = slice(*[*ends[: COMM.size], 41][RANK : RANK + 2])
        ao, dm, w = map(device.put, (AO[:, own], DM, W[own]))
        assert_same(device.get(fusec.einsum(POTENTIAL, w, ao, ao, comm=COMM, sharded="g")), AO * W @ AO.T)
        assert_same(device.get(fusec.einsum(DENSITY, ao, dm, ao, comm=COMM, sharded="g")), (DM.T @ AO * AO).sum(0)[own])


def sharded_functions_programs_and_gradients(device):
    def rescaled(einsum, ao, w):
        weights = w * w / einsum("g,g->", w, w)
        return einsum(POTENTIAL, weights, ao, ao), weights

    own = slice(RANK * 41 // COMM.size, (RANK + 1) * 41 // COMM.size)
    ao, dm, w = map(device.put, (AO[:, own], DM, W[own]))
    function = fusec.fuse(lambda ao, w: rescaled(fusec.einsum, ao, w), comm=COMM, sharded="g", min_slices=2)
    function = function.with_options(optimize=[(0, 1), (0, 1)])  # for a product that waits for a sum
    (matrix, weights), wanted = map(device.get, function(ao, w)), rescaled(np.einsum, AO, W)
    np.testing.assert_allclose(matrix, wanted[0], atol=1e-14)
    np.testing.assert_allclose(weights, wanted[1][own])
    assert_same(device.get(fusec.compile("S(i) +=! A(i, g)", comm=COMM, sharded="g")(ao)), AO.sum(1))
    gradient = fusec.vjp(fusec.compile(DENSITY, comm=COMM, sharded="g"), wrt=1)(ao, dm, ao, w)
    assert_same(device.get(gradient), AO * W @ AO.T)
    bins = np.arange(41) % 6
    scatter = fusec.compile(
        "def f(float64(N,G) A, B) -> (float64(N) S) { S(B(g)) +=! A(0, g) }", comm=COMM, sharded="g"
    )
    assert_same(device.get(scatter(ao, device.put(bins[own]))), np.bincount(bins, AO[0]))
    for text, reason in [("S(i) max=! A(i, g)", "a maximum is taken"), ("S(g, h) +=! A(i, g) * A(i, h)", "in pairs")]:
        with pytest.raises(ValueError, match=reason):
            fusec.compile(text, comm=COMM, sharded="g")(ao)
    with pytest.raises(ValueError, match="no index of this chain"):
        fusec.einsum("ig->i", ao, comm=COMM, sharded="x")


def standardised(ao, w):
    x = np.einsum("ig->gi", ao).T * w
    return (x - x.mean(1, keepdims=True)) / x.std(1, ddof=1, keepdims=True) + np.ones_like(w).sum()


def shifted_mean(ao, bias):
    return np.einsum("ig->ig", ao + bias[:, None]).mean()


def counts_and_gradients_span_the_shards(device):
    """Equal shards, and those of lengths 0 and 1."""
    for ends in (range(0, 36, 36 // COMM.size), [0, 1, 1, 20]):
        own = slice(*[*ends[: COMM.size], 36][RANK : RANK + 2])
        ao, w, bias = map(device.put, (AO[:, own], W[own], DM[0]))
        got = fusec.fuse(standardised, comm=COMM, sharded="g")(ao, w)
        np.testing.assert_allclose(device.get(got), standardised(AO[:, :36], W[:36])[:, own])
        for_ao, for_bias = fusec.vjp(fusec.fuse(shifted_mean, comm=COMM, sharded="g"))(ao, bias, 216.0)
        assert_same(device.get(for_ao), np.ones(ao.shape))
        assert_same(device.get(for_bias), np.full(6, 36.0))
    inner = fusec.compile("ig->i", comm=COMM, sharded="g")
    with pytest.raises(ValueError, match="needs the same comm and sharded"):
        fusec.fuse(lambda ao: inner(ao) + 1)(ao)


def large_graphs_and_sections_on_uneven_shards(device):
    """Only the long shard needs slices, and one is empty."""

    def layers(ao, dm):
        for _ in range(12):
            ao = np.tanh(np.einsum("ij,jg->ig", dm, ao))
        return np.einsum("ig,jg->ij", ao, ao)

    own, ao = slice(*[*[0, 380, 380, 381][: COMM.size], 400][RANK : RANK + 2]), whole(6, 400)
    function = fusec.fuse(layers, comm=COMM, sharded="g", backend="library", memory_limit=20_000)
    plan = function.plan(*(placed := (device.put(ao[:, own]), device.put(DM / 8))))
    assert plan.workspace_bytes <= 20_000 and (plan.slices > 1) == (RANK == 0)
    np.testing.assert_allclose(device.get(plan(*placed)), layers(ao, DM / 8), atol=1e-10)


def the_least_limit_serves_all_rounds(device):
    def chain(ao, dm):
        return np.tanh(np.einsum(POTENTIAL, ao.sum(0), ao, ao).sum() * dm @ dm) @ dm

    function = fusec.fuse(chain, comm=COMM, sharded="g", backend="library")
    operands = device.put(AO), device.put(whole(40, 40))
    with pytest.raises(ValueError, match="the least that works") as refusal:
        function.with_options(memory_limit=0).plan(*operands)
    least = int(re.search(r"works is (\d+)", str(refusal.value))[1])
    assert function.with_options(memory_limit=least).plan(*operands).workspace_bytes <= least


def ranks_that_are_out_of_step_raise(device):
    ao, w, function = device.put(AO), device.put(W), fusec.compile(POTENTIAL, comm=COMM)
    plan = function.plan(w, ao, ao)
    others = [function.plan, partial(plan.run_slices, range(1))]
    others += [function.with_options(min_slices=7), function.with_options(sharded="g")]
    for other in others * bool(LAST):
        with pytest.raises(ValueError, match="different calls"):
            (other if RANK == LAST else function)(w, ao, ao)
    with pytest.raises(TypeError, match="must be a string"):
        fusec.contract(None if RANK == LAST else "ig,g->i", ao, w, comm=COMM)
    if RANK == LAST:
        function._dispatcher.calls.clear()
    assert_same(device.get(function(w, ao, ao)), AO * W @ AO.T)


def a_mistake_on_one_rank_raises_on_all(device):
    ao, dm, w = map(device.put, (AO, DM, W))
    right = [POTENTIAL, w, ao, ao], {}
    mistakes = [
        (([POTENTIAL, w[1:], ao, ao], {}), ValueError, "index g is 40"),
        ((["g,ig,jg-ij", w, ao, ao], {}), ValueError, "column 8"),
        (([POTENTIAL, w, ao, {}], {}), TypeError, "not dict"),
        ((right[0], {"memory_limit": "lots"}), ValueError, "memory_limit"),
    ]
    mismatches = [
        (([POTENTIAL, w, ao[1:], ao], {}), ValueError, rf"rank {LAST} has operand 1 of float64 and shape \(5, "),
        ((["g,ig,jg->ji", w, ao, ao], {}), ValueError, "different calls"),
    ]
    for sharded in (None, "g"):
        fusec.einsum(*right[0], comm=COMM, sharded=sharded)
        for wrong, kind, message in mistakes + mismatches * bool(LAST):
            arguments, options = wrong if RANK == LAST else right
            with pytest.raises(kind, match=message) as raised:
                fusec.einsum(*arguments, comm=COMM, sharded=sharded, **options)
            assert isinstance(raised.value, fusec.FusecError)
    # This one comes after all have bound the call.
    function, small = fusec.compile("ij->i", comm=COMM), device.put(DM.astype(np.int8))
    with pytest.raises(ValueError, match="does not fit"):
        function(small, alpha=1 << 70 if RANK == LAST else 3)
    assert_same(device.get(function(dm)), DM.sum(1))


def a_subscript_out_of_range_on_one_rank_raises_on_all(device):
    table, good = whole(4, 3), np.array([3, 0, 1])
    bad, text = good + (RANK == LAST), "Y(d) +=! T(I(g), d) * T(I(g), d)"
    for options, copies in [({}, 1), ({"sharded": "g"}, COMM.size)]:
        function = fusec.compile(text, comm=COMM, **options)
        with pytest.raises(IndexError, match="out of range"):
            function(device.put(table), device.put(bad))
        assert_same(device.get(function(device.put(table), device.put(good))), copies * (table[good] ** 2).sum(0))
    with pytest.raises(IndexError, match="out of range"):  # the other shards are empty
        function(device.put(table), device.put(bad[: 3 * (RANK == LAST)]))


def raises_on_all(call):
    """One rank alone has nobody to differ from."""
    if LAST:
        with pytest.raises(fusec.FusecError, match=r"the same on all ranks|different calls"):
            call()


def numbers_that_differ_raise(device):
    ao, own = device.put(AO), 3.0 if RANK == LAST else 2.0
    for sharded, times in ((None, 1), ("g", COMM.size)):
        function, out = fusec.compile("ig->i", comm=COMM, sharded=sharded), device.put(np.ones(6))
        plan = function.plan(ao, alpha=2.0)
        for call in (function, function, plan):
            raises_on_all(partial(call, ao, alpha=own))
            assert_same(device.get(call(ao, alpha=2.0)), 2 * times * AO.sum(1))
        raises_on_all(partial(plan, ao, alpha=own - 2))
        raises_on_all(partial(function, ao, beta=own, out=out))
        assert_same(device.get(out), np.ones(6))
        assert np.isnan(device.get(function(ao, alpha=-np.nan if RANK else np.nan))).all()
        raises_on_all(partial(fusec.einsum, "ig,->i", ao, device.put(np.array(own)), comm=COMM, sharded=sharded))
    plan = fusec.compile("ig->i", comm=COMM, min_slices=4).plan(ao, alpha=2.0)
    raises_on_all(partial(plan.run_slices, range(plan.slices), ao, alpha=own))
    # Each rank adds the total to its own old value.
    total = device.put(np.array(own))
    fusec.einsum("ig->", ao, beta=2, out=total, comm=COMM)
    assert device.get(total) == AO.sum() + 2 * own
    out = device.put(np.full(AO.shape, own))
    fusec.einsum("ig->ig", ao, beta=2, out=out, comm=COMM)
    assert_same(device.get(out), AO + 2 * own)


def numbers_in_functions_that_differ_raise(device):
    w, own, settings = device.put(W), 3 if RANK == LAST else 2, SimpleNamespace(scale=2.0)

    def total(w):
        return np.einsum("g->", w)

    captured = fusec.fuse(lambda w: total(w) * settings.scale, comm=COMM, sharded="g")
    for _ in range(2):
        assert device.get(captured(w)) == 2 * COMM.size * W.sum()
    settings.scale = float(own)
    raises_on_all(partial(captured, w))
    functions = [
        lambda w, n: total(w * n),
        lambda w, n: total(w) * (5 if n == 2 else 7),
        lambda w, n: total(w) + np.ones(int(n)).sum(),
        lambda w, n: total(w) * np.cos(np.arange(200) * int(n)),
    ]
    for function in functions:
        raises_on_all(partial(fusec.fuse(function, comm=COMM, sharded="g"), w, own))
    # The length of a shard may differ, as long as it is only a shape.
    shaped = fusec.fuse(lambda w, n: total(w.reshape(n)), comm=COMM, sharded="g")
    assert device.get(shaped(device.put(W[: 5 + RANK]), 5 + RANK)) == sum(W[: 5 + n].sum() for n in range(COMM.size))


def an_interrupt_on_one_rank_raises_on_all(device):
    """It comes while the last rank waits for the others, and so is raised between a vote and the exchange after it."""
    function, ao = fusec.compile("ig->i", comm=COMM, sharded="g"), device.put(AO)
    function(ao)
    if LAST:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        COMM.Barrier()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2) if RANK == LAST else time.sleep(1)
            function(ao)
    assert_same(device.get(function(ao)), COMM.size * AO.sum(1))


def ranks_divide_only_what_they_share(_):
    """All are in one job, each in a task of its own. Each calls its GPU number 0, and only the last has another."""
    comm = COMM.Dup()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "affinity", lambda: set(range(60)))
        patch.setattr(limits, "cpu_quotas", lambda: {"job": 12.0})
        patch.setattr(limits, "free_memory", lambda: {"job": 600, ("task", RANK): 100 + 900 * RANK})
        patch.setattr(cuda_driver, "device_uuid", lambda card: b"other" if RANK == LAST else b"first")
        ranks = Ranks.of(comm)
        ranks.together(ranks.count_sharers, None)(0)
        assert ranks.cores == 12 // COMM.size
        assert ranks.free_bytes(NUMPY) == (600 // COMM.size if RANK else 100)
        card = SimpleNamespace(device_id=0, free_bytes=lambda: 600)
        assert ranks.free_bytes(card) == (600 if RANK == LAST else 600 // LAST)
    comm.Free()


def host_arrays_go_to_this_ranks_card(device):
    if device.name == "cuda":
        got = fusec.einsum(POTENTIAL, W, AO, AO, comm=COMM, device="cuda")
        assert got.device.id == RANK % device.cupy.cuda.runtime.getDeviceCount()
        assert_same(device.get(got), AO * W @ AO.T)


def host_arrays_are_streamed(device):
    if device.name == "cuda":
        a, b, options = whole(96, 24), whole(24, 16), {"comm": COMM, "device": "cuda", "memory_limit": 10_000}
        assert_same(fusec.einsum("gi,ij->gj", a, b, out=np.ones((96, 16)), **options), a @ b)
        own = a if RANK == 0 else a[: RANK - 1]
        out = np.ones((len(own), 16))
        assert_same(fusec.einsum("gi,ij->gj", own, b, beta=2.0, out=out, sharded="g", **options), own @ b + 2)
        total = fusec.einsum("gi->i", own, out=np.ones(24), sharded="g", **options)
        assert_same(total, COMM.allreduce(own.sum(0)))


CASES = (
    *(all_ranks_share_one_plan, any_dtype_and_too_few_slices, ranks_that_find_different_paths_take_one),
    *(shards_of_any_length, sharded_functions_programs_and_gradients, a_mistake_on_one_rank_raises_on_all),
    *(counts_and_gradients_span_the_shards, the_least_limit_serves_all_rounds, ranks_that_are_out_of_step_raise),
    *(numbers_that_differ_raise, numbers_in_functions_that_differ_raise, an_interrupt_on_one_rank_raises_on_all),
    *(a_subscript_out_of_range_on_one_rank_raises_on_all, large_graphs_and_sections_on_uneven_shards),
    *(ranks_divide_only_what_they_share, host_arrays_go_to_this_ranks_card, host_arrays_are_streamed),
)

if __name__ == "__main__":
    for case in CASES:
        case(Cuda() if sys.argv[1] == "cuda" else Cpu())
    passed = COMM.allreduce(1)
    if RANK == 0:
        print(f"{passed} ranks passed")
