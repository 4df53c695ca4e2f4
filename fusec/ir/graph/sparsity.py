"""Sums over a sparse constant, as sums over its nonzeros alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, cast, factors_of, product, transform, walk
from fusec.ir.graph import (
    Affine,
    Gather,
    Graph,
    Index,
    Op,
    Position,
    Read,
    SparseTerm,
    Tensor,
    accesses,
    indices_in,
    position,
    read,
    substitute,
)
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.evaluate import value_of
from fusec.ir.graph.parts import part_at

# A multiply-add takes about as long as so many in a dense product: if it is unrolled, if it is and registers cannot
# hold the factors' rows, and if its operands are gathered.
_PRICE_UNROLLED, _PRICE_RELOADED, _PRICE_GATHERED = 2, 4, 42
_MOST_HELD_ELEMENTS = 48
_PRICE_STORED = 4  # that of an element of a partial product
_SPEED_OF_HALVES = 8
_LEAST_GAIN = 1.5
# Unrolled code holds a row of each factor and of the result on chip, and has an instruction for each coefficient.
_LONGEST_ROW, _MOST_ROW_ELEMENTS, _MOST_COEFFICIENTS = 256, 768, 4096
_MOST_FACTORS = 6
_VIEW_OPERATORS = ("cast", "conjugate", "real", "imag", "quotient", "modulo")


def over_nonzeros(graph: Graph, values: Mapping[Tensor, np.ndarray]) -> tuple[Graph, dict[Tensor, np.ndarray]]:
    """Where it pays, a sum takes only the nonzeros of one of these inputs. Any lists of them are the last inputs."""
    values = {tensor: each for tensor, each in values.items() if np.count_nonzero(each) <= each.size / 2}
    if not values:
        return graph, {}
    rewriter = _Rewriter(graph, values)
    for op in graph.ops:
        rewriter.add(op)
    builder, lists = rewriter.builder, rewriter.lists
    return replace(graph, inputs=(*graph.inputs, *lists), ops=tuple(builder.ops), extents=builder.extents), lists


class _Table(NamedTuple):
    values: np.ndarray
    indices: list[Index]


class _Way(NamedTuple):
    """The table takes some factors, and the others multiply that sum as any product would."""

    cost: float
    is_unrolled: bool
    taken: Sequence[Expr]
    others: Sequence[Expr]
    free: list[Index]


class _Rewriter:
    def __init__(self, graph: Graph, values: Mapping[Tensor, np.ndarray]) -> None:
        self.builder = GraphBuilder.rewriting(graph, "sparse")
        self.lists: dict[Tensor, np.ndarray] = {}
        self._largest = max([each.size for each in values.values()])
        self._known = {tensor.name: each for tensor, each in values.items()}
        """The constants, their views and the graph's numbers, by name."""
        self._known |= {number.name: np.asarray(each, number.dtype.numpy) for number, each in graph.numbers.items()}

    def add(self, op: Op) -> None:
        builder = self.builder
        if not op.summed and 0 < builder.volume(op.free) <= self._largest and self._is_view_of_constant(op.body):
            self._known[op.out.name] = self._evaluated(op.body, op.free)
        is_sum = op.summed and op.reducer == "add" and op.out.dtype.kind != "b" and builder.volume(op.indices)
        if not (is_sum and any(each.name in self._known for each in op.operands)):
            builder.ops.append(op)
            return
        # An index of extent 1 may be read along, but is no axis of a table.
        fixed = {index: Affine() for index in op.indices if builder.volume([index]) == 1}
        factors = factors_of(substitute(op.body, fixed))
        constants = [each for each in factors if self._is_view_of_constant(each) and indices_in(each)]
        for constant in constants if len(factors) <= _MOST_FACTORS else ():
            table = _Table(self._evaluated(constant, indices_in(constant)), indices_in(constant))
            others = list(factors)
            others.remove(constant)
            way = min(self._ways(op, table, others), key=lambda each: each.cost, default=None)
            if way and way.cost * _LEAST_GAIN <= self._dense_cost(op, [*map(indices_in, factors)]):
                self._take(op, table, way)
                return
        builder.ops.append(op)

    def _is_view_of_constant(self, value: Expr) -> bool:
        def is_known(node: Expr) -> bool:
            match node:
                case Read(Tensor(name)) | Gather(Tensor(name)) | Var(name):
                    return name in self._known
                case Apply(operator):
                    return operator in _VIEW_OPERATORS
            return isinstance(node, Position | Const)

        is_spread = self.builder.volume(indices_in(value)) > self._largest
        return any(accesses(value)) and all(map(is_known, walk(value))) and not is_spread

    def _evaluated(self, value: Expr, indices: Sequence[Index]) -> np.ndarray:
        shape = tuple([self.builder.extents[index.size] for index in indices])
        grid = dict(zip(indices, np.indices(shape, sparse=True)))
        return np.broadcast_to(value_of(value, grid, self._known), shape)

    # What pays.

    def _ways(self, op: Op, table: _Table, factors: Sequence[Expr]) -> Iterator[_Way]:
        builder = self.builder
        met = [number for number, each in enumerate(factors) if not set(table.indices).isdisjoint(indices_in(each))]
        for numbers in (each for count in range(len(met)) for each in combinations(met, count + 1)):
            taken = [factors[number] for number in numbers]
            others = [each for number, each in enumerate(factors) if number not in numbers]
            own, later = indices_in(product(taken)), {*op.free, *(i for each in others for i in indices_in(each))}
            summed = [index for index in table.indices if index not in later]
            batch = [index for index in own if index not in table.indices]
            if not summed:
                continue
            free = [index for index in op.indices if index in (*table.indices, *batch) and index not in summed]
            rest = self._dense_cost(op, [free, *map(indices_in, others)])
            rest += builder.volume(free) * _PRICE_STORED * (not set(free).issubset(op.free))
            if is_unrolled := self._can_unroll(table, taken, summed):
                terms = self._unrolled_cost(table, taken, summed)
            elif all(_can_gather(each, summed) for each in taken):
                rows = self._rows(table, summed)
                terms = len(rows) * np.count_nonzero(rows, axis=1).max() * _PRICE_GATHERED * len(taken)
            else:
                continue
            yield _Way(terms * builder.volume(batch) + rest, is_unrolled, taken, others, free)

    def _can_unroll(self, table: _Table, factors: Sequence[Expr], summed: Sequence[Index]) -> bool:
        sides = [set(table.indices).intersection(indices_in(each)) for each in factors]
        rows = [self.builder.volume(each) for each in (*sides, set(table.indices).difference(summed))]
        parts = 2 if table.values.dtype.kind == "c" else 1
        is_small = np.count_nonzero(table.values) * parts ** (len(factors) + 1) <= _MOST_COEFFICIENTS
        fits = max(rows) <= _LONGEST_ROW and sum(rows) * parts <= _MOST_ROW_ELEMENTS
        return is_small and fits and bool(np.isfinite(table.values).all())

    def _unrolled_cost(self, table: _Table, factors: Sequence[Expr], summed: Sequence[Index]) -> int:
        """By Horner's rule, a factor takes one multiply-add for each of its own and earlier places that has terms."""
        later, steps, held = set(summed), 0, 0
        for factor in factors:
            later.difference_update(own := [index for index in table.indices if index in indices_in(factor)])
            steps += int(table.values.any(tuple(map(table.indices.index, later))).sum())
            held += self.builder.volume(own)
        return steps * (_PRICE_UNROLLED if held <= _MOST_HELD_ELEMENTS else _PRICE_RELOADED)

    def _dense_cost(self, op: Op, operands: Sequence[Sequence[Index]]) -> float:
        if len(operands) == 1 and set(operands[0]).issubset(op.free):
            return 0
        indices = dict.fromkeys(index for each in operands for index in each)
        letters = {index: opt_einsum.get_symbol(number) for number, index in enumerate(indices)}
        terms = [[letters[index] for index in each if index in letters] for each in (*operands, op.free)]
        subscripts = f"{','.join(map(''.join, terms[:-1]))}->{''.join(terms[-1])}"
        shapes = [tuple([self.builder.extents[index.size] for index in each]) for each in operands]
        is_half = all(each.dtype.is_half for each in op.operands)
        return _multiply_adds(subscripts, *shapes) / (_SPEED_OF_HALVES if is_half else 1)

    def _rows(self, table: _Table, summed: Sequence[Index]) -> np.ndarray:
        """The table as a matrix, with a column for each point of the summed indices."""
        axes = [table.indices.index(index) for index in summed]
        return np.moveaxis(table.values, axes, range(-len(axes), 0)).reshape(-1, self.builder.volume(summed))

    # The two forms.

    def _take(self, op: Op, table: _Table, way: _Way) -> None:
        builder, summed = self.builder, [index for index in table.indices if index not in way.free]
        total = (self._unrolled if way.is_unrolled else self._gathered)(table, way.taken, way.free, summed)
        # The indices of extent 1 are gone, and with them the sums of one term.
        later = [index for index in op.summed if index not in summed and builder.volume([index]) > 1]
        if later or way.others or not isinstance(total, Read):
            builder.ops.append(replace(op, body=product([total, *way.others]), summed=tuple(later)))
        else:
            builder.ops[-1] = replace(op, body=builder.ops[-1].body, summed=builder.ops[-1].summed)

    def _unrolled(self, table: _Table, factors: Sequence[Expr], free: list[Index], summed: list[Index]) -> Expr:
        """The term is real. Each part of a complex factor, and of the result, has its own coefficients."""
        builder, (values, indices), dtype = self.builder, table, factors[0].dtype
        reals, parts = [], []
        for factor in factors:
            if _uncast(factor).dtype.kind == "c":
                parts.append(builder.index(2))
                reals.append(part_at(factor, parts[-1]))
                values = values[..., None] * np.array([1, 1j])
            else:
                reals.append(cast(_uncast(factor), dtype.real))
        own = [builder.index(2)] if dtype.kind == "c" else []
        values = np.stack([values.real, values.imag], -1) if own else values
        coefficients = zip(map(tuple, np.argwhere(values).tolist()), values[values != 0].tolist())
        term = SparseTerm(tuple(reals), tuple(map(position, (*indices, *parts, *own))), tuple(coefficients))
        total = builder.define([*free, *own], term, [*summed, *parts], named=False)
        return apply("complex", read(total, *free, 0), read(total, *free, 1)) if own else read(total, *free)

    def _gathered(self, table: _Table, factors: Sequence[Expr], free: list[Index], summed: list[Index]) -> Expr:
        """Two inputs list the values and the places of each row's nonzeros, padded to one length."""
        builder, rows = self.builder, self._rows(table, summed)
        term = builder.index(length := max(int(np.count_nonzero(rows, axis=1).max()), 1))
        columns = np.argsort(rows == 0, axis=1, kind="stable")[:, :length]
        nonzeros, along = np.take_along_axis(rows, columns, 1), [*filter(free.__contains__, table.indices), term]
        places = zip(summed, np.unravel_index(columns, [builder.extents[index.size] for index in summed]))
        at = {index: self._listed(np.where(nonzeros != 0, each, -1), DType.INT64, along) for index, each in places}
        body = product([self._listed(nonzeros, factors[0].dtype, along), *(_at_places(each, at) for each in factors)])
        return read(builder.define(free, body, [term], named=False), *free)

    def _listed(self, values: np.ndarray, dtype: DType, indices: Sequence[Index]) -> Read:
        tensor = Tensor(f"sparse_k{len(self.lists)}", dtype, tuple([each.size for each in indices]))
        self.lists[tensor] = np.ascontiguousarray(values, dtype.numpy).reshape(self.builder.shape(tensor))
        return read(tensor, *indices)


@lru_cache(maxsize=1024)
def _multiply_adds(subscripts: str, *shapes: tuple[int, ...]) -> float:
    return float(opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize="optimal")[1].opt_cost) / 2


def _uncast(factor: Expr) -> Expr:
    while isinstance(factor, Apply) and factor.operator in ("cast", "conjugate"):
        factor = factor.arguments[0]
    return factor


def _can_gather(factor: Expr, summed: Sequence[Index]) -> bool:
    """Whether it is a read, in which each of these indices is a whole subscript."""
    access = _uncast(factor)
    return isinstance(access, Read) and all(
        at.index or dict(at.terms).keys().isdisjoint(summed) for at in access.subscripts
    )


def _at_places(factor: Expr, places: Mapping[Any, Expr]) -> Expr:
    """The factor at a nonzero's place. The padding's place is -1, where a Gather is 0 whatever the tensor holds."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and any(at.index in places for at in node.subscripts):
            return Gather(node.tensor, tuple([places.get(at.index) or Position(at) for at in node.subscripts]))
        return node

    return transform(factor, rule)
