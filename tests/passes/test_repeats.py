"""Several kernels may each compute one product, as a backward pass does its scores. It still has one value."""

import numpy as np
import pytest

import fusec
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, apply
from fusec.ir.graph import Index, Op, Tensor, fused_index, position, read
from fusec.ir.nest import Contract, Fold, Loop
from fusec.passes.tile.hidden_terms import hidden_terms
from fusec.passes.tile.windows import window_of
from tests.kits.random_programs import emulated, on_cpu, on_gpu
from tests.passes.test_running import LAUNCHES, MASKS, compared, operands, outcome, softmax, statements_of, weights
from tests.passes.test_schedules import runs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    ("launch", "target", "seed"),
    runs(emulated, {"sm_90": 4, "sm_75": 1})
    + runs(on_cpu, {"avx2": 3, "avx512": 1})
    + runs(on_gpu, {"sm_90": 24, "sm_80": 6, "tf32": 6}, pytest.mark.gpu),
)
def test_each_kernel_gets_the_same_bits(launch, target, seed):
    def copies(q, k):
        s = q.astype(wide) @ k.astype(wide).T
        return np.where(s > -np.inf, s, 0), np.minimum(s.T, np.inf), s.max(1), s.min(0)

    rng = np.random.default_rng(seed)
    dtype, wide = [("f4", "f4"), ("f8", "f8"), ("f2", "f4")][seed % 3]
    q, k = (rng.normal(size=(rows, [40, 300][seed % 2])).astype(dtype) for rows in (19, 21))
    (s, turned, greatest, least), program = outcome(copies, [q, k], launch, target, seed, joining=0, largest_tile=64)
    assert sum(isinstance(each, Contract) and each.in_order for each in statements_of(program)) == 4
    for got, want in ((turned, s.T), (greatest, s.max(1)), (least, s.min(0))):
        np.testing.assert_array_equal(got, want, err_msg=str(program))


def backward(mask):
    """The gradients of attention, from the statistics of its rows."""

    def gradients(q, k, v, cotangent, peak, total, drift):
        p = np.exp(mask(q @ k.T) - peak[:, None]) / total[:, None]
        slope = p * (cotangent @ v.T - drift[:, None])
        return slope @ k, slope.T @ q, p.T @ cotangent

    return gradients


def with_statistics(mask, q, k, v):
    s, cotangent = mask(q @ k.T), np.random.default_rng(0).normal(size=(len(q), v.shape[1]))
    return [q, k, v, cotangent, s.max(1), weights(s).sum(1), (softmax(s) * (cotangent @ v.T)).sum(1)]


@LAUNCHES
@pytest.mark.parametrize("name", MASKS)
def test_a_backward_pass_skips_hidden_tiles_and_keeps_the_nan_of_idle_rows(name, launch, target, seed):
    seed += list(MASKS).index(name)
    arrays = with_statistics(MASKS[name], *operands(seed))
    program = compared(backward(MASKS[name]), arrays, launch, target, seed, joining=seed % 2)
    assert all(result in program.facts.outputs for kernel in program.kernels for result in kernel.results)
    folds = [each for each in statements_of(program) if isinstance(each, Fold) and isinstance(each.body[-1], Loop)]
    outer = [each.body[-1] for each in folds if each.steps[0].target.name in {x.name for x in program.facts.outputs}]
    assert all(loop.window for loop in outer) or name == "a distance"  # whose slope along the rows is 3


@LAUNCHES
def test_a_backward_pass_never_reads_hidden_tiles(launch, target, seed):
    rng = np.random.default_rng(seed)
    arrays = with_statistics(MASKS["causal"], *(rng.normal(size=(rows, 4)) for rows in (70, 200, 200)))
    want = backward(MASKS["causal"])(*arrays)[0]
    arrays[1][128:] = np.nan
    got = outcome(backward(MASKS["causal"]), arrays, launch, target, seed, joining=0)[0][0]
    np.testing.assert_allclose(got, want, atol=1e-12)


def test_hidden_terms_are_found_beside_a_fused_index():
    i, j = Index("i", "rows"), Index("j", "columns")
    both = fused_index([Index("b", "batch"), Index("h", "heads")])
    scores, masked = (Tensor(name, DType.FLOAT32, ("batch", "heads", "rows", "columns")) for name in "sm")
    total = Tensor("total", DType.FLOAT32, scores.shape[:3])
    is_hidden = apply("less", position(i), position(j))
    score = apply("select", is_hidden, Const(-np.inf, DType.FLOAT32), read(scores, both, both, i, j))
    ops = Op(masked, (both, i, j), score), Op(total, (both, i), apply("exp", read(masked, both, both, i, j)), (j,))
    assert hidden_terms(ops)[j].window == window_of(score, -np.inf, j, (both, i))


def torch_functions(torch):
    def causal(q, k, v):
        place = torch.arange(len(q), device=q.device)
        return torch.softmax((q @ k.T * 0.2).masked_fill(place > place[:, None], -torch.inf), -1) @ v

    def by_hand(q, k, v):
        terms = torch.exp((s := q @ k.T) - s.amax(1, keepdim=True))
        return terms / terms.sum(1, keepdim=True) @ v

    return {
        "causal": causal,
        "by hand": by_hand,
        "the library's": lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])[0],
    }


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [("causal", "sm_90", "bfloat16"), ("the library's", "sm_90", "float16"), ("by hand", "avx2", "float32")],
)
def test_the_gradients_of_long_attention_store_no_scores(name, target, dtype):
    torch, length = pytest.importorskip("torch"), 65536
    arrays = [torch.empty(length, 64, dtype=getattr(torch, dtype)) for _ in range(4)]
    plan = fusec.vjp(fusec.fuse(torch_functions(torch)[name], target=target)).plan(*arrays)
    assert plan.workspace_bytes < 0.01 * length**2 * arrays[0].itemsize


def test_gradients_without_scores_are_pytorch_s(device):
    torch = pytest.importorskip("torch")
    function, generator = torch_functions(torch)["causal"], torch.Generator().manual_seed(0)
    *inputs, cotangent = torch.randn(4, 3001, 8, dtype=torch.float64, generator=generator).to(device.name)
    plan = fusec.vjp(fusec.fuse(function)).plan(*inputs, cotangent)
    assert plan.workspace_bytes < 3001**2
    torch.testing.assert_close(plan(*inputs, cotangent), torch.func.vjp(function, *inputs)[1](cotangent))
