"""Machine code in which a float64 matrix instruction starts too early is found, and is never run."""

import re
from dataclasses import replace
from importlib import metadata

import numpy as np
import pytest

import fusec
from fusec.codegen.cuda import hazards, nvrtc
from fusec.driver.records import choices_as_json, choices_from_json
from fusec.errors import CompilerFault
from tests.kits import machine_code

pytest.importorskip("cuda.bindings")

SUBSCRIPTS = "fecg,efcb->gb"
DMMA, BRANCH, LOAD = 0x23F, 0x947, 0x984


def operands():
    generator = np.random.default_rng(0)
    return [generator.integers(-9, 9, shape).astype(float) for shape in [(8, 32, 16, 56), (32, 8, 16, 8)]]


def plan_with_one_accumulator(*arrays, **options):
    """Each warp has one atom's sums, and half of that atom's rows are masked. ptxas is known to get this loop wrong."""
    function = fusec.compile(SUBSCRIPTS, backend="generated", **options)
    given = function.plan(*arrays)._given
    choices = choices_as_json((program := given.programs[0]).plan_choices)
    (schedule,) = choices["stored"].values()
    schedule |= {"threads": 64, "atom": "m16n8k4_f64", "stages": 4, "blocks_per_processor": 4, "persistent": None}
    schedule["layout"]["fastest"] = "columns"
    schedule["tiles"] = {"i0": 8, "i3": 32, "i4": 1, "i1": 8, "i2": 1}
    programs = (program._replace(plan_choices=choices_from_json(choices)),)
    own = replace(function._dispatcher.options, schedule=given._replace(programs=programs))
    return fusec.Function(function.source, own).plan(*arrays)


def step(opcode=0, jump=0, stall_cycles=1, waits_for=0, signals=0, register=8):
    return hazards.Instruction(opcode, opcode == BRANCH, register, register, jump, stall_cycles, waits_for, signals)


@pytest.mark.parametrize(
    ("first", "between", "is_early"),
    [
        (step(DMMA), step(stall_cycles=15), True),
        (step(DMMA, waits_for=2), step(stall_cycles=15), True),
        (step(DMMA, waits_for=32), step(), False),
        (step(DMMA, register=16), step(), False),
        (step(DMMA, waits_for=2), step(LOAD, signals=2), False),
        (step(DMMA), step(stall_cycles=30), False),
    ],
    ids=["no wait", "a wait for something older", "a wait", "other sums", "a wait for a later load", "enough cycles"],
)
def test_a_loop_needs_a_wait_or_enough_cycles(monkeypatch, first, between, is_early):
    loop = [first, step(stall_cycles=32), step(DMMA, signals=32), between, step(BRANCH, jump=-5), step(stall_cycles=32)]
    monkeypatch.setattr(hazards, "instructions", lambda cubin: loop)
    assert hazards.has_early_dmma(b"") == is_early


def test_the_decoder_agrees_with_the_disassembler():
    if not any(metadata.distributions(name="nvidia-cuda-nvdisasm")):
        pytest.skip("needs nvidia-cuda-nvdisasm")
    image = nvrtc.compile(plan_with_one_accumulator(*operands(), target="sm_90").kernels[0].source, "sm_90").image
    pairs = list(zip(machine_code.instructions(image), hazards.instructions(image), strict=True))
    products = [(text, each) for text, each in pairs if each.opcode == DMMA]
    assert len(products) == sum("DMMA" in text for text, _ in pairs) > 0
    for text, each in products:
        result, _, _, accumulator = map(int, re.findall(r"R(\d+)", text))
        assert (each.result, each.accumulator) == (result, accumulator)
    branches = [(text, each) for text, each in pairs if "BRA" in text]
    assert [each.is_conditional for _, each in branches] == [not text.startswith("BRA `") for text, _ in branches]
    assert branches[-1][1].jump == -1, "the code ends with a branch to itself"


def test_a_kernel_that_ptxas_gets_wrong_is_compiled_again():
    source = plan_with_one_accumulator(*operands(), target="sm_90").kernels[0].source
    assert not hazards.has_early_dmma(nvrtc.compile(source, "sm_90").image)
    if not hazards.has_early_dmma(nvrtc._compile(source, "sm_90").image):
        pytest.skip("this NVRTC gets the kernel right at once")


def test_a_kernel_that_stays_wrong_is_a_fault(monkeypatch):
    monkeypatch.setattr(hazards, "has_early_dmma", lambda cubin: True)
    with pytest.raises(CompilerFault, match="before its sums are there"):
        nvrtc.compile("__global__ void empty() {}", "sm_90")


@pytest.mark.gpu
def test_no_term_is_lost():
    import cupy

    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("needs a Hopper GPU")
    arrays = list(map(cupy.asarray, operands()))
    plan, expected = plan_with_one_accumulator(*arrays), cupy.einsum(SUBSCRIPTS, *arrays)
    assert all((plan(*arrays) == expected).all() for _ in range(50))
