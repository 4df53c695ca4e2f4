"""Which of PyTorch's functions are traced, and the long tail of them against PyTorch."""

import inspect
import re

import numpy as np
import pytest

import fusec
from fusec.errors import FusecError, FusecIndexError
from fusec.frontend.casting import as_dtype
from fusec.frontend.modes import tensors_on
from fusec.frontend.tracing.operations.torch import names as torch_names
from tests.frontend.test_eager import rng_for
from tests.frontend.test_eager_gradients import KINKS, as_tuple, assert_none, faults_of, grids
from tests.kits import torch_cases
from tests.kits.eager_cases import lines
from tests.kits.eager_kit import differences, eagerly, function_of, unused_names
from tests.kits.interpreted import Interpreted
from tests.kits.runtime_kit import run_python

torch = pytest.importorskip("torch")
F = torch.nn.functional

CORE = torch_cases.TORCH_ELEMENTWISE + torch_cases.TORCH_ARRAYS + torch_cases.TORCH_IN_PLACE
NEWEST_SURVEYED = (2, 13)

LEFT_OUT = {
    "draws random numbers": {
        "gumbel_softmax": "x",
        **{f"fractional_max_pool2d{end}": "image, 2, 2" for end in ("", "_with_indices")},
        **{f"fractional_max_pool3d{end}": "volume, 1, 1" for end in ("", "_with_indices")},
    },
    "a step for each time": {"ctc_loss": "x, i, i[0], i[0]"},
    "kernel for one card's formats": {
        "grouped_mm": "x, y",
        **dict.fromkeys(("scaled_mm", "scaled_grouped_mm"), "x, y, v, F.ScalingType.RowWise, v, F.ScalingType.RowWise"),
    },
}
"""The functions of `torch.nn.functional` that are refused, by the reason, each with arguments to try it on."""


def long_tail(text):
    """The expression as a function of x and y."""
    if missing := [name for name in re.findall(r"\bF\.(\w+)", text) if not hasattr(F, name)]:
        pytest.skip(f"this version of PyTorch has no {missing[0]}")
    used = {name: value for name, value in torch_cases.LONG_TAIL_NAMES.items() if re.search(rf"\b{name}\b", text)}
    return function_of(f"(lambda {', '.join(used)}: {text})({', '.join(used.values())})")


def operands_for(text, dtype=torch.float64):
    """Halves of whole numbers, among which are ties and the kinks of the activations."""
    return [*torch.from_numpy(rng_for(text).integers(-6, 7, (2, 2, 4, 6)) / 2).to(dtype)]


def test_every_name_of_the_core_has_a_case():
    unnamed = unused_names(CORE, torch_names.FUNCTIONS, torch_names.ALIASES, torch_names.PROPERTIES)
    assert not {name for name in unnamed if not name.startswith("__")}  # operators are used by their symbols


def test_each_function_of_nn_functional_is_traced_or_left_out():
    names = {
        name
        for name, value in vars(F).items()
        if inspect.isroutine(value)
        and not re.match("_|has_torch_function|assert_", name)
        and not re.match(r"typing|torch\.(overrides|_jit)", value.__module__ or "")
    }
    names -= set(re.findall(r"\bF\.(\w+)", " ".join(CORE + torch_cases.TORCH_LONG_TAIL)))
    names -= {name for group in LEFT_OUT.values() for name in group}
    if names and tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_SURVEYED:
        pytest.skip(f"this version of PyTorch adds {', '.join(sorted(names))}")
    assert not names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("text", torch_cases.TORCH_LONG_TAIL)
def test_values_dtypes_and_gradients(text):
    function, operands = long_tail(text), operands_for(text)
    faults = [differences(Interpreted(function)(*operands), function(*operands), ulps=1e3, scale=1.0)]
    faults += faults_of(function, operands, rng_for(text), order=1)
    for dtype, is_autocast in [(torch.bfloat16, False), (torch.float32, True)]:
        operands = operands_for(text, dtype)
        with torch.autocast("cpu", torch.bfloat16, is_autocast):
            if (want := eagerly(function, *operands)) is not None:  # a CPU lacks some kernels for halves
                scale = float(as_tuple(want)[0].nan_to_num(0, 0, 0).max()) + 1
                got = Interpreted(function)(*operands)
                faults.append(differences(got, want, ulps=16, scale=scale, precision=as_dtype(torch.bfloat16)))
    assert_none(faults)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        *((text, torch.float32) for text in ("F.layer_norm(x, (6,))", "F.softplus(x)", "x.cumsum(0)", "x.norm(1)")),
        *((text, torch.float32) for text in ("F.cross_entropy(x, i)", "F.normalize(x)", "F.mse_loss(x, y)")),
        ("F.interpolate(x, 3)", torch.float32),
        *((text, torch.float16) for text in ("F.conv1d(x.float(), y)", "F.elu(x)", "F.prelu(x.float(), v.float())")),
        ("F.scaled_dot_product_attention(x.float(), y, y)", torch.float16),
    ],
)
def test_autocast_on_a_card(text, dtype):
    torch.set_autocast_enabled("cuda", True)
    try:
        with tensors_on("cuda"):
            result = Interpreted(long_tail(text))(*operands_for(text, torch.float16))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert as_dtype(result.dtype) is as_dtype(dtype)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"F.{name}({arguments})", f"{reason}.*: .*outside")
            for reason, group in LEFT_OUT.items()
            for name, arguments in group.items()
        ),
        ("F.dropout(x)", "draws random numbers: .* p=0 or eval mode"),
        ("F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)", "draws random numbers"),
        ("F.rrelu(x, training=True)", "draws random numbers"),
        ("F.one_hot(i)", "without num_classes"),
        ("x.topk(2)", "topk cannot be traced, since it sorts"),
        ("x.nonzero()", "depends on the values"),
        ("torch.linalg.inv(x[..., :4])", "a solver"),
        ("torch.special.zeta(x, y)", "special function"),
        ("x.tolist()", "needs a tensor's values"),
        ("x.stride()", "lies in memory"),
        ("x * x.get_device()", "get_device cannot be traced"),
        ("(x * 1).unsqueeze_(0)", "use the form that makes a view"),
        ("F.layer_norm(x, (4,))", "does not fit the shape"),
        ("F.conv1d(x, y.mT)", "do not fit an input"),
    ],
)
def test_refusals_give_the_reason(text, message):
    with pytest.raises(FusecError, match=f"line 1.*{message}"):
        Interpreted(long_tail(text))(*operands_for(text))


@pytest.mark.parametrize(
    "text",
    ["F.embedding(i - 9, x[0])", "F.cross_entropy(x, i + 4)", "F.one_hot(i + 2, 2)", "x.gather(1, i[:, None] - 9)"],
)
def test_subscripts_are_checked(text):
    with pytest.raises(FusecIndexError, match="out of range"):
        Interpreted(long_tail(text))(*operands_for(text))


@pytest.mark.parametrize(
    "text",
    lines("""
F.elu(x, 0.5); F.celu(x, 2); F.softplus(x, 2, 2); x.logit(0.5); torch.special.entr(x); torch.xlogy(x, y)
torch.special.xlog1py(x, y); torch.polar(x, y); F.binary_cross_entropy(x.clamp(0, 1), y.clamp(0, 1), reduction="none")
F.kl_div(x, y, reduction="none")
"""),
)
def test_derivatives_at_poles_and_on_kinks(text):
    faults = [*faults_of(function_of(text), grids(text, KINKS), rng_for(text), order=2)]
    assert len(faults) == 2 + 3
    assert_none(faults)


def test_a_nan_reaches_the_gradient_of_a_robust_loss():
    x, y = torch.tensor([[torch.nan, 0.5, 3], [0, 0, 0]])
    assert_none(faults_of(function_of("F.huber_loss(x, y)"), (x, y), rng_for(""), order=1))


@pytest.mark.parametrize("write", ["t.copy_(y)", "t.zero_()", "operator.setitem(t, slice(None), y)"])
def test_what_is_wholly_overwritten_has_a_gradient_of_zeros(write):
    x, y = (each.requires_grad_() for each in operands_for(write))
    fusec.fuse(function_of(f"(t := x * 2, {write}, t + y)[2]"))(x, y).sum().backward()
    assert x.grad.equal(torch.zeros_like(x))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [3, 7, 13])
def test_interpolation_spreads_a_nan_to_neighbours_of_weight_zero(mode, size):
    function = function_of(f"F.interpolate(x, {size}, mode={mode!r}, align_corners=True)")
    x = torch.arange(49.0).double().repeat(49, 1).fill_diagonal_(torch.nan).view(1, 49, 7, 7)
    assert not differences(Interpreted(function)(x, None), function(x, None), ulps=100, scale=50.0)


def test_a_distribution_validates_its_arguments_on_each_call():
    function, (x, y) = function_of("torch.distributions.Normal(x, y, True).log_prob(x * y)"), operands_for("")
    traced = Interpreted(function)
    assert not differences(traced(x, y.exp()), function(x, y.exp()), scale=1.0)
    with pytest.raises(ValueError, match="outside its distribution's domain"):
        traced(x, y)


def test_covariances():
    function, operands = long_tail("(x[0].cov(fweights=i[0], aweights=p[1, 0]), y[0].corrcoef())"), operands_for("")
    assert not differences(Interpreted(function)(*operands), function(*operands), ulps=100, scale=1.0)
    with torch.autocast("cpu"), pytest.raises(FusecError, match="cov cannot be traced under autocast"):
        Interpreted(function)(*operands)


@pytest.mark.parametrize(
    ("text", "message"),
    [("F.gaussian_nll_loss(x, y, y)", "a variance is negative"), ("F.binary_cross_entropy(p, y)", "between 0 and 1")],
)
def test_values_that_pytorch_rejects_are_checked(text, message):
    with pytest.raises(FusecError, match=message):
        Interpreted(long_tail(text))(*operands_for(""))


def test_the_weight_of_an_update_needs_no_new_trace():
    function, x = function_of("x.lerp(x * x, y).addcmul(x, x, value=-y)"), torch.arange(4.0)
    traced = Interpreted(function)
    for weight in (0.25, 0.75):
        np.testing.assert_array_equal(traced(x, weight), function(x, weight))
    assert len(traced.traces) == 1


def test_the_long_tail_needs_neither_sympy_nor_dynamo():
    program = """
import sys, torch, fusec
with torch.autocast("cpu"):
    fusec.fuse(lambda x: torch.nn.functional.layer_norm(x, (3,)).cumsum(0).norm(1))(torch.eye(3))
print(*sys.modules)
"""
    assert not {"sympy", "torch._dynamo"}.intersection(run_python("-c", program, FUSEC_JIT="").split())
