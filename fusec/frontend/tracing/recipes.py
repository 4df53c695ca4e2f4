"""Recipes: a call's Python objects by value, without their arrays and numbers, and the copies built from them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import is_
from types import CellType, CodeType, FunctionType
from typing import Any

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.inlining import call_nested
from fusec.frontend.tracing.libraries import BUILTINS, Unreadable, adapted, unchangeable

SPECIAL_METHODS = ("__call__", "__getitem__", "__len__", "__iter__", "__contains__", "__bool__")

Named = tuple[tuple[Any, int], ...]
"""Keys, each with the number of a node."""


@dataclass(frozen=True)
class Leaf:
    position: int


@dataclass(frozen=True)
class Fixed:
    kind: type
    value: Any


@dataclass(frozen=True)
class Container:
    kind: type
    items: Named


@dataclass(frozen=True)
class Closure:
    code: CodeType
    scope: Named
    cells: tuple[int, ...]
    defaults: int
    keyword_defaults: int


@dataclass(frozen=True)
class Bound:
    """A method, or a `functools.partial`."""

    function: int
    args: tuple[int, ...]
    kwargs: Named = ()


@dataclass(frozen=True)
class Fused:
    function: int


@dataclass(frozen=True)
class Object:
    """Any other object, known only by those of its attributes that some code in the scan names."""

    name: str
    attributes: Named
    contents: int | None
    """For a subclass of a container."""


Node = Leaf | Fixed | Container | Closure | Bound | Fused | Object

ABSENT = Fixed(object, object())
"""Both the node and the value of a name that is not defined."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """Equal recipes are one object, as a rule, so that a call's signature hashes quickly."""

    nodes: tuple[Node, ...]
    call: Bound
    array_type: type


class Copy:
    """The objects of a Recipe, around the given leaves."""

    def __init__(self, recipe: Recipe, leaves: Sequence[Any]) -> None:
        self._recipe, self._leaves = recipe, leaves
        self._built: dict[int, Any] = {}
        self._mutable: list[tuple[str, Any, list[Any]]] = []

    def run(self) -> Any:
        result = self._bound(self._recipe.call)()
        for name, holder, before in self._mutable:
            if len(after := _state(holder)) != len(before) or not all(map(is_, after, before)):
                raise unchangeable(name)
        return result

    def __getitem__(self, number: int) -> Any:
        if number not in self._built:
            self._built[number] = self._build(number)
        return self._built[number]

    def _build(self, number: int) -> Any:
        match node := self._recipe.nodes[number]:
            case Leaf(position):
                return self._leaves[position]
            case Fixed(_, value):
                return ABSENT if node is ABSENT else adapted(value)
            case Bound():
                return self._bound(node)
            case Fused(function):
                return partial(call_nested, self[function])
            case Object():
                return _StandIn(node, self)
            case Closure():
                return self._closure(number, node)
            case Container(kind, items):
                values = self._named(items)
                if kind in (tuple, slice):
                    return tuple(values.values()) if kind is tuple else slice(*values.values())
                return self._watched(
                    f"a {kind.__name__} from outside", kind(values.values() if kind is list else values)
                )

    def _named(self, items: Named) -> dict[Any, Any]:
        return {key: value for key, number in items if (value := self[number]) is not ABSENT}

    def _bound(self, node: Bound) -> Any:
        return partial(self[node.function], *(self[number] for number in node.args), **self._named(node.kwargs))

    def _closure(self, number: int, node: Closure) -> FunctionType:
        scope: dict[str, Any] = {"__builtins__": BUILTINS, "__name__": "<traced>"}
        cells = tuple(CellType() for _ in node.cells)
        # Known before it is filled in, since it may refer to itself.
        function = self._built[number] = FunctionType(node.code, scope, closure=cells)
        scope |= self._named(node.scope)
        self._watched("a global variable", scope)
        for name, cell, contents in zip(node.code.co_freevars, cells, node.cells):
            if self[contents] is not ABSENT:
                cell.cell_contents = self[contents]
            self._watched(f"the variable {name}", cell)
        function.__defaults__, function.__kwdefaults__ = self[node.defaults], self[node.keyword_defaults]
        return function

    def _watched(self, name: str, holder: Any) -> Any:
        self._mutable.append((name, holder, _state(holder)))
        return holder


def _state(holder: Any) -> list[Any]:
    if isinstance(holder, CellType):
        with suppress(ValueError):
            return [holder.cell_contents]
        return []
    if isinstance(holder, dict):
        return [value for key, value in holder.items() if key != "__warningregistry__"]
    return list(holder)


class _StandIn(Unreadable):
    """Has the attributes that the scan found, and refuses all other use."""

    def __init__(self, node: Object, copy: Copy) -> None:
        super().__init__(node.name)
        vars(self).update(_numbers=dict(node.attributes), _contents=node.contents, _copy=copy)

    def __getattr__(self, name: str) -> Any:  # type: ignore[override]
        if name in self._numbers:
            if (value := self._copy[self._numbers[name]]) is ABSENT:
                raise AttributeError(f"{self._name} has no attribute {name!r}")
            return value
        if self._contents is not None and hasattr(contents := self._copy[self._contents], name):
            return getattr(contents, name)
        if name in SPECIAL_METHODS:
            self._refuse()
        if name.startswith("__"):
            raise AttributeError(name)
        raise FusecTypeError(
            f"{self._name} has no attribute {name} that fusec can follow: pass its value as an argument"
        )

    def __bool__(self) -> bool:  # type: ignore[override]
        if "__bool__" in self._numbers:
            return self.__getattr__("__bool__")()
        return len(self) > 0 if "__len__" in self._numbers or self._contents is not None else True


def _forwarded(name: str) -> Any:
    return lambda self, /, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


for _name in set(SPECIAL_METHODS) - {"__bool__"}:
    setattr(_StandIn, _name, _forwarded(_name))
