"""Names the values of a front end's Graph: inputs as they were passed, and the others as their lines assign them."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from fusec.explaining.python_source import Instruction, Line, SourceReader
from fusec.ir.expr import Apply, factors_of
from fusec.ir.graph import Graph, Op, Read, Scatter, accesses
from fusec.ir.graph.provenance import PlaceInText, Provenance, Stack
from fusec.passes.rewrite.simplify import simplify

# What these do in Python counts as done by the line that calls them.
_LIBRARIES = "numpy", "torch", "cupy", "jax", "scipy", "einops", "opt_einsum", "cotengra", "autoray", "array_api_compat"


class Value(NamedTuple):
    name: str
    line: Line | None = None
    factors: tuple[str, ...] = ()
    """The factors of a partial product."""
    is_inversion: bool = False
    """Whether it lists the terms of each row of a scatter."""


class _Call(NamedTuple):
    offset: int
    instruction: Instruction


def values_of(graph: Graph, provenance: Provenance) -> dict[str, Value]:
    """The Value of each input and each Op's result, by its own name. No two have the same name."""
    values: dict[str, Value] = {}
    taken: set[str] = set()
    for number, given in enumerate(graph.inputs):
        default = "constant" if given.name.startswith("k") else f"input{number}"
        values[given.name] = Value(unused(provenance.names.get(given.name) or default, taken))
        taken.add(values[given.name].name)

    wanted = _wanted_values(graph, provenance)
    # Views, repeats and dead values are never shown. Of the others that want one name, the last has it plain.
    live = [op.out.name for op in simplify(graph).ops]
    holders = {wanted[own].name: own for own in live if wanted[own].name not in taken}
    values |= {own: wanted[own] for own in holders.values()}
    taken.update(holders)
    for own in [*live, *wanted]:
        if own not in values:
            name, line, *_ = wanted[own]
            holder = wanted.get(holders.get(name, ""))
            is_elsewhere = not holder or holder.line != line
            if line and is_elsewhere and "@" not in name:
                name = f"{name}@{line.number}"
            values[own] = Value(unused(name, taken), line)
            taken.add(values[own].name)
    for op in graph.ops:
        for table in accesses(op.body.inverse[0]) if isinstance(op.body, Scatter) and op.body.inverse else ():
            values[table.tensor.name] = Value(f"terms({names_of_keys(op, values)})", is_inversion=True)
    return values


def names_of_keys(op: Op, values: Mapping[str, Value]) -> str:
    """The arrays from which the keys of a Scatter come."""
    assert isinstance(op.body, Scatter)
    return ",".join(dict.fromkeys(values[each.tensor.name].name for key in op.body.keys for each in accesses(key)))


def unused(name: str, taken: Container[str]) -> str:
    return name if name not in taken else next(each for n in count(1) if (each := f"{name}#{n}") not in taken)


def is_copy(op: Op) -> bool:
    return not op.summed and isinstance(op.body, Read)


def _wanted_values(graph: Graph, provenance: Provenance) -> dict[str, Value]:
    """The Value that each Op's result would have if names could be shared."""
    results = {each: f"result{n}" if len(graph.outputs) > 1 else "result" for n, each in enumerate(graph.outputs)}
    reader, libraries = SourceReader(), _library_folders()
    places = [provenance.places.get(op.out.name, ()) for op in graph.ops]
    stacks = [[] if isinstance(place, PlaceInText) else _users_calls(place, libraries, reader) for place in places]
    values = {}
    for op, place, calls, following in zip(graph.ops, places, stacks, [*stacks[1:], []]):
        if isinstance(place, PlaceInText):
            value = Value(place.target, _line_of(place))
        elif calls:
            shown = next((each for _, each in reversed(calls) if not each.is_forwarding), calls[0].instruction)
            name = _variable(calls, following) or results.get(op.out) or shown.expression
            value = Value(name or f"{_word_for(op)}@{shown.line.number}", shown.line)
        else:
            value = Value(provenance.names.get(op.out.name) or results.get(op.out) or _word_for(op))
        values[op.out.name] = value
    return values


def _word_for(op: Op) -> str:
    if op.summed:
        return "product" if len(factors_of(op.body)) > 1 else "reduction"
    return op.body.operator if isinstance(op.body, Apply) else "value"


def _line_of(statement: PlaceInText) -> Line:
    text, at, _ = statement
    start = text.rfind("\n", 0, at) + 1
    end = text.find("\n", at)
    return Line("", text.count("\n", 0, at) + 1, text[start : end if end >= 0 else None].strip())


def _library_folders() -> tuple[str, ...]:
    files = [getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES]
    return tuple(os.path.dirname(file) + os.sep for file in files if file)


def _users_calls(stack: Stack, libraries: tuple[str, ...], reader: SourceReader) -> list[_Call]:
    """The user's calls, outermost first. In a library's own function, its modules' `forward` count, or else all."""
    own = [(code, offset) for code, offset in stack if not code.co_filename.startswith(libraries)]
    own = own or [(code, offset) for code, offset in stack if code.co_name == "forward"] or [*stack]
    return [_Call(offset, reader.instruction(code.co_filename, code, offset)) for code, offset in reversed(own)]


def _variable(calls: Sequence[_Call], following: Sequence[_Call]) -> str:
    """The variable that gets an Op's result, if any. The next Op was defined in the `following` calls.

    The last Op of an expression gives its value. If that is returned, the caller's line may assign it.
    """
    for depth, (offset, instruction) in reversed(list(enumerate(calls))):
        destination = instruction.destination
        later = following[depth] if len(following) > depth and following[:depth] == calls[:depth] else None
        if later and later.instruction.destination is destination and later.offset >= offset:
            break
        if not destination.is_returned:
            return destination.variable
    return ""
