"""Large host arrays take the memory of dead ones, since the system would clear each page of new memory."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import cache

import numpy as np

from fusec.runtime.arrays.base import CACHE_LINE, Strided
from fusec.support.limits import free_host_bytes

# C's allocator recycles smaller blocks itself.
_LEAST_BYTES = 32 << 20
_MOST_BYTES = 1 << 30
_SHARE_OF_MEMORY = 32


class _Block:
    """A block of memory, and the array that all its views keep alive."""

    def __init__(self, memory: np.ndarray, borrower: np.ndarray) -> None:
        self.memory, self.borrower = memory, weakref.ref(borrower)


_blocks: list[_Block] = []
"""The latest ones, oldest first. A thread takes one by removing it, which needs no lock that a fork could copy."""


def is_recycled(size: int) -> bool:
    return _LEAST_BYTES <= size <= _kept_bytes()


def recycled_array(dense: Strided) -> np.ndarray:
    """An array that starts on a cache line, in memory that no other array uses."""
    block = _take(dense.nbytes + CACHE_LINE)
    # Through a memoryview, NumPy makes this array the base of every view, and not the block.
    borrower = np.frombuffer(block.data, np.uint8)
    _blocks.append(_Block(block, borrower))
    _forget_oldest()
    return np.ndarray(dense.shape, dense.dtype.numpy, borrower, -block.ctypes.data % CACHE_LINE, dense.strides)


def _take(size: int) -> np.ndarray:
    for each in _blocks[::-1]:
        if each.memory.size == size and each.borrower() is None:
            with suppress(ValueError):  # another thread was first
                _blocks.remove(each)
                return each.memory
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        _blocks.clear()  # frees those of dead arrays
    return np.empty(size, np.uint8)


def _forget_oldest() -> None:
    """A forgotten block is freed as soon as its borrower is."""
    while sum([each.memory.size - CACHE_LINE for each in _blocks[:]]) > _kept_bytes():
        del _blocks[:1]


@cache
def _kept_bytes() -> int:
    return min(_MOST_BYTES, free_host_bytes() // _SHARE_OF_MEMORY)
