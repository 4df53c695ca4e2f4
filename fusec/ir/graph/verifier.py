"""Checks that a Graph keeps the rules of `fusec.ir.graph` and `fusec.ir.operators`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from fusec.errors import CompilerFault
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, apply, walk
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
    Tensor,
    indices_in,
)
from fusec.ir.operators import BITWISE, FLOATING, OPERATORS, REDUCERS


def verify(graph: Graph) -> None:
    """Raises CompilerFault at the first broken rule."""
    for fault in _graph_faults(graph):
        raise CompilerFault(f"malformed Graph: {fault}")


def _graph_faults(graph: Graph) -> Iterator[str]:
    scope: dict[str, Tensor | Var] = {}

    def declare(each: Tensor | Var) -> Iterator[str]:
        if each.name in scope:
            yield f"{each.name} is defined twice"
        if isinstance(each, Tensor) and not all(size in graph.extents for size in each.shape):
            yield f"a size of {each.name} has no extent"
        scope[each.name] = each

    for each in (*graph.inputs, *graph.numbers):
        yield from declare(each)
    for op in graph.ops:
        yield from (f"{fault}, in the Op of {op.out.name}" for fault in _op_faults(op, graph, scope))
        yield from declare(op.out)
    if len({op.out for op in graph.ops} & set(graph.outputs)) < len(graph.outputs):
        yield "the outputs are not distinct results of Ops"
    ranks = {each.name: len(each.shape) for each in graph.arrays}
    if graph.views and ranks != {name: len(view.strides) for name, view in graph.views.items()}:
        yield "the views do not match the inputs and outputs"


def _op_faults(op: Op, graph: Graph, scope: Mapping[str, Tensor | Var]) -> Iterator[str]:
    if len({index.name for index in op.indices}) < len(op.indices):
        yield "an index is bound twice"
    if not all(size in graph.extents for size in (*op.out.shape, *(index.size for index in op.indices))):
        yield "a size has no extent"
    extents = {index: graph.extents[index.size] for index in op.indices}
    if isinstance(op.body, Overwrite):
        if op.body.replaced.tensor.shape != op.out.shape:
            yield "the result is not like the tensor that it overwrites"
    elif graph.shape(op.out) != tuple(extents[index] for index in op.free):
        yield "the free indices do not span the result"
    if op.body.dtype is not op.out.dtype:
        yield f"the body is {op.body.dtype} but the result is {op.out.dtype}"
    if op.summed and not isinstance(op.body, Put) and (op.reducer not in REDUCERS or op.out.dtype.is_half):
        yield f"there is no reduction by {op.reducer} in {op.out.dtype}"
    parts = op.body.children if isinstance(op.body, Scatter | Put | Overwrite | Inversion | SparseTerm) else (op.body,)
    if isinstance(op.body, SparseTerm) and not (op.summed and set(op.summed).issubset(op.body.indices)):
        yield "a sparse term is not summed along its table alone"
    if isinstance(op.body, Scatter | Put):
        yield from _key_faults(op, op.body)
    for node in (node for part in parts for node in walk(part)):
        yield from _node_faults(node, extents, graph, scope)


def _key_faults(op: Op, body: Scatter | Put) -> Iterator[str]:
    allowed = [*map(Position, [Affine(), *map(Affine.of, op.free)])]  # an axis of extent 1 leaves the place 0
    if len(body.keys) != len(body.places) or not all(place in allowed for place in body.places):
        yield "each key needs a free index as its place"
    if any(key.dtype is not DType.INT64 for key in body.keys):
        yield "a key is not int64"
    placed = {index for place in body.places for index in indices_in(place)}
    if any(placed.intersection(indices_in(each)) for each in (body.value, *body.keys)):
        yield "a term depends on a place"
    if isinstance(body, Put) and (body.rest.dtype is not body.dtype or set(indices_in(body.rest)) - set(op.free)):
        yield "the rest is not an element of the result"


def _node_faults(
    node: Expr, extents: Mapping[Index, int], graph: Graph, scope: Mapping[str, Tensor | Var]
) -> Iterator[str]:
    match node:
        case Var(name) if scope.get(name) != node:
            yield f"{name} is no scalar of the graph"
        case Read(tensor) | Gather(tensor) if scope.get(tensor.name) != tensor:
            yield f"{tensor.name} is read before it is defined, or as another type"
        case Read(tensor) | Gather(tensor) if len(node.subscripts) != len(tensor.shape):
            yield f"{node} has the wrong number of subscripts"
        case Read(tensor, subscripts):
            for at, extent in zip(subscripts, graph.shape(tensor)):
                yield from _affine_faults(at, extents)
                lowest, highest = at.span(graph.extents)
                if all(extents.values()) and not 0 <= lowest <= highest < extent:
                    yield f"{node} is out of bounds"
        case Gather(_, positions) if any(position.dtype is not DType.INT64 for position in positions):
            yield f"a subscript of {node} is not int64"
        case Position(at):
            yield from _affine_faults(at, extents)
        case Apply() if not _is_well_typed(node):
            yield f"{node.operator} cannot make {node.dtype} of {', '.join(str(a.dtype) for a in node.arguments)}"
        case ComplexMatrix() if node.real.dtype is not node.imaginary.dtype or node.dtype.kind != "f":
            yield f"the parts in {node} are not of one real type"
        case _ if not isinstance(node, Const | Var | Gather | Apply | ComplexMatrix):
            yield f"{type(node).__name__} is no node of a Graph"


def _affine_faults(at: Affine, extents: Mapping[Index, int]) -> Iterator[str]:
    if at != at + 0:
        yield f"the terms of {at} are not sorted, distinct and non-zero"
    yield from (f"index {index} is not bound" for index, _ in at.terms if index not in extents)


def _is_well_typed(node: Apply) -> bool:
    operator, dtypes = node.operator, [argument.dtype for argument in node.arguments]
    if operator in ("cast", "bitcast"):
        return len(dtypes) == 1 and (operator == "cast" or dtypes[0].itemsize == node.dtype.itemsize)
    if operator not in OPERATORS or len(dtypes) != getattr(OPERATORS[operator], "nin", len(dtypes)):
        return False
    if operator == "select" and (len(dtypes) != 3 or dtypes.pop(0) is not DType.BOOL):
        return False
    kinds = "fc" if operator in FLOATING else "biu" if operator in BITWISE else "biufc"
    is_uniform = len(set(dtypes)) == 1 and dtypes[0].kind in kinds and not dtypes[0].is_half
    return is_uniform and apply(operator, *node.arguments).dtype is node.dtype
