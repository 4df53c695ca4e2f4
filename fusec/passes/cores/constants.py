"""The free constants of the CPU's cost model."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class CoreConstants:
    """In cycles, but for the factors."""

    # For each vector of 32 bytes.
    arithmetic: float = 0.5
    load: float = 0.5
    store: float = 1.0
    shuffle: float = 0.6
    division: float = 5
    function: float = 14
    # For each instruction or loop.
    broadcast: float = 0.5
    element: float = 1.0
    latency: float = 4
    trip: float = 0.5
    loop: float = 5
    operation: float = 40
    block: float = 150
    halving: float = 1.2
    """Each step of a sum over a vector's lanes."""
    waking: float = 8000
    """Of the other cores."""

    # For each byte from the second cache, the last one and main memory, and for the start of each run there.
    second_byte: float = 0.04
    last_byte: float = 0.07
    memory_byte: float = 0.13
    second_run: float = 2
    last_run: float = 25
    memory_run: float = 110
    fresh_byte: float = 0.25
    """The operating system clears each page of a large new array."""

    # Factors.
    written: float = 1.3
    """A stored byte's time over a loaded one's."""
    crowding: float = 0.87
    """The room that data takes in a cache, over its size."""
    conflicts: float = 4
    """The same for rows of an array, whose pitch may send them all to a few sets."""
    prefetched: float = 0.65
    """Of the wait for a tile that is fetched ahead, what the products hide."""
    overlap: float = 3
    memory_overlap: float = 2
    """The norms in which a core's units add up, and those with memory."""
    straggling: float = 0.3
    """Of one block's time, what the other cores wait for at the end."""


FITTED = CoreConstants()
