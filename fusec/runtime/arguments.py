"""A call's arguments: reading their signature quickly, and bringing them into a form that kernels take."""

from __future__ import annotations

import sys
from array import array as PackedList
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.runtime.caches import BoundedCache
from fusec.runtime.libraries import NUMPY, CuPy, Library, PyTorch, Strided, current_cupy
from fusec.runtime.scripts import Script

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


_signers: BoundedCache[tuple[type, ...], Callable[..., Any]] = BoundedCache(1024)


def signature(
    arguments: Sequence[Any], pinned: Sequence[int] = (), owner: object = None, outs: int | None = None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """What a bound call must have been made for, and the addresses and scalars that it is run on."""
    kinds = (*map(type, arguments),)
    signed = (_signers.get(kinds) or _signers.remember(kinds, _signer(kinds)))(owner, outs, arguments)
    if not pinned:
        return signed
    # The spelling tells 0.0 from -0.0, and NaN equals NaN.
    spellings = [repr(arguments[at]) for at in pinned if at < len(kinds) and _is_number(kinds[at])]
    return (*signed[0], *spellings), signed[1]


def _signer(kinds: tuple[type, ...]) -> Callable[..., Any]:
    script = Script(["owner", "outs", "arguments"])
    script.lines.append(f"[{_listed('a', kinds)}] = arguments")
    parts = _read_arguments(script, kinds)
    return script.function(f"return (owner, outs, {script.name(kinds)}, {parts}), ({_listed('v', kinds)})")


def guard(script: Script, examples: Sequence[Any]) -> None:
    """Adds lines that give None unless the script's `arguments` are like the examples, and else name their values."""
    _owner, _outs, kinds, *expected = signature(examples)[0]
    checks = [f"type(a{position}) is not {script.name(kind)}" for position, kind in enumerate(kinds)]
    script.lines += [f"if len(arguments) != {len(kinds)}: return", f"[{_listed('a', kinds)}] = arguments"]
    script.lines.append(f"if {' or '.join(checks) or False}: return")
    script.lines.append(f"if ({_read_arguments(script, kinds)}) != {script.name(tuple(expected))}: return")


def _listed(letter: str, kinds: tuple[type, ...]) -> str:
    return "".join(f"{letter}{position}, " for position in range(len(kinds)))


def _read_arguments(script: Script, kinds: tuple[type, ...]) -> str:
    """Adds lines that set each `v` to the address or the value of its `a`. Spells the parts of their signature."""
    parts, addresses = list[str](), []
    for position, kind in enumerate(kinds):
        argument, value = f"a{position}", f"v{position}"
        if library := library_of(kind):
            parts += library.read(script, argument, value), f"{value} & 15"
            addresses.append(value)
            continue
        script.lines.append(f"{value} = {argument}")
        if not (_is_number(kind) or _is_array_like(kind) or kind.__hash__ is None):
            parts.append(argument)  # no call is bound to the other kinds: `settle` converts or refuses them
    if len(addresses) > 1:  # an operand that is given twice can make a result symmetric
        listed = ", ".join(addresses)
        parts.append(f"len({{{listed}}}) < {len(addresses)} and {script.name(_first_places)}({listed})")
    return "".join(f"{part}, " for part in parts)


def _first_places(*addresses: int) -> tuple[int, ...]:
    return (*map(addresses.index, addresses),)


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
