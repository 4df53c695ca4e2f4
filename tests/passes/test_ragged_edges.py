"""The planner's own kernels for large chains whose extents end inside a tile. `make sanitize` runs these."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import fusec
from fusec.benchmarking.workloads import CASES, sized

RAGGED = [
    ("density-512", sized(i=131, j=77, g=1021)),
    ("density-512", sized(ij=498, g=4090)),
    ("density-512", sized(ij=497, g=4091)),
    ("potential-512", sized(i=131, j=77, g=1021)),
    ("potential-512", sized(ij=498, g=4090)),
    ("potential-512", sized(ij=497, g=4091)),
    ("potential-symmetric", sized(i=301, g=1021)),
    ("potential-symmetric", sized(i=125, g=40001)),
    ("exchange-64", sized(i=301, j=61, k=63, o=15)),
    ("tensordot", sized(n=7, a=9, b=5, c=13, h=17, w=25)),
    ("stiffness-operator", sized(e=301, xyzi=7, m=6)),
    ("gated-chain", sized(b=3, m=201, l=136, k=40, n=56)),
    ("gated-chain", sized(b=9, m=1001, l=1000, k=72, n=56)),
    ("periodic-exchange", sized(k=3, pq=37, P=51, o=7)),
    ("reduction", sized(n=7, c=61, h=53, w=55)),
]


@pytest.fixture
def unpooled(device):
    """Gives each array its own allocation, so that a memory checker sees where it ends."""
    if device.name == "cpu":
        yield device
    else:
        with device.cupy.cuda.using_allocator(
            lambda size: device.cupy.cuda.MemoryPointer(device.cupy.cuda.Memory(size), 0)
        ):
            yield device


@pytest.mark.parametrize(("name", "extents"), RAGGED)
def test_large_ragged_chains(unpooled, name, extents):
    case = replace(next(case for case in CASES if case.name == name), extents=extents)
    normal = np.random.default_rng(0).standard_normal
    operands = [
        (normal(shape) + ("complex" in case.dtype and 1j * normal(shape))).astype(case.dtype) for shape in case.shapes
    ]
    wide = [operand.astype(np.promote_types(case.dtype, "f8")) for operand in operands]
    expected = case.chain(partial(np.einsum, optimize=True), *wide)
    got = unpooled.get(fusec.fuse(partial(case.chain, fusec.einsum))(*map(unpooled.put, operands)))
    assert np.linalg.norm(got - expected) < 20 * np.finfo(case.dtype).eps * np.linalg.norm(expected)
