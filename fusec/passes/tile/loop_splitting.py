"""Splits a kernel's outer loops among blocks: a persistent loop, or the loops of a sum (split-K).

Split-K fills the device when the result has too few tiles. Each block then stores partial sums.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import isqrt, prod

from fusec.ir.graph import Index, Op, Read, Tensor, read
from fusec.ir.nest import Fold, Loop, Map, Nest, Step, Symmetry, Update


def splittable_loops(nest: Nest) -> list[Loop]:
    """The persistent loop, or else the loops of the sums that are themselves the kernel's results, outermost first."""
    if isinstance(nest.body[-1], Loop):
        return [nest.body[-1]]
    loops: list[Loop] = []
    match nest.body[: -len(nest.results)]:
        case (*_, Fold(steps, body)) if _are_results(steps, nest):
            while isinstance(loop := body[-1], Loop) and not loop.bounds:
                loops.append(loop)
                body = loop.body
    return loops


def _are_results(steps: Sequence[Step], nest: Nest) -> bool:
    """Whether these sums are stored as they are, and nothing else is. Those with a running extreme do not add up."""
    names = {step.target.name for step in steps if not isinstance(step, Update)}
    return len(names) == len(steps) and names == {result.tensor.name for result in nest.results}


def split_counts(nest: Nest, wanted_blocks: int, trips: Callable[[Index], int]) -> list[int]:
    """How many ways each splittable loop is split, to give at most `wanted_blocks`."""
    counts, indices = list[int](), [loop.index for loop in splittable_loops(nest)]
    room = wanted_blocks // nest.blocks(trips)
    if _sums_a_square(nest):
        largest_triangle = (isqrt(8 * room + 1) - 1) // 2
        if side := min(trips(indices[0]), largest_triangle):
            counts, room = [side, side], room // (side * (side + 1) // 2)
    for index in indices[len(counts) :]:
        counts.append(max(1, min(room, trips(index))))
        room //= counts[-1]
    return counts


def block_count(nest: Nest, counts: Sequence[int]) -> int:
    """How many blocks these splits make of each tile of the grid."""
    if counts and _sums_a_square(nest):
        return counts[0] * (counts[0] + 1) // 2 * prod(counts[2:])
    return prod(counts)


def split(nest: Nest, splits: Sequence[Index]) -> tuple[Nest, list[Op]]:
    """Splits an outer loop for each of these new grid indices. For sums, also gives the Ops that finish them."""
    inner: Loop | None = None
    for loop, index in reversed(list(zip(splittable_loops(nest), splits))):
        inner = Loop(loop.index, (*loop.body[:-1], inner or loop.body[-1]), index)
    assert inner
    wider = replace(nest, grid=(*nest.grid, *splits), tiles={**nest.tiles, **dict.fromkeys(splits, 1)})
    if isinstance(nest.body[-1], Loop):
        return replace(wider, body=(*nest.body[:-1], inner)), []

    *head, fold = nest.body[: -len(nest.results)]
    assert isinstance(fold, Fold)
    reducers, stores, totals = {step.target.name: step.reducer for step in fold.steps}, [], []
    for result, store in zip(nest.results, nest.stores):
        assert isinstance(result, Read)
        out = result.tensor
        partial = Tensor(f"{out.name}_partial", out.dtype, (*(index.size for index in splits), *out.shape))
        stores.append(Map(read(partial, *splits, *result.subscripts), store.value))
        free = tuple(Index(f"axis{axis}", size) for axis, size in enumerate(out.shape))
        totals.append(Op(out, free, read(partial, *splits, *free), tuple(splits), reducers[out.name]))
    # The partial sums of a symmetric sum make a symmetric matrix.
    symmetry = Symmetry((splits[0], splits[1])) if _sums_a_square(nest) else nest.symmetry
    return replace(wider, body=(*head, Fold(fold.steps, (inner,)), *stores), symmetry=symmetry), totals


def _sums_a_square(nest: Nest) -> bool:
    """Whether the two outer loops of the sum are symmetric, so that one triangle of their splits is enough."""
    return nest.symmetry is not None and {loop.index for loop in splittable_loops(nest)[:2]} == set(nest.symmetry.pair)
