"""How much the planner searches and compiles, counted and never timed, and that its short cuts change no estimate."""

import gc
import random
from functools import partial
from math import inf, prod

import numpy as np
import pytest

import fusec
from fusec.benchmarking.workloads import CASES
from fusec.codegen.cuda import nvrtc
from fusec.codegen.targets import cuda_target
from fusec.driver.build import forget_all
from fusec.passes.gpu.assembler import blocks_to_ask_for, register_limit
from fusec.passes.gpu.space import GpuSpace
from fusec.passes.plan.races import Settled, is_faster
from fusec.passes.plan.scheduler import Scheduler
from fusec.passes.rewrite import rewrite
from fusec.passes.schedule.space import ScheduleSpace
from fusec.passes.tile.fusion import fusions
from fusec.passes.tile.members import Members
from fusec.support.caches import MachineCode
from tests.kits.random_programs import facts_for
from tests.passes.test_schedules import CHAINS, TARGETS, traced

BY_NAME = {case.name: case for case in CASES}
NO_CODE = MachineCode(b"", spill_bytes=0)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    forget_all()
    yield
    forget_all()


@pytest.fixture
def priced(cold, monkeypatch):
    """The space of each schedule that is priced. Nothing is compiled."""
    spaces, cost = [], ScheduleSpace.cost
    monkeypatch.setattr(ScheduleSpace, "cost", lambda space, schedule: spaces.append(space) or cost(space, schedule))
    monkeypatch.setattr(nvrtc, "compile", lambda *_: NO_CODE)
    return spaces


def program_of(function, *shapes, dtype="f8"):
    plan = fusec.fuse(function, target="sm_90").plan(*[np.empty(shape, dtype) for shape in shapes])
    return plan._launchers[0].artifact.program


def planned(name):
    case = BY_NAME[name]
    return program_of(partial(case.chain, fusec.einsum), *case.shapes, dtype=case.dtype)


@pytest.mark.parametrize("target", ["sm_90", "avx2"])
@pytest.mark.parametrize("name", ["density", "potential", "exchange", "periodic", "tensordot"])
def test_the_memo_changes_no_estimate_and_none_is_below_the_floor(name, target):
    graph, chooser = rewrite(traced(*CHAINS[name], seed=0)[0]), random.Random(0)
    scheduler = Scheduler(facts := facts_for(graph, TARGETS[target], largest_exact=8), TARGETS[target])
    group, fitting = fusions(Members.of(graph.ops), facts)[0], 0
    ways = scheduler.ways_to_fuse_indices(group)[:1]
    for way in [(), *ways]:
        space = scheduler.space(group, way)
        schedule = next(space.starts())
        for _ in range(40):
            moved = chooser.choice([*space.moves.coarse, *space.moves.fine]).apply(schedule)
            choice = space.evaluate(moved)
            assert choice == scheduler.space(group, way).evaluate(moved)
            assert choice.microseconds >= space.floor_us(moved.tiling.atom)
            if choice.excess <= 1:
                schedule, fitting = moved, fitting + 1
    assert fitting > 20


@pytest.mark.parametrize(
    ("name", "most_schedules", "kernels"),
    [("density-512", 100, 1), ("exchange-208", 600, 2), ("mass-operator", 200, 1), ("stiffness-operator", 500, 1)],
)
def test_few_schedules_are_priced(priced, name, most_schedules, kernels):
    assert len(planned(name).choices) == kernels
    assert 0 < len(priced) <= most_schedules


def test_no_smaller_fusion_is_priced_if_the_largest_is_near_its_floor(priced):
    planned("density-1024")
    assert {len(space.group.ops) for space in priced} == {2}


@pytest.mark.parametrize("name", ["exchange-208", "gradient-potential"])
def test_no_single_move_improves_a_chosen_schedule(priced, name):
    program = planned(name)
    for step in set(program.kernels) - set(program.totals):
        space = next(each for each in priced if step.schedule in [choice.schedule for choice in each._choices.values()])
        moved = [space.evaluate(move.apply(step.schedule)) for move in (*space.moves.coarse, *space.moves.fine)]
        assert min(each.microseconds for each in moved) >= 0.99 * step.microseconds


class Scripted:
    """A contender that goes through these hopes and times."""

    def __init__(self, *stages):
        self.stages, self.advances = stages, 0

    hope_us = property(lambda self: self.stages[self.advances][0])
    microseconds = property(lambda self: self.stages[self.advances][1])

    def advance(self):
        self.advances += 1


def test_a_race_ends_as_soon_as_it_is_clear():
    fused, parts = Scripted((10, inf), (10, 15), (12, 12)), [Scripted((9, inf), (9, 9)) for _ in range(2)]
    assert is_faster([fused], parts)
    assert [each.advances for each in (fused, *parts)] == [1, 0, 0]


def test_a_close_race_is_run_to_its_end():
    fused, parts = Scripted((10, inf), (10, 25), (20, 20)), [Scripted((9, inf), (9.5, 9.5)) for _ in range(2)]
    assert not is_faster([fused], parts)
    assert [each.advances for each in (fused, *parts)] == [2, 1, 1]
    assert not is_faster([Settled(5)], [Settled(5)]) and not is_faster([Settled(inf)], [Settled(inf)])


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_it_was(priced, is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        planned("density-32")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: np.tanh(x @ w), [(200000, 32), (32, 32)]),
        (lambda x, w: np.tanh(x) @ w, [(8000, 2000), (2000, 64)]),
    ],
)
def test_a_long_function_among_matrix_instructions_is_compiled_once(cold, function, shapes):
    before = fusec.cache_info().compiled
    program = program_of(function, *shapes)
    assert fusec.cache_info().compiled - before == len(program.kernels)
    assert any(step.kernel.uses_matrix_units for step in program.kernels)


@pytest.mark.parametrize("shapes", [[(200000, 32), (32, 32)], [(4096, 512), (512, 4096)]])
def test_each_attempt_after_a_spill_has_more_registers_to_spare(cold, monkeypatch, shapes):
    spare, lower = [], GpuSpace.lower

    def noting(space, nest, schedule, facts):
        lowered = lower(space, nest, schedule, facts)
        need = type(space)(space.group, space.facts, space.target).cost(schedule).occupancy.register_bytes
        spare.append(register_limit(schedule.threads, lowered.kernel.resident, space.target) - need)
        return lowered

    def spill_thrice(source, architecture):
        return NO_CODE._replace(spill_bytes=16 * ("mma.sync" in source and len(spare) <= 3))

    monkeypatch.setattr(GpuSpace, "lower", noting)
    monkeypatch.setattr(nvrtc, "compile", spill_thrice)
    program_of(lambda x, w: x @ w, *shapes)
    assert len(spare) == 4 and spare == sorted(set(spare))


def test_a_kernel_asks_only_for_blocks_that_leave_it_its_registers():
    target = cuda_target("sm_90")
    # Seven blocks of two warps put four warps on one quarter of an SM, as eight do.
    assert register_limit(64, 7, target) == register_limit(64, 8, target) == 128 * 4
    assert blocks_to_ask_for(64, 7, 144 * 4, target) == 6 and blocks_to_ask_for(64, 7, 128 * 4, target) == 7


def on_avx2(name):
    case = BY_NAME[name]
    operands = [np.empty([case.extents[label] for label in term], case.dtype) for term in case.operands.split(",")]
    return fusec.fuse(partial(case.chain, fusec.einsum), target="avx2").plan(*operands)._launchers[0].artifact


def test_a_long_chain_of_tiny_products_is_searched_until_its_short_indices_are_whole():
    (step,) = on_avx2("mass-operator").program.kernels
    assert len(step.looped) == 1


def test_a_path_of_little_arithmetic_is_planned_though_its_steps_move_much():
    last = on_avx2("tensor-product").program.kernels[-1]
    assert last.fused and "vectors along" not in str(last.schedule)


@pytest.mark.parametrize("width", [56, 72])
def test_a_warpgroups_search_starts_from_whole_matrices_and_from_sums_in_registers(width, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setattr(nvrtc, "compile", lambda *_: NO_CODE)
    a, b, c = np.empty((3, 100, 1024, width), np.float16)
    explained = fusec.fuse(lambda a, b, c: (a @ b.mT) ** 2 @ c, target="sm_90").plan(a, b, c).explain()
    assert "wgmma" in explained and "operand in registers" in explained


def test_the_parts_of_one_array_fill_the_cache_as_separate_arrays_do(priced):
    shape = 2048, 1024
    parts = program_of(lambda a: a[0] * a[1] + a[2] * a[3], (4, *shape))
    arrays = program_of(lambda a, b, c, d: a * b + c * d, *[shape] * 4)
    assert parts.microseconds == pytest.approx(arrays.microseconds, rel=0.05)


def weighted(w, a, b):
    return fusec.einsum("g,ig,jg->ij", w, a, b)


@pytest.mark.parametrize(("n", "g", "launches"), [(40, 9000, 1), (100, 2000, 1), (24, 10**6, 2), (300, 4096, 2)])
def test_a_split_sum_takes_one_launch_if_the_host_would_set_the_pace(priced, n, g, launches):
    kernels = program_of(weighted, g, (n, g), (n, g)).kernels
    assert len(kernels) == launches and (kernels[0].kernel.cluster > 1) == (launches == 1)


@pytest.mark.parametrize(("n", "g", "is_light"), [(250, 50_000, True), (250, 2000, False), (3000, 8000, False)])
def test_a_diagonal_gets_its_own_code_only_among_few_tiles_with_long_sums(priced, n, g, is_light):
    scheduler = program_of(lambda a: a @ a.T, (n, g)).kernels[0].nest.scheduler
    assert scheduler.triangle and ("fewer blocks on the diagonal" in str(scheduler)) == is_light


@pytest.mark.parametrize("n", [388, 530])
def test_tiles_follow_an_extent_that_just_exceeds_a_round_number(priced, n):
    nest = program_of(weighted, 4096, (n, 4096), (n, 4096)).kernels[0].unsplit
    assert prod([-(-n // nest.tiles[index]) * nest.tiles[index] for index in nest.grid]) < 1.2 * n * n


def test_a_short_sum_is_fused_into_the_operand_of_a_product(priced):
    program = planned("gradient-potential")
    assert len(program.kernels) - len(program.totals) == 1


def test_a_brief_sum_with_an_epilogue_takes_one_launch(priced):
    (step,) = program_of(lambda a: np.sqrt((a * a).sum(axis=1)), (8, 20_000)).kernels
    assert step.kernel.cluster > 1
