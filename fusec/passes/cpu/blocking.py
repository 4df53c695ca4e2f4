"""Gives each operation of a Nest its micro-kernel: its vectors, its register block and its loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import gcd, prod

from fusec.ir.expr import Apply, Expr, apply, walk
from fusec.ir.graph import Affine, ComplexMatrix, Gather, Index, Position, Read, substitute
from fusec.ir.graph.products import roles_of
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Digit, Digits, Layout, count
from fusec.ir.nest import (
    Cases,
    Contract,
    CrossRead,
    Map,
    Nest,
    Operation,
    Reduce,
    Tile,
    TileRead,
    definitions_first,
    operations,
)
from fusec.ir.target.cpu import CpuTarget
from fusec.passes.cpu.micro_kernel import Access, MicroKernel, Reach
from fusec.passes.cpu.registers import SUMS_IN_FLIGHT, product_block, sum_block
from fusec.passes.cpu.schedule import CpuSchedule
from fusec.passes.facts import Facts
from fusec.passes.schedule.memo import Memo

# An operand that no more passes than this read is not worth packing.
_FEW_PASSES = 2
_PAGE_BYTES = 4096
# More runs of main memory at once than this bring no more lines.
FILL_BUFFERS = 4
LONG_PASS = 32  # terms
_PACKED_VECTORS = 4  # in each trip of a loop that packs
# A larger expression is not worth unrolling over a register block.
_CHEAP_NODES = 10
_CHEAP_OPERATORS = {"add", "subtract", "multiply", "negative", "maximum", "minimum", "cast"}


class Blocking:
    """The micro-kernels of a Nest. A staging Map has none if its Contracts read their operand where it is."""

    def __init__(self, nest: Nest, schedule: CpuSchedule, facts: Facts, target: CpuTarget, memo: Memo) -> None:
        self.nest, self.facts, self.target, self.memo = nest, facts, target, memo
        self.spans = {index: min(size, facts.likely(index)) for index, size in nest.tiles.items()}
        """The number of values that a tile is likely to have along each index."""
        self.trips = {index: ceil_div(facts.likely(index), size) for index, size in nest.tiles.items()}
        self.loops = dict(operations(nest.body)) | ({nest.mirror: ()} if nest.mirror else {})
        self._looped = nest.looped
        self.micro_kernels: dict[Operation, MicroKernel] = {}
        self.fastest_axes: dict[Tile, int] = {}
        self._in_place: dict[Tile, Read | TileRead] = {}
        self._readers: dict[Tile, list[tuple[_Product, TileRead]]] = defaultdict(list)
        contracts = [operation for operation in self.loops if isinstance(operation, Contract)]
        products = {each: _Product(each, schedule.vectors[each.place], self) for each in contracts}
        for contract, product in products.items():
            for read in contract.tile_reads:
                self._readers[read.tile].append((product, read))
        for operation in self.loops:
            if isinstance(operation, Map) and isinstance(operation.value, Cases):
                self._turn_operands(operation)
        for operation in definitions_first(self.loops):
            if isinstance(operation, Contract):
                self.micro_kernels[operation] = self._product(products[operation])
                continue
            has_been_stored = any(micro.epilogue for micro in self.micro_kernels.values())
            if not self._stays_in_place(operation) and not has_been_stored:
                self.micro_kernels[operation] = self._pointwise(operation)

    @property
    def parts(self) -> list[MicroKernel]:
        return [part for micro in self.micro_kernels.values() for part in micro.parts]

    def comes_in_parts(self, step: Contract | Reduce) -> bool:
        """Whether the sum has more than one tile of terms, and so keeps running totals in its tile."""
        return not self._looped.isdisjoint(step.summed)

    def indices(self, access: Access) -> list[Index]:
        return access.indices if isinstance(access, TileRead) else self.facts.order(access)

    def fastest(self, access: Access) -> Index | None:
        """The index along which an access's elements are adjacent."""
        if not isinstance(access, TileRead):
            index = self.facts.contiguous_run(access)[0]
            return index if index and self.spans[index] > 1 else None
        at = access.subscripts[self.fastest_axes[access.tile]] if access.tile in self.fastest_axes else None
        return at if isinstance(at, Index) and access.subscripts.count(at) == 1 else None

    def outgrows_own_cache(self, read: Read) -> bool:
        """Whether an array is larger than a core's second cache."""
        return self.facts.size(read) > self.target.l2_bytes

    def outgrows_last_cache(self, read: Read) -> bool:
        return self.facts.size(read) > self.target.cache_bytes

    def widest(self, index: Index | None, accesses: Iterable[Access], width: int) -> int:
        """The most lanes along an index that these accesses can load at once. In main memory, a fused index is
        adjacent only along its first piece."""
        if not (index and index.fused_from):
            return width
        is_cut = any(not isinstance(each, TileRead) and self.fastest(each) == index for each in accesses)
        return gcd(width, self.facts.extents[index.pieces[0].size].multiple) if is_cut else width

    def longest(self, index: Index) -> int:
        """The most values of an index that a tile can have."""
        return min(self.nest.tiles[index], self.facts.bound(index))

    def vector(self, index: Index | None, width: int) -> Digits:
        lanes = min(width, 1 << (self.spans[index] - 1).bit_length()) if index else 1
        return (Digit(index, lanes, 1),) if lanes > 1 else ()

    def counts(self, indices: Sequence[Index], vector: Digits) -> tuple[int, ...]:
        """The span of each index, counted in vectors if they run along it."""
        return tuple([ceil_div(self.spans[index], _step(index, vector)) for index in indices])

    # Contracts.

    def _stays_in_place(self, staging: Map | Reduce) -> bool:
        """Decides whether products read a staged operand where it is, which saves packing it, and notes that."""
        tile, source = staging.target, staging.value
        if not (isinstance(tile, Tile) and tile in self._readers and isinstance(source, Read | TileRead)):
            return False
        for product, read in self._readers[tile]:
            if self._reach(_renamed(source, read), product.layout) is Reach.ELEMENTS:
                return False
            if isinstance(source, Read):
                if any(index.fused_from for index in tile.indices):  # each term would have to find its pieces
                    return False
                others = [index for index in product.contract.domain if index not in read.subscripts]
                passes = prod([ceil_div(self.spans[index], product.layout.reach(index)) for index in others])
                if passes > _FEW_PASSES or self.loops[staging] != self.loops[product.contract]:
                    return False
        self._in_place[tile] = source
        return True

    def _product(self, product: _Product) -> MicroKernel:
        value = apply("multiply", *map(self._operand, product.contract.tile_reads))
        epilogue = self._epilogue(product)
        arrays = [node for node in (*walk(value), *(epilogue.reach if epilogue else ())) if isinstance(node, Read)]
        roles = "knmb" if self._keeps_rows(product, has_epilogue=bool(epilogue)) else "kmnb"
        order = [index for role in roles for index in self._by_memory(product.roles[role], arrays)]
        micro = self._micro_kernel(product.contract, value, product.layout, order, None, is_stored=not epilogue)
        return micro._replace(epilogue=epilogue._replace(layout=_free_part(micro))) if epilogue else micro

    def _keeps_rows(self, product: _Product, has_epilogue: bool) -> bool:
        """Whether successive passes keep to the same rows and go through the columns, and not the other way round."""
        left, right = (self._in_place.get(read.tile) for read in product.contract.tile_reads)
        if isinstance(left, Read) != isinstance(right, Read):
            # An operand that is read in place from main memory should be fetched only once.
            return isinstance(left, Read)
        if has_epilogue:
            # The passes store the result, which should be written in runs along its vectors.
            return product.along in product.roles["n"]
        # The operand that has the vectors takes most room, so its panel should stay in the first cache.
        return product.along in product.roles["m"]

    def _epilogue(self, product: _Product) -> MicroKernel | None:
        """The micro-kernel of the kernel's store, if that can follow each pass of the last product."""
        contract, store, result, layout = product.contract, self.nest.stores[-1], self.nest.results[-1], product.layout
        sums = TileRead(contract.target, contract.target.indices)
        is_last = list(self.loops)[-2:] == [contract, store] and self.loops[contract] == self.loops[store]
        is_alike = store.tile_reads == [sums] and set(store.domain) == set(sums.indices)
        if (
            not (is_last and is_alike and _is_cheap(store))
            or store.gathers
            or isinstance(store.target, Gather)
            or product.along in contract.summed
        ):
            return None
        reach: dict[Access, Reach] = {each: self._reach(each, layout) for each in (result, *store.reads)}
        return None if Reach.ELEMENTS in reach.values() else MicroKernel(result, store.value, (), layout, reach)

    def _operand(self, read: TileRead) -> Expr:
        if isinstance(read, CrossRead):
            real, imaginary = (self._operand(TileRead(read.tile, (*read.subscripts[:-2], part))) for part in (0, 1))
            row, column = (Position(Affine.of(index)) for index in read.indices[-2:])
            return ComplexMatrix(row, column, real, imaginary, read.negated).written_out()
        return _renamed(self._in_place[read.tile], read) if read.tile in self._in_place else read

    # Maps and Reduces.

    def _turn_operands(self, unrolled: Map) -> None:
        """The tiles of unrolled cases run along the longest of the other indices, which is then that of the vectors."""
        along = max(unrolled.domain, key=self.spans.__getitem__, default=None)
        for read in unrolled.tile_reads:
            if along in read.subscripts:
                self.fastest_axes.setdefault(read.tile, read.subscripts.index(along))

    def _pointwise(self, operation: Map | Reduce) -> MicroKernel:
        target = _as_access(operation.target)
        for product, read in self._readers.get(target.tile, ()) if isinstance(target, TileRead) else ():
            if product.layout.vector and product.along in read.subscripts[: len(read.tile.indices)]:
                self.fastest_axes.setdefault(read.tile, read.subscripts.index(product.along))
        tiles = [each.tile for each in (target, *operation.tile_reads) if isinstance(each, TileRead)]
        key = operation, *map(self.nest.tiles.get, operation.domain), *map(self.fastest_axes.get, tiles)
        micro, fastest_axes = self.memo.recall(key, self._with_fastest_axes, operation, tiles)
        self.fastest_axes |= fastest_axes
        return micro

    def _with_fastest_axes(self, operation: Map | Reduce, tiles: list[Tile]) -> tuple[MicroKernel, dict[Tile, int]]:
        """A new micro-kernel, and the fastest axes of these tiles, of which it may have chosen its target's."""
        micro = self._new_pointwise(operation)
        return micro, {tile: self.fastest_axes[tile] for tile in tiles if tile in self.fastest_axes}

    def _new_pointwise(self, operation: Map | Reduce) -> MicroKernel:
        target, summed = _as_access(operation.target), operation.summed
        reads: list[Access] = [*operation.loads, *operation.tile_reads]
        accesses = reads if summed else [target, *reads]
        # Subscripts are wide integers, but one of them mostly serves a whole vector.
        data = [each for each in reads if each.dtype.kind == "f" or not operation.gathers]
        width = min([self.target.lanes(each.dtype) for each in (operation.value, *data)])
        along, crossing = self._directions(operation, accesses, width)
        order = self._by_memory(
            operation.domain, [each for each in accesses if not isinstance(each, TileRead)] or accesses
        )
        order.sort(key=lambda index: index not in summed)
        vector = self.vector(along, self.widest(along, accesses, width))
        registers = self._across(crossing, accesses, width)
        if summed and not crossing:
            crowded = self._short_rows(operation.reads) - {along}
            free = [index for index in order[len(summed) :] if index not in crowded]
            totals = SUMS_IN_FLIGHT if _is_cheap(operation) else 2
            if free and along in summed and any(map(self.outgrows_last_cache, operation.reads)):
                totals = min(totals, FILL_BUFFERS)  # each total takes a row of its own
            registers = self._running_sums(free, vector, totals)
        elif along and not crossing and _is_packing(operation):
            is_whole = self.spans[along] % (_PACKED_VECTORS * count(vector)) == 0
            registers = _digits([along], [_PACKED_VECTORS if is_whole else 1], vector)
        return self._micro_kernel(operation, operation.value, Layout(vector, registers), order, crossing)

    def _across(self, crossing: Index | None, accesses: list[Access], width: int) -> Digits:
        """The register block of a micro-kernel with patches. It holds a short index exactly, so no tile is padded."""
        if crossing and not crossing.fused_from:
            # A tile's panels may be only one vector wide.
            is_in_tile = any(isinstance(each, TileRead) and self.fastest(each) == crossing for each in accesses)
            extent, most = self.facts.extents[crossing.size], width if is_in_tile else 2 * width
            if extent.is_exact and extent.bound <= min(most, self.nest.tiles[crossing]):
                return (Digit(crossing, extent.bound, 1),)
        return self.vector(crossing, self.widest(crossing, accesses, width))

    def _short_rows(self, reads: list[Read]) -> set[Index | None]:
        """The indices that step by less than a page in a large array. Prefetchers lose track of such rows if several
        are read by turns."""
        short: set[Index | None] = set()
        for read in filter(self.outgrows_own_cache, reads):
            pitch = read.dtype.itemsize
            for axis in self.facts.axes(read):
                if pitch < _PAGE_BYTES:
                    short.add(axis.index)
                pitch *= axis.extent
        return short

    def _running_sums(self, free: list[Index], vector: Digits, totals: int) -> Digits:
        """A Reduce's register block. If the free indices give too few sums, successive vectors go to different ones."""
        side = sum_block(self.counts(free, vector), totals)
        registers = _digits(free, side.factors, vector)
        for along, lanes, _ in vector:
            if along and along not in free:
                spare = min(totals // 2 // side.size, self.spans[along] // lanes // 2)
                return _digits([along], [1 << max(0, spare.bit_length() - 1)], vector) + registers
        return registers

    def _directions(
        self, operation: Map | Reduce, accesses: list[Access], width: int
    ) -> tuple[Index | None, Index | None]:
        """Chooses the index for the vectors, and one across it for patches, so as to need the fewest instructions."""
        placed = [each for each in accesses if not isinstance(each, TileRead) or each.tile in self.fastest_axes]
        runs = [(self.indices(access), self.fastest(access)) for access in placed]
        work = len(accesses) + len(operation.operators)
        lanes = {i: count(self.vector(i, self.widest(i, accesses, width))) for i in (None, *operation.domain)}

        def padding(index: Index | None, side: int) -> float:
            return ceil_div(self.spans[index], side) * side / self.spans[index] if index else 1

        def instructions(way: tuple[Index, Index | None]) -> float:
            along, crossing = way
            turning = lanes[along] / lanes[crossing] + min(lanes[along], lanes[crossing]).bit_length() - 1
            crossed = [fastest for indices, fastest in runs if along in indices and fastest != along]
            each = work + sum([turning if crossing and at == crossing else 2 * lanes[along] for at in crossed])
            rows = count(self._across(crossing, accesses, width))
            return each * padding(along, lanes[along]) * padding(crossing, rows) / lanes[along]

        serial = () if isinstance(operation.target, Tile) else self.nest.serial
        ways = [
            (along, crossing)
            for along in reversed(operation.domain)
            if self.spans[along] > 1 and along not in serial
            for crossing in dict.fromkeys([None, *(fastest for indices, fastest in runs if along in indices)])
            if crossing != along and (crossing is None or (self.spans[crossing] > 1 and crossing not in serial))
        ]
        return min(ways, key=instructions) if ways else (None, None)

    # All operations.

    def _micro_kernel(
        self,
        operation: Operation,
        value: Expr,
        inner: Layout,
        order: Sequence[Index],
        crossing: Index | None,
        is_stored: bool = True,
    ) -> MicroKernel:
        target, along = _as_access(operation.target), inner.vector[0].index if inner.vector else None
        if isinstance(target, TileRead) and target.subscripts:
            fastest = max(target.indices, key=lambda index: (index == along, index == crossing, self.spans[index]))
            self.fastest_axes.setdefault(target.tile, target.subscripts.index(fastest))
        reaches = inner.reaches()
        steps = {index: reaches.get(index, 1) for index in order if self.nest.tiles[index] > 1}
        outer = tuple([Digit(index, ceil_div(self.longest(index), step), step) for index, step in steps.items()])
        nodes = walk(value) if isinstance(operation, Contract) else operation.nodes
        reads = [node for node in nodes if isinstance(node, Access)]
        accesses = [target, *reads] if is_stored else reads
        reach = {access: self._reach(access, inner, crossing) for access in accesses}
        return MicroKernel(target, value, operation.summed, Layout(inner.vector, inner.registers, (), outer), reach)

    def _reach(self, access: Access, layout: Layout, crossing: Index | None = None) -> Reach:
        if not layout.vector or layout.vector[0].index not in self.indices(access):
            return Reach.BROADCAST
        ((along, lanes, _),) = layout.vector
        if (fastest := self.fastest(access)) == along:
            return Reach.VECTOR if self.widest(along, [access], lanes) == lanes else Reach.ELEMENTS
        return Reach.PATCH if crossing and fastest == crossing and not isinstance(access, Gather) else Reach.ELEMENTS

    def _by_memory(self, indices: Iterable[Index], accesses: Sequence[Access]) -> list[Index]:
        """Sorts indices as they lie in the access that has most of them, fastest first."""
        ranked = sorted(accesses, key=lambda access: -len(self.indices(access)))
        walked = [index for each in ranked for index in (self.fastest(each), *self.indices(each))]
        return sorted(indices, key=lambda index: [*walked, index].index(index))


class _Product:
    """A Contract's vector and register block, which depend on nothing that the other operations do."""

    def __init__(self, contract: Contract, along: Index, blocking: Blocking) -> None:
        self.contract, self.along, facts, target = contract, along, blocking.facts, blocking.target
        # A long pass should take several elements from each line. Of equal sizes, the later index is mostly the faster.
        is_long = prod([blocking.spans[index] for index in contract.summed]) >= LONG_PASS
        domain = contract.target.indices[::-1] + contract.summed if is_long else contract.domain
        order = sorted(domain, key=lambda index: (index != along, -facts.speed(index)))
        self.roles = roles_of(order, contract.summed, contract.left.subscripts, contract.right.subscripts)
        vector = blocking.vector(along, contract.atom.digits[0][1])
        # With both parts of a complex number unrolled, the signs of its matrix are known.
        parts = [index for read in contract.tile_reads if isinstance(read, CrossRead) for index in read.indices[-2:]]
        parts = [index for index in parts if index != along and facts.extents[index.size].is_exact]
        pairs = [tuple([Digit(index, 2, 1) for index in parts if index in self.roles[role]]) for role in "mnk"]
        rows, columns = ([index for index in self.roles[role] if index not in parts] for role in "mn")
        sides = product_block(
            blocking.counts(rows, vector),
            blocking.counts(columns, vector),
            (count(pairs[0]), count(pairs[1])),
            target.vector_registers,
        )
        digits = [pair + _digits(each, side.factors, vector) for pair, each, side in zip(pairs, (rows, columns), sides)]
        # The shorter side's operands stay in registers, while those of the longer pass through.
        held, passing = digits if sides[0].size <= sides[1].size else reversed(digits)
        self.layout = Layout(vector, held + pairs[2] + passing)


def _step(index: Index, vector: Digits) -> int:
    return vector[0].size if vector and vector[0].index == index else 1


def _digits(indices: Sequence[Index], sizes: Sequence[int], vector: Digits) -> Digits:
    return tuple([Digit(index, size, _step(index, vector)) for index, size in zip(indices, sizes) if size > 1])


def _free_part(micro: MicroKernel) -> Layout:
    """A micro-kernel's layout without its summed indices."""
    return micro.layout.along(
        [digit.index for digit in micro.layout.outer if digit.index and digit.index not in micro.summed]
    )


def _is_cheap(operation: Map | Reduce) -> bool:
    if operation.gathers:  # its subscripts and masks serve many elements
        nodes = [node for node in operation.nodes if node.dtype.kind == "f"]
        operators = {node.operator for node in nodes if isinstance(node, Apply)} - {"select"}
        return len(nodes) <= _CHEAP_NODES and operators <= _CHEAP_OPERATORS
    return len(operation.nodes) <= _CHEAP_NODES and set(operation.operators) <= _CHEAP_OPERATORS


def _is_packing(operation: Map | Reduce) -> bool:
    """Whether it fills a tile with so little arithmetic that its loop and its addresses would take most of the time."""
    return isinstance(operation.target, Tile) and not operation.gathers and _is_cheap(operation)


def _as_access(target: Tile | Read | Gather) -> Access:
    return TileRead(target, target.indices) if isinstance(target, Tile) else target


def _renamed(source: Read | TileRead, read: TileRead) -> Read | TileRead:
    """The access that a tile is a copy of, at the subscripts of one of the tile's reads."""
    names = dict(zip(read.tile.indices, read.subscripts))
    if all(own == given for own, given in names.items()):
        return source
    if isinstance(source, TileRead):
        return TileRead(source.tile, tuple([names[at] if isinstance(at, Index) else at for at in source.subscripts]))
    renamed = substitute(source, {own: Affine.of(given) for own, given in names.items()})
    assert isinstance(renamed, Read)
    return renamed
