"""Gathers and scatters. A window that is out of range is moved inside, filled or dropped, and is never an error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from jax import lax

from fusec.frontend.keyed_terms import NOWHERE
from fusec.frontend.operands import ZERO, Operand, axes
from fusec.frontend.tracing.operations import gathers, indexing, scatters
from fusec.frontend.tracing.operations.creation import detach, full
from fusec.frontend.tracing.operations.gathers import Key, Selection
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation import counters
from fusec.integrations.jax.translation.arrays import (
    applied,
    chosen,
    constant,
    converted,
    following,
    known_number,
    mapped,
    order,
    tested,
)
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule
from fusec.integrations.jax.translation.shapes import columns_of, spread, window
from fusec.integrations.jax.translation.steps import Step
from fusec.ir.dtypes import DType
from fusec.ir.expr import Expr, apply
from fusec.ir.formulas import Term
from fusec.ir.graph import Affine, Position, indices_in

_Mode = lax.GatherScatterMode


class _Windows(NamedTuple):
    """Boxes of an array's elements, which together are arranged in a shape of their own."""

    array: TracedArray
    shape: tuple[int, ...]
    places: Mapping[int, int]
    """The axis of that shape which runs along an axis of the array, where there is one."""
    starts: Mapping[int, TracedArray]
    """Where the boxes start along some of the array's axes, as int64s of that shape. Along the others it is at 0."""

    def size(self, axis: int) -> int:
        return self.shape[self.places[axis]] if axis in self.places else 1

    def _last_start(self, axis: int) -> TracedArray:
        return TracedArray.of(
            Operand(recording().builder.number(self.array.shape[axis] - self.size(axis), DType.INT64))
        )

    def clamped(self) -> _Windows:
        def inside(start: Term, last: Term) -> Term:
            return start.call("maximum", 0).call("minimum", last)

        return self._replace(
            starts={axis: mapped(inside, x, self._last_start(axis)) for axis, x in self.starts.items()}
        )

    def are_inside(self) -> TracedArray:
        def is_inside(start: Term, last: Term) -> Term:
            return (start > -1) * start.call("less_equal", last)

        tests = [mapped(is_inside, x, self._last_start(axis), dtype=DType.BOOL) for axis, x in self.starts.items()]
        return reduce(partial(applied, "multiply"), tests) if tests else constant(True, DType.BOOL)

    def known_box(self) -> list[slice] | None:
        """The slices of the array, if all boxes are the same one, and that is known to lie inside."""
        slices, origin = [], [ZERO] * len(self.shape)
        for axis, extent in enumerate(self.array.shape):
            if (start := self.starts.get(axis)) is not None and indices_in(start.operand.element):
                return None
            first = 0 if start is None else known_number(start.seen_as(origin, ()))
            if first is None or not 0 <= first <= extent - self.size(axis):
                return None
            slices.append(slice(first, first + self.size(axis)))
        return slices

    def read(self) -> TracedArray:
        if (box := self.known_box()) is None:
            return gathers.read(self.selection())
        own = axes(len(self.shape))
        subscripts = [own[self.places[axis]] if axis in self.places else ZERO for axis in range(self.array.ndim)]
        return window(self.array, box).seen_as(subscripts, self.shape)

    def assigned(self, updates: TracedArray, are_distinct: bool) -> TracedArray:
        """Where boxes meet, the last one wins."""
        if not all(self.shape):
            return self.array
        if (box := self.known_box()) is None:
            return scatters.assigned(self.selection(drops_partial=True), updates.operand, are_distinct)
        result = TracedArray.of(self.array.operand)
        target, own = window(result, box), {at: axes(result.ndim)[axis] for axis, at in self.places.items()}
        last = [own.get(at, Affine.of(extent - 1)) for at, extent in enumerate(self.shape)]
        indexing.write(target, updates.seen_as(last, target.shape))
        return result

    def selection(self, drops_partial: bool = False) -> Selection:
        """With `drops_partial`, a box that is partly outside has all its keys outside."""
        own, subscripts = axes(len(self.shape)), list[Affine | Key]()
        for axis in range(self.array.ndim):
            within = own[self.places[axis]] if axis in self.places else ZERO
            if axis not in self.starts:
                is_whole = self.size(axis) == self.array.shape[axis]
                subscripts.append(within if is_whole else Key(Position(within), is_checked=False))
                continue
            key: Expr = self.starts[axis].operand.element
            if self.size(axis) > 1:
                key = apply("add", Position(within), key)
                if drops_partial:
                    key = apply("select", self.are_inside().operand.element, key, NOWHERE)
            subscripts.append(Key(key, is_checked=False))
        return Selection(self.array, self.shape, tuple(subscripts))


def _start(index: TracedArray, shape: Sequence[int], places: Sequence[int]) -> TracedArray:
    if index.ir_dtype is DType.UINT64:
        index = mapped(lambda v: v.call("minimum", 1 << 62), index)
    return spread(TracedArray.of(counters.as_int64(index)), shape, places)


def _windows(
    a: TracedArray, indices: TracedArray, shape: tuple[int, ...], numbers: Sequence[Sequence[int]]
) -> _Windows:
    """A gather's dimension numbers and a scatter's have the same parts in the same order."""
    within, dropped, indexed, batched, their_batched = ([*map(int, each)] for each in numbers)
    outer = [axis for axis in range(len(shape)) if axis not in within]
    places = dict(zip([axis for axis in range(a.ndim) if axis not in (*dropped, *batched)], within, strict=True))
    places |= {axis: outer[theirs] for axis, theirs in zip(batched, their_batched)}
    return _Windows(a, shape, places, {axis: _start(x, shape, outer) for axis, x in zip(indexed, columns_of(indices))})


def _gather(step: Step, a: TracedArray, indices: TracedArray) -> TracedArray:
    windows, mode = _windows(a, indices, step.shape, step.params["dimension_numbers"]), step.params["mode"]
    if windows.known_box() is not None:
        return windows.read()
    if mode == _Mode.FILL_OR_DROP:
        fill = constant(step.params["fill_value"], a.ir_dtype)
        return chosen(windows.are_inside(), windows.read(), fill)
    result = windows.clamped().read()
    # If the promise is broken, JAX reads at the nearest place, but gives that no gradient.
    return chosen(windows.are_inside(), result, detach(result)) if order() and mode != _Mode.CLIP else result


def _scattered_windows(step: Step, a: TracedArray, indices: TracedArray, updates: TracedArray) -> _Windows:
    windows = _windows(a, indices, updates.shape, step.params["dimension_numbers"])
    return windows.clamped() if step.params["mode"] == _Mode.CLIP else windows


def _scatter(step: Step, a: TracedArray, indices: TracedArray, updates: TracedArray) -> TracedArray:
    function = step.params["update_jaxpr"]
    if function is not None and (function.eqns or function.outvars != function.invars[1:]):
        raise refusal(step, "it applies a function once for each time that a subscript occurs")
    are_distinct = step.params["unique_indices"] and step.params["mode"] != _Mode.CLIP
    return _scattered_windows(step, a, indices, updates).assigned(updates, are_distinct)


def _accumulate(reducer: str, step: Step, a: TracedArray, indices: TracedArray, updates: TracedArray) -> TracedArray:
    is_extreme = reducer in ("maximum", "minimum")
    if is_extreme and a.ir_dtype.kind == "c":
        raise refusal(step, "its operands are complex")
    windows = _scattered_windows(step, a, indices, updates)
    if indices.ndim == 1 and not is_extreme and windows.known_box() is not None:  # as for `a.at[1:].add(b)`
        return windows.assigned(applied(reducer, windows.read(), updates), are_distinct=True)
    selection = windows.selection(drops_partial=True)
    result = scatters.accumulated(selection, updates.operand, reducer)
    return _with_shared_ties(result, selection, updates) if is_extreme and order() else result


def _with_shared_ties(result: TracedArray, selection: Selection, updates: TracedArray) -> TracedArray:
    """The old element and the updates that equal the result all get equal parts of its derivative."""
    old, dtype = selection.array, result.ir_dtype
    has_won = tested("equal", updates, gathers.read(selection._replace(array=detach(result))))
    is_kept = mapped(lambda x, y: x.equals(y) + x.differs(x), old, result, dtype=DType.BOOL)

    def total(first: TracedArray, terms: TracedArray) -> TracedArray:
        zero = constant(0, first.ir_dtype)
        start = selection._replace(array=chosen(is_kept, first, zero))
        return scatters.accumulated(start, chosen(has_won, terms, zero).operand)

    count = total(full(old.shape, 1, DType.INT32), full(updates.shape, 1, DType.INT32))
    return following(result, applied("divide", total(old, updates), converted(count, dtype)))


def _sliding(a: TracedArray, shape: tuple[int, ...], starts: Sequence[TracedArray]) -> _Windows:
    """One box, which is moved inside the array."""
    moving = {axis: _start(x, shape, ()) for axis, x in enumerate(starts) if shape[axis] < a.shape[axis]}
    return _Windows(a, shape, {axis: axis for axis in range(a.ndim)}, moving).clamped()


def _dynamic_slice(step: Step, a: TracedArray, *starts: TracedArray) -> TracedArray:
    return _sliding(a, step.shape, starts).read()


def _dynamic_update_slice(step: Step, a: TracedArray, update: TracedArray, *starts: TracedArray) -> TracedArray:
    return _sliding(a, update.shape, starts).assigned(update, are_distinct=True)


def _subtract(step: Step, a: TracedArray, indices: TracedArray, updates: TracedArray) -> TracedArray:
    return _accumulate("add", step, a, indices, applied("negative", updates))


_REDUCERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
RULES: dict[str, Rule] = {
    **{f"scatter-{name}": partial(_accumulate, reducer) for name, reducer in _REDUCERS.items()},
    **{"gather": _gather, "scatter": _scatter, "scatter-sub": _subtract},
    **{"dynamic_slice": _dynamic_slice, "dynamic_update_slice": _dynamic_update_slice},
}
