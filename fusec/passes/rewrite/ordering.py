"""Turns each sum of a product into a sequence of pairwise contractions.

Only the factors of one Op are reordered. A product that the program takes in an earlier step stays a value of its own,
since it may be there to keep the sum from overflowing.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from fusec.ir.expr import Expr, factors_of, product
from fusec.ir.graph import Graph, Index, Op, Put, Read, Scatter, Tensor, accesses, indices_in, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.passes.rewrite.path_search import find_path
from fusec.passes.rewrite.paths import FEWEST_IN_A_NETWORK, Path, operand_count
from fusec.passes.rewrite.strategies import Strategy

_LONG = 16  # factors


class _Term(NamedTuple):
    value: Expr
    indices: list[Index]
    factors: list[Expr]
    """The term is the product of these factors of the written Op, summed over `summed`."""
    summed: frozenset[Index] = frozenset()


def _terms(factors: list[Expr]) -> list[_Term]:
    return [_Term(factor, indices_in(factor), [factor]) for factor in factors]


def _shallow_product(factors: list[Expr]) -> Expr:
    """The product is bracketed so that hundreds of factors do not exhaust the stack of a pass that recurses."""
    while len(factors) > _LONG:
        factors = [product(factors[start : start + 2]) for start in range(0, len(factors), 2)]
    return product(factors)


def order_products(graph: Graph, strategy: Strategy) -> Graph:
    """Splits each sum of a long product into pairwise products, along the strategy's path.

    An elementwise product that is written into its sum stays in the graph, unread, for `simplify` to drop.
    """
    builder, producers = GraphBuilder.rewriting(graph, "order"), _products_read_once(graph)
    orderer = _Orderer(builder)
    for op in graph.ops:
        factors = factors_of(op.body)
        if not op.summed or op.reducer != "add" or isinstance(op.body, Scatter | Put):
            builder.ops.append(op)
        elif strategy.path and operand_count(strategy.path) == len(factors):
            orderer.add(op, _terms(factors), [], strategy.path, strategy)
        elif _only_weights_a_reduction(op, factors):
            builder.ops.append(op)
        else:
            terms = _terms(_summed_pair(op, producers) or factors)
            scalars = [term.value for term in terms if not term.indices]
            orderer.add(op, [term for term in terms if term.indices], scalars, None, strategy)
    return builder.finish(graph.outputs)


def _products_read_once(graph: Graph) -> dict[Tensor, Op]:
    found = [op for op in graph.ops if not op.summed and len(factors_of(op.body)) == 2]
    if not found:
        return {}
    uses = Counter(access.tensor for op in graph.ops for access in accesses(op.body))
    outputs = set(graph.outputs)
    return {op.out: op for op in found if uses[op.out] == 1 and op.out not in outputs}


def _summed_pair(op: Op, producers: Mapping[Tensor, Op]) -> list[Expr] | None:
    """The factors of `(a * b).sum()`, if both have every summed index. Such a contraction has only one order."""
    if not isinstance(op.body, Read) or not (producer := producers.get(op.body.tensor)):
        return None
    pair = factors_of(producer.element(op.body.subscripts))
    return pair if all(set(op.summed).issubset(indices_in(factor)) for factor in pair) else None


def _only_weights_a_reduction(op: Op, factors: list[Expr]) -> bool:
    """Whether one factor has all the indices, and another has none that is summed.

    An order would move that weight past the sum, and gain nothing: the large factor must be read all the same.
    """
    indices = [set(indices_in(factor)) for factor in factors]
    has_weight = any(each.isdisjoint(op.summed) for each in indices)
    return has_weight and len(factors) <= _LONG and {*op.free, *op.summed} in indices


class _Orderer:
    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._known: dict[Expr, list[_Term]] = defaultdict(list)  # the temporaries so far, by a factor of theirs

    def add(self, op: Op, terms: list[_Term], scalars: list[Expr], path: Path | None, strategy: Strategy) -> None:
        """Adds the Ops that compute `op`. The scalars, and the indices that no factor uses, are left to a last one."""
        ops = self._builder.ops
        if not terms:
            ops.append(op)
            return
        used = {index for term in terms for index in term.indices}
        free, before = [index for index in op.free if index in used], len(ops)
        result = self._contract(terms if path else self._reusing(terms, free, strategy), free, path, strategy)
        idle = [index for index in op.indices if index not in used]
        if scalars or idle or len(ops) == before:
            body = _shallow_product([result.value, *scalars])
            ops.append(replace(op, body=body, summed=tuple(index for index in op.summed if index not in used)))
        else:
            ops[-1] = replace(ops[-1], out=op.out, free=op.free, is_named=op.is_named)
            self._known[result.factors[0]].pop()

    def _reusing(self, terms: list[_Term], free: Sequence[Index], strategy: Strategy) -> list[_Term]:
        """The terms, with temporaries of earlier products in place of their factors if that saves arithmetic.

        Only products over the very same indices match, as do the gradients of one product.
        """
        found = [each for value in dict.fromkeys(term.value for term in terms) for each in self._known.get(value, ())]
        if not found or len(terms) <= 2 or callable(strategy.method):
            return terms
        fewer = terms
        for known in sorted(found, key=lambda each: -len(each.factors)):
            rest = list(fewer)
            with suppress(ValueError):
                for factor in _terms(known.factors):
                    rest.remove(factor)
                if known.summed.isdisjoint([*free, *(index for term in rest for index in term.indices)]):
                    fewer = [known, *rest]
        return min(fewer, terms, key=lambda each: self._arithmetic(each, free, strategy))

    def _arithmetic(self, terms: list[_Term], free: Sequence[Index], strategy: Strategy) -> int:
        """A network has a gradient for each operand, which are too many for a long search each."""
        operands, total = [term.indices for term in terms], 0
        method = strategy.method or ("greedy" if len(terms) > FEWEST_IN_A_NETWORK else None)
        for step in find_path(operands, free, self._builder.extents, Strategy(method, strategy.memory_limit)):
            involved = {index for place in sorted(step, reverse=True) for index in operands.pop(place)}
            operands.append([*involved.intersection(chain(free, *operands))])
            total += self._builder.volume(involved)
        return total

    def _contract(self, terms: list[_Term], free: Sequence[Index], path: Path | None, strategy: Strategy) -> _Term:
        """The product of `terms`, summed over all but `free`."""
        users = Counter([*free, *(index for term in terms for index in term.indices)])

        def join(group: list[_Term]) -> _Term:
            inside = Counter([index for term in group for index in term.indices])
            kept = [index for index, uses in inside.items() if users[index] > uses]
            users.subtract(inside)
            users.update(kept)
            if len(group) == 1 and len(kept) == len(inside):
                return group[0]
            # A search leaves several factors in one step only to stay under a memory limit.
            if len(group) > 2 and strategy.memory_limit is None:
                return self._contract(group, kept, None, Strategy())
            return self._define(group, kept, [index for index in inside if index not in kept])

        terms = [join([term]) if any(users[index] == 1 for index in term.indices) else term for term in terms]
        for step in path or find_path([term.indices for term in terms], free, self._builder.extents, strategy):
            group = [terms.pop(place) for place in sorted(step, reverse=True)]
            terms.append(join(group[::-1]))
        return terms[0]

    def _define(self, group: list[_Term], kept: list[Index], summed: list[Index]) -> _Term:
        body = _shallow_product([term.value for term in group])
        value = read(self._builder.define(kept, body, summed, named=False), *kept)
        factors = [factor for term in group for factor in term.factors]
        term = _Term(value, kept, factors, frozenset(summed).union(*(term.summed for term in group)))
        self._known[factors[0]].append(term)
        return term
