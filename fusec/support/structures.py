"""How a call's results are nested: the containers around its arrays, and the plain values among them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

from fusec.support.scripts import Script


class Structure(ABC):
    """Its places are filled in order from the call's arrays, and from the numbers that depend on its arguments."""

    @abstractmethod
    def build(self, arrays: Iterator[Any], numbers: Iterator[Any]) -> Any:
        """The results as the user gets them."""

    def around(self, arrays: Iterable[Any], numbers: Iterable[Any] = ()) -> Any:
        return self.build(iter(arrays), iter(numbers))

    def emit(self, script: Script, arrays: Iterator[str], numbers: Iterator[str]) -> str:
        """Emits an expression that does the work of `build`."""
        return self.build(arrays, numbers)


class _Array(Structure):
    def build(self, arrays: Iterator[Any], numbers: Iterator[Any]) -> Any:
        return next(arrays)


class _Number(Structure):
    def build(self, arrays: Iterator[Any], numbers: Iterator[Any]) -> Any:
        return next(numbers)


ARRAY: Structure = _Array()
NUMBER: Structure = _Number()


class Plain(Structure):
    """A value that is the same in every call, and that cannot be changed."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def build(self, arrays: Iterator[Any], numbers: Iterator[Any]) -> Any:
        return self.value

    def emit(self, script: Script, arrays: Iterator[str], numbers: Iterator[str]) -> str:
        return script.name(self.value)


class Nest(Structure):
    """A container, which `make` gives for a list of its parts."""

    def __init__(self, make: Callable[[list[Any]], Any], parts: Iterable[Structure]) -> None:
        self.make, self.parts = make, tuple(parts)

    def build(self, arrays: Iterator[Any], numbers: Iterator[Any]) -> Any:
        return self.make([part.build(arrays, numbers) for part in self.parts])

    def emit(self, script: Script, arrays: Iterator[str], numbers: Iterator[str]) -> str:
        items = "".join([f"{part.emit(script, arrays, numbers)}, " for part in self.parts])
        if self.make is tuple:
            return f"({items})"
        return f"[{items}]" if self.make is list else f"{script.name(self.make)}([{items}])"


def tuple_of(count: int) -> Structure:
    return Nest(tuple, [ARRAY] * count)


def structure_of(
    value: Any,
    leaf: Callable[[Any], Structure],
    key: Callable[[Any], Any] = lambda key: key,
    class_of: Callable[[Any], type] = type,
) -> Structure:
    """Calls `leaf` on all in the value that is no container, in order, and `key` on the keys of its dicts.

    `class_of` gives the class of a container, which may be a stand-in.
    """
    kind = class_of(value)
    make: Callable[[list[Any]], Any]
    if kind in (tuple, list) or (issubclass(kind, tuple) and _is_written_in_c(kind)):
        make, parts = kind, value
    elif issubclass(kind, tuple) and hasattr(kind, "_make"):
        make, parts = MethodType(tuple.__new__, kind), value
    elif kind is dict:
        make, parts = partial(_dict, [*map(key, value)]), value.values()
    elif issubclass(kind, dict | SimpleNamespace) or is_dataclass(kind):
        attributes, items = _attributes(value, kind), dict(value.items()) if issubclass(kind, dict) else {}
        make, parts = _Instance(kind, [*attributes], [*map(key, items)]), [*attributes.values(), *items.values()]
    else:
        return leaf(value)
    return Nest(make, [structure_of(part, leaf, key, class_of) for part in parts])


def flattened(results: Any, is_array: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """The arrays among a call's results, and the structure around them."""
    arrays = []

    def leaf(value: Any) -> Structure:
        if not is_array(value):
            return Plain(value)
        arrays.append(value)
        return ARRAY

    return arrays, structure_of(results, leaf)


def _is_written_in_c(kind: type) -> bool:
    """Such classes of tuples, as `torch.Size` and those of `torch.return_types`, are made from a sequence."""
    return hasattr(kind, "n_sequence_fields") or (kind.__module__, kind.__name__) == ("torch", "Size")


def _attributes(value: Any, kind: type) -> dict[str, Any]:
    names = [each.name for each in fields(kind)] if is_dataclass(kind) else []
    names += ["default_factory"] if issubclass(kind, defaultdict) else []
    return {name: getattr(value, name) for name in names if hasattr(value, name)} | dict(getattr(value, "__dict__", {}))


def _dict(keys: Sequence[Any], parts: list[Any]) -> Any:
    return dict(zip(keys, parts))


class _Instance:
    """Makes an object from its attributes and then its items. Its class's own code has run in the trace already."""

    def __init__(self, kind: type, names: Sequence[str], keys: Sequence[Any]) -> None:
        self._kind, self._names, self._keys = kind, names, keys
        bases = (OrderedDict, defaultdict, dict, SimpleNamespace, object)
        self._base: Any = next(base for base in bases if issubclass(kind, base))

    def __call__(self, parts: list[Any]) -> Any:
        made = self._base.__new__(self._kind)
        for name, part in zip(self._names, parts):
            self._base.__setattr__(made, name, part)
        for key, part in zip(self._keys, parts[len(self._names) :]):
            self._base.__setitem__(made, key, part)
        return made
