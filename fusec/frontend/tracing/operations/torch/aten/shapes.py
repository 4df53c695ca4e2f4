"""Views, copies and padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

from fusec.frontend.tracing.operations import constants, copies, creation, indexing, views
from fusec.frontend.tracing.operations.indexing import sliced
from fusec.frontend.tracing.operations.segments import segment_numbers
from fusec.frontend.tracing.operations.torch.aten.kernels import KERNELS, Tensor, kernel, require, require_when_run
from fusec.frontend.tracing.operations.torch.aten.placeholders import META
from fusec.frontend.tracing.operations.torch.aten.refusals import refusal
from fusec.frontend.tracing.operations.torch.names import FUNCTIONS
from fusec.frontend.tracing.values import TracedArray

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

KERNELS |= dict.fromkeys(("split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), FUNCTIONS["split"])
KERNELS |= {"_unsafe_view": views.reshape, "_conj": FUNCTIONS["conj"], "slice": sliced}


@kernel("alias", "lift_fresh", "resolve_neg")
def alias(x: Tensor) -> Tensor:
    return x[...]


@kernel()
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return copies.windows(x, dim, size, step) if x.ndim else x[None][:size]


def _with_part(view: Any) -> Any:
    """Makes the operator that gives a copy in which the part that `view` picks is replaced."""

    def replaced(x: Tensor, part: Tensor, *args: Any) -> Tensor:
        target = view(result := x.clone(), *args)
        require(target.shape == part.shape, f"a part of shape {target.shape} cannot be replaced by one of {part.shape}")
        target.copy_(part)
        return result

    return replaced


KERNELS |= {"slice_scatter": _with_part(sliced), "select_scatter": _with_part(indexing.at_axis)}
KERNELS |= {"diagonal_scatter": _with_part(views.diagonal)}


@kernel("fill_diagonal_")
def fill_diagonal(x: Tensor, value: Any, wrap: bool = False) -> Tensor:
    require(x.ndim == 2 and not wrap, "fill_diagonal_ can be traced only on a matrix, and without wrap")
    x.diagonal().fill_(value)
    return x


@kernel("_to_copy")
def converted(x: Tensor, *, dtype: Any = None, device: Any = None) -> Tensor:
    return x.to(dtype=dtype, device=None if device == META else device, copy=True)


@kernel("_local_scalar_dense")
def number(x: Tensor) -> Any:
    if (values := constants.known_values(x)) is None:
        raise refusal("item")
    return values.item()


@kernel()
def repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    require(len(counts) >= x.ndim, f"repeat needs a count for each of {x.ndim} axes, not {counts}")
    return copies.tile(x, counts)


@kernel()
def repeat_interleave(x: Tensor, counts: Any = None, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    if counts is None:
        x, counts = creation.positions(x.shape, 0).to(x.dtype), x
    if output_size is None or not isinstance(counts, TracedArray) or counts.shape in ((), (1,)):
        return copies.repeat(x, counts, dim)
    x, axis, lengths = x.flatten() if dim is None else x, dim or 0, cast(Tensor, counts)
    require(lengths.shape == (x.shape[axis],), f"{lengths.shape} counts do not fit an axis of {x.shape[axis]}")
    require_when_run((lengths >= 0) & (lengths.sum() == output_size), f"the counts must add up to {output_size}")
    return indexing.take(x, segment_numbers(lengths.cumsum(0) - lengths, output_size), axis, mode="clip")


@kernel()
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    require(len(shifts) == (len(dims) or 1), f"roll cannot pair the shifts {shifts} with the axes {dims}")
    return copies.roll(x, shifts, dims or None)


@kernel("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    require(x.ndim > 2, "channel_shuffle takes at least three axes")
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2).clone()


@kernel()
def pad(x: Tensor, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """The widths come in pairs, from the last axis backwards. A negative one cuts."""
    require(len(widths) % 2 == 0 and len(widths) <= 2 * x.ndim, f"the widths {widths} do not fit the shape {x.shape}")
    require(mode in _PAD_MODES and (mode == "constant" or not value), f"pad has no mode {mode!r} with this value")
    for axis, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        length, cuts = x.shape[axis], (max(-before, 0), max(-after, 0))
        require(before + length + after >= 0, f"an axis of {length} cannot be padded by {(before, after)}")
        widest = {"reflect": length - 1, "circular": length}.get(mode, math.inf)
        require(max(before, after) <= widest, f"an axis of {length} is too short for {mode} padding of this width")
        if mode == "circular":  # only this mode repeats what is left after the cuts
            x, cuts = sliced(x, axis, cuts[0], length - cuts[1]), (0, 0)
        x = copies.pad_axis(x, axis, max(before, 0), max(after, 0), _PAD_MODES[mode], value or 0)
        x = sliced(x, axis, cuts[0], x.shape[axis] - cuts[1])
    return x.clone()


@kernel()
def constant_pad_nd(x: Tensor, widths: Sequence[int], value: Any = 0) -> Tensor:
    return pad(x, widths, "constant", value)
