"""Finds two indices whose exchange leaves a value as it is, or conjugates it, so that one triangle is enough."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from fusec.ir.expr import TRUE
from fusec.ir.graph import Affine, Index, Op, Tensor, is_at, substitute
from fusec.ir.nest import Symmetry
from fusec.passes.facts import Facts
from fusec.passes.tile.fusion import Group
from fusec.passes.tile.normal_forms import NormalForms, TooLarge, negated

# A shorter index is one tile anyway.
_SHORTEST = 16


def find_symmetry(group: Group, free: Sequence[Index], summed: Sequence[Index], facts: Facts) -> Symmetry | None:
    """A symmetry of the result, or else of the terms of its sum. `free` and `summed` may have fused indices."""
    pairs = [*combinations(free, 2), *combinations(summed, 2)]
    pairs = [(left, right) for left, right in pairs if left.size == right.size and facts.bound(left) > _SHORTEST]
    if not pairs:
        return None
    op = _with_names_of(group.root, group.written)
    forms = NormalForms(_transparent(op.out, facts), facts)
    # The real and the imaginary part may differ in sign.
    part = next((index for index in reversed(op.free) if facts.bound(index) == 2), None)
    points = [{part: Affine.of(value)} for value in (0, 1)] if part else [{}]

    def sign(swap: dict[Index, Affine], point: dict[Index, Affine]) -> int | None:
        plain, swapped = forms.terms(op, point), forms.terms(op, point | swap)
        return 1 if swapped == plain else -1 if swapped == negated(plain) else None

    with suppress(TooLarge):
        for left, right in pairs:
            swap = dict(zip(left.pieces + right.pieces, map(Affine.of, right.pieces + left.pieces)))
            signs = [sign(swap, point) for point in ([{}] if part in swap else points)]
            if set(signs) == {1}:
                return Symmetry((left, right))
            if left in free and op.out.dtype.kind == "f" and None not in signs:
                where_negated = is_at(part, signs.index(-1)) if part and 1 in signs else TRUE
                return Symmetry((left, right), where_negated)
    return None


def _with_names_of(root: Op, written: Op) -> Op:
    """The written Op, under the kernel's names for its indices. A sum that the kernel unrolls gets new ones."""
    summed = root.summed or tuple(Index(f"unrolled {index.name}", index.size) for index in written.summed)
    names = dict(zip(written.indices, map(Affine.of, root.free + summed)))
    return Op(written.out, root.free, substitute(written.body, names), summed, written.reducer)


def _transparent(result: Tensor, facts: Facts) -> dict[Tensor, Op]:
    """The definitions that a symmetry of `result` may rest on.

    The two triangles of a symmetric sum can differ in their last bits. Taking one for the other is safe only if nothing
    but the result reads that sum.
    """
    definitions, read_elsewhere = {}, set(facts.outputs)
    for op in reversed(facts.ops):
        has_other_readers = op.out != result and op.out in read_elsewhere
        if has_other_readers:
            read_elsewhere.update(op.operands)
        if not (has_other_readers and op.summed and op.is_named):
            definitions[op.out] = op
    return definitions
