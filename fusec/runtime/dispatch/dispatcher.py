"""Takes a call's arguments to the bound call that runs them, and binds one if there is none.

There are three ways, from the quickest to the slowest: a shortcut of the call that was last repeated, a look-up by
the arguments' signature, and `run_settled`, which first converts, borrows or uploads the arguments.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import count
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fusec.errors import FusecValueError
from fusec.frontend.modes import tensors_on
from fusec.frontend.source import OVERLAPS, SHARDS, ArrayType, Overlap, Source, Traced
from fusec.runtime.arrays import Library, PyTorch, Strided
from fusec.runtime.arrays.base import Run
from fusec.runtime.dispatch.aliases import without_twins
from fusec.runtime.dispatch.arguments import describe, settle
from fusec.runtime.dispatch.shortcuts import NOTHING, Shortcut
from fusec.runtime.dispatch.signatures import signature
from fusec.runtime.dispatch.stores import claim_replaced, into_outs
from fusec.runtime.options import Options
from fusec.support.caches import BoundedCache
from fusec.support.forks import delaying_forks

if TYPE_CHECKING:
    from fusec.runtime.dispatch.calls import Call

Route = Callable[["Dispatcher", Sequence[Any], Any, tuple[Any, ...], Mapping[str, Any]], Any]
"""Runs a call that matched no bound call. A framework can take it over here.

It gets the flat arguments, the `out`, and the user's own arguments and keywords."""

NOT_GIVEN: Any = object()
"""The default of the keyword `out`. None will not do, because a function's own `out` may have another default."""

_SEVERAL = tuple, list
# To make a shortcut takes as long as a few dozen look-ups.
_WORTH_A_SHORTCUT = 12
_serial_numbers = count()


class Dispatcher:
    """Calls one chain under one set of options. The results are fresh arrays in `order`, or the arrays of `out`."""

    # All dispatchers share these two, so the bounds hold however many there are. Each key has a dispatcher's token.
    calls: BoundedCache[tuple[Any, ...], Call] = BoundedCache(8192)
    shortcuts: BoundedCache[object, Shortcut] = BoundedCache(1024)

    def __init__(self, source: Source, options: Options, order: str, route: Route) -> None:
        self.source, self.options, self.order, self.route = source, options, order, route
        self.token = str(next(_serial_numbers))
        """Stands for the dispatcher in keys, without keeping it alive."""
        self.pinned: tuple[int, ...] = ()
        """The positions of the scalars whose values have shaped a trace, and so are part of the signature."""
        self.arguments = self._sharded_arguments if options.shards else source.arguments
        self.stops_gradients = False
        """Whether any of its traces has a value that passes no gradient on."""
        self._may_own_out = getattr(source, "takes_out", False) is not False
        self._retrace = partial(_trace_overlapping, weakref.ref(self))  # calls outlive their dispatcher
        self.make_collective(self, "call", "run")

    def derived(self, source: Source, options: Options, order: str = "C") -> Dispatcher:
        """A dispatcher for a related chain, such as this one's gradients, whose calls take the same route."""
        return Dispatcher(source, options, order, self.route)

    def make_collective(self, owner: object, *methods: str) -> None:
        """Under `comm`, wraps the owner's methods so that an error on one rank is raised on all of them."""
        if ranks := self.options.comm:
            for name in methods:
                setattr(owner, name, ranks.together(getattr(owner, name), self.options.device))

    @cached_property
    def related(self) -> BoundedCache[Any, Any]:
        """What a framework keeps for as long as this lives, such as the dispatchers for its gradients."""
        return BoundedCache(256)

    def __call__(self, /, *args: Any, out: Any = NOT_GIVEN, **kwargs: Any) -> Any:
        return self.call(args, kwargs, self.destination(args, kwargs, out))

    def destination(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """The arrays that take the results, or None. An `out` that is the function's own is added to `kwargs`."""
        if out is NOT_GIVEN:
            return None
        if not (self._may_own_out and self.source.owns_out(args, kwargs)):  # type: ignore[attr-defined]
            return out
        kwargs["out"] = out
        return None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """Runs the user's call, in which `out` is what `destination` gave. Each line here adds to a warm call."""
        if out is None:
            shortcut = not kwargs and self.shortcuts.get(self.token)
            if shortcut and (result := shortcut(args)) is not None:
                return None if result is NOTHING else result
            arguments = given = self.arguments(args, kwargs)
            if (shortcut := self.shortcuts.get((self.token, None))) and (result := shortcut(arguments)) is not None:
                return None if result is NOTHING else result
            key, values = signature(arguments, self.pinned, self.token)
            if call := self.calls.get(key):
                call.uses += 1
                if call.uses >= _WORTH_A_SHORTCUT and not self.pinned:
                    self._shorten(call, None if kwargs else args, arguments)
                if (result := call.run(values, arguments)) is not None:
                    return None if result is NOTHING else result
        else:
            arguments, outs = self.arguments(args, kwargs), out if isinstance(out, _SEVERAL) else (out,)
            given, owner = (*arguments, *outs), (self.token, len(outs))
            if (shortcut := self.shortcuts.get(owner)) and shortcut(given) is not None:
                return out
            key, values = signature(given, self.pinned, self.token, len(outs))
            if call := self.calls.get(key):
                call.uses += 1
                if call.uses >= _WORTH_A_SHORTCUT and not self.pinned:
                    self.shortcuts.remember(owner, call.shortcut(given, len(given), (), self.token, self.calls))
                if call.run(values, given) is not None:
                    return out
        if _are_traced(given):
            return self._inline(args, kwargs, out)
        return self.route(self, arguments, out, args, kwargs)

    def _shorten(self, call: Call, args: tuple[Any, ...] | None, arguments: Sequence[Any]) -> None:
        """Makes a shortcut that takes the user's own `args` if it can, or one for flat arguments and a way to it."""
        if args is not None and (probes := self.source.steadiness(args)) is not None:
            self.shortcuts.remember(self.token, call.shortcut(arguments, len(args), probes, self.token, self.calls))
            return
        shortcut = call.shortcut(arguments, len(arguments), (), self.token, self.calls)
        self.shortcuts.remember((self.token, None), shortcut)
        if args is not None and hasattr(self.source, "quick_arguments") and (read := self.source.quick_arguments()):
            self.shortcuts.remember(self.token, lambda given: (flat := read(given)) and shortcut(flat))

    def _sharded_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """A source may trace to find its arguments."""
        with self._shards_set():
            return self.source.arguments(args, kwargs)

    @contextmanager
    def _shards_set(self) -> Iterator[None]:
        token = SHARDS.set(self.options.shards)
        try:
            yield
        finally:
            SHARDS.reset(token)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
        """Adds the chain to the trace of the fused function that is calling it."""
        if self.options.shards not in (None, SHARDS.get()):
            raise FusecValueError("a sharded call inside a fused function needs the same comm and sharded on that")
        return _tracing().inline(self.source, args, kwargs, out)

    def run(self, arguments: Sequence[Any]) -> tuple[Any, Call | None]:
        """Runs a call on flat arguments without taking the route, as the framework that has taken it over must.

        It also gives the first call of the signature, unless the arguments had to be converted.
        """
        key, values = signature(arguments, self.pinned, self.token)
        call = self.calls.get(key)
        result = call and call.run(values, arguments)
        if result is None:
            return self.run_settled(arguments, None), self.calls.get(self.key([*arguments], None))
        return None if result is NOTHING else result, call

    def run_settled(self, arguments: Sequence[Any], out: Any, runner: Callable[[Call], Run] = attrgetter("run")) -> Any:
        """Runs a call whose arguments may first have to be converted, borrowed or uploaded."""
        settled, out_count, library = self.settle(arguments, out)
        call, given = self.find(settled, out_count, library), [*arguments, *as_sequence(out)]
        uploads = claim_replaced(call.traced, given, settled) if call.traced.stores else ()
        result = runner(call)(signature(settled)[1], given)
        for each in uploads:
            each.copy_back()
        return out if result is NOTHING else result

    def settle(self, arguments: Sequence[Any], out: Any) -> tuple[list[Any], int | None, Library]:
        """The arguments followed by the outs, all on one device; how many are outs; and the library of the results."""
        settled, library = settle(arguments, as_sequence(out), self.options.device)
        return settled, None if out is None else len(settled) - len(arguments), library

    def find(self, arguments: list[Any], outs: int | None, library: Library) -> Call:
        """The bound call for settled arguments, of which the last `outs` are the arrays of `out`."""
        pinned, key = self.pinned, self.key(arguments, outs)
        first = self.calls.get(key)
        call = first and first.fitting(arguments)
        if (ranks := self.options.comm) and not ranks.agree("find", call.token if call else ""):
            call = None  # ranks can only bind together
        if call is None:
            call = self.bind(arguments, outs, library)
            key = self.key(arguments, outs) if pinned or self.pinned else key  # binding may have pinned more scalars
            self.calls.remember(key, call.joined(self.calls.get(key), arguments))
        return call

    def key(self, arguments: list[Any], outs: int | None) -> tuple[Any, ...]:
        """The key in `calls`. Under `comm` it differs from the signature, so that every call reaches `find`'s vote."""
        key = signature(arguments, self.pinned, self.token, outs)[0]
        return (self.options.comm, *key) if self.options.comm else key

    @delaying_forks
    def bind(self, arguments: list[Any], outs: int | None, library: Library) -> Call:
        """Traces the chain for these arguments, and makes a call of it."""
        from fusec.runtime.dispatch.calls import Call  # they bring both tiers, which are slow to import
        from fusec.runtime.execute.forms import Form

        described = list(map(describe, arguments))
        traced = self.trace(described, outs)
        order = self.order_for(described) if outs is None else "C"
        call = Call(Form(traced, described, library, self.options, order, {}, outs), self._retrace)
        self.pinned = tuple({*self.pinned, *traced.pinned})
        self.stops_gradients |= bool(traced.detached)
        return call

    def trace(self, described: Sequence[Any], outs: int | None) -> Traced:
        """The chain's graph for arguments in which each array is a Strided."""
        types = [ArrayType(each.dtype, each.shape) if isinstance(each, Strided) else each for each in described]
        given = len(types) - (outs or 0)
        with self._shards_set(), tensors_on(_tensor_device(described)):
            traced = self.source.trace(types[:given], None if outs is None else types[given:])
        traced = traced if outs is None else into_outs(traced, described, outs)
        # All ranks must have the same graph, and an operand that one is given twice may be two on another.
        if self.options.comm:
            return traced
        traced = without_twins(traced, described)
        if any(each.seal for each in described if type(each) is Strided):
            from fusec.runtime.dispatch.sealed_inputs import for_sealed  # most programs never need it

            return for_sealed(traced, described, self.options)
        return traced

    def order_for(self, described: Sequence[Any]) -> str:
        """The order of the results, C or F. The orders A and K follow the operands if all of those are in order F."""
        if self.order in "CF":
            return self.order
        flags = [each.as_numpy().flags for each in described if isinstance(each, Strided)]
        is_fortran = all(each.f_contiguous for each in flags)
        return "F" if is_fortran and (self.order == "A" or not all(each.c_contiguous for each in flags)) else "C"


@delaying_forks
def _trace_overlapping(
    dispatcher: Callable[[], Any], described: Sequence[Any], outs: int | None, overlaps: Mapping[Any, Overlap]
) -> Traced:
    token = OVERLAPS.set(overlaps)
    try:
        return dispatcher().trace(described, outs)
    finally:
        OVERLAPS.reset(token)


def as_sequence(out: Any) -> Sequence[Any]:
    """The arrays of an `out`, which may be None, one array or several."""
    return out if isinstance(out, _SEVERAL) else () if out is None else (out,)


def _tensor_device(described: Sequence[Any]) -> str | None:
    """The device that PyTorch's tensors among the arguments are on, if there are any."""
    libraries = [each.library for each in described if isinstance(each, Strided) and type(each.library) is PyTorch]
    if not libraries:
        return None
    return next((f"cuda:{each.device_id}" for each in libraries if each.device_id is not None), "cpu")


def _are_traced(values: Sequence[Any]) -> bool:
    """Whether the call comes from inside a fused function that is being traced."""
    return "fusec.frontend.tracing" in sys.modules and _tracing().is_inlined(values)


@cache
@delaying_forks
def _tracing() -> ModuleType:
    from fusec.frontend import tracing  # slow to import, and an einsum never needs it

    return tracing
