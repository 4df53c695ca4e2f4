"""The traced functions against their eager libraries on compiled kernels, many in one call."""

import re

import numpy as np
import pytest

import fusec
from fusec.ir.dtypes import DType
from tests.frontend.test_eager import elementwise_difference, library_named, rng_for
from tests.kits import eager_cases as cases
from tests.kits import torch_cases
from tests.kits.eager_kit import array, differences, eagerly, function_of, small_values, special_values
from tests.kits.interpreted import Interpreted

CUDAS_OWN = re.compile(r"erfcinv|gamma|\b[ijy][01]\(")
"""CuPy takes these from CUDA, as fusec does. They differ from SciPy's near their zeros, at poles and at infinity."""


def runs(text, operands):
    """Whether the library gives an array, and the tracer does not refuse."""
    function = function_of(text)
    if cases.ALIAS.search(text) or not hasattr(eagerly(function, *operands), "dtype"):
        return False
    try:
        Interpreted(function)(*operands)
    except fusec.FusecError:
        return False
    return True


def assert_packed_like_eager(texts, values, name, dtype, device, difference):
    """Tensors are compared with PyTorch on their own device, and CuPy's arrays with NumPy."""
    library, _ = library_named(name)
    operands = [array(each, dtype, library) for each in values]
    if name == "torch":
        if device.name == "cuda" and not library.cuda.is_available():
            pytest.skip("needs PyTorch with CUDA")
        operands = [each.to(device.name) for each in operands]
    texts = [text for text in texts if runs(text, operands)]
    assert len(texts) > 80
    function = function_of(f"({', '.join(texts)},)")
    if name == "torch":
        results = fusec.fuse(function)(*operands)
    else:
        results = map(device.get, fusec.fuse(function)(*map(device.put, operands)))
    compared = zip(texts, results, eagerly(function, *operands), strict=True)
    faults = [f"{text}: {fault}" for text, got, want in compared if (fault := difference(text, got, want, operands))]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("numpy", DType.FLOAT64), ("numpy", DType.INT8), ("torch", DType.FLOAT32), ("torch", DType.BFLOAT16)],
    ids=str,
)
@pytest.mark.usefixtures("tier")
def test_elementwise_steps(device, name, dtype):
    values = special_values(dtype)
    divisors = [value for value in values if value > 0] if dtype.kind == "i" else values
    texts = cases.NUMPY_ELEMENTWISE if name == "numpy" else torch_cases.TORCH_ELEMENTWISE
    if device.name == "cuda":
        texts = [text for text in texts if not CUDAS_OWN.search(text)]
    if np.lib.NumpyVersion(np.__version__) < "2.3.0":  # only since then has `np.power` the special values of `**`
        texts = [text for text in texts if text != "np.power(x, 0.5)"]
    grids = np.meshgrid(values, divisors, indexing="ij")
    assert_packed_like_eager(texts, grids, name, dtype, device, elementwise_difference)


def array_difference(text, got, want, operands):
    return differences(got, want, scale=1.0)


@pytest.mark.parametrize("name", ["numpy", "torch"])
@pytest.mark.usefixtures("tier")
def test_functions_of_arrays(device, name):
    values = small_values(rng_for(name), (2, 3, 3), DType.FLOAT32).astype(float)
    values[0, 0, 0], values[0, 1, 1], values[1, 2, 2] = np.nan, -np.inf, -0.0
    texts = cases.NUMPY_ARRAYS if name == "numpy" else torch_cases.TORCH_ARRAYS
    texts = [text for text in texts if not cases.FINITE_ONLY.search(text)]
    assert_packed_like_eager(texts, values, name, DType.FLOAT32, device, array_difference)


@pytest.mark.parametrize("name", ["numpy", "torch"])
@pytest.mark.usefixtures("tier")
def test_functions_of_empty_arrays(device, name):
    texts = cases.NUMPY_ARRAYS if name == "numpy" else torch_cases.TORCH_ARRAYS
    texts = [*texts, "(x * np.nan).sum(0)", "(x / x.shape[0]).T @ y", "(x * (1 / y.sum())).sum(0)"]
    assert_packed_like_eager(texts, np.zeros((2, 0, 3)), name, DType.FLOAT64, device, array_difference)


@pytest.mark.usefixtures("tier")
def test_gradients_at_kinks_through_autograd(device):
    torch, _ = library_named("torch")
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")

    def function(x):
        rows = x.std(1) + x.norm(dim=1) + 3 * (x * 0.37).max(1)[0] + (x[:, None] - x).norm(dim=-1).sum(1)
        unit = x / x.norm(dim=1, keepdim=True).clamp(min=0.5)
        return rows[:, None] + x.clamp(0, 1) + torch.complex(x, x).abs() + unit + x[:0].T @ x[:0]

    x = torch.tensor([[0, 0, 0], [1, 1, 1], [-1, 2, 2]], dtype=torch.float64, device=device.name, requires_grad=True)
    weights = torch.linspace(1, 2, 9).reshape(3, 3).to(x)
    got, want = (torch.autograd.grad(each(x), x, weights) for each in (fusec.fuse(function), function))
    torch.testing.assert_close(got, want)
