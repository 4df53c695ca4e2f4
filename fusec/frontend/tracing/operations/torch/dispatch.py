"""Finds what one of PyTorch's functions, methods or operators means on traced values, and calls that."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecValueError
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.operations.calling import UnknownForm, untraceable
from fusec.frontend.tracing.operations.creation import array_of
from fusec.frontend.tracing.operations.torch import names as torch_names
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Operation, TracedArray, is_number

_IN_PLACE = re.compile(r"[a-z]\w*_|__i(and|or|xor|lshift|rshift|floordiv|mod|pow)__|__setitem__")


def call_by_name(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_method: bool = False) -> Any:
    """Traces `torch.name`, or the tensor's method of that name."""
    return _call(name, args, kwargs, is_method, lambda torch: getattr(torch.Tensor if is_method else torch, name))


def _call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_method: bool, find: Operation) -> Any:
    """Takes the call from the table if that has this form of it. Else PyTorch runs the function that `find` gives."""
    args, kwargs = _traced_tensors(args), {keyword: _traced_tensors(value) for keyword, value in kwargs.items()}
    if _is_name(name):
        with suppress(UnknownForm):
            return torch_names.call(torch_names.ALIASES.get(name, name), args, kwargs, is_method)
    if not recording().is_torch:
        raise untraceable(f"torch.{name}")
    from fusec.frontend.tracing.operations.torch.aten import dispatch  # most traces never need it

    return dispatch.call(find(sys.modules["torch"]), args, kwargs)


def _traced_tensors(value: Any) -> Any:
    """Traced arrays take the place of the tensors that the function has made from plain numbers."""
    if type(value) in (list, tuple):
        return type(value)(map(_traced_tensors, value))
    return array_of(value) if constants.is_tensor(value) else value


def _is_name(name: str) -> bool:
    return name in torch_names.FUNCTIONS or name in torch_names.ALIASES


def call_operator(name: str, values: Sequence[Any]) -> TracedArray:
    first = values[0][()] if type(values[0]) is np.ndarray and not values[0].shape else values[0]
    if is_number(first) and name == "divide":  # as `Tensor.__rtruediv__` does, which rounds twice
        return call_by_name("mul", [call_by_name("reciprocal", values[1:], {}), first], {})
    # A CPU keeps only a second operand unrounded, and `Tensor.__rmul__` makes the number that one.
    operands = [values[1], first] if is_number(first) and name == "multiply" else [first, *values[1:]]
    return call_by_name(torch_names.OPERATORS.get(name, name), operands, {})


def call_function(function: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces what PyTorch has handed to `__torch_function__`."""
    name = function.__name__
    if _IN_PLACE.fullmatch(name) and constants.is_tensor(args[0]):
        # PyTorch would take a TypeError from `+=` for a reason to try `+` instead.
        raise FusecValueError("changing this constant in place cannot be traced: write `a = a + b` for `a += b`")
    return _call(name, args, kwargs, getattr(function, "__qualname__", "").startswith("Tensor"), lambda torch: function)


def call_in_place(name: str, target: TracedArray, other: Any) -> TracedArray:
    if name == "matmul":  # tensors have no `@=`, so Python makes a new one
        return call_by_name(name, [target, other], {})
    return call_by_name(f"{torch_names.OPERATORS.get(name, name)}_", [target, other], {})


def property_named(name: str) -> Operation | None:
    return torch_names.PROPERTIES.get(name)


def method_named(name: str) -> Operation | None:
    """The method takes the sequence of its arguments, of which the tensor is the first, and its keywords."""
    is_method = _is_name(name) or (recording().is_torch and callable(getattr(sys.modules["torch"].Tensor, name, None)))
    return partial(call_by_name, name, is_method=True) if is_method else None
