"""Straight-line Python for the warm call, where loops and lists would take as long as the launch itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import FunctionType
from typing import Any


class Script:
    """A function, line by line. Objects enter by number and never as text, so equal lines are compiled once.

    The objects are the defaults of further parameters. In a closure each would take a cell, which thousands of bound
    calls would leave for the garbage collector to go through. A line can call the function again, as `run(*given)`.
    """

    def __init__(self, parameters: Sequence[str], objects: Sequence[Any] = ()) -> None:
        self.parameters, self.objects = parameters, list(objects)
        self.lines: list[str] = []

    def name(self, value: Any) -> str:
        self.objects.append(value)
        return f"k{len(self.objects) - 1}"

    def branch(self) -> Script:
        """A script for lines that will join these later. It numbers its objects among these."""
        other = Script(self.parameters)
        other.objects = self.objects
        return other

    def split(self, text: str) -> tuple[str, Any]:
        """An expression as what only a run can tell, which may be nothing, and the objects that are added to it."""
        rest, _, last = text.rpartition(" + ")
        if not (last[:1] == "k" and last[1:].isdecimal()):
            return text, 0
        if not rest:
            return "", self.objects[int(last[1:])]
        variable, known = self.split(rest)
        return variable, known + self.objects[int(last[1:])]

    @contextmanager
    def block(self, heading: str) -> Iterator[None]:
        """The lines that are added meanwhile become the body of a loop or a branch."""
        start = len(self.lines)
        yield
        self.lines[start:] = [heading, *(f"    {line}" for line in self.lines[start:] or ["pass"])]

    def emit_values(self) -> str:
        """Emits the tuple of the parameters."""
        return f"({', '.join(self.parameters)},)" if self.parameters else "()"

    def function(self, *last_lines: str) -> Callable[..., Any]:
        function = _compiled(len(self.objects), (*self.parameters,), (*self.lines, *last_lines))()
        function.__defaults__ = (*self.objects,)
        return function

    def function_on_globals(self, *last_lines: str) -> Callable[..., Any]:
        """The same function with the objects as its globals, which Numba takes to be constants.

        It takes more memory, but a call does not copy the objects to its frame.
        """
        make = _compiled(0, (*self.parameters,), (*self.lines, *last_lines))
        objects = {f"k{number}": each for number, each in enumerate(self.objects)}
        function = FunctionType(make.__code__, make.__globals__ | objects)()
        function.__code__ = function.__code__.replace()  # Python notes within the code where it finds each global
        return function


def disable(function: Callable[..., Any]) -> None:
    """Makes a script's function give None from now on, whoever holds it. Calls that have begun run on as they were."""
    # The new code must refer to its own function if the old does.
    lines = ("return", "run") if function.__closure__ else ("return",)
    function.__code__ = _compiled(function.__code__.co_argcount, (), lines)().__code__


@lru_cache(maxsize=1024)
def _compiled(objects: int, parameters: tuple[str, ...], lines: tuple[str, ...]) -> Callable[[], Any]:
    names = ", ".join([*parameters, *[f"k{number}" for number in range(objects)]])
    body = "".join([f"        {line}\n" for line in lines]).replace("*given", ", ".join(parameters))
    source = f"def make():\n    def run({names}):\n{body}    return run"
    namespace: dict[str, Any] = {}
    exec(compile(source, "<fusec script>", "exec"), namespace)
    return namespace["make"]
