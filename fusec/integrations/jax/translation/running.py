"""Runs steps on traced arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import jax

from fusec.errors import FusecError, FusecTypeError
from fusec.frontend.source import DIFFERENTIATING, derivatives
from fusec.frontend.tracing.context.locating import PLACE, located
from fusec.frontend.tracing.operations.creation import detach
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation.arrays import constant
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.steps import FLAT, Step, Steps, Value, type_of

Rule = Callable[..., Any]
"""Takes a step and its operands, and gives its result or a list of them."""

RULES: dict[str, Rule] = {}
"""By the names of their primitives. Some rules run steps themselves, so `source.py` collects them."""

_IS_LOCATED = "_is_located"


def run(steps: Steps, inputs: Sequence[TracedArray], rules: Mapping[str, Rule] = RULES) -> list[TracedArray]:
    arrays = dict(zip(steps.inputs, inputs, strict=True))
    differentiated = steps.differentiated() if DIFFERENTIATING.get() else set()
    builder = recording().builder

    def array_of(value: Value) -> TracedArray:
        if value not in arrays:
            if isinstance(value.constant, jax.core.Tracer):
                raise FusecTypeError("an inner function reads a value that JAX is tracing: pass that as an argument")
            arrays[value] = constant(value.constant, type_of(value.aval).dtype)
        return arrays[value]

    for step in steps.steps:
        outer, builder.locate = builder.locate, lambda stack=step.stack: stack  # type: ignore[misc]
        try:
            if not (rule := rules.get(step.name)):
                raise refusal(step)
            # The shift of a softmax, for one, must keep the plain form that the planner recognises.
            with derivatives(0) if step.name in FLAT or differentiated.isdisjoint(step.outputs) else nullcontext():
                result = rule(step, *map(array_of, step.inputs))
            if step.name in FLAT:
                result = detach(result)
        except FusecError as error:
            raise _at(step, error) from None
        builder.locate = outer
        arrays.update(zip(step.outputs, [result] if isinstance(result, TracedArray) else result, strict=True))
    return [*map(array_of, steps.outputs)]


def _at(step: Step, error: Exception) -> Exception:
    """The error with the user's line, unless it has that of an inner step."""
    if step.stack and not hasattr(error, _IS_LOCATED):
        setattr(error, PLACE, step.stack[0])
        setattr(error := located(error, None), _IS_LOCATED, True)
    return error
