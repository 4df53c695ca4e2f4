"""Pads tiles in shared memory, so that the lanes of a warp fall in different banks."""

from __future__ import annotations

from functools import lru_cache
from math import inf, prod
from operator import mul
from typing import NamedTuple

from fusec.ir.integers import ceil_div

BANK_BYTES = 128
"""All the banks together, which is what one cycle can move."""
_WARP = 32
# Growing a tile by its own size must save this fraction of its accesses' cycles.
_WORTH_DOUBLING = 0.6


class Pattern(NamedTuple):
    """How the threads of some operation meet a tile."""

    lanes: tuple[tuple[int, tuple[int, ...]], ...]
    """For each digit of a thread's number: its size, and its step along each axis."""
    width: int
    """The number of elements that each thread moves at once."""
    times: int


@lru_cache(maxsize=1 << 14)
def padded_strides(sizes: tuple[int, ...], patterns: tuple[Pattern, ...], itemsize: int) -> tuple[int, ...]:
    """The strides of axes with these sizes, fastest first, and then the whole length. Each is chosen in turn."""
    grain = max(pattern.width for pattern in patterns)
    strides: tuple[int, ...] = (1,)
    for axis, size in enumerate(sizes, 1):
        least = ceil_div(strides[-1] * size, grain) * grain
        crossing = [each for each in patterns if axis < len(sizes) and any(steps[axis] for _, steps in each.lanes)]
        choices = range(least, least + BANK_BYTES // itemsize, max(grain, 4 // itemsize))
        strides += (_best_stride(choices, strides, patterns, crossing, itemsize) if crossing else least,)
    return strides


def _best_stride(
    choices: range, strides: tuple[int, ...], patterns: tuple[Pattern, ...], crossing: list[Pattern], itemsize: int
) -> int:
    """The next axis's stride, which only the `crossing` patterns meet. The search ends once none could be better."""
    others = sum([each.times * passes(each, strides, itemsize) for each in patterns if each not in crossing])
    fewest = others + sum([each.times * fewest_passes(each, itemsize) for each in crossing])
    best, best_cost = choices[0], inf
    for stride in choices:
        growth = 1 + _WORTH_DOUBLING * (stride / choices[0] - 1)
        if fewest * growth >= best_cost:
            break
        cycles = others + sum([each.times * passes(each, (*strides, stride), itemsize) for each in crossing])
        if cycles * growth < best_cost:
            best, best_cost = stride, cycles * growth
    return best


def fewest_passes(pattern: Pattern, itemsize: int) -> int:
    """The cycles of a warp's access that has no conflicts."""
    lanes = min(_WARP, prod([size for size, _ in pattern.lanes]))
    return ceil_div(lanes, BANK_BYTES // max(4, pattern.width * itemsize))


def passes(pattern: Pattern, strides: tuple[int, ...], itemsize: int) -> int:
    """The cycles of one warp's access. Axes without a stride are left out."""
    lanes = [(size, itemsize * sum(map(mul, steps, strides))) for size, steps in pattern.lanes]
    return _passes(tuple(lanes), max(4, pattern.width * itemsize))


@lru_cache(maxsize=1 << 14)
def _passes(lanes: tuple[tuple[int, int], ...], width: int) -> int:
    offsets = [0]
    for size, step in lanes:
        offsets = [offset + n * step for n in range(min(size, ceil_div(_WARP, len(offsets)))) for offset in offsets]
    words, together, total = [offset // width for offset in offsets[:_WARP]], BANK_BYTES // width, 0
    for at in range(0, len(words), together):
        banks = [word % together for word in set(words[at : at + together])]
        total += 1 if len(distinct := set(banks)) == len(banks) else max(map(banks.count, distinct))
    return total
