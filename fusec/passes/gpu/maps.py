"""Lowers Maps, and the expressions of Maps and Reduces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Var, apply, cast, either, walk
from fusec.ir.graph import Index, Position, Read, indices_in
from fusec.ir.lanes import (
    THREAD,
    Body,
    Branch,
    Edge,
    Load,
    Loop,
    Pace,
    Scope,
    Space,
    Statement,
    Store,
    counted_loop,
    when,
)
from fusec.ir.lanes.plain import Fetch
from fusec.ir.layout import Digits, Layout, count
from fusec.ir.nest import Access, Cases, Map, Reduce, Tile, TileRead, is_repair
from fusec.ir.operators import COSTLY
from fusec.passes.gpu import bulk
from fusec.passes.gpu.layouts import loads_of_fetch, patch_of
from fusec.passes.gpu.moves import Mover
from fusec.passes.gpu.teams import Run
from fusec.passes.lower.expressions import LaneVariables, lowered


class Evaluated(NamedTuple):
    loads: Body
    """The loads of whole vectors."""
    lets: Body
    """The variables to bind for each lane of a vector."""
    value: Expr


class _RegisterLoop(NamedTuple):
    """Code that runs once for each value of some register digits."""

    digits: Digits
    body: Body


def compute(operation: Map, move: Mover, image: Map | None = None) -> Statement:
    """Lowers a Map, or with `image` the store of its mirror image in the Map's own layout."""
    target = (image or operation).target
    if not isinstance(target, Tile):
        return _store_result(operation, image or operation, move)
    if isinstance(operation.value, Cases):
        return _unroll(operation, operation.value.places(target), operation.value.values, move)
    general = _store_tile(operation, target, move.layouts.outline.value(operation), move)
    if not (plain := move.layouts.outline.unmasked.get(operation)):
        return general
    test = plain.holds(move.layouts.tiles.__getitem__)
    is_clear = lowered(test, Layout(), move.address, move.arrived.__getitem__)
    return Scope("map", (Edge(is_clear, (_store_tile(operation, target, plain.value, move),), (general,)),))


def _store_tile(operation: Map, target: Tile, expr: Expr, move: Mover) -> Statement:
    ahead = load_ahead(operation, move)
    loads, lets, value = evaluate(operation, move, expr)
    layout, address = move.layouts.of[operation], move.address
    if is_repair(operation):
        store = move.lanewise(layout, (*lets, Store(address.slot(move.in_registers[target], layout), value)))
        return Scope("repair", each_vector(operation, store, move))
    if not (target.staged and target in move.in_registers):

        def stored(element: Expr) -> Body:
            return each_vector(operation, loads + move.store(target, layout, lets, element), move, ahead)

        zeroed = _zeroed(operation, value, move)
        # Between a warpgroup's products, masks would be a tenth of the instructions.
        may_branch = move.layouts.warpgroups and not operation.loads and zeroed != value
        if may_branch and (is_clear := address.is_clear(layout, _unmasked_sums(operation, move))):
            return Scope("map", (Edge(is_clear, stored(value), stored(zeroed)),))
        return Scope("map", stored(zeroed))
    # Masks would cost as much as the Map itself, so only a tile that has an edge gets them, afterwards.
    body = each_vector(operation, loads + move.store(target, layout, lets, _unrounded(value)), move, ahead)
    held = address.slot(move.in_registers[target], layout)
    zeroing = address.each_slot(layout, (Store(held, _zeroed(operation, Load(held), move)),))
    is_clear = address.is_clear(layout, _unmasked_sums(operation, move))
    return Scope("map", (*body, *((Edge(is_clear, (), zeroing),) if is_clear else zeroing)))


def _unroll(operation: Map, places: Sequence[TileRead], values: Sequence[Expr], move: Mover) -> Statement:
    """Lowers Cases, with a Branch for each team of threads."""
    layout, teams, address = move.layouts.of[operation], move.layouts.teams(operation), move.address

    def lower_run(run: Run) -> Scope:
        variables = LaneVariables(layout, address, lambda read: move.element(read, layout))
        cases = [(move.element(places[number], layout), variables.value(values[number])) for number in run.numbers]
        return Scope("cases", (*variables.lets, *(Store(place.source, value, place.mask) for place, value in cases)))

    bodies = [address.each_slot(layout, tuple(map(lower_run, runs))) for runs in teams.runs]
    if teams.size == move.layouts.threads:
        return Scope("map", bodies[0])
    team = ints.quotient(THREAD, teams.size)
    return Scope("map", tuple(Branch(ints.binary("equal", team, number), body) for number, body in enumerate(bodies)))


def _store_result(operation: Map, image: Map, move: Mover) -> Statement:
    """Lowers the kernel's store. Each batch loads all first, because the assembler cannot move a load above a store."""
    ahead = _load_first(operation, image.loads, move)
    common: list[Statement] = []
    _, lets, value = evaluate(operation, move, _with_common_parts(image.value, operation, common, move))
    assert not isinstance(image.target, Tile)
    wanted = _is_wanted(operation, image is not operation, move)
    store = move.store_in_memory(image.target, move.layouts.of[operation], lets, value, wanted)
    return Scope("map", (*common, *each_vector(operation, store, move, ahead)))


def _is_wanted(store: Map, is_image: bool, move: Mover) -> Expr:
    """Where only the upper part of a tile is computed, that part is stored, and those images that lie outside it."""
    if not (upper := move.upper):
        return TRUE
    layout, address = move.layouts.of[store], move.address
    # A repeat's own steps are constants, so the assembler sees that the other sums are never read.
    is_computed = upper.has(*[address.steps(Layout((), upper.digits), index) for index in upper.pair])
    if not is_image:
        return is_computed
    row, column = (address.coordinate(layout._replace(vector=()), index) for index in upper.pair)
    return ints.all_of(is_computed, apply("invert", upper.has(column, row)))


def _with_common_parts(expr: Expr, operation: Map, common: list[Statement], move: Mover) -> Expr:
    """Adds to `common` the costly parts that several of a thread's elements share, such as a row's reciprocal.

    The compiler would compute them again behind the mask of each store.
    """
    if not isinstance(expr, Apply):
        return expr
    layout, nodes = move.layouts.of[operation], list(walk(expr))
    indices = tuple(dict.fromkeys([index for node in nodes if isinstance(node, TileRead) for index in node.indices]))
    is_on_chip = indices and not any(isinstance(node, Access | Position) for node in nodes)
    if not (expr.operator in COSTLY and is_on_chip and (own := layout.along(indices)).slots < layout.slots):
        return expr.with_children(tuple([_with_common_parts(each, operation, common, move) for each in expr.children]))
    place = move.address.slot(move.address.allocate("common", expr.dtype, Space.PRIVATE, own.slots), own)
    _, lets, value = evaluate(operation, move, expr)
    common += move.address.each_slot(own, (*lets, Store(place, value)))
    read = TileRead(Tile(place.buffer.name, expr.dtype, indices), indices)
    move.arrived[read] = Load(place)
    return read


def load_ahead(operation: Map | Reduce, move: Mover) -> list[_RegisterLoop]:
    """Loads first, and only once, what several of a thread's elements share.

    A Gather waits for its subscripts, so an operation that has one loads all first.
    """
    layout = move.layouts.of[operation]
    shared = [read for read in operation.reads if layout.along(indices_in(read)).slots < layout.slots]
    return _load_first(operation, operation.loads if operation.gathers else shared, move)


def _load_first(operation: Map | Reduce, reads: Sequence[Access], move: Mover) -> list[_RegisterLoop]:
    """The loops that bring these reads into registers, in order. They alone have then `arrived`."""
    parts, move.arrived = [], {}
    for read in reads:
        if isinstance(read, Read) and (operation, read) in move.loaded:
            move.arrived[read] = Load(move.loaded[operation, read])
        else:
            footprint = move.layouts.of[operation].along(indices_in(read))
            load, registers = move.load(read, footprint)
            parts.append(_RegisterLoop(footprint.registers, load))
            move.arrived[read] = Load(registers)
    return parts


def fetch(operation: Map, move: Mover) -> Fetch:
    """Lowers a Map that stages a tile from main memory alone."""
    tile, layout, address = operation.target, move.layouts.of[operation], move.address
    assert isinstance(tile, Tile)
    if operation in move.layouts.bulk and (swizzle := move.layouts.in_shared[tile].swizzle):
        return bulk.fetch(operation, move.in_shared[tile], swizzle, move.layouts.leading_bits(tile), address)

    def load(reads: Sequence[Access]) -> Body:
        return tuple(statement for part in _load_first(operation, reads, move) for statement in address.loops(*part))

    copies: tuple[Loop, ...] = ()
    main = move.layouts.placements[operation].copied
    for_copy, others = loads_of_fetch(operation, main)
    subscripts = load(for_copy)
    if main:
        number = Var("copy", DType.INT32)
        body = (*address.decode(number, layout.registers), move.copy_ahead(main, tile, layout))
        copies = (counted_loop(number, 0, count(layout.registers), body, Pace.UNROLLED),)
    loads = load(others)
    if main:
        move.arrived[main] = move.owned(tile, layout)
    is_rounded = bool(move.layouts.leading_bits(tile))
    if not is_rounded and (patch := patch_of(operation, main)):
        _, lets, is_patched = evaluate(operation, move, patch[0])
        place, inside = move.owned(tile, layout), address.in_bounds(layout, tile.indices)
        store = move.lanewise(
            layout, (*lets, Store(place.source, patch[1], ints.all_of(place.mask, inside, is_patched)))
        )
    else:
        _, lets, value = evaluate(operation, move)
        store = move.store(tile, layout, lets, _zeroed(operation, value, move))
    is_copy = operation.value == main and not is_rounded
    produce = () if is_copy else (Scope("map", address.loops(layout.registers, store)),)
    return Fetch((move.in_shared[tile],), copies, loads, produce, subscripts)


def evaluate(operation: Map | Reduce, move: Mover, expr: Expr | None = None) -> Evaluated:
    """The operation's value, or `expr` in its layout. The reads that have `arrived` are taken from there."""
    layout, address = move.layouts.of[operation], move.address
    loads: list[Statement] = []

    def element(read: Access | TileRead) -> Expr:
        if read in move.arrived:
            return move.arrived[read]
        if isinstance(read, Read) and (operation, read) in move.loaded:
            return Load(move.loaded[operation, read])
        if isinstance(read, Read) and move.layouts.moves_whole_vectors(read, layout):
            load, registers = move.load(read, layout.along(indices_in(read)))
            loads.extend(load)
            return Load(registers)
        return move.element(read, layout)

    variables = LaneVariables(layout, address, element)
    value = variables.value(expr or move.layouts.outline.value(operation))
    return Evaluated(tuple(loads), tuple(variables.lets), value)


def each_vector(operation: Map | Reduce, body: Body, move: Mover, ahead: Sequence[_RegisterLoop] = ()) -> Body:
    """Runs `body` for each vector, in batches that each start with their part of the loops `ahead`.

    Batches that lie wholly past an extent are skipped. The branches are there to hold back their loads.
    """
    address, parts = move.address, [*ahead, _RegisterLoop(move.layouts.of[operation].registers, body)]
    digit, batches = move.layouts.batches(operation)
    if digit is None or digit.index is None:
        return tuple(statement for part in parts for statement in address.loops(*part))
    size, guarded = digit.size // batches, []
    for first in range(0, digit.size, size):
        batch: Body = ()
        for part in parts:
            inner = address.loops(tuple(each for each in part.digits if each != digit), part.body)
            loop = counted_loop(address.counter(digit), first, first + size, inner, Pace.UNROLLED)
            batch += (loop,) if digit in part.digits else inner
        position = ints.add(address.origin(digit.index), first * digit.step)
        guarded.append(when(ints.less(position, address.extent(digit.index.size)), batch))
    return tuple(guarded)


def _unrounded(value: Expr) -> Expr:
    """Drops a cast to a half. It is made when an atom takes the value, where one instruction rounds two values."""
    match value:
        case Apply("cast", (source,), dtype) if dtype.is_half and source.dtype is dtype.arithmetic:
            return source
    return cast(value, value.dtype.arithmetic)


def _zeroed(operation: Map, value: Expr, move: Mover) -> Expr:
    inside = move.address.in_bounds(move.layouts.of[operation], _unmasked_sums(operation, move))
    return either(inside, value, Const(0, value.dtype))


def _unmasked_sums(operation: Map, move: Mover) -> list[Index]:
    """The summed indices past whose extents a staged tile must be set to 0.

    Masking the loads is not enough for these, since `exp(0)` and `0 * inf` are not 0.
    """
    summed = [
        own
        for contract in move.layouts.coverings
        for read in contract.tile_reads
        if read.tile == operation.target
        for own, given in zip(read.tile.indices, read.subscripts)
        if given in contract.summed and not vanishes_outside(operation.value, own)
    ]
    return list(dict.fromkeys(summed))


def vanishes_outside(expr: Expr, index: Index) -> bool:
    """Whether `expr` is sure to be 0 where the loads along `index` are masked off."""
    if isinstance(expr, Apply) and expr.operator in ("add", "subtract", "multiply", "fma", "negative", "cast"):
        return all(vanishes_outside(argument, index) for argument in expr.arguments)
    return isinstance(expr, Access) and index in indices_in(expr)
