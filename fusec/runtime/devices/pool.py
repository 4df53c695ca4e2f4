"""The threads that run CPU kernels. They are native, so a call needs no interpreter and wakes them in a microsecond."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib import resources
from string import Template
from typing import NamedTuple

from fusec.codegen.llvm import printer as llvm
from fusec.errors import DeviceError
from fusec.runtime.devices.resident import load_resident
from fusec.support.interrupts import uninterrupted
from fusec.support.limits import MOST_THREADS

_SETTINGS = {
    "MOST_THREADS": MOST_THREADS,
    "SCRATCH_BYTES": llvm.SCRATCH_BYTES + 64,
    # Many, so that a core that starts late or runs slowly is not waited for.
    "TURNS_A_THREAD": 32,
    # About 200 µs, which bridges the gap between two calls in a loop.
    "SPINS": 8000,
    # The main thread runs signal handlers whenever the clock, in nanoseconds, changes above this bit: every 134 ms.
    "TICK_BIT": 27,
    # A kernel's polls look at the clock only now and then. A short call ends before the first look.
    "FIRST_POLLS": 4,
    "SLOW_POLLS": 2,
    "QUICK_POLLS": 64,
    "QUICK_NANOSECONDS": 200_000,
}
_PAUSES = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}
_MACHINE_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}
if sys.version_info >= (3, 13):
    _CLOCK = "declare i32 @PyTime_PerfCounterRaw(ptr) nounwind"
    _READ_CLOCK = "%slot = alloca i64\n  call i32 @PyTime_PerfCounterRaw(ptr %slot)\n  %now = load i64, ptr %slot"
else:
    _CLOCK = "declare i64 @_PyTime_GetPerfCounter() nounwind"
    _READ_CLOCK = "%now = call i64 @_PyTime_GetPerfCounter()"
# After a function of this kind, ctypes raises the exception that it has set.
_RUN = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_RESET = ctypes.PYFUNCTYPE(None, ctypes.c_uint32, ctypes.py_object)


class Pool(NamedTuple):
    address: int
    """Of `run` for native callers. It leaves the GIL as it is, and gives 0 if it has set a Python exception."""
    run: Callable[[int, bytes, int, int], int]
    """Takes a kernel's address, its parameters, its blocks and the threads. It releases the GIL.

    It raises what a signal handler raises, once all threads have left the kernel."""
    address_outside_python: int
    """Of a `run` that never takes the GIL, and so cannot be interrupted. It gives 0 if memory has run out."""


def source(machine: str, system: str = sys.platform) -> str:
    pause = _PAUSES.get(_MACHINE_NAMES.get(machine, machine), "")
    names = "pool.ll", "cores_linux.ll" if system == "linux" else "cores_other.ll"
    text, cores = (resources.files(__package__).joinpath(name).read_text(encoding="utf-8") for name in names)
    return Template(text).substitute(_SETTINGS, CORES=cores, PAUSE=pause, CLOCK=_CLOCK, READ_CLOCK=_READ_CLOCK)


@cache
@uninterrupted
def pool() -> Pool:
    functions = "fusec_run", "fusec_run_without_gil", "fusec_run_outside_python", "fusec_reset"
    run, run_without_gil, run_outside_python, reset = load_resident(source(platform.machine().lower()), functions)
    _RESET(reset)(threading.main_thread().ident, DeviceError)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _RESET(reset)(threading.get_ident(), DeviceError))
    return Pool(run, _RUN(run_without_gil), run_outside_python)
