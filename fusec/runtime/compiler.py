"""The pipeline from a front end's Graph to machine code."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fusec.errors import CompilerFault, FusecValueError
from fusec.ir.graph import Graph
from fusec.ir.nest import Schedule
from fusec.ir.print_lanes import show
from fusec.ir.target import Target
from fusec.ir.verify_lanes import verify
from fusec.passes.facts import Facts, facts_of
from fusec.passes.planner import make_program
from fusec.passes.program import Program, Step
from fusec.passes.rewrites import rewrite
from fusec.runtime.caches import BoundedCache, MachineCode, digest, load_code, store_code
from fusec.runtime.machine import Machine
from fusec.runtime.options import Options, named_target

Dump = Callable[[str, Callable[[], object]], None]
"""Takes a file's name, and a function that gives its text."""


class Compiled(NamedTuple):
    """A Program, and the source and code of each of its steps."""

    program: Program
    sources: list[str]
    codes: list[MachineCode]


class CacheInfo(NamedTuple):
    compiled: int
    """Kernels that this process compiled."""
    disk_hits: int
    """Kernels that it read from the disk cache instead."""


_programs: BoundedCache[tuple[Any, ...], Compiled] = BoundedCache(1024)
_codes: BoundedCache[str, MachineCode] = BoundedCache(4096)
_counts: Counter[str] = Counter()

# Threads that want the same program wait for one compilation, and no fork happens in the middle of one.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def cache_info() -> CacheInfo:
    """Counts of kernels in this process."""
    return CacheInfo(_counts["compiled"], _counts["disk_hits"])


@cache
def machine_for(card: int | None, target: str | None) -> Machine:
    """The machine for arrays on a card, or on the host. Each toolchain is imported only when it is needed."""
    device = named_target(target).device if target else None
    if card is None and device != "cuda":
        from fusec.runtime.cpu import Cpu

        return Cpu(target)
    if device == "cpu":
        raise FusecValueError(f"target {target!r} is a CPU, but the arrays are on cuda:{card}")
    from fusec.runtime.cuda import Gpu

    return Gpu(card, target)


class Compilation:
    """Rewrites a graph at once, and compiles it on request."""

    def __init__(self, traced: Graph, machine: Machine, options: Options) -> None:
        self.machine, self._fuse = machine, options.backend != "library"
        self._may_round = options.precision == "tf32"
        self._dump = dump = _dump_for(traced, machine, options)
        numbers = count(1)
        dump("graph0-traced.txt", lambda: traced)
        self.graph = rewrite(
            traced, options.optimize, lambda name, graph: dump(f"graph{next(numbers)}-{name}.txt", lambda: graph)
        )

    def finish(self) -> Compiled:
        facts = facts_of(self.graph, self.machine.target)
        key = self.machine, self._fuse, self._may_round, facts
        programs = _programs if self._dump is _no_dump else {}  # a dump wants to see every stage again
        if compiled := programs.get(key):
            return compiled
        with _compiling:
            return programs.get(key) or _programs.remember(key, self._compile(facts))

    def _compile(self, facts: Facts) -> Compiled:
        target = self.machine.target.with_rounding() if self._may_round else self.machine.target
        return _compile_facts(facts, self.machine, target, self._fuse, self._dump)


def _compile_facts(facts: Facts, machine: Machine, target: Target, fuse: bool, dump: Dump) -> Compiled:
    refused: frozenset[Schedule] = frozenset()
    while True:
        program = make_program(facts, target, fuse, refused)
        dump("plan.txt", program.explain)
        sources = [_source(step, machine, f"kernel{number}", dump) for number, step in enumerate(program.steps)]
        codes = _machine_codes(sources, machine)
        for number, code in enumerate(codes):
            if code.log:
                dump(f"kernel{number}.ptxas.log", code.log.rstrip)
        # Matrix instructions on spilled registers are slow, and have been seen to give wrong values.
        steps = zip(program.steps, codes)
        spilled = {step.schedule for step, code in steps if code.spill_bytes and step.kernel.uses_matrix_units}
        if not spilled:
            return Compiled(program, sources, codes)
        if spilled & refused:
            raise CompilerFault("the planner chose a schedule again that had been refused for spilling registers")
        refused |= spilled


def _source(step: Step, machine: Machine, name: str, dump: Dump) -> str:
    dump(f"{name}.nest.txt", lambda: f"{step.schedule}\n\n{step.nest}")
    dump(f"{name}.lanes.txt", lambda: show(step.kernel))
    verify(step.kernel)
    source = machine.source(step.kernel)
    dump(name + machine.suffix, source.rstrip)
    return source


def _machine_codes(sources: Sequence[str], machine: Machine) -> list[MachineCode]:
    keys = {source: digest(machine.toolchain, source) for source in sources}
    codes = {source: code for source, key in keys.items() if (code := _cached_code(key))}
    missing = [source for source in keys if source not in codes]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for source, code in zip(missing, (pool.map if len(missing) > 1 else map)(machine.compile, missing)):
            _counts["compiled"] += 1
            codes[source] = _codes.remember(keys[source], code)
            store_code(keys[source], code)
    return [codes[source] for source in sources]


def _cached_code(key: str) -> MachineCode | None:
    if key not in _codes and (code := load_code(key)):
        _counts["disk_hits"] += 1
        _codes.remember(key, code)
    return _codes.get(key)


def _no_dump(name: str, text: Callable[[], object]) -> None:
    pass


def _dump_for(traced: Graph, machine: Machine, options: Options) -> Dump:
    if not (root := os.environ.get("FUSEC_DUMP")):
        return _no_dump
    folder = Path(root, f"{machine.target.name}-{digest(str(traced), str(traced.views), str(options))[:12]}")

    def dump(name: str, text: Callable[[], object]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{text()}\n", encoding="utf-8")
        except OSError as error:
            raise FusecValueError(f"the folder that FUSEC_DUMP names cannot be written: {error}") from None

    return dump
