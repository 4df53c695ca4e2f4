"""One artifact, bound to a graph's exact numbers: the list of its launches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from sys import maxsize

from fusec.driver.artifacts import Artifact
from fusec.driver.binding_retries import Refused, build_and_bind
from fusec.driver.build import build
from fusec.driver.requests import Request
from fusec.ir.expr import Var
from fusec.ir.graph import Op
from fusec.passes.liveness import Life, Pointer, aligned
from fusec.passes.plan.binding import Argument, FixedLaunches, Launch, LibraryCall, bind
from fusec.passes.plan.choices import LibraryExclusion
from fusec.passes.plan.library_routes import Routed
from fusec.passes.plan.program import Step
from fusec.runtime.devices.parameters import parts_of
from fusec.runtime.devices.vendors import Missing, Prepared, Refusal
from fusec.runtime.execute.routines import Frame, Routine, Site, Timeline
from fusec.runtime.execute.scalars import converter

_FOR_LIBRARIES = "for libraries"


class Launches(Routine):
    """Binding neither plans nor compiles. It raises Refused if a library cannot take the exact strides."""

    artifact: Artifact

    def __init__(self, site: Site, request: Request, artifact: Artifact, most_blocks: int = maxsize) -> None:
        self.request, self.artifact, self._device = request, artifact, site.device
        self._graph = request.graph_of(artifact.variant)
        self.binding = binding = bind(artifact.program, self._graph, most_blocks)
        self._steps = list(zip(artifact.program.steps, binding.launches))
        self._prepared = {id(step): self._prepare(step, call) for step, call in self._steps if type(step) is Routed}
        # The libraries' own workspace follows the temporaries.
        self.library_bytes = max([each.workspace_bytes for each in self._prepared.values()], default=0)
        own = binding.workspace_bytes
        self.workspace_bytes = aligned(own) + self.library_bytes if self.library_bytes else own

    @property
    def chains(self) -> list[tuple[Op, ...]]:
        return [self.request.facts.ops]

    @property
    def flops(self) -> int:
        return self.artifact.program.flops(self.binding.extents)

    def emit(self, frame: Frame) -> None:
        script, code_of = frame.script, dict(zip(map(id, self.artifact.program.lanes), self.artifact.codes))
        for step, launch in self._steps:
            if isinstance(launch, FixedLaunches):
                for kernel, each in launch.launches:
                    frame.emit_launch(script, code_of[id(kernel)], kernel, each, self._emit_all(each.arguments, frame))
                continue
            arguments = self._emit_all(launch.arguments, frame)
            if isinstance(step, Routed):
                workspace = frame.buffers.get(_FOR_LIBRARIES)
                workspace = workspace or frame.moved(frame.workspace, aligned(self.binding.workspace_bytes))
                run = script.name(self._prepared[id(step)].run)
                script.lines.append(f"{run}({', '.join(arguments)}, {workspace}, stream)")
            elif isinstance(step, Step) and isinstance(launch, Launch):
                frame.emit_launch(script, code_of[id(step.kernel)], step.kernel, launch, arguments)

    def timeline(self, arrays: Iterable[str]) -> Timeline:
        steps = []
        for launch in self.binding.launches:
            launches = [each for _, each in launch.launches] if isinstance(launch, FixedLaunches) else [launch]
            steps.append([at.tensor_name for each in launches for at in each.arguments if isinstance(at, Pointer)])
        return Timeline(steps, [*self.binding.lives, Life(_FOR_LIBRARIES, self.library_bytes, 0, len(steps) - 1)])

    def contents(self) -> Sequence[object]:
        return [self]

    def _emit_all(self, arguments: Sequence[Argument], frame: Frame) -> list[str]:
        """The emitter of the launch takes constants from the Launch itself."""
        return ["" if isinstance(each, int) else self._emit_argument(each, frame) for each in arguments]

    def _emit_argument(self, argument: Pointer | Var, frame: Frame) -> str:
        if isinstance(argument, Pointer):
            name, offset = argument
            if name in frame.buffers:
                return frame.moved(frame.buffers[name], offset)
            if (start := self.binding.temporaries.get(name)) is None:
                return frame.moved(frame.value_of(name), offset)
            return frame.moved(frame.workspace, start + offset)
        if argument in self._graph.numbers:
            return frame.script.name(converter(argument.dtype)(self._graph.numbers[argument]))
        scalars = (each for each in self.request.traced.inputs if isinstance(each, Var))
        scalar = next(each for each in scalars if argument.name in parts_of(each))
        value, part = frame.value_of(scalar.name), parts_of(scalar)[argument.name]
        return f"{value}.{part}" if part else value

    def _prepare(self, step: Routed, call: object) -> Prepared:
        assert isinstance(call, LibraryCall)
        try:
            return self._device.prepare(step, call, self.request.precision == "tf32")
        except Refusal as reason:
            tensor = None if isinstance(reason, Missing) else step.product.result.read.tensor.name
            raise Refused(LibraryExclusion(step.library, str(reason), tensor)) from None


def launches_of(site: Site, request: Request, room: int = maxsize) -> Launches:
    """Asks the driver for an artifact that this site can bind, if possible within `room` bytes of workspace."""
    return build_and_bind(request, site.supplier or build, partial(Launches, site, request), room)


def leaves_of(routine: Routine, times: int = 1) -> Iterator[tuple[Launches, int]]:
    """All the Launches within a routine, each with the number of times that it runs."""
    if isinstance(routine, Launches):
        yield routine, times
    for part, repeats in routine.parts():
        yield from leaves_of(part, times * repeats)
