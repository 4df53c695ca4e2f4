import errno
import json
import os
import stat

import numpy as np
import pytest

import fusec
from fusec.codegen.cuda import nvrtc
from fusec.codegen.llvm import native
from fusec.driver.build import forget_all
from fusec.passes.plan.choices import Spill
from fusec.passes.plan.grouping import Grouping
from fusec.passes.plan.program import Step
from fusec.runtime.devices.device import device_for
from fusec.runtime.execute import routines
from fusec.support import caches
from fusec.support.caches import BoundedCache, MachineCode, load_code, store_code
from tests.kits.runtime_kit import run_python, whole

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
    (entry,) = folder.glob("*.fusec")
    assert load_code("key") == CODE
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
    entry.chmod(0o666)
    assert load_code("key") is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    store_code("key", CODE)
    (entry,) = folder.glob("*.fusec")
    entry.write_bytes(damage(entry.read_bytes()))
    assert load_code("key") is None


def test_an_entry_under_another_name_is_a_miss(folder):
    store_code("key", CODE)
    (entry,) = folder.glob("*.fusec")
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
    assert sorted(path.stem for path in folder.iterdir() if path.suffix != ".tally") == ["a", "c", "notes"]


def test_the_folder_stays_bounded_though_it_is_seldom_scanned(folder, monkeypatch):
    trim, scans = caches._trim, []
    monkeypatch.setattr(caches, "DISK_LIMIT", 200_000)
    monkeypatch.setattr(caches, "_trim", lambda *arguments: scans.append(trim(*arguments)))
    for number in range(200):
        store_code(f"key{number}", MachineCode(bytes(2000)))
        assert sum(entry.stat().st_size for entry in os.scandir(folder)) <= 200_000
    assert len(scans) < 20 and load_code("key199")


def test_an_entry_holds_a_checksum_then_json_then_the_code(folder):
    store_code("key", CODE)
    header, _, image = (folder / "key.fusec").read_bytes()[32:].partition(b"\n")
    assert (json.loads(header), image) == ([CODE.log, CODE.spill_bytes], CODE.image)


@pytest.fixture
def as_if_new(folder, monkeypatch):
    """Calls with nothing but the disk to go on, and gives the counts of compilations and of disk hits."""

    def call(**options):
        forget_all()
        before, plan = fusec.cache_info(), fusec.compile("i->", **options).plan(x := np.arange(5))
        assert options or plan(x) == 10
        return tuple(np.subtract(fusec.cache_info(), before))

    return call


def test_a_truncated_entry_is_compiled_again_and_mended(folder, as_if_new):
    assert as_if_new() == (1, 0)
    for entry in folder.glob("*.fusec"):
        os.truncate(entry, entry.stat().st_size // 2)
    assert [as_if_new(), as_if_new()] == [(1, 0), (0, 1)]


def test_a_read_only_folder_is_read_and_left_alone(folder, as_if_new, monkeypatch):
    def refuse(path, *_):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system", path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        assert as_if_new() == (1, 0) and not list(folder.iterdir())
    as_if_new()
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert as_if_new() == (0, 1)


@pytest.mark.parametrize(
    ("target", "module", "name"),
    [(None, native, "version"), ("sm_80", nvrtc, "_build"), ("sm_80", nvrtc, "version")],
)
def test_another_compiler_gets_its_own_entries(as_if_new, monkeypatch, target, module, name):
    if target:
        pytest.importorskip("cuda.bindings")
    options = {"target": target} if target else {}
    assert [as_if_new(**options), as_if_new(**options)] == [(1, 0), (0, 1)]
    with monkeypatch.context() as patch:
        patch.setattr(module, name, lambda: "another")
        other = device_for.__wrapped__(None, target, None)
        assert "another" in other.toolchain.version
    monkeypatch.setattr(routines, "device_for", lambda *_: other)
    assert as_if_new(**options) == (1, 0)


SUM = "import fusec, numpy, os, signal, sys\ndef total(): return fusec.einsum('i->', numpy.arange(5))\n"
needs_posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and resource limits")


@needs_posix
def test_eight_processes_start_cold_at_once(folder, as_if_new):
    script = """
import fusec.runtime.devices.cpu
gate, opener = os.pipe()
for _ in range(8):
    if not os.fork():
        os.close(opener)
        os.read(gate, 1)
        os._exit(total())
os.close(opener)
print(*[os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(8)])
"""
    assert run_python("-c", SUM + script).split() == ["10"] * 8
    assert len(list(folder.glob("*.fusec"))) == len(["index", "shelf", "plan", "kernel", "pool"])
    assert as_if_new() == (0, 1)


@needs_posix
@pytest.mark.parametrize(("handler", "ending", "drafts"), [("SIG_IGN", "10", 0), ("SIG_DFL", "SIGXFSZ", 1)])
def test_a_write_that_finds_the_disk_full_or_is_killed(folder, as_if_new, handler, ending, drafts):
    script = f"""
import resource
if not os.fork():
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.{handler})
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))  # less than any entry
    os._exit(total())
status = os.waitstatus_to_exitcode(os.wait()[1])
print(signal.Signals(-status).name if status < 0 else status)
"""
    assert run_python("-c", SUM + script).strip() == ending
    assert [(path.name[:6], path.stat().st_size) for path in folder.glob("*.fusec")] == [("draft-", 50)] * drafts
    assert [as_if_new(), as_if_new()] == [(1, 0), (0, 1)]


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
    stages |= {"kernel0.plain.lanes.txt"}
    assert stages < {path.name for path in dump.iterdir() if path.read_text().strip()}
    assert (dump / "kernel0.cu").read_text().strip() == plan.kernels[0].source.strip()
    assert "registers" in (dump / "kernel0.ptxas.log").read_text()


def test_dump_shows_the_kernels_that_run_even_if_they_are_from_disk(folder, tmp_path, monkeypatch):
    def dumped(name, n):
        monkeypatch.setenv("FUSEC_DUMP", str(tmp_path / name))
        plan = fusec.compile("g,ig,jg->ij", target="sm_90").plan(w, a[:n], b[:n])
        return plan, {path.name: path.read_text() for path in (tmp_path / name).glob("*/*")}

    pytest.importorskip("cuda.bindings")
    forget_all()
    (a, b), w = np.empty((2, 300, 4096)), np.empty(4096)
    plan, fresh = dumped("fresh", 300)
    forget_all()
    assert dumped("from disk", 300)[1] == fresh
    plan, nearby = dumped("nearby", 280)
    assert all(kernel.source.rstrip() + "\n" in nearby.values() for kernel in plan.kernels)


def test_a_matrix_unit_kernel_that_spills_is_replaced(folder, monkeypatch):
    pytest.importorskip("cuda.bindings")
    compile_source, spilled = nvrtc.compile, []

    def spill_once(source, architecture):
        if "mma.sync" in source and not spilled:
            spilled.append(source)
            return MachineCode(b"", spill_bytes=16)
        return compile_source(source, architecture)

    monkeypatch.setattr(nvrtc, "compile", spill_once)
    forget_all()
    plan = fusec.compile("ij,jk->ik", target="sm_90").plan(np.empty((1024, 256)), np.empty((256, 1024)))
    forget_all()
    assert spilled and spilled[0] not in [kernel.source for kernel in plan.kernels]


def test_a_spill_that_costs_little_leaves_the_fusions_alone(folder, monkeypatch):
    pytest.importorskip("cuda.bindings")
    spills, groupings, choose = [16], [], Grouping.choose

    def spill_once(source, architecture):
        return MachineCode(b"", spill_bytes=spills.pop() if spills and "mma.sync" not in source else 0)

    monkeypatch.setattr(nvrtc, "compile", spill_once)
    monkeypatch.setattr(Grouping, "choose", lambda self: groupings.append(self) or choose(self))
    function = fusec.fuse(lambda a, b: (a @ a @ a, b + 1), target="sm_90")
    plan = function.plan(np.empty((4096, 4096)), np.empty(999))
    forget_all()
    assert plan._launchers[0].artifact.spilled and len(groupings) == 1
    assert "is stored: " in plan.explain() and "given schedule" not in plan.explain()


def test_a_plain_kernel_keeps_its_spills_if_no_schedule_has_the_registers(folder, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(nvrtc, "compile", lambda source, architecture: MachineCode(b"", spill_bytes=512))
    monkeypatch.setattr(Step, "spill", lambda step, _: Spill(step.result.name, 4096))
    plan = fusec.compile("ij->ji", target="sm_90", backend="generated").plan(np.empty((4001, 4003)))
    forget_all()
    assert len(plan._launchers[0].artifact.spilling_kernels) == 1
