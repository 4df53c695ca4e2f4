import ctypes
import functools
import gc
import os
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from tests.kits.tiers_kit import interpreting

# Each IR is verified after each pass, also in the processes that the tests start.
os.environ["FUSEC_VERIFY"] = "1"
# A test runs generated code unless it asks for the interpreter, as through the fixture `tier`.
os.environ["FUSEC_JIT"] = "wait"


class Cpu:
    name = "cpu"
    array_type = np.ndarray

    def put(self, view):
        return view

    def get(self, array):
        return np.asarray(array)


class Cuda:
    """Moves bytes only, so that views of any layout and dtype arrive as they are."""

    name = "cuda"

    def __init__(self):
        import cupy

        self.cupy, self.array_type = cupy, cupy.ndarray

    def put(self, view):
        """A CuPy array with the strides and the alignment of `view`."""
        view = np.asarray(view)
        if not view.size:
            return self.cupy.empty(view.shape, view.dtype)
        low, high = byte_bounds(view)
        start = self.cupy.cuda.alloc(high - low + low % 256) + low % 256
        start.copy_from_host(low, high - low)
        self.cupy.cuda.runtime.deviceSynchronize()
        return self.cupy.ndarray(view.shape, view.dtype, start + (view.ctypes.data - low), view.strides)

    def get(self, array):
        assert isinstance(array, self.array_type), f"expected a CuPy array, got {type(array)}"
        if not array.size:
            return np.empty(array.shape, array.dtype)
        steps = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides)]
        before = -sum(step for step in steps if step < 0)
        span = np.empty(sum(map(abs, steps)) + array.itemsize, np.uint8)
        self.cupy.cuda.runtime.deviceSynchronize()
        (array.data - before).copy_to_host(ctypes.c_void_p(span.ctypes.data), span.size)
        return np.ndarray(array.shape, array.dtype, span, before, array.strides)


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def pytest_collection_finish():
    """The tests and their libraries are millions of objects, which each full collection would visit."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU and CuPy")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return Cuda() if request.param == "cuda" else Cpu()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests from reading or filling the user's kernel cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FUSEC_DUMP", raising=False)
        yield


@pytest.fixture(params=["compiled", "interpreted"])
def tier(request):
    """In the interpreted tier, a call that does not have to wait finds no kernels, and none are made for it."""
    with interpreting() if request.param == "interpreted" else nullcontext():
        yield request.param


@pytest.fixture(scope="session", autouse=True)
def early_shortcuts():
    """A call that a test repeats once or twice takes the way of a warm call."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusec.runtime.dispatch.dispatcher._WORTH_A_SHORTCUT", 1)
        yield


@pytest.fixture
def brief_benchmarks(monkeypatch):
    """Short bursts, and made-up rates for the machine: 100 GFLOP/s and 10 GB/s."""
    from fusec.benchmarking import measuring

    monkeypatch.setitem(measuring._PACES, "numpy", {"bursts": 1, "burst_seconds": 0, "pause_seconds": 0})
    monkeypatch.setattr(measuring, "ceilings", made_up_ceilings)
    monkeypatch.setattr(measuring, "release_memory", lambda xp: None)


def made_up_ceilings(machine, device, dtype):
    return 100e9, 10e9
