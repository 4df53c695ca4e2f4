"""Host arrays that do not fit on the GPU. Without one, tests/runtime/test_cuda.py runs these against a fake driver."""

import re
from itertools import count

import numpy as np
import pytest

import fusec
from fusec.runtime.arrays.cupy import CuPy
from fusec.runtime.devices import copiers, cuda_driver
from tests.conftest import Cuda
from tests.kits.runtime_kit import assert_same, delay, whole

pytestmark = pytest.mark.gpu
A, B = whole(64, 48), whole(48, 8)
PRODUCT, LIMIT = "ij,jk->ik", 10_000
product = fusec.compile(PRODUCT, device="cuda", memory_limit=LIMIT)


@pytest.fixture
def card():
    return Cuda()


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """A piece takes several chunks and threads, and goes around the ring of pinned buffers."""
    monkeypatch.setattr(copiers, "_LEAST_CHUNK_BYTES", 8)
    monkeypatch.setattr(copiers, "core_count", lambda: 2)


@pytest.fixture
def uploads(monkeypatch):
    """The host address and the bytes of each copy to the GPU."""
    copies, bindings = [], cuda_driver.bindings()
    upload = bindings.cuMemcpyHtoDAsync
    monkeypatch.setattr(bindings, "cuMemcpyHtoDAsync", lambda *each: copies.append(each[1:3]) or upload(*each))
    return copies


def pinned(array):
    import cupyx

    copy = cupyx.empty_pinned(array.shape, array.dtype)
    copy[...] = array
    return copy


def exchange(a, b):
    c = np.einsum("ijk,ko->ijo", a, b)
    return np.einsum("ijo,ilo->jl", c, c)


def test_a_summed_operand_travels_once_within_the_limit(card, uploads, monkeypatch, tmp_path):
    np.save(tmp_path / "a.npy", whole(128, 8, 8))
    a, b, allocated = np.load(tmp_path / "a.npy", mmap_mode="r"), whole(8, 2), []
    allocator = CuPy.workspace_allocator
    monkeypatch.setattr(CuPy, "workspace_allocator", lambda *each: allocated.append(each[1]) or allocator(*each))
    function = fusec.fuse(exchange, device="cuda", memory_limit=a.nbytes // 8, jit="background")
    with card.cupy.cuda.Stream(non_blocking=True):
        result = function(a, b)
    assert_same(card.get(result), exchange(a, b))
    assert sum(size for _, size in uploads) == a.nbytes + b.nbytes
    assert sum(allocated) <= a.nbytes // 8
    assert "streaming 2 host arrays" in function.plan(a, b).explain()


@pytest.mark.parametrize("place", [np.copy, pinned, lambda array: np.repeat(array[::-1], 2, axis=1)[::-1, ::2]])
def test_kept_pieces_go_back_while_the_gpu_is_late(card, place):
    a, out = place(A), place(np.zeros((64, 8)))
    with card.cupy.cuda.Stream(non_blocking=True):
        product(0 * A, B, out=out)
        delay()
        assert product(a, B, out=out) is out
        assert_same(out, A @ B)


def test_pinned_memory_is_copied_from_where_it_is(card, uploads):
    a = pinned(A)
    product(a, B, out=np.zeros((64, 8)))
    assert sum(size for address, size in uploads if 0 <= address - a.ctypes.data < a.nbytes) == a.nbytes


@pytest.mark.parametrize(("rows", "has_events"), [(64, False), (2048, True)])
@pytest.mark.parametrize("place", [np.asfortranarray, lambda array: array.astype(">f8")[::-1]])
def test_only_a_large_out_that_fits_goes_back_on_another_stream(card, monkeypatch, rows, has_events, place):
    a, out, bindings = card.put(whole(rows, 8)), place(np.zeros((rows, 8))), cuda_driver.bindings()
    copy, record, events = fusec.compile("ij->ij", device="cuda"), bindings.cuEventRecord, []
    copy(card.put(np.ones((rows, 8))), out=out)
    monkeypatch.setattr(bindings, "cuEventRecord", lambda *each: events.append(each) or record(*each))
    with card.cupy.cuda.Stream(non_blocking=True):
        delay()
        copy(a, out=out)
    assert bool(events) == has_events
    assert_same(out.astype("f8"), card.get(a))


def test_beta_updates_an_out_that_is_larger_than_the_limit(card):
    out, scale = A + 1, fusec.compile("ij->ij", device="cuda", memory_limit=LIMIT)
    scale(A, alpha=2.0, beta=3.0, out=out)
    assert_same(out, 5 * A + 3)
    with pytest.raises(ValueError, match="updates a host array slice by slice"):
        scale.plan(A, alpha=2.0, beta=3.0, out=out).run_slices(range(1), A, alpha=2.0, beta=3.0, out=out)


def test_an_out_that_overlaps_an_operand_is_written_last(card):
    rows = np.concatenate([A, A[:32]])
    fusec.einsum("ij->ij", rows[:64], out=rows[32:], device="cuda", memory_limit=LIMIT)
    assert_same(rows[32:], A)


def test_the_least_limit_is_true_and_adds_to_pieces_on_the_host(card):
    a, b, out = whole(2, 64), whole(64, 128), np.ones((2, 128))
    with pytest.raises(ValueError, match="the least that works") as refusal:
        fusec.einsum(PRODUCT, a, b, out=out, device="cuda", memory_limit=100)
    least = int(re.search(r"works is (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match=f"works is {least} "):
        fusec.einsum(PRODUCT, a, b, out=out, device="cuda", memory_limit=least - 1)
    assert (out == 1).all() and least < out.nbytes
    assert_same(fusec.einsum(PRODUCT, a, b, out=out, device="cuda", memory_limit=least), a @ b)


def test_the_default_limit_streams_what_is_not_free(card, monkeypatch):
    monkeypatch.setattr("fusec.driver.memory.SURELY_FREE", 0)
    monkeypatch.setattr(CuPy, "free_bytes", lambda self: LIMIT * 5 // 4)
    plan = fusec.compile(PRODUCT, device="cuda").plan(A, B, out=(out := np.zeros((64, 8))))
    assert plan.slices > 1 and plan.workspace_bytes <= LIMIT
    assert_same(plan(A, B, out=out), A @ B)


def test_an_interrupt_leaves_no_copy_in_flight(card, monkeypatch):
    bindings, calls, a, out = cuda_driver.bindings(), count(), pinned(A), np.zeros((64, 8))
    record, synchronize, streams = bindings.cuEventRecord, bindings.cuStreamSynchronize, []

    def interrupting_record(event, stream):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return record(event, stream)

    def interrupting_synchronize(stream):
        streams.append(stream)
        if len(streams) == 1:
            raise KeyboardInterrupt
        return synchronize(stream)

    product(a, B, out=out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bindings, "cuEventRecord", interrupting_record)
        patch.setattr(bindings, "cuStreamSynchronize", interrupting_synchronize)
        delay()
        product(a, B, out=out)
    assert all(not bindings.cuStreamQuery(stream)[0] for stream in streams) and len(set(streams)) == 2
    assert_same(product(2 * A, B, out=out), 2 * A @ B)


def test_torch_tensors_on_the_host(card):
    torch = pytest.importorskip("torch")
    out = torch.zeros(64, 8, dtype=torch.float64)
    product(torch.as_tensor(A), torch.as_tensor(B), out=out)
    assert_same(out.numpy(), A @ B)
