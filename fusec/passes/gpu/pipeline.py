"""Software pipelining: fetches run some steps ahead of the loop nest that uses them, into a ring of stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, Var, apply
from fusec.ir.integers import Int
from fusec.ir.lanes import (
    Barrier,
    Body,
    Buffer,
    Commit,
    Copy,
    Fetch,
    KSteps,
    Let,
    Load,
    Loop,
    MmaGroup,
    MmaWait,
    Pace,
    Ref,
    S,
    Scope,
    Space,
    Statement,
    Store,
    Wait,
    counted_loop,
    has_computed_stop,
    redirect,
    references,
    statements,
)
from fusec.passes.gpu.waits import carry_last_wait


def pipeline(body: Body, stages: int, barrier: Barrier) -> tuple[Body, set[Buffer]]:
    """Gives `body` without Fetch or KSteps, and the buffers of its rings, whose barriers are already in place."""
    pipeliner = _Pipeliner(stages, barrier)
    return pipeliner.rewrite(body), pipeliner.rings


class _Pipeliner:
    def __init__(self, stages: int, barrier: Barrier) -> None:
        self.stages, self.barrier, self.rings = stages, barrier, set[Buffer]()

    def rewrite(self, body: Body) -> Body:
        return tuple(part for statement in _merge_fetches(body) for part in self._rewrite(statement))

    def _rewrite(self, statement: Statement) -> Body:
        match statement:
            case Loop() if self.stages > 1 and (loops := _path_to_only_fetch(statement)):
                ring = _Ring(loops, self.stages, self.barrier, name=f"ring{len(self.rings)}")
                self.rings.update(ring.buffers.values())
                return self.rewrite(ring.nest())
            case Loop():
                return (replace(statement, body=self.rewrite(statement.body)),)
            case Fetch(_, copies, loads, produce, subscripts):
                issue, land = ((Commit(),), (Wait(0),)) if copies else ((), ())
                return (Scope("fetch", (*subscripts, *copies, *issue, *loads, *land, *produce)),)
            case KSteps(number, count):
                return (Scope("contract", (counted_loop(number, 0, count, statement.body, Pace.UNROLLED),)),)
        return (statement,)


def _merge_fetches(body: Body) -> Body:
    """Joins a body's fetches in the place of the first, so that they wait together."""
    fetches = [statement for statement in body if isinstance(statement, Fetch)]
    if len(fetches) < 2:
        return body
    merged = reduce(_joined, fetches)
    first = next(place for place, statement in enumerate(body) if statement is fetches[0])
    return (*body[:first], merged, *(statement for statement in body[first:] if not isinstance(statement, Fetch)))


def _joined(a: Fetch, b: Fetch) -> Fetch:
    return Fetch(
        a.tiles + b.tiles, a.copies + b.copies, a.loads + b.loads, a.produce + b.produce, a.subscripts + b.subscripts
    )


def _path_to_only_fetch(loop: Loop) -> list[Loop]:
    """The loops from this one inwards, if all its fetches are directly in the innermost of them."""
    holders = [each for each in loop.body if any(isinstance(inner, Fetch) for inner in statements((each,)))]
    if holders and all(isinstance(holder, Fetch) for holder in holders):
        return [loop]
    if len(holders) == 1 and isinstance(holders[0], Loop) and (inner_loops := _path_to_only_fetch(holders[0])):
        return [] if has_computed_stop(holders[0]) else [loop, *inner_loops]
    return []


class _Counter:
    def __init__(self, name: str, dtype: DType) -> None:
        self.place = Ref(Buffer(name, dtype, Space.PRIVATE, 1), ints.integer(0))
        self.value = Load(self.place)

    def set(self, value: Expr) -> Statement:
        return Store(self.place, value)

    def wrap(self, start: Expr, stop: Expr) -> Statement:
        return self.set(apply("select", ints.less(self.value, stop), self.value, start))

    def add(self, amount: Int) -> Statement:
        return self.set(ints.binary("plus", self.value, amount))


class _Cursor:
    """A point of a loop nest, taken as one flat loop."""

    def __init__(self, name: str, loops: Sequence[Loop]) -> None:
        self.levels = [(loop, _Counter(f"{name}_{loop.var.name}", loop.var.dtype)) for loop in loops]
        self.is_inside = ints.less(self.levels[0][1].value, loops[0].stop)

    def start(self) -> Body:
        return tuple(counter.set(loop.start) for loop, counter in self.levels)

    def visit(self, *, clamped: bool = False) -> Body:
        """Gives the loop variables this point's values. A `clamped` cursor never leaves the nest."""
        lets = [Let(loop.var, counter.value) for loop, counter in self.levels]
        if clamped:
            lets[0] = Let(lets[0].var, apply("select", self.is_inside, lets[0].value, self.levels[0][0].start))
        return tuple(lets)

    def advance(self) -> Iterator[Statement]:
        yield self.levels[-1][1].add(1)
        for (_, outer), (loop, inner) in reversed(list(pairwise(self.levels))):
            carry = apply("select", ints.less(inner.value, loop.stop), *(Const(n, loop.var.dtype) for n in (0, 1)))
            yield outer.add(carry)
            yield inner.wrap(loop.start, loop.stop)


class _Ring:
    """While a step computes on one stage, the copies for `stages - 1` steps later fill the one before it.

    A step's one barrier makes the next stage visible, and proves that the one before this is no longer read. With three
    stages or more, a warpgroup's last products run on into the next step, and the copies stay a stage further behind.
    """

    def __init__(self, loops: list[Loop], stages: int, barrier: Barrier, name: str) -> None:
        body = _merge_fetches(loops[-1].body)
        self.fetch = next(statement for statement in body if isinstance(statement, Fetch))
        self.work = tuple(statement for statement in body if statement is not self.fetch)
        self.loops, self.stages, self.barrier = loops, stages, barrier
        self.last_wait: tuple[MmaWait, ...] = ()
        if stages > 2 and (carried := carry_last_wait(self.work)):
            self.work, self.last_wait = carried[0], carried[1:]
        self.ahead = stages - 1 - len(self.last_wait)
        self.buffers = {tile: tile._replace(length=_aligned(tile) * stages) for tile in self.fetch.tiles}
        self.copying, self.producing = _Cursor(f"{name}_copy", loops), _Cursor(f"{name}_produce", loops)
        self.filled, self.current = (_Counter(f"{name}_{role}", DType.INT32) for role in ("filled", "current"))

    def nest(self) -> Body:
        start: Body = ()
        nest: Body
        if k_steps := self._k_steps_to_read_ahead():
            step = _replacing(self.work, k_steps, tuple(self._spread(k_steps)))
            # Each run of the innermost loop reads its first k-step anew, which frees those registers between runs.
            start, nest = self._make_ready(), (self._read(k_steps, 0), replace(self.loops[-1], body=step))
        else:
            work = [self._at(self.current, statement) for statement in self.work]
            # The copies are issued while the first asynchronous products run.
            work.insert(
                next((at + 1 for at, each in enumerate(work) if isinstance(each, MmaGroup)), 0), self._copy(0, 1)
            )
            loop = replace(self.loops[-1], body=(*self._make_ready(), *work, self._next_stage()))
            # Without a wait before the loop too, the compiler may start the sums where products seem to be running.
            waits = [self._at(self.current, each) for each in self.last_wait]
            nest = (*[replace(each, operands=()) for each in waits], loop, *waits)
        for outer, inner in reversed(list(pairwise(self.loops))):
            nest = (replace(outer, body=_replacing(outer.body, inner, nest)),)
        return (*self._prologue(), *start, *nest)

    def _prologue(self) -> Body:
        zero = ints.integer(0)
        setup = (*self.copying.start(), *self.producing.start(), self.filled.set(zero), self.current.set(zero))
        fill = counted_loop(Var("ahead", DType.INT32), 0, self.ahead, (self._copy(0, 1),))
        # The barrier keeps an earlier run of the nest from still reading the ring.
        return self.barrier, Scope("fill the pipeline", (*setup, *self._locate(), fill, self._load()))

    def _k_steps_to_read_ahead(self) -> KSteps | None:
        """Gives the KSteps that may read one step ahead: it alone uses the ring, and its other sources stay fixed."""
        users = [each for each in self.work if any(ref.buffer in self.buffers for ref, _ in references((each,)))]
        if len(users) != 1 or not isinstance(users[0], KSteps) or users[0].count % 2:
            return None
        written = {ref.buffer for ref, is_write in references((self.loops[0],)) if is_write} - set(self.buffers)
        sources = {ref.buffer for ref, is_write in references(users[0].read) if not is_write}
        return None if sources & written else users[0]

    def _spread(self, k_steps: KSteps) -> Iterator[Statement]:
        """Reads each k-step while the one before it multiplies, also across the barrier, and copies between them."""
        last = k_steps.count - 1
        # With two stages, this step's copies are awaited at its own end, so none may start late.
        parts = last if self.stages > 2 else 1
        for number in range(k_steps.count):
            if number == last:
                yield self._next_stage()
                yield from self._make_ready()
            yield self._read(k_steps, (number + 1) % k_steps.count)
            if number < parts:
                yield self._copy(number, parts)
            yield _double_buffered(Scope("multiply", k_steps.multiply), k_steps, number)

    def _read(self, k_steps: KSteps, number: int) -> Statement:
        read = Scope("read ahead", (Let(k_steps.number, ints.integer(number)), *k_steps.read))
        return self._at(self.current, _double_buffered(read, k_steps, number))

    def _copy(self, part: int, parts: int) -> Statement:
        """Starts one of `parts` even parts of a stage's copies. The last part closes the stage."""
        counts = [_constant(loop.stop) for loop in self.fetch.copies]
        first, end = (sum(counts) * number // parts for number in (part, part + 1))
        body: list[Statement] = []
        for loop, total in zip(self.fetch.copies, counts):
            *decode, copy = loop.body
            assert isinstance(copy, Copy)
            if max(first, 0) < min(end, total):
                copy = self._at(self.filled, replace(copy, wanted=ints.all_of(copy.wanted, self.copying.is_inside)))
                body.append(counted_loop(loop.var, max(first, 0), min(end, total), (*decode, copy), loop.pace))
            first, end = first - total, end - total
        if part == parts - 1 and self.fetch.copies:
            body += [Commit(), *self.copying.advance(), *self._turn(self.filled), *self._locate()]
        return Scope("copy ahead", (*self.copying.visit(), *body))

    def _locate(self) -> Body:
        """Loads the subscripts of the next stage's copies, which then have a whole step in which to arrive."""
        subscripts = self.fetch.subscripts
        return (Scope("locate", (*self.copying.visit(clamped=True), *subscripts)),) if subscripts else ()

    def _make_ready(self) -> Body:
        """Waits for the next stage, finishes its tiles, and makes them visible to the block."""
        produce = self._at(self.current, Scope("produce", (*self.producing.visit(), *self.fetch.produce)))
        move_on = Scope("next fetch", tuple(self.producing.advance()))
        land = (Wait(self.ahead - 1),) if self.fetch.copies else ()  # an older GPU has no such instruction
        return *land, *((produce, move_on, self._load()) if self.fetch.produce else ()), self.barrier

    def _load(self) -> Statement:
        return Scope("load ahead", (*self.producing.visit(clamped=True), *self.fetch.loads))

    def _next_stage(self) -> Statement:
        return Scope("next stage", self._turn(self.current))

    def _turn(self, stage: _Counter) -> Body:
        return stage.add(1), stage.wrap(ints.integer(0), ints.integer(self.stages))

    def _at(self, stage: _Counter, statement: S) -> S:
        """The statement with its tiles moved to one stage of the ring."""

        def rule(ref: Ref) -> Ref:
            if ref.buffer not in self.buffers:
                return ref
            start = ints.multiply(stage.value, _aligned(ref.buffer))
            return Ref(self.buffers[ref.buffer], ints.integer(ints.add(start, ref.offset)), ref.contiguous)

        return redirect(statement, rule)


def _replacing(body: Body, old: Statement, new: Body) -> Body:
    return tuple(part for statement in body for part in (new if statement is old else (statement,)))


def _double_buffered(statement: S, k_steps: KSteps, number: int) -> S:
    def rule(ref: Ref) -> Ref:
        if ref.buffer not in k_steps.fragments:
            return ref
        return replace(ref, buffer=ref.buffer._replace(name=f"{ref.buffer.name}_{'odd' if number % 2 else 'even'}"))

    return redirect(statement, rule)


def _aligned(tile: Buffer) -> int:
    """A length that keeps every stage aligned for the widest copy."""
    return ints.ceil_div(tile.length, 16) * 16


def _constant(value: Expr) -> int:
    assert isinstance(value, Const) and isinstance(value.value, int)
    return value.value
