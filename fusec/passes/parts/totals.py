"""The Graphs that clear what a loop over slices adds to, and that compute one slice and add it there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import gcd

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, Var, apply, cast, either, transform
from fusec.ir.graph import Gather, Graph, Op, Read, Size, Tensor, read
from fusec.passes.parts.cutting import Part, cut
from fusec.passes.parts.phases import Phases
from fusec.passes.parts.slicing import Tiles


def idle_sizes(total: Tensor, phases: Phases, tiles: Tiles) -> list[Size]:
    """The sliced sizes that a total does not depend on. Only their first pieces add to it."""
    return [size for size in tiles if size not in total.shape and size not in phases.summed[total]]


def is_written_once(total: Tensor, tiles: Tiles) -> bool:
    return set(tiles) <= set(total.shape)


def flag_of(total: Tensor) -> Var:
    """Whether a slice adds to a total that has idle sizes."""
    return Var(f"{total.name}_counts", DType.BOOL)


def clearing(whole: Graph, phases: Phases, totals: Sequence[Tensor]) -> Part:
    ops = [Op(op.out, op.free, cast(_zero(op.out), op.out.dtype)) for op in phases.each if op.out in totals]
    return cut(whole, ops, totals, {})


def one_slice(
    whole: Graph, phases: Phases, totals: Sequence[Tensor], origins: Mapping[str, str], tiles: Tiles, lengths: Tiles
) -> Part:
    """With pieces of these `lengths`, which may start at any multiple of the `tiles`."""
    added = {total: total._replace(name=f"{total.name}_term") for total in totals if not is_written_once(total, tiles)}
    old = {total: total._replace(name=f"{total.name}_old") for total in added}

    def rule(node: Expr) -> Expr:
        is_added = isinstance(node, Read | Gather) and node.tensor in added
        return replace(node, tensor=added[node.tensor]) if is_added else node  # type: ignore[attr-defined, type-var]

    ops = []
    for op in phases.each:
        ops.append(replace(op, out=added.get(op.out, op.out), body=transform(op.body, rule)))
        if op.out in added:
            before, term = (cast(read(each[op.out], *op.free), op.out.dtype.arithmetic) for each in (old, added))
            term = either(flag_of(op.out), term, _zero(op.out)) if idle_sizes(op.out, phases, tiles) else term
            ops.append(Op(op.out, op.free, cast(apply("add", before, term), op.out.dtype)))
    views = {**whole.views, **{copy.name: whole.views[total.name] for total, copy in old.items()}}
    origins = {**origins, **{copy.name: total.name for total, copy in old.items()}}
    graph, sources = cut(replace(whole, extents={**whole.extents, **lengths}, views=views), ops, totals, origins, tiles)
    views = dict(graph.views)
    for tensor in graph.arrays:
        view = views[tensor.name]
        steps = [tiles[size] * stride for size, stride in zip(tensor.shape, view.strides) if size in tiles]
        views[tensor.name] = view._replace(alignment=gcd(view.alignment, *steps))
    return Part(replace(graph, views=views), sources)


def _zero(tensor: Tensor) -> Const:
    return Const(0, tensor.dtype.arithmetic)
