"""The names of dtypes, and conversions between them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.ir.dtypes import BY_NAME, DType, promote
from fusec.ir.expr import Const, Expr, apply, cast, identity

CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
SCALARS = (int, float, complex, np.generic)
_PYTHON_DTYPES = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT64, complex: DType.COMPLEX128}
KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def as_dtype(spelling: Any) -> DType:
    """The DType for anything that NumPy or PyTorch takes as a dtype."""
    if isinstance(spelling, DType):
        return spelling
    name = str(spelling).removeprefix("torch.")
    try:
        return BY_NAME[name if name in BY_NAME else np.dtype(spelling).name]
    except (KeyError, TypeError, ValueError, SyntaxError):
        raise FusecTypeError(f"dtype {name} is not supported; these are: {', '.join(BY_NAME)}") from None


dtype_of = cache(as_dtype)
"""The DType for the `dtype` of an array."""


def is_scalar(value: Any) -> bool:
    return issubclass(type(value), SCALARS)


def scalar_dtype(value: Any) -> DType:
    """The dtype that a Python or NumPy scalar has as an array."""
    if isinstance(value, np.generic):
        return as_dtype(value.dtype)
    return next(dtype for kind, dtype in _PYTHON_DTYPES.items() if isinstance(value, kind))


def promote_weakly(dtype: DType, scalar: DType) -> DType:
    """The type of an array combined with a Python scalar, whose kind counts but whose size does not."""
    if KIND_ORDER[scalar.kind] <= KIND_ORDER[dtype.kind]:
        return dtype
    return promote(dtype, DType.COMPLEX64 if dtype.kind == "f" else scalar)


def can_cast(source: DType, target: DType, casting: str) -> bool:
    if source is target or casting == "unsafe":
        return True
    if casting == "same_kind":
        return "buifc".index(source.kind) <= "buifc".index(target.kind)
    return casting == "safe" and promote(source, target) is target


def convert(value: Expr, dtype: DType) -> Expr:
    """Converts a value as `astype` does."""
    if value.dtype.kind == "c" and dtype.kind == "b":
        return apply("not_equal", value, Const(0, value.dtype))
    if value.dtype.kind == "c" and dtype.kind != "c":
        value = apply("real", value)
    return value if value.dtype is dtype else cast(cast(value, value.dtype.arithmetic), dtype)


def for_kinds(kinds: str, operator: str, otherwise: Callable[..., Expr]) -> Callable[..., Expr]:
    """A formula that applies `operator` to these kinds of dtype, and `otherwise` to the rest."""
    return lambda *values: apply(operator, *values) if values[0].dtype.kind in kinds else otherwise(*values)


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype or of bool."""
    return int(identity("maximum", dtype).value.real), int(identity("minimum", dtype).value.real)


def fits(number: int, dtype: DType) -> bool:
    least, most = limits(dtype)
    return least <= number <= most


def select(condition: Expr, chosen: Expr, otherwise: Expr, dtype: DType) -> Expr:
    """One of two values, as a `dtype`. The IR selects among halves as float32."""
    wide = dtype.arithmetic
    return cast(apply("select", condition, cast(chosen, wide), cast(otherwise, wide)), dtype)


def widened(value: Expr, dtype: DType) -> Expr:
    """Rounds the value to `dtype`, and then widens it to the dtype of its arithmetic."""
    return cast(convert(value, dtype), dtype.arithmetic)
