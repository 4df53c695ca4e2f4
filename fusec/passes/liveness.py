"""Lays buffers out in one stretch of memory, where those that are never needed together overlap."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from fusec.ir.integers import ceil_div

WORKSPACE_ALIGNMENT = 256


class Pointer(NamedTuple):
    """A place in a tensor's memory, before the tensor's address is known."""

    tensor_name: str
    byte_offset: int


class Life(NamedTuple):
    name: str
    bytes: int
    first: int
    last: int
    """The first and the last step that use the buffer."""


def aligned(size: int, alignment: int = WORKSPACE_ALIGNMENT) -> int:
    return ceil_div(size, alignment) * alignment


def lives_of(steps: Sequence[Iterable[Pointer]], sizes: Mapping[str, int]) -> list[Life]:
    """The lives of the buffers that have these sizes, from the places that each step uses. The largest come first."""
    lives: dict[str, Life] = {}
    for step, places in enumerate(steps):
        for name in sizes.keys() & {each.tensor_name for each in places}:
            lives[name] = Life(name, sizes[name], lives[name].first if name in lives else step, step)
    return largest_first(lives.values())


def largest_first(lives: Iterable[Life]) -> list[Life]:
    return sorted(lives, key=lambda life: (-life.bytes, life.first, life.name))


def peak_bytes(lives: Iterable[Life]) -> int:
    """The most bytes that are alive at once. No layout takes less."""
    changes: Counter[int] = Counter()
    for life in lives:
        changes[life.first] += life.bytes
        changes[life.last + 1] -= life.bytes
    return max(accumulate([changes[step] for step in sorted(changes)], initial=0))


def held_bytes(lives: Sequence[Life], steps: int) -> list[int]:
    """For each step, the offset from which on no buffer is alive."""
    offsets, ends = lay_out(lives)[0], [0] * steps
    for life in lives:
        end = aligned(offsets[life.name] + life.bytes)
        ends[life.first : life.last + 1] = [max(end, each) for each in ends[life.first : life.last + 1]]
    return ends


def lay_out(lives: Iterable[Life], alignment: int = WORKSPACE_ALIGNMENT) -> tuple[dict[str, int], int]:
    """Puts each buffer, in turn, in the first gap that holds it. Gives the offsets, and the bytes of the whole."""
    offsets: dict[str, int] = {}
    placed: list[tuple[int, Life]] = []
    for life in lives:
        offset = 0
        rivals = [(start, other) for start, other in placed if other.first <= life.last and life.first <= other.last]
        for start, other in sorted(rivals):
            if offset + life.bytes > start:
                offset = max(offset, aligned(start + other.bytes, alignment))
        offsets[life.name] = offset
        placed.append((offset, life))
    return offsets, max([start + life.bytes for start, life in placed], default=0)
