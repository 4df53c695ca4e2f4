"""A tile on the diagonal of a symmetric result. Its warps leave out the atoms below it, and store mirror images.

All warps leave out the same repeats of their atom, so those take neither instructions nor registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd, prod

from fusec.ir import integers as ints
from fusec.ir.expr import Expr
from fusec.ir.graph import Index
from fusec.ir.layout import Digits, count
from fusec.ir.nest import Nest, TileRead, operations
from fusec.passes.gpu.covering import Covering


@dataclass(eq=False)
class Upper:
    """The part of a tile that is computed. A cell is what all warps together cover with one repeat."""

    covering: Covering
    pair: tuple[Index, Index]
    cell: tuple[int, int]

    @cached_property
    def digits(self) -> Digits:
        """Those that count the cells."""
        return tuple([digit for digit in self.covering.repeats if digit.index in self.pair])

    @cached_property
    def cells(self) -> list[tuple[int, ...]]:
        """The values of the digits for each cell that is computed."""

        def corner(values: tuple[int, ...]) -> list[int]:
            steps = [(digit.index, digit.step * value) for digit, value in zip(self.digits, values)]
            return [sum([step for own, step in steps if own == index]) for index in self.pair]

        cells = {values: corner(values) for values in product(*[range(digit.size) for digit in self.digits])}
        return [values for values, (row, column) in cells.items() if row < column + self.cell[1]]

    @cached_property
    def share(self) -> float:
        return len(self.cells) / count(self.digits)

    def has(self, row: ints.Int, column: ints.Int) -> Expr:
        """Whether an element is computed."""
        first_row, first_column = (
            ints.multiply(ints.quotient(*each), each[1]) for each in zip((row, column), self.cell)
        )
        return ints.less(first_row, ints.add(first_column, self.cell[1]))


def upper_of(nest: Nest, covering: Covering) -> Upper | None:
    """None unless the kernel's store is the only reader of these sums, and takes each for its own element."""
    sums = covering.contract.target
    if not nest.symmetry or not covering.atom.instruction or covering.atom.most_columns:
        return None
    pair = nest.symmetry.pair
    reads = [(each, read) for each, _ in operations(nest.body) for read in each.tile_reads if read.tile == sums]
    if not set(pair).issubset(sums.indices) or reads != [(nest.stores[0], TileRead(sums, sums.indices))]:
        return None
    layout = covering.c._replace(registers=tuple([x for x in covering.c.registers if x not in covering.repeats]))
    rows, columns = (prod([digit.size for digit in layout.digits if digit.index == index]) for index in pair)
    upper = Upper(covering, pair, (rows, columns))
    is_aligned = gcd(rows, columns) % count(layout.vector) == 0  # one mask serves a vector, and its image too
    return upper if is_aligned and upper.share < 1 else None
