"""GPUs, contexts and streams. Without a GPU, these tests run against tests/kits/fake_cuda.py."""

import ctypes.util
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

import fusec
from fusec.codegen.cuda import nvrtc
from fusec.runtime.devices import cuda_driver
from tests.conftest import Cuda
from tests.kits.runtime_kit import assert_same, copy_late, delay, run_python, whole

gpu = pytest.mark.gpu
A, B = whole(5, 7), whole(7, 6)
PRODUCT = "ij,jk->ik"


@pytest.fixture
def card():
    return Cuda()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


def test_against_a_fake_driver():
    pytest.importorskip("cuda.bindings")
    selection = "-q -p tests.kits.fake_cuda -m gpu -k 'not (torch or jax or numba or worker or fill_needs)'"
    others = (
        "tests/runtime/test_foreign.py",
        "tests/runtime/test_streaming.py",
        "tests/runtime/test_launch_runs.py",
        "tests/runtime/tiers/test_gpus.py",
    )
    report = run_python("-m", "pytest", __file__, *others, PYTEST_ADDOPTS=selection)
    assert "passed" in report and "skipped" not in report


def test_a_missing_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="device='cuda' needs CuPy: install fusec with its extra cuda13"):
        fusec.einsum(PRODUCT, A, B, device="cuda")
    with pytest.raises(fusec.FusecError, match="argument 0, a foreign array on a GPU, needs CuPy: install"):
        fusec.einsum("i->", SimpleNamespace(__cuda_array_interface__=np.ones(3).__array_interface__))


def test_missing_bindings_or_nvrtc_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    for load in (nvrtc._library, cuda_driver.bindings):
        with pytest.raises(fusec.FusecError, match="install fusec with its extra cuda13"):
            load.__wrapped__()


def test_a_missing_driver_says_what_to_install(monkeypatch):
    def get_device():
        raise RuntimeError("cudaErrorInsufficientDriver")

    cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=get_device))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    with pytest.raises(fusec.FusecError, match="needs an NVIDIA GPU: install its driver"):
        fusec.einsum(PRODUCT, A, B, device="cuda")
    pytest.importorskip("cuda.bindings")
    if not ctypes.util.find_library("cuda") and not shutil.which("nvidia-smi"):
        with pytest.raises(fusec.FusecError, match="could not be loaded: install an NVIDIA driver"):
            cuda_driver.context_of(0)


@gpu
def test_running_out_of_memory_raises_and_the_next_call_works(card):
    a, long = card.put(A), card.put(np.broadcast_to(1.0, 1 << 19))
    for _ in range(2):
        with pytest.raises(MemoryError):
            fusec.einsum("i,j->ij", long, long)
        with pytest.raises(MemoryError):
            fusec.fuse(lambda a: a.max(), device="cuda")(np.broadcast_to(1.0, (1 << 19, 1 << 19)))
        assert_same(card.get(fusec.einsum(PRODUCT, a, card.put(B))), A @ B)


@gpu
def test_a_warm_call_does_not_wait_for_its_stream(card):
    a, b, out, late = card.put(0 * A), card.put(B), card.put(np.zeros((5, 6))), card.put(A)

    def calls():
        fusec.contract(PRODUCT, a, b, 2.0, 1.0, out)
        return fusec.einsum(PRODUCT, a, b), fusec.einsum(PRODUCT, a, B.tolist()), out

    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        calls()
        copy_late(a, late)
        results = calls()
        assert not stream.done
    for result, factor in zip(results, (1, 1, 2)):
        assert_same(card.get(result), factor * A @ B)


@gpu
def test_two_streams_get_two_workspaces(card, monkeypatch):
    alloc, workspaces = card.cupy.cuda.alloc, []

    def spy(size):
        workspaces.append((memory := alloc(size)).ptr)
        return memory

    a, chain = card.put(A), fusec.fuse(lambda a: a.sum() * a, backend="library")
    plan = chain.plan(a)
    monkeypatch.setattr(card.cupy.cuda, "alloc", spy)
    results, streams = [], [card.cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for stream in streams:
        with stream:
            delay()
            results.append(plan(a))
    assert len(set(workspaces)) == 2
    for result in results:
        assert_same(card.get(result), A.sum() * A)


@gpu
def test_a_thread_without_a_context(card):
    a, b = card.put(A), card.put(B)
    fusec.einsum(PRODUCT, a, b)  # leaves memory in the pool, so that the thread's allocation makes no CUDA call
    with ThreadPoolExecutor(1) as pool:
        assert_same(card.get(pool.submit(fusec.einsum, PRODUCT, a, b).result()), A @ B)


@gpu
def test_threads_on_their_own_streams(card):
    def work(seed):
        a = whole(5, 7, seed=seed)
        operands = card.put(a), card.put(B)
        with card.cupy.cuda.Stream(non_blocking=True):
            for _ in range(3):
                assert_same(card.get(fusec.einsum(PRODUCT, *operands)), a @ B)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@gpu
def test_a_captured_call_runs_only_when_the_graph_does(card):
    a, b, out = card.put(A), card.put(B), card.put(np.zeros((5, 6)))
    plan = fusec.compile(PRODUCT).plan(a, b, alpha=2.0, beta=1.0, out=out)
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        plan(a, b, alpha=2.0, beta=1.0, out=out)
        graph = stream.end_capture()
        assert not card.get(out).any()
        graph.launch()
        graph.launch()
    assert_same(card.get(out), 4 * A @ B)


@gpu
def test_the_operands_card_is_used_and_not_the_current_one(card):
    if card.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with card.cupy.cuda.Device(1):
        a, b = card.put(A), card.put(B)
    result = fusec.einsum(PRODUCT, a, b)
    assert (result.data.device_id, card.cupy.cuda.runtime.getDevice()) == (1, 0)
    with card.cupy.cuda.Device(1):
        assert_same(card.get(result), A @ B)
    with pytest.raises(ValueError, match="argument 0 is on cuda:1 but argument 1 is on cuda:0"):
        fusec.einsum(PRODUCT, a, card.put(B))


@gpu
def test_host_arrays_are_uploaded_on_request(card):
    flipped = A[::-1].astype(">f8")[::-1]
    assert_same(card.get(fusec.einsum(PRODUCT, flipped, card.put(B), device="cuda")), A @ B)
    assert_same(card.get(fusec.einsum(PRODUCT, card.put(A), B.tolist())), A @ B)
    out = np.zeros((5, 12), ">f8")
    assert fusec.einsum(PRODUCT, A, B, out=(view := out[:, ::2]), device="cuda") is view
    assert np.array_equal(view, A @ B) and not out[:, 1::2].any()


LARGE = whole(100, 90)


@gpu
def test_each_upload_comes_just_before_its_first_use_on_a_stream_of_its_own(card, monkeypatch):
    steps, bindings = [], cuda_driver.bindings()
    launch, upload = bindings.cuLaunchKernelEx, bindings.cuMemcpyHtoDAsync
    monkeypatch.setattr(bindings, "cuLaunchKernelEx", lambda *each: steps.append("launch") or launch(*each))
    monkeypatch.setattr(bindings, "cuMemcpyHtoDAsync", lambda *each: steps.append(each[-1]) or upload(*each))
    chain = fusec.fuse(lambda a, b, c, unused: (a + c).sum() * b, device="cuda", backend="library")
    fortran = np.asfortranarray(LARGE)
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        result = chain(LARGE, fortran, LARGE, LARGE + 1)
    assert_same(card.get(result), 2 * LARGE.sum() * LARGE)
    assert [kind for kind, _ in groupby(steps, type)] == [int, str, int, str]
    assert len(copies := [each for each in steps if each != "launch"]) == 2 and stream.ptr not in copies


@gpu
def test_an_upload_waits_for_the_kernels_that_still_use_the_pools_memory(card):
    with card.cupy.cuda.Stream(non_blocking=True):
        fusec.einsum("ij->ij", LARGE, device="cuda")
        seen = [card.put(0 * LARGE) for _ in range(3)]
        earlier = [fusec.einsum("ij->ij", LARGE + 1, device="cuda") for _ in seen]  # more than the pool holds
        while earlier:
            copy_late(seen[len(earlier) - 1], earlier.pop())
        result = fusec.einsum("ij->ij", host := LARGE.copy(), device="cuda")
        host[...] = 0
    for each in seen:
        assert_same(card.get(each), LARGE + 1)
    assert_same(card.get(result), LARGE)


@gpu
@pytest.mark.parametrize("order", "CF")
def test_a_host_out_is_read_and_copied_back_when_the_stream_gets_there(card, order):
    a, late, out = card.put(0 * LARGE), card.put(LARGE), np.array(LARGE + 1, order=order)
    with card.cupy.cuda.Stream(non_blocking=True):
        assert_same(fusec.einsum("ij->ij", a, beta=2.0, out=out, device="cuda"), 2 * LARGE + 2)
        assert_same(fusec.einsum("ij->ij", a, out=out, device="cuda"), 0 * LARGE)
        copy_late(a, late)
        assert_same(fusec.einsum("ij->ij", a, out=out, device="cuda"), LARGE)


@gpu
def test_an_upload_cannot_be_captured(card):
    a = card.put(A)
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ValueError, match=r"a CUDA graph can capture only .* argument 1 is on the host"):
            fusec.einsum(PRODUCT, a, B, device="cuda")
        stream.end_capture()


@gpu
def test_arrays_in_the_wrong_place_are_refused(card):
    a, b = card.put(A), card.put(B)
    with pytest.raises(ValueError, match="argument 0 is on cuda:0 but argument 1 is on cpu"):
        fusec.einsum(PRODUCT, a, B)
    with pytest.raises(ValueError, match="argument 0 is on cuda:0 but out is on cpu"):
        fusec.einsum(PRODUCT, a, b, out=np.zeros((5, 6)))
    with pytest.raises(ValueError, match="device is 'cpu' but argument 0 is on cuda:0"):
        fusec.einsum(PRODUCT, a, b, device="cpu")
    with pytest.raises(ValueError, match="target 'avx2' is a CPU"):
        fusec.einsum(PRODUCT, a, b, target="avx2")


@gpu
def test_a_card_runs_the_schedules_of_an_older_target(card):
    a, b = card.put(A), card.put(B)
    plan = fusec.compile(PRODUCT, target="sm_75").plan(a, b)
    assert "sm_75" in plan.explain()
    assert_same(card.get(plan(a, b)), A @ B)


@gpu
def test_torch_tensors_on_torchs_stream(torch):
    a, b = torch.as_tensor(A, device="cuda"), torch.as_tensor(B, device="cuda")
    torch.cuda.synchronize()
    fusec.einsum(PRODUCT, a, b)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)  # a kernel on any other stream would read `a` too early
        result = fusec.einsum(PRODUCT, a.mul_(2), b)
        assert result.device == a.device
        assert_same(result.cpu().numpy(), 2 * A @ B)


@gpu
def test_torch_graphs_capture_calls(torch):
    a, b = torch.as_tensor(A, device="cuda"), torch.as_tensor(B, device="cuda")
    fusec.einsum(PRODUCT, a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fusec.einsum(PRODUCT, a, b)
    a.mul_(2)
    graph.replay()
    assert_same(result.cpu().numpy(), 2 * A @ B)


@gpu
def test_torch_survives_running_out_of_memory(torch):
    long = torch.ones(1, dtype=torch.float64, device="cuda").expand(1 << 19)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        fusec.einsum("i,j->ij", long, long)
    assert fusec.einsum("i->", long).item() == 1 << 19


@gpu
def test_torch_allocates_results_and_uploads_and_a_pinned_source_is_free_after_the_call(torch):
    a, pinned = torch.as_tensor(LARGE, device="cuda"), torch.as_tensor(LARGE).pin_memory()
    fusec.einsum("ij,ij->ij", a, pinned, device="cuda")
    torch.cuda.synchronize()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = fusec.einsum("ij,ij->ij", a, pinned, device="cuda")
        pinned.zero_()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2
        assert_same(result.cpu().numpy(), LARGE * LARGE)


@gpu
def test_torch_beside_other_libraries(torch, card):
    a, out = torch.as_tensor(A, device="cuda"), np.zeros((5, 6))
    assert_same(fusec.einsum(PRODUCT, a, B, out=out, device="cuda"), A @ B)
    with pytest.raises(TypeError, match="argument 0 is from PyTorch but argument 1 is from CuPy"):
        fusec.einsum(PRODUCT, a, card.put(B))
