"""PyTorch's graphs hold a call for many sizes, and its exported programs hold the chain itself."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import fusec
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")
from torch.export import Dim  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from fusec.integrations.torch import operators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

RELEASED = Path(__file__).parents[1] / "released" / "chain-format-1.json"
ROWS = torch.tensor([2, 0, 2])
BATCH = ({0: Dim("batch")},)
row_sums = fusec.compile("y(b) +=! x(b, k) * x(b, k)")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Model(torch.nn.Module):
    """It calls fusec in all three ways."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 3))
        self.layers = fusec.fuse(torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh()))

    def forward(self, x):
        y = self.layers(fusec.einsum("bi,ij->bj", x, self.weight))
        parts = centred(y, 0.5)
        return row_sums(parts["centred"]) + parts["mean"].sum()


@fusec.fuse
def centred(x, scale):
    return {"centred": (x - x.mean(0)) * scale, "mean": x.mean(0)}


def of_every_node(x, rows):
    """The function in the released file."""
    y = x.index_add(1, rows, x[:, rows].relu()) * torch.tensor([1.5, -2.0, 0.25, 4.0])
    y[:, rows[:1]] = -0.0
    return torch.where(y > 1, y, -torch.inf).softmax(0).nan_to_num() + y.mean(0).detach(), y.tril().flip(0).amax(1)


def calls_in(graph):
    return [node for node in graph.nodes if node.target is torch.ops.fusec.call.default]


def assert_alike(got, function, x, *others):
    """Compares the values and the gradients."""
    x = x.clone().requires_grad_()
    results = [torch.utils._pytree.tree_leaves(each(x, *others)) for each in (got, function)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*[torch.autograd.grad(sum(y.sin().sum() for y in each), x) for each in results])


@pytest.fixture(autouse=True)
def without_kernels(request):
    with nullcontext() if "tier" in request.fixturenames else interpreting():
        yield


def test_a_changing_batch_is_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(model := Model(), backend="aot_eager", dynamic=True, fullgraph=True)
    assert_alike(compiled, model, torch.randn(7, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (2, 3, 4, 5, 6, 8, 9, 10, 300):
            assert_alike(compiled, model, torch.randn(batch, 4))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: torch.cat([x, y]), "[n + m, k] [] or [m + n, k] []"),
        (lambda x, y: x.reshape(-1), "[n*k] [] or [k*n] []"),
        (lambda x, y: torch.nn.functional.pad(x, (1, 2)), "[n, k + 3] []"),
        (lambda x, y: x[:100] * 2, "[n, k] [n <= 100]"),
        (lambda x, y: x[:6] * 2, "[6, k] [n >= 6]"),
        (lambda x, y: x[::2] * 2, "[4, k] [Eq(n, 8)]"),
        (lambda x, y: x.diagonal() * 2, "[5] [Eq(k, 5), n >= 5]"),
        (lambda x, y: (x * 2, len(x)), "[8, k] [Eq(n, 8)]"),
    ],
)
def test_shapes_are_symbolic_where_they_are_known(function, expected):
    fused, examples = fusec.fuse(function), (torch.ones(8, 5), torch.ones(3, 5))
    graph = make_fx(lambda x, y: fused(x, y), tracing_mode="symbolic")(*examples).graph
    x, y = [node.meta["val"] for node in graph.nodes if node.op == "placeholder"]
    letters = {str(each.node._expr): letter for each, letter in zip((*x.shape, y.shape[0]), "nkm")}
    found = [calls_in(graph)[0].meta["val"][0].shape, [each.expr for each in x.fake_mode.shape_env.guards]]
    assert re.sub(r"s\d+", lambda name: letters[name[0]], f"{[*found[0]]} {found[1]}") in expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:1] * 2 if len(x) == 37 else x * 2,
        lambda x: x.double() if len(x) == 37 else x.float(),
        lambda x: (x * 2, len(x) == 37),
    ],
)
def test_a_result_that_the_graph_does_not_expect_is_an_error(function):
    fused = fusec.fuse(function)
    graph = make_fx(lambda x: fused(x), tracing_mode="symbolic")(torch.ones(8, 5))
    torch.testing.assert_close(graph(torch.ones(36, 5)), function(torch.ones(36, 5)))
    with pytest.raises(fusec.FusecError, match="dynamic=False"):
        graph(torch.ones(37, 5))
    make_fx(lambda x: fused(x))(torch.ones(37, 5))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_a_dynamic_batch(strict):
    model = Model()
    program = torch.export.export(model, (torch.randn(6, 4),), dynamic_shapes=BATCH, strict=strict)
    assert [json.loads(node.args[0])["version"] for node in calls_in(program.graph)] == [1] * 4
    for batch in (6, 1, 2, 40):
        assert_alike(program.module(), model, torch.randn(batch, 4))


def test_a_saved_program_runs_in_another_process(tmp_path, monkeypatch):
    model, x = Model(), torch.randn(9, 4, requires_grad=True)
    torch.export.save(torch.export.export(model, (torch.randn(6, 4),), dynamic_shapes=BATCH), tmp_path / "model.pt2")
    torch.save((x, model(x), torch.autograd.grad(model(x).sum(), x)), tmp_path / "values.pt")
    script = """if True:
        import fusec, sys
        assert "torch" not in sys.modules
        import torch
        x, result, gradients = torch.load("values.pt")
        loaded = torch.export.load("model.pt2").module()
        torch.testing.assert_close((loaded(x), torch.autograd.grad(loaded(x).sum(), x)), (result, gradients))
    """
    monkeypatch.setenv("FUSEC_JIT", "background")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i=2: x[:, i : i + 2] * x[:, i - 1, None],
        lambda x: (x * (1 + 2j)).abs() + (x.half() * 1.5).float(),
        lambda x: x[-1] + x[1:].sum(0),
        lambda x: x.abs() * x.detach() * torch.tensor([1.0, 2.0, 3.0, 4.0]).exp(),
    ],
)
def test_a_stored_chain_is_the_function(function):
    program = torch.export.export(Calling(fusec.fuse(function)), (torch.ones(6, 4),), dynamic_shapes=({0: Dim.AUTO},))
    assert_alike(program.module(), function, torch.randn(11, 4).round())


def test_an_exported_program_computes_a_parametrised_weight():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 3))
    program = torch.export.export(Calling(fusec.fuse(layer)), (torch.ones(6, 4),)).module()
    with torch.no_grad():
        for each in layer.parameters():
            each.copy_(each.sin())
    program.load_state_dict({f"function.{name}": each for name, each in layer.state_dict().items()})
    assert_alike(program, layer, torch.randn(6, 4))


def test_numbers_out_and_options_are_stored():
    picking = fusec.fuse(lambda x, i, scale: x[:, i : i + 2] * scale, memory_limit="1 GiB", precision="tf32")

    def update(x):
        total = picking(x, 1, 2.5)
        fusec.einsum("bi,bj->bj", x, x[:, :2], beta=2, out=total, optimize=[(0, 1)])
        return total

    program, x = torch.export.export(Calling(update), (torch.ones(6, 4),), dynamic_shapes=BATCH), torch.randn(9, 4)
    torch.testing.assert_close(program.module()(x), update(x))
    options = operators.site_named(calls_in(program.graph)[0].args[0]).dispatcher.options
    assert (options.precision, options.memory_limit.bytes) == ("tf32", 1 << 30)


@pytest.mark.parametrize("function", [lambda x: x * 2 if x.shape[0] == 37 else x + 1, lambda x: x[:1000].sum(0)])
def test_a_size_that_the_chain_may_treat_specially_is_not_dynamic(function):
    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(Calling(fusec.fuse(function)), (torch.ones(6, 4),), dynamic_shapes=BATCH)


@pytest.mark.parametrize("function", [lambda x: x.var(0), lambda x: x[-1] * 2])
def test_a_size_that_is_too_small_for_a_stored_chain_is_refused(function):
    program = torch.export.export(Calling(fusec.fuse(function)), (torch.ones(6, 4),), dynamic_shapes=BATCH)
    with pytest.raises(fusec.FusecError, match="size of 0"):
        program.module()(torch.ones(0, 4))


def test_a_symbolic_size_as_a_number_is_refused_by_name():
    divided = fusec.fuse(lambda x, n: x @ x.T / n)
    with pytest.raises(fusec.FusecError, match="a symbolic size"):
        torch.export.export(Calling(lambda x: divided(x, x.shape[0])), (torch.ones(6, 4),), dynamic_shapes=BATCH)


@pytest.mark.usefixtures("tier")
def test_the_first_format_is_still_read():
    def loaded(x, rows):
        return torch.ops.fusec.call(RELEASED.read_text(), [x, rows])

    assert_alike(loaded, of_every_node, torch.linspace(-3, 5, 28).reshape(7, 4).sin() * 3, ROWS)
    with pytest.raises(IndexError):
        loaded(torch.ones(7, 4), ROWS + 2)
    with pytest.raises(fusec.FusecError, match=r"needs shape \(7, 4\)"):
        loaded(torch.ones(7, 5), ROWS)
    with pytest.raises(fusec.FusecError, match="stored for arrays of float32"):
        loaded(torch.ones(7, 4).double(), ROWS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "upgrade fusec"),
        ("fusec-chain", "other", "not one of fusec's"),
        ("}", "", "damaged"),
        ('"multiply"', '"system"', "damaged"),
        ('"apply","add","float32"', '"apply","add","float"', "damaged"),
        ('"reducer":"add"', '"reducer":"x;y"', "damaged"),
        ('"read",0,[[0,', '"read",0,[[9,', "out of bounds"),
        ('"read",0', '"read",-1', "refers to nothing"),
        ('"precision":"full"', '"precision":"low"', "damaged"),
    ],
)
def test_a_damaged_or_newer_chain_is_refused(old, new, message):
    with pytest.raises(fusec.FusecError, match=message):
        torch.ops.fusec.call(RELEASED.read_text().replace(old, new), [torch.ones(7, 4), ROWS])


def test_the_operators_pass_opcheck():
    x, total = torch.randn(6, 4, requires_grad=True), torch.zeros(6, 6)
    graph = make_fx(lambda x: fusec.einsum("ik,jk->ij", x, x, order="F"))(x).graph
    torch.library.opcheck(torch.ops.fusec.call, (calls_in(graph)[0].args[0], [x, x.detach().clone()]))
    graph = make_fx(lambda x, y: fusec.einsum("ik,jk->ij", x, x, beta=2, out=y))(x := x.detach(), total).graph
    name = next(node.args[0] for node in graph.nodes if node.target is torch.ops.fusec.call_into.default)
    torch.library.opcheck(torch.ops.fusec.call_into, (name, [x, x.clone()], [total]))


def test_meta_tensors_give_meta_results():
    with torch.device("meta"):
        model, x = Model(), torch.empty(6, 4, requires_grad=True)
    (result := model(x)).sum().backward()
    assert [(each.is_meta, each.shape) for each in (result, x.grad)] == [(True, (6,)), (True, (6, 4))]
    assert fusec.einsum("ij->ji", x.detach(), out=(out := torch.empty(4, 6, device="meta"))) is out
