"""A call as one operator in a graph of `torch.compile`. It is imported when the first such call is traced.

PyTorch traces `call`, `notation` and what they call, but for the functions that are marked as constant.
Those take only plain values, so they find the user's objects in the registry, or among the examples that were shown.

A fused function's reads are repeated in the traced code, where PyTorch guards them. If they cannot be, but find no
array, the operator makes them on each run. Any other call runs between two graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusec.frontend.modes import SavedModes
from fusec.frontend.tracing import TracedFunction
from fusec.integrations.torch import operators as torch_operators
from fusec.integrations.torch import variables
from fusec.integrations.torch.choices import may_choose_by_extents
from fusec.integrations.torch.reads import site_of_reads
from fusec.integrations.torch.registry import FUNCTIONS, NOTATIONS
from fusec.integrations.torch.sites import Site, new_site, site_named
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.support.structures import ARRAY, Nest

Outline = tuple[str, Any]
"""An argument in plain values: a tensor or an object by its number, a container by its items, or a constant."""

_MAX_DEPTH = 10
"""A list or a dataclass may hold itself."""


class _BySite:
    """Has a value under each site's name. PyTorch guards attributes one by one, but a dict as a whole."""


_STRUCTURES, _REPEATS = _BySite(), _BySite()


def call(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Puts a Function's call into the graph if it can. Any `out` is among the keywords."""
    if kwargs.get("out") is None and torch.compiler.is_dynamo_compiling():  # PyTorch may have given up on this frame
        values: list[Any] = [dispatcher]
        tensors: list[torch.Tensor] = []
        sketch = _sketch((args, kwargs), values)
        variables.show(values)
        if name := _site_of_reads(sketch):
            if found := getattr(_REPEATS, name)(dispatcher, (*args, *kwargs.values())):
                return _results(name, found)
        elif (outlines := _outlines(args, kwargs, tensors)) and tensors:
            variables.show(tensors)
            name, fixes_extents = _site_of_function(dispatcher.token, outlines)
            if name:
                return _results(name, _with_fixed_extents(tensors) if fixes_extents else tensors)
    return outside_the_graph(dispatcher, *args, **kwargs)


def notation(
    name: str, args: tuple[Any, ...], keywords: Mapping[str, Any], settings: Mapping[str, Any], out: Any
) -> Any:
    """Puts a call of `einsum` or `ncon`, whichever `name` says, into the graph if it can."""
    tensors: list[torch.Tensor] = []
    outlines, chosen = _outlines(args, {**keywords, **settings}, tensors), _outline(tuple(settings.items()), [])
    if out is None and tensors and outlines and chosen:
        return _results(_site_of_notation(name, outlines, chosen), tensors)
    return outside_the_graph(NOTATIONS[name].function, *args, out=out, **keywords, **settings)


@torch.compiler.disable(reason="a fusec call writes to an argument or to out=, or reads what PyTorch cannot guard")
def outside_the_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _with_fixed_extents(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    for tensor in tensors:
        for extent in tensor.shape:
            guard_scalar(extent)
    return tensors


def _results(name: str, tensors: list[torch.Tensor]) -> Any:
    variables.show_fakes(tensors)
    results = torch_operators.call(_name_to_record(name), tensors)
    kind = _kind_of_results(name)
    if kind == "nested":
        return getattr(_STRUCTURES, name).around(results)
    return results[0] if kind == "array" else tuple(results)


def _outlines(args: tuple[Any, ...], kwargs: Mapping[str, Any], tensors: list[Any]) -> tuple[Outline, Outline] | None:
    positional, named = _outline(args, tensors), _outline(tuple(kwargs.items()), tensors)
    return (positional, named) if positional and named else None


def _outline(value: Any, tensors: list[Any]) -> Outline | None:
    """Outlines a value, and adds its tensors to the list. Gives None for a value that has no outline."""
    if isinstance(value, torch.Tensor):
        if type(value) not in (torch.Tensor, torch.nn.Parameter):  # it may have arithmetic of its own
            return None
        for number, known in enumerate(tensors):
            if known is value:
                return "tensor", number
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, (list, tuple)):
        items = tuple([_outline(item, tensors) for item in value])
        return ("list" if isinstance(value, list) else "tuple", items) if all(items) else None
    if isinstance(value, (int, float)):
        return "constant", guard_scalar(value)
    is_plain = value is None or value is ... or isinstance(value, (complex, str, torch.dtype))
    return ("constant", value) if is_plain else None


def _filled(outline: Outline, tensors: Sequence[Any]) -> Any:
    kind, content = outline
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_filled(item, tensors) for item in content)
    return tensors[content] if kind == "tensor" else content


@dataclass(frozen=True)
class _Spread:
    """Calls a function with the tensors put back among its other arguments."""

    positional: Outline
    named: Outline

    def __call__(self, function: Callable[..., Any], /, *tensors: Any) -> Any:
        return function(*_filled(self.positional, tensors), **dict(_filled(self.named, tensors)))


def _sketch(value: Any, values: list[Any], depth: int = 0) -> Outline:
    """Takes apart what the traced code may have made, which has no real object yet. All else goes to the list."""
    kind = _kind_of_container(type(value)) if depth < _MAX_DEPTH else ""
    if kind in ("list", "tuple"):
        return kind, tuple([_sketch(item, values, depth + 1) for item in value])
    if kind == "dict":
        return kind, _sketch(list(value.items()), values, depth)
    if kind == "namedtuple":
        return kind, _sketch((type(value), tuple(value)), values, depth)
    values.append(value)
    whole = "value", len(values) - 1
    if kind == "dataclass":
        items = [(each.name, getattr(value, each.name)) for each in fields(value) if hasattr(value, each.name)]
        return kind, ("tuple", (whole, _sketch(items, values, depth)))
    return whole


@torch.compiler.assume_constant_result
def _kind_of_container(cls: type) -> str:
    if cls in (list, tuple, dict):
        return cls.__name__
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    return (
        "dataclass"
        if is_dataclass(cls) and cls.__new__ is object.__new__ and not issubclass(cls, torch.nn.Module)
        else ""
    )


def _example(sketch: Outline, values: Sequence[Any]) -> Any:
    kind, content = sketch
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_example(item, values) for item in content)
    if kind == "value":
        return values[content]
    if kind == "dict":
        return dict(_example(content, values))
    model, items = _example(content, values)
    if kind == "namedtuple":
        return tuple.__new__(model, items)
    record = object.__new__(type(model))
    for name, item in [*getattr(model, "__dict__", {}).items(), *items]:
        object.__setattr__(record, name, item)
    return record


@torch.compiler.assume_constant_result
def _site_of_reads(sketch: Outline) -> str:
    """The name of a site that takes all the tensors that the call reads. It is empty if PyTorch cannot guard that."""
    dispatcher, *_ = values = variables.examples()
    is_traced = dispatcher.token in FUNCTIONS and hasattr(dispatcher.source, "function")
    if not (is_traced and (found := site_of_reads(dispatcher, *_example(sketch, values)))):
        return ""
    setattr(_REPEATS, *found)
    return found[0]


@torch.compiler.assume_constant_result
def _site_of_function(token: str, spread: tuple[Outline, Outline]) -> tuple[str, bool]:
    """The name of a site that reads for itself on each run, and whether it is only for the present extents.

    The name is empty for a Plan, and for a function that captures an array.
    """
    examples = tuple(variables.examples())
    if (dispatcher := FUNCTIONS.get(token)) is None or any(each is variables.UNKNOWN for each in examples):
        return "", False
    source = TracedFunction(partial(_Spread(*spread), dispatcher))
    if not source.depends_only_on_values(examples):
        return "", False
    name = new_site(Site(dispatcher.derived(source, dispatcher.options), SavedModes.now()))
    return name, may_choose_by_extents(source.arguments(examples, {})[-1])


@torch.compiler.assume_constant_result
def _site_of_notation(name: str, spread: tuple[Outline, Outline], settings: Outline) -> str:
    source = TracedFunction(partial(_Spread(*spread), NOTATIONS[name].function))
    model = NOTATIONS[name].dispatcher(**dict(_filled(settings, ())))
    dispatcher = model.derived(source, model.options, "F" if model.order == "F" else "C")
    return new_site(Site(dispatcher, SavedModes.now()))


@torch.compiler.assume_constant_result
def _name_to_record(name: str) -> str:
    """An exported program holds the chain itself in the place of the name."""
    return torch_operators.name_to_record(name, variables.examples(), None)


@torch.compiler.assume_constant_result
def _kind_of_results(name: str) -> str:
    """Whether the site gives an array, a tuple of arrays or more, which is known once its operator has been traced."""
    structure = site_named(name).structure
    if isinstance(structure, Nest) and structure.make is tuple and set(structure.parts) == {ARRAY}:
        return "tuple"
    if structure is ARRAY:
        return "array"
    setattr(_STRUCTURES, name, structure)
    return "nested"
