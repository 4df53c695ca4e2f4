"""From a front end's Graph to its compiled Program: by a given schedule, by a tuning record, or by the cost model."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fusec.errors import CompilerFault, FusecValueError
from fusec.ir.graph import Graph
from fusec.passes.facts import Facts, facts_of
from fusec.passes.planner import make_program
from fusec.passes.planning.detours import all_detours, worth_planning
from fusec.passes.planning.policy import Blueprint, Excuse, Policy
from fusec.passes.program import Program
from fusec.passes.rewrites import paths, rewrite
from fusec.runtime.caches import BoundedCache, digest
from fusec.runtime.compiler import Compiled, Dump, compile_program, no_dump
from fusec.runtime.machine import Machine
from fusec.runtime.options import Example, Options
from fusec.runtime.records import Subject, nearest_record

T = TypeVar("T")

# Another path is taken only if it wins by more than the model's error.
_CLEARLY_BETTER = 0.95
_ATTEMPTS_WITHOUT_SPILLS, _WORTH_AN_ATTEMPT_US = 2, 20

_known: BoundedCache[tuple[Any, ...], Any] = BoundedCache(2048)

# Threads that want the same program wait for one compilation, and no fork happens in the middle of one.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Outcome(NamedTuple):
    graph: Graph
    """On the path that was taken."""
    compiled: Compiled
    blueprint: Blueprint
    origin: str = ""
    """Where the choices come from, unless that is the cost model."""


class Compilation:
    """Rewrites a graph along its cheapest path at once, and compiles it on request."""

    def __init__(self, traced: Graph, machine: Machine, options: Options) -> None:
        self.traced, self.machine, self.options = traced, machine, options
        self.target = machine.target.with_rounding() if options.precision == "tf32" else machine.target
        self._dump = _dump_for(traced, machine, options)
        self._dump("graph0-traced.txt", lambda: traced)
        self._taken: dict[paths.Network, paths.Path] = {}
        self._graphs: dict[paths.Detours, tuple[Graph, Facts]] = {}
        self._plans: dict[tuple[Facts, Policy], Program] = {}
        self.graph, self.facts = self.along(())

    @property
    def subject(self) -> Subject:
        return Subject.of(self.facts, self.target.name, self.options.backend, self.options.precision)

    def along(self, detours: paths.Detours) -> tuple[Graph, Facts]:
        def observe(name: str, graph: Graph) -> None:
            self._dump(f"graph{next(numbers)}-{name}.txt", lambda: graph)

        if detours not in self._graphs:
            numbers, observe_path = count(1), None if detours else self._taken.__setitem__
            graph = rewrite(self.traced, self.options.optimize, observe, detours, observe_path)
            self._graphs[detours] = graph, facts_of(graph, self.target)
        return self._graphs[detours]

    def detours(self) -> list[paths.Detours]:
        return all_detours(self.graph, self._taken, self.facts, self.target)

    def policy(self, excuses: frozenset[Excuse] = frozenset()) -> Policy:
        return Policy(self.options.backend, excuses=excuses | self.machine.excuses)

    def finish(self, excuses: frozenset[Excuse] = frozenset(), tuned: bool = True) -> Outcome:
        """Unless it may be `tuned`, the cost model chooses."""
        policy = self.policy(excuses)
        if not tuned:
            blueprint, origin = Blueprint(self._best_detours(policy)), ""
        elif self.options.schedule:
            blueprint, origin = self._given(self.options.schedule)
        else:
            blueprint, origin = self._remembered(self._choose, self.facts, policy)
        graph, facts = self.along(blueprint.detours)
        compiled = self._remembered(self._compile, facts, policy._replace(steps=blueprint.steps))
        return Outcome(graph, compiled, Blueprint(blueprint.detours, compiled.program.choices), origin)

    def example(self, blueprint: Blueprint) -> Example:
        arrays = tuple(f"{tensor.dtype} of rank {len(tensor.shape)}" for tensor in self.traced.arrays)
        return Example(blueprint, self.target.device, arrays, self.facts.ops)

    def forget_choices(self) -> None:
        """So that a new tuning record is seen."""
        for key in list(_known):
            match key:
                case ("_choose", *_, Facts(ops), _) if ops == self.facts.ops:
                    _known.pop(key, None)

    def _given(self, example: Example) -> tuple[Blueprint, str]:
        own = self.example(example.blueprint)
        if (own.device, own.arrays) != (example.device, example.arrays):
            raise FusecValueError(f"schedule= is a plan for {example}, but this call has {own}")
        if own.ops != example.ops:
            return (
                Blueprint(),
                "the given schedule is not used: these extents and strides make other steps of the chain",
            )
        return example.blueprint, "the schedule is the given plan's"

    def _remembered(self, work: Callable[[Facts, Policy], T], facts: Facts, policy: Policy) -> T:
        key = work.__name__, self.machine, self.options.precision, bool(self._taken), facts, policy
        known = _known if self._dump is no_dump else {}  # a dump wants to see every stage again
        if found := known.get(key):
            return found
        with _compiling:
            return known.get(key) or _known.remember(key, work(facts, policy))

    def _choose(self, facts: Facts, policy: Policy) -> tuple[Blueprint, str]:
        if record := nearest_record(self.subject, facts):
            return record.blueprint, f"the schedule was tuned, on {record.extents}"
        return Blueprint(self._best_detours(policy)), ""

    def _best_detours(self, policy: Policy) -> paths.Detours:
        if policy.backend == "library":  # detours are for the sake of generated kernels
            return ()
        time = self._plan(self.facts, policy).microseconds
        hopeful = worth_planning(self.graph, self._taken, time, self.facts, self.target)
        times = {each: self._plan(self.along(each)[1], policy).microseconds for each in hopeful}
        times = {(): time * _CLEARLY_BETTER, **times}
        return min(times, key=times.__getitem__)

    def _plan(self, facts: Facts, policy: Policy) -> Program:
        if (facts, policy) not in self._plans:
            self._plans[facts, policy] = make_program(facts, self.target, policy)
        return self._plans[facts, policy]

    def _compile(self, facts: Facts, policy: Policy) -> Compiled:
        """Spills are slow, and among matrix instructions they have been seen to give wrong values."""
        for attempt in count():
            compiled = compile_program(self._plan(facts, policy), self.machine, self._dump)
            is_fussy = attempt < _ATTEMPTS_WITHOUT_SPILLS and compiled.program.microseconds > _WORTH_AN_ATTEMPT_US
            spilled = {step.schedule for step in compiled.spilled if is_fussy or step.kernel.uses_matrix_units}
            if not spilled:
                break
            if spilled <= policy.spilled and not is_fussy:
                raise CompilerFault("the planner chose a schedule again that had been refused for spilling registers")
            policy = policy._replace(spilled=policy.spilled | spilled)
        return compiled


def _dump_for(traced: Graph, machine: Machine, options: Options) -> Dump:
    if not (root := os.environ.get("FUSEC_DUMP")):
        return no_dump
    name = f"{machine.target.name}-{digest(str(traced), str(traced.views), str(options))[:12]}"
    return partial(_write, Path(root, name))


def _write(folder: Path, name: str, text: Callable[[], object]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text()}\n", encoding="utf-8")
    except OSError as error:
        raise FusecValueError(f"the folder that FUSEC_DUMP names cannot be written: {error}") from None
