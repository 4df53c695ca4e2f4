"""The primitives that choose among jaxprs or repeat one, and fusec's own."""

from __future__ import annotations

from collections.abc import Sequence

from fusec.frontend.tracing import inline
from fusec.frontend.tracing.operations import indexing
from fusec.frontend.tracing.operations.creation import detach, full
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation.arrays import chosen, constant, known_number, mapped, order, varies
from fusec.integrations.jax.translation.pointwise import select
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule, run
from fusec.integrations.jax.translation.shapes import unstacked
from fusec.integrations.jax.translation.steps import Step, Value, flattened, type_of
from fusec.ir.dtypes import DType

_MOST_TRIPS = 64
_OWN_PLATFORMS = frozenset({"cpu", "cuda", "gpu"})


def _cond(step: Step, index: TracedArray, *operands: TracedArray) -> Sequence[TracedArray]:
    """Computes every branch, and selects among their results."""
    branches = step.params["branches"]
    if (known := known_number(index)) is not None:
        return run(flattened(branches[known], step), operands)
    checks, results = len(recording().builder.checks), []
    for number, branch in enumerate(branches):
        is_taken = mapped(lambda at, own=number: at.equals(own), index, dtype=DType.BOOL)
        # A branch that is not taken gets the cotangent 0, of which an infinite slope would make NaN.
        gated = [chosen(is_taken, x, detach(x)) if order() and varies(x) else x for x in operands]
        results.append(run(flattened(branch, step), gated))
    if len(recording().builder.checks) > checks:
        raise refusal(step, "a branch checks its subscripts, which it would also do where it is not taken")
    return [select(index, *cases) for cases in zip(*results)]


def _platform_index(step: Step) -> TracedArray:
    """One Graph serves every device, so only the branch for all other platforms can be taken."""
    platforms = list(step.params["platforms"])
    if None not in platforms or any(_OWN_PLATFORMS.intersection(each or ()) for each in platforms):
        raise refusal(step, "its function depends on the platform")
    return constant(platforms.index(None), step.dtype)


def _alike(outer: Sequence[Value], inner: Sequence[Value]) -> int:
    return sum(x.aval.shape == y.aval.shape for x, y in zip(outer, inner, strict=True))


def _scan(step: Step, *operands: TracedArray) -> Sequence[TracedArray]:
    """Writes out each trip."""
    length, body = step.params["length"], flattened(step.params["jaxpr"], step)
    if length > _MOST_TRIPS:
        reason = f"it has {length} trips, and at most {_MOST_TRIPS} are written out"
        raise refusal(step, reason, "call it outside the fused function, and fuse its body")
    # The parameters that count these differ between versions of JAX, but only what is scanned gains an axis.
    carried = _alike(step.outputs, body.outputs)
    fixed = _alike(step.inputs, body.inputs) - carried
    carry = operands[fixed : fixed + carried]
    rows, results = [unstacked(each, 0) for each in operands[fixed + carried :]], {}
    for trip in range(length)[:: -1 if step.params["reverse"] else 1]:
        outputs = run(body, [*operands[:fixed], *carry, *[each[trip] for each in rows]])
        carry, results[trip] = tuple(outputs[:carried]), outputs[carried:]
    if not length:
        return [*carry, *[full(shape, 0, dtype) for dtype, shape in (type_of(x.aval) for x in step.outputs[carried:])]]
    return [*carry, *map(indexing.stack, zip(*[results[trip] for trip in range(length)]))]


RULES: dict[str, Rule] = {
    **{"cond": _cond, "platform_index": _platform_index, "scan": _scan},
    "fusec_call": lambda step, *operands: inline(step.params["chain"].source, operands, {}),
}
