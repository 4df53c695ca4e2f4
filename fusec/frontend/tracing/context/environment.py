"""What the trace in progress knows of the eager call that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, Protocol

from fusec.frontend.tracing.context.usage import Usage
from fusec.frontend.tracing.recording import recording


class Origin(NamedTuple):
    """The object that a traced array stands for, where that is known."""

    kind: type
    slot: int | None = None
    """For an array from outside, the read that found it."""


class Scene(Protocol):
    """All that the function has been given from outside. `capture.scene.Scene` is the one that there is."""

    builtins: dict[str, Any]

    def read(self, function: Callable[..., Any], *operands: Any, name: str, by_value: bool = False) -> Any: ...
    def read_now(
        self, function: Callable[..., Any], *operands: Any, name: str, by_value: bool = False, runs_code: bool = False
    ) -> Any: ...
    def operand(self, value: Any) -> Any: ...
    def enter(self, code: CodeType) -> None: ...
    def scope(self, namespace: Any) -> dict[str, Any]: ...
    def protect(self, name: str, holder: Any) -> Any: ...
    def seen(self, value: Any) -> Any: ...
    def class_of(self, value: Any) -> type: ...
    def setting(self, path: str) -> Any: ...
    def attribute_of_leaf(self, slot: int, name: str, default: Any) -> Any: ...
    def ask_leaf(self, slot: int, question: Callable[..., Any], *operands: Any) -> Any: ...
    def ask_identity(self) -> None: ...


class Dispatcher(Protocol):
    """Records what Python and the libraries ask of a traced value. `operations.dispatch` is the one that there is."""

    def call_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def call_ufunc(self, ufunc: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def call_operator(self, python: Any, name: str, values: Sequence[Any]) -> Any: ...
    def call_in_place(self, name: str, target: Any, other: Any) -> Any: ...
    def get_item(self, a: Any, key: Any) -> Any: ...
    def set_item(self, a: Any, key: Any, value: Any) -> None: ...
    def attribute(self, a: Any, name: str) -> Any: ...
    def set_attribute(self, a: Any, name: str, value: Any) -> None: ...
    def known_values(self, a: Any) -> Any: ...


@dataclass
class Environment:
    dispatcher: Dispatcher
    scene: Scene
    usage: Usage
    switched: dict[str, Any] = field(default_factory=dict)
    """The settings of libraries that the function has changed for now, by their dotted names."""
    layouts: dict[Any, Any] = field(default_factory=dict)
    """For each Buffer whose layout is known: its order, or the slot of the array from outside."""
    array_classes: set[type] = field(default_factory=set)
    """An array that the function computes has one of these."""

    def seen(self, value: Any) -> Any:
        """A class, or a library's module or function, as the user's code gets it."""
        return self.scene.seen(value)


ENVIRONMENT: ContextVar[Environment] = ContextVar("environment")


def environment() -> Environment:
    if (found := ENVIRONMENT.get(None)) is None:
        recording()  # which raises outside a trace
    return found  # type: ignore[return-value]
