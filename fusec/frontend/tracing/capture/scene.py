"""A Scene is all that one run of a function has been given from outside."""

from __future__ import annotations

import builtins
import logging
import sys
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum
from functools import cache, partial
from operator import getitem
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.casting import is_scalar
from fusec.frontend.modes import SavedModes
from fusec.frontend.seals import Sealed
from fusec.frontend.source import ArrayType
from fusec.frontend.subclasses import is_container
from fusec.frontend.tracing.arguments import ArgumentBuffer
from fusec.frontend.tracing.capture import clocks, contents, exceptions, functions, library_state
from fusec.frontend.tracing.capture.changes import Originals
from fusec.frontend.tracing.capture.introspection import REPLACED
from fusec.frontend.tracing.capture.leaves import is_well_known
from fusec.frontend.tracing.capture.libraries import adapted, original_of
from fusec.frontend.tracing.capture.readers import Replay
from fusec.frontend.tracing.capture.recipes import ABSENT, Form, Read, Slot, Step
from fusec.frontend.tracing.capture.subjects import Class, Instances, Log, Outside
from fusec.frontend.tracing.capture.torch_modules import watch_calls, watch_methods
from fusec.frontend.tracing.capture.trust import is_autocast, is_fixed, is_library_class, is_own
from fusec.frontend.tracing.capture.views import (
    Forwarding,
    Made,
    class_view_of,
    is_view,
    subject_of,
    unfollowable,
    view_of,
)
from fusec.frontend.tracing.capture.wrappers import TracedWrapper
from fusec.frontend.tracing.context.classes import note_class
from fusec.frontend.tracing.context.environment import Origin, environment
from fusec.frontend.tracing.context.handlers import eager_too
from fusec.frontend.tracing.context.usage import ASKS_IDENTITY, names_in, note_entry, usage_of
from fusec.frontend.tracing.operations.constants import is_random
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, TracedScalar, pinned

_LONGEST_COPIED = 16
"""A longer list or tuple is a view, so that a call checks only the items that the function uses."""
_FILL_CACHES = ("ContractExpression._get_evaluated_constants",)
"""Methods of libraries that change their object only to remember a result. They run on the real one."""
_CachedFunction = type(cache(abs))


class Scene:
    builtins = {name: each for name, each in vars(builtins).items() if is_fixed(each)} | REPLACED

    def __init__(self, reader: Replay) -> None:
        self._reader = reader
        self._asks_identity = reader.setting.usage.asks_identity
        self._modes = reader.setting.device and SavedModes.now()
        self._turn = 0
        self._seen: dict[Any, Any] = {}
        self._scopes: dict[Slot, dict[str, Any]] = {}
        self._originals = Originals()
        self.has_long_sequences = False
        self.code: CodeType | None = None
        """The code of the outermost of the user's functions."""

    def run(self) -> Any:
        count, keywords = self._reader.positional, self._reader.keywords
        function, *given = [self._at(Slot(number)) for number in range(1 + count + len(keywords))]
        with self._originals.line_by_line() if self._reader.seeks_change else nullcontext():
            result = function(*given[:count], **dict(zip(keywords, given[count:])))
        self._originals.check()
        if self._turn:
            self._check_copies()
        return result

    def read(self, function: Callable[..., Any], *operands: Any, name: str, by_value: bool = False) -> Any:
        """What the function gets for `function(*operands)` on the real objects. It is read once in a call."""
        return self._result(Read(function, operands, (*map(type, operands),)), name, by_value)

    def read_now(
        self, function: Callable[..., Any], *operands: Any, name: str, by_value: bool = False, runs_code: bool = False
    ) -> Any:
        """Like `read`, for what a property may change. A property runs each time, in the function's present modes."""
        turn = self._turn
        if runs_code:
            if writes := recording().writes:  # it runs now, on the real objects, but the kernels run after the trace
                raise FusecTypeError(
                    f"{name} runs code that would not see the change to {writes[0][0].name}: use it before that change"
                )
            self._start_turn()
            switched, modes = environment().switched, self._modes and SavedModes.now()
            if self._modes and (switched or modes != self._modes):
                function, operands = library_state.call_in_modes, (modes, bool(switched), function, *operands)
        return self._result(Read(function, operands, (*map(type, operands),), turn), name, by_value, runs_code)

    def _start_turn(self) -> None:
        self._originals.check()  # a property would not see a change to a copy
        self._turn += 1
        for scope in self._scopes.values():
            scope["__builtins__"].forget()

    def _check_copies(self) -> None:
        """Refuses if a property has changed a list or a cell since the function got its copy."""
        steps = self._reader.steps
        for slot, step in enumerate(steps[:]):
            function, operands, _, turn = step.read
            is_of_list = function in (len, getitem) and steps[operands[0]].kind is list
            is_copied = turn < self._turn and (is_of_list or function is functions.cell_contents)
            if is_copied and not self.read(_finds_again, Slot(slot), function, *operands, name=step.name):
                raise FusecTypeError(f"a property changes {step.name}, which the function has read: use it outside")

    def _result(self, read: Read, name: str, by_value: bool = False, runs_code: bool = False) -> Any:
        slot = self._reader.find(read, name, by_value, runs_code)
        step = self._reader.steps[slot]
        return step.value if by_value and step.form is Form.CONSTANT else self._at(slot)

    def seen(self, value: Any) -> Any:
        """What the function gets for a constant: a class, or something from a library."""
        if value is None or value is ABSENT:
            return value
        if isinstance(value, logging.Logger) or (isinstance(value, type) and not is_library_class(value)):
            if (key := (id(value),)) not in self._seen:
                self._seen[key] = self._class(value) if isinstance(value, type) else self._logger(value)
            return self._seen[key]
        if isinstance(value, Enum):
            self.read(_count_of_attributes, value, name=value.name, by_value=True)
        if type(value) is FunctionType and str(value.__module__).startswith("torch.nn.modules."):
            watch_calls(self, value)
        return adapted(value)

    def class_of(self, value: Any) -> type:
        return subject_of(value).seen_class() if issubclass(type(value), Forwarding) else type(value)

    def operand(self, value: Any) -> Any:
        """What stands in a read for a key or an argument that the function has given."""
        if is_view(value) and not issubclass(type(value), Made):
            return subject_of(value).operand
        if issubclass(type(value), TracedArray) and value.eager_origin and value.eager_origin.slot is not None:
            return value.eager_origin.slot
        return _constant(value)

    def enter(self, code: CodeType) -> None:
        self.code = self.code or code
        note_entry(code)
        names = names_in(code) if self._reader.setting.device else ()  # they matter only for tensors
        self._reader.enter(usage_of(code)._replace(may_draw=any(map(is_random, names))))
        if names:
            watch_methods(self, names)

    def ask_identity(self) -> None:
        self._reader.enter(ASKS_IDENTITY)

    def scope(self, namespace: Any) -> dict[str, Any]:
        """The globals for the copies of one module's functions."""
        if (slot := subject_of(namespace).operand) not in self._scopes:
            self._scopes[slot] = self.protect("a global variable", {"__builtins__": functions.Names(namespace)})
        return self._scopes[slot]

    def protect(self, name: str, holder: Any) -> Any:
        """Refuses the run if it changes this copy, since eagerly that would change the original."""
        return self._originals.protect(name, holder)

    def setting(self, path: str) -> Any:
        return self.read(library_state.read, path, name=path, by_value=True)

    def attribute_of_leaf(self, slot: int, name: str, default: Any) -> Any:
        step = self._reader.steps[slot]
        found = Outside(self, slot, step.kind, step.name).optional(name)
        return default if found is ABSENT else found

    def ask_leaf(self, slot: int, question: Callable[..., Any], *operands: Any) -> Any:
        return self.read(question, slot, *operands, name=self._reader.steps[slot].name, by_value=True)

    def _at(self, slot: Slot) -> Any:
        step = self._reader.steps[slot]
        if step.form is Form.ERROR:
            raise eager_too(exceptions.rebuilt(step.kind, step.value))
        if step.form is Form.CONSTANT:
            return self.seen(step.value)
        if step.first != slot and (step.form is Form.OBJECT or self._asks_identity):
            return self._at(step.first)
        if slot not in self._seen:
            self._seen[slot] = self._leaf(slot, step) if step.form is Form.LEAF else self._object(slot, step)
        return self._seen[slot]

    def _leaf(self, slot: Slot, step: Step) -> Any:
        value, position, record = self._reader.leaves[step.value], step.value, recording()
        if value is ABSENT:
            raise FusecTypeError(f"{step.name} is an array of a kind that fusec does not support")
        if isinstance(value, ArrayType):
            note_class(step.kind.__bases__[1] if issubclass(step.kind, Sealed) else step.kind)
            buffer = ArgumentBuffer(record.array_input(position, *value, step.name), position, step.name)
            array = TracedArray(buffer, *buffer.whole, Origin(step.kind, slot))
            if is_container(step.kind):
                array = TracedWrapper(array, Outside(self, slot, step.kind, step.name))
            environment().layouts[array.buffer] = slot
            if issubclass(step.kind, Sealed):
                record.sealed[buffer.input] = slot
            return array
        if not is_scalar(value):
            return value
        is_compared = self._asks_identity and self.read(is_well_known, slot, name=step.name)  # `is` asks no stand-in
        if is_compared or isinstance(value, bool | np.bool_) or self._reader.pins_numbers:
            record.pinned.add(position)
            return value
        record.scalar_names[position] = step.name
        return TracedScalar.argument(value, position)

    def _object(self, slot: Slot, step: Step) -> Any:
        kind = step.kind
        subject = _subject_class(kind)(self, slot, kind, step.name)
        if kind in (tuple, list):
            return self._sequence(subject)
        if kind in (slice, range):
            return kind(*map(subject.optional, ("start", "stop", "step")))
        if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
            return self._method(subject)
        if is_autocast(kind):  # entering it changes it, so the function gets one of its own
            options = map(subject.optional, ("device", "fast_dtype", "_enabled", "_cache_enabled"))
            return sys.modules["torch"].autocast(*options)
        if kind is partial:
            function, args = subject.read(getattr, "func"), subject.optional("args")
            return partial(function, *args, **subject.optional("keywords"))
        return view_of(subject)

    def _sequence(self, subject: Outside) -> Any:
        kind, length = subject.kind, subject.read(len, by_value=True)
        if length > _LONGEST_COPIED and not self._reader.setting.copies_sequences:
            self.has_long_sequences = True
            return view_of(subject)
        items = self._seen[subject.operand] = []  # a list may hold itself
        items += [subject.read(getitem, number, suffix=f"[{number}]") for number in range(length)]
        return self.protect(f"a list from outside, {subject.name}", items) if kind is list else tuple(items)

    def _method(self, subject: Outside) -> Any:
        owner = self.read(getattr, subject.operand, "__self__", name=subject.name.removesuffix(".forward"))
        if subject.kind is MethodType:
            function = subject.read(getattr, "__func__")
            if type(original := original_of(function)) is FunctionType and original.__qualname__ in _FILL_CACHES:
                return lambda *args: subject_of(owner).read(original, *map(self.operand, args), runs_code=True)
            return MethodType(function, owner)
        name = subject.read(getattr, "__name__")
        if owner is None or (is_view(owner) and subject_of(owner).kind is ModuleType):  # a compiled function
            is_clock = subject.read(getattr, "__module__") == "time" and name in clocks.NAMES
            return clocks.clock(subject.name, name) if is_clock else view_of(subject)
        if not is_view(owner):
            return getattr(owner, name)
        return lambda *args, **kwargs: contents.method(subject_of(owner), owner, name)(*args, **kwargs)

    def _logger(self, logger: logging.Logger) -> Any:
        return view_of(Log(self, logger, type(logger), logger.name))

    def _class(self, cls: type) -> Any:
        if type(cls).__eq__ is not type.__eq__:
            raise unfollowable(cls.__name__)
        if not is_fixed(cls):
            name = cls.__name__
            return class_view_of(cls, Class(self, cls, type(cls), name), Instances(self, None, cls, name))
        if issubclass(cls, BaseException):  # `except` and `raise` need the real class
            self.read(exceptions.spelled_attributes, cls, name=cls.__name__, by_value=True)
            if changeable := exceptions.changeable_name(cls, self._reader.setting.usage.catches):
                raise unfollowable(changeable)
        return cls


def _subject_class(kind: type) -> type[Outside]:
    if is_own(kind):
        return functions.Fused
    if kind in (_CachedFunction, weakref.ref):
        return functions.Cached
    return functions.Function if kind is FunctionType else Outside


def _constant(value: Any) -> Any:
    value = original_of(pinned(value))
    if type(value) in (tuple, frozenset):
        return type(value)(map(_constant, value))
    if issubclass(type(value), Made) and issubclass(type(value), tuple) and not vars(value):
        return tuple.__new__(subject_of(value).kind, map(_constant, value))
    if is_view(value) or isinstance(value, TracedArray) or not (is_scalar(value) or _is_fixed_key(value)):
        raise FusecTypeError(
            "only a number, a string or an object from outside can be looked up in a dict or a set from outside"
        )
    return value


def _is_fixed_key(value: Any) -> bool:
    return is_fixed(value) and not is_own(type(value))


def _finds_again(found: Any, function: Callable[..., Any], *operands: Any) -> bool:
    again = function(*operands)
    return again == found if function is len else again is found


def _count_of_attributes(member: Enum) -> int:
    return len(vars(member)) + len(vars(type(member)))
