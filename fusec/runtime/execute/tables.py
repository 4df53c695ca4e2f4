"""The inversions and checks of sealed arrays. Each is made at its first use, and is kept for as long as its array."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from typing import Protocol

import numpy as np

from fusec.ir.graph import Graph
from fusec.runtime.arrays.sealed import SEALS
from fusec.runtime.devices import streams
from fusec.runtime.execute.constants import Constant
from fusec.support.caches import digest


class Hoisted(Protocol):
    """Work that depends only on the inputs of `keys`."""

    @property
    def keys(self) -> Graph: ...
    @property
    def key(self) -> Hashable: ...
    def table(self, values: Mapping[str, np.ndarray]) -> np.ndarray: ...


class Table:
    """It serves any sealed arrays of a call's signature."""

    def __init__(self, hoisted: Hoisted, positions: Mapping[str, int], device_id: int | None) -> None:
        """`positions` has the argument of each input, by its name."""
        self._hoisted, self._device_id, self._token = hoisted, device_id, digest(repr(hoisted.key))
        self.positions = [positions[each.name] for each in hoisted.keys.inputs]

    def address(self, stream: int, first: int, *others: int) -> int:
        """It takes the addresses of the arrays at `positions`."""
        key = (self._token, *[SEALS[each].number for each in others]) if others else self._token
        tables = SEALS[first].tables
        if (table := tables.get(key)) is None:
            table = tables.setdefault(key, self._made([first, *others]))
        if stream:
            streams.keep_if_captured(self._device_id or 0, table, stream)
        return table.address

    def _made(self, addresses: list[int]) -> Constant:
        values = {each.name: SEALS[at].values for each, at in zip(self._hoisted.keys.inputs, addresses)}
        with nullcontext() if self._device_id is None else streams.relaxed_capture():
            return Constant(self._hoisted.table(values), self._device_id)
