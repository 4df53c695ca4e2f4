"""Host arrays in a call on a GPU. Each is copied whole just before its first use, unless the call streams it."""

from __future__ import annotations

from math import gcd

import numpy as np

from fusec.runtime.arrays.base import Library, Origin, Strided
from fusec.runtime.arrays.foreign import ForeignArray
from fusec.runtime.devices import FIRST_MADE_UP_ADDRESS, cuda_driver, streams
from fusec.runtime.devices.copiers import copier_on

# The driver takes this much of pageable memory along with the command, and does not make the host wait.
_SMALL_BYTES = 64 << 10


class Upload(ForeignArray):
    """Stands for a host array's dense copy on a GPU. Its address is made up until a bound call has placed it."""

    def __init__(
        self, host: Strided, source: object, library: Library, name: str, others: list[Upload], is_out: bool
    ) -> None:
        """`others` are the call's earlier uploads."""
        assert library.device_id is not None
        self._library, self._device, self._stream = library, library.device_id, library.stream()
        streams.refuse_capture(self._device, self._stream, f"{name} is on the host")
        self.host, self._is_placed, self._is_due = host.as_numpy(), False, False
        self._memory: object = None
        self._is_fortran = self.host.flags.fnc
        dense = Strided.dense(library, host.dtype, host.shape, "F" if self._is_fortran else "C")
        address = others[-1].address + 16 * (others[-1].host.nbytes // 16 + 1) if others else FIRST_MADE_UP_ADDRESS
        is_shared = is_out and any(np.may_share_memory(self.host, each.host) for each in others)
        origin = Origin(host.strides, gcd(host.address, host.dtype.itemsize), is_shared)
        super().__init__(
            dense._replace(address=address, swapped=host.swapped, pending=host.pending, origin=origin), source
        )

    def stay_on_host(self) -> None:
        self.address, self._is_placed = self.host.ctypes.data, True

    def allocate(self) -> None:
        """A call does so before anything runs, so that a shortage shows in time."""
        if self._is_placed:
            return
        allocate, address_of = self._library.workspace_allocator(self.host.nbytes)
        self._memory = allocate()
        self.address, self._is_placed, self._is_due = address_of(self._memory), True, bool(self.host.size)
        if self.host.nbytes > _SMALL_BYTES:
            # Kernels that are already queued may still use memory that the pool has taken back.
            with cuda_driver.on_device(self._device):
                self._vacated = streams.event_on(self._stream)

    def arrive(self) -> None:
        if not self._is_due:
            return
        with cuda_driver.on_device(self._device):
            if self.host.nbytes <= _SMALL_BYTES:
                # It is copied because it may be pinned, and the GPU would then read it after the call.
                dense = np.array(self._in_c_order, order="C")
                cuda_driver.call("cuMemcpyHtoDAsync", self.address, dense.ctypes.data, dense.nbytes, self._stream)
            else:
                with copier_on(self._device) as copier:
                    self._vacated.hold_back(copier.upward)
                    copier.upload(self.address, self._in_c_order)
        self._is_due = False

    def copy_back(self) -> None:
        """Waits for the call's kernels, and copies the array back to the host. A streamed one is there already."""
        if self._memory is None or not self.host.size:
            return
        if self.host.nbytes <= _SMALL_BYTES:  # a Copier's streams and events would take longer than the copy
            dense = np.empty(self._in_c_order.shape, self.host.dtype)
            cuda_driver.copy("DtoH", self._device, dense.ctypes.data, self.address, dense.nbytes, self._stream)
            np.copyto(self._in_c_order, dense)
        else:
            with cuda_driver.on_device(self._device), copier_on(self._device) as copier:
                streams.order(self._device, self._stream, copier.downward)
                copier.download(self._in_c_order, self.address)

    @property
    def _in_c_order(self) -> np.ndarray:
        return self.host.T if self._is_fortran else self.host
