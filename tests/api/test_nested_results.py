"""A fused function gives its results in the structure that it has eagerly."""

import dataclasses
from collections import OrderedDict, defaultdict
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

import fusec
from tests.kits.interpreted import Interpreted, as_numpy, data
from tests.kits.tiers_kit import interpreting

X = data(3, 4)
ODD_KEY = "'}; raise SystemExit #\n*given"


class Pair(NamedTuple):
    first: Any
    second: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: Any
    name: str = "frozen"


@dataclasses.dataclass
class Doubling:
    value: Any

    def __post_init__(self):
        self.value = self.value * 2
        self.total = self.value.sum()


def everything(x):
    return {"sum": x.sum(), ODD_KEY: [x * 2, None, (Pair(x + 1),)], (1, 2): "text", 3: x.shape, None: []}


def assert_alike(got, want, get=as_numpy):
    if hasattr(type(want), "dtype"):
        np.testing.assert_array_equal(get(got), as_numpy(want))
        return
    assert type(got) is type(want)
    if dataclasses.is_dataclass(want) or isinstance(want, SimpleNamespace):
        got, want = (vars(each) if hasattr(each, "__dict__") else dataclasses.asdict(each) for each in (got, want))
    if isinstance(want, dict):
        assert [*got] == [*want]
        assert getattr(got, "default_factory", None) is getattr(want, "default_factory", None)
        got, want = [*got.values()], [*want.values()]
    if isinstance(want, tuple | list):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair, get)
    else:
        assert got == want


@pytest.mark.parametrize(
    "function",
    [
        everything,
        lambda x: [x + 1],
        lambda x: None,
        lambda x: len(x),
        lambda x: (x, Frozen),
        lambda x: {"a": [], "b": (None, 0.5)},
        lambda x: (x + 1, None),
        lambda x: (x + 1, 3, 0.5, True, x.dtype, len(x), (), {}),
        lambda x: Frozen([x + 1]),
        lambda x: Doubling(x),
        lambda x: OrderedDict(b=x + 1, a=x),
        lambda x: defaultdict(list, a=[x, x]),
        lambda x: SimpleNamespace(y=x + 1, inner=SimpleNamespace(z=None)),
    ],
)
def test_the_structure_is_the_eager_one(function):
    assert_alike(Interpreted(function)(X), function(X))
    with interpreting():
        assert_alike(fusec.fuse(function)(X), function(X))


def test_each_warm_call_gives_containers_of_its_own(device, tier):
    fused, x = fusec.fuse(everything), device.put(X)
    for call in [fused] * 3 + [fused.plan(x)] * 3 * (tier == "compiled"):
        got = call(x)
        assert_alike(got, everything(X), lambda each: each if np.isscalar(each) else device.get(each))
        got[None].append(1)
        got[ODD_KEY].clear()


def test_numbers_among_the_results_follow_the_arguments():
    def function(x, n, scale):
        return {n: x * scale, "next": n + 1, "scale": scale / 2}

    with interpreting():
        fused, interpreted = fusec.fuse(function), Interpreted(function)
        for n, scale in [(1, 2.0), (1, 3.0), (2, 3.0), (1, 2.0)]:
            assert_alike(fused(X, n, scale), function(X, n, scale))
            assert_alike(interpreted(X, n, scale), function(X, n, scale))
    assert len(interpreted.traces) == 2


def test_out_has_one_array_for_each_in_order(tier):
    out = np.empty(()), np.empty_like(X), np.empty_like(X)
    assert fusec.fuse(everything)(X, out=out) is out
    assert_alike(out, (X.sum(), X * 2, X + 1))


def test_a_fused_function_gives_its_structure_inside_another():
    inner = fusec.fuse(everything)

    def outer(x):
        results = inner(x)
        return results[ODD_KEY][2][0].first * results["sum"], results[3], results[ODD_KEY][1]

    assert_alike(Interpreted(outer)(X), ((X + 1) * X.sum(), X.shape, None))


def test_vjp_takes_a_cotangent_for_each_array():
    with interpreting():
        gradient = fusec.vjp(everything, 0)(X, 5.0, X, np.ones_like(X))
    assert_alike(gradient, 5 + 2 * X + 1)


def holding_itself(x):
    results = [x]
    results.append(results)
    return results


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, {1}), "cannot return a set"),
        (lambda x: (x, (each for each in x)), "cannot return a generator"),
        (holding_itself, "holds itself"),
    ],
)
def test_what_cannot_be_returned_is_refused(function, message):
    with pytest.raises(fusec.FusecError, match=message):
        fusec.fuse(function)(X)


def test_arrays_of_jax():
    jax = pytest.importorskip("jax")
    with interpreting():
        got = fusec.fuse(everything)(jax.numpy.asarray(X, "float32"))
    assert isinstance(got["sum"], jax.Array)
    assert isinstance(got[ODD_KEY][2][0].first, jax.Array)
    assert_alike(got, everything(X), np.asarray)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_tensors_and_their_gradients(is_compiled):
    torch = pytest.importorskip("torch")

    def function(x, s=1.0):
        return everything(x), torch.return_types.max((x * 3, x > 0)), -s

    fused, x = fusec.fuse(function), torch.tensor(X, requires_grad=True)
    call = torch.compile(lambda x, s: fused(x, s), backend="aot_eager", fullgraph=True) if is_compiled else fused
    with interpreting():
        got = call(x, 2.0)
        assert_alike(got, function(x, 2.0))
        (got[0]["sum"] + got[0][ODD_KEY][0].sum() + got[1].values.sum()).backward()
    assert_alike(x.grad, np.full_like(X, 6))


def test_numba_takes_tuples_and_refuses_dicts():
    numba = pytest.importorskip("numba")
    tuples = fusec.fuse(lambda x, s: (None, [Pair(x + 1, s / 2)])).plan(X, 1.0)
    assert_alike(numba.njit(lambda x: tuples(x, 6.0))(X), (None, (Pair(X + 1, 3.0),)))
    mapping = fusec.fuse(lambda x: {"y": x + 1}).plan(X)
    with pytest.raises(numba.TypingError, match="results are in a dict"):
        numba.njit(lambda x: mapping(x))(X)
