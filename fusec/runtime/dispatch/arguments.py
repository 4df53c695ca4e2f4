"""Brings a call's arguments into a form that kernels take: arrays on one device, and numbers."""

from __future__ import annotations

from array import array as PackedList
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.seals import Sealed, signature_of
from fusec.frontend.subclasses import has_own_einsum
from fusec.runtime.arrays import NUMPY, ForeignArray, Library, Strided, current_cupy, library_of
from fusec.runtime.arrays.base import NativeLibrary
from fusec.runtime.arrays.borrowing import borrow, is_foreign
from fusec.runtime.arrays.foreign import BorrowedArray
from fusec.runtime.arrays.uploads import Upload

_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__", "__dlpack__", "__cuda_array_interface__")


def is_number(kind: type) -> bool:
    return issubclass(kind, int | float | complex | np.generic) and not issubclass(kind, str | bytes)


def is_array_like(kind: type) -> bool:
    is_exported = any(hasattr(kind, name) for name in _ARRAY_PROTOCOLS) and not issubclass(kind, np.generic)
    return is_exported or issubclass(kind, list | tuple | range | memoryview | PackedList)


def describe(value: Any) -> Any:
    """An array's Strided, or any other value as it is."""
    if library := library_of(type(value)):
        array = library.describe(value)
        return array._replace(seal=signature_of(value)) if isinstance(value, Sealed) else array
    if isinstance(value, ForeignArray):
        return value.strided
    return borrow(value, "an array").strided if is_foreign(value) else value


def settle(arguments: Sequence[Any], outs: Sequence[Any], device: str | None) -> tuple[list[Any], Library]:
    """Brings all arrays onto one device. Gives the arguments followed by the outs, and the library of the results."""
    given = [*arguments, *outs]
    if device is None and (plain := _plain_arrays((*map(type, given),), len(outs))):
        libraries = {describe(given[at]).library for at in plain}
        if len(libraries) == 1:
            return given, libraries.pop()
    names = [f"argument {position}" for position in range(len(arguments))] + ["out"] * len(outs)
    settled = [*map(_resolve, arguments, names), *map(_checked_out, outs)]
    arrays = {at: array for at, array in enumerate(map(describe, settled)) if isinstance(array, Strided)}
    libraries = {array.library for array in arrays.values()}
    if device is None and len(libraries) == 1 and (library := libraries.pop()).native is library:
        return settled, library

    # Lists and rank-0 host arrays are as good as numbers, and go where the others are.
    def may_move(at: int) -> bool:
        is_light = at < len(arguments) and (not arrays[at].shape or _was_converted(arguments[at], settled[at]))
        return arrays[at].library.device_id is None and (device == "cuda" or is_light)

    library = _choose_library([(names[at], array.library) for at, array in arrays.items() if not may_move(at)], device)
    if library.device_id is None:
        return settled, max([library, *(array.library for array in arrays.values())], key=attrgetter("precedence"))
    library.begin()
    uploads: dict[object, Upload] = {}
    for at, array in arrays.items():
        if array.library.device_id is None:
            is_out = at >= len(arguments)
            key = at if is_out else array  # an operand that is given twice travels once
            if key not in uploads:
                uploads[key] = Upload(array, settled[at], library, names[at], [*uploads.values()], is_out)
            settled[at] = uploads[key]
    return settled, library


@lru_cache(maxsize=1024)
def _plain_arrays(kinds: tuple[type, ...], outs: int) -> list[int]:
    """The positions of the arrays, if their classes alone show that no argument needs a conversion or a check."""
    positions = []
    for at, kind in enumerate(kinds):
        if has_own_einsum(kind):
            return []
        if (library := library_of(kind)) and library.accept is NativeLibrary.accept:
            positions.append(at)
        elif at >= len(kinds) - outs or not (is_number(kind) or issubclass(kind, NoneType | Enum)):
            return []
    return positions


def _was_converted(given: Any, settled: Any) -> bool:
    return settled is not given and not isinstance(settled, ForeignArray)


def _resolve(value: Any, name: str, is_out: bool = False) -> Any:
    """The value as a native array, a BorrowedArray, or something hashable that is no array."""
    kind = type(value)
    refuse_own_einsum(kind, name)
    if library := library_of(kind):
        return library.accept(value, is_out)
    if is_foreign(value):
        return borrow(value, name)
    if is_array_like(kind):
        try:
            return np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise FusecValueError(f"{name} cannot be made an array: {error}") from None
    if kind.__hash__ is None:
        raise FusecTypeError(f"{name} must be an array or a number, not {kind.__name__}")
    return value


def refuse_own_einsum(kind: type, name: str) -> None:
    if has_own_einsum(kind):
        raise FusecTypeError(
            f"{name} is a {kind.__name__}, whose own arithmetic fusec cannot follow: pass its values as a plain array"
        )


def _checked_out(out: Any) -> Any:
    if not (library_of(type(out)) or is_foreign(out)):
        raise FusecTypeError(f"out must be an array, or a tuple of arrays, not {type(out).__name__}")
    out = _resolve(out, "out", is_out=True)
    if describe(out).pending:
        raise FusecValueError("out is a lazily conjugated or negated view, which cannot be written")
    if isinstance(out, BorrowedArray) and not out.is_writable:
        raise FusecValueError("out is immutable, or is not exported as writable: use the result that is returned")
    return out


def _choose_library(owners: Sequence[tuple[str, Library]], device: str | None) -> Library:
    """The library that the call runs under, given the name and the library of each array that cannot move."""
    if not owners:
        return current_cupy("device='cuda'") if device == "cuda" else NUMPY
    first_name, first = owners[0]
    for name, library in owners:
        if library.device_id != first.device_id:
            hint = (
                ", or pass device='cuda' to upload host arrays" if None in (library.device_id, first.device_id) else ""
            )
            raise FusecValueError(f"{first_name} is on {first.place} but {name} is on {library.place}: move one{hint}")
    if first.device_id is None:
        return NUMPY
    if device == "cpu":
        raise FusecValueError(f"device is 'cpu' but {first_name} is on {first.place}")
    leader_name, leader = max(owners, key=lambda owner: owner[1].precedence)
    for name, library in owners:
        if library is not leader and (library.native is not leader.native or library.precedence == leader.precedence):
            raise FusecTypeError(
                f"{leader_name} is from {leader.name} but {name} is from {library.name}, and each has its own stream: "
                "convert one with from_dlpack"
            )
    return leader
