"""Blocks share the loop of a running extreme, and a second kernel merges their parts. Picks share such a loop too."""

from dataclasses import replace

import numpy as np
import pytest

import fusec
from fusec.ir.nest import Contract, Loop
from tests.kits import random_programs
from tests.passes.test_running import (
    DEPENDENT,
    FEW_LAUNCHES,
    columns,
    compared,
    in_turns,
    log_sum_exp,
    softmax,
    special_scores,
    statements_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def splitting(monkeypatch):
    """Random schedules split their loops if any of them can."""
    unsplit = random_programs.random_choice

    def split(space, *arguments):
        for _ in range(60):
            choice = unsplit(space, *arguments)
            if choice and not choice.schedule.tiling.persistent and space.cost(choice.schedule).splits(40):
                return choice._replace(schedule=replace(choice.schedule, blocks_per_processor=40))
        return choice

    monkeypatch.setattr(random_programs, "random_choice", split)


@in_turns(["a sink", "a guarded log-sum-exp", "a position"])
def test_special_scores_in_parts(name, launch, target, seed, splitting):
    program = compared(DEPENDENT[name], special_scores(np.random.default_rng(seed)), launch, target, seed)
    assert len(program.kernels) == 2 and program.totals


@FEW_LAUNCHES
def test_blocks_divide_a_window(launch, target, seed, splitting):
    def decode(q, k, v, starts):
        s = np.einsum("hbd,bhnd->nbh", q, k).T
        place = np.arange(s.shape[-1])
        is_shown = (place >= starts[:, None]) & (place < starts[:, None] + 50)
        return np.einsum("hbn,bhni->bhi", softmax(np.where(is_shown, s, -np.inf)), v)

    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape) for shape in ((2, 3, 5), (3, 2, 130, 5), (3, 2, 130, 3))]
    program = compared(decode, [*arrays, np.array([-60, 33, 129])], launch, target, seed)
    assert any(isinstance(each, Loop) and each.window and each.split for each in statements_of(program))


def picked(s, labels):
    return np.take_along_axis(s, labels[:, None], 1)[:, 0]


LOSSES = {
    "a logit": lambda s, labels: log_sum_exp(s) - picked(s, labels),
    "a probability": lambda s, labels: softmax(s)[np.arange(len(s)), labels],
    "a mask": lambda s, labels: np.where(columns(s) == labels[:, None], s - log_sum_exp(s)[:, None], 0).sum(1),
}


@in_turns(LOSSES)
def test_a_pick_shares_the_loop_of_its_row(name, launch, target, seed):
    rng = np.random.default_rng(seed := seed + list(LOSSES).index(name))
    arrays = [rng.normal(size=(66, 4)), rng.normal(size=(70, 4)), rng.normal(size=70), rng.integers(-9, 70, 66)]
    program = compared(lambda x, w, b, labels: LOSSES[name](x @ w.T + b, labels), arrays, launch, target, seed)
    assert sum(isinstance(each, Contract) for each in statements_of(program)) == 1
    assert len(program.kernels) == 1 + len(program.totals)


def test_a_picked_score_has_its_own_bits(device):
    def margins(x, w, labels):
        s = x @ w.T
        return s.max(1) - picked(s, labels)

    x, w = (np.random.default_rng(rows).normal(size=(rows, 40)).astype("f4") for rows in (900, 3001))
    arrays = [device.put(each) for each in (x, w, (x.astype("f8") @ w.T).argmax(1))]
    plan = fusec.fuse(margins, memory_limit=len(x) * len(w)).plan(*arrays)
    assert plan.slices == 1 and not device.get(plan(*arrays)).any()
    if device.name == "cpu":
        assert fusec.fuse(margins, target="sm_90", memory_limit=len(x) * len(w)).plan(*arrays).slices == 1


@pytest.mark.parametrize("target", ["sm_90", "avx2"])
def test_a_cross_entropy_stores_no_scores(target):
    torch = pytest.importorskip("torch")
    loss = fusec.fuse(lambda x, w, labels: torch.nn.functional.cross_entropy(x @ w.T, labels), target=target)
    plan = loss.plan(torch.empty(8192, 256), torch.empty(50257, 256), torch.zeros(8192, dtype=torch.int64))
    assert plan.workspace_bytes < 1 << 22


def test_few_rows_fill_the_device(device):
    x = np.random.default_rng(0).normal(size=(2, 1 << 21)) * 9
    plan = fusec.fuse(log_sum_exp, target="sm_90").plan(x)
    assert len(plan.kernels) == 2 and "repair(" in plan.explain() and "split" in plan.explain()
    np.testing.assert_allclose(device.get(fusec.fuse(log_sum_exp)(device.put(x))), log_sum_exp(x), rtol=1e-13)
