"""Ways to time a call. All give microseconds."""

import statistics
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

DeviceTimer = Callable[[Callable[[], Any], int], float]
"""It takes a call, and how many times to capture it."""


class Contender(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], Any] = lambda result: None
    """Returns once a result, and all work before it, is finished."""
    device_us: DeviceTimer | None = None
    """Times the call in a CUDA graph, if it can be captured in one."""


class BurstError(Exception):
    """A contender raised while it was timed. Its exception is the cause of this one."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


def on_current_stream(call: Callable[[], Any], xp: ModuleType, device_us: DeviceTimer | None = None) -> Contender:
    """The contender for a call on NumPy's arrays, or on the GPU that is current for CuPy."""
    if xp.__name__ == "numpy":
        return Contender(call)
    return Contender(call, lambda result: xp.cuda.Device().synchronize(), device_us)


def of_pytorch(call: Callable[[], Any], is_on_gpu: bool) -> Contender:
    import torch

    return Contender(call, lambda result: torch.cuda.synchronize(), torch_device_us) if is_on_gpu else Contender(call)


def burst_us(contender: Contender, calls: int) -> float:
    """Times a call in a back-to-back loop."""
    call, wait, _ = contender
    wait(call())
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return (time.perf_counter() - start) * 1e6 / calls


def alternating_us(
    contenders: Mapping[str, Contender], bursts: int = 5, burst_seconds: float = 0.02, pause_seconds: float = 0.1
) -> dict[str, float]:
    """The median time of each contender's call, by name.

    The contenders take turns, so that all meet the same clock rates. The pauses keep a GPU below its power limit, and
    let one library's spinning threads fall asleep before the next starts.
    """

    def burst(name: str, calls: int) -> float:
        try:
            return burst_us(contenders[name], calls)
        except Exception as error:
            raise BurstError(name) from error

    calls = {name: max(1, round(burst_seconds * 1e6 / burst(name, 2))) for name in contenders}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(bursts):
        for name in contenders:
            time.sleep(pause_seconds)
            times[name].append(burst(name, calls[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def host_us(contender: Contender, calls: int = 30, bursts: int = 9) -> float:
    """The time that a warm call keeps the host busy. Bursts are too short to fill the GPU's queue."""
    call, wait, _ = contender
    times = []
    for _ in range(bursts):
        wait(call())
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    wait(call())
    return statistics.median(times)


def device_us(call: Callable[[], Any], calls: int = 5, replays: int = 7, pause_seconds: float = 0.02) -> float:
    """The GPU's time for a call that runs on CuPy's current stream, from replays of a captured graph."""
    import cupy

    cupy.cuda.Device().synchronize()
    time.sleep(pause_seconds)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        call()  # fills this stream's memory pool, so that the capture allocates nothing new
        stream.synchronize()
        stream.begin_capture()
        try:
            for _ in range(calls):
                call()
        finally:
            graph = stream.end_capture()
        times = []
        for _ in range(replays):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            graph.launch()
            end.record()
            end.synchronize()
            times.append(cupy.cuda.get_elapsed_time(start, end) * 1e3 / calls)
    return statistics.median(times[2:])


def torch_device_us(call: Callable[[], Any], calls: int = 5, replays: int = 7) -> float:
    """The GPU's time for a call on PyTorch's current stream, whose allocator must know of the capture."""
    import torch

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        call()  # cuBLAS makes a workspace for each stream, which it cannot do during the capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        for _ in range(calls):
            call()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(times[2:])
