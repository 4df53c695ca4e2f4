"""Where each kernel argument comes from, worked out once so that a call only picks from a list."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from struct import Struct
from typing import Any

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.expr import Number, Var
from fusec.ir.lanes import Buffer, Kernel
from fusec.passes.program import Argument

_FORMATS = {"b": "?", "i": "bhiq", "u": "BHIQ", "f": "--fd"}


def layout_of(kernel: Kernel) -> Struct:
    """The kernel's struct of parameters, each at the start of 8 bytes."""

    def slot(dtype: DType) -> str:
        return f"{_FORMATS[dtype.kind][dtype.itemsize.bit_length() - 1]}{8 - dtype.itemsize}x"

    return Struct("=" + "".join(["q" if isinstance(each, Buffer) else slot(each.dtype) for each in kernel.parameters]))


class Slots:
    """Positions in a call's list of values: first those that it is given, then `derived` ones, last `constants`."""

    def __init__(
        self,
        given: int,
        arrays: Mapping[str, tuple[int, int]],
        scalars: Mapping[Var, int],
        numbers: Mapping[Var, Number],
    ) -> None:
        """`arrays` has the slot and the byte offset of each tensor, and `scalars` the slot of each scalar input."""
        self.derived: list[tuple[Callable[[Any], Any], int]] = []
        self.constants: list[Any] = []
        self._given, self._arrays, self._numbers = given, arrays, numbers
        self._scalars = {
            name: (_converter(var.dtype, part), slot)
            for var, slot in scalars.items()
            for name, part in _parts(var).items()
        }
        self._known: dict[Argument, int] = {}

    def picker(self, arguments: Sequence[Argument]) -> Callable[[list[Any]], tuple[Any, ...]]:
        """What takes a launch's arguments from the list."""
        slots = [self._slot(argument) for argument in arguments]
        return itemgetter(*slots) if len(slots) > 1 else lambda values: tuple([values[slot] for slot in slots])

    def _slot(self, argument: Argument) -> int:
        if argument not in self._known:
            self._known[argument] = self._new_slot(argument)
        return self._known[argument]

    def _new_slot(self, argument: Argument) -> int:
        match argument:
            case int():
                return self._constant(argument)
            case Var() if argument in self._numbers:
                return self._constant(_converter(argument.dtype)(self._numbers[argument]))
            case Var(name):
                return self._derive(*self._scalars[name])
        slot, start = self._arrays[argument.tensor_name]
        offset = start + argument.byte_offset
        return self._derive(offset.__add__, slot) if offset else slot

    def _derive(self, function: Callable[[Any], Any], slot: int) -> int:
        self.derived.append((function, slot))
        return self._given + len(self.derived) - 1

    def _constant(self, value: Any) -> int:
        self.constants.insert(0, value)
        return -len(self.constants)


def _parts(scalar: Var) -> dict[str, str | None]:
    if scalar.dtype.kind == "c":
        return {f"{scalar.name}_re": "real", f"{scalar.name}_im": "imag"}
    return {scalar.name: None}


def _converter(dtype: DType, part: str | None = None) -> Callable[[Any], Any]:
    make = dtype.numpy.type

    def convert(value: Any) -> Any:
        try:
            return getattr(make(value), part) if part else make(value)
        except (OverflowError, TypeError, ValueError):
            raise FusecValueError(f"the scalar {value!r} does not fit in {dtype}") from None

    return convert
