"""`grid_sample`, which reads an image at places that are data."""

from __future__ import annotations

from functools import reduce
from itertools import product
from operator import and_, mul

from fusec.frontend.modes import tensor_device
from fusec.frontend.tracing.operations import creation, gathers
from fusec.frontend.tracing.operations.torch.aten.kernels import Tensor, kernel, require, rounded_once, where

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75  # of PyTorch's cubic


@kernel("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
@rounded_once
def grid_sampler(image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """The grid's last axis has a coordinate from -1 to 1 for each spatial axis of the image, the fastest first."""
    rank = image.ndim - 2
    fits = grid.ndim == image.ndim and (len(grid), grid.shape[-1]) == (len(image), rank) and all(image.shape[2:])
    require(fits and rank in (2, 3), f"a grid of the shape {grid.shape} does not fit an image of {image.shape}")
    taps = [
        _taps(grid[..., rank - 1 - axis], extent, mode, padding, align_corners)
        for axis, extent in enumerate(image.shape[2:])
    ]
    images, result = creation.positions([len(image), *[1] * rank], 0), 0
    for corner in product(*taps):
        places, weights = zip(*corner)
        is_inside = reduce(and_, [(at >= 0) & (at < extent) for at, extent in zip(places, image.shape[2:])])
        keys = {0: images} | {axis: where(is_inside, at, 0).long() for axis, at in enumerate(places, 2)}
        values: Tensor = gathers.read(gathers.select(image, keys, 0, "forward", unchecked=keys))
        weight = reduce(mul, weights)
        if mode != _CUBIC and (rank == 3 or tensor_device() == "cuda"):  # these skip a corner, whose weight may be NaN
            weight = where(is_inside, weight, 0)
        result = result + where(is_inside[..., None], values, 0) * weight[..., None]
    return creation.array_of(result).movedim(-1, 1).clone()


def _taps(coordinate: Tensor, extent: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The places that are read along one axis, each with its weight."""
    at = (coordinate + 1) / 2 * (extent - 1) if align_corners else ((coordinate + 1) * extent - 1) / 2
    if mode != _CUBIC:
        at = _padded(at, extent, padding, align_corners)
    if mode == _NEAREST:
        return [(at.round(), 1 + where(at.isfinite(), at, 0) * 0)]  # the grid's gradient is 0, and not None
    first = at.floor()
    if mode == _LINEAR:
        return [(first, first + 1 - at), (first + 1, at - first)]
    places = [_padded(first + step, extent, padding, align_corners) for step in range(-1, 3)]
    t, a = at - first, _SHARPNESS
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (t + 1, 2 - t)]
    return list(zip(places, (far[0], *near, far[1])))


def _padded(at: Tensor, extent: int, padding: int, align_corners: bool) -> Tensor:
    """On a border the slope is 0."""
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION and extent > 1:
        low, span = (0, extent - 1) if align_corners else (-0.5, extent)
        distance = (at - low).abs()
        rest = distance.fmod(span)
        at = where((distance / span).floor() % 2 == 0, rest + low, span - rest + low)
    is_low = at <= 0 if at.ndim == 4 and tensor_device() == "cpu" else ~(at > 0)  # they differ in where NaN goes
    return where(is_low, 0, where(at < extent - 1, at, extent - 1))
