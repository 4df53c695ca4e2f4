"""The cost model's free constants. `python -m benchmarks.calibrate` fits them to the times of many schedules."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Constants:
    # Instructions.
    address: float = 9.68
    """For an access to main memory."""
    decode: float = 17.5
    """For each piece of a joint in an address."""
    store_address: float = 4.73
    function_call: float = 31.5
    widening: float = 4.79
    loop_step: float = 15.5
    block_start: float = 17.8
    operation: float = 3.95
    """For each element of a Map or Reduce, beside its operators."""
    matrix: float = 0.431
    """A matrix instruction."""
    mirror: float = 0.553
    """A tile's mirror image, in stores of the tile."""

    long_code: float = 809
    """A Map or Reduce of this many instructions takes twice as long for each."""

    # Cycles.
    wait: float = 1.2
    """For a load from main memory, in the target's latencies."""
    copy_wait: float = 0.662
    """For a staged tile."""
    shared_wait: float = 39
    matrix_wait: float = 27.8
    barrier: float = 81.3
    shuffle: float = 26.2
    block_launch: float = 42.7
    loaded_line: float = 0.569
    stored_line: float = 1.22
    """Of the first-level cache, for each line that an instruction touches."""

    # The warps that a unit needs to keep a resource busy.
    warps_for_arithmetic: float = 4.13
    warps_for_issue: float = 2.08
    warps_for_shared: float = 2.01

    # Norms in which simultaneous things add up: 1 would be no overlap at all, and infinity a perfect one.
    overlap: float = 1.61
    fetch_overlap: float = 1.98
    """Of the last cache's work with a unit's own."""
    block_overlap: float = 2.09
    """Of the blocks on one unit."""
    memory_overlap: float = 3.09
    """Of the units' work with main memory's."""

    # The bytes that each separate run of memory costs beyond its own.
    load_run: float = 114
    store_run: float = 51.4
    ragged: float = 33.4
    """If a store leaves part of a sector."""
    load_waste: float = 4.28
    store_waste: float = 14.1
    """In main memory, if its neighbours come too late to find it cached."""
    load_page: float = 12.4
    store_page: float = 23.9
    ragged_page: float = 155
    """In main memory, unless its neighbours come at the same time."""
    torn: float = 156
    """In main memory, if it is evicted before its sectors are whole."""
    togetherness: float = 0.447
    sweeping_togetherness: float = 0.408
    """The power of the number of such neighbours that divides it. Blocks that sweep drift apart."""
    swept_load: float = 0.239
    swept_store: float = 0.59
    """What divides it, if the next trip of a sweep has the neighbour."""

    # Shares.
    store: float = 1.96
    written: float = 1.03
    """A stored byte's time over a loaded one's, on the way to the last cache and in main memory."""
    producing: float = 0.437
    """Of the work on a staged tile that is not just copied, what no product hides."""
    two_stages: float = 0.185
    """Of the wait for a tile, what a ring of only two stages leaves exposed."""
    in_flight: float = 0.281
    """Of the first-level cache, that can wait for loads."""
    straddling: float = 1.78
    """Of the runs that could cross a line's end, those that do."""
    open_crowding: float = 1.01
    crowding: float = 0.89
    """The room that data takes in the last cache, over its size."""
    fetch: float = 0.436
    issue: float = 0.697
    shared: float = 0.71
    half_arithmetic: float = 0.788
    scalar_arithmetic: float = 0.934
    arithmetic: float = 0.828
    """An atom's time over its row's."""


FITTED = Constants()
