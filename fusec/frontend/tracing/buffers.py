"""The elements behind traced arrays, and what a write does to the arrays that share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusec.errors import FusecTypeError
from fusec.frontend.operands import Operand, axes, binding
from fusec.ir.graph import Affine

_MAY_BE_A_COPY = (
    "this array may be a view of an argument or a copy, so it cannot be changed in place: "
    "assign to the argument or a slice of it, or take a .copy() first"
)


@dataclass(eq=False)
class Storage:
    """The memory that several arrays may have in common in the eager call."""

    protection: str | None = None
    """The reason why the arrays may not be written, if there is one."""
    writes: int = 0
    is_outside: bool = False
    """Whether it is that of an argument, whose Buffer must see every write."""


class Patch(NamedTuple):
    """The elements that one write touches."""

    subscripts: tuple[Affine, ...]
    """The written array's axes, in terms of the value's and of the first positions of picks."""
    value: Operand

    def within(self, subscripts: Sequence[Affine]) -> Patch:
        """The same elements in a larger array, of which the written one is the view with these subscripts."""
        at = binding(self.subscripts)
        return Patch(tuple([each.substitute(at) for each in subscripts]), self.value)


@dataclass(eq=False)
class Buffer:
    """The elements that an array and its views share. It is out of date once its Storage is written through another."""

    value: Operand
    storage: Storage
    writes: int

    def read(self) -> Operand:
        if self.writes != self.storage.writes:
            raise FusecTypeError(
                "this array may share memory with one that has been changed in place, through a reshape, a new "
                ".shape, a complex part or a computed subscript: write `a = a + b` for `a += b`, "
                "or take a .copy() first"
            )
        return self.value

    def seen(self, subscripts: tuple[Affine, ...], shape: tuple[int, ...]) -> Operand:
        """The present contents of a view."""
        value = self.read()
        is_whole = subscripts is axes(len(shape)) and shape == value.shape
        return value if is_whole else Operand(value.at(subscripts), shape)

    def write(self, value: Operand, patch: Patch | None = None) -> None:
        """`value` has all the elements. With a patch, only those of the patch have changed."""
        if self.storage.is_outside:
            raise FusecTypeError(_MAY_BE_A_COPY)
        self._replace(value)

    def _replace(self, value: Operand) -> None:
        if self.storage.protection:
            raise FusecTypeError(f"{self.storage.protection}: write `a = a + b` for `a += b`, or take a .copy() first")
        self.storage.writes += 1
        self.value, self.writes = value, self.storage.writes


class DerivedBuffer(Buffer):
    """Elements that are computed from another array's. They are computed again after a write to that."""

    def __init__(self, derive: Callable[[], Operand], storage: Storage) -> None:
        super().__init__(derive(), storage, storage.writes)
        self._derive = derive

    def read(self) -> Operand:
        if self.writes != self.storage.writes:
            self.value, self.writes = self._derive(), self.storage.writes
        return self.value
