import pytest

import fusec
from tests.kits.runtime_kit import assert_same, whole

torch = pytest.importorskip("torch")
PRODUCT = "ij,jk->ik"
A, B = whole(5, 7), whole(7, 6)


@pytest.fixture
def put(device):
    if device.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return lambda array: torch.tensor(array, device=device.name)


@pytest.mark.usefixtures("tier")
def test_results_are_tensors_on_the_operands_device(put):
    a, b = put(A), put(B.T.copy()).T
    result = fusec.einsum(PRODUCT, a, b)
    assert result.is_contiguous() and torch.equal(result, a @ b)
    assert fusec.einsum(PRODUCT, a, b, order="F").T.is_contiguous()
    assert torch.equal(fusec.einsum("ij->", a), a.sum())
    assert fusec.einsum(PRODUCT, a[:0], b).shape == (0, 6)


@pytest.mark.usefixtures("tier")
def test_bfloat16(put):
    a = put(A).bfloat16()
    result = fusec.einsum("ij->i", a)
    assert result.dtype == torch.bfloat16 and torch.equal(result, a.sum(1))


@pytest.mark.usefixtures("tier")
def test_lazy_conjugates_and_negations_are_resolved(put):
    z = put(whole(9, dtype="c16"))
    for view in (z, z.conj(), z.imag, z.conj().imag):
        assert torch.equal(fusec.einsum("i->i", view), view)
    with pytest.raises(ValueError, match="lazily conjugated"):
        fusec.einsum("i->i", z, out=z.clone().conj())


@pytest.mark.usefixtures("tier")
def test_out_is_refused_unless_gradients_are_switched_off(put):
    a, b, out = torch.nn.Parameter(put(A)), put(B), put(A @ B * 0)
    for operand, target in ((a, out), (put(A), out.clone().requires_grad_())):
        with pytest.raises(ValueError, match="out= cannot be used with tensors that require gradients"):
            fusec.einsum(PRODUCT, operand, b, out=target)
    assert not out.any()
    with torch.no_grad():
        assert torch.equal(fusec.einsum(PRODUCT, a, b, out=out), a @ b)


@pytest.mark.usefixtures("tier")
def test_autograd_notices_a_write_to_out(put):
    out = put(A @ B)
    loss = (put(A @ B).requires_grad_() * out).sum()
    fusec.einsum(PRODUCT, put(A), put(B), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.usefixtures("tier")
def test_numpy_arrays_mix_with_host_tensors():
    result = fusec.einsum(PRODUCT, A, torch.tensor(B))
    assert isinstance(result, torch.Tensor)
    assert_same(result.numpy(), A @ B)


def test_tensors_without_dense_data_are_refused():
    with pytest.raises(TypeError, match="only dense tensors with data"):
        fusec.einsum("ij->", torch.ones(2, 2).to_sparse())


def test_meta_tensors_give_meta_results_and_mix_with_no_others():
    meta = torch.ones(2, 3, device="meta")
    result = fusec.einsum("ij->j", meta)
    assert result.is_meta and result.shape == (3,)
    with pytest.raises(ValueError, match="meta device"):
        fusec.einsum("ij->", meta, out=torch.zeros(()))
    with pytest.raises(ValueError, match="meta device"):
        fusec.einsum("ij,j", meta, torch.ones(3))
