"""State that is easy to miss: properties with effects, patched libraries, clocks and classes that pose as others."""

import abc
import builtins
import collections
import copy
import dataclasses
import functools
import logging
import operator
import sys
import time
import types
import typing
import warnings
import weakref

import numpy as np
import pytest

import fusec
from tests.frontend.test_fuse_python import assert_follows
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.tiers_kit import interpreting

X = data(3)
GAIN = 2.0


class Ticker:
    def __init__(self):
        self.count, self.is_negated, self.weight = 0.0, False, X + 5

    @property
    def next(self):
        self.count += 1
        return self.count


def test_a_property_runs_as_often_as_it_does_eagerly():
    def function(x, ticker):
        total = x * ticker.count + ticker.next * ticker.weight - 3 * ticker.next + ticker.count * ticker.weight
        return -total if ticker.is_negated else total

    ours, theirs, interpreted = Ticker(), Ticker(), Interpreted(function)
    for call in range(6):
        ours.is_negated = theirs.is_negated = call % 3 == 1
        assert_same(interpreted(x := data(3, seed=call), ours), function(x, theirs))
        assert ours.count == theirs.count
    assert len(interpreted.traces) == 2
    assert sum(isinstance(each, np.ndarray) for each in interpreted.source.arguments((x, ours), {})) == 2


def test_a_property_that_changes_more_than_its_object(monkeypatch):
    totals, history = {"calls": 0.0}, [1.0]

    class Counter:
        made = 0.0

        @property
        def next(self):
            monkeypatch.setitem(globals(), "GAIN", GAIN + 1)
            totals["calls"] += 1
            Counter.made += 1
            history.append(1.0)
            return 0.0

    def function(x):
        before = GAIN + 2 * totals["calls"] + 4 * Counter.made
        return x * (counter.next + GAIN + 2 * totals["calls"] + 4 * Counter.made - before)

    counter, interpreted = Counter(), Interpreted(function)
    for _ in range(3):
        assert_same(interpreted(X), X * 7)
    with pytest.raises(fusec.FusecError, match="a property changes history"):
        Interpreted(lambda x: x * (counter.next + len(history)))(X)
    with pytest.raises(fusec.FusecError, match="cannot change a list"):
        Interpreted(lambda x: (history.append(2.0), counter.next * x, history.pop())[1])(X)


def test_a_patch_to_a_library(monkeypatch):
    assert_follows(
        lambda x: np.negative(x),
        lambda: monkeypatch.setattr(np, "negative", np.square),
        lambda: monkeypatch.setattr(np, "negative", lambda x: x * GAIN),
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
    )


def test_values_that_the_user_puts_into_a_librarys_module(monkeypatch):
    def put(module, name, value):
        return lambda: monkeypatch.setattr(module, name, value, raising=False)

    weights, options = X.copy(), {"gain": 2.0}
    put(np, "OPTIONS", options)()
    put(builtins, "OFFSET", 1.0)()
    assert_follows(
        lambda x: x * getattr(np, "SCALE", 1) * np.OPTIONS["gain"] + OFFSET,  # noqa: F821
        *[put(np, "SCALE", value) for value in (2, 3, 2.5, weights)],
        lambda: weights.fill(5),
        lambda: options.update(gain=3.0),
        put(builtins, "OFFSET", 2.0),
    )


def test_a_patch_that_pytorch_would_call(monkeypatch):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    for function, holder in ((torch.nn.ReLU(), torch.nn.functional), (lambda x: x.relu(), torch.Tensor)):
        assert_same((interpreted := Interpreted(function))(x), function(x))
        with monkeypatch.context() as patch, pytest.raises(fusec.FusecError, match="relu has been replaced"):
            patch.setattr(holder, "relu", lambda x, **_: x * GAIN)
            interpreted(x)


def test_a_warning_is_given_while_tracing():
    with pytest.warns(UserWarning, match="slow"):
        assert_same(Interpreted(lambda x: warnings.warn("slow", stacklevel=1) or -x)(X), -X)


def test_an_operator_may_give_way_to_the_other_operand():
    class Left:
        def __mul__(self, other):
            return NotImplemented

    class Right:
        def __rmul__(self, other):
            return GAIN

    assert_same(Interpreted(lambda x: Left() * Right() * x)(X), GAIN * X)


@pytest.mark.parametrize(("name", "is_imported"), [("numbers", 0), ("scipy", 0), ("numpy.mine", 0), ("einops", 1)])
def test_a_module_that_is_named_like_a_library(monkeypatch, name, is_imported):
    module = types.ModuleType(name)
    module.__file__ = __file__
    exec("gain = 2.0\ndef scaled(x): return x * gain\nclass Options: offset = 1.0", vars(module))
    if is_imported:
        monkeypatch.setitem(sys.modules, name, module)
    scaled, options = module.scaled, module.Options
    for function in (lambda x: scaled(x), lambda x: x * module.gain):
        assert_follows(function, lambda: setattr(module, "gain", module.gain + 1))
    assert_follows(lambda x: x + options.offset, lambda: setattr(options, "offset", 2.0))


def test_all_that_is_asked_of_a_logger(request):
    logger = logging.getLogger("test_fuse_state.child")
    logger.parent.setLevel(logging.INFO)
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    assert_follows(
        lambda x: x * logging.getLogger(logger.name).isEnabledFor(logging.ERROR) + logger.parent.level + logger.level,
        lambda: logging.disable(logging.ERROR),
        lambda: logger.setLevel(logging.DEBUG),
        lambda: logger.parent.setLevel(logging.ERROR),
    )
    for change in (lambda x: logger.setLevel(0), lambda x: logging.disable(0)):
        with pytest.raises(fusec.FusecError, match="outside"):
            Interpreted(change)(X)


def test_the_class_of_a_named_tuple():
    weights, Pair = X.copy(), collections.namedtuple("Pair", "a b")

    class Term(typing.NamedTuple):
        factor: float
        weight: np.ndarray = weights

    pair = Pair(X + 1, 2.0)
    assert_follows(
        lambda x: x * getattr(pair, "gain", pair.b) + getattr(Pair(*pair), "_offset", pair.a) * Term(1.0).weight,
        lambda: setattr(Pair, "gain", 3.0),
        lambda: setattr(Pair, "_offset", 7.0),
        lambda: setattr(Pair, "_offset", 8.0),
        lambda: weights.fill(5),
    )


class Window:
    """Its subscripts count from the end, and its length is not the array's."""

    shape = (2,)

    def __init__(self):
        self.values = data(3, seed=2) + np.arange(3) * 8

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __getitem__(self, key):
        return self.values[::-1][key]

    def __len__(self):
        return 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * w[0] + w[:] + sum(w) + next(reversed(w)),
        lambda x, w: x * len(w) * w.shape[0] + (w == 1) + np.asarray(w)[0],
        lambda x, w: x * w + np.flip(w) + fusec.einsum("i,i", w, w),
    ],
)
def test_an_object_that_converts_to_an_array_keeps_its_own_ways(function):
    window, fused = Window(), fusec.fuse(function)
    with interpreting():
        for _ in range(2):
            assert_same(fused(X, window), function(X, window))
            window.values = window.values * 2


def test_parts_of_structured_and_object_arrays():
    records, blocks = np.ones(3, [("mass", "f8"), ("charge", "f8")]), np.array([X, X[:2]], object)
    assert_follows(
        lambda x: x * records["mass"] + sum(each.sum() for each in blocks) + blocks[0] * len(blocks),
        lambda: records["mass"].fill(2),
        lambda: blocks.__setitem__(0, X * 5),
    )


@dataclasses.dataclass(slots=True)
class Material:
    moduli: list

    def scaled(self, x, factor):
        return x * self.moduli[0] * factor

    doubled = functools.partialmethod(scaled, factor=2)


def test_slots_deep_copies_and_partial_methods():
    material, pair = Material([2.0]), collections.namedtuple("Pair", "a b")(X, data)

    def function(x):
        shallow, deep = copy.copy(material), copy.deepcopy(material)
        shallow.moduli = [3.0]
        deep.moduli[0] += x
        deep.moduli[0] += copy.deepcopy(pair).a + (Material in type(deep).__mro__) + len(str(Material))
        return shallow.doubled(x) + deep.doubled(x) + material.doubled(x)

    assert_follows(function, lambda: material.moduli.insert(0, 5.0))
    assert material == Material([5.0, 2.0])


def test_copies_getters_and_proxies():
    ticker, items = Ticker(), [1.0]
    proxy, weight = weakref.proxy(ticker), operator.attrgetter("weight")

    def function(x):
        other, longer = copy.copy(ticker), copy.copy(items)
        other.count += 2
        longer.append(4.0)
        return x * other.next * weight(other) + sum(longer) + isinstance(proxy, Ticker)

    assert_follows(function, lambda: setattr(ticker, "count", 5.0), lambda: ticker.weight.fill(2), items.clear)
    assert (ticker.count, items) == (5, [])


def test_a_function_may_time_itself_for_its_log(capsys):
    log = types.SimpleNamespace(stdout=sys.stdout)

    def function(x):
        start = time.perf_counter()
        if start:
            log.stdout.write("%.0f h, " % ((time.perf_counter() - start) / 3600))
        print(f"{(time.perf_counter() - start) / 3600:.0f} h", file=sys.stdout)
        return x * 2

    assert_same(Interpreted(function)(X), X * 2)
    assert capsys.readouterr().out == "0 h, 0 h\n"


@pytest.mark.parametrize(
    "use", [lambda t: t * X, np.sin, float, bool, lambda t: t > 1, lambda t: len(str(t)), lambda t: np.full(3, t)]
)
def test_a_time_cannot_reach_a_result(use):
    with pytest.raises(fusec.FusecError, match=r"time\.time may change"):
        Interpreted(lambda x: x * use(time.time() - 1))(X)


class Labelled(np.ndarray):
    def __array_finalize__(self, source):
        self.scale = getattr(source, "scale", 3.0)


class GainError(Exception):
    def gain(self):
        return GAIN


def through_an_error(x):
    try:
        raise GainError
    except GainError as error:
        return x * error.gain()


class TableError(Exception):
    table = X


class Batches:
    def __init__(self):
        self.buffer = np.zeros(3)

    @property
    def next(self):
        self.buffer += 1
        return self.buffer


def with_a_subclass(x):
    class Doubling(Material):
        def scaled(self, x, factor):
            return 2 * x

    return Doubling([1.0]).scaled(x, 1)


OPTIONS, BATCHES = {"weight": X}, Batches()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * getattr(x[:2], "scale", 1.0), "passes scale on"),
        (through_an_error, "GAIN, which a method of GainError reads"),
        (lambda x: x * TableError.table, "TableError.table may change"),
        (lambda x: x * BATCHES.next + BATCHES.next, "overwrites an array"),
        (with_a_subclass, "define it outside"),
        (lambda x: x * len(str(OPTIONS)), "text is not known"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, message):
    with pytest.raises(fusec.FusecError, match=message):
        Interpreted(function)(X.view(Labelled))


def test_the_attributes_of_an_object_that_converts_to_an_array_are_its_own():
    class Sample:
        mean = 7.0

        def __array__(self, dtype=None, copy=None):
            return X

    sample = Sample()
    assert_same(fusec.fuse(lambda x: x * np.asarray(sample) - sample.mean)(X), X * X - 7)


def test_a_ufunc_that_is_imported_from_cupy():
    ufunc = type("ufunc", (), {"__module__": "cupy._core._kernel", "__call__": None})
    square = ufunc()
    square.__name__ = "cupy_square"
    assert_same(Interpreted(lambda x: square(x))(X), X * X)


def test_classes_that_change_their_answers(monkeypatch):
    class Loud(type):
        def __instancecheck__(cls, value):
            return GAIN > 2

    class Plain:
        pass

    anything, registry, plain = Loud("Anything", (), {}), abc.ABCMeta("Registry", (), {}), Plain()
    assert_follows(
        lambda x: x * (1 + isinstance(x, anything) + isinstance(plain, (int, registry)) + callable(plain)),
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: registry.register(Plain),
        lambda: setattr(Plain, "__call__", lambda self: None),
    )


def test_a_change_to_a_list_or_a_variable_is_refused_at_its_line():
    history, calls = [], 0

    def appending(x):
        doubled = x * 2
        history.append(Ticker().next)
        return doubled

    def counting(x):
        nonlocal calls
        calls += 1
        return x

    for function, line in ((appending, "history.append"), (counting, r"calls \+= 1")):
        with pytest.raises(fusec.FusecError, match=rf"cannot change .*\n +{line}"):
            Interpreted(function)(X)
    assert (history, calls) == ([], 0)
