"""Reads at a user's computed subscripts. A Gather is 0 outside its tensor, but to the user that is an error."""

from __future__ import annotations

from collections.abc import Mapping
from math import nan

from fusec.frontend.bounds import Bounds
from fusec.frontend.casting import select
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Number, Var, apply, cast
from fusec.ir.graph import indices_in
from fusec.ir.graph.builder import Check, GraphBuilder


def out_of_range(
    builder: GraphBuilder, subscript: Expr, extent: int, guard: Expr = TRUE, scalars: Mapping[Var, Number] | None = None
) -> Expr | None:
    """Whether the guard lets through an int64 subscript outside `range(extent)`. None if it certainly never does."""
    if Bounds(builder, scalars or {}).is_within(subscript, extent, guard):
        return None
    # A negative subscript is huge as an unsigned number, so one comparison sees both ends.
    return both(guard, apply("less_equal", builder.number(extent, DType.UINT64), cast(subscript, DType.UINT64)))


def from_end(subscript: Expr, extent: Expr) -> Expr:
    """The position for an int64 subscript that counts from the end if it is negative."""
    return apply("select", apply("less", subscript, Const(0, DType.INT64)), apply("add", subscript, extent), subscript)


def without_from_end(position: Expr) -> tuple[Expr, Expr] | None:
    """The arguments that `from_end` made the position of, if it did."""
    match position:
        case Apply("select", (_, Apply("add", (_, extent)), own), DType.INT64) if position == from_end(own, extent):
            return own, extent
    return None


def add_check(builder: GraphBuilder, is_outside: Expr, message: str) -> None:
    """The call is to raise if `is_outside` holds for any values of its indices."""
    # A sum of bools is their "or", and unlike a maximum it can be cut into slices and shards.
    builder.checks.append(Check(builder.define([], is_outside, indices_in(is_outside)), message))


def poisoned(value: Expr, is_outside: Expr) -> Expr:
    """Makes a float NaN where its read is out of range, because a call on a GPU returns before it can raise."""
    if value.dtype.kind not in "fc":
        return value
    wide = value.dtype.arithmetic
    poison = Const(complex(nan, nan) if wide.kind == "c" else nan, wide)
    return select(is_outside, poison, value, value.dtype)


def unpoisoned(value: Expr) -> tuple[Expr, Expr] | None:
    """The arguments that `poisoned` made the value of, if it did and they are no halves."""
    match value:
        case Apply("select", (is_outside, _, inner)) if value == poisoned(inner, is_outside):
            return inner, is_outside
    return None


def both(guard: Expr, condition: Expr) -> Expr:
    return condition if guard == TRUE else apply("bitwise_and", guard, condition)
