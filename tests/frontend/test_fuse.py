"""Traced functions against the same functions run eagerly, on the evaluator."""

import copy
import math
import random

import numpy as np
import pytest
import scipy.special

import fusec
from fusec.frontend import tracing
from fusec.frontend.tracing.capture.readers import Discovery
from fusec.frontend.tracing.operations.formulas import FORMULAS
from fusec.ir.graph import Gather, accesses
from tests.kits.interpreted import Interpreted, assert_same, data


def check(function, *args, tolerance=8, **kwargs):
    interpreted = Interpreted(function)
    with np.errstate(all="ignore"):
        assert_same(interpreted(*args, **kwargs), function(*args, **kwargs), tolerance)
    return interpreted.traces[0].graph


# Each takes x of shape (2, 3, 4) and m of shape (4, 4).
SPELLINGS = """
np.einsum("abi,ij->jba", x, m, optimize=True), np.einsum(x, [0, 1, 2], m, [2, 2]), np.einsum("ii->i", m)
x @ m, m[0] @ m, x @ m[0], m[0] @ m[1], x[:, None] @ x.mT, np.matmul(x, m), np.linalg.matmul(m, m)
np.tensordot(x, m, 1), np.tensordot(x, x, ([0, 2], [0, -1])), np.tensordot(m, m), np.tensordot(m, x, 0)
np.dot(x, m), x.dot(m[0]), np.dot(m, x.mT), np.dot(x, m[0, 0]), np.inner(x, m), np.outer(x[0], m[0]), np.vdot(x, x)
np.vecdot(x, m[0]), np.trace(m), x.trace(1, 1, 2), np.diag(m), np.diag(m[0]), x.diagonal(-1, 2, 1), m.diagonal(9)
x + 1, 2.5 - x, x * m[0], x / 4, 3 / x, -x, +x, abs(x), x**2, x**3, x**0, x * 1j, x == 1, m[0] != x
x.sum(), x.sum((0, -1)), np.sum(x, axis=1, keepdims=True), x.sum(()), x.prod(0), np.prod(x, (1, 0), dtype="c16")
x.mean(), x.mean((0, 2)), np.mean(x, -1, keepdims=True), x.var(1), np.std(x, axis=(0, 1), ddof=1)
x.real.max(), np.max(x.real, (0, 1)), x.real.min(-1, keepdims=True), np.amin(x.real, axis=0), (x == 1).any(0), x.all()
np.add.reduce(x), np.maximum.reduce(x.real, axis=(1, 2)), np.subtract.outer(m[0], x), np.linalg.norm(x, axis=1)
x.conj(), x.conjugate(), np.conj(x), x.real, x.imag, np.real(x), np.imag(x), np.angle(x + 0.0), np.round(x / 8, 1)
np.where(x == 1, x, 0.5), np.where(x, 1, 2), np.where(m[0].real > 0, m[1], x)
x.real.clip(-1, 2), np.clip(x.real, 0, None)
x.T, x.transpose(), x.transpose(1, 0, 2), x.transpose((2, 0, 1)), np.transpose(x, [0, -1, 1]), m.transpose(0, 1)
x.swapaxes(0, 2), np.moveaxis(x, 0, -1), np.moveaxis(x, [0, 1], [2, 0]), np.flip(x), np.flip(x, 1)
np.expand_dims(x, (0, 3)), x[:1, :, :1].squeeze(), np.squeeze(x[:1, :1], 1), np.broadcast_to(m[:1], (2, 3, 4))
x.reshape(6, 4), x.reshape(-1), x.reshape((2, 3, 2, 2))
np.reshape(x, (4, 1, 6)), x.T.reshape(2, -1), x[:0].reshape(3, 0)
x.reshape(3, 8, order="F"), x.ravel(), x.flatten("F"), x[0, 0, :1].reshape(()), x.reshape(6, 4).reshape(x.shape)
x[0], x[-1, 1], x[..., 2], x[:, None, 1:], x[::-1, ::2, 3:0:-2], x[5:], x[1, 2, 3], x[None, ..., None], x[()]
x[[1, 0, 1]], x[:, [[0], [-1]]], x[0, :, [3, 1]], x[:, 1, [3, 1]], np.take(x, [2, 0], axis=1), x.take([23, 5])
x.real.astype("f4"), x.astype(np.complex64), x.astype(bool), x.real.astype(m.real.dtype), x.copy(), copy.deepcopy(x)
np.asarray(x), np.array(x, dtype=complex), np.ascontiguousarray(x.T), np.result_type(x, 1.0).type(3)
np.zeros_like(x) + np.ones(4), np.full((2, 2), 7) * m[0, 0], m + np.eye(4, k=1), np.full_like(x, 3), m @ np.identity(4)
np.array([[x.sum(), 2], m[0, :2]]), np.tensordot(x, m, np.array([[2], [0]]))
np.tril(m), np.triu(x, 1), np.concatenate([x, x[:, :1] * 0.5], axis=1), np.stack([m, m.T], -1), sum(row for row in x)
m * np.arange(4), m * [1.5, 2, -3, 7], m[0, 0] * (np.arange(300)[:, None] - np.arange(2)), np.array([[1, 5]]) @ m[:2]
x / x.shape[0], x * len(m), x * x.size, x * x.ndim, x * np.prod(x.shape), x * np.sqrt(np.shape(x)[1]), 5, np.float32(2)
np.kron(m, x), np.kron(m[0], m), np.linalg.multi_dot([m, m.T, m]), np.linalg.multi_dot([m[0], m, m, m[1]]), np.sign(x)
np.diag(m[0], -2), np.diag(m, 1), *np.split(x, 2, axis=-1), *np.split(m, [1, 3]), np.add(x, 1, dtype="c8")
np.divide(1, m, out=np.zeros_like(m / 1), where=m == 2), np.add(x.real, 1, dtype="i4", casting="unsafe")
m[0, 0] * np.sin(np.arange(99)), m[0, 0] * np.arange(-1, 1, 0.01), m[0, 0] * np.linspace(2, 3, 70, dtype="f4")
"""


@pytest.mark.parametrize("dtype", ["f4", "i2", "c16"])
@pytest.mark.parametrize("text", SPELLINGS.strip().splitlines())
def test_numpy_names(text, dtype):
    check(eval(f"lambda x, m: ({text})", {"np": np, "copy": copy}), data(2, 3, 4, dtype=dtype), data(4, 4, dtype=dtype))


@pytest.mark.parametrize("name", sorted(FORMULAS))
def test_ufuncs_promote_as_in_numpy(name):
    ufunc = getattr(np, name) if isinstance(getattr(np, name, None), np.ufunc) else getattr(scipy.special, name)
    floats = np.array([-np.inf, -2.5, -0.0, 0, 0.5, 1, 3, np.inf, np.nan])
    arrays = [floats.astype("f2"), floats.astype("f4"), floats, *(np.arange(9).astype(each) for each in "?BiQ")]
    seconds = [each[:, None] for each in (arrays[1], arrays[3], np.arange(-4, 5))] + [2, 2.5, np.float64(2), True]
    checked = 0
    for first in arrays:
        for rest in [[second] for second in seconds] if ufunc.nin == 2 else [[]]:
            try:
                with np.errstate(all="ignore"):
                    ufunc(first, *rest)
            except (TypeError, ValueError):
                continue
            if first.dtype.char in {"nextafter": "fd", "reciprocal": "efd"}.get(name, first.dtype.char):
                check(lambda x, *rest: ufunc(x, *rest), first, *rest)
                checked += 1
    assert checked


@pytest.mark.skipif(not hasattr(np, "matvec"), reason="new in NumPy 2.2")
def test_matvec_and_vecmat():
    check(lambda x, v: (np.matvec(x, v), np.vecmat(v, x.mT)), data(2, 3, 4, dtype="c16"), data(4, dtype="c16"))


def test_powers_with_known_exponents():
    x = np.array([0.25, 1, 9], "f4")
    check(lambda x: (x**0.5, x**-1, x**-0.5, x**-2, x**4, x**1.5, 2**x, x**2.0, x.astype(int) ** 2.0), x)


def test_comparisons_of_integers_are_exact():
    check(lambda x: (x < 300, x == -1, x >= -5), np.array([0, 255], "u1"))
    check(lambda x, y: (x < y, y <= x, x == y, x > -1), np.array([2**62 + 1, 2**64 - 1], "u8"), np.array([2**62, -1]))


def test_halves_are_rounded_after_each_step_but_summed_in_float32():
    x = np.linspace(0, 1, 5000).astype("f2")
    check(lambda x: (x * 0.1 + x) * x, x, tolerance=0)
    assert_same(Interpreted(lambda x: (x + 1).sum(0))(np.zeros((5000, 1), "f2")), np.array([5000], "f2"))


def test_views_cost_no_op():
    graph = check(lambda x: (x.T[::2, None, 1].reshape(2, 1, 1, 2).swapaxes(0, -1) * 3).sum(0), data(2, 3, 4))
    assert len(graph.ops) == 2
    graph = check(lambda x: x.reshape(2, 3, 2, 2)[1], data(2, 3, 4))
    assert len(graph.ops) == 1 and not any(isinstance(each, Gather) for each in accesses(graph.ops[0].body))


def test_numbers_from_shapes_are_not_compiled_in():
    def function(x):
        return x.mean(0) / math.sqrt(x.shape[0]) + len(x)

    assert check(function, data(5, 3)).ops == check(function, data(7, 4)).ops


def test_results_are_distinct_and_fresh():
    graph = check(lambda x: (x, y := x + 1, y, x), data(3))
    assert len(set(graph.outputs)) == 4


def test_keywords_defaults_and_containers():
    def function(x, scale=2.0, *more, mode="sum", axes=(0,), bias=None, **extra):
        total = getattr(x, mode)(axes) * scale + sum(more) + sum(extra.get("pair", ()))
        return total if bias is None else total + bias["value"]

    interpreted, x = Interpreted(function), data(2, 3)
    for args, kwargs in [
        ((x,), {}),
        ((), {"scale": 3, "x": x}),
        ((x, 0.5, x, x), {"mode": "max"}),
        ((x, 0.5, x, x), {"mode": "min"}),
        ((x,), {"axes": (1,)}),
        ((x,), {"axes": (0,)}),
        ((x,), {"bias": {"value": x}, "pair": [x, 4]}),
    ]:
        assert_same(interpreted(*args, **kwargs), function(*args, **kwargs))


def test_tuples_and_functions_as_arguments_are_discovered_once(monkeypatch):
    def function(einsum, pair, dtype, axes):
        return einsum("ij,kj->ik", *pair).astype(dtype).sum(axes)

    discoveries, interpreted, x = [], Interpreted(function), data(2, 3)
    counting = staticmethod(lambda *args: discoveries.append(args) or Discovery(*args))
    monkeypatch.setattr(tracing.TracedFunction, "discovery", counting)
    for seed in range(3):
        for dtype in (np.float32, np.dtype("i4")):
            args = np.einsum, (x, data(4, 3, seed=seed)), dtype, (seed % 2,)
            assert_same(interpreted(*args), function(*args))
    assert len(discoveries) == 2


def test_scalar_arguments_share_a_trace():
    def function(x, s, n):
        return x * (s * s / 2 - 1) + np.exp(-s) * x.astype("f8") + s**2 + n / 4, x * n, x * (s + 1j), -s

    interpreted = Interpreted(function)
    for s, n in [(0.5, 3), (-2.0, 7), (0.0, 0)]:
        assert_same(interpreted(data(3, dtype="f4"), s, n), function(data(3, dtype="f4"), s, n), 4)
    assert len(interpreted.traces) == 1


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, n: x[:n], (1, 2)),
        (lambda x, n: x[n - 1] * n, (1, 2)),
        (lambda x, k: x.sum(axis=k), (0, 1)),
        (lambda x, k: x.sum(k) if isinstance(k, int) else x, (0, 1)),
        (lambda x, s: x * s if type(s) is float and type(x) is np.ndarray else x, (2, 3.0)),
        (lambda x, flag: x if flag is True else -x, (True, False)),
        (lambda x, s: x if s * 2 > 1 else -x, (0.25, 0.75)),
        (lambda x, n: sum(x * i for i in range(n)), (2, 4)),
        (lambda x, s: x * math.sqrt(s) + round(s) + math.floor(s), (4.0, 2.25)),
        (lambda x, s: x * s**0.5, (4.0, -4.0)),
        (lambda x, n: x * 2**n + n**-1, (2, -2)),
        (lambda x, n: np.stack([x] * n), (1, 2)),
        (lambda x, w: x * w if isinstance(w, np.ndarray) and not np.isscalar(w) else x, (2.0, np.full(3, 2.0))),
        (lambda x, n: x * {1: 5, 2: 7}[n] + np.arange(n).sum(), (1, 2)),
        (lambda x, n: np.ones((n, 1)) * x[0], (1, 2)),
        (lambda x, n: x.astype("i1") < n, (1, 300)),
        (lambda x, s: x * [s, 1, 5] * np.float32(s), (2.0, 3.0)),
        (lambda x, s: x * s.real, (2 + 1j, 3j)),
    ],
)
def test_a_scalar_whose_value_is_needed_is_never_stale(function, values):
    interpreted = Interpreted(function)
    for value in values:
        assert_same(interpreted(data(2, 3), value), function(data(2, 3), value), 4)


def test_long_arithmetic_on_a_scalar_stays_small():
    def function(x, s):
        for _ in range(60):
            s = s * s - s / 2
        return x * s

    check(function, data(3), 0.75)


def test_writes_reach_every_view():
    def function(x):
        t = x * 1
        before, row, turned, element, kept = t + 0, t[0], t.T, t[1, 1], t.copy()
        t += 1
        turned[1] *= 3
        t[1:, ::-2] = x[0, :2]
        np.einsum("ii->i", t)[...] -= 7
        np.multiply(row, 2, out=row)
        t[t < -6] = 0.5
        total = alias = x.sum()
        total += 1
        return t, before, row, turned, element, kept, total, alias

    check(function, data(3, 3))


def test_random_slices_are_read_and_written_as_in_numpy():
    rng = random.Random(0)

    def key():
        bound = [None, None, *range(-5, 6)]
        return rng.choice([rng.randrange(-3, 3), *[slice(*rng.choices(bound, k=2), rng.choice([1, 1, 2, -1, -3]))] * 3])

    def function(x, first, second):
        t = x.copy()
        view = t[first].T
        view += 10 * x[first].T
        t[second] = -t[second][::-1] if t[second].ndim else 0
        return t, view

    for _ in range(150):
        check(function, data(3, 4, 5), (key(), None, key()), (key(), key(), key()))


def test_temporaries_as_out_and_accumulators():
    def function(a, b, weight):
        total = np.zeros((2, 2), "f4")
        for k in range(3):
            total += np.outer(a[:, k], b[k])
        rows = np.empty((2, 2, 2))
        assert fusec.contract("ik,kj->ij", a, b, out=rows[0]).shape == (2, 2)
        np.matmul(a, b, out=rows[1])
        fusec.contract("ik,kj->ji", a, b, weight, -1.0, rows[1])
        flat = (a @ b).reshape(-1)
        flat *= 2
        return total, rows, flat

    a, b, interpreted = data(2, 3), data(3, 2), Interpreted(function)
    for weight in (0.5, 3.0):
        c = a @ b
        assert_same(interpreted(a, b, weight), (c.astype("f4"), np.stack([c, weight * c.T - c]), 2 * c.ravel()))
    assert len(interpreted.traces) == 1


def test_alpha_can_be_a_computed_value():
    assert_same(Interpreted(lambda x: fusec.einsum("i->i", x, alpha=x.max()))(data(4)), data(4) * data(4).max())


def test_a_traced_beta_of_zero_does_not_read_out():
    interpreted = Interpreted(lambda x, old, beta: fusec.einsum("i->i", x, beta=beta, out=old.copy()))
    assert_same(interpreted(data(2), data(2), 2.0), 3 * data(2))
    assert_same(interpreted(data(2), np.full(2, np.nan), 0.0), data(2))


def test_other_compiled_functions_are_inlined():
    @fusec.fuse
    def inner(x, scale=2.0):
        return x, x * scale

    product = fusec.compile("ik,kj->ij")
    program = fusec.compile("def f(double(M,N) A, int64(K) I, double s) -> (O) { O(k) +=! s * A(I(k), n) / N }")

    def outer(x, rows, s):
        same, scaled = inner(x, scale=s)
        same += 1
        inner(x, out=(scaled, np.empty_like(x)))
        return product(same, scaled.T), program(x.T, rows, s), fusec.fuse(lambda y: y * s)(x)

    x, rows, interpreted = data(2, 3), np.array([2, 0]), Interpreted(outer)
    for s in (0.5, 4.0):
        assert_same(interpreted(x, rows, s), ((x + 1) @ x.T, s * x.T[rows].mean(1), x * s))
    assert len(interpreted.traces) == 1


def test_results_take_the_dtype_of_out():
    x = data(3, dtype="f4")
    assert_same(Interpreted(lambda x: (x, x > 0))(x, out=(np.empty(3), x)), (x.astype("f8"), (x > 0).astype("f4")))
