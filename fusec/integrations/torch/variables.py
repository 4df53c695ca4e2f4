"""What traced code needs and `torch.compile` has no public way to do. Only this file knows its tracer's variables."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.variables import UserFunctionVariable

UNKNOWN = object()
"""Stands for a value that does not exist until the graph runs."""


class _Shown(threading.local):
    def __init__(self) -> None:
        self.examples: list[Any] = []


_shown = _Shown()


def show(values: list[Any]) -> None:
    """In traced code, leaves an example of each value for `examples`. Unlike an argument, it costs no guard."""
    comptime(_keep_examples)


def show_fakes(values: list[torch.Tensor]) -> None:
    """Like `show`, but leaves PyTorch's own fake tensors, whose extents may be symbols."""
    comptime(_keep_fakes)


def _keep_fakes(context: ComptimeContext) -> None:
    _shown.examples = [each.node.meta["example_value"] for each in _local(context, "values").as_proxy()]


def examples() -> list[Any]:
    """An object is the real one, without the changes that the traced code has made. A tensor has no data."""
    found, _shown.examples = _shown.examples, []
    return found


def _keep_examples(context: ComptimeContext) -> None:
    tensors: dict[int, torch.Tensor] = {}
    _shown.examples = [_example(each.realize(), tensors) for each in _local(context, "values").items]


def _example(variable: Any, tensors: dict[int, torch.Tensor]) -> Any:
    if variable.is_tensor():
        fake = variable.as_proxy().node.meta["example_value"]
        return tensors.setdefault(id(fake), _like(fake, variable.python_type()))
    if hasattr(variable, "sym_num"):
        return _hint(variable.sym_num)
    return variable.as_python_constant() if variable.is_python_constant() else getattr(variable, "value", UNKNOWN)


def _like(fake: torch.Tensor, kind: type) -> Any:
    if kind not in (torch.Tensor, torch.nn.Parameter) or fake.layout != torch.strided:
        return UNKNOWN
    # An extent that depends on the data has no hint. The trace must then do for any, so one is as good as another.
    shape = [2 if (hint := _hint(each)) is UNKNOWN else hint for each in fake.shape]
    tensor = torch.empty((), dtype=fake.dtype, device=fake.device).expand(shape)
    return torch.Tensor._make_subclass(kind, tensor, fake.requires_grad)


def _hint(number: Any) -> Any:
    hint = number.node.hint if hasattr(number, "node") else number
    return UNKNOWN if hint is None else hint


def variable_of(function: Callable[..., Any], name: str, is_global: bool) -> Any:
    """In traced code, the free or global variable as the function would find it now.

    To go through `__closure__` or `__globals__` would miss, or upset, what PyTorch knows of the same variable.
    """
    read: Callable[[], Any] = _unknown
    comptime(_make_reader)
    return read()


def _unknown() -> Any:
    return UNKNOWN


def _make_reader(context: ComptimeContext) -> None:
    """The reader has the function's own source, so the guards are on the cells of whichever function is there."""
    variable, name = _local(context, "function"), _local(context, "name").as_python_constant()
    if isinstance(variable, UserFunctionVariable):
        function, is_global = variable.fn, _local(context, "is_global").as_python_constant()
        code = _code_of_reader(name, () if is_global else function.__code__.co_freevars)
        reader = FunctionType(code, function.__globals__, closure=None if is_global else function.__closure__)
        frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        frame.symbolic_locals["read"] = UserFunctionVariable(reader, source=variable.source)


@lru_cache(maxsize=1024)
def _code_of_reader(name: str, free: tuple[str, ...]) -> CodeType:
    declarations = "".join(f"nonlocal {each}; " for each in free)
    namespace: dict[str, Any] = {}
    exec(f"def outer({', '.join(free)}):\n def _read(): {declarations}return {name}\n return _read", namespace)
    return namespace["outer"](*free).__code__


def _local(context: ComptimeContext, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
