"""Answers questions about how a traced array would lie in memory, where the eager array's layout is known.

That is so for an array from outside, for one that a library makes in a given order, and for the views of both.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import mul
from typing import Any, Protocol

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.operands import axes
from fusec.frontend.tracing.context.environment import Origin, environment
from fusec.ir.graph import Affine

_FLAGS = {
    **dict.fromkeys(("c_contiguous", "contiguous", "c"), "C"),
    **dict.fromkeys(("f_contiguous", "fortran", "f"), "F"),
    "forc": "CF",
}


class Array(Protocol):
    buffer: Any
    eager_origin: Origin | None
    subscripts: tuple[Affine, ...]

    @property
    def shape(self) -> tuple[int, ...]: ...


def strides_of(real: Any) -> tuple[int, ...]:
    """A real array's strides, in elements. One that is no whole number of them gives 0, which is never dense."""
    if hasattr(real, "stride"):
        return real.stride()
    return tuple([0 if each % real.itemsize else each // real.itemsize for each in real.strides])


def orders_of(real: Any) -> str:
    """The orders in which a real array is contiguous."""
    return _orders(real.shape, strides_of(real))


def _dense(shape: Sequence[int], order: str) -> list[int]:
    return [prod(shape[axis + 1 :] if order == "C" else shape[:axis]) for axis in range(len(shape))]


def _orders(shape: Sequence[int], strides: Sequence[int]) -> str:
    def is_dense(order: str) -> bool:
        return 0 in shape or all(n == 1 or own == dense for n, own, dense in zip(shape, strides, _dense(shape, order)))

    return "".join(filter(is_dense, "CF"))


def orders(array: Array) -> str | None:
    """The orders in which the eager array is contiguous, or None if that is not known."""
    if prod(array.shape) <= 1:
        return "CF"
    if array.eager_origin and array.eager_origin.slot is not None:
        return environment().scene.ask_leaf(array.eager_origin.slot, orders_of)
    if (model := getattr(array.buffer, "laid_out", None)) is not None:  # a part that a number has picked
        return orders(model.seen_as(array.subscripts, array.shape))
    if (layout := environment().layouts.get(array.buffer)) is None:
        return None
    if isinstance(layout, str):
        strides = _dense(array.buffer.value.shape, layout)
    else:
        strides = environment().scene.ask_leaf(layout, strides_of)
    steps = dict(sum(map(mul, array.subscripts, strides), Affine()).terms)
    own = [steps.get(axis.terms[0][0], 0) for axis in axes(len(array.shape))]
    found = _orders(array.shape, own)
    return found if found or len(own) > 1 else None  # `ravel` would have copied such a vector


def note_order(array: Array, order: str | None) -> None:
    """The array is a new one, which its library makes in this order."""
    if order in ("C", "F") and array.subscripts == axes(len(array.shape)):
        environment().layouts.setdefault(array.buffer, order)


def common_order(operands: Sequence[Any], shape: tuple[int, ...]) -> str | None:
    """The order of an elementwise result, which follows its operands if they agree."""
    arrays = [each for each in operands if hasattr(type(each), "shape") and each.shape]
    found = [orders(each) if hasattr(type(each), "buffer") else orders_of(each) for each in arrays]
    if any(isinstance(each, list | tuple) for each in operands) or not all(found):
        return None
    if all("C" in each for each in found if each):
        return "C"
    return "F" if all(order == "F" and each.shape == shape for order, each in zip(found, arrays)) else None


def is_contiguous(array: Array, wanted: str = "C") -> bool:
    if (found := orders(array)) is None:
        raise FusecTypeError("fusec cannot tell how this array would lie in memory: ask that of an argument")
    return any(order in found for order in wanted)


class Flags:
    """An array's `flags`."""

    _array: Array

    def __init__(self, array: Array) -> None:
        vars(self)["_array"] = array

    def __getattr__(self, name: str) -> bool:
        array = self._array
        if name in _FLAGS:
            return is_contiguous(array, _FLAGS[name])
        if not array.eager_origin or array.eager_origin.slot is None:
            raise FusecTypeError(f"the flag {name} of a computed array cannot be traced: ask that of an argument")
        return environment().scene.ask_leaf(array.eager_origin.slot, _flag, name)

    def __getitem__(self, key: str) -> bool:
        return getattr(self, key.lower())

    def __setattr__(self, name: str, value: Any) -> None:
        storage = self._array.buffer.storage
        if (name, value) != ("writeable", True) or storage.protection or storage.is_outside:
            raise FusecTypeError("an array's flags cannot be changed in a fused function")
        object.__setattr__(self._array, "is_read_only", False)


def _flag(real: np.ndarray, name: str) -> bool:
    return real.flags[name.upper()]  # type: ignore[index]
