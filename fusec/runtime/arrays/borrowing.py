"""Borrows foreign arrays, through DLPack or the CUDA array interface, under the stream rules of each."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusec.errors import FusecError, FusecTypeError
from fusec.frontend.casting import dtype_of
from fusec.runtime.arrays import dlpack
from fusec.runtime.arrays.base import Library, Strided
from fusec.runtime.arrays.cupy import current_cupy
from fusec.runtime.arrays.foreign import BorrowedArray
from fusec.runtime.arrays.libraries import foreign_library_of
from fusec.runtime.arrays.numpy import NUMPY
from fusec.runtime.devices import streams


def is_foreign(value: Any) -> bool:
    """Whether the value exports its memory. Native arrays do too, so ask `library_of` first."""
    is_exported = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return is_exported and not isinstance(value, type | np.generic)


def borrow(array: Any, name: str) -> BorrowedArray:
    """Borrows the array's memory, which on a GPU is then ready on CuPy's current stream. `name` is for errors."""
    try:
        return (_by_dlpack if hasattr(array, "__dlpack__") else _by_cuda_interface)(array, name)
    except FusecError:
        raise
    except (AttributeError, BufferError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FusecTypeError(f"{name}, a {type(array).__name__}, does not export its memory: {error}") from error


def _by_dlpack(array: Any, name: str) -> BorrowedArray:
    device, number = array.__dlpack_device__()
    if device in dlpack.HOST_DEVICES:
        native, stream = NUMPY, None
    elif device in dlpack.CUDA_DEVICES:
        native = _uncaptured_cupy(name, device_id=number)
        stream = native.stream() or streams.LEGACY
    else:
        raise FusecTypeError(f"{name} is on a device of DLPack type {int(device)}; only the CPU and CUDA are supported")
    with native.select_device():
        capsule = dlpack.export(array, stream)
    strided, is_writable = dlpack.describe(capsule, foreign_library_of(array, native))
    return BorrowedArray(strided, capsule, is_writable)


def _by_cuda_interface(array: Any, name: str) -> BorrowedArray:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise FusecTypeError(f"{name} has a mask, which is not supported")
    (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    native = _uncaptured_cupy(name, address=address)
    dense = Strided.dense(foreign_library_of(array, native), dtype_of(dtype), tuple(map(int, interface["shape"])), "C")
    strides = tuple(map(int, interface.get("strides") or dense.strides))
    if len(strides) != len(dense.shape):
        raise ValueError(f"it has shape {dense.shape} but strides {strides}")
    # No stream should mean that nothing is pending, but Numba and PyTorch name none for work on the default stream.
    stream = interface.get("stream") or streams.LEGACY
    assert native.device_id is not None
    streams.order(native.device_id, stream, native.stream())
    strided = dense._replace(strides=strides, address=int(address), swapped=not dtype.isnative)
    return BorrowedArray(strided, array, not is_read_only, stream)


def _uncaptured_cupy(name: str, device_id: int | None = None, address: int = 0) -> Library:
    native = current_cupy(f"{name}, a foreign array on a GPU,", device_id, address)
    assert native.device_id is not None
    streams.refuse_capture(native.device_id, native.stream(), f"{name} is a foreign array")
    return native
