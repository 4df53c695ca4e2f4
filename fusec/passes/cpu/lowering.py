"""Nest -> Lanes for a CPU. Loops stop at the extents, and only the vectors that straddle an edge have masks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from fusec.errors import CompilerFault
from fusec.ir import integers as ints
from fusec.ir import nest as tiled
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Expr, Var, accumulated, apply, cast, either, identity
from fusec.ir.graph import Gather, Index, Read
from fusec.ir.integers import Int
from fusec.ir.lanes import (
    Body,
    Let,
    Load,
    Pace,
    Prefetch,
    Ref,
    Scope,
    Space,
    Statement,
    Store,
    Transpose,
    counted_loop,
    when,
)
from fusec.ir.layout import Digit, Layout, count
from fusec.ir.nest import Cases, Contract, Map, Nest, Operation, Reduce, Step, Tile, TileRead, Update
from fusec.ir.target.cpu import CpuTarget
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.cursors import Bursts, Cursor
from fusec.passes.cpu.instructions import work_of
from fusec.passes.cpu.micro_kernel import Access, MicroKernel, Reach
from fusec.passes.cpu.polls import polling_each_tile, polling_within
from fusec.passes.cpu.prefetching import STREAM_LEAD_BYTES, is_streamed, lookaheads
from fusec.passes.cpu.schedule import CpuSchedule
from fusec.passes.cpu.storage import storage_of
from fusec.passes.facts import Facts
from fusec.passes.lower import Lowered, finished, lower
from fusec.passes.lower.addressing import Addressing
from fusec.passes.lower.expressions import LaneVariables
from fusec.passes.lower.shared_memory import allocate
from fusec.passes.schedule.memo import Memo

Inside = frozenset[Index]
"""The indices along which a whole register block is known to lie within the extents."""


class _Moved(NamedTuple):
    """Where an access's element is for each lane, and what takes it there or from there."""

    place: Load
    each_vector: Body = ()
    each_register_block: Body = ()


class _Evaluated(NamedTuple):
    each_register_block: Body
    each_vector: Body
    each_lane: Body
    value: Expr
    place: Load | None
    """Where the value goes, if the target's subscripts are computed."""


def lower_kernel(nest: Nest, schedule: CpuSchedule, facts: Facts, target: CpuTarget) -> Lowered:
    """Lowers a Nest's micro-kernels. A block is one thread, so it needs neither pipelines nor barriers."""
    address = Addressing(nest, 1, facts, target, DType.INT64)
    body = lower(nest, address, CpuLowering(nest, address, Blocking(nest, schedule, facts, target, Memo())))
    body = tuple(map(polling_each_tile, body))
    lowered = finished(body, address, allocate(body))
    if (needed := lowered.kernel.shared_bytes) > target.tile_bytes:
        raise CompilerFault(f"a kernel was thought to fit, but needs {needed} bytes for its tiles")
    return lowered


class CpuLowering:
    """Lowers each micro-kernel to loops of passes over its register block, which is unrolled."""

    def __init__(self, nest: Nest, address: Addressing, blocking: Blocking) -> None:
        self._nest, self._address, self._blocking = nest, address, blocking
        self._storage = storage_of(blocking)
        self._tiles = {
            tile: address.allocate("tile", tile.dtype, Space.SHARED, storage.length)
            for tile, storage in self._storage.items()
        }
        self._cursors = [Cursor(each, address) for each in lookaheads(blocking, work_of(blocking))]

    def enter(self, loop: tiled.Loop | None) -> Iterator[Statement]:
        return (cursor.rewind() for cursor in self._cursors if cursor.lookahead.level is loop)

    def start(self, step: Step) -> Iterator[Statement]:
        if isinstance(step, Update) or self._blocking.comes_in_parts(step):
            tile, width = self._tiles[step.target], self._address.target.vector_bytes // 8
            slots = Layout((Digit(None, width, 1),), (Digit(None, ints.ceil_div(tile.length, width), width),))
            place = self._address.slot(tile, slots)
            inside = ints.less(place.offset, tile.length) if tile.length % width else TRUE
            clear = Store(place, identity(step.reducer, tile.dtype), inside)
            yield Scope("start a sum", self._address.each_slot(slots, (clear,), Pace.SERIAL))

    def run(self, operation: Operation) -> Iterator[Statement]:
        if micro := self._blocking.micro_kernels.get(operation):
            rooms = [Let(_room(index), ints.integer(self._within(index), DType.INT64)) for index in _looped(micro)]
            work = partial(self._map, micro) if isinstance(operation, Map) else partial(self._sum, operation, micro)
            body = self._walk(micro, micro.passes, frozenset(), work, Bursts(self._cursors, operation))
            scope = Scope(type(operation).__name__.lower(), (*rooms, *body))
            yield scope if isinstance(operation, Contract) else polling_within(scope)

    def finish(self, step: Step) -> Iterator[Statement]:
        yield from ()

    def scalar(self, tile: Tile) -> Expr:
        return Load(Ref(self._tiles[tile], ints.integer(0)))

    def mirror(self, is_off_diagonal: Expr) -> Iterator[Statement]:
        if image := self._nest.mirror:
            yield Scope("mirror", (polling_within(when(is_off_diagonal, tuple(self.run(image)))),))

    # Loops.

    def _walk(
        self, micro: MicroKernel, digits: Sequence[Digit], known: Inside, work: Callable[[Inside], Body], bursts: Bursts
    ) -> Body:
        """Loops over `digits`. The innermost loop runs without masks for as long as it can, and then with them."""
        if not digits:
            return work(known)
        first, counter = digits[0], self._address.counter
        masked, facts = self._masked(micro), self._blocking.facts
        edged = [digit for digit in digits if digit.index in masked and digit.step <= facts.bound(_index(digit))]
        whole: Int = self._trips(first)
        if first in edged:
            whole = ints.quotient(self._room(first), first.step)
        if fitting := [self._fits(digit) for digit in edged if digit != first]:
            whole = apply("select", ints.all_of(*fitting), *(ints.integer(each, DType.INT64) for each in (whole, 0)))
        unmasked = known.union(map(_index, edged))
        loops = [bursts.within(first, counter(first), whole, work(unmasked))] if whole != 0 else []
        loops += [counted_loop(counter(first), whole, self._trips(first), work(known))] if edged else []
        for inner, digit in pairwise(digits):
            loops = [bursts.within(digit, counter(digit), self._trips(digit), (*bursts.before(inner), *loops))]
        return *bursts.before(digits[-1]), *loops

    def _masked(self, micro: MicroKernel) -> list[Index]:
        """The indices that vectors run along, where one could reach past an array or add terms that are not there."""
        arrays = [
            self._blocking.indices(each)
            for part in micro.parts
            for each in part.reach
            if not isinstance(each, TileRead)
        ]
        return [
            index
            for index in (micro.along, micro.crossing)
            if index and self._is_ragged(micro.layout, index) and any(index in each for each in (micro.summed, *arrays))
        ]

    def _is_ragged(self, layout: Layout, index: Index) -> bool:
        step = layout._replace(outer=()).reach(index)
        tile = self._address.tiles[index] if index in self._address.looped else step
        return bool(tile % step or self._blocking.facts.extents[index.size].multiple % step)

    def _within(self, index: Index) -> Int:
        """How much of the tile lies within the extent."""
        address, tile = self._address, self._address.tiles[index]
        if index not in address.looped:
            return address.extent(index.size)
        if address.facts.extents[index.size].multiple % tile == 0:
            return tile
        return ints.binary("minimum", ints.subtract(address.extent(index.size), address.origin(index)), tile)

    def _room(self, digit: Digit) -> Int:
        known = self._within(_index(digit))
        return known if isinstance(known, int) else _room(_index(digit))

    def _trips(self, digit: Digit) -> Int:
        return ints.quotient(ints.add(self._room(digit), digit.step - 1), digit.step)

    def _fits(self, digit: Digit) -> Expr:
        return ints.less(self._address.counter(digit), ints.quotient(self._room(digit), digit.step))

    def _unrolled(self, layout: Layout, each_vector: Body, each_lane: Body, afterwards: Body = ()) -> Body:
        lanes = (
            self._address.loops(layout.vector, each_lane, Pace.VECTOR) if layout.vector else (Scope("one", each_lane),)
        )
        return self._address.loops(layout.registers, (*each_vector, *lanes, *afterwards))

    # Operations.

    def _map(self, micro: MicroKernel, inside: Inside, sums: Ref | None = None) -> Body:
        before, each_vector, lets, value, place = self._evaluate(micro, inside, sums)
        if isinstance(value, Cases) and isinstance(micro.target, TileRead):
            places = [self._in_tile(each, micro.layout) for each in value.places(micro.target.tile)]
            return *before, *self._unrolled(micro.layout, each_vector, (*lets, *map(Store, places, value.values)))
        moved = _Moved(place) if place else self._move(micro, micro.target, inside, is_store=True)
        store = Store(moved.place.source, value, moved.place.mask)
        return (
            *before,
            *self._unrolled(micro.layout, each_vector, (*lets, store), moved.each_vector),
            *moved.each_register_block,
        )

    def _sum(self, step: Contract | Reduce, micro: MicroKernel, inside: Inside) -> Body:
        """One pass of a Contract or Reduce. Its sums start anew in registers, which also rounds less."""
        layout, reducer, dtype = micro.layout, step.reducer, micro.value.dtype
        kept = tuple(
            digit for digit in layout.registers if digit.index == micro.along or digit.index not in micro.summed
        )
        held = Layout(layout.vector, kept)
        sums = self._address.allocate("sums", dtype, Space.PRIVATE, held.slots)
        own = self._address.slot(sums, held)

        def add_terms(known: Inside) -> Body:
            before, each_vector, lets, value, _ = self._evaluate(micro, known)
            exists = self._exists(layout, [index for index in micro.summed if index not in known])
            total = either(exists, accumulated(reducer, Load(own), value), Load(own))
            return (*before, *self._unrolled(layout, each_vector, (*lets, Store(own, total))))

        clear = self._unrolled(held, (), (Store(own, identity(reducer, dtype)),))
        summed = [digit for digit in layout.outer if digit.index in micro.summed]
        terms = self._walk(micro, summed, inside, add_terms, Bursts(self._cursors, step))
        if micro.epilogue:
            return (*clear, *terms, *self._map(micro.epilogue, inside, own))
        free = held.along(self._blocking.indices(micro.target))
        folds: Body = ()
        if micro.along in micro.summed:
            own = self._address.slot(sums, held, only=free.registers)
            folds = self._halving(own, held.slots // free.slots, count(layout.vector), reducer)
        place = self._place(micro.target, layout._replace(vector=free.vector), inside).source
        result = cast(Load(own), place.buffer.dtype)
        store = Store(place, apply(reducer, Load(place), result) if self._blocking.comes_in_parts(step) else result)
        return (*clear, *terms, *self._unrolled(free, folds, (store,)))

    def _halving(self, first: Ref, length: int, widest: int, reducer: str) -> Body:
        """Adds up a run of private elements into its first."""
        steps: Body = ()
        while length := length // 2:
            width = min(length, widest)
            halves, low = Layout(), first
            if width > 1:
                halves = Layout((Digit(None, width, 1),), (Digit(None, length // width, width),))
                low = first.shifted(self._address.slot(first.buffer, halves).offset, contiguous=True)
            high = low.shifted(length, contiguous=width > 1)
            steps += self._address.each_slot(halves, (Store(low, apply(reducer, Load(low), Load(high))),))
        return steps

    def _evaluate(self, micro: MicroKernel, inside: Inside, sums: Ref | None = None) -> _Evaluated:
        moves: list[_Moved] = []

        def element(read: Access) -> Expr:
            if isinstance(read, Gather):
                return gather(read)
            if sums and read not in micro.reach:
                return Load(sums)
            moves.append(self._move(micro, read, inside, is_store=False))
            return moves[-1].place

        def gather(access: Gather) -> Load:
            indices, subscripts = self._blocking.indices(access), [*map(variables.named, access.subscripts)]
            whole = [index for index in indices if index in inside or not self._is_ragged(micro.layout, index)]
            place = self._address.gather(access, subscripts, micro.layout, whole)
            edged = [index for index in indices if index not in whole and access is micro.target]
            return Load(place.source, ints.all_of(place.mask, self._exists(micro.layout, edged)))

        variables = LaneVariables(micro.layout, self._address, element)
        value = variables.value(micro.value)
        place = gather(micro.target) if isinstance(micro.target, Gather) else None
        before = tuple(statement for move in moves for statement in move.each_register_block)
        each_vector = tuple(statement for move in moves for statement in move.each_vector)
        return _Evaluated(before, each_vector, tuple(variables.lets), value, place)

    # Elements.

    def _move(self, micro: MicroKernel, access: Access, inside: Inside, is_store: bool) -> _Moved:
        layout, address, reach = micro.layout, self._address, micro.reach[access]
        if reach in (Reach.VECTOR, Reach.BROADCAST):
            place = self._place(access, layout, inside, is_store)
            # Patches store to many rows by turns, and hints at all of those slow them down.
            is_hinted = reach is Reach.VECTOR and not (is_store and micro.crossing)
            return _Moved(place, self._hint(access, layout, inside) if is_hinted else ())
        ours = micro.patch if reach is Reach.PATCH else Layout(layout.vector)
        theirs = Layout(ours.registers, ours.vector)
        buffer = address.allocate("patch", access.dtype, Space.PRIVATE, ours.slots)
        turned = Layout(theirs.vector, layout.vector + layout.registers[len(theirs.vector) :], (), layout.outer)
        place, slot = self._place(access, turned, inside, is_store), address.slot(buffer, theirs)
        copy = address.each_slot(
            theirs, (Store(place.source, Load(slot), place.mask) if is_store else Store(slot, place),)
        )
        if reach is Reach.ELEMENTS:
            return _Moved(Load(address.slot(buffer, ours)), each_vector=copy)
        turn = Transpose(Ref(buffer, ints.integer(0)), count((ours if is_store else theirs).registers))
        own = address.slot(buffer, ours)
        if not is_store:
            hints = address.loops(theirs.registers, hint) if (hint := self._hint(access, turned, inside)) else ()
            return _Moved(Load(own), each_register_block=(*hints, *copy, turn))
        # The rows past a short register block are cleared, since LLVM may assume anything of a value never set.
        (rows,), clear = ours.registers, address.loops(ours.vector, (Store(own, Const(0, access.dtype)),), Pace.VECTOR)
        spare = counted_loop(address.counter(rows), count(layout.registers), rows.size, clear, Pace.UNROLLED)
        return _Moved(Load(own), each_register_block=(spare, turn, *copy))

    def _hint(self, access: Access, layout: Layout, inside: Inside) -> Body:
        """The prefetches that go with each vector of a stream. A patch's vectors may be longer than a line."""
        if not is_streamed(access, self._blocking):
            return ()
        row = self._place(access, layout._replace(vector=()), inside).source
        lead, line = (each // access.dtype.itemsize for each in (STREAM_LEAD_BYTES, self._address.target.line_bytes))
        return tuple([Prefetch(row.shifted(lead + start)) for start in range(0, count(layout.vector), line)])

    def _place(self, access: Access, layout: Layout, inside: Inside, is_store: bool = False) -> Load:
        """The element of an access, with its mask.

        Past an edge, a row that is loaded repeats the last one, which keeps masks out of the innermost loop. So does a
        row that is stored under a vector's mask, since even an empty mask is slow on unmapped memory.
        """
        if isinstance(access, TileRead):
            return Load(self._in_tile(access, layout))
        assert isinstance(access, Read)
        address, along = self._address, [digit.index for digit in layout.vector]
        edged = [i for i in self._blocking.indices(access) if i not in inside and self._is_ragged(layout, i)]
        steps = {index: address.steps(layout, index) for index in self._blocking.indices(access)}
        for index in edged:
            if index not in along and (not is_store or set(along) & set(edged)):
                steps[index] = ints.binary("minimum", steps[index], ints.subtract(self._room(Digit(index, 1, 1)), 1))
        mask = self._exists(layout, [index for index in edged if is_store or index in along])
        place = address.in_memory(access, layout, steps)
        return Load(replace(place, contiguous=self._blocking.fastest(access) in along), mask)

    def _exists(self, layout: Layout, indices: Sequence[Index]) -> Expr:
        ragged = [index for index in indices if self._is_ragged(layout, index)]
        return ints.all_of(*(ints.less(self._address.steps(layout, i), self._room(Digit(i, 1, 1))) for i in ragged))

    def _in_tile(self, read: TileRead, layout: Layout) -> Ref:
        address, storage = self._address, self._storage[read.tile]
        terms: list[Int] = []
        for axis, (at, stride) in enumerate(zip(read.subscripts, storage.strides)):
            panel, digits = storage.panel, [digit for digit in layout.digits if digit.index == at]
            position = at if isinstance(at, int) else address.steps(layout, at)
            if not panel or axis != storage.fastest:
                terms.append(ints.multiply(position, stride))
            elif digits and all(step % panel == 0 or panel % (step * size) == 0 for _, size, step in digits):
                strides = [digit.step // panel * storage.panel_stride + digit.step % panel for digit in digits]
                terms += map(ints.multiply, map(address.counter, digits), strides)
            else:
                terms += (
                    ints.multiply(ints.quotient(position, panel), storage.panel_stride),
                    ints.modulo(position, panel),
                )
        is_contiguous = any(digit.index == self._blocking.fastest(read) for digit in layout.vector)
        return Ref(self._tiles[read.tile], ints.integer(ints.add(*terms)), is_contiguous)


def _index(digit: Digit) -> Index:
    assert digit.index
    return digit.index


def _looped(micro: MicroKernel) -> list[Index]:
    return [*map(_index, micro.layout.outer)]


def _room(index: Index) -> Var:
    return Var(f"{index.name}_room", DType.INT64)
