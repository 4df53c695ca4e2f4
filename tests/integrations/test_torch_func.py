"""`torch.func` and dual tensors give through a fused call what they give through the eager function."""

import numpy as np
import pytest

import fusec
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")
from torch import func  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

ROWS = torch.tensor([2, 0, 2])


FUNCTIONS = {
    "layer": lambda x, w: torch.tanh(x @ w) * 0.5,
    "softmax": lambda x, w: torch.softmax(x @ w, -1) @ w.T,
    "kinks": lambda x, w: (x.relu() @ w).amax(0) + x.abs().sum() * w.clamp(min=0).prod(0),
    "views": lambda x, w: torch.cat([x[1:, ::2], w.T[:2, 1:3].flip(0)]).reshape(-1).cumsum(0) ** 2,
    "gather and scatter": lambda x, w: torch.zeros_like(x).index_add(0, ROWS, x[ROWS].sin()) @ w,
    "put": lambda x, w: x.index_put((ROWS[:2],), w[:2, :1] * x[:2]),
    "complex": lambda x, w: (torch.complex(x, x * x).exp().conj() @ (1j * w)).abs(),
    "unused": lambda x, w: x.square() + torch.arange(4.0),
    "detached": lambda x, w: (x.detach() * x) @ w,
}


def tangent(f):
    return lambda x, w: func.jvp(f, (x, w), (x.cos(), w.sin()))[1]


def total(f):
    return lambda x, w: f(x, w).square().sum()


def many(f, axes):
    def batched(x, w):
        given = [a if axis is None else torch.stack([a, a.cos()], axis) for a, axis in zip((x, w), axes)]
        return func.vmap(f, axes)(*given)

    return batched


TRANSFORMS = {
    "grad": lambda f: func.grad(total(f), (0, 1)),
    "jvp": tangent,
    "vmap": lambda f: many(f, (1, None)),
    "vmap of vmap": lambda f: many(many(f, (0, 2)), (None, 0)),
    "vmap of grad": lambda f: many(func.grad(total(f), (0, 1)), (0, None)),
    "grad of vmap": lambda f: func.grad(total(many(f, (2, 0))), (0, 1)),
    "jvp of jvp": lambda f: tangent(tangent(f)),
    "grad of jvp": lambda f: func.grad(total(tangent(f))),
    "jacrev": func.jacrev,
    "hessian": lambda f: func.hessian(total(f)),
}


def operands(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator).to(device) for shape in ((3, 4), (4, 5))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_nest(name):
    function, given = FUNCTIONS[name], operands()
    with interpreting():
        fused = fusec.fuse(function)
        for label, transform in TRANSFORMS.items():
            got, want = transform(fused)(*given), transform(function)(*given)
            torch.testing.assert_close(got, want, msg=lambda text, label=label: f"{label}: {text}")


@pytest.mark.parametrize("transform", ["vmap of grad", "jvp"])
@pytest.mark.parametrize("name", ["layer", "gather and scatter"])
def test_transformed_chains_compile(name, transform, device):
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    rows, given, transformed = ROWS.to(device.name), operands(device.name), TRANSFORMS[transform]
    function = FUNCTIONS[name] if name == "layer" else lambda x, w: x.index_add(0, rows, x[rows].sin()) @ w
    torch.testing.assert_close(transformed(fusec.fuse(function))(*given), transformed(function)(*given))


def test_a_batch_is_one_call():
    x, w = operands()
    graph = make_fx(func.vmap(lambda row: fusec.einsum("j,jk->k", row, w)))(x)
    assert [str(node.target) for node in graph.graph.nodes].count("fusec.call.default") == 1
    torch.testing.assert_close(graph(2 * x), 2 * x @ w)


@pytest.mark.usefixtures("tier")
def test_each_member_of_a_batch_has_its_own_subscripts():
    def function(x, rows):
        return {"read": x[rows], "added": x.index_add(0, rows, x), "best": x.argmax(1), "none": None}

    x, rows = operands()[0], torch.tensor([[0, 0, 1], [2, 1, 2]])
    axes = (None, 0), {"read": 0, "added": 0, "best": 0, "none": None}
    batched = func.vmap(fusec.fuse(function), *axes)
    torch.testing.assert_close(batched(x, rows), func.vmap(function, *axes)(x, rows))
    with pytest.raises(IndexError):
        batched(x, rows + 1)


def test_numbers_pick_from_each_member():
    fused, (x, _) = fusec.fuse(lambda a, p, scale: a[p : p + 2] * scale), operands()
    for start in (0, 1):
        got = func.vmap(fused, (1, None, None))(x, start, start + 2.0)
        torch.testing.assert_close(got, x[start : start + 2].T * (start + 2))
    assert func.vmap(fused, (1, None, None))(x[:, :0], 0, 1.0).shape == (0, 2)


def test_the_language_and_a_modules_parameters_are_transformed():
    x, w = operands()
    program = fusec.compile("def f(double(K) X, double(K, N) W) -> (Y) { Y(n) +=! X(k) * W(k, n) }")
    module = torch.nn.Linear(4, 2).double()
    parameters = dict(module.named_parameters())
    fused = fusec.fuse(lambda a: module(a).tanh())

    class Holder(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.inner, self.function = module, lambda a: function(a)

        def forward(self, a):
            return self.function(a).sum()

    def per_sample(function):
        holder, named = Holder(function), {f"inner.{name}": value for name, value in parameters.items()}
        return func.vmap(func.grad(lambda p, a: func.functional_call(holder, p, (a,))), (None, 0))(named, x)

    with interpreting():
        torch.testing.assert_close(func.vmap(program, (0, None))(x, w), x @ w)
        torch.testing.assert_close(per_sample(fused), per_sample(lambda a: module(a).tanh()))


def test_a_function_is_first_traced_under_a_transform():
    class Holder:
        def __init__(self, value):
            self.value = value

        @property
        def doubled(self):
            return self.value * 2

    def function(holder):
        made = torch.nn.functional.softplus(holder.doubled) * torch.arange(4.0).cos() + torch.tensor(2.0)
        return (made * holder.value.sin()).sum()

    def per_row(f):
        return func.vmap(func.grad(lambda row: f(Holder(row))))(operands()[0])

    with interpreting():
        torch.testing.assert_close(per_row(fusec.fuse(function)), per_row(function))


def test_dual_tensors_get_tangents_and_gradients():
    (x, w), function = operands(), FUNCTIONS["layer"]
    fused = fusec.fuse(function)
    w.requires_grad_()

    def run(f):
        f(x, w)
        with forward_ad.dual_level():
            primal, tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w))
        return primal, tangent, torch.autograd.grad(tangent.sum(), w)

    with interpreting():
        torch.testing.assert_close(run(fused), run(function))


def test_a_numpy_operand_is_kept_for_the_gradient():
    (x, _), weights = operands(), np.ones(4)
    _, pullback = func.vjp(lambda a: fusec.einsum("ij,j->", a, weights), x)
    weights += 1
    torch.testing.assert_close(pullback(torch.ones((), dtype=x.dtype))[0], torch.ones_like(x))


def test_what_cannot_be_transformed_is_refused_by_name():
    x, w = operands()
    with pytest.raises(fusec.FusecError, match="functionalize"):
        func.functionalize(lambda a: fusec.einsum("ij->i", a))(x)
    with pytest.raises(fusec.FusecError, match="out="):
        func.vmap(lambda a: fusec.einsum("j,jk->k", a, w, out=w[0].clone()))(x)
    with pytest.raises(fusec.FusecError, match="writes to an argument"):
        func.vmap(fusec.fuse(lambda a: a.mul_(2)))(x)
    torch.testing.assert_close(x, operands()[0])
