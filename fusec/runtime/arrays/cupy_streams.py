"""Keeps a CuPy stream alive while its kernels may still use a workspace that is back in the pool.

The pool knows a stream only by its handle. The driver gives that to a new stream as soon as the old one is destroyed,
even if it still has work, and the two would then share the workspace.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from fusec.runtime.devices import streams


class StreamKeeper:
    """Streams are known by their ids, since two objects with one handle compare equal."""

    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self._kept: dict[int, Any] = {}
        self._met = WeakValueDictionary[int, Any]()

    def lend(self, memory: Any, stream: Any) -> Loan:
        """Only a new stream has the others looked at, so a program that keeps to its streams never pays for that."""
        if id(stream) not in self._met:
            self._met[id(stream)] = stream
            self._drop_idle()
        return Loan(memory, stream, self._kept)

    def _drop_idle(self) -> None:
        for key in list(self._kept):
            # It is taken out first, so that work which comes after the question puts it back.
            stream = self._kept.pop(key, None)
            if stream is not None and streams.is_busy(self._device_id, stream.ptr):
                self._kept[key] = stream


class Loan:
    """Memory of the pool. It dies after its call's last launch, and the stream is then kept."""

    def __init__(self, memory: Any, stream: Any, kept: dict[int, Any]) -> None:
        self.ptr, self._memory, self._stream, self._kept = memory.ptr, memory, stream, kept

    def __del__(self) -> None:
        self._kept[id(self._stream)] = self._stream
