"""Functions that have a rule of their own for their derivatives.

JAX is asked for the jaxpr of the rule, whose tangents are linear in those that it takes. A Graph has no tangents, so
the linear steps are run on zeros that have the derivatives of the operands. Their results then have the derivatives
that the rule defines.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun
from jax.sharding import AxisType

from fusec.errors import FusecTypeError
from fusec.frontend.source import derivatives
from fusec.frontend.tracing.operations.creation import detach, full
from fusec.frontend.tracing.operations.elementwise import with_slopes
from fusec.frontend.tracing.values import TracedArray
from fusec.integrations.jax.translation import folds, running
from fusec.integrations.jax.translation.arrays import applied, converted, following, one_fewer, order, varies
from fusec.integrations.jax.translation.refusals import refusal
from fusec.integrations.jax.translation.running import Rule, run
from fusec.integrations.jax.translation.shapes import spread
from fusec.integrations.jax.translation.steps import JAX_FOLDER, Step, Steps, flattened, opened

_LINEAR = {
    *("add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type", "copy", "pvary", "stage"),
    *("real", "imag", "complex", "conj", "reduce_sum", "cumsum", "dot_general", "conv_general_dilated"),
    *("broadcast_in_dim", "reshape", "transpose", "squeeze", "rev", "slice", "pad", "concatenate", "split"),
    *("stack", "unstack", "tile", "gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice"),
    *("reduce_window_sum", "sharding_constraint", "reshard", "name"),
}
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")


def _values(step: Step, operands: Sequence[TracedArray]) -> list[TracedArray]:
    with derivatives(0):
        return [*map(detach, run(flattened(step.params["call_jaxpr"], step), operands))]


def _described(step: Step) -> Any:
    """What JAX knows of the function."""
    return opened(step.params["call_jaxpr"]).debug_info


def _refusal(step: Step, reason: str, advice: str = "call it outside the fused function") -> FusecTypeError:
    return refusal(step._replace(caller=_described(step).func_name), reason, advice)


def _custom_vjp(step: Step, *operands: TracedArray) -> list[TracedArray]:
    if order() and any(map(varies, operands)):
        reason = "it is differentiated, and a kernel cannot follow a rule for the backward pass"
        raise _refusal(step, reason, "call it outside the fused function, or give it a custom_jvp")
    return _values(step, operands)


def _high_level(step: Step, *operands: TracedArray) -> list[TracedArray]:
    """A primitive that JAX expands only when it lowers. The expansion need not have the primitive's derivatives."""
    if order() and any(map(varies, operands)) and any(each.is_inexact for each in step.outputs):
        raise refusal(step, "it is differentiated, and its rule for that has no jaxpr")
    expand = partial(step.equation.primitive.to_lojax, **step.params)
    types = [
        jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype, weak_type=each.aval.weak_type) for each in step.inputs
    ]
    with derivatives(0):
        return [*map(detach, run(flattened(jax.make_jaxpr(expand)(*types), step), operands))]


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
    with derivatives(0):
        values = run(primal, [*operands, *zeros])
    seeds = [following(zero, operands[place]) for zero, place in zip(zeros, moved)]
    models = iter(_linear_part(tangent, operands, seeds))
    return [following(x, next(models)) if result.is_inexact else x for x, result in zip(values, step.outputs)]


def _linear_part(rule: Steps, operands: Sequence[TracedArray], seeds: Sequence[TracedArray]) -> list[TracedArray]:
    """Runs a rule so that a first derivative passes only through its tangents, and later ones also through the rest."""
    tangents = rule.inputs[len(operands) :]
    linear = [step for step, _ in rule.reading(tangents)]
    changing = {*tangents, *(value for step in linear for value in step.outputs)}
    read = [*(value for step in linear for value in step.inputs), *rule.outputs]
    others = [value for value in dict.fromkeys(read) if value not in changing]
    with one_fewer():
        coefficients = dict(zip(others, run(rule.giving(others), [*operands, *seeds])))

    def scaled(step: Step, *arrays: TracedArray) -> TracedArray:
        side = int(step.inputs[0] in changing)
        if order() == 1 or not varies(coefficient := coefficients[step.inputs[side]]):
            return running.RULES[step.name](step, *arrays)
        return _with_slope(step, arrays[1 - side], coefficient, side)

    fixed = [detach(array) if value.is_inexact else array for value, array in coefficients.items()]
    rules = {**running.RULES, **dict.fromkeys((*_PRODUCTS, "div"), scaled)}
    return run(Steps([*tangents, *others], linear, rule.outputs), [*seeds, *fixed], rules)


def _with_slope(step: Step, tangent: TracedArray, coefficient: TracedArray, side: int) -> TracedArray:
    """A product whose coefficient is a slope, which only the derivatives after the first pass through."""
    if step.name == "conv_general_dilated":
        raise refusal(step, "it is in a custom rule that is differentiated twice")
    tangent, coefficient = converted(tangent, step.dtype), converted(coefficient, step.dtype)
    if step.name != "dot_general":
        slope = applied("reciprocal", coefficient) if step.name == "div" else coefficient
        return with_slopes(full(step.shape, 0, step.dtype), (tangent, lambda: slope))
    labels = folds.labels_of(step)
    extents = dict(zip([*labels[1 - side], *labels[side]], [*tangent.shape, *coefficient.shape]))
    places = [*dict.fromkeys([*labels[2], *extents])]
    shape = [extents[label] for label in places]
    x, slope = (
        spread(a, shape, [*map(places.index, labels[at])]) for a, at in ((tangent, 1 - side), (coefficient, side))
    )
    terms = with_slopes(full(shape, 0, step.dtype), (x, lambda: slope))
    return folds.reduced("add", terms, range(len(labels[2]), len(shape)))


def _rule(step: Step, moved: Sequence[int]) -> Steps:
    """Takes the operands and the tangents of some, and gives the results and the tangents of the inexact ones."""
    function = jaxpr_as_fun(_alone(step))

    def with_tangents(operands: Sequence[Any], tangents: list[Any]) -> list[Any]:
        def of_moved(*new: Any) -> Any:
            given = dict(zip(moved, new))
            return function(*[given.get(place, each) for place, each in enumerate(operands)])

        results, changes = jax.jvp(of_moved, [operands[place] for place in moved], tangents)
        return [*results, *[each for each, result in zip(changes, step.outputs) if result.is_inexact]]

    avals = [each.aval for each in step.inputs]
    # The setting may have changed since the function was traced.
    is_wide = any(jax.dtypes.canonicalize_dtype(x.aval.dtype) != x.aval.dtype for x in (*step.inputs, *step.outputs))
    with jax.enable_x64(True) if is_wide else nullcontext():
        return flattened(_jaxpr_beside(step, with_tangents, avals, [avals[place] for place in moved]), step)


def _jaxpr_beside(step: Step, function: Callable[..., Any], *avals: Any) -> ClosedJaxpr:
    """Traces a function under the step's mesh. The type of a shard makes sense only inside a `shard_map`."""
    mesh, found = step.outputs[0].aval.sharding.mesh, []

    def trace() -> None:
        with step.equation.ctx.manager:
            found.append(jax.make_jaxpr(function)(*avals))

    if not mesh.manual_axes or jax.sharding.get_abstract_mesh().manual_axes:
        trace()
    else:
        with jax.sharding.use_abstract_mesh(whole := mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))):
            jax.make_jaxpr(
                jax.shard_map(trace, mesh=whole, in_specs=(), out_specs=None, axis_names={*mesh.manual_axes})
            )()
    return found[0]


def _alone(step: Step) -> ClosedJaxpr:
    """A jaxpr of one equation, with a variable of its own for each operand and each result."""
    equation = step.equation
    inputs, outputs = ([Var(each.aval) for each in atoms] for atoms in (equation.invars, equation.outvars))
    own = equation.replace(invars=[*inputs], outvars=outputs)
    return ClosedJaxpr(Jaxpr([], inputs, outputs, [own], equation.effects, _described(step).with_unknown_names()), [])


def _is_linear(step: Step, are_tangents: Sequence[bool]) -> bool:
    if step.name not in _LINEAR or not all(each.is_inexact for each in step.outputs):
        return False
    return not (all(are_tangents) if step.name in _PRODUCTS else step.name == "div" and are_tangents[1])


def _calls_itself(step: Step, primal: Steps) -> bool:
    """Whether the rule takes its inexact results from a call of the function, or is JAX's own and so agrees with it."""
    if (_described(step).func_filename or "").startswith(JAX_FOLDER):
        return True
    calls = [x for x in primal.steps if x.name == step.name and _described(x).func_name == _described(step).func_name]
    own = {value for each in calls for value in each.outputs}
    return all(each in own for each in primal.outputs if each.is_inexact)


RULES: dict[str, Rule] = {
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
    "call_hi_primitive": _high_level,
}
