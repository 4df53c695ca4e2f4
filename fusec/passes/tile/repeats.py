"""Lets several kernels compute one tensor, and still give it one value.

Elementwise steps, extremes, unrolled sums and sums of integers come out the same under any schedule. A matrix product
does if it is taken *in order*: with one atom, from its first term to its last. Any other sum must be stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fusec.ir.dtypes import DType
from fusec.ir.graph import Op, Tensor
from fusec.ir.graph.products import matrix_operands
from fusec.passes.facts import Facts
from fusec.passes.tile.inlining import is_short_sum
from fusec.passes.tile.members import Declined, Members


def products_in_order(
    members: Members, kept: Sequence[Op], facts: Facts, originals: Mapping[Tensor, Tensor]
) -> tuple[Op, ...]:
    """The members that a kernel must take in order, and their twins, if `kept` is what inlining has left of them all.

    Raises Declined if the kernel could round a named tensor in a way of its own.
    """
    seen, products = _seen_elsewhere(members, facts, originals.values()), []
    sums = {op.out.name: op for op in kept if op.summed}
    for op in members.ops:
        own = sums.get(op.out.name)
        if op.out in seen and _rounds(op) and (own or not is_short_sum(op, facts)):
            if not (own and _has_an_order(own, facts) and _has_an_order(op, facts)):
                raise Declined("several kernels or tiles would each sum it, in orders that round differently")
            twins = [twin for twin, original in originals.items() if original.name == op.out.name]
            products += [replace(op, out=twin) for twin in twins] or [op]
    return tuple(products)


def _seen_elsewhere(members: Members, facts: Facts, twinned: Iterable[Tensor]) -> set[Tensor]:
    """The fused tensors that are, or lead to, a named tensor that another kernel or a twin computes too."""
    own, fused = {op.out for op in members.ops}, set(members.fused)
    names = {tensor.name for tensor in twinned}
    repeated, seen = {tensor for tensor in fused if tensor.name in names}, set[Tensor]()
    for op in reversed(members.ops):
        if op.out in fused and (op.out in repeated or not own.issuperset(facts.readers.get(op.out, ()))):
            repeated.update(op.operands)
            if op.is_named or op.out in seen:
                seen.update([op.out, *op.operands])
    return seen & fused


def _rounds(op: Op) -> bool:
    return bool(op.summed) and op.out.dtype.kind == "f" and op.reducer in ("add", "multiply")


def _has_an_order(op: Op, facts: Facts) -> bool:
    is_product = bool(matrix_operands(op)) and op.out.dtype in (DType.FLOAT32, DType.FLOAT64)
    return is_product and len(op.summed) == 1 and not facts.is_masked(op.summed[0])
