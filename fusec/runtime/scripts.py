"""Straight-line Python for the warm call, where loops and lists would take as long as the launch itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any


class Script:
    """A function, line by line. Objects enter by number and never as text, so equal lines are compiled once."""

    def __init__(self, parameters: Sequence[str]) -> None:
        self.parameters = parameters
        self.lines: list[str] = []
        self._objects: list[Any] = []

    def name(self, value: Any) -> str:
        self._objects.append(value)
        return f"k{len(self._objects) - 1}"

    def function(self) -> Callable[..., Any]:
        known = ", ".join(f"k{number}" for number in range(len(self._objects)))
        body = "".join(f"        {line}\n" for line in self.lines)
        source = f"def make({known}):\n    def run({', '.join(self.parameters)}):\n{body}    return run"
        return _compiled(source)(*self._objects)


@lru_cache(maxsize=1024)
def _compiled(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(compile(source, "<fusec script>", "exec"), namespace)
    return namespace["make"]
