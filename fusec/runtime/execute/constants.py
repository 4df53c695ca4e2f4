"""Data that a bound call keeps on its device, for as long as the call lasts."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

import numpy as np

from fusec.ir.graph import Tensor
from fusec.runtime.devices import cuda_driver, streams


class Constant:
    """The bytes of a dense host array, at an `address` on the host or on a GPU."""

    def __init__(self, values: np.ndarray, device_id: int | None) -> None:
        self.values, self.address = values, values.ctypes.data
        if device_id is not None and values.nbytes:
            with cuda_driver.on_device(device_id):
                self.address = int(cuda_driver.call("cuMemAlloc", values.nbytes))
            weakref.finalize(self, _free, device_id, self.address).atexit = False  # type: ignore[misc]
            _upload(values, device_id, self.address)


def _upload(values: np.ndarray, device_id: int, address: int) -> None:
    """On a stream of its own, the copy neither waits for the program's work nor disturbs the capture of a graph."""
    with cuda_driver.on_device(device_id):
        stream = streams.new_stream(device_id)
        try:
            cuda_driver.copy("HtoD", device_id, address, values.ctypes.data, values.nbytes, stream)
        finally:
            cuda_driver.call("cuStreamDestroy", stream)


def placed(constants: Mapping[Tensor, np.ndarray], device_id: int | None) -> dict[str, Constant]:
    return {tensor.name: Constant(values, device_id) for tensor, values in constants.items()}


def _free(device_id: int, address: int) -> None:
    with cuda_driver.on_device(device_id):
        cuda_driver.bindings().cuMemFree(address)
