"""Reading parts of arrays, and writing them: a write defines a new value for the whole Buffer."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from fusec.errors import FusecIndexError, FusecTypeError, FusecValueError
from fusec.frontend.casting import select
from fusec.frontend.operands import ZERO, Operand, axes
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.buffers import DerivedBuffer, Patch
from fusec.frontend.tracing.operations import creation, picking, scatters, views
from fusec.frontend.tracing.operations.creation import array_of
from fusec.frontend.tracing.operations.elementwise import on_arrays, where, with_slopes
from fusec.frontend.tracing.operations.gathers import Selection, gather, read
from fusec.frontend.tracing.operations.keys import (
    ALL,
    acts_as_number,
    check_tensor_subscripts,
    is_array,
    is_mask,
    one_for_each_axis,
    selection_of,
    without_arrays,
)
from fusec.frontend.tracing.operations.masks import Chosen, Mask, is_chosen
from fusec.frontend.tracing.operations.scatter_views import in_buffer, is_flat_argument, unravelled
from fusec.frontend.tracing.recording import check_rank, recording
from fusec.frontend.tracing.values import Alias, TracedArray, is_number, is_traced_scalar, is_under_no_grad
from fusec.ir.dtypes import DType, promote
from fusec.ir.expr import TRUE, Expr, apply, product
from fusec.ir.graph import Affine, Gather, Position, indices_in
from fusec.ir.graph.picks import Pick

_MOST_JOINED = 8


def get_item(a: TracedArray, key: Any) -> TracedArray:
    keys = one_for_each_axis(key, a.shape)
    if not (arrays := [*filter(is_array, keys)]):
        view, given = _picked(a, keys), key if isinstance(key, tuple) else (key,)
        is_numpy_scalar = not view.shape and all(map(is_number, given)) and not recording().is_torch
        return TracedArray.of(view.operand) if is_numpy_scalar else view
    if any(map(is_mask, keys)):
        view = _picked(a, without_arrays(keys))
        return Chosen(TracedArray.of(view.operand), Mask(view, keys))
    selection = selection_of(_picked(a, without_arrays(keys)), key, keys)
    if not all(isinstance(each, TracedArray) and acts_as_number(each) for each in arrays):
        return read(selection)
    if recording().is_torch:
        return TracedArray(_Selected(selection), axes(len(selection.shape)), selection.shape, None, is_under_no_grad())
    # NumPy gives a view for a scalar and a copy for an array of rank 0, which a trace cannot always tell apart.
    return TracedArray.of(read(selection).operand, a.buffer.storage if selection.shape else None)


class _Selected(DerivedBuffer):
    """The view that tensors of rank 0 pick. It sees writes to its array, and passes on its own."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        super().__init__(self._gathered, selection.array.buffer.storage)

    def _gathered(self) -> Operand:
        with recording().gradients(True):  # a later reader may want them
            return read(self._selection).operand

    def write(self, value: Operand, patch: Patch | None = None) -> None:
        assign(self._selection, TracedArray.of(value))


def _picked(a: TracedArray, keys: Sequence[Any], assigned: Any = None) -> TracedArray:
    """The view for keys that are no arrays. Number arguments that only say where it starts are not pinned."""
    ends = [key.start if type(key) is slice else key for key in keys]
    if recording().comparisons:  # otherwise a stop alone is an extent, but here its start may have been clamped
        ends += [key.stop for key in keys if type(key) is slice]
    if not any(map(is_traced_scalar, ends)) or _are_known(a, assigned) or not picking.may_pick(a):
        return _sliced(a, keys)
    picks: dict[int, Pick] = {}
    before: list[Any] = []  # the keys that do not move
    after: list[Any] = []  # those that then drop and add axes
    for key in keys:
        if key is None:
            after.append(None)
            continue
        extent, is_slice = a.shape[len(before)], isinstance(key, slice)
        if pick := picking.pick_of_slice(key, extent) if is_slice else picking.pick_inside(key, 1, extent):
            picks[sum(isinstance(each, slice) for each in before)] = pick
        before.append(ALL if pick else key)
        after += [ALL] if is_slice else [0] if pick else []
    whole = _sliced(a, before)
    return _sliced(picking.part_of(whole, picks, write) if picks else whole, after)


def _are_known(*values: Any) -> bool:
    """A part of an array whose values are known stays known, so that it can still be a subscript or a condition."""
    return all(recording().is_known(each.operand) for each in values if isinstance(each, TracedArray))


def _sliced(a: TracedArray, keys: Sequence[Any]) -> TracedArray:
    subscripts: list[Affine] = []
    shape: list[int] = []
    new_axes = axes(len(keys))
    for key in keys:
        if key is None:
            shape.append(1)
            continue
        extent = a.shape[len(subscripts)]
        if isinstance(key, slice):
            picked = range(extent)[key]
            step, start = picked.step if len(picked) > 1 else 1, picked.start if picked else 0
            subscripts.append(new_axes[len(shape)] * step + start)
            shape.append(len(picked))
        elif -extent <= (position := operator.index(key)) < extent:
            subscripts.append(Affine.of(position % extent))
        else:
            raise FusecIndexError(f"index {position} is out of range for axis {len(subscripts)} of shape {a.shape}")
    check_rank(shape)
    return a.seen_as(subscripts, shape)


def narrow(a: TracedArray, axis: int, start: Any, length: int) -> TracedArray:
    """PyTorch's slice that must lie inside the axis."""
    axis, length = views.axis_number(axis, a.ndim), operator.index(length)
    extent = a.shape[axis]
    if (pick := picking.pick_inside(start, length, extent)) and not _are_known(a) and picking.may_pick(a):
        return picking.part_of(a, {axis: pick}, write)
    start = operator.index(start)
    if not -extent <= start <= extent:
        raise FusecIndexError(f"start {start} is out of range for axis {axis} of shape {a.shape}")
    first = start + extent if start < 0 else start
    if not 0 <= length <= extent - first:
        raise FusecValueError(f"{length} elements from {start} on do not fit in axis {axis} of shape {a.shape}")
    return sliced(a, axis, first, first + length)


def at_axis(a: TracedArray, axis: int, key: Any) -> TracedArray:
    """Indexes one axis."""
    return get_item(a, (*[ALL] * views.axis_number(axis, a.ndim), key))


def sliced(a: TracedArray, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Any:
    return at_axis(a, axis, slice(start, stop, step))


def cut(a: TracedArray, bounds: Sequence[int], axis: int = 0) -> list[TracedArray]:
    """The views from each of `bounds` to the next."""
    return [sliced(a, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> TracedArray:
    a = array_of(a)
    if axis is None or not a.ndim:
        a, axis = views.reshape(a, -1), axis or 0
    axis = views.axis_number(axis, a.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise FusecValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    # NumPy looks at the subscripts once for each element of the axes before theirs.
    return gather(a, indices, axis, mode, is_checked=all(a.shape[:axis]))


def index_select(a: TracedArray, axis: int, index: Any) -> TracedArray:
    check_tensor_subscripts(index := array_of(index))
    if index.ndim > 1:
        raise FusecIndexError(f"index_select takes a vector of subscripts, not an array of shape {index.shape}")
    rows = a if a.ndim else views.reshape(a, 1)
    result = gather(rows, views.reshape(index, -1), views.axis_number(axis, rows.ndim), "forward")
    return result if a.ndim else views.reshape(result, ())


def set_item(a: TracedArray, key: Any, value: Any) -> None:
    if is_mask(key) and key.shape == a.shape and is_number(value):
        return write(a, where(key, creation.full((), value, a.ir_dtype), a))
    keys = one_for_each_axis(key, a.shape)
    target = _picked(a, without_arrays(keys), None if is_chosen(value) else value)
    if any(map(is_mask, keys)):
        write(target, where(*_masked(target, keys, value), target))
    elif any(map(is_array, keys)):
        assign(selection_of(target, key, keys), value)
    # After `a[i] += b` Python stores the view that it has just changed.
    elif not (isinstance(value, TracedArray) and _is_same_view(value, target)):
        overwrite(target, value)


def accumulate_item(a: TracedArray, key: Any, value: Any, reducer: str = "add") -> None:
    """Reduces `a[key]` with the value, once for each time that the key names an element."""
    keys = one_for_each_axis(key, a.shape)
    target = _picked(a, without_arrays(keys), value)
    if any(map(is_mask, keys)):
        mask, values = _masked(target, keys, value)
        write(target, where(mask, on_arrays(reducer, target, values), target))
    elif any(map(is_array, keys)):
        accumulate(selection_of(target, key, keys), value, reducer)
    else:
        write(target, on_arrays(reducer, target, _fitted(value, target.ir_dtype, target.shape)))


def _masked(target: TracedArray, keys: Sequence[Any], value: Any) -> tuple[TracedArray, TracedArray]:
    """The one mask among the keys and the value, each as it broadcasts against the target."""
    mask = Mask(target, keys)
    if is_chosen(value):
        return mask.bits, _fitted(value.under(mask), target.ir_dtype, target.shape)
    if not (is_number(value) or math.prod(array_of(value).shape[: -len(mask.row_shape) or None]) == 1):
        raise FusecTypeError("a value for each element that a mask chooses cannot be traced: use where()")
    return mask.bits, _fitted(value, target.ir_dtype, mask.row_shape)


def assign(selection: Selection, value: Any) -> None:
    _change(selection, value, scatters.assigned, takes_slices=True)


def accumulate(selection: Selection, value: Any, reducer: str = "add") -> None:
    # Slices would make a key for each element.
    _change(selection, value, partial(scatters.accumulated, reducer=reducer), takes_slices=False)


def _change(selection: Selection, value: Any, changed: Callable[..., TracedArray], takes_slices: bool) -> None:
    values, buffer = _fitted(value, selection.array.ir_dtype, selection.shape), selection.array.buffer
    if _is_detached_argument(selection.array):
        with _attached(selection.array) as array:
            _change(selection._replace(array=array), values, changed, takes_slices)
    elif isinstance(buffer, Alias) and is_flat_argument(selection, buffer):
        _change(unravelled(selection, buffer.base), values, changed, takes_slices)
        buffer.follow(views.reshape(buffer.base, -1).operand)
    else:
        selection = in_buffer(selection, takes_slices)
        write(selection.array, changed(selection, values.operand))


def _is_detached_argument(view: TracedArray) -> bool:
    """Whether it is a view of an argument's `detach()`, and the trace need not follow whole arrays."""
    alias = view.buffer
    is_detached = isinstance(alias, Alias) and alias.laid_out is alias.base
    return is_detached and alias.storage.is_outside and not DIFFERENTIATING.get()


@contextmanager
def _attached(view: TracedArray) -> Iterator[TracedArray]:
    """The same view of the argument itself, where a write touches no other elements."""
    alias = view.buffer
    assert isinstance(alias, Alias)
    with recording().gradients(False):
        yield alias.base.seen_as(view.subscripts, view.shape)
    alias.follow(recording().detach(alias.base.operand))


def _fitted(value: Any, dtype: DType, shape: Sequence[int]) -> TracedArray:
    """The value as an assignment converts it."""
    source = creation.full((), value, dtype) if is_number(value) else array_of(value)
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = views.squeeze(source, 0)
    return views.broadcast_to(creation.astype(source, dtype, copy=False), shape)


def _is_same_view(a: TracedArray, b: TracedArray) -> bool:
    first, second = (each.identity if isinstance(each, picking.Part) else each for each in (a.buffer, b.buffer))
    return (first, a.subscripts, a.shape) == (second, b.subscripts, b.shape)


def write(target: TracedArray, value: Any, changed: Patch | None = None) -> None:
    """If only a patch of the target has `changed`, the value has the old elements elsewhere."""
    if target.is_read_only:
        raise FusecValueError("NumPy makes this view read-only: take a .copy() first")
    if _is_detached_argument(target):
        with _attached(target) as array:
            return write(array, value, changed)
    source = creation.full((), value, target.ir_dtype) if is_number(value) else array_of(value)
    while source.ndim > target.ndim and source.shape[0] == 1:
        source = views.squeeze(source, 0)
    old = target.buffer.read()
    new = views.broadcast_to(creation.astype(source, old.dtype, copy=False), target.shape).operand
    patch = changed.within(target.subscripts) if changed else Patch(target.subscripts, new)
    if not _is_whole(target, old):
        if not all(target.shape):
            return
        new = recording().define(old.shape, partial(_updated, target, old, new))
    is_untracked = (target.is_detached or is_under_no_grad()) and old.dtype.kind in "fc"
    target.buffer.write(_with_gradient_of(old, new) if is_untracked else new, patch)


def overwrite(target: TracedArray, value: Any) -> None:
    """The user's assignment. PyTorch gives the old values the gradient 0, and not None, even if none is left."""
    record, old = recording(), target.buffer.read()
    write(target, value)
    if DIFFERENTIATING.get() and record.is_torch and _is_whole(target, old) and not record.is_known(old):
        new = target.buffer.read()
        with record.gradients(True):
            kept = record.define(old.shape, lambda at: select(TRUE, new.at(at), old.at(at), old.dtype))
        target.buffer.write(kept)


def _is_whole(view: TracedArray, value: Operand) -> bool:
    return view.subscripts == axes(view.ndim) and view.shape == value.shape


def _with_gradient_of(old: Operand, new: Operand) -> Operand:
    """The new values. Autograd does not see a write under `no_grad`, so their gradient goes to the old ones."""
    with recording().gradients(True):
        return with_slopes(TracedArray.of(new), (TracedArray.of(old), lambda: 1)).operand


def _updated(target: TracedArray, old: Operand, new: Operand, at: Sequence[Affine]) -> Expr:
    """The buffer's element at `at`: from `new` if `target` covers it."""
    record = recording()
    conditions: list[Expr] = []
    places: dict[Affine, Expr] = {}  # where along each of the target's axes the element is

    def number(value: int) -> Expr:
        return record.number(value, DType.INT64)

    lengths = dict(zip(axes(target.ndim), target.shape))
    for subscript, extent, own in zip(target.subscripts, old.shape, at):
        if not subscript.terms:
            conditions.append(apply("equal", Position(own), number(subscript.offset)))
            continue
        ((index, step),) = subscript.terms
        axis, place = Affine.of(index), Position((own + -subscript.offset) * (1 if step > 0 else -1))
        if lengths[axis] < extent:
            conditions.append(apply("less_equal", number(0), place))
            conditions.append(apply("less", place, number(lengths[axis] * abs(step))))
        if abs(step) > 1:
            conditions.append(apply("equal", apply("remainder", place, number(abs(step))), number(0)))
        along = place if abs(step) == 1 else apply("floor_divide", place, number(abs(step)))
        if places.setdefault(axis, along) is not along:
            conditions.append(apply("equal", places[axis], along))
    if any(axis not in places and length > 1 for axis, length in lengths.items()):
        raise FusecTypeError("a broadcast array cannot be changed in place: take a .copy() first")

    subscripts = [places.get(axis, Position(ZERO)) for axis in lengths]
    is_in_range = all(
        lengths[Affine.of(index)] == extent
        for each, extent in zip(target.subscripts, old.shape)
        for index, _ in each.terms
    )
    if is_in_range or not indices_in(new.element):
        fresh = new.at([each.at if isinstance(each, Position) else ZERO for each in subscripts])
    else:
        fresh = Gather(record.stored(new), tuple(subscripts))
    return select(product(conditions or [TRUE]), fresh, old.at(at), old.dtype)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    parts = [array_of(each) for each in arrays]
    along, first = views.axis_number(axis, parts[0].ndim), parts[0].shape
    for part in parts:
        if part.ndim != len(first) or any(n != first[axis] for axis, n in enumerate(part.shape) if axis != along):
            raise FusecValueError(f"shapes {first} and {part.shape} cannot be joined along axis {along}")
    return _joined(parts, along, promote(*{part.ir_dtype for part in parts}))


def _joined(parts: Sequence[TracedArray], axis: int, dtype: DType) -> TracedArray:
    """A kernel tests each element against each part, so many parts are first joined in groups."""
    if len(parts) > _MOST_JOINED:
        size = max(math.isqrt(len(parts)), -(-len(parts) // _MOST_JOINED))
        parts = [_joined(parts[start : start + size], axis, dtype) for start in range(0, len(parts), size)]
    bounds, first = [0, *itertools.accumulate(part.shape[axis] for part in parts)], parts[0].shape
    result = creation.full([*first[:axis], bounds[-1], *first[axis + 1 :]], 0, dtype)
    for target, part in zip(cut(result, bounds, axis), parts):
        write(target, part)
    return result


def stack(arrays: Sequence[Any], axis: int = 0) -> TracedArray:
    return concatenate([views.expand_dims(array_of(each), axis) for each in arrays], axis)
