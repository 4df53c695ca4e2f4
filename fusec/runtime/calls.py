"""Calls that are bound to one exact signature, with and without `out`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations, product
from typing import Any

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import can_cast, convert
from fusec.frontend.source import Probes, Traced
from fusec.ir.builder import GraphBuilder
from fusec.ir.graph import Graph, Index, Op, Tensor, accesses, read
from fusec.runtime.arguments import guard
from fusec.runtime.launches import Launches, Wiring
from fusec.runtime.libraries import NUMPY, Library, Strided
from fusec.runtime.options import Options
from fusec.runtime.overlap import hazards, require_disjoint, require_distinct_elements
from fusec.runtime.scripts import Script

Shortcut = Callable[[Sequence[Any]], Any]
"""Checks the arguments, allocates and launches, all in one function. It gives None for any other signature."""


class FreshCall:
    """Gives fresh arrays; as NumPy does, scalars in place of its arrays of rank 0."""

    def __init__(self, traced: Traced, arguments: list[Any], library: Library, options: Options, order: str) -> None:
        self._launches = launches = Wiring(traced, arguments, library, options, order).launches()
        self.stages, self.workspace_bytes = [launches], launches.workspace_bytes
        results = [
            f"{result}[()]" if library is NUMPY and not tensor.shape else result
            for result, tensor in zip(launches.results, traced.graph.outputs)
        ]
        self._last_line = (
            f"return ({''.join(f'{x}, ' for x in results)})" if traced.returns_tuple else f"return {results[0]}"
        )
        self._run = launches.script.function(self._last_line)
        self._shortcut: tuple[Probes, Shortcut] | None = None

    def run(self, values: Sequence[Any], outs: Sequence[Any]) -> Any:
        return self._run(*values)

    def shortcut(self, args: tuple[Any, ...], probes: Probes) -> Shortcut:
        if self._shortcut is None or self._shortcut[0] is not probes:
            script = Script(["arguments"], self._launches.script.objects)
            if changes := [f"{script.name(get)}() is not {script.name(value)}" for get, value in probes]:
                script.lines += ["try:", f"    if {' or '.join(changes)}: return", "except Exception: return"]
            guard(script, args)
            self._shortcut = probes, script.function(*self._launches.script.lines, self._last_line)
        return self._shortcut[1]


class CallInto:
    """Writes to its last arguments. Where that could change what is still to be read, it goes through fresh memory."""

    def __init__(self, traced: Traced, arguments: list[Any], library: Library, options: Options, outs: int) -> None:
        self._written = written = range(len(arguments) - outs, len(arguments))
        self._outs: list[Strided] = arguments[written.start :]
        self._traced = replace(traced, graph=_fitted(traced.graph, self._outs))
        self._arguments, self._library, self._options = arguments, library, options
        operands = {at for at in traced.feeds if at not in written and isinstance(arguments[at], Strided)}
        self._between_outs = hazards(list(combinations(written, 2)), arguments)
        self._with_operands = hazards(list(product(operands, written)), arguments)

        wiring = Wiring(self._traced, arguments, library, options)
        self._direct = wiring.launches() if _updates_in_place(wiring) else None
        self.stages = [self._direct] if self._direct else list(self._detour)
        staged_bytes = 0 if self._direct else sum(out.nbytes for out in self._outs)
        self.workspace_bytes = staged_bytes + sum(stage.workspace_bytes for stage in self.stages)

    def run(self, values: Sequence[Any], outs: Sequence[Any]) -> None:
        for described, out in zip(self._outs, outs):
            described.library.claim(out)
        for first, second, low, high in self._between_outs:
            if low < values[second] - values[first] < high:
                require_disjoint(*[self._arguments[at]._replace(address=values[at]) for at in (first, second)])
        direct = self._direct
        for first, second, low, high in self._with_operands:
            if low < values[second] - values[first] < high:
                direct = None
        if direct:
            direct.run(*values)
            return
        compute, copy = self._detour
        results = compute.run(*values)
        copy.run(*[self._library.describe(result).address for result in results], *values[self._written.start :])

    @cached_property
    def _detour(self) -> tuple[Launches, Launches]:
        compute = Wiring(self._traced, self._arguments, self._library, self._options, "C")
        builder, copies = GraphBuilder(), []
        for out in self._outs:
            source, free = builder.array(out.dtype, out.shape), [builder.index(extent) for extent in out.shape]
            copies.append(builder.define(free, read(source, *free)))
        copy = Traced(builder.finish(copies), tuple(range(len(copies))))
        options = replace(self._options, optimize=None, schedule=None)
        return compute.launches(), Wiring(copy, compute.fresh + self._outs, self._library, options).launches()


def _fitted(graph: Graph, outs: Sequence[Strided]) -> Graph:
    """The graph with its results cast to the outs, which must be able to hold them."""
    if len(outs) != len(graph.outputs):
        raise FusecValueError(f"out must have one array for each result, {len(graph.outputs)}, not {len(outs)}")
    ops, outputs = list(graph.ops), list(graph.outputs)
    for number, (out, result) in enumerate(zip(outs, graph.outputs)):
        name = f"out[{number}]" if len(outs) > 1 else "out"
        if out.shape != graph.shape(result):
            raise FusecValueError(f"{name} has shape {out.shape}, but the result has shape {graph.shape(result)}")
        if not can_cast(result.dtype, out.dtype, "safe"):
            raise FusecTypeError(f"the {result.dtype} result cannot be cast safely to {name}, which is {out.dtype}")
        require_distinct_elements(out)
        if out.dtype is not result.dtype:
            free = tuple(Index(f"o{axis}", size) for axis, size in enumerate(result.shape))
            outputs[number] = Tensor(f"out{number}", out.dtype, result.shape)
            ops.append(Op(outputs[number], free, convert(read(result, *free), out.dtype)))
    return replace(graph, ops=tuple(ops), outputs=tuple(outputs))


def _updates_in_place(wiring: Wiring) -> bool:
    """Whether each old element of an out is read only to make the new one, however the Ops are then fused."""
    graph = wiring.compilation.graph
    outputs = {wiring.arrays[tensor.name]: tensor for tensor in graph.outputs}
    for old in graph.inputs:
        if not isinstance(old, Tensor) or not (new := outputs.get(wiring.arrays[old.name])):
            continue
        lies_alike = old.dtype is new.dtype and graph.views[old.name] == graph.views[new.name]
        for op in graph.ops:
            for access in accesses(op.body):
                is_own_element = lies_alike and op.out == new and access == read(old, *op.free)
                if access.tensor in (old, new) and not is_own_element:
                    return False
    return True
