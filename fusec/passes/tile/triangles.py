"""Lets a sum take the mirror image of each term from the twins that it has anyway, and skip the tiles of those images.

A sum over `a` and `b` that reads `g[a,b]` and `g[b,a]` then computes each element of `g` about once. If `g` is itself a
symmetric product, as in the energy of MP2, a second triangle halves that again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import NamedTuple

from fusec.ir.expr import Const, apply
from fusec.ir.graph import Index, Op, Overwrite, SparseTerm, position
from fusec.passes.facts import Facts
from fusec.passes.tile.permutations import MOST_WHOLE, Matched, Swap, Twins, matched, swapped

Pair = tuple[Index, Index]


class Triangles(NamedTuple):
    """Ops with matching tiles, and the pairs of their last one's summed indices that need only a triangle."""

    matched: Matched
    symmetric: Pair | None = None
    """Exchanging these two leaves the total over all the others as it is."""
    upper: Pair | None = None
    """The terms are 0 where the second is below the first."""


def with_matching_tiles(ops: Sequence[Op], facts: Facts) -> Triangles | None:
    """None if a kernel with these inlined Ops, and with one result, would be the same without matching tiles."""
    *producers, root = ops
    reads = {each for op in ops for each in op.reads if len(each.subscripts) > 1}
    if isinstance(root.body, Overwrite | SparseTerm) or len({each.tensor for each in reads}) == len(reads):
        return None
    finest = matched(ops, facts, most_whole=1)
    for twins in finest.twins:
        for long, short in _independent_swaps(root, twins, facts):
            upper = _longest_pair(short, root, facts)
            folded = matched([*producers, _folded(_symmetrised(root, long), short, upper)], facts, most_whole=1)
            if _sums(folded) == _sums(finest):
                return Triangles(folded, _longest_pair(long, root, facts), upper)
    plain = matched(ops, facts)
    for swap in [swap for twins in plain.twins for swap in _swaps(root, twins, facts)]:
        symmetrised = matched([*producers, _symmetrised(root, swap)], facts)
        if _sums(symmetrised) == _sums(plain):
            return Triangles(symmetrised, _longest_pair(swap, root, facts))
    return Triangles(plain) if plain.originals or len(plain.ops) > len(ops) else None


def _sums(found: Matched) -> int:
    return sum([bool(op.summed) for op in found.ops])


def _swaps(root: Op, twins: Twins, facts: Facts) -> Iterator[Swap]:
    """The exchanges of summed indices that turn one twin into another, or a symmetric product into itself."""
    pairs = combinations(twins.orders, 2)
    swaps = [{ours: theirs for ours, theirs in zip(*pair) if ours != theirs} for pair in pairs]
    if root.out.dtype.kind == "f" and root.reducer == "add" and not any(map(facts.is_masked, root.summed)):
        for swap in filter(None, [*swaps, twins.mirror]):
            if all(index in root.summed and swap.get(other) == index for index, other in swap.items()):
                yield swap


def _independent_swaps(root: Op, twins: Twins, facts: Facts) -> Iterator[tuple[Swap, Swap]]:
    """The ways to take a product's symmetry in two exchanges, of which either gives a twin. The longer comes first."""
    swaps = list(_swaps(root, twins, facts))
    if twins.mirror in swaps and prod(map(facts.bound, twins.mirror)) > MOST_WHOLE:
        for swap in swaps:
            if swap.items() < twins.mirror.items():
                rest = {index: other for index, other in twins.mirror.items() if index not in swap}
                short, long = sorted([swap, rest], key=lambda each: max(map(facts.bound, each)))
                yield long, short


def _longest_pair(swap: Swap, root: Op, facts: Facts) -> Pair:
    first = max([index for index in root.summed if index in swap], key=facts.bound)
    return first, swap[first]


def _symmetrised(root: Op, swap: Swap) -> Op:
    """The same sum, of the means of each term and its mirror image."""
    both = apply("add", root.body, swapped(root.body, swap))
    return replace(root, body=apply("multiply", both, Const(0.5, root.out.dtype)))


def _folded(root: Op, swap: Swap, upper: Pair) -> Op:
    """The same sum, with each term below the diagonal added to its mirror image above it."""
    first, second = map(position, upper)
    zero, half, one = (Const(value, root.out.dtype) for value in (0, 0.5, 1))
    both = apply("add", root.body, swapped(root.body, swap))
    weighted = apply("multiply", both, apply("select", apply("equal", first, second), half, one))
    return replace(root, body=apply("select", apply("less", second, first), zero, weighted))
