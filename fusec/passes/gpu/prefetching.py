"""Brings the arrays that follow a product into the L2 cache while that product runs.

Beside its sums, a thread has no registers in which to load them early. All blocks would then wait for main memory at
the same time, having left it idle before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Var, cast
from fusec.ir.graph import Read
from fusec.ir.lanes import Branch, Let, Pace, Prefetch, Scope, Statement, counted_loop
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Contract, Loop, Map, Reduce
from fusec.passes.gpu.coalescing import coalesced
from fusec.passes.gpu.early_loads import EarlyLoad
from fusec.passes.gpu.layouts import Layouts
from fusec.passes.lower.addressing import Addressing

# A smaller array is likely to be cached already.
_LEAST_BYTES = 8 << 20
MOST_MEMORY_SHARE = 0.85
"""A kernel that keeps main memory busy for more of its time only loses by prefetches."""
# A thread asks for at least so many vectors in a trip, so that none comes long before its use.
_FEWEST_AT_ONCE = 4


class Hint(NamedTuple):
    """One tile of a read, which is to be prefetched."""

    read: Read
    layout: Layout
    issuer: Loop | None
    """The loop whose trips begin with the prefetches. It is None for the block itself."""
    is_spread: bool
    """Whether the issuer is a product's own loop, whose last trips each take a part of the tile."""


def hints(layouts: Layouts, early: Sequence[EarlyLoad]) -> Iterator[Hint]:
    """Warpgroups need none, since loads start before their products."""
    loaded = {reader for load in early for reader in load.readers}
    around: list[tuple[Loop, ...]] = []
    for operation, loops in () if layouts.warpgroups else layouts.outline.loops.items():
        if isinstance(operation, Contract):
            around.append(loops)
        elif operation not in layouts.outline.fetches and (inner := _loops_within(loops, around)) is not None:
            issuer = inner[0] if inner and not inner[0].bounds else None
            for read in operation.reads:
                if (operation, read) not in loaded and _is_streamed(read, operation, layouts):
                    context = layouts.tiles, layouts.threads, layouts.facts, layouts.target
                    layout = coalesced(operation.domain, [read], *context)
                    yield Hint(read, layout, issuer or (loops[-1] if loops else None), is_spread=bool(issuer))


def _loops_within(loops: tuple[Loop, ...], products: Sequence[tuple[Loop, ...]]) -> tuple[Loop, ...] | None:
    """The further loops around the latest product that is within these. It is None if there is no such product."""
    return next((each[len(loops) :] for each in reversed(products) if each[: len(loops)] == loops), None)


def _is_streamed(read: Read, operation: Map | Reduce, layouts: Layouts) -> bool:
    """Whether each element of the operation has its own, in a large array."""
    facts = layouts.facts
    return set(facts.order(read)) == set(operation.domain) and facts.size(read) >= _LEAST_BYTES


def prefetch(hint: Hint, address: Addressing) -> Statement:
    first, vectors = hint.layout._replace(vector=()), count(hint.layout.registers)
    step, number = Var("step", DType.INT32), Var("vector", DType.INT32)
    at_once, start = vectors, ints.integer(0)
    if hint.issuer and hint.is_spread:
        index = hint.issuer.index
        trips = ints.ceil_div(address.facts.likely(index), address.tiles[index])
        at_once = min(vectors, max(_FEWEST_AT_ONCE, ints.ceil_div(vectors, trips)))
        to_come = ints.subtract(address.tile_count(index), ints.add(address.tile_number(index), 1))
        start = cast(ints.integer(ints.multiply(ints.binary("minimum", to_come, vectors), at_once)), DType.INT32)
    inside = address.in_bounds(first, address.facts.order(hint.read))
    mask = ints.all_of(ints.less(number, vectors), address.owns(first), inside)
    each = Let(number, ints.integer(ints.add(start, step))), *address.decode(number, first.registers)
    loop = counted_loop(step, 0, at_once, (*each, Prefetch(address.in_memory(hint.read, first), mask)), Pace.UNROLLED)
    return Scope("prefetch", (Branch(ints.less(start, vectors), (loop,)) if hint.is_spread else loop,))
