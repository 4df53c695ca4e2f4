"""Calls of fusec's own functions from inside a traced one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusec.errors import FusecTypeError
from fusec.frontend.casting import convert, is_scalar
from fusec.frontend.einsum.source import EinsumSource, check_keywords
from fusec.frontend.operands import Operand
from fusec.frontend.source import ArrayType, Source, Traced
from fusec.frontend.tracing.context.locating import at_users_line
from fusec.frontend.tracing.operations.contractions import contract
from fusec.frontend.tracing.operations.creation import array_of, fresh, operand_of
from fusec.frontend.tracing.operations.indexing import write
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.results import check_outs, is_written_argument, results_of
from fusec.frontend.tracing.values import TracedArray, arrays_in, is_number, is_traced_scalar, pinned
from fusec.ir.expr import Expr, Var, transform
from fusec.ir.graph import Affine, Gather, Read, Tensor, substitute
from fusec.ir.graph.builder import Check


def inline(source: Source, args: tuple[Any, ...], kwargs: Mapping[str, Any], out: Any = None) -> Any:
    """Records the call `Function(source)(*args, **kwargs, out=out)`, and returns what it would."""
    outs = _outs(out)
    if isinstance(source, EinsumSource):
        check_keywords(kwargs)
        return contract(source, args, outs[0] if outs else None, **kwargs)
    if function := getattr(source, "function", None):
        return call_into(out, function, args, kwargs)

    arguments = [each if is_number(each) else array_of(each) for each in source.arguments(args, kwargs)]
    traced = source.trace([*map(_description, arguments)], [*map(_description, outs)] if outs else None)
    pinned([arguments[position] for position in traced.pinned])
    supplied = [[*arguments, *(outs or ())][position] for position in traced.feeds]
    results = [*map(fresh, _splice(traced, supplied))]
    return traced.structure.around(results) if out is None else _written(out, results)


def call_nested(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """As in any call, the results are fresh, but for the arguments that the function has changed."""
    before = {id(each): each.buffer.storage.writes for each in arrays_in([*args, *kwargs.values()])}

    def is_kept(value: Any) -> bool:
        return before[id(value)] != value.buffer.storage.writes if id(value) in before else is_written_argument(value)

    results, numbers, structure = results_of(function(*args, **kwargs), is_kept=is_kept)
    return structure.around(map(fresh, results), numbers)


def call_into(out: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    returned = call_nested(function, *args, **kwargs)
    return returned if out is None else _written(out, [*map(TracedArray.of, results_of(returned).operands)])


def _written(out: Any, results: Sequence[TracedArray]) -> Any:
    outs = _outs(out) or []
    check_outs([result.operand for result in results], [*map(_description, outs)])
    for target, result in zip(outs, results):
        write(target, result)
    return out


def _outs(out: Any) -> list[TracedArray] | None:
    if out is None:
        return None
    outs = list(out) if isinstance(out, tuple | list) else [out]
    if not all(isinstance(each, TracedArray) for each in outs):
        raise FusecTypeError(
            "inside a fused function, out must be an argument, or a temporary as from zeros() or empty()"
        )
    return outs


def _description(value: Any) -> Any:
    if isinstance(value, TracedArray):
        return ArrayType(value.ir_dtype, value.shape)
    return value.value if is_traced_scalar(value) else value


def _splice(traced: Traced, supplied: Sequence[Any]) -> list[Operand]:
    """Adds the Ops of another graph under new names, and gives its results."""
    record, graph = recording(), traced.graph
    scalars: dict[Expr, Expr] = {
        each: record.builder.number(value, each.dtype) for each, value in graph.numbers.items()
    }
    arrays = {tensor: record.constant(values) for tensor, values in traced.constants.items()}
    for each, value in zip(graph.inputs, supplied):
        if isinstance(each, Tensor):
            arrays[each] = operand_of(value)
        else:
            scalars[each] = record.number(value, each.dtype) if is_scalar(value) else convert(value.expr(), each.dtype)

    def renamed(node: Expr) -> Expr:
        match node:
            case Read(tensor, subscripts):
                return arrays[tensor].at(subscripts)
            case Gather(tensor, subscripts):
                return Gather(record.stored(arrays[tensor]), subscripts)
        return scalars[node] if isinstance(node, Var) else node

    for op in graph.ops:
        fresh = {i: record.builder.index(graph.extents[i.size], graph.labels.get(i.size)) for i in op.free + op.summed}
        body = transform(substitute(op.body, {old: Affine.of(new) for old, new in fresh.items()}), renamed)
        free, summed = ([fresh[index] for index in indices] for indices in (op.free, op.summed))
        tensor = record.builder.define(free, body, summed, op.reducer)
        arrays[op.out] = record.operand(tensor)
        if op.out in traced.detached:
            record.detached.add(tensor)
    for failed, message in traced.checks:
        record.builder.checks.append(Check(record.stored(arrays[failed]), at_users_line(message)))
    return [arrays[tensor] for tensor in graph.outputs]
