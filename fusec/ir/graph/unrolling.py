"""Writes the sum of a SparseTerm out, with one multiply-add for each coefficient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from fusec.ir.expr import Const, Expr, Number, accumulated, apply, identity
from fusec.ir.graph import Index, Op, Position, SparseTerm, indices_in

Point = tuple[tuple[Index, int], ...]
"""A value for each of some indices."""

# Longer sums are bracketed, so that a pass which recurses does not exhaust the stack.
_LONGEST_RUN = 32


def unrolled_sums(op: Op, element: Callable[[Expr, Point], Expr]) -> dict[Point, Expr]:
    """The sum at each point of the kept indices that has terms. `element` gives a factor at a point.

    As in Horner's rule, an element of the first factor multiplies the sum of all that it meets.
    """
    term = op.body
    assert isinstance(term, SparseTerm)
    owned = [[index for index in term.indices if index in indices_in(factor)] for factor in term.factors]
    rows: dict[Point, list[tuple[dict[Index, int], Number]]] = defaultdict(list)
    for place, coefficient in term.coefficients:
        values = _values_at(term.at, place)
        rows[_point(kept_indices(op), values)].append((values, coefficient))

    def total(terms: Sequence[tuple[dict[Index, int], Number]], depth: int) -> Expr:
        if depth == len(term.factors):
            return Const(sum([coefficient for _, coefficient in terms]), term.dtype)
        groups = defaultdict(list)
        for each in terms:
            groups[_point(owned[depth], each[0])].append(each)
        factor = term.factors[depth]
        return _sum([apply("multiply", element(factor, at), total(group, depth + 1)) for at, group in groups.items()])

    return {point: total(terms, 0) for point, terms in rows.items()}


def kept_indices(op: Op) -> list[Index]:
    """The free indices along which the table of a SparseTerm runs."""
    assert isinstance(op.body, SparseTerm)
    return [index for index in op.free if index in op.body.indices]


def _values_at(subscripts: Sequence[Expr], place: Sequence[int]) -> dict[Index, int]:
    """A subscript whose index was split counts through the pieces as through digits."""
    values = {}
    for subscript, rest in zip(subscripts, place):
        assert isinstance(subscript, Position)
        for index, step in sorted(subscript.at.terms, key=lambda term: -term[1]):
            values[index], rest = divmod(rest, step)
    return values


def _point(indices: Sequence[Index], values: Mapping[Index, int]) -> Point:
    return tuple([(index, values[index]) for index in indices])


def _sum(terms: Sequence[Expr]) -> Expr:
    if len(terms) > _LONGEST_RUN:
        return _sum([_sum(terms[start : start + _LONGEST_RUN]) for start in range(0, len(terms), _LONGEST_RUN)])
    total: Expr = identity("add", terms[0].dtype)  # a sum of -0 is +0
    for term in terms:
        total = accumulated("add", total, term)
    return total
