"""What a Graph means: a plain NumPy evaluator that generated code is tested against."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusec.ir.expr import TRUE, Apply, Const, Expr, Var, identity, product
from fusec.ir.graph import (
    Affine,
    ComplexMatrix,
    Gather,
    Graph,
    Index,
    Inversion,
    Op,
    Overwrite,
    Position,
    Put,
    Read,
    Scatter,
    SparseTerm,
)
from fusec.ir.graph.inversions import TableShape, inverted
from fusec.ir.operators import compute


def evaluate(graph: Graph, arguments: Sequence[Any]) -> list[np.ndarray]:
    """The outputs for one value per input. Each Op takes memory for all values of all its indices."""
    given = [*zip(graph.inputs, arguments, strict=True), *graph.numbers.items()]
    values = {each.name: np.asarray(value, each.dtype.numpy) for each, value in given}
    for op in graph.ops:
        values[op.out.name] = _evaluate_op(op, graph, values)
    return [values[tensor.name] for tensor in graph.outputs]


def value_of(expr: Expr, grid: Mapping[Index, Any], values: Mapping[str, np.ndarray]) -> np.ndarray:
    """An expression at these values of its indices. `values` has its tensors and scalars, by name."""
    match expr:
        case Const(number, dtype):
            return np.asarray(number, dtype.numpy)
        case Var(name):
            return values[name]
        case Position(at):
            return np.asarray(sum(grid[index] * factor for index, factor in at.terms) + at.offset, np.int64)
        case Read(tensor, subscripts):
            return values[tensor.name][tuple(value_of(Position(at), grid, values) for at in subscripts)]
        case Gather(tensor, subscripts):
            array = values[tensor.name]
            padded = np.pad(array, (0, 1)) if subscripts else array
            wanted = zip([value_of(each, grid, values) for each in subscripts], array.shape)
            return padded[tuple(np.where((at >= 0) & (at < extent), at, extent) for at, extent in wanted)]
        case ComplexMatrix():
            return value_of(expr.written_out(), grid, values)
        case SparseTerm(factors, at, coefficients):
            places, table = np.broadcast_arrays(*[value_of(each, grid, values) for each in at]), dict(coefficients)
            found = np.vectorize(lambda *place: table.get(place, 0), [expr.dtype.numpy])(*places)
            terms = compute("multiply", [found, value_of(product(list(factors)), grid, values)], expr.dtype.numpy)
            return np.where(found == 0, found, terms)
        case Apply(operator, arguments, dtype):
            return compute(operator, [value_of(each, grid, values) for each in arguments], dtype.numpy)
    raise TypeError(expr)


def _evaluate_op(op: Op, graph: Graph, values: Mapping[str, np.ndarray]) -> np.ndarray:
    def over(indices: Sequence[Index], expr: Expr) -> np.ndarray:
        shape = tuple(graph.extents[index.size] for index in indices)
        grid = dict(zip(indices, np.indices(shape, sparse=True)))
        return np.broadcast_to(value_of(expr, grid, values), shape) if all(shape) else np.empty(shape, expr.dtype.numpy)

    if isinstance(op.body, Scatter | Put):
        return _at_keys(op, op.body, over)
    if isinstance(op.body, Inversion):
        keys = values[op.body.keys.tensor.name]
        return inverted(keys, TableShape.of(int(values[op.body.rows.name]), len(keys)))
    if isinstance(op.body, Overwrite):
        result = values[op.body.replaced.tensor.name].copy()
        subscripts = [over(op.free, each) for each in op.body.replaced.subscripts]
        is_inside = _inside(subscripts, result.shape)
        places = tuple([at[is_inside] for at in subscripts])
        return _updated(result, places, over(op.free, op.body.value)[is_inside], op.body.reducer)
    terms = over(op.indices, op.body)
    if not op.summed:
        return terms.copy()
    axes, start = tuple(range(len(op.free), terms.ndim)), identity(op.reducer, op.out.dtype).value
    with np.errstate(all="ignore"):
        return np.asarray(getattr(np, op.reducer).reduce(terms, axes, terms.dtype, initial=start))


def _inside(subscripts: Sequence[np.ndarray], shape: Sequence[int]) -> Any:
    return np.all([(at >= 0) & (at < extent) for at, extent in zip(subscripts, shape)], axis=0)


def _at_keys(op: Op, body: Scatter | Put, over: Callable[[Sequence[Index], Expr], np.ndarray]) -> np.ndarray:
    result = over(op.free, body.rest if isinstance(body, Put) else identity(op.reducer, body.dtype)).copy()
    positions, keys = [Position(Affine.of(index)) for index in op.free], dict(zip(body.places, body.keys))
    terms = [*op.summed, *(index for index, position in zip(op.free, positions) if position not in keys)]
    subscripts = [over(terms, keys.get(position, position)) for position in positions]
    is_inside = over(terms, TRUE) & _inside(subscripts, result.shape)
    for place, key in zip(body.places, body.keys):
        if place not in positions:  # that of an axis of extent 1, which has been dropped
            is_inside = is_inside & (over(terms, key) == 0)
    values = over(terms, body.value)[is_inside]
    places = np.zeros(len(values), np.int64), *[at[is_inside] for at in subscripts]
    return _updated(result[None], places, values, "" if isinstance(body, Put) else op.reducer)[0, ...]


def _updated(array: np.ndarray, places: tuple[np.ndarray, ...], values: np.ndarray, reducer: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        if reducer:
            getattr(np, reducer).at(array, places, values)
        else:
            array[places] = values
    return array
