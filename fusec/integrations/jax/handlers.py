"""The native function that XLA calls for an itinerary. `handler.ll` has its code."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from functools import cache, partial
from importlib import resources
from string import Template
from typing import Any

from fusec.codegen.llvm import native
from fusec.integrations.jax.itineraries import Itinerary
from fusec.runtime.arrays.base import CACHE_LINE
from fusec.runtime.devices import cpu, cuda_driver
from fusec.runtime.devices.cuda import common_configuration, portable_function
from fusec.runtime.devices.itineraries import KernelStep, Table, Word, walkers
from fusec.runtime.devices.pool import pool
from fusec.support.interrupts import uninterrupted

_HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_WORTH_HUGE_PAGES = 4 << 20

# XLA never lets go of a handler, so all that it uses must stay too.
_kept: list[object] = []


@uninterrupted
def handler_for(itinerary: Itinerary) -> Any:
    """Each handler is a copy of the same code, with a table of its own."""
    is_on_gpu = itinerary.device_id is not None
    if itinerary.device_id is not None:
        launch, copy = map(cuda_driver.address_of, ("cuLaunchKernelEx", "cuMemcpyDtoHAsync"))
        _kept.append(configuration := common_configuration(itinerary.device_id))
        common = configuration.getPtr()
    else:
        launch, copy, common = pool().address_outside_python, 0, 0
    steps = [*_asking_for_huge_pages(itinerary), *itinerary.steps]
    table = Table(steps, partial(_function, is_on_gpu=is_on_gpu), launch, copy, common)
    loaded = native.load(_image("handler.ll"), ("fusec_handle", "fusec_itinerary"))
    handle, fields = loaded.addresses
    (ctypes.c_uint64 * 3).from_address(fields)[:] = [walkers().outside_python, table.address, is_on_gpu]
    _kept.extend([loaded, table])
    return _HANDLER(handle)


def _asking_for_huge_pages(itinerary: Itinerary) -> Iterator[KernelStep]:
    if itinerary.device_id is None and sys.platform == "linux":
        for buffer, size in enumerate(itinerary.result_bytes, len(itinerary.operands) + len(itinerary.tables)):
            if size >= _WORTH_HUGE_PAGES:
                yield KernelStep(_image("huge_pages.ll"), 1, 1, 0, (Word(buffer, 0), Word(None, size - CACHE_LINE)))


def _function(step: KernelStep, is_on_gpu: bool) -> int:
    if is_on_gpu:
        return portable_function(step.image, step.shared_bytes)
    _kept.append(loaded := cpu.load(step.image))
    return loaded.addresses[0]


@cache
def _image(name: str) -> bytes:
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return native.compile(Template(text).substitute(CACHE_LINE=CACHE_LINE))
