"""Nest -> Lanes. The result is the plain form: it has no pipelines and no barriers yet."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusec.ir import integers as ints
from fusec.ir import nest as tiled
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Var, apply, cast, identity, transform
from fusec.ir.graph import Affine, Gather, Index, Position, Read, indices_in, substitute
from fusec.ir.lanes import (
    BLOCK,
    THREAD,
    Body,
    Buffer,
    Let,
    Load,
    Loop,
    Mma,
    Pace,
    Ref,
    Scope,
    Shuffle,
    Space,
    Statement,
    Store,
    when,
)
from fusec.ir.layout import Digit, Layout, count
from fusec.ir.nest import Contract, Fold, Map, Nest, Reduce, Tile, TileRead
from fusec.passes.addressing import Addressing
from fusec.passes.atoms import Covering
from fusec.passes.layouts import Layouts
from fusec.passes.moves import Mover
from fusec.passes.pipeline import Fetch, Slices

LONGEST_UNROLLED_SUM = 32


class Lowering:
    def __init__(self, nest: Nest, address: Addressing, layouts: Layouts) -> None:
        self.address, self.layouts, self.move = address, layouts, Mover(address, layouts)
        self.partial_sums: dict[Reduce, Ref] = {}
        self.setup = list(self._grid(nest))
        work = (*self._statements(nest.body), *self._mirror(nest))
        self.body: Body = (*address.definitions.values(), *self.setup, *work)

    def _grid(self, nest: Nest) -> Iterator[Let]:
        address, plain = self.address, [index for index in nest.grid if index not in nest.mirrored]
        counts = [address.tile_count(index) for index in plain]
        block: ints.Int = cast(BLOCK, address.offset_type)
        if nest.mirrored:
            # Going round the diagonals in turn meets each unordered pair of tiles once.
            side = address.tile_count(nest.mirrored[0])
            pair, block = ints.digits_of(block, [ints.quotient(ints.multiply(side, ints.add(side, 1)), 2), 0])
            row, diagonal = ints.digits_of(pair, [side, 0])
            for index, number in zip(nest.mirrored, (row, ints.modulo(ints.add(row, diagonal), side))):
                yield Let(address.tile_number(index), ints.integer(number))
        for index, number in zip(plain, ints.digits_of(block, counts)):
            yield Let(address.tile_number(index), ints.integer(number))

    def _mirror(self, nest: Nest) -> Iterator[Statement]:
        if nest.mirrored:
            store, (left, right) = nest.body[-1], nest.mirrored
            image = substitute(nest.result, {left: Affine.of(right), right: Affine.of(left)})
            assert isinstance(store, Map) and isinstance(image, Read)
            is_off_diagonal = apply("not_equal", *map(self.address.tile_number, nest.mirrored))
            yield Scope("mirror", (when(is_off_diagonal, (self._map(store, image),)),))

    def _statements(self, body: tiled.Body) -> Iterator[Statement]:
        for statement in body:
            match statement:
                case tiled.Loop():
                    yield self._loop(statement)
                case Fold(Contract(target), inner):
                    yield self._start(self.move.in_registers[target], "add")
                    yield from self._statements(inner)
                    yield from self._publish(target)
                case Fold(Reduce() as step, inner):
                    yield from self._fold_reduce(step, inner)
                case Contract():
                    yield from self._contract(self.layouts.coverings[statement])
                case Map() if statement.is_fetch and not self.address.target.is_simd:
                    yield self._fetch(statement)
                case Map():
                    yield self._map(statement, statement.target)
                case Reduce():
                    yield self._reduce(statement)

    def _loop(self, loop: tiled.Loop) -> Statement:
        number, trips = self.address.tile_number(loop.index), self.address.tile_count(loop.index)
        start, stop = (ints.integer(bound, number.dtype) for bound in (0, trips))
        if loop.share:
            share, shares = self.address.tile_number(loop.share), self.address.extent(loop.share.size)
            ends = [ints.multiply(cast(stop, DType.INT64), ints.add(share, end)) for end in (0, 1)]
            start, stop = Var(f"{number}_start", number.dtype), Var(f"{number}_stop", number.dtype)
            for bound, end in zip((start, stop), ends):
                self.setup.append(Let(bound, cast(ints.binary("quotient", end, shares), number.dtype)))
        return Loop(number, start, stop, tuple(self._statements(loop.body)))

    # Map

    def _map(self, operation: Map, target: Tile | Read) -> Statement:
        layout = self.layouts.of[operation]
        loads, prelude, value = self._evaluate(operation, {})
        store = self.move.store(target, layout, prelude, self._zeroed(operation, value))
        return Scope("map", self._each_vector(operation, loads + store))

    def _fetch(self, operation: Map) -> Fetch:
        """A staging Map in three parts, which a pipeline may run at different times."""
        tile, layout = operation.target, self.layouts.of[operation]
        assert isinstance(tile, Tile)
        copies: tuple[Loop, ...] = ()
        loads: Body = ()
        arrived: dict[Expr, Expr] = {}
        if main := self.layouts.copied_ahead(operation):
            number = Var("copy", DType.INT32)
            body = (*self.address.decode(number, layout.registers), self.move.copy_ahead(main, tile, layout))
            copies = (Loop(number, ints.integer(0), ints.integer(count(layout.registers)), body, Pace.UNROLLED),)
            arrived[main] = self.move.owned(tile, layout)
        for read in operation.reads:
            if read != main:
                footprint = layout.along(indices_in(read))
                load, registers = self.move.load(read, footprint)
                loads += self.address.loops(footprint.registers, load)
                arrived[read] = Load(registers)
        _, prelude, value = self._evaluate(operation, arrived)
        store = self.move.store(tile, layout, prelude, self._zeroed(operation, value))
        produce = () if operation.value == main else (Scope("map", self.address.loops(layout.registers, store)),)
        return Fetch((self.move.in_shared[tile],), copies, loads, produce)

    def _each_vector(self, operation: Map | Reduce, body: Body) -> Body:
        """Batches that lie wholly past an extent are skipped. The branches are there to hold back their loads."""
        address, registers = self.address, self.layouts.of[operation].registers
        digit, batches = self.layouts.batches(operation)
        if digit is None or digit.index is None:
            return address.loops(registers, body)
        body, size = address.loops(tuple(each for each in registers if each != digit), body), digit.size // batches
        guarded = []
        for first in range(0, digit.size, size):
            batch = Loop(address.counter(digit), ints.integer(first), ints.integer(first + size), body, Pace.UNROLLED)
            position = ints.add(address.origin(digit.index), first * digit.step)
            guarded.append(when(ints.less(position, address.extent(digit.index.size)), (batch,)))
        return tuple(guarded)

    def _zeroed(self, operation: Map, value: Expr) -> Expr:
        """A staged tile must be 0 past the extents that are summed, and `exp(0)` or `0 * inf` is not."""
        summed = [
            own
            for contract in self.layouts.coverings
            for read in contract.tile_reads
            if read.tile == operation.target
            for own, given in zip(read.tile.indices, read.subscripts)
            if given in contract.summed and not _vanishes_outside(operation.value, own)
        ]
        is_inside = self.address.in_bounds(self.layouts.of[operation], dict.fromkeys(summed))
        return _unless(is_inside, value, Const(0, value.dtype))

    def _evaluate(self, operation: Map | Reduce, arrived: Mapping[Expr, Expr]) -> tuple[Body, Body, Expr]:
        """An operation's value: the loads of whole vectors, the Lets for each lane, and the expression."""
        layout, loads, lets, names = self.layouts.of[operation], list[Statement](), list[Statement](), {}

        def named(value: Expr) -> Var:
            lets.append(Let(variable := Var(f"v{len(lets)}", value.dtype), value))
            return variable

        reads: list[Read | TileRead] = [*operation.reads, *operation.tile_reads]
        for read in reads:
            value = arrived.get(read)
            if value is None and isinstance(read, Read) and self.layouts.moves_whole_vectors(read, layout):
                load, registers = self.move.load(read, layout.along(indices_in(read)))
                loads += load
                value = Load(registers)
            names[read] = named(value or self.move.element(read, layout))

        def rule(node: Expr) -> Expr:
            match node:
                case Read() | TileRead():
                    return names[node]
                case Gather(tensor, subscripts):
                    return self.address.gather(tensor, tuple(map(named, subscripts)))
                case Position(at):
                    return self.address.value(at, layout)
                case Var():
                    return self.address.variable(node, "scalar", node.dtype)
            return node

        result = transform(operation.value, rule)
        return tuple(loads), tuple(lets), result

    # Contract

    def _contract(self, covering: Covering) -> Iterator[Statement]:
        address, layout = self.address, covering.accumulators
        whole = sums = self.move.in_registers[covering.contract.target]
        if covering.passes:
            sums = self.move.allocate("sums", whole.dtype, Space.PRIVATE, layout.slots)
        reads: Body = ()
        fragments = []
        for operand, operand_layout in zip(covering.operands, (covering.a, covering.b)):
            load, registers = self.move.load_fragment(operand, operand_layout, covering.contract.atom.operands)
            reads += load
            fragments.append(registers)
        multiply = address.loops(covering.repeats, self._instruction(covering, sums, *fragments), Pace.UNROLLED)

        if not address.target.is_simd and count(covering.slices) <= LONGEST_UNROLLED_SUM:
            number = Var("slice", DType.INT32)
            reads = address.decode(number, covering.slices) + reads
            yield Slices(number, count(covering.slices), tuple(each.buffer for each in fragments), reads, multiply)
            return
        body = address.loops(covering.slices, reads + multiply, Pace.SERIAL)
        if covering.passes:
            near, far = address.slot(sums, layout), address.slot(whole, covering.c)
            take, put = (
                address.each_slot(layout, (Store(a, Load(b)),), Pace.UNROLLED) for a, b in [(near, far), (far, near)]
            )
            body = address.loops(covering.passes, take + body + put)
        yield Scope("contract", body)

    def _instruction(self, covering: Covering, sums: Buffer, a: Ref, b: Ref) -> Body:
        if covering.contract.atom.instruction:
            operands = zip((sums, a.buffer, b.buffer), (covering.accumulators, covering.a, covering.b))
            return (
                Mma(covering.contract.atom, *(self.address.slot(*each, only=covering.repeats) for each in operands)),
            )
        c = self.address.slot(sums, covering.accumulators)
        return self.move.lanewise(covering.c, (Store(c, apply("add", Load(c), apply("multiply", Load(a), Load(b)))),))

    # Reduce, and the ends of sums

    def _fold_reduce(self, step: Reduce, body: tiled.Body) -> Iterator[Statement]:
        """Each thread sums what it holds; lanes of a vector, then threads, meet only once the loops are over."""
        layout, total = self.layouts.of[step], self.move.in_registers[step.target]
        kept = self.layouts.in_registers[step.target]
        lanes = kept._replace(vector=layout.vector)
        partial = total if lanes == kept else self.move.allocate("partial", total.dtype, Space.PRIVATE, lanes.slots)
        self.partial_sums[step] = self.address.slot(partial, lanes)
        yield self._start(partial, step.reducer)
        yield from self._statements(body)
        if partial != total:
            lane = Load(self.address.slot(partial, lanes, only=lanes.digits))
            combine = _accumulate(self.address.slot(total, kept), step.reducer, lane)
            yield self._start(total, step.reducer)
            yield Scope("sum the lanes", self.address.loops(lanes.vector + lanes.registers, (combine,)))
        shuffles, rounds = layout.exchanges(step.summed, self.address.target.warp)
        if shuffles:
            own = self._any_slot(total)
            combines = (_accumulate(own, step.reducer, Shuffle(Load(own), distance)) for distance in shuffles)
            yield Scope("sum the warp", self._every_slot(total, *combines))
        for distance, size in rounds:
            yield from self._sum_threads(total, step.reducer, distance, size, count(layout.threads))
        yield from self._publish(step.target)

    def _reduce(self, step: Reduce) -> Statement:
        layout = self.layouts.of[step]
        loads, prelude, value = self._evaluate(step, {})
        total = Load(self.partial_sums[step])
        updated = _unless(self.address.in_bounds(layout, step.summed), apply(step.reducer, total, value), total)
        add = self.move.lanewise(layout, (*prelude, Store(total.source, updated)))
        return Scope("reduce", self._each_vector(step, loads + add))

    def _sum_threads(self, total: Buffer, reducer: str, distance: int, size: int, busy: int) -> Iterator[Statement]:
        """Every thread gets the sum over the `size` threads that are `distance` apart, in one fixed order."""
        threads, own, other = self.address.threads, self._any_slot(total), Var("other", DType.INT32)
        board = self.move.allocate("board", total.dtype, Space.SHARED, total.length * threads)
        group = ints.multiply(ints.quotient(ints.modulo(THREAD, busy), distance * size), distance * size)
        peer = ints.add(group, ints.modulo(THREAD, distance), ints.multiply(other, distance))
        mine, theirs = (
            Ref(board, ints.integer(ints.add(at, ints.multiply(own.offset, threads)))) for at in (THREAD, peer)
        )
        yield Scope("post the sums", self._every_slot(total, Store(mine, Load(own))))
        yield self._start(total, reducer)
        pace = Pace.UNROLLED if size <= LONGEST_UNROLLED_SUM else Pace.SERIAL
        add = self._every_slot(total, _accumulate(own, reducer, Load(theirs)))
        yield Scope("sum the block", (Loop(other, ints.integer(0), ints.integer(size), add, pace),))

    def _start(self, sums: Buffer, reducer: str) -> Statement:
        return Scope("start a sum", self._every_slot(sums, Store(self._any_slot(sums), identity(reducer, sums.dtype))))

    def _publish(self, tile: Tile) -> Iterator[Statement]:
        if tile in self.move.in_shared:
            layout = self.layouts.in_registers[tile]
            place = self.move.owned(tile, layout)
            store = Store(place.source, self.move.element(TileRead(tile, tile.indices), layout), place.mask)
            yield Scope("share", self.address.each_slot(layout, (store,)))

    def _any_slot(self, buffer: Buffer) -> Ref:
        return self.address.slot(buffer, self._flat(buffer))

    def _every_slot(self, buffer: Buffer, *body: Statement) -> Body:
        return self.address.each_slot(self._flat(buffer), body)

    def _flat(self, buffer: Buffer) -> Layout:
        """All slots in a row, whatever they stand for."""
        target = self.address.target
        width = min(buffer.length & -buffer.length, target.vector_bytes // 8) if target.is_simd else 1
        return Layout((Digit(None, width, 1),) if width > 1 else (), (Digit(None, buffer.length // width, width),))


def _vanishes_outside(expr: Expr, index: Index) -> bool:
    """Whether `expr` is sure to be 0 where the loads along `index` are masked off."""
    if isinstance(expr, Apply) and expr.operator in ("add", "subtract", "multiply", "negative", "cast"):
        return all(_vanishes_outside(argument, index) for argument in expr.arguments)
    return isinstance(expr, Read) and index in indices_in(expr)


def _accumulate(total: Ref, reducer: str, term: Expr) -> Store:
    return Store(total, apply(reducer, Load(total), term))


def _unless(is_inside: Expr, value: Expr, otherwise: Expr) -> Expr:
    return value if is_inside == TRUE else apply("select", is_inside, value, otherwise)
