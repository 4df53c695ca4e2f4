"""Lowers the expression of a Map or a Reduce."""

from __future__ import annotations

from collections.abc import Callable

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Expr, Var, cast
from fusec.ir.graph import Gather, Length, Position, Read
from fusec.ir.lanes import Let
from fusec.ir.layout import Layout
from fusec.ir.nest import TileRead
from fusec.passes.lower.addressing import Addressing

Element = Callable[[Read | Gather | TileRead], Expr]
"""Gives the value of an access, for each lane."""


def lowered(expr: Expr, layout: Layout, address: Addressing, element: Element) -> Expr:
    match expr:
        case Read() | Gather() | TileRead():
            return element(expr)
        case Position(at):
            return address.value(at, layout)
        case Length(size):
            return cast(ints.integer(address.extent(size), DType.INT64), DType.INT64)
        case Var():
            return address.variable(expr, "scalar", expr.dtype)
    return expr.with_children(tuple([lowered(child, layout, address, element) for child in expr.children]))


class LaneVariables:
    """Lowers expressions with a variable for each access, so that `element` is asked only once for each."""

    def __init__(self, layout: Layout, address: Addressing, element: Element) -> None:
        self._layout, self._address, self._element = layout, address, element
        self._names: dict[Expr, Var] = {}
        self.lets: list[Let] = []
        """The variables to bind for each lane, before any of the values."""

    def value(self, expr: Expr) -> Expr:
        return lowered(expr, self._layout, self._address, self.named)

    def named(self, expr: Expr) -> Var:
        if expr not in self._names:
            value = self._element(expr) if isinstance(expr, Read | Gather | TileRead) else self.value(expr)
            self._names[expr] = Var(f"v{len(self.lets)}", value.dtype)
            self.lets.append(Let(self._names[expr], value))
        return self._names[expr]
