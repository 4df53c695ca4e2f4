"""A bound graph as plain data: its launches in order, with each address as a buffer's number and an offset."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fusec.errors import CompilerFault
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.liveness import aligned
from fusec.passes.plan.binding import Launch
from fusec.runtime.arrays.base import CACHE_LINE
from fusec.runtime.devices.cpu import Cpu
from fusec.runtime.devices.itineraries import CheckStep, KernelStep, Word, address_of, located, words_of
from fusec.runtime.devices.parameters import gpu_packing, packing
from fusec.runtime.execute.checks import VERDICT
from fusec.runtime.execute.compiled import Compiled
from fusec.runtime.execute.constants import Constant
from fusec.runtime.execute.forms import Form, Partition, bind
from fusec.runtime.execute.routines import Frame
from fusec.support.caches import MachineCode, digest
from fusec.support.scripts import Script


class Itinerary(NamedTuple):
    """Its buffers are the operands, the tables, the results, and last the workspace, which must be aligned."""

    device_id: int | None
    """The GPU that it was planned for, or None for the host."""
    operands: tuple[int, ...]
    """The positions of the arguments that the launches read."""
    tables: Sequence[np.ndarray]
    """The values of the routines' own constants."""
    steps: tuple[KernelStep | CheckStep, ...]
    result_bytes: tuple[int, ...]
    """The size of each result, and last of the workspace."""

    @property
    def digest(self) -> str:
        """It is the same in every process, as XLA's cache of executables needs."""
        return digest(repr(self.result_bytes), *map(repr, self.steps))[:32]


def itinerary_of(form: Form) -> Itinerary:
    """Binds a graph whose arguments are dense arrays at their made-up addresses, and notes what a call launches."""
    [(argument_map, routine, checker)] = bind(form, Compiled(), Partition())
    device, steps = argument_map.site.device, list[KernelStep | CheckStep]()
    tables = [*routine.constants, *(checker.routine.constants if checker else ())]
    locate, device_id = partial(_located, tables), argument_map.library.device_id
    pack = packing if device_id is None else partial(gpu_packing, device_id=device_id)

    def note(code: MachineCode, kernel: Kernel, launch: Launch, packed: bytes) -> None:
        words = words_of(kernel, packed, locate)
        threads = device.threads(launch) if isinstance(device, Cpu) else kernel.threads
        steps.append(KernelStep(code.image, launch.blocks, threads, kernel.shared_bytes, tuple(words)))

    def emit_launch(script: Script, code: MachineCode, kernel: Kernel, launch: Launch, given: Sequence[str]) -> None:
        layout, packed = pack(script, kernel, launch, given)
        script.lines.append(f"{script.name(partial(note, code, kernel, launch))}({script.name(layout.pack)}({packed}))")

    def value_of(name: str) -> str:
        at = argument_map.arrays[name]
        return str(argument_map.arguments[at].address or address_of(at))

    workspace = address_of(len(argument_map.arguments))
    used = aligned(max(routine.workspace_bytes, checker.routine.workspace_bytes if checker else 0))
    frame = Frame(script := Script(["stream"]), value_of, str(workspace), emit_launch)
    if checker:
        checker.emit_verdict(frame, str(workspace + used))
        check = CheckStep(checker.messages, (locate(workspace + used),))
        script.lines.append(f"{script.name(steps.append)}({script.name(check)})")
        used += VERDICT.dtype.itemsize
    routine.emit(frame)
    script.function("return")(0)

    given, touched = argument_map.given_count, {word.base for step in steps for word in step.words}
    operands = tuple([at for at in range(given) if at in touched])
    buffers = [*operands, *[~number for number in range(len(tables))], *range(given, len(argument_map.arguments) + 1)]
    numbers = {at: number for number, at in enumerate(buffers)}
    renumbered = tuple([_renumbered(step, numbers) for step in steps])
    values = [each.values for each in tables]
    sizes = *[each.nbytes for each in argument_map.fresh], used and used + CACHE_LINE
    return Itinerary(device_id, operands, values, renumbered, sizes)


def _located(tables: Sequence[Constant], address: int) -> Word:
    """Its base is a position, or the complement of a table's number."""
    if (word := located(address)).base is not None:
        return word
    for number, table in enumerate(tables):
        if 0 <= address - table.address < table.values.nbytes:
            return Word(~number, address - table.address)
    raise CompilerFault("a launch has an address that is none of its call's")


def _renumbered(step: KernelStep | CheckStep, numbers: dict[int, int]) -> KernelStep | CheckStep:
    words = [word if word.base is None else word._replace(base=numbers[word.base]) for word in step.words]
    return step._replace(words=tuple(words))
