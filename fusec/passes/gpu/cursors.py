"""Registers that follow a loop nest from some steps ahead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply
from fusec.ir.integers import Int
from fusec.ir.lanes import Body, Buffer, Let, Load, Loop, Ref, Space, Statement, Store


class Counter:
    def __init__(self, name: str, dtype: DType) -> None:
        self.place = Ref(Buffer(name, dtype, Space.PRIVATE, 1), ints.integer(0))
        self.value = Load(self.place)

    def set(self, value: Expr) -> Statement:
        return Store(self.place, value)

    def wrap(self, start: Expr, stop: Expr) -> Statement:
        return self.set(apply("select", ints.less(self.value, stop), self.value, start))

    def add(self, amount: Int) -> Statement:
        return self.set(ints.binary("plus", self.value, amount))


class Cursor:
    """A point of a loop nest, taken as one flat loop."""

    def __init__(self, name: str, loops: Sequence[Loop]) -> None:
        self.levels = [(loop, Counter(f"{name}_{loop.var.name}", loop.var.dtype)) for loop in loops]
        self.is_inside = ints.less(self.levels[0][1].value, loops[0].stop)

    def start(self) -> Body:
        return tuple(counter.set(loop.start) for loop, counter in self.levels)

    def visit(self, *, clamped: bool = False) -> Body:
        """Gives the loop variables this point's values. A `clamped` cursor never leaves the nest."""
        lets = [Let(loop.var, counter.value) for loop, counter in self.levels]
        if clamped:
            lets[0] = Let(lets[0].var, apply("select", self.is_inside, lets[0].value, self.levels[0][0].start))
        return tuple(lets)

    def advance(self) -> Iterator[Statement]:
        yield self.levels[-1][1].add(1)
        for (_, outer), (loop, inner) in reversed(list(pairwise(self.levels))):
            carry = apply("select", ints.less(inner.value, loop.stop), *(Const(n, loop.var.dtype) for n in (0, 1)))
            yield outer.add(carry)
            yield inner.wrap(loop.start, loop.stop)
