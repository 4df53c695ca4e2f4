"""Expressions with Python's operators, so that formulas read as they do on paper."""

from __future__ import annotations

from collections.abc import Callable

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, bitcast, cast


def _binary(operator: str, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda left, right: call(operator, *((right, left) if swapped else (left, right)))


class Term:
    """An expression with Python's operators. `//`, `%`, `<<` and `>>` are the machine's own, which only Lanes has.

    The expression, and each one that is made from it, passes through `shrink`. A Graph's formulas use that to move a
    large one into an Op of its own, which keeps the trees small.
    """

    def __init__(self, expr: Expr, shrink: Callable[[Expr], Expr] = lambda expr: expr) -> None:
        self.expr, self._shrink = shrink(expr), shrink

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "subtract", "multiply", "divide"))
    __rsub__, __rtruediv__ = _binary("subtract", swapped=True), _binary("divide", swapped=True)
    __floordiv__, __mod__, __lshift__, __rshift__ = map(_binary, ("quotient", "modulo", "shift_up", "shift_down"))
    __and__, __or__, __xor__ = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    equals, differs = _binary("equal"), _binary("not_equal")

    def __neg__(self) -> Term:
        return call("negative", self)

    def __abs__(self) -> Term:
        return call("absolute", self)

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def bits(self) -> Term:
        return self.view(self.dtype.unsigned)

    def constant(self, value: float) -> Term:
        """`value` in this term's dtype."""
        return Term(Const(value, self.dtype), self._shrink)

    def call(self, operator: str, *others: Term | float) -> Term:
        return call(operator, self, *others)

    def select(self, if_true: Term | float, if_false: Term | float) -> Term:
        return call("select", self, if_true, if_false)

    def to(self, dtype: DType) -> Term:
        return Term(cast(self.expr, dtype), self._shrink)

    def view(self, dtype: DType) -> Term:
        """The same bits as another dtype."""
        return Term(bitcast(self.expr, dtype), self._shrink)


def call(operator: str, *values: Term | float) -> Term:
    """Applies an operator. Numbers take the dtype of the last Term, as the first may be the condition of a select."""
    *_, like = (value for value in values if isinstance(value, Term))
    arguments = [value.expr if isinstance(value, Term) else Const(value, like.dtype) for value in values]
    return Term(apply(operator, *arguments), like._shrink)
