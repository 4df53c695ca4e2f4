"""Casts that are written as calls of NumPy's scalar types, such as `np.float32(x)`.

A type would ask a traced array for its values. It is also a dtype and a class, so only a call gets a substitute.
"""

from __future__ import annotations

import dis
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

import numpy as np

from fusec.frontend.tracing.values import Operation, has_array

_CALLING = {"PRECALL", "KW_NAMES", "CALL", "CALL_KW", "CALL_FUNCTION_EX"}


def cast_for(value: Any, frame: FrameType, asarray: Operation) -> Operation | None:
    """The substitute, if the value is a scalar type that the frame is loading to call. `asarray` is the traced one."""
    is_type = isinstance(value, type) and issubclass(value, np.number | np.bool_)
    return partial(_cast, value, asarray) if is_type and _is_callee(frame.f_code, frame.f_lasti) else None


def _cast(kind: type, asarray: Operation, *args: Any) -> Any:
    if len(args) != 1 or not has_array(args):
        return kind(*args)
    array = asarray(args[0], kind)
    return array if array.shape else array[()]


@lru_cache(maxsize=1024)
def _is_callee(code: CodeType, offset: int) -> bool:
    """Whether the attribute that is loaded here is called at once. The call's text then starts where its own does."""
    steps = [step for step in dis.get_instructions(code) if step.offset >= offset and step.opname != "PUSH_NULL"]
    load, *later = steps
    start = _start(load)
    user = next((step for step in later if _start(step) == start and step.opname != "EXTENDED_ARG"), None)
    return load.opname in ("LOAD_ATTR", "LOAD_METHOD") and None not in start and bool(user and user.opname in _CALLING)


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
