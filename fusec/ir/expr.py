"""Scalar expressions. Each IR adds its own leaves to the three nodes here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import field
from functools import reduce
from itertools import islice

from fusec.ir.dtypes import DType
from fusec.ir.nodes import value_class
from fusec.ir.operators import PREDICATES

Number = bool | int | float | complex


class Expr:
    """An immutable, hashable tree. `str` prints it."""

    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return self


@value_class
class Const(Expr):
    value: Number = field(compare=False)
    dtype: DType
    # Constants are compared by their text, so that -0.0 is not 0.0, and NaN equals NaN.
    spelling: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        convert = {"b": bool, "f": float, "c": complex}.get(self.dtype.kind, int)
        object.__setattr__(self, "value", convert(self.value))
        object.__setattr__(self, "spelling", repr(self.value))

    def __str__(self) -> str:
        return self.spelling


@value_class
class Var(Expr):
    """A named value: a scalar argument in a Graph or Nest, and any variable in Lanes."""

    name: str
    dtype: DType

    def __str__(self) -> str:
        return self.name


_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<"},
    **{"plus": "+", "minus": "-", "times": "*", "quotient": "//", "modulo": "%"},
}


@value_class
class Apply(Expr):
    """One of `fusec.ir.operators`, or `cast` or `bitcast`."""

    operator: str
    arguments: tuple[Expr, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.arguments

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Apply(self.operator, children, self.dtype)

    def __str__(self) -> str:
        if self.operator in _INFIX:
            return f"({self.arguments[0]} {_INFIX[self.operator]} {self.arguments[1]})"
        name = self.dtype if self.operator == "cast" else self.operator
        return f"{name}({', '.join(map(str, self.arguments))})"


TRUE = Const(True, DType.BOOL)


def apply(operator: str, *arguments: Expr) -> Expr:
    """`operator` on arguments that already have the dtype it works in."""
    dtype = arguments[-1].dtype
    if operator in PREDICATES:
        dtype = DType.BOOL
    elif operator in ("real", "imag", "absolute"):
        dtype = dtype.real
    elif operator == "complex":
        dtype = DType.COMPLEX64 if dtype is DType.FLOAT32 else DType.COMPLEX128
    return Apply(operator, arguments, dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Apply("cast", (value,), dtype)


def uncast(value: Expr) -> Expr:
    while isinstance(value, Apply) and value.operator == "cast":
        value = value.arguments[0]
    return value


def unwidened(value: Expr) -> Expr:
    """The same number, without the casts that only widen it."""
    while isinstance(value, Apply) and value.operator == "cast" and value.dtype.holds(value.arguments[0].dtype):
        value = value.arguments[0]
    return value


def bitcast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype is dtype else Apply("bitcast", (value,), dtype)


def either(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    return value if condition == TRUE else apply("select", condition, value, otherwise)


def accumulated(reducer: str, total: Expr, term: Expr) -> Expr:
    """A running total with one more term. This is the only place where a product is fused with an addition."""
    match term:
        case Apply("multiply", (left, right), dtype) if reducer == "add" and dtype.kind == "f":
            return apply("fma", left, right, total)
    return apply(reducer, total, term)


def product(factors: list[Expr]) -> Expr:
    return reduce(lambda left, right: apply("multiply", left, right), factors)


def operands_of(expr: Expr, operator: str) -> list[Expr]:
    """The terms of a sum or the factors of a product, from left to right, however it is bracketed."""
    operands, pending = [], [expr]
    while pending:
        node = pending.pop()
        if isinstance(node, Apply) and node.operator == operator:
            pending += reversed(node.arguments)
        else:
            operands.append(node)
    return operands


def factors_of(expr: Expr) -> list[Expr]:
    return operands_of(expr, "multiply")


def identity(reducer: str, dtype: DType) -> Const:
    """The value that a reduction starts from."""
    if reducer in ("add", "multiply"):
        return Const(reducer == "multiply", dtype)
    bits = 8 * dtype.itemsize
    limits: dict[str, tuple[Number, Number]] = {
        "b": (False, True),
        "i": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
        "u": (0, 2**bits - 1),
    }
    lowest, highest = limits.get(dtype.kind, (-math.inf, math.inf))
    return Const(lowest if reducer == "maximum" else highest, dtype)


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node, parents first, left to right."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        if children := node.children:
            pending += children[::-1]


def node_count(expr: Expr) -> int:
    return sum(1 for _ in walk(expr))


def has_more_nodes(expr: Expr, limit: int) -> bool:
    """The count stops at the limit, since a tree that repeats its branches can be too large to walk."""
    return any(islice(walk(expr), limit, None))


def transform(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds `expr` from the leaves up, passing every node through `rule`."""
    if children := expr.children:
        expr = expr.with_children(tuple([transform(child, rule) for child in children]))
    return rule(expr)
