"""A named value has one value, each step rounds as it is written, and a factor stays on its side of a sum."""

import random

import numpy as np
import pytest

import fusec

f4, inf = np.float32, np.inf


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_as_eager(device, function, *arguments, rtol=1e-5, atol=0.0, **options):
    with np.errstate(all="ignore"):
        want = function(*arguments)
    given = [device.put(each) if isinstance(each, np.ndarray) else each for each in arguments]
    got = fusec.fuse(function, **options)(*given)
    for ours, theirs in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        ours, theirs = device.get(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol, atol)


def cases(**named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


HUGE = normal(33, 70, dtype=f4) * f4(1e12)
Q, K, V = normal(200, 48, dtype=f4) * f4(1e6), normal(300, 48, dtype=f4) * f4(1e6), normal(300, 16, dtype=f4)


@cases(
    scaled=(lambda x: softmax(x * 0.37), HUGE),
    divided=(lambda x: softmax(x / 0.7), HUGE),
    two_arrays=(lambda x, y: softmax(x * y), HUGE, normal(33, 70, dtype=f4, seed=1)),
    attention=(lambda q, k, v: softmax(q @ k.T * 0.3) @ v, Q, K, V),
    short_sum=(lambda q, k, v: softmax(q[:, :3] @ k[:, :3].T * 0.3) @ v, Q, K, V),
    padded_row=(lambda s, m: softmax((s + m) * 0.0884), np.ones((2, 8), f4), f4([[0], [np.finfo(f4).min]])),
)
@pytest.mark.usefixtures("tier")
def test_a_stable_softmax_of_huge_scores_is_finite(device, case):
    assert_as_eager(device, *case, atol=1e-5)


def coulomb(x):
    p = x * 1.8897
    r = np.sqrt(((p[:, None] - p[None]) ** 2).sum(-1))
    return np.where(r > 0, 1 / r, 0).sum()


A, B = normal(100, dtype=f4) * f4(1e10), normal(100, dtype=f4, seed=1)


@cases(
    opposite=(lambda a, c, x: a * x + c * x, A, -A, B),
    root=(lambda a, c: np.sqrt(a * a - c * c), A, A.copy()),
    cross=(lambda a, b, c, d: a * d - b * c, A, B, A.copy(), B.copy()),
    coulomb=(coulomb, normal(50, 3)),
    pairs=(lambda x: (p := x * 0.37)[:, None] - p, np.array([1.1, 2.3])),
    above_least=(lambda x: np.sqrt((s := x * 0.37) - s.min(1, keepdims=True)), normal(100, 50)),
    fraction=(lambda x: x * 10 - np.floor(x * 10) >= 0, np.arange(1000) / 10),
)
@pytest.mark.usefixtures("tier")
def test_equal_products_cancel(device, case):
    assert_as_eager(device, *case)


BIG, TINY = np.abs(normal(40, 64, dtype=f4)) * f4(1e25), np.abs(normal(40, 64, dtype=f4, seed=1)) * f4(1e-25)


def full(value, *shape):
    return np.full(shape, value, f4)


@cases(
    squares=(lambda x, s: ((x * s) * (x * s)).sum(1), BIG, 1e-25),
    power=(lambda x: ((x * 1e-25) ** 2).sum(1), BIG),
    gram=(lambda x, s: (x * s) @ (x * s).T, BIG, 1e-25),
    small_gram=(lambda x, s: (x * s) @ (x * s).T, TINY, 1e25),
    safe_norm=(lambda x: np.sqrt(((y := x * (1 / x.max(1))[:, None]) * y).sum(1)), BIG),
    divided=(lambda x: (y := x / x.max(1, keepdims=True)) @ y.T, BIG),
    balanced=(lambda x, y: (x * y) @ (x * y).T, BIG, TINY),
    chain=(lambda x, y: (x @ y.T) @ x[:, 0], BIG, TINY),
    other_chain=(lambda x, y: ((y @ x.T) @ x) @ y[0], BIG, TINY),
    regrouped=(lambda x, y: (y @ x.T) @ x[:, 0], BIG, TINY),
    mean=(lambda x: (x * (1 / 64)).sum(1), full(1e38, 3, 64)),
    literal_gram=(lambda q: (q * 1e24) @ (q * 1e24).T, full(1.6e-24, 8, 64)),
    literal_product=(lambda x: (x * 1e-20) @ x.T, full(1e20, 8, 64)),
    rows=(lambda x, y: (x * (1 / x.max(1, keepdims=True))) @ y, full(1e25, 8, 64), full(1e20, 64, 8)),
    weights=(lambda x, w: (x * w).sum(1), full(3e37, 2, 30), f4([[0], [1e-3]])),
    shift=(lambda x, s: (np.exp(x) * np.exp(-s)).sum(1), full(86, 2, 300), full(86, 2, 1)),
    no_terms=(lambda e, s: (e * s).sum(0), np.zeros((0, 3)), np.nan),
)
@pytest.mark.usefixtures("tier")
def test_a_factor_stays_before_its_sum(device, case):
    assert_as_eager(device, *case, rtol=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "Y(i) +=! X(i,k) * W(i)",
        "T(i,k) = X(i,k) * W(i); Y(i) +=! T(i,k)",
    ],
)
@pytest.mark.usefixtures("tier")
def test_a_row_weighted_by_zero_is_zero_in_the_language(device, text):
    got = fusec.compile(text)(device.put(full(3e37, 2, 30)), device.put(f4([0, 1e-30])))
    np.testing.assert_allclose(device.get(got), [0, 9e8], rtol=1e-5)


def test_a_factor_stays_after_a_sum_that_is_cut_into_slices(device):
    def scaled(x, y, s):
        return np.einsum("k,k->", x, y) * s

    x = np.repeat(f4([1e30, -1e30]), 64)
    plan = fusec.fuse(scaled, min_slices=2).plan(*(given := (device.put(x), device.put(full(1, 128)), 1e20)))
    assert plan.slices >= 2 and abs(device.get(plan(*given))) < inf


@pytest.mark.usefixtures("tier")
def test_a_sum_of_negative_zeros_is_positive(device):
    def inverses(x):
        return tuple(1 / x[:, :terms].sum(1) for terms in (1, 2, 40))

    assert_as_eager(device, inverses, np.full((3, 40), -0.0))


def test_a_mirrored_triangle_has_the_values_as_written(device):
    rows = np.where(np.arange(400) % 2, f4(1e18), f4(1e-20))[:, None] * full(1, 400, 300)
    assert_as_eager(device, lambda x: (x * 1e-30) @ x.T, rows, rtol=1e-4, backend="generated")
    hermitian = fusec.fuse(lambda z: np.sqrt(z @ z.conj().T), backend="generated")
    z = np.where(np.arange(400) % 2, 1, -1)[:, None] * np.ones((400, 300), complex)
    assert "mirrored" in fusec.fuse(lambda z: z @ z.conj().T, backend="generated").plan(device.put(z)).explain()
    assert (device.get(hermitian(device.put(z))).imag >= 0).all()


def test_two_kernels_never_sum_one_named_value_in_orders_of_their_own():
    def gaps(q, k):
        distances = abs(q[:, None] - k).sum(-1)
        return distances.max(0), distances.max(1)

    q, k = np.ones((4096, 5), f4), np.ones((4096, 5), f4)
    assert "orders that round differently" in fusec.fuse(gaps, target="avx2").plan(q, k).explain()
    assert "round differently" not in fusec.fuse(gaps, target="avx2").plan(q.astype("i4"), k.astype("i4")).explain()


# Random functions. Each makes a value by steps that are exact in no dtype, and then reads it in several ways.

STEPS = [
    lambda v, x, y, w: v * 0.37,
    lambda v, x, y, w: v * x + y,
    lambda v, x, y, w: y - v * v,
    lambda v, x, y, w: v / (1.3 + x * x),
    lambda v, x, y, w: v * x - y * 1.1,
    lambda v, x, y, w: v * x[0] + y[:, :1] * 0.7,
]
ROUNDED_STEPS = [
    lambda v, x, y, w: (v @ w) @ w.T,
    lambda v, x, y, w: v[:, :3] @ x[:3],
    lambda v, x, y, w: np.einsum("ij,jk,lk->il", v, w, w),
    lambda v, x, y, w: (v[:, None, :3] * w[None, :, :3]).sum(-1),
    lambda v, x, y, w: ((v[:, None, :2] - w[None, :, :2]) ** 2).sum(-1),
    lambda v, x, y, w: v * (v * y).sum(1, keepdims=True),
    lambda v, x, y, w: np.tanh(v * 0.01) * x,
]
# Each is true only if all its readers of `v` see the same bits.
IDENTITIES = [
    lambda v: (v - v.max(1, keepdims=True)).max(1) == 0,
    lambda v: (v - v.min(0)).min(0) == 0,
    lambda v: (v == v.max()).any(),
    lambda v: v.max(0).max() == v.max(1).max(),
    lambda v: (v[:, None, 0] - v[None, :, 0]).diagonal() == 0,
    lambda v: (v.T - v.T.max(0)).max(0) == 0,
    lambda v: v[1:] - v[::-1][:-1][::-1] == 0,
    lambda v: v - np.floor(v) >= 0,
    lambda v: np.isfinite(np.sqrt(v - v.min(1, keepdims=True)).sum(0)),
    lambda v: np.isfinite(np.exp((v - v.max(1, keepdims=True)) * 1e30) @ v.T[:, :5]),
]


def random_case(seed, steps):
    chooser = random.Random(seed)
    chosen, identities = chooser.choices(steps, k=3), chooser.sample(IDENTITIES, 3)

    def value(x, y, w):
        v = x
        for step in chosen:
            v = step(v, x, y, w)
        return v

    rows, columns = chooser.choice([(7, 9), (33, 70), (300, 130), (1100, 520)])
    dtype = chooser.choice([np.float32, np.float64])
    shapes = (rows, columns), (rows, columns), (columns, chooser.choice([3, 8, 20]))
    return value, identities, [normal(*shape, dtype=dtype, seed=place) for place, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.usefixtures("tier")
def test_random_elementwise_steps_give_numpys_bits(device, seed):
    value, _, arrays = random_case(seed, STEPS)

    def readers(x, y, w):
        v = value(x, y, w)
        return v - v.max(1, keepdims=True), v.T * 3 + v.T[:1], v[1:] < v[:-1] * 1.7 + y[1:]

    assert_as_eager(device, readers, *arrays, rtol=0)


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.usefixtures("tier")
def test_all_readers_of_a_random_value_see_the_same_bits(device, seed):
    value, identities, arrays = random_case(seed, STEPS + ROUNDED_STEPS)

    def holds(x, y, w):
        v = value(x, y, w)
        return tuple(identity(v) for identity in identities)

    assert all(result.all() for result in holds(*arrays))
    for identity, result in zip(identities, fusec.fuse(holds)(*map(device.put, arrays))):
        assert device.get(result).all(), IDENTITIES.index(identity)
