"""Expressions that are not evaluated as written. Each must take the short way, and give the same values."""

import numpy as np
import pytest
import scipy.special

import fusec
from fusec.frontend.activations import relu
from fusec.ir.dtypes import DType
from fusec.ir.expr import apply, cast
from fusec.ir.graph import read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.evaluate import evaluate
from fusec.runtime.interpreter import parts
from tests.kits.complex_cases import HALVED, OTHERS, VIEWS, cases, function_of, operands
from tests.kits.interpreted import described
from tests.kits.random_graphs import with_views
from tests.kits.runtime_kit import assert_same, whole
from tests.kits.tiers_kit import interpreting


def steps_of(run, function, *operands, checked_by=None):
    source = (function if isinstance(function, fusec.Function) else fusec.fuse(function)).source
    given = source.arguments(operands, {})
    traced = source.trace([*map(described, given)], None)
    arguments = [*(given[at] for at in traced.feeds), *traced.constants.values()]
    graph = with_views(traced.graph, arguments)
    wanted = [checked_by(*operands)] if checked_by else evaluate(graph, arguments)
    for got, want in zip(run(graph, arguments), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-14, strict=True)
    return run.steps


def test_a_reshape_is_a_view(run):
    assert steps_of(run, lambda x: x.reshape(4, 30).reshape(2, 3, 20) * 2, whole(4, 5, 6)) == ["multiply"]
    assert steps_of(run, lambda x: x.T.reshape(10, 12) * 2, whole(4, 5, 6)) == ["copy", "multiply"]


@pytest.mark.parametrize("dtype", ["float16", "complex128"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[:, ::2][i],
        lambda x, i: x[:, ::3][i].T,
        lambda x, i: x[:, :, 1][:, i],
        lambda x, i: x[::2, 1:, 0][i[:, None] - i],
        lambda x, i: np.broadcast_to(x[:, :1], (300, 5, 4))[i],
    ],
)
def test_a_few_rows_do_not_copy_their_table(run, function, dtype):
    table = whole(300, 100, 4, dtype=dtype)
    steps_of(run, function, table, np.array([7, -1, 0]), checked_by=function)
    assert run.routine.workspace_bytes < 30_000


def test_a_few_rows_of_a_table_that_runs_backwards(run):
    table = whole(300, 100)[::-1, ::-3]
    steps_of(run, lambda x, i: x[i], table, np.array([7, -1, 0]), checked_by=lambda x, i: x[i])


def written_in_parts(x):
    y = x * 2
    y[1:, 2] = y[:-1, 3]
    y[3:1:-1, 1:-1] += 1
    y[4:4] = 9
    return y


@pytest.mark.parametrize(
    "function", [lambda x: np.concatenate([x, x[:1], x * 2]), lambda x: np.stack([x, -x], 1), written_in_parts]
)
@pytest.mark.parametrize("dtype", ["f8", "f2"])
def test_parts_are_copied_into_place(run, function, dtype):
    assert not {"select", "less"} & set(steps_of(run, function, whole(5, 6, dtype=dtype)))


def test_a_sigmoid_is_one_step_in_pytorch(run):
    steps = steps_of(run, lambda x: scipy.special.expit(x), np.array([-np.inf, -30, -0.0, 2, 800, np.nan]))
    assert (steps == ["sigmoid"]) is run.name.startswith("pytorch")


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_pytorch_rounds_halves_as_they_are_written(run, dtype):
    if dtype is DType.BFLOAT16 and not run.has_bfloat16:
        pytest.skip("needs CuPy 14")
    builder, values = GraphBuilder(), np.random.default_rng(0).normal(size=(2, 3000)).astype(dtype.numpy)
    free = [builder.index(3000)]
    x, y = (cast(read(builder.array(dtype, [3000]), *free), DType.FLOAT32) for _ in values)
    bodies = [
        apply("divide", x, y),
        apply("subtract", x, y),
        apply("multiply", x, builder.number(0.1, x.dtype)),
        relu(x),
    ]
    graph = with_views(builder.finish([builder.define(free, cast(body, dtype)) for body in bodies]), [*values])
    for got, want in zip(run(graph, [*values]), evaluate(graph, values)):
        assert_same(got, want)
    assert (len(run.steps) == len(bodies)) is run.name.startswith("pytorch")


@pytest.mark.parametrize(("rows", "count", "width"), [(7, 30, 1), (900, 1100, 32), (5, 9, 1030)])
def test_the_gradient_of_a_gather_is_one_scatter(run, rows, count, width):
    def by_hand(table, chosen, cotangent):
        np.add.at(total := np.zeros_like(table), chosen, cotangent)
        return total

    chosen = np.random.default_rng(0).integers(-rows, rows, count)
    gradient = fusec.vjp(fusec.fuse(lambda table, chosen: table[chosen]), 0)
    steps = steps_of(run, gradient, whole(rows, width), chosen, whole(count, width), checked_by=by_hand)
    assert steps.count("scatter") == 1


@pytest.mark.parametrize(
    "function, step",
    [
        (lambda z: z.view("f8") * 2, "multiply"),
        (lambda z: (z.view("f8") + 1).view("c16"), "add"),
        (lambda z: (z * z).view("f8"), "multiply"),
        (lambda z: (z.view("i8") + 1).view("f8"), "add"),
        (lambda z: (z * z).reshape(-1), "multiply"),
    ],
)
def test_a_view_as_another_dtype_takes_no_step_and_no_memory(run, function, step):
    assert steps_of(run, function, whole(4, 6, dtype=complex), checked_by=function) == [step]
    assert run.routine.workspace_bytes == 0


def test_pairs_that_are_not_aligned_as_complex_numbers_are_copied(run):
    def function(x):
        return x[:, 1:-1].view("c16") * 2

    assert steps_of(run, function, whole(4, 8), checked_by=function)[0] == "copy"


def test_the_real_part_of_an_inner_product_is_one_real_product(run):
    a, b = whole(40, 50, dtype=complex), whole(40, 50, dtype=complex, seed=1)
    steps = steps_of(run, lambda a, b: np.vdot(a, b).real, a, b)
    assert "conjugate" not in steps and "complex" not in run.routine.explain()


@pytest.mark.parametrize("text", cases(VIEWS, HALVED, OTHERS))
def test_views_and_parts(run, text, monkeypatch):
    monkeypatch.setattr(parts, "_FURTHER_STEPS", -1000)
    steps_of(run, function_of(text), *operands(), checked_by=function_of(text))


def test_only_a_large_product_is_worth_making_real(run):
    def is_real(n):
        a = np.empty((n, n), complex)
        source = fusec.fuse(lambda a, b: (a @ b).real).source
        traced = source.trace([*map(described, source.arguments((a, a.T), {}))], None)
        return "complex" not in run.bind(with_views(traced.graph, [a, a])).explain()

    assert is_real(4096) and not is_real(16)


def test_a_concatenation_copies_each_piece_once(run):
    def joined(x):
        return np.concatenate([x, x[:2], x[1:], x])

    assert steps_of(run, joined, whole(3, 4), checked_by=joined) == ["copy"] * 5
    assert run.routine.workspace_bytes == 0


def changed_after_it_is_seen(x):
    y = x * 2
    before, flat = y.copy(), y.reshape(-1).copy()
    y[1:] = x[:-1]
    y[:, 0] = y[:, 1]
    y[2] = 7
    return y * before + flat[:4]


def test_an_update_in_place_leaves_other_readers_their_values(run):
    steps_of(run, changed_after_it_is_seen, whole(4, 4), checked_by=changed_after_it_is_seen)


def test_a_result_that_is_all_of_an_updated_slice():
    def tripled(x, start):
        part = (x * 2)[1:, start : start + 1]
        part *= 3
        return part

    x = whole(3, 5, 2)
    with interpreting():
        assert_same(fusec.fuse(tripled)(x, 0), tripled(x, 0))


@pytest.mark.parametrize("dtype", ["float64", "int32", "bool"])
@pytest.mark.parametrize("function", [lambda x: x.cumsum(1), lambda x: np.maximum.accumulate(x.T)])
def test_a_scan_needs_no_mask(run, function, dtype):
    steps = steps_of(run, function, whole(3, 75, dtype=dtype), checked_by=function)
    assert "arange" not in steps


def test_the_extremes_of_short_rows_are_taken_term_by_term(run):
    def pooled(x):
        return x.reshape(40, 2, 40, 3).max((1, 3))

    x = whole(80, 120)
    x[5, 7] = np.nan
    steps = steps_of(run, pooled, x, checked_by=pooled)
    assert steps == (["maximum"] * 5 if run.backend.host else ["reduce"])


def test_a_stencil_does_not_copy_its_windows(run):
    def filtered(x, weights):
        return np.einsum("cijkl,ckl->cij", np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2)), weights)

    x = whole(4, 40, 50)
    steps_of(run, filtered, x, whole(4, 3, 3), checked_by=filtered)
    assert run.routine.workspace_bytes <= 2 * x.nbytes or not run.backend.host
