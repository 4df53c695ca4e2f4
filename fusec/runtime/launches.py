"""A graph bound to exact extents and strides: its launches, and the allocations that come before them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusec.errors import FusecValueError
from fusec.frontend.source import Traced
from fusec.ir.expr import Var
from fusec.ir.graph import Tensor
from fusec.ir.lanes import Kernel
from fusec.passes.program import Launch
from fusec.runtime.caches import MachineCode
from fusec.runtime.compiler import Compilation, machine_for
from fusec.runtime.libraries import Library, Strided
from fusec.runtime.machine import Launcher
from fusec.runtime.options import Options
from fusec.runtime.parameters import Slots, layout_of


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
    def __init__(self, wiring: Wiring) -> None:
        graph, machine, library = wiring.compilation.graph, wiring.compilation.machine, wiring.library
        self.compiled, self.target = wiring.compilation.finish(), machine.target
        binding = self.compiled.program.bind(graph)
        self.workspace_bytes, self.flops = binding.workspace_bytes, binding.flops

        self._library = library
        self._allocators = [library.allocator(array) for array in wiring.fresh]
        arrays = {name: (position, 0) for name, position in wiring.arrays.items()}
        if binding.temporaries:
            self._allocators.append(library.workspace_allocator(self.workspace_bytes))
            arrays |= {name: (wiring.count, start) for name, start in binding.temporaries.items()}
        slots = Slots(wiring.count + bool(binding.temporaries), arrays, wiring.scalars, graph.numbers)

        def launcher(kernel: Kernel, code: MachineCode, launch: Launch) -> Launcher:
            if library.card is None and machine.target.device == "cuda":
                return self._refuse
            return machine.launcher(code, kernel, layout_of(kernel), launch.blocks, launch.microseconds)

        self._launches = [
            (launcher(step.kernel, code, launch), slots.picker(launch.arguments))
            for step, code, launch in zip(self.compiled.program.steps, self.compiled.codes, binding.launches)
            if launch.blocks
        ]
        self._derived, self._constants = slots.derived, slots.constants

    def run(self, values: list[Any]) -> list[Any]:
        """Gives the fresh arrays, then any workspace. Their addresses are appended to `values`."""
        library = self._library
        if library.current_card() != library.card:
            with library.select_card():
                return self.run(values)
        owners = []
        for allocate in self._allocators:
            owner, address = allocate()
            owners.append(owner)
            values.append(address)
        for derive, slot in self._derived:
            values.append(derive(values[slot]))
        values += self._constants
        stream = library.stream()
        for launch, pick in self._launches:
            launch(pick(values), stream)
        return owners

    def _refuse(self, *_: Any) -> None:
        raise FusecValueError(
            f"kernels for {self.target.name} cannot run on host arrays: "
            "pass device='cuda' to upload them, or only look at the plan"
        )
