"""The step that computes an Inversion. Its kernels are fixed, so there is nothing to choose."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import NamedTuple

from fusec.ir.expr import Var
from fusec.ir.graph import Graph, Inversion, Op, Size, Tensor
from fusec.ir.graph.inversions import TableShape
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.lower.inversion import Inverter

INVERSION = "inversion"
"""What PlanChoices have for such a step."""


def inverter_for(target: Target) -> Inverter:
    """A device's kernels are built when its module is imported, which most programs never need."""
    return import_module(f"fusec.passes.{'cpu' if target.device == 'cpu' else 'gpu'}.inversion").INVERTER


class Inverting(NamedTuple):
    """It also serves as its own candidate in a race, whose search is over."""

    result: Tensor
    keys: Tensor
    rows: Var
    microseconds: float
    fused: tuple[Tensor, ...] = ()
    note: str = ""

    @staticmethod
    def of(op: Op, facts: Facts, target: Target) -> Inverting:
        assert isinstance(op.body, Inversion)
        step = Inverting(op.out, op.body.keys.tensor, op.body.rows, 0)
        length, terms = (facts.likely_extents[each.shape[0]] for each in (step.result, step.keys))
        rows = max(1, length - terms)
        return step._replace(microseconds=inverter_for(target).microseconds(TableShape(rows, terms, terms)))

    @property
    def tensors(self) -> list[Tensor]:
        return [self.keys, self.result]

    def shape(self, graph: Graph) -> TableShape:
        return TableShape.of(int(graph.numbers[self.rows].real), *graph.shape(self.keys))

    def flops(self, extents: Mapping[Size, int]) -> int:
        return 0

    @property
    def hope_us(self) -> float:
        return self.microseconds

    def advance(self) -> None:
        pass

    def finish(self) -> Inverting:
        return self
