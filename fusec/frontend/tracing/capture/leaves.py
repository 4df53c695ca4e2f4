"""Leaves: the arrays and numbers of a call, which become arguments of the Graph."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from fusec.frontend.casting import SCALARS, as_dtype, dtype_of, is_scalar
from fusec.frontend.source import ArrayType
from fusec.frontend.subclasses import has_own_arithmetic, is_array_like, is_symbolic_tensor, plain_class
from fusec.frontend.tracing.capture.recipes import ABSENT

_SAMPLED = 64
_DLPACK_CUDA = (2, 13)  # device memory and managed memory
_WELL_KNOWN = {id(each): each for each in (*range(-5, 257), math.nan, math.inf, math.pi, math.e, np.nan, np.inf, np.pi)}


def is_leaf(value: Any) -> bool:
    """Whether the value is an array or a number."""
    kind: type = type(value)
    return _is_leaf(kind)


@lru_cache(maxsize=1024)
def _is_leaf(kind: type) -> bool:
    return (is_array_like(kind) or issubclass(kind, SCALARS)) and not issubclass(kind, str | bytes | Enum)


@lru_cache(maxsize=1024)
def is_plain_leaf(kind: type) -> bool:
    """Whether a trace can compute with it. An array with arithmetic of its own is read as any object is."""
    return _is_leaf(kind) and not has_own_arithmetic(kind)


def is_well_known(number: Any) -> bool:
    """Whether a function can come by this very object without being given it."""
    return id(number) in _WELL_KNOWN


def is_tensor_class(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def described_if_possible(leaf: Any) -> Any:
    """A leaf as a trace gets it: an array's ArrayType, and anything else as it is.

    Gives ABSENT for an array of an unknown dtype or layout. If it is an argument, the runtime says what is wrong.
    """
    try:
        return leaf if is_scalar(leaf) or not is_leaf(leaf) else _array_type(leaf)
    except Exception:
        return ABSENT


def _array_type(leaf: Any) -> ArrayType:
    if not (is_tensor_class(type(leaf)) or isinstance(getattr(leaf, "dtype", None), np.dtype)):
        if interface := getattr(leaf, "__cuda_array_interface__", None):
            return ArrayType(as_dtype(interface["typestr"]), tuple(interface["shape"]))
        leaf = _as_native(leaf)
    return ArrayType(dtype_of(leaf.dtype), (*map(example_of, leaf.shape),))


def example_of(extent: Any) -> int:
    """An extent, or the value that one of PyTorch's symbols has in its example. `int` would fix the symbol at that.

    A symbol that depends on a tensor's values has no example, and PyTorch then raises its own error.
    """
    hint = None if type(extent) is int else getattr(getattr(extent, "node", None), "hint", None)
    return int(extent if hint is None else hint)


def _as_native(array: Any) -> Any:
    if not hasattr(array, "__dlpack_device__"):
        return np.asarray(array)
    if array.__dlpack_device__()[0] in _DLPACK_CUDA:
        return __import__("cupy").from_dlpack(array)
    return np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)


def write_mark(leaf: Any) -> Any:
    """Something that changes if the array is filled anew: a tensor's version, or a sample of NumPy's elements."""
    if issubclass(type(leaf), np.ndarray):
        return leaf.flat[:: leaf.size // _SAMPLED + 1].tobytes()
    return leaf._version if is_tensor_class(type(leaf)) and not leaf.is_inference() else None


@lru_cache(maxsize=1024)
def outline_reader(kind: type) -> Callable[[Any], Any]:
    """The quickest function that gives all that a trace learns of such an array without asking."""
    if plain_class(kind) is None or is_symbolic_tensor(kind):
        return _array_type
    return attrgetter("shape", "dtype", "device") if is_tensor_class(kind) else attrgetter("shape", "dtype")
