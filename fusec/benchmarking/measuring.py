"""Prepares, checks and times cases. Several processes may prepare at once, but only one runs while it is timed."""

import gc
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from importlib import import_module, metadata
from multiprocessing import get_context
from types import ModuleType
from typing import Any

import numpy as np

from fusec.benchmarking import peers, timing
from fusec.benchmarking.paths import along_paths, survey
from fusec.benchmarking.workloads import Array, Case

# Of the error's norm over the result's. That of float32 is too tight for TF32.
TOLERANCES = {"float16": 5e-3, "float32": 5e-5, "float64": 1e-12, "complex128": 1e-12}


def random_operands(case: Case, xp: ModuleType) -> list[Array]:
    normal = xp.random.default_rng(0).standard_normal
    operands = []
    for labels, layout in zip(case.operands.split(","), (case.layouts or case.operands).split(",")):
        shape = [case.extents[label] for label in layout]
        values = normal(shape) + 1j * normal(shape) if np.dtype(case.dtype).kind == "c" else normal(shape)
        operands.append(values.astype(case.dtype, copy=False).transpose([layout.index(label) for label in labels]))
    return operands


def checked_error(contender: timing.Contender, expected: Array, dtype: str, xp: ModuleType) -> float:
    result = contender.call()
    contender.wait(result)
    result = xp.asarray(result)
    if (result.shape, result.dtype) != (expected.shape, dtype):
        raise ValueError(f"the result is {result.dtype}{result.shape}, not {dtype}{expected.shape}")
    error = float(xp.linalg.norm((result - expected).ravel()) / xp.linalg.norm(expected.ravel()))
    if not error <= TOLERANCES[dtype]:
        raise ValueError(f"the result is wrong: its relative error is {error:.1e}")
    return error


def version_of(package: str) -> str:
    return getattr(sys.modules[package], "__version__", None) or metadata.version(package)


def release_memory(xp: ModuleType) -> None:
    """Finishes pending work, and empties the libraries' pools so that none starves another."""
    gc.collect()
    if xp is not np:
        xp.cuda.Device().synchronize()
        xp.get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


class Race:
    """The contenders of one case. One that fails, or is wrong, gets a reason and no time."""

    def __init__(self, case: Case, names: list[str], device: str) -> None:
        self.xp = xp = np if device == "cpu" else import_module("cupy")
        cost, operands = survey(case), random_operands(case, xp)
        wide = np.promote_types(case.dtype, np.float64)
        expected = case.chain(along_paths(xp, cost.paths), *(operand.astype(wide, copy=False) for operand in operands))
        self.contenders, errors, failures = {}, {}, {}
        for name, prepare in {"fusec": peers.fused, **{name: peers.PEERS[name].prepare for name in names}}.items():
            release_memory(xp)
            try:
                if contender := prepare(case.chain, cost.paths, operands):
                    errors[name] = checked_error(contender, expected, case.dtype, xp)
                    self.contenders[name] = contender
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}"
        del expected
        release_memory(xp)
        packages = [peers.PEERS[name].package for name in names if peers.PEERS[name].package in sys.modules]
        self.row: dict[str, Any] = {
            "name": case.name,
            "dtype": case.dtype,
            "einsums": list(cost.paths),
            "extents": case.extents,
        }
        self.row |= {"layouts": case.layouts, "flops": cost.flops, "floor_us": cost.floor_us}
        self.row |= {"errors": errors, "failures": failures}
        self.row["versions"] = {package: version_of(package) for package in packages}

    def finish(self) -> dict[str, Any]:
        """One row of the report."""
        pace: dict[str, Any] = {} if self.xp is np else {"burst_seconds": 0.008, "pause_seconds": 0.012}
        row = self.row | {"call_us": timing.alternating_us(self.contenders, **pace)}
        if self.xp is not np and (ours := self.contenders.get("fusec")):
            row |= {"device_us": timing.device_us(ours.call), "host_us": timing.host_us(ours, bursts=3)}
        self.contenders.clear()
        return row


_races: list[Race] = []


def _prepare(*arguments: Any) -> None:
    _races.append(Race(*arguments))


def _finish() -> dict[str, Any]:
    return _races.pop().finish()


def measure(cases: list[Case], names: list[str], device: str, jobs: int = 1) -> Iterator[dict[str, Any]]:
    """A row for each case, in order."""
    if jobs == 1:
        yield from (Race(case, names, device).finish() for case in cases)
        return
    workers = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(jobs)]
    for first in range(0, len(cases), jobs):
        wave = [worker.submit(_prepare, case, names, device) for worker, case in zip(workers, cases[first:])]
        wait(wave)
        for worker, preparation in zip(workers, wave):
            preparation.result()
            yield worker.submit(_finish).result()
    for worker in workers:
        worker.shutdown()
