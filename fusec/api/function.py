"""Functions: what `fuse` and `compile` give."""

from __future__ import annotations

from dataclasses import replace
from functools import update_wrapper
from itertools import product
from typing import Any

from fusec.api.callers import Caller
from fusec.api.options import parse_options
from fusec.api.plan import Plan
from fusec.errors import FusecValueError
from fusec.frontend.source import Source
from fusec.integrations import frameworks
from fusec.integrations.torch.registry import FUNCTIONS
from fusec.runtime.arrays import Library
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.dispatch.dispatcher import NOT_GIVEN, Dispatcher
from fusec.runtime.dispatch.signatures import signature
from fusec.runtime.options import Options
from fusec.runtime.tiers.waiting import waiting
from fusec.support.forks import delaying_forks


class Function(Caller):
    """A chain that is compiled for each new kind of arguments. `fusec.fuse` and `fusec.compile` make these."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(Dispatcher(source, options, "C", frameworks.route))
        self._dispatcher.make_collective(self, "plan")
        FUNCTIONS[self._dispatcher.token] = self._dispatcher
        if hasattr(source, "function"):
            update_wrapper(self, source.function, updated=())

    def with_options(self, **options: Any) -> Function:
        """The same function under other options."""
        return type(self)(self.source, parse_options(options, self._dispatcher.options))

    def plan(self, /, *args: Any, out: Any = NOT_GIVEN, **kwargs: Any) -> Plan:
        """Compiles for these arguments, and runs nothing."""
        dispatcher, arguments, outs, library = self._examples(args, kwargs, out)
        return Plan(self._name, dispatcher, args, kwargs, arguments, outs, library)

    @delaying_forks
    def tune(
        self,
        /,
        *args: Any,
        seconds: float = 30,
        population: int = 24,
        generations: int | None = None,
        elites: int = 4,
        threads: int | None = None,
        progress: bool = True,
        out: Any = NOT_GIVEN,
        **kwargs: Any,
    ) -> Plan:
        """Searches for the fastest Plan for these arguments. Later calls and processes use it, on nearby extents too.

        Each generation breeds `population` plans from the `elites` that are fastest so far, compiles them on `threads`
        threads, and checks and times them. The search ends after `seconds` or `generations`, or at an interrupt.
        Nothing is written to `out`. The regions of a large or sliced chain take turns, and share the seconds.
        """
        from fusec.driver import tuning  # most programs never need these
        from fusec.runtime.execute.given_plans import given_plan, own_programs
        from fusec.runtime.execute.region_trials import benches_of
        from fusec.runtime.execute.trials import Trials

        settings = tuning.Settings(seconds, population, generations, elites, threads, progress)
        dispatcher, arguments, outs, library = self._examples(args, kwargs, out)
        options = dispatcher.options
        if options.comm:
            raise FusecValueError("a chain with comm= cannot be tuned: tune it without, on one rank")
        with waiting():
            launcher = dispatcher.find(arguments, outs, library).launchers[0]
        if not own_programs(launcher.routine):
            raise FusecValueError(f"{self._name or 'the function'} computes no array, so there is nothing to tune")
        described = list(map(describe, arguments))
        traced, order = dispatcher.trace(described, outs), dispatcher.order_for(described)
        placed = launcher.argument_map.arguments[: len(described)]  # the candidates stream what the call streams
        described = placed if launcher.argument_map.is_streamed else described
        trials = Trials(traced, arguments, described, lambda each: signature(each)[1], library, options, order)
        programs, report = tuning.tune([(trials, 1)] if launcher.routine.artifact else benches_of(trials), settings)
        for call, program in product(list(dispatcher.calls.values()), programs):
            call.expire(program.ops)  # the record also serves other functions and nearby extents
        given = given_plan(launcher, programs)
        tuned = dispatcher.derived(dispatcher.source, replace(options, schedule=given))
        return Plan(self._name, tuned, args, kwargs, arguments, outs, library, report)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(self.source, "function")
        return self._method_of(instance) if is_method else self

    @delaying_forks
    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles the Function by its name if it has one, as Python's functions are. Compiled code is left behind."""
        from fusec.frontend.tracing import holder_of_name  # slow to import

        if holder_of_name(self) is self:
            return self.__qualname__  # type: ignore[attr-defined]
        return type(self), (self.source, self._dispatcher.options)

    def __repr__(self) -> str:
        return f"<fusec.Function {self._name}".rstrip() + ">"

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", "")

    def _examples(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any
    ) -> tuple[Dispatcher, list[Any], Any, Library]:
        """The dispatcher and the settled arguments of a call that is only planned."""
        out = self._dispatcher.destination(args, kwargs, out)
        dispatcher = frameworks.planner(self._dispatcher, args, kwargs) if out is None else self._dispatcher
        return dispatcher, *dispatcher.settle(frameworks.untracked(dispatcher.arguments(args, kwargs)), out)
