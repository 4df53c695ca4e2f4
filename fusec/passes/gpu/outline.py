"""What the layouts and the cost model need to know of a Nest's body, whatever the sizes of its tiles."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fusec.ir.expr import Expr
from fusec.ir.graph import Index
from fusec.ir.nest import (
    Body,
    Cases,
    Contract,
    Loop,
    Map,
    Operation,
    Reduce,
    Tile,
    Update,
    definitions_first,
    operations,
)
from fusec.passes.facts import Facts
from fusec.passes.gpu.coalescing import memory_accesses
from fusec.passes.gpu.covering import Arrangement
from fusec.passes.gpu.masks import unmasked
from fusec.passes.gpu.weights import with_quick_weights


class Lifetime(NamedTuple):
    """When an operation's result takes registers. A moment is the position of an operation in the body."""

    start: int
    end: int
    readers: list[tuple[Operation, int]]
    """Each reader, with the moment until which the result lives if that one takes it from registers."""


class Outline:
    def __init__(self, body: Body, facts: Facts) -> None:
        self.loops = dict(operations(body))
        """The operations in order, each with the loops around it."""
        self.pointwise = [each for each in definitions_first(self.loops) if not isinstance(each, Contract)]
        self.accesses = {each: memory_accesses(each, facts) for each in self.pointwise}
        self.fetches = [each for each in self.pointwise if isinstance(each, Map) and each.is_fetch]
        paths = [loops for fetch in self.fetches if (loops := self.loops[fetch])]
        self.pipelined = {path[-1] for path in paths} - {loop for path in paths for loop in path[:-1]}
        """The loops that have fetches of their own and none deeper."""
        self.contracts = {each: self._lane_order(each, facts) for each in self.loops if isinstance(each, Contract)}
        """For each Contract, its indices: first those that adjacent lanes had best run along."""
        self.handover = self._handover()
        """The Arrangement in which each product's sums can stay in registers for the next."""
        self.has_one_free_sum = self._has_one_free_sum()
        """Whether the only Contract sums in a loop, in any order, and nothing touches its sums meanwhile."""
        self.reduced = frozenset([index for each in self.pointwise for index in each.summed])
        """The indices that Reduces sum over."""
        self.lifetimes = self._lifetimes()
        self._values = with_quick_weights(list(self.loops))
        self.unmasked = {
            each: found for each in self.pointwise if _may_branch(each) and (found := unmasked(self.value(each)))
        }

    def value(self, operation: Map | Reduce) -> Expr:
        """The operation's value as a GPU computes it."""
        return self._values.get(operation, operation.value)

    def as_usual(self, operation: Map | Reduce) -> Map | Reduce:
        """The operation as it is for most tiles."""
        value = self.unmasked[operation].value if operation in self.unmasked else self.value(operation)
        return operation if value is operation.value else replace(operation, value=value)

    def _lane_order(self, contract: Contract, facts: Facts) -> tuple[Index, ...]:
        # Fragments come from shared memory, so only the other accesses care which way an atom's lanes run.
        orders = [facts.order(access) for each, own in self.accesses.items() if not _stages(each) for access in own]

        def sluggishness(index: Index) -> tuple[int, int, int]:
            ranks = [order.index(index) for order in orders if index in order]
            return min(ranks, default=1), -facts.speed(index), -contract.domain.index(index)

        return tuple(sorted(contract.domain, key=sluggishness))

    def _handover(self) -> Arrangement:
        results = [frozenset(each.target.indices) for each in self.contracts]
        computed = {each.target for each in self.pointwise if _stages(each) and each.tile_reads}
        operands = frozenset(read.tile for each in self.contracts for read in each.tile_reads)
        return Arrangement(frozenset.intersection(*results), operands & computed) if results else Arrangement()

    def _has_one_free_sum(self) -> bool:
        if len(self.contracts) != 1 or any(isinstance(each, Update) for each in self.pointwise):
            return False
        (contract,) = self.contracts
        return not contract.in_order and any(loop.index in contract.summed for loop in self.loops[contract])

    def _lifetimes(self) -> dict[Operation, Lifetime]:
        first: dict[Loop, int] = {}
        last: dict[Loop, int] = {}
        for now, loops in enumerate(self.loops.values()):
            for loop in loops:
                first.setdefault(loop, now)
                last[loop] = now
        lifetimes: dict[Operation, Lifetime] = {}
        for now, (operation, loops) in enumerate(self.loops.items()):
            if operation in self.fetches and loops:
                lifetimes[operation] = Lifetime(first[loops[-1]], last[loops[-1]], [])
                continue
            start = min([now, *(first[loop] for loop in loops if loop.index in operation.summed)])
            readers = [
                (reader, max([later, *(last[loop] for loop in around if loop not in loops)]))
                for later, (reader, around) in enumerate(self.loops.items())
                if operation.target in [read.tile for read in reader.tile_reads]
            ]
            lifetimes[operation] = Lifetime(start, now, readers)
        return lifetimes


def _may_branch(operation: Map | Reduce) -> bool:
    is_plain = type(operation) is Map and not isinstance(operation.value, Cases)
    return is_plain and isinstance(operation.target, Tile) and bool(operation.tile_reads)


def _stages(operation: Operation) -> bool:
    return isinstance(operation.target, Tile) and operation.target.staged
