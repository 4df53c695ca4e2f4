"""Copies of objects from outside. They belong to the function, which may change them."""

from __future__ import annotations

import copy
from types import FunctionType, MemberDescriptorType
from typing import Any

from fusec.frontend.tracing.capture.contents import PLAIN
from fusec.frontend.tracing.capture.views import is_view, is_written_in_python, subject_of, unfollowable

_OWN_WAYS = ("__reduce__", "__getnewargs_ex__", "__getattribute__")


def shallow_copy(value: Any) -> Any:
    """Takes the place of `copy.copy`, which would ask the view's own class."""
    if is_view(value) and (subject := subject_of(value)).kind in PLAIN:
        return value if subject.kind in (tuple, frozenset) else value.copy()
    method = is_view(value) and subject.method(value, "__copy__")
    return method() if method else copy.copy(value)


def reduced(view: Any, protocol: int) -> Any:
    """Takes the place of `object.__reduce_ex__`, by which the module `copy` takes an object apart."""
    subject = subject_of(view)
    if (kind := subject.kind) is FunctionType:
        return subject.name  # which says that it is its own copy
    is_default = not any(is_view(subject.of_class(name)) for name in _OWN_WAYS)
    is_rebuilt = issubclass(kind, tuple) or not issubclass(kind, (str, *PLAIN))
    if not (is_default and is_rebuilt and is_written_in_python(kind)):
        raise unfollowable(f"a copy of {subject.name}")
    cls = subject.seen_class()
    new = cls.__new__, (cls, *getattr(view, "__getnewargs__", tuple)())
    if is_view(subject.of_class("__getstate__")):
        return *new, view.__getstate__()
    names = [name for base in kind.__mro__ for name, each in vars(base).items() if type(each) is MemberDescriptorType]
    slots = {name: getattr(view, name) for name in names if name != "__dict__" and hasattr(view, name)}
    own = dict(vars(view)) if kind.__dictoffset__ else None
    return *new, (own, slots) if slots else own or None
