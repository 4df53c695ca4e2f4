"""Prepares, checks and times tasks. Several processes may prepare at once, but only one runs while it is timed."""

import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from importlib import import_module, metadata
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from fusec.api.process import cache_info
from fusec.benchmarking import timing
from fusec.benchmarking.arrays import as_tuple, dtype_name, module_for, release_memory, seen_by
from fusec.benchmarking.ceilings import ceilings
from fusec.benchmarking.dialects import Skipped
from fusec.benchmarking.peers import PEERS, absent_peers, jax_settings_restored
from fusec.benchmarking.reports import Report
from fusec.benchmarking.results import SPECIALIST, Row
from fusec.benchmarking.tasks import Task
from fusec.benchmarking.workloads import Array
from fusec.runtime.tiers.waiting import waiting
from fusec.support.limits import core_count

_PACES: dict[str, dict[str, Any]] = {"numpy": {}, "cupy": {"burst_seconds": 0.008, "pause_seconds": 0.012}}
_CAPTURED_CALLS = 5

Announce = Callable[[str], None]
"""Tells the progress bar which phase of a task begins."""


class Race:
    """The contenders of one task. One that fails, or is wrong, gets a reason and no time."""

    def __init__(self, task: Task, names: Sequence[str], announce: Announce | None = None) -> None:
        self._task, self._row, self._contenders = task, task.row, dict[str, timing.Contender]()
        expected = None
        specialists = [SPECIALIST] if isinstance(task.steps, Mapping) and SPECIALIST in task.steps else []
        for name in ("fusec", *names, *specialists):
            if announce and name not in specialists:
                announce(name)
            release_memory(task.xp)
            try:
                contender, results = self._first_call(name)
                # This comes after fusec's first call, whose time must include the start of the compiler.
                expected = expected or self._expected()
                self._row.errors[name] = self._checked_error(results, expected)
                self._contenders[name] = contender
                del results
            except Skipped as reason:
                self._row.skipped[name] = str(reason)
            except Exception as error:
                if name == "fusec" and isinstance(error, task.mistakes):
                    raise
                self._fail(name, error)
        del expected
        release_memory(task.xp)

    def _first_call(self, name: str) -> tuple[timing.Contender, tuple[Array, ...]]:
        task, row, compiled = self._task, self._row, cache_info().compiled
        if name == "fusec":
            start, contender = time.perf_counter(), timing.on_current_stream(task.call, task.xp, task.device_us)
        elif isinstance(task.steps, str):
            raise Skipped(task.steps)
        elif isinstance(task.steps, Mapping):
            if name not in task.steps:
                raise Skipped("the function is written for PyTorch")
            start, contender = time.perf_counter(), task.steps[name]()
        else:
            import_module(PEERS[name].package)
            start, contender = time.perf_counter(), PEERS[name].prepare(task.steps)
        with waiting():
            plan = task.plan() if name == "fusec" else None  # an earlier call may have been bound to the interpreter
            contender.wait(results := contender.call())
        row.first_call_s[name] = time.perf_counter() - start
        if plan:
            row.compiled = cache_info().compiled - compiled
            row.kernels, row.library_calls = len(plan.kernels), len(plan.library_calls)
            row.workspace_bytes, row.plan_flops = int(plan.workspace_bytes), int(plan.flops)
        return contender, as_tuple(results)

    def _fail(self, name: str, error: BaseException) -> None:
        self._row.failures[name] = f"{type(error).__name__}: {error}"
        self._contenders.pop(name, None)

    def _expected(self) -> list[Array]:
        return [seen_by(self._task.xp, each) for each in as_tuple(self._task.expected())]

    def _checked_error(self, results: Sequence[Array], expected: Sequence[Array]) -> float:
        errors, xp = [], self._task.xp
        for result, wanted, dtype in zip(results, expected, self._task.result_dtypes, strict=True):
            if (shape := tuple(result.shape), dtype_name(result)) != (wanted.shape, dtype):
                raise ValueError(f"the result is {dtype_name(result)}{shape}, not {dtype}{wanted.shape}")
            errors.append(error := relative_error(seen_by(xp, result), wanted, xp))
            if not error <= self._task.tolerance:
                raise ValueError(f"the result is wrong: its relative error is {error:.1e}")
        return max(errors, default=0)

    def finish(self) -> Row:
        task, row = self._task, self._row
        with np.errstate(all="ignore"):
            row.call_us = self._call_times()
        if task.xp is not np and (ours := self._contenders.get("fusec")):
            row.device_us, row.host_us = self._device_us(ours), timing.host_us(ours, bursts=3)
        self._time_peers_on_the_device()
        self._contenders.clear()
        release_memory(task.xp)  # for the processes that are timed next
        return row

    def _device_us(self, contender: timing.Contender) -> float:
        """A graph holds a call on each copy of the operands."""
        assert contender.device_us
        return contender.device_us(contender.call, max(_CAPTURED_CALLS, self._row.copies or 1))

    def _time_peers_on_the_device(self) -> None:
        for name, contender in self._contenders.items():
            if contender.device_us and name != "fusec":
                release_memory(self._task.xp)
                try:
                    self._row.peer_device_us[name] = self._device_us(contender)
                except Exception as error:
                    self._row.notes.append(f"{name} could not be captured: {type(error).__name__}: {error}"[:200])

    def _call_times(self) -> dict[str, float]:
        """Times the contenders. If one fails, as it can since a loop needs more memory, the rest start again."""
        while True:
            try:
                return timing.alternating_us(self._contenders, **_PACES[self._task.xp.__name__])
            except timing.BurstError as error:
                self._fail(error.name, error.__cause__ or error)
            release_memory(self._task.xp)


def relative_error(result: Array, expected: Array, xp: ModuleType) -> float:
    """The norm of the error over that of the expected result. Infinities and NaNs that both have are left out."""
    expected = expected.astype(np.promote_types(expected.dtype, np.float64), copy=False)
    if not (size := float(xp.linalg.norm(expected.ravel()))) < np.inf:
        is_matched = ~xp.isfinite(expected) & ((result == expected) | (xp.isnan(result) & xp.isnan(expected)))
        result, expected = xp.where(is_matched, 0, result), xp.where(is_matched, 0, expected)
        size = float(xp.linalg.norm(expected.ravel()))
    return float(xp.linalg.norm((result - expected).ravel())) / (size or 1)


def new_report(device: str) -> Report:
    return Report(device, machine_name(device), {"fusec": version_of("fusec")}, absent_peers(device))


def machine_name(device: str) -> str:
    if device == "cuda":
        cuda = module_for(device).cuda
        return cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()
    facts = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    return f"{model[1] if model else platform.machine()}, {core_count()} of {os.cpu_count()} cores"


def version_of(package: str) -> str:
    try:
        return str(getattr(sys.modules.get(package), "__version__", None) or metadata.version(package))
    except metadata.PackageNotFoundError:
        return "(version unknown)"


_races: list[Race] = []
"""The race that this process has prepared and has yet to time."""


def _prepare(make_task: Callable[[], Task], names: Sequence[str], announce: Announce | None = None) -> None:
    with np.errstate(all="ignore"):
        _races.append(Race(make_task(), names, announce))


def _finish() -> tuple[Row, dict[str, str]]:
    row = _races.pop().finish()
    packages = [PEERS[name].package for name in row.first_call_s if name in PEERS]
    return row, {package: version_of(package) for package in packages}


def measure(
    report: Report, tasks: Sequence[Callable[[], Task]], names: Sequence[str], jobs: int = 1, progress: bool = False
) -> Iterator[Row]:
    """Adds a row to the report for each task, in order, and yields it. A task is made in the process that runs it."""
    rates: dict[str, tuple[float, float]] = {}
    with ExitStack() as stack:
        stack.enter_context(jax_settings_restored())
        shape = "benchmark {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        is_hidden = None if progress else True  # with None, tqdm shows the bar only on a terminal
        bar = stack.enter_context(tqdm(total=len(tasks), bar_format=shape, disable=is_hidden, leave=False))

        def announce(phase: str) -> None:
            """Moves the bar on. A task's phases are fusec's first call, each peer's, and the timing."""
            bar.n = len(report.rows) + ["fusec", *names, "timing"].index(phase) / (len(names) + 2)
            bar.set_postfix_str(phase)

        processes = jobs if jobs > 1 else 0
        workers = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(processes)]
        for run in _in_waves(tasks, names, workers) if workers else _here(tasks, names, announce):
            announce("timing")
            row, versions = run(_finish)
            if row.dtype not in rates:
                rates[row.dtype] = run(ceilings, report.machine, report.device, row.dtype)
            # The memory's rate is the same for all dtypes, whichever process measured it.
            row.peak_flops_per_s, row.peak_bytes_per_s = rates[row.dtype][0], next(iter(rates.values()))[1]
            report.versions |= versions
            report.rows.append(row)
            with bar.external_write_mode():
                yield row


def _here(
    tasks: Sequence[Callable[[], Task]], names: Sequence[str], announce: Announce
) -> Iterator[Callable[..., Any]]:
    """Prepares each task in this process, and then yields a function that calls another where the task is."""
    for task in tasks:
        _prepare(task, names, announce)
        yield lambda function, *arguments: function(*arguments)


def _in_waves(
    tasks: Sequence[Callable[[], Task]], names: Sequence[str], workers: list[ProcessPoolExecutor]
) -> Iterator[Callable[..., Any]]:
    """Yields what `_here` does. The workers each prepare a task at once, and are idle while any one is timed."""
    for first in range(0, len(tasks), len(workers)):
        wave = [worker.submit(_prepare, task, names) for worker, task in zip(workers, tasks[first:])]
        wait(wave)
        for worker, preparation in zip(workers, wave):
            preparation.result()
            yield lambda *call, worker=worker: worker.submit(*call).result()
