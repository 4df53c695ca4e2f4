"""Launches as plain data, which `itineraries.ll` makes in one native call. Each call brings its own addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import resources
from struct import Struct
from typing import NamedTuple

import numpy as np

from fusec.ir.lanes import Buffer
from fusec.ir.lanes.kernel import Kernel
from fusec.passes.plan.binding import Launch
from fusec.runtime.devices import FIRST_MADE_UP_ADDRESS
from fusec.runtime.devices.parameters import address_slots, slot_format
from fusec.runtime.devices.pending import PendingLaunch
from fusec.runtime.devices.resident import load_resident
from fusec.support.interrupts import uninterrupted
from fusec.support.scripts import Script

# Parameters are packed with addresses that lie far apart and above all real ones, so that each tells its base.
_SPACING = 1 << 44
_ABSOLUTE = -1
# After a function of this kind, ctypes raises the exception that it has set.
_WALK = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)

Packing = Callable[[Script, Kernel, Launch, Sequence[str]], tuple[Struct, str]]


class Word(NamedTuple):
    """Eight bytes of a kernel's parameters. The value is added to one of the call's bases, unless that is None."""

    base: int | None
    value: int


class KernelStep(NamedTuple):
    image: bytes
    blocks: int
    threads: int
    """On a GPU those of a block, and on a CPU those that share the blocks."""
    shared_bytes: int
    words: tuple[Word, ...]


class CheckStep(NamedTuple):
    """Ends the call with a message, unless the VERDICT is 0."""

    messages: tuple[str, ...]
    words: tuple[Word, ...]
    """The address of the VERDICT."""


class Table:
    """Steps as `itineraries.ll` reads them, from `address` on. That file says what `launch` and the others are."""

    def __init__(
        self,
        steps: Sequence[KernelStep | CheckStep],
        function_of: Callable[[KernelStep], int],
        launch: int,
        copy: int = 0,
        common: int = 0,
    ) -> None:
        self._texts: list[object] = []
        table = [len(steps), max([len(step.words) for step in steps], default=0), launch, copy, common]
        for step in steps:
            if isinstance(step, CheckStep):
                self._texts.append(texts := (ctypes.c_char_p * len(step.messages))(*map(str.encode, step.messages)))
                table += [0, 0, 0, ctypes.addressof(texts), len(step.words)]
            else:
                table += [function_of(step), step.blocks, step.threads, step.shared_bytes, len(step.words)]
            table += [each for base, value in step.words for each in (_ABSOLUTE if base is None else base, value)]
        self._words = np.array(table, np.int64)
        self.address: int = self._words.ctypes.data

    def emit_walk(self, script: Script, bases: str) -> str:
        """Emits a call that makes the launches on the script's `stream`, and gives a GPU's status."""
        script.name(self)  # keeps the words
        return f"{script.name(partial(_WALK(walkers().from_python), self.address))}({bases}, stream)"


class Walkers(NamedTuple):
    from_python: int
    outside_python: int


@cache
@uninterrupted
def walkers() -> Walkers:
    """The addresses of the functions that walk a Table. They are never unloaded."""
    text = resources.files(__package__).joinpath("itineraries.ll").read_text(encoding="utf-8")
    return Walkers(*load_resident(text, ("fusec_walk_without_gil", "fusec_walk")))


def address_of(base: int) -> int:
    """The made-up address that stands for a base."""
    return FIRST_MADE_UP_ADDRESS + base * _SPACING


def located(address: int) -> Word:
    """A made-up address as its base and an offset, which may be negative. A real one has no base."""
    base = round((address - FIRST_MADE_UP_ADDRESS) / _SPACING)
    return Word(base, address - address_of(base)) if base >= 0 else Word(None, address)


def words_of(kernel: Kernel, packed: bytes, locate: Callable[[int], Word] = located) -> list[Word]:
    values, addresses = np.frombuffer(packed, np.int64).tolist(), address_slots(kernel)
    return [locate(value) if slot in addresses else Word(None, value) for slot, value in enumerate(values)]


def steps_of(
    script: Script, launches: Sequence[PendingLaunch], packing: Packing, threads: Callable[[Kernel, Launch], int]
) -> tuple[list[KernelStep], str]:
    """The steps, and the text that packs their bases: all addresses and scalars that only the running script knows."""
    bases: dict[tuple[str, str], int] = {}
    steps = []
    for code, kernel, launch, arguments in launches:
        values: list[object] = []
        scalars: dict[int, int] = {}
        for slot, (parameter, text) in enumerate(zip(kernel.parameters, arguments)):
            variable, known = script.split(text) if text else ("", 0)
            base = bases.setdefault((variable, slot_format(parameter)), len(bases)) if variable else None
            if base is not None and isinstance(parameter, Buffer):
                known += address_of(base)
            elif base is not None:
                scalars[slot] = base
            values.append(known)
        once = Script([])
        layout, packed = packing(once, kernel, launch, [*map(once.name, values)])
        words = words_of(kernel, once.function(f"return {once.name(layout.pack)}({packed})")())
        for slot, base in scalars.items():
            words[slot] = words[slot]._replace(base=base)
        steps.append(KernelStep(code.image, launch.blocks, threads(kernel, launch), kernel.shared_bytes, tuple(words)))
    layout = Struct("=" + "".join([form for _, form in bases]))
    return steps, f"{script.name(layout.pack)}({', '.join([variable for variable, _ in bases])})"
