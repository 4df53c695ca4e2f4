"""Functions and Plans: what users call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial, update_wrapper
from importlib import import_module
from itertools import count
from operator import is_
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.source import ArrayType, Source, Traced
from fusec.ir.expr import Expr, transform
from fusec.ir.graph import Op, Read, Tensor
from fusec.ir.target import Target
from fusec.passes.planning.routes import Routed
from fusec.runtime.arguments import describe, download, settle, signature
from fusec.runtime.caches import BoundedCache, digest
from fusec.runtime.calls import CallInto, FreshCall, Shortcut
from fusec.runtime.libraries import NUMPY, Library, Strided
from fusec.runtime.options import Example, Options
from fusec.runtime.overlap import require_distinct_elements

if TYPE_CHECKING:
    from fusec.frontend.tracing import Pullback
    from fusec.runtime.tuning import Tuning

Call = FreshCall | CallInto
_serial_numbers = count()
_SEVERAL = tuple, list
_TRACING = "fusec.frontend.tracing"


class Caller:
    """Finds the Call for its arguments in `_calls`, or else asks `_bind`."""

    # One for all, so that the bound holds however many Functions there are.
    _calls: BoundedCache[tuple[Any, ...], Call] = BoundedCache(8192)
    # For the call that was last repeated: by token, with the number of outs if there are any.
    _shortcuts: BoundedCache[object, Shortcut] = BoundedCache(1024)
    _COLLECTIVE: tuple[str, ...] = "_call", "_run"

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self._options = source, options
        self._token = str(next(_serial_numbers))  # stands for `self` in keys, without keeping it alive
        self._pinned: tuple[int, ...] = ()
        if ranks := options.comm:
            for method in self._COLLECTIVE:
                setattr(self, method, ranks.together(getattr(self, method), options.device))

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if is_torch_compiling():
            from fusec.runtime import dynamo

            return dynamo.call(self, args, kwargs, out)
        return self._call(args, kwargs, out)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        if out is None:
            shortcut = not kwargs and self._shortcuts.get(self._token)
            if shortcut and (result := shortcut(args, ())) is not None:
                return result
            arguments = given = self.source.arguments(args, kwargs)
            key, values = signature(arguments, self._pinned, self._token)
            if call := self._calls.get(key):
                if not (kwargs or self._pinned) and (probes := self.source.steadiness(args)) is not None:
                    shortcut = call.shortcut(arguments, len(args), probes, self._token, self._calls)
                    self._shortcuts.remember(self._token, shortcut)
                return call.run(values, ())
        else:
            arguments, outs = self.source.arguments(args, kwargs), out if isinstance(out, _SEVERAL) else (out,)
            given, owner = (*arguments, *outs), (self._token, len(outs))
            if (shortcut := self._shortcuts.get(owner)) and shortcut(given, outs) is not None:
                return out
            key, values = signature(given, self._pinned, self._token, len(outs))
            if call := self._calls.get(key):
                if not self._pinned:
                    self._shortcuts.remember(owner, call.shortcut(given, len(given), (), self._token, self._calls))
                call.run(values, outs)
                return out
        if _are_traced(given):
            return _tracing().inline(self.source, args, kwargs, out)
        if _require_gradients(given):
            if out is not None:
                raise FusecValueError(
                    "out= cannot be used with tensors that require gradients: use the result that is returned, "
                    "or call under torch.no_grad()"
                )
            return _autograd().Node.apply(self, *arguments)
        return self._run_settled(arguments, out)

    @cached_property
    def _backwards(self) -> BoundedCache[tuple[Any, ...], Function]:
        """The gradients that autograd has asked for."""
        return BoundedCache(64)

    def _run(self, arguments: Sequence[Any]) -> Any:
        key, values = signature(arguments, self._pinned, self._token)
        call = self._calls.get(key)
        return call.run(values, ()) if call else self._run_settled(arguments, None)

    def _run_settled(self, arguments: Sequence[Any], out: Any, slices: range | None = None) -> Any:
        settled, written, library = self._settle(arguments, out)
        call, outs = self._find(settled, written, library), settled[len(arguments) :]
        call = call if slices is None else call.restricted(slices)
        uploaded = [(host, describe(host), each) for host, each in zip(_as_sequence(out), outs) if each is not host]
        for host, described, _ in uploaded:
            described.library.claim(host)
            require_distinct_elements(described)
        result = call.run(signature(settled)[1], outs)
        for _, described, each in uploaded:
            download(each, library, described)
        return result if out is None else out

    def _settle(self, arguments: Sequence[Any], out: Any) -> tuple[list[Any], int | None, Library]:
        settled, library = settle(arguments, _as_sequence(out), self._options.device)
        return settled, None if out is None else len(settled) - len(arguments), library

    def _examples(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> tuple[list[Any], Any, Library]:
        arguments = self.source.arguments(args, kwargs)
        return self._settle([each.detach() if _require_gradients([each]) else each for each in arguments], out)

    def _find(self, arguments: list[Any], outs: int | None, library: Library) -> Call:
        """The last `outs` of the arguments are the arrays of `out`."""
        call = self._calls.get(self._key(arguments, outs))
        if (ranks := self._options.comm) and not ranks.agree(call.token if call else ""):
            call = None  # ranks can only bind together
        return call or self._bind(arguments, outs, library)

    def _key(self, arguments: list[Any], outs: int | None) -> tuple[Any, ...]:
        """That of a collective call is one that the quick ways miss."""
        key = signature(arguments, self._pinned, self._token, outs)[0]
        return (self._options.comm, *key) if self._options.comm else key

    def _bind(self, arguments: list[Any], outs: int | None, library: Library) -> Call:
        raise NotImplementedError


class Function(Caller):
    """A chain that is compiled for each new kind of arguments. `fusec.fuse` and `fusec.compile` make these."""

    _by_token: ClassVar[WeakValueDictionary[str, Function]] = WeakValueDictionary()
    _COLLECTIVE = *Caller._COLLECTIVE, "plan"

    def __init__(self, source: Source, options: Options, order: str = "C") -> None:
        super().__init__(source, options)
        self._order = order
        self._by_token[self._token] = self
        if hasattr(source, "function"):
            update_wrapper(self, source.function, updated=())

    def with_options(self, **options: Any) -> Function:
        """The same function under other options."""
        return Function(self.source, self._options.updated(options), self._order)

    def plan(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Plan:
        """Compiles for these arguments, and runs nothing."""
        return Plan(self, args, *self._examples(args, kwargs, out))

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
        out: Any = None,
        **kwargs: Any,
    ) -> Plan:
        """The fastest Plan found for these arguments. Later calls and processes use it, on nearby extents too.

        Each generation breeds `population` plans from the `elites` that are fastest so far, compiles them on `threads`
        threads, and checks and times them. The search ends after `seconds` or `generations`, or at an interrupt.
        Nothing is written to `out`.
        """
        from fusec.runtime import tuning  # most programs never need it

        settings = tuning.Settings(seconds, population, generations, elites, threads, progress)
        arguments, outs, library = self._examples(args, kwargs, out)
        if self._options.comm or not self._find(arguments, outs, library).stages[0].is_one_program:
            raise FusecValueError(
                "a sliced chain, a large network or one with comm= cannot be tuned: tune one slice or step"
            )
        described = list(map(describe, arguments))
        order = _result_order(self._order, described)
        bench = tuning.Bench(self._trace(described, outs), arguments, library, self._options, order)
        blueprint, report = tuning.tune(bench, settings)
        self._calls.clear()
        self._shortcuts.clear()
        tuned = self.with_options(schedule=bench.wiring.compilation.example(blueprint))
        return Plan(tuned, args, arguments, outs, library, report)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_method = instance is not None and hasattr(self.source, "function")
        return MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it has one, as a function is. Nothing that has been compiled goes along."""
        if _tracing().holder_of_name(self) is self:
            return self.__qualname__  # type: ignore[attr-defined]
        return Function, (self.source, self._options, self._order)

    def __repr__(self) -> str:
        return f"<fusec.Function {getattr(self, '__name__', '')}".rstrip() + ">"

    def _trace(self, described: list[Any], outs: int | None) -> Traced:
        types = [ArrayType(each.dtype, each.shape) if isinstance(each, Strided) else each for each in described]
        given = len(types) - (outs or 0)
        traced = self.source.trace(types[:given], None if outs is None else types[given:])
        return traced if self._options.comm else _without_twins(traced, described)  # other ranks may have none

    def _bind(self, arguments: list[Any], outs: int | None, library: Library) -> Call:
        described = list(map(describe, arguments))
        traced = self._trace(described, outs)
        call: Call
        if outs is None:
            call = FreshCall(traced, described, library, self._options, _result_order(self._order, described))
        else:
            call = CallInto(traced, described, library, self._options, outs)
        self._pinned = tuple({*self._pinned, *traced.pinned})
        return self._calls.remember(self._key(arguments, outs), call)


class GeneratedKernel(NamedTuple):
    source: str
    """CUDA C++ or LLVM IR."""


class Plan(Caller):
    """A Function compiled for one exact kind of arrays. `Function.plan` makes these."""

    _COLLECTIVE = *Caller._COLLECTIVE, "run_slices"

    def __init__(
        self,
        function: Function,
        args: tuple[Any, ...],
        arguments: list[Any],
        outs: int | None,
        library: Library,
        tuning: Tuning | None = None,
    ) -> None:
        super().__init__(function.source, function._options)
        call = function._find(arguments, outs, library)
        self._function, self._pinned, self._calls = function, function._pinned, BoundedCache(16)
        self._shortcuts = BoundedCache(4)
        self._calls.remember(self._key(arguments, outs), call)
        self._stages, self._arrays = call.stages, _spelled_arrays(arguments, outs)
        self._bound, self._outs = call, outs or 0
        is_plain = library is NUMPY and all(map(is_, args, arguments))
        self._fixed = arguments[len(args) : len(arguments) - self._outs] if is_plain else None
        """The keywords and captured values, which a call from Numba does not pass."""

        leaves = [leaf for stage in call.stages for leaf in stage.routine.leaves()]
        compiled = [launches.outcome.compiled for launches, _ in leaves]
        steps = [step for each in compiled for step in each.program.steps]
        self.kernels = tuple(GeneratedKernel(source) for each in compiled for source in each.sources)
        self.library_calls = tuple(f"{step.library}: {step.product}" for step in steps if isinstance(step, Routed))
        self.tuning = tuning
        self.slices: int = call.stages[0].routine.slices
        self.workspace_bytes: int = call.workspace_bytes
        self.flops: int = sum(launches.flops * times for launches, times in leaves)

    def run_slices(self, slices: range, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """A call in which the sums over sliced indices have only these slices' terms, and what others would write is 0.

        So for an einsum, the results of ranges that cover `range(plan.slices)` add up to the whole.
        """
        if not isinstance(slices, range):
            raise FusecTypeError(f"the slices must be a range, not {type(slices).__name__}")
        if slices and not 0 <= min(slices[0], slices[-1]) <= max(slices[0], slices[-1]) < self.slices:
            raise FusecValueError(f"this plan has the slices range({self.slices}), which do not include {slices}")
        if (ranks := self._options.comm) and not ranks.agree(digest(str(slices))):
            raise FusecValueError("all ranks must ask for the same range of slices, which they then share")
        if self._options.sharded is not None:
            raise FusecValueError("each rank slices its shard in its own way, so a sharded plan runs only as a whole")
        if self.slices == 1 and not slices:
            raise FusecValueError("this plan is not sliced, so its only range is range(1): ask for min_slices")
        return self._run_settled(self.source.arguments(args, kwargs), out, slices if self.slices > 1 else None)

    @property
    def _example(self) -> Example:
        blueprint = self._stages[0].outcome.blueprint
        return self._stages[0].wiring.compilation.example(blueprint)

    @cached_property
    def _numba_type_(self) -> Any:
        """Numba asks for this when compiled code names the plan."""
        from fusec.runtime import numba_calls

        if self._options.comm or not self._stages[0].is_one_program:
            return numba_calls.refusal("it is sliced, or is a large network, or has comm=")
        if self._fixed is None or self._target.device != "cpu":
            return numba_calls.refusal("its positional arguments must be NumPy arrays and numbers, on the CPU")
        launches, *others = self._bound.generated().stages
        if others:
            return numba_calls.refusal("it goes through a copy of out, so make it without out")
        return numba_calls.function_type(launches, self._fixed, self._outs, self._pinned, self._bound.returns_tuple)

    @property
    def _target(self) -> Target:
        return self._stages[0].wiring.site.machine.target

    def explain(self) -> str:
        """The path, the loop nests, what fused, and why the rest did not."""
        programs, first = [stage.routine.explain() for stage in self._stages], self._stages[0]
        head = "\n".join(
            map(str, filter(None, [self._summary(), self.tuning or (first.is_one_program and first.outcome.origin)]))
        )
        return "\n\n".join([head, "\n\nand then, to copy the results into out:\n\n".join(programs)])

    def __reduce__(self) -> NoReturn:
        raise FusecTypeError(
            "a Plan belongs to its process, and cannot be pickled: send function.with_options(schedule=plan) instead"
        )

    def __repr__(self) -> str:
        return f"<fusec.Plan {self._summary()}>"

    def _repr_html_(self) -> str:
        from fusec.runtime.notebook import plan_as_html  # most programs never need it

        return plan_as_html(self)

    def _summary(self) -> str:
        kernels = _counted(len(self.kernels), "kernel")
        kernels += f" and {_counted(len(self.library_calls), 'library call')}" if self.library_calls else ""
        slices = f" in {self.slices:,} slices" * (self.slices > 1)
        costs = f"{self.flops:,} flops, {self.workspace_bytes:,} bytes of workspace"
        return f"{kernels} for {self._target.name}{slices}, {costs}"

    def _bind(self, arguments: list[Any], outs: int | None, library: Library) -> Call:
        """Scalars and captured objects are free to change, even where that takes other kernels."""
        given, advice = _spelled_arrays(arguments, outs), "call the function, or make another plan"
        if given.keys() != self._arrays.keys():
            raise FusecValueError(f"this plan takes {', '.join(self._arrays)}, not {', '.join(given)}: {advice}")
        for name, expected in self._arrays.items():
            if given[name] != expected:
                raise FusecValueError(f"this plan was made for {name} being {expected}, not {given[name]}: {advice}")
        call = self._function._find(arguments, outs, library)
        self._pinned = self._function._pinned
        return self._calls.remember(self._key(arguments, outs), call)


def pullback_of(function: Callable[..., Any], pullback: Pullback) -> Function:
    """Under the function's own options, but for those that fit only its own steps."""
    options = getattr(function, "_options", Options())
    match options.optimize:
        case str() | (str(), int() | float()):
            options = replace(options, schedule=None)
        case _:
            options = replace(options, schedule=None, optimize=None)
    gradients = partial(pullback, function)
    gradients.__name__ = f"vjp({getattr(function, '__name__', '')})"  # type: ignore[attr-defined]
    return Function(_tracing().TracedFunction(gradients), options)


def is_torch_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def _require_gradients(values: Sequence[Any]) -> bool:
    if not (torch := sys.modules.get("torch")) or not torch.is_grad_enabled():
        return False
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in values)


def _are_traced(values: Sequence[Any]) -> bool:
    return _TRACING in sys.modules and any(isinstance(each, _tracing().TracedArray) for each in values)


@cache
def _tracing() -> Any:
    """An einsum has no need of it."""
    return import_module(_TRACING)


@cache
def _autograd() -> Any:
    return import_module("fusec.runtime.autograd")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _without_twins(traced: Traced, arguments: Sequence[Any]) -> Traced:
    """Inputs that are the very same array are all read as the first of them."""
    firsts: dict[Strided, Tensor] = {}
    inputs = [(each, arguments[position]) for each, position in zip(traced.graph.inputs, traced.feeds)]
    twins = {
        each: firsts.setdefault(array, each)
        for each, array in inputs
        if isinstance(each, Tensor) and isinstance(array, Strided)
    }
    if len(firsts) == len(twins):
        return traced
    return replace(traced, graph=replace(traced.graph, ops=_redirected(traced.graph.ops, (*twins.items(),))))


@lru_cache(maxsize=256)
def _redirected(ops: tuple[Op, ...], pairs: tuple[tuple[Tensor, Tensor], ...]) -> tuple[Op, ...]:
    twins = dict(pairs)

    def rule(node: Expr) -> Expr:
        return replace(node, tensor=twins.get(node.tensor, node.tensor)) if isinstance(node, Read) else node

    return tuple(replace(op, body=transform(op.body, rule)) for op in ops)


def _spelled_arrays(arguments: list[Any], outs: int | None) -> dict[str, str]:
    names = [f"argument {n}" for n in range(len(arguments) - (outs or 0))] + [f"out {n}" for n in range(outs or 0)]
    return {name: str(each) for name, each in zip(names, map(describe, arguments)) if isinstance(each, Strided)}


def _as_sequence(out: Any) -> Sequence[Any]:
    return out if isinstance(out, _SEVERAL) else () if out is None else (out,)


def _result_order(order: str, arguments: Sequence[Any]) -> str:
    """A and K follow the operands, if all of them are in Fortran's order."""
    if order in "CF":
        return order
    flags = [each.as_numpy().flags for each in arguments if isinstance(each, Strided)]
    is_fortran = all(each.f_contiguous for each in flags)
    return "F" if is_fortran and (order == "A" or not all(each.c_contiguous for each in flags)) else "C"
