"""Gives every operation of a Nest a layout. Atoms fix those of the Contracts, and the rest follow."""

from __future__ import annotations

from itertools import accumulate, takewhile
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.graph import Index, Read
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Digit, Digits, Layout, count
from fusec.ir.nest import Contract, Map, Nest, Operation, Reduce, Schedule, Tile, TileRead, operations
from fusec.ir.target import Target
from fusec.passes.atoms import Covering, cover
from fusec.passes.facts import Facts

# Rows of a multiple of 8 elements would start in the same few banks, or cache sets.
_ROW_PADDING = 4
LOADS_IN_FLIGHT_BYTES = 256


class Addresses(NamedTuple):
    """Where the elements of a tile lie in shared memory."""

    strides: tuple[int, ...]
    length: int


class Matrices(NamedTuple):
    rows: Layout
    """Each lane stands at the start of one row."""
    digits: Digits
    """The register digits that tell the matrices of one load apart."""
    transposed: bool


class Layouts:
    """A tile stays in the registers of the threads that computed it. It is also written to shared memory if it is
    staged, or if some reader has another layout."""

    def __init__(self, nest: Nest, schedule: Schedule, facts: Facts, target: Target) -> None:
        self.tiles, self.threads, self.facts, self.target = nest.tiles, schedule.threads, facts, target
        self.operations = [operation for operation, _ in operations(nest.body)]
        self.coverings: dict[Contract, Covering] = {}
        self.of: dict[Map | Reduce, Layout] = {}
        self.in_registers: dict[Tile, Layout] = {}
        self.in_shared: dict[Tile, Addresses] = {}
        self._fastest: dict[Tile, list[Index]] = {}
        # Fragments come from shared memory, so only the other accesses care which way an atom's lanes run.
        direct = [each for each in self.operations if not isinstance(each, Contract) and not _is_staging(each)]
        self._direct_orders = [facts.order(access) for each in direct for access in self.memory_accesses(each)]

        for operation in self.operations:
            if isinstance(operation, Contract):
                self._assign_contract(operation)
        for operation in self.operations:
            if not isinstance(operation, Contract):
                self._assign(operation)

    def is_in_registers(self, read: TileRead, layout: Layout) -> bool:
        """Whether each thread of `layout` already holds the elements that it wants."""
        held = self._as_read(read)
        return held is not None and held == layout.along(read.subscripts)

    def moves_whole_vectors(self, access: Read, layout: Layout) -> bool:
        """Whether one aligned access, under one mask, serves each vector. A CPU needs no such promise."""
        if not layout.vector or self.target.is_simd:
            return False
        (digit,), (along, width) = layout.vector, self.facts.contiguous_run(access)
        fits = digit.size * access.dtype.itemsize <= self.target.vector_bytes
        return fits and along is not None and along == digit.index and gcd(width, self.tiles[along]) % digit.size == 0

    def copied_ahead(self, fetch: Map | Reduce) -> Read | None:
        """The read that is copied asynchronously into the staged tile, where the rest of the Map is applied to it."""
        if not (self.target.asynchronous_copies and isinstance(fetch, Map) and fetch.is_fetch and fetch.reads):
            return None
        main, width = self.memory_accesses(fetch)[0], count(self.of[fetch].vector)
        fills_tile = main.dtype is fetch.value.dtype and len(self.facts.order(main)) == len(fetch.domain)
        is_one_piece = width == 1 or self.moves_whole_vectors(main, self.of[fetch])
        return main if fills_tile and is_one_piece and width * main.dtype.itemsize >= 4 else None

    def matrices(self, read: TileRead, layout: Layout, dtype: DType) -> Matrices | None:
        """How a warp can load a fragment as whole matrices of 8 rows of 16 bytes, if it can."""
        row, strides = 16 // read.dtype.itemsize, dict(zip(read.subscripts, self.in_shared[read.tile].strides))
        ends = list(accumulate([digit.size for digit in layout.threads], mul))
        if (
            not self.target.matrix_loads
            or read.dtype is not dtype
            or row not in (4, 8)
            or count(layout.vector) * 4 != row
            or not {4, 32} <= set(ends)
        ):
            return None
        lanes, warps = layout.threads[: ends.index(32) + 1], layout.threads[ends.index(32) + 1 :]
        across, down = _run(layout.vector + lanes[: ends.index(4) + 1]), lanes[ends.index(4) + 1 :]
        if not across or any(layout.reach(index) > self.tiles[index] for index in read.indices):
            return None
        transposed = strides[across] != 1
        if transposed:
            if row != 8 or not (along := _run(down)) or strides[along] != 1:
                return None
            down = (Digit(across, 8, 1),)
        if any(strides[index] % row for index in read.indices if strides[index] > 1 and self.tiles[index] > 1):
            return None
        pairs = tuple(takewhile(lambda digit: digit.size == 2, layout.registers[:2]))
        threads = (*down, *pairs, Digit(None, 4 // count(pairs), 1), *warps)
        return Matrices(Layout((), layout.registers[len(pairs) :], threads, layout.outer), pairs, transposed)

    def batches(self, operation: Map | Reduce) -> tuple[Digit | None, int]:
        """A register digit along which to load in batches, and their number. Left alone, the assembler starts all
        loads at once, and spills to make room for them."""
        layout = self.of[operation]
        loaded = sum([layout.along(self.facts.order(read)).slots * read.dtype.itemsize for read in operation.reads])
        may_skip = isinstance(operation, Reduce) or isinstance(operation.target, Read)
        if may_skip and not self.target.is_simd and loaded > LOADS_IN_FLIGHT_BYTES:
            for digit in reversed(layout.registers):
                if digit.index and not self.facts.extents[digit.index.size].is_exact:
                    wanted = min(digit.size, ceil_div(loaded, LOADS_IN_FLIGHT_BYTES))
                    return digit, next(n for n in range(wanted, digit.size + 1) if digit.size % n == 0)
        return None, 1

    def memory_accesses(self, operation: Map | Reduce) -> list[Read]:
        """Those that move most come first; among equals, the store."""
        accesses = [operation.target, *operation.reads] if isinstance(operation.target, Read) else operation.reads
        return sorted(accesses, key=lambda access: -len(self.facts.order(access)))

    def _as_read(self, read: TileRead) -> Layout | None:
        if read.tile not in self.in_registers or len(set(read.indices)) < len(read.subscripts):
            return None
        layout = self.in_registers[read.tile]
        return (
            layout
            if read.subscripts == read.tile.indices
            else layout.renamed(dict(zip(read.tile.indices, read.indices)))
        )

    def _assign_contract(self, contract: Contract) -> None:
        def sluggishness(index: Index) -> tuple[int, int, int]:
            ranks = [order.index(index) for order in self._direct_orders if index in order]
            return min(ranks, default=1), -self.facts.locality[index.size], -contract.domain.index(index)

        order = sorted(contract.domain, key=sluggishness)
        covering = self.coverings[contract] = cover(contract, order, self.tiles, self.threads, self.target)
        self.in_registers[contract.target] = covering.c
        for operand, layout in zip(covering.operands, (covering.a, covering.b)):
            if self.target.is_simd and layout.vector and (index := layout.vector[0].index):
                self._fastest[operand.tile] = [operand.tile.indices[operand.subscripts.index(index)]]

    def _assign(self, operation: Map | Reduce) -> None:
        layout = self.of[operation] = self._inherited(operation) or self._coalesced(operation)
        for read in operation.tile_reads:
            if read.tile not in self.in_shared and not self.is_in_registers(read, layout):
                self._share(read.tile, self.in_registers[read.tile])
        if isinstance(operation.target, Tile):
            if operation.target.staged:
                self._share(operation.target, layout)
            else:
                self.in_registers[operation.target] = layout.along(operation.target.indices)

    def _inherited(self, operation: Map | Reduce) -> Layout | None:
        """The layout of a tile that the operation reads all over, in registers."""
        domain = {index for index in operation.domain if self.tiles[index] > 1}
        for read in operation.tile_reads:
            if domain <= set(read.subscripts) and (layout := self._as_read(read)) is not None:
                return layout
        return None

    def _coalesced(self, operation: Map | Reduce) -> Layout:
        """Adjacent threads take adjacent elements of the main access."""
        accesses = self.memory_accesses(operation)
        preferred = [index for access in accesses for index in self.facts.order(access)]
        order = [index for index in dict.fromkeys([*preferred, *reversed(operation.domain)]) if self.tiles[index] > 1]
        if order:
            order.insert(0, order.pop(order.index(self._lane_index(order, accesses))))
        left, step = {index: self.tiles[index] for index in order}, dict.fromkeys(order, 1)

        def take(index: Index, size: int) -> list[Digit]:
            digit = Digit(index, size, step[index])
            left[index], step[index] = ceil_div(left[index], size), step[index] * size
            return [digit] if size > 1 else []

        vector = take(*self._vector(operation, order, accesses)) if order else []
        threads, free = [], self.threads
        for index in order:
            even = gcd(left[index], free)
            size = even if even >= min(8, left[index]) else ceil_div(left[index], ceil_div(left[index], free))
            threads += take(index, size)
            free //= size
        registers = [digit for index in order for digit in take(index, left[index])]
        return Layout(tuple(vector), tuple(registers), tuple(threads))

    def _lane_index(self, order: list[Index], accesses: list[Read]) -> Index:
        """Of the indices that run fastest in some access, the one along which the others jump least."""
        orders = [[index for index in self.facts.order(access) if index in order] for access in accesses]

        def scattered(index: Index) -> int:
            return sum([prod([self.tiles[each] for each in own]) for own in orders if index in own[1:]])

        return min([own[0] for own in orders if own] or order[:1], key=scattered)

    def _vector(self, operation: Map | Reduce, order: list[Index], accesses: list[Read]) -> tuple[Index, int]:
        if self.target.is_simd:
            width = self.target.vector_bytes // max(operation.value.dtype.itemsize, 4)
            needed = self._fastest.get(operation.target, []) if isinstance(operation.target, Tile) else []
            index = next((index for index in needed + order if 2 * self.tiles[index] >= width), order[0])
            return index, min(width, 1 << (self.tiles[index] - 1).bit_length())
        for access in accesses:
            along, width = self.facts.contiguous_run(access)
            if along == order[0]:
                return along, gcd(width, self.tiles[along], self.target.vector_bytes // access.dtype.itemsize)
        return order[0], 1

    def _share(self, tile: Tile, writer: Layout) -> None:
        """Lay a tile out along its writer's threads, unless an atom needs vectors along some index."""
        written = [digit.index for digit in writer.vector + writer.threads + writer.registers if digit.index]
        order = [*dict.fromkeys([*self._fastest.get(tile, []), *written, *tile.indices])]
        order = [index for index in order if index in tile.indices]
        sizes = [self.tiles[index] for index in order]
        if sizes and sizes[0] % 8 == 0 and sizes[0] < prod(sizes):
            sizes[0] += self.target.vector_bytes // tile.dtype.itemsize if self.target.is_simd else _padding(tile)
        strides = {index: prod(sizes[:place]) for place, index in enumerate(order)}
        self.in_shared[tile] = Addresses(tuple([strides[index] for index in tile.indices]), prod(sizes))


def _run(digits: Digits) -> Index | None:
    """The index along which the digits count 0, 1, 2 and so on, if there is one."""
    steps = accumulate([digit.size for digit in digits], mul, initial=1)
    return digits[0].index if all(digit[::2] == (digits[0].index, step) for digit, step in zip(digits, steps)) else None


def _padding(tile: Tile) -> int:
    return max(_ROW_PADDING, 16 // tile.dtype.itemsize)


def _is_staging(operation: Operation) -> bool:
    return isinstance(operation.target, Tile) and operation.target.staged
