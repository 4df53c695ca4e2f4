"""Inverts keys on a GPU, by a radix sort from the least digit up. It needs no atomics, and nothing from the host.

An *entry* has a term's row in its upper half and the term's number in its lower. Each pass sorts the entries by one
digit of the row, in three launches: warps count the digits in their chunks, the counts are added up, and the warps
sort their chunks in shared memory and write them out in runs. In these, a block is one warp.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import accumulate

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, Var, apply, bitcast, cast
from fusec.ir.graph.inversions import TableShape
from fusec.ir.integers import Int, ceil_div
from fusec.ir.lanes import (
    BLOCK,
    THREAD,
    Ballot,
    Barrier,
    BitCount,
    Body,
    Buffer,
    Let,
    Pace,
    Scope,
    Shuffle,
    Space,
    Statement,
    counted_loop,
)
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.liveness import Pointer, aligned
from fusec.passes.lower.inversion import (
    KEYS,
    ROWS,
    TABLE,
    TABLE_SO_FAR,
    TERMS,
    Inverter,
    Run,
    fixed_kernel,
    let,
    load,
    pieces_kernel,
    runs_for_pieces,
    store,
)

_WARP, _THREADS = 32, 256
_DIGIT_BITS, _HALF_BITS = 8, 32
# A warp takes a batch of entries or counts at a time, and so has one for each digit.
_BATCH = _DIGITS = 1 << _DIGIT_BITS
_SLOTS = _BATCH // _WARP
# A chunk grows, as far as shared memory allows, once there are enough of them to fill a large GPU.
_ENOUGH_CHUNKS, _MOST_BATCHES = 1500, 8
# With more rows than this, their starts are found in two launches, of which the first only narrows the search.
_MANY_ROWS = 1 << 16
# Up to these sizes, one launch that compares all with all is quicker than a sort.
_FEW_TERMS, _FEW_ROWS = 1024, 1 << 15
_LAUNCH_US, _ENTRY_US = 3, 1.3e-5

_ENTRIES, _MOVED = (Buffer(name, DType.INT64, Space.GLOBAL) for name in ("entries", "moved"))
_COUNTS, _OFFSETS, _TOTALS = (Buffer(name, DType.INT32, Space.GLOBAL) for name in ("counts", "offsets", "totals"))
_COUNTERS, _DISTANCES = (Buffer(name, DType.INT32, Space.SHARED, _DIGITS) for name in ("counters", "distances"))
_SORTED = Buffer("sorted", DType.INT64, Space.SHARED, _MOST_BATCHES * _BATCH)
_CHUNKS, _BATCHES, _SHIFT, _SPACING = (Var(name, DType.INT32) for name in ("chunks", "batches", "shift", "spacing"))
_IS_LAST, _IS_NARROWED = (Var(name, DType.BOOL) for name in ("is_last", "is_narrowed"))
_SLOT, _STEP = Var("slot", DType.INT32), Var("step", DType.INT32)
_OWN = ints.add(ints.multiply(THREAD, _SLOTS), _SLOT)
"""A thread's own counts are adjacent."""
_IN_CHUNK = ints.add(ints.multiply(_STEP, _BATCH), ints.multiply(_SLOT, _WARP), THREAD)
_TERM = ints.add(ints.multiply(ints.multiply(BLOCK, _BATCHES), _BATCH), _IN_CHUNK)
_OWN_COUNT = ints.add(ints.multiply(_OWN, _CHUNKS), BLOCK)


def _registers(name: str, length: int = 1, dtype: DType = DType.INT32) -> Buffer:
    return Buffer(name, dtype, Space.PRIVATE, length)


def _each_slot(*body: Statement) -> Body:
    return (counted_loop(_SLOT, 0, _SLOTS, body, Pace.UNROLLED),)


def _choose(condition: Expr, value: Int, otherwise: Int) -> Expr:
    return apply("select", condition, ints.integer(value), ints.integer(otherwise))


def _has_bit(value: Expr, bit: int) -> Expr:
    return ints.less(0, ints.binary("bitwise_and", value, bit))


def _word(value: int) -> Expr:
    return Const(value, DType.UINT32)


def _digit_of(entry: Expr) -> Expr:
    return cast(ints.binary("bitwise_and", ints.binary("shift_down", entry, _SHIFT), _DIGITS - 1), DType.INT32)


def _running_totals(count: Expr, carried: Buffer, use: Callable[[Expr], Body]) -> Body:
    """Calls `use` for each of a batch of counts, with the sum of those before it. `carried` goes on to the next."""
    held, total, before = _registers("held", _SLOTS), _registers("total"), _registers("before")
    body: Body = store(total, 0, 0), store(before, 0, load(carried)), *_each_slot(store(held, _SLOT, count))
    body += _each_slot(store(total, 0, ints.add(load(total), load(held, _SLOT))))
    for distance in (1, 2, 4, 8, 16):
        other, define_other = let("other", Shuffle(load(total), distance))
        add_before = store(before, 0, ints.add(load(before), _choose(_has_bit(THREAD, distance), other, 0)))
        body += (Scope("meet", (define_other, add_before, store(total, 0, ints.add(load(total), other)))),)
    body += _each_slot(*use(load(before)), store(before, 0, ints.add(load(before), load(held, _SLOT))))
    return *body, store(carried, 0, ints.add(load(carried), load(total)))


def _through_chunk(use: Callable[[Expr, Expr, Expr], Body]) -> Body:
    """Counts a chunk's entries in order. `use` gets each, its counter's value before it, and whether it exists."""
    coming, entries = (_registers(name, _SLOTS, DType.INT64) for name in ("coming", "entry"))
    masks, exists = _registers("peers", _SLOTS, DType.UINT32), ints.less(_TERM, TERMS)
    # The first pass reads the keys, which are only the upper halves.
    given, entry, peers = (load(each, _SLOT) for each in (coming, entries, masks))
    tagged = ints.binary("bitwise_or", ints.binary("left_shift", given, _HALF_BITS), _TERM)
    take = store(entries, _SLOT, _choose(ints.binary("equal", _SHIFT, _HALF_BITS), tagged, given))
    digit, define_digit = let("digit", _choose(exists, _digit_of(entry), _DIGITS - 1))

    def load_batch(ahead: int) -> Body:
        term = ints.add(_TERM, ahead * _BATCH)
        is_wanted = ints.all_of(ints.less(term, TERMS), ints.less(ints.add(_STEP, ahead), _BATCHES))
        return _each_slot(store(coming, _SLOT, load(_ENTRIES, term, is_wanted)))

    bits = [_has_bit(digit, 1 << bit) for bit in range(_DIGIT_BITS)]
    alike = [apply("bitwise_xor", Ballot(bit), _choose(bit, _word(0), _word(2**_WARP - 1))) for bit in bits]
    find_peers = store(masks, _SLOT, reduce(partial(apply, "bitwise_and"), alike))
    lane = cast(THREAD, DType.UINT32)
    earlier = apply("bitwise_and", peers, apply("subtract", apply("left_shift", _word(1), lane), _word(1)))
    rank, define_rank = let("rank", ints.add(load(_COUNTERS, digit), BitCount(earlier)))
    is_last_peer = apply("equal", apply("shift_down", peers, lane), _word(1))
    count = Barrier(), store(_COUNTERS, digit, ints.add(rank, 1), is_last_peer), Barrier()
    # Only the counting must go slot by slot, so all else is started before it.
    batch = *_each_slot(take), *load_batch(1), *_each_slot(define_digit, find_peers)
    batch += _each_slot(define_digit, define_rank, *count, *use(entry, rank, exists))
    first = Scope("load ahead", (Let(_STEP, ints.integer(0)), *load_batch(0)))
    return first, Barrier(), counted_loop(_STEP, 0, _BATCHES, batch), Barrier()


def _count_kernel() -> Kernel:
    post = store(_COUNTS, _OWN_COUNT, load(_COUNTERS, _OWN))
    body = *_each_slot(store(_COUNTERS, _OWN, 0)), *_through_chunk(lambda *_: ()), *_each_slot(post)
    return fixed_kernel((_ENTRIES, _COUNTS, TERMS, _CHUNKS, _BATCHES, _SHIFT), body, _WARP)


def _scan_kernel() -> Kernel:
    """A block finds how often its digit comes before each chunk, and in all."""
    carried, chunk = _registers("carried"), ints.add(ints.multiply(_STEP, _BATCH), _OWN)
    place, exists = ints.add(ints.multiply(BLOCK, _CHUNKS), chunk), ints.less(chunk, _CHUNKS)
    batch = _running_totals(
        load(_COUNTS, place, exists), carried, lambda total: (store(_OFFSETS, place, total, exists),)
    )
    batches = counted_loop(_STEP, 0, ints.quotient(ints.add(_CHUNKS, _BATCH - 1), _BATCH), batch)
    body = store(carried, 0, 0), batches, store(_TOTALS, BLOCK, load(carried), ints.less(THREAD, 1))
    return fixed_kernel((_COUNTS, _OFFSETS, _TOTALS, _CHUNKS), body, _WARP)


def _move_kernel() -> Kernel:
    """Each digit's entries go the same distance from the sorted chunk. The last pass also enters the table's order."""
    carried, distances = _registers("carried"), _registers("distance", _SLOTS)
    distance = load(distances, _SLOT)

    def add_smaller_digits(total: Expr) -> Body:
        return (store(distances, _SLOT, ints.add(distance, total)),)

    def start_digit(start: Expr) -> Body:
        return store(_COUNTERS, _OWN, start), store(_DISTANCES, _OWN, ints.subtract(distance, start))

    exists = ints.less(_TERM, TERMS)
    entry, define_entry = let("next", load(_SORTED, _IN_CHUNK, exists))
    place, define_place = let("place", ints.add(load(_DISTANCES, _digit_of(entry)), _IN_CHUNK))
    enter = store(TABLE, ints.add(ROWS, 1, place), entry, ints.all_of(exists, _IS_LAST))
    body = (
        *_each_slot(store(distances, _SLOT, load(_OFFSETS, _OWN_COUNT))),
        *(store(carried, 0, 0), *_running_totals(load(_TOTALS, _OWN), carried, add_smaller_digits)),
        *(store(carried, 0, 0), *_running_totals(load(_COUNTS, _OWN_COUNT), carried, start_digit)),
        *_through_chunk(lambda entry, rank, exists: (store(_SORTED, rank, entry, exists),)),
        counted_loop(
            _STEP, 0, _BATCHES, _each_slot(define_entry, define_place, store(_MOVED, place, entry, exists), enter)
        ),
    )
    arrays = _ENTRIES, _MOVED, _COUNTS, _OFFSETS, _TOTALS, TABLE
    return fixed_kernel((*arrays, ROWS, _IS_LAST, TERMS, _CHUNKS, _BATCHES, _SHIFT), body, _WARP)


def _starts_kernel() -> Kernel:
    """Each thread finds one row's start by bisection: among all entries, or between starts that are already known."""
    first, order_at, found = ints.multiply(BLOCK, _THREADS), ints.add(ROWS, 1), _registers("found")
    own = ints.multiply(cast(ints.binary("plus", first, THREAD), DType.INT64), _SPACING)
    row, define_row = let("row", cast(ints.binary("minimum", own, ROWS), DType.INT32))
    lower, upper = (
        ints.subtract(load(TABLE_SO_FAR, ints.binary("minimum", each, ROWS), _IS_NARROWED), order_at)
        for each in (first, ints.add(first, _THREADS))
    )
    low, define_low = let("low", _choose(_IS_NARROWED, lower, 0))
    high, define_high = let("high", _choose(_IS_NARROWED, upper, TERMS))
    # The exponent of a float tells how many bits a number has.
    exponent = ints.binary("shift_down", bitcast(cast(ints.binary("minus", high, low), DType.FLOAT32), DType.INT32), 23)
    rounds, define_rounds = let("rounds", ints.binary("minimum", ints.subtract(exponent, 126), 31))

    stride, define_stride = let("stride", ints.binary("left_shift", 1, ints.subtract(ints.subtract(rounds, 1), _STEP)))
    fits = ints.binary("less_equal", stride, ints.subtract(high, load(found)))
    beyond = ints.binary("add", load(found), stride)
    is_earlier = ints.less(
        ints.binary("shift_down", load(_ENTRIES, ints.binary("add", beyond, -1), fits), _HALF_BITS), row
    )
    halve = define_stride, store(found, 0, _choose(ints.all_of(fits, is_earlier), beyond, load(found)))
    body = (
        *(define_row, define_low, define_high, define_rounds, store(found, 0, low)),
        counted_loop(_STEP, 0, rounds, halve),
        store(TABLE, row, ints.add(order_at, load(found))),
    )
    return fixed_kernel((_ENTRIES, TABLE, TABLE_SO_FAR, ROWS, TERMS, _SPACING, _IS_NARROWED), body, _THREADS)


def _compare_kernel() -> Kernel:
    """Each thread counts the terms that come before one term, and those that come before one row."""
    own, define_own = let("own", ints.add(ints.multiply(BLOCK, _WARP), THREAD))
    order_at, rank, start = ints.add(ROWS, 1), _registers("rank"), _registers("start")
    is_term, held = ints.less(own, TERMS), _registers("held", _SLOTS)
    row, define_row = let("row", cast(load(KEYS, own, is_term), DType.INT32))
    other = ints.add(ints.multiply(_STEP, _SLOTS), _SLOT)
    exists = ints.less(other, TERMS)

    def count(total: Buffer, limit: Int) -> Statement:
        return store(
            total, 0, ints.add(load(total), _choose(ints.all_of(exists, ints.less(load(held, _SLOT), limit)), 1, 0))
        )

    batch = _each_slot(store(held, _SLOT, load(KEYS, other, exists)))
    batch += _each_slot(count(rank, ints.add(row, _choose(ints.less(other, own), 1, 0))), count(start, own))
    body = (
        *(define_own, define_row, store(rank, 0, order_at), store(start, 0, order_at)),
        counted_loop(_STEP, 0, ints.quotient(ints.add(TERMS, _SLOTS - 1), _SLOTS), batch),
        store(TABLE, load(rank), own, is_term),
        store(TABLE, own, load(start), ints.less(own, order_at)),
    )
    return fixed_kernel((KEYS, TABLE, ROWS, TERMS), body, _WARP)


_KERNELS = _count_kernel(), _scan_kernel(), _move_kernel(), _starts_kernel(), _compare_kernel(), pieces_kernel(_THREADS)


def _passes(shape: TableShape) -> int:
    is_small = shape.terms <= _FEW_TERMS and shape.rows <= _FEW_ROWS
    return 0 if is_small else ceil_div(shape.rows.bit_length(), _DIGIT_BITS)


def _chunks(shape: TableShape) -> tuple[int, int]:
    """The number of chunks, and the batches in each."""
    batches = min(ceil_div(shape.terms, _BATCH * _ENOUGH_CHUNKS), _MOST_BATCHES)
    return ceil_div(shape.terms, _BATCH * batches), batches


def _scratch_offsets(shape: TableShape) -> list[int]:
    """Where two buffers of entries, the counts, the offsets and the totals begin, and where those end."""
    entries, counts = 8 * shape.terms, 4 * _DIGITS * _chunks(shape)[0]
    return [*accumulate(map(aligned, (entries, entries, counts, counts, 4 * _DIGITS)), initial=0)]


def _runs(shape: TableShape, keys: Pointer, table: Pointer, scratch: Pointer) -> Iterator[Run]:
    (rows, terms, _), (count, scan, move, starts, compare, pieces) = shape, _KERNELS
    *buffers, counts, offsets, totals = [scratch._replace(byte_offset=each) for each in _scratch_offsets(shape)[:-1]]
    (chunks, batches), entries = _chunks(shape), keys
    for number in range(_passes(shape)):
        moved, settings = buffers[number % 2], (terms, chunks, batches, _HALF_BITS + number * _DIGIT_BITS)
        yield Run(count, chunks, (entries, counts, *settings))
        yield Run(scan, _DIGITS, (counts, offsets, totals, chunks))
        is_last = number == _passes(shape) - 1
        yield Run(move, chunks, (entries, moved, counts, offsets, totals, table, rows, is_last, *settings))
        entries = moved
    if _passes(shape):
        for spacing in (_THREADS, 1) if rows > _MANY_ROWS else (1,):
            blocks, is_narrowed = ceil_div(ceil_div(rows, spacing) + 1, _THREADS), rows > _MANY_ROWS and spacing == 1
            yield Run(starts, blocks, (entries, table, table, rows, terms, spacing, is_narrowed))
    else:
        yield Run(compare, ceil_div(max(rows + 1, terms), _WARP), (keys, table, rows, terms))
    yield from runs_for_pieces(pieces, shape, keys, table)


def _microseconds(shape: TableShape) -> float:
    return (2 + 3 * _passes(shape)) * _LAUNCH_US + (_passes(shape) * shape.terms + shape.rows) * _ENTRY_US


INVERTER = Inverter(_KERNELS, _runs, lambda shape: _scratch_offsets(shape)[-1] if _passes(shape) else 0, _microseconds)
