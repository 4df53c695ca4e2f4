"""Makes an artifact that no cache has. The planner may run several times: for variants, for nearby extents and after
kernels have spilled registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from fusec.driver.artifacts import Artifact
from fusec.driver.kernels import machine_codes, sources_of
from fusec.driver.requests import Request
from fusec.passes.facts import Facts
from fusec.passes.plan import nearby_extents
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.program import Program
from fusec.passes.plan.variants import worth_planning
from fusec.passes.rewrite.paths import Variant

if TYPE_CHECKING:
    from fusec.passes.plan.scheduler import Searches

# A plain kernel that spills is planned again only so often, and only in a program that takes so long.
_ATTEMPTS_WITHOUT_SPILLS, _WORTH_AN_ATTEMPT_US = 2, 20

TURN: ContextVar[AbstractContextManager[object] | None] = ContextVar("turn", default=None)
"""A lock with which threads take turns to plan. They share the GIL anyway, and the first can then compile sooner."""


class Neighbour(NamedTuple):
    """An earlier request for the same chain with other extents, and its answer."""

    facts: Facts
    artifact: Artifact


def make_artifact(request: Request, nearby: Sequence[Neighbour]) -> Artifact:
    with request.toolchain.warming_up():
        if nearby and not request.policy.steps:
            variant = nearby[-1].artifact.variant
            if request.facts_of(variant).sizes == request.facts.sizes:
                return _among_neighbours(request, variant, nearby)
        return _of_best_variant(request)


def _of_best_variant(request: Request) -> Artifact:
    from fusec.passes.plan.planner import fastest_program  # slow to import, and an artifact from disk needs none of it

    target, policy = request.target, request.policy

    def variants(plain_us: float) -> Iterator[tuple[Variant, Facts]]:
        if request.may_vary:
            for variant in worth_planning(request.graph, request.free_paths, plain_us, request.facts, target):
                yield variant, request.facts_of(variant)

    searches: Searches = {}
    with TURN.get() or nullcontext():
        variant, best = fastest_program(request.facts, variants, target, policy, searches)
    return _without_spills(request, variant, request.facts_of(variant), policy, best, searches)


def _among_neighbours(request: Request, variant: Variant, nearby: Sequence[Neighbour]) -> Artifact:
    """A neighbour's artifact if one is fast enough, or else a new one that assumes little about the extents."""
    from fusec.passes.plan.planner import make_program

    facts = request.facts_of(variant)
    artifacts = _distinct([each.artifact for each in nearby if each.artifact.variant == variant])
    old_us, old = _fastest(artifacts, facts)
    were_extents_met = any(each.facts.likely_extents == request.facts.likely_extents for each in nearby)
    if old_us < inf and were_extents_met:
        return old

    programs = [each.program for each in artifacts]
    spilled = frozenset(spill for each in artifacts for spill in each.spilled)
    policy = nearby_extents.following(request.policy, programs)._replace(spilled=spilled)
    wide_facts = nearby_extents.widened(facts, [each.facts for each in nearby])
    searches: Searches = {}
    program = make_program(wide_facts, request.target, policy, searches)
    if old_us == inf:
        return _without_spills(request, variant, wide_facts, policy, program, searches)

    sources = set(sources_of(program, request.toolchain)).union(*(each.sources for each in artifacts))
    if not nearby_extents.is_worth_making(program, old_us, len(sources) + len(spilled), programs):
        return old
    new = _compiled(request, variant, program)
    if new.spilling_kernels:
        return old._replace(spilled=spilled | new.spills())  # a second attempt might be one kernel too many
    return new._replace(spilled=spilled)


def _distinct(artifacts: Sequence[Artifact]) -> list[Artifact]:
    """Of artifacts that have the same kernels for the same facts, only the latest is kept."""
    return list({(each.program.facts, *each.sources): each for each in artifacts}.values())


def _fastest(artifacts: Sequence[Artifact], facts: Facts) -> tuple[float, Artifact]:
    """The least estimate for these facts, and its artifact with grids to suit them. It is inf if none admits them."""
    best_us, best = inf, artifacts[0]
    for artifact in artifacts:
        microseconds, program = nearby_extents.refitted(artifact.program, facts)
        if microseconds < best_us:
            best_us, best = microseconds, artifact._replace(program=program)
    return best_us, best


def _without_spills(
    request: Request, variant: Variant, facts: Facts, policy: Policy, program: Program, searches: Searches
) -> Artifact:
    """Compiles a program. If a kernel spills, it is planned again with the registers that it has shown to need.

    That gives it fewer blocks on an SM, or smaller tiles. Spills are slow, and among matrix instructions they have been
    seen to give wrong values. A plain kernel keeps its spills if no schedule has the registers.
    """
    from fusec.passes.plan.planner import NothingFits, replanned

    attempts = _ATTEMPTS_WITHOUT_SPILLS
    while True:
        artifact = _compiled(request, variant, program)
        refuses_all = attempts > 0 and program.microseconds > _WORTH_AN_ATTEMPT_US
        if not (spills := artifact.spills(only_matrix_units=not refuses_all)):
            break
        stricter = policy._replace(spilled=policy.spilled | spills)
        try:
            with TURN.get() or nullcontext():
                program = replanned(program, facts, stricter, searches)
            policy, attempts = stricter, attempts - 1
        except NothingFits:
            if not refuses_all:
                raise
            attempts = 0
    return artifact._replace(spilled=policy.spilled)


def _compiled(request: Request, variant: Variant, program: Program) -> Artifact:
    if request.dump:  # first, so that a kernel that the verifier or the compiler refuses can be seen
        request.dump.program(program)
    sources = sources_of(program, request.toolchain)
    return Artifact(variant, program, sources, machine_codes(sources, request.toolchain))
