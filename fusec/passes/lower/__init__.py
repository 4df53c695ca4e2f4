"""Nest -> Lanes: the grid and the loops, which all devices have in common.

The result is the plain form, which has no pipelines and no barriers yet.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from fusec.ir import integers as ints
from fusec.ir import nest as tiled
from fusec.ir.expr import TRUE, Expr, apply, cast
from fusec.ir.graph import Index
from fusec.ir.lanes import (
    Body,
    Buffer,
    Load,
    Loop,
    Ref,
    Space,
    Statement,
    Store,
    counted_loop,
    references,
    statements,
    when,
)
from fusec.ir.lanes.hopper import BulkCopy
from fusec.ir.lanes.kernel import Kernel
from fusec.ir.lanes.verifier import verify
from fusec.ir.nest import Fold, Nest, Operation, Step, Tile
from fusec.ir.nest.tile_scheduler import RANK
from fusec.ir.verification import verified
from fusec.passes.lower.addressing import Addressing, Parameter
from fusec.passes.lower.grid import number_tiles
from fusec.passes.lower.shared_memory import allocate


class Lowering(Protocol):
    """How one kind of device lowers the operations on tiles."""

    def enter(self, loop: tiled.Loop | None) -> Iterator[Statement]:
        """What each trip of a loop, or else each block, begins with."""

    def start(self, step: Step) -> Iterator[Statement]:
        """Sets a sum to its identity."""

    def run(self, operation: Operation) -> Iterator[Statement]:
        """Computes an operation for one tile."""

    def finish(self, step: Step) -> Iterator[Statement]:
        """Makes a sum whole, once all its terms have been added."""

    def scalar(self, tile: Tile) -> Expr:
        """The one element of a tile without indices, which is the same in all threads."""

    def mirror(self, is_off_diagonal: Expr) -> Iterator[Statement]:
        """Stores those parts of a symmetric result that no block computes, as the mirror image of this tile."""


class Lowered(NamedTuple):
    kernel: Kernel
    parameters: tuple[Parameter, ...]
    """What a call has to pass for each of the kernel's parameters."""
    spare_bytes: int = 0
    """The registers that a thread has beyond the cost model's estimate of its need."""


def finished(body: Body, address: Addressing, offsets: Mapping[Buffer, int], resident: int = 1) -> Lowered:
    """Declares what a body uses. `offsets` place its tiles on chip."""
    private = dict.fromkeys(ref.buffer for ref, _ in references(body) if ref.buffer.space is Space.PRIVATE)
    parameters = tuple(address.parameters.values())
    kernel = Kernel(parameters, body, address.threads, resident, tuple(private), tuple(offsets.items()))
    tensor_maps = dict.fromkeys([each.source for each in statements(body) if isinstance(each, BulkCopy)])
    return Lowered(replace(kernel, tensor_maps=tuple(tensor_maps), cluster=address.cluster), tuple(address.parameters))


def verified_body(body: Body, address: Addressing, after: str) -> Body:
    """Returns the body that the pass `after` has made. If the checks are on, the verifier must accept it."""
    return verified(body, lambda body: verify(finished(body, address, allocate(body)).kernel), after)


def lower(nest: Nest, address: Addressing, lowering: Lowering, on_diagonal: Lowering | None = None) -> Body:
    """The tiles on a triangle's diagonal get code of their own if there is a Lowering for them."""
    number_tiles(nest.scheduler, address)
    pair = [*map(address.tile_number, nest.scheduler.triangle)]
    is_off_diagonal = apply("not_equal", *pair) if pair else TRUE
    work = _work(nest, address, lowering, is_off_diagonal)
    if on_diagonal:
        own = _work(nest, address, on_diagonal, is_off_diagonal)
        work = when(is_off_diagonal, work), when(apply("equal", *pair), own)
    return verified_body((*address.definitions, *work), address, after="lowering")


def _work(nest: Nest, address: Addressing, lowering: Lowering, is_off_diagonal: Expr) -> Body:
    """What a block does. Of a cluster, only the last block goes on once the sums are whole."""
    fold = nest.clustered
    end = nest.body.index(fold) + 1 if fold else 0
    sums = (*lowering.enter(None), *_statements(nest.body[:end], address, lowering))
    rest = (*_statements(nest.body[end:], address, lowering), *lowering.mirror(is_off_diagonal))
    return (*sums, when(address.is_last_in_cluster(), rest)) if fold else sums + rest


def _statements(body: tiled.Body, address: Addressing, lowering: Lowering) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case tiled.Loop(index, inner, _, stop, window):
                if stop:
                    yield address.stop_at(index, lowering.scalar(stop))
                ends = _trips_in(statement, [*map(lowering.scalar, window)], address) if window else []
                if statement.split == RANK:  # a cluster has the same size for any extent, so a block may have no trip
                    ends = _trips_in(statement, [ints.integer(0), ints.integer(address.extent(index.size))], address)
                yield from ends
                loop = _loop(statement, (*lowering.enter(statement), *_statements(inner, address, lowering)), address)
                yield replace(loop, start=Load(ends[0].target), stop=Load(ends[1].target)) if ends else loop
            case Fold(steps, inner):
                for step in steps:
                    yield from lowering.start(step)
                yield from _statements(inner, address, lowering)
                for step in steps:
                    yield from lowering.finish(step)
            case _:
                yield from lowering.run(statement)


def _trips_in(loop: tiled.Loop, window: Sequence[Expr], address: Addressing) -> list[Store]:
    """Stores the first trip that meets a window, and the one after the last. The first is always a real tile."""
    extent, tile = address.extent(loop.index.size), address.tiles[loop.index]
    trips = []
    for end, limit, rounding in zip(window, (ints.subtract(extent, 1), extent), (0, tile - 1)):
        within = ints.binary("maximum", ints.binary("minimum", end, limit), 0)
        trips.append(cast(ints.integer(ints.quotient(ints.add(within, rounding), tile)), address.offset_type))
    places = [_trip_variable(address) for _ in trips]
    ends = list(map(Store, places, trips))
    return ends + _own_trips(places[0], places[1], loop.split, address) if loop.split else ends


def _trip_variable(address: Addressing) -> Ref:
    return Ref(address.allocate("trip", address.offset_type, Space.PRIVATE, 1), ints.integer(0))


def _own_trips(start: Ref, stop: Ref, split: Index, address: Addressing) -> list[Store]:
    """Narrows a window's trips to one block's part. An idle block keeps the window's start, which is a real tile."""
    ways, part = address.ways[split], address.tile_number(split)
    count = ints.binary("maximum", ints.subtract(Load(stop), Load(start)), 0)
    each = ints.quotient(ints.add(count, ints.subtract(ways, 1)), ways)
    length, skipped = _trip_variable(address), _trip_variable(address)
    left = ints.binary("minimum", ints.subtract(count, Load(skipped)), each)
    first = ints.add(Load(start), ints.multiply(Load(skipped), ints.binary("minimum", Load(length), 1)))
    values = [
        (skipped, ints.multiply(part, each)),
        (length, ints.binary("maximum", left, 0)),
        (start, first),
        (stop, ints.add(Load(start), Load(length))),
    ]
    return [Store(place, ints.integer(value, address.offset_type)) for place, value in values]


def _loop(loop: tiled.Loop, body: Body, address: Addressing) -> Loop:
    number, trips = address.tile_number(loop.index), address.tile_count(loop.index)
    if loop.window or not loop.split or loop.split == RANK:
        return counted_loop(number, 0, trips, body)
    ways, part = address.ways[loop.split], address.tile_number(loop.split)
    each = address.named("each", ints.quotient(trips, ways))
    spare = ints.subtract(trips, ints.multiply(each, ways))

    def start_of(part: ints.Int) -> ints.Int:
        """The first parts take one trip more than the others."""
        return address.named("bound", ints.add(ints.multiply(part, each), ints.binary("minimum", part, spare)))

    return counted_loop(number, start_of(part), start_of(ints.add(part, 1)), body)
