"""CuPy's arrays, pool and streams."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

from fusec.errors import DeviceError
from fusec.frontend.casting import dtype_of
from fusec.runtime.arrays.base import Allocator, Library, NativeLibrary, Strided, adapter
from fusec.runtime.arrays.cupy_streams import StreamKeeper
from fusec.runtime.devices.stream_pool import StreamPool
from fusec.runtime.devices.streams import PER_THREAD
from fusec.support.scripts import Script

_ARRAY_ADDRESS, _MEMORY_ADDRESS = attrgetter("data.ptr"), attrgetter("ptr")
# An allocator that does not pool smaller blocks does not pool the call's results either.
_WORTH_POOLING = 1 << 20


class CuPy(NativeLibrary):
    name = "CuPy"
    array_class = "cupy", "ndarray"
    device_id: int

    def __init__(self, device_id: int) -> None:
        import cupy

        self.device_id, self._cupy = device_id, cupy
        self.current_device = cupy.cuda.runtime.getDevice  # type: ignore[method-assign]
        self._current_stream = cupy.cuda.get_current_stream
        self._unpooled: tuple[Any, int] = None, 0
        """An allocator, and the least size for which it has been seen to call `cudaMalloc`."""
        self._pool: StreamPool | None = None
        self._keeper = StreamKeeper(device_id)

    @staticmethod
    def emit_signature(script: Script, array: str, address: str) -> str:
        script.lines.append(f"{address} = ({array}_data := {array}.data).ptr")
        return f"{array}_data.device_id, {array}.dtype, {array}.shape, {array}.strides"

    @staticmethod
    def describe(array: Any) -> Strided:
        library, dtype = adapter(CuPy, array.data.device_id), array.dtype
        return Strided(library, dtype_of(dtype), array.shape, array.strides, array.data.ptr, not dtype.isnative)

    def allocator(self, dense: Strided) -> Allocator:
        layout = () if dense.order == "C" else (None, None, dense.order)
        # As in NumPy, `__new__` does all the work. It takes a scalar type sooner than a dtype.
        kind = self._cupy.ndarray
        return partial(kind.__new__, kind, dense.shape, dense.dtype.numpy.type, *layout), _ARRAY_ADDRESS

    def workspace_allocator(self, size: int) -> Allocator:
        return self._retrying(partial(self._workspace, size), size), _MEMORY_ADDRESS

    def _workspace(self, size: int) -> Any:
        """The default streams are never destroyed, and the life of an ExternalStream is not CuPy's to end."""
        stream = self._current_stream(self.device_id)
        memory = self._pooled(size, stream) if size >= _WORTH_POOLING else self._cupy.cuda.alloc(size)
        if stream.ptr > PER_THREAD and isinstance(stream, self._cupy.cuda.Stream):
            return self._keeper.lend(memory, stream)
        return memory

    def _pooled(self, size: int, stream: Any) -> Any:
        """Some allocators, such as GPU4PySCF's, do not pool large blocks, and freeing one waits for the whole GPU."""
        cuda, (unpooled, least) = self._cupy.cuda, self._unpooled
        if self._pool and size >= least and cuda.get_allocator() is unpooled:
            return self._pool.allocate(size, stream)
        memory = cuda.alloc(size)
        if type(memory.mem) is cuda.Memory and StreamPool.is_supported(self.device_id):
            self._pool = self._pool or StreamPool(self.device_id)
            self._unpooled = cuda.get_allocator(), size
        return memory

    def release_caches(self) -> None:
        super().release_caches()
        if self._pool:
            self._pool.release()

    def free_bytes(self) -> int:
        cuda, default = self._cupy.cuda, self._cupy.get_default_memory_pool()
        pool = getattr(cuda.get_allocator(), "__self__", None)
        with self.select_device():
            free = cuda.runtime.memGetInfo()[0]
            if pool is default:
                # A workspace is one block. Only `release_caches` joins the pool's free blocks with the GPU's.
                free = max(free, pool.free_bytes())
            elif isinstance(pool, cuda.MemoryPool | cuda.MemoryAsyncPool):
                free += pool.free_bytes()
            else:  # a function, such as GPU4PySCF's, that takes some requests to the default pool and some past it
                pool = default
            return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def select_device(self) -> AbstractContextManager[Any]:
        return self._cupy.cuda.Device(self.device_id)

    def stream(self) -> int:
        return self._current_stream(self.device_id).ptr

    def emit_stream(self, script: Script) -> str:
        return f"{script.name(self._current_stream)}({self.device_id}).ptr"

    def synchronize(self) -> None:
        self._current_stream(self.device_id).synchronize()


def current_cupy(needer: str, device_id: int | None = None, address: int = 0) -> Library:
    """CuPy's adapter for the given GPU, or else for the one that holds the address, or else for the current one.

    `needer` says in an error what needed CuPy.
    """
    try:
        import cupy

        runtime = cupy.cuda.runtime
        if device_id is None:
            device_id = runtime.pointerGetAttributes(address).device if address else runtime.getDevice()
    except ImportError as error:
        raise DeviceError(f"{needer} needs CuPy: install fusec with its extra cuda13 or cuda12") from error
    except RuntimeError as error:
        raise DeviceError(f"{needer} needs an NVIDIA GPU: install its driver, if there is one ({error})") from error
    if device_id < 0:
        raise DeviceError(f"{needer} is at an address that no GPU knows")
    return adapter(CuPy, device_id)
