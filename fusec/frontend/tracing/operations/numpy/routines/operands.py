"""What the routines do with their arguments."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.checks import add_check
from fusec.frontend.tracing.context.locating import at_users_line
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.operations.creation import array_of, positions
from fusec.frontend.tracing.operations.elementwise import promoted
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import has_array, pinned

Array = Any
"""A traced array that is used as one of NumPy's, which a type checker cannot follow."""

_SCAN_ROUNDINGS = 32


def traced(value: Any) -> Array:
    return array_of(value)


def alike(*values: Any) -> list[Array]:
    """Numbers and arrays, as arrays of their common dtype."""
    return promoted(*values)


def counted(length: int) -> Array:
    """As `arange`, but never stored."""
    return positions([length], 0)


def known(value: Any, what: str) -> Any:
    """The real values of something that decides a shape."""
    if not has_array(value):
        return pinned(value)
    if (values := constants.known_values(array_of(value))) is None:
        raise FusecTypeError(
            f"{what} cannot be traced as data, since a shape depends on it: pass a tuple, or use where()"
        )
    return values


def raise_where(is_wrong: Array, cause: str) -> None:
    """Makes a call raise if any element is true, as it does for a subscript that is out of range."""
    if (values := constants.known_values(is_wrong := traced(is_wrong))) is None:
        add_check(recording().builder, is_wrong.any().operand.element, at_users_line(cause))
    elif values.any():
        raise FusecValueError(cause)


def require_sorted(table: Array, what: str) -> None:
    """NaN comes last. Floats may fall by a rounding error, as a running sum that is taken in blocks does."""
    earlier, later = table[:-1], table[1:]
    if table.dtype.kind == "f":
        wide = table.astype(table.ir_dtype.arithmetic)
        error = max(np.finfo(table.dtype).eps, _SCAN_ROUNDINGS * np.finfo(wide.dtype).eps)
        later = wide[1:] + float(error) * abs(wide).max(initial=0, where=np.isfinite(wide))
    raise_where(~(earlier <= later) & ~np.isnan(later), f"{what} must be in order")


def checked(index: Array, extent: int) -> Array:
    """The subscripts as int64. A call raises if one is negative, or not below the extent."""
    if index.dtype.kind not in "biu":
        raise FusecTypeError(f"indices must be integers, not {index.dtype}")
    raise_where((index < 0) | (index >= extent), f"an index is out of range for an extent of {extent}")
    return index.astype(np.int64)
