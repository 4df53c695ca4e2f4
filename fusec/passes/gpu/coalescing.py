"""The layout of an operation that no atom constrains: adjacent threads take adjacent elements of main memory."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile
from math import gcd, prod

from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div
from fusec.ir.layout import DigitAllocator, Digits, Layout, count
from fusec.ir.nest import Access, Map, Reduce, Tile, depth_of
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.facts import Facts

# Where two accesses run along different indices, a warp covers a patch that takes whole sectors from both.
_PATCH = (8, 4)
_SHORTEST_EVEN_RUN = 8


def memory_accesses(operation: Map | Reduce, facts: Facts) -> list[Access]:
    """An operation's reads and store of main memory. Those that move most come first, and among equals the store.

    A Gather comes before the reads of its subscripts.
    """
    loads = sorted(operation.loads, key=depth_of, reverse=True)
    accesses = loads if isinstance(operation.target, Tile) else [operation.target, *loads]
    return sorted(accesses, key=lambda access: -len(facts.axes(access)))


def coalesced(
    domain: tuple[Index, ...],
    accesses: list[Access],
    tiles: Mapping[Index, int],
    threads: int,
    facts: Facts,
    target: GpuTarget,
) -> Layout:
    runs = [run for access in accesses if (run := [index for index in facts.order(access) if tiles[index] > 1])]
    others = [index for index in reversed(domain) if tiles[index] > 1]
    if not others:
        return Layout()

    def scattered(index: Index) -> int:
        return sum([prod([tiles[each] for each in run]) for run in runs if index in run[1:]])

    first = min([run[0] for run in runs], key=scattered) if len(runs) > 1 else (runs[0] if runs else others)[0]
    order = list(dict.fromkeys([first, *(index for run in runs for index in run), *others]))
    allocator = DigitAllocator(tiles)
    # Elements that are gathered singly gain nothing from vectors, which would also keep them from `cp.async`.
    is_gathered = first in (indirect := _indirect_indices(accesses, facts))
    widest = 1 if is_gathered else _widest_load(first, accesses, facts, target)
    vector = allocator.take({first: gcd(tiles[first], widest)})
    crossings = [run[0] for run in runs if first in run[1:]]
    if is_gathered:  # neighbours along any index of a subscript may be adjacent in memory, as in a packed triangle
        crossings += [index for index in indirect if index != first]
    lanes: Digits = ()
    if crossings:
        patch = zip((first, crossings[0]), _PATCH)
        lanes = allocator.take({index: gcd(allocator.left[index], side) for index, side in patch})
    for index in order:
        left, free = allocator.left[index], threads // count(lanes)
        is_even = gcd(left, free) >= min(_SHORTEST_EVEN_RUN, left)
        lanes += allocator.take({index: gcd(left, free) if is_even else ceil_div(left, ceil_div(left, free))})
    return Layout(vector, allocator.rest(order), lanes)


def _indirect_indices(accesses: list[Access], facts: Facts) -> list[Index]:
    """The indices that the main access's fastest subscripts are computed from."""
    axes = facts.axes(accesses[0]) if accesses else []
    return [axis.index for axis in takewhile(lambda axis: axis.is_indirect, axes)]


def _widest_load(index: Index, accesses: list[Access], facts: Facts, target: GpuTarget) -> int:
    for access in accesses:
        along, width = facts.contiguous_run(access)
        if along == index:
            return gcd(width, target.vector_bytes // access.dtype.itemsize)
    return 1
