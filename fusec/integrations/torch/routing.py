"""Decides whether autograd, a tracer or the compiler must see a call. This file does not import PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.subclasses import is_symbolic_tensor
from fusec.runtime.arrays import PyTorch, library_of
from fusec.runtime.arrays.pytorch import are_operators_watched, is_transformed
from fusec.runtime.dispatch.dispatcher import Dispatcher, as_sequence
from fusec.support.forks import delaying_forks


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller, which must then go to `dynamo` in place of the dispatcher."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def is_tensor(value: Any) -> bool:
    return library_of(type(value)) is PyTorch


def require_gradients(values: Sequence[Any]) -> bool:
    """Whether autograd would record an operation on the values."""
    if not (torch := sys.modules.get("torch")) or not torch.is_grad_enabled():
        return False
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in values)


def route(dispatcher: Dispatcher, arguments: Sequence[Any], out: Any) -> Any:
    """Runs a call on tensors as an operator if a tracer or a mode is watching, or as a node if autograd is."""
    given = (*arguments, *as_sequence(out))
    needs_gradients = require_gradients(given)
    if needs_gradients and out is not None:
        raise FusecValueError(
            "out= cannot be used with tensors that require gradients: use the result that is returned, "
            "or call under torch.no_grad()"
        )
    tensors, may_write = [*filter(is_tensor, given)], getattr(dispatcher.source, "may_write", False)
    is_under_transform = sys.modules["torch"]._C._are_functorch_transforms_active()
    if (needs_gradients and is_under_transform) or any(map(is_transformed, tensors)):
        if may_write or out is not None:
            raise FusecTypeError(
                "torch.func and dual tensors cannot go through a call that writes to an argument or to out=: "
                "use the result that is returned"
            )
        return _transformed()(dispatcher, arguments)
    if len({each.is_meta for each in tensors if each.ndim or each.is_meta or out is not None}) > 1:
        raise FusecValueError("some tensors are on the meta device and others have data: move them to one device")
    if are_operators_watched() or any(is_symbolic_tensor(type(each)) or each.is_meta for each in tensors):
        if may_write:
            raise FusecTypeError(
                "PyTorch's tracers and modes cannot record a fused function that writes to its arguments"
            )
        return _as_operator()(dispatcher, arguments, out)
    if needs_gradients:
        return (_with_writes() if may_write else _as_node())(dispatcher, arguments)
    return dispatcher.run_settled(arguments, out)


# Each of these imports once, because an import statement would add a microsecond to every training step.
@cache
@delaying_forks
def _as_operator() -> Callable[..., Any]:
    from fusec.integrations.torch.operators import record

    return record


@cache
@delaying_forks
def _as_node() -> Callable[..., Any]:
    from fusec.integrations.torch.autograd import as_node

    return as_node


@cache
@delaying_forks
def _with_writes() -> Callable[..., Any]:
    from fusec.integrations.torch.writes import with_writes

    return with_writes


@cache
@delaying_forks
def _transformed() -> Callable[..., Any]:
    from fusec.integrations.torch.transforms import transformed

    return transformed
