"""`fusec.benchmark`: the peers run the user's own chain, results are checked, and reports last."""

import json
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pytest

import fusec
from fusec.benchmarking import ceilings, peers
from fusec.benchmarking.arrays import as_tuple
from fusec.benchmarking.calls import task_of_call
from fusec.benchmarking.dialects import Skipped
from fusec.benchmarking.measuring import Race
from fusec.benchmarking.paths import along_paths
from fusec.benchmarking.reports import Report
from fusec.benchmarking.results import Row, title_of
from fusec.benchmarking.timing import Contender
from fusec.benchmarking.transcripts import Transcript
from fusec.ir.dtypes import DType
from fusec.ir.graph import Tensor
from fusec.ir.graph.evaluate import evaluate
from fusec.runtime.dispatch.arguments import describe
from tests.kits.random_graphs import random_case
from tests.kits.runtime_kit import whole

pytestmark = pytest.mark.usefixtures("brief_benchmarks")

A, B, V = whole(6, 6), whole(6, 4), whole(6)
SOFTMAX = "top(n) max=! X(n,d); E(n,d) = exp(X(n,d) - top(n)); total(n) +=! E(n,d); Y(n,d) = E(n,d) / total(n)"
CHAINS = {
    "einsum": (fusec.compile("ig,ij,jg->g"), B, A, B),
    "diagonal and broadcast": (fusec.compile("ii,ij,jk"), A, A, B[:1]),
    "permutation": (fusec.compile("ij->ji"), B),
    "half": (fusec.compile("ij,jk,kl"), *(each.astype(np.float16) for each in (A, A, B))),
    "mixed dtypes": (fusec.compile("ij,jk"), A.astype(np.float32), B.astype(np.int64)),
    "integers": (fusec.compile("ij->i"), B.astype(np.int32)),
    "softmax": (fusec.compile(SOFTMAX), B),
    "scalars": (fusec.compile("Y(i) +=! s * max(A(i,j), 0.5) * V(j) * t()"), 0.25, A, V, np.array(3.0)),
    "positions": (fusec.compile("Y(i,j) = j <= i ? A(i,j) : 0"), A),
    "slices": (fusec.fuse(lambda a: a[::-2, 1:4].T * a[0, :3, None] - a[4:1:-1, ::2]), A),
    "reshapes": (fusec.fuse(lambda a, b: a.reshape(4, 9).sum(1) + b.reshape(-1)[:4]), A, B),
    "equal subscripts": (fusec.fuse(lambda a, b: (a @ b, b.T @ a, (a + 1).prod(0), a.min())), A, B),
    "complex": (fusec.fuse(lambda z: abs(z.conj() @ z) + z.real.mean()), whole(6, 6, dtype=complex)),
    "captured": (fusec.fuse(lambda v: np.tanh(A @ v) ** 2), V),
}


@pytest.mark.parametrize("peer", ["numpy", "torch", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CHAINS)
def test_a_peer_computes_what_the_graph_means(name, peer):
    library = pytest.importorskip(peer)
    function, *args = CHAINS[name]
    arguments = function.source.arguments(tuple(args), {})
    traced = function._dispatcher.trace(list(map(describe, arguments)), None)
    expected = evaluate(traced.graph, [arguments[at] for at in traced.feeds])
    if peer == "cupy":
        args = [library.asarray(each) if isinstance(each, np.ndarray) else each for each in args]
    results = as_tuple(peers.PEERS[peer].prepare(task_of_call(name, function, args).steps).call())
    for result, wanted in zip(results, expected, strict=True):
        got = np.asarray(result.get() if peer == "cupy" else result)
        np.testing.assert_allclose(got, wanted, rtol=2e-3 if name == "half" else 1e-12, strict=True)
        assert peer == "cupy" or not any(np.shares_memory(got, each) for each in args)


def test_transcripts_of_random_graphs_mean_the_same():
    checked = 0
    for seed in range(150):
        graph, arguments = random_case(seed, dtypes=[DType.FLOAT64, DType.INT32], steps=2)
        given = dict(zip(graph.inputs, arguments))
        with suppress(Skipped), np.errstate(all="ignore"):
            transcript = Transcript(graph, given)
            arrays = [value for each, value in given.items() if isinstance(each, Tensor)] + transcript.constants
            results = transcript.chain(np, {})(along_paths(np, transcript.paths), *arrays)
            for result, wanted in zip(as_tuple(results), evaluate(graph, arguments), strict=True):
                np.testing.assert_allclose(np.asarray(result), wanted, atol=1e-9, strict=True, err_msg=transcript.text)
            checked += 1
    assert checked > 100


def test_a_transcript_is_what_a_user_would_write():
    function = fusec.fuse(lambda a, b: np.exp(a @ b).sum(0) * b[0])
    graph = function._dispatcher.trace(list(map(describe, function.source.arguments((A, B), {}))), None).graph
    assert "= (einsum('ab->b', exp(einsum('ab,bc->ac', x0, x1))) * x1[0, :])" in Transcript(graph, {}).text


@pytest.mark.parametrize("kind", ["string", "function", "plan"])
def test_every_way_in_gets_a_full_report(kind, device):
    a, b, peer = device.put(A), device.put(B), "numpy" if device.name == "cpu" else "cupy"
    function = fusec.compile("ig,ij,jg->g")
    chain = {"string": "ig,ij,jg->g", "function": function, "plan": function.plan(b, a, b)}[kind]
    report = fusec.benchmark(chain, b, a, b, peers=[peer])
    (row,) = report.rows
    assert row.call_us.keys() == row.first_call_s.keys() == row.errors.keys() == {"fusec", peer}
    assert (row.flops, row.bytes) == (2 * 6 * 6 * 4 + 2 * 6 * 4, 8 * (24 + 36 + 4))
    assert row.floor_us == pytest.approx(row.bytes / 10e3)
    assert report.speedup == pytest.approx(row.call_us[peer] / row.call_us["fusec"])
    assert (row.device_us is not None) == (device.name == "cuda")
    assert f"Speed-up over the best peer, {title_of(peer)}" in str(report)


def test_tensors_are_timed_without_their_gradients(device):
    torch = pytest.importorskip("torch")
    a = torch.tensor(A, dtype=torch.bfloat16, device=device.name, requires_grad=True)
    own = "numpy" if device.name == "cpu" else "cupy"
    (row,) = fusec.benchmark("ij,jk", a, a, peers=["torch", own]).rows
    assert (set(row.call_us), row.skipped) == ({"fusec", "torch"}, {own: "it cannot take PyTorch's bfloat16"})
    assert (row.device_us is not None) == (device.name == "cuda")


def test_jax_takes_any_view_and_keeps_its_settings():
    jax = pytest.importorskip("jax")
    before = jax.config.jax_enable_x64
    (row,) = fusec.benchmark("ij,j", A[::-1, ::2], np.broadcast_to(2.0, 3), peers=["jax"]).rows
    assert (set(row.call_us), jax.config.jax_enable_x64) == ({"fusec", "jax"}, before)


def test_a_chain_that_peers_cannot_spell_says_so_and_is_still_checked():
    report = fusec.benchmark("O(i) +=! X(i + k) * F(k)", V, V[:3], peers=["numpy"])
    assert report.rows[0].errors == {"fusec": 0}
    assert "Skipped numpy: the chain reads windows" in str(report)
    assert "checked against fusec's own unfused plan" in str(report)


def test_a_peer_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda package: package == "numpy")
    assert "Skipped torch, torch.compile, torch.autotune: the package torch is not" in str(fusec.benchmark("ij->i", A))
    with pytest.raises(ValueError, match="needs the package pytblis"):
        fusec.benchmark("ij->i", A, peers=["tblis"])


@pytest.mark.parametrize("spoil", [lambda x: x * (1 + 1e-9), lambda x: x * np.nan, np.float32, np.ravel])
def test_a_wrong_result_gets_no_time(spoil, monkeypatch):
    wrong = peers.Peer(lambda steps: Contender(lambda: spoil(A @ B)), "numpy")
    monkeypatch.setitem(peers.PEERS, "numpy", wrong)
    row = Race(task_of_call("product", fusec.compile("ij,jk"), (A, B)), ["numpy"]).finish()
    assert (set(row.call_us), row.speedup) == ({"fusec"}, None)
    assert "the result is" in row.failures["numpy"]


@pytest.mark.parametrize("good_calls", [1, 4], ids=["at once", "in a later burst"])
def test_a_peer_that_fails_while_it_is_timed_leaves_the_others_their_times(good_calls, monkeypatch):
    results = [A @ B] * good_calls

    def call():
        if not results:
            raise MemoryError("the GPU is full")
        return results.pop()

    monkeypatch.setitem(peers.PEERS, "torch", peers.Peer(lambda steps: Contender(call), "numpy"))
    row = Race(task_of_call("product", fusec.compile("ij,jk"), (A, B)), ["torch", "numpy"]).finish()
    assert set(row.call_us) == {"fusec", "numpy"}
    assert row.failures == {"torch": "MemoryError: the GPU is full"}


def test_a_finished_race_empties_the_memory_pools(monkeypatch):
    race, released = Race(task_of_call("product", fusec.compile("ij,jk"), (A, B)), ["numpy"]), []
    monkeypatch.setattr("fusec.benchmarking.measuring.release_memory", released.append)
    race.finish()
    assert released == [np]


@pytest.mark.parametrize("operand", [A, np.zeros(3), np.zeros((0, 3))], ids=["not finite", "zero", "empty"])
def test_results_without_a_norm_can_be_right(operand):
    report = fusec.benchmark(fusec.fuse(lambda x: x * np.log(x + 1)), operand, peers=["numpy"])
    assert set(report.rows[0].call_us) == {"fusec", "numpy"}, str(report)


@pytest.mark.parametrize(
    "arguments, settings, message",
    [
        ((np.sum, A), {}, "use fusec.fuse"),
        (("ij,jk", B, B), {}, "index j is 4"),
        (("i->", [1.0]), {}, "argument 0 is list"),
        (("ij->", A), {"peers": ["cupy"]}, "not one for cpu"),
        (("ij->", A), {"tolerance": -1}, "tolerance must"),
        ((fusec.compile("ij->", device="cuda"), A), {}, "upload"),
    ],
)
def test_mistakes_are_raised(arguments, settings, message):
    with pytest.raises(fusec.FusecError, match=message):
        fusec.benchmark(*arguments, **settings)


def test_a_plan_refuses_other_arrays():
    with pytest.raises(ValueError, match="this plan was made for"):
        fusec.benchmark(fusec.compile("ij->i").plan(A), B, peers=[])


def test_the_ceiling_is_the_faster_of_blas_and_generated_code(monkeypatch):
    monkeypatch.setattr(ceilings, "product_extent", lambda device, dtype: 10)
    monkeypatch.setitem(ceilings.STREAMED_BYTES, "cpu", 1 << 16)

    def seconds(call, xp, device):
        call()
        return 1 if isinstance(call.func, fusec.Function) else 4

    monkeypatch.setattr(ceilings, "_least_seconds", seconds)
    assert ceilings.ceilings("a machine", "cpu", "float64") == (2000, 2 << 16)


def example_report():
    rates = {"peak_flops_per_s": 1e11, "peak_bytes_per_s": 1e10}
    rows = [
        Row("$fast$ <b>", "float64", flops=10**6, bytes=10**4, call_us={"fusec": 20.0, "jax": 80.0}, **rates),
        Row("slow", "float32", flops=10**3, bytes=10**5, call_us={"fusec": 40.0, "jax": 20.0}, **rates),
        Row("broken", "float32", call_us={"jax": 20.0}, failures={"fusec": "ValueError: wrong"}, **rates),
    ]
    return Report("cpu", "a machine", {}, {}, rows)


def test_a_report_survives_its_json(tmp_path):
    (report := example_report()).save(path := tmp_path / "report.json")
    assert Report.load(path) == report
    first = json.loads(path.read_text())["cases"][0]
    assert (first["speedup"], first["floor_us"], first["floor_share"]) == pytest.approx((4, 10, 0.5))
    assert "1.41, the geometric mean of 2 of 3 cases" in str(report)


@pytest.mark.skipif(not find_spec("matplotlib"), reason="needs matplotlib")
@pytest.mark.parametrize("kind", ["speedup", "roofline"])
def test_plots_show_names_as_they_are(kind, tmp_path):
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):
        example_report().plot(path := tmp_path / "plot.svg", kind)
    assert "$fast$ &lt;b&gt;" in path.read_text()
    assert ("4.00 over JAX" in path.read_text()) == (kind == "speedup")


def test_a_plan_shows_as_escaped_html(monkeypatch):
    plan = fusec.compile("ig,ij,jg->g").plan(B, A, B)
    monkeypatch.setattr(plan, "explain", lambda: "<script>")
    html = plan._repr_html_()
    assert "&lt;script&gt;" in html and "<script" not in html and "Source of kernel 1" in html
