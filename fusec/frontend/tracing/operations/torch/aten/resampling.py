"""Interpolation. It works on one axis after another, and PyTorch's own kernels say with which weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch

from fusec.frontend.tracing.operations import copies, indexing
from fusec.frontend.tracing.operations.creation import array_of, astype
from fusec.frontend.tracing.operations.torch.aten.kernels import KERNELS, Tensor, require, where
from fusec.ir.dtypes import DType

_TAPS = {
    **{f"upsample_nearest{rank}d": 1 for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": 1 for rank in (1, 2, 3)},
    **{"upsample_linear1d": 2, "upsample_bilinear2d": 2, "upsample_trilinear3d": 2, "upsample_bicubic2d": 4},
    **{"_upsample_bilinear2d_aa": 2, "_upsample_bicubic2d_aa": 4, "_upsample_lanczos2d_aa": 6},
}
"""How many neighbours along an axis make up one element of the result, unless antialiasing widens the filter."""


def _probe(resample: Callable[[torch.Tensor], torch.Tensor], length: int, taps: int, dtype: Any) -> tuple[Any, Any]:
    """The places that each element of the result reads, and their weights, in one column for each tap.

    A comb whose teeth are far enough apart shows one weight of each element, and with numbered teeth its place. Teeth
    of NaN also show what is read with the weight 0. A column that an element does not need has the weight NaN.
    """
    period = 2 * taps - 1
    place, comb = torch.arange(length, device="cpu"), torch.arange(period, device="cpu")[:, None]
    teeth = (place % period == comb).to(dtype)
    weights, moments = resample(teeth), resample(teeth * (place // period))
    heaviest = weights.abs().argmax(0, True)
    lowest = (moments / weights).gather(0, heaviest).round().long() * period + heaviest - (taps - 1)
    is_read = resample(teeth.masked_fill(teeth != 0, math.nan)).isnan()
    places = torch.where(is_read, lowest + (comb - lowest) % period, 0)
    kept = is_read.argsort(dim=0, descending=True, stable=True)[: int(is_read.sum(0).max())]
    return places.gather(0, kept).T, weights.masked_fill(~is_read, math.nan).gather(0, kept).T


def _along_axis(x: Tensor, axis: int, places: torch.Tensor, weights: torch.Tensor) -> Tensor:
    count, taps = places.shape
    if taps == 1 and weights.eq(1).all():
        factor, rest = divmod(count, x.shape[axis])
        is_repeat = not rest and places[:, 0].equal(torch.arange(count, device="cpu") // factor)
        return copies.repeat(x, factor, axis) if is_repeat else indexing.take(x, places[:, 0].numpy(), axis)
    weights = weights.reshape(count, taps, *[1] * (x.ndim - axis - 1))
    terms: Tensor = indexing.take(x, places.numpy(), axis)
    return where(array_of(weights.isnan()), 0, terms * array_of(weights.nan_to_num())).sum(axis + 1)


def _rows_resampled(name: str, rank: int, axis: int, count: int, corners: Any, scale: Any, rows: Any) -> torch.Tensor:
    """Calls PyTorch's kernel with the rows along one of its spatial axes, and twice along the others.

    Its antialiasing is wrong for an image that is one element wide.
    """

    def only(value: Any, otherwise: Any) -> list[Any]:
        return [value if each == axis else otherwise for each in range(rank)]

    kernel, image = getattr(torch.ops.aten, name).default, rows.view(1, len(rows), *only(-1, 1))
    result = kernel(image.repeat(1, 1, *only(1, 2)), only(count, 2), *corners, *only(scale, None))
    return result[(0, slice(None), *only(slice(None), 0))]


def _resampled(name: str, x: Tensor, shape: Sequence[int], *options: Any) -> Tensor:
    """The options are `align_corners`, unless there is only one tap, and then the scales."""
    rank, taps = x.ndim - 2, _TAPS[name]
    require(taps == 1 or x.is_floating_point(), f"interpolating {x.ir_dtype} cannot be traced: use .float() first")
    corners, scales = options[: taps > 1], options[taps > 1 :]
    dtype = torch.float64 if x.ir_dtype is DType.FLOAT64 else torch.float32
    result = astype(x, x.ir_dtype.arithmetic, copy=False)
    for axis, (length, count, scale) in enumerate(zip_longest(x.shape[2:], shape, scales)):
        width = math.ceil(taps * max(length / max(count - 1, 1), 1)) + 2 if name.endswith("_aa") else taps
        resample = partial(_rows_resampled, name, rank, axis, count, corners, scale)
        result = _along_axis(result, axis + 2, *_probe(resample, length, width, dtype))
    return result.to(x.dtype)


KERNELS |= {name: partial(_resampled, name) for name in _TAPS}
