"""Arrays that a graph for a GPU leaves on the host. Each part of the graph has buffers for what it uses of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from fusec.ir.graph import Graph, Op, Tensor, View, bytes_of
from fusec.passes.partition.cutting import dense_view
from fusec.passes.partition.slice_grid import Grid, Tiles

# That of PCIe 4 with 16 lanes.
_BYTES_PER_US = 25_000
# To start on another run of contiguous elements takes as long as to copy so many bytes.
_BYTES_PER_RUN = 1024


def host_arrays(graph: Graph, ops: Iterable[Op]) -> list[Tensor]:
    """The arrays on the host that these Ops read or write."""
    names = {name for name, view in graph.views.items() if view.is_on_host}
    used = [each for op in ops for each in (*op.operands, op.out) if each.name in names] if names else []
    return list(dict.fromkeys(used))


def axis_order(view: View) -> list[int]:
    """The axes of a buffer, fastest first. They lie as on the host, where a broadcast axis counts as slowest."""
    return sorted(range(len(view.strides)), key=lambda axis: (not view.strides[axis], abs(view.strides[axis]), -axis))


def buffered(graph: Graph) -> Graph:
    """The graph that kernels see, in which each array on the host is a dense buffer of its own."""
    on_host = [each for each in graph.arrays if graph.views[each.name].is_on_host]
    if not on_host:
        return graph
    views = dict(graph.views)
    for each in on_host:
        view = views[each.name]
        views[each.name] = dense_view(each, axis_order(view), graph.extents)._replace(swapped=view.swapped)
    return replace(graph, views=views)


def piece_key(source: str, array: Tensor, tiles: Tiles) -> tuple[str | bool, ...]:
    """Arrays with equal keys are the same piece in every slice, and so share their buffers."""
    return source, *[size in tiles and size for size in array.shape]


def buffer_count(array: Tensor, tiles: Tiles) -> int:
    """An array that is cut has a second buffer, which is copied while kernels use the first."""
    return 2 if any(size in tiles for size in array.shape) else 1


def copy_us(array: Tensor, graph: Graph, tiles: Tiles) -> float:
    """The time to copy an array's pieces once in each slice whose piece is not that of the slice before."""
    grid, piece = Grid(tiles, graph.extents), {**graph.extents, **tiles}
    copies = grid.slices // min([grid.steps[size] for size in array.shape if size in tiles], default=grid.slices)
    sizes = [array.shape[axis] for axis in axis_order(graph.views[array.name])]
    first_cut = next((place for place, size in enumerate(sizes) if size in tiles), len(sizes))
    runs = prod(piece[size] for size in sizes[first_cut + 1 :])
    return copies * (bytes_of(array, piece) + runs * _BYTES_PER_RUN) / _BYTES_PER_US
