import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fusec
from fusec.runtime import cpu
from tests.runtime_kit import assert_same, run_python, whole

LARGE = """
import os, threading, numpy, fusec
x = numpy.ones((2000, 2000))
def threads_after_a_call(x):
    assert (fusec.einsum("ij,ij->ij", x, x + 1) == 2).all()
    return threading.active_count()
"""


def test_calls_from_several_threads_share_the_pool():
    def work(seed):
        a, b = whole(300, 200, seed=seed), whole(200, 300, seed=seed)
        assert_same(fusec.einsum("ij,jk->ik", a, b), a @ b)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(16)))


def test_shared_work_has_ended_on_all_threads_even_when_the_caller_is_interrupted():
    caller, started, ended = threading.current_thread(), threading.Barrier(3), []

    def work():
        started.wait(60)
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        ended.append(sum(range(1_000_000)))

    with pytest.raises(KeyboardInterrupt):
        cpu._pool.share(work, helpers=2)
    assert len(ended) == 2


@pytest.mark.skipif(not hasattr(os, "fork") or cpu.core_count() < 2, reason="needs fork and two cores")
def test_only_large_calls_start_threads_and_a_forked_child_starts_its_own():
    script = """
print(threads_after_a_call(x[:2, :2]), threads_after_a_call(x), flush=True)
if not os.fork():
    print(threads_after_a_call(x), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python("-c", LARGE + script, OMP_NUM_THREADS="2").split() == ["1", "2", "2"]


@pytest.mark.parametrize(("variable", "cores"), [("", 3), ("2", 2), ("2,1", 2), ("64", 3), ("0", 3), ("many", 3)])
def test_affinity_and_omp_num_threads_bound_the_cores(monkeypatch, variable, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert cpu.core_count.__wrapped__() == cores


def test_a_thread_with_a_small_stack():
    a, results = whole(500, 500), []
    fusec.einsum("ij,jk", a, a)  # compiling takes more stack than running
    usual = threading.stack_size(128 << 10)
    try:
        thread = threading.Thread(target=lambda: results.append(fusec.einsum("ij,jk", a, a)))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert_same(results[0], a @ a)
