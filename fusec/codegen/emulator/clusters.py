"""The blocks of a cluster run one after the other here, so each leaves its shared memory behind for the later ones."""

from __future__ import annotations

import numpy as np

from fusec.errors import CompilerFault


class Cluster:
    def __init__(self, size: int, arena: np.ndarray) -> None:
        self._size, self._arena = size, arena
        self._arenas: list[list[np.ndarray]] = []
        """For each block so far, its shared memory at each of the cluster's barriers."""

    def begin_block(self) -> None:
        self._arenas = [*self._arenas, []] if len(self._arenas) < self._size else [[]]

    def barrier(self) -> None:
        self._arenas[-1].append(self._arena.copy())

    def end_block(self) -> None:
        if len(self._arenas[-1]) != len(self._arenas[0]):
            raise CompilerFault("the blocks of a cluster meet different numbers of its barriers")

    def read(self, rank: int, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The elements at these addresses of an earlier block."""
        passed, places = len(self._arenas[-1]), addresses // dtype.itemsize
        if not 0 <= rank < len(self._arenas) - 1:
            raise CompilerFault(f"block {rank} is not an earlier one of the cluster")
        if not 0 < passed < len(theirs := self._arenas[rank]):
            raise CompilerFault("another block's shared memory is read with no barrier before and after")
        before, after = (each.view(dtype)[places] for each in theirs[passed - 1 : passed + 1])
        if before.tobytes() != after.tobytes():
            raise CompilerFault("another block's shared memory is read while that block writes it")
        return before
