"""Sums that depend on an extreme, or that read the same elements, share one loop and give what eager code gives."""

from itertools import product

import numpy as np
import pytest
from scipy import special

import fusec
from fusec.ir.lanes import statements
from fusec.ir.nest import Fold, Loop, Update
from fusec.passes.rewrite import rewrite
from tests.kits.random_graphs import empty_outputs, rebound_inputs, rebound_outputs
from tests.kits.random_programs import emulated, on_cpu, on_gpu, random_program, run
from tests.passes.test_indexed import graph_of
from tests.passes.test_schedules import TARGETS, runs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def weights(scores, axis=-1):
    return np.exp(scores - scores.max(axis, keepdims=True))


def normalised(terms, axis=-1):
    return terms / terms.sum(axis, keepdims=True)


def softmax(scores, axis=-1):
    return normalised(weights(scores, axis), axis)


def log_sum_exp(scores):
    return np.log(weights(scores).sum(-1)) + scores.max(-1)


def guarded_log_sum_exp(scores):
    shift = np.where(np.isinf(peak := scores.max(-1)), 0, peak)
    return np.log(np.exp(scores - shift[:, None]).sum(-1)) + shift


def averaged(terms, v):
    return (terms @ v) / terms.sum(1)[:, None]


def with_a_sink(s, v):
    shift = np.maximum(s.max(1, keepdims=True), 1.5)
    terms = np.exp(s - shift)
    return terms / (terms.sum(1, keepdims=True) + np.exp(1.5 - shift)) @ v


def rows(s):
    return np.arange(s.shape[0])[:, None]


def columns(s):
    return np.arange(s.shape[1])


# Each takes the scores and the values.
DEPENDENT = {
    "a softmax": lambda s, v: softmax(s * 0.3) @ v,
    "SciPy's softmax": lambda s, v: special.softmax(s, axis=1) @ v,
    "along columns": lambda s, v: softmax(s.T, 0).T @ v,
    "a cap": lambda s, v: softmax(5 * np.tanh(s / 5)) @ v,
    "a temperature": lambda s, v: averaged(np.exp((s - s.max(1)[:, None]) / 0.7), v),
    "a minimum": lambda s, v: averaged(np.exp2(s.min(1)[:, None] - s), v),
    "a reciprocal": lambda s, v: (weights(s) * (1 / weights(s).sum(1)[:, None])) @ v,
    "a sink": with_a_sink,
    "a literal scale": lambda s, v: normalised(np.exp((s - s.max(1)[:, None]) * 0.7)) @ v,
    "dropout": lambda s, v: (softmax(s) * (v[:, 0] > 0) * 2) @ v,
    "two values": lambda s, v: (softmax(s) @ v) * (softmax(s) @ v**2),
    "a mean score": lambda s, v: (softmax(s) * s).sum(1),
    "a projection": lambda s, v: (softmax(s) @ v) @ v[: v.shape[1]],
    "a log-sum-exp": lambda s, v: log_sum_exp(s),
    "a guarded log-sum-exp": lambda s, v: guarded_log_sum_exp(s),
    "two extremes": lambda s, v: log_sum_exp(s) + log_sum_exp(-s),
    "a position": lambda s, v: np.round(s).argmax(1),
    "a count of ties": lambda s, v: (np.round(s) == np.round(s).min(1)[:, None]).sum(1),
}
MASKS = {
    "causal": lambda s: np.where(columns(s) > rows(s), -np.inf, s),
    "an empty row": lambda s: np.where(columns(s) < rows(s), s, -np.inf) / 3,
    "late": lambda s: np.where(columns(s) >= rows(s) + 70, s, -np.inf),
    "a distance": lambda s: np.where(abs(columns(s) - 3 * rows(s)) <= 9, s, -np.inf),
    "added": lambda s: s + np.where((columns(s) <= rows(s) + 40) & ~(rows(s) + 40 - columns(s) >= 17), 0, -np.inf),
    "ones": lambda s: np.where(np.tril(np.ones(s.shape)) == 0, -np.inf, s),
    "infinities": lambda s: s + np.triu(np.full(s.shape, -np.inf), 5),
    "no limit": lambda s: np.where(columns(s) - rows(s) < np.iinfo(int).max, s, -np.inf),
    "a finite fill": lambda s: np.where(columns(s) >= rows(s), -1e9, s),
    "a negative scale": lambda s: np.where(columns(s) > rows(s), -np.inf, s) * -0.5,
}
DEPENDENT |= {name: lambda s, v, mask=mask: softmax(mask(s)) @ v for name, mask in MASKS.items()}
DEPENDENT["a masked log-sum-exp"] = lambda s, v: guarded_log_sum_exp(MASKS["an empty row"](s))
SIBLINGS = {
    "a kernel's average": lambda s, v: averaged(np.exp(s / 4), v),
    "a gate": lambda s, v: np.tanh(s @ v) * (s @ v**2),
    "two moments": lambda s, v: (s * s).mean(1) - s.mean(1) ** 2,
    "a range": lambda s, v: s.max(1) - s.min(1),
}
LAUNCHES = pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 1}) + runs(on_cpu, {"avx2": 1}) + runs(on_gpu, {"sm_90": 3}, pytest.mark.gpu),
)
FEW_LAUNCHES = pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 1}) + runs(on_cpu, {"avx2": 1}) + runs(on_gpu, {"sm_90": 4}, pytest.mark.gpu),
)


def in_turns(names):
    """Each case runs in the emulator or on the CPU, by turns, and also on a GPU."""
    hosts = [(emulated, TARGETS["sm_90"]), (on_cpu, TARGETS["avx2"])]
    cases = [pytest.param(name, *hosts[place % 2], 0, id=name) for place, name in enumerate(names)]
    for name, seed in product(names, range(4)):
        cases.append(pytest.param(name, on_gpu, TARGETS["sm_90"], seed, id=f"{name}-gpu-{seed}", marks=pytest.mark.gpu))
    return pytest.mark.parametrize(("name", "launch", "target", "seed"), cases)


def operands(seed, dtype="f8"):
    """An `arange` of 64 or fewer is not traced, and so gives no mask that is affine."""
    rng = np.random.default_rng(seed)
    m, n, d, i = rng.integers((65, 72, 2, 2), (72, 110, 9, 9))
    return [rng.normal(size=shape).astype(dtype) for shape in ((m, d), (n, d), (n, i))]


def special_scores(rng):
    s, v = rng.normal(size=(14, 100)), rng.normal(size=(100, 3))
    s[0], s[1], s[2] = -np.inf, np.inf, np.nan
    s[3, :80], s[4, :80], s[5, 20:] = -np.inf, np.inf, -np.inf
    s[6, 3], s[7, 97], s[8, 3], s[9, 97] = np.nan, np.nan, np.inf, np.inf
    s[10] = np.where(np.arange(100) < 70, -np.inf, s[10] - 2000)
    s[11] *= 1e300
    s[12] = np.arange(100) * 40
    return s, v


def outcome(function, arrays, launch, target, seed, **choices):
    """Runs the function under random schedules, by default fused as far as it can be. It gives the Program too."""
    graph = graph_of(function, *arrays)
    rewritten, outputs = rewrite(graph, device=target.device), empty_outputs(graph)
    program = random_program(rewritten, target, seed, **{"fusing": 1, "tries": 300} | choices)
    inputs = rebound_inputs(graph, rewritten, arrays)
    run(program, rewritten, inputs, rebound_outputs(graph, rewritten, outputs), launch)
    return outputs, program


def compared(function, arrays, launch, target, seed, **choices):
    """Checks the outcome against NumPy's, and gives the Program."""
    outputs, program = outcome(function, arrays, launch, target, seed, **choices)
    bound, wanted = 300 * np.finfo(arrays[0].dtype).eps, function(*arrays)
    for got, want in zip(outputs, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        np.testing.assert_allclose(got, want, rtol=bound, atol=bound, err_msg=str(program))
    return program


def statements_of(program):
    return [statement for kernel in program.kernels for statement in statements(kernel.nest.body)]


def checked(function, arrays, launch, target, seed):
    return statements_of(compared(function, arrays, launch, target, seed))


@LAUNCHES
@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_sums_share_the_loop_of_their_extreme(name, launch, target, seed):
    seed += list(DEPENDENT).index(name)
    arrays = operands(seed, "f8" if seed % 3 or name in ("a position", "a count of ties") else "f4")
    program = compared(lambda q, k, v: DEPENDENT[name](q @ k.T, v), arrays, launch, target, seed)
    found = statements_of(program)
    assert any(isinstance(each, Update) for each in found)
    assert len(program.kernels) == 1 + len(program.totals)
    has_window = any(isinstance(each, Loop) and each.window for each in found)
    assert has_window == (name in MASKS or "masked" in name)


@LAUNCHES
@pytest.mark.parametrize("name", SIBLINGS)
def test_siblings_share_a_loop(name, launch, target, seed):
    found = checked(lambda q, k, v: SIBLINGS[name](q @ k.T, v), operands(seed), launch, target, seed)
    assert any(isinstance(each, Fold) and len(each.steps) == 2 for each in found)


@LAUNCHES
@pytest.mark.parametrize(
    "name",
    ["a softmax", "a minimum", "a sink", "a log-sum-exp", "a guarded log-sum-exp", "a position", "a count of ties"],
)
def test_special_scores(name, launch, target, seed):
    s, v = special_scores(np.random.default_rng(seed))
    assert any(isinstance(each, Update) for each in checked(DEPENDENT[name], [s, v], launch, target, seed))


def test_a_value_that_is_not_finite_spreads_through_a_mask_of_data():
    s, v = np.zeros((4, 100)), np.ones((100, 2))
    s[:, :70], v[0, 0] = -np.inf, np.inf
    checked(DEPENDENT["a softmax"], [s, v], on_cpu, TARGETS["avx2"], 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda s, v: np.exp(s - (2 * s).max(1)[:, None]) @ v,
        lambda s, v: np.exp(s - s[:, :80].max(1)[:, None]) @ v,
        lambda s, v: np.exp(s - s.max(0)) @ v,
        lambda s, v: np.exp((s - s.max(1)[:, None]) * v[:, 0] ** 2) @ v,
        lambda s, v: np.exp(-((s - s.max(1)[:, None]) ** 2)) @ v,
        lambda s, v: (weights(s) + 1) @ v,
        lambda s, v: (weights(s) * (s - s.max(1)[:, None])) @ v,
        lambda s, v: (1 / weights(s)) @ v,
        lambda s, v: np.where(s > 0, weights(s), 1) @ v,
        lambda s, v: weights(s).min(1),
    ],
)
def test_other_sums_wait_for_the_final_extreme(function):
    rng = np.random.default_rng(0)
    found = checked(function, [rng.normal(size=(20, 100)), rng.normal(size=(100, 3))], on_cpu, TARGETS["avx2"], 0)
    assert not any(isinstance(each, Update) for each in found)


@pytest.mark.parametrize("launch", [emulated, on_cpu, pytest.param(on_gpu, marks=pytest.mark.gpu)])
def test_hidden_tiles_are_never_read(launch):
    def attention(s, v, lengths):
        return softmax(np.where(columns(s) < lengths[:, None], s, -np.inf)) @ v

    rng, target = np.random.default_rng(0), TARGETS["avx2" if launch is on_cpu else "sm_90"]
    arrays = [rng.normal(size=(9, 200)), rng.normal(size=(200, 3)), np.array([-5, 0, 1, 7, 32, 33, 64, 99, 100])]
    graph, want = graph_of(attention, *arrays), attention(*arrays)
    arrays[1][128:] = np.nan
    rewritten, outputs = rewrite(graph, device=target.device), empty_outputs(graph)
    run(random_program(rewritten, target, 1, fusing=1), rewritten, arrays, outputs, launch)
    np.testing.assert_allclose(outputs[0], want, rtol=1e-12)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("launch", "target"), [(emulated, "sm_90"), (on_cpu, "avx2")])
def test_extremes_that_meet_other_rows_or_each_other(launch, target, seed):
    def transposed(q, k, v):
        s = q @ k.T - (k * k).sum(1)
        return weights(s).sum(1)[:, None] + s.max(1)

    def joint(q, k, v):
        s, t = q @ k.T, q @ k.T * v[:, 0]
        shift = np.maximum(s.max(1), t.max(1))[:, None]
        return np.exp(s - shift).sum(1) + np.exp(t - shift).sum(1)

    def bounded(q, k, v):
        s = q @ k.T
        return np.exp(s - np.maximum(s.max(1), np.where(q[:, 0] > 0, np.inf, s.min(1)))[:, None]).sum(1)

    for function in (transposed, joint, bounded):
        checked(function, operands(seed), launch, TARGETS[target], seed)


@pytest.mark.parametrize(
    ("function", "dtype", "score", "value"),
    [
        (lambda s, x: (softmax(s) * x * x).sum(1), "f2", 1, 1000),
        (lambda s, x: (softmax(s) * 2.5 * x).sum(1), "f2", 1, 60000),
        (lambda s, x: (softmax(s) / x).sum(1), "f2", 1, 1e-5),
        (lambda s, x: (softmax(s) * x * x).sum(1), "f4", -1e9, 1e20),
        (lambda s, x: normalised(np.exp(s.max(1)[:, None] - s)) @ x, "f4", -78, 1e5),
        (lambda s, x: normalised(np.exp((s - s.max(1)[:, None]) * -1.1)) @ x, "f4", -70, 1e6),
        (lambda s, x: normalised(np.exp(s - s[:, 100:].max(1)[:, None])) @ x, "f4", 78, 1e5),
    ],
)
def test_no_term_overflows_that_is_finite_as_written(function, dtype, score, value):
    s, x = np.zeros((4, 2000), dtype), np.ones(2000, dtype)
    s[:, :40], x[:40] = score, value
    assert np.isfinite(function(s, x)).all()
    checked(function, [s, x], on_cpu, TARGETS["avx2"], 0)


def test_a_softmax_that_is_also_a_result_keeps_its_normaliser():
    def both(s, v):
        return (p := softmax(s)), p @ v

    s, v = np.zeros((4, 100)), np.full((100, 2), 1e307)
    assert all(map(np.allclose, fusec.fuse(both)(s, v), both(s, v)))


@pytest.mark.parametrize("target", ["sm_90", "avx2"])
def test_attention_among_other_steps_stores_no_scores(target):
    def layer(x, wq, wk, wv, wo):
        return x + softmax(MASKS["causal"]((x @ wq) @ (x @ wk).T)) @ (x @ wv) @ wo

    length = 65536
    x, *w = (np.empty(shape, "f4") for shape in [(length, 512), (512, 64), (512, 64), (512, 64), (64, 512)])
    assert fusec.fuse(layer, target=target).plan(x, *w).workspace_bytes < 0.01 * length**2 * 4


def test_the_language():
    program = fusec.compile("""
        def attention(float64(M, D) Q, float64(N, D) K, float64(N, I) V) -> (O) {
            S(m, n) +=! Q(m, d) * K(n, d)
            Peak(m) max=! S(m, n)
            Total(m) +=! exp(S(m, n) - Peak(m))
            O(m, i) +=! exp(S(m, n) - Peak(m)) / Total(m) * V(n, i)
        }
    """)
    q, k, v = (np.random.default_rng(0).normal(size=(2000, 16)) for _ in range(3))
    plan = program["attention"].plan(q, k, v)
    assert plan.workspace_bytes == 0 and "repair(Peak)" in plan.explain()
    np.testing.assert_allclose(plan(q, k, v), softmax(q @ k.T) @ v, atol=1e-12)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_pytorch_s_attention(dtype, device):
    torch = pytest.importorskip("torch")

    def attention(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    where = "cpu" if isinstance(device.put(np.ones(1)), np.ndarray) else "cuda"
    q, k, v = torch.randn(3, 2, 8, 1500, 40, generator=torch.Generator().manual_seed(0)).to(
        where, getattr(torch, dtype)
    )
    plan = fusec.fuse(attention).plan(q, k, v)
    assert plan.workspace_bytes == 0
    error = (plan(q, k, v).double() - attention(q.double(), k.double(), v.double())).abs().max()
    assert error < 8 * torch.finfo(q.dtype).eps


def test_a_read_at_the_position_of_an_extreme_needs_no_check():
    def nearest(x, centres):
        return centres[((centres * centres).sum(1) - 2 * x @ centres.T).argmin(1)]

    x, centres, _ = operands(0)
    plan = fusec.fuse(nearest).plan(x, centres)
    assert not plan._launchers[0].argument_map.traced.checks
    np.testing.assert_array_equal(plan(x, centres), nearest(x, centres))
