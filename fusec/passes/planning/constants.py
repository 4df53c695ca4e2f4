"""The cost model's free constants. `python -m benchmarks.calibrate` fits them to the times of many schedules."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Constants:
    # Instructions.
    address: float = 9.48
    """For an access to main memory."""
    decode: float = 14.3
    """For each piece of a joint in an address."""
    store_address: float = 6.92
    function_call: float = 36.2
    widening: float = 2.89
    loop_step: float = 15.4
    block_start: float = 21.5
    operation: float = 3.94
    """For each element of a Map or Reduce, beside its operators."""
    matrix: float = 0.564
    """A matrix instruction."""
    mirror: float = 0.711
    """A tile's mirror image, in stores of the tile."""

    long_code: float = 915
    """A Map or Reduce of this many instructions takes twice as long for each."""

    # Cycles.
    wait: float = 1.38
    """For a load from main memory, in the target's latencies."""
    copy_wait: float = 0.862
    """For a staged tile."""
    barrier: float = 61.6
    shuffle: float = 28.7
    block_launch: float = 63.3
    loaded_line: float = 0.559
    stored_line: float = 1.11
    """Of the first-level cache, for each line that an instruction touches."""

    # The warps that a unit needs to keep a resource busy.
    warps_for_arithmetic: float = 3.59
    warps_for_issue: float = 8.76
    warps_for_shared: float = 3.8

    # Norms in which simultaneous things add up: 1 would be no overlap at all, and infinity a perfect one.
    overlap: float = 1.85
    block_overlap: float = 4.94
    """Of the blocks on one unit."""
    memory_overlap: float = 2.65
    """Of the units' work with main memory's."""

    # The bytes that each separate run of memory costs beyond its own.
    load_run: float = 87.1
    store_run: float = 41
    ragged: float = 124
    """If a store leaves part of a sector."""
    load_waste: float = 3.84
    store_waste: float = 20.2
    """In main memory, if its neighbours come too late to find it cached."""
    load_page: float = 11.2
    store_page: float = 39
    ragged_page: float = 189
    """In main memory, unless its neighbours come at the same time."""
    togetherness: float = 0.467
    sweeping_togetherness: float = 0.498
    """The power of the number of such neighbours that divides it. Blocks that sweep drift apart."""
    swept_load: float = 0.191
    swept_store: float = 0.72
    """What divides it, if the next trip of a sweep has the neighbour."""

    # Shares.
    store: float = 1.75
    written: float = 1.03
    """A stored byte's time over a loaded one's, on the way to the last cache and in main memory."""
    producing: float = 0.191
    """Of the work on a staged tile that is not just copied, what no product hides."""
    in_flight: float = 0.235
    """Of the first-level cache, that can wait for loads."""
    straddling: float = 2.59
    """Of the runs that could cross a line's end, those that do."""
    crowding: float = 0.908
    """The room that data takes in the last cache, over its size."""
    fetch: float = 0.393
    issue: float = 0.695
    shared: float = 0.824
    half_arithmetic: float = 0.773
    scalar_arithmetic: float = 1.14
    arithmetic: float = 0.842
    """An atom's time over its row's."""


FITTED = Constants()
