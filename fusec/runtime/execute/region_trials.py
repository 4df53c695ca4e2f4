"""Tunes a graph of several Programs, one Program at a time. A candidate is checked and timed within the whole call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from fusec.driver.artifacts import Artifact
from fusec.driver.binding_retries import Supplier
from fusec.driver.build import build
from fusec.driver.requests import Request
from fusec.driver.tuning import Bench, Unfit
from fusec.passes.facts import Facts
from fusec.runtime.execute.compiled import Compiled
from fusec.runtime.execute.forms import Partition
from fusec.runtime.execute.given_plans import own_programs
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.routines import Routine
from fusec.runtime.execute.trials import Trials

# A gain in a Program with less of the call's time would be lost in the noise.
_LEAST_FRACTION = 0.05


def benches_of(trials: Trials) -> list[tuple[Bench, float]]:
    """A Bench for each of the distinct Programs that take longest, with its fraction of their time."""
    call = _Call(trials)
    times: Counter[Facts] = Counter()
    requests: dict[Facts, Request] = {}
    for launches, runs in own_programs(call.routine):
        requests.setdefault(launches.request.facts, launches.request)
        times[launches.request.facts] += runs * round(1 + launches.artifact.program.microseconds)
    ranked = times.most_common()
    chosen = ranked[:1] + [each for each in ranked[1:] if each[1] >= _LEAST_FRACTION * times.total()]
    total = sum([time for _, time in chosen])
    return [(_RegionTrials(trials, call, requests[facts]), time / total) for facts, time in chosen]


class _Candidate(Launcher):
    """The whole call, with one artifact on trial."""

    def __init__(self, trials: Trials, routine: Routine, artifact: Artifact) -> None:
        super().__init__(trials.argument_map, routine)
        self._artifact = artifact

    @property
    def artifact(self) -> Artifact:
        return self._artifact


class _Call:
    """Binds the call again and again, always with the same cuts."""

    def __init__(self, trials: Trials) -> None:
        self._argument_map, self._partition = trials.argument_map, Partition()
        self.room = trials.argument_map.site.room(0)
        self.routine = self.bound(None)

    def bound(self, supplier: Supplier | None) -> Routine:
        own = self._argument_map
        return Compiled().routine(own, own.graph, own.site._replace(supplier=supplier), self._partition, self.room)


class _RegionTrials:
    def __init__(self, trials: Trials, call: _Call, request: Request) -> None:
        self._trials, self._call, self.request, self.memory_errors = trials, call, request, trials.memory_errors

    def untuned(self) -> Launcher:
        artifact = build(replace(self.request, given=None, uses_records=False))
        self._trials.expect(candidate := _Candidate(self._trials, self._with(artifact), artifact))
        return candidate

    def bind(self, artifact: Artifact) -> Launcher:
        routine = self._with(artifact)
        is_used = any(each.artifact is artifact for each, _ in own_programs(routine))
        fits = routine.workspace_bytes <= self._call.routine.workspace_bytes
        if not (is_used and (fits or self._call.room.admits(routine.workspace_bytes))):
            raise Unfit
        return _Candidate(self._trials, routine, artifact)

    def check(self, candidate: Launcher) -> None:
        self._trials.check(candidate)

    def microseconds(self, candidate: Launcher, best_us: float = inf) -> float:
        return self._trials.microseconds(candidate, best_us)

    def race(self, candidates: Sequence[Launcher]) -> list[float]:
        return self._trials.race(candidates)

    def _with(self, artifact: Artifact) -> Routine:
        """After a refusal the request has another policy, and gets the driver's artifact."""
        own = self.request.facts, self.request.policy
        return self._call.bound(lambda request: artifact if (request.facts, request.policy) == own else build(request))
