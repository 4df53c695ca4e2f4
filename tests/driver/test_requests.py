"""The driver as one function: in other processes, and in several threads at once."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fusec
from fusec.codegen.cuda import nvrtc
from fusec.driver.build import build, forget_all
from fusec.driver.serialising import deserialise, serialise
from fusec.driver.toolchains.llvm import LlvmToolchain
from fusec.passes.plan import planner
from fusec.runtime.arrays import NUMPY
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.dispatch.signatures import signature
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.launches import Launches
from fusec.runtime.execute.routines import Site
from tests.kits.runtime_kit import assert_same, run_python, whole

WORKER = """
import sys
from pathlib import Path
for name in ("torch", "cupy", "jax", "numba", "scipy", "tests", "fusec.runtime.devices.cuda"):
    sys.modules[name] = None  # so that its import fails
from fusec.driver.build import build
from fusec.driver.serialising import deserialise, serialise
message = Path(sys.argv[1])
message.write_bytes(serialise(build(deserialise(message.read_bytes()))))
"""
A, B = whole(40, 30, dtype="complex128"), whole(30, 50, dtype="complex128")


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path / "cache"))
    forget_all()


def chain(a, b):
    return (a @ b + 2j).mean(1) * 50


def argument_map_of(function, *arrays):
    """Traces, but neither plans nor compiles."""
    dispatcher = function._dispatcher
    described = list(map(describe, dispatcher.source.arguments(arrays, {})))
    return ArgumentMap(dispatcher.trace(described, None), described, Site(NUMPY, dispatcher.options), "C")


def request_of(subscripts, *arrays, **options):
    return argument_map_of(fusec.compile(subscripts, **options), *arrays).request


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_another_process_builds_a_request(target, tmp_path, monkeypatch):
    if target:
        pytest.importorskip("cuda.bindings")
    function = fusec.fuse(chain, target=target)
    argument_map = argument_map_of(function, A, B)
    request, message = argument_map.request, tmp_path / "message"
    message.write_bytes(serialise(request))
    run_python("-c", WORKER, str(message), CUDA_VISIBLE_DEVICES="")

    monkeypatch.setattr(planner, "fastest_program", lambda *_: pytest.fail("this process planned"))
    monkeypatch.setattr(type(request.toolchain), "compile", lambda *_: pytest.fail("this process compiled"))
    artifact = deserialise(message.read_bytes())
    launcher = Launcher(argument_map, Launches(argument_map.site, request, artifact))
    assert artifact.codes and all(code.image.startswith(b"\x7fELF") or not target for code in artifact.codes)
    if not target:
        values = signature(function.source.arguments((A, B), {}))[1]
        np.testing.assert_allclose(launcher.run(*values)[0], chain(A, B), rtol=1e-13)
    # The disk cache carries the same artifact to an ordinary call.
    assert [kernel.source for kernel in function.plan(A, B).kernels] == artifact.sources


def test_another_process_takes_the_requests_own_nvrtc(tmp_path):
    """CuPy may have loaded another one than a worker would find, and a kernel is kept under its compiler's version."""
    pytest.importorskip("cuda.bindings")
    toolchain, installed = request_of("ij,jk", A, B, target="sm_80").toolchain, Path(nvrtc.location())
    for file in (installed, *installed.parent.glob("libnvrtc-builtins.so.*")):
        shutil.copy(file, tmp_path)
    program = """
import sys
from fusec.codegen.cuda import nvrtc
from fusec.driver.serialising import deserialise
assert deserialise(sys.argv[1].encode()).compile("__global__ void empty() {}").image
print(nvrtc.location())
"""
    for library, taken in {tmp_path / installed.name: tmp_path / installed.name, tmp_path / "gone": installed}.items():
        message = serialise(replace(toolchain, library=str(library))).decode()
        assert Path(run_python("-c", program, message).strip()).samefile(taken)


def test_a_request_keeps_its_given_plan_and_its_path():
    a = whole(9, 9)
    options = {"optimize": [(np.int64(1), 2), (0, 1)], "backend": "generated"}
    request = request_of("ij,jk,kl", a, a, a, schedule=fusec.compile("ij,jk,kl", **options).plan(a, a, a), **options)
    copy = deserialise(serialise(request))
    for field in ("traced", "optimize", "graph", "facts", "toolchain", "policy", "given"):
        assert getattr(copy, field) == getattr(request, field)
    assert build(copy) == build(request)


def test_equal_plain_values_of_other_types_and_signs_stay_apart():
    value = [(1, 0.0), (True, -0.0), (1.0, "1"), (1, 0.0), {"nan": float("nan"), None: "None"}, [], [], 2j, b"1"]
    copy = deserialise(serialise(value))
    assert repr(copy) == repr(value)
    assert copy[0] is copy[3] and copy[5] is not copy[6]


def test_only_values_of_the_same_fusec_are_read():
    with pytest.raises(TypeError, match="a function cannot be serialised"):
        serialise([chain])
    version, table = json.loads(serialise((1, 2)))
    with pytest.raises(ValueError, match="another version"):
        deserialise(json.dumps(["older", table]).encode())
    for name in ("collections:Counter", "fusec.support.caches:BoundedCache"):
        with pytest.raises(ValueError, match="not one of fusec's value classes"):
            deserialise(json.dumps([version, [[name], [1], [[0, -1]]]]).encode())


def before_each_compilation(monkeypatch, action):
    compile_source = LlvmToolchain.compile

    def compile_after_action(toolchain, source):
        action()
        return compile_source(toolchain, source)

    monkeypatch.setattr(LlvmToolchain, "compile", compile_after_action)


def test_different_requests_compile_at_the_same_time(monkeypatch):
    requests = [request_of(subscripts, whole(5, 6)) for subscripts in ("ij->i", "ij->j")]
    before_each_compilation(monkeypatch, threading.Barrier(2, timeout=60).wait)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(build, requests)
    assert first.sources != second.sources


def test_equal_requests_are_planned_once(monkeypatch):
    fastest_program, planned, together = planner.fastest_program, [], threading.Barrier(4, timeout=60)

    def make_and_count(*arguments):
        planned.append(arguments)
        return fastest_program(*arguments)

    def build_together(request):
        together.wait()
        return build(request)

    monkeypatch.setattr(planner, "fastest_program", make_and_count)
    with ThreadPoolExecutor(4) as pool:
        artifacts = list(pool.map(build_together, [request_of("ij->i", whole(5, 6)) for _ in range(4)]))
    assert len(planned) == 1 and all(artifact is artifacts[0] for artifact in artifacts)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_thread_that_waits_takes_over_from_one_that_fails(monkeypatch, error):
    request, waiting = request_of("ij->i", a := whole(5, 6)), []

    def fail_once():
        if not waiting:
            waiting.append(pool.submit(build, request))
            raise error

    before_each_compilation(monkeypatch, fail_once)
    with ThreadPoolExecutor(1) as pool, pytest.raises(error):
        build(request)
    assert waiting[0].result() is build(request)
    assert_same(fusec.compile("ij->i")(a), a.sum(1))
