"""The differentiated Graph, run by the evaluator and held against finite differences; then compiled."""

import random
from functools import partial

import numpy as np
import pytest
import scipy.special

import fusec
from fusec.frontend.gradients import derivatives, pull_back
from fusec.ir import operators
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, apply
from fusec.ir.graph import Affine, Gather, Position, Read, accesses, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.graph.verifier import verify
from fusec.passes.rewrite import rewrite
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.random_graphs import evaluate_rewritten, with_views


def normal(*shape, dtype="f8", seed=0):
    draw = np.random.default_rng([seed, *shape]).standard_normal
    return np.asarray(draw(shape) + 1j * draw(shape) if dtype == "c16" else draw(shape)).astype(dtype)


def interpreted(function):
    return Interpreted(getattr(function, "source", function))


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def check(function, *arguments, order=2, step=1e-6):
    """Each gradient predicts the change along a random direction. So do the gradients of the gradients."""
    forward, backward = interpreted(function), fusec.vjp(function)
    cotangents = [
        normal(*each.shape, dtype="c16" if each.dtype.kind == "c" else "f8", seed=10 * order + number)
        for number, each in enumerate(as_tuple(forward(*arguments)))
    ]
    places = [place for place, each in enumerate(arguments) if isinstance(each, np.ndarray) and each.dtype.kind in "fc"]
    for place, gradient in zip(places, interpreted(backward)(*arguments, *cotangents), strict=True):
        x = arguments[place]
        direction = normal(*x.shape, dtype=x.dtype.str[1:], seed=99)
        ends = [
            as_tuple(forward(*arguments[:place], np.asarray(x + t * direction), *arguments[place + 1 :]))
            for t in (step, -step)
        ]
        change = sum(np.vdot(g, high - low).real for g, high, low in zip(cotangents, *ends)) / (2 * step)
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        np.testing.assert_allclose(np.vdot(gradient, direction).real, change, rtol=1e-6, atol=1e-7)
    if order > 1:
        check(backward, *arguments, *cotangents, order=order - 1)


def rewritten(function, *arguments):
    """The Graph as the planner gets it, once it has been seen to give the same values."""
    runner = interpreted(function)
    expected = as_tuple(runner(*arguments))
    traced = runner.traces[0]
    inputs = [*(arguments[position] for position in traced.feeds), *traced.constants.values()]
    graph = with_views(traced.graph, inputs)
    verify(result := rewrite(graph))
    assert_same(tuple(evaluate_rewritten(graph, result, inputs)), expected, tolerance=1e4)
    return result


def work(graph):
    return sum(np.prod([graph.extents[index.size] for index in op.free + op.summed]) for op in graph.ops)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ig,ij,jg->g", [(3, 5), (3, 4), (4, 5)]),
        ("ii,jkj->k", [(3, 3), (2, 4, 2)]),
        ("iij,i->ij", [(3, 3, 2), (3,)]),
        ("...ij,...jk", [(1, 3, 2), (4, 2, 3)]),
        ("i,jk,->j", [(3,), (2, 4), ()]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_contractions(subscripts, shapes, dtype):
    check(fusec.compile(subscripts), *[normal(*shape, dtype=dtype) for shape in shapes])


def writes(x):
    y = x * 2
    y[1::2, ::-2] = x[:2, :3] ** 2
    y[0] += x[3]
    return y


CHAINS = {
    "slices": lambda x: x[1:, ::2] * x[:-1, 5::-2] + x[2, :3],
    "reshapes": lambda x: x.reshape(3, 8)[:, 1:] ** 2 + x.ravel()[:7] + x.reshape(2, 2, 2, 3).sum(),
    "diagonals": lambda x: np.diag(np.diagonal(x, 1) ** 2) + np.trace(x),
    "joins": lambda x: np.concatenate([x, np.stack([x[0], x[1] * x[2]])]),
    "writes": writes,
    "broadcasts": lambda x: (x[:, None, :] - x[None]) / (4 + x[0] ** 2),
    "statistics": lambda x: (x.var(axis=0), x.mean(), x.prod(axis=1), np.linalg.norm(x)),
    "takes": lambda x: x[np.array([[3, 0], [-1, 1]])] ** 2 * np.take(x, np.array([5, 5, 0, -3, 2, 1]), axis=1)[0],
    "the operand itself": lambda x: (x, x.T, x),
    "parts": lambda x: (x.real * x.imag, abs(x), x.conj() * x[::-1], x.real * 1j),
    "many uses": lambda x: sum(x * k for k in range(20)) ** 2 / 100,
}


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("name", CHAINS)
def test_traced_chains(name, dtype):
    check(CHAINS[name], normal(4, 6, dtype=dtype))


@pytest.mark.parametrize("name", ["reshapes", "writes", "takes", "statistics"])
def test_gradients_survive_the_rewrites(name):
    x = normal(4, 6, dtype="c16")
    graph = rewritten(fusec.vjp(CHAINS[name]), x, *as_tuple(interpreted(CHAINS[name])(x)))
    assert len(graph.outputs) == 1


UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh abs conj"
REAL_UNARY = (
    "cbrt asin acos atan asinh atanh erf erfc erfcx erfinv erfcinv tgamma lgamma j0 j1 y0 y1 cyl_bessel_i0 "
    "cyl_bessel_i1 floor ceil trunc relu sigmoid sinpi normcdf"
)
BINARY = "min max pow atan2 fmin fmax fmod fdivide copysign nextafter hypot remainder"
FORMULAS = [
    *((f"{name}(A(i))", dtype) for name in UNARY.split() for dtype in ("f8", "c16")),
    *((f"{name}(A(i))", "f8") for name in REAL_UNARY.split()),
    *((f"{name}(A(i), 2 * B(i) - 1)", "f8") for name in BINARY.split()),
    *((text, "f8") for text in ("acosh(1 + A(i))", "A(i) % B(i)", "fma(A(i), B(i), -A(i))", "lgamma(-7 * A(i))")),
    *((text, "c16") for text in ("pow(A(i), B(i))", "pow(A(i), 3)", "A(i) / B(i)", "real(A(i)) < 0.5 ? A(i) : -B(i)")),
]


@pytest.mark.parametrize(("formula", "dtype"), FORMULAS)
def test_elementwise_operators(formula, dtype):
    a, b = np.array([0.13, 0.41, 0.62, 0.87]), np.array([0.71, 0.23, 0.37, 0.55])
    a, b = (a + 0.3j * b, b - 0.4j * a) if dtype == "c16" else (a, b)
    check(fusec.compile(f"def f(A, B) -> (O) {{ O(i) = {formula} }}"), a, b)


def test_every_operator_on_floats_has_a_rule():
    linear = {"add", "subtract", "multiply", "negative"}
    covered = {*linear, *derivatives._STEPWISE, *derivatives._SLOPES, *derivatives._DIVISORS, *derivatives._ROUTES}
    assert {*operators.ARITHMETIC, *operators.FLOATING} <= covered


def test_digamma_has_full_precision():
    x = np.array([-31.7, -0.5, -1e-3, 1e-9, 0.49, 0.5, 1, 2, 9.5, 1e3, 1e12])
    gradient = interpreted(fusec.vjp(lambda x: scipy.special.gammaln(x), 0))(x, np.ones_like(x))
    np.testing.assert_allclose(gradient, scipy.special.digamma(x), rtol=1e-13)


@pytest.mark.parametrize(
    ("formula", "x", "slope"),
    [
        ("relu(A(i))", [-1, 0, 1], [0, 0, 1]),
        ("abs(A(i))", [-1, 0, 1], [-1, 0, 1]),
        ("max(A(i), 0)", [-1, 0, 1], [0, 0.5, 1]),
        ("sigmoid(A(i))", [-1000, 0, 1000], [0, 0.25, 0]),
        ("pow(A(i), 0) + pow(0, A(i) + 1)", [0, 2], [0, 0]),
        ("j1(A(i))", [0], [0.5]),
    ],
)
def test_kinks_and_extremes(formula, x, slope):
    function = fusec.vjp(fusec.compile(f"O(i) = {formula}"), 0)
    assert_same(interpreted(function)(np.array(x, float), np.ones(len(x))), np.array(slope, float))


def test_products_with_zeros():
    x = np.array([[2.0, 3, 5], [2, 0, 5], [0, 3, 0], [0, 0, 0]])
    gradient = interpreted(fusec.vjp(lambda x: x.prod(axis=1), 0))(x, np.ones(4))
    assert gradient.tolist() == [[15, 10, 6], [0, 10, 0], [0, 0, 0], [0, 0, 0]]
    check(lambda x: x.prod(axis=1), x, step=1e-4)


def test_ties_share_the_cotangent():
    x, g = np.array([[1.0, 3, 3], [2, 2, 2]]), np.array([6.0, 6])
    assert interpreted(fusec.vjp(lambda x: x.max(axis=1), 0))(x, g).tolist() == [[0, 3, 3], [2, 2, 2]]
    assert interpreted(fusec.vjp(lambda x: x.min(axis=1), 0))(x, g).tolist() == [[6, 0, 0], [2, 2, 2]]
    check(lambda a, b: (a @ b).max(axis=1) * np.sin(a).min(), normal(3, 4), normal(4, 5))


def test_every_kernel_finds_the_same_maximum(device):
    """The gradient compares the terms with their maximum again, and would be NaN if none were equal to it."""
    a, b = normal(40, 70), normal(70, 50)
    gradient = fusec.vjp(lambda a, b: (np.sin(a @ b) * 1.1 + 0.3).max(axis=1), 0)
    best = np.sin(a @ b).argmax(axis=1)
    expected = 1.1 * np.cos(a @ b)[np.arange(40), best, None] * b.T[best]
    np.testing.assert_allclose(device.get(gradient(*map(device.put, (a, b, np.ones(40))))), expected, atol=1e-10)


WINDOWS = {
    "plain": "O(n, x, y) +=! I(c, x + a, y + b) * W(n, c, a, b)",
    "strided": "O(n, x, y) +=! I(c, 2 * x + a, 3 * y + 2 * b) * W(n, c, a, b)",
    "padded": "O(n, x, y) +=! (x + a >= 1 && x + a <= 12 ? I(c, x + a - 1, y) : 0) * W(n, c, a, b)"
    " where x in 0:12, y in 0:13",
    "pooled": "O(c, x, y) max=! I(c, 2 * x + a, 2 * y + b) + W(0, c, a, b)",
    "upsampled": "O(c, x, y) = I(c, x / 2, y % 5) * W(0, c, 0, 0) where x in 0:24, y in 0:13",
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_cost_about_as_much_backwards(name):
    function, arguments = (
        fusec.compile(f"def f(float64(C,H,L) I, float64(N,C,A,B) W) -> (O) {{ {WINDOWS[name]} }}"),
        (normal(2, 12, 13), normal(4, 2, 3, 3)),
    )
    check(function, *arguments)
    backward = rewritten(fusec.vjp(function, 0), *arguments, interpreted(function)(*arguments))
    assert work(backward) <= 10 * work(rewritten(function, *arguments)) + 9 * arguments[0].size


def test_padding_that_is_an_argument_is_inverted_too():
    text = """def f(float64(N) I, float64(K) W, int p) -> (O) {
        O(x) +=! (x + k >= p && x + k < N + p ? I(x + k - p) : 0) * W(k) where x in 0:N
    }"""
    arguments = normal(200), normal(3), 1
    check(fusec.compile(text), *arguments)
    backward = interpreted(fusec.vjp(fusec.compile(text), 0))
    backward(*arguments, normal(200))
    assert work(backward.traces[0].graph) < 200 * 50


def test_a_function_of_a_broadcast_array():
    check(lambda x: np.exp(np.broadcast_to(x, (2, 3))), normal(3))


def test_a_reshape_is_undone_in_the_gradient():
    graph = rewritten(fusec.vjp(lambda x, w: x.reshape(4, 2, 3).reshape(8, 3) @ w), normal(4, 6), normal(3), normal(8))
    assert all(isinstance(each, Read) for op in graph.ops for each in accesses(op.body))


@pytest.mark.parametrize("seed", range(150))
def test_random_subscripts_are_transposed_exactly(seed):
    choice, builder = random.Random(seed), GraphBuilder()
    indices = [builder.index(choice.randint(1, 5)) for _ in range(choice.randint(1, 3))]
    shapes = [[choice.randint(1, 7) for _ in range(choice.randint(1, 3))], [builder.extents[i.size] for i in indices]]
    x, weights = (builder.array(DType.FLOAT64, shape) for shape in shapes)
    table = builder.array(DType.INT64, [5, 5])

    def subscript(depth=0):
        if (kind := choice.random()) < 0.15:
            return read(table, choice.choice(indices), choice.choice(indices))
        if kind < 0.4 and depth < 2:
            divisor = Const(choice.randint(1, 3), DType.INT64)
            part = apply(choice.choice(["floor_divide", "remainder"]), subscript(depth + 1), divisor)
            return apply("subtract", subscript(depth + 1), part) if kind < 0.2 else part
        terms = [Affine.of(index) * choice.choice([0, 0, 1, 1, 1, -1, 2, 3, -2]) for index in indices]
        return Position(sum(terms, Affine.of(choice.choice([0, 0, 1, -1, 3]))))

    body = apply("multiply", Gather(x, tuple(subscript() for _ in x.shape)), read(weights, *indices))
    cut = choice.randint(0, len(indices))
    result = builder.define(indices[:cut], body, indices[cut:])
    cotangent = builder.array(DType.FLOAT64, builder.shape(result))
    forward = builder.finish([result])
    verify(backward := builder.finish(pull_back(builder, [(result, cotangent)], [x], ())))
    *fixed, g = data(*shapes[1]), data(5, 5, dtype="i8", seed=seed) + 1, data(*builder.shape(result), seed=1)
    v = np.random.default_rng(seed).integers(-(10**6), 10**6, shapes[0]).astype(float)
    assert np.vdot(evaluate(backward, [v, *fixed, g])[0], v) == np.vdot(g, evaluate(forward, [v, *fixed, g])[0])


def test_the_gradients_of_a_product_share_their_steps():
    count, matrices = 12, [normal(2, 2, seed=seed) for seed in range(12)]
    graph = rewritten(fusec.vjp(lambda *each: np.linalg.multi_dot(each)), *matrices, normal(2, 2))
    assert len(graph.ops) <= 4 * count


def test_each_gradient_gets_its_own_cheapest_order():
    graph = rewritten(fusec.vjp(fusec.compile("ij,jk,k->i")), normal(30, 30), normal(30, 30), normal(30), normal(30))
    assert work(graph) <= 5 * 30**2


def test_dtypes_follow_the_arguments():
    a, b, g = data(3, 4, dtype="f2"), data(4, 2, dtype="c8"), data(3, 2, dtype="c8")
    got = interpreted(fusec.vjp(fusec.compile("ij,jk")))(a, b, g)
    assert_same(got, ((g @ b.conj().T).real.astype("f2"), a.T @ g))


def test_cotangents_are_told_from_optional_arguments():
    def two(x, scale=2.0, *, shift=0.0):
        return x * scale, (x + shift) ** 2, x > 0

    x, g, backward = data(3), data(3, seed=1), interpreted(fusec.vjp(two, 0))
    assert_same(backward(x, g, None, None), 2 * g)
    assert_same(backward(x, 5.0, g, g, None, shift=1.0), 5 * g + 2 * (x + 1) * g)
    assert_same(backward(x, None, None, None), np.zeros(3))


A, B, G = data(3, 4), data(4, 2), data(3, 2)


@pytest.mark.parametrize(
    ("wrt", "arguments", "error", "message"),
    [
        ("a", (), TypeError, "wrt must be the position"),
        ((0, 1.0), (), TypeError, "wrt must be the position"),
        ((), (), ValueError, "at least one"),
        ((1, 1), (), ValueError, "each once"),
        (-1, (), ValueError, "counted from 0"),
        (2, (A, B, G), ValueError, "wrt names argument 2.* only 3 positional"),
        (0, (A.astype(int), B, G), TypeError, "argument 0, which is an array of int64"),
        (0, (2.0, B, G), TypeError, "argument 0, which is a number"),
        (None, (A.astype(int), B.astype(int), G), TypeError, "no argument is a floating-point"),
        (0, (A, B), ValueError, "1 result.*as many cotangents"),
        (0, (A, B, G, G), ValueError, "1 result.*as many cotangents"),
        (0, (A, B, G.T), ValueError, r"cotangent 0 has shape \(2, 3\), but its result has \(3, 2\)"),
        (0, (A, B, G * 1j), TypeError, "cotangent 0 is complex128, but its result is float64"),
        (0, (A, B[:3], G), ValueError, "index j is 4"),
    ],
)
def test_mistakes(wrt, arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        fusec.vjp(fusec.compile("ij,jk"), wrt)(*arguments)
    assert isinstance(caught.value, fusec.FusecError)


def test_a_mistake_in_the_function_shows_its_line():
    with pytest.raises(fusec.FusecError, match=r"do not broadcast[\s\S]*a \+ b"):
        fusec.vjp(lambda a, b: (a + b, a))(A, B, A, A)
    with pytest.raises(TypeError, match="vjp takes a function"):
        fusec.vjp("ij->i")


def test_options_carry_over_unless_they_name_steps():
    function = fusec.compile("ij,jk,kl", optimize=[(0, 1), (0, 1)], target="sse2")
    assert fusec.vjp(function)._dispatcher.options == fusec.compile("i", target="sse2")._dispatcher.options
    assert fusec.vjp(function.with_options(optimize="greedy"))._dispatcher.options.optimize == "greedy"


def test_compiled_gradients_of_an_array_given_twice(device):
    a, c, g = data(5, 9), data(5, 5), data(9)
    on_device = device.put(a)
    got = fusec.vjp(fusec.compile("ig,ij,jg->g"))(on_device, device.put(c), on_device, device.put(g), alpha=0.5)
    assert_same(tuple(map(device.get, got)), (c @ a * g / 2, a * g @ a.T / 2, c.T @ a * g / 2))


def test_compiled_gradients_of_a_strided_window_and_a_maximum(device):
    function = fusec.vjp(
        fusec.compile("def f(I, W) -> (M) {\n O(n, x) +=! I(2 * x + k) * W(n, k)\n M(n) max=! O(n, x) }")
    )
    arguments = data(21), data(4, 3), data(4) * 2520
    assert_same(tuple(map(device.get, function(*map(device.put, arguments)))), interpreted(function)(*arguments))


@pytest.mark.parametrize(("rows", "count"), [(7, 30), (3000, 60)], ids=["few rows", "many rows"])
def test_compiled_gradients_of_a_gather(device, rows, count):
    table, keys, g = np.zeros((rows, 128)), abs(data(count, dtype="i4")) * 2, data(count, 128)
    expected = np.zeros_like(table)
    np.add.at(expected, keys, g)
    function, arguments = fusec.vjp(lambda table, keys: table[keys], 0), [*map(device.put, (table, keys, g))]
    assert_same(device.get(function(*arguments)), expected)
    assert function.plan(*arguments).flops < 100 * (rows + count) * 128


def test_a_vjp_inside_a_fused_function_sees_what_is_captured():
    stiffness = np.array([1.0, 2, 3])
    slope = fusec.vjp(fusec.fuse(lambda x: (stiffness * x * x).sum()), 0)
    forces = fusec.fuse(partial(lambda sign, x: sign * slope(x, 1.0), -1))
    assert forces(np.ones(3)).tolist() == [-2, -4, -6]
    stiffness[0] = 5
    assert forces(np.ones(3)).tolist() == [-10, -4, -6]
