"""Finding everything that a call can read: its arguments, and what its function takes from enclosing scopes.

A scan splits all that into *leaves*, the arrays and numbers that become arguments of the Graph, and a `Recipe`, which
holds the rest by value. The trace runs on a copy built from the Recipe alone, so it cannot see anything that the
runtime's caches do not. Later calls skip the scan if each step to a leaf still leads through the very same objects.
"""

from __future__ import annotations

import dis
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from operator import call, getitem
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from fusec.errors import FusecValueError
from fusec.frontend.casting import SCALARS
from fusec.frontend.tracing.libraries import is_fixed, is_trusted
from fusec.frontend.tracing.recipes import (
    ABSENT,
    SPECIAL_METHODS,
    Bound,
    Closure,
    Container,
    Fixed,
    Fused,
    Leaf,
    Named,
    Node,
    Object,
    Recipe,
)

MAX_OBJECTS = 50_000
# Past these, attributes are left unread and their use is refused. The nearest come first, so that a passing mention of
# a large package costs little and does no harm.
_MAX_ATTRIBUTE_DEPTH = 8
_MAX_LOOK_UPS = 20_000
_MAX_WITH_ATTRIBUTES = MAX_OBJECTS * 3 // 4
_MAX_NESTING = 4  # of the tuples and lists among the arguments; deeper ones are scanned on every call
_MAX_CONTAINER = MAX_OBJECTS // 10

_CONTAINERS: tuple[type, ...] = (tuple, list, dict, OrderedDict, defaultdict, MappingProxyType, set, frozenset, slice)
_BuiltinMethod = BuiltinMethodType | MethodWrapperType
_Routine = _BuiltinMethod | FunctionType

Getter = Callable[[], Any]

_recipe = lru_cache(maxsize=1024)(Recipe)


def _array_type(leaves: Iterable[Any]) -> type:
    """The class of the arrays that the function would compute with if it ran eagerly."""
    classes = [getattr(sys.modules.get(name), each, None) for name, each in (("torch", "Tensor"), ("cupy", "ndarray"))]
    return next((cls for leaf in leaves for cls in classes if cls and isinstance(leaf, cls)), np.ndarray)


def is_leaf(value: Any) -> bool:
    """Whether it is an array or a number."""
    kind: type = type(value)
    return _is_leaf(kind)


@lru_cache(maxsize=1024)
def _is_leaf(kind: type) -> bool:
    is_array = any(hasattr(kind, name) for name in ("__array__", "__cuda_array_interface__", "__dlpack__"))
    return (is_array or issubclass(kind, SCALARS)) and not issubclass(kind, str | bytes | Enum)


def _is_direct(value: Any) -> bool:
    """Whether an argument goes to the runtime as it is."""
    kind: type = type(value)
    return value is None or kind is str or _is_leaf(kind)


def _is_unpacked(value: Any, depth: int) -> bool:
    return type(value) in (tuple, list) and depth < _MAX_NESTING and len(value) <= _MAX_CONTAINER


def outline(values: Iterable[Any], leaves: list[Any], depth: int = 0) -> tuple[Any, ...] | None:
    """Arguments without their leaves, which are appended to `leaves`. Equal outlines scan alike.

    None if an argument has state of its own, which a cache must not keep alive.
    """
    parts: list[Any] = []
    for value in values:
        if _is_direct(value):
            leaves.append(value)
            parts.append(type(value))
        elif _is_unpacked(value, depth) and (inner := outline(value, leaves, depth + 1)) is not None:
            parts.append((type(value), inner))
        elif (type(value) is FunctionType and not value.__closure__) or is_fixed(value):
            parts.append((type(value), value))
        else:
            return None
    return tuple(parts)


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals and the attributes that code can read, and the strings that it may use as attributes."""
    steps = list(dis.get_instructions(code))
    scope = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    strings = {each for each in code.co_consts if isinstance(each, str) and {"getattr", "hasattr"} & scope}
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    scopes, attribute_sets, string_sets = (
        frozenset().union(*sets) for sets in zip((scope, attributes, strings), *inner)
    )
    return scopes, attribute_sets, string_sets


def _attribute(value: Any, name: str) -> Any:
    try:
        return getattr(value, name)
    except Exception:  # the name may be meant for another object, so a property need not work now
        return ABSENT


def _getter(value: Any, name: str, found: Any) -> Getter:
    """An attribute that is there now is read without a Python frame, since each call reads it again."""
    return partial(_attribute if found is ABSENT else getattr, value, name)


class Watch:
    """The result of a scan, and a quick test of whether it still holds."""

    def __init__(self) -> None:
        self.expected: list[tuple[Getter, Any]] = []
        self.getters: list[Getter] = []
        self.kinds: list[type] = []
        self.recipe: Recipe

    def expect(self, get: Getter, value: Any) -> None:
        self.expected.append((get, value))

    def captured(self) -> list[Any] | None:
        """The captured leaves and then the Recipe, or None if something else has changed."""
        try:
            for get, value in self.expected:
                if get() is not value:
                    return None
            if not self.getters:
                return [self.recipe]
            leaves = [*map(call, self.getters)]
        except Exception:  # what could be read before is gone
            return None
        return [*leaves, self.recipe] if [*map(type, leaves)] == self.kinds else None


@dataclass
class _OpenObject:
    """An Object whose attributes are still being found."""

    number: int
    value: Any
    depth: int
    contents: int | None
    attributes: dict[str, int] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)

    def closed(self) -> Object:
        is_named = isinstance(self.value, type | ModuleType | _Routine)
        name = self.value.__name__ if is_named else f"this {type(self.value).__name__} object"
        if isinstance(self.value, FunctionType) and hasattr(self.value, "__wrapped__"):
            name = f"the decorator of {name}"
        return Object(name, tuple(self.attributes.items()), self.contents)


class Scan:
    """`leaves` starts with those that `outline` finds among the arguments."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.watch, self.leaves = Watch(), list[Any]()
        self._nodes: list[Any] = []
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._pending: deque[tuple[int, Any, int]] = deque()
        self._objects: list[_OpenObject] = []
        self._attributes: set[str] = set()
        self._strings: set[str] = set()
        self._depth = self._look_ups = 0

        numbers = [self._argument(each) for each in (*args, *kwargs.values())]
        root = Bound(self._number(function), tuple(numbers[: len(args)]), tuple(zip(kwargs, numbers[len(args) :])))
        while self._pending or self._read_attributes():
            number, value, self._depth = self._pending.popleft()
            self._nodes[number] = self._node(number, value)
        for each in self._objects:
            self._nodes[each.number] = each.closed()
        self.watch.recipe = _recipe(tuple(self._nodes), root, _array_type(self.leaves))

    @property
    def _has_strayed(self) -> bool:
        return self._look_ups > _MAX_LOOK_UPS or (self._look_ups > 0 and len(self._nodes) > _MAX_WITH_ATTRIBUTES)

    def _add(self, node: Node | None) -> int:
        if len(self._nodes) == MAX_OBJECTS:
            raise FusecValueError(
                f"the function can reach more than {MAX_OBJECTS} Python objects, which is the limit: "
                "pass it the arrays that it needs as arguments"
            )
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _argument(self, value: Any, depth: int = 0) -> int:
        if _is_unpacked(value, depth):
            return self._add(Container(type(value), tuple(enumerate(self._argument(v, depth + 1) for v in value))))
        return self._leaf(value) if _is_direct(value) else self._number(value)

    def _leaf(self, value: Any) -> int:
        self.leaves.append(value)
        return self._add(Leaf(len(self.leaves) - 1))

    def _number(self, value: Any) -> int:
        """The node of a value that is no leaf. Keeping the value keeps its id its own."""
        if id(value) not in self._numbers:
            self._numbers[id(value)] = self._add(None), value
            self._pending.append((len(self._nodes) - 1, value, self._depth))
        return self._numbers[id(value)][0]

    def _follow(self, get: Getter, value: Any = ABSENT) -> int:
        value = get() if value is ABSENT else value
        kind: type = type(value)
        if _is_leaf(kind):
            self.watch.getters.append(get)
            self.watch.kinds.append(kind)
            return self._leaf(value)
        if kind in (MethodType, BuiltinMethodType, MethodWrapperType):  # made anew by each look-up
            self.watch.expect(lambda: type(now := get()) is kind and now == value, True)
        else:
            self.watch.expect(get, value)
        return self._number(value)

    def _items(self, container: Any, keys: Iterable[Any]) -> Named:
        return tuple((key, self._follow(partial(getitem, container, key))) for key in keys)

    def _node(self, number: int, value: Any) -> Node | None:
        kind = type(value)
        if value is ABSENT:
            return ABSENT
        if kind.__module__.startswith(("fusec.runtime.", "fusec.frontend.", "fusec.ir.")):
            function = getattr(_attribute(value, "source"), "function", None)
            return Fused(self._number(function)) if function else Fixed(kind, value)
        if is_fixed(value):
            return Fixed(kind, value)
        if kind is FunctionType and not _is_foreign(str(value.__globals__.get("__name__"))):
            return self._closure(value)
        if kind is MethodType:
            return Bound(self._number(value.__func__), (self._number(value.__self__),))
        if kind is partial:
            args = tuple(child for _, child in self._items(value.args, range(len(value.args))))
            return Bound(self._number(value.func), args, self._keyed(value.keywords))
        if kind is type(_names):
            return Bound(self._number(value.__wrapped__), ())
        container = self._container(value)
        if container and (kind in _CONTAINERS or (kind.__module__, kind.__name__) == ("torch", "Size")):
            return container
        self._objects.append(_OpenObject(number, value, self._depth, self._add(container) if container else None))
        return None

    def _closure(self, function: FunctionType) -> Closure:
        scope, attributes, strings = _names(function.__code__)
        self._attributes |= attributes
        self._strings |= strings
        self._depth = 0
        names = [(name, self._follow(partial(function.__globals__.get, name, ABSENT))) for name in sorted(scope)]
        contents = [(cell, _attribute(cell, "cell_contents")) for cell in function.__closure__ or ()]
        cells = [self._follow(_getter(cell, "cell_contents", found), found) for cell, found in contents]
        self.watch.expect(partial(getattr, function, "__code__"), function.__code__)
        defaults, keyword_defaults = (
            self._follow(partial(getattr, function, name)) if getattr(function, name) else self._number(None)
            for name in ("__defaults__", "__kwdefaults__")
        )
        return Closure(function.__code__, tuple(names), tuple(cells), defaults, keyword_defaults)

    def _container(self, value: Any) -> Container | None:
        if isinstance(value, slice):
            parts = (value.start, value.stop, value.step)
            return Container(slice, self._items(parts, range(3)))
        if not issubclass(type(value), _CONTAINERS) or len(value) > _MAX_CONTAINER or self._has_strayed:
            return None
        if isinstance(value, tuple | list):
            length = len(value)
            self.watch.expect(lambda: len(value) == length, True)
            return Container(tuple if isinstance(value, tuple) else list, self._items(value, range(length)))
        if not all(map(_is_key, value)):
            return None
        return Container(set if isinstance(value, set | frozenset) else dict, self._keyed(value))

    def _keyed(self, value: Any) -> Named:
        keys = tuple(value)
        self.watch.expect(lambda: tuple(value) == keys, True)
        if isinstance(value, set | frozenset):
            return tuple((key, self._number(None)) for key in keys)
        return self._items(value, keys)

    def _read_attributes(self) -> bool:
        """Any code may be handed any object, so each is asked for every name. True if that found more to scan."""
        for each in self._objects:
            if each.depth == _MAX_ATTRIBUTE_DEPTH or isinstance(each.value, _Routine) or self._has_strayed:
                continue
            self._depth = each.depth + 1
            # A class's special methods are for its instances.
            bases = () if isinstance(each.value, type) else type(each.value).__mro__[:-1]
            special = {name for base in bases for name in SPECIAL_METHODS if name in vars(base)}
            for name in sorted((self._attributes | self._strings | special) - each.asked):
                each.asked.add(name)
                self._look_ups += 1
                found = _attribute(each.value, name)
                if isinstance(found, _BuiltinMethod) and found.__self__ is each.value:
                    if each.contents is None:  # else the copy of the contents has this method
                        each.attributes[name] = self._number(found)
                elif found is not ABSENT or name in self._strings:
                    each.attributes[name] = self._follow(_getter(each.value, name, found), found)
        return bool(self._pending)


def _is_foreign(module: str) -> bool:
    """Functions from there that are not fixed, such as `random.gauss` or a library's decorator, are not followed."""
    return is_trusted(module) or module.partition(".")[0] in sys.stdlib_module_names


def _is_key(key: Any) -> bool:
    return all(map(_is_key, key)) if type(key) is tuple else is_fixed(key) or isinstance(key, int | float | np.generic)
