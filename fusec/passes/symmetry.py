"""Finds results that are symmetric in two indices, so that one triangle of their tiles is enough."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from itertools import combinations

from fusec.ir.expr import Apply, Expr, operands_of
from fusec.ir.graph import Affine, Index, Op, substitute


def symmetric_pair(op: Op) -> tuple[Index, ...]:
    """Two free indices whose exchange changes at most the order of the operands of sums and products, if any."""
    for left, right in combinations(op.free if op.summed else (), 2):
        if left.size == right.size:
            swapped = substitute(op.body, {left: Affine.of(right), right: Affine.of(left)})
            if _unordered(swapped) == _unordered(op.body):
                return left, right
    return ()


def _unordered(expr: Expr) -> Hashable:
    if isinstance(expr, Apply) and expr.operator in ("add", "multiply"):
        return expr.operator, frozenset(Counter(map(_unordered, operands_of(expr, expr.operator))).items())
    if isinstance(expr, Apply):
        return expr.operator, expr.dtype, *map(_unordered, expr.arguments)
    return expr
