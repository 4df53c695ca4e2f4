"""A routine is a Graph that is bound to exact numbers, and can add its launches to a script."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from fusec.driver.memory import FreeMemory, Room
from fusec.ir.graph import Graph, Op
from fusec.passes.liveness import Life, Pointer, largest_first, lay_out, lives_of
from fusec.runtime.arrays import Library
from fusec.runtime.devices.device import Device, LaunchEmitter, device_for
from fusec.runtime.options import Options
from fusec.support.scripts import Script

if TYPE_CHECKING:
    from fusec.driver.artifacts import Artifact
    from fusec.driver.binding_retries import Supplier
    from fusec.driver.requests import Request
    from fusec.ir.target import Target

WANTED: ContextVar[range] = ContextVar("wanted")
"""The slices that a partial routine is to run now."""
_WORKSPACE = "workspace"


class Site(NamedTuple):
    """The array library, the options and the device that a graph is bound for."""

    library: Library
    options: Options
    supplier: Supplier | None = None
    """Where artifacts come from, if not from the driver's `build`."""
    stand_in: Device | None = None
    """The device to bind for, if not that of the library's arrays."""

    @property
    def kind(self) -> str:
        """`cuda` or `cpu`."""
        return "cuda" if self.library.device_id is not None or (self.options.target or "").startswith("sm") else "cpu"

    @property
    def device(self) -> Device:
        """Its first use imports a toolchain, which an interpreted call does without."""
        ranks = self.options.comm
        return self.stand_in or device_for(self.library.device_id, self.options.target, ranks.cores if ranks else None)

    @property
    def target(self) -> Target:
        return self.device.toolchain.target

    @property
    def for_parts(self) -> Site:
        """This site without a given path, which suits only the whole chain."""
        return self._replace(options=replace(self.options, optimize=None))

    def request(self, graph: Graph) -> Request:
        from fusec.driver.requests import Request  # slow to import
        from fusec.passes.plan.choices import Policy

        options, device = self.options, self.device
        policy = Policy(options.backend, exclusions=device.exclusions)
        return Request.of(graph, options.optimize, device.toolchain, options.precision, policy, options.schedule)

    def room(self, result_bytes: int, held_bytes: int = 0) -> Room:
        """The room for a call that also allocates its results. The memory limit covers the held bytes."""
        library, ranks = self.library.native, self.options.comm

        def free_bytes() -> int:
            return (ranks.free_bytes(library) if ranks else library.free_bytes()) - result_bytes

        return Room(self.options.memory_limit, FreeMemory(free_bytes, library.release_caches), held_bytes)


class Frame(NamedTuple):
    """The script that a routine adds its lines to. It has a `stream`."""

    script: Script
    value_of: Callable[[str], str]
    """Gives the text of an array's address or a scalar's value, by its name, for the line that is added next."""
    workspace: str
    emit_launch: LaunchEmitter
    buffers: Mapping[str, str] = {}
    """The addresses of the routine's own buffers, if they have been laid out among others and not in its workspace."""

    def moved(self, address: str, offset: int) -> str:
        return f"{address} + {self.script.name(offset)}" if offset else address


class Timeline(NamedTuple):
    """When a routine needs which memory."""

    steps: Sequence[Iterable[str]]
    """The names of the arrays that each of its steps uses."""
    buffers: Sequence[Life]


class Routine(ABC):
    workspace_bytes = 0
    slices = 1
    artifact: Artifact | None = None
    """The artifact that the routine launches, if it is just one."""

    @abstractmethod
    def emit(self, frame: Frame) -> None:
        """Adds the lines that run the routine."""

    def timeline(self, arrays: Iterable[str]) -> Timeline:
        """Unless a routine tells more, it needs all its arrays and its workspace all the time."""
        return Timeline([arrays], [Life(_WORKSPACE, self.workspace_bytes, 0, 0)])

    def contents(self) -> Sequence[object]:
        """What `explain()` tells of, in order: Launches, Slices, and lines of text."""
        return [item for part, _ in self.parts() for item in part.contents()]

    def parts(self) -> Iterable[tuple[Routine, int]]:
        """The routines that this one runs, each with the number of times that it does."""
        return ()

    @property
    def chains(self) -> list[tuple[Op, ...]]:
        """The rewritten Ops of each Program that it launches."""
        return [ops for part, _ in self.parts() for ops in part.chains]

    @property
    def constants(self) -> list[Any]:
        """The Constants that it has placed by itself, such as a network's tables."""
        return [constant for part, _ in self.parts() for constant in part.constants]

    @property
    def flops(self) -> int:
        return sum(part.flops * times for part, times in self.parts())


class Use(NamedTuple):
    routine: Routine
    sources: Mapping[str, Pointer]
    """What each of its arrays and scalars is in the routine that uses it."""


class Series(Routine):
    """Runs routines in turn, with their workspaces and its temporaries in one. Its constants each have an `address`."""

    def __init__(
        self,
        uses: Sequence[Use],
        temporaries: Mapping[str, int],
        contents: Sequence[object],
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        self._uses, self._contents, self._constants = uses, contents, constants or {}
        # The first is mostly the less. The second never takes more than a use's `held_bytes` and its workspace.
        fine = _layout(uses, [use.routine.timeline(use.sources) for use in uses], temporaries, largest_first)
        coarse = _layout(uses, [Routine.timeline(use.routine, use.sources) for use in uses], temporaries, list)
        self._offsets, self._buffers, self.workspace_bytes = min(fine, coarse, key=lambda layout: layout.bytes)
        self.slices = max([use.routine.slices for use in uses], default=1)

    def emit(self, frame: Frame) -> None:
        def value_of(use: Use, own: str) -> str:
            name, offset = use.sources[own]
            if name in self._offsets:
                return frame.moved(frame.workspace, self._offsets[name] + offset)
            if name in self._constants:
                return frame.script.name(self._constants[name].address + offset)
            return frame.moved(frame.value_of(name), offset)

        frame.script.name(self._constants)  # keeps them on the device
        for use, offsets in zip(self._uses, self._buffers):
            buffers = {name: frame.moved(frame.workspace, offset) for name, offset in offsets.items()}
            workspace = buffers.pop(_WORKSPACE, frame.workspace)
            use.routine.emit(frame._replace(value_of=partial(value_of, use), workspace=workspace, buffers=buffers))

    def contents(self) -> Sequence[object]:
        return self._contents

    @property
    def constants(self) -> list[Any]:
        return [*self._constants.values(), *super().constants]

    def parts(self) -> Iterable[tuple[Routine, int]]:
        return [(use.routine, 1) for use in self._uses]


class _Layout(NamedTuple):
    temporaries: Mapping[str, int]
    buffers: Sequence[Mapping[str, int]]
    """For each use, the offsets of its own buffers."""
    bytes: int


def _layout(
    uses: Sequence[Use],
    timelines: Sequence[Timeline],
    temporaries: Mapping[str, int],
    in_order: Callable[[list[Life]], list[Life]],
) -> _Layout:
    steps: list[list[Pointer]] = []
    own: list[Life] = []
    for number, (use, timeline) in enumerate(zip(uses, timelines)):
        start = len(steps)
        steps += [[use.sources[name] for name in names if name in use.sources] for names in timeline.steps]
        own += [Life(f"{number} {n}", size, start + a, start + b) for n, size, a, b in timeline.buffers if size]
    offsets, size = lay_out(in_order(lives_of(steps, temporaries) + own))
    buffers = [
        {life.name: offsets.pop(f"{number} {life.name}", 0) for life in timeline.buffers}
        for number, timeline in enumerate(timelines)
    ]
    return _Layout(offsets, buffers, size)
