"""Finds the terms of a plain sum that a softmax's mask hides, as it does in a backward pass.

Such a term has the exponential of a hidden score for a factor. That makes it 0, unless its row is wholly hidden or NaN.
The row's shift or normaliser is then not finite, so the window holds only if all such values are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from fusec.ir.expr import Apply, Const, Expr, apply, cast, has_more_nodes, transform, walk
from fusec.ir.graph import Affine, Index, Op, Position, Read, Tensor, accesses, indices_in
from fusec.passes.tile.windows import Window, window_of

_MOST_NODES = 300


class HiddenTerms(NamedTuple):
    window: Window = Window()
    provisos: tuple[Expr, ...] = ()
    """Tests that must hold everywhere. One that has the summed index reads only main memory."""

    def __or__(self, other: HiddenTerms) -> HiddenTerms:
        """What is hidden from both of two sums."""
        starts, stops = (tuple([x for x in ours if x in theirs]) for ours, theirs in zip(self.window, other.window))
        return HiddenTerms(Window(starts, stops), tuple(dict.fromkeys(self.provisos + other.provisos)))


def hidden_terms(ops: Sequence[Op]) -> dict[Index, HiddenTerms]:
    """For the summed indices of a kernel's Ops, the windows outside which the terms of all their sums are 0."""
    if not any(isinstance(node, Position) for op in ops for node in walk(op.body)):
        return {}
    steps, found, computed = dict[Tensor, Op](), dict[Index, HiddenTerms](), {op.out for op in ops}

    def written_out(node: Expr) -> Expr:
        if not (isinstance(node, Read) and node.tensor in steps):
            return node
        return steps[node.tensor].element(_once_if_fused(node.subscripts))

    for op in ops:
        op = Op(op.out, op.free, transform(op.body, written_out), op.summed, op.reducer)
        is_small = not has_more_nodes(op.body, _MOST_NODES)
        if is_small and not op.summed:
            steps[op.out] = op
        own = _of_one(op, computed) if is_small and op.reducer == "add" and len(op.summed) == 1 else HiddenTerms()
        found |= {index: found.get(index, own) | own for index in op.summed}
    return {index: each for index, each in found.items() if any(each.window)}


def _once_if_fused(subscripts: Sequence[Affine]) -> list[Affine]:
    """A fused index subscripts an axis for each of its pieces, but is only one of its Op's free indices."""
    return [
        at for axis, at in enumerate(subscripts) if not (at.index and at.index.fused_from and at in subscripts[:axis])
    ]


def _of_one(op: Op, computed: set[Tensor]) -> HiddenTerms:
    (index,) = op.summed

    def window_in(score: Expr) -> Window:
        return window_of(score, -inf, index, op.free)

    for weight, others in _factors(op.body):
        match weight:
            case Apply("exp" | "exp2", (exponent,)) if any(window := window_in(exponent)):
                scores = set(indices_in(exponent))
                rows = [each for each in _rows(exponent, scores) if indices_in(each) and not any(window_in(each))]
                rows += [each for factor in others for each in _rows(factor, scores)]
                read = {access.tensor for each in rows if index in indices_in(each) for access in accesses(each)}
                if read.isdisjoint(computed):
                    return HiddenTerms(window, tuple(map(_is_finite, rows)))
    return HiddenTerms()


def _factors(term: Expr) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each part that makes the term 0 by being 0, with the other factors."""
    match term:
        case Apply("cast" | "negative", (inner,)) if inner.dtype.kind == "f":
            yield from _factors(inner)
        case Apply("select", (_, Const(0), inner) | (_, inner, Const(0))):
            yield from _factors(inner)
        case Apply("multiply", (left, right)):
            for own, other in ((left, right), (right, left)):
                yield from ((part, (*others, other)) for part, others in _factors(own))
        case Apply("divide", (left, right)):
            yield from ((part, (*others, _inverse(right))) for part, others in _factors(left))
        case _:
            yield term, ()


def _rows(value: Expr, scores: set[Index]) -> Iterator[Expr]:
    """The parts of a value that are the same for a whole row or column of the scores, and a divisor's inverse."""
    if set(indices_in(value)) < scores:
        if value.dtype.kind == "f" and not isinstance(value, Const):
            yield value
    elif isinstance(value, Apply):
        for part in value.arguments:
            yield from _rows(part, scores)
        if value.operator == "divide" and set(indices_in(divisor := value.arguments[1])) < scores:
            yield _inverse(divisor)


def _inverse(value: Expr) -> Expr:
    return apply("divide", Const(1, value.dtype), value)


def _is_finite(value: Expr) -> Expr:
    wide = cast(value, value.dtype.arithmetic)
    return apply("less", apply("absolute", wide), Const(inf, wide.dtype))
