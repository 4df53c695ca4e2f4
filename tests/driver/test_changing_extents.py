"""What a new extent and a new process are spared: the rewrites, the search, the lowering and the compiler."""

from dataclasses import replace

import numpy as np
import pytest

import fusec
from fusec.codegen.cuda import nvrtc
from fusec.codegen.targets import cuda_target
from fusec.driver import rewriting
from fusec.driver.build import forget_all
from fusec.ir.graph import templates
from fusec.passes.facts import facts_of
from fusec.passes.plan import nearby_extents, planner
from fusec.passes.plan.binding import bind
from fusec.passes.plan.choices import Policy
from fusec.passes.rewrite import rewrite
from fusec.passes.rewrite.paths import PLAIN
from fusec.support.caches import MachineCode
from tests.kits.random_graphs import random_case
from tests.kits.runtime_kit import assert_same, whole
from tests.passes.test_schedules import CHAINS, DTYPES, traced

G = 4096
SWEEPS = {
    "ig,ij,jg->g": lambda ao, dm, w: (ao, dm, ao),
    "g,ig,jg->ij": lambda ao, dm, w: (w, ao, ao),
}


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Forgets all but the disk."""

    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    forget_all()
    yield forget_all
    forget_all()


def graph_and_facts(name, **extents):
    graph = rewrite(traced(*CHAINS[name][:3], extents, seed=0)[0])
    return graph, facts_of(graph, cuda_target("sm_90"))


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called"))


@pytest.mark.parametrize(
    ("subscripts", "target", "order"),
    [*zip(SWEEPS, ["sm_90"] * 2, ["shuffled", "rising"]), *[(each, "avx2", "shuffled") for each in SWEEPS]],
)
def test_a_sweep_has_at_most_eight_kernels(restart, subscripts, target, order):
    extents = np.random.default_rng(0).choice(range(233, 830), 285, replace=False)
    function, ao, w = fusec.compile(subscripts, target=target), np.empty((829, G)), np.empty(G)
    plans = [
        function.plan(*SWEEPS[subscripts](ao[:n], np.empty((n, n)), w))
        for n in (sorted(extents) if order == "rising" else extents)
    ]
    assert 1 <= len({kernel.source for plan in plans for kernel in plan.kernels}) <= 8


@pytest.mark.parametrize("subscripts", SWEEPS)
def test_shared_kernels_are_right_for_each_extent(restart, device, subscripts):
    ao, dm, w = whole(700, 600), whole(700, 700), whole(600)
    function, placed = fusec.compile(subscripts, backend="generated"), list(map(device.put, (ao, dm, w)))
    for n in (400, 520, 399, 700, 233, 258, 641, 256):
        got = function(*SWEEPS[subscripts](placed[0][:n], placed[1][:n, :n], placed[2]))
        assert_same(device.get(got), np.einsum(subscripts, *SWEEPS[subscripts](ao[:n], dm[:n, :n], w), optimize=True))


@pytest.mark.parametrize("first", [700, 701, 512])
def test_a_short_extent_after_a_long_one_still_fills_the_card(restart, first):
    function, (a, b), w = fusec.compile("g,ig,jg->ij", target="sm_90"), np.empty((2, 829, G)), np.empty(G)
    for n in (first, 260, 320, 384, 448):
        launches = function.plan(w, a[:n], b[:n])._launchers[0].routine
        assert launches.binding.launches[0].blocks >= 0.8 * launches.request.target.processors


@pytest.mark.parametrize("n", [710, 746])
def test_a_reused_kernel_gets_more_shares_where_its_old_fill_gives_only_one(n):
    target = cuda_target("sm_90")
    (_, first), (_, second), (graph, own) = (graph_and_facts("potential", i=m, j=m, g=G) for m in (300, 385, n))
    wide = nearby_extents.widened(second, [first])
    ((name, chosen),) = planner.make_program(wide, target, Policy()).choices
    tiles = tuple((index, size) for (index, _), size in zip(chosen.tiles, (16, 64, 128)))
    small = replace(chosen, tiles=tiles, threads=128, stages=3, blocks_per_processor=1)
    program = planner.make_program(wide, target, Policy(steps=((name, small),)))
    old, new = (bind(each, graph).launches[0].blocks for each in (program, nearby_extents.refitted(program, own)[1]))
    assert old < 0.6 * target.processors < target.processors < new


def test_a_sweep_keeps_its_old_kernels_if_a_new_one_spills(restart, monkeypatch):
    function, (a, b), w = fusec.compile("g,ig,jg->ij", target="sm_90"), np.empty((2, 829, G)), np.empty(G)
    old, spilled = function.plan(w, a[:511], b[:511]), []

    def spill(source, architecture):
        spilled.append(source)
        return MachineCode(b"", spill_bytes=16)

    monkeypatch.setattr(nvrtc, "compile", spill)
    assert function.plan(w, a[:271], b[:271]).kernels == old.kernels
    assert sum("mma.sync" in source for source in spilled) == 1


def test_facts_admit_only_what_their_kernels_can_take():
    def facts(i, j=40, g=4096):
        return graph_and_facts("density", i=i, j=j, g=g)[1]

    assert facts(501).admits(facts(300)) and facts(500).admits(facts(300))
    assert not facts(500).admits(facts(301))
    assert not facts(300).admits(facts(500))
    assert not facts(500).admits(facts(500, g=4095))
    assert not facts(500, j=32).admits(facts(500, j=16))


@pytest.mark.parametrize("options", [{}, {"backend": "library"}, {"target": "sm_90"}])
@pytest.mark.parametrize("name", ["potential", "symmetric", "periodic"])
def test_a_new_process_neither_plans_nor_compiles(restart, monkeypatch, name, options):
    chain, arrays = CHAINS[name][0], traced(*CHAINS[name], seed=0)[1]

    def plan():
        return fusec.fuse(lambda *operands: chain(fusec.einsum, *operands), **options).plan(*arrays)

    first, compiled = plan(), fusec.cache_info().compiled
    restart()
    forbid(monkeypatch, planner, "fastest_program")
    second = plan()
    assert (second.explain(), second.kernels, fusec.cache_info().compiled) == (first.explain(), first.kernels, compiled)
    if "target" not in options:
        assert_same(second(*arrays), chain(np.einsum, *arrays))


def test_a_new_extent_is_not_rewritten(monkeypatch):
    function, ao, dm = fusec.compile("ig,ij,jg->g"), whole(60, 100), whole(60, 60)
    for n in (40, 41, 42, 43):
        assert_same(function(ao[:n], dm[:n, :n], ao[:n]), np.einsum("ig,ij,jg->g", ao[:n], dm[:n, :n], ao[:n]))
        if n == 41:
            forbid(monkeypatch, rewriting, "rewrite")


def test_a_template_gives_what_the_rewrites_would(monkeypatch):
    rewriting.TEMPLATES.structures.clear()
    monkeypatch.setattr(templates, "_CREDIT_FOR_A_MISS", 1)
    for seed in range(60):
        graph, random = random_case(seed, DTYPES[seed % 3], raw=seed % 7 == 0)[0], np.random.default_rng(seed)
        for attempt in range(4):
            # Other strides make other axes adjacent.
            views = {
                name: view._replace(strides=tuple(int(n * random.choice([1, 1, 1, 2])) for n in view.strides))
                for name, view in graph.views.items()
            }
            other = replace(graph, views=views) if attempt > 1 else graph
            assert rewriting.rewritten(other, None, PLAIN, "cuda").graph == rewrite(other)
    assert sum(bool(each.templates) for each in rewriting.TEMPLATES.structures.values()) > 20


@pytest.mark.parametrize("name", ["density", "exchange", "tensordot", "periodic", "network"])
def test_templates_follow_the_extents(monkeypatch, name):
    monkeypatch.setattr(templates, "_CREDIT_FOR_A_MISS", 1)
    chain, dtype, operands, extents = CHAINS[name]
    random = np.random.default_rng(0)
    for least, most in [(0, 5), (3, 12)] * 8:
        graph, _ = traced(
            chain, dtype, operands, {label: int(random.integers(least, most)) for label in extents}, seed=0
        )
        paths = {}
        assert rewriting.rewritten(graph, None, PLAIN, "cuda") == (
            rewrite(graph, observe_path=paths.__setitem__),
            paths,
        )
