"""PyTorch's modes hold on each call, and its tracers see each call."""

import contextlib

import numpy as np
import pytest

import fusec

torch = pytest.importorskip("torch")
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


@pytest.fixture
def x(device):
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch.tensor([[1.0, 2.0], [-3.0, 1 + 2**-12]], device=device.name)


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def float64_by_default():
    return setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64)


QUESTIONS = {
    "gradients": (lambda x: torch.is_grad_enabled(), torch.no_grad),
    "by_another_name": (lambda x, ask=torch.is_grad_enabled: ask(), torch.no_grad),
    "inference": (lambda x: torch.is_inference_mode_enabled(), torch.inference_mode),
    "autocast": (lambda x: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
    "dtype": (lambda x: torch.get_default_dtype() == torch.float32, float64_by_default),
    "threads": (
        lambda x: torch.get_num_threads() == 5,
        lambda: setting(torch.get_num_threads, torch.set_num_threads, 5),
    ),
    "flag": (lambda x: torch.backends.cudnn.benchmark, lambda: torch.backends.cudnn.flags(benchmark=True)),
}


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize("name", QUESTIONS)
@pytest.mark.usefixtures("tier")
def test_a_mode_is_read_on_each_call(x, name):
    question, mode = QUESTIONS[name]
    fused = fusec.fuse(function := lambda x: x * (2 if question(x) else 3))
    results = set()
    for context in (contextlib.nullcontext, mode) * 2:
        with context():
            for _ in range(3):
                result = fused(x)
                assert torch.equal(result, function(x))
        results.add(result[0, 0].item())
    assert results == {2, 3}


def curious(x):
    with torch.no_grad():
        inside = torch.is_grad_enabled()
    return (
        x * x * (1 + torch.is_grad_enabled() + 2 * x.requires_grad + 4 * inside + 8 * isinstance(x.shape, torch.Size))
    )


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.usefixtures("tier")
def test_autograd_does_not_change_what_the_function_sees(x, is_compiled):
    fused = fusec.fuse(curious)
    call = torch.compile(lambda x: fused(x), backend="aot_eager") if is_compiled else fused
    assert torch.equal(call(x), curious(x))
    result = call(x.requires_grad_())
    torch.testing.assert_close((result, *torch.autograd.grad(result.sum(), x)), (curious(x), 24 * x))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.usefixtures("tier")
def test_gradients_are_traced_under_the_modes_of_their_call(x, is_compiled):
    def function(x):
        return x * (1 + torch.is_autocast_enabled(x.device.type) + 2 * (torch.get_default_dtype() == torch.float64))

    fused = fusec.fuse(function)
    call = torch.compile(lambda x: fused(x), backend="aot_eager", fullgraph=True) if is_compiled else fused
    with torch.autocast(x.device.type), float64_by_default():
        result = call(x.requires_grad_())
    torch.testing.assert_close((result, *torch.autograd.grad(result.sum(), x)), (4 * x, torch.full_like(x, 4)))


@pytest.mark.usefixtures("tier")
def test_one_tensor_that_is_given_twice_to_a_compiled_graph(x):
    fused = fusec.fuse(lambda a, b: a * b * (2 if a is b else 3))
    compiled = torch.compile(lambda a, b: fused(a, b), backend="aot_eager", fullgraph=True)
    x.requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(compiled(x, x).sum(), x)[0], 4 * x)
    torch.testing.assert_close(compiled(x, x.detach().clone()), 3 * x * x)


@pytest.mark.parametrize("change", ["torch.set_num_threads(1)", "torch.manual_seed(0)", "torch.get_rng_state()"])
def test_other_state_of_pytorch_is_refused(change):
    with pytest.raises(fusec.FusecError, match="may change between calls"):
        fusec.fuse(eval(f"lambda x: ({change}, x)[1]"))(torch.ones(2))


class Model(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight.clone())

    @fusec.fuse
    def scaled(self, x, scale):
        return x * self.weight * scale + torch.arange(2, device=x.device), x.sum()

    def forward(self, x):
        y, total = self.scaled(fusec.einsum("ij,jk->ik", x, x), 0.5)
        return y + total


TRACERS = {
    "make_fx": lambda model, x: make_fx(model)(x),
    "before_dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "fake": lambda model, x: make_fx(model, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
    "symbolic": lambda model, x: make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
    "jit": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACERS)
@pytest.mark.usefixtures("tier")
def test_a_tracer_records_even_a_warm_call(x, name):
    if name == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch no longer has torch.jit.trace")
    model, other = Model(x), (2 * x).requires_grad_()
    with torch.no_grad():
        for _ in range(3):
            model(x)
    result, want = TRACERS[name](model, x)(other), model(other)
    torch.testing.assert_close(result, want)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), other), torch.autograd.grad(want.sum(), other))


@pytest.mark.usefixtures("tier")
def test_a_call_with_out_is_recorded(x):
    def update(x, total):
        fusec.einsum("ij,jk->ik", x, x, beta=2, out=total)
        return total + 1

    graph, total = make_fx(update)(x, x.clone()), torch.ones_like(x)
    torch.testing.assert_close(graph(2 * x, total), 4 * x @ x + 3)
    torch.testing.assert_close(total, 4 * x @ x + 2)


@pytest.mark.usefixtures("tier")
def test_modes_that_only_watch_change_nothing(x):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen, model = [], Model(x)
    want = model(x), *torch.autograd.grad(model(x).sum(), model.weight)
    for mode in (FlopCounterMode(display=False), Watching(), torch.device(x.device)):
        with mode:
            got = model(x), *torch.autograd.grad(model(x).sum(), model.weight)
        torch.testing.assert_close(got, want)
    assert seen.count("fusec.call.default") >= 2


def test_fake_tensors_give_fake_results():
    with FakeTensorMode():
        fake = torch.ones(5, 3)
        assert fusec.einsum("ij,kj->ik", fake, fake).shape == (5, 5)
        with pytest.raises(fusec.FusecError):
            fusec.compile("ij->i").plan(fake)
    assert type(fusec.fuse(lambda a: a.sum(0))(fake)) is type(fake)


def calling(function):
    return lambda a: function(a)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("tier")
def test_other_tracers_are_refused(x):
    fused = fusec.fuse(lambda a: (a * a).sum())
    for function in (fused, lambda a: fusec.einsum("...i,...i->", a, a)):
        with pytest.raises(fusec.FusecError):
            torch.fx.symbolic_trace(calling(function))
    constant = torch.func.grad(lambda a: (a * fused(x)).sum())(x)
    torch.testing.assert_close(constant, fused(x).expand(2, 2))


@pytest.mark.usefixtures("tier")
def test_second_derivatives_pass_zeros_that_have_no_memory(x):
    def second(einsum):
        (first,) = torch.autograd.grad(einsum("ij,kj->ik", x, x).abs().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    x.requires_grad_()
    torch.testing.assert_close(second(fusec.einsum), second(torch.einsum))
    zeros = torch._efficientzerotensor((2, 2), device=x.device)
    assert np.array_equal(fusec.fuse(lambda a: a + 1)(zeros).cpu(), np.ones((2, 2)))


def dual(x):
    return torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))


CHANGES = {
    "conjugated": lambda x: x.conj(),
    "negated": lambda x: x._neg_view(),
    "transposed": lambda x: x.T,
    "narrower": lambda x: x.to(torch.complex64),
    "copied": lambda x: x * 3,
    "shorter": lambda x: x[:1],
    "zeros": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    "tracked": lambda x: x.clone().requires_grad_(),
    "dual": dual,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_shortcut_notices_any_change_of_a_tensor(x, name):
    x = (x * (1 + 2j)).to(torch.complex128)
    fused = fusec.fuse(function := lambda a, b: a * 2 + b)
    for _ in range(20):
        fused(x, x)
    with torch.autograd.forward_ad.dual_level() if name == "dual" else contextlib.nullcontext():
        result, expected = (each(x, CHANGES[name](x)) for each in (fused, function))
        assert torch.equal(result, expected) and result.requires_grad == expected.requires_grad
        assert (torch.autograd.forward_ad.unpack_dual(result).tangent is not None) == (name == "dual")


def test_a_shortcut_that_was_made_without_gradients_notices_them(x):
    fused = fusec.fuse(lambda a: a * 2)
    x.requires_grad_()
    with torch.no_grad():
        assert not any(fused(x).requires_grad for _ in range(20))
    assert fused(x).requires_grad


@pytest.mark.parametrize("name", ["conjugated", "negated"])
def test_a_shortcut_that_was_made_within_a_dispatch_mode_notices_a_lazy_view(x, name):
    fused, x, results = fusec.fuse(lambda a: a * 2), x * (1 + 2j), []
    changed = CHANGES[name](x)

    class Calling(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results.extend([fused(each) for each in [x] * 20 + [changed]])
            return function(*args, **kwargs or {})

    with Calling():
        torch.ones(1)
    assert torch.equal(results[-1], changed * 2)
