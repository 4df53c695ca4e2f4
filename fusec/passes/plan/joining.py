"""Joins steps that go through the same data into one kernel with several results, wherever that is clearly faster."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fusec.ir.graph import Tensor, bytes_of
from fusec.passes.plan.races import Weighted, is_faster
from fusec.passes.plan.steps import PossibleSteps, Results

# Two steps are worth a search if they share this fraction of the larger one's data.
_LEAST_SHARED = 0.2
# A joint kernel may need more registers than the cost model sees, so it must gain this factor.
_LEAST_GAIN = 1.1
_MOST_RESULTS = 8
_MOST_PARTNERS = 3


def joined(possible: PossibleSteps, stored: Sequence[Tensor], fused: Collection[Tensor]) -> list[Results]:
    """The steps for these stored tensors, in an order in which they can run."""
    joiner = _Joiner(possible, fused)
    for tensor in stored:
        joiner.add(tensor)
    return possible.sequence(list(joiner.operands), fused)


class _Joiner:
    """It meets the stored tensors in order. Each goes to an earlier step, or gets one of its own."""

    def __init__(self, possible: PossibleSteps, fused: Collection[Tensor]) -> None:
        self._possible, self._fused = possible, fused
        self.operands: dict[Results, set[Tensor]] = {}
        """The steps so far, each with what it takes from main memory."""
        self._data: dict[Results, set[Tensor]] = {}
        """All that each step reads or computes."""

    def add(self, tensor: Tensor) -> None:
        self._note(own := (tensor,))
        for partner in self._partners(own)[:_MOST_PARTNERS]:
            parts = [partner, *self._between(partner, own), own]
            results = self._possible.in_order([tensor for part in parts for tensor in part])
            if len(results) <= _MOST_RESULTS and self._gains(results, parts):
                for part in parts:
                    del self.operands[part], self._data[part]
                self._note(results)
                return

    def _note(self, step: Results) -> None:
        self.operands[step] = self._possible.operands(step, self._fused)
        self._data[step] = self.operands[step].union(self._possible.computed(step, self._fused))

    def _partners(self, own: Results) -> list[Results]:
        """The steps that share enough with this one: first those that share most, and among equals the latest."""
        ours, shared = self._data[own], {}
        for step, theirs in reversed(self._data.items()):
            if step != own and (common := self._bytes(ours & theirs)):
                shared[step] = common, common / max(self._bytes(ours), self._bytes(theirs))
        return sorted([step for step in shared if shared[step][1] >= _LEAST_SHARED], key=lambda step: -shared[step][0])

    def _between(self, first: Results, last: Results) -> list[Results]:
        """The steps that must run after one step and before another, and so must join them too."""
        ordered = self._possible.sequence(list(self.operands), self._fused)
        later, made = [], set(first)
        for step in ordered:
            if step != last and not made.isdisjoint(self.operands[step]):
                later.append(step)
                made.update(step)
        between, needed = [], set(self.operands[last])
        for step in reversed(later):
            if not needed.isdisjoint(step):
                between.append(step)
                needed |= self.operands[step]
        return between

    def _gains(self, results: Results, parts: Sequence[Results]) -> bool:
        joint = Weighted(self._possible.step(results, self._fused), _LEAST_GAIN)
        return is_faster([joint], [self._possible.step(part, self._fused) for part in parts])

    def _bytes(self, tensors: Collection[Tensor]) -> int:
        return sum([bytes_of(tensor, self._possible.facts.likely_extents) for tensor in tensors])
