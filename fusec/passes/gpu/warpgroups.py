"""Lowers a Contract whose atom is a warpgroup's: one group of asynchronous instructions, and the wait for it."""

from __future__ import annotations

from collections.abc import Iterator

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Var
from fusec.ir.lanes import Buffer, Pace, Ref, Scope, Statement, counted_loop
from fusec.ir.lanes.hopper import MmaGroup, MmaWait, Panels, WarpgroupMma
from fusec.ir.layout import count
from fusec.ir.nest import Contract, TileRead
from fusec.passes.gpu.covering import Covering
from fusec.passes.gpu.layout_choices import Via
from fusec.passes.gpu.moves import Mover
from fusec.passes.gpu.swizzles import Matrix


def starts_its_sums(contract: Contract, move: Mover) -> bool:
    """Whether the Contract has all its terms in one tile, so that its first instructions can overwrite the sums."""
    return bool(move.layouts.coverings[contract].matrices) and move.address.looped.isdisjoint(contract.summed)


def multiply(covering: Covering, move: Mover) -> Iterator[Statement]:
    assert covering.matrices
    address, (rows, columns) = move.address, covering.matrices
    left, right = move.layouts.moves[covering.contract]
    sums, a_panels = move.in_registers[covering.contract.target], None
    if left.via is Via.REGISTERS:
        # The instructions run on after they are issued, so each k-step needs registers of its own.
        layout = covering.a._replace(registers=covering.a.registers + covering.a.outer, outer=())
        read, fragments = move.load_fragment(left._replace(layout=layout), covering.atom.operands)
        yield Scope("read the operand", read)
        a = address.slot(fragments.buffer, layout, only=covering.repeats + covering.k_steps)
    else:
        a, a_panels = _in_shared(left.read, rows, move)
    b, b_panels = _in_shared(right.read, columns, move)
    c, number = address.slot(sums, covering.c, only=covering.repeats), Var("k_step", DType.INT32)

    def k_steps(start: int, stop: int, overwrites: bool) -> Iterator[Statement]:
        instruction = WarpgroupMma(covering.atom, columns.side.size, c, a, b, a_panels, b_panels, overwrites)
        body = address.decode(number, covering.k_steps) + address.loops(covering.repeats, (instruction,))
        if start < stop:
            yield counted_loop(number, start, stop, body, Pace.UNROLLED)

    first = int(starts_its_sums(covering.contract, move))
    yield MmaGroup((*k_steps(0, first, True), *k_steps(first, count(covering.k_steps), False)))
    yield MmaWait(0, (_whole(sums),), (_whole(a.buffer), _whole(b.buffer)))


def _in_shared(read: TileRead, matrix: Matrix, move: Mover) -> tuple[Ref, Panels]:
    swizzle = move.layouts.in_shared[read.tile].swizzle
    assert swizzle
    is_transposed = read.subscripts[swizzle.fastest] == matrix.side.index
    return move.shared(read, matrix.starts), Panels(swizzle.width, swizzle.panel_stride, is_transposed)


def _whole(buffer: Buffer) -> Ref:
    return Ref(buffer, ints.integer(0))
