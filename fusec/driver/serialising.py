"""Requests and artifacts as JSON, for the disk cache and for other processes.

The format mirrors fusec's own classes, so only the very same source can read it. Files that must outlast a version of
fusec, such as tuning records, have a format of their own.
"""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.support.sources import COMPILER_PACKAGES, source_digest

# Only the value classes of these packages are ever built from JSON.
_PREFIXES = tuple(f"fusec.{package}." for package in COMPILER_PACKAGES)
_Builder = Callable[[Iterator[Any]], Any]
_BUILDERS: dict[str, _Builder] = {
    "tuple": tuple,
    "list": list,
    "frozenset": frozenset,
    "dict": lambda parts: dict(zip(parts, parts)),
    "complex": lambda parts: complex(*parts),
    "bytes": lambda parts: b64decode(*parts),
}


def serialise(value: Any, known: Sequence[Any] = ()) -> bytes:
    """A table with a row for each object, after the rows of its parts. An object that is met twice has one row.

    A row has the name of its builder, by number, and then the numbers of its parts. Those of the plain values count
    from -1 down. The `known` objects get no rows, and the reader supplies its own in their place.
    """
    rows: list[tuple[int, ...]] = []
    plain: list[Any] = []
    names: dict[str, int] = {}
    # Each object is kept here beside its number, so that no other object can take over its id.
    numbered = {id(each): (number, each) for number, each in enumerate(known)}
    equals: dict[object, int] = {}

    def number_of(value: Any) -> int:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            if (text := repr(value)) not in equals:  # as texts, 1 differs from True, and 0.0 from -0.0
                plain.append(value)
                equals[text] = -len(plain)
            return equals[text]
        if id(value) not in numbered:
            name, parts = _taken_apart(value)
            row = names.setdefault(name, len(names)), *map(number_of, parts)
            fresh = len(known) + len(rows)
            number = equals.setdefault(row, fresh) if isinstance(value, tuple) else fresh
            if number == fresh:
                rows.append(row)
            numbered[id(value)] = number, value
        return numbered[id(value)][0]

    number_of(value)
    return json.dumps([source_digest(), [[*names], plain[::-1], rows]], separators=(",", ":")).encode()


def deserialise(data: bytes, known: Sequence[Any] = ()) -> Any:
    writer, table = json.loads(data)
    if writer != source_digest():
        raise FusecValueError("this request or artifact was serialised by another version of fusec")
    names, plain, rows = table
    builders, objects = [*map(_builder, names)], [*known, *[None] * len(rows), *plain]
    object_at = objects.__getitem__
    for number, row in enumerate(rows, len(known)):
        objects[number] = builders[row[0]](map(object_at, row[1:]))
    return objects[len(known) + len(rows) - 1]


def _taken_apart(value: Any) -> tuple[str, list[Any]]:
    """The name of the value's builder, and the parts that the builder takes."""
    kind: Any = type(value)
    if isinstance(value, dict):
        return "dict", [each for item in value.items() for each in item]
    if kind in (tuple, list, frozenset):
        return kind.__name__, list(value)
    if kind is complex:
        return "complex", [value.real, value.imag]
    if kind is bytes:
        return "bytes", [b64encode(value).decode()]
    if not _is_value_class(kind):
        raise FusecTypeError(f"a {kind.__name__} cannot be serialised")
    name = f"{kind.__module__}:{kind.__name__}"
    if name == "fusec.ir.lanes.kernel:Kernel":  # its body is large, and the machine code has taken its place
        value = replace(value, body=(), private=(), plain_body=())
    if name == "fusec.ir.graph:Graph":  # the user's names and code are of no use to a compiler
        value = replace(value, provenance=None)
    if is_dataclass(value):
        return name, [getattr(value, field.name) for field in fields(value) if field.init]
    return name, [value.name] if isinstance(value, Enum) else list(value)


@cache
def _builder(name: str) -> _Builder:
    if name in _BUILDERS:
        return _BUILDERS[name]
    module, _, class_name = name.partition(":")
    kind: Any = getattr(import_module(module), class_name) if module.startswith(_PREFIXES) else object
    if not _is_value_class(kind):
        raise FusecValueError(f"{name} is not one of fusec's value classes")
    if issubclass(kind, tuple):
        return partial(tuple.__new__, kind)
    return (lambda parts: kind[next(parts)]) if issubclass(kind, Enum) else (lambda parts: kind(*parts))


@cache
def _is_value_class(kind: type) -> bool:
    return kind.__module__.startswith(_PREFIXES) and (is_dataclass(kind) or issubclass(kind, tuple | Enum))
