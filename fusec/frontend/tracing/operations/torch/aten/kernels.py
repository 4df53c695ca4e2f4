"""The table of the ATen operators that have no form in terms of others, or none that suits a trace.

A kernel takes its arguments as the operator's schema has them, and runs with autocast off.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias

from fusec.errors import FusecValueError
from fusec.frontend.checks import add_check
from fusec.frontend.rules import rules
from fusec.frontend.tracing.context.locating import at_users_line
from fusec.frontend.tracing.operations import constants, elementwise
from fusec.frontend.tracing.operations.creation import astype
from fusec.frontend.tracing.operations.elementwise import type_of
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Operation, TracedArray

Tensor: TypeAlias = Any
"""A traced array that is used through PyTorch's methods and operators, which a type checker cannot see."""

KERNELS: dict[str, Operation] = {}

where: Callable[..., Tensor] = elementwise.where


def kernel(*names: str) -> Callable[[Operation], Operation]:
    """Enters a function as the kernel of these operators, or else of the one that has its name."""

    def enter(function: Operation) -> Operation:
        KERNELS.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return enter


def require(condition: Any, message: str) -> None:
    """Refuses operands that PyTorch would reject."""
    if not condition:
        raise FusecValueError(message)


def require_when_run(is_right: Tensor, cause: str) -> None:
    """The trace goes on as if all elements were true, and a call raises if one is not."""
    if (values := constants.host_values(is_right)) is None:
        add_check(recording().builder, is_right.all().logical_not().operand.element, at_users_line(cause))
    else:
        require(values.all(), cause)


def rounded_once(function: Operation) -> Operation:
    """Computes in the common dtype of the tensors, and rounds a half only at the end."""

    @wraps(function)
    def compute(*args: Any, **kwargs: Any) -> TracedArray:
        dtype = rules().inexact(rules().common([type_of(each) for each in args if isinstance(each, TracedArray)]))
        wide = [astype(each, dtype.arithmetic, copy=False) if isinstance(each, TracedArray) else each for each in args]
        result = function(*wide, **kwargs)
        return astype(result, dtype, copy=False) if dtype.is_half else result

    return compute
