"""The cost model's free constants. `python -m benchmarks.calibrate` fits them to the times of many schedules."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Constants:
    # Instructions.
    address: float = 6
    """For an access to main memory."""
    decode: float = 6
    """For each piece of a joint in an address."""
    function_call: float = 25
    widening: float = 6
    loop_step: float = 24
    block_start: float = 45
    operation: float = 1
    """For each element of a Map or Reduce, beside its operators."""
    matrix: float = 1
    """A matrix instruction."""
    mirror: float = 2
    """A tile's mirror image, in stores of the tile."""

    # Cycles.
    barrier: float = 45
    shuffle: float = 30
    block_launch: float = 100
    loaded_line: float = 1
    stored_line: float = 1
    """Of the first-level cache, for each line that an instruction touches."""

    # The warps that a unit needs to keep a resource busy.
    warps_for_arithmetic: float = 3.2
    warps_for_issue: float = 13.5
    warps_for_shared: float = 4

    # Norms in which simultaneous things add up: 1 would be no overlap at all, and infinity a perfect one.
    overlap: float = 2.6
    block_overlap: float = 2.6
    """Of the blocks on one unit."""
    memory_overlap: float = 4
    """Of the units' work with main memory's."""

    # The bytes that each separate run of memory costs beyond its own.
    load_run: float = 60
    store_run: float = 20
    ragged: float = 20
    """If a store leaves part of a sector."""
    load_waste: float = 64
    store_waste: float = 96
    """In main memory, if its neighbours come too late to find it cached."""
    page: float = 16
    """In main memory, in any case."""

    # Shares.
    store: float = 1.2
    written: float = 1.05
    """A stored byte's time over a loaded one's, on the way to the last cache and in main memory."""
    in_flight: float = 0.5
    """Of the first-level cache, that can wait for loads."""
    straddling: float = 0.5
    """Of the runs that could cross a line's end, those that do."""
    crowding: float = 1
    """The room that data takes in the last cache, over its size."""
    arithmetic: float = 1
    """An atom's time over its row's."""


FITTED = Constants()
