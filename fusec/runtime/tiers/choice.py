"""Chooses what a call runs: its own kernels, kernels that were made for other extents, or the interpreter.

A call starts on one of the three. If that is not the first, it is timed, and changes once at most.
"""

from __future__ import annotations

import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from fusec.driver.index import add_to_index, has_kernels
from fusec.errors import FusecError, FusecValueError
from fusec.ir.graph.chains import Chain, chain_of
from fusec.runtime.devices import streams
from fusec.runtime.execute.forms import BoundGraph, Form, Partition
from fusec.runtime.tiers.families import START_SECONDS, Family, compile_seconds
from fusec.runtime.tiers.faults import warn_of_faults
from fusec.runtime.tiers.ledger import family_of
from fusec.runtime.tiers.meters import Meter

# Kernels are taken to save this share of the interpreter's time.
_SAVING = 0.5


class Provisional(NamedTuple):
    meter: Meter
    family: Family


class Binding(NamedTuple):
    graphs: list[BoundGraph]
    partition: Partition
    provisional: Provisional | None = None
    """None if the call keeps these kernels for good."""


def own_binding(form: Form, partition: Partition) -> Binding:
    """Waits for the kernels that the driver builds for this very call."""
    from fusec.runtime.tiers.bindings import to_own_kernels

    graphs = to_own_kernels(form, partition)
    add_to_index(chain_of(form.traced.graph), graphs[0].argument_map.site.kind)
    return Binding(graphs, partition)


def first_binding(form: Form) -> Binding:
    """Any valid kernels, or else the interpreter, unless that cannot take the call or would take too long."""
    warn_of_faults()
    if is_captured(form):
        return _awaited_binding(form)
    chain, exclusions, is_on_host = chain_of(form.traced.graph), frozenset[Any](), form.library.device_id is None
    if has_kernels(chain, "cpu" if is_on_host else "cuda"):
        from fusec.runtime.tiers.bindings import to_any_kernels

        with suppress(FusecValueError):  # other kernels may meet the memory limit, and a bad path is met again
            graphs, partition, weight, exclusions = attempt = to_any_kernels(form)
            if graphs and not weight:
                return Binding(graphs, partition)
            if graphs:
                seconds = 0 if is_on_host else attempt.estimated_seconds
                return Binding(graphs, partition, _metered(chain, form, weight, seconds, exclusions))
    from fusec.runtime.tiers.interpreting import to_interpreter

    interpreted = to_interpreter(form)
    if not interpreted or _is_worth_the_wait(chain, form, interpreted.first_seconds):
        return own_binding(form, Partition())
    seconds = 0 if is_on_host else interpreted.warm_seconds
    return Binding(interpreted.graphs, Partition(), _metered(chain, form, 1, seconds, exclusions))


def better_binding(form: Form, provisional: Provisional, may_build: bool) -> Binding | None:
    """Kernels for good, if there are any that suit the call. With `may_build`, it waits for those that are missing."""
    meter, family = provisional
    meter.is_due = False
    warn_of_faults()
    if meter.is_interpreted and is_captured(form):
        return _awaited_binding(form)
    if family.is_faulty:
        return None
    from fusec.runtime.tiers.bindings import to_near_kernels

    try:
        attempt = to_near_kernels(form, may_build or (family.may_build and meter.is_served))
    except FusecValueError:  # kernels cannot meet the memory limit, which the call does as it is
        meter.is_served = True
    except FusecError:
        family.fail(traceback.format_exc())
        warn_of_faults()
    else:
        if attempt.graphs:
            return Binding(attempt.graphs, attempt.partition)
        family.miss(meter, attempt.exclusions)
    return None


def is_captured(form: Form) -> bool:
    """Whether a CUDA graph is capturing the stream that the call would use."""
    device_id = form.library.device_id
    return device_id is not None and streams.is_capturing(device_id, form.library.stream())


def _awaited_binding(form: Form) -> Binding:
    """A CUDA graph keeps what it captures for good, so that must be kernels that suit the call."""
    from fusec.runtime.tiers.bindings import to_near_kernels

    attempt = to_near_kernels(form, may_build=True)
    add_to_index(chain_of(form.traced.graph), "cuda")
    return Binding(attempt.graphs, attempt.partition)


def beside_any_capture(form: Form) -> AbstractContextManager[None]:
    """A call must be bound, and its kernels loaded, inside this."""
    return streams.relaxed_capture() if is_captured(form) else nullcontext()


def _is_worth_the_wait(chain: Chain, form: Form, seconds: float) -> bool:
    saving = _SAVING * seconds - START_SECONDS
    return saving > 0 and saving > compile_seconds(chain, form.library.device_id)


def _metered(chain: Chain, form: Form, weight: float, device_seconds: float, exclusions: frozenset[Any]) -> Provisional:
    form = form.without_picks()  # which is all that a worker needs to know
    family = family_of(chain, form)
    meter = Meter(form, weight, device_seconds, family.charge)
    meter.exclusions = exclusions
    family.add(meter)
    return Provisional(meter, family)
