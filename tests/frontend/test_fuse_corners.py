"""Constants, subscripts of rank 0, numbers and `no_grad`: a fused function does as an eager one does, or refuses."""

import math
from functools import partial

import numpy as np
import pytest

import fusec
from fusec.frontend.modes import tensors_on
from fusec.frontend.tracing import Pullback
from tests.kits.interpreted import Interpreted, assert_same, data

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::PendingDeprecationWarning")

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 4.0, -4.0]


def function_of(program, xp=np):
    """The last of the program's lines, which end at `|`, gives the result."""
    *steps, result = program.split(" | ")
    scope = {"np": np, "torch": torch, "xp": xp}
    exec("\n    ".join(["def f(x, y):", *steps, f"return {result}"]), scope)
    return scope["f"]


def assert_as_eager(program, xp, x, y):
    f = function_of(program, xp)
    assert_same(Interpreted(f)(x, y), f(x, y), tolerance=8)


def assert_refused(program, xp, x, y):
    with pytest.raises(fusec.FusecError, match=r"line \d"):
        Interpreted(function_of(program, xp))(x, y)


@pytest.mark.parametrize("length", [4, 100])
@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize(
    "program",
    [
        "t = xp.arange(len(x), dtype=x.dtype); v = t[:2]; t += x | v",
        "t = xp.linspace(0, 1, len(x), dtype=x.dtype); t[1:] = x[1:] | t",
        "t = xp.ones_like(x).cumsum(0); t *= x | t",
        "x * xp.arange(len(x)).nbytes",
        "x * len(f'{xp.arange(len(x))[3]:d}')",
    ],
)
def test_constants_trace_at_every_length(program, xp, length):
    assert_as_eager(program, xp, xp.asarray(data(length)), None)


@pytest.mark.parametrize(
    "program",
    [
        "torch.tensor(y) * x",
        "t = torch.as_tensor([True, False, False]); same = t; t |= x[0] > 0 | same",
        "torch.as_tensor([y, 1, 2]) * x",
        "t = torch.tensor([1.0, 2, 3]); t[0] = x[0, 0] | t",
        "t = x.clone() | for row in torch.arange(2): t[row].add_(1); t[row] *= 2 | t",
    ],
)
def test_tensors_from_numbers(program):
    assert_as_eager(program, torch, torch.tensor(data(3, 3)), 0.5)


@pytest.mark.parametrize("program", ["t = x * 1; row = t[y]; row += 1 | t", "t = x * 1; row = t[y]; t += 1 | row"])
def test_a_tensor_of_rank_zero_picks_a_view(program):
    assert_as_eager(program, torch, torch.tensor(data(3, 3)), torch.tensor(1))


@pytest.mark.parametrize(
    "program",
    [
        *("torch.empty(3).uniform_() * x", "torch.tensor([0.5] * 3).bernoulli() * x", "torch.arange(3.).normal_() * x"),
        *("torch.nn.functional.dropout(torch.arange(3.)) * x", "torch.nn.init.orthogonal_(torch.eye(3)) * x"),
        *("torch.distributions.Normal(0., 1.).sample() * x", "x @ torch.nn.Linear(3, 3).weight.double()"),
        *("t = torch.zeros(2, 3); t.t_() | t", "t = torch.zeros(3); t.numpy()[0] = 1 | t * x"),
        *("torch.mm(x[0], x[0])", "torch.dot(x, x)", "torch.bmm(x[None], torch.stack([x, x]))", "x[0].tril()"),
        *("x.split([1, 1])", "x.long().mean()", "x.masked_fill(x, 0)", "t = x.to(torch.uint8); t[0] = 300 | t"),
    ],
)
def test_refused_on_tensors(program):
    assert_refused(program, torch, torch.tensor(data(3, 3)), torch.tensor(1))


@pytest.mark.parametrize(
    "program",
    [
        *("x * np.ma.array([1, 2, 3], mask=[0, 1, 0])", "x * np.asmatrix(np.eye(3))", "np.asmatrix(np.eye(3)) * x"),
        "np.tril(np.ones((3, 3))).T.ravel('K')",
        *("t = np.ones(4); t.resize(2, 2) | t", "t = x.copy(); row = t[y[0]]; row += 1 | t"),
        *("t = x.astype(np.uint8); t[0] = -1 | t", "t = x.copy(); t[0] = 1j | t", "np.full(3, np.nan, int)"),
    ],
)
def test_refused_on_arrays(program):
    assert_refused(program, np, data(3, 3), np.array([1]))


def test_a_write_by_compiled_code_is_not_lost():
    blas = pytest.importorskip("scipy.linalg.blas")
    with pytest.raises(fusec.FusecError, match="changed an array in place"):
        Interpreted(lambda x: (t := np.ones(3), blas.dscal(2.0, t), t * x)[2])(data(3))


def test_only_the_functions_own_random_numbers_are_refused():
    stats = pytest.importorskip("scipy.stats")
    with pytest.raises(fusec.FusecError, match="random numbers"):
        Interpreted(lambda x: x * stats.norm.rvs())(data(3))
    assert_same(Interpreted(lambda x: (stats.norm.rvs(), x * 2)[1])(data(3)), data(3) * 2)


@pytest.mark.parametrize("program", ["x.var()", "x.std(0)", "np.linalg.norm(x)", "np.linalg.norm(x, axis=0)"])
@pytest.mark.parametrize("scale", [1, 200])
def test_statistics_of_halves_overflow_as_in_numpy(program, scale):
    assert_as_eager(program, np, data(6, dtype="f2") * scale, None)


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize("dtype", ["f2", "f8"])
@pytest.mark.parametrize("program", ["x ** 0.5", "xp.pow(x, 0.5)", "x[3] ** 0.5"])
def test_square_roots_as_powers(program, dtype, xp):
    assert_as_eager(program, xp, xp.asarray(np.array(SPECIAL, dtype)), None)


def test_an_exponent_that_is_an_argument_may_be_a_half():
    f, x = fusec.fuse(lambda x, y: x**y), np.array(SPECIAL)
    for exponent in (2.0, 0.5):
        assert repr(f(x, exponent)) == repr(x**exponent)


def test_complex_zero_to_the_zero():
    assert_as_eager("x ** x", torch, torch.tensor([0j, 2]), None)


@pytest.mark.parametrize("divided", ["1 / (y - 2)", "(y - 2) ** -1"])
def test_a_warm_call_raises_where_python_divides_by_zero(divided):
    f, x = fusec.fuse(function_of(f"x * ({divided})")), data(3)
    for _ in range(3):
        assert_same(f(x, 4.0), x / 2)
    with pytest.raises(fusec.FusecError, match=r"line 2.*ZeroDivisionError"):
        f(x, 2.0)
    assert_same(f(x, 3.0), x)


def test_a_division_on_another_path_does_not_raise():
    f, x = Interpreted(function_of("x * (1 / y if y else 3)")), data(3)
    assert_same((f(x, 2.0), f(x, 0.0)), (x / 2, x * 3))


@pytest.mark.parametrize(("first", "second"), [(1, 1.0), (0.0, -0.0), ((1,), (1.0,))])
def test_keys_that_are_equal_but_differ(first, second):
    table = {}

    def f(x):
        key = np.ravel(next(iter(table)))
        return x * key, x / key

    fused, x = Interpreted(f), data(3, dtype="i8")
    for key in (first, second):
        table.clear()
        table[key] = None
        assert_same(fused(x), f(x))


def test_errors_are_caught_as_eagerly():
    assert_as_eager("try: x = x.sum(3) | except IndexError: x = -x | except ValueError: pass | x", np, data(3), None)
    assert_as_eager("try: t = x.astype(int); t += 0.5 | except TypeError: t = -x | t", np, data(3), None)


def test_a_device_has_its_index():
    f = function_of("x.to('cuda:1').to(x.device) * x.device.index * x.is_cuda * 2")
    with tensors_on("cuda:1"):
        assert_same(Interpreted(f)(torch.ones(3), None), torch.ones(3) * 2)


@pytest.mark.parametrize(
    "step",
    [
        *("t = x.clone()", "t = x.T.T", "t = x[0]", "t = x.flip(0)", "t = torch.stack([x])[0]", "t = x.contiguous()"),
        *("t += y", "t.clamp_(0, 1)", "t[0] = y[1]", "t[:, 1].zero_()", "t = torch.zeros_like(x); t[:] = x"),
    ],
)
def test_gradients_under_no_grad(step):
    f = function_of(f"t = x * 2 | with torch.no_grad(): {step} | t * t * y + x")
    x, y, cotangent = (torch.tensor(data(3, 3, seed=seed)) for seed in range(3))
    got = Interpreted(partial(Pullback((0, 1)), f))(x, y, cotangent)
    assert_same(got, torch.autograd.grad(f(x.requires_grad_(), y.requires_grad_()), (x, y), cotangent))


def test_a_vjp_under_no_grad():
    gradient = fusec.vjp(lambda x: x.clone() * x.detach(), wrt=0)

    def f(x):
        with torch.no_grad():
            return gradient(x, x)

    x = torch.tensor(data(3))
    assert_same(Interpreted(f)(x), x * x)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("X(i) > 0 ? sqrt(X(i)) : 0", [0, 0, 0.25]),
        ("r > 0 ? sqrt(r) : (r < 0 ? log(-r) : r) where r = X(i)", [-1, 1, 0.25]),
        ("r <= 0 ? 0 : 1 / r where r = X(i) * 2", [0, 0, -1 / 32]),
    ],
)
def test_guarded_arithmetic_has_no_gradient(value, expected):
    f = fusec.compile(f"Y(i) = {value}")
    assert_same(Interpreted(partial(Pullback(0), f))(np.array([-1.0, 0, 4]), np.ones(3)), np.array(expected))
