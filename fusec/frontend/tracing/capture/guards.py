"""The test, on each call, of whether a Recipe still holds: its reads once more, as straight-line code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from types import CodeType, MethodType, ModuleType, NoneType
from typing import Any

from fusec.frontend.casting import SCALARS
from fusec.frontend.modes import SavedModes
from fusec.frontend.tracing.capture.leaves import outline_reader
from fusec.frontend.tracing.capture.outcomes import note_reads, once
from fusec.frontend.tracing.capture.recipes import ABSENT, Form, Read, Recipe, Slot, Step
from fusec.ir.graph.picks import Coverage, Picked
from fusec.support.forks import delaying_forks
from fusec.support.scripts import Script

_MAX_OUTLINES = 8192
_UNCOMPARED = (tuple, list, dict, MethodType)
"""Only `is` can tell two equal ones of these apart."""
_OF_EVERY_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__", "__globals__")
"""Every call reads these, and a dot is quicker than `getattr`. A user's own names never become source."""
_Part = list[tuple[int, Callable[[Any], Any]]]
"""A part of an outline: slots, each with its reader."""

Check = Callable[[Any, Sequence[Any], Any, Any], Any]
"""Gives a call's leaves and then the Recipe, or None.

It takes the function, its arguments, the call's Outcomes, and the Guard's outlines, or None to leave those unchecked.
"""


class Guard:
    """Recognises the calls on which a function makes the reads of one Recipe, and finds the same.

    Which reads it makes can also depend on its leaves' *outline*: shapes, dtypes, pinned values and picks. So a Guard
    takes only the outlines that it has been shown. It checks them before each property, which eagerly might not run.
    """

    def __init__(self, recipe: Recipe, pinned: frozenset[int]) -> None:
        self.recipe, self.pinned = recipe, pinned
        self.outlines: dict[Any, Any] = {}
        """A tree, with a level for each of `_parts`. The last has under None the Coverage of any picks."""
        self._count = 0
        self._parts = dict(self._split_outline())
        self.check: Check = self._first_check

    def _split_outline(self) -> Iterator[tuple[int, _Part]]:
        """For some steps, the part of the outline that is checked after them."""
        steps, part = self.recipe.steps, []
        for slot, step in enumerate(steps):
            if step.form is Form.LEAF:
                is_array = not issubclass(step.kind, (*SCALARS, str, type(None)))
                if is_array or step.value in self.pinned or step.kind is str:
                    part.append((slot, outline_reader(step.kind) if is_array else repr))
            if slot == self.recipe.given and self.recipe.setting.device:
                part.append((0, _modes))
            if part and (slot + 1 == len(steps) or steps[slot + 1].runs_code):
                yield slot, part
                part = []

    def admit(self, leaves: Sequence[Any], picked: Picked) -> None:
        """Takes the outline of these leaves from now on, given the picks that their run has made."""
        self._count += 1
        if self._count % _MAX_OUTLINES == 0:
            self.outlines.clear()
        level, steps = self.outlines, self.recipe.steps
        for part in self._parts.values():
            level = level.setdefault(
                tuple([read(leaves[steps[slot].value] if slot else None) for slot, read in part]), {}
            )
        if picked.positions:
            level.setdefault(None, Coverage(picked)).add(picked, leaves)

    @delaying_forks
    def _first_check(self, *args: Any) -> Any:
        """A function that is called only once never pays for the generated code."""
        self.check = self._generated(range(len(self.recipe.steps)))
        return self.check(*args)

    @cached_property
    def check_again(self) -> Check:
        """For a call in which another Guard has run a property."""
        return self._generated(range(len(self.recipe.steps)), is_again=True)

    def check_captured(self) -> Check:
        """Skips all that is read from the positional arguments."""
        skipped = set(range(1, self.recipe.positional + 1))
        for slot, step in enumerate(self.recipe.steps):
            if any(type(each) is Slot and each in skipped for each in step.read.operands):
                skipped.add(slot)
        return self._generated([slot for slot in range(len(self.recipe.steps)) if slot not in skipped])

    @cached_property
    def captures_leaves(self) -> bool:
        """Whether the flat arguments are more than the call's own and the Recipe."""
        leaves = [slot for slot, step in enumerate(self.recipe.steps) if step.form is Form.LEAF]
        return leaves != list(range(1, self.recipe.given + 1))

    @cached_property
    def runs_code(self) -> bool:
        return any(step.runs_code for step in self.recipe.steps)

    def with_divisions(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        """The flat arguments, with another Recipe if Python would raise in a division of their numbers."""
        for raises in tuple(self.recipe.divisions.values()):  # another thread's trace may add to them
            if raises(flat):
                return (*flat[:-1], _pinning(self.recipe))
        return flat

    def emit_reads(self, script: Script) -> list[str]:
        """For a Guard that runs no code: lines that repeat its reads on `v0` and `given`, and return at a miss.

        They leave out the arguments of which only the class matters, since a signature has that.
        """
        steps = self.recipe.steps
        needed: set[int] = {each for step in steps for each in step.read.operands if type(each) is Slot}
        needed |= {each for slot, step in enumerate(steps) if step.first != slot for each in (slot, step.first)}
        plain = {slot for slot in range(1, self.recipe.given + 1) if steps[slot].form is Form.LEAF} - needed
        skipped = () if self.recipe.setting.usage.asks_identity else plain
        return self._emit(script, [slot for slot in range(len(steps)) if slot not in skipped], {})[0]

    def _generated(self, slots: Sequence[int], is_again: bool = False) -> Check:
        script = Script(["v0", "given", "outcomes", "level"])
        lines, miss = self._emit(script, slots, self._parts, is_again)
        leaves = "".join(f"v{slot}, " for slot in slots if self.recipe.steps[slot].form is Form.LEAF)
        lines.append(f"if level and not level[None].includes(({leaves})): {miss}")
        script.lines += ["try:", *[f"    {line}" for line in lines], f"except Exception: {miss}"]
        return script.function(f"return ({leaves}{script.name(self.recipe)},)")

    def _emit(
        self, script: Script, slots: Sequence[int], parts: Mapping[int, _Part], is_again: bool = False
    ) -> tuple[list[str], str]:
        """The lines that check some steps and parts of the outline, and the statement with which the last misses."""
        steps, lines, names = self.recipe.steps, list[str](), dict[int, str]()

        def name(value: Any) -> str:
            return names.get(id(value)) or names.setdefault(id(value), script.name(value))

        miss = "return"
        for slot in slots:
            step = steps[slot]
            if step.runs_code and miss == "return":
                miss = f"return {name(note_reads)}({name(steps)}, outcomes, locals())"
            lines += _emit_step(
                slot, step, _emit_read(slot, step.read, name, is_again), miss, name, step.first in slots
            )
            if part := parts.get(slot):
                outline = "".join(f"{name(read)}(v{each}), " for each, read in part)
                lines.append(f"if level is not None and (level := level.get(({outline}))) is None: {miss}")
        for group in self._distinct(slots):
            lines.append(f"if len({{{', '.join(f'id(v{slot})' for slot in group)}}}) < {len(group)}: {miss}")
        return lines, miss

    def _distinct(self, slots: Sequence[int]) -> list[list[int]]:
        """The groups of objects that were different ones, and which the function might have compared."""
        groups, asks_identity = defaultdict(list), self.recipe.setting.usage.asks_identity
        for slot in slots:
            step = self.recipe.steps[slot]
            is_compared = step.form is Form.OBJECT and step.kind not in _UNCOMPARED
            if step.first == slot and (is_compared or (asks_identity and step.form in (Form.OBJECT, Form.LEAF))):
                groups[step.kind].append(slot)
        return [group for group in groups.values() if len(group) > 1]


def _emit_read(slot: int, read: Read, name: Callable[[Any], str], is_again: bool) -> str:
    if read.function is None:
        return f"given[{slot - 1}]" if slot else "v0"
    match read.operands if read.function is getattr and not is_again else ():
        case (Slot() as holder, str(attribute)) if attribute in _OF_EVERY_FUNCTION:
            return f"v{holder}.{attribute}"
    operands = ", ".join(f"v{each}" if type(each) is Slot else name(each) for each in read.operands)
    return f"{name(once)}(outcomes, {name(read)}, {operands})" if is_again else f"{name(read.function)}({operands})"


def _emit_step(slot: int, step: Step, read: str, miss: str, name: Callable[[Any], str], has_first: bool) -> list[str]:
    """Lines that make the step's read, and miss if it finds something else."""
    value = f"v{slot}"
    if step.form is Form.ERROR:
        same = f"type(error) is {name(step.kind)} and str(error) == {name(step.value)}"
        return [f"try: {value} = {read}; {miss}", "except Exception as error:", f"    if not ({same}): {miss}"]
    if step.form is Form.CONSTANT and _is_unique(step.kind):
        differs = f"{value} is not {name(step.value)}"
    elif step.form is Form.CONSTANT:
        expected = name(step.value)
        differs = f"{value} is not {expected} and (type({value}) is not {name(step.kind)} or {value} != {expected})"
    elif step.first != slot and has_first:
        differs = f"{value} is not v{step.first}"
    else:
        differs = f"type({value}) is not {name(step.kind)}"
    return [f"{value} = {read}", f"if {differs}: {miss}"]


def _is_unique(kind: type) -> bool:
    """Whether equal values of the class are one object. Their test is shorter, and so quicker to compile."""
    return kind in (bool, NoneType) or kind.__eq__ is object.__eq__


def _modes(_: Any) -> SavedModes:
    return SavedModes.now()


@lru_cache(maxsize=256)
def _pinning(recipe: Recipe) -> Recipe:
    return replace(recipe, pins_numbers=True)


class Watch:
    """Reads what one call has captured, for a caller that has no Python objects to pass, as Numba's code has not."""

    def __init__(self, guard: Guard, function: Any, keywords: Sequence[Any]) -> None:
        self._guard, self._function = guard, function
        self._given = [*[None] * guard.recipe.positional, *keywords]
        self.asks_identity = guard.recipe.setting.usage.asks_identity

    @cached_property
    def _check(self) -> Check:
        return self._guard.check_captured()

    def captured(self) -> Sequence[Any] | None:
        """The leaves that come after the positional arguments, or None if something else has changed."""
        flat = self._check(self._function, self._given, {}, None)
        return flat and flat[:-1]

    @property
    def can_change(self) -> bool:
        """Whether the function captures more than modules and builtins."""
        recipe = self._guard.recipe
        return not all(map(_is_scaffolding, recipe.steps[recipe.given + 1 :]))


def _is_scaffolding(step: Step) -> bool:
    if step.form is Form.CONSTANT:
        is_unset = step.value is ABSENT or (step.value is None and step.read.function is getattr)
        return is_unset or isinstance(step.value, ModuleType | CodeType) or type(step.read.operands[0]) is ModuleType
    return step.read.operands[1:] == ("__globals__",)
