"""A number that only picks a slice's start or an element is a run-time value."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import fusec
from fusec.frontend.tracing import TracedFunction
from fusec.ir.graph import Read, accesses
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.tiers_kit import in_the_background, interpreting

BLOCKS = 5
B, W = data(BLOCKS, 4, 6), data(4, 22)


@pytest.fixture
def traces(monkeypatch):
    """The traces that calls have made."""
    made, trace = [], TracedFunction.trace
    monkeypatch.setattr(TracedFunction, "trace", lambda *args: made.append(each := trace(*args)) or each)
    return made


def pair(b, i, j):
    return b[i] @ b[j].T


def gram(w, p):
    block = w[:, p : p + 8]
    return block @ block.T


def writes(b, i, j):
    t = b * 2
    row = t[i]
    t[j] += b[i]
    t[:, 1, j] = 7
    row[0] -= 1
    return t, row


@pytest.mark.parametrize(
    "function",
    [
        pair,
        writes,
        lambda b, i, j: b[i, :, j],
        lambda b, i, j: b[i, 2, j],
        lambda b, i, j: b[divmod(i + j + 8, 4)],
        lambda b, i, j: b[None, i, ..., None, j] * j,
        lambda b, i, j: b.T[::-1][i][1:][:, j],
        lambda b, i, j: b[(i + j) % BLOCKS, :, -j // 2],
        lambda b, i, j: b[i, [0, 3, 3], j],
        lambda b, i, j: np.broadcast_to(b[0, 0], (5, 6))[i, j],
        lambda b, i, j: np.diagonal(b, 0, 0, 2)[:, i],
        lambda b, i, j: b.reshape(5, -1)[i, j] + (b @ b[0].T)[j],
    ],
)
def test_elements_share_a_trace(function):
    interpreted = Interpreted(function)
    for i, j in product((0, 4, -1, -5), (3, 0, -2)):
        assert_same(interpreted(B, i, j), function(B, i, j))
    assert len(interpreted.traces) == 1


def strided_write(w, p):
    t = w.copy()
    t[1:, p + 6 : p : -2] = w[1:, p + 6 : p : -2] * 5
    return t


@pytest.mark.parametrize(
    "function",
    [
        gram,
        strided_write,
        lambda w, p: w[:, p * 4 : (p + 1) * 4],
        lambda w, p: w[:, p : p + 7 : 3],
        lambda w, p: w[:, p:],
        lambda w, p: w[:, p + 5 : p : -1],
        lambda w, p: (w + 1)[:, p : p + 5][:, p : p + 2],
    ],
)
def test_slices_wrap_and_are_clipped_with_one_trace_for_each_length(function):
    interpreted, starts = Interpreted(function), [*range(-30, 26)]
    for p in starts:
        assert_same(interpreted(W, p), function(W, p))
    lengths = [tuple(pick.length for pick in traced.picked.picks) for traced in interpreted.traces]
    assert len(lengths) == len(set(lengths))


@pytest.mark.parametrize(
    "function",
    [lambda w, p: w[:, :p], lambda w, p: w[p] if p else -w[p], lambda w, p: w[p] * (p + 1), lambda w, p: w[3 // p]],
)
def test_a_number_with_another_use_is_pinned(function):
    interpreted = Interpreted(function)
    for p in (1, 2, 3):
        assert_same(interpreted(W, p), function(W, p))
    assert [traced.pinned for traced in interpreted.traces] == [(1,)] * 3


def test_a_part_of_a_sum_is_a_view_if_its_number_is_pinned_later():
    def function(w, d):
        return (w.T @ w)[d : 2 * d].reshape(d, 2, 11)

    interpreted = Interpreted(function)
    assert_same(interpreted(W, 3), function(W, 3))
    assert all(isinstance(each, Read) for op in interpreted.traces[0].graph.ops for each in accesses(op.body))


def test_ends_may_be_clamped():
    def with_halo(w, p):
        return w[:, max(p - 1, 0) : min(p + 5, w.shape[1])] * 2

    interpreted = Interpreted(with_halo)
    for p in [0, 4, 8, 12, 16, 20] * 2:
        assert_same(interpreted(W, p), with_halo(W, p))
    assert [traced.pinned for traced in interpreted.traces] == [()] * 3


def test_what_a_function_reads_may_depend_on_a_length():
    scales = SimpleNamespace(full=data(1), short=data(1) + 5)

    def function(w, p):
        block = w[0, p : p + 8]
        return block * (scales.full if len(block) == 8 else scales.short), w[:, p : p + 8].flags.c_contiguous

    with interpreting():
        fused = fusec.fuse(function)
        for p in (0, 16, 8, 16, 17):
            scales.short = scales.short + 1
            assert_same(fused(W, p), function(W, p))


def test_calls_alternate_between_full_and_short_blocks(device, tier, traces):
    fused, w = fusec.fuse(gram), device.put(W)
    for p in (16, 0, 8, 16, 1, 16, 16, 13, -9, 16, 3):
        assert_same(device.get(fused(w, p)), gram(W, p))
    assert len(traces) == 2


def test_writes_to_temporaries(device, tier, traces):
    fused, b = fusec.fuse(writes), device.put(B)
    for i, j in [(0, 1), (2, 2), (-1, 0)]:
        assert_same(tuple(map(device.get, fused(b, i, j))), writes(B, i, j))
    assert len(traces) == 1


def test_a_part_shows_what_was_written_through_it(tier):
    def function(b, i):
        part = (b * 2)[1:, i : i + 1]
        part *= 3
        return part

    assert_same(fusec.fuse(function)(B, 0), function(B, 0))


def test_captured_numbers_and_those_of_numpy(traces):
    p = np.int32(0)
    fused = fusec.fuse(lambda w: w[:, p * 2 : p * 2 + 4].sum(0))
    with interpreting():
        for p in np.arange(9, dtype="i4"):
            assert_same(fused(W), W[:, p * 2 : p * 2 + 4].sum(0))
    assert len(traces) == 1


def test_an_index_out_of_range_raises_before_anything_is_written(tier, traces):
    fused, out = fusec.fuse(pair), np.zeros((4, 4))
    for i in (0, 1, 2, 5, -6, 1 << 70, 3):
        if -5 <= i < 5:
            assert_same(fused(B, i, 0, out=out), pair(B, i, 0))
            continue
        with pytest.raises(IndexError, match=r"test_picks\.py.* out of range"):
            fused(B, i, 0, out=out)
        assert_same(out, pair(B, 2, 0))
    assert len(traces) == 1


def test_out_may_overlap_the_part(tier):
    fused = fusec.fuse(lambda x, p: x[p : p + 8][::-1] * 2)
    for p in (12, 2, 0, 5):
        x = np.arange(22.0)
        assert_same(fused(x, p, out=x[4:12]), np.arange(22.0)[p : p + 8][::-1] * 2)


def test_the_kernels_are_those_for_the_part_as_an_argument():
    b = np.empty((3, 256, 512))
    for picking, numbers, parts in [(pair, (0, 1), (b[0], b[1])), (lambda b, i: b[i] @ b.T[..., i], (1,), (b[1],) * 2)]:
        picked, given = fusec.fuse(picking).plan(b, *numbers), fusec.fuse(lambda x, y: x @ y.T).plan(*parts)
        assert (picked.flops, len(picked.kernels)) == (given.flops, len(given.kernels))
        assert len(picked.library_calls) == len(given.library_calls)


def test_a_plan_takes_other_numbers_under_a_memory_limit():
    def function(w, p):
        return np.tanh(w[p : p + 256] @ w[p : p + 256].T) @ w[p : p + 256]

    w = data(300, 4)
    plan = fusec.fuse(function, backend="library", memory_limit=200_000).plan(w, 0)
    assert plan.slices > 1
    for p in (0, 7, 290, 44, 290):
        np.testing.assert_allclose(plan(w, p), function(w, p), atol=1e-10)


def test_a_worker_compiles_what_the_call_then_takes():
    def function(b, i, j):
        return np.abs(b[i, :, j : j + 3]) + (b * 3)[j, :, :3]

    fused, out = fusec.fuse(function), np.empty((4, 3))
    with in_the_background():
        fused(B, 0, 0, out=out)
        fusec.wait()
        before = fusec.cache_info()
        assert_same(fused(B, 3, 1, out=out), function(B, 3, 1))
        assert fusec.cache_info().interpreted == before.interpreted
        assert fusec.cache_info().compiled == before.compiled


def test_tuning_and_benchmarks_take_picks(brief_benchmarks):
    fused = fusec.fuse(lambda b, i: {"y": b[i] * 2})
    plan = fused.tune(B, 1, generations=1, population=2, elites=1, progress=False)
    assert_same(plan(B, 3)["y"], B[3] * 2)
    (row,) = fusec.benchmark(fused, B, 2, peers=["numpy"], progress=False).rows
    assert not row.failures


def test_gradients(traces):
    torch = pytest.importorskip("torch")
    fused, pullback, cotangent = fusec.fuse(pair), fusec.vjp(pair, 0), data(4, 4)
    with interpreting():
        for i, j in [(0, 1), (2, 2), (-1, 0)]:
            b = torch.tensor(B, requires_grad=True)
            got, want = (torch.autograd.grad(f(b, i, j), b, torch.tensor(cotangent))[0] for f in (fused, pair))
            assert_same(got, want)
            assert_same(pullback(B, i, j, cotangent), want)
    assert len(traces) == 3  # the forward chain, the same for its gradients, and vjp's


def test_narrow_and_select():
    torch = pytest.importorskip("torch")

    def function(w, p):
        return w.narrow(1, p, 3) * torch.select(w, 1, p)[:, None]

    interpreted, w = Interpreted(function), torch.tensor(W)
    for p in (0, 19, -3, -22):
        assert_same(interpreted(w, p), function(w, p))
    assert len(interpreted.traces) == 1
    for p in (20, -2, -23):
        with pytest.raises(fusec.FusecError, match=r"do not fit|out of range"):
            interpreted(w, p)


def test_arrays_of_jax(traces):
    b, fused = pytest.importorskip("jax").numpy.asarray(B, "float32"), fusec.fuse(pair)
    with interpreting():
        for i in (0, 3, -1):
            assert_same(np.asarray(fused(b, i, 1)), pair(B.astype("f4"), i, 1))
        with pytest.raises(IndexError):
            fused(b, 99, 1)
    assert len(traces) == 2  # the first shows that JAX need not trace the function


def test_calls_from_numba():
    numba = pytest.importorskip("numba")

    def function(b, i, p):
        return b[i, :, p : p + 2] + (b + 1)[i, :, :2]

    plan = fusec.fuse(function).plan(B, 0, 0)
    call = numba.njit(lambda b, i, p: plan(b, i, p))
    for i, p in [(0, 0), (4, 3), (-2, -4)]:
        assert_same(call(B, i, p), function(B, i, p))
    with pytest.raises(IndexError, match="out of range"):
        call(B, 5, 0)
    with pytest.raises(ValueError, match="a slice of 2 of 6 elements"):
        call(B, 0, 5)
