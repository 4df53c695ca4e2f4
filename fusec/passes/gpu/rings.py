"""Rings of stages in shared memory, which are filled some steps ahead of the loop nest that uses them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, Var, cast
from fusec.ir.lanes import (
    Barrier,
    Body,
    Buffer,
    Commit,
    Copy,
    Let,
    Loop,
    Ref,
    S,
    Scope,
    Space,
    Statement,
    Wait,
    counted_loop,
    redirect,
    references,
)
from fusec.ir.lanes.hopper import Arrival, MmaGroup, MmaWait, OpenSignals, Refill
from fusec.ir.lanes.plain import Fetch, KSteps
from fusec.passes.gpu.cursors import Counter, Cursor
from fusec.passes.gpu.waits import carry_last_wait


class Ring(ABC):
    """While a step computes on one stage, copies for a later step fill one before it.

    With three stages or more, a warpgroup's last products run on into the next step.
    """

    def __init__(self, loops: list[Loop], fetch: Fetch, stages: int, barrier: Barrier, name: str) -> None:
        self.loops, self.fetch, self.stages, self.barrier, self.name = loops, fetch, stages, barrier, name
        self.work = tuple(statement for statement in loops[-1].body if not isinstance(statement, Fetch))
        self.last_wait: MmaWait | None = None
        if stages > 2 and (carried := carry_last_wait(self.work)):
            self.work, self.last_wait = carried
        self.buffers = {tile: tile._replace(length=_aligned(tile) * stages) for tile in fetch.tiles}
        self.copying = Cursor(f"{name}_copy", loops)
        self.filled, self.current = (Counter(f"{name}_{role}", DType.INT32) for role in ("filled", "current"))

    def opening(self) -> Body:
        """What the kernel does for the ring once, at its start."""
        return ()

    @abstractmethod
    def nest(self) -> Body:
        """The statements that replace the loops."""

    def _around(self, inner: Body) -> Body:
        """The outer loops, with `inner` in place of the innermost."""
        for outer, loop in reversed(list(pairwise(self.loops))):
            inner = (replace(outer, body=_replacing(outer.body, loop, inner)),)
        return inner

    def _steps(self, before: Body, copy: Statement, after_first: type[Statement], last: Statement) -> Body:
        """The innermost loop. Its `copy` follows the first statement of a kind, or else comes before the work."""
        work = [self._at(self.current, statement) for statement in self.work]
        work.insert(next((at + 1 for at, each in enumerate(work) if isinstance(each, after_first)), 0), copy)
        loop = replace(self.loops[-1], body=(*before, *work, last))
        if not self.last_wait:
            return (loop,)
        # Without a wait before the loop too, the compiler may start the sums where products seem to be running.
        return replace(self.last_wait, operands=()), loop, self._at(self.current, self.last_wait)

    def _turn(self, stage: Counter) -> Body:
        return stage.add(1), stage.wrap(ints.integer(0), ints.integer(self.stages))

    def _at(self, stage: Counter, statement: S) -> S:
        """The statement with its tiles moved to one stage of the ring."""

        def rule(ref: Ref) -> Ref:
            if ref.buffer not in self.buffers:
                return ref
            start = ints.multiply(stage.value, _aligned(ref.buffer))
            return Ref(self.buffers[ref.buffer], ints.integer(ints.add(start, ref.offset)), ref.contiguous)

        return redirect(statement, rule)


class ThreadRing(Ring):
    """The threads fill it. A step's one barrier makes the next stage visible, and proves that an earlier one is no
    longer read: the one before this, or the one before that if products run on."""

    def __init__(self, loops: list[Loop], fetch: Fetch, stages: int, barrier: Barrier, name: str) -> None:
        super().__init__(loops, fetch, stages, barrier, name)
        self.producing, self.ahead = Cursor(f"{name}_produce", loops), stages - (2 if self.last_wait else 1)

    def nest(self) -> Body:
        if not (k_steps := self._k_steps_to_read_ahead()):
            steps = self._steps(self._make_ready(self._load()), self._copy(0, 1), MmaGroup, self._next_stage())
            return (*self._prologue(), *self._around(steps))
        step = _replacing(self.work, k_steps, tuple(self._spread(k_steps)))
        # Each run of the innermost loop reads its first k-step anew, which frees those registers between runs.
        steps = self._read(k_steps, 0), replace(self.loops[-1], body=step)
        return (*self._prologue(), *self._make_ready(), *self._around(steps))

    def _prologue(self) -> Body:
        zero = ints.integer(0)
        setup = (*self.copying.start(), *self.producing.start(), self.filled.set(zero), self.current.set(zero))
        fill = counted_loop(Var("ahead", DType.INT32), 0, self.ahead, (self._copy(0, 1),))
        # The barrier keeps an earlier run of the nest from still reading the ring.
        return self.barrier, Scope("fill the pipeline", (*setup, self._load(), *self._locate(), fill))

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
        # A load that crossed the loop's end might be awaited there, only for its value to change registers.
        yield self._load()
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

    def _make_ready(self, *next_loads: Statement) -> Body:
        """Waits for the next stage, finishes its tiles, starts any `next_loads`, and makes the tiles visible."""
        produce = self._at(self.current, Scope("produce", (*self.producing.visit(), *self.fetch.produce)))
        move_on = Scope("next fetch", tuple(self.producing.advance()))
        land = (Wait(self.ahead - 1),) if self.fetch.copies else ()  # an older GPU has no such instruction
        return *land, *((produce, move_on, *next_loads) if self.fetch.produce else ()), self.barrier

    def _load(self) -> Statement:
        return Scope("load ahead", (*self.producing.visit(clamped=True), *self.fetch.loads))

    def _next_stage(self) -> Statement:
        return Scope("next stage", self._turn(self.current))


class BulkRing(Ring):
    """The copy engine fills it, and only warpgroups' products read it. It has no barrier, so the warpgroups drift apart
    and one multiplies while another does the rest. The last warp to leave a stage has it refilled."""

    def __init__(self, loops: list[Loop], fetch: Fetch, stages: int, barrier: Barrier, name: str) -> None:
        super().__init__(loops, fetch, stages, barrier, name)
        self.signals = Buffer(f"{name}_signals", DType.UINT64, Space.SHARED, 2 * stages)
        self.parity = Counter(f"{name}_parity", DType.INT32)

    def opening(self) -> Body:
        """The signals keep their state, so each run of the nest goes on at the stage where the last has ended."""
        zero = ints.integer(0)
        return OpenSignals(Ref(self.signals, zero)), self.current.set(zero), self.parity.set(zero)

    def nest(self) -> Body:
        fill = counted_loop(Var("ahead", DType.INT32), 0, self.stages - 1, (self._refill(None),))
        prologue = Scope("fill the pipeline", (*self.copying.start(), self.filled.set(self.current.value), fill))
        arrival = Arrival(Ref(self.signals, self.current.value), self.parity.value)
        refill = self._refill(Ref(self.signals, self.filled.value).shifted(self.stages))
        has_wrapped = cast(ints.less(self.current.value, 1), DType.INT32)
        flip = self.parity.set(ints.binary("bitwise_xor", self.parity.value, has_wrapped))
        next_stage = Scope("next stage", (*self._turn(self.current), flip))
        # If products run on, only a step's first wait proves that the stage before is no longer read.
        steps = self._steps((arrival,), refill, MmaWait if self.last_wait else MmaGroup, next_stage)
        return self.barrier, prologue, *self._around(steps)

    def _refill(self, departures: Ref | None) -> Statement:
        copies = tuple([self._at(self.filled, each) for each in self.fetch.bulk])
        refill = Refill(Ref(self.signals, self.filled.value), departures, self.copying.is_inside, copies)
        return Scope("copy ahead", (*self.copying.visit(), refill, *self.copying.advance(), *self._turn(self.filled)))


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
