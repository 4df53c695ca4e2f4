"""Compares the translation of a function's jaxpr with JAX itself, on the Graph's evaluator."""

import jax
import numpy as np

from fusec.frontend.gradients.source import GradientSource
from fusec.integrations.jax.translation import JaxprSource
from tests.kits.interpreted import Interpreted

# To compile quickly matters more here than to run quickly.
_QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def by_jax(function, *args):
    return jax.tree.map(np.asarray, jax.jit(function, compiler_options=_QUICK)(*args))


def translated(function, *args):
    """The Source, and its flat arguments."""
    closed = jax.make_jaxpr(function)(*args)
    return JaxprSource(closed.jaxpr), [*map(np.asarray, [*closed.consts, *args])]


def evaluated(source, arguments):
    return list(Interpreted(source)(*arguments))


def is_inexact(array):
    return jax.dtypes.issubdtype(array.dtype, np.inexact)


def assert_close(got, want, ulps=16):
    """Zeros must have the same signs if no tolerance is given."""
    for ours, theirs in zip(got, jax.tree.leaves(want), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if not is_inexact(theirs):
            np.testing.assert_array_equal(ours, theirs)
            continue
        bound, wide = ulps * float(jax.numpy.finfo(theirs.dtype).eps), complex if theirs.dtype.kind == "c" else float
        ours, theirs = ours.astype(wide), theirs.astype(wide)
        np.testing.assert_allclose(ours, theirs, rtol=bound, atol=bound)
        if not ulps and wide is float:
            np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))


def check_values(function, *args, ulps=16):
    assert_close(evaluated(*translated(function, *args)), by_jax(function, *args), ulps)


def check_derivatives(function, *args, orders=2, ulps=256):
    """The values, and the gradients of each order. Each is by all inexact arguments, earlier cotangents included."""
    source, given = translated(function, *args)
    skipped, rng = len(given) - len(args), np.random.default_rng(0)
    arrays, stages = list(args), [(lambda *own: jax.tree.leaves(function(*own)), len(args))]
    results = evaluated(source, given)
    got, are_absent = list(results), [False] * len(results)
    for _ in range(orders):
        wrt = [at for at, each in enumerate(arrays) if is_inexact(each) and given[skipped + at] is not None]
        cotangents = [np.asarray(rng.integers(1, 4, each.shape)).astype(each.dtype) for each in results]
        cotangents = [np.zeros_like(each) if is_absent else each for each, is_absent in zip(cotangents, are_absent)]
        places = range(len(given), len(given) + len(cotangents))
        source = GradientSource(source, places, tuple(skipped + at for at in wrt))
        given += [None if is_absent else each for each, is_absent in zip(cotangents, are_absent)]
        arrays += cotangents
        stages.append((_pulled_back(*stages[-1], wrt), len(arrays)))
        # A gradient that no result depends on is an empty vector.
        results = evaluated(source, given)
        are_absent = [each.shape != arrays[at].shape for each, at in zip(results, wrt)]
        results = [np.zeros_like(arrays[at]) if no else each for each, at, no in zip(results, wrt, are_absent)]
        got += results
    assert_close(got, by_jax(lambda *own: [stage(*own[:count]) for stage, count in stages], *arrays), ulps)


def _pulled_back(function, count, wrt):
    """The gradients of a function of so many arguments, with fusec's convention for complex numbers."""

    def gradients(*given):
        def of_wanted(*wanted):
            return function(*[dict(zip(wrt, wanted)).get(at, given[at]) for at in range(count)])

        cotangents = [x.conj() if is_inexact(x) else np.zeros(x.shape, jax.dtypes.float0) for x in given[count:]]
        return [each.conj() for each in jax.vjp(of_wanted, *[given[at] for at in wrt])[1](cotangents)]

    return gradients
