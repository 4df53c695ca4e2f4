"""PyTorch's promotion, default dtype and autocast, in fused functions and in einsum."""

import contextlib
import itertools
import re

import pytest

import fusec
from fusec.frontend.casting import as_dtype
from fusec.frontend.einsum.source import EinsumSource
from fusec.frontend.modes import tensors_on
from fusec.frontend.rules import rules
from fusec.frontend.rules.base import OperandType
from fusec.ir.dtypes import DType
from tests.frontend.test_eager import SHAPES, rng_for
from tests.kits import torch_cases
from tests.kits.eager_kit import TORCH_DTYPES, array, differences, eagerly, function_of, small_values
from tests.kits.interpreted import Interpreted

torch = pytest.importorskip("torch")
ALL_CASES = torch_cases.TORCH_ELEMENTWISE + torch_cases.TORCH_ARRAYS + torch_cases.TORCH_IN_PLACE


@pytest.fixture
def put(device):
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return lambda tensor: tensor.to(device.name)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def examples(text, *dtypes):
    """Operands of the first shape that the expression takes, for each dtype in which it runs."""
    function, rng = function_of(text), rng_for(text)
    for dtype in dtypes:
        for shape in SHAPES[:3]:
            operands = [array(small_values(rng, shape, dtype), dtype, torch) for _ in range(2)]
            if hasattr(want := eagerly(function, *operands), "dtype"):
                yield function, operands, want
                break


def faults_in(texts, *dtypes):
    for text in texts:
        for function, operands, want in examples(text, *dtypes):
            if fault := differences(Interpreted(function)(*operands), want, ulps=16, scale=1.0):
                yield f"{text} of {operands[0].dtype}: {fault}"


@pytest.mark.parametrize("default", [torch.float32, torch.float64], ids=str)
def test_the_common_dtype_is_that_of_result_type(default):
    tensors = [array(values, dtype, torch) for values in (1, [1]) for dtype in TORCH_DTYPES]
    typed = [(each, OperandType.of_array(as_dtype(each.dtype), each.shape)) for each in tensors]
    typed += [(each, OperandType.of_scalar(each)) for each in (True, 2, 2.5, 2j)]
    with default_dtype(default), tensors_on("cpu"):
        for (x, x_type), (y, y_type) in itertools.product(typed, repeat=2):
            if not str(want := torch.result_type(x, y)).endswith("complex32"):
                assert rules().common([x_type, y_type]) is as_dtype(want), (x, y)


def test_every_function_follows_the_default_dtype():
    with default_dtype(torch.float64):
        assert not [*faults_in([text for text in ALL_CASES if "gamma" not in text], DType.INT32)]


def test_every_function_follows_autocast_on_a_cpu():
    with torch.autocast("cpu", torch.bfloat16):
        assert not [*faults_in(torch_cases.TORCH_ARRAYS, DType.FLOAT32, DType.BFLOAT16, DType.FLOAT64)]


def test_every_function_has_the_dtype_of_autocast_on_a_card():
    """PyTorch applies its lists for CUDA to fake tensors too, so this needs no GPU."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    texts = [text for text in ALL_CASES if not re.search(r"deepcopy|nextafter|cpu|complex\(|1j", text)]
    found = [(text, *each) for text in texts for each in examples(text, DType.FLOAT32, DType.FLOAT16)]
    faults, count, fake_mode = [], 0, FakeTensorMode()
    torch.set_autocast_enabled("cuda", True)
    try:
        for text, function, operands, _ in found:
            with fake_mode:
                want = eagerly(function, *(torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in operands))
            if want is None:
                continue
            count += 1
            with tensors_on("cuda"):
                got = Interpreted(function)(*operands)
            if as_dtype(got.dtype) is not as_dtype(want.dtype):
                faults.append(f"{text} of {operands[0].dtype}: {got.dtype}, not {want.dtype}")
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert not faults, "\n".join(faults)
    assert count > len(found) * 0.7


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("i,i->i", [(3,), (3,)]),
        ("i,->i", [(3,), ()]),
        ("ij,jk", [(2, 3), (3, 2)]),
        ("ij,jk", [(2, 1), (1, 2)]),
        ("ij,jk,k->ik", [(2, 8), (8, 8), (8,)]),
        ("ij,jk,k->ik", [(8, 2), (2, 8), (8,)]),
    ],
)
def test_einsum_has_the_dtype_of_pytorchs(subscripts, shapes, is_autocast):
    source, rng = Interpreted(EinsumSource(subscripts)), rng_for(subscripts)
    with torch.autocast("cpu", torch.bfloat16, is_autocast), tensors_on("cpu"):
        for first, others in itertools.product(TORCH_DTYPES, repeat=2):
            dtypes = [first, *[others] * (len(shapes) - 1)]
            operands = [array(small_values(rng, shape, dtype), dtype, torch) for shape, dtype in zip(shapes, dtypes)]
            if (want := eagerly(torch.einsum, subscripts, *operands)) is not None:
                assert not differences(source(*operands), want, scale=1.0), dtypes


@pytest.mark.usefixtures("tier")
def test_einsum_keeps_to_a_dtype_or_an_out_under_autocast(put):
    a = put(torch.full((2, 2), 1 + 2.0**-12))
    want = a @ a
    with torch.autocast(a.device.type, torch.bfloat16):
        torch.testing.assert_close(fusec.einsum("ij,jk", a, a), a @ a)
        torch.testing.assert_close(fusec.einsum("ij,jk", a, a, dtype=torch.float32), want)
        torch.testing.assert_close(fusec.contract("ij,jk->ik", a, a, out=torch.empty_like(a)), want)
    torch.testing.assert_close(fusec.einsum("ij,jk", a, a), want)


@pytest.mark.usefixtures("tier")
def test_the_numbers_of_an_einsum_leave_the_tensors_dtype_alone(put):
    half, whole = put(torch.full((3,), 2.0**-10).half()), put(torch.arange(3))
    torch.testing.assert_close(fusec.einsum("i,->i", half, 2.0**17), half * 2.0**17)
    torch.testing.assert_close(fusec.einsum("i,i->i", half, whole), half * whole)
    torch.testing.assert_close(fusec.einsum("i->i", whole, alpha=0.5), whole * 0.5)


@pytest.mark.usefixtures("tier")
def test_tensors_get_pytorchs_dtypes(put):
    def function(x, half, scale):
        is_positive = x > 0
        return (
            x + torch.where(is_positive, 0.0, -1e9),
            (x * is_positive).sum(-1) / is_positive.sum(-1),
            x * torch.arange(16, device=x.device),
            x.bfloat16() * is_positive.sum(-1, keepdim=True),
            half / 100000,
            x * scale,
        )

    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    operands = put(x), put(torch.full((3,), 1000.0).half()), put(torch.tensor(2.0, dtype=torch.float64))
    torch.testing.assert_close(fusec.fuse(function)(*operands), function(*operands))


def block(x, w):
    scores = torch.nn.functional.linear(x, w)
    with torch.autocast(x.device.type, enabled=False):
        exact = x @ w
    return scores.softmax(-1), exact


def inner_autocast(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return x @ w, x * w


@pytest.mark.parametrize(("function", "is_autocast"), [(block, True), (inner_autocast, False)])
@pytest.mark.usefixtures("tier")
def test_autocast_holds_forwards_and_backwards(put, function, is_autocast):
    """The operands are rounded to other values in bfloat16, so a pass in the wrong precision shows."""

    def results(call):
        x, w = (put(torch.eye(4) * scale + 2.0**-10).requires_grad_() for scale in (1, 2))
        with torch.autocast(x.device.type, torch.bfloat16, is_autocast):
            lower, exact = call(x, w)
        by_lower = torch.autograd.grad(lower[0, 0], (x, w), retain_graph=True)
        return lower, exact, *by_lower, *torch.autograd.grad(exact[0, 0], (x, w))

    got, want = results(fusec.fuse(function)), results(function)
    torch.testing.assert_close(got[:4], want[:4], rtol=2e-2, atol=1e-3)
    torch.testing.assert_close(got[4:], want[4:])
    assert all(torch.equal(each, each.bfloat16().float()) for each in got[2:4])
