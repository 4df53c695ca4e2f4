"""Gives every operation of a Nest a layout. Atoms fix those of the Contracts, and the rest follow."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from fusec.ir.expr import Apply, Const, Expr, transform
from fusec.ir.graph import Gather, Index, accesses
from fusec.ir.integers import ceil_div
from fusec.ir.lanes.hopper import WARPGROUP
from fusec.ir.layout import Digit, Layout, count
from fusec.ir.nest import Access, Cases, Contract, Loop, Map, Nest, Operation, Reduce, Tile, TileRead, Update
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.facts import Facts
from fusec.passes.gpu.bulk import suits_copy_engine
from fusec.passes.gpu.coalescing import coalesced
from fusec.passes.gpu.covering import Arrangement, Covering, cover
from fusec.passes.gpu.diagonals import Upper, upper_of
from fusec.passes.gpu.layout_choices import LayoutChoices, Via
from fusec.passes.gpu.outline import Outline
from fusec.passes.gpu.schedule import GpuSchedule
from fusec.passes.gpu.shared_layouts import Use, shared_layout
from fusec.passes.gpu.teams import Teams, teams_for
from fusec.passes.schedule.memo import Memo

# What one thread may have in flight from main memory.
BATCH_BYTES = 256


class TileMove(NamedTuple):
    """How a reader gets its part of a tile. `Mover` lowers it, and the cost model prices it."""

    read: TileRead
    layout: Layout
    """The reader's layout, along the tile's indices."""
    via: Via


@dataclass(eq=False)
class Placement:
    """A Map or Reduce on a block's threads. Schedules that give it the same tiles and layout get the same object, which
    is therefore the key for all that depends on only those."""

    layout: Layout
    reads: list[tuple[TileRead, Layout]]
    """Each tile that the operation reads, with a thread's part of that tile."""
    written: Layout
    """A thread's part of the tile that the operation writes."""
    copied: Access | None
    """The read that is copied asynchronously into the staged tile, where the rest of the Map is applied to it."""


def loads_of_fetch(fetch: Map, copied: Access | None) -> tuple[list[Access], list[Access]]:
    """What a fetch loads into registers: for the subscripts of its copy, and for the rest of its value."""
    if not fetch.gathers:
        return [], [each for each in fetch.loads if each != copied]
    rest = transform(fetch.value, lambda node: Const(0, node.dtype) if node == copied else node)
    for_copy, others = {each for at in (copied.children if copied else ()) for each in accesses(at)}, {*accesses(rest)}
    return [each for each in fetch.loads if each in for_copy], [each for each in fetch.loads if each in others]


def patch_of(fetch: Map | Reduce, copied: Access | None) -> tuple[Expr, Const] | None:
    """If a fetch only puts a constant over some of what it has gathered, as NaN over strays: where, and which."""
    match fetch.value:
        case Apply("select", (condition, Const() as constant, Gather() as value)) if value == copied:
            return condition, constant
    return None


class Layouts:
    """The layouts of a Nest's operations and tiles.

    A tile stays in the registers of the threads that computed it. It is written to shared memory if some reader has
    another layout.
    """

    def __init__(self, nest: Nest, schedule: GpuSchedule, facts: Facts, target: GpuTarget, memo: Memo) -> None:
        self.tiles, self.threads, self.facts, self.target = nest.tiles, schedule.threads, facts, target
        self.schedule, self.memo = schedule, memo
        self.outline = self.memo.recall(nest.body, Outline, nest.body, facts)
        self.coverings: dict[Contract, Covering] = {}
        self.placements: dict[Map | Reduce, Placement] = {}
        self.of: dict[Map | Reduce, Layout] = {}
        self.in_registers: dict[Tile, Layout] = {}
        self.moves: dict[Operation, list[TileMove]] = {}
        """How each operation gets the tiles that it reads. A Contract's are in the order of its Covering's operands."""
        self._uses: dict[Tile, list[Use]] = defaultdict(list)
        self._writers: dict[Tile, Layout] = {}
        self.arrangement = self._arranged(schedule.layout)
        for contract, order in self.outline.contracts.items():
            self._assign_contract(contract, order)
        for operation in self.outline.pointwise:
            self._assign(operation)
        for contract, covering in self.coverings.items():
            self.moves[contract] = [
                TileMove(read, layout, Via.REGISTERS if read.tile in self.in_registers else Via.SHARED)
                for read, layout in zip(covering.operands, (covering.a, covering.b))
            ]
        self.warpgroups = [each for each in self.coverings.values() if each.atom.most_columns]
        """The Coverings whose atoms are a warpgroup's."""
        self.upper = self._upper(nest) if nest.symmetry else None
        """What a tile on the diagonal of a symmetric result must compute."""
        self._has_one_tile = not nest.scheduler.triangle
        self.in_shared = {}
        for tile, uses in self._uses.items():
            key = tile, self._sizes(tile.indices), (writer := self._writers[tile]), *uses
            self.in_shared[tile] = self.memo.recall(key, shared_layout, tile, writer, uses, self.tiles, target)

    @cached_property
    def bulk(self) -> set[Map]:
        """The fetches that the copy engine does. It fills a ring wholly or not at all."""
        rings: dict[Loop, list[Map]] = defaultdict(list)
        for fetch in self.outline.fetches if self.warpgroups and self.schedule.stages > 1 else ():
            if (loops := self.outline.loops[fetch]) and loops[-1] in self.outline.pipelined:
                rings[loops[-1]].append(fetch)
        return {fetch for ring in rings.values() if all(map(self._may_be_bulk, ring)) for fetch in ring}

    @property
    def drifts(self) -> bool:
        """Whether the warpgroups run through their loops with no barrier."""
        in_loops = [each for each, loops in self.outline.loops.items() if loops]
        return bool(self.bulk) and all(each in self.bulk or each.target not in self.in_shared for each in in_loops)

    def _may_be_bulk(self, fetch: Map) -> bool:
        assert isinstance(fetch.target, Tile)
        swizzle = self.in_shared[fetch.target].swizzle
        if not (swizzle and all(use.matrix for use in self._uses[fetch.target])):
            return False
        return suits_copy_engine(fetch, swizzle, self.tiles, self.facts)

    def suits(self, covering: Covering) -> bool:
        """Whether a warpgroup's atom finds its operands as it needs them."""
        left, right = self.moves[covering.contract]
        in_shared = [right] if left.via is Via.REGISTERS and covering.atom.operands.is_half else [left, right]
        if covering.atom.operand_bits and not self._may_round_in_place(covering):
            return False
        return bool(covering.matrices) and all(
            read.dtype is covering.atom.operands and via is Via.SHARED and self.in_shared[read.tile].swizzle
            for read, _, via in in_shared
        )

    def _may_round_in_place(self, covering: Covering) -> bool:
        """The copy engine breaks ties otherwise than a warp does, so no other kernel could get the same bits."""
        uses = [use for read in covering.operands for use in self._uses[read.tile]]
        return not covering.contract.in_order and all(use.matrix for use in uses)

    def leading_bits(self, tile: Tile) -> int | None:
        """What a tile is rounded to as it is staged, since a warpgroup's atom would only cut its operands short."""
        return next(
            (each.atom.operand_bits for each in self.warpgroups if tile in [read.tile for read in each.operands]), None
        )

    def is_in_registers(self, read: TileRead, layout: Layout) -> bool:
        """Whether each thread of `layout` already holds the elements that it wants."""
        return self._is_held(read) and self.as_read(read) == layout.along(read.subscripts)

    def as_read(self, read: TileRead) -> Layout:
        """A tile's layout in registers, by the names that a reader has for its indices."""
        layout = self.in_registers[read.tile]
        if read.subscripts == read.tile.indices:
            return layout
        return layout.renamed(dict(zip(read.tile.indices, read.indices)))

    def moves_whole_vectors(self, access: Access, layout: Layout) -> bool:
        """Whether one aligned access, under one mask, serves each vector."""
        if not layout.vector:
            return False
        (digit,), (along, width) = layout.vector, self.facts.contiguous_run(access)
        fits = digit.size * access.dtype.itemsize <= self.target.vector_bytes
        return fits and along is not None and along == digit.index and gcd(width, self.tiles[along]) % digit.size == 0

    def batches(self, operation: Map | Reduce) -> tuple[Digit | None, int]:
        """A register digit along which to load in batches, and their number. Left alone, the assembler starts all
        loads at once, and spills to make room for them."""
        layout = self.of[operation]
        loaded = sum([layout.along(self.facts.order(read)).slots * read.dtype.itemsize for read in operation.loads])
        may_skip = isinstance(operation, Reduce) or not isinstance(operation.target, Tile)
        if may_skip and loaded > BATCH_BYTES:
            for digit in reversed(layout.registers):
                if digit.index and not self.facts.extents[digit.index.size].is_exact:
                    wanted = min(digit.size, ceil_div(loaded, BATCH_BYTES))
                    return digit, next(n for n in range(wanted, digit.size + 1) if digit.size % n == 0)
        return None, 1

    def teams(self, operation: Map | Reduce) -> Teams:
        assert isinstance(operation.value, Cases)
        return self.memo.recall(
            self.placements[operation], teams_for, operation.value, self.of[operation], self.threads
        )

    def exchanges(self, step: Contract | Reduce) -> tuple[list[int], list[tuple[int, int]]]:
        """How the threads meet that each have a part of a sum."""
        if isinstance(step, Contract) and not self.arrangement.divides_terms:
            return [], []
        layout = self.coverings[step].c if isinstance(step, Contract) else self.of[step]
        return layout.exchanges(step.summed, self.target.warp_size)

    def share(self, operation: Operation) -> float:
        """The fraction of an operation's tile that the busiest block computes."""
        upper = self.upper if self._has_one_tile else None
        return upper.share if upper and operation is upper.covering.contract else 1

    def _upper(self, nest: Nest) -> Upper | None:
        stored = [each for each in self.coverings.values() if each.c == self.of[nest.stores[0]]]
        return upper_of(nest, stored[-1]) if stored else None

    def _arranged(self, choices: LayoutChoices) -> Arrangement:
        """Warpgroups keep to their own rows whenever there are enough, so that no Reduce needs a barrier."""
        handover = self.outline.handover
        rows, computed, *_ = handover if choices.to_product is Via.REGISTERS else Arrangement()
        atom = self.target.warpgroup_atom(self.schedule.atom)
        kept = handover.rows - self.outline.reduced
        if atom and kept != handover.rows:
            has_enough = prod(self._sizes(tuple(kept))) * WARPGROUP >= atom.extent("m") * self.threads
            rows = kept if has_enough else rows
        return Arrangement(rows, computed, choices.fastest, self.outline.has_one_free_sum)

    def _sizes(self, indices: tuple[Index, ...]) -> tuple[int, ...]:
        return tuple(map(self.tiles.__getitem__, indices))

    def _is_held(self, read: TileRead) -> bool:
        return read.tile in self.in_registers and len(set(read.indices)) == len(read.subscripts)

    def _assign_contract(self, contract: Contract, order: tuple[Index, ...]) -> None:
        atom = self.target.standing_in(contract.atom, self.schedule.atom)
        key = contract, atom.name, order, self._sizes(order), self.threads, self.arrangement
        covering = self.memo.recall(key, cover, contract, atom, order, self.tiles, self.threads, self.arrangement)
        self.coverings[contract] = covering
        self.in_registers[contract.target] = self._writers[contract.target] = covering.sums
        for operand, layout, matrix in zip(
            covering.operands, (covering.a, covering.b), covering.matrices or (None, None)
        ):
            matrix_dtype = atom.operands if atom.instruction and type(operand) is TileRead else None
            self._uses[operand.tile].append(Use(operand.subscripts, layout, matrix_dtype, matrix))

    def _assign(self, operation: Map | Reduce) -> None:
        inherited = self._inherited(operation) if operation.tile_reads else None
        key = operation, self._sizes(operation.domain), self.threads, inherited
        placement = self.placements[operation] = self.memo.recall(key, self._placement, operation, inherited)
        self.of[operation], self.moves[operation] = placement.layout, []
        if isinstance(operation, Update):
            self.in_registers[operation.target] = placement.written
        for read, layout in placement.reads:
            via = Via.REGISTERS if self._is_held(read) and self.as_read(read) == layout else Via.SHARED
            self.moves[operation].append(TileMove(read, layout, via))
            if via is Via.SHARED:
                self._uses[read.tile].append(Use(read.subscripts, layout))
        if isinstance(tile := operation.target, Tile):
            self._writers[tile] = placement.written
            if not tile.staged or self._feeds_in_place(tile):
                self.in_registers[tile] = placement.written
                self._uses.pop(tile, None)

    def _placement(self, operation: Map | Reduce, layout: Layout | None) -> Placement:
        if layout is None:
            accesses = self.outline.accesses[operation]
            layout = coalesced(operation.domain, accesses, self.tiles, self.threads, self.facts, self.target)
        reads = [(read, layout.along(read.subscripts)) for read in operation.tile_reads]
        written = layout.along(operation.target.indices) if isinstance(operation.target, Tile) else layout
        return Placement(layout, reads, written, self._copied_ahead(operation, layout))

    def _copied_ahead(self, fetch: Map | Reduce, layout: Layout) -> Access | None:
        if not (self.target.asynchronous_copies and fetch in self.outline.fetches and fetch.loads):
            return None
        main, width = self.outline.accesses[fetch][0], count(layout.vector)
        fills_tile = main.dtype is fetch.value.dtype and len(self.facts.order(main)) == len(fetch.domain)
        if any(main in accesses(at) for each in fetch.gathers for at in each.subscripts):
            return None
        is_one_piece = width == 1 or self.moves_whole_vectors(main, layout)
        return main if fills_tile and is_one_piece and width * main.dtype.itemsize >= 4 else None

    def _inherited(self, operation: Map | Reduce) -> Layout | None:
        """The layout of a tile that the operation reads all over, in registers."""
        domain = {index for index in operation.domain if self.tiles[index] > 1}
        for read in operation.tile_reads:
            if domain.issubset(read.subscripts) and self._is_held(read):
                return self.as_read(read)
        return None

    def _feeds_in_place(self, tile: Tile) -> bool:
        """Whether each thread makes all that it gives to the atoms. Only unrolled k-steps can name its registers."""
        held = self._writers[tile]
        return tile in self.arrangement.computed and all(
            covering.is_unrolled
            and read.subscripts == tile.indices
            and layout.threads == held.threads
            and all(layout.reach(index) <= held.reach(index) for index in tile.indices)
            for covering in self.coverings.values()
            for read, layout in zip(covering.operands, (covering.a, covering.b))
            if read.tile == tile
        )
