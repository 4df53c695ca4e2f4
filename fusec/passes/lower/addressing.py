"""From layouts to addresses and masks, and the kernel parameters that they need."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Expr, Var, apply, cast, either
from fusec.ir.graph import Affine, Gather, Index, Position, Read, Size, Tensor
from fusec.ir.integers import Int
from fusec.ir.lanes import THREAD, Body, Buffer, Let, Load, Pace, Ref, Space, Store, counted_loop
from fusec.ir.layout import Digit, Digits, Layout, count
from fusec.ir.nest import Contract, Nest, operations
from fusec.ir.nest.tile_scheduler import RANK
from fusec.ir.nodes import value_class
from fusec.ir.target import Target
from fusec.passes.facts import Facts


@value_class
class AddressOf:
    """The address of one element of a tensor."""

    tensor: Tensor
    element: tuple[int, ...]


@value_class
class StrideOf:
    """The distance in elements that a step of `factors` along a tensor's axes goes."""

    tensor: Tensor
    factors: tuple[int, ...]


@value_class
class ExtentOf:
    size: Size


@value_class
class MultiplierOf:
    """The multiplier that, with a ShiftOf, divides by the number of tiles in an extent."""

    size: Size
    tile: int


@value_class
class ShiftOf:
    size: Size
    tile: int


Parameter = AddressOf | StrideOf | ExtentOf | MultiplierOf | ShiftOf | Var | int
"""What a call has to pass; a Var is one of the Graph's scalars."""


class Addressing:
    """Writes the integer arithmetic of one kernel, and collects the parameters, variables and buffers that it uses."""

    def __init__(self, nest: Nest, threads: int, facts: Facts, target: Target, counter_type: DType) -> None:
        self.threads, self.facts, self.target = threads, facts, target
        self.tiles, self.looped, self.counter_type = nest.tiles, nest.looped, counter_type
        steps = [operation for operation, _ in operations(nest.body) if not isinstance(operation, Contract)]
        tensors = [access.tensor for access in (*nest.results, *(each for step in steps for each in step.loads))]
        is_wide = any(map(facts.needs_wide_offsets, tensors))
        self.offset_type = DType.INT64 if is_wide else self.counter_type
        self.parameters: dict[Parameter, Buffer | Var] = {}
        self.definitions: list[Let] = []
        """The variables that the kernel defines at its start."""
        self.ways: dict[Index, Int] = {}
        """For each split, the number of blocks that divide the loop for this block's tile."""
        self.cluster = nest.scheduler.cluster
        self._names: dict[Expr, Var] = {}
        self._buffers: list[Buffer] = []
        self._stops: dict[Size, Expr] = {}

    def allocate(self, name: str, dtype: DType, space: Space, length: int) -> Buffer:
        self._buffers.append(Buffer(f"{name}{len(self._buffers)}", dtype, space, length))
        return self._buffers[-1]

    # Parameters are named by their order, so that steps of the same form give the same source.

    def variable(self, parameter: Parameter, prefix: str, dtype: DType) -> Var:
        variable = self.parameters.setdefault(parameter, Var(f"{prefix}{len(self.parameters)}", dtype))
        assert isinstance(variable, Var)
        return variable

    def pointer(self, tensor: Tensor, element: tuple[int, ...]) -> Buffer:
        fresh = Buffer(f"array{len(self.parameters)}", tensor.dtype, Space.GLOBAL)
        buffer = self.parameters.setdefault(AddressOf(tensor, element), fresh)
        assert isinstance(buffer, Buffer)
        return buffer

    def extent(self, size: Size) -> Int:
        known = self.facts.extents[size]
        if size in self._stops:
            return self._stops[size]
        return known.bound if known.is_exact else self.variable(ExtentOf(size), "extent", self.offset_type)

    def stop_at(self, index: Index, stop: Expr) -> Store:
        """From here on, the index's loop and its masks take it to end at `stop`, if that is before its extent."""
        self._stops.pop(index.size, None)
        place = Ref(self.allocate("stop", self.offset_type, Space.PRIVATE, 1), ints.integer(0))
        within = ints.binary("maximum", ints.binary("minimum", stop, self.extent(index.size)), 0)
        self._stops[index.size] = Load(place)
        return Store(place, cast(within, self.offset_type))

    def stride(self, tensor: Tensor, factors: tuple[int, ...]) -> Int:
        order, is_contiguous, *_ = self.facts.memory(tensor)
        if is_contiguous and abs(factors[order[0]]) <= 2 and not any(factors[axis] for axis in order[1:]):
            return factors[order[0]]
        return self.variable(StrideOf(tensor, factors), "stride", self.offset_type)

    def number(self, value: int) -> Int:
        """A whole number in a subscript. Any but the smallest is a parameter, as it may change from call to call."""
        return value if abs(value) <= 2 else self.variable(value, "number", DType.INT64)

    def named(self, name: str, value: Int) -> Int:
        """A variable for a value that is fixed from the kernel's start."""
        if isinstance(value, int | Var):
            return value
        if value not in self._names:
            self._names[value] = Var(f"{name}{len(self._names)}", value.dtype)
            self.definitions.append(Let(self._names[value], value))
        return self._names[value]

    # Coordinates. Each is a thread's own start plus steps common to all threads; keeping those apart saves registers.

    def tile_number(self, index: Index) -> Var:
        return Var(index.name, self.offset_type)

    def is_last_in_cluster(self) -> Expr:
        return ints.binary("equal", self.tile_number(RANK), self.cluster - 1)

    def tile_count(self, index: Index) -> Int:
        return self._tiles_in(index.size, self.tiles[index])

    def _tiles_in(self, size: Size, tile: int) -> Int:
        tiles = ints.quotient(ints.add(self.extent(size), tile - 1), tile)
        return tiles if size in self._stops else self.named("tiles", tiles)

    def digits(self, value: Int, radices: Sequence[tuple[Size, int]]) -> list[Int]:
        """Splits `value` in mixed radices, each the number of tiles in an extent. Reciprocals replace divisions."""
        digits = []
        for size, tile in radices[:-1]:
            radix = self._tiles_in(size, tile)
            if isinstance(radix, int) or self.offset_type is DType.INT64:
                rest = ints.quotient(value, radix)
            else:
                multiplier = self.variable(MultiplierOf(size, tile), "multiplier", DType.UINT32)
                wide = [cast(each, DType.UINT64) for each in (cast(ints.integer(value), DType.UINT32), multiplier)]
                high = cast(apply("shift_down", apply("multiply", *wide), Const(31, DType.UINT64)), DType.UINT32)
                shift = self.variable(ShiftOf(size, tile), "shift", DType.UINT32)
                rest = cast(apply("shift_down", high, shift), DType.INT32)
            digits.append(ints.subtract(value, ints.multiply(rest, radix)))
            value = rest
        return [*digits, value]

    def counter(self, digit: Digit) -> Var:
        """The variable of a digit's loop. It is named after the digit, so it drives every layout that has it."""
        return Var(f"{digit.index or 'slot'}_{digit.step}", self.counter_type)

    def thread_digits(self, layout: Layout) -> list[Int]:
        sizes: list[Int] = [digit.size for digit in layout.threads]
        return ints.digits_of(THREAD, sizes, fits=count(layout.threads) == self.threads)

    def own_start(self, layout: Layout, index: Index) -> Int:
        """A thread's first position along an index, within the tile."""
        digits = zip(layout.threads, self.thread_digits(layout))
        return self.named(
            "own", ints.add(*(ints.multiply(at, each.step) for each, at in digits if each.index == index))
        )

    def steps(self, layout: Layout, index: Index) -> Int:
        digits = layout.outer + layout.registers + layout.vector
        return ints.add(*(ints.multiply(self.counter(each), each.step) for each in digits if each.index == index))

    def origin(self, index: Index) -> Int:
        return ints.multiply(self.tile_number(index), self.tiles[index]) if index in self.looped else 0

    def start(self, layout: Layout, index: Index) -> Int:
        """A thread's first position along an index, within the extent."""
        return ints.add(self.origin(index), self.own_start(layout, index))

    def coordinate(self, layout: Layout, index: Index) -> Int:
        return ints.add(self.own_start(layout, index), self.steps(layout, index))

    def value(self, at: Affine, layout: Layout) -> Expr:
        terms = (
            ints.multiply(self._wide(part(layout, index)), self.number(factor))
            for index, factor in at.terms
            for part in (self.start, self.steps)
        )
        return self._wide(ints.add(*terms, self.number(at.offset)))

    # Masks.

    def in_tile(self, layout: Layout, indices: Iterable[Index]) -> Expr:
        overshot = [index for index in indices if layout.reach(index) > self.tiles[index]]
        return ints.all_of(*(ints.less(self.coordinate(layout, index), self.tiles[index]) for index in overshot))

    def in_bounds(self, layout: Layout, indices: Iterable[Index]) -> Expr:
        """The mask of the elements that are inside both the tile and the extents."""
        indices = list(indices)
        ragged = [index for index in indices if self.facts.extents[index.size].multiple % self.tiles[index]]
        room = {index: ints.subtract(self.extent(index.size), self.start(layout, index)) for index in ragged}
        inside = [ints.less(self.steps(layout, index), room[index]) for index in ragged]
        return ints.all_of(self.in_tile(layout, indices), *inside)

    def is_clear(self, layout: Layout, indices: Sequence[Index]) -> Expr | None:
        """A condition, the same in all threads, that none of them is out of bounds. It is None if some always are."""
        if self.in_tile(layout, indices) != TRUE:
            return None
        return ints.all_of(
            *[ints.less(ints.add(self.origin(i), self.tiles[i] - 1), self.extent(i.size)) for i in indices]
        )

    def owns(self, layout: Layout) -> Expr:
        """A mask that is true in exactly one of the threads that hold each element."""
        busy = count(layout.threads)
        copies = [value for digit, value in zip(layout.threads, self.thread_digits(layout)) if digit.index is None]
        return ints.all_of(ints.less(THREAD, busy) if busy < self.threads else TRUE, *(ints.less(c, 1) for c in copies))

    # Elements.

    def in_memory(self, read: Read, layout: Layout, steps: Mapping[Index, Int] | None = None) -> Ref:
        """An element in main memory. `steps`, if given, stand in for the layout's own."""
        buffer = self.pointer(read.tensor, tuple(at.offset for at in read.subscripts))
        steps = steps or {index: self.steps(layout, index) for index in self.facts.order(read)}
        strides = {}
        decoded = []
        for index in reversed(self.facts.order(read)):
            factors = read.factors(index)
            if len(pieces := index.pieces) == 1:
                strides[index] = self.stride(read.tensor, factors)
                continue
            position = ints.add(self.start(layout, index), steps[index])
            for piece, digit in zip(pieces, self.digits(position, [(piece.size, 1) for piece in pieces])):
                if any(own := tuple(n * (size == piece.size) for n, size in zip(factors, read.tensor.shape))):
                    decoded.append((digit, self.stride(read.tensor, own)))
        parts = [(self.start(layout, index), stride) for index, stride in strides.items()]
        parts += [(steps[index], stride) for index, stride in strides.items()]
        offset = ints.add(*(ints.multiply(part, stride) for part, stride in decoded + parts))
        is_contiguous = any(strides.get(digit.index) == 1 for digit in layout.vector if digit.index)
        return Ref(buffer, ints.integer(offset), is_contiguous)

    def gather(self, access: Gather, subscripts: Sequence[Expr], layout: Layout, inside: Container[Index]) -> Load:
        """An element at these values of its subscripts, which may be so far out of bounds that the offset wraps.

        The indices that are `inside` are known to be within their own extents.
        """
        tensor, offset, checks = access.tensor, ints.integer(0, self.offset_type), list[Expr]()
        for axis, (at, size) in enumerate(zip(subscripts, tensor.shape)):
            stride = self.stride(tensor, tuple(int(other == axis) for other in range(len(subscripts))))
            offset = ints.binary("add", offset, ints.binary("multiply", cast(at, self.offset_type), stride))
            checks.append(self._is_within(access.subscripts[axis], at, size, inside))
        buffer, mask = self.pointer(tensor, (0,) * len(subscripts)), ints.all_of(*checks)
        along = self.facts.contiguous_run(access)[0] if self.target.device == "cpu" else None
        if not along or [digit.index for digit in layout.vector] != [along]:
            return Load(Ref(buffer, offset), mask)
        (digit,), axis = layout.vector, self.facts.memory(tensor).order[0]
        if checks[axis] != TRUE:
            # A masked load is slow where no memory is mapped, so one that wants no lane goes to the tensor's start.
            lane = self._wide(self.counter(digit))
            first, end = ints.subtract(subscripts[axis], lane), self.extent(tensor.shape[axis])
            checks[axis] = ints.all_of(ints.less(-digit.size, first), ints.less(first, end))
            start = either(ints.all_of(*checks), ints.binary("subtract", offset, lane), Const(0, DType.INT64))
            offset = ints.binary("add", start, lane)
        return Load(Ref(buffer, offset, contiguous=True), mask)

    def _is_within(self, subscript: Expr, value: Expr, size: Size, inside: Container[Index]) -> Expr:
        """A subscript that is a plain index is never negative, and is as narrow as an offset."""
        if not (isinstance(subscript, Position) and (index := subscript.at.index)):
            return ints.all_of(ints.less(-1, value), ints.less(value, self.extent(size)))
        if index in inside and (index.size == size or self.facts.bound(index) <= self.facts.extents[size].multiple):
            return TRUE
        return ints.less(cast(value, self.offset_type), self.extent(size))

    def in_shared(self, buffer: Buffer, strides: Iterable[int], at: Iterable[Index | int], layout: Layout) -> Ref:
        pairs = list(zip(at, strides))
        constant = sum(each * stride for each, stride in pairs if isinstance(each, int))
        parts = (self.own_start, self.steps)
        terms = [
            ints.multiply(part(layout, i), stride) for part in parts for i, stride in pairs if isinstance(i, Index)
        ]
        offset = ints.add(*terms, constant)
        steps = [sum(stride for each, stride in pairs if each == digit.index) for digit in layout.vector]
        return Ref(buffer, ints.integer(offset), steps == [1])

    def slot(self, buffer: Buffer, layout: Layout, only: Digits | None = None) -> Ref:
        """A thread's own element. With `only`, the other digits are taken as 0."""
        terms, weight = [], 1
        for digit in layout.vector + layout.registers:
            if only is None or digit in only:
                terms.append(ints.multiply(self.counter(digit), weight))
            weight *= digit.size
        return Ref(buffer, ints.integer(ints.add(*reversed(terms))), bool(layout.vector) and only is None)

    def slot_as(self, buffer: Buffer, held: Layout, wanted: Layout) -> Ref:
        """The slot of the `held` layout with the element that is `wanted`. The two layouts have the same threads."""
        terms, weight = [], 1
        for index, size, step in held.vector + held.registers:
            assert index is not None
            terms.append(ints.multiply(ints.modulo(ints.quotient(self.steps(wanted, index), step), size), weight))
            weight *= size
        return Ref(buffer, ints.integer(ints.add(*terms)))

    # Loops.

    def loops(self, digits: Digits, body: Body, pace: Pace = Pace.UNROLLED) -> Body:
        """Nests `body` in loops over digits, unrolled by default because registers can only be named by constants."""
        for digit in digits:
            body = (counted_loop(self.counter(digit), 0, digit.size, body, pace),)
        return body

    def each_slot(self, layout: Layout, body: Body, pace: Pace = Pace.UNROLLED) -> Body:
        return self.loops(layout.registers, self.loops(layout.vector, body, Pace.VECTOR), pace)

    def decode(self, number: Var, digits: Digits) -> Body:
        """Sets the counters of `digits` from one number that runs over them all."""
        values = ints.digits_of(number, [digit.size for digit in digits])
        return tuple(Let(self.counter(digit), ints.integer(value)) for digit, value in zip(digits, values))

    @staticmethod
    def _wide(value: Int) -> Expr:
        return cast(ints.integer(value, DType.INT64), DType.INT64)
