"""A Graph that is bound to its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusec.ir.graph import Graph, Put, Scatter
from fusec.runtime.execute.routines import Frame, Routine, Site
from fusec.runtime.interpreter.backends import backend_for
from fusec.runtime.interpreter.builder import Builder
from fusec.runtime.interpreter.chunks import chunked
from fusec.runtime.interpreter.lowering import Lowering
from fusec.runtime.interpreter.outline import outline_of
from fusec.runtime.interpreter.products import strategy_of
from fusec.runtime.interpreter.steps import STREAM, Declined, Instruction, Loop, Slots, Step, View
from fusec.runtime.interpreter.workspace import lay_out


def interpret(graph: Graph, site: Site) -> Interpreted:
    """Binds a front end's graph, with its views. Raises Declined if the array library lacks one of its operators.

    An input may be the old value of an output, if only that output's Op reads it, and only at its own free indices.
    """
    return Interpreted(graph, site, may_scale=site.options.memory_limit is None)


class Interpreted(Routine):
    """It has no state, so several threads may run it at once."""

    run: Callable[..., None]
    """Takes the workspace's address, the stream, and the address or the value of each input and output."""

    def __init__(self, graph: Graph, site: Site, may_scale: bool) -> None:
        backend, options = backend_for(site.library), site.options
        has_keys = any(isinstance(op.body, Scatter | Put) for op in graph.ops)
        if has_keys and backend.host is None and options.memory_limit is not None:
            raise Declined(f"the scatters of {backend.name} allocate memory that a limit cannot count")
        if outline_of(graph.ops, graph.outputs).takes_parts:
            from fusec.runtime.interpreter.parts import with_real_products

            graph = with_real_products(graph, backend.rates)
        strategy = strategy_of(options.optimize, graph)
        self._names = [each.name for each in (*graph.inputs, *graph.outputs)]
        given = STREAM + 1 + len(self._names)
        builder = Builder(backend, given, may_round=options.precision == "tf32")
        lowering = Lowering(graph, builder, strategy, may_scale and backend.scales)
        lowering.run()

        self._backend, self._flops = backend, builder.flops
        self.warm_seconds = sum([step.seconds for step in builder.steps])
        """A rough time for a run, once the array library has compiled its own kernels."""
        self.estimated_seconds = self.warm_seconds + backend.startup_seconds(builder.steps)
        """A rough time for the first run."""
        self._items: Sequence[Step | Loop] = builder.steps
        if len(builder.steps) > 1:
            largest = max([each.operands[-1].buffer.size for each in builder.steps])  # type: ignore[union-attr]
            for limit, with_products in ((backend.chunk_bytes, True), (backend.cache_bytes, False)):
                if limit and largest > limit:
                    self._items = chunked(builder, self._items, limit, with_products)
        self.workspace_bytes = lay_out(self._items)

        instructions = [*builder.scalar_instructions, *map(_instruction, self._items)]
        run = _runner(instructions, builder.slot_count - given)
        if lowering.factors:
            run = _minding_zeros(run, lowering.factors, builder.scalar_instructions, builder.slot_count, graph, site)
        self.run = backend.guarded(run)

    @property
    def flops(self) -> int:
        return self._flops

    def emit(self, frame: Frame) -> None:
        values = ", ".join(map(frame.value_of, self._names))
        frame.script.lines.append(f"{frame.script.name(self.run)}({frame.workspace}, stream, {values})")

    def explain(self) -> str:
        heading = f"interpreted with {self._backend.name}, in {self.workspace_bytes} bytes of workspace"
        return "\n".join([heading, *_lines(self._items, "  ")])


def _instruction(item: Step | Loop) -> Instruction:
    if isinstance(item, Step):
        return item.bind(item.operands)
    body, chunks = [*map(_instruction, item.body)], item.chunks
    moves = [
        (each.slot, each.parent.slot, each.parent.start, distance) for each, distance in item.moving if each.parent
    ]

    def loop(slots: Any) -> None:
        for chunk in chunks:
            for slot, parent, start, distance in moves:
                slots[slot] = slots[parent] + start + chunk * distance
            for instruction in body:
                instruction(slots)

    return loop


def _runner(instructions: list[Instruction], further_slots: int) -> Callable[..., None]:
    padding = [None] * further_slots

    def run(*values: Any) -> None:
        slots: Slots = [*values, *padding] if padding else values
        for instruction in instructions:
            instruction(slots)

    return run


def _minding_zeros(
    run: Callable[..., None], factors: list[int], scalars: list[Instruction], slot_count: int, graph: Graph, site: Site
) -> Callable[..., None]:
    """A library does not read what it is to multiply by 0, so such a call scales in steps of its own."""
    plain: list[Interpreted] = []

    def checked(*values: Any) -> None:
        slots = [*values, *[None] * (slot_count - len(values))]
        for instruction in scalars:
            instruction(slots)
        if all(map(slots.__getitem__, factors)):
            return run(*values)
        plain[:] = plain or [Interpreted(graph, site, may_scale=False)]
        allocate, address_of = site.library.workspace_allocator(plain[0].workspace_bytes)
        workspace = allocate()
        plain[0].run(address_of(workspace), *values[1:])

    return checked


def _lines(items: Sequence[Step | Loop], indent: str) -> Iterator[str]:
    for item in items:
        if isinstance(item, Loop):
            yield f"{indent}for each of {len(item.chunks)} chunks:"
            yield from _lines(item.body, indent + "  ")
        else:
            *operands, result = [each for each in item.operands if isinstance(each, View)]
            shapes = ", ".join(str(each.shape) for each in operands)
            yield f"{indent}{item.name} {shapes} -> {result.shape} {result.dtype}"
