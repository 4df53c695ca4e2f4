"""Value classes that are quick to define and to build."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value_class(kind: type[T]) -> type[T]:
    """A hashable dataclass that the type checker keeps frozen.

    A dataclass compiles each of its methods on import, which a short program notices, so only `__init__` is made so.
    With `frozen=True`, each node would also take twice as long to build.
    """
    kind.__doc__ = kind.__doc__ or kind.__name__  # or else the signature is worked out, to serve as that
    kind = dataclass(kind, repr=False, eq=False)
    # The class is a field here so that the key is a tuple even of one field, and is not empty.
    key = attrgetter("__class__", *[each.name for each in fields(kind) if each.compare])  # type: ignore[arg-type]
    methods = {
        "__repr__": _repr,
        "__eq__": lambda one, other: key(one) == key(other) if type(other) is type(one) else NotImplemented,
        "__hash__": lambda value: hash(key(value)),
    }
    for name in methods.keys() - vars(kind).keys():
        setattr(kind, name, methods[name])
    return kind


def _repr(value: Any) -> str:
    parts = [f"{each.name}={getattr(value, each.name)!r}" for each in fields(value) if each.repr]
    return f"{type(value).__qualname__}({', '.join(parts)})"
