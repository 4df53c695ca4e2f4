"""Finds two indices whose exchange leaves a value as it is, or conjugates it, so that one triangle is enough."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Expr, apply
from fusec.ir.graph import Affine, Index, Op, Position
from fusec.ir.nest import Symmetry
from fusec.passes.facts import Facts
from fusec.passes.polynomials import Expander, TooLarge, negated

# A shorter index is one tile anyway.
_SHORTEST = 16


def find_symmetry(op: Op, free: Sequence[Index], summed: Sequence[Index], facts: Facts) -> Symmetry | None:
    """Of the result, or else of the terms of its sum. The candidates may be joints of `op`'s indices."""
    expander = Expander({each.out: each for each in facts.ops}, facts)
    parts = [index for index in op.free if facts.bound(index) == 2]

    def signs(swap: dict[Index, Affine], point: dict[Index, Affine]) -> set[int]:
        plain, swapped = expander.terms(op, point), expander.terms(op, swap | point)
        return {sign for sign, image in ((1, plain), (-1, negated(plain))) if swapped == image}

    def negations(swap: dict[Index, Affine]) -> list[Expr | None]:
        if found := signs(swap, {}):
            return [None if 1 in found else TRUE]
        return [
            apply("equal", Position(Affine.of(part)), Const(1, DType.INT64))
            for part in parts
            if part not in swap and 1 in signs(swap, {part: Affine.of(0)}) and -1 in signs(swap, {part: Affine.of(1)})
        ]

    with suppress(TooLarge):
        for left, right in (*combinations(free, 2), *combinations(summed, 2)):
            if left.size == right.size and facts.bound(left) > _SHORTEST:
                swap = dict(zip(left.pieces + right.pieces, map(Affine.of, right.pieces + left.pieces)))
                may_negate = left in free and op.reducer == "add" and op.out.dtype.kind == "f"
                for negation in negations(swap):
                    if negation is None or may_negate:
                        return Symmetry((left, right), negation)
    return None
