"""The public functions that make unchangeable copies of arrays, of which fusec can then know more."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.casting import dtype_of
from fusec.frontend.seals import seal_of
from fusec.frontend.subclasses import has_own_arithmetic
from fusec.runtime.arrays import library_of
from fusec.runtime.arrays.sealed import sealed


def index(array: Any, /) -> Any:
    """An unchangeable copy of an index array, in the same library. Calls check and invert it only once."""
    return _sealed("index", array)


def constant(array: Any, /) -> Any:
    """An unchangeable copy whose values a trace can see. Where most are 0, those are no terms of a sum at all."""
    return _sealed("constant", array)


def _sealed(name: str, array: Any) -> Any:
    if type(array).__module__.startswith("fusec.frontend."):  # inside a fused function it is only a copy
        return copy.deepcopy(array)
    if isinstance(array, list | tuple | range | int | float | complex | np.generic):
        array = np.asarray(array, int if name == "index" and not np.size(array) else None)
    kind: type = type(array)
    if not library_of(kind) or has_own_arithmetic(kind):
        raise FusecTypeError(f"{name} takes a list, or an array of NumPy, CuPy or PyTorch, not {kind.__name__}")
    if dtype_of(array.dtype).kind not in "iu" and name == "index":
        raise FusecTypeError(f"index takes integers, not {dtype_of(array.dtype)}: other arrays are for fusec.constant")
    is_constant = name == "constant"
    return array if (seal := seal_of(array)) and seal.is_constant == is_constant else sealed(array, is_constant)
