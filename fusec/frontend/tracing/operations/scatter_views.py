"""Writes at index arrays through a view, as writes to all that it is a view of."""

from __future__ import annotations

from fusec.frontend.keyed_terms import NOWHERE
from fusec.frontend.operands import ZERO, Operand, axes
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.buffers import DerivedBuffer
from fusec.frontend.tracing.operations.gathers import Key, Selection
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Alias, TracedArray
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, cast
from fusec.ir.graph import Affine, Position, Put, Read


def in_buffer(selection: Selection, takes_slices: bool) -> Selection:
    """The same elements, as a Selection of all that the array is a view of. A Put then leaves the others alone.

    The view's numbers and slices become keys. Gives the Selection itself where that would not pay.
    """
    view, shape, subscripts = selection
    whole, own = view.buffer.value.shape, axes(view.ndim)
    if (view.subscripts, view.shape) == (own, whole) or not (_is_sliced(selection) and _may_pay(selection)):
        return selection
    positions = dict(zip([each.terms[0][0] for each in own], zip(subscripts, view.shape)))
    moved: list[Affine | Key] = []
    for at, extent in zip(view.subscripts, whole):
        subscript, length = positions[at.terms[0][0]] if at.terms else (ZERO, 1)
        if isinstance(subscript, Key):
            moved.append(Key(_in_slice(subscript.position, at, length, extent), is_checked=False))
        elif at.index and length == extent:
            moved.append(subscript)
        elif subscript.terms and not takes_slices:
            return selection
        else:
            moved.append(Key(Position(at.substitute({index: subscript for index, _ in at.terms})), is_checked=False))
    selection.check([Affine.of(recording().builder.index(extent)) for extent in shape])
    array = TracedArray(view.buffer, axes(len(whole)), whole, None, view.is_detached, view.is_read_only)
    return Selection(array, shape, tuple(moved))


def is_flat_argument(selection: Selection, alias: Alias) -> bool:
    """Whether the array is an argument's `reshape(-1)`."""
    view = selection.array
    is_flat = alias.base.ndim > 1 and (view.subscripts, view.shape) == (axes(1), alias.value.shape)
    return is_flat and alias.writes_through and not (DIFFERENTIATING.get() or recording().builder.is_sharded)


def unravelled(selection: Selection, array: TracedArray) -> Selection:
    """A Selection of the array, from one of a vector that stands for its elements in C order."""
    builder, (key,), array = recording().builder, selection.subscripts, array if array.shape else array[None]
    assert isinstance(key, Key)
    selection.check([Affine.of(builder.index(extent)) for extent in selection.shape])
    digits, rest = [], key.position
    for extent in array.shape[:0:-1]:
        radix = builder.number(extent, DType.INT64)
        digits.append(apply("remainder", rest, radix))
        rest = apply("floor_divide", rest, radix)
    return Selection(array, selection.shape, tuple([Key(each, is_checked=False) for each in (rest, *digits[::-1])]))


def _is_sliced(selection: Selection) -> bool:
    """Whether each axis of the array runs along one of its Buffer's, or is a new one that has no key."""
    view = selection.array
    used = [index for each in view.subscripts for index, _ in each.terms]
    if len(set(used)) < len(used) or any(len(each.terms) > 1 for each in view.subscripts):
        return False
    described = zip(axes(view.ndim), view.shape, selection.subscripts)
    return all(axis.index in used or (extent == 1 and not isinstance(at, Key)) for axis, extent, at in described)


def _may_pay(selection: Selection) -> bool:
    """Gradients and shards follow whole arrays anyway. An argument that has had other writes would be stored whole."""
    buffer, is_empty = selection.array.buffer, 0 in (*selection.shape, *selection.array.shape)
    if is_empty or isinstance(buffer, DerivedBuffer) or DIFFERENTIATING.get() or recording().builder.is_sharded:
        return False
    return not buffer.storage.is_outside or _is_in_place(buffer.read())


def _is_in_place(value: Operand) -> bool:
    """Whether it is an argument, changed at most by Puts."""
    definitions, element = recording().builder.definitions, value.element
    while isinstance(element, Read) and (op := definitions.get(element.tensor)):
        element = op.body.rest if isinstance(op.body, Put) else NOWHERE
    return isinstance(element, Read)


def _in_slice(key: Expr, at: Affine, length: int, extent: int) -> Expr:
    """Where a key into a slice of this length lies along the whole axis. One that strays must still store nothing."""
    if at.index and length == extent:
        return key
    step, last = at.terms[0][1] if at.terms else 0, recording().builder.number(length - 1, DType.UINT64)
    position = apply("add", apply("multiply", key, Const(step, DType.INT64)), Position(Affine.of(at.offset)))
    return apply("select", apply("less_equal", cast(key, DType.UINT64), last), position, NOWHERE)
