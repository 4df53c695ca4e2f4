"""The special functions that SciPy and PyTorch both have, and that are made of the IR's.

Each takes float32 or float64. A branch that is not taken gets a harmless operand, so that its slope is finite.
"""

from __future__ import annotations

import math
from typing import Any

from fusec.frontend.tracing.operations.elementwise import on_arrays, where
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Operation, TracedArray
from fusec.ir.expr import Expr
from fusec.ir.formulas import Term
from fusec.ir.graph import indices_in

# From this size on, so many terms of a Bessel function's asymptotic series reach float64's precision.
_FAR, _FAR_TERMS = 50, 12

_step: Operation = on_arrays  # its results take Python's operators, which a type checker cannot see


def ndtri(p: Any) -> Any:
    return _step("erfcinv", p * 2) * -math.sqrt(2) + 0.0


def log_ndtr(x: Any) -> Any:
    """In the left tail the probability underflows, so its exponential factor is taken out."""
    is_left, scaled = x < -1, x * math.sqrt(0.5)
    left: Any = where(is_left, scaled, -1)
    tail = _step("log", _step("erfcx", -left) / 2) - left * left
    return where(is_left, tail, _step("log1p", _step("erfc", where(is_left, 0, scaled)) / -2))


def digamma(x: TracedArray) -> Any:
    from fusec.frontend.gradients import derivatives  # most traces never need it

    record = recording()

    def named(value: Expr) -> Expr:
        return record.builder.element(indices_in(value), value)

    return TracedArray.of(record.define(x.shape, lambda at: derivatives.digamma(Term(x.operand.at(at), named)).expr))


def scaled_bessel(order: int, x: Any) -> Any:
    """A modified Bessel function over exp(|x|), whose two factors alone would overflow."""
    is_far = abs(x) > _FAR
    near: Any = where(is_far, 0, x)
    far: Any = where(is_far, abs(x), _FAR)
    series: Any = 1
    for k in range(_FAR_TERMS, 0, -1):
        series = 1 + series * (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k)) / far
    tail = series / _step("sqrt", far) / math.sqrt(2 * math.pi) * (_step("sign", x) if order else 1)
    return where(is_far, tail, _step(f"i{order}", near) * _step("exp", -abs(near)))
