"""Products: which library calls they take, and what those calls must not skip or round."""

import itertools
import threading

import numpy as np
import opt_einsum
import pytest

from fusec.driver.memory import MemoryLimit
from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.einsum.source import EinsumSource
from fusec.ir.dtypes import DType
from fusec.ir.graph.evaluate import evaluate
from fusec.runtime.interpreter import paths
from tests.kits.interpreted import described
from tests.kits.random_graphs import with_views
from tests.kits.runtime_kit import assert_same, whole

EXTENTS = dict(zip("abcdijkl", (12, 13, 14, 15, 16, 17, 18, 19)))


def operands_for(subscripts, dtype=np.float64, extents=EXTENTS):
    terms = subscripts.split("->")[0].split(",")
    return [whole(*map(extents.get, term), dtype=dtype, seed=seed) for seed, term in enumerate(terms)]


def einsum_graph(subscripts, operands, out=None, **factors):
    """The graph of a call, and its arguments."""
    source = EinsumSource(subscripts)
    given = source.arguments(tuple(operands), factors)
    traced = source.trace([*map(described, given)], None if out is None else [described(out)])
    arguments = [[*given, out][at] for at in traced.feeds]
    return with_views(traced.graph, arguments, None if out is None else [out]), arguments


def check(run, subscripts, operands, out=None, options=(), **factors):
    graph, arguments = einsum_graph(subscripts, operands, out, **factors)
    (want,) = evaluate(graph, arguments)
    (got,) = run(graph, arguments, None if out is None else [out], **dict(options))
    if want.dtype.kind == "c":  # an infinity may stand for a NaN
        got, want = (np.where(np.isfinite(each), each, np.nan) for each in (got, want))
    np.testing.assert_array_equal(got, want, run.routine.explain(), strict=True)
    return [step for step in run.steps if step != "copy" or not factors.get("beta")]


@pytest.fixture
def run(run):
    if run.name == "pytorch-alone":
        pytest.skip("it has no matrices")
    return run


@pytest.mark.parametrize("dtype", [DType.FLOAT64, DType.COMPLEX64, DType.FLOAT16, DType.BFLOAT16], ids=str)
@pytest.mark.parametrize(
    "subscripts", ["ik,kj->ij", "ki,jk->ji", "bik,bkj->bij", "iak,kj->jia", "ikl,kl->i", "ik,ik->"]
)
def test_what_lies_as_matrices_is_not_copied(run, subscripts, dtype):
    extents = {label: 3 * extent for label, extent in EXTENTS.items()}
    steps = check(
        run,
        subscripts,
        [each.astype(dtype.numpy) for each in operands_for(subscripts, "c16" if dtype.kind == "c" else "f8", extents)],
    )
    assert "copy" not in steps and (len(steps) == 1 or (dtype.is_half and not run.backend.scales))


@pytest.mark.parametrize("dtype", ["f4", "c16", "i4"])
def test_every_order_of_the_axes(run, dtype):
    rng = np.random.default_rng(0)
    terms = [("bik", "bkj", "bij"), ("iakl", "klj", "iaj"), ("abik", "abk", "abi"), ("akl", "akl", "a")]
    for term in terms * (3 if dtype == "f4" else 1):
        subscripts = "{},{}->{}".format(*("".join(rng.permutation([*labels])) for labels in term))
        check(run, subscripts, operands_for(subscripts, dtype))


@pytest.mark.parametrize("rank", [5, 8, 11])
def test_a_permutation_of_many_axes(run, rank):
    letters = "abcdefghijk"[:rank]
    assert check(run, f"{letters}->{letters[::-1]}", [whole(*(2,) * rank)]) == ["copy"]


def test_views_that_blas_cannot_take(run):
    a, b = whole(40, 70), whole(70, 90)
    windows = np.lib.stride_tricks.sliding_window_view(whole(109), 70)
    for left in (a[::-1], a[:, ::-1], np.broadcast_to(a[0], a.shape), np.broadcast_to(a[:, :1], a.shape), windows):
        check(run, "ik,kj->ij", [left, b[:, ::2]])
    check(run, "ik,kj->ij", [a, b], np.zeros((80, 270))[::-2, ::3])


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ik,k->i", "kib,jkb->bji"])
def test_zeros_do_not_hide_nan(run, subscripts, dtype):
    a, b = operands_for(subscripts, dtype, {label: 3 * extent for label, extent in EXTENTS.items()})
    a.flat[5], a.flat[-1], b[...] = np.nan, np.inf, 0
    want = np.einsum(subscripts, np.zeros_like(a), b)
    check(run, subscripts, [a, b], np.full_like(want, np.nan))
    check(run, subscripts, [a, b + 1], np.ones_like(want), alpha=0, beta=2)
    check(run, subscripts, [a, b + 1], np.ones_like(want), alpha=0)


@pytest.mark.parametrize(
    ("dtype", "alpha", "beta"), [("f8", 0.5, 2), ("f4", 1, 1), ("c16", 2, -1), ("c8", 2j, 0), ("f2", 2, 3)]
)
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "bik,bkj->bij", "kiab,jkb->ajbi"])
def test_alpha_and_beta_on_strided_views(run, subscripts, dtype, alpha, beta):
    a, b = operands_for(subscripts, dtype, {label: extent + 1 for label, extent in EXTENTS.items()})
    a, b = (each[(slice(1, None),) * each.ndim] for each in (a, b))
    shape = np.einsum(subscripts, a, b).shape
    out = whole(*(extent + 1 for extent in shape), dtype=dtype)[(slice(1, None),) * len(shape)]
    steps = check(run, subscripts, [a, b], out, alpha=alpha, beta=beta)
    if run.backend.scales and dtype != "f2" and (len(shape) < 4 or run.backend._cutensor):
        assert len(steps) == 1


def test_a_large_batch_of_interleaved_matrices_goes_to_cublas(run):
    if not run.backend.scales:
        pytest.skip("only a GPU has cuTENSOR")
    operands = operands_for("bda,acd->bca", extents={"a": 16_000, "b": 24, "c": 16, "d": 16})
    steps = check(run, "bda,acd->bca", operands, np.empty((24, 16, 16_000)))
    assert "matmul" in steps and "contract" not in steps


def test_old_values_that_are_elsewhere(run):
    """A call whose `out` overlaps an operand writes to a fresh array."""
    operands, old = operands_for("ik,kj->ij"), whole(16, 17)
    graph, arguments = einsum_graph("ik,kj->ij", operands, old, beta=2)
    assert_same(run(graph, arguments)[0], operands[0] @ operands[1] + 2 * old)


def test_float32_factors_are_not_rounded(run):
    a, b = np.full((64, 64), 1 + 2**-20, "f4"), np.eye(64, dtype="f4")
    torch = pytest.importorskip("torch") if run.name.startswith("pytorch") else None
    before = torch and torch.get_float32_matmul_precision()
    try:
        if torch:
            torch.set_float32_matmul_precision("medium")
        check(run, "ik,kj->ij", [a, b])
    finally:
        if torch:
            torch.set_float32_matmul_precision(before)


def test_halves_are_summed_in_float32(run):
    ones = np.ones((8, 4100), "f2")
    assert (run(*einsum_graph("ik,jk->ij", [ones, ones]))[0] == 4100).all()


def test_a_weight_stays_within_its_sum(run):
    check(run, "ik,i->i", [np.full((3, 4), 1e308), np.zeros(3)])


@pytest.mark.parametrize("depth", [12, 3000])
def test_a_broadcast_factor_stays_within_its_sum(run, depth):
    operands = [np.broadcast_to(2.0**-40, (4, depth)), np.full((4, depth), 2.0**1023)]
    (got,) = run(*einsum_graph("ik,ik->i", operands))
    assert (got == depth * 2.0**983).all()


def test_threads_share_a_routine(run):
    operands = operands_for("ik,kj,jl->li")
    routine = run.bind(graph := einsum_graph("ik,kj,jl->li", operands)[0])
    run.bind, results = lambda graph: routine, {}

    def work(scale):
        results[scale] = [run(graph, [operands[0] * scale, *operands[1:]])[0] for _ in range(5)]

    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for scale in range(4):
        assert_same(np.array(results[scale]), np.array([np.einsum("ik,kj,jl->li", *operands) * scale] * 5))


def test_a_limit_keeps_all_memory_in_the_workspace(run):
    """Without one, a call with an alpha of 0 allocates for a product of its own."""
    options = {"memory_limit": MemoryLimit(1 << 30)}
    assert len(check(run, "ik,kj->ij", operands_for("ik,kj->ij"), options=options, alpha=0.5)) == 2


CHAIN = "ab,bc,cd,di->ai"


@pytest.mark.parametrize(
    "optimize",
    [
        True,
        "branch-2",
        ("optimal", 10**6),
        [(2, 3), (0, 1), (0, 1)],
        ["einsum_path", (0, 1, 2), (0, 1)],
        opt_einsum.paths.greedy,
    ],
)
def test_paths_that_are_asked_for(run, optimize):
    check(run, CHAIN, operands_for(CHAIN, extents=dict.fromkeys("abcdi", 5)), options={"optimize": optimize})


def test_a_given_path_is_taken(run):
    graph, _ = einsum_graph(CHAIN, operands_for(CHAIN))
    assert run.bind(graph, optimize=[(0, 3), (0, 1), (0, 1)]).flops > 5 * run.bind(graph).flops
    for optimize, error in (([(0, 1)], FusecValueError), ("nonesuch", FusecValueError), (3.5, FusecTypeError)):
        with pytest.raises(error, match="optimize="):
            run.bind(graph, optimize=optimize)


def test_a_ring_of_two_hundred_matrices(run):
    labels = [opt_einsum.get_symbol(number) for number in range(200)]
    subscripts = ",".join(map("".join, itertools.pairwise([*labels, labels[0]]))) + "->"
    graph, arguments = einsum_graph(subscripts, [np.roll(np.eye(4), 1, 0)] * 200)
    assert run(graph, arguments)[0] == 4


def test_paths_have_the_fewest_terms():
    rng = np.random.default_rng(0)
    for count in (3, 4, 5, 5, 5, 6):
        extents = [*map(int, rng.integers(2, 30, 8))]
        terms = [{*map(int, rng.choice(8, 3, replace=False))} for _ in range(count)]
        result = {axis for axis in range(8) if sum(axis in term for term in terms) == 1}
        kept = paths.kept_axes([*map(paths.mask_of, terms)], paths.mask_of(result))
        splits = paths.best_splits(kept, range(8), extents, 0, ())

        def points(left, right, kept=kept, extents=extents):
            return np.prod([extent for axis, extent in enumerate(extents) if (kept[left] | kept[right]) >> axis & 1])

        def cost(subset, splits=splits, points=points):
            left, right = splits[subset], subset ^ splits[subset]
            return points(left, right) + cost(left) + cost(right) if left else 0

        subsets, theirs = [1 << number for number in range(count)], 0
        for step in opt_einsum.paths.optimal(terms, result, dict(enumerate(extents))):
            left, right = (subsets.pop(place) for place in sorted(step, reverse=True))
            theirs, subsets = theirs + points(left, right), [*subsets, left | right]
        assert cost(len(kept) - 1) <= theirs
