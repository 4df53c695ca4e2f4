"""The emulator's three kinds of memory.

Offsets, masks and values are NumPy scalars, or arrays that broadcast to (threads, lanes). A mask of None is true.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusec.errors import CompilerFault
from fusec.ir.lanes import Buffer

# Repeated, this is NaN in every float type, and large in every integer type of two bytes or more.
_POISON = 0x7FFD
_NOBODY = -1


def poison(size: int) -> np.ndarray:
    """At least `size` bytes that no kernel should use."""
    return np.full(-(-size // 8) * 4, _POISON, np.uint16).view(np.uint8)


def uniform(value: Any) -> int:
    """A number that all threads must have in common."""
    if value.ndim and value.min() != value.max():
        raise CompilerFault("a loop's bounds, a branch or a bulk copy differ between threads")
    return int(value.flat[0] if value.ndim else value)


def _where(mask: Any, *arrays: Any) -> list[np.ndarray]:
    """The mask at full size, and the elements of each array that it picks."""
    shape = np.broadcast(mask, *arrays).shape
    mask, *arrays_in_full = [each if each.shape == shape else np.full(shape, each) for each in (mask, *arrays)]
    return [mask, *(each[mask] for each in arrays_in_full)]


class Access(NamedTuple):
    buffer: Buffer
    kind: str
    threads: Any
    addresses: Any
    """The address of the first byte of each element."""


class Races:
    """The accesses to shared memory since the last barrier."""

    def __init__(self, size: int, grain: int) -> None:
        self.size, self.grain = size, grain
        self.accesses: list[Access] = []

    def barrier(self) -> None:
        """Checks the accesses so far. Threads may run in any order, so whatever one of them writes, no other may
        touch."""
        accesses, self.accesses = self.accesses, []
        if all(access.kind == "read" for access in accesses):
            return
        cells = [self._cells(access) for access in accesses]
        writer, write_number = np.full((2, self.size // self.grain), _NOBODY, np.int32)
        for number, (access, (threads, at)) in enumerate(zip(accesses, cells)):
            if access.kind == "write":
                writer[at], write_number[at] = threads, number
        for number, (threads, at) in enumerate(cells):
            clashes = (writer[at] != threads) & (writer[at] != _NOBODY)
            if clashes.any():
                cell, thread = at[clashes][0], np.broadcast_to(threads, at.shape)[clashes][0]
                (one, one_thread), (other, other_thread) = sorted(
                    [(number, thread), (write_number[cell], writer[cell])]
                )
                first, second = accesses[one], accesses[other]
                raise CompilerFault(
                    f"{second.kind} after {first.kind} with no barrier, at byte {cell * self.grain} of shared memory: "
                    f"thread {other_thread} in {second.buffer.name} after thread {one_thread} in {first.buffer.name}"
                )

    def _cells(self, access: Access) -> tuple[np.ndarray, np.ndarray]:
        first = access.addresses // self.grain + 0 * access.threads
        return access.threads[..., None], first[..., None] + np.arange(access.buffer.dtype.itemsize // self.grain)


class Memory:
    """A buffer in main memory: the bytes of a whole allocation, and where element 0 lies in them."""

    def __init__(self, buffer: Buffer, raw: np.ndarray, start: int, threads: np.ndarray) -> None:
        self.buffer, self.threads = buffer, threads
        size = buffer.dtype.itemsize
        self.origin, skipped = divmod(start, size)
        self.data = raw[skipped : skipped + (len(raw) - skipped) // size * size].view(buffer.dtype.numpy)
        self.length = len(self.data)
        self.address = raw.ctypes.data + start

    def read(self, offset: Any, mask: Any) -> Any:
        if mask is None:
            return self._get(self.threads, self._checked(offset, "read"))
        if not np.count_nonzero(mask):
            return self.data.dtype.type(0)
        mask, threads, offset = _where(mask, self.threads, offset)
        values = np.zeros(mask.shape, self.data.dtype)
        values[mask] = self._get(threads, self._checked(offset, "read"))
        return values

    def write(self, values: Any, offset: Any, mask: Any) -> None:
        if mask is None:
            self._set(self.threads, self._checked(offset, "write"), values)
        elif np.count_nonzero(mask):
            _, threads, offset, values = _where(mask, self.threads, offset, values)
            self._set(threads, self._checked(offset, "write"), values)

    def check_alignment(self, offset: Any, mask: Any, width: int) -> None:
        size = self.buffer.dtype.itemsize
        wrong = (self.address + offset.astype(np.int64) * size) % (width * size) != 0
        if (wrong if mask is None else wrong & mask).any():
            raise CompilerFault(f"a copy of {width * size} bytes is misaligned in {self.buffer.name}")

    def _checked(self, offset: Any, kind: str) -> Any:
        if offset.ndim == 0:
            at = int(offset) + self.origin
            fits = 0 <= at < self.length
        else:
            at = np.add(offset, self.origin, dtype=np.int64)
            fits = not np.count_nonzero(at.view(np.uint64) >= self.length)
        if not fits:
            raise CompilerFault(
                f"{kind} out of bounds: {self.buffer.name}[{np.min(offset) if np.min(at) < 0 else np.max(offset)}] "
                f"is not from {-self.origin} to {self.length - self.origin - 1}"
            )
        return at

    def _get(self, threads: np.ndarray, at: Any) -> Any:
        return self.data[at]

    def _set(self, threads: np.ndarray, at: Any, values: Any) -> None:
        if values.ndim and values.shape != np.shape(at):
            at, values = np.broadcast_arrays(at, values)
        self.data[at] = values


class SharedMemory(Memory):
    """A part of the block's arena. A block of one thread has no `races` to look for."""

    def __init__(self, buffer: Buffer, arena: np.ndarray, start: int, threads: np.ndarray, races: Races | None) -> None:
        super().__init__(buffer, arena[start : start + buffer.length * buffer.dtype.itemsize], 0, threads)
        self.address, self.races = start, races

    def _get(self, threads: np.ndarray, at: Any) -> Any:
        self._record("read", threads, at)
        return self.data[at]

    def _set(self, threads: np.ndarray, at: Any, values: Any) -> None:
        self._record("write", threads, at)
        super()._set(threads, at, values)

    def _record(self, kind: str, threads: np.ndarray, at: Any) -> None:
        if self.races:
            self.races.accesses.append(Access(self.buffer, kind, threads, self.address + at * self.data.itemsize))


class PrivateMemory(Memory):
    """A buffer in registers. Each thread has a column of its own."""

    def __init__(self, buffer: Buffer, raw: np.ndarray, threads: np.ndarray) -> None:
        super().__init__(buffer, raw, 0, threads)
        self.length = buffer.length
        self.data = self.data[: buffer.length * len(threads)].reshape(buffer.length, len(threads))
        self.users = 0
        """How many running products have it as an operand."""

    def _checked(self, offset: Any, kind: str) -> Any:
        if self.users:
            raise CompilerFault(f"{kind} of {self.buffer.name} with no wait for the product that uses it")
        return super()._checked(offset, kind)

    def check_alignment(self, offset: Any, mask: Any, width: int) -> None:
        """Registers have no alignment."""

    def _get(self, threads: np.ndarray, at: Any) -> Any:
        if isinstance(at, int):
            return self.data[at, 0] if len(threads) == 1 else self.data[at, :, None].copy()
        return self.data[at, threads]

    def _set(self, threads: np.ndarray, at: Any, values: Any) -> None:
        if isinstance(at, int) and values.shape[1:] in ((), (1,)):
            self.data[at, :, None] = values
        else:
            self.data[at + np.zeros(values.shape, np.intp), threads] = values
