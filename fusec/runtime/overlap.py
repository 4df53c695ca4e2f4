"""Which arrays share memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusec.errors import FusecValueError
from fusec.runtime.libraries import Strided

_MOST_WORK = 1 << 20


class Hazard(NamedTuple):
    """Two arguments' bounds meet if the second's address less the first's is strictly between `low` and `high`."""

    first: int
    second: int
    low: int
    high: int


def hazards(pairs: list[tuple[int, int]], arrays: list[Strided]) -> list[Hazard]:
    bounds = {at: arrays[at].bounds for pair in pairs for at in pair if all(arrays[at].shape)}
    return [
        Hazard(first, second, bounds[first][0] - bounds[second][1], bounds[first][1] - bounds[second][0])
        for first, second in pairs
        if first in bounds and second in bounds
    ]


def require_distinct_elements(out: Strided) -> None:
    # If two elements meet, so do two with the same difference of subscripts, of which the leading ones are 0.
    rest = out.as_numpy()
    while rest.ndim and rest.size:
        if _share(rest[:1], rest[1:]):
            raise FusecValueError(f"the elements of out overlap: it has shape {out.shape} and strides {out.strides}")
        rest = rest[0, ...]


def require_disjoint(first: Strided, second: Strided) -> None:
    if _share(first.as_numpy(), second.as_numpy()):
        raise FusecValueError("two arrays of out share memory")


def _share(first: np.ndarray, second: np.ndarray) -> bool:
    return np.may_share_memory(first, second, _MOST_WORK)  # type: ignore[arg-type]
