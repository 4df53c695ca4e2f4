"""Finds two indices whose exchange leaves a value as it is, or conjugates it, so that one triangle is enough."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from fusec.ir.expr import TRUE
from fusec.ir.graph import Affine, Index, Op
from fusec.ir.nest import Symmetry
from fusec.passes.complex_matrices import is_at
from fusec.passes.facts import Facts
from fusec.passes.polynomials import Expander, TooLarge, negated

# A shorter index is one tile anyway.
_SHORTEST = 16


def find_symmetry(op: Op, free: Sequence[Index], summed: Sequence[Index], facts: Facts) -> Symmetry | None:
    """Of the result, or else of the terms of its sum. The candidates may be joints of `op`'s indices."""
    expander = Expander({each.out: each for each in facts.ops}, facts)
    # The real and the imaginary part may differ in sign.
    part = next((index for index in reversed(op.free) if facts.bound(index) == 2), None)
    points = [{part: Affine.of(value)} for value in (0, 1)] if part else [{}]

    def sign(swap: dict[Index, Affine], point: dict[Index, Affine]) -> int | None:
        plain, swapped = expander.terms(op, point), expander.terms(op, point | swap)
        return 1 if swapped == plain else -1 if swapped == negated(plain) else None

    with suppress(TooLarge):
        for left, right in (*combinations(free, 2), *combinations(summed, 2)):
            if left.size == right.size and facts.bound(left) > _SHORTEST:
                swap = dict(zip(left.pieces + right.pieces, map(Affine.of, right.pieces + left.pieces)))
                signs = [sign(swap, point) for point in ([{}] if part in swap else points)]
                may_negate = left in free and op.reducer == "add" and op.out.dtype.kind == "f"
                if set(signs) == {1}:
                    return Symmetry((left, right))
                if may_negate and None not in signs:
                    return Symmetry((left, right), is_at(part, signs.index(-1)) if part and 1 in signs else TRUE)
    return None
