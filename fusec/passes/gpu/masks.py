"""Masks that compare positions. Few tiles meet the edge of one, so the others take a branch that does without it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, transform, unwidened, walk
from fusec.ir.graph import Index, Length, Position
from fusec.ir.integers import all_of
from fusec.ir.nest import Access, TileRead

Reach = Callable[[Index], int]
"""Gives the size of an index's tile."""


class Unmasked(NamedTuple):
    value: Expr
    assumptions: list[tuple[Expr, bool]]
    """The conditions that have been taken out of the value, each with what it was taken to be."""

    def holds(self, reach: Reach) -> Expr:
        """A test that the assumptions hold all over a tile. Its positions are those of the tile's first element."""
        return all_of(*filter(None, [_surely(*each, reach) for each in self.assumptions]))


def unmasked(value: Expr) -> Unmasked | None:
    """The value where no mask replaces it by a constant, if it has such masks."""
    assumptions: list[tuple[Expr, bool]] = []

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("select", (condition, chosen, other)) if _is_uniform(chosen) != _is_uniform(other):
                if not _is_uniform(condition) and _surely(condition, truth := _is_uniform(other), lambda _: 1):
                    assumptions.append((condition, truth))
                    return chosen if truth else other
            case Apply("cast", (source,)) if unwidened(source).dtype is node.dtype:
                return unwidened(source)  # the mask stood between two equal roundings
        return node

    plain = transform(value, rule)
    return Unmasked(plain, assumptions) if assumptions else None


def _is_uniform(expr: Expr) -> bool:
    return not any(isinstance(node, Access | TileRead | Position) for node in walk(expr))


def _surely(condition: Expr, truth: bool, reach: Reach) -> Expr | None:
    """A test that is enough for the condition to have this truth all over a tile."""
    match condition:
        case Apply("invert", (inner,)):
            return _surely(inner, not truth, reach)
        case Apply("bitwise_and" | "bitwise_or" as operator, parts):
            left, right = (_surely(each, truth, reach) for each in parts)
            needs_both = truth == (operator == "bitwise_and")
            return left and right and apply("bitwise_and" if needs_both else "bitwise_or", left, right)
        case Apply("less" | "less_equal" as operator, (left, right)):
            if not truth:
                operator, left, right = "less_equal" if operator == "less" else "less", right, left
            if (lower := _ends(left, reach)) and (upper := _ends(right, reach)):
                have_not_wrapped = [apply("less_equal", *ends) for ends in (lower, upper)]
                return all_of(apply(operator, lower[1], upper[0]), *have_not_wrapped)
    return None


def _ends(expr: Expr, reach: Reach) -> tuple[Expr, Expr] | None:
    """The least and the greatest value of a sum of positions and numbers, within a tile."""
    if expr.dtype is not DType.INT64:
        return None
    match expr:
        case Position(at):
            steps = [factor * (reach(index) - 1) for index, factor in at.terms]
            least, most = (Const(sum([pick(0, step) for step in steps]), expr.dtype) for pick in (min, max))
            return apply("add", expr, least), apply("add", expr, most)
        case Const() | Var() | Length():
            return expr, expr
        case Apply("add" | "subtract" as operator, parts):
            left, right = (_ends(each, reach) for each in parts)
            if left and right:
                first, last = right if operator == "add" else right[::-1]
                return apply(operator, left[0], first), apply(operator, left[1], last)
    return None
