"""The compiled methods of objects from outside. Those of Python's containers become reads, and others are refused."""

from __future__ import annotations

import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from operator import index
from types import MappingProxyType, SimpleNamespace
from typing import Any

from fusec.frontend.tracing.capture.recipes import ABSENT
from fusec.frontend.tracing.capture.views import Subject, is_view, subject_of, unchangeable, unfollowable
from fusec.frontend.tracing.context.handlers import eager_too
from fusec.frontend.tracing.results import is_written_argument
from fusec.frontend.tracing.values import pinned

_MAPPINGS = (OrderedDict, defaultdict, dict, MappingProxyType)
_SEQUENCES = (tuple, list, deque)
PLAIN = (*_MAPPINGS, *_SEQUENCES, set, frozenset)
_CONVERSIONS: dict[type, Callable[[Any], Any]] = {str: str.__str__, int: int.__int__, float: float.__float__}
_CHANGES = re.compile(
    r"(append|extend|pop)(left)?|insert|popitem|remove|clear|sort|reverse|rotate|(\w+_)?update|add|discard|move_to_end"
    r"|__((set|del)(item|attr)|i(add|mul|or|and|sub|xor)|missing|init)__"
)


def method(subject: Subject, view: Any, name: str, owner: type | None = None) -> Callable[..., Any]:
    """The compiled method of this name, bound to the view. The `owner` is the class that defines it, if known."""
    base = next((each for each in (*PLAIN, *_CONVERSIONS) if issubclass(subject.kind, each)), None)
    if name == "__setitem__" and base:
        return partial(_store_again, subject, view)
    if _CHANGES.fullmatch(name) and (base or name.startswith("__")):
        return partial(_refuse_change, f"a {subject.kind.__name__} from outside")
    if base in _CONVERSIONS:
        return getattr(subject.read(_CONVERSIONS[base], by_value=True), name)
    if name == "__getattribute__":
        return partial(subject.attribute, view)
    if owner is object and name not in ("__repr__", "__reduce_ex__"):  # these go by identity, or call other methods
        return partial(getattr(object, name), view)
    if owner is SimpleNamespace and name == "__eq__":
        return lambda other: vars(view) == vars(other) if is_view(other) else NotImplemented
    if name in ("write", "flush") and (stream := subject.read(_standard_stream)):  # as `print` does, while tracing
        return getattr(getattr(sys, stream), name)
    if base is None:
        raise unfollowable(subject.name if name.startswith("__") else f"{subject.name}.{name}")
    items = (_Mapping if base in _MAPPINGS else _Sequence if base in _SEQUENCES else _Collection)(subject, view, base)
    return getattr(items, name) if name in items.lazy else partial(_on_copy, items, name)


def _standard_stream(file: Any) -> str | None:
    return next((name for name in ("stdout", "stderr", "__stdout__", "__stderr__") if file is getattr(sys, name)), None)


def _store_again(subject: Subject, view: Any, key: Any, value: Any) -> None:
    """After `x[k] += b` Python stores the array that it has just changed, which does nothing more."""
    if not (is_written_argument(value) and view[key] is value):
        _refuse_change(f"a {subject.kind.__name__} from outside")


def _refuse_change(name: str, *args: Any, **kwargs: Any) -> None:
    raise unchangeable(name)


def _on_copy(items: _Collection, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(items.copy(), name)(*map(_plain, args), **kwargs)


def _plain(value: Any) -> Any:
    """A container's methods take only real containers."""
    base = next((each for each in PLAIN if is_view(value) and issubclass(subject_of(value).kind, each)), None)
    return value if base is None else dict(value) if base in _MAPPINGS[1:] else base(value)


def _part(subject: Subject, key: Any) -> Any:
    """An item or a slice of something like an array. Its own indexing runs on the real object, as a property does."""
    keys = key if (is_tuple := type(key) is tuple) else (key,)
    bounds = [(each.start, each.stop, each.step) if type(each) is slice else (each,) for each in keys]
    operands = map(subject.scene.operand, chain(*bounds))
    return subject.read(_indexed, is_tuple, (*map(len, bounds),), *operands, suffix="[...]", runs_code=True)


def _indexed(array: Any, is_tuple: bool, counts: tuple[int, ...], *operands: Any) -> Any:
    rest = iter(operands)
    key = tuple([next(rest) if count == 1 else slice(*islice(rest, count)) for count in counts])
    return array[key if is_tuple else key[0]]


OF_ARRAYS: dict[str, Callable[..., Any]] = {
    "__getitem__": _part,
    "__len__": lambda subject: subject.read(len, by_value=True),
    "__iter__": lambda subject: iter(subject.read(tuple, runs_code=True)),
}
"""The special methods of an array that is no leaf, or that has ways of its own."""


def _members(container: Any, base: Any) -> tuple[Any, ...]:
    return tuple(base.__iter__(container))


class _Collection:
    """The contents of a container. The `lazy` methods read only what they need, and the others work on a copy."""

    lazy: tuple[str, ...] = ("__len__", "__iter__", "__contains__")

    def __init__(self, subject: Subject, view: Any, base: Any) -> None:
        self._subject, self._view, self._base = subject, view, base

    def __len__(self) -> int:
        return self._subject.read(self._base.__len__, by_value=True)

    def __iter__(self) -> Iterator[Any]:
        subject = self._subject
        return iter(subject.read(tuple) if subject.kind is self._base else subject.read(_members, self._base))

    def __contains__(self, key: Any) -> bool:
        return self._subject.read(self._base.__contains__, self._subject.scene.operand(key), by_value=True)

    def copy(self) -> Any:
        return self._base(iter(self))


class _Sequence(_Collection):
    lazy = ("__len__", "__iter__", "__getitem__")

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._base(map(self.__getitem__, range(len(self))[key]))
        return self._subject.read(self._base.__getitem__, index(key), suffix=f"[{index(key)}]")

    def copy(self) -> Any:
        return deque(self, self._view.maxlen) if self._base is deque else super().copy()


class _Mapping(_Collection):
    lazy = (*_Collection.lazy, "__getitem__", "get", "keys", "setdefault")

    def get(self, key: Any, default: Any = None) -> Any:
        operand = self._subject.scene.operand(key)
        suffix = f"[{subject_of(key).name if is_view(key) else repr(pinned(operand))}]"
        found = self._subject.read(self._base.get, operand, ABSENT, suffix=suffix)
        return default if found is ABSENT else found

    def __getitem__(self, key: Any) -> Any:
        if (found := self.get(key, ABSENT)) is not ABSENT:
            return found
        if missing := self._subject.method(self._view, "__missing__"):
            return missing(key)
        raise eager_too(KeyError(pinned(key)))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else _refuse_change("a dict from outside")

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def copy(self) -> Any:
        items = {key: self.get(key) for key in self}
        if self._base is defaultdict:
            return defaultdict(self._view.default_factory, items)
        return OrderedDict(items) if self._base is OrderedDict else items
