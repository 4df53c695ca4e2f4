"""Benchmark reports and tuning records: those of earlier versions open whole, and damaged ones are refused."""

import json
import re
import shutil
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import fusec
from fusec.benchmarking.reports import Report
from fusec.cli import main
from fusec.driver import records
from fusec.passes.plan.choices import PlanChoices
from tests.kits.damaged_json import ABSENT, damaged, replaced
from tests.kits.runtime_kit import assert_same, whole

# Version 0.1.0 wrote the record and report.json. Their bytes must never change.
RELEASED = Path(__file__).parents[1] / "released"
REPORT = (RELEASED / "report.json").read_bytes()
DENSITY = "ig,ij,jg->g"
OPERANDS = whole(96, 4096), whole(96, 96), whole(96, 4096)[::-1].copy()


@pytest.fixture
def record(tmp_path, monkeypatch):
    """The path of the released record, in a cache folder of its own."""
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    shutil.copytree(RELEASED / "tuning", tmp_path / "tuning")
    records.forget_records()
    (path,) = records.record_files()
    yield path
    records.forget_records()


def plan_density():
    return fusec.compile(DENSITY, target="avx2", backend="generated").plan(*OPERANDS)


def test_the_released_report_opens_whole(tmp_path):
    Report.load(RELEASED / "report.json").save(tmp_path / "again.json")
    expected = json.loads(REPORT)
    expected["cases"][0]["peer_device_us"] = {}  # a report may lack it
    assert json.loads((tmp_path / "again.json").read_bytes()) == expected


def test_a_report_of_format_1_opens_whole(tmp_path):
    report = Report.load(path := RELEASED / "report-format-1.json")
    report.save(tmp_path / "again.json")
    (old,), (new,) = (json.loads(each.read_bytes())["cases"] for each in (path, tmp_path / "again.json"))
    del old["floor_us"]  # it was at nominal rates, and is now derived from measured ones
    assert {name: new[name] for name in old} == old
    assert "Speed-up over the best peer, PyTorch: 2.00" in str(report)


def test_the_released_record_opens_whole(record):
    data = json.loads(record.read_bytes())
    subject = records.Subject(**data["subject"])
    assert subject.folder == record.parent
    (opened,) = records._records(record.parent)
    record.unlink()
    records.store_record(subject, opened)
    (again,) = records.record_files()
    schedule = {"tiles": dict.fromkeys(["i0", "i1", "i2"], 96), "blocks_per_processor": 0, "vectors": ["i0"]}
    assert json.loads(again.read_bytes()) == data | {"format": 2, "stored": {"t0": schedule}}


@pytest.mark.parametrize("name", ["0" * 16, "f" * 16])
def test_tuning_again_outranks_the_released_record_and_leaves_it(record, name):
    old = record.rename(record.with_stem(name))
    subject = records.Subject(**json.loads(content := old.read_bytes())["subject"])
    (opened,) = records._records(old.parent)
    ((result, schedule),) = opened.plan_choices.steps
    halved = replace(schedule, tiles=tuple((index, 48) for index, _ in schedule.tiles))
    records.store_record(subject, opened._replace(plan_choices=PlanChoices(steps=((result, halved),))))
    assert re.search(r"tiles (\w+=48\W+){3}", plan_density().explain())
    assert old.read_bytes() == content


@pytest.mark.filterwarnings("error")
def test_the_released_record_is_still_used(record):
    plan = plan_density()
    assert "the schedule was tuned" in plan.explain()
    assert re.search(r"tiles (\w+=96\W+){3}", plan.explain())  # the cost model alone gives one of them 128
    assert_same(plan(*OPERANDS), np.einsum(DENSITY, *OPERANDS, optimize=True))


def test_no_damage_to_a_record_crashes_or_changes_a_result(record):
    expected, refusals = np.einsum(DENSITY, *OPERANDS, optimize=True), 0
    data = json.loads(record.read_bytes())
    del data["subject"]  # it is for people to read
    for what, broken in damaged(data):
        record.write_text(json.dumps(broken))
        records.forget_records()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            np.testing.assert_array_equal(plan_density()(*OPERANDS), expected, err_msg=what)
        assert all("is not used" in str(each.message) for each in caught), what
        refusals += bool(caught)
    assert refusals > 100


def changed(place, value):
    return json.dumps(replaced(json.loads(REPORT), place, value)).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (REPORT[:600], "line "),
        (REPORT.replace(b"EPYC", b"\xc9PYC"), "utf-8"),
        (b"[" * 100_000, "recursion"),
        (b"[]", "it must be an object"),
        (changed(["format"], 3), "it has format 3"),
        (changed(["machine"], ABSENT), "has no field 'machine'"),
        (changed(["cases"], []), "has no case"),
        (changed(["cases", 0, "name"], None), "cases[0].name must be text"),
        (changed(["cases", 0, "extents"], [64]), "cases[0].extents must be an object"),
        (changed(["cases", 0, "call_us", "fusec"], float("nan")), "call_us['fusec'] must be a number, not nan"),
        (changed(["cases", 0, "call_us", "fusec"], 0), "call_us['fusec'] must be between"),
        (changed(["cases", 0, "flops"], 10**400), "flops must be between"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_report_gets_its_cause_and_status_2(content, cause, tmp_path, capsys):
    (path := tmp_path / "report.json").write_bytes(content)
    assert main(["plot", str(path)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("cases", [1, 2])
def test_no_damage_to_a_report_ends_in_a_traceback(cases, tmp_path):
    data, path, printed = json.loads(REPORT), tmp_path / "report.json", 0
    data["cases"][0] |= {"device_us": 800.0, "host_us": 5.0, "suite": "standard", "notes": ["a note"]}
    data["cases"][0] |= {"failures": {"jax": "ValueError"}, "skipped": {"torch": "no such function"}}
    for _, broken in damaged(data):
        if cases == 2 and isinstance(broken.get("cases"), list):
            broken["cases"] = broken["cases"] + data["cases"]
        path.write_text(json.dumps(broken))
        try:
            printed += bool(str(Report.load(path)).encode())
        except fusec.FusecError as error:
            assert isinstance(error, ValueError) and "cannot be read as a benchmark's report" in str(error)
    assert printed > 100


@pytest.mark.skipif(not find_spec("matplotlib"), reason="needs matplotlib")
def test_a_report_without_fusecs_call_time_has_no_plot(tmp_path, capsys):
    data = replaced(json.loads(REPORT), ["cases", 0, "call_us", "fusec"], ABSENT)
    (path := tmp_path / "report.json").write_text(json.dumps(replaced(data, ["cases", 0, "device_us"], 5.0)))
    for kind in ("speedup", "roofline"):
        assert main(["plot", str(path), f"--{kind}", str(tmp_path / "plot.svg")]) == 2
        assert "to plot" in capsys.readouterr().err
