"""Sets the transforms of `torch.func` aside while a function is traced. They would wrap each tensor that it makes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

_set_aside: ContextVar[list[Any] | None] = ContextVar("set_aside", default=None)


@contextmanager
def outside_transforms() -> Iterator[None]:
    if not (torch := sys.modules.get("torch")) or not torch._C._are_functorch_transforms_active():
        yield
        return
    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack() as stack:
        token = _set_aside.set(stack)
        try:
            yield
        finally:
            _set_aside.reset(token)


def inside_transforms() -> AbstractContextManager[Any]:
    """Brings them back for a property, which computes with the real tensors."""
    if not (stack := _set_aside.get()):
        return nullcontext()
    return sys.modules["torch"]._functorch.pyfunctorch.temporarily_restore_interpreter_stack(stack)
