"""Exponentials that only weigh the terms of sums, and whose arguments come from a product of halves.

CUDA's `expf` takes 8 instructions, which is longer than the products around it. These take 3, for the price of one more
rounding of the argument. The product has already put larger errors there.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, Var, walk
from fusec.ir.lanes import QuickExp
from fusec.ir.nest import Contract, Map, Operation, Reduce, Tile, TileRead

# For each operator, the arguments whose relative errors it passes on unchanged.
_FACTORS = {"cast": (0,), "negative": (0,), "multiply": (0, 1), "divide": (0, 1), "select": (1, 2)}


def with_quick_weights(operations: Sequence[Operation]) -> dict[Operation, Expr]:
    """The new value of each operation that has such an exponential."""
    inexact: set[Tile] = set()
    for each in operations:
        is_product = isinstance(each, Contract) and each.atom.operands.is_half
        if isinstance(each.target, Tile) and (is_product or any(read.tile in inexact for read in each.tile_reads)):
            inexact.add(each.target)
    values: dict[Operation, Expr] = {}
    exact: set[Tile] = set()  # the tiles that have some other use than as a factor of terms
    for each in reversed(operations) if inexact else ():
        if isinstance(each, Contract):
            continue
        is_term = isinstance(each, Reduce) and each.reducer == "add"
        is_factor = type(each) is Map and isinstance(each.target, Tile) and each.target not in exact
        others = _without_factors(each.value) if is_term or is_factor else each.value
        exact |= {node.tile for node in walk(others) if isinstance(node, TileRead)}
        if (is_term or is_factor) and (value := _quickened(each.value, inexact)) != each.value:
            values[each] = value
    return values


def _quickened(value: Expr, inexact: Collection[Tile]) -> Expr:
    def rule(factor: Expr) -> Expr:
        match factor:
            case Apply("exp", (argument,), DType.FLOAT32):
                if any(isinstance(node, TileRead) and node.tile in inexact for node in walk(argument)):
                    return QuickExp(argument)
        return factor

    return _on_factors(value, rule)


def _without_factors(value: Expr) -> Expr:
    """The value with a mere name in place of each tile that is a factor."""
    return _on_factors(value, lambda factor: Var("factor", factor.dtype) if isinstance(factor, TileRead) else factor)


def _on_factors(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    if not (isinstance(expr, Apply) and expr.operator in _FACTORS and expr.dtype.kind == "f"):
        return rule(expr)
    places = _FACTORS[expr.operator]
    return expr.with_children(
        tuple([_on_factors(x, rule) if at in places else x for at, x in enumerate(expr.children)])
    )
