"""Random graphs, against the evaluator."""

import numpy as np

from fusec.ir.dtypes import DType
from fusec.ir.graph.evaluate import evaluate
from fusec.runtime.interpreter import Declined, chunks
from tests.kits.random_graphs import REAL, random_case


def check(run, seeds, dtypes, **settings):
    """Gives the names of all the steps. CuPy compiles a kernel for most steps, so it gets fewer graphs."""
    steps = set()
    for seed in seeds[:: 10 if run.name.startswith("cupy") and hasattr(run.device.cupy, "__version__") else 1]:
        graph, arguments = random_case(seed, dtypes, **settings)
        try:
            results = run(graph, arguments)
        except Declined as reason:
            assert run.name in ("pytorch-alone", "pytorch-cuda") and "uint" in str(reason), f"seed {seed}"
            continue
        for got, want in zip(results, evaluate(graph, arguments), strict=True):
            np.testing.assert_array_equal(got, want, f"seed {seed}:\n{run.routine.explain()}", strict=True)
        steps.update(run.steps)
    return steps


def test_all_dtypes_and_empty_arrays(run):
    check(run, range(70), list(DType), smallest_extent=0)


def test_scatters_and_puts(run):
    dtypes = [DType.FLOAT32, DType.COMPLEX128, DType.INT16, DType.FLOAT16]
    assert {"scatter", "put"} <= check(run, range(400, 480), dtypes, indexed=True)


def test_misaligned_and_swapped_arrays(run):
    check(run, range(100, 130), [DType.FLOAT32, DType.COMPLEX128, DType.INT16], raw=True)


def test_products_as_matrices(run, monkeypatch):
    monkeypatch.setattr(run.backend, "rates", run.backend.rates._replace(call=0, matrix=0, tile=0, depth=0))
    monkeypatch.setattr(run.backend, "is_small", lambda points: False)
    steps = check(run, range(200, 300), [DType.FLOAT64, DType.COMPLEX64, DType.FLOAT16], largest_extent=8)
    assert steps & {"matmul", "contract"} or run.name == "pytorch-alone"


def test_in_chunks(run, monkeypatch):
    monkeypatch.setattr(run.backend, "cache_bytes", 64)
    monkeypatch.setattr(run.backend, "chunk_bytes", 512)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 1)
    assert "for" in check(run, range(300, 360), REAL, smallest_extent=2)
