"""The function gets copies of short lists, cells and globals. Eagerly, a change to one would change the original."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import is_
from types import CellType, CodeType, FrameType
from typing import Any

from fusec.frontend.tracing.capture.views import unchangeable
from fusec.frontend.tracing.context.locating import PLACE, is_users, users_frame


class Originals:
    """What the copies held when they were made."""

    def __init__(self) -> None:
        self._states: list[tuple[str, Any, list[Any]]] = []
        self._place: tuple[CodeType, int] | None = None

    def protect(self, name: str, holder: Any) -> Any:
        self._states.append((name, holder, _state(holder)))
        return holder

    def check(self) -> None:
        if name := self._changed():
            setattr(error := unchangeable(name), PLACE, self._place)
            raise error

    def _changed(self) -> str | None:
        """The name of the first copy that has been changed, if any has."""
        for name, holder, before in self._states:
            if len(after := _state(holder)) != len(before) or not all(map(is_, after, before)):
                return name
        return None

    @contextmanager
    def line_by_line(self) -> Iterator[None]:
        """Finds the line that makes the first change. That is slow, so it is only for a run that will be refused."""

        def on_event(frame: FrameType, event: str, _: Any) -> Any:
            if not is_users(frame):
                return None
            running = users_frame(frame.f_back) if event == "return" else frame
            if running and not self._changed():
                self._place = running.f_code, running.f_lasti
            return on_event

        previous = sys.gettrace()
        sys.settrace(on_event)
        try:
            yield
        finally:
            sys.settrace(previous)


def _state(holder: Any) -> list[Any]:
    if isinstance(holder, CellType):
        with suppress(ValueError):
            return [holder.cell_contents]
        return []
    if isinstance(holder, dict):
        return [value for key, value in holder.items() if key != "__warningregistry__"]
    return list(holder)
