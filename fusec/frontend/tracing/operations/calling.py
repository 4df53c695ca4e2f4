"""What the libraries' calls have in common: their keywords, `out=`, and the refusal of what has no meaning here."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.operations.storing import store
from fusec.frontend.tracing.values import Operation, TracedArray

_KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "a_min": "min", "a_max": "max"}
_COMPUTED_IN_OUT = {
    *("sum", "prod", "mean", "trace", "cumsum", "cumprod", "cumulative_sum", "cumulative_prod"),
    *("nansum", "nanprod", "nanmean", "nancumsum", "nancumprod"),
}
"""The functions that compute in the dtype of `out`, unless they are given another."""


class UnknownForm(Exception):
    """Our function does not take these arguments, though the library's may."""


def call(
    name: str, function: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], may_retry: bool = False
) -> Any:
    """With `may_retry`, arguments that the function does not take raise UnknownForm, and are not yet refused."""
    keywords = {_KEYWORDS.get(keyword, keyword): value for keyword, value in kwargs.items()}
    args = [*args, *(keywords.pop(keyword) for keyword in ("input", "other") if keyword in keywords)]
    out = keywords.pop("out", None)
    out = out[0] if isinstance(out, tuple) else out
    if isinstance(out, TracedArray) and keywords.get("dtype") is None:
        if name in _COMPUTED_IN_OUT and len(args) <= 2:
            keywords["dtype"] = out.ir_dtype
        elif name == "einsum":
            keywords["out"] = out
    try:
        result = function(*args, **keywords)
    except TypeError as error:
        if mismatch := re.match(r"[\w.<>]+\(\) (?=got|takes|missing)", str(error)):  # names one of our own functions
            kind = UnknownForm if may_retry else FusecTypeError
            raise kind(f"this form of the call cannot be traced: {str(error)[mismatch.end() :]}") from None
        raise
    return result if out is None or result is out else store(out, result)


def untraceable(name: str) -> FusecTypeError:
    return FusecTypeError(f"{name} cannot be traced: call it outside the fused function")
