"""Turns a kernel into closures that run all threads of a block, and all lanes of a vector loop, at once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.codegen.emulator import warps
from fusec.codegen.emulator.clusters import Cluster
from fusec.codegen.emulator.copy_engine import Box, CopyEngine
from fusec.codegen.emulator.memory import Memory, PrivateMemory, Races, SharedMemory, poison, uniform
from fusec.codegen.emulator.warpgroups import Warpgroups
from fusec.codegen.representation import slots
from fusec.errors import CompilerFault
from fusec.ir import lanes
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Var
from fusec.ir.integers import all_of, integer
from fusec.ir.lanes import BLOCK, THREAD, Body, Buffer, Pace, Ref, Space, hopper
from fusec.ir.lanes.kernel import Kernel
from fusec.ir.operators import compute
from fusec.ir.target import Fragment

Thunk = Callable[[], Any]
Variables = dict[str, list[Any]]
"""For each visible name, a list that holds its value."""

# These operators do the same as NumPy's ufuncs, and are ten times as quick on scalars.
_QUICK: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "plus"), operator.add),
    **dict.fromkeys(("subtract", "minus"), operator.sub),
    **dict.fromkeys(("multiply", "times"), operator.mul),
    "quotient": operator.floordiv,
    "modulo": operator.mod,
    "less": operator.lt,
    "bitwise_and": operator.and_,
}

# All threads run a Branch, and this masks the accesses of those that it leaves out.
_IN_BRANCH = Var("in branch", DType.BOOL)


def run(kernel: Kernel, blocks: int, arguments: Sequence[Any]) -> None:
    """Runs a kernel. An argument is a number or, for a pointer, the bytes of a whole allocation and an offset into
    them."""
    if blocks % kernel.cluster:
        raise CompilerFault(f"{blocks} blocks are not a whole number of clusters")
    with np.errstate(all="ignore"):
        machine = _Machine(kernel, arguments)
        for block in range(blocks):
            machine.run(block)


def _in_turn(steps: Sequence[Thunk]) -> None:
    for step in steps:
        step()


class _Machine:
    def __init__(self, kernel: Kernel, arguments: Sequence[Any]) -> None:
        self.threads = np.arange(kernel.threads, dtype=np.int32)[:, None]
        self.lanes: np.ndarray | None = None
        self.block: list[Any] = [None]
        self.groups: list[list[tuple[Thunk, Thunk]]] = [[]]
        """Asynchronous copies, each as a way to poison its target and a way to land. The last group is open."""
        self.races = Races(kernel.shared_bytes, min((each.dtype.itemsize for each, _ in kernel.shared), default=1))
        self.memories: dict[str, Memory] = {}
        self.scratch = self._allocate(kernel)
        self.warpgroups = Warpgroups(self.scratch[0], self.races)
        self.copy_engine = CopyEngine(self.warpgroups)
        self.cluster = Cluster(kernel.cluster, self.scratch[0])
        variables: Variables = {
            THREAD.name: [self.threads if kernel.threads > 1 else np.int32(0)],
            BLOCK.name: self.block,
        }
        for parameter, argument in zip(kernel.parameters, arguments, strict=True):
            if isinstance(parameter, Buffer):
                self.memories[parameter.name] = Memory(parameter, argument[0], argument[1], self.threads)
            else:
                variables[parameter.name] = [parameter.dtype.numpy.type(argument)]
        self.main = self.body(kernel.body, variables)

    def _allocate(self, kernel: Kernel) -> list[np.ndarray]:
        scratch = [arena := poison(kernel.shared_bytes)]
        races = self.races if kernel.threads > 1 else None
        for buffer, start in kernel.shared:
            self.memories[buffer.name] = SharedMemory(buffer, arena, start, self.threads, races)
        for buffer in kernel.private:
            scratch.append(poison(buffer.length * buffer.dtype.itemsize * kernel.threads))
            self.memories[buffer.name] = PrivateMemory(buffer, scratch[-1], self.threads)
        return scratch

    def run(self, block: int) -> None:
        for raw in self.scratch:
            raw[:] = poison(len(raw))
        self.block[0] = np.int32(block)
        self.cluster.begin_block()
        self.main()
        self.cluster.end_block()
        self.races.barrier()
        if any(self.groups) or self.copy_engine.under_way:
            raise CompilerFault("the kernel ends with asynchronous copies pending")
        if self.warpgroups.running:
            raise CompilerFault("the kernel ends with products running")

    def body(self, body: Body, outer: Variables) -> Thunk:
        variables = dict(outer)
        steps = [self.statement(statement, variables) for statement in body]
        return steps[0] if len(steps) == 1 else partial(_in_turn, steps)

    def statement(self, statement: lanes.Statement, variables: Variables) -> Thunk:
        match statement:
            case lanes.Let(var, expr):
                value = self.expr(expr, variables)
                holder = variables[var.name] = [None]
                return lambda: holder.__setitem__(0, value())
            case lanes.Store(target, expr, mask):
                return self.store(target, self.expr(expr, variables), mask, variables)
            case lanes.Copy():
                return self.copy(statement, variables)
            case hopper.OpenSignals(Ref(signals)):
                return partial(self.copy_engine.open, signals.name)
            case hopper.Refill():
                return self.refill(statement, variables)
            case hopper.Arrival(arrivals, expr):
                signal, parity = self.signal(arrivals, variables), self.expr(expr, variables)
                return lambda: self.copy_engine.arrive(signal(), uniform(parity()))
            case lanes.Commit():
                return lambda: self.groups.append([])
            case lanes.Wait(pending):
                return partial(self.wait, pending)
            case hopper.PeerCopy():
                return self.peer_copy(statement, variables)
            case hopper.ClusterBarrier():
                return partial(_in_turn, [partial(self.barrier, False), self.cluster.barrier])
            case lanes.Barrier(publishes):
                return partial(self.barrier, publishes)
            case hopper.WarpgroupMma(_, _, c, a, b):
                operands = [(self.memories[each.buffer.name], self.expr(each.offset, variables)) for each in (c, a, b)]
                return partial(self.warpgroups.multiply, statement, *operands)
            case hopper.MmaGroup(body):
                return partial(_in_turn, [self.warpgroups.begin_group, self.body(body, variables)])
            case hopper.MmaWait(pending):
                return partial(self.warpgroups.wait, pending)
            case lanes.Mma():
                return self.mma(statement, variables)
            case lanes.MatrixLoad():
                return self.matrix_load(statement, variables)
            case lanes.Transpose(Ref(buffer), rows):
                memory, places = self.memories[buffer.name], np.arange(buffer.length)[None, :]
                origins = places.reshape(rows, -1).T.reshape(1, -1)
                return lambda: memory.write(memory.read(origins, None), places, None)
            case lanes.Prefetch(source, mask) if len(self.threads) > 1:  # a GPU's must lie inside its array
                read, place = self.memories[source.buffer.name].read, self.place(source, mask, variables)
                return lambda: read(*place())
            case lanes.Prefetch():
                return lambda: None
            case lanes.Loop(var, _, Const(int(count)), body, Pace.VECTOR):
                self.lanes = np.arange(count, dtype=var.dtype.numpy)[None, :]
                step = self.body(body, {**variables, var.name: [self.lanes]})
                self.lanes = None
                return step
            case lanes.Loop():
                return self.loop(statement, variables)
            case lanes.Scope(_, body):
                return self.body(body, variables)
            case lanes.Edge(expr, clear, general):
                is_clear, sides = self.expr(expr, variables), [self.body(each, variables) for each in (general, clear)]
                return lambda: sides[uniform(is_clear())]()
            case lanes.Branch(condition, body):
                return self.body((lanes.Let(_IN_BRANCH, condition), *body), variables)
        raise CompilerFault(f"not a statement of Lanes: {statement}")

    def store(self, target: Ref, value: Thunk, mask: Expr, variables: Variables) -> Thunk:
        write, place = self.memories[target.buffer.name].write, self.place(target, mask, variables)
        return lambda: write(value(), *place())

    def loop(self, loop: lanes.Loop, variables: Variables) -> Thunk:
        start, stop = self.expr(loop.start, variables), self.expr(loop.stop, variables)
        holder: list[Any] = [None]
        body, number = self.body(loop.body, {**variables, loop.var.name: holder}), loop.var.dtype.numpy.type

        def run_loop() -> None:
            for holder[0] in map(number, range(uniform(start()), uniform(stop()))):
                body()

        return run_loop

    def copy(self, copy: lanes.Copy, variables: Variables) -> Thunk:
        target, source = self.memories[copy.target.buffer.name], self.memories[copy.source.buffer.name]
        zero_fills = target.buffer.space is Space.PRIVATE or source.buffer.space is Space.GLOBAL
        to = self.place(copy.target, copy.wanted if zero_fills else copy.mask, variables)
        origin = self.place(copy.source, all_of(copy.mask, copy.wanted), variables)
        run, unknown = np.arange(copy.width)[None, :], poison(8).view(target.data.dtype)[0]

        def run_copy() -> None:
            (source_offset, reads), (target_offset, writes) = origin(), to()
            if writes is not None and not writes.any():
                return
            source.check_alignment(source_offset, reads, copy.width)
            target.check_alignment(target_offset, writes, copy.width)
            write = partial(target.write, offset=target_offset + run, mask=writes)
            land = partial(write, source.read(source_offset + run, reads))
            if copy.asynchronous:
                write(unknown)
                self.groups[-1].append((partial(write, unknown), land))
            else:
                land()

        return run_copy

    def peer_copy(self, copy: hopper.PeerCopy, variables: Variables) -> Thunk:
        target, source = self.memories[copy.target.buffer.name], self.memories[copy.source.buffer.name]
        to, origin, rank = (self.expr(each, variables) for each in (copy.target.offset, copy.source.offset, copy.rank))
        run, dtype = np.arange(copy.width)[None, :], source.data.dtype

        def run_copy() -> None:
            source.check_alignment(origin(), None, copy.width)
            addresses = source.address + (origin() + run) * dtype.itemsize
            target.write(self.cluster.read(uniform(rank()), addresses, dtype), to() + run, None)

        return run_copy

    def refill(self, refill: hopper.Refill, variables: Variables) -> Thunk:
        boxes, signal, wanted = [], self.signal(refill.arrivals, variables), self.expr(refill.wanted, variables)
        for copy in refill.body:
            _, array, extents, strides, sides, leading_bits = copy.source
            axes = zip(copy.corner, extents, (integer(1), *strides))
            values = [tuple([self.expr(each, variables) for each in axis]) for axis in axes]
            ends = self.memories[copy.target.buffer.name], self.memories[array.name]
            boxes.append(Box(*ends, sides, leading_bits, self.expr(copy.target.offset, variables), values))

        def run_refill() -> None:
            if uniform(wanted()):
                self.copy_engine.refill(signal(), boxes, bool(refill.departures))

        return run_refill

    def signal(self, ref: Ref, variables: Variables) -> Thunk:
        offset = self.expr(ref.offset, variables)
        return lambda: (ref.buffer.name, uniform(offset()))

    def wait(self, pending: int) -> None:
        while len(self.groups) > pending + 1:
            for _, land in self.groups.pop(0):
                land()

    def barrier(self, publishes: bool) -> None:
        self.races.barrier()
        self.warpgroups.barrier(publishes)
        for group in self.groups:
            for keep_writing, _ in group:
                keep_writing()

    def mma(self, mma: lanes.Mma, variables: Variables) -> Thunk:
        def fragment(ref: Ref, layout: Fragment) -> tuple[Memory, Thunk]:
            offset, run = self.expr(ref.offset, variables), np.arange(slots(mma.atom, layout))[None, :]
            return self.memories[ref.buffer.name], lambda: offset() + run

        operands = list(map(fragment, (mma.c, mma.a, mma.b), (mma.atom.c, mma.atom.a, mma.atom.b)))
        sums, place = operands[0]
        return lambda: sums.write(
            warps.multiply_add(mma.atom, *(memory.read(at(), None) for memory, at in operands)), place(), None
        )

    def matrix_load(self, load: lanes.MatrixLoad, variables: Variables) -> Thunk:
        target, source = self.memories[load.target.buffer.name], self.memories[load.source.buffer.name]
        to, rows = self.expr(load.target.offset, variables), self.expr(load.source.offset, variables)
        givers, columns = warps.matrix_elements(load, len(self.threads))
        run = np.arange(givers.shape[1])[None, :]

        def run_load() -> None:
            starts = np.broadcast_to(rows(), self.threads.shape)[givers, 0]
            source.check_alignment(starts, None, 16 // source.data.itemsize)
            target.write(source.read(starts + columns, None), to() + run, None)

        return run_load

    def place(self, ref: Ref, mask: Expr, variables: Variables) -> Thunk:
        """Gives the offset and the mask, which is None if all of it is true."""
        mask = all_of(mask, _IN_BRANCH) if _IN_BRANCH.name in variables else mask
        offset, wanted = self.expr(ref.offset, variables), self.expr(mask, variables)
        promised = self.lanes if ref.contiguous else None
        if mask == TRUE and promised is None:
            return lambda: (offset(), None)

        def locate() -> tuple[Any, Any]:
            at, active = offset(), wanted()
            if promised is not None and np.count_nonzero((at - promised != (at[:, :1] if at.ndim else at)) & active):
                raise CompilerFault(f"{ref} is not contiguous")
            return at, None if np.count_nonzero(active) == active.size else active

        return locate

    def expr(self, expr: Expr, variables: Variables) -> Thunk:
        match expr:
            case Const(number, dtype):
                constant = dtype.numpy.type(number)
                return lambda: constant
            case Var(name):
                return partial(variables[name].__getitem__, 0)
            case Apply(name, (first, second)) if name in _QUICK:
                quick, left, right = _QUICK[name], self.expr(first, variables), self.expr(second, variables)
                return lambda: quick(left(), right())
            case Apply("cast", (argument,), dtype):
                value, result = self.expr(argument, variables), dtype.numpy
                return lambda: value().astype(result)
            case Apply(name, arguments, dtype):
                values, result = [self.expr(argument, variables) for argument in arguments], dtype.numpy
                return lambda: compute(name, [value() for value in values], result)[()]
            case lanes.Load(source, mask):
                read, place = self.memories[source.buffer.name].read, self.place(source, mask, variables)
                return lambda: read(*place())
            case lanes.Shuffle(shuffled, distance):
                value, partners = self.expr(shuffled, variables), self.threads[:, 0] ^ distance
                return lambda: np.broadcast_arrays(value(), self.threads)[0][partners]
            case lanes.Ballot(condition):
                value = self.expr(condition, variables)
                return lambda: warps.ballot(np.broadcast_arrays(value(), self.threads)[0])
            case lanes.QuickExp(argument):
                value, factor = self.expr(argument, variables), np.float32(0.5 / np.log(2))
                return lambda: np.square(np.exp2(value() * factor))
            case lanes.BitCount(word):
                value = self.expr(word, variables)
                return lambda: warps.bit_count(value())
        raise CompilerFault(f"not an expression of Lanes: {expr}")
