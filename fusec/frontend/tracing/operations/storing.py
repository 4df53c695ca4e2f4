"""Results that go into an existing array, by `out=` or by an in-place operator."""

from __future__ import annotations

from typing import Any

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.rules import rules
from fusec.frontend.tracing.context.handlers import eager_too
from fusec.frontend.tracing.operations.creation import astype
from fusec.frontend.tracing.operations.elementwise import where
from fusec.frontend.tracing.operations.indexing import write
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray


def store(out: Any, result: TracedArray, mask: Any = True, may_broadcast: bool = False) -> TracedArray:
    """Writes the result to `out` where the mask is true. Only NumPy's ufuncs may broadcast their results."""
    if not isinstance(out, TracedArray):
        raise FusecTypeError("only arguments, and arrays from zeros() and the like, can take a traced result in place")
    source, target = result.ir_dtype, out.ir_dtype
    if not rules().can_store(source, target):
        error = FusecTypeError(f"a {source} result cannot be stored in place in a {target} array")
        raise error if recording().is_torch else eager_too(error)
    if result.ndim > out.ndim or (result.shape != out.shape and not may_broadcast):
        raise FusecValueError(f"a result of shape {result.shape} cannot be stored in an array of shape {out.shape}")
    write(out, result if mask is True else where(mask, astype(result, target), out))
    return out
