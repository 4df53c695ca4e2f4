"""The examples and the benchmark run as documented, and notice wrong results."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks import run
from examples import demo
from fusec.benchmarking import generator, measuring, peers, timing
from fusec.benchmarking.paths import along_paths, shrunk, stepwise, survey
from fusec.benchmarking.workloads import CASES, ODD_AND_EVEN
from tests.runtime_kit import run_python

BY_NAME = {case.name: case for case in CASES + ODD_AND_EVEN}


def test_the_demo_checks_and_times_every_chain(capsys):
    demo.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:7]]
    assert [row[0] for row in rows] == ["density", "potential", "exchange", "tensordot"]
    assert all(len(row) == 5 and min(map(float, row[1:])) > 0 for row in rows)


def test_the_water_dimer_agrees_with_pyscf():
    pytest.importorskip("pyscf")
    from examples import water_dimer

    results = water_dimer.compare("6-31g")
    assert len(results) == 5
    for name, (ours, theirs) in results.items():
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10, err_msg=name)


def test_the_benchmark_reports_checked_times(device, tmp_path, capsys):
    peer, path = "numpy" if device.name == "cpu" else "cupy", tmp_path / "report.json"
    assert run.main(["--device", device.name, "--cases", "tensordo?", "--peers", peer, "--json", str(path)]) == 0
    report = json.loads(path.read_text())
    (row,) = report["cases"]
    assert (report["format"], row["name"], set(row["call_us"])) == (1, "tensordot", {"fusec", peer})
    assert ("device_us" in row) == (device.name == "cuda")
    assert "geometric mean of 1 of 1 cases" in capsys.readouterr().out


def test_a_wrong_result_gets_no_time_and_fails_the_benchmark(monkeypatch, capsys):
    def slightly_wrong(chain, paths, operands):
        return timing.Contender(lambda: chain(np.einsum, *operands) * np.float32(1.001))

    monkeypatch.setattr(peers, "fused", slightly_wrong)
    assert run.main(["--device", "cpu", "--cases", "tensordot", "--peers"]) == 1
    assert "failed" in capsys.readouterr().out


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_peers_paths_compute_each_workload(case):
    case = replace(case, dtype="complex128", extents={label: min(n, 6) for label, n in case.extents.items()})
    operands, paths = measuring.random_operands(case, np), survey(case).paths
    expected = case.chain(lambda *arguments: np.einsum(*arguments, optimize=("greedy", 10**9)), *operands)
    ternary = {whole: peers._with_ternary_step(path) for whole, path in paths.items()}
    by_steps = [stepwise(each, lambda step: partial(np.einsum, step)) for each in (paths, ternary)]
    for einsum in along_paths(np, paths), *by_steps:
        np.testing.assert_allclose(case.chain(einsum, *operands), expected, rtol=1e-9)


def test_only_cases_too_large_for_a_cpu_shrink():
    assert shrunk(BY_NAME["density-odd"]) == BY_NAME["density-odd"]
    assert shrunk(BY_NAME["density-1024"]).extents == {"i": 1024, "j": 1024, "g": 4096}
    assert shrunk(BY_NAME["density-long"]).extents == {"i": 64, "j": 64, "g": 1 << 17}


def test_the_generator_repeats_itself_and_keeps_its_promises():
    def drawn(seed):
        return [*generator.variants(seed), *generator.chains(seed, 3), *generator.pairs(seed, 8)]

    cases = drawn(5)
    assert [(case.operands, case.extents) for case in cases] == [(case.operands, case.extents) for case in drawn(5)]
    assert all(survey(case).floor_us > 30 for case in cases)
    assert all(2 <= len(shape) <= 6 for case in cases[-8:] for shape in case.shapes)
    permuted = replace(BY_NAME["tensordot"], layouts="whcan,ncbhw")
    assert [each.flags.f_contiguous for each in measuring.random_operands(permuted, np)] == [True, False]


def test_cases_prepared_in_other_processes_are_reported_in_order(capsys):
    assert run.main(["--device", "cpu", "--cases", "tensordot", "density-32", "--peers", "numpy", "--jobs", "2"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:4]] == ["density-32", "tensordot"]


def test_fitting_the_cost_model_learns_from_measured_plans(tmp_path):
    pytest.importorskip("cuda.bindings")

    def plan(stages, device_us):
        schedule = {"tiles": {"i0": 64, "i1": 128, "i2": 16}, "threads": 128, "atom": "m16n8k4_f64", "stages": stages}
        schedule |= {"fill": 0, "swept": None, "relayed": False, "chained": False}
        return {"device_us": device_us, "paths": {}, "stored": {"t0": schedule}}

    case = {"suite": "standard", "seed": 0, "name": "density-128", "plans": [plan(2, 15.0), plan(3, 18.0)]}
    (path := tmp_path / "plans.json").write_text(json.dumps({"format": 1, "cases": [case]}))
    report = run_python("-m", "benchmarks.calibrate", "fit", str(path))
    assert "is 0.0% slower than the fastest plan; before the fit, 20.0%" in report
