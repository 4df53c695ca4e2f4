"""Recognises the Ops that multiply two operands, and sorts their indices by role."""

from __future__ import annotations

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, apply, bitcast
from fusec.ir.graph import Affine, ComplexMatrix, Index, Op, Position, Read, indices_in, read

Roles = dict[str, list[Index]]
"""The batch indices `b`, the rows `m`, the columns `n` and the summed indices `k` of a product."""


def product_operands(op: Op) -> tuple[Expr, Expr] | None:
    """The two operands, if `op` is their product or a sum of it."""
    match op.body:
        case Apply("multiply", (left, right)) if op.reducer == "add":
            return left, right
    return None


@lru_cache(maxsize=1024)
def matrix_operands(op: Op) -> tuple[Expr, Expr] | None:
    """The two operands, if `op` is a matrix product: both have every summed index, and each has a free one alone."""
    if not op.summed or not (operands := product_operands(op)):
        return None
    left, right = (set(indices_in(operand)) for operand in operands)
    spans_all = left & right >= set(op.summed) and left | right >= set(op.free)
    return operands if spans_all and left - right and right - left else None


def rounded_to_tf32(value: Expr, *, clears: bool = True) -> Expr:
    """A float32 value with the 11 digits of float16. Ties go away from zero, as they do for a matrix instruction.

    Unless it `clears` the other bits, they are left for a reader that ignores them.
    """
    bits = apply("add", bitcast(value, DType.UINT32), Const(0x1000, DType.UINT32))
    if clears:
        bits = apply("bitwise_and", bits, Const(0xFFFFE000, DType.UINT32))
    return apply("select", apply("equal", value, value), bitcast(bits, DType.FLOAT32), value)


def before_tf32(value: Expr) -> Expr | None:
    """What was rounded, if the value is `rounded_to_tf32`."""
    match value:
        case Apply("select", (_, _, source), DType.FLOAT32) if value == rounded_to_tf32(source):
            return source
    return None


def role_of(index: Index, summed: Container[Index], left: Container[object], right: Container[object]) -> str:
    """The role of an index in a product whose operands have the indices `left` and `right`. The left has the rows."""
    if index in summed:
        return "k"
    if index not in right:
        return "m"
    return "b" if index in left else "n"


def roles_of(
    indices: Iterable[Index], summed: Container[Index], left: Container[object], right: Container[object]
) -> Roles:
    """The indices of each role keep the order that they have in `indices`."""
    roles: Roles = {"b": [], "m": [], "n": [], "k": []}
    for index in indices:
        roles[role_of(index, summed, left, right)].append(index)
    return roles


class StoredMatrix(NamedTuple):
    """A ComplexMatrix of the two parts of one element of a tensor, which can therefore be read where it lies."""

    number: Read
    """The read of that element. Its last subscript, which picks the part, is the row."""
    row: Index
    column: Index
    negated: tuple[bool, ...]


def stored_matrix(value: Expr) -> StoredMatrix | None:
    match value:
        case ComplexMatrix(
            Position(Affine(index=Index() as row)), Position(Affine(index=Index() as column)), Read(tensor, at)
        ) if (value.real, value.imaginary) == (read(tensor, *at[:-1], 0), read(tensor, *at[:-1], 1)):
            return StoredMatrix(read(tensor, *at[:-1], row), row, column, value.negated)
    return None
