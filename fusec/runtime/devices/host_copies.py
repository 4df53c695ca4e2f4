"""Copies between host arrays, on several threads. One thread is several times slower than the bus to a GPU."""

from __future__ import annotations

import threading
from contextlib import suppress
from queue import SimpleQueue

import numpy as np

# An interrupt can strike within an executor's Future, and leave its lock taken. This queue takes one step.
_waiting: SimpleQueue[HostCopy] = SimpleQueue()
_helpers: list[threading.Thread] = []


class HostCopy:
    """It is made by the first thread that gets to it: a helper, or the one that needs it finished."""

    def __init__(self, target: np.ndarray, source: np.ndarray) -> None:
        self._arrays: tuple[np.ndarray, np.ndarray] | None = target, source
        self._lock = threading.Lock()

    def start(self, threads: int) -> None:
        with suppress(RuntimeError):  # no thread can be started from an exit handler, and `finish` needs none
            while len(_helpers) < threads:
                (helper := threading.Thread(target=_help, name="fusec copies", daemon=True)).start()
                _helpers.append(helper)
        _waiting.put(self)

    def finish(self) -> None:
        with self._lock:
            if self._arrays:
                np.copyto(*self._arrays)
                self._arrays = None

    def cancel(self) -> None:
        """Afterwards no thread touches the arrays."""
        with self._lock:
            self._arrays = None


def _help() -> None:
    while True:
        with suppress(Exception):  # the copy stays undone, so the thread that needs it meets the same error
            _waiting.get().finish()
