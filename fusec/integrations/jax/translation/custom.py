"""Functions that have a rule of their own for their derivatives.

JAX is asked for the jaxpr of the rule, which gives tangents that are linear in those that it takes. A Graph has no
tangents, so the rule is run on zeros that have the derivatives of the operands. Its results then have the derivatives
that the rule defines. That would count the change of the rule's own coefficients twice in a second derivative, so for
higher orders the coefficients are worked out as slopes, which takes an elementwise rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.operations.creation import detach, full
from fusec.frontend.tracing.operations.elementwise import with_slopes
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation.arrays import derivatives, following, order, varies
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule, run
from fusec.integrations.jax.translation.steps import Step, Steps, flattened

_ELEMENTWISE = frozenset(
    {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type", "broadcast_in_dim", "copy"}
) | {"pvary", "stage"}
_LINEAR = _ELEMENTWISE | {
    *("real", "imag", "complex", "conj", "reduce_sum", "cumsum", "dot_general", "conv_general_dilated"),
    *("reshape", "transpose", "squeeze", "rev", "slice", "pad", "concatenate", "split", "stack", "unstack", "tile"),
    *("gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice", "reduce_window_sum"),
}
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")


def _values(step: Step, operands: Sequence[TracedArray]) -> list[TracedArray]:
    with derivatives(0):
        return [*map(detach, run(flattened(step.params["call_jaxpr"], step), operands))]


def _name(step: Step) -> str:
    return getattr(step.params["call_jaxpr"], "jaxpr", step.params["call_jaxpr"]).debug_info.func_name


def _refusal(step: Step, reason: str, advice: str = "call it outside the fused function") -> FusecTypeError:
    return refusal(step._replace(caller=_name(step)), reason, advice)


def _custom_vjp(step: Step, *operands: TracedArray) -> list[TracedArray]:
    if order() and any(map(varies, operands)):
        reason = "it is differentiated, and a kernel cannot follow a rule for the backward pass"
        raise _refusal(step, reason, "call it outside the fused function, or give it a custom_jvp")
    return _values(step, operands)


def _custom_jvp(step: Step, *operands: TracedArray) -> list[TracedArray]:
    if not (moved := [place for place, each in enumerate(operands) if order() and varies(each)]):
        return _values(step, operands)
    rule, count = _rule(step, moved), len(step.outputs)
    primal, tangent = rule.giving(rule.outputs[:count]), rule.giving(rule.outputs[count:])
    tangents = rule.inputs[len(operands) :]
    if not all(_is_linear(*each) for each in tangent.reading(tangents)) or primal.reading(tangents):
        raise _refusal(step, "it is differentiated, and its rule is not seen to be linear in the tangents")
    if order() > 1 and not _calls_itself(step, primal):
        # JAX's next derivative of the result would follow the rule's own steps, and not the rule.
        reason = "it is differentiated twice, and its rule computes the result in another way"
        raise _refusal(step, reason, "let the rule call the function itself")
    zeros = [full(operands[place].shape, 0, operands[place].ir_dtype) for place in moved]
    fixed = [*map(detach, operands)]
    with derivatives(0):
        values = run(primal, [*fixed, *zeros])
    if order() > 1 and not tangent.differentiated().isdisjoint(rule.inputs[: len(operands)]):
        return _with_slopes(step, values, operands, moved)
    seeds = [following(zero, operands[place]) for zero, place in zip(zeros, moved)]
    with derivatives(0):
        models = iter(run(tangent, [*fixed, *seeds]))
    return [following(x, next(models)) if result.is_inexact else x for x, result in zip(values, step.outputs)]


def _with_slopes(
    step: Step, values: Sequence[TracedArray], operands: Sequence[TracedArray], moved: Sequence[int]
) -> list[TracedArray]:
    """The slope by an operand is the tangent for ones, where the other operands have none."""
    slopes = []
    for place in moved:
        rule, x = _rule(step, [place]), operands[place]
        tangent = rule.giving(rule.outputs[len(values) :])
        is_mixed = {each.ir_dtype.kind for each in (x, *values)} >= {"f", "c"}
        if is_mixed or not all(_is_elementwise(each) for each, _ in tangent.reading(rule.inputs[-1:])):
            raise _refusal(step, "it is differentiated twice, and its rule is not elementwise")
        reached = {rule.inputs[-1], *(y for each, _ in tangent.reading(rule.inputs[-1:]) for y in each.outputs)}
        with derivatives(order() - 1):
            found = run(tangent, [*operands, full(x.shape, 1, x.ir_dtype)])
        slopes.append([(x, lambda s=s: s) if y in reached else None for s, y in zip(found, tangent.outputs)])
    by_result = (filter(None, each) for each in zip(*slopes))
    return [with_slopes(x, *next(by_result)) if result.is_inexact else x for x, result in zip(values, step.outputs)]


def _rule(step: Step, moved: Sequence[int]) -> Steps:
    """Takes the operands and the tangents of some, and gives the results and the tangents of the inexact ones."""
    function = jaxpr_as_fun(_alone(step.equation))

    def with_tangents(operands: Sequence[Any], tangents: list[Any]) -> list[Any]:
        def of_moved(*new: Any) -> Any:
            given = dict(zip(moved, new))
            return function(*[given.get(place, each) for place, each in enumerate(operands)])

        results, changes = jax.jvp(of_moved, [operands[place] for place in moved], tangents)
        return [*results, *[each for each, result in zip(changes, step.outputs) if result.is_inexact]]

    avals = [each.aval for each in step.inputs]
    # The setting may have changed since the function was traced.
    is_wide = any(jax.dtypes.canonicalize_dtype(x.aval.dtype) != x.aval.dtype for x in (*step.inputs, *step.outputs))
    with jax.enable_x64(is_wide or jax.config.jax_enable_x64), step.equation.ctx.manager:
        return flattened(jax.make_jaxpr(with_tangents)(avals, [avals[place] for place in moved]), step)


def _alone(equation: JaxprEqn) -> ClosedJaxpr:
    """A jaxpr of one equation, with a variable of its own for each operand and each result."""
    inputs, outputs = ([Var(each.aval) for each in atoms] for atoms in (equation.invars, equation.outvars))
    called = equation.params["call_jaxpr"]
    described = getattr(called, "jaxpr", called).debug_info.with_unknown_names()
    own = equation.replace(invars=inputs, outvars=outputs)
    return ClosedJaxpr(Jaxpr([], inputs, outputs, [own], equation.effects, described), [])


def _is_linear(step: Step, are_tangents: Sequence[bool]) -> bool:
    if step.name not in _LINEAR or not all(each.is_inexact for each in step.outputs):
        return False
    return not (all(are_tangents) if step.name in _PRODUCTS else step.name == "div" and are_tangents[1])


def _is_elementwise(step: Step) -> bool:
    if step.name == "broadcast_in_dim":
        places, rank = [*step.params["broadcast_dimensions"]], len(step.shape)
        return places == [*range(rank - len(places), rank)]
    is_cut = step.name == "convert_element_type" and step.inputs[0].aval.dtype.kind == "c" != step.dtype.kind
    return step.name in _ELEMENTWISE and not is_cut


def _calls_itself(step: Step, primal: Steps) -> bool:
    """Whether the rule takes its inexact results from a call of the function."""
    own = {y for each in primal.steps if each.name == step.name and _name(each) == _name(step) for y in each.outputs}
    return all(each in own for each in primal.outputs if each.is_inexact)


RULES: dict[str, Rule] = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
