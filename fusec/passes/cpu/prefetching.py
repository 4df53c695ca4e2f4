"""Prefetches a coming tile, a few lines before each pass of a product, or a stream as it goes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import ceil, prod
from typing import NamedTuple

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Var, cast, either
from fusec.ir.graph import Index, Read
from fusec.ir.integers import Int, ceil_div
from fusec.ir.lanes import Body, Let, Load, Prefetch, Ref, Space, Store, counted_loop
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Contract, Loop, Operation, Reduce
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.micro_kernel import Access
from fusec.passes.facts import run_length
from fusec.passes.lower.addressing import Addressing

# A core would stall on a longer burst, as it has few buffers for lines that are on their way.
_LONGEST_BURST = 40
_LONGEST_SEGMENT = 4
# The lead is a page, since a core's own prefetchers stop at the end of one.
STREAM_LEAD_BYTES = 4096


class Lookahead(NamedTuple):
    """A tile of a large array that is prefetched, as rows of segments of lines."""

    read: Read
    level: Loop | None
    """The prefetching starts anew in each trip of this loop, or else in each block."""
    ahead: Index | None
    """If set, it is the next tile along this index that is fetched."""
    lines: int
    segments: int
    rows: tuple[Index, ...]
    bursts: Mapping[Contract, int]
    """The number of segments that each pass of these products fetches."""
    fraction: float
    """The fraction of all the read's bytes that come this way."""


def is_streamed(access: Access, blocking: Blocking) -> bool:
    """Whether a kernel without products reads a large array in runs so long that a load can hint at a later one."""
    facts = blocking.facts
    if not isinstance(access, Read) or any(isinstance(operation, Contract) for operation in blocking.micro_kernels):
        return False
    run = run_length(facts.axes(access), blocking.spans)[0] * access.dtype.itemsize
    return facts.size(access) > blocking.target.cache_bytes and run >= 2 * STREAM_LEAD_BYTES


def lookaheads(blocking: Blocking) -> Iterator[Lookahead]:
    """The tiles to prefetch. One that is wanted before any product has run comes in the trip before its own."""
    contracts = [operation for operation in blocking.micro_kernels if isinstance(operation, Contract)]
    facts, cache, seen = blocking.facts, blocking.target.l2_bytes, set[Read]()
    for place, (operation, micro) in enumerate(blocking.micro_kernels.items() if contracts else ()):
        reads = [each for part in micro.parts for each in part.reach if isinstance(each, Read)]
        if not (reads := [each for each in reads if facts.size(each) > cache]):
            continue
        loops = blocking.loops[operation]
        inside = [each for each in contracts if blocking.loops[each][: len(loops)] == loops]
        earlier = [each for each in inside if each in list(blocking.micro_kernels)[:place]]
        innermost = loops[-1].index if loops else next(iter(blocking.nest.grid), None)
        ahead = None if earlier else innermost
        for read in reads:
            is_worthwhile = facts.memory(read.tensor).is_contiguous
            if inside and is_worthwhile and read not in seen and (earlier or ahead in facts.order(read)):
                seen.add(read)
                hosts = {each: _passes(each, len(loops), blocking) for each in earlier or inside}
                found = _lookahead(read, loops[-1] if loops else None, ahead, hosts, blocking)
                if prod([blocking.spans[index] for index in facts.order(read)]) * read.dtype.itemsize < cache / 2:
                    yield found._replace(fraction=found.fraction * (1 - 1 / blocking.trips[ahead] if ahead else 1))


def _passes(contract: Operation, depth: int, blocking: Blocking) -> tuple[float, float]:
    """The number of a product's passes in one trip of the loop at this depth, and the multiply-adds of each."""
    micro, passes, work = blocking.micro_kernels[contract], 1.0, 1.0
    for index, _, step in micro.layout.outer:
        assert index
        steps = ceil_div(blocking.spans[index], step)
        passes, work = (passes, work * steps) if index in micro.summed else (passes * steps, work)
    calls = prod([blocking.trips[loop.index] for loop in blocking.loops[contract][depth:]])
    return passes * calls, work * count(micro.layout.registers)


def _lookahead(
    read: Read,
    level: Loop | None,
    ahead: Index | None,
    hosts: Mapping[Contract, tuple[float, float]],
    blocking: Blocking,
) -> Lookahead:
    axes, line = blocking.facts.axes(read), blocking.target.line_bytes
    run, cut = run_length(axes, blocking.spans)
    rows = tuple(dict.fromkeys(axis.index for axis in axes[axes.index(cut) + 1 :])) if cut else ()
    # One more line serves a run that is out of step with them.
    length = ceil(run * read.dtype.itemsize / line) + 1
    segments = ceil_div(length, _LONGEST_SEGMENT)
    lines, total = ceil_div(length, segments), segments * prod([blocking.spans[index] for index in rows])
    whole = sum([passes * work for passes, work in hosts.values()])
    bursts = {each: min(ceil(total * work / whole), _LONGEST_BURST // lines) for each, (_, work) in hosts.items()}
    fraction = min(1, sum([bursts[each] * passes for each, (passes, _) in hosts.items()]) / total)
    return Lookahead(read, level, ahead, lines, segments, rows, bursts, fraction)


class Cursor:
    """Lowers a Lookahead to prefetches. It counts down the segments of a tile that are left to fetch."""

    def __init__(self, lookahead: Lookahead, address: Addressing, blocking: Blocking) -> None:
        self.lookahead, self._address = lookahead, address
        self._left = Ref(address.allocate("cursor", DType.INT64, Space.PRIVATE, 1), ints.integer(0))
        self._counts = [lookahead.segments, *(blocking.spans[index] for index in lookahead.rows)]

    def rewind(self) -> Store:
        """Starts on a new tile. After the last tile along an index there is nothing to fetch."""
        left = ints.integer(prod(self._counts), DType.INT64)
        if index := self.lookahead.ahead:
            exists = ints.less(ints.add(self._address.tile_number(index), 1), self._address.tile_count(index))
            left = either(exists, left, Const(0, DType.INT64))
        return Store(self._left, left)

    def burst(self, operation: Contract | Reduce) -> Body:
        """Gives the prefetches that go before one pass of the operation's micro-kernel."""
        if not isinstance(operation, Contract) or operation not in self.lookahead.bursts:
            return ()
        left, segment = Load(self._left), Var("segment", DType.INT64)
        first = ints.subtract(prod(self._counts), left)
        length = ints.binary("minimum", left, self.lookahead.bursts[operation])
        fetches = counted_loop(segment, first, ints.add(first, length), self._fetch(segment))
        return fetches, Store(self._left, ints.integer(ints.subtract(left, length)))

    def _fetch(self, segment: Var) -> Body:
        address, read, lines = self._address, self.lookahead.read, self.lookahead.lines
        along, *rows = ints.digits_of(segment, [*self._counts])
        steps: dict[Index, Int] = dict.fromkeys(address.facts.order(read), 0)
        steps.update(zip(self.lookahead.rows, rows))
        if index := self.lookahead.ahead:
            steps[index] = ints.add(steps[index], address.tiles[index])
        row, line = address.in_memory(read, Layout(), steps), address.target.line_bytes // read.dtype.itemsize
        start, offset = Var("start", DType.INT64), ints.add(row.offset, ints.multiply(along, lines * line))
        hints = [Prefetch(Ref(row.buffer, ints.integer(ints.add(start, n * line)))) for n in range(lines)]
        return Let(start, cast(ints.integer(offset), DType.INT64)), *hints
