"""The cost model's free constants. `python -m benchmarks.calibrate` fits them to the times of many schedules."""

from __future__ import annotations

from dataclasses import dataclass

from fusec.ir.target import Target


@dataclass
class Constants:
    # Instructions.
    address: float = 6.04
    """For an access to main memory."""
    decode: float = 10.4
    """For each piece of a joint in an address."""
    store_address: float = 1.47
    function_call: float = 28.2
    widening: float = 5.51
    loop_step: float = 36
    block_start: float = 11.7
    operation: float = 1.14
    """For each element of a Map or Reduce, beside its operators."""
    matrix: float = 0.395
    """A matrix instruction."""
    mirror: float = 0.56
    """A tile's mirror image, in stores of the tile."""

    long_code: float = 553
    """A Map or Reduce of this many instructions takes twice as long for each."""

    # Cycles.
    wait: float = 0.816
    """For a load from main memory, in the target's latencies."""
    copy_wait: float = 0.571
    """For a staged tile."""
    shared_wait: float = 44.4
    matrix_wait: float = 28.9
    barrier: float = 76
    shuffle: float = 24.6
    block_launch: float = 30.9
    loaded_line: float = 0.68
    stored_line: float = 0.454
    """Of the first-level cache, for each line that an instruction touches."""

    # The warps that a unit needs to keep a resource busy.
    warps_for_arithmetic: float = 4.66
    warps_for_issue: float = 2.3
    warps_for_shared: float = 1.77

    # Norms in which simultaneous things add up: 1 would be no overlap at all, and infinity a perfect one.
    overlap: float = 1.99
    fetch_overlap: float = 2.96
    """Of the last cache's work with a unit's own."""
    block_overlap: float = 1.71
    """Of the blocks on one unit."""
    memory_overlap: float = 3.13
    """Of the units' work with main memory's."""

    # The bytes that each separate run of memory costs beyond its own.
    load_run: float = 72.8
    store_run: float = 6.2
    ragged: float = 23.2
    """If a store leaves part of a sector."""
    load_waste: float = 7.76
    store_waste: float = 12.3
    """In main memory, if its neighbours come too late to find it cached."""
    load_page: float = 14.4
    store_page: float = 25
    ragged_page: float = 121
    """In main memory, unless its neighbours come at the same time."""
    torn: float = 145
    """In main memory, if it is evicted before its sectors are whole."""
    togetherness: float = 0.221
    sweeping_togetherness: float = 0.132
    """The power of the number of such neighbours that divides it. Blocks that sweep drift apart."""
    swept_load: float = 0.273
    swept_store: float = 0.409
    """What divides it, if the next trip of a sweep has the neighbour."""

    # Shares.
    store: float = 2.53
    written: float = 0.981
    """A stored byte's time over a loaded one's, on the way to the last cache and in main memory."""
    producing: float = 0.646
    """Of the work on a staged tile that is not just copied, what no product hides."""
    two_stages: float = 0.231
    """Of the wait for a tile, what a ring of only two stages leaves exposed."""
    in_flight: float = 0.339
    """Of the first-level cache, that can wait for loads."""
    straddling: float = 3.21
    """Of the runs that could cross a line's end, those that do."""
    open_crowding: float = 0.992
    crowding: float = 0.904
    """The room that data takes in the last cache, over its size."""
    fetch: float = 0.703
    issue: float = 1.04
    shared: float = 0.678
    half_arithmetic: float = 0.932
    scalar_arithmetic: float = 0.831
    arithmetic: float = 0.863
    """An atom's time over its row's."""


FITTED = Constants()
# A CPU has no use for most of them, and these are estimates.
_ON_A_CPU = Constants(
    **dict.fromkeys(("overlap", "fetch_overlap", "memory_overlap"), 2.6),
    address=6,
    function_call=25,
    widening=6,
    loop_step=24,
    block_start=45,
    operation=1,
    mirror=2,
    load_waste=32,
    store_waste=32,
    crowding=1,
)


def constants_for(target: Target) -> Constants:
    return _ON_A_CPU if target.is_simd else FITTED
