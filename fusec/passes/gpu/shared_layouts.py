"""Lays a tile out in shared memory, for the layouts in which its writer and its readers meet it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Digit, Digits, Layout, count
from fusec.ir.nest import Tile, TileRead
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.gpu.banks import Pattern, fewest_passes, padded_strides, passes
from fusec.passes.gpu.swizzles import Matrix, Swizzle, swizzle_for

_ROW_BYTES = 16


class Matrices(NamedTuple):
    """A fragment as whole matrices of 8 rows of 16 bytes, which a warp can load with one instruction."""

    rows: Layout
    """The layout in which each lane stands at the start of one row."""
    digits: Digits
    """The register digits that tell the matrices of one load apart."""
    transposed: bool


class Use(NamedTuple):
    subscripts: tuple[Index | int, ...]
    layout: Layout
    matrix_dtype: DType | None = None
    """The dtype of the operands of the matrix instruction that takes it, if one does."""
    matrix: Matrix | None = None
    """What that instruction reads, if it is a warpgroup's."""


@dataclass(eq=False)
class SharedLayout:
    """Where the elements of a tile lie in shared memory."""

    strides: tuple[int, ...]
    length: int
    passes: Mapping[Layout, int]
    """The cycles that a warp takes for its whole part of the tile, in each of the layouts that meet it."""
    matrices: Mapping[tuple[tuple[Index | int, ...], Layout], Matrices]
    """The reads that load whole matrices, by their subscripts and layouts."""
    swizzle: Swizzle | None = None

    def as_matrices(self, read: TileRead, layout: Layout) -> Matrices | None:
        return self.matrices.get((read.subscripts, layout)) if type(read) is TileRead else None


def shared_layout(
    tile: Tile, writer: Layout, readers: Sequence[Use], tiles: Mapping[Index, int], target: GpuTarget
) -> SharedLayout:
    """The tile runs along its writer's threads. It is swizzled if warpgroups can then read it, and else padded."""
    written = [digit.index for digit in writer.vector + writer.threads + writer.registers if digit.index]
    axes = [tile.indices.index(index) for index in dict.fromkeys([*written, *tile.indices]) if index in tile.indices]
    sizes, itemsize = tuple([tiles[tile.indices[axis]] for axis in axes]), tile.dtype.itemsize
    uses, patterns, matrices = [Use(tile.indices, writer), *readers], [], {}
    in_place = [(use.subscripts, use.matrix) for use in readers if use.matrix]
    if in_place and (swizzle := swizzle_for(tile, axes, in_place, tiles)):
        for use in uses:
            patterns.append(_pattern(use.layout, None, [use.subscripts[axis] for axis in axes], itemsize, target))
        cycles = {use.layout: each.times * fewest_passes(each, itemsize) for use, each in zip(uses, patterns)}
        return SharedLayout(swizzle.strides, prod(sizes), cycles, {}, swizzle)
    for use in uses:
        subscripts, found = [use.subscripts[axis] for axis in axes], None
        if target.matrix_loads and use.matrix_dtype is tile.dtype and (found := _matrices(use, subscripts, tiles)):
            matrices[use.subscripts, use.layout] = found
        patterns.append(_pattern(use.layout, found, subscripts, itemsize, target))
    strides = padded_strides(sizes, tuple(patterns), itemsize)
    cycles = {use.layout: each.times * passes(each, strides, itemsize) for use, each in zip(uses, patterns)}
    return SharedLayout(tuple([strides[axes.index(axis)] for axis in range(len(axes))]), strides[-1], cycles, matrices)


def _matrices(use: Use, subscripts: list[Index | int], tiles: Mapping[Index, int]) -> Matrices | None:
    """How an operand is loaded as matrices, if it can be. The subscripts come fastest first."""
    if not (subscripts and isinstance(subscripts[0], Index) and use.matrix_dtype):
        return None
    matrices = _as_matrices(use.layout, subscripts[0], use.matrix_dtype.itemsize)
    is_exact = matrices and all(use.layout.reach(at) == tiles[at] for at in subscripts if isinstance(at, Index))
    return matrices if is_exact else None


def _pattern(
    layout: Layout, matrices: Matrices | None, subscripts: list[Index | int], itemsize: int, target: GpuTarget
) -> Pattern:
    if matrices:
        layout, width = matrices.rows, _ROW_BYTES // itemsize
        times = count(layout.registers + layout.outer)
    else:
        is_whole = len(layout.vector) == 1 and layout.vector[0].index in subscripts[:1]
        width = gcd(count(layout.vector), target.vector_bytes // itemsize) if is_whole else 1
        times = layout.slots // width * count(layout.outer)
    lanes, left = [], target.warp_size
    for index, size, step in layout.threads:
        if left > 1:
            lanes.append((size, tuple([step * (at == index) for at in subscripts])))
            left = ceil_div(left, size)
    return Pattern(tuple(lanes), width, times)


def _as_matrices(fragment: Layout, fastest: Index, itemsize: int) -> Matrices | None:
    """A fragment as matrices, if it can be loaded so from a tile that has stride 1 along `fastest` and whole rows."""
    row = _ROW_BYTES // itemsize
    ends = list(accumulate([digit.size for digit in fragment.threads], mul))
    if count(fragment.vector) * 4 != row or not {4, 32} <= set(ends):
        return None
    quad, warp = ends.index(4) + 1, ends.index(32) + 1
    across, down = _counted(fragment.vector + fragment.threads[:quad]), fragment.threads[quad:warp]
    if across is None:
        return None
    if transposed := across != fastest:
        if itemsize != 2 or _counted(down) != fastest:
            return None
        down = (Digit(across, 8, 1),)
    pairs = tuple(takewhile(lambda digit: digit.size == 2, fragment.registers[:2]))
    threads = (*down, *pairs, Digit(None, 4 // count(pairs), 1), *fragment.threads[warp:])
    return Matrices(Layout((), fragment.registers[len(pairs) :], threads, fragment.outer), pairs, transposed)


def _counted(digits: Digits) -> Index | None:
    """The index along which the digits together count 0, 1, 2 and so on, if there is one."""
    index, steps = digits[0].index, accumulate([digit.size for digit in digits], mul, initial=1)
    return index if all((digit.index, digit.step) == (index, step) for digit, step in zip(digits, steps)) else None
