"""Recognises the 2 x 2 real matrix that stands for the second operand of a complex product."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, apply, walk
from fusec.ir.graph import Affine, Index, Position, Read, indices_in, read
from fusec.passes.facts import Facts


class ComplexMatrix(NamedTuple):
    """It has the real part on its diagonal, and the imaginary part off it."""

    number: Read
    """Its last subscript, which picks the part, is the row."""
    row: Index
    column: Index
    negated: tuple[bool, ...]
    """For each element, row by row."""


def complex_matrix(value: Expr, facts: Facts) -> ComplexMatrix | None:
    positions = [node.at.index for node in walk(value) if isinstance(node, Position)]
    axes = [index for index in dict.fromkeys(positions) if index and facts.bound(index) == 2]
    if len(axes) != 2:
        return None
    points = list(product((0, 1), repeat=2))
    elements = [_element(value, dict(zip(axes, point))) for point in points]
    real = elements[0][0]
    if not isinstance(real, Read) or set(axes) & set(indices_in(real)):
        return None
    parts = [read(real.tensor, *real.subscripts[:-1], row ^ column) for row, column in points]
    if [element for element, _ in elements] != parts:
        return None
    number = read(real.tensor, *real.subscripts[:-1], axes[0])
    return ComplexMatrix(number, axes[0], axes[1], tuple(is_negated for _, is_negated in elements))


def is_at(index: Index, value: int) -> Expr:
    """The test for one part of a complex number, in the form that the passes recognise."""
    return apply("equal", Position(Affine.of(index)), Const(value, DType.INT64))


def matrix_of(real: Expr, imaginary: Expr, row: Index, column: Index, negated: tuple[bool, ...]) -> Expr:
    """What `complex_matrix` recognises."""

    def by(index: Index, first: Expr, second: Expr) -> Expr:
        return apply("select", is_at(index, 0), first, second)

    parts = zip((real, imaginary, imaginary, real), negated)
    elements = [apply("negative", part) if is_negated else part for part, is_negated in parts]
    return by(row, by(column, *elements[:2]), by(column, *elements[2:]))


def _element(value: Expr, point: dict[Index, int]) -> tuple[Expr, bool]:
    """What is left of `value` at a point, and whether that is negated."""
    match value:
        case Apply(
            "select", (Apply("equal", (Position(Affine(index=Index() as index)), Const(wanted))), first, second)
        ) if index in point:
            return _element(first if point[index] == wanted else second, point)
        case Apply("negative", (argument,)):
            element, is_negated = _element(argument, point)
            return element, not is_negated
    return value, False
