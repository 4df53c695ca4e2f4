"""A jaxpr as one list of steps, in which its plain calls are written out."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

from fusec import errors
from fusec.frontend.casting import as_dtype
from fusec.frontend.source import ArrayType
from fusec.ir.dtypes import DType
from fusec.ir.graph.provenance import Stack

CALLS = frozenset({"jit", "pjit", "remat2", "composite", "call", "closed_call", "eval_jaxpr"})
"""The primitives that only call a jaxpr."""

FLAT = frozenset({"stop_gradient", "sign", "floor", "ceil", "round", "bitcast_convert_type"})
"""The primitives through which JAX passes no derivative, though they may give floating-point numbers."""

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = JAX_FOLDER, os.path.dirname(errors.__file__) + os.sep


@dataclass(frozen=True, eq=False)
class Value:
    """A variable, of which each call of a jaxpr has its own, or a constant."""

    aval: Any
    constant: Any = None

    @property
    def is_inexact(self) -> bool:
        return hasattr(self.aval, "dtype") and jax.dtypes.issubdtype(self.aval.dtype, jax.numpy.inexact)


def type_of(aval: Any) -> ArrayType:
    if not hasattr(aval, "dtype"):
        raise errors.FusecTypeError(f"a value of the type {aval} cannot be traced: only arrays can")
    return ArrayType(as_dtype(aval.dtype), tuple(aval.shape))


class Step(NamedTuple):
    equation: JaxprEqn
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    stack: Stack
    """The user's calls that led to it."""
    caller: str
    """The outermost of JAX's own functions that it is a part of, if that is known."""

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params

    @property
    def dtype(self) -> DType:
        """That of the first result."""
        return type_of(self.outputs[0].aval).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first result."""
        return tuple(self.outputs[0].aval.shape)


class Steps(NamedTuple):
    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]

    def giving(self, outputs: Sequence[Value]) -> Steps:
        """Only the steps that these results need, and those that have an effect."""
        needed, kept = set(outputs), []
        for step in reversed(self.steps):
            if step.equation.effects or not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                kept.append(step)
        return Steps(self.inputs, kept[::-1], outputs)

    def differentiated(self) -> set[Value]:
        """The values by which a result may have a derivative."""
        found = {each for each in self.outputs if each.is_inexact}
        for step in reversed(self.steps):
            if step.name not in FLAT and not found.isdisjoint(step.outputs):
                found.update(each for each in step.inputs if each.is_inexact)
        return found

    def reading(self, values: Iterable[Value]) -> list[tuple[Step, list[bool]]]:
        """The steps that depend on these values, each with the flags of its operands that do."""
        reached, found = set(values), []
        for step in self.steps:
            if any(flags := [each in reached for each in step.inputs]):
                reached.update(step.outputs)
                found.append((step, flags))
        return found


def flattened(jaxpr: Any, within: Step | None = None) -> Steps:
    """The jaxpr may be a parameter of the step `within`. If it is not, its constants are its first inputs."""
    own = opened(jaxpr)
    inputs = [Value(each.aval) for each in (own.invars if within else [*own.constvars, *own.invars])]
    steps: list[Step] = []
    outputs = _write_out(jaxpr, inputs, steps, *((within.stack, within.caller) if within else ((), "")))
    return Steps(inputs, steps, outputs).giving(outputs)


def opened(jaxpr: Any) -> Any:
    """Some versions of JAX keep a jaxpr's constants in an object around it, and others in the jaxpr itself."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def _write_out(jaxpr: Any, inputs: Sequence[Value], steps: list[Step], outer: Stack, caller: str) -> list[Value]:
    """The inputs may begin with the constants."""
    variables = [*opened(jaxpr).constvars, *opened(jaxpr).invars]
    known = [Value(each.aval, jaxpr.consts[at]) for at, each in enumerate(variables[: len(variables) - len(inputs)])]
    values = dict(zip(variables, [*known, *inputs], strict=True))

    def value_of(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in opened(jaxpr).eqns:
        operands, own = [*map(value_of, equation.invars)], _users_calls(equation)
        stack, inside = (*own, *outer), "" if own else caller
        called = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
        if equation.primitive.name in CALLS and called is not None:
            name = inside or equation.params.get("name", "")
            results = _write_out(called, operands, steps, stack, name)
        else:
            results = [Value(each.aval) for each in equation.outvars]
            steps.append(Step(equation, operands, results, stack, inside))
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(value_of, opened(jaxpr).outvars)]


def _users_calls(equation: JaxprEqn) -> Stack:
    """JAX may keep no frames, and does not promise a way to read them."""
    frames = getattr(equation.source_info.traceback, "raw_frames", lambda: ((), ()))()
    return tuple([(code, at) for code, at in zip(*frames) if not code.co_filename.startswith(_LIBRARIES)])
