"""On a CPU, short indices are fused to fill the vectors, and are the sides of patches without padding."""

import random
from math import prod

import numpy as np
import pytest

import fusec
from fusec.ir.nest import Contract
from fusec.passes.cpu.blocking import Blocking
from fusec.passes.cpu.storage import storage_of
from fusec.passes.schedule.memo import Memo
from tests.kits.random_programs import emulated, on_cpu
from tests.kits.runtime_kit import assert_same, whole
from tests.passes.test_schedules import check, runs, traced


def blocking_of(plan):
    program = plan._launchers[0].artifact.program
    step = max(program.kernels, key=lambda step: step.microseconds)
    return Blocking(step.nest, step.schedule, program.facts, program.target, Memo())


def short_chain(seed):
    """Two products whose operands have short axes in any order, with a weight between."""
    chooser, letters = random.Random(seed), iter("abcdefghijklmnop")
    sizes = chooser.choice([[2, 4, 8], [2, 4, 8, 16], [3, 5, 6, 7, 12, 16], [2, 4, 5, 8, 9, 16, 32]])
    batch, rows, summed, columns, last = (
        "".join(next(letters) for _ in range(chooser.randint(*counts)))
        for counts in ((0, 1), (1, 3), (1, 2), (1, 3), (1, 1))
    )
    extents = {index: chooser.choice(sizes) for index in batch + rows + summed + columns + last}
    while prod(extents.values()) > 1 << 18:
        extents[chooser.choice(list(extents))] = chooser.choice(sizes[:2])
    terms = [rows + summed, summed + columns, rows + columns, columns + last, rows + last]
    a, b, c, d, result = ("".join(chooser.sample(batch + term, len(batch + term))) for term in terms)

    def chain(einsum, x, y, weight, z):
        product = einsum(f"{a},{b}->{c}", x, y)
        return einsum(f"{c},{d}->{result}", product * weight, z) if seed % 2 else product

    return chain, chooser.choice(["float32", "float64", "float64", "complex64"]), f"{a},{b},{c},{d}", extents


@pytest.mark.parametrize(
    ("launch", "target", "seed"), runs(on_cpu, {"avx512": 8, "avx2": 8, "neon": 2}) + runs(emulated, {"avx2": 2})
)
def test_any_schedule_of_short_indices(launch, target, seed):
    check(*traced(*short_chain(seed), seed), launch, target, seed, fusing=1, largest_tile=128, exact=[32])


@pytest.mark.parametrize(("target", "lanes"), [("avx512", 16), ("avx2", 8)])
def test_indices_of_four_values_fill_a_products_vectors(target, lanes):
    subscripts, x = "abcdefgh,icjekgl->ldibjafkh", whole(*[4] * 8, dtype=np.float32)
    y = whole(*[4] * 7, dtype=np.float32, seed=1)
    plan = fusec.compile(subscripts, target=target, backend="generated").plan(x, y)
    (micro,) = [micro for each, micro in blocking_of(plan).micro_kernels.items() if isinstance(each, Contract)]
    assert micro.along.fused_from and micro.layout.vector[0].size == lanes
    assert_same(plan(x, y), np.einsum(subscripts, x, y, optimize=True))


def test_a_tile_is_not_padded_to_the_patches_that_fill_it():
    a, b = whole(40_000, 5, 5), whole(40_000, 5, 5, seed=1)
    plan = fusec.compile("eik,ejk->eij", target="avx512", backend="generated").plan(a, b)
    blocking = blocking_of(plan)
    assert any(micro.crossing for micro in blocking.parts)
    for tile, storage in storage_of(blocking).items():
        assert storage.length < 1.3 * prod(map(blocking.longest, tile.indices))
    assert_same(plan(a, b), a @ b.mT)


def test_a_patch_stays_within_a_panel():
    subscripts, x, y = "bfahg,hgfecd->abdce", whole(36, 8, 8, 56, 5), whole(56, 5, 8, 16, 16, 16, seed=1)
    plan = fusec.compile(subscripts, target="avx512", backend="generated").plan(x, y)
    assert_same(plan(x, y), np.einsum(subscripts, x, y, optimize=True))
