"""Cards, contexts and streams. Without a card, these tests run against tests/fake_cuda.py."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusec
from tests.conftest import Cuda, has_gpu
from tests.runtime_kit import assert_same, run_python, whole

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
    selection = "-q -p tests.fake_cuda -m gpu -k 'not torch'"
    report = run_python("-m", "pytest", __file__, PYTEST_ADDOPTS=selection)
    assert "passed" in report and "skipped" not in report


def test_asking_for_a_missing_card_says_what_is_needed():
    if has_gpu():
        pytest.skip("there is a card")
    with pytest.raises(fusec.FusecError, match="device='cuda' needs"):
        fusec.einsum(PRODUCT, A, B, device="cuda")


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
        pytest.skip("needs two cards")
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
def test_torch_beside_other_libraries(torch, card):
    a, out = torch.as_tensor(A, device="cuda"), np.zeros((5, 6))
    assert_same(fusec.einsum(PRODUCT, a, B, out=out, device="cuda"), A @ B)
    with pytest.raises(TypeError, match="argument 0 is from PyTorch but argument 1 is from CuPy"):
        fusec.einsum(PRODUCT, a, card.put(B))
