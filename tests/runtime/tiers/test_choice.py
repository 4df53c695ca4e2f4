"""What a call runs: the interpreter, kernels that exist, or kernels that it waits for."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest

import fusec
from fusec.driver import planning, shelves
from fusec.driver.suitability import is_wasteful
from fusec.driver.toolchains.llvm import LlvmToolchain
from fusec.errors import CompilerFault
from fusec.passes.facts import Extent
from fusec.runtime.interpreter import Declined
from fusec.runtime.tiers import choice
from fusec.runtime.tiers import interpreting as interpreted_tier
from tests.kits.runtime_kit import assert_same, whole
from tests.runtime.tiers.kit import families, interpreted, is_interpreted, next_run, spend

X, ROWS = whole(40, 6), "ij->i"
CHAIN, PATH = "ij,jk,kl->il", [(0, 1), (0, 1)]


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(LlvmToolchain, "compile", lambda *_: pytest.fail("it compiled"))


def test_a_call_is_interpreted_until_wait():
    before = fusec.cache_info()
    results = [fusec.einsum(ROWS, X) for _ in range(30)]
    during = fusec.cache_info()
    fusec.wait()
    after = fusec.cache_info()
    results += [fusec.einsum(ROWS, X) for _ in range(30)]
    assert during == before and during.interpreted == before.interpreted + 30 and not during.pending
    assert after.compiled == before.compiled + 1 and after._asdict() == fusec.cache_info()._asdict()
    assert all(np.array_equal(result, X.sum(1)) for result in results)


def test_cache_info_is_still_a_pair():
    compiled, disk_hits = info = fusec.cache_info()
    assert (compiled, disk_hits) == (info.compiled, info.disk_hits) == info
    assert repr(copy.deepcopy(info)) == repr(pickle.loads(pickle.dumps(info))) == repr(info)
    assert f"interpreted={info.interpreted}, pending=0" in repr(info)


def test_the_option_overrides_the_variable(monkeypatch):
    monkeypatch.setenv("FUSEC_JIT", "wait")
    assert is_interpreted(fusec.einsum, ROWS, X, jit="background") and not is_interpreted(fusec.einsum, ROWS, X)
    monkeypatch.delenv("FUSEC_JIT")
    assert is_interpreted(fusec.einsum, "ij->j", X)
    with pytest.raises(ValueError, match="jit must be one of None, 'background', 'wait', not 'later'"):
        fusec.einsum(ROWS, X, jit="later")
    monkeypatch.setenv("FUSEC_JIT", "1")
    with pytest.raises(ValueError, match="FUSEC_JIT must be one of 'background', 'wait', not '1'"):
        fusec.einsum("ij->", X)


class Waited(Exception):
    pass


def raise_waited(*_):
    raise Waited


@pytest.mark.parametrize(
    "options",
    [
        *({"jit": "wait"}, {"backend": "generated"}, {"target": "sse2"}, {"min_slices": 2}, {"progress": True}),
        {"optimize": lambda *_: [(0,)]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_wait(monkeypatch, options):
    monkeypatch.setattr(choice, "own_binding", raise_waited)
    assert is_interpreted(fusec.compile(ROWS, backend="library", precision="tf32", memory_limit="1 GiB"), X)
    with pytest.raises(Waited):
        fusec.compile(ROWS, **options)(X)


def test_a_dump_waits(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_DUMP", str(tmp_path / "dump"))
    assert not is_interpreted(fusec.einsum, ROWS, X) and list(tmp_path.glob("dump/*/kernel0.ll"))


@pytest.mark.parametrize("use", ["plan", "tune", "benchmark", "schedule"])
def test_what_waits_even_for_a_call_that_was_interpreted(brief_benchmarks, monkeypatch, use):
    function = fusec.compile(ROWS)
    assert is_interpreted(function, X)
    monkeypatch.setattr(choice, "has_kernels", lambda *_: False)
    uses = {
        "plan": lambda: function.plan(X)(X),
        "tune": lambda: function.tune(X, population=2, elites=1, generations=1, progress=False)(X),
        "benchmark": lambda: fusec.benchmark(function, X, peers=[], progress=False),
        "schedule": lambda: function.with_options(schedule=function.plan(X))(X[:9]),
    }
    assert not is_interpreted(uses[use]) and not is_interpreted(function, X)


def test_the_deterministic_mode_waits_and_gradients_follow_the_option(monkeypatch):
    torch = pytest.importorskip("torch")
    x = torch.ones(4, 3, requires_grad=True)

    def step(**options):
        return interpreted(lambda: fusec.einsum(ROWS, x, **options).sum().backward())[1]

    assert [step(), step(), step(jit="wait")] == [2, 2, 0]
    monkeypatch.setattr(choice, "has_kernels", lambda *_: False)
    torch._C._set_deterministic_algorithms(True)  # the public function imports PyTorch's compiler
    try:
        assert step() == 0
    finally:
        torch._C._set_deterministic_algorithms(False)


def test_a_call_that_waits_has_the_same_bits_whatever_came_first(monkeypatch, tmp_path):
    x = np.random.default_rng(0).random((300, 4000), np.float32)
    alone = fusec.einsum("ij->j", x[:290], jit="wait")
    next_run()
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path / "other"))
    fusec.einsum("ij->j", x)
    fusec.wait()
    monkeypatch.setattr(planning, "_among_neighbours", lambda *_: pytest.fail("the earlier call shaped the plan"))
    assert not is_interpreted(fusec.einsum, "ij->j", x[:290])
    assert_same(fusec.einsum("ij->j", x[:290], jit="wait"), alone)


def test_a_call_compiles_first_if_it_would_take_long_or_is_declined(monkeypatch):
    interpret = interpreted_tier.interpret

    def slowly(graph, site):
        (routine := interpret(graph, site)).estimated_seconds = 10
        return routine

    def declining(graph, site):
        raise Declined("it lacks an operator")

    for stand_in, subscripts in ((slowly, ROWS), (declining, "ij->j")):
        monkeypatch.setattr(interpreted_tier, "interpret", stand_in)
        result, count = interpreted(fusec.einsum, subscripts, X)
        assert not count and np.array_equal(result, np.einsum(subscripts, X))


def test_a_call_compiles_first_if_the_interpreter_would_not_fit():
    a = whole(12, 12)
    assert is_interpreted(fusec.einsum, "ig,ij,jg->g", a, a, a, memory_limit="1 MiB")
    result, count = interpreted(fusec.einsum, "ig,ij,jg->g", a, a, a, memory_limit=0)
    assert not count and np.array_equal(result, np.einsum("ig,ij,jg->g", a, a, a))


@pytest.mark.parametrize(
    "options",
    [
        *({"optimize": each} for each in ("no such search", [(0, 1)], [(0, 7), (0, 1)], 3.5, {}, ("greedy", -5))),
        {"memory_limit": 0, "backend": "library"},
    ],
    ids=str,
)
def test_both_tiers_refuse_alike(options):
    a, messages = whole(4, 4), []
    for jit in ("background", "wait"):
        with pytest.raises(fusec.FusecError) as refusal:
            fusec.einsum(CHAIN, a, a, a, jit=jit, **options)
        messages.append((refusal.type, str(refusal.value)))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_valid_kernel_serves_a_new_extent_at_once(monkeypatch, is_on_disk):
    a, b = whole(300, 70), whole(70, 90)
    fusec.einsum("ij,jk,ik->i", a, b, a @ b, jit="wait")
    if is_on_disk:
        next_run()
    forbid_compiling(monkeypatch)
    for rows, terms in ((299, 70), (150, 69), (77, 41)):
        operands = a[:rows, :terms], b[:terms], (a @ b)[:rows]
        result, count = interpreted(fusec.einsum, "ij,jk,ik->i", *operands)
        assert not count and np.array_equal(result, np.einsum("ij,jk,ik->i", *operands))
    assert is_interpreted(fusec.einsum, "ij,jk,ik->i", whole(900, 70), b, whole(900, 90))
    assert is_interpreted(fusec.einsum, "ij,jk,ik->i", np.asfortranarray(a), b, a @ b)


@pytest.mark.parametrize("subscripts", ["ij,kj->ik", "ij,ij->", "bij,bjk->bik", "i,ij,ik->jk"])
def test_kernels_for_long_extents_are_right_for_all_shorter_ones(monkeypatch, device, subscripts):
    monkeypatch.setattr(shelves, "is_wasteful", lambda *_: False)
    function, random = fusec.compile(subscripts), np.random.default_rng(0)
    inputs = subscripts.split("->")[0].split(",")

    def call(extents):
        operands = [whole(*map(extents.get, labels), seed=seed) for seed, labels in enumerate(inputs)]
        result, count = interpreted(function, *map(device.put, operands))
        assert_same(device.get(result), np.einsum(subscripts, *operands))
        return count

    longest = {
        "b": 37,
        "i": 1101 if subscripts == "ij,ij->" else 135,
        "j": 1001 if len(inputs[0]) == 2 else 99,
        "k": 91,
    }
    call(longest)
    fusec.wait()
    shorter = [{label: int(extent ** random.random()) + 1 for label, extent in longest.items()} for _ in range(20)]
    assert sum(map(call, shorter)) < len(shorter)


def test_a_kernel_whose_tiles_would_be_mostly_empty_is_left_alone():
    pytest.importorskip("cuda.bindings")
    a = np.empty((4096, 200, 200))
    large = fusec.compile("bij,bjk->bik", target="sm_90").plan(a, a[::-1])._launchers[0].routine
    program, facts = large.artifact.program, large.request.facts
    small = replace(facts, sizes=tuple((size, each if each.bound > 1000 else Extent(4)) for size, each in facts.sizes))
    assert is_wasteful(program, small) and not is_wasteful(program, facts)


def test_a_borrowed_kernel_gives_way_once_its_time_repays_one_of_the_calls_own():
    x = whole(3000, 400)
    fusec.compile(ROWS).plan(x)
    compiled = fusec.cache_info().compiled
    part = x[:500]
    assert not is_interpreted(fusec.einsum, ROWS, part) and families()[0].meters
    spend(0.01)
    assert fusec.cache_info().compiled == compiled
    fusec.wait()
    assert fusec.cache_info().compiled > compiled and not families()[0].meters
    assert_same(fusec.einsum(ROWS, part), part.sum(1))


@pytest.mark.parametrize(("device_id", "cores", "is_hot"), [(0, 8, True), (0, 2, False), (None, 8, False)])
def test_idle_cores_beside_a_gpu_lower_the_price_of_a_compilation(monkeypatch, device_id, cores, is_hot):
    fusec.einsum(ROWS, X)
    (family,), submitted = families(), []
    monkeypatch.setattr(family, "_device_id", device_id)
    monkeypatch.setattr(family, "submit", lambda: submitted.append(family))
    monkeypatch.setattr("fusec.runtime.tiers.families.core_count", lambda: cores)
    monkeypatch.setattr("fusec.runtime.tiers.families.SHORTEST_PROGRAM_SECONDS", 0)
    family.charge(family._price() / 4)
    assert bool(submitted) is is_hot


def test_one_kernel_covers_a_family_whose_extents_change_at_each_call():
    x, compiled = whole(1000, 4500), fusec.cache_info().compiled
    assert all(is_interpreted(fusec.einsum, ROWS, x[:rows]) for rows in range(260, 700, 55))
    spend(0.001)
    assert len(families()) == 1
    fusec.wait()
    for rows in (260, 261, 699, 1000):
        result, count = interpreted(fusec.einsum, ROWS, x[:rows])
        assert not count and np.array_equal(result, x[:rows].sum(1))
    assert fusec.cache_info().compiled == compiled + 1


def test_a_tuning_record_is_followed_once_its_kernels_exist(folder):
    plan = fusec.compile(ROWS).tune(X, population=2, elites=1, generations=1, progress=False)
    next_run()
    for entry in folder.glob("*.fusec"):
        entry.unlink()
    function = fusec.compile(ROWS)
    assert is_interpreted(function, X)
    fusec.wait()
    (call,) = function._dispatcher.calls.values()
    artifact = call._recent_launchers[call][0].artifact
    assert "tuned" in artifact.origin and artifact.sources == [kernel.source for kernel in plan.kernels]


def test_a_fault_is_one_warning_in_the_background_and_an_error_under_wait(monkeypatch):
    def fail(*_):
        raise CompilerFault("the planner is lost")

    monkeypatch.setattr(planning, "_of_best_variant", fail)
    for x in (X, X[:3]):
        fusec.einsum(ROWS, x)
    with pytest.warns(RuntimeWarning, match="(?s)could not compile.*the planner is lost") as caught:
        fusec.wait()
        fusec.wait()
        result, count = interpreted(fusec.einsum, ROWS, X)
    assert len(caught) == count == 1 and np.array_equal(result, X.sum(1))
    with pytest.raises(CompilerFault, match="the planner is lost"):
        fusec.einsum(ROWS, X, jit="wait")


def test_one_tier_against_the_other():
    @fusec.fuse
    def step(x, w, rows):
        scores = np.tanh(x[rows] @ w)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return (weights / weights.sum(1, keepdims=True)) @ w.T, scores.mean()

    random = np.random.default_rng(0)
    x, w, rows = random.normal(size=(500, 33)), random.normal(size=(33, 21)), random.integers(500, size=700)
    calls = [(step, x, w, rows), (fusec.vjp(step, wrt=1), x, w, rows, x[rows], np.float64(2))]
    first = [interpreted(*call) for call in calls]
    fusec.wait()
    for (expected, count), call in zip(first, calls):
        results, later_count = interpreted(*call)
        assert (count, later_count) == (1, 0)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-11, atol=1e-11)
