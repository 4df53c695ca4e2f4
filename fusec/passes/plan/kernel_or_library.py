"""Gives the Ops of one step to generated code or to a library, whichever the policy or the estimates prefer."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from fusec.ir.graph import Inversion, Tensor
from fusec.ir.nest import Schedule
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.plan.choices import Beside, Policy, StepChoice
from fusec.passes.plan.inverting import INVERSION, Inverting
from fusec.passes.plan.library_products import Pairwise, as_pairwise
from fusec.passes.plan.library_routes import LIBRARIES, Routed, route
from fusec.passes.plan.races import Contender, Settled, about, is_faster
from fusec.passes.plan.scheduler import Draft, Scheduled, Scheduler, Searches
from fusec.passes.tile.members import Members

Assigned = Scheduled | Routed | Inverting


def results_of(step: Assigned) -> tuple[Tensor, ...]:
    return step.members.results if isinstance(step, Scheduled) else (step.result,)


def choice_of(step: Assigned) -> Schedule | str:
    if isinstance(step, Inverting):
        return INVERSION
    return step.library if isinstance(step, Routed) else step.choice.schedule


def choices_of(steps: Sequence[Assigned]) -> tuple[tuple[str, StepChoice], ...]:
    """The entries for these steps in PlanChoices: one for each in order, and then those of their other results."""
    others = [(tensor.name, Beside(step.result.name)) for step in steps for tensor in results_of(step)[:-1]]
    return *[(step.result.name, choice_of(step)) for step in steps], *others


class Assigner:
    """Finds the libraries and the kernels that could run a step, for one set of facts."""

    def __init__(self, facts: Facts, target: Target, policy: Policy, searches: Searches | None = None) -> None:
        self.facts, self.target, self.policy = facts, target, policy
        self.scheduler = Scheduler(facts, target, policy.spilled, searches)

    def assign(self, members: Members, given: StepChoice | None = None) -> Assigned:
        """The step for these Ops, which is the given one if that suits them."""
        if _is_inversion(members):
            return self.candidate(members).finish()
        routes, reasons = self.routes(members)
        if asked := next((each for each in routes if each.library == given), None):
            return asked._replace(note="the given schedule has it so")
        if isinstance(given, Schedule) and not (routes and self.policy.backend == "library"):
            return _annotated(self.scheduler.schedule(members, given=given), routes, reasons)
        return Candidate(self, members).finish()

    def candidate(self, members: Members) -> Candidate | Inverting:
        if _is_inversion(members):
            return Inverting.of(members.ops[0], self.facts, self.target)
        return Candidate(self, members)

    def product_for_libraries(self, members: Members) -> Pairwise | None:
        """The plain product that these Ops are, if the policy allows any library."""
        is_allowed = self.policy.backend != "generated" and len(members.results) == 1
        return as_pairwise(members.ops, self.facts) if is_allowed else None

    def routes(self, members: Members) -> tuple[list[Routed], list[str]]:
        """The libraries that can take these Ops, and why the others cannot."""
        if (product := self.product_for_libraries(members)) is None:
            return [], []
        names = None, members.results[0].name
        exclusions = {each.library: each.reason for each in self.policy.exclusions if each.tensor in names}
        context = product, members.fused, self.facts, self.target
        verdicts = {name: exclusions.get(name) or route(name, *context) for name in LIBRARIES[self.target.device]}
        routes = [verdict for verdict in verdicts.values() if isinstance(verdict, Routed)]
        return routes, [f"not for {name}: {reason}" for name, reason in verdicts.items() if isinstance(reason, str)]


class Candidate:
    """A step that a plan may have: the faster of the best library and of a kernel whose search is under way.

    Making one raises Declined if the Ops cannot be fused.
    """

    def __init__(self, assigner: Assigner, members: Members) -> None:
        self._routes, self._reasons = assigner.routes(members)
        self._route = min(self._routes, key=lambda each: each.microseconds, default=None)
        self._library = Settled(self._route.microseconds if self._route else inf)
        is_asked_for = self._route and assigner.policy.backend == "library"
        self._draft = None if is_asked_for else Draft(assigner.scheduler, members)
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


def _is_inversion(members: Members) -> bool:
    return len(members.ops) == 1 and isinstance(members.ops[0].body, Inversion)


def _annotated(kernel: Scheduled, routes: Sequence[Routed], reasons: Sequence[str]) -> Scheduled:
    rivals = [f"{each.library} would take about {each.microseconds:.3g} µs" for each in routes]
    return kernel._replace(note="; ".join(filter(None, [kernel.note, *reasons, *rivals])))
