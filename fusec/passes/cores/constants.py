"""The free constants of the CPU's cost model."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class CoreConstants:
    """In cycles, but for the factors."""

    # For each vector of 32 bytes.
    arithmetic: float = 0.5
    load: float = 0.489
    store: float = 2.51
    shuffle: float = 0.777
    division: float = 5
    function: float = 14
    # For each instruction or loop.
    broadcast: float = 0.431
    element: float = 0.961
    latency: float = 4
    trip: float = 0.243
    loop: float = 4.77
    operation: float = 47.7
    block: float = 148
    halving: float = 0.891
    """Each step of a sum over a vector's lanes."""
    waking: float = 8000
    """Of the other cores."""

    # For each byte from the second cache, the last one and main memory, and for the start of each run there.
    second_byte: float = 0.011
    last_byte: float = 0.0626
    memory_byte: float = 0.0946
    second_run: float = 1.71
    last_run: float = 5.51
    memory_run: float = 2.02
    unforeseen_byte: float = 0.177
    ramp_bytes: float = 2.79e04
    """What a byte from main memory costs more, until its run has gone on so long that the prefetchers are ahead."""
    fresh_byte: float = 0.211
    """The operating system clears each page of a large new array."""

    # Factors.
    written: float = 0.289
    """A stored byte's time over a loaded one's."""
    crowding: float = 1.1
    """The room that data takes in a cache, over its size."""
    conflicts: float = 1.06
    """The same for rows of an array, whose pitch may send them all to a few sets."""
    prefetched: float = 0.625
    """Of the wait for a tile that is fetched ahead, what the products hide."""
    overlap: float = 4.92
    memory_overlap: float = 1.32
    prefetch_overlap: float = 1.57
    """The norms in which a core's units add up, those with memory, and all that with what is fetched ahead."""
    straggling: float = 0.3
    """Of one block's time, what the other cores wait for at the end."""


FITTED = CoreConstants()
