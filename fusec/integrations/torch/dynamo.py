"""A call as one operator in a graph of `torch.compile`. It is imported when the first such call is traced.

PyTorch traces `call`, `notation` and what they call, but for the functions that are marked as constant.
Those take only plain values, so they find the user's function in the registry.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fusec.frontend.modes import SavedModes
from fusec.frontend.tracing import TracedFunction
from fusec.integrations.torch import operators as torch_operators
from fusec.integrations.torch.operators import Site, new_site, site_named
from fusec.integrations.torch.registry import FUNCTIONS, NOTATIONS
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.support.structures import ARRAY, Nest

Outline = tuple[str, Any]
"""An argument in plain values: a tensor by its number, a list or tuple by its items, or a constant."""


class _Structures:
    """Has each site's structure under its name. PyTorch guards attributes one by one, but a dict as a whole."""


_STRUCTURES = _Structures()


def call(dispatcher: Dispatcher, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Puts a Function's call into the graph if it can. Any `out` is among the keywords."""
    tensors: list[torch.Tensor] = []
    outlines = _outlines(args, kwargs, tensors)
    is_fresh = kwargs.get("out") is None
    if is_fresh and tensors and outlines and (name := _site_of_function(dispatcher.token, outlines, _types(tensors))):
        return _results(name, tensors)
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


@torch.compiler.disable(reason="a fusec call writes to an argument or to out=, or was given an object that holds state")
def outside_the_graph(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _types(tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], ...]:
    """What a function reads may depend on these. Its trace specialises the graph on the extents in any case."""
    return tuple([(tuple([guard_scalar(n) for n in each.shape]), each.dtype, each.device) for each in tensors])


def _results(name: str, tensors: list[torch.Tensor]) -> Any:
    results = torch_operators.call(name, tensors)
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


@torch.compiler.assume_constant_result
def _site_of_function(token: str, spread: tuple[Outline, Outline], types: tuple[tuple[Any, ...], ...]) -> str:
    """The name of a new site. It is empty for a Plan, and for a function that captures state, such as an array."""
    if (dispatcher := FUNCTIONS.get(token)) is None:
        return ""
    source = TracedFunction(partial(_Spread(*spread), dispatcher))
    examples = [torch.empty((), dtype=dtype, device=device).expand(shape) for shape, dtype, device in types]
    if not source.depends_only_on_values(tuple(examples)):
        return ""
    return new_site(Site(dispatcher.derived(source, dispatcher.options), SavedModes.now()))


@torch.compiler.assume_constant_result
def _site_of_notation(name: str, spread: tuple[Outline, Outline], settings: Outline) -> str:
    source = TracedFunction(partial(_Spread(*spread), NOTATIONS[name].function))
    model = NOTATIONS[name].dispatcher(**dict(_filled(settings, ())))
    dispatcher = model.derived(source, model.options, "F" if model.order == "F" else "C")
    return new_site(Site(dispatcher, SavedModes.now()))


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
