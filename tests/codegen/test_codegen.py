"""Statements and memory accesses on each reader, the code that they become, and the toolchains."""

import ctypes
import itertools
import mmap
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fusec.codegen.cuda import nvrtc
from fusec.codegen.cuda import printer as cuda
from fusec.codegen.llvm import native
from fusec.codegen.llvm import printer as llvm
from fusec.codegen.targets import cpu_target
from fusec.errors import CompilerFault, DeviceError
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Var, apply, cast
from fusec.ir.lanes import BLOCK, THREAD, Buffer, Commit, Copy, Let, Load, Scope, Shuffle, Space, Store, Wait
from tests.kits.lanes_kit import (
    F64,
    SM_80,
    SM_90,
    at,
    compile_for,
    everywhere,
    float64_mma,
    index,
    kernel_of,
    loop,
    matrix_product,
    micro_kernel,
    needs,
    on_warps,
    op,
    pointer,
    run_natively,
    unrolled,
    vector,
)

ARITHMETIC = [dtype for dtype in DType if dtype.kind != "c" and not dtype.is_half]
LANE = index("lane")


def small_numbers(*shape, dtype=np.float64):
    return np.random.default_rng(0).integers(1, 9, shape).astype(dtype)


@everywhere
@pytest.mark.parametrize("depth", [0, 5])
def test_micro_kernel(run, depth):
    a, b, c = small_numbers(3, 5, 6), small_numbers(5, 32), np.ones((3, 6, 29))
    run(micro_kernel(F64, 6, 4, 8), 3, a, b, c, depth, 29)
    np.testing.assert_array_equal(c, a[:, :depth].transpose(0, 2, 1) @ b[:depth, :29])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(
    ("processor", "dtype", "vectors", "width", "register"),
    [("skylake-avx512", F64, 4, 8, "zmm"), ("haswell", DType.FLOAT32, 2, 8, "ymm")],
)
def test_a_micro_kernel_stays_in_registers(processor, dtype, vectors, width, register):
    text = native.assembly(
        llvm.source(micro_kernel(dtype, 6, vectors, width)), native.Processor(native.host().triple, processor)
    )
    (inner,) = [block for block in re.split(r"^\.?LBB\w+:", text, flags=re.MULTILINE) if "vfmadd" in block]
    inner = re.split(r"\n\tj", inner)[0]
    assert len(re.findall(rf"vfmadd\w+\s+%{register}", inner)) == 6 * vectors
    assert "%rsp" not in inner
    assert len(inner.splitlines()) <= 6 * vectors + 6 + vectors + 6


@on_warps
@pytest.mark.parametrize("target", [SM_80, SM_90], ids=lambda target: target.name)
def test_matrix_instructions_behind_asynchronous_copies(run, target):
    needs(run, target)
    rows = 16 if target is SM_90 else 8
    a, b, c = small_numbers(3, rows, 10), small_numbers(8, 10) - 4, np.zeros((3, rows, 8))
    run(matrix_product(float64_mma(target)), 3, a, b, c, 10)
    np.testing.assert_array_equal(c, a @ b.T)


def accesses(dtype):
    """A load and a store for every kind of address under every kind of mask; where each goes, and when."""
    source, loaded, stored, limit = (
        pointer("source", dtype),
        pointer("loaded", dtype),
        pointer("stored", dtype),
        index("n"),
    )
    lanes, everything = np.arange(8), np.full(8, True)
    addresses = [(LANE, True, lanes), (op("subtract", 7, LANE), False, 7 - lanes), (limit, False, 0 * lanes + 5)]
    masks = [(TRUE, everything), (op("less", 0, limit), everything), (op("less", limit, 0), ~everything)]
    masks += [(op("less", LANE, limit), lanes < 5), (op("less", op("add", LANE, 5), limit), ~everything)]
    body, cases = [], []
    for row, ((offset, contiguous, places), (mask, active)) in enumerate(itertools.product(addresses, masks)):
        far = 0 if active.any() else 2**30
        value = Load(at(source, offset, far, contiguous=contiguous), mask)
        body.append(Store(at(loaded, 8 * row, LANE, contiguous=True), value))
        body.append(Store(at(stored, 8 * row + far, offset, contiguous=contiguous), value, mask))
        cases.append((places, active))
    return kernel_of((source, loaded, stored, limit), vector(LANE, 8, *body)), cases


@everywhere
@pytest.mark.parametrize("dtype", [DType.BOOL, DType.FLOAT16, F64], ids=str)
def test_every_address_under_every_mask(run, dtype):
    kernel, cases = accesses(dtype)
    source = np.arange(1, 9).astype(dtype.numpy)
    loaded, stored = np.ones((len(cases), 8), dtype.numpy), np.zeros((len(cases), 8), dtype.numpy)
    run(kernel, 1, source, loaded, stored, 5)
    for row, (places, active) in enumerate(cases):
        np.testing.assert_array_equal(loaded[row], source[places] * active)
        np.testing.assert_array_equal(stored[row], source * np.isin(np.arange(8), places[active]))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_lanes_that_are_masked_off_touch_nothing_and_never_trap():
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.int32).reshape(2, -1)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[1].ctypes.data), mmap.PAGESIZE, 0) == 0
    divisors, out = pages[0, -3:], np.zeros(3, np.int32)
    divisors[:] = 1, 2, 3
    source, target, count = pointer("source", DType.INT32), pointer("target", DType.INT32), index("count")
    mask = op("less", LANE, count)
    divisor = Load(at(source, LANE, contiguous=True), mask)
    value = op("add", op("quotient", 12, divisor), op("floor_divide", 120, divisor))
    kernel = kernel_of((source, target, count), vector(LANE, 16, Store(at(target, LANE, contiguous=True), value, mask)))
    run_natively(kernel, 1, divisors, out, 3)
    assert out.tolist() == [132, 66, 44]


def copies(dtype, threads):
    """Runs of every width take four ways from main memory back to it. Only the first `n` runs are read."""
    source, out, count = pointer("source", dtype), pointer("out", dtype), index("n")
    longest = 16 // dtype.itemsize
    tile, own = Buffer("tile", dtype, Space.SHARED, 4 * longest), Buffer("own", dtype, Space.PRIVATE, longest)
    number, widths = op("add", op("multiply", BLOCK, threads), THREAD), [2**n for n in range(longest.bit_length())]
    reads, writes, body = op("less", number, count), op("less", number, 3), []
    for row, width in enumerate(widths):
        origin, staged, held = at(source, (number, longest)), at(tile, (THREAD, longest)), at(own, 0)
        first, second, third, fourth = (at(out, (4 * row + way) * 4 * longest, (number, longest)) for way in range(4))
        refill = Copy(held, at(source, (op("modulo", number, 2), longest)), width)
        body += [refill, Copy(held, origin, width, reads), Copy(first, held, width, writes)]
        body += [refill, Copy(held, held, width, reads), Copy(second, held, width, writes)]
        body += [refill, Copy(staged, held, width), Copy(held, staged, width, reads), Copy(third, held, width, writes)]
        body += [Copy(staged, origin, width, reads, width * dtype.itemsize >= 4), Commit(), Wait(0)]
        if width * dtype.itemsize >= 4:
            body += [
                Copy(staged, at(source, 0), width, asynchronous=True, wanted=op("less", count, 0)),
                Commit(),
                Wait(0),
            ]
        body += [Copy(fourth, staged, width, writes)]
    return kernel_of((source, out, count), *body, threads=threads, private=(own,), shared=((tile, 64),)), widths


@on_warps
@pytest.mark.parametrize("dtype", [DType.INT8, DType.FLOAT16, DType.FLOAT32, F64], ids=str)
def test_copies(run, dtype):
    kernel, widths = copies(dtype, 4)
    source = small_numbers(2, widths[-1], dtype=dtype.numpy)
    out, expected = np.full((2, len(widths), 4, 4, widths[-1]), -1, dtype.numpy)
    run(kernel, 1, source, out, 2)
    for row, width in enumerate(widths):
        expected[row, :, :2, :width], expected[row, :, 2, :width] = source[:, :width], 0
    np.testing.assert_array_equal(out, expected)


def shuffles():
    outs = [pointer(f"out_{dtype}", dtype) for dtype in ARITHMETIC]
    odd = op("less", 0, op("modulo", THREAD, 2))
    body = [Store(at(out, THREAD), Shuffle(cast(op("subtract", THREAD, 4), out.dtype), 5), odd) for out in outs]
    return kernel_of(outs, *body, threads=64)


@on_warps
def test_shuffles_also_read_threads_that_a_mask_turns_off(run):
    outs, threads = [np.zeros(64, dtype.numpy) for dtype in ARITHMETIC], np.arange(64)
    run(shuffles(), 1, *outs)
    for out in outs:
        np.testing.assert_array_equal(out, (((threads ^ 5) - 4) * (threads % 2)).astype(out.dtype))


def awkward_names():
    out, x = pointer("int"), index("j0")
    scalars = [Var(name, dtype) for name, dtype in zip(["select", "threadIdx", "é *", "é /", "NULL"], ARITHMETIC)]
    total = op("add", x, cast(scalars[0], DType.INT32))
    for scalar in scalars[1:]:
        total = op("add", total, cast(scalar, DType.INT32))
    return kernel_of(
        (out, *scalars),
        Let(x, Const(2, DType.INT32)),
        Scope("*/ \\\n", (Let(x, Const(100, DType.INT32)), Store(at(out, 0), cast(total, F64)))),
        loop(x, x, unrolled(LANE, 1, Store(at(out, x, 1), apply("j0", cast(op("multiply", x, LANE), F64))))),
        Store(at(out, 3), cast(x, F64)),
    )


@everywhere
def test_scopes_scalar_parameters_and_awkward_names(run):
    out = np.zeros(4)
    run(awkward_names(), 1, out, True, -2, -300, 4000, -50000)
    np.testing.assert_allclose(out, [100 + 1 - 2 - 300 + 4000 - 50000, 1, 1, 2], 1e-14)


@pytest.mark.parametrize("target", [SM_80, SM_90], ids=lambda target: target.name)
def test_kernels_compile_for_gpus_from_several_threads_and_keep_to_registers(target):
    kernels = [matrix_product(float64_mma(target)), micro_kernel(F64, 2, 2, 2), shuffles(), awkward_names()]
    kernels += [accesses(DType.BOOL)[0], *(copies(dtype, 4)[0] for dtype in (DType.INT8, DType.FLOAT16, F64))]
    with ThreadPoolExecutor(2) as pool:
        cubins = list(pool.map(lambda kernel: compile_for(target.name, kernel), kernels))
    for kernel, cubin in zip(kernels, cubins):
        assert cubin.spill_bytes == 0
        assert not kernel.private or " 0 bytes stack frame" in cubin.log


def test_spills_are_counted():
    assert compile_for("sm_90", micro_kernel(F64, 12, 6, 2)).spill_bytes > 0


REPORT = "Function properties for {}\n 8 bytes stack frame, {}, 4 bytes spill loads\n"


def test_the_spills_of_all_functions_add_up():
    log = REPORT.format("kernel", "4 bytes spill stores") + REPORT.format("helper", "8 bytes spill stores")
    assert nvrtc.spilled_bytes(log + "Used 40 registers") == 12


@pytest.mark.parametrize(
    "log",
    [
        "",
        "Used 40 registers",
        REPORT.format("kernel", "0 bytes spill stores"),
        REPORT.format("kernel", "spill stores: 4 bytes") + "Used 40 registers",
        REPORT.format("kernel", "0 bytes spill stores") + REPORT.format("helper", "4 B spilled") + "Used 40 registers",
    ],
)
def test_a_log_that_cannot_be_read_does_not_pass_for_one_without_spills(log):
    with pytest.raises(CompilerFault, match="known form"):
        nvrtc.spilled_bytes(log)


def test_the_prelude_has_only_what_a_kernel_uses():
    assert "copy_async" in cuda.source(matrix_product(float64_mma(SM_90)))
    assert "copy_async" not in cuda.source(shuffles())


def test_toolchain_errors():
    with pytest.raises(CompilerFault, match="LLVM refused"):
        native.compile("nonsense")
    with pytest.raises(CompilerFault, match="one thread, not 64"):
        llvm.source(shuffles())
    pytest.importorskip("cuda.bindings")
    with pytest.raises(CompilerFault, match="NVRTC refused"):
        nvrtc.compile("nonsense", "sm_90")
    with pytest.raises(DeviceError, match="cannot compile for sm_11"):
        nvrtc.compile("", "sm_11")


def test_a_missing_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(DeviceError, match="extra cuda13"):
        nvrtc.version()


def test_object_code_runs_in_another_process(tmp_path):
    out, x = pointer("out"), Var("x", F64)
    kernel = kernel_of((out, x), Store(at(out, 0), apply("erf", apply("erfinv", x))))
    (tmp_path / "kernel.o").write_bytes(native.compile(llvm.source(kernel)))
    script = """if True:
        import ctypes, struct
        from fusec.codegen.llvm import native
        from fusec.runtime.devices.pool import pool
        code, out = native.load(open("kernel.o", "rb").read()), ctypes.c_double()
        pool().run(code.addresses[0], struct.pack("Qd", ctypes.addressof(out), 0.25), 1, 1)
        print(out.value)
    """
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) == pytest.approx(0.25)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_code_links_when_free_pages_are_gigabytes_apart():
    """As they are between large arrays, or between the ranges that CUDA reserves."""
    script = """if True:
        import ctypes, mmap
        import numpy as np
        import fusec
        from fusec.codegen.llvm import native
        from fusec.runtime.devices import cpu

        libc, apart, count, loaded = ctypes.CDLL(None), 3 << 30, 8, []
        libc.mmap.restype = ctypes.c_void_p

        def reserve(size):
            return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

        def load_among_holes(*arguments, load=native.load):
            start = reserve(count * apart)
            while reserve(mmap.PAGESIZE) > start:
                pass
            for hole in range(start, start + count * apart, apart):
                assert libc.munmap(ctypes.c_void_p(hole), mmap.PAGESIZE) == 0
            loaded.append(load(*arguments))
            return loaded[-1]

        native.load = cpu.load = load_among_holes
        print(fusec.fuse(lambda x: np.exp(x).sum())(np.ones(3)), len(loaded))
    """
    result, loads = subprocess.check_output([sys.executable, "-c", script]).split()
    assert float(result) == pytest.approx(3 * np.e)
    assert int(loads) == 2  # the pool and the kernel


def test_the_host_is_a_known_target():
    assert cpu_target(native.host_name(), 1).device == "cpu"
    assert native.host().name in native.version()
