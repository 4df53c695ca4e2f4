"""Carries cotangents backwards through Ops, and through the expression of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial, reduce

from fusec.frontend.casting import convert
from fusec.frontend.checks import unpoisoned
from fusec.frontend.gradients.derivatives import argument_cotangents, conjugate
from fusec.frontend.gradients.scattering import scatter
from fusec.frontend.operands import long_product
from fusec.frontend.slopes import given_slope
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, cast, factors_of, has_more_nodes
from fusec.ir.formulas import Term
from fusec.ir.graph import Affine, Gather, Index, Op, Position, Put, Read, Scatter, Tensor, indices_in, read, substitute
from fusec.ir.graph.builder import GraphBuilder

_LARGEST_REPEATED = 40  # nodes; a larger subexpression gets an Op of its own
_LONGEST_SUM = 16  # terms in one Op


def pull_back(
    builder: GraphBuilder,
    seeds: Iterable[tuple[Tensor, Tensor]],
    wanted: Sequence[Tensor],
    detached: Collection[Tensor],
) -> list[Tensor | None]:
    """Defines the gradient of each wanted tensor, from results that are each paired with a cotangent of their type.

    It is None where no result depends on the tensor. The `detached` tensors count as constants.
    """
    return _Reversal(builder, wanted, detached).run(seeds)


class _Terms:
    """The terms of an Op, each of which counts for one element of its result. Keys may say for which."""

    def __init__(self, builder: GraphBuilder, op: Op) -> None:
        self._builder, self.op, self.value = builder, op, op.body
        self.keys: dict[Index, Expr] = {}
        if isinstance(op.body, Scatter | Put):
            self.value = op.body.value
            self.keys = {indices_in(place)[0]: key for key, place in zip(op.body.keys, op.body.places)}
        kept = [index for index in op.free if index not in self.keys]
        self.indices = [*op.summed, *kept] if self.keys else [*op.indices]

    def of_result(self, tensor: Tensor) -> Expr:
        """Each term's element of a tensor that has the result's shape."""
        if not self.keys:
            return read(tensor, *self.op.free)
        return Gather(tensor, tuple([self.keys.get(index, Position(Affine.of(index))) for index in self.op.free]))

    def reduced(self, reducer: str, value: Expr) -> Tensor:
        """Reduces other values in the same groups."""
        if self.keys:
            return self._builder.scatter(self.op.free, self.keys, value, self.indices, reducer)
        return self._builder.define(self.op.free, value, self.op.summed, reducer)


class _Reversal:
    def __init__(self, builder: GraphBuilder, wanted: Sequence[Tensor], detached: Collection[Tensor]) -> None:
        self._builder, self._wanted = builder, wanted
        self._varying, self._ops = set(wanted), list[Op]()
        for op in builder.ops:
            if op.out not in detached and self._varies(op.body):
                self._varying.add(op.out)
                self._ops.append(op)
        self._parts: dict[Tensor, list[Tensor]] = defaultdict(list)  # of each tensor's cotangent

    def run(self, seeds: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor | None]:
        for output, given in seeds:
            self._parts[output].append(given)
        for op in reversed(self._ops):
            if not (total := self._total(op.out)):
                continue
            # An empty shard takes the same steps as the others.
            if isinstance(op.body, Put):
                self._through_put(op, op.body, total)
            elif self._builder.volume(op.indices) or self._builder.is_sharded:
                terms = _Terms(self._builder, op)
                cotangent = self._through_reducer(terms, total)
                self._visit(terms.value, cotangent, terms.indices, terms.value if op.summed else read(op.out, *op.free))
            else:
                self._pass_zeros(op, total)
        return [self._total(tensor) for tensor in self._wanted]

    def _through_put(self, op: Op, put: Put, total: Tensor) -> None:
        terms, dtype = _Terms(self._builder, op), total.dtype.arithmetic
        if self._varies(put.value):
            self._visit(put.value, cast(terms.of_result(total), dtype), terms.indices)
        if self._varies(put.rest):
            cleared = Put(Const(0, dtype), put.keys, put.places, cast(read(total, *op.free), dtype))
            self._visit(put.rest, read(self._builder.define(op.free, cleared, op.summed), *op.free), op.free)

    def _pass_zeros(self, op: Op, total: Tensor) -> None:
        """Each zero is a sum of no terms. As a constant, it would leave a second derivative no operands to reach."""
        term = apply("multiply", *(cast(each, total.dtype.arithmetic) for each in (read(total, *op.free), op.body)))
        for tensor in filter(self._varying.__contains__, op.operands):
            body = convert(term, tensor.dtype.arithmetic)
            self._parts[tensor].append(self._builder.define(self._axes(tensor), body, op.free + op.summed))

    def _varies(self, node: Expr) -> bool:
        if isinstance(node, Read | Gather):
            return node.tensor in self._varying
        return node.dtype.kind in "fc" and any(map(self._varies, node.children))

    def _axes(self, tensor: Tensor) -> list[Index]:
        return [self._builder.index(extent) for extent in self._builder.shape(tensor)]

    def _total(self, tensor: Tensor) -> Tensor | None:
        """The tensor's cotangent. That of a half is rounded too, so that its products can use the same instructions."""
        if not (parts := self._parts[tensor]):
            return None
        free = self._axes(tensor)
        terms = [cast(read(part, *free), tensor.dtype.arithmetic) for part in parts]
        add = partial(reduce, partial(apply, "add"))
        while len(terms) > _LONGEST_SUM:
            terms = [*terms[_LONGEST_SUM:], self._builder.element(free, add(terms[:_LONGEST_SUM]))]
        value = cast(add(terms) if parts[1:] else read(parts[0], *free), tensor.dtype)
        self._builder.line_up(total := self._builder.define(free, value), tensor)
        return total

    def _visit(self, node: Expr, cotangent: Expr, indices: Sequence[Index], result: Expr | None = None) -> None:
        """The node's cotangent is `cotangent`, summed over those of `indices` that the node lacks."""
        match node:
            case Read(tensor) | Gather(tensor):
                self._parts[tensor].append(scatter(self._builder, node, cotangent, indices))
            case Apply("cast", (argument,)) if argument.dtype.arithmetic is node.dtype.arithmetic:
                self._visit(argument, cotangent, indices)
            case Apply("select", (Apply("less_equal", (Var() as extent, _)), _, inner)) if (
                extent.dtype is DType.UINT64 and extent in self._builder.numbers and unpoisoned(node)
            ):
                self._visit(inner, cotangent, indices)  # the term of a read that strays is lost anyway
            case Apply() if given := given_slope(node):
                value, x, slope = given
                for argument, each in ((value, cotangent), (x, apply("multiply", cotangent, conjugate(slope)))):
                    if self._varies(argument):
                        self._visit(argument, each, indices)
            case Apply("multiply"):  # stays one product, whose order is searched for later
                factors = factors_of(node)
                others = [*map(conjugate, factors)]
                for place, factor in enumerate(factors):
                    if self._varies(factor):
                        self._visit(factor, long_product(*others[:place], cotangent, *others[place + 1 :]), indices)
            case Apply(_, arguments):
                own = indices_in(node)
                # The result is the same all along an index that the node lacks.
                result = result and substitute(result, {index: Affine() for index in indices if index not in own})
                if len(own) < len(indices) or has_more_nodes(cotangent, _LARGEST_REPEATED):
                    cotangent = self._builder.element(own, cotangent, indices)
                cotangents = argument_cotangents(node, result or node, cotangent, self._keep_small)
                for argument, each in zip(arguments, cotangents):
                    if self._varies(argument):
                        self._visit(argument, each, own)

    def _keep_small(self, value: Expr) -> Expr:
        return self._builder.element(indices_in(value), value) if has_more_nodes(value, _LARGEST_REPEATED) else value

    def _through_reducer(self, terms: _Terms, total: Tensor) -> Expr:
        """The cotangent of each term, from that of the results."""
        op, dtype = terms.op, total.dtype.arithmetic
        cotangent = cast(terms.of_result(total), dtype)
        if op.reducer == "add" or self._builder.volume(op.summed) == 1:
            return cotangent

        def reduced(reducer: str, body: Term) -> Term:
            return Term(terms.of_result(terms.reduced(reducer, body.expr)), self._keep_small)

        term = Term(terms.value, self._keep_small)
        if op.reducer != "multiply":  # ties get equal portions
            is_extreme = term.equals(reduced(op.reducer, term)).select(term.constant(1), 0)
            ties: Expr = read(terms.reduced("add", is_extreme.expr), *op.free)
            if terms.keys:  # an element may have no terms
                ties = apply("maximum", ties, Const(1, dtype))
            portion = self._builder.define(op.free, apply("divide", cast(read(total, *op.free), dtype), ties))
            return apply("multiply", terms.of_result(portion), is_extreme.expr)
        # The other terms' product is that of the non-zero ones times that of the zeros. A lone zero is taken from
        # the terms and not written as a constant, so that the second derivative is right too.
        is_zero = term.equals(0)
        nonzero, zero, count = is_zero.select(1, term), is_zero.select(term, 0), is_zero.select(term.constant(1), 0)
        other_zeros = reduced("add", count) - count
        zeros = other_zeros.equals(0).select(1, other_zeros.equals(1).select(reduced("add", zero) - zero, 0))
        return apply("multiply", cotangent, conjugate((reduced("multiply", nonzero) / nonzero * zeros).expr))
