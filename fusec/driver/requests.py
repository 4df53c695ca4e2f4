"""What the driver is asked to compile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import log2
from typing import Any, NamedTuple

from fusec.driver.dumps import Dump
from fusec.driver.records import Subject
from fusec.driver.rewriting import rewritten
from fusec.driver.toolchains import Toolchain
from fusec.errors import FusecValueError
from fusec.ir.graph import Graph, Op
from fusec.ir.target import Target
from fusec.passes.facts import Facts, facts_of, has_little_work
from fusec.passes.plan.choices import LibraryExclusion, PlanChoices, Policy
from fusec.passes.plan.nearby_extents import covering
from fusec.passes.rewrite.paths import PLAIN, Einsum, Path, Variant


class GivenProgram(NamedTuple):
    """The choices of one Program, and the rewritten chain that they were made for."""

    plan_choices: PlanChoices
    ops: tuple[Op, ...]
    bounds: tuple[int, ...]


class GivenPlan(NamedTuple):
    """What the option `schedule` takes from a Plan: the choices for its one Program, or for each of its parts."""

    programs: tuple[GivenProgram, ...]
    device: str
    arrays: tuple[str, ...]

    @staticmethod
    def of(programs: Iterable[GivenProgram], traced: Graph, device: str) -> GivenPlan:
        arrays = tuple(f"{tensor.dtype} of rank {len(tensor.shape)}" for tensor in traced.arrays)
        return GivenPlan(tuple(dict.fromkeys(programs)), device, arrays)

    def require_alike(self, traced: Graph, device: str) -> None:
        own = GivenPlan.of((), traced, device)
        if (own.device, own.arrays) != (self.device, self.arrays):
            raise FusecValueError(f"schedule= is a plan for {self}, but this call has {own}")

    def choices_for(self, facts: Facts) -> PlanChoices | None:
        """Those for the same Ops, and among them for the nearest extents."""

        def doublings(program: GivenProgram) -> float:
            return sum([abs(log2(bound / own.bound)) for bound, (_, own) in zip(program.bounds, facts.sizes)])

        alike = [each for each in self.programs if each.ops == facts.ops]
        return min(alike, key=doublings).plan_choices if alike else None

    def __str__(self) -> str:
        return f"{', '.join(self.arrays)} on {self.device}"


@dataclass(eq=False)
class Request:
    """All that is needed to compile one Graph as one Program. It holds no array and no device, and is never changed."""

    traced: Graph
    """The front end's graph, with its views. The other variants are rewritten from it."""
    optimize: Any
    """The option of that name. A request can be serialised unless this is a user's function."""
    graph: Graph
    """The rewritten graph, in its PLAIN variant."""
    facts: Facts
    free_paths: Mapping[Einsum, Path]
    """The paths in `graph` that were fusec's own choice, and that a variant may therefore change."""
    toolchain: Toolchain
    precision: str
    policy: Policy
    given: GivenPlan | None = None
    dump: Dump | None = None
    uses_records: bool = True
    """Whether a tuning record is followed if no plan is given."""
    may_vary: bool = True
    """Whether the cost model may choose another variant than PLAIN."""
    follows_neighbours: bool = True
    """Whether the plan may depend on the extents that this process has requested before, as in a sweep."""
    covered: tuple[Request, ...] = ()
    """The requests for other extents that the artifact is to serve too."""
    _variants: dict[Variant, tuple[Graph, Facts]] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of(
        traced: Graph, optimize: Any, toolchain: Toolchain, precision: str, policy: Policy, given: GivenPlan | None
    ) -> Request:
        """Rewrites a front end's graph, and finds its facts."""
        if precision == "tf32":
            toolchain = toolchain.with_rounding
        if dump := Dump.if_wanted(traced, toolchain, optimize, precision, policy.backend, given):
            dump.graphs(traced, optimize, PLAIN)
        graph, free_paths = rewritten(traced, optimize, PLAIN, toolchain.target.device)
        facts = facts_of(graph, toolchain.target)
        may_vary = policy.backend != "library"  # variants are for the sake of generated kernels
        return Request(
            traced, optimize, graph, facts, free_paths, toolchain, precision, policy, given, dump, may_vary=may_vary
        )

    @property
    def target(self) -> Target:
        return self.toolchain.target

    @property
    def subject(self) -> Subject:
        """What a tuning record for this request is filed under."""
        return Subject.of(self.facts, self.target.name, self.policy.backend, self.precision)

    @property
    def freedom(self) -> str:
        """What a variant may change."""
        return "nothing" if not self.may_vary else "layouts and paths" if self.free_paths else "layouts"

    def graph_of(self, variant: Variant) -> Graph:
        return self._rewritten(variant)[0]

    def facts_of(self, variant: Variant) -> Facts:
        return self._rewritten(variant)[1]

    def finest_facts_of(self, variant: Variant) -> Facts:
        """They decide whether another request's artifact is valid. A small graph's own facts say less than is known."""
        graph, facts = self._rewritten(variant)
        if self.facts.serves_sweep:  # it stands for more than its graph
            return facts
        return facts_of(graph, self.target, may_be_coarse=False) if self.covered or has_little_work(graph) else facts

    def as_given(self, plan_choices: PlanChoices) -> GivenProgram:
        """Choices for this request, in the form in which other requests can be given them."""
        return GivenProgram(plan_choices, self.facts.ops, tuple([extent.bound for _, extent in self.facts.sizes]))

    def excluding(self, *exclusions: LibraryExclusion) -> Request:
        return replace(self, policy=self.policy._replace(exclusions=self.policy.exclusions.union(exclusions)))

    def covering(self, others: Sequence[Request]) -> Request:
        return replace(self, facts=covering(self.facts, [each.facts for each in others]), covered=tuple(others))

    def _rewritten(self, variant: Variant) -> tuple[Graph, Facts]:
        if variant == PLAIN:
            return self.graph, self.facts
        if variant not in self._variants:
            graph = rewritten(self.traced, self.optimize, variant, self.target.device).graph
            facts, others = facts_of(graph, self.target), [each.facts_of(variant) for each in self.covered]
            self._variants[variant] = graph, covering(facts, others) if others else facts
        return self._variants[variant]
