"""Expressions multiplied out, so that two which differ only in order and bracketing compare equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from itertools import product

from fusec.ir.expr import Apply, Const, Expr
from fusec.ir.graph import Affine, Index, Op, Position, Read, Tensor, substitute
from fusec.passes.facts import Facts

Monomial = frozenset[tuple[Hashable, int]]
"""Factors, each with its power."""
Polynomial = frozenset[tuple[Monomial, int]]
"""Monomials, each with its coefficient."""

_MOST_STEPS = 4000
_DEEPEST = 6


class TooLarge(Exception):
    pass


def _polynomial(terms: Iterable[tuple[Iterable[Hashable], int]]) -> Polynomial:
    """From the factors and the coefficient of each term."""
    return _sum((frozenset(Counter(factors).items()), coefficient) for factors, coefficient in terms)


def negated(value: Polynomial) -> Polynomial:
    return frozenset((monomial, -coefficient) for monomial, coefficient in value)


class Expander:
    """Sees through the given definitions, and writes out the sums over the two parts of a complex number."""

    def __init__(self, definitions: Mapping[Tensor, Op], facts: Facts) -> None:
        self.definitions, self.facts, self.steps = definitions, facts, 0

    def terms(self, op: Op, values: Mapping[Index, Affine], depth: int = 0) -> Polynomial:
        """What `op` sums over its long indices, with `values` in place of some indices."""
        parts = [index for index in op.summed if op.reducer == "add" and self.facts.bound(index) == 2]
        points = (dict(zip(parts, map(Affine.of, point))) for point in product((0, 1), repeat=len(parts)))
        return _sum(term for at in points for term in self._expand(substitute(op.body, {**values, **at}), depth))

    def _expand(self, expr: Expr, depth: int) -> Polynomial:
        self._spend(1)
        match expr:
            case Apply("select", (Apply("equal", (Position(Affine((), at)), Const(wanted))), first, second)):
                return self._expand(first if at == wanted else second, depth)
            case Apply(operator, arguments, dtype):
                return self._apply(operator, dtype, [self._expand(argument, depth) for argument in arguments])
            case Read(tensor, subscripts) if tensor in self.definitions and depth < _DEEPEST:
                return self._element(self.definitions[tensor], subscripts, depth + 1)
        return _polynomial([([expr], 1)])

    def _apply(self, operator: str, dtype: Hashable, arguments: list[Polynomial]) -> Polynomial:
        match operator, arguments:
            case "add", [left, right]:
                return _sum([*left, *right])
            case "subtract", [left, right]:
                return _sum([*left, *negated(right)])
            case "negative", [value]:
                return negated(value)
            case "multiply", [left, right]:
                self._spend(len(left) * len(right))
                return _sum((_sum([*a, *b]), m * n) for a, m in left for b, n in right)
        return _polynomial([([(operator, dtype, *arguments)], 1)])

    def _element(self, op: Op, subscripts: tuple[Affine, ...], depth: int) -> Polynomial:
        bound = [Index(f"{place} at depth {depth}", index.size) for place, index in enumerate(op.summed)]
        terms = self.terms(op, dict(zip((*op.free, *op.summed), (*subscripts, *map(Affine.of, bound)))), depth)
        if not op.summed:
            return terms
        if op.reducer == "add":
            return _polynomial(([(*bound, monomial)], coefficient) for monomial, coefficient in terms)
        return _polynomial([([(op.reducer, *bound, terms)], 1)])

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MOST_STEPS:
            raise TooLarge


def _sum(counts: Iterable[tuple[Hashable, int]]) -> frozenset:
    totals: Counter[Hashable] = Counter()
    for key, count in counts:
        totals[key] += count
    return frozenset(item for item in totals.items() if item[1])
