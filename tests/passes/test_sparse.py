"""A sum over a sparse constant takes only its nonzeros: in both tiers, in any dtype, and under any schedule."""

import random
import re
from functools import partial

import numpy as np
import pytest

import fusec
from fusec.ir.graph import SparseTerm
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.graph.sparsity import over_nonzeros
from tests.kits.interpreted import assert_same, data
from tests.kits.random_programs import emulated, on_cpu, on_gpu
from tests.kits.tiers_kit import interpreting
from tests.passes.test_indexed import graph_of, inverting, segment_sum  # noqa: F401
from tests.passes.test_schedules import check, runs

coupled = partial(np.einsum, "ijk,zi,zj->zk")


def sparse(*shape, dtype="f8", share=0.08, seed=0):
    return data(*shape, dtype=dtype, seed=seed) * (np.random.default_rng(seed).random(shape) < share)


def unrolled(function, table, *arrays):
    """The graph with the table compiled in, which must have the meaning of the function."""
    graph = graph_of(function, table, *arrays)
    graph, lists = over_nonzeros(graph, {graph.inputs[0]: table})
    assert any(isinstance(op.body, SparseTerm) for op in graph.ops) and not lists
    assert_same(evaluate(graph, (table, *arrays))[0], function(table, *arrays))
    return graph


def random_einsum(seed):
    """The table has two to four axes. The factors may have some of its free ones, and the sum may go on past it."""
    chooser = random.Random(seed)
    dtype = chooser.choice(["f8", "f4", "c16", "i4"])
    summed, kept = "ijl"[: chooser.randint(1, 3)], "km"[: chooser.randint(0, 2)]
    extents = {letter: chooser.randint(5, 7) for letter in summed} | {"z": chooser.randint(33, 45)}
    extents |= {letter: chooser.choice([1, 3, 4]) for letter in "kmuv"}
    if len(summed) == 1:
        kept, extents = kept or "k", extents | {"i": 20, "k": 11}
    terms = [letter + "z" + chooser.choice(["", "", "u", "uv"]) for letter in summed]
    terms += chooser.sample(["z", "z" + kept], chooser.randint(0, 1))
    result = "z" + kept + "u" * any("u" in term for term in terms)
    *terms, result = ["".join(chooser.sample(each, len(each))) for each in (summed + kept, *terms, result)]
    table = sparse(*map(extents.get, terms[0]), dtype=chooser.choice([dtype, "i1"]), share=0.02, seed=seed)
    table.flat[seed % table.size] = 2
    arrays = [data(*map(extents.get, term), dtype=dtype, seed=seed + at) for at, term in enumerate(terms[1:])]
    return partial(np.einsum, f"{','.join(terms)}->{result}"), table, *arrays


@pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 8, "sm_75": 2, "avx512": 3})
    + runs(on_cpu, {"avx2": 8})
    + runs(on_gpu, {"sm_90": 30}, pytest.mark.gpu),
)
def test_random_einsums_under_random_schedules(launch, target, seed):
    function, *arrays = random_einsum(seed)
    check(unrolled(function, *arrays), arrays, launch, target, seed)


def test_random_einsums_in_the_interpreter(device):
    with interpreting():
        for seed in range(30):
            function, table, *arrays = random_einsum(seed)
            got = fusec.einsum(*function.args, fusec.constant(device.put(table)), *map(device.put, arrays))
            assert_same(device.get(got), function(table, *arrays))


def messages(table, x, y, senders, receivers):
    return segment_sum(9, receivers, coupled(table, x[senders], y))


X, Y, SENDERS = data(20, 6), data(20, 6, seed=1), np.arange(20) * 5 % 7
FUNCTIONS = {
    "between a gather and a scatter": (messages, X, Y, SENDERS, np.minimum(np.arange(20) * 3 % 14, 7)),
    "between products": (lambda c, x, y: coupled(c, x @ y[:6], y * 2 + 1) @ x[:8], X, Y),
    "one factor twice": (lambda c, x: coupled(c, x, x), X),
    "a view of the table": (lambda c, x, y: coupled(c[::-1, 1:].transpose(1, 0, 2), x[:, 1:], y), X, Y),
    "a reshaped table": (lambda c, x, y: (x[:, :, None] * y[:, None]).reshape(20, 36) @ c.reshape(36, 8), X, Y),
    "a reshaped factor": (lambda c, x, y: coupled(c, x.reshape(20, 6), y), data(3, 20, 2).transpose(1, 0, 2), Y),
    "a gathered result": (lambda c, x, y, at: coupled(c, x, y)[:, at], X, Y, SENDERS),
    "a diagonal": (lambda c, x: np.einsum("ikm,zi->zkm", c[:, :, :6], x)[:, range(6), range(6)], X),
    "no other index": (lambda c, x, y: np.einsum("ijk,i,j->k", c, x, y), X[0], Y[0]),
    "a real part": (lambda c, x, y: coupled(c, x.conj(), y).real, data(20, 6, dtype="c16"), Y),
    "mixed dtypes": (lambda c, x, y: coupled(c, x, y), X.astype("f2"), Y.astype("f4")),
}


@pytest.mark.usefixtures("inverting")
@pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 1}) + runs(on_cpu, {"avx2": 1}) + runs(on_gpu, {"sm_90": 2}, pytest.mark.gpu),
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_fuses_with_other_steps(name, launch, target, seed):
    function, *arrays = FUNCTIONS[name]
    arrays = sparse(6, 6, 8, dtype="f4", share=0.05), *arrays
    check(unrolled(function, *arrays), arrays, launch, target, seed, fusing=1)


@pytest.mark.usefixtures("tier")
@pytest.mark.parametrize("shape", [(9, 16, 16), (300, 2, 3)], ids=["unrolled", "gathered"])
def test_a_zero_is_no_term(shape, device):
    x, y = data(50, shape[0]), data(50, shape[1], seed=1)
    for seed in (0, 1):
        table = sparse(*shape, share=0.1 if shape[0] < 100 else 0.003, seed=seed)
        row = table.any((1, 2)).argmax()
        table[row, :, 0] = 0
        want, spoiled = coupled(table, x, y), np.where(np.arange(shape[0]) == row, np.nan, x)
        want[:, table[row].any(0)] = np.nan
        operands = fusec.constant(device.put(table)), device.put(spoiled), device.put(y)
        assert_same(device.get(fusec.einsum(*coupled.args, *operands)), want)
    plan = fusec.compile(*coupled.args).plan
    assert plan(*operands).flops < plan(device.put(table), *operands[1:]).flops / 3


def test_long_rows_keep_to_a_threads_registers():
    table, x = sparse(250, 12, share=0.05), data(64, 250)
    table[:, 0] = 1
    plan = fusec.compile("ik,zi->zk", target="sm_90").plan(fusec.constant(table), x)
    assert f"({np.count_nonzero(table)} nonzeros)[i,k]" in plan.explain()
    assert_same(fusec.einsum("ik,zi->zk", fusec.constant(table), x), x @ table)


def test_spare_threads_share_the_cases_of_long_rows():
    table, x = sparse(120, 130, share=0.02), np.empty((100_000, 120))
    plan = fusec.compile("ik,zi->zk", target="sm_90").plan(fusec.constant(table), x)
    points, threads = map(int, re.search(r"tiles z=(\d+) .* (\d+) threads", plan.explain()).groups())
    assert threads >= 2 * points


def test_a_table_stays_dense_where_another_order_is_cheaper():
    table, x, y = sparse(9, 16, 16, share=0.12), data(10, 128, 9), data(10, 16)
    plan = fusec.compile("ijk,zui,zj->zuk").plan
    assert plan(fusec.constant(table), x, y).flops == plan(table, x, y).flops < 2 * x[..., 0].size * table.size / 8


@pytest.mark.parametrize("options", [{"optimize": [(1, 2), (0, 1)]}, {"backend": "library"}])
def test_a_path_or_a_library_that_is_asked_for_is_taken(options):
    table = sparse(6, 6, 8)
    plan = fusec.compile(*coupled.args, **options).plan(constant := fusec.constant(table), X, Y)
    assert "nonzeros" not in plan.explain()
    assert_same(plan(constant, X, Y), coupled(table, X, Y))


@pytest.mark.usefixtures("tier")
def test_a_number_may_pick_one_of_several_tables():
    tables, function = sparse(4, 6, 6, 8), fusec.fuse(lambda c, at, x, y: coupled(c[at], x, y))
    constant = fusec.constant(tables)
    for at in (0, 1, 2, 3, 0):
        assert_same(function(constant, at, X, Y), coupled(tables[at], X, Y))


def test_other_indices_can_be_sliced():
    table, x, y = sparse(6, 6, 8), data(600, 6), data(600, 6, seed=1)
    function = fusec.fuse(lambda c, x, y: coupled(c, x, y).T @ x, min_slices=4)
    assert_same(function(fusec.constant(table), x, y), coupled(table, x, y).T @ x)


def test_gradients_take_only_the_nonzeros_too():
    torch = pytest.importorskip("torch")
    table = torch.tensor(sparse(6, 6, 8))
    table[0] = 0
    x, y = (torch.tensor(each, requires_grad=True) for each in (X, Y))
    want = torch.autograd.grad(torch.einsum(*coupled.args, table, x, y).square().sum(), (x, y))
    with torch.no_grad():
        x[:, 0] = torch.inf
    got = torch.autograd.grad(fusec.einsum(*coupled.args, fusec.constant(table), x, y).square().sum(), (x, y))
    assert_same(got, want)
