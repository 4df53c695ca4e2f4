import os
import stat

import numpy as np
import pytest

import fusec
from fusec.codegen import nvrtc
from fusec.runtime import caches, compilation, compiler
from fusec.runtime.caches import BoundedCache, MachineCode, load_code, store_code
from tests.runtime_kit import run_python, whole

CODE = MachineCode(b"\0machine\ncode", "a log\nof two lines", 8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_compiles_nothing(folder):
    script = "import fusec; print(fusec.einsum('i,i', [1, 2], [3, 4]), *fusec.cache_info())"
    assert [run_python("-c", script).split() for _ in range(2)] == [["11", "1", "0"], ["11", "0", "1"]]


def test_entries_are_private(folder):
    store_code("key", CODE)
    (entry,) = folder.iterdir()
    assert load_code("key") == CODE
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert load_code("key") is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    store_code("key", CODE)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert load_code("key") is None


def test_an_entry_under_another_name_is_a_miss(folder):
    store_code("key", CODE)
    (entry,) = folder.iterdir()
    entry.rename(entry.with_stem("other"))
    assert load_code("other") is None


def test_a_folder_that_cannot_be_made_is_a_miss(folder):
    folder.write_text("a file is in the way")
    store_code("key", CODE)
    assert load_code("key") is None


def test_the_disk_cache_drops_what_was_used_longest_ago_and_only_its_own_files(folder, monkeypatch):
    monkeypatch.setattr(caches, "DISK_LIMIT", 2500)
    code = MachineCode(bytes(1000))
    for age, key in enumerate("ab"):
        store_code(key, code)
        os.utime(next(folder.glob(f"{key}.*")), (age, age))
    (folder / "notes.txt").write_bytes(bytes(5000))
    load_code("a")
    store_code("c", code)
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "notes"]


def test_a_cache_in_memory_stays_bounded_and_keeps_the_newest():
    cache = BoundedCache(10)
    for number in range(100):
        cache.remember(number, -number)
        assert len(cache) <= 10
    assert [cache.get(number) for number in (0, 95, 99)] == [None, -95, -99]


def test_dump_writes_every_stage(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("FUSEC_DUMP", str(tmp_path))
    plan = fusec.compile("ij,jk->ik", target="sm_80").plan(whole(5, 7), whole(7, 6))
    (dump,) = tmp_path.iterdir()
    stages = {"graph0-traced.txt", "plan.txt", "kernel0.nest.txt", "kernel0.lanes.txt", "kernel0.cu"}
    assert stages < {path.name for path in dump.iterdir() if path.read_text().strip()}
    assert (dump / "kernel0.cu").read_text().strip() == plan.kernels[0].source.strip()
    assert "registers" in (dump / "kernel0.ptxas.log").read_text()


def test_a_matrix_unit_kernel_that_spills_is_replaced(folder, monkeypatch):
    pytest.importorskip("cuda.bindings")
    compile_source, spilled = nvrtc.compile, []

    def spill_once(source, architecture):
        if "mma.sync" in source and not spilled:
            spilled.append(source)
            return nvrtc.Cubin(b"", "", 255, spill_bytes=16)
        return compile_source(source, architecture)

    monkeypatch.setattr(nvrtc, "compile", spill_once)
    monkeypatch.setattr(compiler, "_codes", BoundedCache(16))
    monkeypatch.setattr(compilation, "_known", BoundedCache(16))
    plan = fusec.compile("ij,jk->ik", target="sm_90").plan(np.empty((1024, 256)), np.empty((256, 1024)))
    assert spilled and spilled[0] not in [kernel.source for kernel in plan.kernels]
