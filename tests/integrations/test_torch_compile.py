"""Under torch.compile, calls that read modules, closures and objects are operators of one graph, and never stale."""

import copy
import gc
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import pytest

import fusec
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Compiled:
    """A compiled function, with the number of fusec's operators in each graph that it has needed."""

    def __init__(self, function, fullgraph=True, **options):
        self.graphs = []
        self.function = torch.compile(function, backend=self._backend, fullgraph=fullgraph, **options)

    def _backend(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # which may have the trace restarted
        self.graphs.append(sum("fusec.call" in str(node.target) for node in graph.graph.nodes))
        return compiled

    def __call__(self, *args):
        return self.function(*args)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """The kernels are those of any other call, so none is compiled here."""
    torch.compiler.reset()
    with interpreting():
        yield


@pytest.fixture
def x():
    return torch.randn(4, 3)


def assert_same(got, want, *leaves):
    torch.testing.assert_close(got, want)
    if leaves:
        torch.testing.assert_close(torch.autograd.grad(got.sum(), leaves), torch.autograd.grad(want.sum(), leaves))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        self.weight, self.scale = nn.Parameter(torch.randn(3)), 0.5
        self.register_buffer("shift", torch.randn(3))

    @property
    def doubled(self):
        return 2 * self.weight

    def forward(self, x):
        rows, _ = x.shape
        y = F.silu(self.layers(x)) * self.doubled * self.scale
        return y + self.shift if self.training else y.reshape(rows, 3)


class FusedForward(Block):
    forward = fusec.fuse(Block.forward)


class FusedMethod(Block):
    inner = fusec.fuse(Block.forward)

    def forward(self, x):
        return self.inner(x)


class FusedTwice(FusedMethod):
    @fusec.fuse
    def forward(self, x):
        return super().forward(x)


def fused_block():
    return fusec.fuse(Block())


@pytest.mark.parametrize("make", [fused_block, FusedForward, FusedMethod, FusedTwice])
def test_a_module_is_one_operator_and_its_instances_share_the_graph(make, x):
    compiled = Compiled(lambda module, x: module(x))
    for module in (make(), make()):
        assert_same(compiled(module, x), Block.forward(module, x), *module.parameters())
    assert compiled.graphs == [1]


def test_a_module_whose_forward_is_fused_can_be_compiled_itself(x):
    compiled = Compiled(module := FusedForward())
    assert_same(compiled(x), Block.forward(module, x))
    assert compiled.graphs == [1]
    assert module.forward.__func__ is FusedForward.forward


def test_a_compiled_module_follows_each_change(x):
    compiled = Compiled(module := fused_block())
    changes = [
        lambda: None,
        lambda: setattr(module, "weight", nn.Parameter(torch.randn(3))),
        lambda: setattr(module, "shift", torch.randn(3)),
        lambda: setattr(module, "scale", 1.5),
        module.eval,
        lambda: module.layers.append(nn.Sigmoid()),
    ]
    for change in changes:
        change()
        assert_same(compiled(x), Block.forward(module, x), module.weight)
    assert compiled.graphs == [1] * 4


def test_the_hooks_of_a_fused_module_run_once(x):
    module = Block()
    module.register_forward_hook(lambda module, args, result: result + 1)
    compiled = Compiled(nn.Sequential(fusec.fuse(module)))
    assert_same(compiled(x), module(x))
    assert compiled.graphs == [1]


GLOBAL = torch.ones(3)


def test_globals_cells_and_defaults_may_be_rebound(x, monkeypatch):
    weight, default, activation = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3)), torch.tanh

    def function(x, default=default):
        return activation(x * weight + GLOBAL) * default

    fused = fusec.fuse(function)
    compiled = Compiled(lambda x: fused(x) + weight)  # which has the same cell
    assert_same(compiled(x), function(x) + weight, weight, default)
    weight = nn.Parameter(torch.randn(3))
    monkeypatch.setitem(globals(), "GLOBAL", torch.randn(3))
    assert_same(compiled(x), function(x) + weight, weight)
    assert compiled.graphs == [1]
    activation = torch.sin
    assert_same(compiled(x), function(x) + weight)
    monkeypatch.setitem(globals(), "GLOBAL", 2.0)
    assert_same(compiled(x), function(x) + weight)


def test_closures_of_one_code_share_a_graph_but_not_their_cells(x):
    def scaling(weight):
        return fusec.fuse(lambda x: x * weight)

    compiled = Compiled(lambda function, x: function(x))
    for weight in torch.randn(2, 3):
        assert_same(compiled(scaling(weight.clone()), x), x * weight)
    assert compiled.graphs == [1]


def test_a_change_by_the_compiled_code_itself_is_seen(x):
    module, factor = fused_block(), torch.ones(3)
    scaled = fusec.fuse(lambda x: x * factor)

    def step(x):
        nonlocal factor
        module.shift, factor = x[0] * 2, x[1] * 3
        return scaled(module(x))

    compiled = Compiled(step)
    assert_same(compiled(x), step(x))
    assert compiled.graphs == [2]


def test_a_change_that_the_trace_has_not_seen_runs_outside(x):
    def step(module, x):
        module.scale += 1
        return module(x) + 1

    module = fused_block()
    twin = copy.deepcopy(module)
    assert_same(Compiled(step, fullgraph=False)(module, x), step(twin, x))


@dataclass(frozen=True)
class Record:
    weight: torch.Tensor
    power: int = 2


class Pair(NamedTuple):
    weight: torch.Tensor
    power: int


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_objects_as_arguments(x, is_made_inside):
    def function(x, layer, record, pair, table):
        return layer(x) * record.weight**record.power + pair.weight * pair.power + sum(table.values()) * table["b"]

    def objects(w):
        return Record(w), Pair(w, 3), {"a": w, "b": 0.5}

    fused, layer, w = fusec.fuse(function), nn.Linear(3, 3), torch.randn(3, requires_grad=True)
    compiled = Compiled(lambda x, layer, *rest: fused(x, layer, *(objects(w + 0) if is_made_inside else rest)))
    assert_same(compiled(x, layer, *objects(w)), function(x, layer, *objects(w)), w, layer.weight)
    assert compiled.graphs == [1]


def test_a_changing_batch_needs_one_graph():
    module, product = fused_block(), fusec.compile("ij,j->i")
    compiled = Compiled(lambda x: product(module(x), module.weight), dynamic=True)
    for rows in (4, 5, 9):
        x = torch.randn(rows, 3)
        assert_same(compiled(x), Block.forward(module, x) @ module.weight, module.weight)
    assert compiled.graphs == [2]


def test_reads_that_an_extent_chooses():
    few, many = torch.randn(3), torch.randn(3)

    def function(x):
        return x * (many if len(x) == 51 else few)

    fused = fusec.fuse(function)
    compiled = Compiled(lambda x: fused(x), dynamic=True)
    for x in (torch.randn(4, 3), torch.randn(51, 3)):
        assert_same(compiled(x), function(x))


def test_a_property_with_an_effect_runs_once_in_each_call(x):
    class Counter:
        calls = 0

        @property
        def count(self):
            self.calls += 1
            return self.calls

    counter, fused = Counter(), fusec.fuse(lambda x, counter: x * counter.count)
    compiled = Compiled(lambda x: fused(x, counter) + 1, fullgraph=False)
    for calls in (1, 2):
        assert_same(compiled(x), x * calls + 1)
    assert not any(compiled.graphs)


def test_a_graph_does_not_keep_its_module(x):
    module, compiled = fused_block(), Compiled(lambda module, x: module(x))
    compiled(module, x)
    watched = weakref.ref(module.weight)
    del module
    gc.collect()
    assert watched() is None


def test_strict_export_stores_the_chain(x):
    model = nn.Sequential(fused_block())
    program = torch.export.export(model, (x,), strict=True)
    [name] = [node.args[0] for node in program.graph.nodes if "fusec.call" in str(node.target)]
    assert "fusec-chain" in name
    assert_same(program.module()(x), model(x))
