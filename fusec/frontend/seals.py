"""What is known of a sealed array: one from `fusec.index` or `fusec.constant`, whose values never change."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

_serial_numbers = count(1)


class Seal:
    """It lives as long as its array."""

    def __init__(self, values: np.ndarray, is_constant: bool) -> None:
        self.values, self.is_constant, self.number = values, is_constant, next(_serial_numbers)
        self.tables: dict[Hashable, Any] = {}
        """The inversions that calls have needed, on their devices."""

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest element."""
        return (int(self.values.min()), int(self.values.max())) if self.values.size else (0, -1)

    @cached_property
    def is_distinct(self) -> bool:
        """Whether no two elements are the same subscript. With a negative one, that depends on the axis."""
        return self.bounds[0] >= 0 and len(np.unique(self.values)) == self.values.size


class Sealed:
    """A base of each library's class of sealed arrays. Views and copies may have that class too, but have no Seal."""

    _seal: Seal | None = None


def signature_of(array: Any) -> int:
    """The number of a constant's Seal, -1 for any index array, and 0 for an array that has no Seal."""
    return 0 if (seal := seal_of(array)) is None else seal.number if seal.is_constant else -1


def seal_of(array: Any) -> Seal | None:
    """A tensor can be changed through another on its memory. That counts as a version, which breaks the Seal."""
    return array._seal if isinstance(array, Sealed) and not getattr(array, "_version", 0) else None
