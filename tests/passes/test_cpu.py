"""A CPU's mechanisms: the machine code of its micro-kernels, packing, transposition, prefetching and BLAS."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import fusec
from fusec.codegen.llvm import native, printer
from fusec.ir.dtypes import DType
from fusec.ir.lanes import Buffer, Load, Loop, Prefetch, Space, Store, Transpose, statements
from fusec.ir.nest import Contract
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.storage import storage_of
from fusec.passes.schedule.memo import Memo
from fusec.runtime.devices import pool
from tests.kits.lanes_kit import at, index, kernel_of, loop, pointer, run_natively
from tests.kits.runtime_kit import assert_same, whole

PROCESSORS = {
    "avx512": (native.Processor("x86_64-unknown-linux-gnu", "skylake-avx512"), r"vfn?madd\w+p[sd]\s.*%zmm", 20),
    "avx2": (native.Processor("x86_64-unknown-linux-gnu", "haswell"), r"vfn?madd\w+p[sd]\s.*%ymm", 12),
    "neon": (native.Processor("aarch64-unknown-linux-gnu", "neoverse-n1"), r"fml[as]\s+v\d+\.(2d|4s)", 20),
}


def step_of(subscripts, *operands, **options):
    plan = fusec.compile(subscripts, backend="generated", **options).plan(*operands)
    return plan._launchers[0].artifact.program.kernels[0], plan


def innermost_loops(assembly):
    """The instructions from each label to the first branch, if that goes back to it."""
    found = re.findall(r"^(\.LBB\w+):.*\n((?:\t(?!j|b\.|cbn?z).*\n)*)\t(?:j|b\.|cbn?z).*\1$", assembly, re.MULTILINE)
    return [body.splitlines() for _, body in found]


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex64", "complex128"])
@pytest.mark.parametrize("target", PROCESSORS)
def test_a_product_is_a_loop_of_vector_multiply_adds_that_stays_in_registers(target, dtype):
    processor, multiply_add, fewest = PROCESSORS[target]
    _, plan = step_of("ik,kj->ij", np.empty((1000, 900), dtype), np.empty((900, 1100), dtype), target=target)
    loops = innermost_loops(native.assembly(plan.kernels[0].source, processor))
    count, inner = max((sum(bool(re.search(multiply_add, line)) for line in body), body) for body in loops)
    assert count >= fewest and len(inner) <= 2 * count + 4
    assert not [line for line in inner if re.search(r"%rsp|\[sp|xor|fneg", line)]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("target", PROCESSORS)
def test_the_passes_of_a_long_sum_go_through_its_running_sums_in_one_run(target, dtype):
    a, b = whole(1001, 1303, dtype=dtype), whole(1303, 1103, dtype=dtype)
    step, plan = step_of("ik,kj->ij", a, b, target=target)
    program = plan._launchers[0].artifact.program
    blocking = Blocking(step.nest, step.schedule, program.facts, program.target, Memo())
    ((product, micro),) = [each for each in blocking.micro_kernels.items() if isinstance(each[0], Contract)]
    pitch = max(storage_of(blocking)[product.target].strides)
    walked = micro.layout if micro.passes[0].index == micro.along else micro.layout._replace(outer=())
    assert (pitch - walked.reach(micro.along)) * a.itemsize <= program.target.line_bytes
    assert_same(plan(a, b), a @ b)


@pytest.mark.parametrize("target", PROCESSORS)
def test_the_pool_compiles_for_each_processor(target):
    processor = PROCESSORS[target][0]
    assembly = native.assembly(pool.source(processor.triple.split("-")[0]), processor)
    assert re.search(r"\t(pause|isb)", assembly)


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (8, 8), (16, 16), (2, 8), (8, 2), (16, 4), (4, 16)])
def test_a_transposition_in_registers(rows, columns):
    source, target, place = pointer("source"), pointer("target"), index("place")
    patch, length = Buffer("patch", DType.FLOAT64, Space.PRIVATE, rows * columns), rows * columns
    kernel = kernel_of(
        (source, target),
        loop(place, length, Store(at(patch, place), Load(at(source, place)))),
        Transpose(at(patch, 0), rows),
        loop(place, length, Store(at(target, place), Load(at(patch, place)))),
        private=(patch,),
    )
    matrix, turned = np.arange(float(length)).reshape(rows, columns), np.empty((columns, rows))
    run_natively(kernel, 1, matrix, turned)
    assert_same(turned, matrix.T)


@pytest.mark.parametrize("target", PROCESSORS)
def test_a_permutation_moves_patches_and_gathers_nothing(target):
    step, plan = step_of("ij->ji", x := whole(1001, 1103), target=target)
    assert any(isinstance(each, Transpose) for each in statements(step.kernel.body))
    assert not re.search("gather|scatter", plan.kernels[0].source)
    assert_same(plan(x), x.T)


@pytest.mark.parametrize("target", PROCESSORS)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_concatenation_loads_whole_vectors(target, axis):
    def joined(x, y):
        return np.concatenate([x, y, x], axis)

    x, y = whole(37, 37), whole(37, 37, seed=1)
    plan = fusec.fuse(joined, target=target).plan(x, y)
    assert "masked.gather" not in plan.kernels[0].source
    assert_same(plan(x, y), joined(x, y))


def test_tiny_products_have_their_vectors_along_the_batch():
    a, b = whole(3, 3, 50_000), whole(3, 3, 50_000, seed=1)
    step, plan = step_of("ikb,kjb->ijb", a, b)
    (along,) = step.schedule.vectors
    assert step.nest.results[0].subscripts[-1].index == along
    assert_same(plan(a, b), np.einsum("ikb,kjb->ijb", a, b))


def test_a_product_fetches_ahead_only_from_arrays_that_are_too_large_for_the_cache():
    def prefetches(length):
        step, _ = step_of("ig,ij,jg->g", np.empty((64, length)), np.empty((64, 64)), np.empty((64, length)))
        return {each.source.buffer for each in statements(step.kernel.body) if isinstance(each, Prefetch)}

    assert len(prefetches(1 << 18)) >= 2 and not prefetches(400)


@pytest.mark.parametrize("dtype, terms", [("float64", 64), ("float64", 61), ("complex128", 61)])
def test_a_long_pass_is_cut_into_strips_with_a_burst_of_prefetches_before_each(dtype, terms):
    a, b = whole(9001, terms, dtype=dtype), whole(terms, 16, dtype=dtype, seed=1)
    step, plan = step_of("ik,kj->ij", a, b, target="avx512")
    strips = [each for each in statements(step.kernel.body) if isinstance(each, Loop) and "strip" in each.var.name]
    assert any(isinstance(each, Prefetch) for strip in strips for each in statements(strip.body))
    assert_same(plan(a, b), a @ b)


@pytest.mark.parametrize("processor, instruction", [("znver5", "prefetcht0"), ("sapphirerapids", "prefetcht1")])
def test_a_prefetch_fills_the_cache_that_suits_the_host(processor, instruction, monkeypatch):
    step, _ = step_of("ij->j", np.empty((1001, 3001)))
    monkeypatch.setattr(native, "host", lambda: native.Processor("x86_64-unknown-linux-gnu", processor))
    assert set(re.findall(r"prefetch\w+", native.assembly(printer.source(step.kernel), native.host()))) == {instruction}


def test_a_stream_fetches_ahead_only_from_an_array_that_is_too_large_for_the_cache():
    def prefetches(x):
        step, plan = step_of("ij->j", x)
        assert_same(plan(x), x.sum(0))
        return any(isinstance(each, Prefetch) for each in statements(step.kernel.body))

    assert prefetches(whole(1001, 3001)) and not prefetches(whole(101, 3001))


def test_a_stream_fetches_ahead_the_lines_of_a_large_result():
    a, b = whole(1001), whole(3001, seed=1)
    step, plan = step_of("i,j->ij", a, b)
    body = [*statements(step.kernel.body)]
    (fetched,) = {each.source.buffer for each in body if isinstance(each, Prefetch)}
    assert fetched in {each.target.buffer for each in body if isinstance(each, Store)}
    assert_same(plan(a, b), np.outer(a, b))


@pytest.mark.parametrize("row, lines", [(8, 8), (12, 16)])
def test_a_stream_that_is_read_in_patches_fetches_each_of_its_lines_ahead(row, lines):
    x = whole(3 * 2**20 // row, row)
    _, plan = step_of("ij->ji", x, target="avx512")
    assert_same(plan(x), x.T)
    loops = innermost_loops(native.assembly(plan.kernels[0].source, PROCESSORS["avx512"][0]))
    assert max(sum("prefetch" in line for line in body) for body in loops) == lines


def test_a_chain_of_short_sums_keeps_its_tiles_in_the_first_cache():
    u, b = whole(40_001, 4, 4, 4), whole(5, 4, seed=1)
    step, plan = step_of("ezyx,ix,jy,kz->ekji", u, b, b, b, target="avx512")
    assert step.kernel.shared_bytes <= 32 << 10
    assert_same(plan(u, b, b, b)[-99:], np.einsum("ezyx,ix,jy,kz->ekji", u[-99:], b, b, b))


def test_small_products_fill_the_widest_vectors():
    shapes = (1223, 19, 19, 19), (25, 19), (25, 19), (25, 19)
    _, plan = step_of("mxyz,ix,jy,kz->mijk", *[np.empty(each, np.float32) for each in shapes], target="avx512")
    assembly = "".join(native.assembly(each.source, PROCESSORS["avx512"][0]) for each in plan.kernels)
    assert re.search(r"vfmadd\w+ps\s.*%zmm", assembly) and not re.search(r"vfmadd\w+ps\s.*%[xy]mm", assembly)


@pytest.mark.parametrize("shape", [(64, 256, 56, 56), (40, 301, 75, 45)])
@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_a_large_sum_over_short_rows_reads_them_in_order(target, shape):
    step, _ = step_of("nchw->nh", np.empty(shape, np.float32), target=target)
    tiles = {index.size: tile for index, tile in step.schedule.tiles}
    assert tiles["n1"] == 1 and tiles["n2"] >= shape[2]


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_a_large_sum_reads_at_most_four_rows_at_once(target):
    step, plan = step_of("nchw->nh", np.empty((64, 256, 56, 56), np.float32), target=target)
    program = plan._launchers[0].artifact.program
    tiles = {index: 16 if index.size == "n0" else tile for index, tile in step.schedule.tiles}
    blocking = Blocking(replace(step.nest, tiles=tiles), step.schedule, program.facts, program.target, Memo())
    (micro,) = [each for each in blocking.micro_kernels.values() if each.summed]
    assert [digit.size for digit in micro.layout.registers if digit.index.size == "n0"] == [4]


def test_a_long_float32_sum_keeps_its_later_terms():
    assert fusec.einsum("i->", np.broadcast_to(np.float32(1), 1 << 25).copy()) == 1 << 25


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ki,jk->ji", "ik,jk->ij", "bik,bkj->bij", "bik,kj->bji"])
def test_blas_takes_matrices_where_they_lie(subscripts, dtype):
    extents = {"b": 3, "i": 11, "j": 7, "k": 9}
    shapes = [[extents[label] for label in labels] for labels in subscripts.split("->")[0].split(",")]
    a, b = (whole(*shape[:-1], shape[-1] + 2, dtype=dtype)[..., :-2] for shape in shapes)
    plan = fusec.compile(subscripts, backend="library").plan(a, b)
    assert not plan.kernels and plan.library_calls[0].startswith("BLAS")
    assert_same(plan(a, b), np.einsum(subscripts, a, b))


@pytest.mark.parametrize("view", [lambda a: a[::-1], lambda a: a[:, ::2], lambda a: np.broadcast_to(a[0], a.shape)])
def test_what_blas_cannot_take_runs_on_generated_code(view):
    a = view(whole(10, 12))
    plan = fusec.compile("ik,kj->ij", backend="library").plan(a, b := whole(a.shape[1], 5))
    assert plan.kernels and not plan.library_calls and "not for BLAS" in plan.explain()
    assert_same(plan(a, b), a @ b)


def test_only_large_plain_products_go_to_blas():
    def library_calls(subscripts, n):
        operands = [np.empty((n,) * len(term)) for term in subscripts.split("->")[0].split(",")]
        return fusec.compile(subscripts, target="avx2").plan(*operands).library_calls

    assert library_calls("ik,kj->ij", 3000)
    assert not library_calls("ik,kj->ij", 50) and not library_calls("k,ik,kj->ij", 3000)


@pytest.mark.skipif(native.host_name() != "avx512", reason="needs AVX-512")
def test_a_blas_without_avx512_gets_no_products():
    plan = "fusec.compile('ik,kj->ij').plan(*np.empty((2, 3000, 3000)))"
    command = [sys.executable, "-c", f"import fusec, numpy as np; print(len({plan}.library_calls))"]
    counts = [
        int(subprocess.check_output(command, env=os.environ | {"OPENBLAS_CORETYPE": core}))
        for core in ("Haswell", "SkylakeX")
    ]
    assert counts == [0, 1]
