"""A graph bound to exact extents and strides: its launches, and the allocations that come before them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusec.frontend.source import Traced
from fusec.ir.expr import Var
from fusec.ir.graph import Tensor
from fusec.passes.program import Argument, Binding, Pointer
from fusec.runtime.compiler import Compilation, machine_for
from fusec.runtime.libraries import Library, Strided
from fusec.runtime.options import Options
from fusec.runtime.parameters import converter, parts_of
from fusec.runtime.scripts import Script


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
        self.count = len(arguments)
        positions = [*traced.feeds, *range(self.count - len(graph.outputs), self.count)]
        pairs = list(zip((*graph.inputs, *graph.outputs), positions, strict=True))
        self.arrays = {each.name: position for each, position in pairs if isinstance(each, Tensor)}
        self.scalars = {each: position for each, position in pairs if isinstance(each, Var)}
        views = {name: arguments[position].view for name, position in self.arrays.items()}
        self.compilation = Compilation(replace(graph, views=views), machine_for(library.card, options.target), options)


class Launches:
    """`run` takes the address or value of each given argument, and gives the fresh arrays and then any workspace."""

    def __init__(self, wiring: Wiring) -> None:
        graph, machine, library = wiring.compilation.graph, wiring.compilation.machine, wiring.library
        self.compiled, self.target = wiring.compilation.finish(), machine.target
        binding = self.compiled.program.bind(graph)
        self.workspace_bytes, self.flops = binding.workspace_bytes, binding.flops

        given = wiring.count - len(wiring.fresh)
        script = Script([f"v{position}" for position in range(given)])
        if library.card is not None:
            again = f"{script.name(library.on_card)}(run, {', '.join(script.parameters)})"
            script.lines.append(f"if {script.name(library.current_card)}() != {library.card}: return {again}")
        allocators = [library.allocator(array) for array in wiring.fresh]
        allocators += [library.workspace_allocator(self.workspace_bytes)] if binding.temporaries else []
        for position, (allocate, address_of) in enumerate(allocators, given):
            script.lines.append(f"owner{position} = {script.name(allocate)}()")
            script.lines.append(f"v{position} = {script.name(address_of)}(owner{position})")
        spell = _Speller(script, wiring, binding)
        arguments = [", ".join(map(spell, launch.arguments)) for launch in binding.launches]
        script.lines.append(f"stream = {script.name(library.stream)}()")
        program, _, codes = self.compiled
        for step, code, launch, spelled in zip(program.steps, codes, binding.launches, arguments):
            machine.launch(script, code, step.kernel, launch, spelled)
        script.lines.append(f"return ({''.join(f'owner{n}, ' for n in range(given, given + len(allocators)))})")
        self.run = script.function()


class _Speller:
    """Spells a kernel's argument in a script. Scalars are converted first, so a bad one stops all launches."""

    def __init__(self, script: Script, wiring: Wiring, binding: Binding) -> None:
        self.script, self.numbers = script, wiring.compilation.graph.numbers
        self.arrays = {name: (position, 0) for name, position in wiring.arrays.items()}
        self.arrays |= {name: (wiring.count, start) for name, start in binding.temporaries.items()}
        self.scalars = {
            name: (converter(scalar.dtype, part), position)
            for scalar, position in wiring.scalars.items()
            for name, part in parts_of(scalar).items()
        }

    def __call__(self, argument: Argument) -> str:
        match argument:
            case Pointer(name, offset):
                position, start = self.arrays[name]
                return f"v{position} + {self.script.name(start + offset)}" if start + offset else f"v{position}"
            case Var(_, dtype) if argument in self.numbers:
                return self.script.name(converter(dtype)(self.numbers[argument]))
            case Var(name):
                convert, position = self.scalars[name]
                self.script.lines.append(f"{name} = {self.script.name(convert)}(v{position})")
                return name
        return self.script.name(argument)
