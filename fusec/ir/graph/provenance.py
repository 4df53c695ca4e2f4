"""Where a Graph comes from, and what the user calls its parts. Only `explain()` reads this, and no key includes it."""

from __future__ import annotations

from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

Stack = tuple[tuple[CodeType, int], ...]
"""The Python calls that were under way, innermost first, each as its code and the offset of its instruction."""


class PlaceInText(NamedTuple):
    """A statement of the language, at an offset into the program's text."""

    text: str
    at: int
    target: str


Place = Stack | PlaceInText


class Provenance(NamedTuple):
    """What a front end knows."""

    names: Mapping[str, str]
    """What the user calls each input, by its own name."""
    letters: Mapping[str, str]
    """The indices that the user has spelled, by their sizes."""
    places: Mapping[str, Place]
    """Where each Op was written, by the name of its result."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Code cannot be pickled, so the places stay in their process."""
        return Provenance, (self.names, self.letters, {})
