"""Gives every operation of a Nest a layout. Atoms fix those of the Contracts, and the rest follow."""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.graph import Index, Read
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Digit, Layout, count
from fusec.ir.nest import Contract, Map, Nest, Operation, Reduce, Schedule, Tile, TileRead, operations
from fusec.ir.target import Target
from fusec.passes.atoms import Covering, cover
from fusec.passes.coalescing import coalesced, memory_accesses
from fusec.passes.facts import Facts
from fusec.passes.matrix_loads import Matrices, as_matrices

# Rows of a multiple of 8 elements would start in the same few banks, or cache sets.
_ROW_PADDING = 4
# What one thread may have in flight from main memory.
_BATCH_BYTES = 256


class Addresses(NamedTuple):
    """Where the elements of a tile lie in shared memory."""

    strides: tuple[int, ...]
    length: int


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
        self._fastest: dict[Tile | Read, list[Index]] = {}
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
        is_covered_exactly = all(layout.reach(index) == self.tiles[index] for index in read.indices)
        if not (self.target.matrix_loads and read.dtype is dtype and is_covered_exactly):
            return None
        axes = zip(read.indices, self.in_shared[read.tile].strides)
        strides = {index: stride for index, stride in axes if self.tiles[index] > 1}
        return as_matrices(layout, strides, dtype.itemsize)

    def batches(self, operation: Map | Reduce) -> tuple[Digit | None, int]:
        """A register digit along which to load in batches, and their number. Left alone, the assembler starts all
        loads at once, and spills to make room for them."""
        layout = self.of[operation]
        loaded = sum([layout.along(self.facts.order(read)).slots * read.dtype.itemsize for read in operation.reads])
        may_skip = isinstance(operation, Reduce) or isinstance(operation.target, Read)
        if may_skip and not self.target.is_simd and loaded > _BATCH_BYTES:
            for digit in reversed(layout.registers):
                if digit.index and not self.facts.extents[digit.index.size].is_exact:
                    wanted = min(digit.size, ceil_div(loaded, _BATCH_BYTES))
                    return digit, next(n for n in range(wanted, digit.size + 1) if digit.size % n == 0)
        return None, 1

    def memory_accesses(self, operation: Map | Reduce) -> list[Read]:
        return memory_accesses(operation, self.facts)

    def _as_read(self, read: TileRead) -> Layout | None:
        if read.tile not in self.in_registers or len(set(read.indices)) < len(read.subscripts):
            return None
        layout = self.in_registers[read.tile]
        if read.subscripts == read.tile.indices:
            return layout
        return layout.renamed(dict(zip(read.tile.indices, read.indices)))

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
        if (layout := self._inherited(operation)) is None:
            along = self._fastest.get(operation.target, [])
            layout = coalesced(operation, along, self.tiles, self.threads, self.facts, self.target)
        self.of[operation] = layout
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


def _padding(tile: Tile) -> int:
    return max(_ROW_PADDING, 16 // tile.dtype.itemsize)


def _is_staging(operation: Operation) -> bool:
    return isinstance(operation.target, Tile) and operation.target.staged
