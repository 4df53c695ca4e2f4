"""Chooses the indices to slice, and into how many pieces."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from math import log, prod
from typing import NamedTuple

from fusec.ir.expr import Expr, Var, transform
from fusec.ir.graph import Gather, Graph, Op, Read, Size, Tensor, bytes_of, points_of
from fusec.ir.graph.inversions import without_tables
from fusec.ir.integers import ceil_div
from fusec.ir.target import Target
from fusec.passes.liveness import Life, aligned, peak_bytes
from fusec.passes.partition.cutting import needed_later
from fusec.passes.partition.host_arrays import buffer_count, copy_us, host_arrays, piece_key
from fusec.passes.partition.phases import Phases, obstacles, phases_of
from fusec.passes.partition.recomputing import in_passes
from fusec.passes.partition.slice_grid import Grid, Tiles
from fusec.passes.rewrite.canonical import canonicalize, renamed_sizes
from fusec.passes.roofline import unfused_us

# To save memory, there may be more slices only while each has more work than launches.
_MOST_TINY_SLICES = 1 << 16
# Each size whose last piece is shorter doubles the kinds of slice that are bound.
_MOST_RAGGED, _RAGGED_COST, _SHORTEST_RAGGED = 2, 1.03, 16
# Pieces of a long index keep the alignment of vectors.
_GRAIN = 8
_SHORTEST_FULL_RUN_BYTES = 256
# Of cuts that cost nothing, the one that frees most memory wins.
_LEAST_LOSS = 0.02
_MOST_TRIED, _LARGEST_TRIED, _WORTH_A_CHANGE = 48, 3, 0.95
# Trading cuts ends after so many estimates of an Op, which take a few seconds.
_MOST_EFFORT = 400_000


class Slicing(NamedTuple):
    tiles: Tiles
    slices: int
    peak_bytes: int
    """The most that the temporaries and the host arrays' buffers take at once, if nothing were fused."""
    microseconds: float
    bulk: float
    """A measure that falls whenever any large temporary shrinks, which the peak does not."""
    bulky: list[Tensor]
    """The temporaries and the host arrays, largest first."""
    is_too_fine: bool
    """Whether there are very many slices, each with more launches than work."""


class _HostCosts(NamedTuple):
    """What the arrays on the host cost."""

    piece_bytes: dict[Tensor, int]
    buffer_bytes: list[int]
    """Those of all buffers before, within and after the loop."""
    microseconds: float


class Slicer:
    """Estimates and searches the slicings of an ordered graph, for so many `workers` that divide the slices.

    Each read of an input becomes an input of its own, since an array that is given twice may be sliced in two ways.
    """

    def __init__(
        self,
        ordered: Graph,
        target: Target,
        late: Collection[str] = (),
        workers: int = 1,
        is_shared: bool = False,
        recomputes: bool = False,
    ) -> None:
        """A `late` input on the host is updated piece by piece, unless the slices are shared among ranks.

        If it `recomputes`, what needs a finished sum and pieces too gets another pass over the slices.
        """
        separate, self.origins = _with_separate_reads(without_tables(ordered))
        self.graph = graph = canonicalize(separate)
        self._sizes = dict(renamed_sizes(separate, graph))
        self.ordered, self.recomputes, self._effort = ordered, recomputes, 0
        self._estimates: dict[tuple[tuple[Size, int], ...], Slicing] = {}
        self._target, self._workers, self._fixed = target, workers, obstacles(graph)
        self._late = {name for name, origin in self.origins.items() if origin in late}
        self._is_streamed = bool(host_arrays(graph, graph.ops))
        self._updated = {name for name in self._late if graph.views[name].is_on_host and not is_shared}
        self._fastest = {
            tensor: min(zip(map(abs, graph.views[tensor.name].strides), tensor.shape))[1]
            for tensor in graph.arrays
            if tensor.shape
        }

    def points(self, tiles: Tiles) -> int:
        """The arithmetic of all slices. What does not depend on a sliced index is done again for each of its pieces."""
        extents = self.graph.extents
        pieces, total = Grid(tiles, extents).pieces, 0
        for phases in self.passes(tiles):
            total += sum([points_of(op, extents) for op in phases.before + phases.after])
            for op in phases.each:
                own = {index.size for index in op.indices}
                total += points_of(op, extents) * prod(count for size, count in pieces.items() if size not in own)
        return total

    def passes(self, tiles: Tiles) -> list[Phases]:
        phases = partial(phases_of, loops={size: size for size in tiles}, late=self._late, updated=self._updated)
        return in_passes(self.graph, phases) if self.recomputes else [phases(self.graph)]

    def updates_in_pieces(self, tiles: Tiles) -> bool:
        ops = [op for phases in self.passes(tiles) for op in phases.each]
        return any(operand.name in self._updated for op in ops for operand in op.operands)

    def ever_finer(self, given: Collection[Size] = ()) -> Iterator[Slicing]:
        """Slicings that each need less memory than the last. All slice the `given` sizes of the ordered graph."""
        own = [self._sizes[size] for size in given if size in self._sizes]
        least = self.estimate({size: 1 for size in own if size not in self._fixed})
        yield least
        slicing: Slicing | None = least
        while slicing and (slicing := self._smaller(slicing)):
            if slicing.peak_bytes < least.peak_bytes:
                least = slicing
                yield least

    def improved(self, slicing: Slicing, most_bytes: int, given: Collection[Size] = ()) -> Slicing:
        """Takes back one size's cuts at a time, and makes up for them elsewhere, for as long as that saves time."""
        kept, before = {self._sizes.get(size) for size in given}, None
        enough = self._effort + _MOST_EFFORT
        while slicing is not before:
            before = slicing
            for size in [size for size in before.tiles if size not in kept]:
                if self._effort > enough:
                    return slicing
                other: Slicing | None = self.estimate({each: n for each, n in slicing.tiles.items() if each != size})
                spared = [size]
                while other and other.peak_bytes > most_bytes and other.microseconds < slicing.microseconds:
                    other, spared = self._smaller(other, spared), []
                if other and other.tiles and other.microseconds < _WORTH_A_CHANGE * slicing.microseconds:
                    slicing = other
        return slicing

    def at_least(self, slices: int, slicing: Slicing) -> Slicing:
        """A finer slicing that has at least so many slices, or as many as the indices allow."""
        while slicing.slices < slices:
            ways = ceil_div(slices, slicing.slices)
            if not (options := [each for size in self._heavy_sizes for each in self._finer(slicing, size, ways)]):
                break
            start = slicing
            slicing = min(options, key=lambda each: _loss(start, each) / log(min(each.slices, slices) / start.slices))
        return slicing

    def estimate(self, tiles: Tiles) -> Slicing:
        self._effort += len(self.graph.ops)
        if (key := tuple(tiles.items())) not in self._estimates:
            self._estimates[key] = self._estimated(tiles)
        return self._estimates[key]

    def _estimated(self, tiles: Tiles) -> Slicing:
        whole, target, outputs = self.graph.extents, self._target, self.graph.outputs
        piece, slices = {**whole, **tiles}, prod(ceil_div(whole[size], tile) for size, tile in tiles.items())
        work = once = launches = copies = 0.0
        peak = carried = 0
        sizes = {op.out: 0 for op in self.graph.ops if op.out not in outputs}
        on_host: dict[Tensor, int] = {}
        for phases in self.passes(tiles):
            totals = needed_later(phases.each, phases.after, (*outputs, *phases.kept))
            unsliced = phases.before + phases.after
            for op in phases.each:
                work += unfused_us(op, piece, target, self._waste(op, tiles, piece, op.out in totals))
            once += sum(unfused_us(op, whole, target) + target.launch_us for op in unsliced)
            launches += len(phases.each) * target.launch_us
            for op in unsliced + phases.each:
                if op.out not in outputs:
                    is_whole = op.out in totals or op.out not in phases.summed
                    sizes[op.out] = aligned(bytes_of(op.out, whole if is_whole else piece))
            costs = self._host_costs(phases, tiles) if self._is_streamed else _HostCosts({}, [], 0)
            peak = max(peak, carried + _peak(phases, totals, sizes, costs.buffer_bytes))
            carried += sum([sizes[each] for each in phases.kept if each not in outputs])
            copies += costs.microseconds
            on_host |= costs.piece_bytes
        time = (once + ceil_div(slices, self._workers) * (work + launches)) * _RAGGED_COST ** self._ragged(tiles)
        sizes |= on_host
        bulk, bulky = float(sum(size**2 for size in sizes.values())), sorted(sizes, key=lambda each: -sizes[each])
        is_too_fine = slices > _MOST_TINY_SLICES and work < launches
        return Slicing(tiles, slices, peak, time + copies, bulk, bulky, is_too_fine)

    def _host_costs(self, phases: Phases, tiles: Tiles) -> _HostCosts:
        graph, pieces, buffers, time = self.graph, dict[Tensor, int](), list[int](), 0.0
        for ops, own in ((phases.before, {}), (phases.each, tiles), (phases.after, {})):
            arrays = {piece_key(self.origins.get(at.name, at.name), at, own): at for at in host_arrays(graph, ops)}
            buffers.append(0)
            for each in arrays.values():
                size = aligned(bytes_of(each, {**graph.extents, **own}))
                pieces[each] = max(size, pieces.get(each, 0))
                buffers[-1] += size * buffer_count(each, own)
                is_added_to = each in graph.outputs and not own.keys() <= set(each.shape)
                time += copy_us(each, graph, own) * (1 + is_added_to) / (self._workers if own else 1)
        return _HostCosts(pieces, buffers, time)

    def _smaller(self, start: Slicing, spared: Collection[Size] = ()) -> Slicing | None:
        """Halves an axis of the largest temporaries that can shrink, at the least loss of time for the memory freed."""
        tried = set(spared)
        for first in range(0, len(start.bulky), _LARGEST_TRIED):
            axes = dict.fromkeys(size for each in start.bulky[first : first + _LARGEST_TRIED] for size in each.shape)
            options = [each for size in axes if size not in tried for each in self._finer(start, size, 2)]
            tried.update(axes)
            if options := [each for each in options if each.bulk < start.bulk and not each.is_too_fine]:
                return min(options, key=lambda each: _loss(start, each) / log(start.bulk / each.bulk + 1e-9))
        return None

    def _finer(self, start: Slicing, size: Size, ways: int) -> list[Slicing]:
        """Slicings with about `ways` times the pieces along a size. The pieces are all alike, or all but the last."""
        extent = self.graph.extents[size]
        before = ceil_div(extent, start.tiles.get(size, extent))
        if size in self._fixed or before == extent:
            return []
        pieces = min(extent, before * ways)
        most = extent if extent <= _SHORTEST_RAGGED else 2 * pieces
        tiles = [extent // each for each in range(pieces, most + 1) if not extent % each][:1]
        if extent > _SHORTEST_RAGGED:
            longest = ceil_div(extent, pieces)
            lengths = ceil_div(longest, _GRAIN) * _GRAIN, longest, longest - 1
            tiles.append(next(tile for tile in lengths if ceil_div(extent, tile) >= pieces))
        options = [{**start.tiles, size: tile} for tile in dict.fromkeys(tiles)]
        return [self.estimate(each) for each in options if self._ragged(each) <= _MOST_RAGGED]

    def _ragged(self, tiles: Tiles) -> int:
        return sum(bool(self.graph.extents[size] % tile) for size, tile in tiles.items())

    @property
    def _heavy_sizes(self) -> list[Size]:
        """The sizes of the longest steps that can be cut."""
        ops = sorted(self.graph.ops, key=lambda op: -unfused_us(op, self.graph.extents, self._target))
        sizes = dict.fromkeys(index.size for op in ops for index in op.indices)
        return [size for size in sizes if size not in self._fixed][:_MOST_TRIED]

    def _waste(self, op: Op, tiles: Tiles, piece: Mapping[Size, int], is_total: bool) -> float:
        """The extra bytes that move: a total is read as well as written, and short runs bring more than is used."""
        waste = float(is_total and bytes_of(op.out, piece))
        for tensor in (op.out, *op.operands):
            if tile := tiles.get(self._fastest.get(tensor, "")):
                waste += bytes_of(tensor, piece) * _SHORTEST_FULL_RUN_BYTES / (tile * tensor.dtype.itemsize) / 4
        return waste


def _loss(start: Slicing, finer: Slicing) -> float:
    return log(finer.microseconds / start.microseconds) + _LEAST_LOSS


def _peak(phases: Phases, totals: Collection[Tensor], sizes: Mapping[Tensor, int], buffers: Sequence[int]) -> int:
    """The most bytes that are live at once. Whatever enters or leaves the loop is kept all through it.

    So are the bytes of each phase's `buffers` for host arrays.
    """
    ops = [*phases.before, *phases.each, *phases.after]
    loop = range(len(phases.before), len(phases.before) + len(phases.each))
    last = {operand: step for step, op in enumerate(ops) for operand in (op.out, *op.operands)}
    last |= dict.fromkeys(phases.kept, len(ops) - 1)
    bounds = pairwise([0, loop.start, loop.stop, len(ops)])
    lives = [Life("", size, start, stop - 1) for size, (start, stop) in zip(buffers, bounds)]
    for first, op in enumerate(ops):
        end = loop[-1] if last[op.out] in loop and first not in loop else last[op.out]
        lives.append(Life(op.out.name, sizes.get(op.out, 0), loop[0] if op.out in totals else first, end))
    return peak_bytes(lives)


def _with_separate_reads(graph: Graph) -> tuple[Graph, dict[str, str]]:
    copies: dict[Tensor, str] = {}
    given, serials = set(graph.inputs), count()

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read | Gather) and node.tensor in given:
            copy = node.tensor._replace(name=f"{node.tensor.name}_{next(serials)}")
            copies[copy] = node.tensor.name
            return replace(node, tensor=copy)
        return node

    ops = tuple(replace(op, body=transform(op.body, rule)) for op in graph.ops)
    views = {**graph.views, **{copy.name: graph.views[origin] for copy, origin in copies.items()}}
    inputs: tuple[Tensor | Var, ...] = (*copies, *[each for each in graph.inputs if isinstance(each, Var)])
    return replace(graph, inputs=inputs, ops=ops, views=views), {copy.name: origin for copy, origin in copies.items()}
