"""Decides which tensors go to main memory. Each of those gets a kernel, which computes the others that it needs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import inf, prod

from fusec.ir.expr import node_count
from fusec.ir.graph import Op, Tensor
from fusec.ir.graph.products import matrix_operands
from fusec.passes.plan.choices import Steps
from fusec.passes.plan.inverting import Inverting
from fusec.passes.plan.kernel_or_library import Assigned, Assigner, Candidate
from fusec.passes.plan.races import Contender, Settled, about, hope_of, is_faster, time_of
from fusec.passes.tile.fusion import Declined, rounded_by_schedule

_MOST_NODES = 400
_MOST_SUMS = 12
_MOST_COPIES = 3
# Kernels that are worth fusing are seldom this close to their floors.
_ABOVE_THE_FLOOR = 1.15


class _Refused:
    """A step whose Ops cannot be one kernel."""

    microseconds = hope_us = inf

    def __init__(self, reason: Declined) -> None:
        self._reason = reason

    def advance(self) -> None:
        pass

    def finish(self) -> Assigned:
        raise self._reason


_Step = Candidate | Inverting | _Refused


class Grouping:
    """Tries one kernel for all. Failing that, it starts with every tensor stored, and fuses while that is faster."""

    def __init__(self, assigner: Assigner) -> None:
        self.assigner, self.facts, ops = assigner, assigner.facts, assigner.facts.ops
        self.definitions = {op.out: op for op in ops}
        self.position = {op.out: place for place, op in enumerate(ops)}
        self.readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        for op in ops:
            for operand in op.operands:
                self.readers[operand].append(op.out)
        self.open_tensors = [tensor for tensor in self.definitions if tensor not in self.facts.outputs]
        """The tensors that may be either fused or stored."""
        self.fused: set[Tensor] = set()
        self.reasons: dict[Tensor, str] = {}
        self._is_decided = False
        self._steps: dict[tuple[Tensor, ...], _Step] = {}

    def choose(self) -> list[Assigned]:
        """The step for each stored tensor, in order, by the cost model."""
        return [step.finish() for step in self._grouped(rival_us=inf)]

    def beats(self, rival_us: float) -> bool:
        """Whether the steps take less time than a rival. They are searched only as far as it takes to tell."""
        return is_faster(self._grouped(rival_us), [Settled(rival_us)])

    def follow(self, steps: Steps) -> list[Assigned]:
        """The steps that were chosen before. Raises Declined if these extents do not allow their fusions."""
        given = dict(steps)
        fused = {tensor for tensor in self.open_tensors if tensor.name not in given}
        roots = [tensor for tensor in self.definitions if tensor not in fused]
        self._require_one_value(roots, fused)
        return [self.assigner.assign(self.ops_for(root, fused), given=given.get(root.name)) for root in roots]

    def _grouped(self, rival_us: float) -> list[_Step]:
        if not self._is_decided:
            self._is_decided = True
            if self.assigner.policy.backend == "library":
                self._fuse_for_libraries()
            else:
                self._improve(rival_us)
        return self._present_steps()

    def _fuse_for_libraries(self) -> None:
        """Fuses only what a library would do itself in the same call."""
        for tensor in self.open_tensors:
            reader, *others = self.readers[tensor]
            pair = [self.definitions[tensor], self.definitions[reader]]
            if not others and self.assigner.product_for_libraries(pair):
                self.fused.add(tensor)

    def _improve(self, rival_us: float) -> None:
        self._fuse_obvious()
        if self._is_best_as_one_kernel(rival_us):
            self.fused = set(self.open_tensors)
            return
        obvious = self.fused
        self._fuse_one_by_one()
        self._try_branches_first(obvious)
        # Tensors with several readers may pay only when all are fused at once.
        everything = set(self.open_tensors)
        for root in [tensor for tensor in reversed(self.definitions) if tensor not in self.fused]:
            if root not in self.fused:
                ancestors = set(self._members(root, everything)) - self.fused - {root}
                if len(ancestors) > 1:
                    self._try(ancestors)

    def _fuse_one_by_one(self) -> None:
        settled = None
        while settled != self.fused:
            settled = set(self.fused)
            for tensor in reversed(self.open_tensors):
                if tensor not in self.fused:
                    self._try({tensor})

    def _try_branches_first(self, obvious: set[Tensor]) -> None:
        """Starts again with branches that pay only together, as a softmax's or a gate's do, and keeps the better."""
        plain, reasons, steps = self.fused, self.reasons, self._present_steps()
        self.fused, self.reasons = obvious, {}
        for tensor in self.open_tensors:
            if self.definitions[tensor].summed and tensor not in self.fused and (branches := self._branches(tensor)):
                self._try(branches - self.fused)
        for siblings in self._sums_that_meet():
            self._try(siblings - self.fused)
        if self.fused is not obvious:
            self._fuse_one_by_one()
            others = self._present_steps()
            if is_faster(
                [each for each in others if each not in steps], [each for each in steps if each not in others]
            ):
                return
        self.fused, self.reasons = plain, reasons

    def _sums_that_meet(self) -> list[set[Tensor]]:
        """The sets of stored sums that have an operand in common, and that only one elementwise kernel reads."""
        found: dict[tuple[Tensor, Tensor], set[Tensor]] = defaultdict(set)
        for tensor in self.open_tensors:
            if self.definitions[tensor].summed and tensor not in self.fused:
                root, *others = self._kernels_that_read({tensor}, self.fused | {tensor})
                for operand in () if others or self.definitions[root].summed else self.definitions[tensor].operands:
                    found[root, operand].add(tensor)
        return [each for each in found.values() if len(each) > 1]

    def _present_steps(self) -> list[_Step]:
        return [self._step(tensor, self.fused) for tensor in self.definitions if tensor not in self.fused]

    def _branches(self, tensor: Tensor) -> set[Tensor]:
        """If several sums follow from a tensor: it, and all that does up to the first step in which those meet."""
        passed, pending, sums = {tensor}, set(self.readers[tensor]), 0
        while pending and sums < _MOST_SUMS:
            pending.remove(first := min(pending, key=self.position.__getitem__))
            sums += bool(self.definitions[first].summed)
            if sums > 1 and not pending:
                return passed
            if first in self.facts.outputs or (self.definitions[first].summed and not pending):
                break
            passed.add(first)
            pending.update(self.readers[first])
        return set()

    def _is_best_as_one_kernel(self, rival_us: float) -> bool:
        """Whether storing a tensor is hopeless beside the kernel that fuses them all, or beside the rival."""
        everything = set(self.open_tensors)
        if len(self.facts.outputs) != 1 or everything == self.fused:
            return False
        if isinstance(whole := self._step(root := self.facts.outputs[0], everything), _Refused):
            return False
        cuts = [(tensor, everything - {tensor}) for tensor in self.open_tensors if tensor not in self.fused]
        hope = _ABOVE_THE_FLOOR * min(hope_of([self._step(root, rest), self._step(cut, rest)]) for cut, rest in cuts)
        return rival_us < hope or is_faster([whole], [Settled(hope)])

    def _fuse_obvious(self) -> None:
        """An elementwise step needs no search if one kernel reads it, and looks at each element about once."""
        roots = {tensor: tensor for tensor in self.definitions}
        weights = {tensor: node_count(op.body) for tensor, op in self.definitions.items()}
        absorbed: dict[Tensor, set[Tensor]] = defaultdict(set)
        for tensor in reversed(self.open_tensors):
            readers = [self.definitions[reader] for reader in self.readers[tensor]]
            root, *others = {roots[reader.out] for reader in readers}
            points = max(prod(map(self.facts.bound, reader.indices)) for reader in readers)
            is_read_once = (
                not others and points <= self.facts.elements(tensor) and not any(map(matrix_operands, readers))
            )
            if is_read_once and not self.definitions[tensor].summed and weights[root] + weights[tensor] <= _MOST_NODES:
                roots[tensor] = root
                weights[root] += weights[tensor]
                absorbed[root].add(tensor)
        for root, members in absorbed.items():
            if _fits(self._step(root, members)):
                self.fused |= members

    def _try(self, tensors: set[Tensor]) -> None:
        """Fuses these tensors into all their readers, if that is faster."""
        if not tensors:
            return
        fused = self.fused | tensors
        roots = self._kernels_that_read(tensors, fused)
        try:
            if len(roots) > _MOST_COPIES:
                raise Declined(f"{len(roots)} kernels would each compute it")
            self._require_one_value(roots, fused)
        except Declined as refusal:
            if len(tensors) == 1:
                self.reasons.update(dict.fromkeys(tensors, str(refusal)))
            return
        before = [self._step(root, self.fused) for root in (*roots, *sorted(tensors, key=self.position.__getitem__))]
        after = [self._step(root, fused) for root in roots]
        if is_faster(after, before):
            self.fused = fused
        elif len(tensors) == 1:
            self.reasons.update(dict.fromkeys(tensors, _why_not(after, before)))

    def _require_one_value(self, roots: list[Tensor], fused: set[Tensor]) -> None:
        """Raises Declined if two of these kernels would compute a named tensor, and might round it differently."""
        kernels = [self.ops_for(root, fused) for root in roots]
        copies = Counter(op.out for ops in kernels for op in ops if op.is_named)
        repeated = {tensor for tensor, count in copies.items() if count > 1}
        for ops in kernels:
            if any(op.out in repeated for op in ops) and repeated & rounded_by_schedule(ops, self.facts):
                raise Declined("several kernels would each sum it, in orders that round differently")

    def _kernels_that_read(self, tensors: set[Tensor], fused: set[Tensor]) -> list[Tensor]:
        seen, pending = set(tensors), list(tensors)
        while pending:
            readers = set(self.readers[pending.pop()]) - seen
            seen |= readers
            pending += readers & fused
        return sorted(seen - fused, key=self.position.__getitem__)

    def _members(self, root: Tensor, fused: set[Tensor]) -> tuple[Tensor, ...]:
        """The tensors that the kernel of `root` computes. The search stops at a number that no kernel could hold."""
        members, pending = {root}, [root]
        while pending and len(members) <= _MOST_NODES:
            operands = fused.intersection(self.definitions[pending.pop()].operands) - members
            members |= operands
            pending += operands
        return tuple(sorted(members, key=self.position.__getitem__))

    def _step(self, root: Tensor, fused: set[Tensor]) -> _Step:
        members = self._members(root, fused)
        if members not in self._steps:
            try:
                self._steps[members] = self.assigner.candidate(self.ops_for(root, fused))
            except Declined as reason:
                self._steps[members] = _Refused(reason)
        return self._steps[members]

    def ops_for(self, root: Tensor, fused: set[Tensor]) -> list[Op]:
        """The Ops of the kernel of `root`, producers first. Raises Declined if they are too many."""
        ops = [self.definitions[tensor] for tensor in self._members(root, fused)]
        nodes, sums = sum(node_count(op.body) for op in ops), sum(bool(op.summed) for op in ops)
        if len(ops) > 1 and (nodes > _MOST_NODES or sums > _MOST_SUMS):
            raise Declined("the kernel would be too large to compile quickly")
        return ops


def _fits(step: Contender) -> bool:
    while step.hope_us < step.microseconds == inf:
        step.advance()
    return step.microseconds < inf


def _why_not(fused: Sequence[_Step], stored: Sequence[Contender]) -> str:
    try:
        for step in fused:
            if step.hope_us == inf:
                step.finish()
    except Declined as reason:
        return str(reason)
    return f"fused it would take {about(fused)}, against {time_of(stored):.3g}"
