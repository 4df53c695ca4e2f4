"""PyTorch's and CuPy's spellings, on the evaluator."""

import types

import numpy as np
import pytest

from fusec import FusecError
from tests.kits.interpreted import Interpreted, assert_same, data

# Each takes x of shape (2, 3, 4) and m of shape (4, 4).
TORCH = """
torch.einsum("abi,ij->jba", x, m), torch.einsum("ij,jk", [m, m]), torch.einsum("...i,i->", x, m[0])
x @ m, torch.matmul(x, m), m.mm(m), torch.bmm(x, x.mT), m.mv(m[0]), m[0].dot(m[1]), torch.outer(m[0], m[1]), m.trace()
torch.tensordot(x, m, dims=1), torch.tensordot(x, x, dims=([0, 2], [0, 2])), F.linear(x, m), F.linear(x, m, m[0])
torch.add(x, x, alpha=3), x.sub(1), torch.mul(x, 2), x.div(m[0]), x.neg(), x.pow(2), x.abs().sqrt(), x.abs().rsqrt()
torch.exp(x), x.tanh(), torch.sigmoid(x), torch.erf(x)
torch.special.erfc(x), torch.atan2(x, m[0]), x.square(), x.sign()
torch.relu(x), F.relu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.clamp(min=0), torch.clamp(x, -1, 2)
x.softmax(-1), torch.softmax(x, dim=0), F.softmax(x, dim=1), F.log_softmax(x, 1), x.masked_fill(x > 0, 5)
x.eq(1), torch.gt(x, m[0]), torch.where(x > 0, x, 0.5), torch.maximum(x, m[0]), torch.max(x, m[0]), ~(x < 0) & (x < 2)
x.sum(), x.sum(1, True), torch.sum(x, dim=(0, 2), keepdim=True), x.prod(dim=0), x.mean((0, 1)), (x > 0).any(1)
x.max(), x.max(1)[0], x.min(dim=2, keepdim=True).values, torch.amax(x, (0, 1))
x.amin(0), x.var(1), x.std(), x.var(0, False)
m.transpose(0, 1), torch.transpose(x, -1, 0), x.permute(2, 0, 1), torch.permute(x, (1, 0, 2))
m.t(), m.T, x.movedim(0, 2)
x.view(6, -1), x.reshape(2, 3, 2, 2), x.flatten(1), torch.flatten(x)
x.unflatten(2, (2, 2)), x.view_as(x.mT), x.flip(0, 2)
x.unsqueeze(-1), torch.unsqueeze(x, dim=1), x[:1].squeeze(1), x[:1].squeeze(), m[:1].expand(2, 3, -1), m[0].expand_as(x)
x.diagonal(0, 1, 2), torch.cat([x, x], dim=1), torch.stack((m, m), 1), m.tril()
x.contiguous(), x.clone(), x[0, :, [3, 1]]
x.double(), x.to(torch.float64), x.to(x.device, dtype=torch.int32), x.type_as(m.half()), x.long(), x.to(m.dtype)
torch.complex(x, x * 2).conj(), torch.complex(x, -x).imag, torch.complex(m, m).mH, torch.real(x.cfloat()), x.conj()
x * x.size(1), x * x.size()[0], x * x.dim()
x * x.numel(), x * (x.dtype == torch.float32), x.reshape(x.shape[:1] + (-1,))
torch.zeros(2, 1, 1, device=x.device) + x, torch.ones_like(x), x.new_zeros(3), torch.eye(4) @ m, torch.full((2,), 1.5)
torch.sum(input=x, dim=0), x.reshape(shape=(4, 6)), torch.permute(x, dims=(2, 1, 0))
x.where(x > 0, m[0]), torch.linalg.norm(x, dim=1), x * isinstance(x, torch.Tensor), x * torch.is_tensor(x)
torch.arange(4.0) * x, torch.tensor(2.0) - x, torch.tensor([1.0, 5, 2, 2]) / x, torch.tensor([1.0, 5, 2, 2]) @ m
(x + 1).mul_(2).add_(x, alpha=2), x.clone().clamp_(0), x.clone().zero_(), torch.mul(x, 2, out=torch.empty_like(x))
*x.chunk(2, dim=1), *x.split(3, -1), *torch.split(m, [1, 3]), *x.unbind(1), x.detach(), x.swapdims(0, 2)
torch.addmm(m[0], m, m, beta=2, alpha=3), torch.baddbmm(x[..., :1], x, x.mT), torch.kron(m, m), torch.mul(x, other=2)
x.logsumexp(1), torch.logsumexp(x - torch.inf, dim=(0, 2), keepdim=True), torch.linalg.multi_dot([m, m, m])
torch.as_tensor(x), torch.as_tensor(x, dtype=torch.float64), (torch.arange(80, device=x.device) * m[0, 0].long())
"""


@pytest.mark.parametrize("text", TORCH.strip().splitlines())
def test_pytorch_names(text):
    torch = pytest.importorskip("torch")
    function = eval(f"lambda x, m: ({text})", {"torch": torch, "F": torch.nn.functional})
    x, m = torch.from_numpy(data(2, 3, 4, dtype="f4")), torch.from_numpy(data(4, 4, dtype="f4"))
    assert_same(Interpreted(function)(x, m), function(x, m), 16)


def test_a_method_means_what_it_does_in_the_arrays_own_library():
    torch = pytest.importorskip("torch")
    interpreted, m = Interpreted(lambda m: (m.transpose(0, 1), m.max(1)[0], m.var(0))), data(3, 3)
    assert_same(interpreted(m), (m, m[0].max(), m.var(0)), 4)
    assert_same(interpreted(torch.from_numpy(m)), (m.T, m.max(1), m.var(0, ddof=1)), 4)


def test_methods_that_numpy_lacks_work_on_its_arrays():
    assert_same(Interpreted(lambda m: m.permute(1, 0).unsqueeze(0).sum(dim=1))(data(2, 3)), data(2, 3).sum(1)[None])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("torch.sort(x)", "torch.sort cannot be traced"),
        ("x.to('cuda')", "cannot move an array"),
        ("x + torch.randn(3)", "torch.randn may change between calls"),
    ],
)
def test_pytorch_refusals(text, message):
    torch = pytest.importorskip("torch")
    with pytest.raises(FusecError, match=message):
        Interpreted(eval(f"lambda x: {text}", {"torch": torch}))(torch.ones(3))


def test_cupy_functions_are_known_by_name():
    """CuPy's functions do not dispatch, so they must never be called; these would raise."""
    cupy = types.ModuleType("cupy")
    for name, own in {"einsum": "einsum", "exp": "cupy_exp", "zeros": "zeros", "get_array_module": None}.items():
        function = eval("lambda *args: 1 / 0", {"__name__": "cupy._core"})
        function.__name__ = own or name
        setattr(cupy, name, function)

    def function(x):
        total = cupy.zeros(2)
        total += cupy.einsum("ij->i", cupy.exp(x)) * cupy.exp(1.0)
        return cupy.get_array_module(x).tanh(total)

    assert_same(Interpreted(function)(data(2, 3)), np.tanh(np.exp(data(2, 3)).sum(1) * np.e), 4)


def test_a_name_of_cupy_s_means_what_it_does_in_its_own_package():
    def function_in(module, name):
        function = eval("lambda *args: 1 / 0", {"__name__": module})
        function.__name__ = name
        return function

    norm, convolve = function_in("cupy.linalg._norms", "norm"), function_in("cupy._math.misc", "convolve")
    softmax = function_in("cupyx.scipy.special._softmax", "softmax")
    polyval = function_in("cupy.polynomial.polynomial", "polyval")
    filtered, x = function_in("cupyx.scipy.ndimage._filters", "convolve"), data(3)
    wanted = abs(x).sum(), np.convolve(x, x), np.exp(x) / np.exp(x).sum(), 1 + 2 * x
    assert_same(Interpreted(lambda x: (norm(x, 1), convolve(x, x), softmax(x), polyval(x, [1, 2])))(x), wanted, 4)
    with pytest.raises(FusecError, match=r"ndimage.*convolve cannot be traced"):
        Interpreted(lambda x: filtered(x, x))(x)
