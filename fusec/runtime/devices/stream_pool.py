"""Workspace from one of the driver's stream-ordered pools, for allocators that have no pool of their own.

The driver takes back the pool's unused memory whenever another allocation of the process needs it.
"""

from __future__ import annotations

from typing import Any

from fusec.runtime.devices import cuda_driver

# Programs size their own arrays by what is free, so the pool keeps only a small share of the GPU between calls.
_KEPT_SHARE = 1 / 32


class StreamPool:
    def __init__(self, device_id: int) -> None:
        driver, self.device_id = cuda_driver.bindings(), device_id
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device_id
        kept_bytes = int(_KEPT_SHARE * cuda_driver.call("cuDeviceTotalMem", cuda_driver.call("cuDeviceGet", device_id)))
        with cuda_driver.on_device(device_id):
            self._handle = cuda_driver.call("cuMemPoolCreate", properties)
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        cuda_driver.call("cuMemPoolSetAttribute", self._handle, threshold, driver.cuuint64_t(kept_bytes))

    @staticmethod
    def is_supported(device_id: int) -> bool:
        attribute = cuda_driver.bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        return bool(cuda_driver.call("cuDeviceGetAttribute", attribute, cuda_driver.call("cuDeviceGet", device_id)))

    def allocate(self, size: int, stream: Any) -> Block:
        """`stream` is an object whose `ptr` is the handle."""
        driver = cuda_driver.bindings()
        with cuda_driver.on_device(self.device_id):
            status, address = driver.cuMemAllocFromPoolAsync(size, self._handle, stream.ptr)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(f"the GPU has no room for {size:,} bytes of workspace")
        if status:
            raise cuda_driver.refusal("cuMemAllocFromPoolAsync", status)
        return Block(self.device_id, int(address), stream)

    def release(self) -> None:
        """Hands the unused memory back to the GPU."""
        cuda_driver.call("cuMemPoolTrimTo", self._handle, 0)


class Block:
    """Memory that is freed behind the work which its stream has been given by the time this object dies."""

    def __init__(self, device_id: int, address: int, stream: Any) -> None:
        self._device_id, self.ptr, self._stream = device_id, address, stream

    def __del__(self) -> None:
        with cuda_driver.on_device(self._device_id):
            cuda_driver.call("cuMemFreeAsync", self.ptr, self._stream.ptr)
