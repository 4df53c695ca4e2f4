"""A job is what a worker needs to compile for calls that it never sees. It is cheap to make, and can be serialised."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fusec.driver.memory import MemoryLimit
from fusec.ir.dtypes import DType
from fusec.ir.expr import Number
from fusec.ir.graph import Graph, Tensor
from fusec.ir.graph.picks import Store

if TYPE_CHECKING:
    from fusec.driver.toolchains import Toolchain
    from fusec.passes.plan.choices import LibraryExclusion

MOST_SAMPLES = 64


class ArrayLayout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    """It is made up, but has the real one's alignment, and is equal to another's if the real ones are."""
    swapped: bool
    pending: tuple[str, ...]


class Sample(NamedTuple):
    """The numbers of one signature."""

    extents: tuple[int, ...]
    numbers: tuple[Number, ...]
    arguments: tuple[ArrayLayout | None, ...]
    exclusions: frozenset[LibraryExclusion]
    """The libraries that are missing, or have refused these strides."""


class Job(NamedTuple):
    graph: Graph
    """The front end's graph. Each sample has extents and numbers to put in place of its own."""
    feeds: tuple[int, ...]
    checked: tuple[Tensor, ...]
    """The flags of its checks of subscripts."""
    order: str
    """That of the fresh results."""
    stores: tuple[Store, ...]
    backend: str
    precision: str
    optimize: Any
    memory_limit: MemoryLimit | None
    machine: Toolchain | int
    """A GPU's toolchain, or the number of a CPU's cores."""
    samples: dict[Sample, float]
    """Each has the seconds that its calls took."""

    @property
    def seconds(self) -> float:
        return sum(self.samples.values())

    def graph_of(self, sample: Sample) -> Graph:
        extents, numbers = zip(self.graph.extents, sample.extents), zip(self.graph.numbers, sample.numbers)
        return replace(self.graph, extents=dict(extents), numbers=dict(numbers))

    def with_samples(self, samples: Iterable[tuple[Sample, float]]) -> Job:
        """Adds samples, and keeps those that took longest, in that order."""
        totals = dict(self.samples)
        for sample, seconds in samples:
            totals[sample] = totals.get(sample, 0) + seconds
        return self._replace(samples=dict(sorted(totals.items(), key=lambda item: -item[1])[:MOST_SAMPLES]))

    def merged(self, earlier: Job | None) -> Job:
        """This job with the samples of an earlier one, if that is of the very same chain."""
        if earlier is None or self._chain() != earlier._chain():
            return self
        return self.with_samples(earlier.samples.items())

    def _chain(self) -> object:
        graph = self.graph
        return graph.inputs, graph.ops, graph.outputs, [*graph.extents], [*graph.numbers], self[1:-1]
