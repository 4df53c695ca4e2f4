"""Runs a Source on the Graph's evaluator, so that front ends can be tested broadly without compiling."""

import sys
from dataclasses import replace

import numpy as np

from fusec.errors import FusecIndexError
from fusec.frontend.casting import as_dtype
from fusec.frontend.source import ArrayType
from fusec.frontend.tracing import TracedFunction
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.graph.verifier import verify
from fusec.runtime.dispatch.signatures import signature


def is_array(value):
    return isinstance(value, np.ndarray | getattr(sys.modules.get("torch"), "Tensor", np.ndarray))


def as_numpy(value):
    """A tensor as a NumPy array of the same dtype. Anything else stays as it is."""
    if not hasattr(value, "numpy"):
        return value
    dtype = as_dtype(value.dtype)
    return (value.float() if dtype.is_half else value).numpy(force=True).astype(dtype.numpy)


def described(value):
    return ArrayType(as_dtype(value.dtype), tuple(value.shape)) if is_array(value) else value


def evaluate_checked(traced, values):
    """The graph's results, unless one of its checks fails."""
    graph, count = traced.graph, len(traced.checks)
    results = evaluate(replace(graph, outputs=(*(check.failed for check in traced.checks), *graph.outputs)), values)
    for check, has_failed in zip(traced.checks, results):
        if has_failed:
            raise FusecIndexError(check.message)
    return results[count:]


class Interpreted:
    """Shares traces between calls by the runtime's rule. `traces` has them all. `out` is read, but not written."""

    def __init__(self, source):
        self.source = TracedFunction(source) if callable(source) else source
        self.traces, self._pinned, self._known = [], set(), {}

    def __call__(self, *args, out=None, **kwargs):
        arguments = self.source.arguments(args, kwargs)
        outs = [] if out is None else list(out) if isinstance(out, tuple) else [out]
        given = [*arguments, *outs]
        fitting = (each for each in self._known.get(self._key(given), ()) if not each.picked.compiled_test()(given))
        if not (traced := next(fitting, None)):
            traced = self.source.trace([*map(described, arguments)], [*map(described, outs)] or None)
            verify(traced.graph)
            self.traces.append(traced)
            self._pinned.update(traced.pinned)
            self._known.setdefault(self._key(given), []).append(traced)
        values = traced.inputs([as_numpy(each) if at in traced.feeds else each for at, each in enumerate(given)])
        results = evaluate_checked(traced.without_stores(), values)
        for write, value in zip(traced.writes[::-1], results[::-1]):
            array = given[write.position]
            array[...] = (
                value
                if isinstance(array, np.ndarray)
                else array.new_tensor(value.astype(write.whole.dtype.arithmetic.numpy))
            )
        return traced.results(results, given)

    def _key(self, given):
        return signature(given, self._pinned)[0]


def data(*shape, dtype="f8", seed=0):
    """Small whole numbers, none of them zero, so that sums and products are exact in any order."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.integers(1, 4, shape) * rng.choice([-1, 1], shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values > 0 if np.dtype(dtype).kind == "b" else values).astype(dtype)


def assert_same(got, want, tolerance=0.0):
    if isinstance(want, tuple | list):
        assert isinstance(got, tuple | list)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
        return
    got, want = np.asarray(as_numpy(got)), np.asarray(as_numpy(want))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if tolerance and want.dtype.kind in "fc":
        bound = tolerance * np.finfo(want.dtype).eps
        np.testing.assert_allclose(got, want, rtol=bound, atol=bound)
    else:
        np.testing.assert_array_equal(got, want)
