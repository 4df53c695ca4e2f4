"""Moves tiles between main memory, shared memory and registers, in any layout."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, bitcast, cast
from fusec.ir.graph import Gather, Read, indices_in
from fusec.ir.graph.products import rounded_to_tf32
from fusec.ir.lanes import Body, Buffer, Copy, Load, MatrixLoad, Pace, Ref, Scope, Space, Statement, Store
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Access, CrossRead, Map, Reduce, Tile, TileRead
from fusec.passes.gpu.diagonals import Upper
from fusec.passes.gpu.early_loads import EarlyLoad
from fusec.passes.gpu.layout_choices import Via
from fusec.passes.gpu.layouts import Layouts, TileMove
from fusec.passes.lower.addressing import Addressing
from fusec.passes.lower.expressions import lowered


class Mover:
    """Owns the tiles' buffers. Unless a method says otherwise, it gives the code for one vector of a layout."""

    def __init__(self, address: Addressing, layouts: Layouts, upper: Upper | None = None) -> None:
        self.address, self.layouts = address, layouts
        self.upper = upper
        """The part of the result's tile that is computed, unless that is all of it."""
        self.in_shared: Mapping[Tile, Buffer] = {
            tile: address.allocate("tile", tile.dtype, Space.SHARED, placed.length)
            for tile, placed in layouts.in_shared.items()
        }
        self.in_registers: Mapping[Tile, Buffer] = {
            tile: address.allocate(
                "held", tile.dtype.arithmetic if tile.staged else tile.dtype, Space.PRIVATE, layout.slots
            )
            for tile, layout in layouts.in_registers.items()
        }
        self.loaded: dict[tuple[Map | Reduce, Read], Ref] = {}
        """Where an operation finds the reads that were loaded ahead of it."""
        self.arrived: dict[Expr, Expr] = {}
        """Where the loads are that the operation in hand has made first. A Gather's subscripts need only those."""

    def lanewise(self, layout: Layout, body: Body) -> Body:
        return self.address.loops(layout.vector, body, Pace.VECTOR)

    def element(self, read: Access | TileRead, layout: Layout) -> Load:
        if isinstance(read, Gather):
            subscripts = [lowered(each, layout, self.address, self.arrived.__getitem__) for each in read.subscripts]
            element = self.address.gather(read, subscripts, layout, indices := indices_in(read))
            return Load(element.source, ints.all_of(self.address.in_bounds(layout, indices), element.mask))
        if isinstance(read, Read):
            return Load(self.address.in_memory(read, layout), self.address.in_bounds(layout, indices_in(read)))
        if self.layouts.is_in_registers(read, layout):
            return Load(self.address.slot(self.in_registers[read.tile], layout.along(read.subscripts)))
        return Load(self.shared(read, layout), self.address.in_tile(layout, read.indices))

    def load(self, read: Access, layout: Layout) -> tuple[Body, Ref]:
        """Loads a read into new registers. `layout` has only the read's own indices."""
        registers = self.address.allocate("read", read.dtype, Space.PRIVATE, layout.slots)
        own = self.address.slot(registers, layout)
        if self.layouts.moves_whole_vectors(read, layout):
            first = self.element(read, layout._replace(vector=()))
            start = self.address.slot(registers, layout, only=layout.registers)
            return (Copy(start, first.source, count(layout.vector), first.mask),), own
        return self.lanewise(layout, (Store(own, self.element(read, layout)),)), own

    def load_early(self, early: EarlyLoad) -> Statement:
        """Loads all vectors of a read, for operations that come later."""
        footprints = [self.layouts.of[operation].along(indices_in(read)) for operation, read in early.readers]
        load, registers = self.load(early.readers[0][1], footprints[0])
        for reader, footprint in zip(early.readers, footprints):
            self.loaded[reader] = self.address.slot(registers.buffer, footprint)
        return Scope("load early", self.address.loops(footprints[0].registers, load))

    def load_fragment(self, operand: TileMove, dtype: DType) -> tuple[Body, Ref]:
        """Loads all of an atom's operand into new registers."""
        read, layout, via = operand
        registers = self.address.allocate("fragment", dtype, Space.PRIVATE, layout.slots)
        own = self.address.slot(registers, layout)
        if via is Via.REGISTERS:
            held = self.address.slot_as(self.in_registers[read.tile], self.layouts.as_read(read), layout)
            source = cast(Load(held), read.dtype)
        elif isinstance(read, CrossRead):
            source = self._crossed(read, layout)
        elif matrices := self.layouts.in_shared[read.tile].as_matrices(read, layout):
            rows, digits, transposed = matrices
            start = self.address.slot(registers, layout, only=rows.registers)
            load = (MatrixLoad(start, self.shared(read, rows), count(digits), transposed),)
            return self.address.loops(rows.registers, load), own
        else:
            source = self.element(read, layout)
        return self.address.each_slot(layout, (Store(own, cast(source, dtype)),)), own

    def copy_ahead(self, read: Access, tile: Tile, layout: Layout) -> Copy:
        """Copies from main to shared memory, without waiting."""
        first = layout._replace(vector=())
        source, target = self.element(read, first), self.owned(tile, first)
        return Copy(target.source, source.source, count(layout.vector), source.mask, True, wanted=target.mask)

    def owned(self, tile: Tile, layout: Layout) -> Load:
        """A tile's element in shared memory, masked off in all threads but the one that writes it."""
        mask = ints.all_of(self.address.owns(layout), self.address.in_tile(layout, tile.indices))
        return Load(self.shared(TileRead(tile, tile.indices), layout), mask)

    def store(self, target: Tile, layout: Layout, prelude: Body, value: Expr) -> Body:
        """Stores `value` wherever the tile lives. `prelude` binds the variables of `value`."""
        stores = []
        if target in self.in_registers:
            stores.append(Store(self.address.slot(self.in_registers[target], layout), value))
        if target in self.in_shared:
            place = self.owned(target, layout)
            staged = rounded_to_tf32(value, clears=False) if self.layouts.leading_bits(target) else value
            stores.append(Store(place.source, staged, place.mask))
        return self.lanewise(layout, (*prelude, *stores))

    def store_in_memory(self, target: Access, layout: Layout, prelude: Body, value: Expr, wanted: Expr) -> Body:
        is_whole = self.layouts.moves_whole_vectors(target, layout)
        place = self.element(target, layout._replace(vector=()) if is_whole else layout)
        mask = ints.all_of(self.address.owns(layout), place.mask, wanted)
        if not is_whole:
            return self.lanewise(layout, (*prelude, Store(place.source, value, mask)))
        vector = self.address.allocate("written", target.dtype, Space.PRIVATE, count(layout.vector))
        fill = self.lanewise(layout, (*prelude, Store(self.address.slot(vector, Layout(layout.vector)), value)))
        return (*fill, Copy(place.source, Ref(vector, ints.integer(0)), vector.length, mask))

    def _crossed(self, read: CrossRead, layout: Layout) -> Expr:
        """An element of a complex tile that is read as real 2 x 2 matrices."""
        row, column = (self.address.coordinate(layout, index) for index in read.indices[-2:])
        real = self.shared(TileRead(read.tile, (*read.subscripts[:-2], 0)), layout)
        part = ints.multiply(ints.modulo(ints.add(row, column), 2), self.layouts.in_shared[read.tile].strides[-1])
        value = Load(real.shifted(part), self.address.in_tile(layout, read.indices))
        element, negated = ints.add(ints.multiply(row, 2), column), compress(range(4), read.negated)
        keeps_sign = ints.all_of(*(ints.binary("not_equal", element, number) for number in negated))
        # Floating-point arithmetic between the matrix instructions would slow them, so the sign bit is flipped.
        word = read.dtype.unsigned
        flip = apply("select", keeps_sign, Const(0, word), Const(1 << 8 * word.itemsize - 1, word))
        return bitcast(apply("bitwise_xor", bitcast(value, word), flip), read.dtype)

    def shared(self, read: TileRead, layout: Layout) -> Ref:
        """A tile's element in shared memory."""
        buffer, placed = self.in_shared[read.tile], self.layouts.in_shared[read.tile]
        if placed.swizzle:
            return Ref(buffer, placed.swizzle.offset(read.subscripts, layout, self.address))
        return self.address.in_shared(buffer, placed.strides, read.subscripts, layout)
