"""A jaxpr's Graph gives JAX's own values and derivatives, or else is refused by a primitive's name."""

# ruff: noqa: E402

import re
from types import SimpleNamespace

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax import lax, nn
from jax.extend import core

from fusec.api.function import Function
from fusec.errors import CompilerFault, FusecTypeError
from fusec.frontend.gradients.source import GradientSource
from fusec.frontend.modes import tensors_on
from fusec.frontend.source import DIFFERENTIATING
from fusec.integrations.jax.translation import JaxprSource
from fusec.integrations.jax.translation.running import RULES
from fusec.runtime.options import Options
from tests.kits import jax_cases as cases
from tests.kits.interpreted import described
from tests.kits.jaxprs import assert_close, by_jax, check_derivatives, check_values, evaluated, translated

X = np.array([[1, -2, 0, 3, 3], [2, 1, 1, -1, 0], [-3, 1, 2, 2, -2], [1, 3, -1, 0, 2]], float)
I = np.array([1, -1, 7, 2, 1, -9], np.int32)  # noqa: E741
Z = (X[:2, :3] + 0.5) / 4 + 1j * (X[2:, :3] + 0.25) / 4


@pytest.fixture(autouse=True)
def on_the_cpu_with_x64():
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(True):
        yield


def pairs(dtype):
    if np.dtype(dtype).kind in "iu":
        values = np.array([0, 1, 2, 7, 8, 31, 32, 64, -1, -7, np.iinfo(dtype).min, np.iinfo(dtype).max])
    else:
        values = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3.3, 300, -5e9, 2.0**31, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        return np.meshgrid(*[values.astype(dtype)] * 2, indexing="ij")


def together(table):
    """JAX then compiles only once."""
    return lambda *arrays: [function(*arrays) for function in table.values()]


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_special_values(dtype):
    with jax.enable_x64(dtype == "float64"):
        check_values(together(cases.OF_FLOATS), *pairs(dtype), ulps=0)
        check_values(together(cases.ROUNDED), *pairs(dtype), ulps=2 if dtype == "bfloat16" else 256)


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integers(dtype):
    with jax.enable_x64(False):
        check_values(together(cases.OF_INTEGERS), *pairs(dtype), ulps=0)


@pytest.mark.parametrize("name", cases.DIFFERENTIATED)
def test_values_and_two_derivatives(name):
    check_derivatives(cases.DIFFERENTIATED[name], X, I, ulps=4096)


def test_what_has_no_gradient():
    with jax.enable_x64(False):
        check_values(together(cases.UNDIFFERENTIATED), X.astype("f4"), I, ulps=0)


def test_complex_numbers():
    check_derivatives(together(cases.OF_COMPLEX), Z, orders=1, ulps=4096)


def test_a_rule_that_calls_its_function_is_followed_to_any_order():
    check_derivatives(cases.ruled(jnp.sin, lambda y, x, t: y * y * t), X[0], orders=3)


def test_a_slope_is_never_traced_for_an_unknown_number_of_derivatives():
    token = DIFFERENTIATING.set(True)
    try:
        with pytest.raises(CompilerFault, match="each order of derivative"):
            trace_of(nn.softplus, X)
    finally:
        DIFFERENTIATING.reset(token)


def test_a_subscript_that_breaks_its_promise_has_no_gradient():
    check_derivatives(lambda x, i: x[i] ** 2, X, I, orders=1)


def test_each_step_in_halves_is_rounded():
    x = (X / 7).astype(jnp.bfloat16)
    assert_close(evaluated(*translated(lambda x: (x * x + x) * x, x)), [(x * x + x) * x], ulps=0)


def names_in(jaxpr):
    return {each.primitive.name for each in jaxpr.eqns}.union(*map(names_in, core.subjaxprs(jaxpr)))


def test_every_primitive_has_a_case():
    floats, integers = pairs("f8"), pairs("i4")
    tables = [
        (cases.OF_FLOATS, floats),
        (cases.ROUNDED, floats),
        (cases.OF_INTEGERS, integers),
        (cases.OF_COMPLEX, [Z]),
    ]
    tables += [(cases.DIFFERENTIATED, [X, I]), (cases.UNDIFFERENTIATED, [X, I])]
    met = set().union(*[names_in(jax.make_jaxpr(together(table))(*arrays).jaxpr) for table, arrays in tables])
    in_tests_below = {"custom_vjp_call", "fusec_call", "pvary", "sharding_constraint", "reshard"}
    in_some_versions = {"call_hi_primitive", "empty", "empty2", "log2", "one_minus_square", "stage"}
    assert RULES.keys() - met - in_some_versions == in_tests_below


def test_shardings_change_nothing():
    kinds = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
    auto, explicit = (jax.make_mesh((1,), ("d",), (kind,), devices=jax.devices("cpu")[:1]) for kind in kinds)
    rows, found = jax.P("d"), []

    def placed(x):
        return lax.with_sharding_constraint(x, jax.NamedSharding(auto, rows)) + 1

    def on_a_shard(x):
        found.append(jax.make_jaxpr(lambda v: nn.softplus(v + jnp.arange(5.0)))(x).jaxpr)
        return x

    assert_close(evaluated(*translated(placed, X)), [X + 1])
    with jax.set_mesh(explicit):
        assert_close(evaluated(*translated(lambda x: jax.reshard(x, rows), X)), [X])
    jax.make_jaxpr(jax.shard_map(on_a_shard, mesh=auto, in_specs=rows, out_specs=rows))(X)
    assert "pvary" in names_in(found[0])
    gradient = GradientSource(JaxprSource(found[0]), range(1, 2), (0,))
    assert_close(evaluated(gradient, [X, np.ones_like(X)]), [1 / (1 + np.exp(-X - np.arange(5)))])


def test_a_call_of_fusec_s_own_is_spliced_in():
    class Chain(SimpleNamespace):
        __hash__ = object.__hash__

    call = core.Primitive("fusec_call")
    call.multiple_results = True
    call.def_abstract_eval(lambda x, chain: [x.update(shape=(4, 4)), x])
    inner = Chain(source=translated(lambda x: (x @ x.T, nn.relu(x)), X)[0])
    source, arguments = translated(lambda x: [2 * each for each in call.bind(x + 1, chain=inner)], X)
    assert_close(evaluated(source, arguments), [2 * (X + 1) @ (X + 1).T, 2 * np.maximum(X + 1, 0)])
    assert_close(evaluated(GradientSource(source, range(1, 3), (0,)), [X, None, X]), [2 * X * (X > -1)])


def trace_of(function, *arrays):
    source, arguments = translated(function, *arrays)
    return source.trace([*map(described, arguments)], None)


def test_literals_are_numbers_and_masks_are_not_stored():
    first, second = (trace_of(lambda x, n=n: jnp.tril(x * n, int(n)), np.ones((n, n))) for n in (5, 7))
    assert first.graph.ops == second.graph.ops and first.graph.numbers != second.graph.numbers
    assert not (first.constants or first.checks or first.pinned)


def test_a_trace_is_independent_of_what_surrounds_it():
    source, arguments = translated(lambda x: nn.softplus(x) * jax.jit(lambda: jnp.asarray(X))(), X)
    gradient, found = GradientSource(source, range(len(arguments), len(arguments) + 1), (len(arguments) - 1,)), []
    with jax.enable_x64(False), tensors_on("cpu"):
        jax.eval_shape(jax.grad(lambda v: found.extend(evaluated(gradient, [*arguments, X])) or v), 1.0)
    assert_close(found, [X * X / (1 + np.exp(-X))])


def with_a_backward_rule(x):
    function = jax.custom_vjp(lambda v: 2 * v)
    function.defvjp(lambda v: (2 * v, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))
    return function(x)


def straight_through(x):
    function = jax.custom_jvp(lambda v: jnp.round(v))
    function.defjvp(lambda operands, tangents: (jnp.round(*operands), *tangents))
    return function(x)


REFUSED = {
    "sort": lambda x: jnp.median(x),
    "fft": lambda x: jnp.fft.fft(x),
    "lu": lambda x: jnp.linalg.inv(x[:, :4]),
    "while": lambda x: lax.while_loop(lambda v: v.sum() < 9, jnp.exp, x),
    "scan": lambda x: lax.fori_loop(0, 1000, lambda _, v: v * x, x),
    "random_seed": lambda x: x + jax.random.normal(jax.random.key(0)),
    "debug_": lambda x: jax.debug.print("{}", x) or x,
    "scatter": lambda x: x.at[I].apply(jnp.sin),
    "atan2": lambda x: lax.atan2(x + 1j, x + 1j),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_has_the_primitive_and_the_user_s_line(name):
    place = re.escape(f'File "{__file__}", line {REFUSED[name].__code__.co_firstlineno},')
    with pytest.raises(FusecTypeError, match=f"{place}.*JAX's {name}.*since.*outside the fused function"):
        trace_of(REFUSED[name], X)


def test_other_dtypes_are_refused_but_not_what_is_unused():
    with pytest.raises(FusecTypeError, match="float8_e4m3fn is not supported"):
        trace_of(lambda x: x.astype(jnp.float8_e4m3fn).astype(float), X)
    check_values(lambda x: (jnp.sort(x), x + 1)[1], X)


@pytest.mark.parametrize(
    ("function", "orders", "cause"),
    [
        (with_a_backward_rule, 0, "custom_vjp_call.*backward pass"),
        (cases.ruled(lambda v: 2 * v, lambda y, x, t: jnp.clip(t, -1, 1)), 0, "custom_jvp_call.*linear"),
        (straight_through, 1, "custom_jvp_call.*twice"),
    ],
)
def test_a_rule_that_cannot_be_followed_is_refused_only_where_it_counts(function, orders, cause):
    check_derivatives(lambda x: function(x) * x, X, orders=orders)
    check_derivatives(lambda x: x * lax.stop_gradient(function(x)) * function(jnp.ones(5)), X, orders=1)
    with pytest.raises(FusecTypeError, match=cause):
        check_derivatives(lambda x: function(x) * x, X, orders=orders + 1)


def test_calls_on_both_tiers(tier):
    def function(x, i, n, m):
        scores = jnp.where(jnp.tri(4, dtype=bool), x @ x.T / 8, -jnp.inf)
        exact = lax.div(n, m), lax.rem(n, m), lax.shift_right_logical(n, m), (x * 1e9).astype("i4")
        return nn.softmax(scores) @ nn.softplus(x), x.at[i].add(x[i]), *exact

    source, arguments = translated(function, X, I, *pairs("i4"))
    assert_close(Function(source, Options())(*arguments), by_jax(function, *arguments))


def causal(q, k, v):
    scores, place = q @ k.T, jnp.arange(len(q))
    return nn.softmax(jnp.where(place[:, None] >= place, scores, -jnp.inf)) @ v


LONG = {
    "a causal softmax": causal,
    "a log-sum-exp": lambda q, k, v: nn.logsumexp(q @ k.T, 1),
    "JAX's attention": lambda *arrays: nn.dot_product_attention(*[each[:, None] for each in arrays]),
}


@pytest.mark.parametrize("name", LONG)
def test_long_attention_is_one_kernel(name):
    with jax.enable_x64(False):
        source, arguments = translated(LONG[name], *[np.empty((16384, 32), "f4") for _ in range(3)])
    plan = Function(source, Options(target="avx2", backend="generated")).plan(*arguments)
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)
    assert ("_stop" in plan.explain()) == (name == "a causal softmax")
