"""Arrays from `fusec.index` and `fusec.constant` go wherever arrays do, and spare each call some work."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import fusec
from fusec.ir.graph import Scatter
from fusec.ir.graph.hoisting import Hoisted
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.tiers_kit import interpreting

X, ROWS = data(6, 3), np.array([4, 0, 4, 2, 1, 4])


def summed(x, rows):
    total = np.zeros((5, 3))
    np.add.at(total, rows, x[rows] * x)
    return total


def add_block(v, block, chosen):
    v[chosen[:, None], chosen] += block


@pytest.mark.parametrize("make", [fusec.index, fusec.constant])
def test_it_is_an_unchangeable_copy_that_works_eagerly(make):
    sealed = make(rows := ROWS.copy())
    rows[0] = 0
    assert_same((X[sealed], sealed + 1, pickle.loads(pickle.dumps(sealed))), (X[ROWS], ROWS + 1, ROWS))
    assert type(sealed + 1) is np.ndarray and make(sealed) is sealed
    for change in (
        lambda a: a.fill(0),
        lambda a: a[1:].fill(0),
        lambda a: a.setflags(write=True),
        lambda a: np.add.at(a, [0], 1),
        fusec.fuse(lambda a: a.fill(0)),
    ):
        with pytest.raises(ValueError):
            change(sealed)


def test_other_ways_to_change_a_tensor_are_refused_or_break_its_seal():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="read-only"):
        fusec.index(torch.arange(3)).numpy()[0] = 9
    read = fusec.fuse(lambda x, i: x[i])
    for change in (lambda i: i.data.fill_(9), lambda i: setattr(i, "data", i + 9), lambda i: i.share_memory_().add_(9)):
        change(sealed := fusec.index(torch.arange(3)))
        with pytest.raises(IndexError):
            read(torch.ones(3), sealed)


def test_only_integers_are_an_index():
    with pytest.raises(fusec.FusecError, match="takes integers"):
        fusec.index(X)
    with pytest.raises(fusec.FusecError, match="not str"):
        fusec.constant("1")


@pytest.mark.usefixtures("tier")
def test_each_index_array_is_inverted_once_and_all_share_a_call(device, monkeypatch):
    table, made = Hoisted.table, []
    monkeypatch.setattr(Hoisted, "table", lambda *arguments: made.append(1) or table(*arguments))
    fused, x = fusec.fuse(summed), device.put(X)
    indices = [(rows, fusec.index(device.put(rows))) for rows in (ROWS, ROWS[::-1].copy())]
    for rows, index in indices * 3:
        assert_same(device.get(fused(x, index)), summed(X, rows))
    (call,) = [call for key, call in fused._dispatcher.calls.items() if key[0] == fused._dispatcher.token]
    assert len(made) == 2 and not call.traced.checks
    assert_same(device.get(fused(x, indices[0][1][::-1])), summed(X, ROWS[::-1]))


@pytest.mark.usefixtures("tier")
def test_a_block_is_added_in_place_whether_or_not_its_subscripts_repeat(device):
    fused, want, got = fusec.fuse(add_block), data(6, 6), device.put(data(6, 6))
    for chosen in map(np.array, ([4, 0, 2], [1, 5, 3], [1, 3, 1], [-1, 5, 0])):
        add_block(want, X[:3], chosen)
        fused(got, device.put(X[:3]), fusec.index(device.put(chosen)))
        assert_same(device.get(got), want)


def test_a_trace_skips_what_the_index_array_rules_out():
    traced = Interpreted(add_block)
    traced(data(6, 6), X[:3], fusec.index([4, 0, 2]))
    (trace,) = traced.traces
    assert not trace.checks and not any(
        op.reducer == "maximum" or isinstance(op.body, Scatter) for op in trace.graph.ops
    )
    with pytest.raises(IndexError):
        traced(data(6, 6), X[:3], fusec.index([4, 0, 6]))


@pytest.mark.usefixtures("tier")
def test_in_objects_and_in_the_language():
    mesh = SimpleNamespace(rows=fusec.index(ROWS))
    fused = fusec.fuse(lambda x: summed(x, mesh.rows))
    program = fusec.compile("def f(double(E, U) M, int64(E) To) -> (Y) { Y(To(e), u) += M(e, u) }")
    for rows in (ROWS, ROWS[::-1]):
        mesh.rows, want = fusec.index(rows), np.zeros((5, 3))
        np.add.at(want, rows, X)
        assert_same((fused(X), program(X, mesh.rows, out=np.zeros((5, 3)))), (summed(X, rows), want))
    assert not any(
        call.traced.checks for key, call in program._dispatcher.calls.items() if key[0] == program._dispatcher.token
    )
    for _ in range(2):
        with pytest.raises(IndexError):
            program(X, fusec.index(ROWS + 1), out=want)


def test_a_trace_sees_a_constant_and_holds_only_for_it():
    def function(x, c):
        return x[:, : int(c.sum())] * c[c > 0].prod() if c[0] > 0 else x

    traced = Interpreted(function)
    for values in ([1, 1], [2, -1], [0, 3]):
        assert_same(traced(X, fusec.constant(values)), function(X, np.array(values)))
    with pytest.raises(fusec.FusecError, match="cannot branch"):
        traced(X, fusec.index([1, 1]))


@pytest.mark.usefixtures("tier")
def test_a_sparse_constant_costs_only_its_nonzeros(device):
    x = data(5, 128)
    for seed in (0, 1):
        table = data(128, 7, seed=seed) * (np.arange(128 * 7).reshape(128, 7) % 67 == seed)
        x[:, unused := ~table.any(1)] = np.inf
        operands = device.put(x), fusec.constant(device.put(table))
        assert_same(device.get(fusec.einsum("zi,ik->zk", *operands)), x[:, ~unused] @ table[~unused])
        x[:, unused] = 1
    assert fusec.compile("zi,ik->zk").plan(*operands).flops < 2 * 5 * 128 * 7 / 16


def test_tensors_through_autograd():
    torch = pytest.importorskip("torch")

    def function(x, senders, receivers, scale):
        return x.new_zeros(5, 3).index_add(0, receivers, x[senders] * x * scale)

    x, plain = torch.tensor(X, requires_grad=True), [torch.tensor(ROWS), torch.tensor(ROWS).flip(0), torch.tensor(X[0])]
    sealed = [fusec.index(plain[0]), copy.deepcopy(fusec.index(plain[1])), fusec.constant(plain[2])]
    with interpreting():
        results = [function(x, *plain), function(x, *sealed), fusec.fuse(function)(x, *sealed)]
        want, *others = [(each.detach(), torch.autograd.grad(each.square().sum(), x)[0]) for each in results]
        assert_same(others, [want, want])
        for change in (lambda a: a.add_(1), lambda a: a.__setitem__(0, 1), fusec.fuse(lambda a: a.zero_())):
            with pytest.raises(fusec.FusecError, match="cannot be changed"):
                change(sealed[1])
        sealed[1][:2].zero_()  # a view is a plain tensor, and its change breaks the seal
        assert_same(fusec.fuse(function)(x, *sealed).detach(), function(x, *sealed).detach())
