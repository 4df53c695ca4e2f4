"""Lets a long sum of squares about a mean share the mean's pass over the data.

It takes the squares about a *pivot* instead, which is the mean of the first eighth, and corrects for the gap:
`sum((x - mean)**2) = sum((x - pivot)**2) + gap * (count * gap - 2 * sum(x - pivot))`, with `gap = mean - pivot`.
No eighth of the data has its mean over 7**0.5 deviations away, so the correction cancels at most three bits.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import inf

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, cast, has_more_nodes, transform
from fusec.ir.formulas import Term
from fusec.ir.graph import Affine, Graph, Index, Op, Read, Tensor, accesses, indices_in, substitute
from fusec.ir.graph.builder import GraphBuilder
from fusec.passes.rewrite.simplify import simplify

_PARTS = 8
# A second pass over shorter rows, or over less data in all, finds much of it in a cache.
_LONGEST_CACHED_ROW, _MOST_CACHED_BYTES = 8192, 1 << 25
_MOST_NODES = 40


def share_passes_of_variances(graph: Graph) -> Graph:
    if sum([bool(op.summed) for op in graph.ops]) < 2:
        return graph
    builder, definitions = GraphBuilder.rewriting(graph, "variances"), {op.out: op for op in graph.ops}
    for op in graph.ops:
        if (found := _centred(op, definitions)) and (index := _sampled_index(op, builder)):
            op = replace(op, body=_about_a_pivot(op, *found, index, builder), summed=())
        builder.ops.append(op)
    return simplify(builder.finish(graph.outputs)) if len(builder.ops) > len(graph.ops) else graph


def _centred(op: Op, definitions: Mapping[Tensor, Op]) -> tuple[Expr, Expr] | None:
    """If the Op sums the squares of a value less its own mean: those two. The value must be made of inputs alone."""
    if not (op.summed and op.reducer == "add" and op.out.dtype.kind == "f"):
        return None
    match op.body:
        case Apply("multiply", (left, right)) if left == right:
            match _opened(left, definitions):
                case Apply("subtract", (value, mean)) if set(indices_in(value)) == set(op.indices):
                    data = _of_inputs(value, definitions)
                    return (data, mean) if data and _is_mean(mean, data, op, definitions) else None
    return None


def _is_mean(mean: Expr, value: Expr, squares: Op, definitions: Mapping[Tensor, Op]) -> bool:
    match _opened(mean, definitions):
        case Apply("divide", (Read(tensor, subscripts), count)) if tensor in definitions and not indices_in(count):
            total = definitions[tensor]
            if total.reducer == "add" and len(total.summed) == len(squares.summed):
                names = dict(zip(total.indices, (*subscripts, *map(Affine.of, squares.summed))))
                is_fixed = set(squares.summed).isdisjoint(indices_in(mean))
                return is_fixed and _of_inputs(substitute(total.body, names), definitions) == value
    return False


def _opened(value: Expr, definitions: Mapping[Tensor, Op]) -> Expr:
    op = definitions.get(value.tensor) if isinstance(value, Read) else None
    return op.element(value.subscripts) if op and isinstance(value, Read) and not op.summed else value


def _of_inputs(value: Expr, definitions: Mapping[Tensor, Op]) -> Expr | None:
    """The value with its elementwise steps written out, if it is then short and reads only inputs."""
    while any(each.tensor in definitions for each in accesses(value)):
        value, before = transform(value, lambda node: _opened(node, definitions)), value
        if value == before or has_more_nodes(value, _MOST_NODES):
            return None
    return value


def _sampled_index(op: Op, builder: GraphBuilder) -> Index | None:
    """The index along which to take the first part, unless two passes would do as well."""
    size = builder.volume(op.indices) * op.out.dtype.itemsize
    if builder.volume(op.summed) <= _LONGEST_CACHED_ROW or size <= _MOST_CACHED_BYTES:
        return None
    return next((index for index in op.summed if builder.volume([index]) >= 2 * _PARTS), None)


def _about_a_pivot(op: Op, value: Expr, mean: Expr, index: Index, builder: GraphBuilder) -> Expr:
    def total(term: Term, summed: list[Index]) -> Term:
        return Term(builder.element(op.free, term.expr, summed))

    def count(summed: list[Index]) -> Term:
        return Term(cast(builder.number(builder.volume(summed), DType.INT64), op.out.dtype))

    first = builder.index((builder.volume([index]) + _PARTS - 1) // _PARTS)
    sample, whole = [first if each == index else each for each in op.summed], list(op.summed)
    pivot = total(total(Term(substitute(value, {index: Affine.of(first)})), sample) / count(sample), [])
    offset, gap = Term(value) - pivot, Term(mean) - pivot
    squares = total(offset * offset, whole)
    corrected = squares + gap * (count(whole) * gap - total(offset, whole) * 2)
    # Squares that overflow must not be cancelled, and rounding must not make their sum negative.
    has_overflowed = squares.equals(inf) & (abs(gap) < inf)
    return has_overflowed.select(squares, corrected.call("maximum", 0)).expr
