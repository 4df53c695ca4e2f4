"""NumPy's arrays, which are always on the host."""

from __future__ import annotations

import ctypes
import sys
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecValueError
from fusec.frontend.casting import dtype_of
from fusec.frontend.source import Target
from fusec.runtime.arrays.base import Allocator, Library, NativeLibrary, Strided
from fusec.runtime.arrays.recycling import is_recycled, recycled_array
from fusec.support.scripts import Script

# An ndarray's address is the first field of its C struct, and `array.ctypes.data` takes eight times as long.
_word_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__


class NumPy(NativeLibrary):
    name = "NumPy"
    array_class = "numpy", "ndarray"

    @staticmethod
    def describe(array: Any) -> Strided:
        address = _address_of(array)
        return Strided(NUMPY, dtype_of(array.dtype), array.shape, array.strides, address, not array.dtype.isnative)

    @staticmethod
    def emit_signature(script: Script, array: str, address: str) -> str:
        script.lines.append(f"{address} = {script.name(_word_at)}(id({array}) + {_OBJECT_HEADER}).value")
        return f"{array}.dtype, {array}.shape, {array}.strides"

    def claim(self, array: Any, target: Target) -> None:
        if not array.flags.writeable:
            raise target.refusal("{} is read-only")

    def emit_result(self, script: Script, array: str, rank: int) -> str:
        """NumPy gives scalars in place of arrays of rank 0."""
        return array if rank else f"{array}[()]"

    def allocator(self, dense: Strided) -> Allocator:
        if dense.nbytes > sys.maxsize:
            raise FusecValueError(f"a result of shape {dense.shape} is too large for any memory")
        if is_recycled(dense.nbytes):
            return partial(recycled_array, dense), _address_of
        return partial(np.empty, dense.shape, dense.dtype.numpy, dense.order), _address_of


NUMPY: Library = NumPy()


def _address_of(array: np.ndarray) -> int:
    return _word_at(id(array) + _OBJECT_HEADER).value
