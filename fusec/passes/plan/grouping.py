"""Decides which tensors go to main memory. Each of those gets a kernel, which computes the others that it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf, prod

from fusec.ir.expr import Apply, node_count
from fusec.ir.graph import Op, Read, Tensor, bytes_of
from fusec.ir.graph.products import matrix_operands
from fusec.passes.plan.choices import Beside, Steps
from fusec.passes.plan.joining import joined
from fusec.passes.plan.kernel_or_library import Assigned, Assigner
from fusec.passes.plan.races import Contender, Settled, Weighted, about, hope_of, is_faster, time_of
from fusec.passes.plan.steps import MOST_NODES, MOST_SUMS, PossibleStep, PossibleSteps, Refused, Results
from fusec.passes.rewrite.halves import FEWEST_ROUNDED
from fusec.passes.tile.members import Declined, Members
from fusec.passes.tile.permutations import is_permuted

_MOST_COPIES = 3
# Kernels that are worth fusing are seldom this close to their floors.
_ABOVE_THE_FLOOR = 1.15
# A tensor is large if it has over this many times the elements of any input or output.
_LARGE = 2
# To spare so many bytes of large tensors, a plan may take so many times as long.
_MUCH_MEMORY, _WORTH_THE_MEMORY = 1 << 30, 2.0
# A fusion must gain this factor if it keeps so many bytes more alive.
_WORTH_THE_WAIT, _WORTH_FREEING = 1.03, 1 << 20
# Joining kernels seldom gains more than this factor.
_MOST_GAIN_OF_JOINING = 1.6


class Grouping:
    """Tries one kernel for all. Failing that, it starts with every tensor stored, and fuses while that is faster."""

    def __init__(self, assigner: Assigner) -> None:
        self.assigner, self.facts, self.steps = assigner, assigner.facts, PossibleSteps(assigner)
        self.definitions, self.readers = self.steps.definitions, self.facts.readers
        self.open_tensors = [tensor for tensor in self.definitions if tensor not in self.facts.outputs]
        """The tensors that may be either fused or stored."""
        self.fused: set[Tensor] = set()
        self._roundings = {op.out: product for op in self.facts.ops if (product := self._rounded_by(op))}
        """Each large product that is only rounded to a half, by the tensor that has the result. The two go together."""
        self.reasons: dict[Tensor, str] = {}
        self._chosen: list[PossibleStep] | None = None

    def choose(self) -> list[Assigned]:
        """The steps for the stored tensors, in order, by the cost model."""
        return [step.finish() for step in self._grouped(rival_us=inf)]

    def beats(self, rival_us: float) -> bool:
        """Whether the steps take less time than a rival. They are searched only as far as it takes to tell."""
        return is_faster(self._grouped(rival_us), [Settled(rival_us)])

    def follow(self, steps: Steps) -> list[Assigned]:
        """The steps that were chosen before. Raises Declined if these extents do not allow their fusions."""
        given = dict(steps)
        fused = {tensor for tensor in self.open_tensors if tensor.name not in given}
        kernels: dict[str, Results] = defaultdict(tuple)
        for tensor in self._stored(fused):
            choice = given.get(tensor.name)
            kernels[choice.result if isinstance(choice, Beside) else tensor.name] += (tensor,)
        return [
            self.assigner.assign(self.steps.members(results, fused), given=given.get(results[-1].name))
            for results in self.steps.sequence(list(kernels.values()), fused)
        ]

    def _grouped(self, rival_us: float) -> list[PossibleStep]:
        if self._chosen is None:
            if self.assigner.policy.backend == "library":
                self._fuse_for_libraries()
                self._chosen = self._present_steps()
            else:
                self._chosen = self._improved(rival_us)
        return self._chosen

    def _rounded_by(self, op: Op) -> Tensor | None:
        match op.body:
            case Apply("cast", (Read(tensor),), dtype) if dtype.is_half and op.out not in self.facts.outputs:
                is_own = tensor in self.open_tensors and self.readers[tensor] == [op.out]
                is_large = is_own and self.facts.elements(tensor) >= FEWEST_ROUNDED
                return tensor if is_large and matrix_operands(self.definitions[tensor]) else None
        return None

    def _is_sum(self, tensor: Tensor) -> bool:
        return bool(self.definitions[self._roundings.get(tensor, tensor)].summed)

    def _fuse_for_libraries(self) -> None:
        """Fuses only what a library would do itself in the same call."""
        for tensor in self.open_tensors:
            reader, *others = self.readers[tensor]
            pair = [self.definitions[tensor], self.definitions[reader]]
            if not others and self.assigner.product_for_libraries(Members.of(pair)):
                self.fused.add(tensor)

    def _improved(self, rival_us: float) -> list[PossibleStep]:
        self._fuse_obvious()
        if self._is_best_as_one_kernel(rival_us):
            self.fused = set(self.open_tensors)
            return self._present_steps()
        obvious = self.fused
        self._fuse_one_by_one()
        self._try_branches_first(obvious)
        # Tensors with several readers may pay only when all are fused at once.
        everything = set(self.open_tensors)
        for root in [tensor for tensor in reversed(self.definitions) if tensor not in self.fused]:
            if root not in self.fused:
                ancestors = set(self.steps.computed([root], everything)) - self.fused - {root}
                if len(ancestors) > 1:
                    self._try(ancestors)
        return self._without_large_tensors(self._joined_steps(), obvious)

    def _fuse_one_by_one(self, most_copies: int = _MOST_COPIES) -> None:
        settled = None
        while settled != self.fused:
            settled = set(self.fused)
            for tensor in reversed(self.open_tensors):
                if tensor not in self.fused:
                    self._try({tensor}, most_copies)

    def _without_large_tensors(self, steps: list[PossibleStep], obvious: set[Tensor]) -> list[PossibleStep]:
        """Starts again with each kernel computing the large tensors that it needs, and keeps the better.

        That suits the scores of a backward pass. Fusing any one of them is a loss, as long as the others are stored.
        One that has branches, or is read at permuted indices, may be slower to fuse and still be worth the memory.
        """
        extents, plain, reasons = self.facts.likely_extents, self.fused, self.reasons
        largest = max([self.facts.elements(tensor) for tensor, _ in self.facts.arrays], default=0)
        large = {tensor for tensor in self.open_tensors if self.facts.elements(tensor) > _LARGE * largest}
        stored, starts = self.steps.in_order(large - plain), []
        is_much = sum([bytes_of(tensor, extents) for tensor in stored]) > _MUCH_MEMORY
        start = obvious | large | self._made_of_positions()
        if is_much and (branched := [found for found in map(self._branches, stored) if found[0]]):
            starts.append(start.union(*[each for each, _ in branched]) - ({last for _, last in branched} - large))
        if any(map(self._is_read_in_several_ways, stored)):
            starts.append(start)
        if not is_much and (repeated := self._too_often_repeated(largest)):
            starts.append(plain | repeated)
        rivals = [Weighted(step, _WORTH_THE_MEMORY if is_much else 1) for step in steps]
        for fused in starts:
            self.fused, self.reasons = fused, {}
            if not is_faster(rivals, [Settled(hope_of(self._present_steps()) / _MOST_GAIN_OF_JOINING)]):
                self._fuse_one_by_one(most_copies=1)
                if is_faster(others := self._joined_steps(), rivals):
                    return others
        self.fused, self.reasons = plain, reasons
        return steps

    def _too_often_repeated(self, elements: int) -> set[Tensor]:
        """The stored tensors of over so many elements that too many kernels read. Joining may leave fewer of those."""
        stored = [each for each in self.open_tensors if each not in self.fused and self.facts.elements(each) > elements]
        return {each for each in stored if self._kernels_that_read({each}, self.fused | {each})[_MOST_COPIES:]}

    def _is_read_in_several_ways(self, tensor: Tensor) -> bool:
        """Whether several kernels read a stored tensor, or one does at permuted indices."""
        first, *others = self._kernels_that_read({tensor}, self.fused | {tensor})
        ops = [self.definitions[each] for each in self.steps.computed([first], self.fused)]
        return bool(others) or is_permuted(tensor, ops)

    def _made_of_positions(self) -> set[Tensor]:
        """The tensors that need no array, such as a causal mask."""
        found: set[Tensor] = set()
        for op in map(self.definitions.__getitem__, self.open_tensors):
            if not op.summed and found.issuperset(op.operands):
                found.add(op.out)
        return found

    def _try_branches_first(self, obvious: set[Tensor]) -> None:
        """Starts again with branches that pay only together, as a softmax's or a gate's do, and keeps the better."""
        plain, reasons, steps = self.fused, self.reasons, self._present_steps()
        self.fused, self.reasons = obvious, {}
        for tensor in self.open_tensors:
            if self._is_sum(tensor) and tensor not in self.fused:
                self._try_branches(tensor)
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

    def _try_branches(self, tensor: Tensor) -> None:
        """Where a sum follows the branches, as a mean follows a loss, they start in a kernel of their own.

        Only there can their loop be split among blocks. Whether the sum joins them is a later choice.
        """
        (branches, meeting), before = self._branches(tensor), self.fused
        if meeting in self.fused and self.definitions[self._kernels_that_read({meeting}, before)[0]].summed:
            self.fused = before - {meeting}
        self._try(branches - self.fused)
        if tensor not in self.fused:
            self.fused = before

    def _sums_that_meet(self) -> list[set[Tensor]]:
        """The sets of stored sums that have an operand in common, and that only one elementwise kernel reads."""
        found: dict[tuple[Tensor, Tensor], set[Tensor]] = defaultdict(set)
        for tensor in self.open_tensors:
            if self._is_sum(tensor) and tensor not in self.fused:
                root, *others = self._kernels_that_read({tensor}, self.fused | {tensor})
                operands = self.definitions[self._roundings.get(tensor, tensor)].operands
                for operand in () if others or self.definitions[root].summed else operands:
                    found[root, operand].add(tensor)
        return [each for each in found.values() if len(each) > 1]

    def _stored(self, fused: set[Tensor]) -> list[Tensor]:
        return [tensor for tensor in self.definitions if tensor not in fused]

    def _present_steps(self) -> list[PossibleStep]:
        return [self._step(tensor, self.fused) for tensor in self._stored(self.fused)]

    def _joined_steps(self) -> list[PossibleStep]:
        return [self.steps.step(each, self.fused) for each in joined(self.steps, self._stored(self.fused), self.fused)]

    def _branches(self, tensor: Tensor) -> tuple[set[Tensor], Tensor]:
        """If several sums follow from a tensor: it and all that does before those meet, and the step where they do."""
        passed, pending, sums = {tensor}, set(self.readers[tensor]), 0
        while pending and sums < MOST_SUMS:
            pending.remove(first := self.steps.in_order(pending)[0])
            sums += bool(self.definitions[first].summed)
            if sums > 1 and not pending:
                return passed, first
            if first in self.facts.outputs or (self.definitions[first].summed and not pending):
                break
            passed.add(first)
            pending.update(self.readers[first])
        return set(), tensor

    def _is_best_as_one_kernel(self, rival_us: float) -> bool:
        """Whether storing a tensor is hopeless beside the kernel that fuses them all, or beside the rival."""
        everything = set(self.open_tensors)
        if len(self.facts.outputs) != 1 or everything == self.fused:
            return False
        if isinstance(whole := self._step(root := self.facts.outputs[0], everything), Refused):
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
            if is_read_once and not self._is_sum(tensor) and weights[root] + weights[tensor] <= MOST_NODES:
                roots[tensor] = root
                weights[root] += weights[tensor]
                absorbed[root].add(tensor)
        for root, members in absorbed.items():
            if _fits(self._step(root, members)):
                self.fused |= members
        self.fused.update(self._roundings.values())

    def _try(self, tensors: set[Tensor], most_copies: int = _MOST_COPIES) -> None:
        """Fuses these tensors into all their readers, if that is faster."""
        if not tensors:
            return
        fused = self.fused | tensors
        roots = self._kernels_that_read(tensors, fused)
        if len(roots) > most_copies:
            reason = f"{len(roots)} kernels would each compute it"
        else:
            before = [self._step(root, self.fused) for root in (*roots, *self.steps.in_order(tensors))]
            after = [self._step(root, fused) for root in roots]
            handicap = _WORTH_THE_WAIT if self._keeps_waiting(tensors, roots) else 1
            if is_faster([Weighted(step, handicap) for step in after], before):
                self.fused = fused
                return
            reason = _why_not(after, before) + ("" if handicap == 1 else ", and keep its operands for longer")
        if len(tensors) == 1:
            self.reasons.update(dict.fromkeys(tensors, reason))

    def _keeps_waiting(self, tensors: set[Tensor], roots: Sequence[Tensor]) -> bool:
        """Whether small sums would need their large temporaries at once with a reader's own, and not before those."""

        def temporaries(results: Iterable[Tensor]) -> set[Tensor]:
            operands = {each for result in results for each in self.steps.operands((result,), self.fused)}
            return {each for each in operands - tensors if self.facts.is_temporary(each)}

        def size(some: set[Tensor]) -> int:
            return sum([bytes_of(each, self.facts.likely_extents) for each in some])

        ours, theirs = temporaries(tensors), temporaries(roots)
        return min(size(ours - theirs), size(theirs - ours)) > max(_WORTH_FREEING, _LARGE * size(tensors))

    def _kernels_that_read(self, tensors: set[Tensor], fused: set[Tensor]) -> tuple[Tensor, ...]:
        seen, pending = set(tensors), list(tensors)
        while pending:
            readers = set(self.readers[pending.pop()]) - seen
            seen |= readers
            pending += readers & fused
        return self.steps.in_order(seen - fused)

    def _step(self, root: Tensor, fused: set[Tensor]) -> PossibleStep:
        return self.steps.step([root], fused)


def _fits(step: Contender) -> bool:
    while step.hope_us < step.microseconds == inf:
        step.advance()
    return step.microseconds < inf


def _why_not(fused: Sequence[PossibleStep], stored: Sequence[Contender]) -> str:
    try:
        for step in fused:
            if step.hope_us == inf:
                step.finish()
    except Declined as reason:
        return str(reason)
    return f"fused it would take {about(fused)}, against {time_of(stored):.3g}"
