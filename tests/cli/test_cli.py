"""The command `fusec`: what it prints, and its exit status."""

import json
import shlex

import pytest

from fusec.benchmarking import tasks
from fusec.cli import doctor, main
from tests.kits.runtime_kit import run_python

pytestmark = pytest.mark.usefixtures("brief_benchmarks")

PROGRAM = """# Größen
def scaled(float(N,3) X, float s) -> (Y) { Y(n) +=! s * X(n,k) }
def top(X) -> (Y) { Y(n) max=! X(n,k) }
"""


@pytest.fixture
def fusec(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that has two.tc, checks its status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.tc").write_text(PROGRAM, encoding="utf-8-sig", newline="\r\n")

    def run(line, status=0):
        try:
            got = main(shlex.split(line))
        except SystemExit as stop:
            got = stop.code
        printed = capsys.readouterr()
        assert got == status, printed
        return printed.out + printed.err

    return run


def cases(path):
    return json.loads(path.read_text())["cases"]


def test_bench_takes_a_def_from_a_file(fusec, device, tmp_path):
    peer = "numpy" if device.name == "cpu" else "cupy"
    text = fusec(f"bench two.tc --def scaled --size N=5 --scalar s=.5 --device {device.name} --peers {peer} --json r")
    (case,) = cases(tmp_path / "r")
    assert (case["name"], case["dtype"], case["shapes"]) == ("scaled", "float32", [[5, 3]])
    assert set(case["call_us"]) == {"fusec", peer}
    assert fusec("plot r") == text


def test_bench_sweeps_several_indices_together(fusec, tmp_path):
    fusec("bench ij,jk --size k=2 --sweep i,j=3,4 --device cpu --peers --json r")
    shapes = [(case["name"], case["shapes"]) for case in cases(tmp_path / "r")]
    assert shapes == [("i=j=3", [[3, 3], [3, 2]]), ("i=j=4", [[4, 4], [4, 2]])]


def test_suites_prepared_in_other_processes_are_reported_in_order(fusec, device, tmp_path):
    peer = "numpy" if device.name == "cpu" else "cupy"
    text = fusec(f"bench --cases tensordo? density-32 --device {device.name} --peers {peer} --jobs 2 --json r")
    assert [line.split()[0] for line in text.splitlines()[2:4]] == ["density-32", "tensordot"]
    assert "standard" in text and "geometric mean of 2 of 2 cases" in text
    assert all(("device_us" in case) == (device.name == "cuda") for case in cases(tmp_path / "r"))


def test_pytorch_s_functions_are_timed_beside_their_specialist(fusec, device, tmp_path):
    pytest.importorskip("torch")
    text = fusec(f"bench --suites functions --cases bia* nea* --device {device.name} --peers torch jax --json r")
    biased, nearest = cases(tmp_path / "r")
    assert biased["speedup"] == biased["call_us"]["torch"] / biased["call_us"]["fusec"]
    assert "The specialist takes" in text and "jax was skipped in 2 cases" in text
    assert nearest["errors"] == {"fusec": 0, "torch": 0}


def test_a_wrong_result_fails_the_benchmark(fusec, monkeypatch):
    monkeypatch.setattr(tasks.PeerChain, "in_double_precision", lambda steps: steps.operands[0].sum(1) * 1.001)
    assert "fusec failed: ValueError: the result is wrong" in fusec("bench ij->i --size i=3,j=4 --peers", 1)


def test_explain_needs_no_gpu(fusec):
    pytest.importorskip("cuda.bindings")
    text = fusec("explain two.tc --def top --size n=64,k=32 --target sm_90 --source")
    assert "1 kernel for sm_90" in text and "__global__" in text


def test_shapes_describe_what_sizes_cannot(fusec):
    assert "96 flops" in fusec("explain ...j,jk --shape 0=2x3x4 --size j=4,k=2 --device cpu")


def test_clearing_the_cache_keeps_tuning_records_and_the_files_of_others(fusec, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    assert "tuned to" in fusec("tune iji->j --size i=5,j=7 --dtype int16 --seconds 0 --device cpu")
    (record,) = tmp_path.glob("tuning/*/*.json")
    (notes := record.with_name("notes.json")).write_text("{}")
    assert list(tmp_path.glob("*.fusec")) and "tuning records:     1 file," in fusec("cache")
    (own := tmp_path / "chain.fusec").write_text("ij->i")
    assert "Kept 1 tuning record" in fusec("cache clear")
    assert record.exists() and list(tmp_path.glob("*.fusec")) == [own]
    fusec("cache clear --tuning-records")
    assert not record.exists() and notes.exists()


def test_the_doctor_tells_missing_from_broken(fusec, monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda module: None)
    assert 'pip install "fusec[mpi]"' in fusec("doctor")
    monkeypatch.setattr(doctor.fusec, "einsum", lambda subscripts, a, *_, **options: a)
    assert "BROKEN   CPU" in fusec("doctor", 1)


@pytest.mark.parametrize(
    "line, message",
    [
        ("bench ij,jk --size i=2", "add --size j=N,k=N"),
        ("bench ij --size i=2,j=2,x=3", "--size names x"),
        ("bench ij --size i=0", "not a positive whole number"),
        ("bench ij --size 3", "NAME=VALUE"),
        ("bench ij --sweep 3", "is not like g="),
        ("bench ij --suites pairs", "--suites is for the suites"),
        ("bench --dtype float32", "--dtype needs a CHAIN"),
        ("bench --cases nothing", "no case matches"),
        ("bench --json absent/r.json", "a folder that exists"),
        ("explain ij->k", "column 5"),
        ("explain ...i --size i=2", "--size names i"),
        ("explain ...i", "add --shape 0="),
        ("explain ij --size i=10000000000,j=10000000000", "too large"),
        ("explain ij --size i=2,j=2 --target sm_1", "sm_1"),
        ("explain absent.tc", "absent.tc: No such file"),
        ("explain two.tc", "pick one with --def"),
        ("explain two.tc --def third", "no def 'third'"),
        ("tune ij --size i=2,j=2 --seconds -1", "seconds must"),
        ("plot two.tc", "cannot be read as a benchmark's report"),
    ],
)
def test_mistakes_get_a_message_and_status_2(fusec, line, message):
    assert message in fusec(line, 2)


def test_a_file_in_another_encoding_is_refused(fusec, tmp_path):
    (tmp_path / "two.tc").write_text(PROGRAM, encoding="utf-16")
    assert "save it as UTF-8" in fusec("explain two.tc", 2)


@pytest.mark.parametrize("command", ["bench", "plot", "explain", "tune", "cache", "doctor"])
def test_each_command_has_help(fusec, command):
    assert fusec(f"{command} --help").startswith(f"usage: fusec {command}")


def test_the_package_runs_as_a_module_on_an_ascii_terminal():
    command = shlex.split("-m fusec explain ij->i --size i=2,j=3 --device cpu")
    assert " ?s" in run_python(*command, PYTHONIOENCODING="ascii")
