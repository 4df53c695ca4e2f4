"""Views between real and complex arrays cost nothing, and a part that is not used is not computed."""

import numpy as np
import pytest

import fusec
from fusec.driver.rewriting import _transformed
from fusec.ir.graph.dead_parts import drop_dead_parts
from fusec.ir.graph.templates import Templates
from fusec.passes.rewrite import rewrite
from fusec.passes.rewrite.paths import PLAIN
from tests.kits.complex_cases import HALVED, OTHERS, VIEWS, cases, function_of, operands
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.random_graphs import evaluate_rewritten, with_views


def traced(function, *arrays):
    """The function's graph, and the values of its inputs."""
    interpreted = Interpreted(function)
    interpreted(*arrays)
    (trace,) = interpreted.traces
    arguments = [*(arrays[at] for at in trace.feeds), *trace.constants.values()]
    return with_views(trace.graph, arguments), arguments


def rewritten_result(function, *arrays):
    graph, arguments = traced(function, *arrays)
    return evaluate_rewritten(graph, rewrite(graph), arguments)[0]


def work(function, *arrays):
    """The Ops' operators, the extents of their indices, and the strides of the arrays."""
    graph = rewrite(traced(function, *arrays)[0])
    ops = [([graph.extents[each.size] for each in op.free + op.summed], str(op).count("select")) for op in graph.ops]
    return ops, sorted(view.strides for view in graph.views.values())


@pytest.mark.parametrize("text", cases(VIEWS, HALVED, OTHERS))
def test_the_values_are_numpys(text):
    function, arrays = function_of(text), operands()
    assert_same(rewritten_result(function, *arrays), function(*arrays), tolerance=2 * ("mean" in text))


@pytest.mark.parametrize("text", cases(HALVED))
def test_no_product_computes_an_unused_part(text):
    graph = rewrite(traced(function_of(text), *operands())[0])
    sums = [op for op in graph.ops if op.summed]
    assert sums and all(graph.extents[index.size] != 2 for op in sums for index in op.free)


@pytest.mark.parametrize("text", ["a @ b", "abs(a @ b)", "(a @ b).real + (a @ b).imag * 2", "np.exp(2 * (a @ b))"])
def test_a_chain_that_uses_both_parts_is_left_alone(text):
    seen = {}
    rewrite(traced(function_of(text), *operands())[0], observe=seen.__setitem__)
    assert drop_dead_parts(seen["order"]) is seen["order"]


@pytest.mark.parametrize("text", ["(2.0 * a).real", "(a * r).imag", "(a / 2).real", "(2 * (a + b)).real"])
def test_elementwise_steps_keep_their_special_values(text):
    values = [0.0, -0.0, 1.0, -2.0, np.inf, np.nan]
    a = np.array([[complex(re, im) for re in values] for im in values])
    function, arrays = function_of(text), (a, a.T.copy(), -np.ones(a.shape))
    with np.errstate(all="ignore"):
        got, want = rewritten_result(function, *arrays), function(*arrays)
    assert_same(got, want)
    assert_same(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("special", [np.inf, complex(0, np.inf), complex(0, np.nan)])
@pytest.mark.parametrize("text", ["(a @ b).real", "(2.0 * (a @ b) + b).imag", "np.vdot(a, b).real"])
def test_a_term_that_is_not_finite_leaves_either_part_so(text, special):
    function, (a, b, r) = function_of(text), operands()
    a[1, 2] = special
    with np.errstate(all="ignore"):
        assert_same(np.isfinite(rewritten_result(function, a, b, r)), np.isfinite(function(a, b, r)))


@pytest.mark.parametrize(
    "viewed, plain",
    [
        (lambda z: z.view("f8") @ z.view("f8").T, lambda x: x @ x.T),
        (lambda z: (z @ z.conj().T).real, lambda x: x @ x.T),
        (lambda z: z[1:].view("f8")[:, 3:8].T @ z.view("f8")[:4, :5], lambda x: x[1:, 3:8].T @ x[:4, :5]),
        (lambda z: np.vdot(z, z).real, lambda x: np.vdot(x, x)),
        (lambda z: (z.view("f8") * 3).view("c16"), lambda x: x * 3),
        (lambda z: (z.view("f8").T @ z.view("f8")).view("c16"), lambda x: x.T @ x),
    ],
)
def test_a_real_view_is_rewritten_as_the_real_array(viewed, plain):
    z = data(5, 7, dtype="c16")
    assert work(viewed, z) == work(plain, z.view("f8"))


@pytest.mark.parametrize(
    "viewed, plain",
    [
        (lambda x: x.view("c16") @ x.view("c16").conj().T, lambda z: z @ z.conj().T),
        (lambda x: (x.view("c16").T @ x.view("c16")).view("f8"), lambda z: z.T @ z),
    ],
)
def test_a_complex_view_is_rewritten_as_the_complex_array(viewed, plain):
    x = data(5, 14)
    assert work(viewed, x) == work(plain, x.view("c16"))


def test_a_view_has_the_plan_of_the_array_that_it_shows():
    z, w = np.empty((2, 512, 384), complex)
    viewed = fusec.fuse(lambda z: z.view("f8") @ z.view("f8").T, target="sm_90").plan(z)
    plain = fusec.fuse(lambda x: x @ x.T, target="sm_90").plan(z.view("f8"))
    assert (viewed.flops, viewed.workspace_bytes) == (plain.flops, plain.workspace_bytes)
    assert viewed.flops < 0.7 * 2 * 512 * 512 * 768
    routed = fusec.fuse(lambda z, w: z.view("f8") @ w.view("f8").T, backend="library").plan(z, w)
    assert "BLAS" in routed.explain() and (routed.flops, routed.workspace_bytes) == (2 * 512 * 512 * 768, 0)


def test_a_part_of_a_product_takes_half_the_flops_and_keeps_its_symmetry():
    a, b = np.empty((2, 1024, 1024), complex)
    whole = 8 * 1024**3
    part = fusec.fuse(lambda a, b: (2.0 * (a @ b) + b).real, target="sm_90").plan(a, b)
    assert part.flops < 0.52 * whole and part.workspace_bytes == 0
    assert fusec.fuse(lambda a: (a @ a.conj().T).imag, target="sm_90").plan(a).flops < 0.32 * whole


@pytest.mark.parametrize(
    "text", ["(3.0 * (a @ b) + b).real, (a @ a.conj().T).imag", "a.view(f8) @ b.view(f8).T, r.view(c16) * 2"]
)
def test_compiled_code_gives_the_values(text, device):
    function, arrays = function_of(text), operands(38)
    given = [*map(device.put, arrays)]
    results = fusec.fuse(function).plan(*given)(*given)
    assert_same(tuple(map(device.get, results)), function(*arrays))


@pytest.mark.parametrize("text", ["(3.0 * (a @ b)).real", "a.view(f8) @ b.view(f8).T", "r.view(c16) * 2"])
def test_a_template_serves_new_extents(text):
    templates, runs = Templates(), []

    def transform(graph, has_stand_ins):
        runs.append(has_stand_ins)
        return _transformed(None, PLAIN, "cpu", graph, has_stand_ins)

    for n in (6, 8, 10, 12):
        graph, _ = traced(function_of(text), *operands(n))
        assert templates.apply(transform, graph).graph == rewrite(graph)
    assert runs == [False, True]
