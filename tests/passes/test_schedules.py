"""Whatever the fusion and the schedule, a program computes its Graph: exactly, on small whole numbers."""

import numpy as np
import pytest

from fusec.benchmarking import workloads
from fusec.codegen.targets import cpu_target, cuda_target
from fusec.frontend.source import ArrayType
from fusec.frontend.tracing import TracedFunction
from fusec.ir.dtypes import BY_NAME, DType
from fusec.ir.graph.evaluate import evaluate
from fusec.passes.rewrite import rewrite
from tests.kits.random_graphs import empty_outputs, random_case, rebound_inputs, rebound_outputs, with_views
from tests.kits.random_programs import emulated, on_cpu, on_gpu, random_program, run

DTYPES = [(DType.FLOAT64,), (DType.FLOAT64, DType.FLOAT32, DType.INT32), tuple(DType)]
TARGETS = {name: cuda_target(name) for name in ("sm_90", "sm_80", "sm_75")}
TARGETS |= {"tf32": cuda_target("sm_90").with_rounding()}
TARGETS |= {name: cpu_target(name, cores=2) for name in ("avx512", "avx2", "neon")}


def runs(launch, counts, marks=()):
    return [
        pytest.param(launch, TARGETS[name], 1000 * place + seed, id=f"{launch.__name__}-{name}-{seed}", marks=marks)
        for place, (name, count) in enumerate(counts.items())
        for seed in range(count)
    ]


def check(graph, arguments, launch, target, seed, **choices):
    rewritten = rewrite(graph, device=target.device)
    check_program(random_program(rewritten, target, seed, **choices), graph, rewritten, arguments, launch)


def check_program(program, graph, rewritten, arguments, launch):
    outputs = empty_outputs(graph)
    inputs = rebound_inputs(graph, rewritten, arguments)
    run(program, rewritten, inputs, rebound_outputs(graph, rewritten, outputs), launch)
    for got, expected in zip(outputs, evaluate(graph, arguments), strict=True):
        np.testing.assert_array_equal(got, expected, err_msg=str(program))


@pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 70, "sm_80": 10, "sm_75": 6, "avx512": 8, "avx2": 8})
    + runs(on_cpu, {"avx512": 18, "avx2": 18, "neon": 6})
    + runs(on_gpu, {"sm_90": 100, "sm_80": 20, "sm_75": 10}, pytest.mark.gpu),
)
def test_random_graphs(launch, target, seed):
    sizes = {"smallest_extent": 1 + seed % 2, "largest_extent": [6, 12, 20, 40][seed % 4]}
    threads = 512 if launch is emulated and seed % 5 < 2 else 128  # on a GPU, so many could make some kernels spill
    check(*random_case(seed, DTYPES[seed % 3], raw=seed % 7 == 0, **sizes), launch, target, seed, most_threads=threads)


def shifted_product(einsum, a, b):
    """Padding that was not masked after the producer would add 1 for each element."""
    return einsum("ik,jk->ij", a + 1, b * b + 1)


def scaled_product(einsum, a, b, old):
    return 2 * einsum("ik,kj->ij", a, b) + 3 * old


def centred_rows(einsum, a, b):
    scores = einsum("ik,jk->ij", a, b)
    return scores - scores.max(axis=1, keepdims=True)


def squared_twice(einsum, a):
    """One operand is staged for an index that must be whole, and for one of the same size that need not be."""
    square = einsum("bik,bkj->bij", a, a)
    return einsum("bij,bjl->bil", square, square)


def product(einsum, a, b):
    return einsum("ki,jk->ij", a, b)


CHAINS = {
    "density": (workloads.density, "float64", "ig,ij,jg", {"i": 37, "j": 70, "g": 130}),
    "potential": (workloads.potential, "float64", "g,ig,jg", {"i": 34, "j": 21, "g": 150}),
    "symmetric": (workloads.potential_symmetric, "float64", "g,ig", {"i": 70, "g": 38}),
    "exchange": (workloads.exchange, "float64", "ijk,ko", {"i": 7, "j": 38, "k": 18, "o": 6}),
    "stiffness": (
        workloads.stiffness_operator,
        "float64",
        "ezyx,ix,mezyx",
        {"e": 5, "m": 6, **dict.fromkeys("xyzi", 4)},
    ),
    "tensordot": (workloads.tensordot, "float32", "nachw,ncbhw", {"n": 2, "a": 5, "b": 3, "c": 9, "h": 5, "w": 7}),
    "gated": (workloads.gated_chain, "float16", "bmk,blk,bln", {"b": 2, "m": 40, "l": 48, "k": 16, "n": 24}),
    "shifted": (shifted_product, "float64", "ik,jk", {"i": 19, "j": 10, "k": 43}),
    "scaled": (scaled_product, "float32", "ik,kj,ij", {"i": 20, "j": 12, "k": 200}),
    "centred": (centred_rows, "float64", "ik,jk", {"i": 40, "j": 13, "k": 9}),
    "squared": (squared_twice, "float32", "bii", {"b": 2, "i": 40}),
    "half": (product, "bfloat16", "ki,jk", {"i": 40, "j": 48, "k": 72}),
    "periodic": (workloads.periodic_exchange, "complex128", "kpqP,kqo", {"k": 2, "p": 20, "q": 20, "P": 5, "o": 3}),
    "network": (
        workloads.network,
        "float32",
        "abcdef,bgheij,magfik,lchdjm",
        dict.fromkeys("abcdefghijklm", 2) | {"h": 3},
    ),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 3, "sm_80": 1, "tf32": 1})
    + runs(on_cpu, {"avx512": 1, "avx2": 1})
    + runs(on_gpu, {"sm_90": 8, "sm_80": 2, "tf32": 2}, pytest.mark.gpu),
)
def test_ragged_chains(name, launch, target, seed):
    check(*traced(*CHAINS[name], seed), launch, target, seed, fusing=1, largest_tile=[32, 128][seed % 2])


def traced(chain, dtype, operands, extents, seed):
    """A chain's graph, and operands of -1, 0 and 1 for it."""
    values = np.random.default_rng(seed)
    shapes = [tuple(extents[index] for index in operand) for operand in operands.split(",")]
    parts = [values.integers(-1, 2, (2, *shape)) for shape in shapes]
    arrays = [(re + 1j * im if "complex" in dtype else re).astype(BY_NAME[dtype].numpy) for re, im in parts]
    source = TracedFunction(lambda *arrays: chain(np.einsum, *arrays))
    arguments = source.arguments(tuple(arrays), {})
    types = [ArrayType(BY_NAME[dtype], each.shape) if isinstance(each, np.ndarray) else each for each in arguments]
    return with_views(source.trace(types, None).graph, arrays), arrays
