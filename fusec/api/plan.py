"""Plans: Functions that are compiled for one exact kind of arrays."""

from __future__ import annotations

from functools import cached_property
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from fusec.api.callers import Caller
from fusec.errors import FusecTypeError, FusecValueError
from fusec.runtime.arrays import NUMPY, Library, Strided
from fusec.runtime.arrays.base import Run
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.dispatch.dispatcher import NOT_GIVEN, Dispatcher
from fusec.runtime.tiers.waiting import waiting
from fusec.support.caches import BoundedCache, digest
from fusec.support.forks import delaying_forks
from fusec.support.wording import counted

if TYPE_CHECKING:
    from fusec.driver.requests import GivenPlan
    from fusec.driver.tuning import Tuning
    from fusec.ir.target import Target
    from fusec.runtime.dispatch.calls import Call


class GeneratedKernel(NamedTuple):
    source: str
    """The source is CUDA C++ or LLVM IR."""


class Plan(Caller):
    """A Function compiled for one exact kind of arrays. `Function.plan` makes these."""

    @delaying_forks
    def __init__(
        self,
        name: str,
        function: Dispatcher,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        arguments: list[Any],
        outs: int | None,
        library: Library,
        tuning: Tuning | None = None,
    ) -> None:
        """`args` and `kwargs` are the user's. `arguments`, `outs` and `library` are what they settled to."""
        from fusec.passes.plan.library_routes import Routed  # slow to import
        from fusec.runtime.execute.launches import leaves_of

        super().__init__(_FixedDispatcher(function, _array_descriptions(arguments, outs)))
        self._dispatcher.make_collective(self, "run_slices")
        call = self._dispatcher.find(arguments, outs, library)
        self._name, self._launchers = name, call.launchers
        self._bound, self._outs = call, outs or 0
        is_plain = library is NUMPY and all(map(is_, args, arguments))
        self._fixed = arguments[len(args) : len(arguments) - self._outs] if is_plain else None
        """The keywords and captured values, which a call from Numba does not pass."""
        self._watch = self.source.watch(args, kwargs) if is_plain and hasattr(self.source, "watch") else None

        leaves = [leaf for launcher in call.launchers for leaf in leaves_of(launcher.routine)]
        artifacts = [launches.artifact for launches, _ in leaves]
        steps = [step for each in artifacts for step in each.program.steps]
        self.kernels = tuple(GeneratedKernel(source) for each in artifacts for source in each.sources)
        self.library_calls = tuple(f"{step.library}: {step.product}" for step in steps if isinstance(step, Routed))
        self.tuning = tuning
        self.slices: int = call.slices
        self.workspace_bytes: int = call.workspace_bytes
        self.flops: int = sum(launches.flops * times for launches, times in leaves)

    def run_slices(self, slices: range, /, *args: Any, out: Any = NOT_GIVEN, **kwargs: Any) -> Any:
        """Runs only these slices. Sums over sliced indices get only their terms, and what others would write is 0.

        So for an einsum, the results of ranges that cover `range(plan.slices)` add up to the whole.
        """
        from fusec.runtime.execute.routines import WANTED  # slow to import

        dispatcher = self._dispatcher
        if not isinstance(slices, range):
            raise FusecTypeError(f"the slices must be a range, not {type(slices).__name__}")
        if slices and not 0 <= min(slices[0], slices[-1]) <= max(slices[0], slices[-1]) < self.slices:
            raise FusecValueError(f"this plan has the slices range({self.slices}), which do not include {slices}")
        if (ranks := dispatcher.options.comm) and not ranks.agree("run slices", digest(str(slices))):
            raise FusecValueError("all ranks must ask for the same range of slices, which they then share")
        if dispatcher.options.sharded is not None:
            raise FusecValueError("each rank slices its shard in its own way, so a sharded plan runs only as a whole")
        if self.slices == 1 and not slices:
            raise FusecValueError("this plan is not sliced, so its only range is range(1): ask for min_slices")
        out = dispatcher.destination(args, kwargs, out)
        token = WANTED.set(slices)
        try:
            return dispatcher.run_settled(self.source.arguments(args, kwargs), out, self._partial)
        finally:
            WANTED.reset(token)

    def _partial(self, call: Call) -> Run:
        """The function that runs only the wanted slices of the call."""
        if call.traced.writes and self.slices > 1:
            raise call.traced.writes[0].target.refusal("this plan writes to {}, so it runs only as a whole")
        if call.slices != self.slices:
            raise FusecValueError(
                f"with these scalars the chain has {call.slices} slices, not {self.slices}: make the plan with them"
            )
        return call.partial.run if self.slices > 1 else call.run

    @property
    def _given(self) -> GivenPlan:
        """What the option `schedule` takes from this plan."""
        from fusec.runtime.execute.given_plans import given_plan  # slow to import

        return given_plan(self._launchers[0])

    @cached_property
    @delaying_forks
    def _numba_type_(self) -> Any:
        """Numba asks for this when compiled code names the plan."""
        from fusec.integrations.numba import calls as numba_calls
        from fusec.integrations.numba.captures import Captures

        pinned = self._dispatcher.pinned
        if self._dispatcher.options.comm or (self._dispatcher.options.progress and self.slices > 1):
            return numba_calls.refusal("it has comm=, or shows a bar for its slices")
        if self._fixed is None or self._target.device != "cpu":
            return numba_calls.refusal("its positional arguments must be NumPy arrays and numbers, on the CPU")
        if any(each.seal for each in self._launchers[0].argument_map.inputs.values()):
            return numba_calls.refusal("it was made for an array from fusec.index or fusec.constant: use a plain one")
        passed = self._launchers[0].argument_map.given_count - self._outs - len(self._fixed)
        if any(each.position >= passed for each in self._bound.traced.writes):
            return numba_calls.refusal("it writes to a keyword or a captured array, so pass that array by position")
        launcher, *others = self._bound.generated().launchers if self.library_calls else self._launchers
        if others:
            return numba_calls.refusal("it reads what it overwrites, and so goes through a copy: return that result")
        captures = Captures(self._watch, launcher, self._fixed, self._outs, pinned)
        return numba_calls.function_type(launcher, captures, self._outs, pinned)

    @property
    def _target(self) -> Target:
        return self._launchers[0].argument_map.site.target

    def explain(self) -> str:
        """A summary with the costliest steps, and then the path, the loop nests, what fused and why the rest did not.

        It is all in the names, index letters and lines of the user's own code.
        """
        from fusec.explaining import Totals, explanation  # most programs never need it

        first = self._launchers[0]
        origin = self.tuning or (first.artifact.origin if first.routine.artifact else "")
        headline = f"{self._name}: {self._headline()}" if self._name else self._headline()
        return explanation(self._launchers, Totals(headline, self.flops, self.workspace_bytes, str(origin)))

    def __reduce__(self) -> NoReturn:
        raise FusecTypeError(
            "a Plan belongs to its process, and cannot be pickled: send function.with_options(schedule=plan) instead"
        )

    def __repr__(self) -> str:
        return f"<fusec.Plan {self._headline()}, {self.flops:,} flops, {self.workspace_bytes:,} bytes of workspace>"

    def _repr_html_(self) -> str:
        from fusec.api.notebook import plan_as_html  # most programs never need it

        return plan_as_html(self.explain(), [kernel.source for kernel in self.kernels])

    def _headline(self) -> str:
        kernels = counted(len(self.kernels), "kernel")
        kernels += f" and {counted(len(self.library_calls), 'library call')}" if self.library_calls else ""
        slices = f" in {self.slices:,} slices" if self.slices > 1 else ""
        return f"{kernels} for {self._target.name}{slices}"


class _FixedDispatcher(Dispatcher):
    """Takes only the arrays that a Plan was made for, and keeps their bound calls for as long as the Plan lives."""

    def __init__(self, function: Dispatcher, arrays: dict[str, str]) -> None:
        super().__init__(function.source, function.options, function.order, function.route)
        self._function, self._arrays = function, arrays
        self.calls, self.shortcuts = BoundedCache(16), BoundedCache(4)

    def bind(self, arguments: list[Any], outs: int | None, library: Library) -> Call:
        """Scalars and captured objects are free to change, even where that takes other kernels."""
        given, advice = _array_descriptions(arguments, outs), "call the function, or make another plan"
        if given.keys() != self._arrays.keys():
            raise FusecValueError(f"this plan takes {', '.join(self._arrays)}, not {', '.join(given)}: {advice}")
        for name, expected in self._arrays.items():
            if given[name] != expected:
                raise FusecValueError(f"this plan was made for {name} being {expected}, not {given[name]}: {advice}")
        with waiting():
            call = self._function.find(arguments, outs, library).frozen()  # a Plan runs what it explains
        self.pinned, self.stops_gradients = self._function.pinned, self._function.stops_gradients
        return call


def _array_descriptions(arguments: list[Any], outs: int | None) -> dict[str, str]:
    """Each array's name in messages, with all that a Plan requires of it, in words."""
    names = [f"argument {n}" for n in range(len(arguments) - (outs or 0))] + [f"out {n}" for n in range(outs or 0)]
    return {name: str(each) for name, each in zip(names, map(describe, arguments)) if isinstance(each, Strided)}
