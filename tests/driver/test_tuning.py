"""The tuner, its records, and schedules that are carried to other extents."""

import json
import re

import numpy as np
import pytest

import fusec
from fusec.benchmarking import workloads
from fusec.codegen.targets import cuda_target
from fusec.driver import records
from fusec.driver.build import forget_all
from fusec.driver.toolchains.llvm import LlvmToolchain
from fusec.errors import CompilerFault
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.tuning_candidates import Breeder
from fusec.passes.plan.variants import all_variants
from fusec.runtime.dispatch.calls import Call
from fusec.runtime.execute.launchers import Launcher
from fusec.runtime.execute.trials import Trials
from tests.kits.runtime_kit import assert_same, run_python, whole

TENSORDOT = """def tensordot(float(N,C1,C2,H,W) I0, float(N,C2,C3,H,W) I1) -> (O) {
    O(n, c1, c3, h, w) +=! I0(n, c1, r_c2, h, w) * I1(n, r_c2, c3, h, w)
}"""
BRIEFLY = {"population": 3, "generations": 2, "seconds": 600, "progress": False}
PRODUCT = "ik,kj->ij"
A, B = whole(150, 100), whole(100, 120)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path / "cache"))
    forget_all()
    yield tmp_path / "cache"
    records.forget_records()


@pytest.fixture
def later_is_faster(monkeypatch):
    """Makes the last candidate win, whatever the clock says. Gives the candidates in order."""
    seen = []

    def microseconds(self, candidate, best_us=None):
        seen.extend([candidate] * (candidate not in seen))
        return 1000 * 0.9 ** seen.index(candidate)

    monkeypatch.setattr(Trials, "microseconds", microseconds)
    return seen


def sources(plan):
    return [kernel.source for kernel in plan.kernels]


def choices(plan):
    return plan._given.programs[0].plan_choices


def schedules(plan):
    return [step.schedule for step in plan._launchers[0].artifact.program.kernels]


def instructions(plan):
    """The choices of a GPU kernel that do not depend on extents."""
    return [getattr(schedules(plan)[0], name, None) for name in ("threads", "atom", "stages")]


def test_a_tuned_schedule_serves_other_extents(device):
    def operands(*shapes):
        return [whole(*shape, dtype="float32") for shape in shapes]

    tensordot, examples = fusec.compile(TENSORDOT), operands((16, 8, 16, 17, 25), (16, 16, 2, 17, 25))
    plan = tensordot.tune(*map(device.put, examples), **BRIEFLY)
    assert_same(device.get(plan(*map(device.put, examples))), workloads.tensordot(np.einsum, *examples))
    assert plan.tuning.valid + plan.tuning.failed == 7 and plan.tuning.valid > 1
    assert plan.tuning.microseconds <= plan.tuning.untuned_microseconds
    for shapes in [(4, 9, 7, 16, 14), (4, 7, 3, 16, 14)], [(8, 5, 11, 10, 10), (8, 11, 16, 10, 10)]:
        arrays = list(map(device.put, hosts := operands(*shapes)))
        other = tensordot.with_options(schedule=plan).plan(*arrays)
        assert_same(device.get(other(*arrays)), workloads.tensordot(np.einsum, *hosts))
        assert "the schedule is the given plan's" in other.explain() and "does not suit" not in other.explain()
        assert instructions(other) == instructions(plan)


def test_later_calls_and_processes_use_the_record_on_nearby_extents(later_is_faster):
    product = fusec.compile(PRODUCT)
    untuned = product.plan(A, B)
    for _ in range(3):
        product(A, B)
    tuned = product.tune(A, B, **BRIEFLY)
    assert tuned._given.programs[0].plan_choices == later_is_faster[-1].artifact.plan_choices != choices(untuned)
    assert schedules(product.plan(A, B)) == schedules(tuned)
    assert_same(product(A, B), A @ B)
    script = """if True:
        import numpy as np, fusec
        for n in (150, 190, 1500):
            print(fusec.compile("ik,kj->ij").plan(np.ones((n, 100)), np.ones((100, 120))).explain().replace("\\n", " "))
    """
    same, near, far = run_python("-c", script).splitlines()
    assert re.search("tiles .*", tuned.explain())[0] in same and "was tuned" in near and "was tuned" not in far


def test_tuning_swaps_the_launches_of_its_own_chain_only(later_is_faster, monkeypatch):
    functions = fusec.compile(PRODUCT), fusec.compile(PRODUCT), fusec.compile("ik,kj->j")
    for function in functions * 3:
        function(A, B)
    untuned, tuned = functions[0].plan(A, B), functions[0].tune(A, B, population=1, generations=1, progress=False)
    swap, swapped = Call.swap, []

    def noted_swap(call, launchers):
        swapped.append(launchers[0].artifact.sources)
        swap(call, launchers)

    monkeypatch.setattr(Call, "swap", noted_swap)
    for function in (*functions, untuned) * 3:
        function(A, B)
    assert swapped == [sources(tuned)] * 2


def test_a_record_of_format_1_is_followed(folder):
    subject = {
        "target": "sm_90",
        "backend": "auto",
        "precision": "full",
        "arrays": ["x0: float64, axes [1, 0]", "x1: float64, axes [1, 0]", "t0: float64, axes [1, 0]"],
        "steps": ["t0[i0,i2]: float64 = add(i1; (x0[i0,i1] * x1[i1,i2]))"],
    }
    schedule = {"tiles": {"i0": 16, "i1": 48, "i2": 8}, "threads": 64, "atom": "fma", "stages": 4, "fill": 0}
    schedule |= {"swept": None, "relayed": True, "chained": False}
    record = {"format": 1, "subject": subject, "bounds": {"n0": 160, "n1": 104, "n2": 120}, "microseconds": 5.0}
    path = folder / "tuning" / "44fcfb7e4c89c794f337b8be6dc97fe9" / "any.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(record | {"paths": {}, "stored": {"t0": schedule}}))
    pytest.importorskip("cuda.bindings")
    text = fusec.compile(PRODUCT, target="sm_90").plan(A, B).explain()
    assert "tiles i=16 j=48 k=8, 64 threads, atom fma, 4 stages, stored through shared memory" in text


def test_a_cpu_record_without_vectors_keeps_its_tiles(folder):
    fusec.compile(PRODUCT, backend="generated").tune(A, B, **BRIEFLY)
    (path,) = folder.glob("tuning/*/*.json")
    record = json.loads(path.read_text())
    schedule = {"tiles": {"i0": 16, "i1": 48, "i2": 8}, "threads": 1, "atom": "", "stages": 1, "fill": 0}
    schedule |= {"swept": None, "relayed": False, "chained": False}
    path.write_text(json.dumps(record | {"format": 1, "stored": {"t0": schedule}}))
    records.forget_records()
    product = fusec.compile(PRODUCT, backend="generated")
    assert "tiles i=16 j=48 k=8, vectors along" in product.plan(A, B).explain()
    assert_same(product(A, B), A @ B)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace('"format": 2', '"format": 3'),
        lambda text: text.replace('"blocks_per_processor":', '"blocks_per_processor": "1; int x", "was":'),
        lambda text: text.replace('"paths": {}', '"paths": {"0 1,1 2,2->0": [[7, 8]]}'),
    ],
)
def test_a_record_that_cannot_be_read_is_named_and_kept(folder, damage):
    fusec.compile(PRODUCT).tune(A, B, seconds=0, progress=False)
    (path,) = folder.glob("tuning/*/*.json")
    path.write_text(damaged := damage(path.read_text()))
    forget_all()
    with pytest.warns(RuntimeWarning, match="is not used"):
        assert "tuned" not in fusec.compile(PRODUCT).plan(A, B).explain()
    assert path.read_text() == damaged


def test_a_folder_that_cannot_be_written_loses_nothing_in_this_process(folder, later_is_faster, monkeypatch):
    monkeypatch.setattr(records, "_unwritten", {})
    folder.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="only for this process"):
        tuned = fusec.compile(PRODUCT).tune(A, B, **BRIEFLY)
    assert sources(fusec.compile(PRODUCT).plan(A, B)) == sources(tuned)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int32", "bool"])
def test_a_candidate_that_writes_nothing_never_wins(device, dtype, monkeypatch):
    make, made = Launcher.__init__, []

    def lazy(self, *arguments):
        make(self, *arguments)
        made.append(self)
        if len(made) == 3:
            self.run = lambda *_: None

    monkeypatch.setattr(Launcher, "__init__", lazy)
    a, b = A.astype(dtype), B.astype(dtype)
    with pytest.warns(RuntimeWarning, match="gave another result"):
        plan = fusec.compile(PRODUCT).tune(device.put(a), device.put(b), **BRIEFLY)
    assert plan.tuning.failed >= 1 and choices(plan) != made[2].artifact.plan_choices
    assert_same(device.get(plan(device.put(a), device.put(b))), a @ b)


def test_infinities_and_nans_fail_no_candidate():
    a = A.copy()
    a[0, 0], a[1, 1] = np.inf, np.nan
    assert fusec.compile(PRODUCT).tune(a, B, **BRIEFLY).tuning.failed == 0


def test_a_candidate_that_does_not_compile_is_skipped(monkeypatch):
    def refuse(self, source):
        raise CompilerFault("no")

    product = fusec.compile(PRODUCT, backend="generated")
    untuned = product.plan(A, B)
    monkeypatch.setattr(LlvmToolchain, "compile", refuse)
    with pytest.warns(RuntimeWarning, match="skipped a plan"):
        plan = product.tune(A, B, **BRIEFLY)
    assert (plan.tuning.valid, plan.tuning.failed, sources(plan)) == (1, 6, sources(untuned))


def test_an_interrupt_keeps_the_best_so_far(later_is_faster, monkeypatch, folder):
    def check(self, candidate):
        if len(later_is_faster) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trials, "check", check)
    plan = fusec.compile(PRODUCT).tune(A, B, seconds=600, population=4, progress=False)
    assert (plan.tuning.valid, sources(plan)) == (3, later_is_faster[2].artifact.sources)
    assert len(list(folder.glob("tuning/*/*.json"))) == 1


def test_tuning_changes_neither_operands_nor_out(device):
    a, b, out = device.put(A.copy()), device.put(B), device.put(np.ones((150, 120)))
    plan = fusec.compile(PRODUCT).tune(a, b, alpha=2.0, beta=3.0, out=out, **BRIEFLY)
    assert (device.get(out) == 1).all() and (device.get(a) == A).all()
    assert_same(device.get(plan(a, b, alpha=2.0, beta=3.0, out=out)), 2 * A @ B + 3)


def test_torch_tensors_can_be_tuned(device):
    torch = pytest.importorskip("torch")
    a, b = (torch.as_tensor(each, device=device.name) for each in (A, B))
    plan = fusec.compile(PRODUCT).tune(a, b, **BRIEFLY)
    assert plan.tuning.valid > 1 and torch.equal(plan(a, b), a @ b)


def test_the_progress_bar_can_be_turned_off(capsys):
    for progress in (True, False):
        fusec.compile(PRODUCT).tune(A, B, population=1, generations=1, progress=progress)
        assert ("100%" in capsys.readouterr().err) == progress


@pytest.mark.parametrize("setting", [{"seconds": -1}, {"population": 0}, {"elites": 1.5}, {"threads": "2"}])
def test_bad_settings_are_named(setting):
    with pytest.raises(fusec.FusecError, match=f"{next(iter(setting))} must be"):
        fusec.compile(PRODUCT).tune(A, B, **setting)


def test_a_schedule_must_be_a_plan_for_the_same_arrays():
    plan = fusec.compile(PRODUCT).plan(A, B)
    with pytest.raises(TypeError, match="schedule must be a Plan, not str"):
        fusec.einsum(PRODUCT, A, B, schedule="fast")
    with pytest.raises(
        ValueError, match=r"schedule= is a plan for float64 of rank 2, .* but this call has float64 of rank 1"
    ):
        fusec.einsum("k,kj->j", A[0], B, schedule=plan)
    row = fusec.compile(PRODUCT, schedule=plan).plan(A[:1], B)
    assert "the given schedule is not used" in row.explain()
    assert_same(row(A[:1], B), A[:1] @ B)


def test_children_differ_in_schedule_grouping_route_and_path():
    pytest.importorskip("cuda.bindings")
    examples = np.empty((512, 256)), np.empty((256, 384)), np.empty((384, 448))
    launches = fusec.compile("ij,jk,kl->il", target="sm_90").plan(*examples)._launchers[0].routine
    request, target = launches.request, cuda_target("sm_90")
    variants = all_variants(request.graph, request.free_paths, request.facts, target)
    breeder = Breeder(request.facts_of, variants, target, Policy("auto"))
    children = [breeder.child([launches.artifact.plan_choices]) for _ in range(80)]
    assert len(set(children)) == 80
    assert {len(child.steps) for child in children} == {1, 2} and len({child.variant for child in children}) > 1
    assert {"cuBLAS", "cuTENSOR"} & {choice for child in children for _, choice in child.steps}


def test_a_function_without_arrays_has_nothing_to_tune():
    with pytest.raises(fusec.FusecError, match="nothing to tune"):
        fusec.fuse(lambda x: None).tune(np.ones(3))
