"""Turns each sum of a product into a sequence of pairwise contractions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusec.ir.expr import Expr, factors_of, product
from fusec.ir.graph import Graph, Index, Op, Read, Tensor, accesses, indices_in, substitute
from fusec.passes.rewrites.draft import Draft
from fusec.passes.rewrites.paths import Path, Strategy, find_path, operand_count

_LONG = 16  # factors


class _Term(NamedTuple):
    value: Expr
    indices: list[Index]


def _terms(factors: list[Expr]) -> list[_Term]:
    return [_Term(factor, indices_in(factor)) for factor in factors]


def _shallow_product(factors: list[Expr]) -> Expr:
    """Bracketed so that hundreds of factors do not exhaust the stack of a pass that recurses."""
    while len(factors) > _LONG:
        factors = [product(factors[start : start + 2]) for start in range(0, len(factors), 2)]
    return product(factors)


def order_products(graph: Graph, strategy: Strategy) -> Graph:
    """Leaves behind the elementwise Ops whose factors it took, for `simplify` to drop."""
    draft, producers = Draft(graph, "order"), _products_read_once(graph)
    for op in graph.ops:
        factors = factors_of(op.body)
        if not op.summed or op.reducer != "add":
            draft.ops.append(op)
        elif strategy.path and operand_count(strategy.path) == len(factors):
            _order(op, _terms(factors), [], strategy.path, strategy, draft)
        else:
            terms = _terms(_expand(factors, producers))
            scalars = [term.value for term in terms if not term.indices]
            _order(op, [term for term in terms if term.indices], scalars, None, strategy, draft)
    return draft.finish()


def _products_read_once(graph: Graph) -> dict[Tensor, Op]:
    found = [op for op in graph.ops if not op.summed and len(factors_of(op.body)) > 1]
    if not found:
        return {}
    uses = Counter(access.tensor for op in graph.ops for access in accesses(op.body))
    outputs = set(graph.outputs)
    return {op.out: op for op in found if uses[op.out] == 1 and op.out not in outputs}


def _expand(factors: list[Expr], producers: Mapping[Tensor, Op]) -> list[Expr]:
    """Replace the factors that are products themselves by their own factors, while a search stays cheap."""
    done: list[Expr] = []
    pending = factors[::-1]
    while pending:
        factor = pending.pop()
        if isinstance(factor, Read) and (op := producers.get(factor.tensor)) and len(done) + len(pending) < _LONG:
            pending += reversed(factors_of(substitute(op.body, dict(zip(op.free, factor.subscripts)))))
        else:
            done.append(factor)
    return done


def _order(op: Op, terms: list[_Term], scalars: list[Expr], path: Path | None, by: Strategy, draft: Draft) -> None:
    """The scalars, and the indices that no factor uses, are left to a last Op."""
    if not terms:
        draft.ops.append(op)
        return
    used = {index for term in terms for index in term.indices}
    before = len(draft.ops)
    result = _contract(terms, [index for index in op.free if index in used], path, by, draft)
    idle = [index for index in op.free + op.summed if index not in used]
    if scalars or idle or len(draft.ops) == before:
        body = _shallow_product([result.value, *scalars])
        draft.ops.append(Op(op.out, op.free, body, tuple(index for index in op.summed if index not in used)))
    else:
        draft.ops[-1] = replace(draft.ops[-1], out=op.out, free=op.free)


def _contract(terms: list[_Term], free: Sequence[Index], path: Path | None, by: Strategy, draft: Draft) -> _Term:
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
        if len(group) > 2 and by.memory_limit is None:
            return _contract(group, kept, None, Strategy(), draft)
        body = _shallow_product([term.value for term in group])
        return _Term(draft.define(kept, body, [index for index in inside if index not in kept]), kept)

    terms = [join([term]) if any(users[index] == 1 for index in term.indices) else term for term in terms]
    for step in path or find_path([term.indices for term in terms], free, draft.extents, by):
        group = [terms.pop(place) for place in sorted(step, reverse=True)]
        terms.append(join(group[::-1]))
    return terms[0]
