"""A batched random Graph gives what its members give one by one, and its kernels give that too."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fusec.frontend.batching import BatchedSource
from fusec.frontend.source import ArrayType, Traced
from fusec.ir.graph import Tensor
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.graph.verifier import verify
from tests.kits.random_graphs import random_case, with_views
from tests.passes.test_schedules import DTYPES, TARGETS, check, emulated


def batched_case(seed):
    """The batched graph, its arguments, and the results that it must have."""
    graph, arguments = random_case(seed, DTYPES[seed % 3], largest_volume=500, steps=4, indexed=seed % 2 == 1)
    generator, count = np.random.default_rng(seed), 1 + seed % 4
    places = [at for at, each in enumerate(graph.inputs) if isinstance(each, Tensor)]
    axes = {at: int(generator.integers(arguments[at].ndim + 1)) for at in places if generator.random() < 0.6}
    axes = axes or {places[0]: 0}
    members = [[np.roll(each, n) if at in axes else each for at, each in enumerate(arguments)] for n in range(count)]
    given = [np.stack(own, axes[at]) if at in axes else own[0] for at, own in enumerate(zip(*members))]
    single = SimpleNamespace(trace=lambda *_: Traced(replace(graph, views={}), tuple(range(len(arguments)))))
    types = [ArrayType(each.dtype, np.shape(value)) for each, value in zip(graph.inputs, given)]
    batched = BatchedSource(single, tuple(map(axes.get, range(len(given))))).trace(types, None).graph
    return batched, given, [*map(np.stack, zip(*[evaluate(graph, each) for each in members]))]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    graph, given, expected = batched_case(seed)
    verify(graph)
    for got, want in zip(evaluate(graph, given), expected, strict=True):
        np.testing.assert_array_equal(got, want)
    if seed < 8:
        check(with_views(graph, given), given, emulated, TARGETS["sm_90"], seed)
