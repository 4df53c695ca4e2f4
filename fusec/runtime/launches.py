"""A graph bound to exact extents and strides: its launches, and the allocations that come before them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from fusec.frontend.source import Traced
from fusec.ir.expr import Expr, Var, apply, transform
from fusec.ir.graph import Graph, Read, Tensor
from fusec.ir.integers import ceil_div
from fusec.passes.planning.policy import Excuse
from fusec.passes.planning.routes import Routed
from fusec.passes.program import WORKSPACE_ALIGNMENT, Argument, Binding, Launch, LibraryCall, Pointer
from fusec.runtime.compilation import Compilation, Outcome
from fusec.runtime.compiler import machine_for
from fusec.runtime.libraries import Library, Strided
from fusec.runtime.options import Options
from fusec.runtime.parameters import converter, parts_of
from fusec.runtime.scripts import Script
from fusec.runtime.vendors import Missing, Prepared, Refusal


class Wiring:
    """Which argument each input and output of a graph is, and the graph as rewritten for how they lie in memory.

    The outputs are the last arguments. With an `order`, they are fresh arrays that follow the given ones.
    """

    def __init__(
        self, traced: Traced, given: Sequence[Any], library: Library, options: Options, order: str | None = None
    ) -> None:
        graph = traced.graph
        self.library = library
        self.fresh = [Strided.dense(library, each.dtype, graph.shape(each), order) for each in graph.outputs if order]
        arguments = [*given, *self.fresh]
        self.arguments, self.count, self.feeds = arguments, len(arguments), traced.feeds
        positions = [*traced.feeds, *range(self.count - len(graph.outputs), self.count)]
        pairs = list(zip((*graph.inputs, *graph.outputs), positions, strict=True))
        self.arrays = {each.name: position for each, position in pairs if isinstance(each, Tensor)}
        self.scalars = {each: position for each, position in pairs if isinstance(each, Var)}
        views = {name: arguments[position].view for name, position in self.arrays.items()}
        inputs = {each: arguments[self.arrays[each.name]] for each in graph.inputs if isinstance(each, Tensor)}
        graph = replace(_with_pending_operators(graph, inputs), views=views)
        self.compilation = Compilation(graph, machine_for(library.card, options.target), options)

    def launches(self, tuned: bool = True) -> Launches:
        """What a library refuses, now that it sees the exact strides, is planned again without it."""
        excuses: frozenset[Excuse] = frozenset()
        while True:
            try:
                return Launches(self, self.compilation.finish(excuses, tuned))
            except _Refused as refusal:
                excuses |= {refusal.excuse}


def _with_pending_operators(graph: Graph, inputs: Mapping[Tensor, Strided]) -> Graph:
    """Each read of a lazy view applies its operators, to the input that it is a view of if there is one."""
    if not any(array.pending for array in inputs.values()):
        return graph
    firsts = {array._replace(pending=()): tensor for tensor, array in reversed(list(inputs.items()))}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and (array := inputs.get(node.tensor)):
            node = replace(node, tensor=firsts[array._replace(pending=())])
            for operator in array.pending:
                node = apply(operator, node)
        return node

    return replace(graph, ops=tuple(replace(op, body=transform(op.body, rule)) for op in graph.ops))


class _Refused(Refusal):
    def __init__(self, excuse: Excuse) -> None:
        self.excuse = excuse


class Launches:
    """`run` takes the address, Guest or value of each given argument, and gives the fresh arrays."""

    def __init__(self, wiring: Wiring, outcome: Outcome) -> None:
        self.wiring, self.outcome = wiring, outcome
        machine, library, (program, _, codes) = wiring.compilation.machine, wiring.library, outcome.compiled
        binding = program.bind(outcome.graph)
        steps = list(zip(program.steps, binding.launches))
        prepared = {step: self._prepare(step, call) for step, call in steps if isinstance(step, Routed)}
        # The libraries' own workspace follows the temporaries.
        scratch = ceil_div(binding.workspace_bytes, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        self.workspace_bytes = max([binding.workspace_bytes, *(scratch + x.workspace_bytes for x in prepared.values())])
        self._extents = binding.extents

        given = wiring.count - len(wiring.fresh)
        self.script = script = Script([f"v{position}" for position in range(given)])
        if library.card is not None:
            again = f"{script.name(library.on_card)}(run, *given)"
            script.lines.append(f"if {script.name(library.current_card)}() != {library.card}: return {again}")
        allocators = [library.result_allocator(array) for array in wiring.fresh]
        allocators += [library.workspace_allocator(self.workspace_bytes)] if binding.temporaries or prepared else []
        for position, (allocate, address_of) in enumerate(allocators, given):
            script.lines.append(f"owner{position} = {script.name(allocate)}()")
            script.lines.append(f"v{position} = {script.name(address_of)}(owner{position})")
        spell = _Speller(script, wiring, outcome.graph, binding)
        arguments = [spell.all(launch.arguments) for launch in binding.launches]
        script.lines.append(f"stream = {library.spell_stream(script)}")
        code_of = dict(zip(program.kernels, codes))
        absent = {at for at in wiring.arrays.values() if wiring.arguments[at].is_guest and at in wiring.feeds}
        for (step, launch), spelled in zip(steps, arguments):
            if absent:
                used = {wiring.arrays.get(each.tensor_name) for each in launch.arguments if isinstance(each, Pointer)}
                script.lines += [f"v{position}.arrive()" for position in sorted(absent & used)]
                absent -= used
            if isinstance(step, Routed):
                workspace = f"v{wiring.count} + {script.name(scratch)}"
                script.lines.append(f"{script.name(prepared[step].run)}({', '.join(spelled)}, {workspace}, stream)")
            elif isinstance(launch, Launch):
                machine.launch(script, code_of[step], step.kernel, launch, spelled)
        self.results = [f"owner{position}" for position in range(given, wiring.count)]

    @property
    def flops(self) -> int:
        return self.outcome.compiled.program.flops(self._extents)

    @cached_property
    def run(self) -> Callable[..., Any]:
        return self.script.function(f"return ({''.join(result + ', ' for result in self.results)})")

    def _prepare(self, step: Routed, call: Launch | LibraryCall) -> Prepared:
        assert isinstance(call, LibraryCall)
        compilation = self.wiring.compilation
        try:
            return compilation.machine.prepare(step, call, compilation.options.precision == "tf32")
        except Refusal as reason:
            tensor = None if isinstance(reason, Missing) else step.product.result.read.tensor.name
            raise _Refused(Excuse(step.library, str(reason), tensor)) from None


class _Speller:
    """Spells a kernel's argument in a script. Scalars are converted first, so a bad one stops all launches."""

    def __init__(self, script: Script, wiring: Wiring, graph: Graph, binding: Binding) -> None:
        self.script, self.numbers = script, graph.numbers
        self.arrays = {name: (wiring.arguments[at].spell_address(f"v{at}"), 0) for name, at in wiring.arrays.items()}
        self.arrays |= {name: (f"v{wiring.count}", start) for name, start in binding.temporaries.items()}
        self.scalars = {
            name: (converter(scalar.dtype, part), position)
            for scalar, position in wiring.scalars.items()
            for name, part in parts_of(scalar).items()
        }

    def all(self, arguments: Sequence[Argument]) -> list[str]:
        """Whole numbers are packed beforehand, and need no spelling."""
        return ["" if isinstance(each, int) else self._one(each) for each in arguments]

    def _one(self, argument: Pointer | Var) -> str:
        if isinstance(argument, Pointer):
            address, start = self.arrays[argument.tensor_name]
            return f"{address} + {self.script.name(offset)}" if (offset := start + argument.byte_offset) else address
        if argument in self.numbers:
            return self.script.name(converter(argument.dtype)(self.numbers[argument]))
        convert, position = self.scalars[argument.name]
        self.script.lines.append(f"{argument.name} = {self.script.name(convert)}(v{position})")
        return argument.name
