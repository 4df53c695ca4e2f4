"""The transpose of a read. Each element of the gradient collects its own terms, so nothing needs an atomic."""

from __future__ import annotations

from collections.abc import Sequence

from fusec.frontend.gradients.inversion import Forms, Solution, is_in_range, moved, without_shift
from fusec.frontend.operands import long_product
from fusec.ir.expr import Const, Expr, apply, factors_of, product
from fusec.ir.graph import Affine, Gather, Index, Position, Read, Tensor, indices_in, read
from fusec.ir.graph.builder import GraphBuilder

# How many times the forward step's work one Op may do, by also visiting points that lie outside its ranges.
_MOST_WASTE = 4


def scatter(builder: GraphBuilder, access: Read | Gather, terms: Expr, indices: Sequence[Index]) -> Tensor:
    """Defines the tensor in which each element is the sum of `terms` wherever `access` reads that element."""
    forms, shape = Forms(builder), builder.shape(access.tensor)
    if not (all(shape) or builder.is_sharded):
        return builder.define([*map(builder.index, shape)], Const(0, terms.dtype))
    split = [without_shift(builder, subscript) for subscript in access.subscripts]
    found = [forms.of(subscript) for subscript, _ in split]
    shifts = [shift if form else Position(Affine()) for form, (_, shift) in zip(found, split)]
    mentioned = (index for form in (*found, *forms.constraints) if form for index, _ in form.terms)
    placing = [index for index in dict.fromkeys(mentioned) if index not in forms.made]
    subscripts = [form or Affine.of(builder.index(extent)) for form, extent in zip(found, shape)]
    if isinstance(access, Gather) and None in found:
        keys = {at.terms[0][0]: key for at, key, form in zip(subscripts, access.subscripts, found) if form is None}
        # Where it can be, the result is laid out as the tensor is.
        placing = [
            *dict.fromkeys([*(at.index for at in subscripts if at.index and at.index not in forms.made), *placing])
        ]
        terms, indices = read(builder.scatter(placing, keys, terms, indices), *placing), placing

    solution = Solution(builder, subscripts, shifts, shape)
    for constraint in forms.constraints:
        solution.solve(constraint)
    for index in forms.made:
        solution.require_in_range(index)
    others = [index for index in indices if index not in placing]
    if not _fits_one_op(builder, solution, terms, placing):
        terms, others = builder.element(placing, terms, others), []
    body = long_product(*[moved(builder, factor, solution.values) for factor in factors_of(terms)])
    if solution.conditions:
        body = apply("select", product(solution.conditions), body, Const(0, body.dtype))
    return builder.define(solution.free, body, [*solution.summed, *others])


def _fits_one_op(builder: GraphBuilder, solution: Solution, terms: Expr, placing: Sequence[Index]) -> bool:
    """Whether the terms can be summed where they are placed. Else they are summed first, and then moved.

    Windows that overlap are worth reading out of range, since their terms outnumber the elements of any tensor.
    """
    outside = {index for index in placing if not is_in_range(builder, index, solution.values[index])}
    if solution.conditions or (outside and not (solution.summed and outside <= set(indices_in(terms)))):
        return False
    return builder.volume([*solution.free, *solution.summed]) <= _MOST_WASTE * builder.volume(placing)
