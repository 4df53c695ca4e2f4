"""The host's cores, and the threads that keep them busy."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from fusec.codegen import llvm, native
from fusec.ir.lanes import Kernel
from fusec.passes.planning.policy import Excuse
from fusec.passes.planning.routes import Routed
from fusec.passes.program import Launch, LibraryCall
from fusec.runtime.caches import MachineCode
from fusec.runtime.machine import module_digest
from fusec.runtime.options import named_target
from fusec.runtime.parameters import packing
from fusec.runtime.scripts import Script
from fusec.runtime.vendors import Missing, Prepared

# Waking a thread takes about this long, so each must get at least as much work.
_MICROSECONDS_A_THREAD = 60
# Several, so that a core that starts late or runs slowly is not waited for.
_RANGES_A_THREAD = 4

_load = lru_cache(maxsize=1024)(native.load)


class Cpu:
    suffix = ".ll"
    excuses: frozenset[Excuse] = frozenset()

    def __init__(self, target: str | None) -> None:
        self.target = named_target(target or native.host_name(), core_count())
        self.toolchain = f"{native.version()} {module_digest(native)}"

    def source(self, kernel: Kernel) -> str:
        return llvm.source(kernel)

    def compile(self, source: str) -> MachineCode:
        return MachineCode(native.compile(source))

    def launch(self, script: Script, code: MachineCode, kernel: Kernel, launch: Launch, spelled: Sequence[str]) -> None:
        loaded, blocks = _load(code.image), launch.blocks
        layout, arguments = packing(script, kernel, launch, spelled)
        parameters = f"{script.name(layout.pack)}({arguments})"  # ctypes passes bytes as their address
        cores = min(self.target.units, blocks)
        threads = min(cores, int(cores * launch.microseconds / _MICROSECONDS_A_THREAD))
        if threads > 1:
            script.lines.append(f"{script.name(partial(_share, loaded, blocks, threads))}({parameters})")
        else:
            rest = f"0, {script.name(blocks)}, {script.name(_scratch)}.address"
            script.lines.append(f"{script.name(loaded)}.call({parameters}, {rest})")

    def prepare(self, step: Routed, call: LibraryCall, may_round: bool) -> Prepared:
        raise Missing("it needs a GPU")


def _share(code: native.Code, blocks: int, threads: int, parameters: Any) -> None:
    count = min(blocks, threads * _RANGES_A_THREAD)
    pending = iter(range(count))

    def work() -> None:
        for number in pending:
            code.call(parameters, blocks * number // count, blocks * (number + 1) // count, _scratch.address)

    _pool.share(work, threads - 1)


@cache
def core_count() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(allowed, int(wanted) or allowed) if wanted.isdecimal() else allowed


class _Scratch(threading.local):
    """Where a thread's kernels keep their tiles."""

    def __init__(self) -> None:
        self._memory = np.empty(llvm.SCRATCH_BYTES + 64, np.uint8)
        self.address = self._memory.ctypes.data + -self._memory.ctypes.data % 64


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._invitations: SimpleQueue[tuple[Callable[[], None], Any]] = SimpleQueue()
        self._size, self._growing = 0, threading.Lock()

    def share(self, work: Callable[[], None], helpers: int) -> None:
        """Run `work` here, and on up to `helpers` other threads that are free before it ends."""
        if self._size < helpers:
            self._grow(helpers)
        tickets = [threading.RLock() for _ in range(helpers)]
        try:
            for ticket in tickets:
                self._invitations.put((work, ticket))
            work()
        finally:
            _collect(tickets)

    def _grow(self, size: int) -> None:
        with self._growing:
            while self._size < size:
                threading.Thread(target=self._serve, name=f"fusec-{self._size}", daemon=True).start()
                self._size += 1

    def _serve(self) -> None:
        while True:
            work, ticket = self._invitations.get()
            if ticket.acquire(blocking=False):
                try:
                    work()
                finally:
                    ticket.release()


def _collect(tickets: Sequence[Any]) -> None:
    """Wait for the helpers that hold a ticket, and shut out the rest.

    Even an interrupt waits: it would free arrays that the helpers still write.
    """
    try:
        for ticket in tickets:
            ticket.acquire()
    except BaseException:
        _collect(tickets)
        raise


_scratch, _pool = _Scratch(), _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)
