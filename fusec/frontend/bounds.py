"""Proves that integer expressions stay within bounds, so that their reads need no check when the call runs."""

from __future__ import annotations

from collections.abc import Mapping

from fusec.frontend.casting import limits
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Apply, Const, Expr, Number, Var
from fusec.ir.graph import Affine, Index, Position, Put, Read, substitute
from fusec.ir.graph.builder import GraphBuilder

Span = tuple[int, int]
"""The least and the greatest value."""
Inequalities = frozenset[Affine]
"""Affine forms that are each known to be at least 0."""

# A proof gives up beyond these, which costs only a check.
_MOST_DEPTH, _MOST_OPS = 48, 32
_NONE: Inequalities = frozenset()


class Bounds:
    """Writes an integer as an affine form. Each part that is not affine, or may overflow, becomes an unknown in it."""

    def __init__(self, builder: GraphBuilder, scalars: Mapping[Var, Number]) -> None:
        """`scalars` has the values of the inputs that are pinned."""
        self._builder, self._scalars = builder, scalars
        self._forms: dict[Expr, Affine] = {}
        self._unknowns: dict[Index, Span] = {}
        self._ops_left = _MOST_OPS

    def is_within(self, value: Expr, extent: int, guard: Expr = TRUE) -> bool:
        """Whether `0 <= value < extent` is certain wherever the guard holds."""
        low, high = self._span_given(self._form(value, 0), self._implied(guard, True, 0))
        return low >= 0 and high < extent

    def _span(self, form: Affine) -> Span:
        low = high = form.offset
        for index, factor in form.terms:
            span = self._unknowns.get(index) or (0, self._builder.extents[index.size] - 1)
            ends = [factor * end for end in span]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _span_given(self, form: Affine, known: Inequalities) -> Span:
        low, high = self._span(form)
        for bound in known:
            low = max(low, self._span(form + bound * -1)[0])
            high = min(high, self._span(form + bound)[1])
        return low, high

    def _implied(self, condition: Expr, holds: bool, depth: int) -> Inequalities:
        """The inequalities that follow if the condition holds, or if it does not."""
        if depth > _MOST_DEPTH:
            return _NONE
        match condition:
            case Read() if body := self._definition(condition):
                return self._implied(body, holds, depth + 1)
            case Apply("invert", (inner,)):
                return self._implied(inner, not holds, depth + 1)
            case Apply("bitwise_and" | "bitwise_or" as operator, arguments):
                left, right = (self._implied(each, holds, depth + 1) for each in arguments)
                are_both_known = holds == (operator == "bitwise_and")
                return left | right if are_both_known else left & right
            case Apply("less" | "less_equal" | "equal" | "not_equal" as operator, (a, b)) if a.dtype.kind in "iu":
                return self._compared(operator, self._form(b, depth + 1) + self._form(a, depth + 1) * -1, holds)
        return _NONE

    def _compared(self, operator: str, gap: Affine, holds: bool) -> Inequalities:
        """The inequalities that follow from a comparison. `gap` is its right side less its left."""
        if operator in ("less", "less_equal"):
            margin = gap + -1 if operator == "less" else gap
            return frozenset([margin if holds else margin * -1 + -1])
        if holds == (operator == "equal"):
            return frozenset([gap, gap * -1])
        # A number that is neither negative nor 0 is at least 1.
        return frozenset(side + -1 for side in (gap, gap * -1) if self._span(side)[0] >= 0)

    def _form(self, value: Expr, depth: int) -> Affine:
        if value not in self._forms:
            is_analysed = depth <= _MOST_DEPTH and value.dtype is not DType.BOOL
            form = self._unwrapped(value, depth) if is_analysed else None
            least, most = limits(value.dtype)
            if form is None or not least <= self._span(form)[0] <= self._span(form)[1] <= most:
                form = self._unknown(least, most)
            self._forms[value] = form
        return self._forms[value]

    def _unwrapped(self, value: Expr, depth: int) -> Affine | None:
        """The value if integers did not wrap, or None if nothing is known of it."""
        match value:
            case Position(at):
                return at
            case Const(number):
                return Affine.of(int(number.real))
            case Var() if (known := self._scalars.get(value, self._builder.numbers.get(value))) is not None:
                return Affine.of(int(known.real))
            case Read() if body := self._definition(value):
                return self._form(body, depth + 1)
            case Apply("select", (condition, *arms)):
                first, second = (
                    self._span_given(self._form(arm, depth + 1), self._implied(condition, holds, depth + 1))
                    for arm, holds in zip(arms, (True, False))
                )
                # An arm that is never taken may have an empty span.
                spans = [span for span in (first, second) if span[0] <= span[1]] or [first]
                return self._unknown(min(low for low, _ in spans), max(high for _, high in spans))
            case Apply(operator, arguments) if all(each.dtype.kind in "biu" for each in arguments):
                return self._applied(operator, [self._form(each, depth + 1) for each in arguments])
        return None

    def _applied(self, operator: str, forms: list[Affine]) -> Affine | None:
        match operator, forms:
            case "cast", [only]:
                return only
            case "negative", [only]:
                return only * -1
            case "add", [left, right]:
                return left + right
            case "subtract", [left, right]:
                return left + right * -1
            case "multiply", [form, Affine((), factor)] | [Affine((), factor), form]:
                return form * factor
            case "floor_divide", [dividend, Affine((), divisor)] if divisor > 0:
                low, high = self._span(dividend)
                return self._unknown(low // divisor, high // divisor)
            case "remainder", [_, Affine((), divisor)] if divisor > 0:
                return self._unknown(0, divisor - 1)
            case "minimum" | "maximum", [left, right]:
                low, high = map(min if operator == "minimum" else max, self._span(left), self._span(right))
                return self._unknown(low, high)
        return None

    def _unknown(self, low: int, high: int) -> Affine:
        if low == high:
            return Affine.of(low)
        index = Index(f"unknown{len(self._unknowns)}", "")
        self._unknowns[index] = low, high
        return Affine.of(index)

    def _definition(self, element: Read) -> Expr | None:
        """The expression that gives an element, if an elementwise Op does."""
        op = self._builder.definitions.get(element.tensor)
        if op is None or op.summed or isinstance(op.body, Put) or not self._ops_left:
            return None
        self._ops_left -= 1
        return substitute(op.body, dict(zip(op.free, element.subscripts)))
