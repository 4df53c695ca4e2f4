"""A call's arguments: reading their signature quickly, and bringing them into a form that kernels take."""

from __future__ import annotations

import sys
from array import array as PackedList
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.runtime.libraries import NUMPY, UNSETTLED, CuPy, Library, PyTorch, Reader, Strided, current_cupy

_ARRAY_CLASSES = (("numpy", "ndarray", Library), ("cupy", "ndarray", CuPy), ("torch", "Tensor", PyTorch))
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


def library_of(kind: type) -> type[Library] | None:
    for module, name, library in _ARRAY_CLASSES:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return library
    return None


def _is_number(kind: type) -> bool:
    return issubclass(kind, int | float | complex | np.generic) and not issubclass(kind, str | bytes)


def _is_array_like(kind: type) -> bool:
    is_exported = any(hasattr(kind, name) for name in _ARRAY_PROTOCOLS) and not issubclass(kind, np.generic)
    return is_exported or issubclass(kind, list | tuple | range | memoryview | PackedList)


def _read_number(value: Any, key: list[Any]) -> Any:
    key.append(type(value))
    return value


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        if library := library_of(kind):
            return self.setdefault(kind, library.reader())
        if _is_number(kind):
            return self.setdefault(kind, _read_number)
        if _is_array_like(kind) or kind.__hash__ is None:
            return lambda _, key: key.append(UNSETTLED)
        return self.setdefault(kind, lambda value, key: key.append((value,)))


_READERS = _Readers()


def signature(
    arguments: Sequence[Any], pinned: Sequence[int] = (), owner: object = None, outs: int | None = None
) -> tuple[tuple[Any, ...], list[Any]]:
    """What a bound call must have been made for, and the addresses and scalars that it is run on."""
    key: list[Any] = [owner, outs]
    values = []
    for argument in arguments:
        values.append(_READERS[type(argument)](argument, key))
    for position in pinned:
        if position < len(arguments) and _is_number(type(arguments[position])):
            key.append(repr(values[position]))  # tells 0.0 from -0.0, and NaN equals NaN
    if len(set(values)) < len(values):  # an operand that is given twice can make a result symmetric
        for position, value in enumerate(values):
            if value is not arguments[position] and (first := values.index(value)) < position:
                key.append((first, position))
    return tuple(key), values


def describe(value: Any) -> Any:
    """A Strided for an array; anything else as it is."""
    library = library_of(type(value))
    return library.describe(value) if library else value


def settle(arguments: Sequence[Any], outs: Sequence[Any], device: str | None) -> tuple[list[Any], Library]:
    """The arguments, then the outs, with every array on one device; and the library that gives the results."""
    settled = [_resolve(value, position) for position, value in enumerate(arguments)]
    settled += map(_checked_out, outs)
    names = [f"argument {position}" for position in range(len(arguments))] + ["out"] * len(outs)
    arrays = {position: describe(value) for position, value in enumerate(settled) if library_of(type(value))}

    # Lists and rank-0 host arrays are as good as numbers, and go where the others are.
    def may_move(position: int) -> bool:
        is_light = position < len(arguments) and not (library_of(type(arguments[position])) and arrays[position].shape)
        return arrays[position].library.card is None and (device == "cuda" or is_light)

    library = _choose_library([(names[at], array.library) for at, array in arrays.items() if not may_move(at)], device)
    if library is NUMPY:
        library = next((array.library for array in arrays.values() if array.library is not NUMPY), NUMPY)
    for position, array in arrays.items():
        if library.card is not None and array.library.card is None:
            settled[position] = _upload(array, library)
    return settled, library


def _resolve(value: Any, position: int) -> Any:
    kind = type(value)
    if library := library_of(kind):
        return library.resolve(value)
    if _is_array_like(kind):
        try:
            return np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise FusecValueError(f"argument {position} cannot be made an array: {error}") from None
    if kind.__hash__ is None:
        raise FusecTypeError(f"argument {position} must be an array or a number, not {kind.__name__}")
    return value


def _checked_out(out: Any) -> Any:
    library = library_of(type(out))
    if library is None:
        raise FusecTypeError(f"out must be an array, or a tuple of arrays, not {type(out).__name__}")
    if library.resolve(out) is not out:
        raise FusecValueError("out is a lazily conjugated or negated view, which cannot be written")
    return out


def _choose_library(owners: Sequence[tuple[str, Library]], device: str | None) -> Library:
    if not owners:
        return current_cupy() if device == "cuda" else NUMPY
    first_name, first = owners[0]
    for name, library in owners:
        if library.card != first.card:
            hint = ", or pass device='cuda' to upload host arrays" if None in (library.card, first.card) else ""
            raise FusecValueError(f"{first_name} is on {first.place} but {name} is on {library.place}: move one{hint}")
        if library.card is not None and library is not first:
            raise FusecTypeError(
                f"{first_name} is from {first.name} but {name} is from {library.name}, and each has its own stream: "
                "convert one with from_dlpack"
            )
    if device == "cpu" and first.card is not None:
        raise FusecValueError(f"device is 'cpu' but {first_name} is on {first.place}")
    return first


def _reordered(dense: np.ndarray, array: Strided) -> np.ndarray:
    """The bytes of dense elements, turned from `array`'s byte order to the machine's, or back."""
    data = dense.reshape(-1).view(np.uint8)
    return data.view(f"u{array.dtype.real.itemsize}").byteswap().view(np.uint8) if array.swapped else data


def _upload(array: Strided, library: Library) -> Any:
    return library.from_bytes(_reordered(np.ascontiguousarray(array.as_numpy()), array), array.dtype, array.shape)


def download(uploaded: Any, library: Library, out: Strided) -> None:
    """Copy back what `settle` uploaded."""
    if all(out.shape):
        host = out.as_numpy()
        host[...] = _reordered(library.to_bytes(uploaded), out).view(host.dtype).reshape(out.shape)
