"""Autograd and torch.compile, beside PyTorch's own gradients."""

import copy
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import fusec
from fusec.frontend.einsum.source import EinsumSource
from fusec.frontend.gradients import source as gradient_source
from tests.kits.interpreted import Interpreted
from tests.kits.runtime_kit import whole
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")
PRODUCT = "ij,jk->ik"


@pytest.fixture
def leaf(device):
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    random = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float64: (
        torch.randn(shape, dtype=dtype, generator=random).to(device.name).requires_grad_()
    )


def gradients(results, tensors):
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((each.abs() ** 2).sum() for each in results if each.requires_grad)
    return [*results, *torch.autograd.grad(loss, [each for each in tensors if each.requires_grad])]


def assert_like_torch(ours, theirs, *tensors):
    torch.testing.assert_close(gradients(ours(*tensors), tensors), gradients(theirs(*tensors), tensors))


WAYS_IN = {
    "einsum": (lambda a, b: fusec.contract("ij,ji->i", a, b, 0.5), torch.complex128),
    "fuse": (fusec.fuse(lambda a, b: (torch.tanh(a * b.T), a.amax(1))), torch.float64),
    "compile": (fusec.compile("O(i) *=! A(i, j) + B(j, i)"), torch.float64),
}


@pytest.mark.parametrize("name", WAYS_IN)
@pytest.mark.usefixtures("tier")
def test_gradcheck_and_gradgradcheck(leaf, name):
    function, dtype = WAYS_IN[name]
    operands = leaf(2, 3, dtype=dtype), leaf(3, 2, dtype=dtype)
    assert torch.autograd.gradcheck(function, operands)
    assert torch.autograd.gradgradcheck(function, operands, check_undefined_grad=name == "fuse")


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().sum()
    return x / scale


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.softmax(x, 1) + torch.logsumexp(x, 0) + torch.log_softmax(x, 0),
        lambda x: torch.relu(x) + torch.nn.functional.gelu(x) + torch.nn.functional.silu(400 * x),
        lambda x: x.amin(0) * x.prod(1)[:, None] + torch.maximum(x, x.flip(0)),
        lambda x: x * (x * x).detach(),
        lambda x: x * copy.copy(x) * copy.deepcopy(x),
        without_gradient,
    ],
)
def test_conventions_are_pytorchs(function):
    x, cotangent = torch.tensor(whole(5, 4)), torch.tensor(whole(5, 4, seed=1))
    got = Interpreted(fusec.vjp(function, 0).source)(x, cotangent)
    (expected,) = torch.autograd.grad(function(x.requires_grad_()), x, cotangent)
    np.testing.assert_allclose(got, expected, atol=1e-12)


@pytest.mark.usefixtures("tier")
def test_a_tensor_given_twice_and_alpha_as_a_tensor(leaf):
    assert_like_torch(
        lambda a, alpha: fusec.einsum("ij,kj->ik", a, a, alpha=alpha), lambda a, s: s * a @ a.T, leaf(3, 4), leaf()
    )


@pytest.mark.usefixtures("tier")
def test_lazy_conjugates_and_halves(leaf):
    assert_like_torch(
        lambda z: fusec.einsum("i,i->i", z.conj(), z).conj(), lambda z: z.conj() * z, leaf(3, dtype=torch.complex64)
    )
    a, b = (torch.tensor(whole(*shape)).bfloat16().requires_grad_() for shape in ((2, 3), (3, 2)))
    assert_like_torch(lambda a, b: fusec.einsum(PRODUCT, a, b), torch.matmul, a, b)


@pytest.mark.usefixtures("tier")
def test_an_empty_batch_gives_zeros(leaf):
    assert_like_torch(lambda a, b: fusec.einsum(PRODUCT, a, b), torch.matmul, leaf(0, 3), leaf(3, 2))
    assert not any(each.any() for each in to_second_order(fusec.compile(PRODUCT), leaf(0, 3), leaf(3, 2)))


@pytest.mark.usefixtures("tier")
def test_numpy_arrays_and_lists_mix_with_tensors():
    a = torch.ones(2, dtype=torch.float64, requires_grad=True)
    fusec.einsum("i,i,i,->", a, np.array([2.0, 3]), [5, 7], 2).backward()
    assert a.grad.tolist() == [20, 42]


class Layer(torch.nn.Module):
    def __init__(self, leaf):
        super().__init__()
        self.weight, self.bias, self.gain = torch.nn.Parameter(leaf(3, 2)), torch.nn.Parameter(leaf(2)), 2.0

    def plain(self, x, biased=False):
        return x @ self.weight * self.gain + (self.bias if biased else 0)

    forward = fusec.fuse(plain)


@pytest.mark.usefixtures("tier")
def test_captured_parameters_get_the_gradients_of_the_call_that_was_made(leaf):
    layer, x = Layer(leaf), leaf(4, 3)
    weight, result = layer.weight, layer(x)
    expected = torch.autograd.grad(layer.plain(x).sum(), [x, weight])
    layer.weight, layer.gain = torch.nn.Parameter(leaf(3, 2)), 5.0
    result.sum().backward()
    torch.testing.assert_close((x.grad, weight.grad), expected)
    assert layer.bias.grad is None and layer.weight.grad is None


@pytest.mark.usefixtures("tier")
def test_only_the_needed_gradients_are_computed_and_nothing_is_traced_twice(leaf, monkeypatch):
    function, a, b = fusec.compile(PRODUCT), leaf(2, 3), leaf(3, 2).detach()
    function(a, b).sum().backward()
    assert [wrt for *_, wrt in function._dispatcher.related] == [(0,)]
    monkeypatch.delattr(EinsumSource, "trace")
    function(a, b).sum().backward()
    torch.testing.assert_close(a.grad, 2 * b.sum(1).expand(2, 3))


@pytest.mark.usefixtures("tier")
def forces_and_their_gradients(energy, x, w):
    (force,) = torch.autograd.grad(energy(x, w).sum(), x, create_graph=True)
    return force, *torch.autograd.grad(force.square().sum(), w)


@pytest.mark.usefixtures("tier")
def test_a_backward_pass_computes_only_the_gradients_that_it_uses(leaf):
    def energy(x, w):
        return torch.einsum("zi,ij,zj->z", x, w, x)

    def computed(dispatcher):
        return [wrt for *_, wrt in dispatcher.related]

    function, x, w = fusec.fuse(energy), leaf(5000, 8), leaf(8, 8)
    torch.testing.assert_close(forces_and_their_gradients(function, x, w), forces_and_their_gradients(energy, x, w))
    (of_force,) = function._dispatcher.related.values()
    assert (computed(function._dispatcher), computed(of_force)) == ([(0,)], [(1,)])

    function(2 * x, 2 * w).sum().backward(inputs=[w])
    torch.testing.assert_close(w.grad, torch.autograd.grad(energy(2 * x, 2 * w).sum(), w)[0])
    assert_like_torch(lambda x, w: function(2 * x, w), lambda x, w: energy(2 * x, w), x, w)
    assert computed(function._dispatcher) == [(0,), (1,), (0, 1)]


def to_second_order(function, x, w):
    first = torch.autograd.grad(function(x, w).sin().sum(), (x, w), create_graph=True)
    return *first, *torch.autograd.grad(sum(each.cos().sum() for each in first), (x, w))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: torch.einsum("zi,ij,zj->z", x, w, x).tanh() / len(x),
        lambda x, w: (x[1:] * x[:-1]) @ w + x[::2].prod(0),
        lambda x, w: (x @ w).reshape(-1)[::2] * x.flip(0).sum(),
        lambda x, w: x[(x[:, 0] > 0).long() * (len(x) - 1)] @ w.detach() * w[0],
        lambda x, w: torch.cat([x, w]).amax(0) * x * torch.tensor([1.0, 2, len(x)]),
    ],
)
def test_gradients_follow_the_extents(function):
    random, fused = torch.Generator().manual_seed(0), fusec.fuse(function)
    with interpreting():
        for rows in (5, 6, 7, 3, 1, 8, 2, 9, 1, 40):
            x, w = (torch.randn(n, 3, dtype=torch.float64, generator=random).requires_grad_() for n in (rows, 3))
            torch.testing.assert_close(to_second_order(fused, x, w), to_second_order(function, x, w))


def test_a_new_extent_is_not_differentiated(monkeypatch):
    def energy(x, w):
        return (x @ w).tanh()

    fused, w = fusec.fuse(energy), torch.tensor(whole(3, 3)).requires_grad_()
    with interpreting():
        for rows in (5, 6, 7, 8):
            x = torch.tensor(whole(rows, 3) / 8).requires_grad_()
            torch.testing.assert_close(to_second_order(fused, x, w), to_second_order(energy, x, w))
            if rows == 6:
                monkeypatch.delattr(gradient_source, "pull_back")


def detaching_its_state(x, state, w):
    state = (x @ w + state.detach()).tanh()
    return state.square().sum(), state


def detaching_its_result(x, state, w):
    state = (x @ w + state).tanh()
    return state.softmax(0).square().sum(), state.detach()


@pytest.mark.parametrize("step", [detaching_its_state, detaching_its_result])
@pytest.mark.usefixtures("tier")
def test_a_detached_state_does_not_lead_into_the_last_step(leaf, step):
    def train(function):
        state, found = torch.zeros_like(x), []
        for _ in range(3):
            loss, state = function(x, state, w)
            found += [*torch.autograd.grad(loss, w), state, state.requires_grad]
        return found

    x, w = leaf(4, 3).detach(), leaf(3, 3)
    torch.testing.assert_close(train(fusec.fuse(step)), train(step))


def test_a_write_under_no_grad_and_a_twin_keep_their_gradients(leaf):
    def clamped(x):
        x = 2 * x
        with torch.no_grad():
            x.clamp_(0, 1)
        return x

    def scaled(fixed, same, scale):
        return fixed * same * scale.detach()

    x, scale = leaf(5), leaf(5)
    assert_like_torch(fusec.fuse(clamped), clamped, x)
    assert_like_torch(lambda x: fusec.fuse(scaled)(x.detach(), x, scale), lambda x: scaled(x.detach(), x, scale), x)


def test_an_array_that_changes_before_the_backward_pass_counts_as_it_was():
    x, table, weights = torch.ones(2, dtype=torch.float64, requires_grad=True), np.array([2.0, 3]), [5, 7]
    total = fusec.fuse(lambda x: x * torch.tensor(table))(x).sum() + fusec.einsum("i,i->", x, weights)
    table[:], weights[0] = 0, 0
    total.backward()
    assert x.grad.tolist() == [7, 10]


def test_a_plan_takes_tensors_that_require_gradients(leaf):
    a, b = leaf(2, 3), leaf(3, 2)
    plan = fusec.compile(PRODUCT).plan(a, b)
    assert_like_torch(plan, torch.matmul, a, b)
    with pytest.raises(ValueError, match="this plan was made for"):
        plan(leaf(4, 3), b)


@pytest.mark.usefixtures("tier")
def test_operands_are_watched_and_then_let_go(leaf):
    a, b = leaf(2, 3), leaf(3, 2).detach()
    result = fusec.einsum(PRODUCT, a, b)
    b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    fusec.einsum(PRODUCT, a, b).sum().backward()
    watched = weakref.ref(b)
    del b, result
    gc.collect()
    assert watched() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.usefixtures("tier")
def test_a_dual_tensor_keeps_its_tangent_even_in_a_warm_call(leaf):
    a, b = leaf(2, 3).detach(), leaf(3, 2).detach()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(a, torch.ones_like(a))
        for _ in range(3):
            torch.testing.assert_close(fusec.einsum(PRODUCT, dual.detach(), b), a @ b)
        tangent = torch.autograd.forward_ad.unpack_dual(fusec.einsum(PRODUCT, dual, b)).tangent
        torch.testing.assert_close(tangent, torch.ones_like(a) @ b)


@pytest.mark.usefixtures("tier")
def test_each_function_has_its_own_compiled_graph(leaf):
    compiled, a = torch.compile(lambda function, a: function(a) + 1, backend="aot_eager", fullgraph=True), leaf(2, 2)
    torch.testing.assert_close(compiled(fusec.compile("ij->ji"), a), a.T + 1)
    torch.testing.assert_close(compiled(fusec.compile("ij->i"), a), a.sum(1) + 1)


@fusec.fuse
def pair(a, others, *, scale):
    return a @ others[0] * scale, a > 0


PROGRAM = fusec.compile("def twice(A) -> (B) { B(i, j) = 2 * A(i, j) }\ndef total(A) -> (S) { S +=! A(i, j) }")


def model(a, b, c, scale):
    product, is_positive = pair(PROGRAM["twice"](a + 1), [b], scale=scale)
    overlap = fusec.ncon([c, c], [[1, 2], [1, 2]], conj=[True, False], order=[2, 1])
    return fusec.einsum(PRODUCT, product.sin(), c, alpha=2.0, order="F") * is_positive + overlap


def test_calls_are_operators_of_one_compiled_graph(leaf):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for rows, scale in ((2, 0.5), (4, 1.5)):
        operands = leaf(rows, 3), leaf(3, 2), leaf(2, 3).detach()
        assert_like_torch(lambda *x, s=scale: compiled(*x, s), lambda *x, s=scale: model(*x, s), *operands)


@pytest.mark.usefixtures("tier")
def test_a_compiled_function_can_call_backward_through_a_node(leaf):
    a, b = leaf(2, 3), leaf(3, 2)
    total = fusec.einsum(PRODUCT, a, b).sum()
    torch.compile(lambda total: (2 * total).backward(), backend="eager")(total)
    torch.testing.assert_close(a.grad, 2 * b.sum(1).expand(2, 3))


def test_a_compiled_call_sees_the_state_that_it_holds(leaf):
    layer, x, weight = Layer(leaf), leaf(4, 3), leaf(3, 2)
    closure = fusec.fuse(lambda x: x @ weight)

    def both(x, *parameters):
        return layer(x * 2).cos() + closure(x)

    assert_like_torch(torch.compile(both, backend="aot_eager"), both, x, layer.weight, weight)


def test_the_benchmark_times_only_right_gradients(monkeypatch):
    from benchmarks import gradients as benchmark

    case = replace(benchmark.BY_NAME["potential-symmetric"], extents={"i": 3, "g": 4})
    monkeypatch.setattr(benchmark.timing, "alternating_us", list)
    assert benchmark.measure(case, ["torch"], "cpu")[0] == ["fusec", "torch"]
    monkeypatch.setattr(fusec, "fuse", lambda _, jit: lambda w, a: (w * a.detach()) @ a.T)
    timed, _, failures = benchmark.measure(case, ["torch"], "cpu")
    assert timed == ["torch"] and "gradient 1 is wrong" in failures["fusec"]
