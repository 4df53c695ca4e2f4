"""A fused function reads real objects: it finds what the eager one would, each time, and leaves them as they were."""

import dataclasses
import enum
import functools
import gc
import re
import types
import typing
import weakref

import numpy as np
import pytest

import fusec
from tests.frontend.test_fuse_python import assert_follows
from tests.kits.interpreted import Interpreted, assert_same, data

X, M = data(3), data(3, 4)


class Base:
    shift = 1.0

    def apply(self, x):
        return x + self.shift

    @classmethod
    def make(cls, *args):
        return cls(*args)

    @staticmethod
    def halved(x):
        return x / 2


class Layer(Base):
    __slots__ = ("weight",)

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    @property
    def doubled(self):
        return 2 * self.weight

    @doubled.setter
    def doubled(self, value):
        self.weight = value / 2

    @functools.cached_property
    def squared(self):
        return self.weight**2

    def apply(self, x):
        return super().apply(x) * self.doubled

    def __add__(self, other):
        return type(self)(self.weight + other.weight)


@dataclasses.dataclass(frozen=True)
class State:
    value: np.ndarray
    steps: list = dataclasses.field(default_factory=list)


class Pair(typing.NamedTuple):
    left: np.ndarray
    right: float = 2.0

    def product(self):
        return self.left * self.right


class Options(dict):
    def __getattr__(self, name):
        return self[name]


class Named:
    def __repr__(self):
        return "named"


NAMED = Named()


def test_methods_slots_and_class_attributes(monkeypatch):
    layer = Layer(X + 5)
    assert_follows(
        lambda x: layer.halved(layer.apply(x)) + (layer + layer).weight,
        lambda: setattr(layer, "weight", X * 2),
        lambda: monkeypatch.setattr(Base, "shift", 7.0),
        lambda: setattr(layer, "shift", X),
        lambda: monkeypatch.setattr(Base, "apply", lambda self, x: -x),
        lambda: monkeypatch.setattr(Layer, "doubled", property(lambda self: 5)),
        lambda: monkeypatch.setattr(Layer, "__add__", lambda self, other: self),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Layer.make(x + 1).apply(x) + Layer(x).squared,
        lambda x: (layer := Layer(x), setattr(layer, "doubled", x * 6), layer.weight)[2],
        lambda x: dataclasses.replace(State(x), value=x * 2).value + len(State(x).steps),
        lambda x: sum(getattr(State(x), each.name) is x for each in dataclasses.fields(State)) * x,
        lambda x: Pair(x).product() + Pair(x, 3.0)._replace(left=-x)[0] + sum(Pair(x)),
        lambda x: Options(a=x).a * isinstance(Options(), dict) + types.SimpleNamespace(a=x).a,
        lambda x: x * isinstance(Layer(x), Base | Pair) * (type(Layer(x)) is Layer),
    ],
)
def test_objects_that_the_function_makes(function):
    assert_same(Interpreted(function)(X), function(X))


def test_objects_as_results():
    outside = {"a": State(X)}
    state, pair, table = fusec.fuse(lambda x: (State(x + 1, [x]), Pair(x * 2), outside))(X)
    assert (type(state), type(pair), type(table), type(table["a"])) == (State, Pair, dict, State)
    assert_same((state.value, state.steps[0], pair.product(), table["a"].value), (X + 1, X, X * 4, X))


def test_fresh_objects_of_one_shape_share_a_trace():
    interpreted = Interpreted(lambda state, options, act: act(state.value * options.scale + options["shift"]))
    for n in (1.0, 2.0, 3.0):
        got = interpreted(State(X * n), Options(scale=n, shift=X, junk=object()), lambda y, n=n: y - n)
        assert_same(got, X * n * n + X - n)
    assert len(interpreted.traces) == 1


def test_a_property_runs_only_where_the_function_reads_it():
    runs = []

    class Costly:
        count = 1

        @property
        def total(self):
            runs.append("total")
            return np.sort(X)

        @property
        def shape(self):
            raise AssertionError

    costly = Costly()
    fused = fusec.fuse(lambda x, n: x * costly.total if len(x.shape) == 1 and n > 0 and costly.count > 0 else x)
    for _ in range(20):
        assert_same(fused(X, 1), X * np.sort(X))
    fused(M, 1), fused(X, 0)
    costly.count = 0
    assert_same(fused(X, 1), X)
    assert len(runs) == 20


def test_what_is_read_may_depend_on_shapes_and_numbers():
    weights = [X * n for n in range(40)]
    fused = fusec.fuse(lambda x, n: x.sum() * weights[n + len(x)])
    for n, length in [(0, 1), (1, 1), (1, 2), (0, 1)] * 8:
        assert_same(fused(X[:length], n), X[:length].sum() * weights[n + length])


def test_what_is_read_may_depend_on_the_length_of_a_picked_slice():
    scales = {1: 5.0, 2: 7.0}
    fused = fusec.fuse(function := lambda x, start: (part := x[start : start + 2]) * scales[len(part)])
    for start in (0, 1, 2, 0, 2, 1):
        assert_same(fused(X, start), function(X, start))


def test_a_contraction_that_opt_einsum_has_prepared():
    import opt_einsum

    plain = opt_einsum.contract_expression("i,ij,kj->k", X.shape, M.shape, M.shape)
    with_constants = opt_einsum.contract_expression("i,ij,kj->k", X.shape, M, M, constants=[1, 2])
    assert_same(Interpreted(lambda x: plain(x, M, M) + with_constants(x))(X), 2 * X @ M @ M.T)


def test_a_dispatcher_of_the_standard_library_and_an_enum_of_strings():
    holder, spelling = Layer(X), enum.StrEnum("Spelling", {"SAME": "i->i"})
    scale = functools.singledispatch(lambda x: x)
    scale.register(np.ndarray, lambda x: x * holder.weight)
    assert_follows(
        lambda x: np.einsum(spelling.SAME, scale(x)) + getattr(spelling.SAME, "shift", 0),
        lambda: setattr(holder, "weight", X + 1),
        lambda: scale.register(np.ndarray, lambda x: -x),
        lambda: setattr(spelling.SAME, "shift", 1),
    )


def test_classes_that_have_no_module_of_their_own():
    exec("class Gain:\n    factor = 2\n    def of(self, x): return x * shift", scope := {"shift": 1})
    assert_follows(
        lambda x: scope["Gain"]().of(x) * scope["Gain"].factor,
        lambda: scope.update(shift=5),
        lambda: setattr(scope["Gain"], "factor", 3),
    )


def test_a_tuple_of_the_users_class_is_a_tuple_of_subscripts():
    place = Pair(1, 2)
    assert_same(Interpreted(function := lambda m: m[place] + np.arange(12).reshape(3, 4)[place])(M), function(M))


def test_an_objects_own_text():
    assert_same(Interpreted(lambda x: x * len(f"{Options(a=1)['a']} {Named()} {NAMED}"))(X), X * 13)


def test_a_long_list_can_be_given_to_a_library():
    rows = [X * n for n in range(40)]
    assert_follows(lambda x: np.stack(rows) * x + len([*rows] + rows), rows.pop, rows.reverse)  # noqa: RUF005


@pytest.mark.parametrize("keywords", [{}, {"scale": 2.0}])
def test_a_hot_call_notices_each_change(keywords):
    holder = types.SimpleNamespace(weight=X, name="a", step=np.negative)
    fused = fusec.fuse(function := lambda x, scale=1.0: holder.step(x * holder.weight * len(holder.name) * scale))
    for name, value in [("weight", X * 2), ("name", "abc"), ("step", np.abs), ("weight", M.T), ("weight", 3.0)]:
        for _ in range(20):
            fused(X, **keywords)
        setattr(holder, name, value)
        assert_same(fused(X, **keywords), function(X, **keywords))


def test_two_objects_that_become_one():
    first, second = Layer(X), Layer(X)
    interpreted = Interpreted(lambda a, b: a.weight * len({a, b}))
    assert_same((interpreted(first, second), interpreted(first, first)), (X * 2, X))


def test_nothing_is_kept_alive():
    def make(layer):
        return fusec.fuse(lambda x: x * len(layer.name))

    argument, captured = Layer(X.copy()), Layer(X)
    captured.name = "ab"
    fused, closure = fusec.fuse(lambda layer, x: layer.apply(x)), make(captured)
    for _ in range(20):
        fused(argument, X), closure(X)
    references = [weakref.ref(each) for each in (argument, argument.weight, captured)]
    del argument, captured, closure
    gc.collect()
    assert [each() for each in references] == [None] * 3


@pytest.mark.parametrize(
    "change",
    [
        *("layer.weight = x", "del layer.weight", "layer.doubled = x", "setattr(layer, 'new', 1)", "Layer.shift = 2"),
        *("vars(layer)['new'] = 1", "object.__setattr__(layer, 'weight', x)", "table['a'] = x", "table.pop('a')"),
        *("table.setdefault('b', 1)", "table['rows'].append(x)", "table['rows'][0] = x", "table |= {'b': 1}"),
    ],
)
def test_changes_are_refused_and_not_made(change):
    layer, table, scope = Layer(weight := X.copy()), {"a": 1, "rows": [X.copy()]}, {"Layer": Layer}
    exec(f"def f(x, layer, table):\n    {change}\n    return x", scope)
    with pytest.raises(fusec.FusecError, match=r"line \d"):
        Interpreted(scope["f"])(X, layer, table)
    assert (layer.weight is weight, vars(layer), Layer.shift, [*table], table["a"]) == (True, {}, 1, ["a", "rows"], 1)
    assert_same(tuple(table["rows"]), (X,))


def test_attributes_of_an_array():
    class Tagged(np.ndarray):
        def scaled(self):
            return np.asarray(self) * self.factor

    tagged = X.view(Tagged)
    tagged.factor = 2.0
    assert_follows(
        lambda x: tagged.scaled() + getattr(tagged, "coefficients", x) + hasattr(tagged, "flag"),
        lambda: setattr(tagged, "factor", 3.0),
        lambda: setattr(tagged, "coefficients", X * 5),
        lambda: setattr(tagged, "flag", None),
        lambda: delattr(tagged, "coefficients"),
    )


@pytest.mark.parametrize(
    "array",
    [
        *("m", "m.T", "m[1:]", "m[:, :2]", "m[None]", "m.copy()", "m.T.copy(order='F')", "np.ascontiguousarray(m)"),
        *("np.asfortranarray(m).T", "np.asarray(m, order='F')", "np.zeros((2, 3))", "m @ m.T", "m.astype('f4', 'C')"),
    ],
)
def test_flags(array):
    function = eval(f"lambda m: m * ((a := {array}).flags.c_contiguous + 2 * a.flags['F_CONTIGUOUS'])")
    interpreted = Interpreted(function)
    for m in (M, np.asfortranarray(M), data(3, 8)[:, ::2], M):
        assert_same(interpreted(m), function(m))


def test_flags_of_elementwise_results_and_those_that_are_not_known():
    interpreted = Interpreted(lambda m, other: m * np.exp(m * 2 + other).flags.f_contiguous)
    assert_same((interpreted(M, M), interpreted(M.T, M.T)), (M * 0, M.T))
    with pytest.raises(fusec.FusecError, match="how this array would lie in memory"):
        interpreted(M, np.asfortranarray(M))


def test_inputs_are_named_as_the_user_writes_them():
    eris = types.SimpleNamespace(blocks={"ov": X}, layers=[Layer(X)])
    source = Interpreted(lambda x, state: x + state.value + eris.blocks["ov"] + eris.layers[0].weight).source
    names = [step.name for step in source.arguments((X, State(X)), {})[-1].steps if step.kind is np.ndarray]
    assert names == ["x", "state.value", "eris.blocks['ov']", "eris.layers[0].weight"]


def test_a_compiled_extension_is_refused_at_the_users_line():
    lib = pytest.importorskip("pyscf.lib")
    with pytest.raises(fusec.FusecError, match=re.escape(f'File "{__file__}"') + r".*met in \w+"):
        Interpreted(lambda x: lib.unpack_tril(x))(X)


@pytest.mark.filterwarnings("ignore")
def test_pyscfs_coupled_cluster_step():
    rccsd = pytest.importorskip("pyscf.cc.rccsd")
    from benchmarks.objects import amplitudes, fused_update_amps

    solver, t1, t2, eris = arguments = amplitudes("sto-3g")
    for solver.level_shift, solver.cc2 in [(0.0, False), (0.5, True)]:
        eris.ovov = eris.ovov * 2
        want = rccsd.update_amps(solver, t1, t2, eris)
        with fused_update_amps() as fused:
            assert_same(Interpreted(fused.source)(*arguments), want, tolerance=100)


def test_super_looks_along_the_bases_of_a_class():
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

        @classmethod
        def of(cls, value):
            return cls(value, 2)

    class Doubled(Pair):
        @classmethod
        def of(cls, value):
            return super().of(2 * value)

    def function(x):
        return (pair := Doubled.of(x))[0] + pair[1] * isinstance(pair, Doubled)

    assert_same(Interpreted(function)(np.ones(3)), function(np.ones(3)))
