"""Gives the Ops of one step to generated code or to a library, whichever the policy or the estimates prefer."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from fusec.ir.graph import Inversion, Op
from fusec.ir.nest import Schedule
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.inverting import INVERSION, Inverting
from fusec.passes.plan.library_products import Pairwise, as_pairwise
from fusec.passes.plan.library_routes import LIBRARIES, Routed, route
from fusec.passes.plan.races import Contender, Settled, about, is_faster
from fusec.passes.plan.scheduler import Draft, Scheduled, Scheduler, Searches

Assigned = Scheduled | Routed | Inverting


def choice_of(step: Assigned) -> tuple[str, Schedule | str]:
    """The entry for a step in PlanChoices."""
    if isinstance(step, Inverting):
        return step.result.name, INVERSION
    return step.result.name, step.library if isinstance(step, Routed) else step.choice.schedule


class Assigner:
    """Finds the libraries and the kernels that could run a step, for one set of facts."""

    def __init__(self, facts: Facts, target: Target, policy: Policy, searches: Searches | None = None) -> None:
        self.facts, self.target, self.policy = facts, target, policy
        self.scheduler = Scheduler(facts, target, policy.spilled, searches)

    def assign(self, ops: Sequence[Op], given: Schedule | str | None = None) -> Assigned:
        """The step for these Ops, which is the given one if that suits them."""
        if _is_inversion(ops):
            return self.candidate(ops).finish()
        routes, reasons = self.routes(ops)
        if asked := next((each for each in routes if each.library == given), None):
            return asked._replace(note="the given schedule has it so")
        if isinstance(given, Schedule) and not (routes and self.policy.backend == "library"):
            return _annotated(self.scheduler.schedule(ops, given=given), routes, reasons)
        return Candidate(self, ops).finish()

    def candidate(self, ops: Sequence[Op]) -> Candidate | Inverting:
        return Inverting.of(ops[0], self.facts, self.target) if _is_inversion(ops) else Candidate(self, ops)

    def product_for_libraries(self, ops: Sequence[Op]) -> Pairwise | None:
        """The plain product that these Ops are, if the policy allows any library."""
        return None if self.policy.backend == "generated" else as_pairwise(ops, self.facts)

    def routes(self, ops: Sequence[Op]) -> tuple[list[Routed], list[str]]:
        """The libraries that can take these Ops, and why the others cannot."""
        if (product := self.product_for_libraries(ops)) is None:
            return [], []
        exclusions = {
            each.library: each.reason for each in self.policy.exclusions if each.tensor in (None, ops[-1].out.name)
        }
        context = product, tuple(op.out for op in ops[:-1]), self.facts, self.target
        verdicts = {name: exclusions.get(name) or route(name, *context) for name in LIBRARIES[self.target.device]}
        routes = [verdict for verdict in verdicts.values() if isinstance(verdict, Routed)]
        return routes, [f"not for {name}: {reason}" for name, reason in verdicts.items() if isinstance(reason, str)]


class Candidate:
    """A step that a plan may have: the faster of the best library and of a kernel whose search is under way.

    Making one raises Declined if the Ops cannot be fused.
    """

    def __init__(self, assigner: Assigner, ops: Sequence[Op]) -> None:
        self._routes, self._reasons = assigner.routes(ops)
        self._route = min(self._routes, key=lambda each: each.microseconds, default=None)
        self._library = Settled(self._route.microseconds if self._route else inf)
        is_asked_for = self._route and assigner.policy.backend == "library"
        self._draft = None if is_asked_for else Draft(assigner.scheduler, ops)
        self._kernel: Contender = self._draft or Settled(inf)

    @property
    def microseconds(self) -> float:
        return min(self._library.microseconds, self._kernel.microseconds)

    @property
    def hope_us(self) -> float:
        return min(self._library.microseconds, self._kernel.hope_us)

    def advance(self) -> None:
        self._kernel.advance()

    def finish(self) -> Assigned:
        """Ends the search, which is short if the library is far ahead. Raises Declined if nothing can run the step."""
        if self._draft and not (self._route and is_faster([self._library], [self._draft])):
            return _annotated(self._draft.finish(), self._routes, self._reasons)
        assert self._route
        why = f"generated code would take {about([self._draft])}" if self._draft else "backend='library' asks for it"
        return self._route._replace(note="; ".join([why, *self._reasons]))


def _is_inversion(ops: Sequence[Op]) -> bool:
    return len(ops) == 1 and isinstance(ops[0].body, Inversion)


def _annotated(kernel: Scheduled, routes: Sequence[Routed], reasons: Sequence[str]) -> Scheduled:
    rivals = [f"{each.library} would take about {each.microseconds:.3g} µs" for each in routes]
    return kernel._replace(note="; ".join(filter(None, [kernel.note, *reasons, *rivals])))
