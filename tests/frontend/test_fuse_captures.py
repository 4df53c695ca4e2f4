"""What a fused function takes from enclosing scopes is right on every call, or refused; and the tracer's errors."""

import collections
import dataclasses
import functools
import logging
import random
import re
import threading
import time
import types

import numpy as np
import pytest

import fusec
from fusec.frontend.tracing import recording
from fusec.frontend.tracing.capture import readers
from tests.kits.interpreted import Interpreted, assert_same, data

X = data(3)


def check_changes(function, *changes, traces=None):
    interpreted = Interpreted(function)
    previous = None
    for change in (lambda: None, *changes):
        change()
        want = function(X)
        assert not np.array_equal(want, previous)
        assert_same(interpreted(X), previous := want)
    assert traces in (None, len(interpreted.traces))


def module_of(text, **names):
    module = types.ModuleType("settings")
    vars(module).update(names, np=np)
    exec(text, vars(module))
    return module


def test_global_numbers_and_arrays_need_no_new_trace():
    module = module_of("scale = 2.0; w = np.ones(3)\ndef f(x): return x * (scale + 1) + np.sqrt(w)[::-1] * w[0]")
    changes = [lambda: setattr(module, "scale", 5.0), lambda: module.w.fill(4), lambda: setattr(module, "w", X * X)]
    check_changes(module.f, *changes, traces=1)


def test_globals_that_change_kind():
    module = module_of("c = 2.0\ndef f(x): return abs(x) * c")
    values = [1j, data(2, 3), 3, [1, 2, 5]]
    changes = [functools.partial(setattr, module, "c", value) for value in values]
    check_changes(module.f, *changes, lambda: setattr(module, "abs", np.negative))


def test_closure_variables():
    count, mode = 1, "sum"

    def change(*values):
        nonlocal count, mode
        count, mode = values

    check_changes(lambda x: getattr(np, mode)(x[:count] + 5), lambda: change(3, "sum"), lambda: change(3, "max"))


def test_helpers_and_their_modules():
    module = module_of("k = 2\ndef power(x, n): return x * k if n == 0 else x * power(x, n - 1)")
    redefine = functools.partial(exec, "def power(x, n, c=[7]): return x + c[0]", vars(module))
    changes = [lambda: setattr(module, "k", 3), redefine, lambda: module.power.__defaults__[0].insert(0, 9)]
    check_changes(lambda x: [module.power(row, 2) for row in [x]][0], *changes)  # noqa: RUF015


def test_containers():
    point = collections.namedtuple("Point", "x y")
    table = {"terms": [1.0], "names": {"a"}, "part": slice(0, 3), "point": point(1, 2)}

    def function(x):
        x = x + sum(table["terms"]) + len(table["names"]) + table.get("more", 0)
        return x[table["part"]] * point(*table["point"]).x * table["point"].y

    check_changes(
        function,
        lambda: table["terms"].append(X),
        lambda: table["terms"].__setitem__(0, 4.0),
        lambda: table["names"].add("b"),
        lambda: table.update(more=1),
        lambda: table.update(part=slice(1, None)),
        lambda: table.update(point=point(3, 5)),
    )


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    config: types.SimpleNamespace
    gain = 1

    @property
    def doubled(self):
        return 2 * self.weight

    def shifted(self, x):
        return x + getattr(self.config, "shift", 0)

    def __call__(self, x):
        return self.shifted(x) * self.doubled * self.config.scale * Layer.gain


def test_objects_methods_and_properties(monkeypatch):
    layer = Layer(np.ones(3), types.SimpleNamespace(scale=2.0))
    check_changes(
        functools.partial(lambda model, x: model(x), layer),
        lambda: setattr(layer.config, "scale", 3.0),
        lambda: layer.weight.fill(5),
        lambda: setattr(layer.config, "shift", 1),
        lambda: setattr(layer, "config", types.SimpleNamespace(scale=7.0)),
        lambda: monkeypatch.setattr(Layer, "gain", 2),
        lambda: monkeypatch.setattr(Layer, "shifted", lambda self, x: x - 1),
    )


def test_only_attributes_that_the_code_names_become_arguments():
    record = dataclasses.make_dataclass("Record", ["used", "unused"])(3.0, X)
    assert Interpreted(lambda x: x * record.used).source.arguments((X,), {})[1:-1] == (3.0,)


def test_an_object_as_an_argument():
    layer, interpreted = Layer(np.ones(3), types.SimpleNamespace(scale=2.0)), Interpreted(Layer.__call__)
    for layer.config.scale in (2.0, 3.0):
        assert_same(interpreted(layer, X), layer(X))
    assert len(interpreted.traces) == 1


def test_what_a_nested_fused_or_decorated_function_captures():
    scales = [2.0]
    inner = fusec.fuse(lambda x: x * scales[0])
    cached = functools.cache(lambda n: scales[0] * n)
    interpreted = Interpreted(lambda x: inner(x) + cached(1))
    for scales[0] in (2.0, 3.0):
        cached.cache_clear()
        assert_same(interpreted(X), (X + 1) * scales[0])


def test_a_large_package_on_a_path_not_taken_does_no_harm():
    import lark

    check_changes(lambda x: x + 1 if x.ndim else lark.Lark("").parse(lark.load_grammar.load_grammar(x)))


def test_of_a_large_table_only_what_is_used_is_read():
    tables = [[float(row + column) for column in range(4000)] for row in range(20)]
    registry = types.SimpleNamespace(tables=tables, named={f"w{n}": X * n for n in range(1000)})
    interpreted = Interpreted(lambda x: x + registry.tables[-1][2] * registry.named["w2"])
    assert_same(interpreted(X), 43 * X)
    assert len(interpreted.source.arguments((X,), {})[-1].steps) < 20


def test_a_missing_attribute_can_be_supplied():
    config = types.SimpleNamespace()
    interpreted = Interpreted(lambda x: x * config.scale)
    with pytest.raises(fusec.FusecError, match="has no attribute scale"):
        interpreted(X)
    config.scale = 2
    assert_same(interpreted(X), 2 * X)


def test_an_error_shows_the_line_of_the_helper():
    def helper(x):
        return 1 + np.sort(x)

    with pytest.raises(fusec.FusecError) as caught:
        Interpreted(lambda x: helper(x))(X)
    assert str(caught.value) == (
        f'File "{__file__}", line {helper.__code__.co_firstlineno + 1}, in helper: '
        "numpy.sort cannot be traced: it sorts, which kernels do not do. Use max() or argmax(), or "
        "call it outside the fused function\n"
        "    return 1 + np.sort(x)\n"
        "               ^"
    )


def test_the_users_own_errors_pass_through():
    def function(x):
        raise KeyError(x.shape)

    with pytest.raises(KeyError):
        Interpreted(function)(X)


REFUSALS = [
    (TypeError, "return x if x.sum() > 0 else -x", "cannot branch on an array's values"),
    (TypeError, "return x * float(x[0, 0])", "values are not known while tracing"),
    (TypeError, "return np.vectorize(abs)(x)", "this call needs an array's values"),
    (TypeError, "return np.linalg.inv(x)", "numpy.linalg.inv cannot be traced"),
    (TypeError, "return x.item()", "the array attribute .item cannot be traced"),
    (TypeError, "x.shape = (6,)", "assigning to .shape"),
    (TypeError, "return len(x.sum())", "a 0-d array has no length"),
    (TypeError, "t = x + 1; u = t.reshape(-1); t += 1; return u", "may share memory"),
    (ValueError, "np.broadcast_to(x[0] + 1, (2, 3))[0:] = x", "NumPy makes this view read-only"),
    (TypeError, "t = x.astype(int); t += 0.5", "a float64 result cannot be stored in place in a int64 array"),
    (ValueError, "t = x[0] + 1; t += x", "a result of shape (2, 3) cannot be stored in an array of shape (3,)"),
    (TypeError, "fusec.einsum('ij->j', x, out=[0.0] * 3)", "out must be an argument, or a temporary"),
    (TypeError, "return x + np.random.rand()", "numpy.random may change between calls"),
    (TypeError, "return x + rng.normal()", "may change between calls"),
    (TypeError, "return x + random.random()", "random may change between calls"),
    (TypeError, "return x + time.time()", "time may change between calls"),
    (TypeError, "return x + next(numbers)", "numbers may change between calls"),
    (TypeError, "Layer.gain = 2", "cannot change the class Layer"),
    (TypeError, "return quiet(x)", "may change between calls"),
    (TypeError, "import time; return x * time.time()", "time.time may change"),
    (TypeError, "global n; n = 3; return x", "cannot change a global variable"),
    (TypeError, "log.append(1); return x", "cannot change a list from outside"),
    (TypeError, "config.scale = 1", "cannot change this SimpleNamespace object"),
    (TypeError, "return x + None", "expected an array or a number, not None"),
    (ValueError, "return x + x.T", "shapes (2, 3) and (3, 2) do not broadcast: axis -2 is 2 and 3"),
    (ValueError, "return x @ x", "the summed axis is 3 in the first operand but 2 in the second"),
    (ValueError, "return x @ 2", "at least one dimension"),
    (ValueError, "return np.tensordot(x, x, ([0, 1], [0]))", "cannot pair 2 axes with 1"),
    (ValueError, "return np.einsum('ij,jk', x, x)", "index j is 3 in operand 0 but 2 in operand 1"),
    (ValueError, "return x.sum(2)", "axis 2 is out of range for an array of 2 dimension(s)"),
    (ValueError, "return x.sum((0, -2))", "an axis is repeated"),
    (ValueError, "return x[:0].max(0)", "no maximum of an empty axis"),
    (ValueError, "return (x * 1j).min()", "no minimum of complex numbers"),
    (ValueError, "return x.transpose(0)", "1 axes cannot order"),
    (ValueError, "return x.squeeze(0)", "its extent is not 1"),
    (ValueError, "return x.reshape(4, -1)", "shape (2, 3) cannot be reshaped to (4, -1)"),
    (ValueError, "return x.ravel('K')", "depends on strides"),
    (ValueError, "return np.broadcast_to(x, (3,))", "cannot be broadcast to (3,)"),
    (ValueError, "return np.full(-1, 0.0)", "cannot fill an array of shape (-1,)"),
    (ValueError, "return np.concatenate([x, x.T])", "cannot be joined along axis 0"),
    (ValueError, "return x[2]", "index 2 is out of range for axis 0"),
    (ValueError, "return x[0, 0, 0]", "too many indices"),
    (ValueError, "return x[(None,) * 63]", "65 dimensions; the limit is 64"),
    (TypeError, "return x[x > 0]", "indexing with a bool array"),
    (TypeError, "return x[True]", "indexing with True or False"),
    (TypeError, "return x & x", "bitwise_and is not defined for float64 and float64"),
    (TypeError, "return x * 1j < 0", "use the real and imaginary parts"),
    (TypeError, "return np.reciprocal(x.astype(int))", "write 1 / x"),
    (TypeError, "return np.nextafter(x.astype('f2'), 9)", "nextafter of halves"),
    (TypeError, "return x.astype('f4', casting='safe')", "float64 cannot be cast to float32"),
    (ValueError, "return x.astype('i1') + 300", "300 does not fit int8"),
    (ValueError, "return x.astype(int) ** -1", "negative integer power"),
]


@pytest.mark.parametrize(("error", "body", "message"), REFUSALS)
def test_refusals(error, body, message):
    names = {"fusec": fusec, "random": random, "time": time, "rng": np.random.default_rng(0), "numbers": iter([1])}
    names |= {"Layer": Layer, "quiet": np.errstate(all="ignore")(lambda x: x)}
    module = module_of(f"def f(x):\n    {body}", **names, w=np.ones(3), log=[], config=types.SimpleNamespace(scale=2))
    with pytest.raises(error, match=re.escape(message)) as caught:
        Interpreted(module.f)(data(2, 3))
    assert isinstance(caught.value, fusec.FusecError)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"y": X}, "unexpected keyword argument 'y'"),
        ({"out": (X, X)}, "has 1 result(s), but out has 2"),
        ({"out": X[:2]}, "result 0 has shape (3,), but its out has shape (2,)"),
        ({"out": X.astype(int)}, "result 0 is float64, which its int64 out cannot hold"),
    ],
)
def test_wrong_calls(kwargs, message):
    with pytest.raises(fusec.FusecError, match=re.escape(message)):
        Interpreted(lambda x: x + 1)(X, **kwargs)


def test_limits(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    monkeypatch.setattr(recording, "MAX_STEPS", 500)
    with pytest.raises(fusec.FusecError, match="more than 500 array operations"):
        Interpreted(endless)(X)
    monkeypatch.setattr(readers, "MAX_READS", 100)
    table = ["name"] * 200
    with pytest.raises(fusec.FusecError, match="more than 100 Python objects"):
        Interpreted(lambda x: x * len(set(table)))(X)


def test_threads_trace_at_once(monkeypatch):
    barrier, results, logger = threading.Barrier(2), {}, logging.getLogger("test_threads_trace_at_once")
    monkeypatch.setattr(logger, "filters", [lambda record: barrier.wait(10) < 0])  # logging runs as it is

    def function(x):
        doubled = x * 2
        logger.error("halfway")
        return doubled + x

    def job(n):
        results[n] = Interpreted(function)(data(n))

    threads = [threading.Thread(target=job, args=(n,)) for n in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same((results[2], results[3]), (3 * data(2), 3 * data(3)))
