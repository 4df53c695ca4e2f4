"""Lowers a Contract to its atom."""

from __future__ import annotations

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Var, apply
from fusec.ir.lanes import Body, Buffer, Load, Mma, Pace, Ref, Scope, Space, Statement, Store, accumulate
from fusec.ir.layout import count
from fusec.passes.atoms import Covering
from fusec.passes.lowering.moves import Mover
from fusec.passes.pipeline import Slices


def multiply(covering: Covering, move: Mover) -> Statement:
    address, layout, atom = move.address, covering.accumulators, covering.contract.atom
    whole = move.in_registers[covering.contract.target]
    # A CPU's tile is in its cache, and each pass sums a part in registers. Starting from 0, that also rounds less.
    sums = move.allocate("sums", whole.dtype, Space.PRIVATE, layout.slots) if address.target.is_simd else whole
    read_a, a = move.load_fragment(covering.operands[0], covering.a, atom.operands)
    read_b, b = move.load_fragment(covering.operands[1], covering.b, atom.operands)
    products = address.loops(covering.repeats, _instruction(covering, sums, a, b, move), Pace.UNROLLED)

    if sums is whole and covering.is_unrolled:
        number = Var("slice", DType.INT32)
        reads = address.decode(number, covering.slices) + read_a + read_b
        return Slices(number, count(covering.slices), (a.buffer, b.buffer), reads, products)
    body = address.loops(covering.slices, read_a + read_b + products, Pace.SERIAL)
    if sums is not whole:
        part = address.slot(sums, layout)
        clear, add = Store(part, Const(0, sums.dtype)), accumulate(address.slot(whole, covering.c), "add", Load(part))
        before, after = (address.each_slot(layout, (each,), Pace.UNROLLED) for each in (clear, add))
        body = address.loops(covering.passes, before + body + after)
    return Scope("contract", body)


def _instruction(covering: Covering, sums: Buffer, a: Ref, b: Ref, move: Mover) -> Body:
    if covering.contract.atom.instruction:
        operands = zip((sums, a.buffer, b.buffer), (covering.accumulators, covering.a, covering.b))
        return (Mma(covering.contract.atom, *(move.address.slot(*each, only=covering.repeats) for each in operands)),)
    c = move.address.slot(sums, covering.accumulators)
    return move.lanewise(covering.c, (accumulate(c, "add", apply("multiply", Load(a), Load(b))),))
