"""Memory stays flat, however many calls and shapes a program has."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import fusec
from fusec.runtime.arrays import recycling
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.support.caches import BoundedCache
from tests.kits.runtime_kit import assert_same, whole


def live_objects():
    gc.collect()
    return sys.getallocatedblocks()


def test_a_hundred_thousand_calls():
    a, shorter, out = np.ones(6), np.ones(5), np.zeros(6)

    def calls(rounds):
        for number in range(rounds):
            fusec.einsum("i,i->i", a, a)
            fusec.einsum("i,i->i", a, a)
            fusec.einsum("i,i->i", shorter, shorter)
            fusec.contract("i,i->i", a, a, number + 0.5, 0.5, out)
        return live_objects()

    before = calls(100)
    assert calls(25_000) - before < 100
    assert out == pytest.approx(2 * 25_000 - 3)


def test_five_thousand_shapes(monkeypatch):
    monkeypatch.setattr(Dispatcher, "calls", BoundedCache(500))
    x, double = np.ones(10_000), fusec.compile("Y(i) = X(i) + X(i)")

    def sweep(lengths):
        assert all(double(x[:length])[-1] == 2 for length in lengths)
        return live_objects()

    before = sweep(range(5000, 6500))
    assert sweep(range(6500, 10_000)) - before < 1000


def test_a_bound_call_is_light():
    x, density = np.ones((19, 64)), fusec.compile("ig,ij,jg->g")

    def sweep(lengths):
        for length in lengths:
            density(x[:, :length], x[:, :19], x[:, :length])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    sweep([17, 33, 63])  # compiling is slow while its allocations are traced
    tracemalloc.start()
    try:
        before = sweep(range(20, 40))
        assert sweep(range(40, 64)) - before < 24 * 8000
    finally:
        tracemalloc.stop()


def test_a_call_that_has_let_go_of_its_graph_still_gives_a_plan():
    a, total = whole(64), fusec.compile("i->i")
    explained = total.plan(a, alpha=2.0, out=a).explain()
    for length in range(20, 60):
        total(a[:length])
    plan = total.plan(a, alpha=2.0, out=a)
    assert plan.explain() == explained
    assert_same(plan(a, alpha=2.0, out=a), 2 * whole(64))


def test_no_array_is_kept_alive():
    a, out, copy = whole(6), np.zeros(6), fusec.compile("i->i")
    arrays = [weakref.ref(each) for each in (a, copy(a), copy(a), copy(a), copy(a, out=out))]
    del a, out
    assert not any(each() is not None for each in arrays)


def test_a_large_result_takes_the_memory_of_a_dead_one_but_not_of_one_with_a_view(monkeypatch):
    monkeypatch.setattr(recycling, "_kept_bytes", lambda: 100 << 20)
    monkeypatch.setattr(recycling, "_blocks", [])
    a, b, outer = whole(2048), whole(2049, seed=1), fusec.compile("i,j->ij", backend="generated")
    corner = outer(a, b)[:3].T[:2]
    address = outer(-a, b).ctypes.data
    again = outer(2 * a, b)
    assert again.ctypes.data == address != corner.ctypes.data and len(recycling._blocks) == 2
    assert_same(corner, np.outer(b[:2], a[:3]))
    assert_same(again, np.outer(2 * a, b))
    blocks = [weakref.ref(each.base.base.obj) for each in [outer(a, b) for _ in range(5)]]
    assert [each() is not None for each in blocks] == [False, False, True, True, True]
