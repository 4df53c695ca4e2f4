"""Splits a kernel's outer loops among blocks: a persistent loop, or the loops of a sum (split-K).

Split-K fills the device when the result has too few tiles. Each block then stores partial sums for a second kernel,
unless the blocks of a tile are a cluster, which adds them up by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import isqrt, prod
from typing import NamedTuple

from fusec.ir.expr import cast
from fusec.ir.graph import Index, Op, Read, Tensor, read
from fusec.ir.nest import Body, Contract, Fold, Loop, Map, Nest, Step, Symmetry, TileRead, Update, operations
from fusec.ir.nest.tile_scheduler import RANK
from fusec.passes.tile.fusion import Group
from fusec.passes.tile.members import Members
from fusec.passes.tile.merge_rules import merged


class Split(NamedTuple):
    nest: Nest
    partials: dict[Tensor, Tensor]
    """For each sum, the tensor that has its parts."""
    totals: Members | None
    """What makes the kernel's results of those parts."""


def splittable_loops(nest: Nest) -> list[Loop]:
    """The persistent loop, or else the loops of the sums that a second kernel can finish, outermost first."""
    if isinstance(nest.body[-1], Loop):
        return [nest.body[-1]]
    loops: list[Loop] = []
    match _up_to_the_sums(nest):
        case (*_, Fold(steps, body)) if nest.merges or _are_results(steps, nest):
            while isinstance(loop := body[-1], Loop) and not loop.stop and (nest.merges or not loop.window):
                loops.append(loop)
                body = loop.body
    return loops


def body_of_a_part(nest: Nest, group: Group) -> Body:
    """What a block does before a merge: it stores the sums themselves, and leaves the epilogue to the second kernel."""
    *head, fold = _up_to_the_sums(nest)
    assert isinstance(fold, Fold)
    fused = {piece: index for index in group.indices for piece in index.pieces}
    ops, stores = {op.out.name: op for op in group.unfused}, list[Map]()
    for tile in [step.target for step in fold.steps]:
        element = read(ops[tile.name].out, *[fused[index] for index in ops[tile.name].free])
        stores.append(Map(element, cast(TileRead(tile, tile.indices), element.dtype)))
    return *head, fold, *stores


def _up_to_the_sums(nest: Nest) -> Body:
    """The body without its stores, and without the epilogue that a merge would take over."""
    end = len(nest.body) - len(nest.results)
    while nest.merges and end > 1 and isinstance(nest.body[end - 1], Map):
        end -= 1
    return nest.body[:end]


def _are_results(steps: Sequence[Step], nest: Nest) -> bool:
    """Whether these sums are stored as they are, and nothing else is. Those with a running extreme do not add up."""
    names = {step.target.name for step in steps if not isinstance(step, Update)}
    return len(names) == len(steps) and names == {result.tensor.name for result in nest.results}


def split_counts(nest: Nest, wanted_blocks: int, trips: Callable[[Index], int]) -> list[int]:
    """How many ways each splittable loop is split, to give at most `wanted_blocks`."""
    counts, indices = list[int](), [loop.index for loop in splittable_loops(nest)]
    tiles = nest.scheduler.tiles(trips)
    room = wanted_blocks // tiles
    while tiles * (room + 1) - nest.scheduler.spared(trips, room + 1) <= wanted_blocks:
        room += 1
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


def split(nest: Nest, splits: Sequence[Index], group: Group) -> Split:
    """Splits an outer loop of a Group's Nest for each of these new grid indices."""
    inner: Loop | None = None
    for loop, index in reversed(list(zip(splittable_loops(nest), splits))):
        inner = replace(loop, body=(*loop.body[:-1], inner or loop.body[-1]), split=index)
    assert inner
    scheduler = nest.scheduler._replace(grid=(*nest.grid, *splits), splits=tuple(splits))
    wider = replace(nest, scheduler=scheduler, tiles={**nest.tiles, **dict.fromkeys(splits, 1)}, merges=False)
    if scheduler.persistent:
        return Split(replace(wider, body=(*nest.body[:-1], inner)), {}, None)

    *head, fold = _up_to_the_sums(nest)
    assert isinstance(fold, Fold)
    partials, stores = dict[Tensor, Tensor](), list[Map]()
    for store in replace(nest, body=body_of_a_part(nest, group)).stores if nest.merges else nest.stores:
        assert isinstance(store.target, Read)
        out = store.target.tensor
        partials[out] = Tensor(f"{out.name}_partial", out.dtype, (*(index.size for index in splits), *out.shape))
        stores.append(Map(read(partials[out], *splits, *store.target.subscripts), store.value))
    results = tuple([each.tensor for each in nest.results])
    if nest.merges:
        parts = {op.out: read(partials[op.out], *splits, *op.free) for op in group.unfused if op.out in partials}
        totals = merged(group.unfused, group.weightings, parts, splits, results)
    else:
        reducers = {step.target.name: step.reducer for step in fold.steps}
        totals = [_total(out, partials[out], splits, reducers[out.name]) for out in results]
    if _sums_a_square(nest):  # the partial sums of a symmetric sum make a symmetric matrix
        pair = splits[0], splits[1]
        wider = replace(wider, scheduler=scheduler._replace(triangle=pair), symmetry=Symmetry(pair))
    parted = replace(wider, body=(*head, Fold(fold.steps, (inner,)), *stores))
    return Split(parted, partials, Members(tuple(totals), results))


def fold_for_clusters(nest: Nest) -> Fold | None:
    """The last Fold, if blocks can divide its outer loop and then add up. Any elementwise epilogue may follow it."""
    last = next((each for each in reversed(nest.body) if not isinstance(each, Map) or each.is_fetch), None)
    match last:
        case Fold(steps, (Loop(stop=None, window=None),) as body):
            is_in_order = any(isinstance(step, Contract) and step.in_order for step in steps)
            return None if is_in_order or any(isinstance(each, Update) for each, _ in operations(body)) else last
    return None


def in_clusters(nest: Nest, size: int) -> Nest:
    fold = fold_for_clusters(nest)
    assert fold and isinstance(fold.body[0], Loop)
    divided = Fold(fold.steps, (replace(fold.body[0], split=RANK),))
    body = tuple([divided if each is fold else each for each in nest.body])
    return replace(nest, scheduler=nest.scheduler._replace(cluster=size), body=body)


def _total(out: Tensor, partial: Tensor, splits: Sequence[Index], reducer: str) -> Op:
    free = tuple(Index(f"axis{axis}", size) for axis, size in enumerate(out.shape))
    return Op(out, free, read(partial, *splits, *free), tuple(splits), reducer)


def _sums_a_square(nest: Nest) -> bool:
    """Whether the two outer loops of the sum are symmetric, so that one triangle of their splits is enough."""
    return nest.symmetry is not None and {loop.index for loop in splittable_loops(nest)[:2]} == set(nest.symmetry.pair)
