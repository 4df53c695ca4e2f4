"""Whole explanations of compiled plans."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import fusec
from fusec.support.wording import in_seconds

CANONICAL = re.compile(r"\b[xytcsn]\d+\b|\b[ijk]\d+\b")


def summary_of(plan):
    """Also checks that the summary fits a screen, and that no name of the compiler's is left anywhere."""
    text = plan.explain()
    lines = text.partition("\n\n")[0].splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 120
    assert not CANONICAL.search(text), text
    return "\n".join(lines)


def shares(summary):
    return [int(each) for each in re.findall(r"^ *(\d+)% ", summary, re.MULTILINE)]


def test_the_summary_leads_with_the_costliest_line():
    def update(amplitudes, eris):
        small = np.einsum("ia,ab->ib", amplitudes, eris.fock)
        large = np.einsum("ib,bc->ic", small, eris.vvvv)
        return large

    eris = SimpleNamespace(fock=np.ones((8, 300)), vvvv=np.ones((300, 900)))
    plan = fusec.fuse(update, backend="library").plan(np.ones((200, 8)), eris)
    lines = summary_of(plan).splitlines()
    assert re.match(r"update: \d kernels? and \d library calls? for ", lines[0])
    assert re.fullmatch(rf"estimated time: [\d.]+ .s, for {plan.flops:,} flops", lines[1])
    assert lines[2] == "memory: 2.1 MiB of inputs, 1.4 MiB of results, 468.8 KiB of workspace"
    assert lines[4].endswith("large[i,c] = sum(b; small[i,b] * eris.vvvv[b,c])")
    line = update.__code__.co_firstlineno + 2
    assert lines[5].strip() == f'test_plans.py:{line}: large = np.einsum("ib,bc->ic", small, eris.vvvv)'
    assert lines[6].endswith("i=200 c=900 b=300")
    assert (
        "small (468.8 KiB) is stored: " in plan.explain() and "amplitudes: float64 of shape (200, 8)" in plan.explain()
    )


def test_functions_that_share_kernels_keep_their_own_words():
    def one(a, b):
        product = np.einsum("pq,qr->pr", a, b)
        return product

    def other(a, b):
        overlap = np.einsum("uv,vw->uw", a, b)
        return overlap

    a, b = np.ones((5, 6)), np.ones((6, 7))
    first = fusec.fuse(one).plan(a, b)
    compiled = fusec.cache_info().compiled
    second = fusec.fuse(other).plan(a, b)
    assert fusec.cache_info().compiled == compiled and first.kernels == second.kernels
    assert "product[p,r] += Contract(" in first.explain() and "overlap[u,w] += Contract(" in second.explain()
    assert "overlap" not in second.kernels[0].source
    assert "result[m,n] = sum(o; " in summary_of(fusec.compile("mo,on->mn").plan(a, b))


def test_a_kernel_tells_two_linked_indices_apart():
    def function(a):
        gram = np.einsum("pq,rq->pr", a, a[::-1].copy())
        return gram

    text = fusec.fuse(function, backend="generated").plan(np.ones((9, 6))).explain()
    assert re.search(r"tile\d\[p,q\] = Map\(\w+\[p,q\]\)", text) and re.search(
        r"tile\d\[r,q\] = Map\(\w+\[-1\*r\+8,q\]", text
    )


def test_a_large_network_fits_a_screen():
    tensors = [np.ones((2, 2)) for _ in range(60)]
    subscripts = ",".join(chr(0x100 + n) + chr(0x101 + n) for n in range(60))
    plan = fusec.compile(subscripts).plan(*tensors)
    summary = summary_of(plan)
    assert summary.endswith("54 other steps") and sum(shares(summary)) == pytest.approx(100, abs=3)
    assert plan.explain().count("through tables of offsets") == 58


def test_all_slices_count_towards_a_steps_time():
    a, b = np.ones((50, 40)), np.ones((40, 1000))
    plan = fusec.compile("pq,qr->pr", min_slices=10, backend="generated").plan(a, b)
    summary = summary_of(plan)
    assert "in 10 slices" in summary and "10 runs" in summary and "result[p,r] = sum(q; " in summary
    each = float(re.search(r"estimated at ([\d.]+) µs", plan.explain())[1])
    assert float(re.search(r"time: ([\d.]+) µs", summary)[1]) == pytest.approx(10 * each, rel=0.02)


def test_a_copy_into_out_is_a_step_too():
    plan = fusec.fuse(lambda a: a * a[::-1]).plan(a := np.ones(5), out=a)
    assert "out[i] = result[i]" in summary_of(plan) and "to copy the results into place" in plan.explain()


def test_a_split_sum_on_a_gpu_is_one_step():
    pytest.importorskip("cuda.bindings")
    plan = fusec.compile("pq,qr->pr", target="sm_90").plan(np.empty((8, 100_000)), np.empty((100_000, 8)))
    assert len(plan.kernels) == 2 and shares(summary_of(plan)) == [100]
    assert "partial(result)[split0,p,r]" in plan.explain()


def test_a_plan_with_nothing_to_do_has_a_summary():
    assert "0 kernels" in summary_of(fusec.compile("pq,qr->pr").plan(np.ones((0, 3)), np.ones((3, 4))))


def test_source_text_is_only_ever_text():
    def function(a):
        return a * len("<script>\x1b[2J") + len("a line that goes on and on, far past what a summary has room to show")

    plan = fusec.fuse(function).plan(np.ones(4))
    assert "<script" not in plan._repr_html_() and "&lt;script&gt;" in plan._repr_html_()
    assert "..." in summary_of(plan)


def test_times_have_three_digits_and_a_unit():
    assert [*map(in_seconds, (2.5e-7, 9.996e-4, 0.01234, 1234, 7200))] == [
        "0.25 µs",
        "1000 µs",
        "12.3 ms",
        "1234 s",
        "2 h",
    ]
