"""Stores and reductions at computed subscripts, for any front end. Subscripts may repeat."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Expr, apply, product
from fusec.ir.graph import (
    Affine,
    Gather,
    Index,
    Position,
    Put,
    Read,
    Tensor,
    indices_in,
    position,
    read,
    substitute,
)
from fusec.ir.graph.builder import GraphBuilder

NOWHERE = Const(-1, DType.INT64)
"""A key that is out of range for any axis."""

# With so many rows for each term, an accumulation goes through its terms and not through the rows.
_MANY_ROWS_A_TERM = 4
# With so many, even a table of one number for each row is too large.
_TOO_MANY_ROWS_A_TERM = 64
_MOST_COMPARED_IN_PAIRS = 1024


class Group(NamedTuple):
    """Keys that change together, and apart from all others. The arrays of `a[i[:, None], j]` are two groups."""

    keys: dict[Index, Expr]
    """By their places, which are indices of the array."""
    sources: list[Index]
    """The indices along which the keys may repeat."""
    batch: list[Index]
    """The keys' other indices, which are the array's too."""


class KeyedTerms:
    """One term for each point of `indices`. It goes to the element of an array that its keys name.

    The array has the indices `free`. Each of them is either the place of a key, or one of the terms' indices.
    """

    def __init__(
        self, builder: GraphBuilder, free: Sequence[Index], keys: Mapping[Index, Expr], indices: Sequence[Index]
    ) -> None:
        self._builder, self.free, self.keys, self.indices = builder, free, keys, indices
        keyed = {index for key in keys.values() for index in indices_in(key)}
        self.sources = [index for index in indices if index in keyed and index not in free]
        self.idle = [index for index in indices if index not in keyed and index not in free]
        """The indices along which all terms go to one element."""

    def may_repeat(self, group: Group) -> bool:
        if not group.sources or (self._builder.volume(group.sources) == 1 and not self._builder.is_sharded):
            return False
        is_vector = len(group.batch) + len(group.sources) == 1
        return not (is_vector and any(isinstance(key, Position) and key.at.terms for key in group.keys.values()))

    def lasts(self) -> list[tuple[Group, Expr]]:
        """The groups whose keys may repeat, each with the rank of the last term that has the same keys as this one."""
        groups: list[Group] = []
        for place, key in self.keys.items():
            keys, own = {place: key}, set(indices_in(key))
            for other in [each for each in groups if own.intersection(each.sources)]:
                groups.remove(other)
                keys, own = other.keys | keys, own.union(other.sources, other.batch)
            groups.append(Group(keys, *([x for x in among if x in own] for among in (self.sources, self.free))))
        return [(each, self._last_alike(each)) for each in groups if self.may_repeat(each)]

    def rank(self, indices: Sequence[Index]) -> Position:
        """The position of a point of these indices, in C order."""
        at = Affine()
        for index in indices:
            at = at * self._builder.volume([index]) + index
        return Position(at)

    def _last_alike(self, group: Group) -> Expr:
        """It may be -1 for keys that are out of range."""
        builder, (keys, sources, batch) = self._builder, group
        terms, rows = builder.volume(sources), builder.volume(keys)
        if terms <= _MOST_COMPARED_IN_PAIRS and terms * terms <= rows:
            others = [builder.index(builder.volume([each])) for each in sources]
            moved = dict(zip(sources, map(Affine.of, others)))
            is_alike = product([apply("equal", key, substitute(key, moved)) for key in keys.values()])
            ranks = apply("select", is_alike, self.rank(others), NOWHERE)
            return read(builder.define([*batch, *sources], ranks, others, "maximum"), *batch, *sources)
        if builder.is_sharded or terms * _TOO_MANY_ROWS_A_TERM > rows:
            return self._last_by_table(group)
        # A row's high bits give way to the last term that has them. Both tables then have about sqrt(terms * rows).
        bits = next(each for each in range(32) if terms << 2 * each >= rows)
        row, shift, span = self._row(keys), builder.number(bits, DType.INT64), builder.number(1 << bits, DType.INT64)
        high = apply("right_shift", row, shift)
        last = self._last_by_table(group._replace(keys={builder.index(rows // (1 << bits) + 1): high}))
        short = apply("add", row, apply("multiply", apply("subtract", last, high), span))
        return self._last_by_table(group._replace(keys={builder.index(terms * (1 << bits)): short}))

    def _last_by_table(self, group: Group) -> Expr:
        builder, (keys, sources, batch) = self._builder, group
        counted = Position(self.rank(sources).at + 1)  # since a Gather that strays is 0
        table = builder.scatter([*batch, *keys], keys, counted, [*batch, *sources], "maximum")
        last = Gather(table, (*map(position, batch), *keys.values()))
        return builder.element([*batch, *sources], apply("subtract", last, Const(1, DType.INT64)))

    def _row(self, keys: Mapping[Index, Expr]) -> Expr:
        """The keys as one number, in C order. It is -1 if any is out of range."""
        row: Expr = Const(0, DType.INT64)
        tests: list[Expr] = []
        for place, key in keys.items():
            extent = self._builder.number(self._builder.volume([place]), DType.INT64)
            row = apply("add", apply("multiply", row, extent), key)
            tests += apply("less", NOWHERE, key), apply("less", key, extent)
        return self._builder.element(indices_in(row), apply("select", product(tests), row, NOWHERE))

    def put(self, old: Expr, value: Expr, lasts: Sequence[tuple[Group, Expr]]) -> Tensor:
        """Of the terms that have the same keys, only the last is stored. `old` is the array's element at `free`."""
        keys = dict(self.keys)
        for group, last in lasts:
            place = next(iter(group.keys))
            keys[place] = apply("select", apply("equal", last, self.rank(group.sources)), keys[place], NOWHERE)
        return self._put(old, value, keys, self.sources)

    def _put(self, old: Expr, value: Expr, keys: Mapping[Index, Expr], summed: Sequence[Index]) -> Tensor:
        return self._builder.define(self.free, Put(value, (*keys.values(),), (*map(position, keys),), old), summed)

    def totals(self, term: Expr, reducer: str) -> Expr:
        """The reduction of the terms for the element at `free`."""
        return self._reduced(term, reducer, self.free, self.keys)

    def _reduced(self, term: Expr, reducer: str, free: Sequence[Index], keys: Mapping[Index, Expr]) -> Expr:
        if keys:
            return read(self._builder.scatter(free, keys, term, self.indices, reducer), *free)
        return read(self._builder.define(free, term, self.idle, reducer), *free) if self.idle else term

    def accumulated(
        self, old: Expr, term: Expr, reducer: str, join: Callable[[Expr, Expr], Expr], spares_others: bool
    ) -> Tensor:
        """`join` makes an element's new value of its old one and its terms' total.

        With `spares_others`, an element that has no terms is neither joined nor stored.
        """
        builder = self._builder
        if self.keys and builder.volume([*self.free, *self.indices]) and not builder.is_sharded:
            if builder.volume(self.sources) * _MANY_ROWS_A_TERM <= builder.volume(self.keys):
                return self._accumulated_by_terms(old, term, reducer, join)
            if spares_others:
                return self._accumulated_by_rows(old, term, reducer, join)
        return builder.define(self.free, join(old, self.totals(term, reducer)))

    def _gathered(self, old: Expr, keys: Mapping[Index, Expr]) -> Gather:
        """A part of an array gets an Op, so that the read is seen to touch nothing outside that part."""
        shape = tuple([self._builder.volume([index]) for index in self.free])
        is_whole = (
            isinstance(old, Read) and old == read(old.tensor, *self.free) and self._builder.shape(old.tensor) == shape
        )
        tensor = old.tensor if isinstance(old, Read) and is_whole else self._builder.define(self.free, old)
        return Gather(tensor, tuple([keys.get(index, position(index)) for index in self.free]))

    def _accumulated_by_terms(self, old: Expr, term: Expr, reducer: str, join: Callable[[Expr, Expr], Expr]) -> Tensor:
        """The last of the terms that have the same keys collects the others, and is stored."""
        builder, lasts = self._builder, self.lasts()
        slots = {builder.index(builder.volume(group.sources)): (group, last) for group, last in lasts}
        merged = {*self.idle, *(index for group, _ in lasts for index in group.sources)}
        free = [*slots, *(index for index in self.indices if index not in merged)]
        totals = self._reduced(term, reducer, free, {slot: last for slot, (_, last) in slots.items()})
        total = substitute(totals, {slot: self.rank(group.sources).at for slot, (group, _) in slots.items()})
        stored = [index for index in self.indices if index not in self.idle]
        return self.put(old, builder.element(stored, join(self._gathered(old, self.keys), total)), lasts)

    def _accumulated_by_rows(self, old: Expr, term: Expr, reducer: str, join: Callable[[Expr, Expr], Expr]) -> Tensor:
        """Each row is a term of the Put, which stores nothing if the row has received nothing."""
        builder = self._builder
        keyed = {index for key in self.keys.values() for index in indices_in(key)}
        rows = [index for index in self.free if index in self.keys or index in keyed]
        is_hit = read(builder.scatter(rows, self.keys, TRUE, [x for x in self.indices if x in keyed]), *rows)
        own = {place: builder.index(builder.volume([place])) for place in self.keys}
        moved, keys = {place: Affine.of(row) for place, row in own.items()}, {p: position(r) for p, r in own.items()}
        value = join(self._gathered(old, keys), substitute(self.totals(term, reducer), moved))
        first = next(iter(keys))
        guarded = keys | {first: apply("select", substitute(is_hit, moved), keys[first], NOWHERE)}
        stored = [own.get(index, index) for index in self.free]
        return self._put(old, builder.element(stored, value), guarded, [*own.values()])
