"""How a kernel's arguments are converted and packed."""

from __future__ import annotations

from collections.abc import Callable
from struct import Struct
from typing import Any

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.expr import Var
from fusec.ir.lanes import Buffer, Kernel

_FORMATS = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": "--fd"}


def layout_of(kernel: Kernel) -> Struct:
    """The kernel's struct of parameters, each at the start of 8 bytes."""

    def slot(dtype: DType) -> str:
        return f"{_FORMATS[dtype.kind][dtype.itemsize.bit_length() - 1]}{8 - dtype.itemsize}x"

    return Struct("=" + "".join(["q" if isinstance(each, Buffer) else slot(each.dtype) for each in kernel.parameters]))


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
