"""Does a job: it binds the job's calls for a stand-in of their device, and so compiles all that they will ask for."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from sys import maxsize
from typing import Any

import numpy as np

from fusec.driver.binding_retries import Supplier
from fusec.driver.covers import Demand, covers
from fusec.driver.index import add_to_index
from fusec.driver.jobs import Job, Sample
from fusec.driver.suitability import Suitability
from fusec.errors import FusecValueError
from fusec.frontend.source import Traced
from fusec.ir.graph import Tensor
from fusec.ir.graph.builder import Check
from fusec.ir.graph.chains import chain_of, interned
from fusec.runtime.arrays import Strided
from fusec.runtime.arrays.numpy import NumPy
from fusec.runtime.devices.absent import absent_device
from fusec.runtime.execute.compiled import Compiled
from fusec.runtime.execute.constants import placed
from fusec.runtime.execute.forms import Form, Partition, bind
from fusec.runtime.options import Options
from fusec.runtime.tiers.suppliers import Finder, NotCompiled, build_alone

# A signature gets kernels of its own if it is one of a few, or has taken such a share of the job's time, or so long.
_FEW_SAMPLES, _DOMINANT_SHARE, _LONG_SECONDS = 3, 1 / 3, 0.5
# A call asks for one artifact after another: for its graph, after a library's refusal, for its checks and for a copy.
_ROUNDS_OF_COVERS = 8


class _Roomy(NumPy):
    """The memory that is free here says nothing of the calls'. They did fit in the interpreter."""

    def free_bytes(self) -> int:
        return maxsize >> 8


_ROOMY = _Roomy()


def rehearse(job: Job) -> None:
    """Afterwards, each sample finds artifacts that were made for it, or for extents near its own."""
    job, total = job._replace(graph=interned(job.graph)), job.seconds
    others = []
    for sample, seconds in job.samples.items():
        if len(job.samples) <= _FEW_SAMPLES or seconds >= min(_DOMINANT_SHARE * total, _LONG_SECONDS):
            _bind(job, sample, build_alone)
        else:
            others.append(sample)
    for _ in range(_ROUNDS_OF_COVERS):
        demands = _demands(job, others)
        others = list(demands)
        for cover in covers(list(demands.values())):
            build_alone(cover)
    for sample in others:
        _bind(job, sample, Finder(Suitability.NEAR, may_build=True))
    add_to_index(chain_of(job.graph), "cpu" if isinstance(job.machine, int) else "cuda")


def _demands(job: Job, samples: Sequence[Sample]) -> dict[Sample, Demand]:
    """The first request of each sample that has no artifact."""
    demands = {}
    for sample in samples:
        try:
            _bind(job, sample, Finder(Suitability.NEAR))
        except NotCompiled as missing:
            demands[sample] = Demand(missing.request, job.samples[sample])
    return demands


def _bind(job: Job, sample: Sample, supplier: Supplier) -> None:
    device, graph = absent_device(job.machine, sample.exclusions), job.graph_of(sample)
    constants = {each: np.empty(0) for each in graph.inputs[len(job.feeds) :] if isinstance(each, Tensor)}
    checks = tuple(Check(flag, "") for flag in job.checked)
    traced = Traced(graph, job.feeds, checks=checks, constants=constants, stores=job.stores)
    arguments: list[Any] = [each and Strided(_ROOMY, *each) for each in sample.arguments]
    settings = {name: getattr(job, name) for name in ("backend", "precision", "optimize", "memory_limit")}
    options = Options(target=device.toolchain.target.name, **settings)
    form = Form(traced, arguments, _ROOMY, options, job.order, placed(constants, None))
    with suppress(FusecValueError):  # kernels cannot meet its memory limit, so the call stays in the interpreter
        bind(form, Compiled(supplier, device), Partition())
