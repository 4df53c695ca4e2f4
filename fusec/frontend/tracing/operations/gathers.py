"""The elements of an array that index arrays choose, and reading them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusec.errors import FusecIndexError, FusecTypeError
from fusec.frontend.checks import add_check, from_end, out_of_range, poisoned, unpoisoned
from fusec.frontend.operands import ZERO, Operand, axes, binding
from fusec.frontend.tracing.context.locating import at_users_line
from fusec.frontend.tracing.operations import constants, sealed
from fusec.frontend.tracing.operations.creation import array_of, full, operand_of
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, has_array, is_traced_scalar, pinned
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast
from fusec.ir.graph import Affine, Gather, Position, Read, accesses, indices_in, substitute

_ZERO = Const(0, DType.INT64)
_MOST_CHECKS_BACK = 16


class Key(NamedTuple):
    """A subscript that comes from an index array."""

    position: Expr
    """The int64 position along the array's axis, in terms of the Selection's axes."""
    is_checked: bool


class Selection(NamedTuple):
    """Elements of an array, arranged in a shape of their own."""

    array: TracedArray
    shape: tuple[int, ...]
    subscripts: tuple[Affine | Key, ...]
    """One for each axis of the array. An affine one is one of the Selection's axes, or else 0."""

    def positions(self, at: Sequence[Affine]) -> list[Expr]:
        """Where in the array the element at `at` is."""
        own = [each.position if isinstance(each, Key) else Position(each) for each in self.subscripts]
        return [substitute(each, binding(at)) for each in own]

    def of_keys(self) -> Selection:
        """The same keys, for an array whose extent is 1 along each axis that no key concerns."""
        keyed = {index for each in self.subscripts if isinstance(each, Key) for index in indices_in(each.position)}
        idle = {x for x in self.subscripts if isinstance(x, Affine) and x.index and x.index not in keyed}
        extents = [1 if each in idle else extent for each, extent in zip(self.subscripts, self.array.shape)]
        shape = tuple([1 if axis in idle else extent for axis, extent in zip(axes(len(self.shape)), self.shape)])
        return Selection(full(extents, 0), shape, self.subscripts)

    def check(self, at: Sequence[Affine]) -> list[Expr]:
        """Makes a call raise if a key is out of range. Gives the conditions under which it does."""
        builder, conditions = recording().builder, []
        for axis, (key, position, extent) in enumerate(zip(self.subscripts, self.positions(at), self.array.shape)):
            if isinstance(key, Key) and key.is_checked and (is_outside := out_of_range(builder, position, extent)):
                cause = f"an index is out of range for axis {axis}, which has extent {extent}"
                add_check(builder, is_outside, at_users_line(cause))
                conditions.append(is_outside)
        return conditions


def select(
    a: TracedArray, indices: Mapping[int, Any], first: int, mode: str = "raise", unchecked: Collection[int] = ()
) -> Selection:
    """Indexes some axes by arrays that broadcast together. Their common axes go to the position `first`.

    The modes are those of `numpy.take`, and "forward", in which a negative subscript is out of range.
    The subscripts of the `unchecked` axes are known to be in range, or are to be ignored if they are not.
    """
    chosen = {axis: _index_operand(each, axis, a.shape[axis]) for axis, each in indices.items()}
    common = _common_shape([each.shape for each in chosen.values()])
    kept = [axis for axis in range(a.ndim) if axis not in indices]
    shape = [a.shape[axis] for axis in kept]
    shape[first:first] = common
    own, stop = axes(len(shape)), first + len(common)
    subscripts: dict[int, Affine | Key] = dict(zip(kept, own[:first] + own[stop:]))
    for axis, each in chosen.items():
        index = each.broadcast_at(own[first:stop], common)
        is_read = axis not in unchecked and (all(common) or not each.shape)
        subscripts[axis] = _key(indices[axis], index, axis, a.shape[axis], mode, is_read)
    return Selection(a, tuple(shape), tuple([subscripts[axis] for axis in range(a.ndim)]))


def select_along(a: TracedArray, indices: Any, axis: int, mode: str = "raise", is_checked: bool = True) -> Selection:
    """Indexes one axis by a subscript of its own for each element. The other axes broadcast."""
    chosen = _index_operand(indices, axis, a.shape[axis])
    if len(chosen.shape) != a.ndim:
        raise FusecIndexError(f"subscripts of shape {chosen.shape} must have the rank of the shape {a.shape}")
    shape = _common_shape([chosen.shape, (*a.shape[:axis], 1, *a.shape[axis + 1 :])])
    own = axes(a.ndim)
    subscripts: list[Affine | Key] = [each if n == m else ZERO for each, n, m in zip(own, a.shape, shape)]
    is_checked = is_checked and all(shape)
    subscripts[axis] = _key(indices, chosen.broadcast_at(own, shape), axis, a.shape[axis], mode, is_checked)
    return Selection(a, shape, tuple(subscripts))


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return shapes[0] if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise FusecIndexError(f"index arrays of the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _is_plain(indices: Any) -> bool:
    """Whether the subscripts are numbers that can be looked at now."""
    return not (has_array(indices) or is_traced_scalar(indices) or constants.is_tensor(indices))


def _known(indices: Any) -> np.ndarray | None:
    if _is_plain(indices):
        return np.asarray(pinned(indices))
    return None if is_traced_scalar(indices) else constants.host_values(array_of(indices))


def _index_operand(indices: Any, axis: int, extent: int) -> Operand:
    values = np.asarray(pinned(indices)) if _is_plain(indices) else None
    if values is not None and values.dtype == object and all(isinstance(each, int) for each in values.flat):
        _check_now(values, axis, -extent, extent)  # one has more than 64 bits
    chosen = operand_of(indices)
    if isinstance(indices, list | tuple | range) and not all(chosen.shape):  # an empty list is taken to hold floats
        return Operand(_ZERO, chosen.shape)
    if chosen.dtype.kind not in "iu":
        raise FusecTypeError(f"indexing with a {chosen.dtype} array cannot be traced: use integers, or where()")
    return chosen


def _check_now(indices: np.ndarray, axis: int, least: int, extent: int) -> None:
    for index in indices[(indices < least) | (indices >= extent)]:
        raise FusecIndexError(f"index {index} is out of range for axis {axis}, which has extent {extent}")


def _key(given: Any, index: Expr, axis: int, extent: int, mode: str, is_checked: bool) -> Key:
    builder, position = recording().builder, cast(index, DType.INT64)
    # A rank with an empty shard must take the same steps as the others.
    is_checked = is_checked or builder.is_sharded
    if is_checked and mode in ("raise", "forward") and (values := _known(given)) is not None:
        _check_now(values, axis, -extent if mode == "raise" else 0, extent)
        mode, is_checked = "raise" if (values < 0).any() else "forward", False
    elif mode in ("raise", "forward"):
        if sealed.lies_within(index, 0, extent):
            mode, is_checked = "forward", False
        elif mode == "raise" and sealed.lies_within(index, -extent, extent):
            is_checked = False
    match mode:
        case "wrap":
            position = apply("remainder", position, builder.number(extent, DType.INT64))
        case "clip":
            position = apply("minimum", apply("maximum", position, _ZERO), builder.number(extent - 1, DType.INT64))
        case "raise" if index.dtype.kind == "i":
            position = from_end(position, builder.number(extent, DType.INT64))
    return Key(position, is_checked)


def gather(a: TracedArray, indices: Any, axis: int, mode: str = "raise", is_checked: bool = True) -> TracedArray:
    """Reads at the indices along one axis, whose place their axes take."""
    return read(select(a, {axis: indices}, axis, mode, () if is_checked else [axis]))


def read(selection: Selection) -> TracedArray:
    source = _source(selection)

    def element(at: Sequence[Affine]) -> Expr:
        value = source.at(selection.positions(at))
        for is_outside in selection.check(at):
            value = poisoned(value, is_outside)
        return value

    return TracedArray.of(recording().define(selection.shape, element))


class _Source(NamedTuple):
    """An array as a Gather of a stored tensor, in terms of the array's axes."""

    gather: Gather
    checks: Mapping[Expr, str]
    """The conditions under which the Gather's own keys are out of range, each with its error."""

    def at(self, positions: Sequence[Expr]) -> Expr:
        """An axis whose position is a key must be used only as a whole subscript."""
        own = axes(len(positions))
        whole: dict[Expr, Expr] = dict(zip(map(Position, own), positions))
        affine = binding([each.at if isinstance(each, Position) else axis for each, axis in zip(positions, own)])
        value: Expr = self.gather.with_children(
            tuple([whole.get(each) or substitute(each, affine) for each in self.gather.subscripts])
        )
        for condition, message in self.checks.items():
            # The runtime knows a condition by its indices, so it is checked again in these.
            add_check(recording().builder, is_outside := substitute(condition, affine), message)
            value = poisoned(value, is_outside)
        return value


def _source(selection: Selection) -> _Source:
    """Reads through a view, and through an earlier gather along other axes, so that neither is stored."""
    record, operand = recording(), selection.array.operand
    own = axes(len(operand.shape))
    keyed = [axis for axis, each in zip(own, selection.subscripts) if isinstance(each, Key)]
    if isinstance(element := operand.element, Read) and all(operand.shape) and not record.builder.is_sharded:
        view = _Source(Gather(element.tensor, (*map(Position, element.subscripts),)), {})
        for source in filter(None, (_earlier_gather(element), view)):
            others = [each for each in source.gather.subscripts if each not in [*map(Position, keyed)]]
            if not any(axis.index in indices_in(each) for each in others for axis in keyed):
                return source
    return _Source(Gather(record.stored(operand), (*map(Position, own),)), {})


def _earlier_gather(element: Read) -> _Source | None:
    """The element's definition, if that is a read at index arrays."""
    record, builder = recording(), recording().builder
    op = builder.definitions.get(element.tensor)
    if op is None or op.summed or not record.has_gradients or op.out in record.detached:
        return None
    value, at, checks = op.body, dict(zip(op.free, element.subscripts)), {}
    while (parts := unpoisoned(value)) and (message := _message_of(parts[1])):
        value, condition = parts
        checks[substitute(condition, at)] = message
    if not isinstance(value, Gather) or not any(any(accesses(each)) for each in value.subscripts):
        return None
    return _Source(Gather(value.tensor, tuple([substitute(each, at) for each in value.subscripts])), checks)


def _message_of(condition: Expr) -> str | None:
    """The error for this condition, if it is that of one of the latest checks."""
    builder = recording().builder
    checks = [(builder.definitions.get(failed), message) for failed, message in builder.checks[-_MOST_CHECKS_BACK:]]
    return next((message for op, message in checks if op and op.body == condition), None)
