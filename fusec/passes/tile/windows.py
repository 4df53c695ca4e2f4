"""Finds the part of an index outside which a mask hides every score, as a causal or a sliding mask does."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial, reduce
from math import inf
from typing import NamedTuple

import numpy as np

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, apply, cast, walk
from fusec.ir.graph import Affine, Index, Position, indices_in
from fusec.ir.graph.evaluate import value_of

_FAR = 1 << 40  # past any extent


class Window(NamedTuple):
    """All that shows lies at or after each of the `starts`, and before each of the `stops`."""

    starts: tuple[Expr, ...] = ()
    stops: tuple[Expr, ...] = ()

    def __and__(self, other: Window) -> Window:
        return Window(self.starts + other.starts, self.stops + other.stops)

    def provided(self, relation: str, left: Expr, right: float) -> Window:
        """This Window if a comparison holds, and else everything. Most numbers are known only at run time."""
        test = apply(relation, left, Const(right, left.dtype))
        if indices_in(test) or _constant(test) == 0:
            return Window()
        return self if _constant(test) else self.only_if(test)

    def only_if(self, test: Expr) -> Window:
        starts = tuple([apply("select", test, start, _number(0)) for start in self.starts])
        return Window(starts, tuple([apply("select", test, stop, _number(_FAR)) for stop in self.stops]))

    @property
    def start(self) -> Expr:
        return reduce(partial(apply, "maximum"), self.starts, _number(0))

    @property
    def stop(self) -> Expr:
        return reduce(partial(apply, "minimum"), self.stops, _number(_FAR))


class _Line(NamedTuple):
    """`slope` times the index, plus terms that do not depend on it."""

    slope: int
    terms: tuple[tuple[int, Expr], ...] = ()

    def plus(self, other: _Line, sign: int) -> _Line:
        return _Line(self.slope + sign * other.slope, (*self.terms, *[(sign * own, term) for own, term in other.terms]))


def window_of(score: Expr, hidden: float, index: Index, others: Collection[Index]) -> Window:
    """The Window along an index outside which a score is the infinity `hidden`, in terms of some other indices."""
    return _Finder(index, others).shown(score, hidden)


class _Finder(NamedTuple):
    index: Index  # type: ignore[assignment]
    others: Collection[Index]

    def shown(self, value: Expr, hidden: float) -> Window:
        """What is added to a hidden score is taken to be finite."""
        match value:
            case Apply("cast", (source,)) if source.dtype.kind == "f":
                return self.shown(source, hidden)
            case Apply("select", (test, first, second)):
                outside = (self.where(test, False) & self.shown(second, hidden)).provided("equal", first, hidden)
                return outside & (self.where(test, True) & self.shown(first, hidden)).provided("equal", second, hidden)
            case Apply("add", (left, right)):
                return self.shown(left, hidden) & self.shown(right, hidden)
            case Apply("subtract", (left, right)):
                return self.shown(left, hidden) & self.shown(right, -hidden)
            case Apply("negative", (source,)):
                return self.shown(source, -hidden)
            case Apply("multiply" | "divide" as operator, (source, scale)):
                source, scale = (scale, source) if operator == "multiply" and indices_in(scale) else (source, scale)
                window = self.shown(source, hidden).provided("less", apply("negative", scale), 0)
                return window.provided("less", scale, inf)
        return Window()

    def where(self, test: Expr, outcome: bool) -> Window:
        """The Window outside which a test does not have this outcome."""
        match test:
            case Apply("invert", (inner,)):
                return self.where(inner, not outcome)
            case Apply("multiply" | "bitwise_and", (left, right)) if outcome:
                return self.where(left, True) & self.where(right, True)
            case Apply("add" | "bitwise_or", (left, right)) if not outcome:
                return self.where(left, False) & self.where(right, False)
            case Apply("select", (inner, first, second)) if (not outcome) in (_constant(first), _constant(second)):
                is_second = _constant(first) == (not outcome)
                return self.where(inner, not is_second) & self.where(second if is_second else first, outcome)
            case Apply("equal" | "not_equal" as operator, (inner, Const(bool(wanted)))):
                return self.where(inner, (wanted == (operator == "equal")) == outcome)
            case Apply("less" | "less_equal" as operator, (left, right)) if left.dtype is DType.INT64:
                small, large = (left, right) if outcome else (right, left)
                return self.below(small, large, is_strict=(operator == "less") == outcome)
            case Apply("equal" | "not_equal" | "cast", (first, *others)):  # as of a triangle of ones
                match first:
                    case Apply("select", (inner, *arms)):
                        tests = [test.with_children((arm, *others)) for arm in arms]
                        return self.where(apply("select", inner, *tests), outcome)
                    case Apply("cast", (source,)) if source.dtype is DType.BOOL:
                        number = apply("select", source, Const(1, first.dtype), Const(0, first.dtype))
                        return self.where(test.with_children((number, *others)), outcome)
        return Window()

    def below(self, small: Expr, large: Expr, is_strict: bool) -> Window:
        if isinstance(small, Apply) and small.operator == "absolute":
            (inner,) = small.arguments
            return self.below(inner, large, is_strict) & self.below(apply("negative", inner), large, is_strict)
        left, right = self.line(small), self.line(large)
        room = left and right and right.plus(left, -1)
        if not room or abs(room.slope) != 1:
            return Window()
        # The room must be at least 1 if the test is strict, and else at least 0.
        if room.slope < 0:
            return Window(stops=(_total(room, 1 - is_strict),))
        return Window(starts=(_total(_Line(0).plus(room, -1), int(is_strict)),))

    def line(self, value: Expr) -> _Line | None:
        if set(indices_in(value)).issubset(self.others):
            return _Line(0, ((1, value),))
        match value:
            case Position(at):
                slope = dict(at.terms).get(self.index, 0)
                rest = self.line(Position(at + Affine.of(self.index) * -slope)) if slope else None
                return rest and rest._replace(slope=slope)
            case Apply("negative", (inner,)) if line := self.line(inner):
                return _Line(0).plus(line, -1)
            case Apply("add" | "subtract" as operator, (left, right)):
                first, second = self.line(left), self.line(right)
                return first and second and first.plus(second, 1 if operator == "add" else -1)
        return None


def _total(line: _Line, offset: int) -> Expr:
    """The sum of a line's terms. Where it might overflow, a rough sum says on which side it is far away."""

    def total(dtype: DType) -> Expr:
        value: Expr = Const(offset, dtype)
        for sign, term in line.terms:
            value = apply("add" if sign > 0 else "subtract", value, cast(term, dtype))
        return value

    rough = total(DType.FLOAT64)
    far = apply("select", apply("less", rough, Const(0, rough.dtype)), _number(-_FAR), _number(_FAR))
    return apply("select", apply("less", apply("absolute", rough), Const(_FAR, rough.dtype)), total(DType.INT64), far)


def _constant(value: Expr) -> float | None:
    if all(isinstance(node, Apply | Const) for node in walk(value)):
        with np.errstate(all="ignore"):
            return float(value_of(value, {}, {}))
    return None


def _number(value: int) -> Expr:
    return Const(value, DType.INT64)
