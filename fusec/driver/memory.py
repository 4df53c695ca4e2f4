"""How much memory a call's workspace may take: by the option `memory_limit`, and by what is free."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from sys import maxsize
from typing import NamedTuple

from fusec.errors import FusecValueError

_DEFAULT_FRACTION = 0.8
SURELY_FREE = 64 << 20
"""Asking what is free takes as long as binding a call, so by default this much is taken to be free."""


class MemoryLimit(NamedTuple):
    """A number of bytes, or else a fraction of the memory that is free."""

    bytes: int | None = None
    fraction: float = 1


class OverLimit(FusecValueError):
    """No plan meets the memory limit."""

    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes
        """The limit that the message names."""


class NotEnoughMemory(OverLimit, MemoryError):
    """No plan that the default limit allows fits in what is free."""


class FreeMemory:
    """What a workspace could have. It is measured when it is first needed, and once more if caches are released."""

    def __init__(self, measure: Callable[[], int], release_caches: Callable[[], None] | None = None) -> None:
        self._measure, self._release_caches = measure, release_caches
        self._bytes: int | None = None

    @property
    def bytes(self) -> int:
        if self._bytes is None:
            self._bytes = max(0, self._measure())
        return self._bytes

    def reclaim(self) -> None:
        if self._release_caches:
            self._release_caches()
            self._release_caches = self._bytes = None


@dataclass(frozen=True)
class Room:
    """The memory that one call's workspace may take."""

    limit: MemoryLimit | None
    free: FreeMemory
    held: int = 0
    """Other bytes that the limit covers."""

    @property
    def is_default(self) -> bool:
        return self.limit is None

    @property
    def bytes(self) -> int:
        limit = self.limit or MemoryLimit(fraction=_DEFAULT_FRACTION)
        return (int(self.free.bytes * limit.fraction) if limit.bytes is None else limit.bytes) - self.held

    @property
    def given(self) -> int:
        """The bytes that the user allows, which is no limit by default."""
        return maxsize if self.is_default else self.bytes

    def admits(self, size: int) -> bool:
        """Whether the size is within the limit. Before a fraction of what is free falls short, caches are released."""
        if (self.is_default and size <= SURELY_FREE) or size <= self.bytes:
            return True
        if self.limit is None or self.limit.bytes is None:
            self.free.reclaim()
        return size <= self.bytes

    def without(self, held: int) -> Room:
        return replace(self, held=self.held + held)

    def of_size(self, size: int) -> Room:
        """The room under a `memory_limit` that leaves so many bytes."""
        return replace(self, limit=MemoryLimit(max(0, size + self.held)))

    def measured(self, wanted: int) -> Room:
        """A copy that another process can use. It can release no caches, so that is done now if the bytes need it."""
        self.admits(wanted)
        return replace(self, free=FreeMemory(partial(int, self.free.bytes)))

    def require(self, needed: int) -> None:
        """Raises if the user has given a limit, and the bytes do not meet it."""
        if not (self.is_default or self.admits(needed)):
            raise OverLimit(
                f"no slicing of this chain meets memory_limit: the least that works is {needed + self.held} bytes,"
                f" and the limit is {self.bytes + self.held}",
                needed + self.held,
            )
