"""What a schedule decides about layouts, beyond its atom. `Layouts` works out the rest."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Via(StrEnum):
    """How a tile gets from the threads that wrote it to a reader."""

    REGISTERS = "registers"
    """The reader has the writer's layout, so each thread holds what it wants."""
    SHARED = "shared"
    """The tile passes through shared memory, so the reader can have a layout of its own."""


class Side(StrEnum):
    """A side of an atom's sums. Adjacent columns are in one lane, and adjacent rows are in adjacent lanes."""

    COLUMNS = "columns"
    ROWS = "rows"


class LayoutChoices(NamedTuple):
    """A tile that is to stay in registers still passes through shared memory if no one layout suits both its ends."""

    to_store: Via = Via.REGISTERS
    """How each result gets to its store."""
    to_product: Via = Via.SHARED
    """How one product's sums get to the next product. To stay in registers, each warp keeps to its own rows."""
    fastest: Side = Side.COLUMNS
    """The side of a matrix atom that runs along the fastest index. With the rows there, a result that must be stored
    element by element sends each sector once."""

    def __str__(self) -> str:
        """It names only the choices that are not the usual ones."""
        phrases = [
            "stored through shared memory" if self.to_store is Via.SHARED else None,
            "operand in registers" if self.to_product is Via.REGISTERS else None,
            "atom transposed" if self.fastest is Side.ROWS else None,
        ]
        return ", ".join(filter(None, phrases))
