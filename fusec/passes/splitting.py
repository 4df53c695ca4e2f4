"""Split sums: when a result has too few tiles to fill the machine, each block sums one share of its terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusec.ir.graph import Index, Op, Tensor, read
from fusec.ir.nest import Fold, Loop, Map, Nest, Reduce


def splittable_loops(nest: Nest) -> list[Loop]:
    """The loops of a sum that is itself the kernel's result, outermost first."""
    loops: list[Loop] = []
    match nest.body[-2:]:
        case (Fold(step, body), _) if step.target.name == nest.result.tensor.name:
            while isinstance(loop := body[-1], Loop):
                loops.append(loop)
                body = loop.body
    return loops


def share_counts(wanted_blocks: int, tiles: int, trips: Sequence[int]) -> list[int]:
    """How many ways each loop is split, when the result has so many `tiles`."""
    counts, room = [], wanted_blocks // tiles
    for each in trips:
        counts.append(max(1, min(room, each)))
        room //= counts[-1]
    return counts


def split_sum(nest: Nest, shares: Sequence[Index]) -> tuple[Nest, Op]:
    """Split the outer loops, one for each of `shares`. Also gives the Op that adds the shares up."""
    (*head, fold, store), out = nest.body, nest.result.tensor
    assert isinstance(fold, Fold) and isinstance(store, Map)
    inner: Loop | None = None
    for loop, share in reversed(list(zip(splittable_loops(nest), shares))):
        inner = Loop(loop.index, (*loop.body[:-1], inner or loop.body[-1]), share)
    assert inner
    partial = Tensor(f"{out.name}_shares", out.dtype, (*(share.size for share in shares), *out.shape))
    result = read(partial, *shares, *nest.result.subscripts)
    total = Op(out, store.domain, result, tuple(shares), fold.step.reducer if isinstance(fold.step, Reduce) else "add")
    body = (*head, Fold(fold.step, (inner,)), Map(result, store.value))
    return replace(nest, grid=(*nest.grid, *shares), body=body, tiles={**nest.tiles, **dict.fromkeys(shares, 1)}), total
