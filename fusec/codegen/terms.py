"""Formulas: expressions that are written with Python's operators and compute each shared part once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, cast
from fusec.ir.lanes import Let


@dataclass(frozen=True)
class Formula:
    name: str
    parameters: tuple[Var, ...]
    steps: tuple[Let, ...]
    result: Expr

    @classmethod
    def of(cls, name: str, parameters: tuple[Var, ...], result: Term) -> Formula:
        return cls(name, parameters, *_name_repeats(result.expr))


def _binary(operator: str, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda left, right: call(operator, *((right, left) if swapped else (left, right)))


@dataclass(frozen=True, eq=False)
class Term:
    """An expression with Python's operators. `//`, `%`, `<<` and `>>` are the machine's own."""

    expr: Expr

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

    def to(self, dtype: DType) -> Term:
        return Term(cast(self.expr, dtype))

    def view(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else Term(Apply("bitcast", (self.expr,), dtype))

    def where(self, condition: Term, otherwise: Term | float) -> Term:
        return Term(apply("select", condition.expr, *_expressions(self, otherwise)))


def _expressions(*values: Term | float) -> list[Expr]:
    dtype = next(value.dtype for value in values if isinstance(value, Term))
    return [value.expr if isinstance(value, Term) else Const(value, dtype) for value in values]


def call(operator: str, *values: Term | float) -> Term:
    return Term(apply(operator, *_expressions(*values)))


def _name_repeats(root: Expr) -> tuple[tuple[Let, ...], Expr]:
    """Gives each node that has several parents a variable."""
    parents, pending = Counter[int](), [root]
    while pending:
        parents[id(node := pending.pop())] += 1
        pending.extend(node.children if parents[id(node)] == 1 else ())
    steps: dict[int, Let] = {}

    def rebuild(node: Expr) -> Expr:
        if id(node) not in steps:
            value = node.with_children(tuple(map(rebuild, node.children)))
            if parents[id(node)] == 1 or not node.children:
                return value
            steps[id(node)] = Let(Var(f"t{len(steps)}", node.dtype), value)
        return steps[id(node)].var

    result = rebuild(root)
    return tuple(steps.values()), result
