"""A Python function as a Source."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from fusec.errors import FusecTypeError
from fusec.frontend.casting import SCALARS
from fusec.frontend.source import ArrayType, Probes, Traced
from fusec.frontend.tracing.capture import library_state
from fusec.frontend.tracing.capture.guards import Guard, Watch
from fusec.frontend.tracing.capture.leaves import described_if_possible
from fusec.frontend.tracing.capture.outcomes import Outcomes
from fusec.frontend.tracing.capture.parameters import names_of, takes_out
from fusec.frontend.tracing.capture.randomness import generator_states, repeatable
from fusec.frontend.tracing.capture.readers import Discovery, Replay
from fusec.frontend.tracing.capture.recipes import ABSENT, Form, Recipe, Slot
from fusec.frontend.tracing.capture.trust import holder_of_name
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.context.locating import located
from fusec.frontend.tracing.context.usage import NO_USAGE
from fusec.frontend.tracing.divisions import compiled_test, needed_steps
from fusec.frontend.tracing.recording import RECORDING
from fusec.frontend.tracing.runs import Run, circumstances, successful_run
from fusec.frontend.tracing.values import TracedArray
from fusec.support.forks import delaying_forks
from fusec.support.scripts import Script

_MAX_KINDS_OF_CALL = 64
_MAX_GUARDS = 256
_INLINED = object()
"""The one flat argument of a call that is made inside a trace."""


class _Latest(threading.local):
    """What this thread's last call of `arguments` has found."""

    guard: Guard | None = None
    run: tuple[Recipe, Run] | None = None
    """The run that found the reads. As a rule, it is the very one that `trace` is then asked for."""


_latest = _Latest()


class TracedFunction:
    discovery = Discovery
    """The reader that makes a new kind of call's reads on the real objects."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.takes_out = takes_out(function)
        self.may_write = False
        """Whether any run so far has written to an array from outside. `arguments` runs each new kind of call."""
        self._guards: dict[tuple[Any, ...], list[Guard]] = {}
        """For the classes and keywords of a call, the Guards that may take it, with the latest first."""
        self._probes: tuple[Guard | None, int, Probes] = None, 0, ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A decorated function has lost its name to its Function, so it is found through that."""
        holder = holder_of_name(self.function)
        if getattr(getattr(holder, "source", None), "function", None) is self.function:
            return getattr, (holder, "source")
        return TracedFunction, (self.function,)

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The call's arrays and numbers, then those that the function reads, then a Recipe for all the rest.

        Only a run shows what the function reads, so a call that no Guard takes is traced here.
        """
        given = (*args, *kwargs.values()) if kwargs else args
        key = (*map(type, given), *kwargs)
        guards = self._guards.get(key, [])
        outcomes: Outcomes = {}
        for guard in guards:
            if flat := (guard.check_again if outcomes else guard.check)(self.function, given, outcomes, guard.outlines):
                if guard is not guards[0]:
                    self._promote(key, guard)
                _latest.guard = guard
                return guard.with_divisions(flat) if guard.recipe.divisions else flat
        if RECORDING.get(None):
            return (_INLINED,)
        widened = guards and not outcomes and self._widen(guards[0], given)
        return widened or self._discover(key, args, kwargs, outcomes)

    @delaying_forks
    def _widen(self, guard: Guard, given: Sequence[Any]) -> Sequence[Any] | None:
        """The quick way for a new shape: if a trace needs no other reads than the Guard has, that takes the call."""
        if guard.runs_code or not (flat := guard.check(self.function, given, None, None)):
            return None
        states, run = generator_states(), _attempt(Replay(guard.recipe, [*map(described_if_possible, flat[:-1])]))
        if run is None or not run.record.pinned <= guard.pinned or run.reader.setting is not guard.recipe.setting:
            return None
        self.may_write |= bool(run.record.writes)
        return _taken(guard, flat, run, states)

    @delaying_forks
    def _discover(
        self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: Mapping[str, Any], outcomes: Outcomes
    ) -> Sequence[Any]:
        guards = self._guards.get(key, [])
        usage = guards[0].recipe.setting.usage if guards else NO_USAGE  # which saves restarts
        reader, states = self.discovery(self.function, args, kwargs, self._names, usage, outcomes), generator_states()
        run, recipe = _attempt(reader), reader.recipe()
        pinned = frozenset(run.record.pinned if run else ())
        guard = next((each for each in guards if each.recipe is recipe and each.pinned == pinned), None)
        guard, flat = guard or Guard(recipe, pinned), (*reader.real_leaves, recipe)
        reader.close()
        if run is None:
            _latest.guard = guard
            return flat
        self._promote(key, guard)
        self.may_write |= bool(run.record.writes)
        return _taken(guard, flat, run, states)

    def _promote(self, key: tuple[Any, ...], guard: Guard) -> None:
        """Other threads may be reading the old list, so it is replaced."""
        if key not in self._guards and len(self._guards) >= _MAX_KINDS_OF_CALL:
            self._guards.clear()
        self._guards[key] = [guard, *[each for each in self._guards.get(key, []) if each is not guard]][:_MAX_GUARDS]

    @cached_property
    def _names(self) -> Sequence[str]:
        return names_of(self.function)

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        """It must follow `arguments` on the same thread."""
        guard = _latest.guard
        if guard is None or guard.captures_leaves or guard.runs_code:
            return None
        tests, (known, count, probes) = tuple(guard.recipe.divisions.values()), self._probes
        if known is not guard or count != len(tests):  # the runtime reuses its code for the same list
            reads = partial(_emit_reads, guard, weakref.ref(self))
            probes = [reads, *[partial(_emit_division, each) for each in tests]]
            self._probes = guard, len(tests), probes
        return probes

    def quick_arguments(self) -> Callable[[Sequence[Any]], Sequence[Any] | None] | None:
        """Flattens calls like this thread's last one, for a shortcut, which checks the leaves' outline by itself."""
        guard, source = _latest.guard, weakref.ref(self)  # a shortcut outlives its function
        if guard is None or guard.runs_code:
            return None
        recipe, count = guard.recipe, guard.recipe.given

        def arguments(given: Sequence[Any]) -> Sequence[Any] | None:
            flat = guard.check(source().function, given, None, None) if len(given) == count else None  # type: ignore[union-attr]
            return guard.with_divisions(flat) if flat and recipe.divisions else flat

        return arguments

    def watch(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Watch:
        """A Watch that reads the captured values of such a call."""
        self.arguments(args, kwargs)
        assert _latest.guard
        return Watch(_latest.guard, self.function, [*kwargs.values()])

    def depends_only_on_values(self, args: tuple[Any, ...]) -> bool:
        """Whether such a call captures and writes no array, and asks nothing that PyTorch's graphs do not keep."""
        recipe = self.arguments(args, {})[-1]
        for step in recipe.steps[len(args) + 1 :]:
            holder = step.read.operands[0]
            is_array = step.form is Form.LEAF and not issubclass(step.kind, SCALARS)
            asks_argument = type(holder) is Slot and 0 < holder <= len(args) and step.value is not ABSENT
            if is_array or asks_argument or step.read.function is library_state.read:
                return False
        return not (self.may_write or recipe.setting.usage.names_parameters)

    def owns_out(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether a keyword `out`, beside these arguments, is the function's own."""
        if self.takes_out is not None:
            return self.takes_out
        return (environment() if RECORDING.get(None) else self.arguments(args, kwargs)[-1].setting).usage.takes_out

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        *leaves, recipe = arguments
        latest, _latest.run = _latest.run, None
        if latest and latest[0] is recipe and _is_run_on(latest[1], leaves):
            return latest[1].traced(outs)
        runs: list[Run] = []

        def replay() -> Traced:
            runs.append(run := successful_run(Replay(recipe, leaves)))
            _note_divisions(recipe, run)
            return run.traced(outs)

        if (traced := repeatable(replay)) is None:
            cause = "random numbers cannot be traced: draw them outside the fused function, and pass them"
            raise located(FusecTypeError(cause), runs[0].scene.code)
        return traced


def _attempt(reader: Replay) -> Run | None:
    try:
        return successful_run(reader)
    except Exception:  # `trace` raises it, after the runtime has had its say about the arguments
        return None


def _taken(guard: Guard, flat: tuple[Any, ...], run: Run, states: Sequence[Any]) -> Sequence[Any]:
    """Lets the Guard take calls like the one that has just run, which began with the generators in these states."""
    _note_divisions(guard.recipe, run)
    guard.admit(flat, run.record.picked)
    _latest.guard, _latest.run = guard, (guard.recipe, run) if generator_states() == states else None
    return guard.with_divisions(flat)


def _is_run_on(run: Run, leaves: Sequence[Any]) -> bool:
    pairs = zip(run.reader.leaves, leaves)
    are_same = all(old is new or (type(old) is ArrayType and old == new) for old, new in pairs)
    return are_same and run.circumstances == circumstances(run.reader)


def _note_divisions(recipe: Recipe, run: Run) -> None:
    if (steps := needed_steps(run.record.number_steps)) and steps not in recipe.divisions:
        recipe.divisions[steps] = compiled_test(steps)


def is_inlined(arguments: Sequence[Any]) -> bool:
    """Whether these flat arguments are those of a call inside a fused function that is being traced."""
    return any(each is _INLINED or issubclass(type(each), TracedArray) for each in arguments)


def _emit_reads(guard: Guard, source: weakref.ref[TracedFunction], script: Script) -> list[str]:
    """The source is held weakly, since a shortcut outlives its function."""
    return [f"v0, given = {script.name(source)}().function, arguments", *guard.emit_reads(script)]


def _emit_division(raises: Callable[[Sequence[Any]], bool], script: Script) -> list[str]:
    return [f"if {script.name(raises)}(arguments): return"]
