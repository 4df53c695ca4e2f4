"""A call is a primitive of JAX's, under each of its transforms, and runs as a custom call with no interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest

import fusec

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402

PROGRAM = "def f(float(M, K) X, float(K, N) W) -> (Y) { Y(m, n) +=! X(m, k) * W(k, n) }"


@pytest.fixture
def given(device):
    try:
        [place, *_] = jax.devices(device.name)
    except RuntimeError:
        pytest.skip("needs JAX with CUDA")
    generator = np.random.default_rng(0)
    with jax.default_device(place), jax.default_matmul_precision("highest"):
        yield [jnp.asarray(generator.normal(size=shape), jnp.float32) for shape in ((3, 4), (4, 4))]


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert isinstance(one, jax.Array) and (one.dtype, one.shape) == (other.dtype, other.shape)
        np.testing.assert_allclose(one, other, rtol=2e-4, atol=2e-5)


def assert_runs_like(fused, plain, *given):
    lowered = jax.jit(fused).lower(*given)
    assert "custom_call @fusec_" in lowered.as_text() and "dot_general" not in lowered.as_text()
    assert_same(lowered.compile()(*given), jax.jit(plain)(*given))


def layer(x, w):
    return jax.nn.silu(x @ w) * 0.5


def total(f):
    return lambda x, w: jnp.abs(f(x, w) + 3).sum()


def tangent(f):
    return lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.sin(w)))[1]


def batched(f):
    return lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, x * x], 1), w)


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda carry, scale: (f(carry, w * scale), carry), x, jnp.arange(1.0, 3))[0]


TRANSFORMS = {
    "jit": lambda f: f,
    "value_and_grad": lambda f: jax.value_and_grad(total(f), (0, 1)),
    "jvp": tangent,
    "grad of vmap": lambda f: jax.grad(total(batched(f)), 1),
    "grad of scan": lambda f: jax.grad(total(scanned(f)), (0, 1)),
    "grad of jvp": lambda f: jax.grad(total(tangent(f))),
    "hessian": lambda f: jax.hessian(total(f)),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
    "transposed batch of tangents": lambda f: (
        lambda x, w: jax.linear_transpose(jax.vmap(jax.linearize(lambda a: f(a, w), x)[1]), x[None])(x[None])
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_nest(name, given):
    assert_runs_like(TRANSFORMS[name](fusec.fuse(layer)), TRANSFORMS[name](layer), *given)


@pytest.mark.parametrize("way", ["einsum", "language", "numpy", "nested"])
def test_each_way_in_is_a_primitive(way, given):
    fused = {
        "einsum": lambda x, w: fusec.einsum("ij,jk->ik", x, w, alpha=2.5) / 2.5,
        "language": fusec.compile(PROGRAM),
        "numpy": lambda x, w: fusec.fuse(lambda a, b, p: np.einsum("ij,jk", a, b[p : p + 4] * np.ones(4, "f4")))(
            x, w, 0
        ),
        "nested": fusec.fuse(lambda x, w: jnp.flip(fusec.einsum("ij,jk->ik", jnp.flip(x, 0), w), 0)),
    }[way]
    transform = TRANSFORMS["value_and_grad"]
    assert_runs_like(transform(fused), transform(jnp.matmul), *given)


def test_a_custom_rule_holds_to_each_order(given):
    def function(x, w):
        return jax.nn.softplus(x * w[0])

    def third(f):
        return tangent(tangent(tangent(f)))

    assert_runs_like(third(fusec.fuse(function)), third(function), *given)


def test_complex_gradients_follow_jax(given):
    x, w = (each * jnp.exp(1j * each) for each in given)
    fused = jax.grad(total(lambda x, w: fusec.einsum("ij,jk->ik", x, w)))
    assert_runs_like(fused, jax.grad(total(jnp.matmul)), x, w)


def test_without_jit_a_function_sees_what_it_captures_now(given):
    x, w = given
    state = {"w": w, "scale": 0.5}

    def function(tree):
        return {"y": jax.nn.silu(jax.tree.leaves(tree)[0] @ state["w"]) * state["scale"], "none": None}

    fused = fusec.fuse(function)
    for changes in ({}, {"w": w * 2}, {"scale": 0.75}):
        state |= changes
        assert_same(fused({"x": x}), function({"x": x}))

    def closing(wrap):
        return jax.grad(lambda w: wrap(lambda a: jax.nn.silu(a @ w) * 0.5)(x).sum())(w)

    assert_same(closing(fusec.fuse), closing(lambda f: f))


@pytest.mark.parametrize("x64", [False, True])
def test_dtypes_follow_jax(x64, given):
    def function(a, counts):
        return a * counts, counts.sum()

    with jax.enable_x64(x64):
        x, counts = given[0], jnp.arange(4, dtype=jnp.int32)
        assert_same(fusec.fuse(function)(x, counts), function(x, counts))
        assert_runs_like(*[lambda x, n, f=f: f("ij,j->i", x, n) for f in (fusec.einsum, jnp.einsum)], x, counts)
        assert_runs_like(fusec.fuse(lambda a: np.argmax(np.tanh(a), 1)), lambda a: a.argmax(1), x)


def test_a_subscript_out_of_range_raises_from_the_handler(given):
    rows = jax.jit(fusec.compile("def f(float(M, K) X, int32(E) I) -> (Y) { Y(e, k) = X(I(e), k) }"))
    assert_same(rows(given[0], jnp.array([2, 0])), given[0][::-2])
    with pytest.raises(Exception, match="OUT_OF_RANGE"):
        rows(given[0], jnp.array([2, 3])).block_until_ready()


def test_slices_and_their_workspace_are_in_the_handler(given):
    def fused(x, w):
        return fusec.einsum("ij,jk,kl->l", x, w, w, min_slices=3)

    assert_runs_like(fused, lambda x, w: (x @ w @ w).sum(0), *given)


def test_a_function_that_jax_traces_has_a_plan(given):
    plan = fusec.fuse(layer).plan(*given)
    assert "kernel" in plan.explain()
    assert_same(plan(given[0] * 2, given[1]), layer(given[0] * 2, given[1]))


def test_a_large_result_is_right(given):
    row = jnp.arange(1100.0)
    assert_runs_like(lambda a: fusec.einsum("i,j->ij", a, a), lambda a: a[:, None] * a, row)


def test_a_networks_tables_are_constants_of_the_program(given):
    def ring(x, w):
        return fusec.einsum(*[each for n in range(36) for each in (jnp.cos(w) / 2, [n, (n + 1) % 36])], [])

    lowered = jax.jit(ring).lower(*given)
    assert "xui8>" in lowered.as_text().split("custom_call")[1].split("->")[0]
    assert_same(lowered.compile()(*given), jnp.trace(jnp.linalg.matrix_power(jnp.cos(given[1]) / 2, 36)))


def test_an_older_jax_still_lends_its_arrays(given, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 9, 2))
    assert_same(fusec.einsum("ij->ji", given[0]), given[0].T)
    with pytest.raises(fusec.FusecError, match=r"needs JAX 0\.10"):
        jax.jit(lambda x: fusec.einsum("ij->ji", x))(given[0])


def test_numpys_steps_are_never_left_to_numpy(given):
    with pytest.raises(fusec.FusecError, match="inv"):
        fusec.fuse(lambda a: np.linalg.inv(a))(given[1])


def test_fusecs_own_vjp_takes_numpys_spellings_and_points_to_jaxs(given):
    x = given[0]
    assert_same(jax.jit(fusec.vjp(lambda a: np.square(a), 0))(x, x), 2 * x * x)
    with pytest.raises(fusec.FusecError, match=r"use jax\.vjp"):
        fusec.vjp(lambda a: jnp.tanh(a))(x, x)


def test_what_jax_cannot_do_is_refused_by_name(given):
    x, w = given

    def doubles(a):
        np.multiply(a, 2, out=a)

    with pytest.raises(fusec.FusecError, match="out="):
        jax.jit(lambda x: fusec.einsum("ij->i", x, out=np.zeros(3, "f4")))(x)
    with pytest.raises(fusec.FusecError, match="in place"):
        jax.jit(fusec.fuse(doubles))(x)
    for call in (fusec.fuse(lambda a: jnp.linalg.cholesky(a)), jax.jit(fusec.fuse(lambda a: jnp.linalg.cholesky(a)))):
        with pytest.raises(fusec.FusecError, match="cholesky"):
            call(w)


IN_A_PROCESS = """
import ctypes, jax, jax.numpy as jnp, numpy as np, fusec
from jax.sharding import PartitionSpec as P
mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
x, w = jnp.arange(16.0).reshape(4, 4) / 16, jnp.eye(4) + 0.5
def gradients(f):
    inner = lambda x, w: jax.lax.psum(f(x, w).sum(), "rows")
    return jax.jit(jax.grad(jax.shard_map(inner, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P()), (0, 1)))(x, w)
layer = lambda x, w: jnp.tanh(x @ w)
for fused in (fusec.fuse(layer), lambda x, w: jnp.tanh(fusec.einsum("ij,jk->ik", x, w))):
    np.testing.assert_allclose(gradients(fused), gradients(layer), rtol=1e-4)
sharded = jax.device_put(x, jax.NamedSharding(mesh, P("rows")))
np.testing.assert_allclose(jax.jit(fused)(sharded, w), layer(x, w), rtol=1e-5)

# The work is queued, and must end while this thread sleeps with the GIL.
power = jax.jit(lambda a: jax.lax.fori_loop(0, 50, lambda _, b: fusec.einsum("ij,jk->ik", a, b), a @ a))
a = jnp.eye(512)
power(a).block_until_ready()
import sys; sys.setswitchinterval(100)
result, sleep = power(a), ctypes.PyDLL(None).usleep
print(not result.is_ready() and any(sleep(10_000) or result.is_ready() for _ in range(3000)))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs usleep")
def test_shard_map_works_and_the_handler_needs_no_gil():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", IN_A_PROCESS], env=environment, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
