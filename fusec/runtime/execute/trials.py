"""Runs the tuner's candidates on the user's operands, into arrays of its own, to check and to time them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf, nan
from typing import Any

import numpy as np

from fusec.driver.artifacts import Artifact
from fusec.driver.requests import Request
from fusec.errors import CompilerFault
from fusec.frontend.source import Traced
from fusec.ir.dtypes import DType
from fusec.ir.graph.picks import Store
from fusec.runtime.arrays import Library, Strided
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.launches import Launches, launches_of
from fusec.runtime.execute.routines import Site
from fusec.runtime.execute.windows import assuming_alignment
from fusec.runtime.options import Options

# Errors relative to the largest element, by the narrowest type in the chain. Plans differ in the order of their sums.
_TOLERANCES = {DType.FLOAT64: 1e-9, DType.FLOAT32: 1e-3, DType.FLOAT16: 1e-2, DType.BFLOAT16: 5e-2}
_BURST_US = 1500
# A candidate that is this many times slower than the best is timed only once.
_HOPELESS = 1.3


class Trials:
    """The tuner's Bench for a graph that is one Program.

    `described` are the operands as the dispatcher describes them, and `values_of` gives what a Launcher takes for some
    arguments.
    """

    def __init__(
        self,
        traced: Traced,
        operands: list[Any],
        described: list[Any],
        values_of: Callable[[list[Any]], Sequence[Any]],
        library: Library,
        options: Options,
        order: str,
    ) -> None:
        graph, traced = traced.graph, assuming_alignment(traced, described, Site(library, options))
        own = [Store(number, len(described) + number) for number in range(len(graph.outputs))]
        traced = replace(traced, stores=tuple(own))
        dense = [Strided.dense(library, each.dtype, graph.shape(each), order) for each in graph.outputs]
        with library.select_device():
            self._results, self._expected = ([library.allocator(each)[0]() for each in dense] for _ in range(2))
        self._library, self._operands, self._dtypes = library, operands, [each.dtype for each in dense]
        self.argument_map = ArgumentMap(
            traced, [*described, *map(library.native.describe, self._results)], Site(library, options)
        )
        self.memory_errors = library.memory_errors
        self._values = values_of([*operands, *self._results])
        self._values_for_expected = values_of([*operands, *self._expected])
        dtypes = [op.out.dtype.real for op in graph.ops] + [DType.FLOAT16] * (options.precision == "tf32")
        self._tolerance = max([_TOLERANCES.get(dtype, 0) for dtype in dtypes], default=0)

    @property
    def request(self) -> Request:
        return self.argument_map.request

    def untuned(self) -> Launcher:
        request = replace(self.request, given=None, uses_records=False)
        candidate = Launcher(self.argument_map, launches_of(self.argument_map.site, request))
        self.expect(candidate)
        return candidate

    def bind(self, artifact: Artifact) -> Launcher:
        return Launcher(self.argument_map, Launches(self.argument_map.site, self.request, artifact))

    def expect(self, candidate: Launcher) -> None:
        candidate.run(*self._values_for_expected)

    def check(self, candidate: Launcher) -> None:
        """Each result is first filled with something else than is expected, so that an element left out shows."""
        with self._library.select_device(), np.errstate(all="ignore"):
            for result, expected, dtype in zip(self._results, self._expected, self._dtypes):
                result[...] = nan if dtype.kind in "fc" else expected == 0
            candidate.run(*self._values)
            if not all(map(self._agree, self._results, self._expected, self._dtypes)):
                raise CompilerFault(f"this plan gave another result:\n{candidate.artifact.program}")

    def _agree(self, result: Any, expected: Any, dtype: DType) -> bool:
        is_same = result == expected
        if dtype.kind not in "fc" or 0 in expected.shape:
            return bool(is_same.all())
        sizes = abs(expected).reshape(-1)
        sizes[~(sizes < inf)] = 0
        is_close = abs(result - expected) <= self._tolerance * sizes.max()
        return bool((is_same | is_close | ((result != result) & (expected != expected))).all())

    def microseconds(self, candidate: Launcher, best_us: float = inf) -> float:
        """The time of one call in a loop, the host's part included."""
        calls = max(1, round(_BURST_US / self._burst(candidate, 1)))
        first = self._burst(candidate, calls)
        return first if first > _HOPELESS * best_us else min(first, *(self._burst(candidate, calls) for _ in range(2)))

    def race(self, candidates: Sequence[Launcher], rounds: int = 5) -> list[float]:
        times = [[self.microseconds(each) for each in candidates] for _ in range(rounds)]
        return [statistics.median(each) for each in zip(*times)]

    def _burst(self, candidate: Launcher, calls: int) -> float:
        library = self._library
        library.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            candidate.run(*self._values)
        library.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls
