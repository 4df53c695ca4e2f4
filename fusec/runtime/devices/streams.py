"""Order between CUDA streams, and between a stream and the life of host objects."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from fusec.errors import FusecValueError
from fusec.runtime.devices import cuda_driver

LEGACY, PER_THREAD = 1, 2
"""The default streams, as the protocols spell them. The CUDA driver also takes 0 for the first."""
_NON_BLOCKING, _WITHOUT_TIMING = 1, 2

_held: deque[tuple[Event, object]] = deque()
_holding = threading.Lock()
_captured: set[object] = set()


class Event:
    """A place in a stream's work, which `record` moves. It is made and used while the GPU's context is current."""

    def __init__(self) -> None:
        self._handle = cuda_driver.call("cuEventCreate", _WITHOUT_TIMING)
        weakref.finalize(self, cuda_driver.bindings().cuEventDestroy, self._handle).atexit = False  # type: ignore[misc]

    @property
    def is_pending(self) -> bool:
        driver = cuda_driver.bindings()
        return bool(driver.cuEventQuery(self._handle)[0] == driver.CUresult.CUDA_ERROR_NOT_READY)

    def record(self, stream: int) -> None:
        cuda_driver.call("cuEventRecord", self._handle, stream)

    def hold_back(self, stream: int) -> None:
        """Later work on the stream waits for the place that the event has now."""
        cuda_driver.call("cuStreamWaitEvent", stream, self._handle, 0)

    def synchronize(self) -> None:
        cuda_driver.call("cuEventSynchronize", self._handle)


def event_on(stream: int) -> Event:
    """An Event that follows the work that the stream has been given so far."""
    event = Event()
    event.record(stream)
    return event


def new_stream(device_id: int) -> int:
    """A stream that does not wait for the default one."""
    with cuda_driver.on_device(device_id):
        return int(cuda_driver.call("cuStreamCreate", _NON_BLOCKING))


def order(device_id: int, first: int, then: int) -> None:
    """Later work on `then` waits for the work that `first` has been given so far."""
    if (first or LEGACY) != (then or LEGACY):
        with cuda_driver.on_device(device_id):
            event_on(first).hold_back(then)


def hold(device_id: int, stream: int, owner: object) -> None:
    """Keeps `owner` alive until a later `hold` finds that the stream has done the work it has been given so far."""
    done = []  # they die outside the lock, since their destructors may do anything
    with cuda_driver.on_device(device_id), _holding:
        while _held and not _held[0][0].is_pending:
            done.append(_held.popleft())
        _held.append((event_on(stream), owner))


def is_capturing(device_id: int, stream: int) -> bool:
    """Whether the stream's work goes into a CUDA graph. That of the default stream never does."""
    if stream <= LEGACY:
        return False
    status, capture = cuda_driver.bindings().cuStreamIsCapturing(stream)
    if status:  # this thread has no context yet
        with cuda_driver.on_device(device_id):
            capture = cuda_driver.call("cuStreamIsCapturing", stream)
    return bool(int(capture))


def is_busy(device_id: int, stream: int) -> bool:
    """Whether the stream has work left. To ask that of a stream which is being captured would spoil its graph."""
    driver = cuda_driver.bindings()
    with cuda_driver.on_device(device_id), relaxed_capture():
        return (
            is_capturing(device_id, stream) or driver.cuStreamQuery(stream)[0] == driver.CUresult.CUDA_ERROR_NOT_READY
        )


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread load modules and allocate, which would otherwise spoil a capture that is under way."""
    relaxed = cuda_driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = cuda_driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        cuda_driver.call("cuThreadExchangeStreamCaptureMode", before)


def keep_if_captured(device_id: int, owner: object, stream: int) -> None:
    """Keeps `owner` for good if the stream is being captured, since the graph may be launched at any later time."""
    if is_capturing(device_id, stream):
        _captured.add(owner)


def refuse_capture(device_id: int, stream: int, reason: str) -> None:
    if is_capturing(device_id, stream):
        raise FusecValueError(f"a CUDA graph can capture only CuPy and PyTorch arrays on the GPU, but {reason}")
