"""Calls of the NVIDIA driver, with its refusals as exceptions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from fusec.errors import DeviceError

_ADVICE = "install an NVIDIA driver that is at least as new as the CUDA of fusec's extra, cuda13 or cuda12"


@cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError("GPU arrays need cuda-bindings: install fusec with its extra cuda13 or cuda12") from error
    return driver


def call(name: str, *arguments: Any) -> Any:
    function = getattr(bindings(), name)
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:
        raise DeviceError(f"the NVIDIA driver could not be loaded: {_ADVICE} ({error})") from error
    if status:
        raise refusal(name, status)
    return results[0] if results else None


def address_of(name: str) -> int:
    """The address of one of the driver's functions as it was in CUDA 12, for native callers."""
    call("cuInit", 0)
    return int(call("cuGetProcAddress", name.encode(), 12000, 0))


def refusal(name: str, status: Any) -> DeviceError:
    advice = f"; {_ADVICE}" if "DRIVER" in status.name or "STUB" in status.name else ""
    return DeviceError(f"the NVIDIA driver refused {name}: {status.name}{advice}")


@cache
def context_of(device_id: int) -> Any:
    """The primary context, which CuPy, PyTorch, JAX and Numba use too."""
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device_id))


def device_count() -> int:
    call("cuInit", 0)
    return call("cuDeviceGetCount")


def device_uuid(device_id: int) -> bytes:
    """Is the same in every process, however each numbers the GPUs that it sees. A MIG instance has its own."""
    call("cuInit", 0)
    name = (
        "cuDeviceGetUuid_v2" if hasattr(bindings(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    )  # CUDA 13 renamed it
    return bytes(call(name, call("cuDeviceGet", device_id)).bytes)


def copy(direction: str, device_id: int, target: int, source: int, size: int, stream: int) -> None:
    """HtoD or DtoH, after the stream's work so far. It has ended on return."""
    with on_device(device_id):
        call(f"cuMemcpy{direction}Async", target, source, size, stream)
        call("cuStreamSynchronize", stream)


@contextmanager
def on_device(device_id: int) -> Iterator[None]:
    call("cuCtxPushCurrent", context_of(device_id))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
