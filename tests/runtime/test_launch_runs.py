"""Long runs of launches, which are one native call. tests/runtime/test_cuda.py runs these against a fake driver too."""

import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusec
from fusec.runtime.devices import cuda_driver
from fusec.runtime.devices.streams import order
from tests.conftest import Cuda
from tests.kits.runtime_kit import assert_same, copy_late, delay, whole

X, STEPS = whole(6, dtype="f4"), 10


def shifts(x, scale, is_added):
    """Each step needs a sum of the one before it, so that no two fuse."""
    for _ in range(STEPS):
        x = np.where(is_added, x.max() * scale, 0.5) - x
    return x


fused = fusec.fuse(shifts, backend="library")


def launch_lines(plan):
    return [line for line in plan._launchers[0].script.lines if "stream)" in line or "address, 0)" in line]


def test_each_call_brings_its_own_addresses_and_scalars(device):
    plan = fused.plan(device.put(X), 1.0, True)
    assert len(plan.kernels) >= STEPS and len(launch_lines(plan)) == 1
    cases = [(X + number, scale, number != 1) for number, scale in enumerate([1.0, 2.0, -0.5])]
    placed = [device.put(x) for x, *_ in cases]
    results = [plan(x, *scalars) for x, (_, *scalars) in zip(placed, cases)]
    for result, case in zip(results, cases):
        assert_same(device.get(result), shifts(*case))


def test_a_run_within_a_loop_over_slices(device, monkeypatch):
    monkeypatch.setattr("fusec.runtime.execute.launch_runs._SHORTEST_RUN", 1)
    a = whole(37, 4)
    plan = fusec.compile("ij,ik->jk", min_slices=2, backend="generated").plan(placed := device.put(a), placed)
    assert launch_lines(plan) and all("stream)" in line for line in launch_lines(plan))
    assert_same(device.get(plan(placed, placed)), a.T @ a)


def test_a_long_run_on_a_cpu_returns_to_python_for_its_signals(monkeypatch):
    monkeypatch.setattr("fusec.runtime.devices.cpu._LONGEST_RUN_US", 1e-6)
    plan = fusec.fuse(shifts, backend="library").plan(X, 1.0, True)
    assert len(launch_lines(plan)) > 1
    assert_same(plan(X, 2.0, True), shifts(X, 2.0, True))


@pytest.mark.gpu
def test_threads_on_their_own_streams_and_without_a_context():
    card = Cuda()
    plan = fused.plan(card.put(X), 1.0, True)
    operands = [(card.put(0 * X), card.put(X + number)) for number in range(3)]

    def work(x, late):
        with card.cupy.cuda.Stream(non_blocking=True):
            copy_late(x, late)
            return plan(x, 1.0, True)

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(plan, operands[0][1], 1.0, True).result(), *pool.map(work, *zip(*operands))]
    for result, number in zip(results, [0, 0, 1, 2]):
        assert_same(card.get(result), shifts(X + number, 1.0, True))


@pytest.mark.gpu
def test_a_stream_that_is_dropped_keeps_its_workspace_to_itself_until_its_work_is_done():
    card = Cuda()
    plan, operands = fused.plan(card.put(X), 1.0, True), [card.put(X + number) for number in range(6)]
    gate, handles, streams, results = card.cupy.cuda.Stream(non_blocking=True), [], [], []
    assert plan.workspace_bytes

    def work(x):
        with card.cupy.cuda.Stream(non_blocking=True) as stream:
            order(0, gate.ptr, stream.ptr)  # all then start at once
            handles.append(stream.ptr)
            streams.append(weakref.ref(stream))
            results.append(plan(x, 1.0, True))

    with gate:
        delay()
    for x in operands:
        work(x)
    were_all_waiting = not gate.done
    for number, result in enumerate(results):
        assert_same(card.get(result), shifts(X + number, 1.0, True))
    assert len(set(handles)) == len(operands) or not were_all_waiting
    work(operands[0])
    assert not any(stream() for stream in streams[:-1])


@pytest.mark.gpu
def test_a_run_is_captured_with_the_scalars_of_its_own_call():
    card = Cuda()
    x, out = card.put(X), card.put(0 * X)
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        fused(x, 1.0, True, out=out)
        stream.begin_capture()
        fused(x, 2.0, True, out=out)
        graph = stream.end_capture()
        assert_same(card.get(out), shifts(X, 1.0, True))
        fused(x, 0.5, False, out=out)
        graph.launch()
    assert_same(card.get(out), shifts(X, 2.0, True))


@pytest.mark.gpu
def test_a_refused_launch_raises(monkeypatch):
    refusing = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(lambda *_: 701)
    monkeypatch.setattr(cuda_driver, "address_of", lambda _: ctypes.cast(refusing, ctypes.c_void_p).value)
    with pytest.raises(fusec.FusecError, match="refused cuLaunchKernelEx: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        fusec.fuse(shifts, backend="library")(Cuda().put(X), 1.0, True)
