"""How a kernel's arguments are converted and packed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, zip_longest
from struct import Struct
from typing import Any, NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Var
from fusec.ir.integers import ceil_div
from fusec.ir.lanes import Buffer
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.plan.binding import Launch
from fusec.runtime.devices.tensor_maps import ADDRESS_BYTES, MAP_ALIGNMENT, MAP_BYTES, after_the_address
from fusec.support.caches import BoundedCache
from fusec.support.scripts import Script

_FORMATS = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": "--fd"}


class _Packing(NamedTuple):
    kernel: Kernel
    """It is kept alive here, because its id is part of the key."""
    whole: Struct
    runs: list[tuple[slice, Struct | None]]
    """Runs of adjacent parameters. A run of constants has a struct of its own."""


_packings: BoundedCache[tuple[Any, ...], _Packing] = BoundedCache(1024)


def packing(script: Script, kernel: Kernel, launch: Launch, emitted: Sequence[str]) -> tuple[Struct, str]:
    """The kernel's struct of parameters, and the text of its arguments. Each run of constants is packed beforehand."""
    key = id(kernel), *map(type, launch.arguments)
    _, whole, runs = _packings.get(key) or _packings.remember(key, _packing(kernel, launch))
    arguments = list[str]()
    for run, constants in runs:
        arguments += [script.name(constants.pack(*launch.arguments[run]))] if constants else emitted[run]
    return whole, ", ".join(arguments)


def gpu_packing(
    script: Script, kernel: Kernel, launch: Launch, emitted: Sequence[str], device_id: int
) -> tuple[Struct, str]:
    """The same, followed by the kernel's tensor maps."""
    whole, text = packing(script, kernel, launch, emitted)
    if not kernel.tensor_maps:
        return whole, text
    values: dict[Any, Any] = dict(zip(kernel.parameters, launch.arguments))
    for each in kernel.tensor_maps:
        rest = after_the_address(each, values, device_id)
        text += f", {emitted[kernel.parameters.index(each.array)]}, {script.name(rest)}"
    maps = f"q{MAP_BYTES - ADDRESS_BYTES}s" * len(kernel.tensor_maps)
    return Struct(f"{whole.format}{_start_of_maps(kernel) - whole.size}x{maps}"), text


def address_slots(kernel: Kernel) -> set[int]:
    """The numbers of the slots of 8 bytes that hold addresses."""
    maps = [_start_of_maps(kernel) + MAP_BYTES * number for number in range(len(kernel.tensor_maps))]
    pointers = {slot for slot, each in enumerate(kernel.parameters) if isinstance(each, Buffer)}
    return pointers | {start // ADDRESS_BYTES for start in maps}


def _start_of_maps(kernel: Kernel) -> int:
    return ceil_div(ADDRESS_BYTES * len(kernel.parameters), MAP_ALIGNMENT) * MAP_ALIGNMENT


def _packing(kernel: Kernel, launch: Launch) -> _Packing:
    formats, runs, start = ["="], [], 0
    entries = zip_longest(map(slot_format, kernel.parameters), launch.arguments)
    for is_constant, run in groupby(entries, lambda entry: isinstance(entry[1], int)):
        slots = [slot for slot, _ in run]
        formats += [f"{8 * len(slots)}s"] if is_constant else slots
        runs.append((slice(start, start + len(slots)), Struct("=" + "".join(slots)) if is_constant else None))
        start += len(slots)
    return _Packing(kernel, Struct("".join(formats)), runs)


def slot_format(parameter: Buffer | Var) -> str:
    """Each parameter is at the start of 8 bytes."""
    dtype = DType.INT64 if isinstance(parameter, Buffer) else parameter.dtype
    return f"{_FORMATS[dtype.kind][dtype.itemsize.bit_length() - 1]}{8 - dtype.itemsize}x"


def parts_of(scalar: Var) -> dict[str, str | None]:
    """The names that a scalar has after the rewrites, and the attribute of its value that each stands for."""
    if scalar.dtype.kind == "c":
        return {f"{scalar.name}_re": "real", f"{scalar.name}_im": "imag"}
    return {scalar.name: None}
