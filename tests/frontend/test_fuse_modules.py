"""PyTorch's modules, fused as they are."""

import copy
import pickle

import numpy as np
import pytest

import fusec
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")
nn, prune = torch.nn, pytest.importorskip("torch.nn.utils.prune")


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), Scaled(4, 4)])
        self.head = nn.Sequential(nn.Tanh(), nn.Linear(4, 4, bias=False))
        self.gains = nn.ParameterDict({"a": nn.Parameter(torch.rand(4))})
        self.register_buffer("shift", torch.rand(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        decay = sum(each.square().sum() for each in self.head.parameters())
        return self.head(x) * self.gains["a"] + self.shift * (2 if self.training else 3) + decay


@pytest.fixture(autouse=True)
def without_compiling():
    with interpreting():
        yield


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Model().double()


X = torch.linspace(-1, 1, 8, dtype=torch.float64).reshape(2, 4)


@pytest.mark.parametrize("wrap", [fusec.fuse, lambda model: fusec.fuse(lambda x: model(x))])
def test_no_change_to_a_module_is_missed(model, wrap):
    fused, hooks = wrap(model), []
    changes = [
        lambda: None,
        model.eval,
        lambda: model.shift.add_(1),
        lambda: setattr(model.layers[0], "weight", nn.Parameter(torch.eye(4, dtype=X.dtype))),
        lambda: setattr(model.layers[1], "bias", None),
        lambda: model.layers.append(nn.ReLU()),
        lambda: model.head.__setitem__(0, nn.Sigmoid()),
        lambda: hooks.append(model.head.register_forward_hook(lambda module, args, result: result * 3)),
        lambda: model.register_forward_pre_hook(lambda module, args: args[0] + 1),
        lambda: hooks.pop().remove(),
        lambda: nn.utils.parametrizations.weight_norm(model.layers[0]),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            torch.testing.assert_close(fused(X), model(X))


def test_training_through_the_wrapper(model):
    twin, losses = copy.deepcopy(model), {}
    for each in (fusec.fuse(model), twin):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := each(X).square().mean()).backward()
            optimizer.step()
            losses.setdefault(each is twin, []).append(loss.detach())
    torch.testing.assert_close(losses[False], losses[True])
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("autocast", [False, True])
def test_a_stock_transformer_layer_trains_as_it_does_eagerly(autocast):
    torch.manual_seed(0)
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(2, 3, 8)
    twin, target, losses = copy.deepcopy(layer), torch.randn(2, 3, 8), []
    for each in (fusec.fuse(layer), twin):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=autocast):
                loss = (each(x) - target).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[:3] == pytest.approx(losses[3:], rel=1e-2 if autocast else 1e-5)
    assert losses[2] < 0.95 * losses[0]


def test_the_backward_pass_gets_the_module_as_it_was(model):
    want = torch.autograd.grad(model(X).sum(), parameters := [*model.parameters()])
    result = fusec.fuse(model)(X)
    model.eval().head[0] = nn.ReLU()
    del model.layers[1]
    torch.testing.assert_close(torch.autograd.grad(result.sum(), parameters), want)


def test_the_wrapper_stands_in_for_the_module(model):
    fused = fusec.fuse(model)
    assert isinstance(fused, nn.Module)
    assert (fused.eval() is fused, model.training, fused.head is model.head) == (True, False, True)
    outer = nn.Sequential(fused, nn.Tanh()).train()
    assert model.training
    assert [*outer.state_dict()] == [f"0.{name}" for name in model.state_dict()]
    outer.load_state_dict(outer.state_dict())
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert other.head is not model.head
        torch.testing.assert_close(other(X), model(X))
    torch.testing.assert_close(fusec.fuse(outer)(X), model(X).tanh())
    torch.testing.assert_close(fused.float()(X.float()), model(X.float()))


def test_tensors_that_only_objects_hold(model):
    fused = fusec.fuse(lambda batch: model.head(batch["x"]).sum(dim=0) * batch["x"].is_contiguous())
    torch.testing.assert_close(fused({"x": X}), model.head(X).sum(0))


def test_what_a_module_cannot_do_is_refused(model):
    norm = nn.BatchNorm1d(4, momentum=None).double()  # which asks for the value of its count
    with pytest.raises(fusec.FusecError, match=r"line \d.*not known while tracing"):
        fusec.fuse(lambda x: norm(x))(X)
    assert norm.num_batches_tracked == 0
    model.head.register_full_backward_hook(lambda *_: None)
    with pytest.raises(fusec.FusecError, match="backward hooks"):
        fusec.fuse(model)(X)


def assert_trains_alike(make, *changes):
    """A fused module and an eager twin agree on results, gradients and buffers, before and after each change."""
    twins = [(torch.manual_seed(0), make().double())[1] for _ in range(2)]
    calls = fusec.fuse(twins[0]), twins[1]
    for change in (lambda module: None, *changes):
        for _ in range(2):
            seen = []
            for module, call in zip(twins, calls):
                change(module), module.zero_grad()
                (result := call(X)).square().sum().backward()
                seen.append([result, *module.buffers(), *[each.grad for each in module.parameters()]])
                torch.optim.SGD(module.parameters(), lr=0.01).step()
            torch.testing.assert_close(*seen)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
)
def test_a_weight_that_is_computed_on_each_use(wrap):
    def make():
        return nn.Sequential(layer := wrap(nn.Linear(4, 4)), nn.Dropout(0.0), layer)

    assert_trains_alike(make, nn.Module.eval, nn.Module.train)


def test_a_property_runs_in_the_functions_modes():
    class Squared(nn.Linear):
        @property
        def square(self):
            return self.weight @ self.weight

        @torch.autocast("cpu", enabled=False)
        def forward(self, x):
            with torch.no_grad():
                fixed = self.square
            return x @ fixed @ self.square

    assert_trains_alike(lambda: Squared(4, 4, bias=False))


@pytest.mark.parametrize("convert", ["from_numpy", "as_tensor", "tensor"])
def test_tensors_of_numpys_arrays(convert):
    table = np.arange(4.0)
    fused = fusec.fuse(lambda x: x * getattr(torch, convert)(table).float())
    for _ in range(2):
        torch.testing.assert_close(fused(X), X * torch.tensor(table))
        table += 1


def test_a_function_with_its_own_backward_is_refused():
    class Rounding(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, gradient: gradient)

    with pytest.raises(fusec.FusecError, match="Rounding has its own backward"):
        fusec.fuse(lambda x: Rounding.apply(x))(X)


def test_a_hot_call_notices_each_change_to_a_module(model, monkeypatch):
    fused = fusec.fuse(model)
    changes = [
        lambda: setattr(model, "shift", model.shift + 1),
        lambda: setattr(model, "shift", model.shift[:1]),
        lambda: vars(model).update(shift=5.0),
        lambda: monkeypatch.setattr(Model, "shift", property(lambda self: 7.0), raising=False),
        model.eval,
    ]
    with torch.no_grad():
        for change in changes:
            for _ in range(14):
                fused(X)
            change()
            torch.testing.assert_close(fused(X), model(X))
    with pytest.raises(fusec.FusecError, match="positional"):
        fused(X, X)


def test_a_recurrent_network_whose_weights_are_swapped():
    network = nn.GRU(4, 2).double()
    fused = fusec.fuse(lambda x: network(x)[0])
    for _ in range(2):
        torch.testing.assert_close(fused(X), network(X)[0])
        network.load_state_dict(nn.GRU(4, 2).double().state_dict(), assign=True)
