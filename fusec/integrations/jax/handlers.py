"""The native function that XLA calls for an itinerary. `handler.ll` has its code, and this file writes its table."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from functools import cache
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from fusec.codegen.llvm import native
from fusec.integrations.jax.itineraries import CheckStep, Itinerary, KernelStep, Word
from fusec.runtime.arrays.base import CACHE_LINE
from fusec.runtime.devices import cpu, cuda_driver
from fusec.runtime.devices.cuda import common_configuration, portable_function
from fusec.runtime.devices.pool import pool
from fusec.support.interrupts import uninterrupted

_HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_ABSOLUTE = -1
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
    table = [len(steps), max([len(step.words) for step in steps], default=0), launch, copy, common]
    for step in steps:
        if isinstance(step, CheckStep):
            table += [0, 0, 0, _texts(step), len(step.words)]
        else:
            table += [_function(step, is_on_gpu), step.blocks, step.threads, step.shared_bytes, len(step.words)]
        table += [each for buffer, value in step.words for each in (_ABSOLUTE if buffer is None else buffer, value)]
    loaded, words = native.load(_image("handler.ll"), ("fusec_handle", "fusec_table")), np.array(table, np.int64)
    handle, table_pointer = loaded.addresses
    ctypes.c_void_p.from_address(table_pointer).value = words.ctypes.data
    _kept.extend([loaded, words])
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


def _texts(step: CheckStep) -> int:
    _kept.append(texts := (ctypes.c_char_p * len(step.messages))(*[each.encode() for each in step.messages]))
    return ctypes.addressof(texts)


@cache
def _image(name: str) -> bytes:
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return native.compile(Template(text).substitute(CACHE_LINE=CACHE_LINE))
