"""The cheapest path of each einsum in a chain, found from the shapes alone, and what the chain then costs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import opt_einsum

from fusec.benchmarking.workloads import Array, Case, Einsum

# The exhaustive search takes too long for more operands than this.
_MOST_OPERANDS = 6


class PathStep(NamedTuple):
    positions: tuple[int, ...]
    """The step takes the operands at these positions from the list, and appends its result."""
    subscripts: str


Paths = dict[str, list[PathStep]]
"""The steps of each einsum, by its subscripts."""


class Survey(NamedTuple):
    paths: Paths
    flops: int
    """The arithmetic of the einsums only, with no saving for symmetry."""
    bytes: int
    """The size of the operands and the largest result or intermediate."""
    least_bytes: int
    """The size of the operands and the result."""
    floor_us: float
    """The least time at an H100's nominal rates, so that generated cases are the same on every machine."""


class _Outline(np.ndarray):
    """An array with a shape and no data."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **settings: Any) -> np.ndarray:
        return _outline(np.broadcast_shapes(*map(np.shape, operands)))


def _outline(shape: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(0.0, shape).view(_Outline)


def cheapest(subscripts: str, shapes: Sequence[Sequence[int]]) -> tuple[list[PathStep], Any]:
    """The steps of one einsum, and opt_einsum's account of them."""
    search = "optimal" if len(shapes) <= _MOST_OPERANDS else "auto-hq"
    _, found = opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=search)
    return [PathStep(positions, step) for positions, _, step, *_ in found.contraction_list], found


def survey(case: Case) -> Survey:
    paths, flops, sizes = {}, [], []

    def einsum(subscripts: str, *operands: Array) -> Array:
        paths[subscripts], found = cheapest(subscripts, [operand.shape for operand in operands])
        flops.append(int(found.opt_cost))
        sizes.append(int(found.largest_intermediate))
        return _outline([found.size_dict[label] for label in found.output_subscript])

    result = case.chain(einsum, *map(_outline, case.shapes))
    dtype, elements = np.dtype(case.dtype), sum(map(math.prod, case.shapes))
    total = sum(flops) * (4 if dtype.kind == "c" else 1)
    least_bytes = (elements + result.size) * dtype.itemsize
    floor_us = max(total / (800e6 if dtype.itemsize == 2 else 66e6), least_bytes / 3e6)
    return Survey(paths, total, (elements + max(sizes)) * dtype.itemsize, least_bytes, floor_us)


def shrunk(case: Case, most_flops: float = 10e9, most_bytes: float = 300e6) -> Case:
    """The case with its longest indices halved until it is within both limits."""
    while (cost := survey(case)).flops > most_flops or cost.bytes > most_bytes:
        longest = max(case.extents.values())
        extents = {label: extent // 2 if extent == longest else extent for label, extent in case.extents.items()}
        case = replace(case, extents=extents)
    return case


def stepwise(paths: Paths, prepare: Callable[[str], Callable[..., Array]]) -> Einsum:
    """An einsum that follows `paths`. `prepare(subscripts)` gives the function for one step."""
    steps = {
        whole: [(_in_turn(step.positions), prepare(step.subscripts)) for step in path] for whole, path in paths.items()
    }

    def einsum(subscripts: str, *operands: Array) -> Array:
        pending = list(operands)
        for positions, contract in steps[subscripts]:
            pending.append(contract(*map(pending.pop, positions)))
        return pending[0]

    return einsum


def _in_turn(positions: Sequence[int]) -> list[int]:
    """Where each operand is, once those before it have been taken."""
    return [position - sum(taken < position for taken in positions[:n]) for n, position in enumerate(positions)]


def along_paths(xp: ModuleType, paths: Paths) -> Einsum:
    """NumPy's or CuPy's einsum, told the path."""
    optimize = {whole: ["einsum_path", *(step.positions for step in path)] for whole, path in paths.items()}
    return lambda subscripts, *operands: xp.einsum(subscripts.rstrip(), *operands, optimize=optimize[subscripts])
