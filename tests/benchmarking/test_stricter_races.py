"""Operands that are rotated past the caches, peers that tune, and the peers' device times."""

from importlib.util import find_spec

import numpy as np
import pytest

import fusec
from fusec.benchmarking import peers, rotation
from fusec.benchmarking.calls import task_of_call
from fusec.benchmarking.measuring import Race
from fusec.benchmarking.reports import Report
from fusec.benchmarking.results import Row
from fusec.benchmarking.timing import Contender
from fusec.cli import main
from tests.kits.runtime_kit import whole

pytestmark = pytest.mark.usefixtures("brief_benchmarks")

A, B = whole(6, 6), whole(6, 4)


@pytest.fixture
def few_copies(monkeypatch):
    monkeypatch.setattr(rotation, "ROTATED_BYTES", 3 * (A.nbytes + B.nbytes))


def test_calls_take_turns_on_copies_that_lie_and_repeat_as_the_originals(few_copies):
    arguments, seen = (B, 0.5, A.T, B), []
    call = rotation.in_turns(
        lambda *each: seen.append(each), rotation.copies(arguments, rotation.copy_count(arguments))
    )
    for _ in range(6):
        call()
    assert len({each[0].ctypes.data for each in seen}) == 3 and seen[0][0] is seen[3][0] is B
    for first, number, turned, again in seen:
        assert first is again and number == 0.5 and turned.strides == A.T.strides
        np.testing.assert_array_equal(turned, A.T)


def test_fusec_and_the_peers_rotate_alike(few_copies, monkeypatch):
    ours, theirs, function = set(), set(), fusec.compile("ij,jk")
    call, einsum = type(function).__call__, np.einsum
    monkeypatch.setattr(type(function), "__call__", lambda self, a, b: ours.add(a.ctypes.data) or call(self, a, b))
    task = task_of_call("product", function, (A, B), rotate=True)
    peer = peers.PEERS["numpy"].prepare(task.steps)
    monkeypatch.setattr(np, "einsum", lambda text, a, *rest, **own: theirs.add(a.ctypes.data) or einsum(text, a, *rest))
    for _ in range(7):
        np.testing.assert_array_equal(task.call(), peer.call())
    assert task.row.copies == len(ours) == len(theirs) == 3


def test_a_rotated_benchmark_says_so(few_copies, device):
    names = [name for name in ("torch", "jax") if find_spec(name)]
    report = fusec.benchmark("ij,jk", device.put(A), device.put(B), peers=names, rotate=True)
    assert set(report.rows[0].call_us) == {"fusec", *names} and "took turns on 3 sets" in str(report)


@pytest.mark.parametrize("case", [["ij,j", "--size", "i=3,j=4"], ["--cases", "tensordot"]])
def test_the_command_rotates_a_chain_or_a_suite(case, monkeypatch, tmp_path):
    monkeypatch.setattr(rotation, "_MOST_COPIES", 2)
    assert main(["bench", *case, "--device", "cpu", "--peers", "numpy", "--rotate", "--json", str(tmp_path / "r")]) == 0
    assert Report.load(tmp_path / "r").rows[0].copies == 2


@pytest.mark.parametrize(
    ("arguments", "message"), [(("ij->i", A[:, ::2]), "only dense"), ((fusec.fuse(lambda b: A @ b), B), "captured")]
)
def test_what_cannot_be_rotated_is_refused(arguments, message):
    with pytest.raises(fusec.FusecError, match=message):
        fusec.benchmark(*arguments, peers=[], rotate=True)


def test_peers_that_tune_run_only_if_they_are_named(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda package: True)
    assert peers.chosen_peers(None, "cuda") == ["cupy", "torch", "torch.compile", "jax", "cutensor", "ternary"]
    assert peers.chosen_peers(["cutensor.jit"], "cuda") == ["cutensor.jit"]


def test_pytorch_compiles_each_case_however_many_there_are(monkeypatch):
    torch, graphs = pytest.importorskip("torch"), []
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, dynamic, mode: compile(f, dynamic=dynamic, backend=backend))

    def backend(graph, operands):
        graphs.append(graph)
        return graph

    for length in range(2, 4 + torch._dynamo.config.recompile_limit):
        peers.PEERS["torch.compile"].prepare(task_of_call("sum", fusec.compile("i->"), (whole(length),)).steps).call()
    assert len(graphs) == 2 + torch._dynamo.config.recompile_limit


def test_a_peer_that_cannot_be_captured_keeps_its_call_time(monkeypatch):
    def refuse(call, calls):
        raise RuntimeError("it synchronises")

    for name, timer in {"torch": lambda call, calls: 7.0, "jax": refuse, "numpy": None}.items():
        contender = Contender(lambda: A @ B, device_us=timer)
        monkeypatch.setitem(peers.PEERS, name, peers.Peer(lambda steps, contender=contender: contender, "numpy"))
    row = Race(task_of_call("product", fusec.compile("ij,jk"), (A, B)), ["torch", "jax", "numpy"]).finish()
    assert (len(row.call_us), row.peer_device_us) == (4, {"torch": 7})
    assert row.notes == ["jax could not be captured: RuntimeError: it synchronises"]


def test_the_ternary_peer_is_never_captured(monkeypatch):
    """Some of its contractions break a capture, and the next call of cuTENSOR then fails too."""
    monkeypatch.setattr(peers, "_cutensor", lambda steps: Contender(lambda: None, device_us=lambda call, calls: 1.0))
    steps = task_of_call("chain", fusec.compile("ij,jk,lk"), (A, B, B)).steps
    assert peers.PEERS["ternary"].prepare(steps).device_us is None


def test_the_means_are_over_the_best_and_over_each(tmp_path):
    def row(jit_us):
        calls = {"fusec": 10.0, "jax": 80.0, "ternary": 40.0, "cutensor.jit": jit_us}
        return Row("case", "float64", call_us=calls, device_us=5.0, peer_device_us={"ternary": 30.0})

    (report := Report("cuda", "a card", {}, {}, [row(5.0), row(80.0)])).save(tmp_path / "r")
    assert Report.load(tmp_path / "r") == report
    for line in (
        "best peer: 1.41,",
        "  over cuTENSOR (JIT): 2.00 in 2 cases; the least is 0.50",
        "  over the best that does not tune: 4.00",
        "  in device time, over cuTENSOR (ternary): 6.00",
    ):
        assert line in str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("peer", ["torch", "torch.compile", "torch.autotune", "cutensor", "cutensor.jit"])
def test_a_peer_on_a_gpu_gets_a_device_time(peer):
    cupy, _ = pytest.importorskip("cupy"), pytest.importorskip(peers.PEERS[peer].package)
    a = cupy.asarray(whole(256, 256))
    (row,) = fusec.benchmark("ij,jk,kl", a, a + 1, a + 2, peers=[peer]).rows
    assert set(row.peer_device_us) == {peer}, row
