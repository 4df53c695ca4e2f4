"""The cost model's free constants. `python -m benchmarks.calibrate` fits them to the times of many schedules."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Constants:
    # Instructions.
    address: float = 11.8
    """For an access to main memory."""
    decode: float = 14.8
    """For each piece of a joint in an address."""
    store_address: float = 5.74
    function_call: float = 35.3
    widening: float = 5.08
    loop_step: float = 13.4
    block_start: float = 19.7
    operation: float = 3.57
    """For each element of a Map or Reduce, beside its operators."""
    matrix: float = 0.533
    """A matrix instruction."""
    mirror: float = 0.667
    """A tile's mirror image, in stores of the tile."""

    long_code: float = 968
    """A Map or Reduce of this many instructions takes twice as long for each."""

    # Cycles.
    wait: float = 1.17
    """For a load from main memory, in the target's latencies."""
    copy_wait: float = 0.717
    """For a staged tile."""
    barrier: float = 49.1
    shuffle: float = 27.6
    block_launch: float = 56.1
    loaded_line: float = 0.498
    stored_line: float = 1.05
    """Of the first-level cache, for each line that an instruction touches."""

    # The warps that a unit needs to keep a resource busy.
    warps_for_arithmetic: float = 4.09
    warps_for_issue: float = 3.98
    warps_for_shared: float = 2.1

    # Norms in which simultaneous things add up: 1 would be no overlap at all, and infinity a perfect one.
    overlap: float = 1.67
    fetch_overlap: float = 2.57
    """Of the last cache's work with a unit's own."""
    block_overlap: float = 2.42
    """Of the blocks on one unit."""
    memory_overlap: float = 2.9
    """Of the units' work with main memory's."""

    # The bytes that each separate run of memory costs beyond its own.
    load_run: float = 94.6
    store_run: float = 42.7
    ragged: float = 73.6
    """If a store leaves part of a sector."""
    load_waste: float = 3.82
    store_waste: float = 17.9
    """In main memory, if its neighbours come too late to find it cached."""
    load_page: float = 10.5
    store_page: float = 31.7
    ragged_page: float = 161
    """In main memory, unless its neighbours come at the same time."""
    torn: float = 162
    """In main memory, if it is evicted before its sectors are whole."""
    togetherness: float = 0.499
    sweeping_togetherness: float = 0.459
    """The power of the number of such neighbours that divides it. Blocks that sweep drift apart."""
    swept_load: float = 0.209
    swept_store: float = 0.647
    """What divides it, if the next trip of a sweep has the neighbour."""

    # Shares.
    store: float = 1.44
    written: float = 1.03
    """A stored byte's time over a loaded one's, on the way to the last cache and in main memory."""
    producing: float = 0.168
    """Of the work on a staged tile that is not just copied, what no product hides."""
    in_flight: float = 0.319
    """Of the first-level cache, that can wait for loads."""
    straddling: float = 2.14
    """Of the runs that could cross a line's end, those that do."""
    open_crowding: float = 0.992
    crowding: float = 0.903
    """The room that data takes in the last cache, over its size."""
    fetch: float = 0.57
    issue: float = 0.757
    shared: float = 0.806
    half_arithmetic: float = 0.797
    scalar_arithmetic: float = 1.07
    arithmetic: float = 0.833
    """An atom's time over its row's."""


FITTED = Constants()
