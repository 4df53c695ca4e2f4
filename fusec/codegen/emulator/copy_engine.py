"""The copy engine. A stage that it fills is poisoned until the wait for its arrival."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusec.codegen.emulator.memory import Memory, poison, uniform
from fusec.codegen.emulator.warpgroups import Warpgroups, swizzled
from fusec.codegen.emulator.warps import rounded
from fusec.errors import CompilerFault
from fusec.ir.lanes.hopper import CHUNK_BYTES, SWIZZLED_ROWS

Signal = tuple[str, int]


class Box(NamedTuple):
    """A BulkCopy. The functions give the values of its expressions."""

    target: Memory
    source: Memory
    sides: tuple[int, ...]
    leading_bits: int | None
    offset: Callable[[], Any]
    axes: Sequence[tuple[Callable[[], Any], ...]]
    """The start, the extent and the stride of each."""


class CopyEngine:
    def __init__(self, warpgroups: Warpgroups) -> None:
        self._warpgroups, self._arrived = warpgroups, Counter[Signal]()
        self.under_way: dict[Signal, list[tuple[Memory, np.ndarray, np.ndarray]]] = {}

    def open(self, signals: str) -> None:
        self._arrived = Counter({signal: count for signal, count in self._arrived.items() if signal[0] != signals})

    def refill(self, signal: Signal, boxes: Sequence[Box], follows_departures: bool) -> None:
        if signal in self.under_way:
            raise CompilerFault(f"{signal[0]} is refilled with no wait for its last arrival")
        self.under_way[signal] = [(box.target, _places(box), _elements(box)) for box in boxes]
        for target, addresses, _ in self.under_way[signal]:
            self._warpgroups.check_unread(target, addresses, follows_departures)
            self._warpgroups.fill(target, addresses, poison(8).view(target.data.dtype)[0])

    def arrive(self, signal: Signal, parity: int) -> None:
        if signal not in self.under_way or parity != self._arrived[signal] % 2:
            raise CompilerFault(f"a wait on {signal[0]} is for no refill that is under way")
        self._arrived[signal] += 1
        for each in self.under_way.pop(signal):
            self._warpgroups.fill(*each)


def _places(box: Box) -> np.ndarray:
    """The address of each element in shared memory."""
    itemsize = box.target.data.itemsize
    start, row = box.target.address + uniform(box.offset()) * itemsize, box.sides[0] * itemsize
    if start % (SWIZZLED_ROWS * row):
        raise CompilerFault(f"a panel cannot start at this element of {box.target.buffer.name}")
    return swizzled(start + np.arange(np.prod(box.sides)) * itemsize, row)


def _elements(box: Box) -> np.ndarray:
    offsets, is_inside, itemsize = np.zeros(1, np.int64), np.ones(1, bool), box.source.data.itemsize
    for axis, (side, functions) in enumerate(zip(box.sides, box.axes)):
        start, extent, stride = (uniform(each()) for each in functions)
        if stride < 0 or (stride * itemsize if axis else box.source.address) % CHUNK_BYTES:
            raise CompilerFault(f"the copy engine cannot take the strides of {box.source.buffer.name}")
        positions = start + np.arange(side)
        offsets = np.add.outer(positions * stride, offsets).ravel()
        is_inside = np.logical_and.outer(positions < extent, is_inside).ravel()
    elements = np.zeros(offsets.size, box.source.data.dtype)
    elements[is_inside] = box.source.read(offsets[is_inside], None)
    return rounded(elements, box.leading_bits)
