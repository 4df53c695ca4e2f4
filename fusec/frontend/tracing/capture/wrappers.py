"""Objects that convert to an array, but have ways of their own, as a dataset of h5py has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from fusec.frontend.tracing.capture import introspection
from fusec.frontend.tracing.capture.subjects import Outside
from fusec.frontend.tracing.capture.views import View
from fusec.frontend.tracing.context.locating import is_users
from fusec.frontend.tracing.values import TracedArray

_PROTOCOLS = ("getitem", "len", "iter", "contains", "call", "bool", "eq", "ne", "int", "float", "index")


class TracedWrapper(TracedArray):
    """It is the array to a library's functions, and the object itself to the user's code."""

    __slots__ = ("_view",)
    _view: View

    def __init__(self, array: TracedArray, subject: Outside) -> None:
        super().__init__(array.buffer, array.subscripts, array.shape, array.eager_origin)
        object.__setattr__(self, "_view", View(subject))

    def __getattribute__(self, name: str) -> Any:
        is_own = not name.startswith("__") and _is_asked_by_user()
        return getattr(super().__getattribute__("_view"), name) if is_own else super().__getattribute__(name)


def _is_asked_by_user() -> bool:
    frame = sys._getframe(2)
    return is_users(frame) or frame.f_globals is vars(introspection)


def _forwarded(name: str) -> Callable[..., Any]:
    def forward(self: TracedWrapper, /, *args: Any, **kwargs: Any) -> Any:
        if _is_asked_by_user():
            return getattr(View, name)(self._view, *args, **kwargs)
        return getattr(TracedArray, name)(self, *args, **kwargs)

    return forward


for _name in _PROTOCOLS:
    setattr(TracedWrapper, f"__{_name}__", _forwarded(f"__{_name}__"))
