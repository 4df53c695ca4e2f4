"""A CPU plan inside a function that Numba compiles."""

import types
from unittest import mock

import numpy as np
import pytest

import fusec
from fusec.frontend.tracing.capture.guards import Watch
from tests.kits.runtime_kit import assert_same, whole

numba = pytest.importorskip("numba")


def test_a_loop_of_calls_on_strided_views():
    ao, dm = whole(5, 9, 40)[:, :7], whole(7, 7)
    plan = fusec.compile("ig,ij,jg->g").plan(first := ao[0], dm, first)

    @numba.njit
    def total(ao, dm):
        rho = np.zeros(ao.shape[2])
        for each in ao:
            rho += plan(each, dm, each)
        return rho

    assert_same(total(ao, dm), np.einsum("xig,ij,xjg->g", ao, dm, ao))
    assert total.nopython_signatures

    call = numba.njit(lambda a, b: plan(a, dm, b))
    with pytest.raises(fusec.FusecError, match="arguments 0 and 2 being one array"):
        call(ao[0], ao[1])
    with pytest.raises(fusec.FusecError, match=r"argument 0 being .* shape \(7, 40\)"):
        call(ao[0, :6], ao[0])
    with pytest.raises(numba.TypingError, match="float64"):
        call(ao[0].astype("f4"), ao[0])


def test_scalars_captured_arrays_workspace_and_several_results():
    weights = whole(60)[::2]

    @fusec.fuse(backend="library")
    def both(a, b, scale):
        c = fusec.einsum("ik,kj->ij", a, b)
        return c * weights * scale, c.sum()

    a, b = whole(20, 10), whole(10, 30)
    plan = both.plan(a, b, 2 + 1j)
    assert plan.library_calls and plan.workspace_bytes
    scaled, total = numba.njit(lambda plan, a, b: plan(a, b, 3 - 2j))(plan, a, b)
    assert_same(scaled, a @ b * weights * (3 - 2j))
    assert total == (a @ b).sum()


def test_out_from_parallel_loops():
    a, b, c = whole(6, 120, 130, dtype="f4"), whole(130, 140, dtype="f4"), np.ones((6, 120, 140), "f4")
    plan = fusec.compile("ik,kj->ij").plan(a[0], b, out=c[0], alpha=0.5, beta=2)

    @numba.njit(parallel=True)
    def update(a, b, c):
        for n in numba.prange(len(a)):
            plan(a[n], b, out=c[n])

    update(a, b, c)
    assert_same(c, a @ b / 2 + 2)


def test_an_out_that_overlaps_an_operand_is_refused_and_left_alone():
    a = whole(8, 8)
    plan = fusec.compile("ij->ji").plan(a, out=np.empty_like(a))
    with pytest.raises(fusec.FusecError, match="apart"):
        numba.njit(lambda a: plan(a, out=a))(a)
    assert_same(a, whole(8, 8))


def test_a_plan_for_other_things_says_so():
    plan = fusec.compile("i->").plan([1, 2])
    with pytest.raises(numba.TypingError, match="must be NumPy arrays"):
        numba.njit(lambda a: plan(a))(np.ones(2))


def test_captured_values_are_read_on_each_call():
    settings, x = types.SimpleNamespace(scale=2.0, weights=whole(4), count=4, step=np.sin), whole(6, 4)
    plan = fusec.fuse(lambda x: (settings.step(x) * settings.weights)[: settings.count] * settings.scale).plan(x[0])

    @numba.njit(parallel=True)
    def each_row(x):
        result = np.empty_like(x)
        for n in numba.prange(len(x)):
            result[n] = plan(x[n])
        return result

    for change in ({}, {"scale": 3.0}, {"weights": whole(4) + 7}):
        vars(settings).update(change)
        assert_same(each_row(x), np.array([plan(row.copy()) for row in x]))

    call, present = numba.njit(lambda x: plan(x)), dict(vars(settings))
    for change in ({"count": 3}, {"scale": 1j}, {"weights": whole(8)[::2]}, {"step": np.cos}):
        vars(settings).update(present, **change)
        with pytest.raises(fusec.FusecError, match="has changed"):
            call(x[0])


def test_a_function_that_captures_only_modules_needs_no_interpreter():
    plan = fusec.fuse(lambda x: np.abs(x) * len(x)).plan(x := whole(4))
    call = numba.njit(lambda x: plan(x))
    call(x)
    with mock.patch.object(Watch, "captured", side_effect=AssertionError) as captured:
        assert_same(call(x), np.abs(x) * 4)
    assert not captured.called


def test_a_function_that_writes_to_a_keyword_is_refused():
    plan = fusec.fuse(lambda x, out: np.add(x, x, out=out)).plan(x := whole(4), out=whole(4))
    with pytest.raises(numba.TypingError, match="pass that array by position"):
        numba.njit(lambda x: plan(x))(x)
