"""Each kind of device has its own schedules and cost constants, and a CPU's kernels say where they poll."""

from dataclasses import replace

import pytest

from fusec.driver.records import choices_as_json, choices_from_json
from fusec.ir.graph import Index
from fusec.ir.lanes import Loop, Scope, statements
from fusec.passes.cpu.schedule import CpuSchedule
from fusec.passes.gpu.layout_choices import LayoutChoices, Side, Via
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


def on_gpu(persistent=None, **layout):
    return GpuSchedule(((ROW, 8),), 2, 64, "fma", 3, persistent, LayoutChoices(**layout))


@pytest.mark.parametrize(
    ("schedule", "own_fields"),
    [
        (CpuSchedule(((ROW, 8),), 2, vectors=(ROW,)), {"vectors": ["i0"]}),
        (
            on_gpu(ROW, to_product=Via.REGISTERS, fastest=Side.ROWS),
            {"threads": 64, "atom": "fma", "stages": 3, "persistent": "i0"}
            | {"layout": {"to_store": "registers", "to_product": "registers", "fastest": "rows"}},
        ),
    ],
)
def test_a_record_has_the_fields_of_its_own_device(schedule, own_fields):
    data = choices_as_json(choices := PlanChoices(steps=(("t0", schedule),)))
    assert data["stored"]["t0"] == {"tiles": {"i0": 8}, "blocks_per_processor": 2} | own_fields
    assert choices_from_json(data) == choices


@pytest.mark.parametrize(
    ("own_fields", "schedule"),
    [
        ({"threads": 1, "atom": "", "stages": 1, "vectors": ["i0"]}, CpuSchedule(((ROW, 8),), 2, vectors=(ROW,))),
        ({"vectors": [], "transposed": False}, on_gpu()),
        ({"swept": "i0"}, on_gpu(ROW)),
        ({"relayed": True}, on_gpu(to_store=Via.SHARED)),
        ({"chained": True}, on_gpu(to_product=Via.REGISTERS)),
        ({"transposed": True}, on_gpu(fastest=Side.ROWS)),
    ],
)
def test_each_field_of_format_1_keeps_its_meaning(own_fields, schedule):
    fields = {"tiles": {"i0": 8}, "threads": 64, "atom": "fma", "stages": 3, "fill": 2}
    fields |= {"swept": None, "relayed": False, "chained": False} | own_fields
    assert choices_from_json({"paths": {}, "stored": {"t0": fields}}, version=1).steps == (("t0", schedule),)


def test_an_unknown_layout_choice_is_refused():
    data = choices_as_json(PlanChoices(steps=(("t0", on_gpu()),)))
    data["stored"]["t0"]["layout"]["fastest"] = "shared"
    with pytest.raises(ValueError, match="'shared' is not a valid Side"):
        choices_from_json(data)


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
