"""Where a GPU kernel's loads stand in its machine code: after the wait for earlier kernels, and before its stores."""

from importlib import metadata

import numpy as np
import pytest

import fusec
from fusec.codegen.cuda import nvrtc
from tests.kits.machine_code import ahead_of_the_wait, instructions, opcode

pytest.importorskip("cuda.bindings")
if not any(metadata.distributions(name="nvidia-cuda-nvdisasm")):
    pytest.skip("needs nvidia-cuda-nvdisasm", allow_module_level=True)


def listings(function, target, *arrays):
    plan = fusec.fuse(function, target=target).plan(*arrays)
    return [instructions(nvrtc.compile(kernel.source, target).image) for kernel in plan.kernels]


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"])
def test_nothing_touches_main_memory_before_the_last_kernel_has_ended(target):
    if int(target.removeprefix("sm_")) not in nvrtc.architectures():
        pytest.skip(f"this NVRTC does not know {target}")
    vector = np.empty(4096)
    for listing in listings(lambda a, b: np.einsum("i,i->", a, b), target, vector, vector.copy()):
        assert ahead_of_the_wait(listing) == []
        loads = [each for each in listing if opcode(each) == "LDG"]
        assert loads
        assert not [each for each in loads if ".CONSTANT" in each], "ptxas is free to move these above the wait"


def test_the_check_sees_a_load_ahead_of_the_wait():
    source = """extern "C" __global__ void copy(const volatile int* from, int* to) {
      const int value = *from;
      asm volatile("griddepcontrol.wait;" ::: "memory");
      *to = value;
    }"""
    assert list(map(opcode, ahead_of_the_wait(instructions(nvrtc.compile(source, "sm_90").image)))) == ["LDG"]


@pytest.mark.parametrize(
    ("function", "second"),
    [(lambda a, b: 2 * a + b, np.float32), (lambda a, places: a[places] + 1, np.int64)],
    ids=["elementwise", "gather"],
)
def test_a_thread_starts_all_its_loads_before_its_first_store(function, second):
    (listing,) = listings(function, "sm_90", np.empty(1 << 22, np.float32), np.zeros(1 << 22, second))
    accesses = [opcode(each) for each in listing if opcode(each) in ("LDG", "STG")]
    assert accesses.count("STG") > 1
    assert accesses == sorted(accesses)


def test_a_row_that_fits_in_registers_is_loaded_once_for_all_its_readers():
    def softmax(scores):
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    (listing,) = listings(softmax, "sm_90", np.empty((16384, 1024), np.float32))
    opcodes = list(map(opcode, listing))
    assert opcodes.count("LDG") == opcodes.count("STG")
