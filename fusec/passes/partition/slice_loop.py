"""Cuts a Graph into the parts of a loop over slices. A *total* is what the loop writes or adds to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import gcd

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Var, apply, cast, either
from fusec.ir.graph import Graph, Op, Tensor, bytes_of, read, with_tensors
from fusec.passes.partition.axis_orders import AxisOrders
from fusec.passes.partition.cutting import Part, cut, dense_view, needed_later
from fusec.passes.partition.phases import Phases
from fusec.passes.partition.slice_grid import Grid, Kind, Tiles


class LoopParts:
    """Makes the parts. A temporary that crosses a cut lies as `orders` have it, or without those in C order."""

    def __init__(
        self, graph: Graph, phases: Phases, tiles: Tiles, origins: Mapping[str, str], orders: AxisOrders | None
    ) -> None:
        self.grid, self._phases, self._origins = Grid(tiles, graph.extents), phases, origins
        wanted = *graph.outputs, *phases.kept
        self._hoisted = needed_later(phases.before, phases.each + phases.after, wanted)
        self.totals = needed_later(phases.each, phases.after, wanted)
        temporaries = [tensor for tensor in self._hoisted + self.totals if tensor not in graph.outputs]
        self.temporaries = {tensor.name: bytes_of(tensor, graph.extents) for tensor in temporaries}
        axes = {each: orders.of(each) if orders else range(len(each.shape))[::-1] for each in temporaries}
        views = {tensor.name: dense_view(tensor, order, graph.extents) for tensor, order in axes.items()}
        self.whole = replace(graph, views={**graph.views, **views})
        self._added = [total for total in self.totals if not set(tiles) <= set(total.shape)]
        idle = {total: [*tiles.keys() - {*total.shape, *phases.summed[total]}] for total in self.totals}
        self.flags = {_flag(total).name: sorted(sizes) for total, sizes in idle.items() if sizes}
        """A total that ignores some sliced sizes is added to only in their first piece, which its flag marks."""

    def before(self) -> Part:
        return cut(self.whole, self._phases.before, self._hoisted, self._origins)

    def cleared(self, runs_all: bool, is_on_host: bool) -> list[Tensor]:
        """The totals that start at 0. If all slices run, those do not of which each slice writes its own piece."""
        totals = self._added if runs_all else self.totals
        return [each for each in totals if self.whole.views[each.name].is_on_host == is_on_host]

    def clearing(self, runs_all: bool) -> Part:
        """The part that sets totals to 0, but for those that are streamed."""
        totals = self.cleared(runs_all, is_on_host=False)
        ops = [Op(op.out, op.free, cast(_zero(op.out), op.out.dtype)) for op in self._phases.each if op.out in totals]
        return cut(self.whole, ops, totals, {})

    def one_slice(self, kind: Kind) -> Part:
        """The part for any slice of this kind. It assumes only that the pieces start at multiples of the tiles."""
        tiles, whole = self.grid.tiles, self.whole
        views = {**whole.views, **{_old(total).name: whole.views[total.name] for total in self._added}}
        origins = {**self._origins, **{_old(total).name: total.name for total in self._added}}
        piece = replace(whole, extents={**whole.extents, **dict(zip(tiles, kind))}, views=views)
        graph, sources = cut(piece, self._adding_ops(), self.totals, origins, tiles)
        views = dict(graph.views)
        for tensor in graph.arrays:
            view = views[tensor.name]
            steps = [tiles[size] * stride for size, stride in zip(tensor.shape, view.strides) if size in tiles]
            views[tensor.name] = view._replace(alignment=gcd(view.alignment, *steps))
        return Part(replace(graph, views=views), sources)

    def after(self) -> Part:
        made = {op.out for op in self._phases.after}
        rest = [tensor for tensor in self.whole.outputs if tensor in made]
        return cut(self.whole, self._phases.after, rest, self._origins)

    def _adding_ops(self) -> list[Op]:
        terms = {total: total._replace(name=f"{total.name}_term") for total in self._added}
        ops = []
        for op in self._phases.each:
            ops.append(replace(op, out=terms.get(op.out, op.out), body=with_tensors(op.body, terms)))
            if (total := op.out) in terms:
                old, term = (cast(read(each, *op.free), total.dtype.arithmetic) for each in (_old(total), terms[total]))
                term = either(_flag(total), term, _zero(total)) if _flag(total).name in self.flags else term
                ops.append(Op(total, op.free, cast(apply("add", old, term), total.dtype)))
        return ops


def _old(total: Tensor) -> Tensor:
    return total._replace(name=f"{total.name}_old")


def _flag(total: Tensor) -> Var:
    return Var(f"{total.name}_counts", DType.BOOL)


def _zero(tensor: Tensor) -> Const:
    return Const(0, tensor.dtype.arithmetic)
