"""Chooses the order in which a GPU's blocks take their tiles."""

from __future__ import annotations

from math import sqrt

from fusec.ir.graph import Index
from fusec.ir.integers import ceil_div, nearest_power_of_two
from fusec.ir.nest import Nest
from fusec.ir.nest.tile_scheduler import Raster
from fusec.passes.gpu.layouts import Layouts

# The band that comes last must have this many waves of blocks, for its long ones to end with its short ones.
_WAVES_A_BAND = 3


def raster_for(nest: Nest, layouts: Layouts, running: int) -> Raster:
    """`running` blocks run at once."""
    growing, shrinking = _window_ends(layouts)
    uneven = [index for index in nest.grid if (index in growing) != (index in shrinking)]
    backwards = next((index for index in uneven if index in growing), None)
    if len(nest.grid) < 2 or nest.scheduler.triangle:
        return Raster(backwards=backwards)
    across, down = nest.grid[:2]
    if across in uneven:  # the longest blocks of several rows start first
        columns = ceil_div(layouts.facts.likely(across), nest.tiles[across])
        return Raster(nearest_power_of_two(_WAVES_A_BAND * running / columns), backwards)
    # Warpgroups multiply faster than main memory can follow, unless the running blocks cover a square.
    reads = [layouts.facts.order(read) for fetch in layouts.outline.fetches for read in fetch.loads]
    if layouts.warpgroups and all({index in order for order in reads} == {False, True} for index in (across, down)):
        return Raster(nearest_power_of_two(sqrt(running * nest.tiles[across] / nest.tiles[down])), backwards)
    return Raster(backwards=backwards)


def _window_ends(layouts: Layouts) -> tuple[set[Index], set[Index]]:
    """The indices that the ends of the loops' windows depend on, and those that their starts depend on."""
    loops = layouts.outline.loops
    windows = {loop.window for around in loops.values() for loop in around if loop.window}
    ends = [{window[end] for window in windows} for end in (0, 1)]
    of_starts, of_stops = ({index for each in loops if each.target in tiles for index in each.summed} for tiles in ends)
    return of_stops, of_starts
