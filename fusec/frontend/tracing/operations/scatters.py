"""The new contents of an array, after an assignment or an accumulation at index arrays."""

from __future__ import annotations

import numpy as np

from fusec.frontend.casting import widened
from fusec.frontend.keyed_terms import Group, KeyedTerms
from fusec.frontend.operands import Operand
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.operations import constants, sealed
from fusec.frontend.tracing.operations.elementwise import with_slopes
from fusec.frontend.tracing.operations.gathers import Key, Selection
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast, identity, uncast
from fusec.ir.graph import Affine, Tensor, indices_in, substitute


class _Terms(KeyedTerms):
    """The elements of a Selection, in indices of their own."""

    def __init__(self, selection: Selection) -> None:
        builder = recording().builder
        indices, free, keys = [*map(builder.index, selection.shape)], [], {}
        self.at = [*map(Affine.of, indices)]
        selection.check(self.at)
        for own, position, extent in zip(selection.subscripts, selection.positions(self.at), selection.array.shape):
            is_kept = not isinstance(own, Key) and own.terms
            free.append(indices_in(position)[0] if is_kept else builder.index(extent))
            if isinstance(own, Key):
                keys[free[-1]] = position
        super().__init__(builder, free, keys, indices)
        self.old = selection.array.operand.at([*map(Affine.of, free)])

    def may_repeat(self, group: Group) -> bool:
        """A trace may know the keys."""
        if not super().may_repeat(group) or any(sealed.is_distinct(key, group.sources) for key in group.keys.values()):
            return False
        record, builder = recording(), self._builder
        known = {place: key for place, key in group.keys.items() if record.is_known(Operand(key))}
        if not known:
            return True
        label: Expr = self.rank(group.batch)
        for place, key in known.items():
            label = apply("add", apply("multiply", label, Const(builder.volume([place]), DType.INT64)), key)
        labels = constants.host_values(_array(builder.define([*group.batch, *group.sources], label)))
        return labels is None or len(np.unique(labels)) < labels.size


def assigned(selection: Selection, values: Operand, are_distinct: bool = False) -> TracedArray:
    """The values have the Selection's shape and the array's dtype. Where subscripts repeat, the last one wins.

    The search for that is spared if the subscripts are known to be distinct.
    """
    record, dtype = recording(), values.dtype
    is_empty = not (record.builder.is_sharded or all((*selection.shape, *selection.array.shape)))
    if is_empty and DIFFERENTIATING.get():  # the values' gradient is then zeros, and not None
        return accumulated(selection, values)
    terms = _Terms(selection)
    if is_empty:
        return TracedArray.of(selection.array.operand)
    lasts = [] if are_distinct else terms.lasts()
    # PyTorch also gives the gradient to the values that have lost.
    has_losers = DIFFERENTIATING.get() and record.is_torch and (lasts or terms.idle) and dtype.kind in "fc"
    ends = {index: Affine.of(record.builder.volume([index]) - 1) for index in terms.idle}
    value = substitute((record.detach(values) if has_losers else values).at(terms.at), ends)
    result = _array(terms.put(terms.old, value, lasts))
    if not has_losers:
        return result
    sums = record.builder.define(terms.free, terms.totals(widened(values.at(terms.at), dtype), "add"))
    return with_slopes(result, (result, lambda: 1), (_array(sums), lambda: 1))


def accumulated(selection: Selection, values: Operand, reducer: str = "add") -> TracedArray:
    """As `assigned`, but each element is reduced with all the values for it. Halves are reduced as float32."""
    terms, dtype = _Terms(selection), selection.array.ir_dtype
    term = widened(values.at(terms.at), values.dtype)
    if _is_constant(terms.old, identity(reducer, dtype)):
        return _array(recording().builder.define(terms.free, cast(terms.totals(term, reducer), dtype)))

    def join(old: Expr, total: Expr) -> Expr:
        if reducer == "add" and dtype.kind in "fc":  # unlike a sum, this leaves -0.0 where there are no terms
            return cast(apply("subtract", widened(old, dtype), apply("subtract", Const(0, total.dtype), total)), dtype)
        return cast(apply(reducer, widened(old, dtype), total), dtype)

    # Another thread may write an argument's other rows. A complex product with 1 would make NaN of an infinite part.
    is_argument = selection.array.buffer.storage.is_outside and not DIFFERENTIATING.get()
    spares_others = is_argument or (reducer == "multiply" and dtype.kind == "c")
    return _array(terms.accumulated(terms.old, term, reducer, join, spares_others))


def _array(tensor: Tensor) -> TracedArray:
    return TracedArray.of(recording().operand(tensor))


def _is_constant(element: Expr, constant: Const) -> bool:
    element = uncast(element)
    return isinstance(element, Const) and element.value == constant.value and "-0" not in element.spelling
