"""Elementwise steps on traced values: promotion by the library's rules, then broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend import activations
from fusec.frontend.casting import convert, is_scalar, scalar_dtype, select, widened
from fusec.frontend.operands import Operand
from fusec.frontend.rules import NUMPY_RULES, Category, OperandType, Rules, rules
from fusec.frontend.slopes import with_slope
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.divisions import NumberStep
from fusec.frontend.tracing.operations import integers
from fusec.frontend.tracing.operations.creation import array_of, detach, operand_of
from fusec.frontend.tracing.operations.formulas import (
    FORMULAS,
    ON_COMPLEX,
    Formula,
    across_signs,
    power_or_root,
    small_power,
    truth,
)
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, TracedScalar, is_number, is_traced_scalar, pinned
from fusec.ir.dtypes import DType, promote
from fusec.ir.expr import Expr, apply, cast, has_more_nodes

_MAX_INLINE_NODES = 32


def type_of(value: Any) -> OperandType:
    """The type of a number or of a traced array."""
    if is_number(value):
        return OperandType.of_scalar(value.value if is_traced_scalar(value) else value)
    return OperandType.of_array(value.ir_dtype, value.shape)


def number_or_array(value: Any) -> Any:
    """Makes an array of anything but a number, whose dtype depends on the other operands."""
    return value if is_number(value) else array_of(value)


def _in_dtype(value: Any, dtype: DType, by: Rules) -> Operand:
    """An operand for a step in this dtype. Only a number is converted already."""
    if not is_number(value):
        return value.operand
    is_integer = type_of(value) == OperandType(DType.INT64, Category.NUMBER) and dtype.kind in "iu"
    must_fit = is_integer and dtype is not DType.INT64 and not by.wraps_numbers
    if is_traced_scalar(value) and not must_fit:
        return Operand(value.expr())
    if is_integer and by.wraps_numbers:
        value = np.asarray(value).astype(dtype.numpy).item()
    return Operand(recording().number(pinned(value), dtype))


def _plan(name: str, given: Sequence[Any], by: Rules, ufunc: np.ufunc | None) -> tuple[list[Operand], Formula]:
    """The operands of a step, and its element in terms of theirs."""
    values = [number_or_array(each) for each in given]
    dtypes, result = by.elementwise(name, tuple(map(type_of, values)), ufunc)
    if name not in ON_COMPLEX and any(dtype.kind == "c" for dtype in dtypes):
        raise FusecTypeError(f"{name} of complex numbers cannot be traced: use the real and imaginary parts")
    if name == "nextafter" and result.is_half:
        raise FusecTypeError("nextafter of halves cannot be traced, since they are computed as float32")
    formula = FORMULAS[name]
    if set(dtypes) == {DType.INT64, DType.UINT64}:
        formula = partial(across_signs, formula)
    if name == "power":
        exponent = values[1] if result.kind in "fc" else pinned(values[1])  # a negative one is an error for integers
        is_array = by is not NUMPY_RULES or type_of(values[0]).category is Category.ARRAY
        takes_root = is_array and result is not DType.FLOAT16
        if is_scalar(exponent) and (power := small_power(exponent, result, takes_root)):
            formula, values = power, values[:1]
        elif takes_root and result.kind == "f" and _is_one_exponent(exponent, by) and not DIFFERENTIATING.get():
            formula = power_or_root

    def element(*arguments: Expr) -> Expr:
        return convert(formula(*map(widened, arguments, dtypes)), result)

    return [_in_dtype(value, dtype, by) for value, dtype in zip(values, dtypes)], element


def _is_one_exponent(exponent: Any, by: Rules) -> bool:
    """Whether the exponent is one unknown number, which the library would look at to choose a quicker way."""
    if isinstance(exponent, TracedArray):
        return by is NUMPY_RULES and not exponent.shape
    return is_traced_scalar(exponent)


def _broadcast(operands: Sequence[Operand], element: Formula) -> TracedArray:
    rank = max(len(operand.shape) for operand in operands)
    shape = [1] * rank
    for operand in operands:
        for axis, extent in enumerate(operand.shape, rank - len(operand.shape)):
            if shape[axis] == 1:
                shape[axis] = extent
            elif extent not in (1, shape[axis]):
                shapes = " and ".join(str(each.shape) for each in operands)
                raise FusecValueError(
                    f"shapes {shapes} do not broadcast: axis {axis - rank} is {shape[axis]} and {extent}"
                )
    value = recording().define(shape, lambda at: element(*(operand.broadcast_at(at, shape) for operand in operands)))
    return TracedArray.of(value)


def on_arrays(name: str, *values: Any, ufunc: np.ufunc | None = None) -> TracedArray:
    return _broadcast(*_plan(name, values, rules(), ufunc))


def on_numbers(name: str, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Calls `function` on numbers, of which some are traced.

    Floating-point arithmetic is left to the kernels, that of integers is put off, and all else pins its operands.
    """
    result = function(*(each.value if is_traced_scalar(each) else each for each in values))
    if integers.is_deferred(name, values, result):
        return integers.deferred(function, values, result)
    # The type of a power depends on the values, unless it is a float to a known whole exponent.
    is_unsteady = name == "power" and not (isinstance(values[0], float) and type(values[1]) is int)
    if name not in FORMULAS or is_unsteady or not isinstance(result, float | complex | np.inexact):
        pinned(values)
        return result
    operands, element = _plan(name, values, NUMPY_RULES, function if isinstance(function, np.ufunc) else None)
    expr = convert(element(*(operand.element for operand in operands)), scalar_dtype(result))
    if has_more_nodes(expr, _MAX_INLINE_NODES):
        expr = recording().define((), lambda at: expr).element
    positions = frozenset().union(*(each.positions for each in values if is_traced_scalar(each)))
    return TracedScalar(result, positions, _add_number_step(name, function, values, result), lambda: expr)


def _add_number_step(name: str, function: Callable[..., Any], values: Sequence[Any], result: Any) -> int:
    """Notes an operation on numbers, and gives the slot of its result. The slots of results are negative."""
    divides = name in ("divide", "floor_divide", "remainder") and is_traced_scalar(values[1])
    may_raise = (divides or (name == "power" and values[1] < 0)) and not isinstance(result, np.generic)
    operands = tuple((each.slot, None) if is_traced_scalar(each) else (None, each) for each in values)
    steps = recording().number_steps
    steps.append(NumberStep(-1 - len(steps), function, operands, may_raise))
    return steps[-1].slot


def where(condition: Any, x: Any, y: Any) -> TracedArray:
    branches = [number_or_array(x), number_or_array(y)]
    dtype = rules().common([type_of(each) for each in branches])

    def element(chosen: Expr, first: Expr, second: Expr) -> Expr:
        is_true = truth(widened(chosen, chosen.dtype))
        return select(is_true, widened(first, dtype), widened(second, dtype), dtype)

    return _broadcast([operand_of(condition), *(_in_dtype(each, dtype, rules()) for each in branches)], element)


def with_slopes(value: TracedArray, *slopes: tuple[TracedArray, Callable[[], Any]]) -> TracedArray:
    """The value, with only these derivatives. Each is by an array, and is computed only for gradients."""
    if not DIFFERENTIATING.get():
        return value
    result, dtype = detach(value), value.ir_dtype

    def element(*arguments: Expr) -> Expr:
        return cast(with_slope(*(widened(each, dtype) for each in arguments)), dtype)

    for x, slope in slopes:
        result = _broadcast([result.operand, x.operand, operand_of(slope())], element)
    return result


def promoted(*given: Any) -> list[TracedArray]:
    """Numbers and arrays, as arrays of their common dtype."""
    values = [number_or_array(each) for each in given]
    dtype = rules().common([type_of(each) for each in values])
    operands = [_in_dtype(value, dtype, rules()) for value in values]
    return [TracedArray.of(Operand(convert(each.element, dtype), each.shape)) for each in operands]


def relu(a: TracedArray) -> TracedArray:
    if (dtype := a.ir_dtype).kind == "c":
        raise FusecTypeError(f"relu is not defined for {dtype}")
    return _broadcast([a.operand], lambda x: cast(activations.relu(widened(x, dtype)), dtype))


def clip(a: Any, min: Any = None, max: Any = None) -> TracedArray:
    x, *bounds = promoted(array_of(a), *(bound for bound in (min, max) if bound is not None))
    low = None if min is None else bounds[0]
    high = None if max is None else bounds[-1]
    raised = x if low is None else on_arrays("maximum", x, low)
    clipped = raised if high is None else on_arrays("minimum", raised, high)
    return _routed_clip(x, detach(clipped), low, high) if bounds and DIFFERENTIATING.get() else clipped


def _routed_clip(x: Any, clipped: TracedArray, low: Any, high: Any) -> TracedArray:
    """The clipped values, each taken from the operand that gets the gradient. On a bound that is x."""
    if low is None:
        return where(x <= high, x, where(high < x, high, clipped))
    if high is None:
        return where(low <= x, x, where(x < low, low, clipped))
    bound = where((high < x) | (high < low), high, where((x < low) & (low < high), low, clipped))
    return where((low <= x) & (x <= high), x, where(clipped != clipped, clipped, bound))


def part(name: str, val: Any) -> TracedArray:
    """The real or the imaginary part, which NumPy gives as a view."""
    a = array_of(val)
    source = a.operand
    if source.dtype.kind == "c":
        return TracedArray.of(recording().define(a.shape, lambda at: apply(name, source.at(at))), a.buffer.storage)
    return a if name == "real" else TracedArray.of(Operand(recording().number(0, source.dtype), a.shape))


def join_parts(real: Any, imag: Any) -> TracedArray:
    parts = [operand_of(real), operand_of(imag)]
    dtype = promote(DType.FLOAT32, *(each.dtype for each in parts))
    return _broadcast(parts, lambda *values: apply("complex", *(convert(each, dtype) for each in values)))
