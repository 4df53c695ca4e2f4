"""Each kind of device has its own schedules and cost constants, and a CPU's kernels say where they poll."""

from dataclasses import replace

import pytest

from fusec.driver.records import choices_as_json, choices_from_json
from fusec.ir.graph import Index
from fusec.ir.lanes import Loop, Scope, statements
from fusec.passes.cpu.schedule import CpuSchedule
from fusec.passes.gpu.schedule import GpuSchedule
from fusec.passes.plan.choices import PlanChoices
from fusec.passes.plan.scheduler import Scheduler
from fusec.passes.rewrite import rewrite
from fusec.passes.tile.fusion import fusions
from fusec.passes.tile.members import Members
from tests.kits.random_programs import facts_for
from tests.passes.test_mechanisms import as_one_kernel, einsum_of
from tests.passes.test_schedules import TARGETS, traced

ROW = Index("i0", "")


def product():
    return rewrite(traced(einsum_of("ik,jk->ij"), "float64", "ik,jk", dict.fromkeys("ijk", 70), seed=0)[0])


def space_on(target):
    facts = facts_for(graph := product(), target, largest_exact=8)
    return Scheduler(facts, target).space(fusions(Members.of(graph.ops), facts)[0], ())


@pytest.mark.parametrize(
    ("schedule", "own_fields"),
    [
        (CpuSchedule(((ROW, 8),), 2, vectors=(ROW,)), {"threads": 1, "atom": "", "stages": 1, "vectors": ["i0"]}),
        (
            GpuSchedule(((ROW, 8),), 2, threads=64, atom="fma", stages=3, persistent=ROW, register_operand=True),
            {"threads": 64, "atom": "fma", "stages": 3, "swept": "i0", "chained": True},
        ),
    ],
)
def test_a_record_has_the_same_fields_for_each_device(schedule, own_fields):
    choices = PlanChoices(steps=(("t0", schedule),))
    switches = {"swept": None, "relayed": False, "chained": False, "vectors": [], "transposed": False}
    assert choices_as_json(choices)["stored"]["t0"] == {"tiles": {"i0": 8}, "fill": 2} | switches | own_fields
    assert choices_from_json(choices_as_json(choices)) == choices


def test_a_device_adopts_only_its_own_kind_of_schedule():
    gpu, cpu = space_on(TARGETS["sm_90"]), space_on(TARGETS["avx2"])
    assert gpu.adopt(next(gpu.starts())) and not gpu.adopt(next(cpu.starts()))
    assert cpu.adopt(next(cpu.starts())) and not cpu.adopt(next(gpu.starts()))


@pytest.mark.parametrize("name", ["sm_90", "avx2"])
def test_the_cost_model_takes_its_constants_from_the_target(name):
    target = TARGETS[name]
    usual, slow = space_on(target), space_on(replace(target, costs=replace(target.costs, store=100)))
    start = next(usual.starts())
    assert slow.evaluate(start).microseconds > usual.evaluate(start).microseconds


def test_the_loops_over_tiles_poll_and_those_of_a_product_do_not():
    body = as_one_kernel(product(), TARGETS["avx2"]).kernels[0].kernel.body
    (over_tiles,) = [each for each in body if isinstance(each, Loop)]
    (contract,) = [each for each in over_tiles.body if isinstance(each, Scope) and each.label == "contract"]
    assert over_tiles.polls and not any(each.polls for each in statements(contract.body) if isinstance(each, Loop))
