"""A shortcut is one generated function that checks a call's arguments, allocates and launches.

Its launches are built in, so a warm call follows no pointer to them. When a call's launches are swapped, its
shortcuts are retired instead: they give None from then on, and the caller asks for a new one.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusec.frontend.source import Probes
from fusec.runtime.dispatch.signatures import guard
from fusec.support.scripts import Script, disable

Shortcut = Callable[[Sequence[Any]], Any]
"""Takes all the arguments, of which the arrays of `out` are the last. It gives None for what it cannot run."""

NOTHING: Any = object()
"""What a bound call gives in place of None, which would say that it has not run."""


class Body:
    """The lines that run one binding of a call, and the shortcuts that have been made of them."""

    __slots__ = "_is_retired", "_latest", "_lines", "_objects", "_outs", "_shortcuts", "run"

    def __init__(self, script: Script, outs: int | None) -> None:
        self._lines, self._objects, self._outs = tuple(map(sys.intern, script.lines)), tuple(script.objects), outs
        unpacking = f"[{', '.join(script.parameters)}] = values"
        self.run = Script(["values", "arguments"], self._objects).function(unpacking, *self._lines)
        """The lines as a function that checks nothing."""
        self._latest: tuple[Probes, object, Shortcut] | None = None
        self._shortcuts: set[weakref.ref[Shortcut]] = set()
        self._is_retired = False

    def shortcut(
        self, examples: Sequence[Any], given: int, probes: Probes, owner: object, calls: Mapping[Any, Any]
    ) -> Shortcut:
        """The shortcut for arguments like the first `given` examples. It hands others to the owner's `calls`."""
        if (latest := self._latest) and latest[0] is probes and latest[1] is owner:
            return latest[2]
        script = Script(["arguments"], self._objects)
        if tests := [f"    {line}" for probe in probes for line in probe(script)]:
            script.lines += ["try:", *tests, "except Exception: return"]
        handover = script.name(_Handover(calls))
        guard(script, examples, given, (owner, self._outs), f"{handover}.run")
        shortcut = script.function_on_globals(f"{handover}.previous = None", *self._lines)
        self._shortcuts.add(weakref.ref(shortcut, self._shortcuts.discard))
        if self._is_retired:  # another thread has swapped the launches, and may not have seen this shortcut
            disable(shortcut)
        self._latest = probes, owner, shortcut  # only now may other threads take it
        return shortcut

    def retire(self) -> None:
        """Threads that are inside a shortcut finish with its launches, and no other thread enters one."""
        self._is_retired = True
        for reference in self._shortcuts.copy():
            if shortcut := reference():
                disable(shortcut)


class _Handover:
    """Runs the signatures that reach a shortcut which was made for another."""

    __slots__ = "_calls", "previous"

    def __init__(self, calls: Mapping[Any, Any]) -> None:
        self._calls = calls
        self.previous: object = None
        """The call that ran last, unless that was the shortcut's own."""

    def run(self, key: Any, values: Sequence[Any], arguments: Sequence[Any]) -> Any:
        """Declines an unbound signature. It also declines one that comes twice in a row, which then gets a shortcut."""
        call = self._calls.get(key)
        if call is None or call is self.previous:
            self.previous = None
            return None
        self.previous = call
        return call.run(values, arguments)
