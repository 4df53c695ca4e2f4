"""Copies between host arrays of any strides and dense memory on a GPU, beside the kernels that run there."""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fusec.ir.integers import ceil_div
from fusec.runtime.devices import cuda_driver, streams
from fusec.runtime.devices.host_copies import HostCopy
from fusec.support.limits import core_count

# More threads than this only contend for the host's memory.
_MOST_THREADS = 12
# A chunk must take much longer to copy than to hand to a thread.
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 1 << 20, 8 << 20


class _PinnedBuffer:
    """One chunk passes through it at a time."""

    def __init__(self) -> None:
        self.address = int(cuda_driver.call("cuMemHostAlloc", _MOST_CHUNK_BYTES, 0))
        self._bytes = memoryview((ctypes.c_uint8 * _MOST_CHUNK_BYTES).from_address(self.address))
        self.crossed = streams.Event()
        """It follows the buffer's last copy to or from the GPU."""
        self.host_copy: HostCopy | None = None

    def like(self, chunk: np.ndarray) -> np.ndarray:
        return np.ndarray(chunk.shape, chunk.dtype, self._bytes)

    def finish_host_copy(self) -> None:
        if self.host_copy:
            self.host_copy.finish()


class Copier:
    """A stream for each direction, and a ring of pinned buffers. On the GPU, all arrays lie in C order.

    Its methods need the GPU's context to be current.
    """

    def __init__(self, device_id: int) -> None:
        self.device_id, self.threads = device_id, 1
        self.upward, self.downward = streams.new_stream(device_id), streams.new_stream(device_id)
        self._ring: list[_PinnedBuffer] = []
        self._turn = 0

    def upload(self, address: int, host: np.ndarray) -> None:
        """Enqueues the copy on `upward`. The host array may be read until that stream has got there."""
        if _is_dense_and_pinned(host):
            cuda_driver.call("cuMemcpyHtoDAsync", address, host.ctypes.data, host.nbytes, self.upward)
            return
        filling: deque[tuple[_PinnedBuffer, int, int]] = deque()
        for chunk in self._chunks(host):
            if len(filling) == self.threads:
                self._send(*filling.popleft())
            buffer = self._free_buffer()
            self._begin_host_copy(buffer, buffer.like(chunk), chunk, is_alone=chunk.nbytes == host.nbytes)
            filling.append((buffer, address, chunk.nbytes))
            address += chunk.nbytes
        for each in filling:
            self._send(*each)

    def download(self, host: np.ndarray, address: int) -> None:
        """Copies after the work that `downward` has been told to wait for. The copy has ended on return."""
        if _is_dense_and_pinned(host):
            cuda_driver.call("cuMemcpyDtoHAsync", host.ctypes.data, address, host.nbytes, self.downward)
            cuda_driver.call("cuStreamSynchronize", self.downward)
            return
        arriving: deque[tuple[_PinnedBuffer, np.ndarray, bool]] = deque()
        for chunk in self._chunks(host):
            if len(arriving) == self.threads:
                self._receive(*arriving.popleft())
            buffer = self._free_buffer()
            cuda_driver.call("cuMemcpyDtoHAsync", buffer.address, address, chunk.nbytes, self.downward)
            buffer.crossed.record(self.downward)
            arriving.append((buffer, chunk, chunk.nbytes == host.nbytes))
            address += chunk.nbytes
        for each in arriving:
            self._receive(*each)
        for buffer in self._ring:
            buffer.finish_host_copy()

    def come_to_rest(self) -> None:
        """Afterwards no copy is in flight, on the host or on the GPU."""
        for buffer in self._ring:
            if buffer.host_copy:
                buffer.host_copy.cancel()
        with cuda_driver.on_device(self.device_id):
            for stream in (self.upward, self.downward):
                cuda_driver.call("cuStreamSynchronize", stream)
        self._turn = 0

    def _chunks(self, host: np.ndarray) -> Iterator[np.ndarray]:
        size = min(max(ceil_div(host.nbytes, self.threads), _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES)
        return _in_chunks(host, size) if host.size else iter(())

    def _free_buffer(self) -> _PinnedBuffer:
        """Half of the ring can be with the host's threads while the other half is with the GPU."""
        place, self._turn = self._turn, (self._turn + 1) % (2 * self.threads)
        if place == len(self._ring):
            self._ring.append(_PinnedBuffer())
        buffer = self._ring[place]
        buffer.crossed.synchronize()
        buffer.finish_host_copy()
        return buffer

    def _begin_host_copy(self, buffer: _PinnedBuffer, target: np.ndarray, source: np.ndarray, is_alone: bool) -> None:
        buffer.host_copy = HostCopy(target, source)
        if self.threads > 1 and not is_alone:
            buffer.host_copy.start(self.threads)

    def _send(self, buffer: _PinnedBuffer, address: int, size: int) -> None:
        buffer.finish_host_copy()
        cuda_driver.call("cuMemcpyHtoDAsync", address, buffer.address, size, self.upward)
        buffer.crossed.record(self.upward)

    def _receive(self, buffer: _PinnedBuffer, chunk: np.ndarray, is_alone: bool) -> None:
        buffer.crossed.synchronize()
        self._begin_host_copy(buffer, chunk, buffer.like(chunk), is_alone)


_idle: defaultdict[int, list[Copier]] = defaultdict(list)


@contextmanager
def copier_on(device_id: int, cores: int | None = None) -> Iterator[Copier]:
    """A Copier that no other call has. However the block is left, all its copies have ended by then."""
    try:
        copier = _idle[device_id].pop()
    except IndexError:
        copier = Copier(device_id)
    copier.threads = min(cores or _MOST_THREADS, core_count(), _MOST_THREADS)
    try:
        yield copier
    finally:
        interrupt = None
        while True:
            try:
                copier.come_to_rest()
                break
            except KeyboardInterrupt as caught:  # the caller is about to free what the copies read and write
                interrupt = caught
        _idle[device_id].append(copier)
        if interrupt:
            raise interrupt


def _in_chunks(array: np.ndarray, most_bytes: int) -> Iterator[np.ndarray]:
    """Views that have the array's elements in C order, one after another."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if rows := most_bytes // (array.nbytes // len(array)):
        yield from (array[first : first + rows] for first in range(0, len(array), rows))
    else:
        yield from (chunk for row in array for chunk in _in_chunks(row, most_bytes))


def _is_dense_and_pinned(host: np.ndarray) -> bool:
    first = host.ctypes.data
    return bool(host.size) and host.flags.c_contiguous and _is_pinned(first) and _is_pinned(first + host.nbytes - 1)


def _is_pinned(address: int) -> bool:
    """The driver refuses to tell of memory that it has neither allocated nor registered."""
    driver = cuda_driver.bindings()
    status, kind = driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    return not status and int(kind) == int(driver.CUmemorytype.CU_MEMORYTYPE_HOST)
