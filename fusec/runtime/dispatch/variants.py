"""The calls of one signature whose picks have other lengths, such as that for the short last block of an array.

They form a tree. A call tests its picks in order, and the first that differs leads to the next call, by its length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

from fusec.ir.graph.picks import Picked
from fusec.runtime.arrays.base import Run
from fusec.support.caches import BoundedCache
from fusec.support.scripts import Script


class Runner(Protocol):
    run: Run


_Call = TypeVar("_Call", bound=Runner)


class Variants(Generic[_Call]):
    """The branches of one call."""

    def __init__(self, picked: Picked) -> None:
        self.difference = picked.compiled_test()
        self.calls: BoundedCache[tuple[int, int], _Call] = BoundedCache(1024)

    def emit(self, script: Script) -> str:
        """The line with which the call hands on the numbers that it does not take."""
        values = script.emit_values()
        differs = f"difference := {script.name(self.difference)}({values})"
        return f"if {differs}: return {script.name(self._run)}(difference, {values}, arguments)"

    def _run(self, difference: tuple[int, int], values: Sequence[Any], arguments: Sequence[Any]) -> Any:
        call = self.calls.get(difference)
        return None if call is None else call.run(values, arguments)
