"""Gathers, Scatters and Puts in compiled code: right under any fusion and schedule, linear, and in place."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import fusec
from fusec.codegen.targets import cpu_target, cuda_target
from fusec.frontend.tracing import TracedFunction
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const
from fusec.ir.graph import Inversion, Scatter, inversions, position, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.graph.hoisting import hoist_inversions
from fusec.ir.graph.in_place import overwritable
from fusec.ir.graph.inversions import TableShape, inverted
from fusec.ir.lanes import Copy, Mma, statements
from fusec.passes.facts import facts_of
from fusec.passes.liveness import Pointer
from fusec.passes.plan.binding import bind
from fusec.passes.plan.choices import Policy
from fusec.passes.plan.inverting import inverter_for
from fusec.passes.plan.planner import make_program
from fusec.passes.rewrite import rewrite, scatters
from tests.kits.interpreted import data, described
from tests.kits.random_graphs import evaluate_rewritten, random_case, with_views
from tests.kits.random_programs import emulated, on_cpu, on_gpu, random_program, run
from tests.passes.test_schedules import DTYPES, check, runs

HOPPER, AVX2 = cuda_target("sm_90"), cpu_target("avx2", cores=2)
DEVICES = [(emulated, HOPPER), (on_cpu, AVX2), pytest.param(on_gpu, HOPPER, marks=pytest.mark.gpu)]
each_device = pytest.mark.parametrize(("launch", "target"), DEVICES, ids=["emulator", "cpu", "gpu"])


@pytest.fixture
def inverting(monkeypatch):
    """Even a small Scatter is inverted, and a row of a few terms has pieces."""
    monkeypatch.setattr(scatters, "_FEW_ROWS", 1)
    monkeypatch.setattr(scatters, "_FEW_COMPARISONS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(scatters, "_NARROW_ROW", 5)
    monkeypatch.setattr(inversions, "_SHORTEST_PIECE", 2)


def indexed_case(seed):
    sizes = {"smallest_extent": seed % 11 and 1 + seed % 2, "largest_extent": [6, 12, 20, 40][seed % 4]}
    return random_case(seed, DTYPES[seed % 3], raw=seed % 7 == 0, largest_volume=3000, steps=4, indexed=True, **sizes)


def graph_of(function, *arrays):
    source = TracedFunction(function)
    return with_views(source.trace([*map(described, source.arguments(arrays, {}))], None).graph, arrays)


def planned(function, *arrays, target=HOPPER):
    graph = rewrite(graph_of(function, *arrays))
    return graph, make_program(facts_of(graph, target), target, Policy())


def segment_sum(rows, keys, values):
    totals = np.zeros((rows, *values.shape[keys.ndim :]), values.dtype)
    np.add.at(totals, keys, values)
    return totals


@pytest.mark.usefixtures("inverting")
def test_the_rewrites_keep_the_meaning():
    for seed in range(100):
        graph, arguments = indexed_case(seed)
        rewritten = rewrite(graph, device=["cpu", "cuda"][seed % 2])
        for got, expected in zip(evaluate_rewritten(graph, rewritten, arguments), evaluate(graph, arguments)):
            np.testing.assert_array_equal(got, expected, err_msg=f"seed {seed}")


@pytest.mark.usefixtures("inverting")
@pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 11, "sm_75": 4, "avx512": 8})
    + runs(on_cpu, {"avx2": 8})
    + runs(on_gpu, {"sm_90": 120, "sm_75": 10}, pytest.mark.gpu),
)
def test_random_graphs(launch, target, seed):
    check(*indexed_case(seed), launch, target, seed)


@pytest.mark.parametrize(
    ("launch", "target", "rows", "terms"),
    [
        *[(*device, *sizes) for device in DEVICES[:2] for sizes in [(70, 300), (300, 1100)]],
        (emulated, HOPPER, 70_000, 40),
        *[
            pytest.param(on_gpu, HOPPER, *sizes, marks=pytest.mark.gpu)
            for sizes in [(70, 300), (255, 1100), (256, 70_001), (100_000, 9), (3_000_000, 2_500_001)]
        ],
    ],
)
def test_an_inversion_is_a_stable_sort(launch, target, rows, terms):
    """One row has half of all terms, many have none, and some terms are lost."""
    random, shape, inverter = np.random.default_rng(0), TableShape.of(rows, terms), inverter_for(target)
    keys = np.where(random.random(terms) < 0.5, rows // 3, random.integers(rows // 2, rows + 1, terms))
    table, scratch = np.full(shape.length, -1, np.int32), np.empty(inverter.scratch_bytes(shape), np.uint8)
    memory = {"keys": keys.view(np.uint8), "table": table.view(np.uint8), "scratch": scratch}
    for kernel, blocks, arguments in inverter.runs(shape, *[Pointer(name, 0) for name in memory]):
        launch(
            kernel, blocks, [(memory[each[0]], each[1]) if isinstance(each, Pointer) else each for each in arguments]
        )
    np.testing.assert_array_equal(table, inverted(keys, shape))


def messages(x, a, w, senders, receivers):
    return segment_sum(9, receivers, np.einsum("zui,zik->zuk", x[senders], a) * w[:, :, None])


@each_device
@pytest.mark.usefixtures("inverting")
@pytest.mark.parametrize("seed", range(3))
def test_a_product_between_a_gather_and_a_scatter(launch, target, seed):
    senders, receivers = np.arange(20) * 5 % 7, np.minimum(np.arange(20) * 3 % 14, 7)
    arrays = data(7, 8, 3), data(20, 3, 4), data(20, 8), senders, receivers
    check(graph_of(messages, *arrays), arrays, launch, target, seed, fusing=1)


def test_the_terms_of_a_scatter_never_reach_memory_where_that_pays():
    def large(x, a, w, senders, receivers):
        return segment_sum(len(x), receivers, np.einsum("zui,zik->zuk", x[senders], a) * w[:, :, None])

    floats = [np.empty(shape, np.float32) for shape in ((500, 128, 9), (20_000, 9, 16), (20_000, 128))]
    graph, program = planned(large, *floats, *np.empty((2, 20_000), int))
    assert bind(program, graph).workspace_bytes < floats[2].nbytes
    assert program.flops(bind(program, graph).extents) < 3 * 2 * 20_000 * 128 * 9 * 16


def test_gathered_rows_are_copied_in_vectors_ahead_of_the_matrix_units():
    _, program = planned(
        lambda x, rows, b: x[rows] @ b, np.empty((9000, 256)), np.empty(50_000, int), np.empty((256, 64))
    )
    (step,) = program.kernels
    copies = [each for each in statements(step.kernel.body) if isinstance(each, Copy) and each.asynchronous]
    assert len({each.source.buffer for each in copies}) == 2 and {each.width for each in copies} == {2}
    assert any(isinstance(each, Mma) for each in statements(step.kernel.body))


def test_single_elements_are_copied_ahead_too():
    _, program = planned(
        lambda packed, pairs, b: packed[:, pairs] @ b,
        np.empty((512, 117_370)),
        np.empty((484, 484), int),
        np.empty((484, 46)),
    )
    (step,) = program.kernels
    copies = [each for each in statements(step.kernel.body) if isinstance(each, Copy) and each.asynchronous]
    assert {each.width for each in copies} == {1, 2}


@pytest.mark.usefixtures("inverting")
def test_scatters_with_the_same_keys_share_an_inversion():
    def two(keys, a, b):
        return segment_sum(50, keys, a), segment_sum(50, keys, b)

    graph = rewrite(graph_of(two, np.empty(900, int), np.empty(900), np.empty((900, 3))))
    assert sum(isinstance(op.body, Inversion) for op in graph.ops) == 1


@pytest.mark.parametrize("shape", [(600,), (20, 5, 6)])
@pytest.mark.usefixtures("inverting")
def test_a_table_that_is_given_takes_the_place_of_the_inversion(shape):
    def assembled(keys, values):
        return segment_sum(50, keys.reshape(-1), (values * values).reshape(-1))

    arrays = np.random.default_rng(0).integers(-50, 5, shape), data(*shape)
    traced = graph_of(assembled, *arrays)
    graph, (hoisted,) = hoist_inversions(traced, traced.inputs[:1])
    arguments = *arrays, hoisted.table({traced.inputs[0].name: arrays[0]})
    rewritten = rewrite(graph := with_views(graph, arguments))
    assert not any(isinstance(op.body, Inversion) for op in rewritten.ops)
    np.testing.assert_array_equal(evaluate_rewritten(graph, rewritten, arguments)[0], assembled(*arrays))


@pytest.mark.usefixtures("inverting")
@pytest.mark.parametrize("value", [Const(True, DType.BOOL), Const(3, DType.INT32)], ids=str)
def test_counts_are_read_from_the_inversion(value):
    builder, keys = GraphBuilder(), np.arange(300) % 7 * 2 - 1
    given, term, row = builder.array(DType.INT64, keys.shape), builder.index(len(keys)), builder.index(10)
    counts = builder.define([row], Scatter(value, (read(given, term),), (position(row),)), [term])
    rewritten = rewrite(graph := with_views(builder.finish([counts]), [keys]))
    assert not any(op.summed for op in rewritten.ops)
    np.testing.assert_array_equal(evaluate_rewritten(graph, rewritten, [keys]), evaluate(graph, [keys]))


def add_block(v, i, a, b):
    v = v.copy()
    v[i[:, None], i] += a @ b.T
    return v


def shift_rows(v, i, a, b):
    """It reads rows that it also overwrites."""
    v = v.copy()
    v[i] = v[i[::-1]] * 2
    return v


def assign_twice(v, i, a, b):
    v = v.copy()
    v[i] = a[:, :23]
    v[:, i] += b[:, :23].T
    return v


@each_device
@pytest.mark.parametrize("function", [add_block, shift_rows, assign_twice])
def test_a_put_over_its_input_stores_only_at_its_keys(launch, target, function):
    arrays = data(23, 23), np.array([3, 20, 1, 7, -1, 3, 12, 0, 9]), data(9, 40), data(9, 40, seed=1)
    graph, expected = graph_of(function, *arrays), function(*arrays)
    (output,), old = graph.outputs, graph.inputs[0]
    assert overwritable(graph, output) == old
    views = {**graph.views, output.name: graph.views[old.name]._replace(over=old.name)}
    graph = rewrite(replace(graph, views=views))
    for seed in range(2):
        program, v = random_program(graph, target, seed, fusing=1), arrays[0].copy()
        run(program, graph, (v, *arrays[1:]), [v], launch)
        np.testing.assert_array_equal(v, expected)
        run(program, graph, (v, *arrays[1:]), [untouched := np.full_like(v, np.nan)], launch)
        assert np.isnan(untouched[2, 2])


def test_an_update_at_subscripts_is_the_epilogue_of_its_product():
    def update(v, i, a, b):
        v[i[:, None], i] += a @ b.T

    arrays = np.empty((1274, 1274)), np.arange(497), *np.empty((2, 497, 4096))
    text = fusec.fuse(update, target="sm_90").plan(*arrays).explain()
    # One kernel finds the last of any repeated subscripts, and the total of the split sum stores at them.
    assert "kernel 3 computes v" in text and "kernel 4 computes" not in text


def test_the_regions_of_a_large_graph_share_an_inversion():
    def layers(x, w, senders, receivers):
        for _ in range(13):
            x = np.minimum(segment_sum(len(x), receivers, (x @ w)[senders]), 2)
        return x

    keys = np.random.default_rng(0).integers(0, 40, (2, 6, 25))
    arrays = abs(data(40, 20)), abs(data(20, 20)), *keys
    plan = fusec.fuse(layers).plan(*arrays)
    assert "a large graph of" in (text := plan.explain()) and "inversion 1 " in text and "inversion 2 " not in text
    np.testing.assert_array_equal(plan(*arrays), layers(*arrays))


@pytest.mark.parametrize("width", [1, 3, 40])
def test_a_large_scatter_is_right_and_repeats_its_bits(device, width):
    """Half of all terms go to one row. On a CPU, narrow rows are added by one core, and wide ones by all."""
    random = np.random.default_rng(width)
    keys = np.where(random.random(60_000) < 0.5, 17, random.integers(0, 3000, 60_000) * 2)
    values = random.normal(size=(len(keys), width))
    plan = fusec.fuse(partial(segment_sum, 6000)).plan(*(arguments := [*map(device.put, (keys, values))]))
    first, second = (device.get(plan(*arguments)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, segment_sum(6000, keys, values), atol=1e-10)


def test_the_terms_of_a_prepared_index_can_be_sliced():
    def spread(keys, a, b):
        return segment_sum(30, keys, np.maximum(a @ b, 0) @ b.T)

    keys, *floats = np.arange(2000) % 29, data(2000, 20), data(20, 50)
    plan = fusec.fuse(spread, memory_limit=100_000).plan(prepared := fusec.index(keys), *floats)
    np.testing.assert_array_equal(plan(prepared, *floats), spread(keys, *floats))


def reduced_at(ufunc, keys, values):
    totals = np.ones((len(keys) // 4, *values.shape[1:]), values.dtype)
    ufunc.at(totals, keys, values)
    return totals


def complex_factors(*shape):
    """Their products are exact in any order."""
    return np.random.default_rng(0).choice([1j, -1, -1j, 1 + 1j, 0.5 - 0.5j], shape, p=[0.3, 0.3, 0.3, 0.05, 0.05])


@pytest.mark.usefixtures("inverting")
@pytest.mark.parametrize("shape", [(8,), (16, 3), (31,), (33, 2, 2), (100,)])
def test_a_complex_product_takes_each_term_once(shape):
    random, function = np.random.default_rng(0), partial(reduced_at, np.multiply)
    graph = graph_of(function, np.zeros(shape[0], int), values := complex_factors(*shape))
    rewritten = rewrite(graph)
    for share in (0, 0.5, 1):
        keys = np.where(random.random(shape[0]) < share, 1, random.integers(0, shape[0] // 4, shape[0]))
        np.testing.assert_array_equal(evaluate_rewritten(graph, rewritten, (keys, values))[0], function(keys, values))


@pytest.mark.usefixtures("inverting")
def test_a_compiled_complex_product(device):
    keys, values, function = np.arange(21) ** 2 % 5, complex_factors(21, 2), partial(reduced_at, np.multiply)
    plan = fusec.fuse(function).plan(*(arguments := [*map(device.put, (keys, values))]))
    np.testing.assert_array_equal(device.get(plan(*arguments)), function(keys, values))


def summed_by_two_keys(keys, values):
    totals = np.zeros((len(keys), 8), values.dtype)
    np.add.at(totals, (keys, keys[::-1]), values)
    return totals


def assigned(keys, values):
    result = values.copy()
    result[keys] = values[::-1]
    return result


def diffused(keys, x):
    for _ in range(33):
        x = segment_sum(len(x), keys, x @ x[:2])
    return x


@pytest.mark.parametrize(
    ("function", "dtype", "row", "options"),
    [
        pytest.param(partial(reduced_at, np.multiply), complex, (), {}, id="complex product"),
        pytest.param(partial(reduced_at, np.add), np.float16, (20,), {}, id="halves"),
        pytest.param(partial(reduced_at, np.multiply), bool, (), {"target": "sm_90"}, id="bools"),
        pytest.param(partial(reduced_at, np.minimum), np.int8, (), {}, id="integers"),
        pytest.param(summed_by_two_keys, float, (), {"target": "sm_90"}, id="two keys"),
        pytest.param(assigned, complex, (), {}, id="assignment"),
        pytest.param(partial(reduced_at, np.add), float, (2,), {"min_slices": 4}, id="slices"),
        pytest.param(diffused, float, (2,), {}, id="network"),
    ],
)
def test_no_large_scatter_compares_each_key_with_each_row(function, dtype, row, options):
    terms = 200_000
    plan = fusec.fuse(function, **options).plan(np.zeros(terms, int), np.zeros((terms, *row), dtype))
    assert plan.flops < terms**2 / 20
