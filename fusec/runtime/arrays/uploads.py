"""Host arrays in a call on a GPU: each is copied just before its first use, while earlier kernels run."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import numpy as np

from fusec.runtime.arrays.base import Library, Strided
from fusec.runtime.arrays.foreign import ForeignArray
from fusec.runtime.devices import cuda_driver, streams

# The driver takes this much of pageable memory along with the command, and does not make the host wait.
_SMALL_BYTES = 64 << 10
_NON_BLOCKING = 1


class Upload(ForeignArray):
    """A host array's copy on a GPU. Its memory is allocated at once, so that a shortage shows before anything runs."""

    def __init__(self, host: Strided, source: object, library: Library, name: str) -> None:
        assert library.device_id is not None
        self._device, self._stream = library.device_id, library.stream()
        streams.refuse_capture(self._device, self._stream, f"{name} is on the host")
        self.host, self._source, self._has_arrived = host.as_numpy(), source, not host.nbytes
        order = "F" if self.host.flags.fnc else "C"
        allocate, address_of = library.workspace_allocator(host.nbytes)
        memory = library.on_device(allocate)
        dense = Strided.dense(library, host.dtype, host.shape, order)
        super().__init__(dense._replace(address=address_of(memory), swapped=host.swapped, pending=host.pending), memory)
        if host.nbytes > _SMALL_BYTES:
            # Kernels that are already queued may still use memory that the pool has taken back.
            self._copy_stream = _copy_streams.on(self._device)
            streams.order(self._device, self._stream, self._copy_stream.handle)

    def arrive(self) -> None:
        if self._has_arrived:
            return
        size, order = self.strided.nbytes, self.strided.order
        is_small = size <= _SMALL_BYTES
        # A small array is copied because it may be pinned, and the GPU would then read it after the call.
        dense = np.array(self.host, order=order, copy=is_small or None)  # type: ignore[call-overload]
        stream = self._stream if is_small else self._copy_stream.handle
        with cuda_driver.on_device(self._device):
            cuda_driver.call("cuMemcpyHtoDAsync", self.address, dense.ctypes.data, size, stream)
            if not is_small:  # afterwards kernels may start on any stream, and the user may change the array
                cuda_driver.call("cuStreamSynchronize", stream)
        self._has_arrived = True

    def copy_back(self) -> None:
        """Waits for the call's kernels, and copies the array back to the host."""
        if not self.host.size:
            return
        is_dense = self.host.flags.forc
        dense = self.host if is_dense else np.empty(self.host.shape, self.host.dtype)
        cuda_driver.copy("DtoH", self._device, dense.ctypes.data, self.address, dense.nbytes, self._stream)
        if not is_dense:
            self.host[...] = dense


class _CopyStream:
    def __init__(self, device_id: int) -> None:
        with cuda_driver.on_device(device_id):
            self.handle = int(cuda_driver.call("cuStreamCreate", _NON_BLOCKING))
        weakref.finalize(self, cuda_driver.bindings().cuStreamDestroy, self.handle).atexit = False  # type: ignore[misc]


class _CopyStreams(threading.local):
    """Each thread has its own streams for copies, so that its uploads never wait for another thread's kernels."""

    def __init__(self) -> None:
        self._by_device: dict[int, Any] = {}

    def on(self, device_id: int) -> _CopyStream:
        if device_id not in self._by_device:
            self._by_device[device_id] = _CopyStream(device_id)
        return self._by_device[device_id]


_copy_streams = _CopyStreams()
