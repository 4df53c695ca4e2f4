"""The driver's entries: `build` makes a request's own artifact unless a cache has it, and `find` only looks."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from fusec.driver import index, kernels, records, rewriting, stored
from fusec.driver.artifacts import Artifact
from fusec.driver.planning import TURN, Neighbour, make_artifact
from fusec.driver.requests import GivenPlan, Request
from fusec.driver.shelves import Found, forget_shelves, shelf_for
from fusec.driver.suitability import Suitability
from fusec.ir.graph import Op
from fusec.passes.facts import Facts
from fusec.passes.plan.choices import PlanChoices
from fusec.passes.plan.nearby_extents import are_nearby
from fusec.passes.rewrite.paths import PLAIN
from fusec.support.caches import BoundedCache
from fusec.support.forks import delaying_forks
from fusec.support.futures import Futures
from fusec.support.limits import allowed_cores

_MOST_NEIGHBOURS = 65

_artifacts: Futures[Hashable, Artifact] = Futures(2048)
# For each chain, the facts that it was last requested with, and their artifacts.
_neighbours: BoundedCache[Hashable, deque[Neighbour]] = BoundedCache(1024)


@delaying_forks
def build(request: Request) -> Artifact:
    """Follows the given plan, or else the nearest tuning record, or else the cost model.

    Threads with equal requests wait for one compilation, and threads with different ones do not wait for each other.
    """
    return _built(request)


@delaying_forks
def build_side_by_side(requests: Sequence[Request]) -> None:
    """Fills the caches for the parts of one graph. While one is being compiled, the next is planned.

    Requests for one chain take turns, since each may follow its neighbours.
    """
    chains: dict[tuple[Op, ...], dict[Facts, Request]] = defaultdict(dict)
    for request in requests:
        if not request.dump:
            chains[request.facts.ops].setdefault(request.facts, request)
    if (threads := min(len(chains), allowed_cores())) > 1:
        # The longest chain is the likeliest to be planned again, and the others fill its waits for the compiler.
        longest_first = sorted(chains, key=len, reverse=True)
        # A fork waits for this thread, and so for the others. If those waited for the fork in turn, none would end.
        with ThreadPoolExecutor(threads, initializer=TURN.set, initargs=(threading.Lock(),)) as pool:
            list(pool.map(lambda ops: list(map(_built, chains[ops].values())), longest_first))


def _built(request: Request) -> Artifact:
    plan_choices, origin = _given_choices(request, request.given) if request.given else _recorded_choices(request)
    if plan_choices is None:
        artifact = _cached(request)
        # The artifact may have been made for another graph with the same facts, whose variant has other facts.
        if artifact.variant != PLAIN and not artifact.program.facts.admits(request.facts_of(artifact.variant)):
            plan_choices = PlanChoices(artifact.variant)
    if plan_choices is not None:
        artifact = _cached(_following(request, plan_choices))._replace(variant=plan_choices.variant, origin=origin)
    if request.dump:
        if artifact.variant != PLAIN:
            request.dump.graphs(request.traced, request.optimize, artifact.variant)
        request.dump.artifact(artifact, request.policy)
    return artifact


def find(request: Request, content_with: Suitability) -> Found | None:
    """The best artifact that exists and is valid, which follows the nearest tuning record if there is one.

    Unless this process knows of one that it is content with, it looks at what other processes have made since.
    """
    plan_choices, origin = _recorded_choices(request)
    request = _following(request, plan_choices) if plan_choices else request
    shelf = shelf_for(request)
    found = shelf.best(request)
    if (not found or found.suitability > content_with) and shelf.read():
        found = shelf.best(request)
    if found and plan_choices:
        return found._replace(artifact=found.artifact._replace(variant=plan_choices.variant, origin=origin))
    return found


def forget_all() -> None:
    """Empties the driver's caches in memory, so that the next request meets only the disk, as in a new process."""
    _artifacts.clear()
    _neighbours.clear()
    forget_shelves()
    stored.forget_artifacts()
    index.forget_index()
    rewriting.TEMPLATES.structures.clear()
    kernels.forget_codes()
    records.forget_records()


def _given_choices(request: Request, given: GivenPlan) -> tuple[PlanChoices, str]:
    if (plan_choices := given.choices_for(request.facts)) is None:
        return PlanChoices(), "the given schedule is not used: these extents and strides make other steps of the chain"
    return plan_choices, "the schedule is the given plan's"


def _recorded_choices(request: Request) -> tuple[PlanChoices | None, str]:
    subject = request.facts, request.target.name, request.policy.backend, request.precision
    if request.uses_records and (record := records.record_for(*subject)):
        return record.plan_choices, f"the schedule was tuned, on {record.extents}"
    return None, ""


def _following(request: Request, plan_choices: PlanChoices) -> Request:
    """A request for just that variant, with just those steps."""
    variant, steps = plan_choices
    policy = request.policy._replace(steps=steps)
    return replace(
        request, graph=request.graph_of(variant), facts=request.facts_of(variant), policy=policy, may_vary=False
    )


def _cached(request: Request) -> Artifact:
    facts, terms = request.facts, (request.toolchain, request.policy, request.freedom)
    future = _artifacts[terms, facts, request.follows_neighbours]
    with future.lock:
        if future.value is None:
            _neighbours.make_room()
            met: deque[Neighbour] = deque(maxlen=_MOST_NEIGHBOURS)
            met = _neighbours.setdefault((terms, facts.ops), met) if request.follows_neighbours else met
            key = _disk_key(request)
            if not (artifact := stored.load_artifact(key, request.toolchain)):
                nearby = [each for each in met.copy() if are_nearby(facts, each.facts)]
                artifact = make_artifact(request, nearby)
                stored.store_artifact(key, artifact)
            shelf_for(request).add(request, key, artifact)
            future.value = artifact
            met.append(Neighbour(facts, artifact))
        return future.value


def _disk_key(request: Request) -> str:
    """The sets are sorted, because their order differs between processes."""
    facts, policy = request.facts, request.policy
    planned = replace(facts, met={}, slow_sizes=frozenset()), sorted(facts.slow_sizes)
    allowed = policy.backend, policy.steps, sorted(map(str, policy.exclusions)), request.freedom
    return stored.key_for(request.toolchain, planned, allowed)
