"""Lets sums that read the same elements share their loops, by giving their summed indices the same names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod

from fusec.ir.graph import Affine, Index, Op, Read, SparseTerm, Tensor, accesses, substitute
from fusec.passes.facts import Facts
from fusec.passes.tile.running import LONGEST_UNSHARED_SUM, Weighting

_MOST_READS = 64


class Siblings:
    """It meets a kernel's Ops from the last to the first, as their indices get their final names."""

    def __init__(self, ops: Sequence[Op], weightings: Sequence[Weighting], facts: Facts, longest_whole: int) -> None:
        self._operands = {op.out: op.operands for op in ops}
        self._elementwise = {op.out: op for op in ops if not op.summed}
        self._weightings, self._facts, self._longest_whole = weightings, facts, longest_whole
        self._reads: dict[Tensor, list[Read]] = defaultdict(list)
        self._families: dict[frozenset[Index], list[Op]] = defaultdict(list)
        """The sums over each set of indices."""
        self._outermost, self._whole = set[Index](), set[Index]()

    def start(self, outermost: Iterable[Index], whole: Iterable[Index]) -> None:
        """Takes the indices of the kernel's results, and those of them that must be whole."""
        self._outermost, self._whole = set(outermost), set(whole)

    @property
    def unshared(self) -> set[Index]:
        """The free indices that some siblings have, and others lack."""
        return {index for family in self._families.values() for index in _unshared(family)}

    def add(self, op: Op) -> None:
        reads = op.reads
        if self._may_share(op):
            self._families[frozenset(op.summed)].append(op)
            reads = self._reached(op)
        for each in reads:
            self._reads[each.tensor].append(each)

    def names_for(self, op: Op) -> Mapping[Index, Index]:
        """The summed indices of later sums that `op` can take for its own. Its free indices are named already."""
        reads = self._reached(op) if self._may_share(op) else []
        for own in sorted(reads, key=lambda each: each.tensor not in self._operands):
            for other in self._reads[own.tensor]:
                names = dict(_pairs(own, other, op.summed))
                family = self._families.get(frozenset(names.values()))
                renamed = substitute(own, {index: Affine.of(name) for index, name in names.items()})
                is_same = renamed == other and len(set(names.values())) == len(op.summed)
                if family and is_same and self._fits(op, family, is_on_chip=own.tensor in self._operands):
                    return names
        return {}

    def _reached(self, op: Op) -> list[Read]:
        """What a sum's terms are made of, also through elementwise steps."""
        reads = list(dict.fromkeys(op.reads))
        for each in reads:
            if (step := self._elementwise.get(each.tensor)) and len(reads) < _MOST_READS:
                inner = dict.fromkeys(accesses(step.element(each.subscripts)))
                reads += [access for access in inner if isinstance(access, Read) and access not in reads]
        return reads

    def _may_share(self, op: Op) -> bool:
        is_long = prod(map(self._facts.bound, op.summed)) > LONGEST_UNSHARED_SUM
        return is_long and not isinstance(op.body, SparseTerm) and not any(map(self._facts.is_masked, op.summed))

    def _fits(self, op: Op, family: list[Op], is_on_chip: bool) -> bool:
        """A sum is computed again for each tile of an index that only its siblings have. That pays only if their
        operand would otherwise be stored. Such an index must be the grid's or whole, for all their readers."""
        unshared = _unshared([op, *family]) - self._whole
        inner = unshared - self._outermost
        if (unshared and not is_on_chip) or any(self._facts.bound(index) > self._longest_whole for index in inner):
            return False
        return op.out not in self._needed_by(family, op)

    def _needed_by(self, family: list[Op], newcomer: Op) -> set[Tensor]:
        """What must be whole before the family can start. A running extreme need not be, for its own weights."""
        members = {each.out for each in family}
        running = {
            each.shift for each in self._weightings if each.extreme == newcomer.out and members.issuperset(each.sums)
        }
        together = {op.out: [each.out for each in ops] for ops in self._families.values() for op in ops}
        needed, pending = set[Tensor](), list(members)
        while pending:
            if (tensor := pending.pop()) not in needed:
                needed.add(tensor)
                pending += [x for x in self._operands.get(tensor, ()) if not (tensor in running and x == newcomer.out)]
                pending += together.get(tensor, ())
        return needed


def _pairs(own: Read, other: Read, summed: Sequence[Index]) -> Iterator[tuple[Index, Index]]:
    for ours, theirs in zip(own.subscripts, other.subscripts):
        if ours.index and ours.index in summed and theirs.index and ours.index.size == theirs.index.size:
            yield ours.index, theirs.index


def _unshared(family: Sequence[Op]) -> set[Index]:
    return {index for op in family for index in op.free if any(index not in other.free for other in family)}
