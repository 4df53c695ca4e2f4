"""Finishes the sums of a loop with a running extreme, when several blocks have each taken a part of that loop.

Each part has an extreme of its own, and sums that are relative to it. They are repaired for the extreme of all parts,
just as a loop repairs them from tile to tile. The kernel's epilogue then follows that merge.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusec.ir.expr import Expr
from fusec.ir.graph import Index, Op, Read, Tensor, indices_in, read
from fusec.ir.graph.updates import needed_ops
from fusec.passes.tile.running import Weighting, repair_factor, repaired


def sums_to_merge(ops: Sequence[Op], weightings: Sequence[Weighting], results: Sequence[Tensor]) -> list[Op]:
    """The sums in the loop of the first extreme, if the results need no others. Otherwise there are none."""
    looped = next({*op.summed} for op in ops if op.out == weightings[0].extreme)
    sums = [op for op in ops if {*op.summed} == looped]
    parts = {op.out: read(op.out._replace(name=""), *op.free) for op in sums}
    others = [op for op in merged(ops, weightings, parts, (), results) if op.out not in parts]
    return [] if any(op.summed or looped.intersection(indices_in(op.body)) for op in others) else sums


def merged(
    ops: Sequence[Op],
    weightings: Sequence[Weighting],
    parts: Mapping[Tensor, Read],
    splits: Sequence[Index],
    results: Sequence[Tensor],
) -> list[Op]:
    """The Ops that make the results of each sum's `parts`, which run over the `splits`."""
    by_result = {op.out: op for op in ops}
    terms = dict[Tensor, Expr](parts)
    for each in [each for each in weightings if each.extreme in parts]:
        extreme = read(each.extreme, *by_result[each.extreme].free)
        factor = repair_factor(each, by_result, parts[each.extreme], extreme)
        terms |= {out: repaired(parts[out], factor, by_result[out].reducer) for out in each.sums}
    finishing = [replace(op, body=terms[op.out], summed=tuple(splits)) if op.out in parts else op for op in ops]
    # No other kernel computes these sums, so nothing fixes their order.
    return [replace(op, is_named=False) for op in needed_ops(finishing, results)]
