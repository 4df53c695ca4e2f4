"""Small kernels written directly in Lanes, and one way to run them on each reader."""

import numpy as np
import pytest

from fusec.codegen.cuda import nvrtc
from fusec.codegen.cuda import printer as cuda
from fusec.codegen.targets import cuda_target
from fusec.ir.dtypes import DType
from fusec.ir.expr import TRUE, Const, Expr, Var, apply
from fusec.ir.lanes import (
    BLOCK,
    THREAD,
    Barrier,
    Buffer,
    Commit,
    Copy,
    Let,
    Load,
    Loop,
    Mma,
    Pace,
    Ref,
    Space,
    Store,
    Wait,
)
from fusec.ir.lanes.kernel import Kernel
from fusec.ir.lanes.verifier import verify
from tests.kits.random_programs import emulated, on_cpu, on_gpu

F64 = DType.FLOAT64
SM_80, SM_90 = cuda_target("sm_80"), cuda_target("sm_90")


def number(value):
    return value if isinstance(value, Expr) else Const(value, DType.INT32)


def index(name):
    return Var(name, DType.INT32)


def op(operator, *arguments):
    return apply(operator, *map(number, arguments))


def at(buffer, *terms, contiguous=False):
    """An element whose offset is a sum of terms, each a value or a pair of factors."""
    first, *others = [op("times", *term) if isinstance(term, tuple) else number(term) for term in terms]
    for term in others:
        first = op("plus", first, term)
    return Ref(buffer, first, contiguous)


def loop(var, stop, *body, pace=Pace.SERIAL):
    return Loop(var, number(0), number(stop), body, pace)


def unrolled(var, stop, *body):
    return loop(var, stop, *body, pace=Pace.UNROLLED)


def vector(var, stop, *body):
    return loop(var, stop, *body, pace=Pace.VECTOR)


def pointer(name, dtype=F64):
    return Buffer(name, dtype, Space.GLOBAL)


def kernel_of(parameters, *body, threads=1, private=(), shared=()):
    kernel = Kernel(tuple(parameters), body, threads, 1, tuple(private), tuple(shared))
    verify(kernel)
    return kernel


def _runner(launch):
    def run(kernel, blocks, *arguments):
        """Arrays are contiguous, and stand for pointers to them."""
        given = [(each.reshape(-1).view(np.uint8), 0) if isinstance(each, np.ndarray) else each for each in arguments]
        launch(kernel, blocks, given)

    run.__name__ = launch.__name__
    return run


emulate, run_natively, run_on_device = map(_runner, (emulated, on_cpu, on_gpu))
ON_CARD = pytest.param(run_on_device, marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("run", [emulate, run_natively, ON_CARD])
on_warps = pytest.mark.parametrize("run", [emulate, ON_CARD])


def needs(run, target):
    if run is run_on_device and int(pytest.importorskip("cupy").cuda.Device().compute_capability) < int(
        target.name[3:]
    ):
        pytest.skip(f"needs {target.name}")


def compile_for(architecture, kernel):
    pytest.importorskip("cuda.bindings")
    return nvrtc.compile(cuda.source(kernel), architecture)


def micro_kernel(dtype, rows, vectors, width):
    """c[block] = a[block].T @ b, for a of (depth, rows) and b of (depth, columns), with c's last columns masked."""
    a, b, c = (pointer(name, dtype) for name in "abc")
    depth, columns, k, row, part, lane = map(index, ("depth", "columns", "k", "row", "part", "lane"))
    total = Buffer("total", dtype, Space.PRIVATE, rows * vectors * width)
    here, column = at(total, (row, vectors * width), (part, width), lane, contiguous=True), index("column")

    def tile(*body):
        name_column = Let(column, op("plus", op("times", part, width), lane))
        return unrolled(row, rows, unrolled(part, vectors, vector(lane, width, name_column, *body)))

    left = Load(at(a, (op("plus", op("times", BLOCK, depth), k), rows), row))
    right = Load(at(b, (k, vectors * width), column, contiguous=True))
    result = at(c, (op("plus", op("times", BLOCK, rows), row), columns), column, contiguous=True)
    return kernel_of(
        (a, b, c, depth, columns),
        tile(Store(here, Const(0, dtype))),
        loop(k, depth, tile(Store(here, op("fma", left, right, Load(here))))),
        tile(Store(result, Load(here), op("less", column, columns))),
        private=(total,),
    )


def float64_mma(target):
    return next(atom for atom in target.atoms if atom.instruction and atom.dtype is F64)


def matrix_product(atom):
    """c[block] = a[block] @ b.T on one warp, for a of (rows, depth) and b of (8, depth), with depth even.

    Slices of 4 columns arrive by asynchronous copies, one step ahead, and are filled with zeros past the depth.
    """
    rows = 8 * (1 + len(atom.a.registers))
    a, b, c, depth, step, half = pointer("a"), pointer("b"), pointer("c"), index("depth"), index("step"), index("half")
    tile_a, tile_b = Buffer("tile_a", F64, Space.SHARED, 2 * 64), Buffer("tile_b", F64, Space.SHARED, 2 * 64)
    part_a, part_b, total = (Buffer(name, F64, Space.PRIVATE, 4) for name in ("part_a", "part_b", "total"))

    def fetch(which):
        row, column = op("quotient", THREAD, 2), at(a, (which, 4), (op("modulo", THREAD, 2), 2)).offset
        for tile, source, count, first in ((tile_a, a, rows, op("multiply", BLOCK, rows)), (tile_b, b, 8, 0)):
            mask = op("bitwise_and", op("less", row, count), op("less", column, depth))
            target = at(tile, (op("modulo", which, 2), 64), (THREAD, 2))
            origin = at(source, (op("add", first, row), depth), column)
            yield Copy(target, origin, 2, mask, asynchronous=True, wanted=op("less", op("multiply", which, 4), depth))
        yield Commit()

    stage = (op("modulo", step, 2), 64)
    return kernel_of(
        (a, b, c, depth),
        unrolled(half, 4, Store(at(total, half), Const(0, F64))),
        *fetch(0),
        loop(
            step,
            op("quotient", op("add", depth, 3), 4),
            Wait(0),
            Barrier(),
            *fetch(op("add", step, 1)),
            unrolled(half, rows // 8, Store(at(part_a, half), Load(at(tile_a, stage, (half, 32), THREAD)))),
            Store(at(part_b, 0), Load(at(tile_b, stage, THREAD))),
            Mma(atom, at(total, 0), at(part_a, 0), at(part_b, 0)),
        ),
        unrolled(
            half, rows // 8, Copy(at(c, (BLOCK, rows * 8), (half, 64), (THREAD, 2)), at(total, (half, 2)), 2, TRUE)
        ),
        threads=32,
        private=(part_a, part_b, total),
        shared=((tile_a, 0), (tile_b, 1024)),
    )
