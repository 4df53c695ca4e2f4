"""Recognises the sums that depend on a maximum or minimum over the same indices, and can still share its pass.

Each term of such a sum has one factor, its *weight*, that compares a score with the extreme of all scores:
`exp(c * (score - shift))`, where the shift is the extreme or a guarded form of it, or `score == shift`.
If the extreme changes, the terms so far need only be multiplied by the weight that the old shift would have as a score.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from math import isinf
from typing import NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Expr, Var, transform, uncast, unwidened, walk
from fusec.ir.graph import Affine, Index, Op, Read, Tensor, accesses, indices_in, substitute

SCORE, SHIFT, WEIGHT = "score", "shift", "weight"
"""The names of the Vars that stand for these parts."""

_MOST_SUMMED = 4
_MOST_STEPS = 200  # that one match may look at


class Normaliser(NamedTuple):
    """A factor or divisor of every term, which is made of the sum of the weights."""

    operator: str
    value: Expr
    quotient: Tensor | None
    """The elementwise step in which it is written, unless that is the sum itself."""


class Dependent(NamedTuple):
    op: Op
    extreme: Op
    at: tuple[Index, ...]
    """The sum's index for each of the extreme's, free and then summed."""
    term: Expr
    """The term without any normaliser, and with WEIGHT for `written`."""
    written: Expr
    weight: Expr
    """In SCORE and SHIFT. Like the shift, it has the extreme's indices."""
    shift: Expr
    normaliser: Normaliser | None


def filled(template: Expr, name: str, value: Callable[[DType], Expr]) -> Expr:
    return transform(template, lambda node: value(node.dtype) if isinstance(node, Var) and node.name == name else node)


def has_weight(term: Expr) -> bool:
    return any(isinstance(node, Var) and node.name == WEIGHT for node in walk(term))


def dependent_sums(ops: Sequence[Op]) -> Iterator[Dependent]:
    """Those among these Ops, which come producers first."""
    for place, extreme in enumerate(ops):
        is_extreme = extreme.reducer in ("maximum", "minimum") and extreme.out.dtype.kind == "f"
        if is_extreme and 0 < len(extreme.summed) <= _MOST_SUMMED:
            matcher = _Matcher(ops, extreme)
            for op in ops[place + 1 :]:
                if not matcher.tainted.isdisjoint(op.operands):
                    matcher.tainted.add(op.out)
                    if len(op.summed) == len(extreme.summed) and (found := matcher.dependent(op)):
                        yield found


class _Mismatch(Exception):
    pass


class _Matcher:
    """Looks through elementwise steps, along the way from a sum to the extreme."""

    def __init__(self, ops: Sequence[Op], extreme: Op) -> None:
        self.extreme, self.tainted = extreme, {extreme.out}
        """The tensors that depend on the extreme."""
        self._elementwise = {op.out: op for op in ops if not op.summed}
        self._totals: set[Tensor] = set()
        """The sums of the weights alone."""
        self._steps = 0
        self._narrowest = self._value(extreme.body).dtype

    def dependent(self, op: Op) -> Dependent | None:
        self._op, self._steps = op, 0
        self._scores: list[Expr] = []
        self._reads: set[Read] = set()
        self._normaliser: Normaliser | None = None
        try:
            term = self._term(op.body, None)
            at = self._correspondence()
        except _Mismatch:
            return None
        if self._weight.dtype is DType.BOOL:
            is_linear = op.reducer in ("add", "maximum") and op.out.dtype.kind in "iu" and not self._normaliser
        else:
            is_linear = op.reducer == "add" and self._stays_finite(term)
        own = at[: len(self.extreme.free)]
        if not (is_linear and set(own).issuperset(indices_in(self._weight) + indices_in(self._shift))):
            return None
        if isinstance(uncast(term), Var):
            self._totals.add(op.out)
        names = {ours: Affine.of(theirs) for ours, theirs in zip(at, self.extreme.indices)}
        weight, shift = substitute(self._weight, names), substitute(self._shift, names)
        return Dependent(op, self.extreme, at, term, self._written, weight, shift, self._normaliser)

    def _stays_finite(self, term: Expr) -> bool:
        """A weight may be 1 here where it is tiny in the end. So a term may be only about as large as one factor:
        the others are masks, or numbers. In float16 even a number could make it overflow."""
        factors: list[Expr] = []
        is_in_float16 = has_factor_in_float16 = False
        while isinstance(term, Apply):
            is_in_float16 |= term.dtype is DType.FLOAT16
            inner, *others = sorted(term.arguments, key=lambda each: not has_weight(each))
            for factor in others:
                if uncast(self._value(factor)).dtype is DType.BOOL:
                    continue
                if term.operator == "divide" and indices_in(factor):
                    return False
                factors.append(factor)
                has_factor_in_float16 |= is_in_float16
            term = inner
        arrays = [each for each in factors if indices_in(each)]
        if has_factor_in_float16:
            return len(factors) == len(arrays) == 1 and self._value(arrays[0]).dtype is DType.FLOAT16
        return len(arrays) <= 1

    def _correspondence(self) -> tuple[Index, ...]:
        """The indices at which the extreme's own terms are the scores."""
        free = [at.index for each in self._reads for at in each.subscripts if at.index in self._op.free]
        if len(self._reads) == 1 and len(set(free)) == len(self.extreme.free):
            for summed in permutations(self._op.summed):
                at = (*filter(None, free), *summed)
                own = self._value(substitute(self.extreme.body, dict(zip(self.extreme.indices, map(Affine.of, at)))))
                if all(self._value(score) == own for score in self._scores):
                    return at
        raise _Mismatch

    # Each of these takes a tainted expression, and gives it with its parts replaced by their names.

    def _term(self, written: Expr, step: Tensor | None) -> Expr:
        expr, step = self._opened(written), written.tensor if isinstance(written, Read) else step
        match expr:
            case Apply("exp" | "exp2", (exponent,)):
                self._weight = expr.with_children((self._exponent(exponent),))
            case Apply("equal" | "add" | "bitwise_or", _, DType.BOOL):
                self._weight = self._hit(expr)
            case Apply("cast", (source,), dtype) if source.dtype.kind in (dtype.kind, "b"):
                return expr.with_children((self._term(source, step),))
            case Apply("multiply" | "divide" as operator, (left, right)) if self._is_tainted(left, right):
                if operator == "multiply" and self._is_fixed(left):
                    left, right = right, left
                if self._normaliser or not (self._is_fixed(right) and self._is_total(right, operator == "multiply")):
                    raise _Mismatch
                self._normaliser = Normaliser(operator, right, step)
                return self._term(left, step)
            case _:
                return self._scaled(expr, lambda factor: self._term(factor, step))
        self._written = written
        return Var(WEIGHT, expr.dtype)

    def _exponent(self, expr: Expr) -> Expr:
        match expr := self._opened(expr):
            case Apply("cast", (source,)) if source.dtype.kind == "f":
                return expr.with_children((self._exponent(source),))
            case Apply("subtract"):
                return self._comparison(expr)
        return self._scaled(expr, self._exponent)

    def _hit(self, expr: Expr) -> Expr:
        """Whether the score is the extreme, or perhaps NaN."""
        match expr := self._opened(expr):
            case Apply("equal"):
                compared = self._comparison(expr)
                if isinstance(uncast(self._shift), Read):
                    return compared
            case Apply("add" | "bitwise_or", (first, second)):
                match self._opened(second):
                    case Apply("not_equal", (left, right)) as is_nan:
                        self._scores += left, right
                        return expr.with_children(
                            (self._hit(first), is_nan.with_children((Var(SCORE, left.dtype),) * 2))
                        )
        raise _Mismatch

    def _comparison(self, expr: Expr) -> Expr:
        score, shift = sorted(expr.children, key=self._is_tainted)
        self._scores.append(score)
        self._shift = self._guarded(shift)
        return expr.with_children(tuple([Var(SCORE if each is score else SHIFT, each.dtype) for each in expr.children]))

    def _scaled(self, expr: Expr, inner: Callable[[Expr], Expr]) -> Expr:
        match expr:
            case Apply("negative", (value,)):
                return expr.with_children((inner(value),))
            case Apply("multiply" | "divide", (value, scale)) if not self._is_tainted(scale):
                return expr.with_children((inner(value), scale))
            case Apply("multiply", (scale, value)) if not self._is_tainted(scale):
                return expr.with_children((scale, inner(value)))
        raise _Mismatch

    def _guarded(self, expr: Expr) -> Expr:
        """A shift that no finite score exceeds."""
        match expr := self._opened(expr):
            case Read(tensor) if tensor == self.extreme.out:
                self._reads.add(expr)
                return expr
            case Apply("cast", (source,), dtype) if dtype.holds(self._narrowest):
                return expr.with_children((self._guarded(source),))
            case Apply(self.extreme.reducer, bounds) if not self._is_tainted(*bounds):
                return expr.with_children(tuple([self._guarded(x) if self._is_tainted(x) else x for x in bounds]))
            case Apply("select", (test, *arms)):
                opened = map(self._opened, arms)
                guarded = [each if isinstance(uncast(each), Const) else self._guarded(each) for each in opened]
                return expr.with_children((self._finiteness(test), *guarded))
        raise _Mismatch

    def _finiteness(self, expr: Expr) -> Expr:
        """A test that is the same for all finite extremes."""
        match expr := self._opened(expr):
            case Apply("invert" | "bitwise_and" | "bitwise_or" | "add" | "multiply", tests):
                return expr.with_children(tuple(map(self._finiteness, tests)))
            case Apply("less" | "less_equal" | "equal" | "not_equal", (left, right)):
                if left == right or _is_infinite(left) or _is_infinite(right):
                    return expr.with_children(tuple([x if _is_infinite(x) else self._size(x) for x in (left, right)]))
        raise _Mismatch

    def _size(self, expr: Expr) -> Expr:
        match expr := self._opened(expr):
            case Apply("absolute" | "cast", (value,), dtype) if dtype.holds(self._narrowest):
                return expr.with_children((self._size(value),))
        return self._guarded(expr)

    def _is_total(self, expr: Expr, is_inverse: bool) -> bool:
        """Whether it is a sum of the weights, or its inverse. The sum may be added to, bounded or replaced."""
        match expr := self._opened(expr):
            case Read(tensor):
                return tensor in self._totals and not is_inverse
            case Apply("cast", (source,), dtype):
                return dtype.kind == "f" and self._is_total(source, is_inverse)
            case Apply("divide", (one, total)):
                return is_inverse and not self._is_tainted(one) and self._is_total(total, False)
            case Apply("add" | "maximum" | "select", arguments):
                return any(self._is_total(each, is_inverse) for each in arguments[-2:])
        return False

    def _opened(self, expr: Expr) -> Expr:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _Mismatch
        while isinstance(expr, Read) and expr.tensor in self._elementwise:
            expr = self._elementwise[expr.tensor].element(expr.subscripts)
        return expr

    def _value(self, expr: Expr) -> Expr:
        """One form for all the ways to read a value, widened or not."""
        expr = unwidened(expr)
        while isinstance(expr, Read) and expr.tensor in self._elementwise:
            expr = unwidened(self._elementwise[expr.tensor].element(expr.subscripts))
        return expr

    def _is_tainted(self, *values: Expr) -> bool:
        return all(any(access.tensor in self.tainted for access in accesses(value)) for value in values)

    def _is_fixed(self, expr: Expr) -> bool:
        return set(self._op.summed).isdisjoint(indices_in(expr))


def _is_infinite(expr: Expr) -> bool:
    return isinstance(value := uncast(expr), Const) and isinstance(value.value, float) and isinf(value.value)
