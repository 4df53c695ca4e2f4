"""The first and second derivatives of every traced function against PyTorch's, on the Graph's evaluator."""

import re

import numpy as np
import pytest

import fusec
from fusec.ir.dtypes import DType
from tests.frontend.test_eager import REFUSALS, SHAPES, rng_for, uses_y
from tests.kits import eager_cases as cases
from tests.kits import torch_cases
from tests.kits.eager_kit import array, describe, differences, eagerly, function_of, small_values
from tests.kits.interpreted import Interpreted

torch = pytest.importorskip("torch")

KINKS = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 2.5, -3.25]
LIMITS = [0, 1, np.nan, np.inf, -np.inf, 1e200, -1e200, 1e-200, 1e-310, 800, -800]
COMPLEX = [0, 0.5 - 2j, -1.5 + 0.25j]

MEANINGLESS = {
    r"clamp\(-?y, y|i1": lambda x, y: x.isnan(),
    r"lgamma|gammaln": lambda x, y: (x.real < 0) & (x.real == x.real.round()),
    r"fmod": lambda x, y: y == 0,
    r"pow|\*\*": lambda x, y: (x == 0) & x.is_complex(),
}
"""The value is NaN or a pole at these operands, and PyTorch's derivative is an accident of its formula."""


def as_tuple(value):
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def eager_vjp(function, count):
    """As `fusec.vjp`, by autograd, for a function of `count` tensors."""

    def gradients(*tensors):
        leaves = [each if each.requires_grad else each.clone().requires_grad_() for each in tensors[:count]]
        pairs = [pair for pair in zip(as_tuple(function(*leaves)), tensors[count:]) if pair[0].requires_grad]
        results, cotangents = zip(*pairs)
        return torch.autograd.grad(results, leaves, cotangents, create_graph=True, materialize_grads=True)

    return gradients


def cotangents_for(results, rng):
    return [torch.tensor(rng.integers(1, 4, each.shape)).to(each.dtype) for each in as_tuple(results)]


def faults_of(function, operands, rng, order, skipped=False, ours=None, put=lambda tensor: tensor):
    """Yields what differs for each order, until PyTorch has no derivative."""
    theirs, ours, arguments = function, ours or function, list(operands)
    for number in range(1, order + 1):
        results = eagerly(theirs, *arguments)
        if results is None or not all(map(torch.is_tensor, as_tuple(results))):
            return
        count = len(arguments)
        theirs, ours = eager_vjp(theirs, count), fusec.vjp(ours, range(count))
        arguments += cotangents_for(results, rng)
        if (want := eagerly(theirs, *arguments)) is None:
            return
        try:
            got = Interpreted(ours.source)(*map(put, arguments))
        except fusec.FusecError as error:
            yield None if REFUSALS.search(str(error)) else f"refused: {error}"
            return
        is_rounded = any(each.dtype != torch.float64 and each.dtype != torch.complex128 for each in arguments)
        for place, (mine, expected) in enumerate(zip(got, want)):
            # Second derivatives are compared where PyTorch has one. Its NaNs come from the way that it is written.
            ignored = skipped | (number > 1 and ~expected.detach().isfinite().numpy())
            fault = differences(mine, expected, operands, 1e13 if is_rounded else 1e8, 1.0, ignored=ignored)
            yield fault and f"derivative {number} by {place} of {describe(operands[0])}: {fault}"


def assert_none(faults):
    found = [*filter(None, faults)]
    assert not found, "\n".join(found[:6])


def grids(text, values, dtype=DType.FLOAT64):
    """Each value meets each other one, and has an element of its own in both operands."""
    pairs = np.meshgrid(values, values, indexing="ij") if uses_y(text) else (values, values)
    return [array(each, dtype, torch) for each in pairs]


@pytest.mark.parametrize("text", [text for text in torch_cases.TORCH_ELEMENTWISE if not cases.ALIAS.search(text)])
def test_elementwise_steps(text):
    function, rng = function_of(text), rng_for(text)
    faults = []
    for values, dtype, order in [(KINKS, DType.FLOAT64, 2), (LIMITS, DType.FLOAT64, 1), (COMPLEX, DType.COMPLEX128, 1)]:
        x, y = grids(text, values, dtype)
        skipped = next((where(x, y).numpy() for key, where in MEANINGLESS.items() if re.search(key, text)), False)
        faults += faults_of(function, (x, y), rng, order, skipped)
    assert_none(faults)


@pytest.mark.parametrize(
    "text", [case for case in torch_cases.TORCH_ARRAYS + torch_cases.TORCH_WRITES if "correction=3" not in case]
)
def test_functions_of_arrays(text):
    function, rng, faults = function_of(text), rng_for(text), []

    def operands(shape, dtype=DType.FLOAT64):
        return [array(small_values(rng, shape, dtype), dtype, torch) for _ in range(2)]

    shapes = [shape for shape in SHAPES if eagerly(function, *operands(shape)) is not None]
    for shape in shapes:
        faults += faults_of(function, operands(shape), rng, order=1)
    x, y = operands(shapes[0])
    faults += faults_of(function, operands(shapes[0], DType.COMPLEX128), rng, order=1)
    faults += faults_of(function, (x * 0, y), rng, order=2)
    x[0], x[..., -1] = 0, x.max()
    faults += faults_of(function, (x, y), rng, order=2)
    if re.search("max|min|logsumexp", text):
        for special in (-np.inf, np.inf, np.nan):
            x[0], x[..., 0] = special, special
            faults += faults_of(function, (x, y), rng, order=1)
    assert_none(faults)


@pytest.mark.parametrize(
    ("numpy", "pytorch"),
    [
        ("np.clip(x, 0, y)", "x.where(x >= 0, 0).where(x <= y, y)"),
        ("x.clip(None, 1) + np.sign(y)", "x.where(x <= 1, 1) + y.sign()"),
        (
            "np.linalg.norm(x[:, None] - x, axis=-1) + np.linalg.norm(y * 0)",
            "(x[:, None] - x).norm(dim=-1) + (y * 0).norm()",
        ),
        ("(x * 0.1).std(1) + y.var(0)", "(x * 0.1).std(1, False) + y.var(0, False)"),
        ("x.max(0) + y.min() + x.prod(1)", "x.amax(0) + y.amin() + x.prod(1)"),
        ("np.maximum(x, y) + abs(x) + np.logaddexp(x, y)", "torch.maximum(x, y) + abs(x) + torch.logaddexp(x, y)"),
    ],
)
def test_numpy_arrays_have_the_same_conventions(numpy, pytorch):
    x = torch.tensor([[1.0, 1, 1], [0, 1, 0], [0, 1, 0]], dtype=torch.float64)
    operands, ours = (x, x.T * 1), function_of(numpy)
    faults = list(faults_of(function_of(pytorch), operands, rng_for(numpy), 2, ours=ours, put=torch.Tensor.numpy))
    assert len(faults) == 2 + 3
    assert_none(faults)
