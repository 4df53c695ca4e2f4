"""Lays temporaries out in one workspace, where those that are never needed together overlap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from fusec.ir.integers import ceil_div

WORKSPACE_ALIGNMENT = 256


class Life(NamedTuple):
    name: str
    bytes: int
    first: int
    last: int
    """The steps that use it."""


def aligned(size: int) -> int:
    return ceil_div(size, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT


def lay_out(lives: Iterable[Life]) -> tuple[dict[str, int], int]:
    """Each takes the first gap among those that come before it. Gives the offsets, and the bytes of the whole."""
    offsets: dict[str, int] = {}
    placed: list[tuple[int, Life]] = []
    for life in lives:
        offset = 0
        for start, other in sorted(
            each for each in placed if each[1].first <= life.last and life.first <= each[1].last
        ):
            if offset + life.bytes > start:
                offset = max(offset, aligned(start + other.bytes))
        offsets[life.name] = offset
        placed.append((offset, life))
    return offsets, max([start + life.bytes for start, life in placed], default=0)
