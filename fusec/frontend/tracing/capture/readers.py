"""The two sources of a run's reads: the real objects, and a Recipe that has been made of them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextvars import Context, copy_context
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import is_scalar
from fusec.frontend.modes import tensor_device_name
from fusec.frontend.subclasses import plain_class
from fusec.frontend.tracing.capture.leaves import (
    described_if_possible,
    is_plain_leaf,
    is_tensor_class,
    is_well_known,
    write_mark,
)
from fusec.frontend.tracing.capture.outcomes import Outcomes, once
from fusec.frontend.tracing.capture.recipes import ABSENT, Form, Read, Recipe, Setting, Slot, Step
from fusec.frontend.tracing.capture.trust import is_fixed, is_library_code, is_library_object
from fusec.frontend.tracing.context.transforms import inside_transforms
from fusec.frontend.tracing.context.usage import Usage

MAX_READS = 50_000

_recipe = lru_cache(maxsize=1024)(Recipe)


class Restart(BaseException):
    """The Setting has changed, so the run must begin again."""


class Replay:
    """Answers reads from a Recipe, so that a later trace gets the function as it was at the call."""

    def __init__(self, recipe: Recipe, leaves: Sequence[Any]) -> None:
        self.steps, self.setting, self.pins_numbers = list(recipe.steps), recipe.setting, recipe.pins_numbers
        self.positional, self.keywords = recipe.positional, recipe.keywords
        self.leaves = list(leaves)
        """With an ArrayType in the place of each array."""
        self.seeks_change = False
        """Whether the run is only to find the line of a change that an earlier one was refused for."""
        self.may_hide, self.is_hidden = True, False
        """Whether runs may be hidden from PyTorch's tracers, and whether they are."""
        self._slots = {step.read: Slot(number) for number, step in enumerate(recipe.steps)}

    def find(self, read: Read, name: str, by_value: bool = False, runs_code: bool = False) -> Slot:
        """The step that has made this read. With `by_value`, its result is a constant even if it is a number."""
        if (slot := self._slots.get(read)) is not None:
            return slot
        if len(self.steps) >= MAX_READS:
            raise FusecValueError(f"the function reads more than {MAX_READS} Python objects, which is the limit")
        return self._make(read, name, by_value, runs_code)

    def _make(self, read: Read, name: str, by_value: bool, runs_code: bool) -> Slot:
        raise FusecTypeError(f"the function reads {name} in some runs only, which cannot be traced")

    def enter(self, usage: Usage) -> None:
        """The run is about to execute code with this Usage."""


class Discovery(Replay):
    """Makes each read on the real objects, once, and records it."""

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        names: Sequence[str],
        usage: Usage,
        outcomes: Outcomes,
    ) -> None:
        """The `names` are those of the function and of its positional parameters."""
        super().__init__(Recipe((), len(args), tuple(kwargs), Setting(usage, np.ndarray)), ())
        self._values: list[Any] = []
        """What each step has found."""
        self.real_leaves: list[Any] = []
        self._firsts: dict[int, Slot] = {}
        self._latest_turns: dict[Read, Slot] = {}
        self._in_library: set[int] = set()
        self._outside, self._outcomes = copy_context(), outcomes
        names = [*names[: len(args) + 1], *[""] * (len(args) + 1 - len(names)), *kwargs]
        for number, (name, value) in enumerate(zip(names, (function, *args, *kwargs.values()))):
            kind: type = type(value)
            is_direct = number and (value is None or kind is str or is_plain_leaf(kind))
            self._add(Read(None, (number,), ()), name, Form.LEAF if is_direct else _form(value), value)

    def recipe(self) -> Recipe:
        steps = self.steps
        if not self.setting.usage.asks_identity:  # the function cannot tell one leaf from two
            steps = [each._replace(first=Slot(n)) if each.form is Form.LEAF else each for n, each in enumerate(steps)]
        return _recipe(tuple(steps), self.positional, self.keywords, self.setting)

    def close(self) -> None:
        """Lets go of the user's objects, since a library's cache may keep a view, and with that the reader."""
        self._values, self.real_leaves, self._outside, self._outcomes = [], [], Context(), {}

    def enter(self, usage: Usage) -> None:
        if (wider := self.setting.usage | usage) != self.setting.usage:
            self.setting = self.setting._replace(usage=wider)
            raise Restart

    def _make(self, read: Read, name: str, by_value: bool, runs_code: bool) -> Slot:
        if not self._values:
            raise FusecTypeError(f"{name} was read through a view that has outlived its fused function")
        if runs_code and self.is_hidden:  # a tracer must see the tensors that a property computes
            self.may_hide, self.is_hidden, self.setting = False, False, self.setting._replace()
            raise Restart
        assert read.function
        operands = [self._values[each] if type(each) is Slot else each for each in read.operands]
        function = partial(once, self._outcomes, read) if self._outcomes else read.function
        marks = runs_code and [*map(write_mark, self.real_leaves)]
        try:
            with inside_transforms():
                value = self._outside.run(function, *operands)  # a property may call a fused function of its own
        except Exception as error:
            return self._add(read, name, Form.ERROR, error, runs_code)
        if marks and marks != [*map(write_mark, self.real_leaves)]:  # the kernels would see only the later values
            refusal = FusecTypeError(f"{name} overwrites an array that the function has read: use it outside")
            return self._add(read, name, Form.ERROR, refusal, runs_code)
        if issubclass(type(read.operands[0]), ModuleType):  # a library's, since any other has a Slot
            by_value = by_value or is_well_known(value) or is_library_code(operands[0], operands[1], value)
        # The integers of a stock layer are its configuration, which libraries expect to be plain.
        in_library = type(read.operands[0]) is Slot and read.operands[0] in self._in_library
        form = Form.CONSTANT if by_value or (in_library and type(value) is int) else _form(value)
        earlier = self._latest_turns.get(timeless := read._replace(turn=0) if read.turn else read)
        if form is Form.LEAF and earlier is not None and self._values[earlier] is value:
            form = Form.OBJECT  # a guard checks that it is the earlier leaf, so the Graph needs no second argument
        before, slot = self.setting, self._add(read, name, form, value, runs_code)
        self._latest_turns[timeless] = slot
        if in_library and type(value) in (tuple, list, dict, OrderedDict):
            self._in_library.add(slot)
        if self.setting is not before:
            raise Restart
        return slot

    def _add(self, read: Read, name: str, form: Form, value: Any, runs_code: bool = False) -> Slot:
        slot = self._slots[read] = Slot(len(self.steps))
        first = self._firsts.setdefault(id(value), slot) if form in (Form.LEAF, Form.OBJECT) else slot
        kept = value if form is Form.CONSTANT else str(value) if form is Form.ERROR else None
        kept = self._add_leaf(value) if form is Form.LEAF else kept
        self.steps.append(Step(read, name, form, type(value), kept, first, runs_code))
        self._values.append(value)
        if form is Form.OBJECT and is_library_object(type(value)):
            self._in_library.add(slot)
        return slot

    def _add_leaf(self, leaf: Any) -> int:
        self.real_leaves.append(leaf)
        self.leaves.append(described_if_possible(leaf))
        setting, kind = self.setting, type(leaf)
        if is_tensor_class(kind):
            device = tensor_device_name() or (f"cuda:{leaf.device.index}" if leaf.is_cuda else "cpu")
            if setting.device in (None, "cpu") and device != setting.device:
                self.setting = setting._replace(array_type=plain_class(kind) or kind, device=device)
        elif setting.array_type is np.ndarray and (plain := plain_class(kind)) and plain.__module__ == "cupy":
            self.setting = setting._replace(array_type=plain)
        return len(self.leaves) - 1


def _form(value: Any) -> Form:
    kind: type = type(value)
    if value is ABSENT or issubclass(type(value), type) or is_fixed(value):
        return Form.CONSTANT
    if is_plain_leaf(kind):
        return Form.LEAF if is_scalar(value) or described_if_possible(value) is not ABSENT else Form.OBJECT
    return Form.CONSTANT if kind is tuple and all(type(each) is str for each in value) else Form.OBJECT
