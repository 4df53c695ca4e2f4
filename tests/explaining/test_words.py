"""The user's names, letters and lines reach the rewritten Ops. Nothing here is compiled."""

import pickle
import re
from types import CodeType, SimpleNamespace

import numpy as np
import pytest

import fusec
from fusec.driver.serialising import deserialise, serialise
from fusec.explaining.following import Follower
from fusec.explaining.phrasing import formula
from fusec.ir.dtypes import DType
from fusec.ir.graph import Graph
from fusec.passes.rewrite.paths import PLAIN, Variant
from fusec.runtime.arrays import NUMPY
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.execute.argument_maps import ArgumentMap
from fusec.runtime.execute.routines import Site
from fusec.runtime.options import Options
from tests.kits.random_graphs import random_case

CANONICAL = re.compile(r"\b(?:[xytcn]\d+|[ijk]\d+_\d+|\w+_[ti]\d+)\b")
SITE = Site(NUMPY, Options(target="avx2"))


def graph_of(function, *arguments) -> Graph:
    dispatcher = (function if isinstance(function, fusec.Function) else fusec.fuse(function))._dispatcher
    described = [*map(describe, dispatcher.source.arguments(arguments, {}))]
    return ArgumentMap(dispatcher.trace(described, None), described, SITE, "C").graph


def glossary_of(graph, variant=PLAIN):
    return Follower().rewritten(SITE.request(graph), variant)


def formulas(function, *arguments, variant=PLAIN):
    glossary = glossary_of(graph_of(function, *arguments), variant)
    return [formula(op, glossary) for op in glossary.graph.ops]


def values(function, *arguments):
    glossary = glossary_of(graph_of(function, *arguments))
    return [glossary.values[op.out.name] for op in glossary.graph.ops]


def names(function, *arguments):
    return [value.name for value in values(function, *arguments)]


def results(function, *arguments):
    """The left side of each formula."""
    return [each.partition(" = ")[0] for each in formulas(function, *arguments)]


A, B = np.ones((3, 4)), np.ones((4, 5))


def test_a_value_has_the_name_that_its_line_assigns():
    def function(a, b):
        product = a @ b
        low, high = product.min(0), product.max(0)
        spread: np.ndarray = (gap := high - low) * 3
        spread += gap
        return np.exp(spread)

    assert names(function, A, B)[:4] == ["product", "low", "high", "gap"]
    assert re.fullmatch(r"spread@\d+ spread result", " ".join(names(function, A, B)[4:]))


def test_inputs_are_known_by_the_way_to_them():
    def function(tensors, settings, scale):
        return (tensors[1] + settings.shift) * scale

    found = formulas(function, [B, A], SimpleNamespace(shift=0.5), 3.0)
    assert "tensors[1][ij] + settings.shift" in found[0] and found[1].endswith(" * scale")


def test_other_values_are_known_by_their_expressions():
    def function(a, b):
        y = np.exp(a.sum(0, keepdims=True) * a) @ np.einsum("kj,kj->kj", b, b)
        return y, y * y

    assert re.fullmatch(r"a.sum\(0\) multiply@\d+ exp@\d+ einsum@\d+ y result1", " ".join(names(function, A, B)))


def test_a_returned_value_takes_the_callers_name_and_keeps_its_own_line():
    def normalised(x):
        return x / x.sum()

    def einsum(*arguments):
        return np.einsum(*arguments)

    def function(a, b):
        weights = normalised(a)
        mixed = einsum("pq,qr->pr", weights, b)
        return -mixed

    _, weights, mixed, _ = values(function, A, B)
    assert (weights.name, weights.line.text) == ("weights", "return x / x.sum()")
    assert weights.line[:2] == ("test_words.py", normalised.__code__.co_firstlineno + 1)
    assert (mixed.name, mixed.line.text) == ("mixed", 'mixed = einsum("pq,qr->pr", weights, b)')


def test_a_long_statement_is_shown_whole_and_a_lambda_does_not_name_its_result():
    def function(a, b):
        total = (
            (a @ b)
            .sum(1)
        )  # fmt: skip
        return -total

    square = lambda a: a * a  # noqa: E731
    assert values(function, A, B)[1].name == "total"
    assert values(function, A, B)[1].line.text.startswith("total = ( (a @ b) .sum(1) )")
    assert names(square, A) == ["result"]


def test_each_trip_of_a_loop_has_a_name_of_its_own():
    def function(x, w):
        for _ in range(3):
            x = np.tanh(x @ w)
        return x.sum()

    found = names(function, A, np.ones((4, 4)))
    assert len(set(found)) == 7 and all(name.startswith("x") for name in found[1:6:2])


def test_a_result_that_is_only_transposed_keeps_the_line_and_letters_of_its_product():
    def function(a, b):
        product = np.einsum("pq,qr->pr", a, b)
        return product.T

    assert results(function, A, B) == ["result[r,p]"]
    assert values(function, A, B)[0].line.text.startswith("product = ")


def test_without_source_the_variables_and_line_numbers_remain():
    scope = {"np": np}
    exec("def f(a, b):\n    kept = np.einsum('pq,qr->pr', a, b)\n    return np.exp(kept) * 3", scope)
    found = values(scope["f"], A, B)
    assert [value.name for value in found] == ["kept", "exp@3", "result"]
    assert str(found[0].line) == "<string>:2"


def test_a_line_in_pytorch_counts_as_the_line_that_calls_it():
    torch = pytest.importorskip("torch")

    def function(x):
        weights = torch.nn.functional.softmax(x, dim=1)
        return -weights

    graph = graph_of(function, torch.ones(3, 4))
    found = Follower().glossary(graph).values
    assert {found[op.out.name].line.file for op in graph.ops} == {"test_words.py"}
    assert "weights" in [value.name for value in found.values()]


def test_a_stock_module_is_explained_by_its_forward_methods():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.ReLU()).requires_grad_(False)
    graph = graph_of(fusec.fuse(module), torch.ones(3, 4))
    found = Follower().glossary(graph).values
    assert {found[op.out.name].line.file for op in graph.ops} == {"linear.py", "activation.py"}
    assert "self[0].weight" in [value.name for value in found.values()]


def test_letters_spread_through_links_and_new_ones_avoid_them():
    def function(a, b, c):
        scaled = np.exp(a)
        return np.einsum("ji,ik->jk", scaled, b) @ c

    assert results(function, A.T.copy().T, B, np.ones((5, 6)))[::2] == ["scaled[j,i]", "result[j,l]"]


def test_two_indices_of_one_step_never_share_a_letter():
    def function(a):
        v = np.einsum("pq->p", a)
        return v[:, None] * v[None, :]

    assert formulas(function, A)[1] == "result[p,i] = v[p] * v[i]"


def test_merged_axes_join_their_letters_in_the_order_of_memory():
    x, y = np.ones((3, 3, 3, 3)), np.ones((3, 3, 3, 3))
    einsum = fusec.compile("ijab,abkl->ijkl")
    assert formulas(einsum, x, y) == ["result[ij,kl] = sum(ab; operand0[ij,ab] * operand1[ab,kl])"]
    crossed = fusec.compile("ijab,ijab->")
    gapped = np.ones((3, 3, 4, 4))[:, :, :3, :3].transpose(0, 2, 1, 3)
    assert formulas(crossed, gapped, y.transpose(0, 2, 1, 3)) == [
        "result = sum(j,ia,b; operand0[j,ia,b] * operand1[j,ia,b])"
    ]
    assert formulas(crossed, x.T, y.T) == ["result = sum(baji; operand0[baji] * operand1[baji])"]


def test_a_split_axis_numbers_its_pieces():
    def function(a, b):
        flat = np.einsum("pq,q->p", a, b)
        return flat.reshape(2, 3).sum(1)

    assert results(function, np.ones((6, 4)), np.ones(4)) == ["flat[p.0,p.1]", "result[i]"]


def test_complex_numbers_have_parts_and_partial_products_have_factors():
    z = np.ones((4, 4), complex)
    first, second = results(fusec.compile("ij,jk,k->i"), z, z.copy(), z[0].copy())
    assert (first, second) == ("(operand1*operand2)[j,part]", "result[i,part]")


def test_an_operand_that_is_given_twice_shifts_no_names():
    assert formulas(fusec.compile("pq,pq,qr->r"), A, A, B)[-1].count("operand2[q,r]") == 1


def test_repacked_arrays_keep_their_names():
    x = np.ones((8, 8, 8))
    found = formulas(fusec.compile("ikb,jkb->bij"), x, x.copy(), variant=Variant(is_repacked=True))
    assert found[0] == "packed(operand0)[i,k,b] = operand0[i,k,b]"


def test_the_language_keeps_its_names_and_lines():
    program = fusec.compile("""def f(double(N,K) A, double(K,M) B, double s) -> (C) {
        T(row, col) +=! A(row, k) * B(k, col)
        C(row) max=! s * T(row, col)
    }""")
    assert formulas(program, A, B, 2.0) == [
        "T[row,col] = sum(k; A[row,k] * B[k,col])",
        "C[row] = max(col; s * T[row,col])",
    ]
    assert str(values(program, A, B, 2.0)[1].line) == "line 3: C(row) max=! s * T(row, col)"


def test_a_users_name_is_never_taken_for_the_compilers():
    def function(a, b):
        x0 = a @ b
        t0 = np.einsum("pq->p", x0)
        return np.exp(t0)

    assert formulas(function, A, B)[1:] == ["t0[p] = sum(q; x0[p,q])", "result[p] = exp(t0[p])"]


@pytest.mark.parametrize("seed", range(30))
def test_every_tensor_and_index_of_a_random_graph_gets_a_word_of_its_own(seed):
    graph, _ = random_case(seed, (DType.COMPLEX64, DType.FLOAT32, DType.INT8), raw=seed % 5 == 0)
    glossary = glossary_of(graph)
    for op in glossary.graph.ops:
        assert not CANONICAL.search(formula(op, glossary))
        assert len(set(glossary.letters[op.out.name].values())) == len(op.free + op.summed)
    assert len({glossary.values[op.out.name].name for op in glossary.graph.ops}) == len(glossary.graph.ops)


def test_places_stay_out_of_equality_and_of_other_processes():
    first, second = graph_of(lambda a, b: a @ b, A, B), graph_of(lambda left, right: left @ right, A, B)
    assert first == second and first.provenance != second.provenance
    assert deserialise(serialise(first)) == first and b"test_words" not in serialise(first)
    assert pickle.loads(pickle.dumps(first)) == first


def test_a_condition_reads_as_python_does():
    (padded,) = formulas(lambda a: np.pad(a, (2, 0)), np.ones(5))
    assert "select(((0 <= (i-2)) & ((i-2) < 5)), " in padded


def test_places_hold_only_code_and_numbers():
    (stack,) = graph_of(lambda a: a * a, A).provenance.places.values()
    assert [tuple(map(type, call)) for call in stack] == [(CodeType, int)]


def test_a_scatter_is_shown_by_its_index_array():
    def messages(x, senders, receivers):
        np.add.at(total := np.zeros(x.shape), receivers, x[senders])
        return total

    edges = [np.zeros(count, int) for count in (3000, 3000, 5, 5)]
    shown = "\n".join(formulas(messages, np.ones((900, 40)), *edges[:2]))
    assert re.search(r"= x\[senders\[\w\],\w\]", shown) and "select(" not in shown.partition("inversion")[2]
    assert re.search(r"sum\((\w); .*\[terms\(receivers\)\[\w,\1\],\w\]\)", shown)
    assert re.match(r"\w+\[receivers\[(\w)\],\w\] = sum\(\1;", formulas(messages, np.ones((9, 4)), *edges[2:])[-1])


def test_an_assignment_is_shown_at_its_subscripts():
    def replace_rows(x, rows, new):
        x[rows] = new

    assert re.search(
        r"\[last\(rows\[i\]\),(\w)\] = new\[i,\1\]", formulas(replace_rows, np.ones((90, 4)), np.arange(3), A)[-1]
    )
