"""The parts of arrays that number arguments pick. They are read and written without pinning those numbers.

A part of an argument is a window, and so one more input of the Graph. A part of a sum is gathered.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusec.frontend.casting import select
from fusec.frontend.operands import ZERO, Operand, axes, binding
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.buffers import DerivedBuffer, Patch
from fusec.frontend.tracing.divisions import term_of
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, is_traced_scalar, is_under_no_grad
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr, apply, product, transform
from fusec.ir.graph import Affine, Gather, Position, Put, Read, indices_in, substitute
from fusec.ir.graph.picks import Pick, first_of

# Each may add a parameter to a kernel, and takes some of each call's time.
_MOST_PICKS = 64
_MOST_REPEATED_STEPS = 16

Write = Callable[[TracedArray, TracedArray, Patch | None], None]


def may_pick(whole: TracedArray) -> bool:
    """For gradients a part is always gathered, which must not make a kernel compute and store the whole array."""
    if not DIFFERENTIATING.get():
        return True
    if is_under_no_grad() or whole.is_detached or not isinstance(element := whole.operand.element, Read):
        return False
    op = recording().builder.definitions.get(element.tensor)
    return op is None or bool(op.summed) or isinstance(op.body, Read | Put)


def pick_of_slice(key: slice, extent: int) -> Pick | None:
    """None unless an end moves with the arguments."""
    moves = [_may_move(key.start), _may_move(key.stop)]
    if not any(moves):
        return None
    start, stop, step = (
        each.value if is_moving else None if each is None else operator.index(each)
        for each, is_moving in zip((key.start, key.stop, key.step), (*moves, False))
    )
    picked = range(extent)[start:stop:step]
    terms = _term(key.start) if moves[0] else start, _term(key.stop) if moves[1] else stop
    return Pick(extent, *terms, picked.step, len(picked), picked.start)


def pick_inside(start: Any, length: int, extent: int) -> Pick | None:
    """None unless the start moves with the arguments, and there are so many elements from it on."""
    if length <= 0 or not _may_move(start):
        return None
    if not (0 <= start.value <= extent - length or -extent <= start.value <= -length):
        return None
    return Pick(extent, _term(start), None, 1, length, int(start.value) % extent, is_clipped=False)


def _may_move(number: Any) -> bool:
    """A shard's axis may have other extents on other ranks."""
    if not (is_traced_scalar(number) and isinstance(number.value, int | np.integer)):
        return False
    record = recording()
    if record.builder.is_sharded or len(record.picks) >= _MOST_PICKS:
        return False
    return not number.positions <= record.pinned and _term(number) is not None


def _term(number: Any) -> Any:
    return term_of(number.slot, recording().number_steps)


def part_of(whole: TracedArray, picks: Mapping[int, Pick], write: Write) -> TracedArray:
    """The view that has only the picked elements of these axes. `write` assigns one array to another."""
    numbers = {axis: recording().add_pick(pick) for axis, pick in picks.items()}
    shape = [picks[axis].length if axis in picks else extent for axis, extent in enumerate(whole.shape)]
    if not all(shape):
        return whole.seen_as(axes(whole.ndim), shape)
    return TracedArray(Part(whole, numbers, shape, write), (*axes(whole.ndim), ZERO), shape)


class Part(DerivedBuffer):
    """The picked elements of an array, which follow its changes and pass on their own.

    It has one more axis, of extent 1, so that no view of it is taken for a whole array with dense memory.
    """

    def __init__(self, whole: TracedArray, numbers: Mapping[int, int], shape: Sequence[int], write: Write) -> None:
        """`numbers` has the number of each axis's pick."""
        self._whole, self._numbers, self._shape, self._write = whole, numbers, tuple(shape), write
        self._picks = {axis: recording().picks[number] for axis, number in numbers.items()}
        self.identity = whole.buffer, whole.subscripts, whole.shape, numbers
        """Parts for which this is equal have the same elements."""
        super().__init__(self._picked, whole.buffer.storage)

    @property
    def laid_out(self) -> TracedArray:
        """A view of the whole array with the part's shape and strides. Its elements are not the part's."""
        at = [each * (self._picks[n].step if n in self._picks else 1) for n, each in enumerate(axes(len(self._shape)))]
        return self._whole.seen_as(at, (*self._shape, 1))

    def write(self, value: Operand, patch: Patch | None = None) -> None:
        record, old = recording(), self._whole.operand

        def element(at: Sequence[Affine]) -> Expr:
            subscripts: list[Expr] = [*map(Position, at), Position(ZERO)]
            conditions = []
            for axis, pick in self._picks.items():
                first, step = record.first_input(self._numbers[axis]), record.number(pick.step, DType.INT64)
                place = apply("subtract", subscripts[axis], first)
                if pick.step != 1:
                    conditions.append(apply("equal", apply("remainder", place, step), record.number(0, DType.INT64)))
                    place = apply("floor_divide", place, step)
                conditions.append(apply("less_equal", record.number(0, DType.INT64), place))
                conditions.append(apply("less", place, record.number(pick.length, DType.INT64)))
                subscripts[axis] = place
            new = Gather(record.stored(value), tuple(subscripts)) if indices_in(value.element) else value.element
            return select(product(conditions), new, old.at(at), old.dtype)

        self._write(
            self._whole, TracedArray.of(record.define(old.shape, element)), patch and patch.within(self._moving)
        )

    @property
    def _moving(self) -> list[Affine]:
        """The whole array's axes, in terms of the part's and of the picks' first positions."""
        at = [*axes(len(self._shape))]
        for axis, pick in self._picks.items():
            at[axis] = at[axis] * pick.step + first_of(self._numbers[axis])
        return at

    def _picked(self) -> Operand:
        with recording().gradients(True):  # a later reader may want them
            return Operand(narrowed(self._whole.operand.at(self._moving), self._shape), (*self._shape, 1))


def narrowed(moving: Expr, shape: Sequence[int]) -> Expr:
    """The element of a part of this shape, given in terms of its axes and of the picks' first positions."""
    return _Narrowing(shape).stored(moving)


class _Narrowing:
    """Computes a part from the same parts of what its array was computed from, as far as those steps have no sums.

    It takes expressions in the part's axes and the picks' first positions, and gives them in its axes alone.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self._record, self._shape = recording(), shape
        self._numbers = {first_of(number): number for number in range(len(self._record.picks))}
        self._reads: dict[Read, Expr] = {}
        self._steps = 0

    def stored(self, moving: Expr) -> Expr:
        element = transform(moving, self._narrowed)
        if isinstance(element, Read):
            return element
        used = [axis for axis, each in enumerate(axes(len(self._shape))) if each.index in indices_in(element)]

        def body(at: Sequence[Affine]) -> Expr:
            places = dict(zip(used, at))
            return substitute(element, binding([places.get(axis, ZERO) for axis in range(len(self._shape))]))

        result = self._record.define([self._shape[axis] for axis in used], body)
        return result.at([axes(len(self._shape))[axis] for axis in used])

    def _narrowed(self, node: Expr) -> Expr:
        if not isinstance(node, Read | Position) or self._numbers.keys().isdisjoint(indices_in(node)):
            return node
        if isinstance(node, Position):
            return self._position(node.at)
        if node not in self._reads:
            # A gradient must reach the whole array.
            self._reads[node] = self._gathered(node) if DIFFERENTIATING.get() else self._repeated(node)
        return self._reads[node]

    def _repeated(self, moving: Read) -> Expr:
        if window := self._record.window(moving, self._shape):
            return window
        op = self._record.builder.definitions.get(moving.tensor)
        if op is None or op.summed or isinstance(op.body, Put) or self._steps >= _MOST_REPEATED_STEPS:
            return self._gathered(moving)
        self._steps += 1
        return self.stored(op.element(moving.subscripts))

    def _gathered(self, moving: Read) -> Expr:
        return self.stored(Gather(moving.tensor, tuple(map(self._position, moving.subscripts))))

    def _position(self, at: Affine) -> Expr:
        position: Expr = Position(Affine(tuple([term for term in at.terms if term[0] not in self._numbers]), at.offset))
        for index, factor in at.terms:
            if index in self._numbers:
                first: Expr = self._record.first_input(self._numbers[index])
                moved = first if factor == 1 else apply("multiply", first, Const(factor, DType.INT64))
                position = apply("add", position, moved)
        return position
