"""The long tails of NumPy and PyTorch on a GPU, in both tiers. On the host the Graph's evaluator tests them."""

import re

import pytest

import fusec
from fusec.frontend.casting import as_dtype
from fusec.ir.dtypes import DType
from tests.api.test_eager_compiled import CUDAS_OWN, runs
from tests.conftest import Cuda
from tests.frontend.test_eager import rng_for
from tests.frontend.test_eager_gradients import as_tuple
from tests.frontend.test_torch_coverage import long_tail, operands_for
from tests.kits import numpy_cases, torch_cases
from tests.kits.eager_kit import differences, eagerly, function_of, small_values
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
with_tensors = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with CUDA")

NUMPY_TEXTS = [text for text in numpy_cases.ELEMENTWISE + numpy_cases.ARRAYS if not CUDAS_OWN.search(text)]
NUMPY_TEXTS = [text for text in NUMPY_TEXTS if "to_device" not in text]
TORCH_TEXTS = [text for text in torch_cases.TORCH_LONG_TAIL if "torch.FloatTensor" not in text]  # that names the CPU
GROUPS = 28
IN_FLOAT32 = re.compile("hardsigmoid|hardswish|_weight_norm")
"""PyTorch's CUDA kernels for these round a constant or a root to float32."""


@pytest.mark.parametrize("group", range(GROUPS))
@pytest.mark.usefixtures("tier")
def test_numpy_s_functions_on_cupy_s_arrays(group):
    device, operands = Cuda(), small_values(rng_for(str(group)), (2, 3, 3), DType.FLOAT64).astype(float)
    texts = [text for text in NUMPY_TEXTS[group::GROUPS] if runs(text, operands)]
    function = function_of(f"({', '.join(texts)},)")
    results = map(device.get, fusec.fuse(function)(*map(device.put, operands)))
    compared = zip(texts, results, eagerly(function, *operands), strict=True)
    assert not {text: fault for text, got, want in compared if (fault := differences(got, want, ulps=100, scale=1.0))}


@with_tensors
@pytest.mark.parametrize("text", TORCH_TEXTS)
@pytest.mark.usefixtures("tier")
def test_pytorch_s_functions(text):
    function, operands = long_tail(text), [each.cuda() for each in operands_for(text)]
    with torch.device("cuda"):
        if (want := eagerly(function, *operands)) is None:
            pytest.skip("PyTorch cannot do this on a GPU")
        got = fusec.fuse(function)(*operands)
    assert not differences(got, want, ulps=1e9 if IN_FLOAT32.search(text) else 1e3, scale=1.0)


@with_tensors
@pytest.mark.parametrize("text", TORCH_TEXTS)
def test_pytorch_s_functions_under_autocast(text):
    function, operands = long_tail(text), [each.cuda() for each in operands_for(text, torch.float32)]
    with torch.device("cuda"), torch.autocast("cuda", torch.float16), interpreting():
        if (want := eagerly(function, *operands)) is None:
            pytest.skip("PyTorch cannot do this under autocast")
        got, scale = fusec.fuse(function)(*operands), float(as_tuple(want)[0].nan_to_num(0, 0, 0).max()) + 1
    assert not differences(got, want, ulps=16, scale=scale, precision=as_dtype(torch.float16))
