"""Nest -> Lanes. The result is the plain form: it has no pipelines and no barriers yet."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from fusec.ir import integers as ints
from fusec.ir import nest as tiled
from fusec.ir.expr import apply, cast
from fusec.ir.lanes import BLOCK, Body, Let, Loop, Scope, Statement, when
from fusec.ir.nest import Contract, Fold, Nest, Operation, Reduce
from fusec.passes.lowering.addressing import Addressing


class Lowering(Protocol):
    """Of the operations on tiles, for one kind of processor."""

    def enter(self, loop: tiled.Loop | None) -> Iterator[Statement]:
        """What each trip of a loop, or else each block, begins with."""

    def start(self, step: Contract | Reduce) -> Iterator[Statement]: ...

    def run(self, operation: Operation) -> Iterator[Statement]: ...

    def finish(self, step: Contract | Reduce) -> Iterator[Statement]: ...

    def mirror(self) -> Iterator[Statement]: ...


def lower(nest: Nest, address: Addressing, lowering: Lowering) -> Body:
    _number_tiles(nest, address)
    work = (*lowering.enter(None), *_statements(nest.body, address, lowering))
    if nest.mirror:
        is_off_diagonal = apply("not_equal", *map(address.tile_number, nest.mirrored))
        work += (Scope("mirror", (when(is_off_diagonal, tuple(lowering.mirror())),)),)
    return (*address.definitions, *work)


def _statements(body: tiled.Body, address: Addressing, lowering: Lowering) -> Iterator[Statement]:
    for statement in body:
        match statement:
            case tiled.Loop(_, inner):
                yield _loop(statement, (*lowering.enter(statement), *_statements(inner, address, lowering)), address)
            case Fold(step, inner):
                yield from lowering.start(step)
                yield from _statements(inner, address, lowering)
                yield from lowering.finish(step)
            case _:
                yield from lowering.run(statement)


def _loop(loop: tiled.Loop, body: Body, address: Addressing) -> Loop:
    number = address.tile_number(loop.index)
    bounds: list[ints.Int] = [0, address.tile_count(loop.index)]
    if loop.share:
        # The first shares take one trip more than the others.
        trips, ways = bounds[1], address.extent(loop.share.size)
        each = address.named("each", ints.quotient(trips, ways))
        spare, shares = (
            ints.subtract(trips, ints.multiply(each, ways)),
            [ints.add(address.tile_number(loop.share), n) for n in (0, 1)],
        )
        bounds = [
            address.named("bound", ints.add(ints.multiply(n, each), ints.binary("minimum", n, spare))) for n in shares
        ]
    start, stop = (ints.integer(bound, number.dtype) for bound in bounds)
    return Loop(number, start, stop, body)


def _number_tiles(nest: Nest, address: Addressing) -> None:
    """Find the tile of each index of the grid from the block's number."""
    plain = [index for index in nest.grid if index not in nest.mirrored]
    block: ints.Int = cast(BLOCK, address.offset_type)
    if nest.mirrored:
        # Going round the diagonals in turn meets each unordered pair of tiles once.
        side = address.tile_count(nest.mirrored[0])
        pairs = ints.quotient(ints.multiply(side, ints.add(side, 1)), 2)
        pair, block = ints.modulo(block, pairs), ints.quotient(block, pairs)
        for index, number in zip(nest.mirrored, (pair, ints.add(pair, ints.quotient(pair, side)))):
            address.definitions.append(
                Let(address.tile_number(index), ints.integer(ints.modulo(number, side), address.offset_type))
            )
    for index, number in zip(plain, address.digits(block, [(index.size, nest.tiles[index]) for index in plain])):
        address.definitions.append(Let(address.tile_number(index), ints.integer(number, address.offset_type)))
