"""Brings the later products of a half einsum to a GPU's matrix units, and lets rounded sums be stored as halves.

Eager libraries round each partial product to the half type. bfloat16 has the range of float32, so that is done here
too. In float16 a partial product could overflow on a path that they do not take, so it keeps float32's range, with
the digits of float16: that is TF32.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, cast, factors_of, transform, unwidened, walk
from fusec.ir.graph import Graph, Op, Read, Tensor, accesses, indices_in, points_of, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.products import matrix_operands, rounded_to_tf32

# Fewer multiply-adds gain nothing by the matrix units.
_FEWEST_POINTS = 1 << 20
FEWEST_ROUNDED = 1 << 21
"""A product with fewer elements may have to be split among blocks, which store their parts unrounded."""
_MOST_STEPS_TO_ROUNDING = 4


def half_einsums(graph: Graph) -> dict[str, DType]:
    """The results of a front end's sums of three or more halves, each with their dtype, if they end as halves too."""
    found, definitions = {}, {op.out: op for op in graph.ops}
    for op in [op for op in graph.ops if op.summed and op.reducer == "add" and op.out.dtype is DType.FLOAT32]:
        factors = [each for each in factors_of(op.body) if indices_in(each)]
        # An operand that the program itself has widened is the result of a step.
        own = [unwidened(each).dtype for each in factors if unwidened(each).dtype.is_half]
        if len(factors) > 2 and len(own) > 1:
            dtypes = {_narrowest(each, definitions) for each in factors}
            if dtypes == {own[0]} and _is_rounded_soon(op.out, own[0], graph, _MOST_STEPS_TO_ROUNDING):
                found[op.out.name] = own[0]
    return found


def _narrowest(value: Expr, definitions: Mapping[Tensor, Op]) -> DType:
    while isinstance(value := unwidened(value), Read) and not value.dtype.is_half:
        if (op := definitions.get(value.tensor)) is None or op.summed:
            break
        value = op.body
    return value.dtype


def _is_rounded_soon(tensor: Tensor, half: DType, graph: Graph, steps: int) -> bool:
    """Whether only elementwise steps, such as those of `alpha` and `beta`, come before its rounding."""
    if tensor.dtype is half or not steps or tensor in graph.outputs:
        return tensor.dtype is half
    readers = [op for op in graph.ops if tensor in op.operands]
    return all(not op.summed and _is_rounded_soon(op.out, half, graph, steps - 1) for op in readers)


def round_partial_products(graph: Graph, einsums: Mapping[str, DType]) -> Graph:
    """Takes a graph whose products have just been ordered, and the `half_einsums` that it had before."""
    if not einsums:
        return graph
    partials, halves, ops = {op.out for op in graph.ops if not op.is_named}, dict(einsums), []
    for op in reversed(graph.ops):
        if half := halves.get(op.out.name):
            halves |= {tensor.name: half for tensor in op.operands if tensor in partials}
            if (operands := matrix_operands(op)) and points_of(op, graph.extents) >= _FEWEST_POINTS:
                rounded = [_rounded(x, half) if isinstance(x, Read) and x.tensor in partials else x for x in operands]
                op = replace(op, body=op.body.with_children(tuple(rounded)))
        ops.append(op)
    return replace(graph, ops=tuple(reversed(ops)))


def _rounded(value: Expr, half: DType) -> Expr:
    return cast(cast(value, half), value.dtype) if half is DType.BFLOAT16 else rounded_to_tf32(value)


def separate_roundings(graph: Graph) -> Graph:
    """If all readers of a large product round it to a half, one Op does that for them. Its result can be stored."""
    products = [op for op in graph.ops if op.out.dtype is DType.FLOAT32 and op.out not in graph.outputs and op.summed]
    readers: dict[Tensor, list[Op]] = defaultdict(list)
    for op in graph.ops if products else ():
        for tensor in op.operands:
            readers[tensor].append(op)
    builder = GraphBuilder.rewriting(graph, "halves")
    halves = {op.out: half for op in filter(matrix_operands, products) if (half := _only_rounded(op, readers[op.out]))}
    rounded: dict[Tensor, Tensor] = {}

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("cast", (Read(tensor, subscripts),)) if tensor in rounded:
                return Read(rounded[tensor], subscripts)
        return node

    for op in graph.ops:
        builder.ops.append(op if rounded.keys().isdisjoint(op.operands) else replace(op, body=transform(op.body, rule)))
        if op.out in halves and builder.volume(op.free) >= FEWEST_ROUNDED:
            rounded[op.out] = op.out._replace(name=f"{op.out.name}_rounded", dtype=halves[op.out])
            body = cast(read(op.out, *op.free), halves[op.out])
            builder.ops.append(Op(rounded[op.out], op.free, body, is_named=op.is_named))
    return builder.finish(graph.outputs) if rounded else graph


def _only_rounded(product: Op, readers: Sequence[Op]) -> DType | None:
    """The half to which each read rounds it, unless a reader does nothing else."""
    casts = [node for op in readers for node in walk(op.body) if _rounds(node, product.out)]
    reads = [each for op in readers for each in accesses(op.body) if each.tensor == product.out]
    is_alike = len(casts) == len(reads) and len({each.dtype for each in casts}) == 1
    return casts[0].dtype if is_alike and not any(op.body in casts for op in readers) else None


def _rounds(node: Expr, tensor: Tensor) -> bool:
    match node:
        case Apply("cast", (Read(source),), dtype):
            return source == tensor and dtype.is_half
    return False
