"""A plugin for pytest that makes NumPy's and opt_einsum's own tests run on fusec. `make test-conformance` uses it."""

import re
import traceback
from collections import Counter
from contextlib import nullcontext
from functools import wraps
from importlib import import_module

import numpy as np
import pytest

import fusec
from tests.conformance.differences import DIFFERENCES
from tests.kits.tiers_kit import interpreting

NUMPYS_EINSUM = np.einsum
BY_TEST = {test: difference for difference in DIFFERENCES for test in difference.tests}
calls = Counter()


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["interpreted", "compiled"], default="interpreted")
    parser.addoption("--every", type=int, default=1, help="of each test's cases, run only every n-th")


def pytest_configure(config):
    """NumPy's tests take `einsum` as they are collected, so it is replaced before that."""
    patch, contraction = pytest.MonkeyPatch(), import_module("opt_einsum.contract")
    config.add_cleanup(patch.undo)
    parse_backend = contraction.parse_backend

    def fusec_for_numpy(arrays, backend):
        return "fusec" if (found := parse_backend(arrays, backend)) == "numpy" else found

    # Under `optimize=False`, which gives its tests their expected values, opt_einsum still calls NumPy's own.
    patch.setattr(contraction, "parse_backend", fusec_for_numpy)
    for name in ("einsum", "tensordot", "transpose"):
        patch.setattr(fusec, name, counted(getattr(fusec, name)))
    patch.setattr(np, "einsum", checked_einsum)


def counted(function):
    @wraps(function)
    def call(*args, **kwargs):
        calls[function.__name__] += 1
        return function(*args, **kwargs)

    return call


@wraps(NUMPYS_EINSUM)
def checked_einsum(*args, **kwargs):
    """Many of NumPy's tests compare one einsum with another, so each result is also compared with NumPy's own."""
    got = fusec.einsum(*args, **kwargs)
    if kwargs.get("out") is not None:  # it may have overwritten an operand
        return got
    try:
        wanted = NUMPYS_EINSUM(*args, **kwargs | {"optimize": False})
    except (ValueError, TypeError):  # the test itself says whether fusec should have raised too
        return got
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if got.dtype.kind not in "fc":
        assert np.array_equal(got, wanted)
    elif got.dtype != np.float16:  # NumPy sums partly in half precision
        assert np.allclose(got, wanted, rtol=np.finfo(got.dtype).eps ** 0.5, atol=0)
    return got


def pytest_collection_modifyitems(config, items):
    seen, kept = Counter(), []
    for item in items:
        if seen[item.function] % config.getoption("every") == 0:
            kept.append(item)
        seen[item.function] += 1
    items[:] = kept


@pytest.fixture(scope="session", autouse=True)
def chosen_tier(request, tmp_path_factory):
    is_interpreted = request.config.getoption("tier") == "interpreted"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("FUSEC_JIT", "wait")
        with interpreting() if is_interpreted else nullcontext():
            yield
    assert calls, "the tests did not reach fusec"
    assert bool(fusec.cache_info().interpreted) == is_interpreted


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test of a documented difference must fail, and for that reason."""
    if not (difference := BY_TEST.get(item.name)):
        return (yield)
    try:
        yield
    except Exception as error:
        if re.search(difference.error, "".join(traceback.format_exception(error))):
            pytest.xfail(f"a documented difference: {difference.row}")
        raise
    pytest.fail(f"this test passes, so it is no longer one of the difference '{difference.row}'")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"calls of fusec: {', '.join(f'{count} of {name}' for name, count in calls.items())}")
