"""A Recipe's reads as plain Python. When `torch.compile` traces that, it guards each of them by itself."""

from __future__ import annotations

import builtins
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fusec.frontend.tracing.capture import contents, exceptions, functions, library_state, subjects, torch_modules
from fusec.frontend.tracing.capture.leaves import is_well_known
from fusec.frontend.tracing.capture.recipes import ABSENT, Form, Recipe, Slot, Step
from fusec.frontend.tracing.capture.scene import _count_of_attributes, _finds_again
from fusec.frontend.tracing.capture.trust import C_METHODS, is_library_class
from fusec.integrations.torch.variables import variable_of
from fusec.runtime.options import Options
from fusec.support.scripts import Script

Repeat = Callable[[Any, Sequence[Any]], list[torch.Tensor] | None]
"""Takes a dispatcher and its arguments. Gives the tensors that the reads find, or None if they find something else."""

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = (int, float, complex, bool)
_BY_VALUE = (int, float, complex, str, bytes, tuple, torch.dtype, torch.device, torch.Size)
_COMPARISONS = ("__eq__", "__ne__", "__hash__")
_NEEDLESS = (subjects._count_of_names, _count_of_attributes, _finds_again, is_well_known, exceptions.spelled_attributes)
"""These watch for what PyTorch notices by itself, or takes for granted in any code that it compiles."""
_SPELLINGS: dict[Any, str] = {
    **dict.fromkeys((getattr, len, tuple, issubclass, torch_modules._hooks), "{function}({all})"),
    operator.getitem: "{0}[{1}]",
    subjects._module_attribute: "getattr({all})",
    functions._INNER: "{0}.source.function",
    functions._TAKES_OUT: "{0}.source.takes_out",
}
_OF_CONTAINERS = {
    "__len__": "len({0})",
    "__getitem__": "{0}[{1}]",
    "__contains__": "{1} in {0}",
    "get": "{0}.get({1}, {2})",
}


class UnrepeatableError(Exception):
    """PyTorch could not follow one of the reads, or could not guard it."""


def repeat_of(recipe: Recipe, leaves: Sequence[Any], options: Options, fixes_extents: bool) -> Repeat:
    """The `leaves` are those of a call that has this Recipe, and whose function is a dispatcher with these options."""
    script = Script(["v0", "given"])
    script.lines += _Writer(script, recipe, leaves, fixes_extents).lines(options)
    slots = [slot for slot, step in enumerate(recipe.steps) if step.form is Form.LEAF and step.kind in _TENSORS]
    repeat = script.function_on_globals(f"return [{', '.join(f'v{slot}' for slot in slots)}]")
    repeat.__globals__["__builtins__"] = vars(builtins)  # PyTorch looks for them there
    return repeat


class _Method:
    def __init__(self, function: Callable[..., Any], instance: Any) -> None:
        self.__func__, self.__self__ = function, instance


_STAND_INS: dict[type, tuple[type, ...]] = {MethodType: (MethodType, _Method), OrderedDict: (OrderedDict, dict)}
"""PyTorch's tracer takes a module's hooks for a plain dict."""


class _Writer:
    def __init__(self, script: Script, recipe: Recipe, leaves: Sequence[Any], fixes_extents: bool) -> None:
        self._name, self._steps, self._leaves, self._fixes_extents = script.name, recipe.steps, leaves, fixes_extents
        self._asks_identity = recipe.setting.usage.asks_identity

    def lines(self, options: Options) -> Iterator[str]:
        for each in fields(options):  # and not the dispatcher's identity, so that like functions share a graph
            yield f"if {self._differs(f'v0.options.{each.name}', getattr(options, each.name))}: return"
        for slot, step in enumerate(self._steps):
            if step.form is Form.ERROR:
                raise UnrepeatableError
            if _is_settled(step):
                continue
            if step.first != slot and step.read[:3] == self._steps[step.first].read[:3]:  # no property has changed it
                yield f"v{slot} = v{step.first}"
            else:
                yield f"v{slot} = {self._read(slot, step)}"
                yield f"if {self._test(slot, step)}: return"
        yield from [f"if {test}: return" for test in self._coincidences()]

    def _read(self, slot: int, step: Step) -> str:
        function, operands, *_ = step.read
        if function is None:
            return f"given[{slot - 1}]" if slot else "v0"
        if function is functions.cell_contents or self._reads_globals(step):
            return self._variable(step)
        if function is subjects.class_attribute:
            return self._class_attribute(step, *operands)
        if function is subjects._inherited:
            return self._inherited(step, *operands)
        if function is library_state.read and operands == ("torch.is_grad_enabled",):
            return f"{self._name(torch.is_grad_enabled)}()"
        names = [f"v{each}" if type(each) is Slot else self._constant(each) for each in operands]
        return self._spelling(step).format(*names, all=", ".join(names), function=self._name(function))

    def _reads_globals(self, step: Step) -> bool:
        holder = step.read.operands[0]
        return type(holder) is Slot and _is_namespace(self._steps[holder])

    def _variable(self, step: Step) -> str:
        holder, name = step.read.operands[0], step.name
        is_global = step.read.function is dict.get and name == step.read.operands[1] and name.isidentifier()
        if not (is_global or step.read.function is functions.cell_contents):
            raise UnrepeatableError
        if step.value is ABSENT and not (is_global and hasattr(builtins, name)):
            raise UnrepeatableError
        function = self._steps[holder].read.operands[0] if is_global else holder
        return f"{self._name(variable_of)}(v{function}, {name!r}, {is_global})"

    def _class_attribute(self, step: Step, kind: type, name: str, after: type | None) -> str:
        found = subjects.class_attribute(kind, name, after)
        if after is None and getattr(kind, name, ABSENT) is found:
            return f"getattr({self._name(kind)}, {name!r}, {self._name(ABSENT)})"
        owner = next((base for base in kind.__mro__ if vars(base).get(name) is found), kind)
        return f"{self._name(owner)}.__dict__.get({name!r}, {self._name(ABSENT)})"

    def _inherited(self, step: Step, holder: Slot, after: type, name: str) -> str:
        """PyTorch can only call what `super()` gives, so the method is put together from its parts."""
        bases = self._steps[holder].kind.__mro__
        owner = next((base for base in bases[bases.index(after) + 1 :] if name in vars(base)), None)
        if step.kind not in (MethodType, partial) or isinstance(vars(owner)[name], classmethod | property):
            raise UnrepeatableError
        make = _Method if step.kind is MethodType else partial
        return f"{self._name(make)}({self._name(owner)}.{name}, v{holder})"

    def _spelling(self, step: Step) -> str:
        function, (holder, *others), *_ = step.read
        if function is getattr and others[0] == "args" and step.kind is tuple:  # PyTorch 2.11 has a partial's as a list
            return "tuple({0}.args)"
        if function is getattr and type(holder) is Slot and self._steps[holder].kind in (slice, range):
            return "getattr({0}, {1})"  # with a default, PyTorch cannot trace it
        if function in _SPELLINGS:
            return _SPELLINGS[function]
        if type(holder) is Slot:  # a container's subclass may have other methods than those which the trace took
            kind, name = self._steps[holder].kind, getattr(function, "__name__", "")
            if name in _OF_CONTAINERS and getattr(kind, name, None) is function:
                return _OF_CONTAINERS[name]
            if function is contents._members and kind.__iter__ is others[0].__iter__:  # type: ignore[attr-defined]
                return "tuple({0})"
        raise UnrepeatableError

    def _test(self, slot: int, step: Step) -> str:
        """An expression that is true if the read has found something else."""
        value = f"v{slot}"
        if step.form is Form.CONSTANT:
            is_builtin = step.value is ABSENT and self._reads_globals(step)
            return self._differs(value, getattr(builtins, step.name) if is_builtin else step.value)
        if step.first != slot:
            return f"not {self._name(_are_one)}({value}, v{step.first})"
        if step.form is Form.OBJECT and step.kind not in _TENSORS:
            kinds = _STAND_INS.get(step.kind, (step.kind,))
            return " and ".join(f"type({value}) is not {self._name(kind)}" for kind in kinds)
        if step.form is Form.OBJECT:
            raise UnrepeatableError
        if step.kind in (*_NUMBERS, str, type(None)):
            return self._differs(value, self._leaves[step.value])
        if step.kind not in _TENSORS:
            raise UnrepeatableError
        tensor = self._leaves[step.value]
        extents = (
            f"tuple({value}.shape) != {tuple(tensor.shape)}"
            if self._fixes_extents
            else f"{value}.ndim != {tensor.ndim}"
        )
        others = f"{value}.dtype != {self._name(tensor.dtype)} or {value}.device != {self._name(tensor.device)}"
        return f"type({value}) is not {self._name(step.kind)} or {extents} or {others}"

    def _differs(self, value: str, expected: Any) -> str:
        if type(expected) in _BY_VALUE:
            return f"type({value}) is not {self._name(type(expected))} or {value} != {self._constant(expected)}"
        return f"{value} is not {self._constant(expected)}"

    def _constant(self, value: Any) -> str:
        """PyTorch would take a global number for one that may change."""
        if type(value) is float:
            return f"float('{value}')"
        if type(value) is tuple:
            return f"({''.join(f'{self._constant(each)}, ' for each in value)})"
        return repr(value) if type(value) in (int, bool, type(None)) else self._name(value)

    def _coincidences(self) -> Iterator[str]:
        """Tests of whether two objects that the function has told apart are one now."""
        compares = self._asks_identity or any(
            step.read.function is subjects.class_attribute and step.read.operands[1] in _COMPARISONS
            for step in self._steps
        )
        groups = defaultdict(list)
        for slot, step in enumerate(self._steps):
            is_tensor = step.kind in _TENSORS
            is_object = step.form is Form.OBJECT and step.kind.__eq__ is object.__eq__
            if step.first == slot and (self._asks_identity if is_tensor else compares and is_object):
                groups[step.kind].append(f"v{slot}")
        for group in groups.values():
            if len(group) > 1:
                yield f"len({{{', '.join(group)}}}) < {len(group)}"


def _are_one(first: Any, second: Any) -> bool:
    """To PyTorch's tracer, numbers and tuples have no identity."""
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(_are_one(*pair) for pair in zip(first, second))
    return first == second if type(first) in _BY_VALUE else first is second


def _is_namespace(step: Step) -> bool:
    return step.read.function is getattr and step.read.operands[1] == "__globals__"


def _is_settled(step: Step) -> bool:
    """Whether the read needs no guard: it finds part of a library, or what the function's code already decides."""
    function, (holder, *_), *_ = step.read
    if function in _NEEDLESS or _is_namespace(step):
        return True
    if step.form is not Form.CONSTANT or type(holder) is Slot:
        return False
    if isinstance(holder, type):
        return is_library_class(holder) or isinstance(step.value, C_METHODS) or step.kind.__name__ == "_tuplegetter"
    if not isinstance(holder, ModuleType):
        return False
    is_patchable = holder.__name__.startswith("torch") and step.kind in (FunctionType, BuiltinFunctionType)
    return not is_patchable and (callable(step.value) or isinstance(step.value, ModuleType))
