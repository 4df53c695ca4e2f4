"""Recognises expressions that a kernel evaluates cheaply as written, and a library only in another way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fusec.frontend.activations import sigmoid
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Number, Var, factors_of, identity
from fusec.ir.graph import Affine, Index, Op, Position, Read, Size, Tensor, indices_in

_ON_HALVES = frozenset({"add", "subtract", "multiply", "divide", "negative", "exp", "tanh", "sigmoid", "threshold"})


def activation(node: Apply) -> tuple[str, tuple[Expr, ...]] | None:
    """An operator that some libraries have for this expression, and its arguments.

    `threshold(x, y)` is 0 where `x <= 0` and else y, as are the rectifier and its gradient.
    """
    match node:
        case Apply("select", (Apply("less_equal", (x, Const(spelling="0.0"))), Const(spelling="0.0"), y)):
            return ("threshold", (x, y)) if x.dtype is y.dtype else None
        case Apply("divide", (Apply("select", (Apply("less", (x, _)), _, _)), _)) if node == sigmoid(x):
            return "sigmoid", (x,)
    return None


def in_halves(node: Apply) -> tuple[str, list[Expr]] | None:
    """The operator and the arguments, if the node widens halves, takes one step, and rounds to their type again."""
    match node:
        case Apply("cast", (Apply(operator, arguments, DType.FLOAT32) as step,), dtype) if dtype.is_half:
            operator, arguments = activation(step) or (operator, arguments)
            halves = [x.arguments[0] if isinstance(x, Apply) and x.operator == "cast" else x for x in arguments]
            is_scaling = operator == "multiply" and isinstance(halves[1], Const | Var) and halves[1] is arguments[1]
            if operator in _ON_HALVES and all(each.dtype is dtype for each in halves[: 1 if is_scaling else None]):
                return operator, halves
    return None


def whole_number(value: Expr, numbers: Mapping[Var, Number]) -> int | None:
    """The value, if it is known and has the dtype of a subscript."""
    number = value.value if isinstance(value, Const) else numbers.get(value) if isinstance(value, Var) else None
    return None if number is None or value.dtype is not Position.dtype else int(number.real)


def box(condition: Expr, extents: Mapping[Size, int], numbers: Mapping[Var, Number]) -> dict[Index, range] | None:
    """The values of each index at which the condition holds, if it only sets bounds on single indices."""

    def affine(side: Expr) -> Affine | None:
        if isinstance(side, Position):
            return side.at
        return None if (number := whole_number(side, numbers)) is None else Affine.of(number)

    ranges: dict[Index, range] = {}
    for factor in factors_of(condition):
        if not (isinstance(factor, Apply) and factor.operator in ("less", "less_equal", "equal")):
            return None
        left, right = map(affine, factor.arguments)
        if left is None or right is None or len((excess := left + right * -1).terms) != 1:
            return None
        ((index, sign),) = excess.terms
        if abs(sign) != 1:
            return None
        bound = -sign * (excess.offset + (factor.operator == "less"))
        known, is_equality = ranges.get(index, range(extents[index.size])), factor.operator == "equal"
        start = max(known.start, bound) if sign < 0 or is_equality else known.start
        ranges[index] = range(start, min(known.stop, bound + 1) if sign > 0 or is_equality else known.stop)
    return ranges


class Running(NamedTuple):
    """A reduction of the terms up to the value of a free index, which is a scan along that."""

    term: Expr
    place: Index


def running(op: Op, elementwise: Mapping[Tensor, Op]) -> Running | None:
    """The choice of terms, and its condition, may be the results of earlier Ops."""

    def seen_through(value: Expr) -> Expr:
        match value:
            case Read(tensor, subscripts) if tensor in elementwise:
                return elementwise[tensor].element(subscripts)
        return value

    match len(op.summed) == 1 and seen_through(op.body):
        case Apply("select", (condition, term, rest)) if rest == identity(op.reducer, op.out.dtype):
            match seen_through(condition):
                case Apply("less_equal", (Position(excess), Const(0))):
                    place = (excess * -1 + op.summed[0]).index
                    return Running(term, place) if place in op.free and place not in indices_in(term) else None
    return None
