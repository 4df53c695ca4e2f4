"""The steps that a plan of one Graph may have. Each is known by what it stores and by what is fused."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from graphlib import CycleError, TopologicalSorter
from math import inf

from fusec.ir.expr import node_count
from fusec.ir.graph import Tensor
from fusec.passes.plan.inverting import Inverting
from fusec.passes.plan.kernel_or_library import Assigned, Assigner, Candidate
from fusec.passes.tile.members import Declined, Members

MOST_NODES = 400
MOST_SUMS = 12

Results = tuple[Tensor, ...]
"""The tensors that one step stores, in the order of their Ops."""


class Refused:
    """A step whose Ops cannot be one kernel."""

    microseconds = hope_us = inf

    def __init__(self, reason: Declined) -> None:
        self._reason = reason

    def advance(self) -> None:
        pass

    def finish(self) -> Assigned:
        raise self._reason


PossibleStep = Candidate | Inverting | Refused


class PossibleSteps:
    """It keeps each step that has been asked for, with its search."""

    def __init__(self, assigner: Assigner) -> None:
        self._assigner, self.facts = assigner, assigner.facts
        self.definitions = {op.out: op for op in self.facts.ops}
        self._positions = {tensor: place for place, tensor in enumerate(self.definitions)}
        self._known: dict[tuple[Results, tuple[Tensor, ...]], PossibleStep] = {}

    def in_order(self, tensors: Collection[Tensor]) -> tuple[Tensor, ...]:
        return tuple(sorted(tensors, key=self._positions.__getitem__))

    def computed(self, results: Sequence[Tensor], fused: Container[Tensor]) -> tuple[Tensor, ...]:
        """The tensors that a step computes. The search stops at a number that no kernel could hold."""
        found, pending = set(results), list(results)
        while pending and len(found) <= MOST_NODES:
            operands = {each for each in self.definitions[pending.pop()].operands if each in fused} - found
            found |= operands
            pending += operands
        return self.in_order(found)

    def members(self, results: Sequence[Tensor], fused: Container[Tensor]) -> Members:
        """Raises Declined if they are too many."""
        ops = tuple(map(self.definitions.__getitem__, self.computed(results, fused)))
        nodes, sums = sum(node_count(op.body) for op in ops), sum(bool(op.summed) for op in ops)
        if len(ops) > 1 and (nodes > MOST_NODES or sums > MOST_SUMS):
            raise Declined("the kernel would be too large to compile quickly")
        return Members(ops, tuple(results))

    def step(self, results: Sequence[Tensor], fused: Container[Tensor]) -> PossibleStep:
        if (key := (tuple(results), self.computed(results, fused))) not in self._known:
            try:
                self._known[key] = self._assigner.candidate(self.members(results, fused))
            except Declined as reason:
                self._known[key] = Refused(reason)
        return self._known[key]

    def operands(self, results: Results, fused: Container[Tensor]) -> set[Tensor]:
        """The tensors that a step takes from main memory."""
        computed = self.computed(results, fused)
        return {operand for tensor in computed for operand in self.definitions[tensor].operands}.difference(computed)

    def sequence(self, steps: Sequence[Results], fused: Container[Tensor]) -> list[Results]:
        """The steps in the Graph's order, but each after all that it reads. Raises Declined if that cannot be."""
        if all(len(results) == 1 for results in steps):
            return [(tensor,) for tensor in self.in_order([tensor for (tensor,) in steps])]
        makers = {tensor: results for results in steps for tensor in results}
        sorter = TopologicalSorter(
            {results: [makers[each] for each in self.operands(results, fused) if each in makers] for results in steps}
        )
        try:
            sorter.prepare()
        except CycleError:
            raise Declined("another step must run between its results") from None
        ready, ordered = set[Results](), []
        while ready := ready.union(sorter.get_ready()):
            ready.remove(first := min(ready, key=lambda results: self._positions[results[-1]]))
            sorter.done(first)
            ordered.append(first)
        return ordered
