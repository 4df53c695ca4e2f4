"""Normalisations, attention and embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.operations import constants, copies, creation, gathers
from fusec.frontend.tracing.operations.creation import astype
from fusec.frontend.tracing.operations.elementwise import with_slopes
from fusec.frontend.tracing.operations.torch import functions as torch_functions
from fusec.frontend.tracing.operations.torch.aten.kernels import KERNELS, Tensor, kernel, require, where
from fusec.frontend.tracing.operations.torch.aten.refusals import refusal
from fusec.frontend.tracing.operations.torch.aten.subscripting import check_offsets, gather, segments_of, totals
from fusec.frontend.tracing.recording import recording
from fusec.ir.dtypes import DType


def _wide(x: Tensor) -> Tensor:
    require(x.is_floating_point(), f"this takes floating-point numbers, not {x.ir_dtype}")
    return astype(x, x.ir_dtype.arithmetic, copy=False)


def _standardised(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The values with the mean 0 and the variance 1, their mean, and the reciprocal of their standard deviation."""
    wide = _wide(x)
    mean = wide.mean(axes, True)
    centred = wide - mean
    scale = ((centred * centred).mean(axes, True) + eps).rsqrt()
    return centred * scale, mean.detach(), scale.detach()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor]:
    """Lines vectors up with the second axis."""
    return [None if each is None else _wide(each).view(x.shape[1], *[1] * (x.ndim - 2)) for each in vectors]


@kernel("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    shapes = {x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)}
    require(shapes == {tuple(shape)}, f"layer_norm over {shape} does not fit the shape {x.shape} or its weights")
    result, mean, scale = _standardised(x, range(-len(shape), 0), eps)
    return _affine(result, weight, bias).to(x.dtype), mean, scale


@kernel()
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, _: bool = True
) -> Tensor:
    require(x.ndim > 1 and x.shape[1] % groups == 0, f"the channels of the shape {x.shape} make no {groups} groups")
    result = _standardised(x.unflatten(1, (groups, x.shape[1] // groups)), range(2, x.ndim + 1), eps)[0]
    return _affine(result.flatten(1, 2), *_by_channel(x, weight, bias)).to(x.dtype)


def _update_statistics(x: Tensor, summed: Sequence[int], mean: Tensor, variance: Tensor, momentum: float) -> None:
    """The running variance is the unbiased one. An instance norm's statistics are averaged over the batch."""
    wide, count = _wide(x), math.prod([x.shape[axis] for axis in summed])
    centred = wide - (centre := wide.mean(summed, True))
    spread = (centred * centred).mean(summed, True)
    with recording().gradients(False):
        for running, own in ((mean, centre), (variance, spread * count / (count - 1))):
            running.copy_(_wide(running) * (1 - momentum) + own.mean([0, *range(2, x.ndim)]) * momentum)


def _channel_norm(
    pooled: Sequence[int],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    uses_own_statistics: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Tensor:
    """A batch norm or an instance norm. Its own statistics are over `pooled` and the axes after the channels."""
    if uses_own_statistics:
        require((mean is None) == (variance is None), "a normalisation takes both running statistics, or neither")
        summed = [*pooled, *range(2, x.ndim)]
        result = _standardised(x, summed, eps)[0]
        if mean is not None and variance is not None and all(x.shape):
            _update_statistics(x, summed, mean, variance, momentum)
    else:
        require(mean is not None and variance is not None, "a normalisation in eval mode needs running statistics")
        centre, spread = (each.detach() for each in _by_channel(x, mean, variance))
        result = (_wide(x) - centre) * (spread + eps).rsqrt()
    return _affine(result, *_by_channel(x, weight, bias)).to(x.dtype)


KERNELS |= {"batch_norm": partial(_channel_norm, [0]), "instance_norm": partial(_channel_norm, [])}


@kernel("_weight_norm")
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(direction.ndim) if dim == -1 or axis != dim % direction.ndim]
    wide = _wide(direction)
    norms = torch_functions.vector_norm(wide, 2, others, True) if others else wide.abs()
    return (wide * (length / norms)).to(direction.dtype)


@kernel()
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The scores of halves are not rounded, and a query that may attend to nothing gives zeros."""
    if dropout:
        raise refusal("rand", "scaled_dot_product_attention")
    require(query.dtype == key.dtype == value.dtype, "the query, the key and the value must have one dtype")
    if enable_gqa:
        key, value = (copies.repeat(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = _wide(query) @ _wide(key).mT
    if DIFFERENTIATING.get() and query.ir_dtype.is_half:  # with a rounded cotangent, all products are of halves
        scores = with_slopes(scores, (scores.to(query.dtype), lambda: 1))
    scores = scores * (1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale)
    is_hidden: Tensor = creation.band(scores.shape[-2:], 0, "less_equal").logical_not() if is_causal else None
    if mask is None:
        return (where(is_hidden, -math.inf, scores) if is_causal else scores).softmax(-1).to(value.dtype) @ value
    bias = where(mask, 0, creation.full((), -math.inf, scores.ir_dtype)) if mask.ir_dtype is DType.BOOL else mask
    bias = where(is_hidden, -math.inf, bias) if is_causal else bias
    is_idle = (bias == -math.inf).all(-1, True)
    weights = (scores + where(is_idle, 0, bias)).softmax(-1)
    return where(is_idle, 0, weights.to(value.dtype) @ value)


def rows_of(table: Tensor, indices: Tensor) -> Tensor:
    """Unlike indexing, this takes a negative subscript for an error."""
    require(indices.ir_dtype.kind in "iu", f"subscripts must be integers, not {indices.ir_dtype}")
    return gathers.gather(table, indices, 0, "forward")


@kernel()
def embedding(
    table: Tensor, indices: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    require(table.ndim == 2, f"an embedding's table must be a matrix, not of the shape {table.shape}")
    require(not sparse, "a sparse gradient cannot be traced: use sparse=False")
    rows = rows_of(table, indices)
    if by_frequency:
        counts = totals(gathers.select(table[:, 0], {0: indices}, 0, "forward"), creation.full((), 1.0))
        rows = with_slopes(rows, (rows, lambda: 1 / rows_of(counts, indices).unsqueeze(-1)))
    return where((indices == padding).unsqueeze(-1), rows.detach(), rows) if padding >= 0 else rows


@kernel()
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """The modes 0, 1 and 2 are the sum, the mean and the maximum. Only the first result is of use to a caller."""
    require(not by_frequency, "an embedding_bag with scale_grad_by_freq cannot be traced: call it outside")
    count, known = len(offsets) - has_last_offset, constants.known_values(offsets)
    rows = embedding(table, indices, sparse=sparse)
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    is_member = indices != (-1 if padding is None else padding % len(table))
    size = len(indices) // max(count, 1)
    if known is not None and [*known.tolist()[:count], len(indices)] == [bag * size for bag in range(count + 1)]:
        rows, is_member = rows.unflatten(0, (count, size)), is_member.view(count, size, 1)
        sizes, kept = is_member.sum(1), where(is_member, rows, -math.inf if mode == 2 else 0)
        bags = kept.max(1).values if mode == 2 else kept.sum(1)
    else:
        ends = offsets if has_last_offset else copies.pad_axis(offsets, 0, 0, 1, value=len(indices))
        check_offsets(ends, len(indices))
        selection, is_member = segments_of(rows, ends), is_member.unsqueeze(-1)
        sizes = totals(selection.of_keys(), is_member.long())
        bags = _first_maxima(selection, rows, is_member) if mode == 2 else totals(selection, where(is_member, rows, 0))
    bags = where(sizes == 0, 0, bags) if mode == 2 else bags / sizes.clamp(min=1) if mode == 1 else bags
    return bags, sizes, sizes, sizes


def _first_maxima(bags: gathers.Selection, rows: Tensor, is_member: Tensor) -> Tensor:
    """The first of a bag's largest elements gets the whole gradient."""
    maxima = totals(bags, where(is_member, rows.detach(), -math.inf), "maximum")
    if not DIFFERENTIATING.get():
        return maxima
    is_largest = is_member & (rows == gathers.read(bags._replace(array=maxima)))
    firsts = totals(bags, where(is_largest, creation.positions(rows.shape, 0), len(rows)), "minimum")
    return with_slopes(maxima, (gather(rows, 0, firsts, is_checked=False), lambda: 1))


@kernel()
def one_hot(indices: Tensor, classes: int = -1) -> Tensor:
    require(indices.ir_dtype is DType.INT64, f"one_hot takes int64, not {indices.ir_dtype}")
    require(classes > 0, "one_hot without num_classes cannot be traced, since its shape depends on the values: give it")
    places = creation.positions([classes], 0)
    return (rows_of(places, indices).unsqueeze(-1) == places).long()
