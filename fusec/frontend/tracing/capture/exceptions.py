"""The user's classes of exceptions. Python needs the real ones, so their methods run unobserved."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from fusec.frontend.casting import is_scalar
from fusec.frontend.tracing.capture.trust import is_fixed, is_trusted
from fusec.frontend.tracing.context.usage import names_in


def rebuilt(kind: type[BaseException], text: str) -> BaseException:
    """An error like one that a read has raised. The original would keep its frames alive."""
    return kind.__new__(kind, text)


def spelled_attributes(cls: type) -> str:
    return repr([(name, each) for name, each in _attributes(cls) if not name.startswith("__")])


def changeable_name(cls: type, may_be_caught: bool) -> str | None:
    """An attribute that is no constant, or a variable that a method reads. Methods that make text are left out."""
    for name, each in _attributes(cls):
        method = getattr(each, "fget", None) or getattr(each, "__func__", each)
        if not (name.startswith("__") or isinstance(method, FunctionType) or is_scalar(each) or is_fixed(each)):
            return f"{cls.__name__}.{name}"
        if may_be_caught and isinstance(method, FunctionType) and name not in ("__str__", "__repr__"):
            code, scope = method.__code__, method.__globals__
            names = {name for name in names_in(code) if name in scope and not _is_code_of_library(scope[name])}
            if names := names.union(code.co_freevars) - {"__class__", "__name__"}:
                return f"{min(names)}, which a method of {cls.__name__} reads,"
    return None


def _is_code_of_library(value: Any) -> bool:
    return hasattr(value, "__name__") and is_fixed(value)


def _attributes(cls: type) -> list[tuple[str, Any]]:
    return [item for base in cls.__mro__ if not is_trusted(base.__module__) for item in vars(base).items()]
