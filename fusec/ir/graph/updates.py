"""Outputs that may be written over the inputs that hold their old values, element by element."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from fusec.ir.expr import Expr, transform, walk
from fusec.ir.graph import Graph, Op, Put, Read, Scatter, Size, Tensor, accesses, read

_LARGEST_JOINED = 256  # nodes


def needed_ops(ops: Sequence[Op], outputs: Collection[Tensor]) -> list[Op]:
    """Those of the Ops on which the outputs depend."""
    needed, found = set(outputs), []
    for op in reversed(ops):
        if op.out in needed:
            needed.update(op.operands)
            found.append(op)
    return found[::-1]


def in_single_steps(graph: Graph, olds: Mapping[Tensor, Collection[Tensor]]) -> Graph:
    """Joins the elementwise Ops between each of these outputs and the inputs with its old values, as in `a * x + y`."""
    joined = {new: op for new, own in olds.items() if (op := _joined(graph.ops, graph.outputs, new, tuple(own)))}
    return replace(graph, ops=tuple([joined.get(op.out, op) for op in graph.ops])) if joined else graph


@lru_cache(maxsize=256)
def _joined(ops: tuple[Op, ...], outputs: tuple[Tensor, ...], new: Tensor, olds: tuple[Tensor, ...]) -> Op | None:
    steps: dict[Tensor, Op] = {}

    def rule(node: Expr) -> Expr:
        return steps[node.tensor].element(node.subscripts) if isinstance(node, Read) and node.tensor in steps else node

    for op in ops:
        if _is_elementwise(op) and any(each in olds or each in steps for each in op.operands):
            step = replace(op, body=transform(op.body, rule))
            if op.out == new:
                return None if step == op else step
            if op.out not in outputs and sum(1 for _ in walk(step.body)) <= _LARGEST_JOINED:
                steps[op.out] = step
    return None


def _is_elementwise(op: Op) -> bool:
    return not (op.summed or isinstance(op.body, Put | Scatter))


def updates_in_place(graph: Graph, new: Tensor, old: Tensor) -> bool:
    """Whether each old element is read only to make the new one, however the Ops are then fused."""
    if graph.views[new.name].over == old.name:  # both tiers then see to the order of their reads and writes
        return True
    lies_alike = old.dtype is new.dtype and graph.views[old.name] == graph.views[new.name]
    singles = tuple([size for size in new.shape if graph.extents[size] == 1])
    return _reads_own_elements(graph.ops, graph.outputs, new, old, singles, lies_alike)


@lru_cache(maxsize=256)
def _reads_own_elements(
    ops: tuple[Op, ...],
    outputs: tuple[Tensor, ...],
    new: Tensor,
    old: Tensor,
    singles: tuple[Size, ...],
    may_read: bool,
) -> bool:
    """An axis whose size is among the `singles` has the extent 1, and may be read at 0."""
    needed = needed_ops(ops, outputs)
    if not any(old in op.operands for op in needed):
        return True
    for op in needed:
        own = read(old, *op.free), read(old, *[0 if index.size in singles else index for index in op.free])
        is_update = may_read and op.out == new and _is_elementwise(op)
        if not all(is_update and each in own for each in accesses(op.body) if each.tensor in (old, new)):
            return False
    return True
