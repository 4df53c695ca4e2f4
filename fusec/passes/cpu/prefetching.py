"""Chooses what to prefetch: a coming tile, in bursts that are spread over a kernel's work, or a stream as it goes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import ceil, prod
from typing import NamedTuple

from fusec.ir.expr import Expr
from fusec.ir.graph import Affine, Gather, Index, Read, substitute
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Digit
from fusec.ir.nest import Contract, Loop, Operation
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.instructions import Work
from fusec.passes.cpu.micro_kernel import Access
from fusec.passes.facts import run_length

# A core has few buffers for lines that are on their way, and drops a prefetch that finds none. So bursts are short.
_USUAL_BURST = 6
_LONGEST_BURST = 40
_LONGEST_SEGMENT = 4
# Bursts that are fewer cycles apart would slow their issuer down.
_SHORTEST_GAP = 40
# An issuer must take this fraction of the busiest one's time.
_LEAST_SHARE = 0.3
# With so many trips it matters little that the first tile is not fetched ahead.
_MANY_TRIPS = 8
# The lead is a page, since a core's own prefetchers stop at the end of one.
STREAM_LEAD_BYTES = 4096

_Issuers = tuple[Operation, ...]
"""The operations among whose instructions a tile's bursts may stand."""


class Burst(NamedTuple):
    loop: Digit
    strip: int
    """It stands before this loop of its issuer; or if `strip` is not 0, before each run of so many of its trips."""
    segments: float
    """How many it fetches on average."""


class _Site(NamedTuple):
    """The place of an issuer's bursts. The figures are for one trip of a Lookahead's level."""

    loop: Digit
    strip: int
    visits: int


class Lookahead(NamedTuple):
    """A tile of a large array that is prefetched, as rows of segments of lines."""

    read: Read
    level: Loop | None
    """The prefetching starts anew in each trip of this loop, or else in each block."""
    ahead: Index | None
    """If set, it is the next tile along this index that is fetched."""
    lines: int
    rows: tuple[Index, ...]
    counts: tuple[int, ...]
    """The number of segments in a row, and the number of rows along each of their indices."""
    bursts: Mapping[Operation, Burst]
    """What each of its issuers fetches at a time."""
    fraction: float
    """The fraction of all the read's bytes that come this way."""


def is_streamed(access: Access, blocking: Blocking) -> bool:
    """Whether a kernel without products goes through a large array in runs so long that it can hint at later lines."""
    facts = blocking.facts
    if not isinstance(access, Read) or any(isinstance(operation, Contract) for operation in blocking.micro_kernels):
        return False
    run = run_length(facts.axes(access), blocking.spans)[0] * access.dtype.itemsize
    return blocking.outgrows_last_cache(access) and run >= 2 * STREAM_LEAD_BYTES


def lookaheads(blocking: Blocking, work: Mapping[Operation, Work]) -> Iterator[Lookahead]:
    """The tiles to prefetch. Those that have the same issuers are fetched one after the other, at an even rate."""
    if not any(isinstance(operation, Contract) for operation in work):
        return
    for (level, issuers), tiles in _wanted(blocking).items():
        depth = blocking.loops[issuers[0]].index(level) + 1 if level else 0
        calls = {each: prod([blocking.trips[loop.index] for loop in blocking.loops[each][depth:]]) for each in issuers}
        yield from _spread(tiles, calls, work, blocking)


def _wanted(blocking: Blocking) -> dict[tuple[Loop | None, _Issuers], list[Lookahead]]:
    """The tiles to fetch, by level and issuers. Each comes in the trip before its own, or else early in its own."""
    wanted: dict[tuple[Loop | None, _Issuers], list[Lookahead]] = defaultdict(list)
    seen: set[Expr] = set()
    for operation, micro in blocking.micro_kernels.items():
        reads = [each for part in micro.parts for each in part.reach if isinstance(each, Read)]
        for read in [each for each in reads if _is_worth_fetching(each, blocking)]:
            indices, loops = blocking.facts.order(read), blocking.loops[operation]
            elements = anonymous(read, [index for index in indices if blocking.trips[index] == 1])
            level = loops[-1] if loops else None
            issuers = tuple([each for each in blocking.micro_kernels if blocking.loops[each][: len(loops)] == loops])
            earlier = issuers[: issuers.index(operation)]
            follows_a_product = any(isinstance(each, Contract) for each in earlier)
            ahead = level.index if level else next(iter(blocking.nest.grid), None)
            if ahead not in indices or (follows_a_product and blocking.trips[ahead] < _MANY_TRIPS):
                ahead, issuers = None, earlier
            if elements not in seen and (ahead or follows_a_product):
                seen.add(elements)
                wanted[level, issuers].append(_in_segments(read, level, ahead, blocking))
    return wanted


def _is_worth_fetching(read: Read, blocking: Blocking) -> bool:
    """Whether the array is too large for the core's cache, and two of its tiles are not."""
    facts, cache = blocking.facts, blocking.target.l2_bytes
    if not blocking.outgrows_own_cache(read) or not facts.memory(read.tensor).is_contiguous:
        return False
    if any(index.fused_from for index in facts.order(read)):  # its rows are not those of any one index
        return False
    return prod([blocking.spans[index] for index in facts.order(read)]) * read.dtype.itemsize < cache / 2


def anonymous(read: Read | Gather, indices: Sequence[Index]) -> Expr:
    """A read with these indices named by their places, so that reads of the same elements are equal."""
    return substitute(read, {index: Affine.of(Index(str(place), index.size)) for place, index in enumerate(indices)})


def _in_segments(read: Read, level: Loop | None, ahead: Index | None, blocking: Blocking) -> Lookahead:
    """A Lookahead that has no bursts yet."""
    axes, line = blocking.facts.axes(read), blocking.target.line_bytes
    run, cut = run_length(axes, blocking.spans)
    rows = tuple(dict.fromkeys(axis.index for axis in axes[axes.index(cut) + 1 :])) if cut else ()
    # One more line serves a run that is out of step with them.
    length = ceil(run * read.dtype.itemsize / line) + 1
    segments = ceil_div(length, _LONGEST_SEGMENT)
    counts = (segments, *[blocking.spans[index] for index in rows])
    fraction = 1 - 1 / blocking.trips[ahead] if ahead else 1
    return Lookahead(read, level, ahead, ceil_div(length, segments), rows, counts, {}, fraction)


def _site(issuer: Operation, work: Work, calls: int, gap: float, blocking: Blocking) -> _Site:
    """Where an operation's bursts go so as to be about `gap` cycles apart, and how often it gets there."""
    digits = blocking.micro_kernels[issuer].layout.outer
    counts = [ceil_div(blocking.spans[index], step) for index, _, step in digits if index]
    cycles = [work.cycles / prod(counts[place + 1 :]) for place in range(len(counts))]
    place = next((place for place, each in enumerate(cycles) if each >= _SHORTEST_GAP), len(counts) - 1)
    strip = ceil_div(counts[place], max(1, int(cycles[place] / gap)))
    strips = ceil_div(counts[place], strip)
    return _Site(digits[place], strip if strips > 1 else 0, calls * strips * prod(counts[place + 1 :]))


def _spread(
    tiles: Sequence[Lookahead], calls: Mapping[Operation, int], work: Mapping[Operation, Work], blocking: Blocking
) -> Iterator[Lookahead]:
    """Lays the tiles' lines end to end beside the issuers' cycles. An issuer fetches what lies beside it."""
    looping = [issuer for issuer in calls if blocking.micro_kernels[issuer].layout.outer]
    if not (cycles := {issuer: calls[issuer] * work[issuer].cycles for issuer in looping}):
        return
    least = _LEAST_SHARE * max(cycles.values())
    cycles = {issuer: each for issuer, each in cycles.items() if each >= least}
    lines = [prod(tile.counts) * tile.lines for tile in tiles]
    gap = max(_SHORTEST_GAP, _USUAL_BURST * sum(cycles.values()) / sum(lines))
    sites = {issuer: _site(issuer, work[issuer], calls[issuer], gap, blocking) for issuer in cycles}
    issuer_ends = _ends([*cycles.values()])
    for tile, (start, end) in zip(tiles, pairwise(_ends(lines))):
        bursts, total, fetched = {}, prod(tile.counts), 0.0
        for (issuer, site), (first, last) in zip(sites.items(), pairwise(issuer_ends)):
            due = total * (min(last, end) - start) / (end - start) - fetched
            if due >= 1 / 2 and first < end:
                bursts[issuer] = Burst(site.loop, site.strip, min(due / site.visits, _LONGEST_BURST / tile.lines))
                fetched += bursts[issuer].segments * site.visits
        yield tile._replace(bursts=bursts, fraction=tile.fraction * fetched / total)


def _ends(lengths: Sequence[float]) -> list[float]:
    """Where pieces of these lengths start and end, as fractions of the whole."""
    ends = [0, *accumulate(lengths)]
    return [end / ends[-1] for end in ends]
