"""Takes apart what a function has returned, and makes the finished trace of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import can_cast, convert
from fusec.frontend.operands import Operand
from fusec.frontend.source import ArrayType, Traced, Write
from fusec.frontend.tracing.arguments import ArgumentBuffer
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.divisions import term_of
from fusec.frontend.tracing.operations.creation import operand_of
from fusec.frontend.tracing.recording import Recording, recording
from fusec.frontend.tracing.stores import Stored, with_stores
from fusec.frontend.tracing.values import TracedArray, is_number, is_traced_scalar, pinned
from fusec.ir.graph import Tensor
from fusec.ir.graph.picks import Store
from fusec.support.structures import ARRAY, NUMBER, Plain, Structure, structure_of
from fusec.support.terms import Argument, Term

_PLAIN = NoneType, EllipsisType, int, float, complex, str, bytes, range, Enum, type, np.dtype
_PLAIN_IN_TORCH = "dtype", "device"


class Results(NamedTuple):
    operands: list[Operand]
    """The arrays, in order."""
    numbers: list[Any]
    """Python's numbers that depend on the arguments, and the arrays that are given back as they are, in order."""
    structure: Structure


def is_written_argument(value: Any) -> bool:
    """Whether the value is an array from outside, and not a view of one, and has been changed in place."""
    if not (isinstance(value, TracedArray) and isinstance(value.buffer, ArgumentBuffer) and value.buffer.regions):
        return False
    return value.eager_origin is not None and value.eager_origin.slot is not None


def results_of(
    returned: Any, real: Callable[[Any], Any] = lambda value: value, is_kept: Callable[[Any], bool] = lambda _: False
) -> Results:
    """`real` gives what a class, or anything else that is no container, is to be in the result.

    `is_kept` says which arrays are given back as they are. The others become fresh ones.
    """
    operands, numbers, scene = [], [], environment().scene

    def place_of(leaf: Any) -> Structure:
        if is_kept(leaf):
            numbers.append(leaf)
            return NUMBER
        if _is_array(leaf := real(leaf)):
            operands.append(operand_of(leaf))
            return ARRAY
        if is_traced_scalar(leaf) and term_of(leaf.slot, recording().number_steps) is not None:
            numbers.append(leaf)
            return NUMBER
        return Plain(_plain(leaf))

    def class_of(value: Any) -> type:
        return real(scene.class_of(value))

    try:
        structure = structure_of(returned, place_of, lambda key: _plain(real(key)), class_of)
    except RecursionError:
        raise FusecValueError("a fused function cannot return a container that holds itself") from None
    return Results(operands, numbers, structure)


def _is_array(value: Any) -> bool:
    """NumPy's scalars count, since they stand for its arrays of rank 0."""
    if is_number(value):
        return issubclass(value.__class__, np.generic)
    return isinstance(value, TracedArray) or (hasattr(type(value), "__array__") and not isinstance(value, str | bytes))


def _plain(value: Any) -> Any:
    """A result that is no array, or the key of a dict. All calls will share it."""
    kind = type(value := pinned(value))
    if kind is tuple:
        return tuple(map(_plain, value))
    if issubclass(kind, (*_PLAIN, np.generic)) or (kind.__module__ == "torch" and kind.__name__ in _PLAIN_IN_TORCH):
        return value
    raise FusecTypeError(
        f"a fused function cannot return a {value.__class__.__name__}: "
        "return arrays, numbers, strings and None, in tuples, lists, dicts or dataclasses"
    )


def check_outs(results: Sequence[Operand], outs: Sequence[ArrayType]) -> None:
    if len(outs) != len(results):
        raise FusecValueError(f"the function has {len(results)} result(s), but out has {len(outs)}")
    for number, (result, out) in enumerate(zip(results, outs)):
        if result.shape != out.shape:
            raise FusecValueError(f"result {number} has shape {result.shape}, but its out has shape {out.shape}")
        if not can_cast(result.dtype, out.dtype, "safe"):
            raise FusecTypeError(
                f"result {number} is {result.dtype}, which its {out.dtype} out cannot hold: use astype"
            )


def finished(
    record: Recording,
    results: Results,
    outs: Sequence[ArrayType] | None,
    writes: Sequence[Write],
    stored: Sequence[Stored],
) -> Traced:
    values = [*_as_outs(results.operands, outs), *[each.value for each in stored]]
    graph, stores = record.finish(_outputs(record, values)), tuple[Store, ...]()
    if stored:
        graph, stores = with_stores(graph, record, stored)
    return Traced(
        graph,
        feeds=tuple(record.feeds),
        pinned=tuple(sorted(record.pinned)),
        structure=results.structure,
        detached=frozenset(record.detached),
        checks=tuple(record.builder.checks),
        constants=record.constants,
        picked=record.picked,
        numbers=tuple([_term(each, record) for each in results.numbers]),
        stores=stores,
        writes=tuple(writes),
    )


def _term(result: Any, record: Recording) -> Term:
    return term_of(result.slot, record.number_steps) if is_traced_scalar(result) else Argument(result.buffer.position)


def _as_outs(results: Sequence[Operand], outs: Sequence[ArrayType] | None) -> Sequence[Operand]:
    if outs is None:
        return results
    check_outs(results, outs)
    return [Operand(convert(result.element, out.dtype), result.shape) for result, out in zip(results, outs)]


def _outputs(record: Recording, results: Sequence[Operand]) -> list[Tensor]:
    outputs: list[Tensor] = []
    for result in results:
        tensor = record.stored(result)
        is_fresh = tensor in record.builder.definitions and tensor not in outputs
        outputs.append(tensor if is_fresh else record.copied(result))
    return outputs
