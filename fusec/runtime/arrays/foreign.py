"""Libraries whose arrays are only borrowed. Their calls use NumPy's or CuPy's workspace, and CuPy's stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fusec.ir.dtypes import DType
from fusec.runtime.arrays.base import Allocator, Library, NativeLibrary, Run, Strided
from fusec.runtime.arrays.dlpack import Bfloat16Exporter
from fusec.runtime.devices import streams
from fusec.support.scripts import Script


class ForeignArray:
    """Memory that stands in for an array during one call: borrowed from a library, or uploaded from the host."""

    def __init__(self, strided: Strided, owner: object) -> None:
        self.strided, self.address, self.owner = strided._replace(is_borrowed=True), strided.address, owner
        self.kind = self.strided._replace(address=0)
        """The array's part of a call's signature."""

    def arrive(self) -> None:
        """Runs just before the first launch that reads the array."""


class BorrowedArray(ForeignArray):
    """Memory that a library has exported. If it named a `stream`, its later work there must wait for the call."""

    def __init__(self, strided: Strided, owner: object, is_writable: bool, stream: int | None = None) -> None:
        super().__init__(strided, owner)
        self.is_writable, self.stream = is_writable, stream


class Foreign(Library):
    """A library that can only export its arrays, so a call's results are arrays of the native library."""

    name = "a foreign library"
    precedence = 1

    def __init__(self, native: Library) -> None:
        self._native, self.device_id = native.native, native.device_id

    @property
    def native(self) -> NativeLibrary:
        return self._native

    def allocator(self, dense: Strided) -> Allocator:
        return self._native.allocator(dense)

    def workspace_allocator(self, size: int) -> Allocator:
        return self._native.workspace_allocator(size)

    def current_device(self) -> int | None:
        return self._native.current_device()

    def select_device(self) -> AbstractContextManager[Any]:
        return self._native.select_device()

    def stream(self) -> int:
        return self._native.stream()

    def emit_stream(self, script: Script) -> str:
        return self._native.emit_stream(script)

    def synchronize(self) -> None:
        self._native.synchronize()

    def finishing(self, run: Run) -> Run:
        def finished(values: Sequence[Any], arguments: Sequence[Any]) -> Any:
            with self.select_device():
                try:
                    return run(values, arguments)
                finally:
                    if self.device_id is not None:
                        self._give_back(self.device_id, [each for each in values if isinstance(each, BorrowedArray)])

        return finished

    def _give_back(self, device_id: int, borrowed: list[BorrowedArray]) -> None:
        """Makes the exporters' later use of their memory come after the call."""
        for stream in {each.stream for each in borrowed if each.stream is not None}:
            streams.order(device_id, self.stream(), stream)
        if borrowed:  # an exporter would hand out its memory again without waiting for this stream
            streams.hold(device_id, self.stream(), borrowed)


class Importing(Foreign):
    """A library of the array API standard. It takes over results by DLPack, which also orders the streams."""

    precedence = 2

    def __init__(self, native: Library, name: str, from_dlpack: Callable[[Any], Any]) -> None:
        super().__init__(native)
        self.name, self._from_dlpack = name, from_dlpack

    def result_allocator(self, dense: Strided) -> Allocator:
        allocate, address_of = self.allocator(dense)
        if self.device_id is not None:
            return allocate, address_of
        reserve, start_of = self.workspace_allocator(dense.nbytes)

        def aligned() -> np.ndarray:
            """Starts the result on a cache line, since an importer may otherwise copy it."""
            offset = start_of(memory := reserve()) - address_of(memory)
            return np.ndarray(dense.shape, dense.dtype.numpy, memory, offset, dense.strides)

        return aligned, address_of

    def emit_result(self, script: Script, array: str, rank: int) -> str:
        return f"{script.name(self._adopt)}({array})"

    def _adopt(self, result: Any) -> Any:
        """Turns a result of the native library into one of this library."""
        return self._from_dlpack(Bfloat16Exporter(result) if result.dtype.name == DType.BFLOAT16.label else result)
