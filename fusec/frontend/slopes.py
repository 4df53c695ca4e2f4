"""Values whose derivative is given, and is not that of their steps. PyTorch's formulas differ from those at poles."""

from __future__ import annotations

import math

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, apply

_NAN = Const(math.nan, DType.FLOAT32)
_MARK = apply("not_equal", _NAN, _NAN)
"""A condition that is true, and that no program can spell."""


def with_slope(value: Expr, x: Expr, slope: Expr) -> Expr:
    """The value, whose derivative by x is greater by `slope`. It is a selection, so that no back end need know it."""
    return apply("select", _MARK, value, apply("multiply", x, slope))


def given_slope(node: Apply) -> tuple[Expr, ...] | None:
    """The arguments that `with_slope` made the node of, if it did."""
    is_given = node.operator == "select" and node.arguments[0] == _MARK
    return (node.arguments[1], *node.arguments[2].children) if is_given else None
