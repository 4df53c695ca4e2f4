"""Lowers sums: their start, their terms and their end.

A Contract becomes k-steps of its atom. In a Reduce, each thread sums the terms that it holds. The lanes of a vector,
then the threads, then the blocks of a cluster, meet only once the loops are over.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Expr, Var, accumulated, apply, either, identity
from fusec.ir.lanes import (
    THREAD,
    Body,
    Buffer,
    Copy,
    Edge,
    Let,
    Load,
    Mma,
    Pace,
    Ref,
    Scope,
    Shuffle,
    Space,
    Statement,
    Store,
    accumulate,
    counted_loop,
    when,
)
from fusec.ir.lanes.hopper import ClusterBarrier, PeerCopy
from fusec.ir.lanes.plain import KSteps
from fusec.ir.layout import Digit, Layout, count
from fusec.ir.nest import Contract, Reduce, Step, Tile, TileRead, Update
from fusec.passes.gpu import maps
from fusec.passes.gpu.covering import Covering
from fusec.passes.gpu.layouts import BATCH_BYTES
from fusec.passes.gpu.moves import Mover

_MOST_UNROLLED_PEERS = 32


def start(step: Step, move: Mover) -> Iterator[Statement]:
    sums = _running_sums(step, move)[0] if isinstance(step, Reduce) else move.in_registers[step.target]
    yield _clear(sums, step.reducer, move)
    if isinstance(step, Update):
        yield from _share(step.target, move)


def multiply(covering: Covering, move: Mover) -> Statement:
    address, atom = move.address, covering.atom
    left, right = move.layouts.moves[covering.contract]
    read_a, a = move.load_fragment(left, atom.operands)
    read_b, b = move.load_fragment(right, atom.operands)
    sums = move.in_registers[covering.contract.target]
    products = _repeated(covering, _instruction(covering, sums, a, b, move), move)
    if covering.is_unrolled:
        number = Var("k_step", DType.INT32)
        reads = address.decode(number, covering.k_steps) + read_a + read_b
        return KSteps(number, count(covering.k_steps), (a.buffer, b.buffer), reads, products)
    return Scope("contract", address.loops(covering.k_steps, read_a + read_b + products, Pace.SERIAL))


def _repeated(covering: Covering, instruction: Body, move: Mover) -> Body:
    address, upper = move.address, move.upper
    if not upper or upper.covering is not covering:
        return address.loops(covering.repeats, instruction)
    cell = address.loops(tuple([digit for digit in covering.repeats if digit not in upper.digits]), instruction)
    counters = [*map(address.counter, upper.digits)]
    return tuple([Scope("cell", (*map(Let, counters, map(ints.integer, at)), *cell)) for at in upper.cells])


def _instruction(covering: Covering, sums: Buffer, a: Ref, b: Ref, move: Mover) -> Body:
    if covering.atom.instruction:
        operands = zip((sums, a.buffer, b.buffer), (covering.c, covering.a, covering.b))
        return (Mma(covering.atom, *(move.address.slot(*each, only=covering.repeats) for each in operands)),)
    c = move.address.slot(sums, covering.c)
    return move.lanewise(covering.c, (accumulate(c, "add", apply("multiply", Load(a), Load(b))),))


def add(step: Reduce, move: Mover) -> Statement:
    layout, total = move.layouts.of[step], Load(move.address.slot(*_running_sums(step, move)))
    ahead = maps.load_ahead(step, move)
    loads, lets, value = maps.evaluate(step, move)
    # Needless masks are left out: the compiler turns them into branches, behind which loads wait for each other.
    masked = [index for index in step.summed if step.reducer != "add" or not maps.vanishes_outside(step.value, index)]
    inside = move.address.in_bounds(layout, masked)

    def added(mask: Expr) -> Body:
        store = Store(total.source, either(mask, accumulated(step.reducer, total, value), total))
        return maps.each_vector(step, loads + move.lanewise(layout, (*lets, store)), move, ahead)

    # With its terms in registers, masks would be most of the work, so only a tile that has an edge gets them.
    may_branch = not step.loads and inside != TRUE and move.address.looped.issuperset(masked)
    if may_branch and (is_clear := move.address.is_clear(layout, masked)):
        return Scope("reduce", (Edge(is_clear, added(TRUE), added(inside)),))
    return Scope("reduce", added(inside))


def finish(step: Step, move: Mover, is_clustered: bool) -> Iterator[Statement]:
    if isinstance(step, Reduce):
        yield from _sum_lanes(step, move)
    if not isinstance(step, Update):
        yield from _sum_threads(step, move)
    if is_clustered:
        yield from _sum_blocks(step, move)
    if not isinstance(step, Update):  # it has shared each of its values
        yield from _share(step.target, move)


def _share(tile: Tile, move: Mover) -> Iterator[Statement]:
    """Writes a sum from registers to shared memory, if it has readers there."""
    if tile in move.in_shared:
        layout = move.layouts.in_registers[tile]
        place = move.owned(tile, layout)
        store = Store(place.source, move.element(TileRead(tile, tile.indices), layout), place.mask)
        yield Scope("write the sums", move.address.each_slot(layout, (store,)))


def _running_sums(step: Reduce, move: Mover) -> tuple[Buffer, Layout]:
    """The buffer and layout of a thread's running sums. They are the tile's, unless its vectors run along the sum."""
    total, kept = move.in_registers[step.target], move.layouts.in_registers[step.target]
    lanes = kept._replace(vector=move.layouts.of[step].vector)
    return total if lanes == kept else total._replace(name=f"{total.name}_lanes", length=lanes.slots), lanes


def _sum_lanes(step: Reduce, move: Mover) -> Iterator[Statement]:
    (running, lanes), total = _running_sums(step, move), move.in_registers[step.target]
    if running != total:
        lane = Load(move.address.slot(running, lanes, only=lanes.digits))
        combine = accumulate(move.address.slot(total, move.layouts.in_registers[step.target]), step.reducer, lane)
        yield _clear(total, step.reducer, move)
        yield Scope("sum the lanes", move.address.loops(lanes.vector + lanes.registers, (combine,)))


def _sum_threads(step: Contract | Reduce, move: Mover) -> Iterator[Statement]:
    """Adds up the threads' sums in one fixed order, so that every thread ends with the same total."""
    address, layout, total = move.address, move.layouts.in_registers[step.target], move.in_registers[step.target]
    slots = _in_a_row(total)
    own, other = address.slot(total, slots), Var("other", DType.INT32)
    shuffles, rounds = move.layouts.exchanges(step)
    if shuffles:
        combines = tuple(accumulate(own, step.reducer, Shuffle(Load(own), distance)) for distance in shuffles)
        yield Scope("sum the warp", address.each_slot(slots, combines))
    for distance, size in rounds:
        board = address.allocate("board", total.dtype, Space.SHARED, total.length * address.threads)
        group = ints.quotient(ints.modulo(THREAD, count(layout.threads)), distance * size)
        member = ints.add(ints.multiply(group, size), other)
        peer = ints.add(ints.multiply(member, distance), ints.modulo(THREAD, distance))
        row = ints.multiply(own.offset, address.threads)
        mine, theirs = (Ref(board, ints.integer(ints.add(thread, row))) for thread in (THREAD, peer))
        add_one = address.each_slot(slots, (accumulate(own, step.reducer, Load(theirs)),))
        pace = Pace.UNROLLED if size <= _MOST_UNROLLED_PEERS else Pace.SERIAL
        yield Scope("post the sums", address.each_slot(slots, (Store(mine, Load(own)),)))
        yield _clear(total, step.reducer, move)
        yield Scope("sum the block", (counted_loop(other, 0, size, add_one, pace),))


def _sum_blocks(step: Step, move: Mover) -> Iterator[Statement]:
    """Each thread of a cluster's last block adds, in their order, the sums of the same thread of the other blocks."""
    address, total = move.address, move.in_registers[step.target]
    width = gcd(total.length, address.target.vector_bytes // total.dtype.itemsize)
    board = address.allocate("board", total.dtype, Space.SHARED, total.length * address.threads)
    theirs = address.allocate("theirs", total.dtype, Space.PRIVATE, total.length)
    vector, peer, peers = Var("vector", DType.INT32), Var("peer", DType.INT32), address.cluster - 1
    first = ints.integer(ints.multiply(vector, width))
    posted = Ref(board, ints.integer(ints.multiply(ints.add(ints.multiply(vector, address.threads), THREAD), width)))

    def each_vector(statement: Statement) -> Statement:
        return counted_loop(vector, 0, total.length // width, (statement,), Pace.UNROLLED)

    slots = _in_a_row(total)
    add_one = accumulate(address.slot(total, slots), step.reducer, Load(address.slot(theirs, slots)))
    add_block = each_vector(PeerCopy(Ref(theirs, first), posted, width, peer)), *address.each_slot(slots, (add_one,))
    pace = Pace.UNROLLED if peers * total.length * total.dtype.itemsize <= BATCH_BYTES else Pace.SERIAL
    yield Scope("post the sums", (each_vector(Copy(posted, Ref(total, first), width)),))
    yield ClusterBarrier()
    yield Scope(
        "sum the cluster", (when(address.is_last_in_cluster(), (counted_loop(peer, 0, peers, add_block, pace),)),)
    )
    yield ClusterBarrier()


def _clear(sums: Buffer, reducer: str, move: Mover) -> Statement:
    slots = _in_a_row(sums)
    store = Store(move.address.slot(sums, slots), identity(reducer, sums.dtype))
    return Scope("start a sum", move.address.each_slot(slots, (store,)))


def _in_a_row(buffer: Buffer) -> Layout:
    """A layout that goes through all of a buffer's slots, whatever they stand for."""
    return Layout((), (Digit(None, buffer.length, 1),))
