"""An evolutionary search for the fastest plan, which starts from the cost model's and times real runs."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

from fusec.driver.artifacts import Artifact
from fusec.driver.binding_retries import Refused
from fusec.driver.kernels import sources_of
from fusec.driver.records import Record, bounds_of, nearest_record, store_record
from fusec.driver.requests import GivenProgram, Request
from fusec.errors import CompilerFault, FusecValueError
from fusec.passes.plan.choices import PlanChoices
from fusec.passes.plan.tuning_candidates import Breeder
from fusec.passes.plan.variants import all_variants
from fusec.passes.tile.members import Declined
from fusec.support.caches import MachineCode
from fusec.support.limits import allowed_cores

_FINALISTS = 3
# A generation may spend this fraction of the time that is left on compiling.
_COMPILING_FRACTION = 0.6
# A plan must beat the cost model's by more than the noise of a timing.
_CLEARLY_BETTER = 0.99


@dataclass(frozen=True)
class Settings:
    seconds: float
    population: int
    generations: int | None
    elites: int
    threads: int | None
    progress: bool

    def __post_init__(self) -> None:
        if not isinstance(self.seconds, Real) or not self.seconds >= 0:
            raise FusecValueError(f"seconds must be a number that is not negative, not {self.seconds!r}")
        for name, may_be_none in {"population": False, "generations": True, "elites": False, "threads": True}.items():
            value = getattr(self, name)
            if not (value is None and may_be_none) and not (isinstance(value, Integral) and int(value) > 0):
                raise FusecValueError(f"{name} must be a positive whole number, not {value!r}")


class Tuning(NamedTuple):
    valid: int
    """The candidates that gave the right result and were timed."""
    failed: int
    microseconds: float
    untuned_microseconds: float

    def __str__(self) -> str:
        times = f"{self.microseconds:.1f} µs a call, against {self.untuned_microseconds:.1f} untuned"
        return f"tuned to {times}; {self.valid} plans were timed and {self.failed} failed"


class Unfit(Exception):
    """A candidate cannot take its Program's place in a call of several."""


class Bench(Protocol):
    """What the tuner needs of the runtime, which alone can run a candidate. A bound candidate has an `artifact`."""

    memory_errors: tuple[type[Exception], ...]

    @property
    def request(self) -> Request: ...

    def untuned(self) -> Any:
        """Binds and runs the cost model's plan, whose results are then expected of all candidates."""

    def bind(self, artifact: Artifact) -> Any:
        """Raises Refused if a library cannot take a step, or Unfit."""

    def check(self, candidate: Any) -> None:
        """Raises a CompilerFault unless the candidate gives the expected results."""

    def microseconds(self, candidate: Any, best_us: float = inf) -> float: ...

    def race(self, candidates: Sequence[Any]) -> list[float]:
        """Times the candidates in turns, so that a drift of the machine's speed affects all alike."""


class _Entrant(NamedTuple):
    microseconds: float
    plan_choices: PlanChoices
    candidate: Any


def tune(benches: Sequence[tuple[Bench, float]], settings: Settings) -> tuple[list[GivenProgram], Tuning]:
    """Searches for the fastest plan of each Program in turn, in its fraction of the time. An interrupt ends all."""
    programs, searches = [], []
    for bench, fraction in benches:
        searches.append(search := _Search(bench, replace(settings, seconds=fraction * settings.seconds)))
        is_finished = _run(search)
        best, request = search.ranking[0], bench.request
        store_record(request.subject, Record(bounds_of(request.facts), best.plan_choices, best.microseconds))
        programs.append(request.as_given(best.plan_choices))
        if not is_finished:
            break
    valid, failed = sum([each.valid for each in searches]), sum([each.failed for each in searches])
    return programs, Tuning(valid, failed, searches[-1].ranking[0].microseconds, searches[0].untuned.microseconds)


def _run(search: _Search) -> bool:
    """False if it was interrupted."""
    from tqdm.auto import tqdm  # slow to import

    pool = ThreadPoolExecutor(search.threads)
    shape = "tuning {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=1, bar_format=shape, disable=not search.settings.progress) as bar, suppress(KeyboardInterrupt):
        try:
            search.evolve(pool, bar)
            search.confirm()
            search.show(bar, 1)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return True
    return False


class _Search:
    def __init__(self, bench: Bench, settings: Settings) -> None:
        self.bench, self.settings, request = bench, settings, bench.request
        untuned = bench.untuned()
        self.untuned = _Entrant(bench.microseconds(untuned), untuned.artifact.plan_choices, untuned)
        self.ranking, self.valid, self.failed = [self.untuned], 1, 0
        variants = all_variants(request.graph, request.free_paths, request.facts, request.target)
        self.breeder = Breeder(request.facts_of, variants, request.target, request.policy)
        self.breeder.program(self.untuned.plan_choices)
        # Most candidates lose, so their machine code is kept out of the driver's caches.
        self.codes: dict[str, Future[MachineCode]] = {}
        self.threads, self.started = settings.threads or allowed_cores(), time.monotonic()

    def evolve(self, pool: ThreadPoolExecutor, bar: Any) -> None:
        """Each generation is compiled first and timed afterwards, so that no compiler disturbs a timing."""
        record = nearest_record(self.bench.request.subject, self.bench.request.facts)
        seeds = [record.plan_choices] if record else []
        for generation in islice(count(), self.settings.generations):
            parents = [each.plan_choices for each in self.ranking[: self.settings.elites]]
            if not (built := self._generation(seeds, parents, pool)):
                return
            for number, (plan_choices, artifact) in enumerate(built, 1):
                self._try(plan_choices, artifact)
                self.show(bar, (generation + number / len(built)) / (self.settings.generations or inf))
                if self.spent >= 1:
                    return

    def confirm(self) -> None:
        """The best of many timings is partly luck, so the finalists meet the cost model's plan again, in turns."""
        finalists = [self.untuned, *(each for each in self.ranking[:_FINALISTS] if each is not self.untuned)]
        times = self.bench.race([each.candidate for each in finalists])
        self.untuned, *others = (each._replace(microseconds=us) for each, us in zip(finalists, times))
        winners = [each for each in others if each.microseconds < _CLEARLY_BETTER * self.untuned.microseconds]
        self.ranking = [*sorted(winners, key=_time), self.untuned]

    @property
    def spent(self) -> float:
        """The fraction of the budget of time that has been used."""
        return (time.monotonic() - self.started) / self.settings.seconds if self.settings.seconds else 1

    def show(self, bar: Any, done: float) -> None:
        best, untuned = self.ranking[0].microseconds, self.untuned.microseconds
        bar.set_postfix_str(f"{self.valid} plans, {self.failed} failed, {untuned:.1f} -> {best:.1f} us", refresh=False)
        bar.update(min(1, max(done, self.spent)) - bar.n)

    def _generation(
        self, seeds: list[PlanChoices], parents: list[PlanChoices], pool: ThreadPoolExecutor
    ) -> list[tuple[PlanChoices, Artifact | None]]:
        """Breeds and compiles. A generation is cut short where it would leave too little time for its own trials."""
        started: list[tuple[PlanChoices, Artifact | None]] = []
        limit = self.spent + _COMPILING_FRACTION * (1 - self.spent)
        while len(started) < self.settings.population and self.spent < min(limit, 1):
            if not (plan_choices := seeds.pop() if seeds else self.breeder.child(parents)):
                break
            started.append((plan_choices, self._start(plan_choices, pool)))
            while len(pending := [code for code in self.codes.values() if not code.done()]) > self.threads:
                wait(pending, return_when=FIRST_COMPLETED)
        return [(plan_choices, self._finish(artifact) if artifact else None) for plan_choices, artifact in started]

    def _start(self, plan_choices: PlanChoices, pool: ThreadPoolExecutor) -> Artifact | None:
        """Lowers a candidate, and starts to compile it. The artifact has no machine code yet."""
        toolchain = self.bench.request.toolchain
        try:
            program = self.breeder.program(plan_choices)
            sources = sources_of(program, toolchain)
        except Declined:
            return None
        except CompilerFault as fault:
            _warn(fault)
            return None
        for source in sources:
            self.codes[source] = self.codes.get(source) or pool.submit(toolchain.compile, source)
        return Artifact(plan_choices.variant, program, sources, codes=())

    def _finish(self, artifact: Artifact) -> Artifact | None:
        try:
            return artifact._replace(codes=[self.codes[source].result() for source in artifact.sources])
        except CompilerFault as fault:
            _warn(fault)
            return None

    def _try(self, plan_choices: PlanChoices, artifact: Artifact | None) -> None:
        try:
            if artifact and not artifact.spilling_kernels:
                candidate = self.bench.bind(artifact)
                self.bench.check(candidate)
                microseconds = self.bench.microseconds(candidate, self.ranking[0].microseconds)
                entrants = [*self.ranking, _Entrant(microseconds, plan_choices, candidate)]
                self.ranking = sorted(entrants, key=_time)[: max(self.settings.elites, _FINALISTS)]
                self.valid += 1
                return
        except CompilerFault as fault:
            _warn(fault)
        except (Refused, Unfit):
            pass
        except self.bench.memory_errors:
            pass
        self.failed += 1


def _time(entrant: _Entrant) -> float:
    return entrant.microseconds


def _warn(fault: CompilerFault) -> None:
    warnings.warn(f"tuning skipped a plan, because of a fault in fusec: {fault}", RuntimeWarning, stacklevel=2)
