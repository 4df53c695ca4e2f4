"""When a GPU's kernel asks for the arrays around its products, and how often."""

import pytest

from fusec.benchmarking import workloads
from fusec.codegen.emulator.memory import Memory
from fusec.ir.lanes import Prefetch, Scope, is_serial_loop, statements
from tests.kits.random_programs import emulated
from tests.passes.test_mechanisms import GPUS, run_as_one_kernel
from tests.passes.test_schedules import TARGETS


@pytest.fixture
def reads(monkeypatch):
    """The offsets that the emulator reads of each array in main memory, with their repeats."""
    offsets, checked = {}, Memory._checked

    def noting(memory, offset, kind):
        if kind == "read" and type(memory) is Memory:
            offsets.setdefault(memory.buffer.name, []).extend(offset.ravel().tolist())
        return checked(memory, offset, kind)

    monkeypatch.setattr(Memory, "_checked", noting)
    return offsets


def updated(einsum, a, b, c):
    return einsum("ik,kj->ij", a, b) + c


@pytest.mark.parametrize(("launch", "target"), GPUS)
@pytest.mark.parametrize("depth", [20, 70, 300], ids=["no loop", "few trips", "many trips"])
@pytest.mark.parametrize("choices", [{}, {"persistent": True, "blocks_per_processor": 1}], ids=["grid", "persistent"])
def test_what_follows_a_product_is_prefetched_once_and_wholly(launch, target, depth, choices, reads, monkeypatch):
    monkeypatch.setattr("fusec.passes.gpu.prefetching._LEAST_BYTES", 0)
    monkeypatch.setattr("fusec.passes.gpu.space.MOST_MEMORY_SHARE", 1)
    monkeypatch.setattr("fusec.passes.gpu.lowering.early_loads", lambda *_: [])
    extents = {"i": 45, "j": 37, "k": depth}
    step, _ = run_as_one_kernel(updated, "float64", "ik,kj,ij", extents, launch, target, **choices)
    (array,) = {each.source.buffer.name for each in statements(step.kernel.body) if isinstance(each, Prefetch)}
    if launch is emulated:
        assert sorted(reads[array]) == sorted([*range(45 * 37)] * 2)


def test_a_small_array_is_not_prefetched():
    step, _ = run_as_one_kernel(updated, "float64", "ik,kj,ij", dict.fromkeys("ijk", 70), emulated, TARGETS["sm_90"])
    assert not any(isinstance(each, Prefetch) for each in statements(step.kernel.body))


def test_a_thread_loads_a_broadcast_operand_once(reads):
    def weighted(einsum, a, b, w):
        return einsum("ij->", einsum("ik,kj->ij", a, b) * w[:, None] ** 2)

    run_as_one_kernel(weighted, "float64", "ik,kj,i", {"i": 32, "j": 96, "k": 40}, emulated, TARGETS["sm_90"])
    (weights,) = [offsets for offsets in reads.values() if max(offsets) == 31]
    # Each of three tiles has a row in four lanes of at most two warps.
    assert len(weights) <= 32 * 3 * 4 * 2


def test_a_staged_operand_loads_its_factors_in_the_trip_that_applies_them():
    extents = {"i": 40, "j": 40, "g": 200}
    step, _ = run_as_one_kernel(workloads.potential, "float64", "g,ig,jg", extents, emulated, TARGETS["sm_90"])
    *_, loop = filter(is_serial_loop, step.kernel.body)
    order = [each.label for each in loop.body if isinstance(each, Scope)]
    assert order.index("load ahead") < order.index("multiply") < order.index("produce")
