"""An array with arithmetic of its own is never taken for a plain one."""

import copy

import numpy as np
import pytest

import fusec
from tests.kits.interpreted import Interpreted, assert_same, data

A = data(2, 2)
MASKED = np.ma.array(A, mask=[[0, 0], [0, 1]])


class Units(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented

    def __array_function__(self, *args, **kwargs):
        return NotImplemented


class Skipping(np.ndarray):
    def sum(self):
        return np.nansum(np.asarray(self))


class Frame:
    """As in pandas, operators line up labels, and einsum does not."""

    values = A

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __mul__(self, other):
        return NotImplemented


class Degrees(float):
    def __mul__(self, other):
        return float(self) * other % 360


class Tagged(np.ndarray):
    def __array_wrap__(self, out, context=None, return_scalar=False):
        return out.view(np.ndarray)

    def __reduce__(self):
        return super().__reduce__()

    def describe(self):
        return "tagged"


@pytest.fixture(params=["masked", "matrix", "units", "skipping", "frame", "degrees"])
def special(request):
    arrays = {"masked": MASKED, "matrix": A.view(np.matrix), "units": A.view(Units), "skipping": A.view(Skipping)}
    return {**arrays, "frame": Frame(), "degrees": Degrees(2)}[request.param]


def test_a_fused_function_refuses_them_at_the_line(special):
    calls = [
        lambda: Interpreted(lambda a: a * a)(special),
        lambda: Interpreted(lambda a: np.sum(a[0]))([special]),
        lambda: Interpreted(lambda a: a * special)(A),
        lambda: Interpreted(lambda a: np.exp(special).sum())(A),
    ]
    for call in calls:
        with pytest.raises(fusec.FusecError, match=r"line \d+, in <lambda>: .* arithmetic of its own"):
            call()


def test_their_plain_parts_can_be_used():
    frame, matrix = Frame(), A.view(np.matrix)

    def function(masked):
        return np.where(masked.mask, 0, masked.data) * np.asarray(matrix) + frame.values * masked.shape[0]

    assert_same(Interpreted(function)(MASKED), function(MASKED))
    assert_same(Interpreted(lambda a: a if a.ndim else MASKED)(A), A)


@pytest.mark.usefixtures("tier")
def test_einsum_refuses_only_those_that_numpys_would_notice():
    for operand in (A.view(np.matrix), A.view(Skipping), Frame()):
        assert_same(fusec.einsum("ij,ij->ij", operand, A), A * A)
    for array in (MASKED.copy(), A.copy().view(Units)):
        with pytest.raises(fusec.FusecError, match=r"argument 1 is a \w+, whose own arithmetic"):
            fusec.einsum("ij,ij->ij", A, array)
        with pytest.raises(fusec.FusecError, match=r"out is a \w+, whose own arithmetic"):
            fusec.fuse(lambda a: a * a)(A, out=array)


@pytest.mark.usefixtures("tier")
def test_harmless_subclasses_are_plain_arrays(tmp_path):
    mapped = np.memmap(tmp_path / "a", A.dtype, "w+", shape=A.shape)
    mapped[:] = A
    for array in (mapped, A.copy().view(Tagged)):
        assert_same(fusec.fuse(lambda a: a * a)(array, out=array), A * A)


@pytest.mark.gpu
def test_a_tagged_array_of_cupy():
    import cupy

    class CupyTagged(cupy.ndarray):
        pass

    tagged = cupy.asarray(A).view(CupyTagged)
    tagged.tag = 1

    def function(a):
        return a * (
            1 + hasattr(a, "tag") + 2 * (cupy.get_array_module(cupy.zeros(2)) is cupy) + 4 * hasattr(a * 2, "get")
        )

    assert_same(fusec.fuse(function)(tagged).get(), 8 * A)
    assert_same(fusec.einsum("ij->ji", tagged).get(), A.T)


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_are_not_plain():
    torch = pytest.importorskip("torch")

    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result + result if function.__name__ == "mul" else result

    plain, fused = torch.tensor(A).float(), fusec.fuse(lambda a: a * a)
    compiled = torch.compile(lambda a: fused(a), backend="eager")
    assert_same(fused(torch.nn.Parameter(plain)).detach(), plain * plain)
    others = [plain.as_subclass(Doubling), plain.to_sparse(), plain.to_sparse_csr()]
    others += [torch.quantize_per_tensor(plain, 0.5, 0, torch.qint8), torch.masked.masked_tensor(plain, plain > 0)]
    others += [torch.nested.nested_tensor([plain[0], plain[1, :1]], layout=each) for each in (None, torch.jagged)]
    for tensor in others:
        for call in (fused, lambda a: fusec.einsum("ij->i", a), lambda a: fusec.einsum("ij->ij", plain, out=a)):
            with pytest.raises(fusec.FusecError):
                call(tensor)
    with pytest.raises(fusec.FusecError):
        compiled(others[0])


def test_a_tag_may_be_called_origin():
    grid = A.view(Tagged)
    grid.origin = 0.5
    assert_same(Interpreted(lambda grid: grid - grid.origin)(grid), A - 0.5)


def test_a_copy_does_not_drop_a_tensors_tags():
    tensor = pytest.importorskip("torch").ones(2)
    tensor.scale = 2
    with pytest.raises(fusec.FusecError, match="attributes of its own"):
        Interpreted(lambda x: x * getattr(copy.copy(x), "scale", 1))(tensor)
