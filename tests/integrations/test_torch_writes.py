"""Writes to tensors from outside, with and without autograd."""

import copy

import pytest

import fusec
from tests.kits.interpreted import data
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def quickly():
    with interpreting():
        yield


def tensor(*shape, seed=0, **options):
    return torch.tensor(data(*shape, seed=seed), **options)


def residual(x, w):
    x += torch.tanh(x @ w)
    x[0].mul_(w[1])
    return x.relu_()


def descend(w, g):
    with torch.no_grad():
        w.add_(g, alpha=-0.5)
    w.data -= 1
    w.detach().view(-1)[0] = 3


def test_a_write_bumps_the_version():
    x, w, fused = tensor(2, 3), tensor(3, 3), fusec.fuse(residual)
    want = x.clone()
    for _ in range(3):
        version = x._version
        assert fused(x, w) is x and x._version > version
        torch.testing.assert_close(x, residual(want, w))


def test_a_sparse_update_of_a_parameter_copies_nothing(monkeypatch):
    @fusec.fuse
    def step(table, rows, gradient):
        with torch.no_grad():
            table.index_add_(0, rows, gradient, alpha=-1)

    table = torch.nn.Parameter(torch.zeros(9, 2))
    with monkeypatch.context() as patch:
        patch.setattr("fusec.integrations.torch.writes.as_node", None)
        step(table, torch.tensor([1, 1]), torch.ones(2, 2))
    assert table.sum(1).tolist() == [0, -4, *[0] * 7] and table.is_leaf and table._version


def test_writes_through_detach_need_no_copy_of_the_argument():
    def step(table, rows, gradient):
        (data := table.data).index_add_(0, rows, gradient)
        data[rows] *= 2
        return data[rows]

    table, others = torch.zeros(10_000, 2), (torch.tensor([1, 1]), torch.ones(2, 2))
    assert fusec.fuse(step).plan(table, *others).workspace_bytes < table.nbytes // 8
    assert fusec.fuse(step)(table, *others).tolist() == [[4, 4]] * 2 and table.sum() == 8


def test_gradients_pass_through_a_write():
    def gradients(function):
        x, w = tensor(2, 3, requires_grad=True), tensor(3, 3, requires_grad=True)
        hidden = x / 4
        assert function(hidden, w / 4) is hidden
        return hidden, torch.autograd.grad((hidden * hidden).sum(), (x, w))

    def eager(x, w):  # which saves no tensor that it later changes
        y = x + torch.tanh(x.clone() @ w)
        return x.copy_(torch.stack([y[0] * w[1], y[1]]).relu())

    torch.testing.assert_close(gradients(fusec.fuse(residual)), gradients(eager))


def test_an_argument_requires_gradients_only_once_it_depends_on_one_that_does():
    def function(total, count, w):
        total += w * w
        count += 1

    total, count, w = torch.zeros(3).double(), torch.zeros(3), tensor(3, requires_grad=True)
    assert fusec.fuse(function)(total, count, w) is None
    assert not count.requires_grad and count.tolist() == [1, 1, 1]
    torch.testing.assert_close(torch.autograd.grad(total.sum(), w)[0], 2 * w)


def test_a_leaf_changes_only_without_gradients():
    w, want, g = tensor(3, 3, requires_grad=True), tensor(3, 3, requires_grad=True), tensor(3, 3, seed=1)
    fusec.fuse(descend)(w, g)
    descend(want, g)
    assert w.is_leaf and torch.equal(w, want)
    with pytest.raises(fusec.FusecError, match=r"(?s)only under no_grad.*x \+="):
        fusec.fuse(residual)(w, g)
    with pytest.raises(fusec.FusecError, match="must lie apart"):
        fusec.fuse(residual)(hidden := w * 1, hidden)
    assert torch.equal(w, want) and torch.equal(hidden, want)


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
def test_running_statistics_are_updated_in_training(norm):
    eager = torch.nn.Sequential(norm(3, affine=True, track_running_stats=True), torch.nn.ReLU(inplace=True)).double()
    own = copy.deepcopy(eager)
    for model in (eager, fusec.fuse(own)):
        (model(tensor(4, 3, 5)) * model(tensor(4, 3, 5, seed=1))).sum().backward()
        with torch.no_grad():
            model(tensor(4, 3, 5, seed=2))
    torch.testing.assert_close(own.state_dict(), eager.state_dict())
    torch.testing.assert_close([each.grad for each in own.parameters()], [each.grad for each in eager.parameters()])


def test_torch_compile_calls_it_between_graphs_and_other_tracers_refuse():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, w, fused = tensor(2, 3), tensor(3, 3), fusec.fuse(residual)
    want = residual(x.clone(), w)
    torch.testing.assert_close(torch.compile(lambda x, w: fused(x, w) + 1, backend="eager")(x, w), want + 1)
    with pytest.raises(fusec.FusecError, match="cannot record"):
        make_fx(lambda x, w: fused(x, w))(x, w)
    torch.testing.assert_close(x, want)
