"""What the keys between square brackets mean, where NumPy and PyTorch differ too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.errors import FusecIndexError, FusecTypeError
from fusec.frontend.tracing.context import classes
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.operations.creation import array_of
from fusec.frontend.tracing.operations.gathers import Selection, select
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, has_array, is_number, pinned
from fusec.ir.dtypes import DType

ALL = slice(None)


def is_array(key: Any) -> bool:
    return not (key is None or key is ... or isinstance(key, slice) or is_number(key))


def is_mask(key: Any) -> bool:
    return isinstance(key, TracedArray) and key.ir_dtype is DType.BOOL


def acts_as_number(index: TracedArray) -> bool:
    """Whether the library may take this index for an integer, and so give a view. NumPy does that for its scalars."""
    if index.shape or index.ir_dtype.kind not in "iu":
        return False
    if recording().is_torch:
        return index.ir_dtype is not DType.UINT8
    return any(issubclass(kind, np.generic) for kind in classes.possible_classes(index))


def one_for_each_axis(key: Any, shape: Sequence[int]) -> list[Any]:
    """The keys, with a None for each new axis. A mask whose values are known gives way to its index arrays."""
    if recording().is_torch and isinstance(key, list) and not all(map(is_number, key)):
        raise FusecTypeError("PyTorch takes a nested list for a tuple of indices: write a tuple, or use a tensor")
    given = [_with_traced_mask(each) for each in (key if isinstance(key, tuple) else [key])]
    if any(isinstance(each, bool | np.bool_) or (is_mask(each) and not each.shape) for each in given):
        raise FusecTypeError("indexing with True or False cannot be traced")
    dots = [number for number, each in enumerate(given) if each is ...] or [len(given)]
    spare = len(shape) - sum(each.ndim if is_mask(each) else each is not None and each is not ... for each in given)
    if spare < 0 or len(dots) > 1:
        raise FusecIndexError(f"too many indices for an array of shape {tuple(shape)}")
    keys: list[Any] = []
    each: Any
    for each in (*given[: dots[0]], *[ALL] * spare, *given[dots[0] + 1 :]):
        keys += _for_mask(each, shape[sum(earlier is not None for earlier in keys) :]) if is_mask(each) else [each]
    return keys


def _with_traced_mask(key: Any) -> Any:
    if isinstance(key, TracedArray) or not is_array(key):
        return key
    is_traced = has_array(key) or constants.is_tensor(key) or np.asarray(pinned(key)).dtype == bool
    return array_of(key) if is_traced else key


def _for_mask(mask: TracedArray, extents: Sequence[int]) -> list[Any]:
    if mask.shape != tuple(extents[: mask.ndim]):
        raise FusecIndexError(f"a mask of shape {mask.shape} does not fit axes of {tuple(extents[: mask.ndim])}")
    values = constants.host_values(mask)
    return [mask, *[ALL] * (mask.ndim - 1)] if values is None else [*np.nonzero(values)]


def without_arrays(keys: Sequence[Any]) -> list[Any]:
    return [ALL if is_array(each) else each for each in keys]


def selection_of(view: TracedArray, key: Any, keys: Sequence[Any]) -> Selection:
    """What the arrays among the keys choose from the view that the others have given. `key` is all, as written."""
    indices = {axis: each for axis, each in enumerate(each for each in keys if not is_number(each)) if is_array(each)}
    if not recording().is_torch:
        # The new axes come first unless all index arrays are adjacent. NumPy counts integers among them.
        written = key if isinstance(key, tuple) else [key]
        places = [number for number, each in enumerate(written) if is_number(each) or is_array(each)]
        return select(view, indices, min(indices) if places[-1] - places[0] < len(places) else 0)
    for each in indices.values():
        if not isinstance(each, list | tuple | range):
            check_tensor_subscripts(each)
    # PyTorch first applies the integers, and tensors of rank 0 with them.
    arrays = [axis for axis, each in indices.items() if getattr(each, "ndim", 1)] or [min(indices)]
    is_adjacent = all(axis in indices for axis in range(arrays[0], arrays[-1]))
    first = sum(axis not in indices for axis in range(arrays[0])) if is_adjacent else 0
    # It looks at an array of subscripts only if it has something to read, or could not have.
    unread = [axis for axis, each in indices.items() if view.shape[axis] and getattr(each, "ndim", 1)]
    return select(view, indices, first, unchecked=() if all(view.shape) else unread)


def check_tensor_subscripts(index: Any) -> None:
    if (dtype := array_of(index).ir_dtype) not in (DType.INT32, DType.INT64):
        raise FusecTypeError(f"indexing a tensor with {dtype} cannot be traced: use int32 or int64, or where()")
