"""The primitives that reduce along axes: products, sums, extremes and their running forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from jax import lax

from fusec.frontend.casting import as_dtype
from fusec.frontend.einsum.source import EinsumSource
from fusec.frontend.einsum.subscripts import Subscripts
from fusec.frontend.tracing.operations import contractions, indexing, reductions, scans, views
from fusec.frontend.tracing.operations.indexing import sliced
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation import bits, pointwise
from fusec.integrations.jax.translation.arrays import applied, constant, converted, inserted_axes, mapped, order
from fusec.integrations.jax.translation.pointwise import extreme
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule, run
from fusec.integrations.jax.translation.shapes import spread
from fusec.integrations.jax.translation.steps import Step, flattened
from fusec.ir.dtypes import DType, promote

Join = Callable[..., Sequence[TracedArray]]
"""Takes the earlier terms of some arrays and then their later ones, and gives one result for each array."""

REDUCERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def product(a: TracedArray, b: TracedArray, labels: Sequence[Sequence[int]], dtype: DType) -> TracedArray:
    """The labels are those of both operands and of the result. An operand is not rounded to a narrower result."""
    floats = [each.ir_dtype for each in (a, b) if each.ir_dtype.kind in "fc"]
    dropped = [inserted_axes(each) for each in (a, b)]
    left, right = (tuple([x for axis, x in enumerate(own) if axis not in no]) for own, no in zip(labels, dropped))
    output = tuple([label for label in labels[2] if label in left + right])
    source = EinsumSource(Subscripts((left, right), output), promote(dtype, *floats), "unsafe")
    result = converted(contractions.contract(source, [*map(views.squeeze, (a, b), dropped)]), dtype)
    return views.rearranged(result, [output.index(label) if label in output else None for label in labels[2]])


def labels_of(step: Step) -> list[list[int]]:
    """Those of a `dot_general`, which count from 0 without a gap."""
    (summed, their_summed), (batch, their_batch) = step.params["dimension_numbers"]
    paired, (rank, their_rank) = dict(zip([*their_summed, *their_batch], [*summed, *batch])), _ranks(step)
    others = iter(range(rank, rank + their_rank))
    left, right = [*range(rank)], [int(paired[axis]) if axis in paired else next(others) for axis in range(their_rank)]
    return [left, right, [*map(int, batch), *[label for label in left + right if label not in paired.values()]]]


def _ranks(step: Step) -> list[int]:
    return [len(each.aval.shape) for each in step.inputs]


def _dot_general(step: Step, a: TracedArray, b: TracedArray) -> TracedArray:
    return product(_as_multiplied(step, "lhs", a), _as_multiplied(step, "rhs", b), labels_of(step), step.dtype)


def _as_multiplied(step: Step, side: str, a: TracedArray) -> TracedArray:
    """An algorithm may round its operands. A mere precision only allows a device to be less exact."""
    if isinstance(algorithm := step.params["precision"], lax.DotAlgorithm):
        return converted(a, as_dtype(getattr(algorithm, f"{side}_precision_type")))
    dtypes = [*map(as_dtype, getattr(algorithm, f"supported_{side}_types", None) or ())]
    return converted(a, dtypes[0]) if dtypes and a.ir_dtype not in dtypes else a


def reduced(reducer: str, a: TracedArray, along: Sequence[int]) -> TracedArray:
    own = [axis for axis in range(a.ndim) if axis not in inserted_axes(a)]
    summed, kept = [own.index(axis) for axis in along if axis in own], [axis for axis in own if axis not in along]
    total = views.rearranged(a, own)
    if summed:
        total = converted(reductions.reduced(reducer, total, summed, a.ir_dtype, keepdims=False), a.ir_dtype)
    return views.rearranged(total, [kept.index(x) if x in kept else None for x in range(a.ndim) if x not in along])


def _reduce(reducer: str, step: Step, a: TracedArray) -> TracedArray:
    if a.ir_dtype.kind == "c" and reducer in ("maximum", "minimum"):
        if order():
            raise refusal(step, "its operand is complex and is differentiated")
        start = constant(-math.inf if reducer == "maximum" else math.inf, a.ir_dtype)
        return in_pairs(lambda x, y: [extreme(reducer, x, y)], [a], [start], step.params["axes"])[0]
    return reduced(reducer, a, step.params["axes"])


def _reduce_bits(name: str, step: Step, a: TracedArray) -> TracedArray:
    along = step.params["axes"]
    if a.ir_dtype is not DType.BOOL:
        start = constant(-1 if name == "and" else 0, a.ir_dtype)
        return in_pairs(lambda x, y: [applied(f"bitwise_{name}", x, y)], [a], [start], along)[0]
    if name == "xor":
        return mapped(lambda count: count & 1, reduced("add", converted(a, DType.INT32), along), dtype=DType.BOOL)
    return reduced("multiply" if name == "and" else "add", a, along)


def in_pairs(
    join: Join, arrays: Sequence[TracedArray], starts: Sequence[TracedArray], along: Sequence[int]
) -> Sequence[TracedArray]:
    """A reduction by any associative function. Each round joins the first half of the terms with the second."""
    kept = [axis for axis in range(arrays[0].ndim) if axis not in along]
    shape, count = [arrays[0].shape[axis] for axis in kept], math.prod(arrays[0].shape[axis] for axis in along)
    terms = [views.reshape(views.transpose(each, [*along, *kept]), [count, *shape]) for each in arrays]
    totals: Sequence[TracedArray] = [spread(each, [1, *shape], ()) for each in starts]
    while count:
        if count % 2:
            totals = join(*totals, *[sliced(each, 0, count - 1, count) for each in terms])
        if count := count // 2:
            halves = [sliced(each, 0, start, start + count) for start in (0, count) for each in terms]
            terms = [views.broadcast_to(each, [count, *shape]) for each in join(*halves)]
    return [views.squeeze(views.broadcast_to(each, [1, *shape]), 0) for each in totals]


def by_function(
    step: Step, arrays: Sequence[TracedArray], starts: Sequence[TracedArray], along: Sequence[int]
) -> Sequence[TracedArray]:
    """The step's function takes numbers. The elementwise rules broadcast, so it can be run on whole arrays."""
    steps = flattened(step.params["jaxpr"], step)
    if others := {each.name for each in steps.steps} - {*pointwise.RULES, *bits.RULES} - {"stage"}:
        raise refusal(step, f"its function has the step {min(others)}, and not only elementwise ones")
    if any(each.name == "bitcast_convert_type" or each.shape for each in steps.steps):
        raise refusal(step, "its function does not only compute with numbers")
    return in_pairs(lambda *terms: run(steps, terms), arrays, starts, along)


def _reduce_by_function(step: Step, *operands: TracedArray) -> Sequence[TracedArray]:
    count = len(operands) // 2
    return by_function(step, operands[:count], operands[count:], step.params["dimensions"])


def _place_of_extreme(reducer: str, step: Step, a: TracedArray) -> TracedArray:
    if a.ir_dtype.kind == "c":
        raise refusal(step, "its operand is complex")
    return converted(scans.first_extreme(reducer, a, *step.params["axes"]), step.dtype)


def _running_extreme(reducer: str, a: TracedArray, axis: int) -> TracedArray:
    """Joins neighbours, and scans those. JAX shares a derivative among ties by the shape of this very tree."""
    if (length := a.shape[axis]) < 2:
        return a
    pairs = extreme(reducer, sliced(a, axis, 0, length - 1, 2), sliced(a, axis, 1, length, 2))
    odd = _running_extreme(reducer, pairs, axis)
    even = extreme(reducer, sliced(odd, axis, 0, (length - 1) // 2), sliced(a, axis, 2, length, 2))
    result = TracedArray.of(a.operand)
    indexing.write(sliced(result, axis, 1, length, 2), odd)
    indexing.write(sliced(result, axis, 2, length, 2), even)
    return result


def _cumulative(reducer: str, step: Step, a: TracedArray) -> TracedArray:
    axis = step.params["axis"]
    flipped = [axis] if step.params["reverse"] else []
    if a.ir_dtype.kind != "f" and reducer == "logaddexp":
        raise refusal(step, f"its operand is {a.ir_dtype}")
    is_by_pairs = reducer in ("maximum", "minimum") and (order() or a.ir_dtype.kind == "c")
    return views.flip((_running_extreme if is_by_pairs else scans.scan)(reducer, views.flip(a, flipped), axis), flipped)


RULES: dict[str, Rule] = {
    **{f"reduce_{name}": partial(_reduce, reducer) for name, reducer in REDUCERS.items()},
    **{f"reduce_{name}": partial(_reduce_bits, name) for name in ("and", "or", "xor")},
    **{f"cum{name}": partial(_cumulative, reducer) for name, reducer in REDUCERS.items()},
    **{f"arg{name}": partial(_place_of_extreme, REDUCERS[name]) for name in ("max", "min")},
    **{"cumlogsumexp": partial(_cumulative, "logaddexp"), "reduce": _reduce_by_function, "dot_general": _dot_general},
}
