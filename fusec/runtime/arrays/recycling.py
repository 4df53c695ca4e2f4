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


class _Loan:
    """A block of memory, and the array that all its views keep alive."""

    def __init__(self, block: np.ndarray, borrower: np.ndarray) -> None:
        self.block, self.borrower = block, weakref.ref(borrower)


_loans: list[_Loan] = []
"""The latest loans, oldest first. A thread takes one by removing it, which needs no lock that a fork could copy."""


def is_recycled(size: int) -> bool:
    return _LEAST_BYTES <= size <= _kept_bytes()


def recycled_array(dense: Strided) -> np.ndarray:
    """An array that starts on a cache line, in memory that no other array uses."""
    block = _take(dense.nbytes + CACHE_LINE)
    # Through a memoryview, NumPy makes this array the base of every view, and not the block.
    borrower = np.frombuffer(block.data, np.uint8)
    _loans.append(_Loan(block, borrower))
    _forget_oldest()
    return np.ndarray(dense.shape, dense.dtype.numpy, borrower, -block.ctypes.data % CACHE_LINE, dense.strides)


def _take(size: int) -> np.ndarray:
    for loan in _loans[::-1]:
        if loan.block.size == size and loan.borrower() is None:
            with suppress(ValueError):  # another thread was first
                _loans.remove(loan)
                return loan.block
    return np.empty(size, np.uint8)


def _forget_oldest() -> None:
    """A forgotten block is freed as soon as its borrower is."""
    while sum([loan.block.size - CACHE_LINE for loan in _loans[:]]) > _kept_bytes():
        del _loans[:1]


@cache
def _kept_bytes() -> int:
    return min(_MOST_BYTES, free_host_bytes() // _SHARE_OF_MEMORY)
