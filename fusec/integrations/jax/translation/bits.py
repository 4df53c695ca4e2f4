"""The primitives that divide integers, or that work on the bits of a number."""

from __future__ import annotations

from fusec.frontend.casting import limits
from fusec.frontend.tracing.operations import views
from fusec.frontend.tracing.operations.reinterpreting import bits_as, reinterpreted
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation.arrays import applied, chosen, following, mapped, tested
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule
from fusec.integrations.jax.translation.steps import Step
from fusec.ir.dtypes import BY_NAME, DType
from fusec.ir.formulas import Term

_FRACTION_BITS = {DType.FLOAT16: 10, DType.BFLOAT16: 7, DType.FLOAT32: 23, DType.FLOAT64: 52}


def quotient(x: Term, y: Term) -> Term:
    """It is rounded towards 0, and a division by 0 sets every bit."""
    if x.dtype.kind == "u":
        return y.equals(0).select(limits(x.dtype)[1], x.call("floor_divide", y))
    return y.equals(0).select(-1, (x - x.call("fmod", y)).call("floor_divide", y))


def remainder(x: Term, y: Term) -> Term:
    return y.equals(0).select(x, x.call("fmod", y))


def _signed(dtype: DType) -> DType:
    return BY_NAME[f"int{8 * dtype.itemsize}"]


def _seen_as(dtype: DType, a: TracedArray) -> TracedArray:
    return TracedArray.of(bits_as(dtype, a.operand))


def _shifted_right(dtype: DType, x: TracedArray, count: TracedArray) -> TracedArray:
    return mapped(lambda value, by: value.to(dtype).call("right_shift", by.to(dtype)), x, count)


def _population(x: TracedArray) -> TracedArray:
    """Adds neighbouring fields, whose width doubles each time."""
    dtype, width = x.ir_dtype.unsigned, 1
    total = _seen_as(dtype, x)
    while width < 8 * dtype.itemsize:
        mask = limits(dtype)[1] // ((1 << width) + 1)
        total = mapped(lambda v, m=mask, by=width: (v & m) + (v.call("right_shift", by) & m), total)
        width *= 2
    return _seen_as(x.ir_dtype, total)


def _leading_zeros(step: Step, x: TracedArray) -> TracedArray:
    """Once the highest bit has been copied to all lower ones, only the leading zeros are left."""
    smeared = _seen_as(x.ir_dtype.unsigned, x)
    for power in range((8 * x.ir_dtype.itemsize).bit_length() - 1):
        smeared = mapped(lambda v, by=1 << power: v | v.call("right_shift", by), smeared)
    return _seen_as(x.ir_dtype, _population(applied("invert", smeared)))


def _high_product(step: Step, x: TracedArray, y: TracedArray) -> TracedArray:
    if (size := x.ir_dtype.itemsize) == 8:
        raise refusal(step, "kernels have no integers of 128 bits")
    wide = DType.INT64 if x.ir_dtype.kind == "i" else DType.UINT64
    return mapped(lambda a, b: (a.to(wide) * b.to(wide)).call("right_shift", 8 * size), x, y)


def _ranked(a: TracedArray) -> TracedArray:
    """Integers in the total order of the floats, which tells zeros apart, and has NaNs at both ends."""
    if a.ir_dtype.kind != "f":
        return a
    return mapped(lambda v: (v < 0).select(v ^ limits(v.dtype)[1], v), _seen_as(_signed(a.ir_dtype), a))


def _in_total_order(name: str) -> Rule:
    def rule(step: Step, x: TracedArray, y: TracedArray) -> TracedArray:
        if x.ir_dtype.kind == "c":
            raise refusal(step, "its operands are complex")
        return tested(name, _ranked(x), _ranked(y))

    return rule


def _next_after(step: Step, x: TracedArray, y: TracedArray) -> TracedArray:
    """Halves are computed as float32, whose neighbours are nearer, so theirs are found by their bits."""
    if not x.ir_dtype.is_half:
        return applied("nextafter", x, y)

    def moved(start: Term, goal: Term, bits: Term) -> Term:
        least = (goal < 0).select(bits.constant(0x8001), 1)
        return start.equals(0).select(least, (start < goal).equals(start > 0).select(bits + 1, bits - 1))

    def settled(start: Term, goal: Term, neighbour: Term) -> Term:
        return ((start < goal) + (goal < start)).select(neighbour, start.equals(goal).select(goal, start + goal))

    return mapped(settled, x, y, _seen_as(x.ir_dtype, mapped(moved, x, y, _seen_as(DType.UINT16, x))))


def _reduce_precision(step: Step, x: TracedArray) -> TracedArray:
    """Rounds to even. What is then too large becomes infinite, and what would be subnormal becomes 0."""
    dtype, fraction = x.ir_dtype, _FRACTION_BITS[x.ir_dtype]
    sign, exponent = 1 << (8 * dtype.itemsize - 1), 8 * dtype.itemsize - 1 - fraction
    dropped, kept_exponent = fraction - step.params["mantissa_bits"], step.params["exponent_bits"]
    if dropped <= 0 and kept_exponent >= exponent:
        return x

    def rounded(bits: Term) -> Term:
        bits = bits + (bits.call("right_shift", dropped) & 1) + ((1 << dropped - 1) - 1)
        return bits & (2 * sign - (1 << dropped))

    def bounded(bits: Term) -> Term:
        bias, reach = (1 << exponent - 1) - 1, (1 << kept_exponent - 1) - 1
        field, zero = (bits & (sign - 1)).call("right_shift", fraction), bits & sign
        return (field > bias + reach).select(zero | (sign - (1 << fraction)), (field > bias - reach).select(bits, zero))

    bits = _seen_as(dtype.unsigned, x)
    bits = mapped(rounded, bits) if dropped > 0 else bits
    bits = mapped(bounded, bits) if kept_exponent < exponent else bits
    return following(chosen(tested("isnan", x), x, _seen_as(dtype, bits)), x)


def _bitcast(step: Step, x: TracedArray) -> TracedArray:
    """The narrower dtype has one more axis."""
    if x.ir_dtype.itemsize > step.dtype.itemsize:
        x = views.expand_dims(x, -1)
    return views.reshape(TracedArray.of(reinterpreted(step.dtype, x.operand)), step.shape)


RULES: dict[str, Rule] = {
    "shift_right_arithmetic": lambda step, x, count: _shifted_right(_signed(x.ir_dtype), x, count),
    "shift_right_logical": lambda step, x, count: _shifted_right(x.ir_dtype.unsigned, x, count),
    "population_count": lambda step, x: _population(x),
    "clz": _leading_zeros,
    "mulhi": _high_product,
    **{"eq_to": _in_total_order("equal"), "lt_to": _in_total_order("less"), "le_to": _in_total_order("less_equal")},
    "nextafter": _next_after,
    "reduce_precision": _reduce_precision,
    "bitcast_convert_type": _bitcast,
}
