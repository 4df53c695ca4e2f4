"""How a kernel's arguments are converted and packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby, zip_longest
from struct import Struct, pack
from typing import Any

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.expr import Var
from fusec.ir.lanes import Buffer, Kernel
from fusec.passes.program import Launch
from fusec.runtime.scripts import Script

_FORMATS = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": "--fd"}


def packing(script: Script, kernel: Kernel, launch: Launch, spelled: Sequence[str]) -> tuple[Struct, str]:
    """The kernel's struct of parameters, and its spelled arguments. Each run of constants is packed beforehand."""
    formats, arguments = ["="], list[str]()
    entries = zip_longest(map(_slot, kernel.parameters), spelled, launch.arguments)
    for is_constant, run in groupby(entries, lambda entry: isinstance(entry[2], int)):
        slots, names, values = zip(*run)
        formats += [f"{8 * len(slots)}s"] if is_constant else slots
        arguments += [script.name(pack("=" + "".join(slots), *values))] if is_constant else names
    return Struct("".join(formats)), ", ".join(arguments)


def _slot(parameter: Buffer | Var) -> str:
    """Each parameter is at the start of 8 bytes."""
    dtype = DType.INT64 if isinstance(parameter, Buffer) else parameter.dtype
    return f"{_FORMATS[dtype.kind][dtype.itemsize.bit_length() - 1]}{8 - dtype.itemsize}x"


def parts_of(scalar: Var) -> dict[str, str | None]:
    """The names that a scalar has after the rewrites, and the attribute of its value that each stands for."""
    if scalar.dtype.kind == "c":
        return {f"{scalar.name}_re": "real", f"{scalar.name}_im": "imag"}
    return {scalar.name: None}


def converter(dtype: DType, part: str | None = None) -> Callable[[Any], Any]:
    make = dtype.numpy.type

    def convert(value: Any) -> Any:
        try:
            return getattr(make(value), part) if part else make(value)
        except (OverflowError, TypeError, ValueError):
            raise FusecValueError(f"the scalar {value!r} does not fit in {dtype}") from None

    return convert
