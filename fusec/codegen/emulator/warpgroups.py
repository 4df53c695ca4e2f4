"""A warpgroup's asynchronous products. Each is computed at once, and what it uses is guarded until its wait."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fusec.codegen.emulator import warps
from fusec.codegen.emulator.memory import Access, Memory, PrivateMemory, Races
from fusec.codegen.representation import slots
from fusec.errors import CompilerFault
from fusec.ir.lanes.hopper import CHUNK_BYTES, PANEL_ROW_BYTES, SWIZZLED_ROWS, WARPGROUP, Panels, WarpgroupMma
from fusec.ir.target import Atom

# The matrix units and the copy engine act for no one thread, so any thread's access can clash with theirs.
_ENGINES = np.array([[-2]])

Operand = tuple[Memory, Callable[[], Any]]
"""A buffer, and what gives each thread's offset in it."""


class _Group(NamedTuple):
    registers: list[PrivateMemory]
    reads: list[Access]


class Warpgroups:
    """The products that are running. They see shared memory as it was at the last barrier that published it."""

    def __init__(self, arena: np.ndarray, races: Races) -> None:
        self._arena, self._published, self._races = arena, arena.copy(), races
        self.running: deque[_Group] = deque()

    def begin_group(self) -> None:
        self.running.append(_Group([], []))

    def multiply(self, mma: WarpgroupMma, c: Operand, a: Operand, b: Operand) -> None:
        atom = _widened(mma.atom, mma.columns)
        if mma.a_panels:
            left = self._in_shared(a, mma.a_panels, atom.extent("m"), atom)
        else:
            left = warps.as_matrices(self._in_registers(a, slots(atom, atom.a)), atom, atom.a, "bmk")
        right = self._in_shared(b, mma.b_panels, mma.columns, atom).swapaxes(-1, -2)
        sums = self._in_registers(c, slots(atom, atom.c))
        sums[...] = warps.add_product(atom, np.zeros_like(sums) if mma.overwrites else sums, left, right)

    def wait(self, pending: int) -> None:
        while len(self.running) > pending:
            for memory in self.running.popleft().registers:
                memory.users -= 1

    def barrier(self, publishes: bool) -> None:
        """It must follow the check for races."""
        if publishes:
            self._published[:] = self._arena
        self._races.accesses += [access for group in self.running for access in group.reads]

    def check_unread(self, memory: Memory, addresses: np.ndarray, follows_departures: bool) -> None:
        """For the copy engine. Unless all warps have departed, a slow one may be anywhere after the last barrier."""
        running = [access for group in self.running for access in group.reads]
        for access in running if follows_departures else self._races.accesses:
            is_near = access.addresses.min() <= addresses.max() and addresses.min() <= access.addresses.max()
            if access.kind == "read" and is_near and np.isin(addresses, access.addresses).any():
                raise CompilerFault(f"{memory.buffer.name} is refilled with no wait for the products that read it")

    def fill(self, memory: Memory, addresses: np.ndarray, values: Any) -> None:
        """A write by the copy engine, which needs no publishing."""
        self._races.accesses.append(Access(memory.buffer, "write", _ENGINES, addresses[None]))
        for raw in (self._arena, self._published):
            raw.view(memory.data.dtype)[addresses // memory.data.itemsize] = values

    def _in_registers(self, operand: Operand, length: int) -> np.ndarray:
        """A view, with a row for each thread."""
        memory, start = operand[0], int(operand[1]())
        assert isinstance(memory, PrivateMemory)
        if not 0 <= start <= memory.length - length:
            raise CompilerFault(f"a product's operand is out of bounds in {memory.buffer.name}")
        memory.users += 1
        self.running[-1].registers.append(memory)
        return memory.data[start : start + length].T

    def _in_shared(self, operand: Operand, panels: Panels, side: int, atom: Atom) -> np.ndarray:
        """Each warpgroup's matrix, with the sum last."""
        memory, name, depth = operand[0], operand[0].buffer.name, atom.depth
        offsets = np.broadcast_to(operand[1](), memory.threads.shape).reshape(-1, WARPGROUP)
        itemsize, row = memory.data.itemsize, panels.width * memory.data.itemsize
        starts = memory.address + offsets[:, :1, None] * itemsize
        along, down = np.arange(side)[:, None], np.arange(depth)
        along, down = (along, down) if panels.is_transposed else (down, along)
        is_whole = starts % row == 0 if panels.is_transposed else starts % row + depth * itemsize <= row
        if np.any(offsets != offsets[:, :1]) or np.any(starts // row % SWIZZLED_ROWS) or not is_whole.all():
            raise CompilerFault(f"a matrix cannot start at these elements of {name}")
        plain = starts + (along // panels.width * panels.stride + along % panels.width) * itemsize + down * row
        addresses = swizzled(plain, row)
        at = (addresses - memory.address) // itemsize
        if at.min() < 0 or at.max() >= memory.length:
            raise CompilerFault(f"a matrix is out of bounds in {name}")
        if np.any(self._published[addresses] != self._arena[addresses]):
            raise CompilerFault(f"a product reads {name}, which no barrier has published since it was written")
        self.running[-1].reads.append(access := Access(memory.buffer, "read", _ENGINES, addresses.reshape(1, -1)))
        self._races.accesses.append(access)
        dropped = 8 * itemsize - (atom.operand_bits or 8 * itemsize)
        return (memory.data.view(f"u{itemsize}")[at] >> dropped << dropped).view(memory.data.dtype)[:, None]


def swizzled(addresses: np.ndarray, row_bytes: int) -> np.ndarray:
    return addresses ^ addresses // max(PANEL_ROW_BYTES) % (row_bytes // CHUNK_BYTES) * CHUNK_BYTES


@cache
def _widened(atom: Atom, columns: int) -> Atom:
    """The atom of one whole instruction."""
    sums = atom.c._replace(registers=(*atom.c.registers, "n_copy"))
    return replace(atom, digits=(*atom.digits, ("n_copy", columns // atom.extent("n"))), c=sums)
