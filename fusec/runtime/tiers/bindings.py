"""Binds a call to compiled kernels. It brings the rewrites and the driver, which a first run does without."""

from __future__ import annotations

from typing import NamedTuple

from fusec.driver.suitability import Suitability
from fusec.passes.plan.choices import LibraryExclusion
from fusec.runtime.execute.compiled import Compiled
from fusec.runtime.execute.forms import BoundGraph, Form, Partition, bind
from fusec.runtime.execute.launches import Launches, leaves_of
from fusec.runtime.tiers.suppliers import Finder, NotCompiled

# What a second in these kernels counts towards better ones, where a second in the interpreter counts 1.
_WEIGHTS = {Suitability.OWN: 0, Suitability.NEAR: 0.2, Suitability.FAR: 0.5}


class Attempt(NamedTuple):
    graphs: list[BoundGraph]
    """It is empty if some kernels are missing."""
    partition: Partition
    weight: float = 0
    exclusions: frozenset[LibraryExclusion] = frozenset()
    """The libraries that the missing kernels must do without."""

    @property
    def estimated_seconds(self) -> float:
        leaves = [leaf for graph in self.graphs for routine in graph.routines for leaf in leaves_of(routine)]
        return sum([_microseconds(launches) * times for launches, times in leaves]) / 1e6


def to_own_kernels(form: Form, partition: Partition) -> list[BoundGraph]:
    return bind(form, Compiled(), partition)


def to_any_kernels(form: Form) -> Attempt:
    return _attempt(form, Finder(Suitability.FAR, content_with=Suitability.NEAR))


def to_near_kernels(form: Form, may_build: bool) -> Attempt:
    return _attempt(form, Finder(Suitability.NEAR, may_build))


def _attempt(form: Form, finder: Finder) -> Attempt:
    partition = Partition()
    try:
        return Attempt(bind(form, Compiled(finder), partition), partition, _WEIGHTS[finder.worst])
    except NotCompiled as missing:
        return Attempt([], partition, exclusions=missing.request.policy.exclusions)


def _microseconds(launches: Launches) -> float:
    program = launches.artifact.program
    return program.microseconds * program.facts.share_of_work(launches.binding.extents)
