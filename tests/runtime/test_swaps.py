"""A bound call's launches are swapped while other threads call it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pytest

import fusec
from fusec.runtime.dispatch import shortcuts
from fusec.support.scripts import disable
from tests.kits.runtime_kit import whole

A, B = whole(6, 6), whole(6, 6, seed=1)
# The two have the same arguments and different results, which show whose launches have run.
RESULTS = {"ij,jk->ik": A @ B, "ij,kj->ik": A @ B.T}


def bound_call(function, out):
    dispatcher = function._dispatcher
    return dispatcher.find(*dispatcher.settle(function.source.arguments((A, B), {}), out))


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("has_out", [False, True])
def test_each_call_runs_the_old_launches_or_the_new(frequent_switches, has_out):
    def run():
        return function(A, B, out=np.empty((6, 6)) if has_out else None)

    def keep_calling():
        while not is_over.is_set():
            result = run()
            (subscripts,) = (each for each, expected in RESULTS.items() if (result == expected).all())
            seen.add(subscripts)

    out, function, is_over = np.empty((6, 6)) if has_out else None, fusec.compile("ij,jk->ik"), threading.Event()
    call, seen = bound_call(function, out), set()
    launchers = {subscripts: bound_call(fusec.compile(subscripts), out).launchers for subscripts in RESULTS}
    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        try:
            for turn, subscripts in enumerate(cycle(RESULTS)):
                # On a busy machine, the other threads may be slow to get their turns.
                if turn >= 200 and (seen == RESULTS.keys() or any(each.done() for each in callers)):
                    break
                call.swap(launchers[subscripts])
                # The first of these makes a shortcut if no other thread has, and the second takes it.
                assert (run() == RESULTS[subscripts]).all() and (run() == RESULTS[subscripts]).all()
        finally:
            is_over.set()
    assert [each.exception() for each in callers] == [None] * 3


def test_a_swap_retires_the_shortcuts_and_leaves_plans_alone():
    function = fusec.compile("ij,jk->ik")
    plan, dispatcher = function.plan(A, B), function._dispatcher
    for _ in range(3):
        function(A, B), plan(A, B)
    old = dispatcher.shortcuts[dispatcher.token]
    assert old((A, B)) is not None
    bound_call(function, None).swap(bound_call(fusec.compile("ij,kj->ik"), None).launchers)
    assert old((A, B)) is None and (function(A, B) == A @ B.T).all()
    assert (dispatcher.shortcuts[dispatcher.token]((A, B)) == A @ B.T).all()
    assert (plan(A, B) == A @ B).all()


def test_two_threads_that_missed_a_swap_get_no_live_shortcut(monkeypatch):
    def ask():
        return body.shortcut((A, B), 2, (), None, {})

    def after_another_thread(shortcut):
        monkeypatch.undo()
        results.append(ask()((A, B)))
        disable(shortcut)

    call, results = bound_call(fusec.compile("ij,jk->ik"), None), []
    body = call._present_body()
    call.swap(call.launchers)
    monkeypatch.setattr(shortcuts, "disable", after_another_thread)
    assert ask()((A, B)) is None and results == [None]
