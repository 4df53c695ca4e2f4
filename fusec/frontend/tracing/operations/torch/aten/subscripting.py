"""Reading, assigning and accumulating at tensors of subscripts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.operations import copies, gathers, indexing, keys, scatters, views
from fusec.frontend.tracing.operations.creation import full
from fusec.frontend.tracing.operations.elementwise import on_arrays, with_slopes
from fusec.frontend.tracing.operations.gathers import Selection
from fusec.frontend.tracing.operations.scatter_views import unravelled
from fusec.frontend.tracing.operations.segments import segment_numbers
from fusec.frontend.tracing.operations.torch.aten.kernels import (
    KERNELS,
    Tensor,
    kernel,
    require,
    require_when_run,
    where,
)
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import is_number
from fusec.ir.dtypes import DType
from fusec.ir.expr import identity
from fusec.ir.graph import Read

_REDUCERS = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


def _cut(x: Tensor, shape: Sequence[int], axis: int | None = None) -> Tensor:
    """The first elements along each axis but this one."""
    fits = x.ndim == len(shape) and all(n <= m for each, (n, m) in enumerate(zip(shape, x.shape)) if each != axis)
    require(fits, f"subscripts of the shape {tuple(shape)} do not fit a tensor of the shape {x.shape}")
    return x[tuple(slice(None if each == axis else extent) for each, extent in enumerate(shape))]


def _along(x: Tensor, dim: int, index: Tensor, is_checked: bool = True) -> Selection:
    """The elements of `gather` and `scatter`, each of which has a subscript of its own."""
    keys.check_tensor_subscripts(index)
    x, index = _with_an_axis(x), _with_an_axis(index)
    axis = views.axis_number(dim, x.ndim)
    return gathers.select_along(_cut(x, index.shape, axis), index, axis, "forward", is_checked)


def _slabs(x: Tensor, dim: int, index: Tensor, mode: str = "forward") -> Selection:
    """The elements of `index_add` and its like."""
    keys.check_tensor_subscripts(index)
    require(index.ndim <= 1, f"this takes a vector of subscripts, not a tensor of the shape {index.shape}")
    axis = views.axis_number(dim, x.ndim or 1)
    return gathers.select(_with_an_axis(x), {axis: _with_an_axis(index)}, axis, mode)


def _values_for(selection: Selection, source: Tensor) -> Tensor:
    dtype, source = selection.array.ir_dtype, _with_an_axis(source)
    require(source.ir_dtype is dtype, f"{source.ir_dtype} values cannot go into a tensor of {dtype}")
    require(source.shape == selection.shape, f"the subscripts need {selection.shape} values, not {source.shape}")
    return source


@kernel()
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, is_checked: bool = True) -> Tensor:
    require(not sparse_grad, "a sparse gradient cannot be traced: leave out sparse_grad")
    if not all(index.shape):
        return x.new_zeros(index.shape)
    return gathers.read(_along(x, dim, index, is_checked)).reshape(index.shape)


@kernel()
def take(x: Tensor, index: Tensor) -> Tensor:
    return indexing.take(x, index)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(keys.ALL if each is None else each for each in indices)


@kernel("index", "_unsafe_index")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)].clone()


@kernel("index_put_")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    require(values.ir_dtype is x.ir_dtype, f"{values.ir_dtype} values cannot go into a tensor of {x.ir_dtype}")
    (indexing.accumulate_item if accumulate else indexing.set_item)(x, _key(indices), values)
    return x


@kernel("put_")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    require(index.numel() == source.numel(), f"{index.numel()} subscripts cannot take {source.numel()} values")
    keys.check_tensor_subscripts(index)
    selection = unravelled(gathers.select(full(x.numel(), 0), {0: index.flatten()}, 0), x)
    (indexing.accumulate if accumulate else indexing.assign)(selection, _values_for(selection, source.flatten()))
    return x


@kernel("masked_scatter_")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require(mask.ir_dtype is DType.BOOL and source.ir_dtype is x.ir_dtype, "this takes bools, and values of one dtype")
    is_set = mask.expand(x.shape).flatten()
    require_when_run(is_set.sum() <= source.numel(), "masked_scatter has too few values")
    values = gathers.gather(source.flatten(), is_set.cumsum(0) - 1, 0, "forward", is_checked=False)
    indexing.write(x, where(mask, values.view(x.shape), x))
    return x


@kernel("masked_scatter")
def masked_scatter_of_copy(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return masked_scatter(x.expand(np.broadcast_shapes(x.shape, mask.shape)).clone(), mask, source)


@kernel("index_fill_")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """Unlike other assignments, it gives the value the gradient of each distinct element once."""
    if is_number(value) or not DIFFERENTIATING.get():
        indexing.assign(_slabs(x, dim, index, "raise"), value)
    else:
        indexing.assign(_slabs(is_filled := x.new_zeros(x.shape, dtype=DType.BOOL), dim, index, "raise"), True)
        indexing.write(x, x.masked_fill(is_filled, value))
    return x


@kernel("index_copy_")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    indexing.assign(selection := _slabs(x, dim, index), _values_for(selection, source))
    return x


@kernel("index_add_")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    values = _values_for(selection := _slabs(x, dim, index), source)
    is_plain = type(alpha) is int and alpha == 1
    indexing.accumulate(selection, values if is_plain else values * full((), alpha, x.ir_dtype))
    return x


@kernel("index_reduce_")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    _reduce(selection := _slabs(x, dim, index), _values_for(selection, source), how, include_self)
    return x


@kernel("scatter_")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Tensor:
    require(reduce in (None, "add", "multiply"), f"reduce must be 'add' or 'multiply', not {reduce!r}")
    if all(index.shape):
        selection = _along(x, dim, index)
        values = source if is_number(source) else _values_for(selection, _cut(_with_an_axis(source), selection.shape))
        indexing.accumulate(selection, values, reduce) if reduce else indexing.assign(selection, values)
    return x


@kernel("scatter_reduce_")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    if all(index.shape):
        selection = _along(x, dim, index)
        _reduce(selection, _values_for(selection, _cut(_with_an_axis(source), selection.shape)), how, include_self)
    return x


def _on_a_copy(change: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return change(x.clone(), *args, **kwargs)


KERNELS["scatter_add_"] = partial(scatter, reduce="add")
for _name in ("index_put", "index_fill", "index_copy", "index_add", "index_reduce", "put"):
    KERNELS[_name] = partial(_on_a_copy, KERNELS[f"{_name}_"])
for _name in ("scatter", "scatter_add", "scatter_reduce"):
    KERNELS[_name] = partial(_on_a_copy, KERNELS[f"{_name}_"])


def totals(selection: Selection, values: Tensor, reducer: str = "add") -> Tensor:
    """For each element of the Selection's array, the reduction of the values for it alone."""
    dtype = values.ir_dtype
    start = full(selection.array.shape, identity(reducer, dtype).value, dtype)
    return scatters.accumulated(selection._replace(array=start), values.expand(selection.shape).operand, reducer)


def _reduce(selection: Selection, values: Tensor, how: str, include_self: bool) -> None:
    require(how in _REDUCERS, f"reduce must be one of {', '.join(_REDUCERS)}, not {how!r}")
    reducer, x = _REDUCERS[how], selection.array
    old: Tensor = x.clone()
    is_extreme = reducer not in ("add", "multiply")
    require(not (is_extreme and old.is_complex()), f"complex numbers have no {how}")
    require(how != "mean" or x.ir_dtype is not DType.BOOL, "bools have no mean")
    if how != "mean" and not include_self and x.buffer.storage.is_outside and not DIFFERENTIATING.get():
        indexing.assign(selection, identity(reducer, x.ir_dtype).value)  # which spares an argument's other elements
        include_self = True
    if include_self and how != "mean" and not (is_extreme and DIFFERENTIATING.get()):
        return indexing.accumulate(selection, values, reducer)
    counts = totals(selection.of_keys(), full((), 1))
    result: Tensor = (
        scatters.accumulated(selection, values.operand, reducer) if include_self else totals(selection, values, reducer)
    )
    if how == "mean":
        divisor = (counts + include_self).clamp(min=1).to(old.dtype)
        result = result / divisor if x.ir_dtype.kind in "fc" else result // divisor
    result = where(counts == 0, old, result)
    if is_extreme and DIFFERENTIATING.get() and old.is_floating_point():
        # Ties get equal portions. PyTorch counts an old value among them even if it takes no part.
        result = result.detach()
        is_own, is_tied = old == result, values == gathers.read(selection._replace(array=result))
        tied = where(is_own & ((counts == 0) | include_self), old, 0) + totals(selection, values * is_tied)
        ties = totals(selection, is_tied.to(old.dtype)) + is_own
        result = with_slopes(result, (tied, lambda: 1 / ties))
    indexing.write(x, result)


@kernel()
def bincount(x: Tensor, weights: Tensor | None = None, length: int = 0) -> Tensor:
    require(length, "bincount cannot be traced without minlength, since its shape depends on the values: give it")
    require(x.ndim == 1 and x.ir_dtype.kind in "iu", "bincount takes a vector of integers")
    require(weights is None or weights.shape == x.shape, "bincount takes one weight for each value")
    cause = f"bincount is traced only for values from 0 to below minlength={length}"
    require_when_run((x >= 0) & (x.long() < length), cause)
    terms = full((), 1) if weights is None else weights if weights.ir_dtype is DType.FLOAT32 else weights.double()
    return totals(gathers.select(full(length, 0), {0: x}, 0, "forward", unchecked=[0]), terms)


def segments_of(rows: Tensor, offsets: Tensor) -> Selection:
    """Sends each row to its segment, which runs from one offset up to the next. Other rows are lost."""
    axis = offsets.ndim - 1
    numbers: Tensor = segment_numbers(offsets, rows.shape[axis])
    shape = [*rows.shape[:axis], offsets.shape[-1] - 1, *rows.shape[axis + 1 :]]
    numbers = numbers[(..., *[None] * (rows.ndim - axis - 1))]
    return gathers.select_along(full(shape, 0), numbers, axis, "forward", is_checked=False)


def check_offsets(offsets: Tensor, length: int) -> None:
    bounded: Tensor = copies.pad_axis(
        copies.pad_axis(offsets, offsets.ndim - 1, 1, 0), offsets.ndim - 1, 0, 1, value=length
    )
    require_when_run(bounded[..., :-1] <= bounded[..., 1:], f"offsets must be in order, and from 0 to {length}")


def _may_need_gradient(x: Tensor) -> bool:
    record, element = recording(), x.operand.element
    is_detached = isinstance(element, Read) and element.tensor in record.detached
    return DIFFERENTIATING.get() and record.has_gradients and not is_detached


@kernel()
def segment_reduce(
    data: Tensor,
    how: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    reducer, axis = _REDUCERS.get(how) or _REDUCERS.get(f"a{how}", ""), views.axis_number(axis, data.ndim)
    require(reducer and data.is_floating_point(), f"segment_reduce has no {how} of {data.ir_dtype}")
    require(indices is None and not (lengths is None and offsets is None), "segment_reduce takes lengths or offsets")
    # At a tie PyTorch divides a positive cotangent among the terms, but gives each the whole of a negative one.
    cause = f"the gradient of segment_reduce's {how} cannot be traced: use scatter_reduce, or detach the data"
    require(how not in ("max", "min") or not _may_need_gradient(data), cause)
    ends: Tensor = lengths if offsets is None else offsets
    require(ends.ndim == axis + 1, "the axis of segment_reduce must be the last of its lengths or offsets")
    if offsets is None:
        ends = copies.pad_axis(ends.cumsum(-1), axis, 1, 0)
        if not unsafe:
            require_when_run(ends[..., -1] == data.shape[axis], f"the lengths must add up to {data.shape[axis]}")
    check_offsets(ends, data.shape[axis])
    result = totals(segments_of(data, ends), data, reducer)
    if initial is not None:
        result = on_arrays(reducer, result, initial)
    if how != "mean":
        return result
    counts = (ends[..., 1:] - ends[..., :-1])[(..., *[None] * (data.ndim - axis - 1))]
    return where(counts == 0, math.nan if initial is None else result, result / counts.clamp(min=1))


@kernel("max_unpool2d", "max_unpool3d")
def max_unpool(x: Tensor, places: Tensor, shape: Sequence[int], *window: Any) -> Tensor:
    require(places.shape == x.shape, f"subscripts of the shape {places.shape} do not fit the shape {x.shape}")
    batch = x.shape[: -len(shape)]
    planes = x.new_zeros((*batch, math.prod(shape)))
    return scatter(planes, -1, places.flatten(len(batch)), x.flatten(len(batch))).view(*batch, *shape)
