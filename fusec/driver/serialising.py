"""Requests and artifacts as JSON, for the disk cache and for other processes.

The format mirrors fusec's own classes, so only the very same source can read it. Files that must outlast a version of
fusec, such as tuning records, have a format of their own.
"""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.support.sources import COMPILER_PACKAGES, source_digest

# Only the value classes of these packages are ever built from JSON.
_PREFIXES = tuple(f"fusec.{package}." for package in COMPILER_PACKAGES)
_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "list": list,
    "frozenset": frozenset,
    "dict": lambda parts: dict(zip(parts[::2], parts[1::2])),
    "complex": lambda parts: complex(*parts),
    "bytes": lambda parts: b64decode(parts[0]),
}


def serialise(value: Any, known: Sequence[Any] = ()) -> bytes:
    """A table with a row for each object, after the rows of its parts. An object that is met twice has one row.

    The `known` objects get no rows, and the reader supplies its own in their place.
    """
    rows: list[list[Any]] = []
    # Each object is kept here beside its number, so that no other object can take over its id.
    numbered = {id(each): (number, each) for number, each in enumerate(known)}

    def cell(value: Any) -> Any:
        """A plain value stands for itself, and any other is a list of its number."""
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in numbered:
            name, parts = _taken_apart(value)
            rows.append([name, *map(cell, parts)])
            numbered[id(value)] = len(numbered), value
        return [numbered[id(value)][0]]

    cell(value)
    return json.dumps([source_digest(), rows], separators=(",", ":")).encode()


def deserialise(data: bytes, known: Sequence[Any] = ()) -> Any:
    writer, rows = json.loads(data)
    if writer != source_digest():
        raise FusecValueError("this request or artifact was serialised by another version of fusec")
    objects = list(known)
    for name, *cells in rows:
        objects.append(_builder(name)([objects[cell[0]] if type(cell) is list else cell for cell in cells]))
    return objects[-1]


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
def _builder(name: str) -> Callable[[list[Any]], Any]:
    if name in _BUILDERS:
        return _BUILDERS[name]
    module, _, class_name = name.partition(":")
    kind: Any = getattr(import_module(module), class_name) if module.startswith(_PREFIXES) else object
    if not _is_value_class(kind):
        raise FusecValueError(f"{name} is not one of fusec's value classes")
    return (lambda parts: kind[parts[0]]) if issubclass(kind, Enum) else (lambda parts: kind(*parts))


@cache
def _is_value_class(kind: type) -> bool:
    return kind.__module__.startswith(_PREFIXES) and (is_dataclass(kind) or issubclass(kind, tuple | Enum))
