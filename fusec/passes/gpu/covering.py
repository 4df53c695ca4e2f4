"""Covers a Contract's tile with copies of an atom: over the block's threads, then over registers and loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from fusec.ir.graph import Index
from fusec.ir.graph.products import roles_of
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Digit, DigitAllocator, Digits, Layout, count
from fusec.ir.nest import Contract, Tile, TileRead
from fusec.ir.target import Atom, Fragment
from fusec.passes.gpu.layout_choices import Side
from fusec.passes.gpu.swizzles import Matrix

_MOST_UNROLLED_K_STEPS = 32


@dataclass(eq=False)
class Covering:
    """How each warp or thread computes a Contract: `for k_steps: read a and b; for repeats: c += atom(a, b)`."""

    contract: Contract
    atom: Atom
    """The Contract's own, or a warpgroup's that stands in for it."""
    operands: tuple[TileRead, TileRead]
    a: Layout
    b: Layout
    c: Layout
    """Its threads also run along a summed index if warps divide the terms."""
    k_steps: Digits
    repeats: Digits
    matrices: tuple[Matrix, Matrix] | None = None
    """What each instruction of a warpgroup reads of the operands. It is None if the tiles do not suit such an atom."""

    @cached_property
    def sums(self) -> Layout:
        """The layout of the sums once they are whole."""
        return self.c.along(self.contract.target.indices)

    @property
    def is_unrolled(self) -> bool:
        return count(self.k_steps) <= _MOST_UNROLLED_K_STEPS

    @property
    def instructions(self) -> int:
        """The number of atoms that one warp issues."""
        return count(self.k_steps + self.repeats)


class Arrangement(NamedTuple):
    """What all Contracts of a kernel agree on: the schedule's LayoutChoices, as they apply to its Nest."""

    rows: frozenset[Index] = frozenset()
    """The only indices that are spread among warps, if there are any."""
    computed: frozenset[Tile] = frozenset()
    """The operands that are made of earlier sums, and are to stay in registers."""
    fastest: Side = Side.COLUMNS
    divides_terms: bool = False
    """Whether warps that a small tile leaves idle take some of its terms, and add up at the end."""


def cover(
    contract: Contract,
    atom: Atom,
    order: Sequence[Index],
    tiles: Mapping[Index, int],
    threads: int,
    arrangement: Arrangement,
) -> Covering:
    """Chooses a Contract's Covering. `order` lists its indices, first those that adjacent lanes had best run along."""
    left, right = contract.left, contract.right
    alone = [index for index in order if (index in left.subscripts) != (index in right.subscripts)]
    # The operand with the fastest index gives the columns, unless the other way round pads less.
    ways = [(left, right), (right, left)]
    if alone[0] not in right.subscripts:
        ways.reverse()
    if arrangement.fastest is Side.ROWS and atom.instruction:
        ways.reverse()
    # Where sums are handed over, the indices that are spread among warps must be rows.
    rows = [index for index in alone if index in arrangement.rows]
    ways = [way for way in ways if any(index in way[0].subscripts for index in rows)] or ways
    best = _Cover(contract, atom, ways[0], order, tiles, arrangement)
    is_padded = best.atoms() * prod([size for _, size in atom.digits]) > prod([tiles[each] for each in order])
    if ways[1:] and (is_padded or arrangement.computed):
        best = min(best, _Cover(contract, atom, ways[1], order, tiles, arrangement), key=_Cover.atoms)
    return best.finish(threads)


class _Cover(DigitAllocator):
    """A Covering in the making. It starts with the atom's own digits taken."""

    def __init__(
        self,
        contract: Contract,
        atom: Atom,
        operands: tuple[TileRead, TileRead],
        order: Sequence[Index],
        tiles: Mapping[Index, int],
        arrangement: Arrangement,
    ) -> None:
        super().__init__({index: tiles[index] for index in order})
        self.contract, self.atom, self.operands, self.tiles = contract, atom, operands, tiles
        self.spreadable = arrangement.rows or order
        self.divides_terms = arrangement.divides_terms and bool(atom.instruction) and not atom.most_columns
        self.roles = roles_of(order, contract.summed, operands[0].subscripts, operands[1].subscripts)
        # A lane holds adjacent sums. Where it takes its terms singly, they go to successive k-steps.
        is_handed_over = operands[0].tile in arrangement.computed and not contract.in_order
        held_together = atom.c.vector if is_handed_over and not atom.a.vector else ()
        sizes = [dict(atom.digits)[name] for name in held_together]
        self.first_k_steps = tuple([self._least_padded(self.roles["k"], size) for size in sizes])
        in_lanes = {*atom.a.lanes, *atom.b.lanes, *atom.c.lanes} - {*atom.a.vector, *atom.b.vector, *atom.c.vector}
        self.named = {name: self._spanning(self.roles[name[0]], size, name in in_lanes) for name, size in atom.digits}

    def atoms(self) -> int:
        return prod(self.left.values())

    def finish(self, threads: int) -> Covering:
        atom, roles = self.atom, self.roles
        together = prod([count(self.named[name]) for name in atom.c.lanes])
        ways = self._spread(threads // together)
        if self.divides_terms:
            longest = max(roles["k"], key=self.left.__getitem__)
            ways[longest] = gcd(threads // together // prod(ways.values()), self.left[longest])
        widening = self._widening(ways) if atom.most_columns else ()
        workers = self.take(ways)
        # One instruction loads the columns of two atoms of halves, if those have a digit of their own.
        may_pair = atom.operands.is_half and not atom.most_columns
        paired = [index for index in roles["n"] if self.left[index] % 2 == 0 and may_pair][:1]
        repeats = self.take(dict.fromkeys(paired, 2)) + self.rest(roles["n"] + roles["m"] + roles["b"])
        k_steps = self.first_k_steps + self.rest(roles["k"])

        def layout(fragment: Fragment, registers: Digits, outer: Digits) -> Layout:
            lanes, vector, own = (tuple([digit for name in names for digit in self.named[name]]) for names in fragment)
            return Layout(vector, own + registers, lanes + workers, outer)

        a, b = (
            layout(fragment, repeats, k_steps).along(operand.subscripts)
            for fragment, operand in zip((atom.a, atom.b), self.operands)
        )
        c = layout(atom.c, widening + repeats, ())
        covering = Covering(self.contract, atom, self.operands, a, b, c, k_steps, repeats)
        if atom.most_columns and threads % together == 0 and covering.is_unrolled and not self.first_k_steps:
            starts = Layout((), repeats, (Digit(None, together, 1), *workers), k_steps)
            covering.matrices = self._matrices(widening, starts, c.reaches() | a.reaches())
        return covering

    def _widening(self, ways: Mapping[Index, int]) -> Digits:
        """The copies of the atom that one instruction covers: as many of a warpgroup's own columns as it can."""
        columns = self._of_role("n")
        index = columns[-1].index
        assert index
        own, most = ceil_div(self.left[index], ways[index]), self.atom.most_columns // count(columns)
        return self.take({index: max([copies for copies in range(1, most + 1) if own % copies == 0])})

    def _matrices(
        self, widening: Digits, starts: Layout, reaches: Mapping[Index | None, int]
    ) -> tuple[Matrix, Matrix] | None:
        """A matrix in shared memory has no masks, and each of its sides lies along one index."""
        sides = self._of_role("m"), self._of_role("n") + widening, self._of_role("k")
        if any(len({digit.index for digit in side}) > 1 for side in sides):
            return None
        if any(reaches.get(index, 1) != self.tiles[index] for index in self.left):
            return None
        rows, columns, depth = (Digit(side[0].index, count(side), 1) for side in sides)
        left, right = (starts.along(operand.subscripts) for operand in self.operands)
        return Matrix(rows, depth, left), Matrix(columns, depth, right)

    def _of_role(self, role: str) -> Digits:
        """The tile's digits that cover one side of the atom."""
        return tuple([digit for name, digits in self.named.items() if name[0] == role for digit in digits])

    def _spanning(self, indices: list[Index], size: int, may_span: bool) -> Digits:
        """Gives the tile's digits that cover one digit of the atom.

        They may run through a short index, such as a complex part, and on into another.
        """
        short = self.left[indices[0]]
        if may_span and len(indices) > 1 and 1 < short < size and size % short == 0:
            return self.digit(indices[0], short), self._least_padded(indices, size // short)
        return (self._least_padded(indices, size),)

    def _least_padded(self, indices: list[Index], size: int) -> Digit:
        if len(indices) == 1:
            return self.digit(indices[0], size)
        return self.digit(min(indices, key=lambda i: ceil_div(self.left[i], size) / self.left[i]), size)

    def _spread(self, workers: int) -> dict[Index, int]:
        """Divides the tile among warps or threads. An odd factor leaves some idle, so halving may give each less."""
        ways = self._divided(workers, (2, 3, 5, 7))
        if prod(ways.values()) == workers or self.atom.most_columns:
            return ways
        return min(ways, self._divided(workers, (2,)), key=self._atoms_each)

    def _atoms_each(self, ways: Mapping[Index, int]) -> int:
        return prod([ceil_div(left, ways[index]) for index, left in self.left.items()])

    def _divided(self, workers: int, primes: Sequence[int]) -> dict[Index, int]:
        """Takes these factors in turn, keeping each worker's part square so that it reads least.

        Warpgroups divide the rows, since each instruction reads all its columns anyway.
        """
        ways, left = dict.fromkeys(self.left, 1), dict(self.left)
        own = {role: count(self._of_role(role)) for role in "mn"}
        spreadable = {role: [index for index in self.roles[role] if index in self.spreadable] for role in "bmn"}
        while workers > 1:
            rows, columns = [own[role] * prod(map(left.__getitem__, self.roles[role])) for role in "mn"]
            roles = "bmn" if rows > columns or self.atom.most_columns else "bnm"
            indices = [index for role in roles for index in spreadable[role] if left[index] > 1]
            if not indices:
                break
            even = ((index, p) for index in indices for p in primes if p <= workers and left[index] % p == 0)
            index, factor = next(even, (max(indices, key=left.__getitem__), 2))
            ways[index] *= factor
            left[index], workers = ceil_div(left[index], factor), workers // factor
        return ways
