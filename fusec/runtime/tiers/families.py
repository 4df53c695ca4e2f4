"""A family is the signatures of one chain that one kernel could serve. Their time together decides what is compiled."""

from __future__ import annotations

import time
import traceback
from collections.abc import Hashable
from functools import lru_cache
from math import inf
from typing import Any

from fusec.driver.jobs import MOST_SAMPLES, Job
from fusec.driver.notes import add_note, load_note, noted_seconds, remove_note
from fusec.errors import DeviceError
from fusec.ir.expr import factors_of
from fusec.ir.graph.chains import Chain
from fusec.runtime.arrays import Strided
from fusec.runtime.devices.device import device_for
from fusec.runtime.execute.forms import Form
from fusec.runtime.tiers.faults import report_fault
from fusec.runtime.tiers.meters import Meter
from fusec.runtime.tiers.workers import WORKERS, Outcome
from fusec.support.caches import digest
from fusec.support.forks import delaying_forks
from fusec.support.limits import core_count

# A rough price of a compilation for a CPU, in seconds: for any chain, for each product or sum, and for each other Op.
_CHAIN_SECONDS, _PRODUCT_SECONDS, _OP_SECONDS = 0.15, 0.1, 0.01
_GPU_FACTOR = 1.5
START_SECONDS = 0.3
"""What it takes to import the compiler."""
SHORTEST_PROGRAM_SECONDS = 1.0
"""No worker starts until this long after the first call."""
# A compilation takes cores from the program only once the calls have gone on for so many times as long.
_PATIENCE = 4
# However long its chain, a call that has taken so long is hot.
_HIGHEST_PRICE_SECONDS = 1.5
# A GPU's program leaves most of so many cores idle, so a worker's time there counts only this much.
_MANY_CORES, _IDLE_CORE_SHARE = 4, 1 / 8
_FIRST_LOOK_SECONDS, _LATER_LOOK_SECONDS = 0.01, 0.05
_began = time.monotonic()


def family_key(form: Form) -> Hashable:
    """All that the signatures of a family share but their chain. Each class of extents spans a factor of 4."""
    options, traced = form.options, form.traced
    classes = [(extent - 1).bit_length() + 1 >> 1 if extent else -1 for extent in traced.graph.extents.values()]
    layouts = [_axis_order(each.strides) for each in form.arguments if type(each) is Strided]
    settings = options.backend, options.precision, repr(options.optimize), options.memory_limit
    return traced.feeds, len(traced.checks), form.order, traced.stores, *settings, *layouts, *classes


@lru_cache(maxsize=1024)
def compile_seconds(chain: Chain, device_id: int | None) -> float:
    products = sum([max(1, len(factors_of(op.body)) - 1) for op in chain.ops if op.summed])
    seconds = _CHAIN_SECONDS + _PRODUCT_SECONDS * products + _OP_SECONDS * len(chain.ops)
    return seconds if device_id is None else _GPU_FACTOR * seconds


class Family:
    """It is also the workers' Task."""

    def __init__(self, chain: Chain, key: Hashable, form: Form) -> None:
        traced, options = form.traced, form.options
        self._chain, self._key, self._device_id = chain, key, form.library.device_id
        call = traced.graph, traced.feeds, tuple([check.failed for check in traced.checks]), form.order, traced.stores
        self._job = Job(*call, options.backend, options.precision, options.optimize, options.memory_limit, 0, {})
        self._exclusions: frozenset[Any] = frozenset()
        self.meters: dict[Meter, None] = {}
        self._sent: list[Meter] = []
        self.seconds = 0.0
        """The time that has gone into these calls since their last job. That of earlier runs is in `_noted`."""
        self._noted: float | None = None
        self._look_at, self._overdue_at, self._jobs_done = _FIRST_LOOK_SECONDS, inf, 0
        self._most_meters = 2 * MOST_SAMPLES
        self._has_workers = True
        self.is_faulty = False

    @property
    def name(self) -> str:
        return digest(self._chain.name, repr(self._key), str(core_count()) if self._device_id is None else "cuda")

    @property
    def is_on_host(self) -> bool:
        return self._device_id is None

    @property
    def is_interpreted(self) -> bool:
        return any(meter.is_interpreted for meter in self.unserved)

    @property
    def unserved(self) -> list[Meter]:
        return [] if self.is_faulty else [meter for meter in list(self.meters) if not meter.is_served]

    def add(self, meter: Meter) -> None:
        """Of the meters whose calls are gone, only those with the most time are kept."""
        if len(self.meters) >= self._most_meters:
            dead = sorted((each for each in list(self.meters) if not each.call()), key=lambda each: -each.seconds)
            for each in dead[MOST_SAMPLES:]:
                self.meters.pop(each, None)
            self._most_meters = len(self.meters) + 2 * MOST_SAMPLES
        self.meters[meter] = None

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        if self.seconds > self._look_at:
            self._look_at = self.seconds + _LATER_LOOK_SECONDS
            self._decide()

    def miss(self, meter: Meter, exclusions: frozenset[Any]) -> None:
        """Hears that a call has found no kernels for a request with these exclusions."""
        is_refused, meter.exclusions = not exclusions <= meter.exclusions | self._exclusions, exclusions
        if meter.is_served:
            meter.is_served = False
            if is_refused:  # the work was worth doing, and has to be done again without a library
                self.seconds += self._price()
            else:  # a worker's stand-in does not ask for what the device does, or the cache does not keep it
                self._has_workers = False

    def job(self) -> Job | None:
        self._sent = sorted(self.unserved, key=lambda meter: -meter.seconds)[:MOST_SAMPLES]
        return self._job_for(self._sent).merged(load_note(self.name)) if self._sent else None

    def finish(self, outcome: Outcome, fault: str = "") -> None:
        if outcome is Outcome.NO_WORKER:
            self._has_workers = False
            return
        if outcome is not Outcome.ELSEWHERE:
            remove_note(self.name)
            self._jobs_done += 1
            for meter in self._sent:
                meter.is_served = True
        if fault:
            self.fail(fault)
        self.seconds, self._noted, self._look_at, self._overdue_at = 0.0, 0.0, 0.0, inf
        for meter in list(self.meters):
            meter.is_due = True

    def fail(self, cause: str) -> None:
        """The calls stay as they are, and nothing more is compiled or noted for them."""
        self.is_faulty = True
        report_fault(self._chain, cause)

    @delaying_forks
    def submit(self, cores: int | None = None) -> None:
        try:
            self._ask_device()
        except DeviceError:  # the array library runs on this GPU, but fusec cannot compile for it
            self.finish(Outcome.FAULT, traceback.format_exc())
        else:
            WORKERS.submit(self, cores)

    @delaying_forks
    def compile_here(self) -> None:
        from fusec.runtime.tiers.rehearsal import rehearse  # it brings the compiler

        try:
            self._ask_device()
            if job := self.job():
                rehearse(job)
        except Exception:
            self.finish(Outcome.FAULT, traceback.format_exc())
        else:
            self.finish(Outcome.DONE)

    @property
    def may_build(self) -> bool:
        """Whether a call that a job should have served must compile for itself what it does not find."""
        return not (self._has_workers or self.is_faulty)

    def leave_note(self) -> None:
        self._ask_device()
        meters = sorted(self.unserved, key=lambda meter: -meter.seconds)
        add_note(self.name, self._job_for(meters[:MOST_SAMPLES]), sum(meter.seconds for meter in meters))

    def restart(self) -> None:
        """In a child of a fork, the time so far is the parent's to note."""
        self.seconds, self._look_at, self._overdue_at = 0.0, _FIRST_LOOK_SECONDS, inf
        for meter in self.meters:
            meter.restart()

    def _decide(self) -> None:
        if self.is_faulty:
            return
        if self._noted is None:
            self._noted = noted_seconds(self.name)
        if self._overdue_at == inf:
            is_hot = self.seconds + self._noted >= self._price() * self._share_of_price()
            if is_hot and time.monotonic() - _began >= SHORTEST_PROGRAM_SECONDS:
                wait = _PATIENCE * (self._price() + START_SECONDS)
                self._overdue_at = self.seconds + wait
                if self._has_workers:
                    self.submit()
        elif self.seconds >= self._overdue_at:
            if self in WORKERS:
                WORKERS.hurry(self)
            else:
                self.compile_here()

    def _price(self) -> float:
        """It rises with each job, so that a family that keeps bringing new signatures has few."""
        return min(compile_seconds(self._chain, self._device_id), _HIGHEST_PRICE_SECONDS) * (1 + self._jobs_done)

    def _share_of_price(self) -> float:
        has_idle_cores = not self.is_on_host and self._has_workers and core_count() >= _MANY_CORES
        return _IDLE_CORE_SHARE if has_idle_cores else 1

    def _ask_device(self) -> None:
        """The caller's thread does this, and not the workers'."""
        if self._device_id is None:
            self._job = self._job._replace(machine=core_count())
        else:
            device = device_for(self._device_id, None, None)
            self._job, self._exclusions = self._job._replace(machine=device.toolchain), device.exclusions

    def _job_for(self, meters: list[Meter]) -> Job:
        return self._job.with_samples((meter.sample(self._exclusions), meter.seconds) for meter in meters)


def _axis_order(strides: tuple[int, ...]) -> tuple[int, ...]:
    return (*sorted(range(len(strides)), key=strides.__getitem__),)
