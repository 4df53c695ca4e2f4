"""Traces any of PyTorch's functions by the operators that it calls.

PyTorch parses the arguments, applies autocast and takes composite operators apart. Its Python decompositions and its
meta kernels are not used, since they import SymPy and its compiler.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import DispatchKey  # type: ignore[attr-defined]

from fusec.errors import FusecError, FusecTypeError, FusecValueError
from fusec.frontend.modes import tensor_device
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.operations.calling import UnknownForm
from fusec.frontend.tracing.operations.creation import full
from fusec.frontend.tracing.operations.storing import store
from fusec.frontend.tracing.operations.torch import names as torch_names
from fusec.frontend.tracing.operations.torch.aten import (  # noqa: F401  (each enters its kernels)
    grids,
    layers,
    losses,
    pointwise,
    products,
    resampling,
    shapes,
    special,
    statistics,
    subscripting,
    windows,
)
from fusec.frontend.tracing.operations.torch.aten.kernels import KERNELS, require_when_run
from fusec.frontend.tracing.operations.torch.aten.placeholders import Placeholders, autocast
from fusec.frontend.tracing.operations.torch.aten.refusals import LEFT_OUT, refusal
from fusec.frontend.tracing.values import Operation, TracedArray, arrays_in

_FACTS = {"result_type", "is_same_size", "is_signed", "element_size", "nelement", "ndimension"}
"""The functions that call no operator, and whose answer for a placeholder holds for the real tensor."""
_CHECKS = {"gaussian_nll_loss": "a variance is negative"}
"""The functions that branch on values only to raise an error, with its cause."""
_IGNORED_KEYWORDS = {"layout", "pin_memory", "memory_format", "non_blocking", "implicit", "path"}
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_NOT_UNDER_AUTOCAST = {"lstm", "gru", "rnn_tanh", "rnn_relu", "cov"}
"""Their dtypes under autocast come from steps that a trace does not take, such as those of a vendor's library."""

_EXPLICIT_COMPOSITES = {
    *("celu", "dist", "addr", "conv_tbc", "affine_grid_generator", "binary_cross_entropy_with_logits"),
    *("rot90", "block_diag", "diag_embed", "pixel_shuffle", "pixel_unshuffle", "new_full", "fill", "zero"),
}
"""PyTorch makes these of other operators too, but has formulas for their gradients. Those agree with the parts'."""


def call(function: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = function.__name__
    if name in LEFT_OUT or name.removesuffix("_") in LEFT_OUT:
        raise refusal(name)
    placeholders = Placeholders(partial(_trace, name))
    try:
        result = placeholders.run(function, args, kwargs)
    except FusecError:
        raise
    except (RuntimeError, AssertionError) as error:
        raise FusecValueError(f"{name} cannot be traced with these arguments: {error}") from None
    is_passed_through = isinstance(function, FunctionType) and isinstance(result, TracedArray)
    if not (placeholders.has_run_operator or is_passed_through or name in _FACTS):
        raise refusal(name)
    return result


def _trace(caller: str, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces one operator. `caller` is the function that the user has called."""
    name, device, trace = operator.overloadpacket.__name__, tensor_device() or "cpu", partial(_trace, caller)
    if name == "is_nonzero" and caller in _CHECKS:
        require_when_run(args[0].logical_not(), _CHECKS[caller])
        return False
    if name == "_is_all_true":  # by which `torch.distributions` validates its arguments
        require_when_run(args[0], "a value is outside its distribution's domain")
        return full((), True)
    if name in LEFT_OUT:
        raise refusal(name, caller)
    if torch.is_autocast_enabled(device) and name in _NOT_UNDER_AUTOCAST:
        raise FusecTypeError(f"torch.{name} cannot be traced under autocast: turn that off around it")
    if torch.is_autocast_enabled(device) and operator.has_kernel_for_dispatch_key(_AUTOCAST_KEYS[device]):
        return Placeholders(trace, applies_autocast=True).run(operator, args, kwargs)
    outs = [each.name for each in operator._schema.arguments if each.is_out]
    plain = {key: value for key, value in kwargs.items() if key not in _IGNORED_KEYWORDS and key not in outs}
    # The overload `vec` only works out an interpolation's shape.
    if operator._overloadname == "vec" or (result := _by_tables(name, args, plain)) is None:
        return _by_parts(caller, operator, args, kwargs)
    if outs:
        stored = [store(kwargs[key], each) for key, each in zip(outs, arrays_in(result), strict=True)]
        return stored[0] if len(stored) == 1 else tuple(stored)
    return result


def _by_tables(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The operator's result, or None if no table has this form of it."""
    if name in KERNELS:
        with autocast(False):
            return KERNELS[name](*args, **kwargs)
    if name in torch_names.FUNCTIONS and name != "to":
        with suppress(UnknownForm):
            return torch_names.call(name, args, kwargs)
    return None


def _by_parts(caller: str, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name, trace = operator.overloadpacket.__name__, partial(_trace, caller)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if not (is_random or arrays_in([*args, *kwargs.values()])):
        return TracedArray.of(constants.operand(operator(*args, **{**kwargs, "device": "cpu"})))
    keys = [DispatchKey.CompositeImplicitAutograd]
    if name in _EXPLICIT_COMPOSITES:
        keys += [DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional]
    for key in keys:
        # The operator's own `has_kernel_for_dispatch_key` would count the forms that are written in Python.
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            return Placeholders(trace).run(partial(operator._op_dk, key), args, kwargs)
    if is_random and name.removesuffix("_") not in KERNELS:
        raise refusal("rand", caller)
    if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
        result = Placeholders(trace).run(getattr(torch.ops.aten, name[:-1]), args, kwargs)
        return result if torch.Tag.inplace_view in operator.tags else store(args[0], result)
    if name.endswith("_copy") and hasattr(torch.ops.aten, name.removesuffix("_copy")):
        views = Placeholders(trace).run(getattr(torch.ops.aten, name.removesuffix("_copy")), args, kwargs)
        return [each.clone() for each in views] if isinstance(views, list) else views.clone()
    raise refusal(name, caller)
