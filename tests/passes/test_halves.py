"""On a GPU the partial products of a half einsum are rounded for the matrix units, and overflow no sooner."""

import numpy as np
import pytest

import fusec
from fusec.ir.dtypes import DType
from fusec.ir.graph.products import matrix_operands
from fusec.ir.nest import Contract
from fusec.passes.rewrite import halves, rewrite
from fusec.passes.tile.matching import atom_for
from tests.kits.random_programs import emulated, on_gpu
from tests.passes.test_indexed import graph_of
from tests.passes.test_running import outcome, statements_of
from tests.passes.test_schedules import TARGETS, runs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BFLOAT16 = pytest.importorskip("ml_dtypes").bfloat16
LAUNCHES = pytest.mark.parametrize(
    ("launch", "target", "seed"), runs(emulated, {"sm_90": 2}) + runs(on_gpu, {"sm_90": 6, "sm_80": 2}, pytest.mark.gpu)
)


def chain(a, b, c, **keywords):
    return fusec.einsum("ij,jk,kl->il", a, b, c, **keywords)


def atoms_of(function, dtype, device="cuda"):
    graph = rewrite(graph_of(function, *(np.empty((256, 256), dtype) for _ in range(4))), device=device)
    return [atom_for(op, None, TARGETS["sm_90"]).name.split("_")[-1] for op in graph.ops if matrix_operands(op)]


@pytest.mark.parametrize(("dtype", "first", "later"), [(BFLOAT16, "bf16", "bf16"), ("f2", "f16", "tf32")])
def test_later_products_reach_the_matrix_units_unless_float32_is_asked_for(dtype, first, later):
    assert atoms_of(lambda a, b, c, _: chain(a, b, c), dtype) == [first, later]
    assert atoms_of(lambda a, b, c, out: chain(a, b, c, out=out, alpha=0.3, beta=2), dtype) == [first, later]
    assert atoms_of(lambda a, b, _, out: fusec.einsum("ij,jk", a, b, out=out, alpha=0.3, beta=2), dtype) == [first]
    for wide in (
        lambda a, b, c, _: chain(a, b, c, dtype="f4").astype(dtype),
        lambda a, b, c, _: chain(a.astype("f4"), b, c).astype(dtype),
    ):
        assert later not in atoms_of(wide, dtype)[1:]
    assert later not in atoms_of(lambda a, b, c, _: chain(a, b, c), dtype, device="cpu")[1:]


@LAUNCHES
@pytest.mark.parametrize("dtype", [BFLOAT16, "f2"])
def test_a_partial_product_may_exceed_float16(dtype, launch, target, seed, monkeypatch):
    monkeypatch.setattr(halves, "_FEWEST_POINTS", 1)
    monkeypatch.setattr(halves, "FEWEST_ROUNDED", 1)
    rng = np.random.default_rng(seed)
    a, b, c = rng.random((9, 40)) * 900, rng.random((40, 17)) * 900, rng.random((17, 50)) / 9000
    a[0, 0], a[1, 0] = np.nan, np.inf
    arrays = [each.astype(dtype) for each in (a, b, c)]
    (got,), program = outcome(chain, arrays, launch, target, seed, fusing=seed % 2)
    assert sum(isinstance(each, Contract) for each in statements_of(program)) == 2
    want = np.linalg.multi_dot([each.astype("f8") for each in arrays])
    np.testing.assert_allclose(got.astype("f8"), want, rtol=2.0**-7 if dtype is BFLOAT16 else 2.0**-10)


def test_a_large_rounded_product_is_stored_as_halves():
    a = np.empty((2048, 2048), BFLOAT16)
    (launcher,) = fusec.fuse(chain, target="sm_90").plan(a, a.copy(), a.copy())._launchers
    assert [tensor.dtype for tensor in launcher.artifact.program.lives] == [DType.BFLOAT16]


def test_a_chain_on_a_device(device):
    a, b, c = np.random.default_rng(0).random((3, 200, 200))
    arrays = [each.astype("f2") for each in (a * 50, b * 50, c / 500)]
    got = device.get(fusec.fuse(chain)(*map(device.put, arrays)))
    np.testing.assert_allclose(got, np.linalg.multi_dot([each.astype("f8") for each in arrays]), rtol=2.0**-10)
