"""`fusec.tensordot` and `fusec.transpose` beside NumPy's."""

import numpy as np
import pytest

import fusec
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.tiers_kit import interpreting

A, B = data(2, 3, 4), data(3, 4, 2, dtype="f4")
AXES = [2, 0, np.int64(2), (1, 0), ([2, 1], [1, 0]), ([-1, 0], [-2, -1]), ((), ()), np.array([[0, 1, 2], [2, 0, 1]])]


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_tensordot(axes):
    with interpreting():
        got = fusec.tensordot(A, B, axes)
    assert type(got) is np.ndarray
    assert_same(got, np.tensordot(A, B, axes))
    assert_same(Interpreted(fusec.tensordot)(A, B, np.asarray(axes).tolist()), got)


def test_tensordot_takes_lists_numbers_many_axes_and_the_keywords_of_einsum(tier):
    assert_same(fusec.tensordot([1, 2], [3, 4], 1), np.tensordot([1, 2], [3, 4], 1))
    assert_same(fusec.tensordot(2, B, 0), np.tensordot(2, B, 0))
    wide = data(*[1] * 29, 2)
    assert_same(fusec.tensordot(wide, wide, 0), np.multiply.outer(wide, wide))
    out = np.ones((2, 2))
    assert fusec.tensordot(A, B, out=out, alpha=2.0, beta=1.0) is out
    assert_same(out, 2 * np.tensordot(A, B) + 1)


@pytest.mark.parametrize("axes", [None, (1, 2, 0), [-1, 0, 1], np.arange(3)], ids=str)
def test_transpose_gives_a_view(axes):
    assert_same(got := fusec.transpose(A, axes), np.transpose(A, axes))
    assert np.shares_memory(got, A)


def test_transpose_gives_a_view_in_a_fused_function_too():
    def function(a):
        copy = a.copy()
        fusec.transpose(copy, (2, 0, 1))[1] = 0
        return copy

    assert_same(Interpreted(function)(A), function(A))


def test_both_are_in_the_graph_of_torch_compile():
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(A), torch.from_numpy(B).double()
    compiled = torch.compile(lambda a, b: fusec.transpose(fusec.tensordot(a, b)), fullgraph=True, backend="eager")
    with interpreting():
        assert_same(compiled(a, b), np.tensordot(A, B).T)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (
            lambda: fusec.tensordot(A, B, 1),
            ValueError,
            "axis 2 of the first operand is 4, but axis 0 of the second is 3",
        ),
        (lambda: fusec.tensordot(A[:, :1], B), ValueError, "axis 1 of the first operand is 1"),
        (lambda: fusec.tensordot(A, B, 4), IndexError, "cannot sum 4 axes"),
        (lambda: fusec.tensordot(A, B, (3, 0)), IndexError, "axis 3 is out of range"),
        (lambda: fusec.tensordot(A, B, ([1, 2], [0])), ValueError, "cannot pair 2 axes with 1"),
        (lambda: fusec.tensordot(A, B, ([1, 1], [0, 0])), ValueError, "repeated"),
        (lambda: fusec.tensordot(A, B, (1, 0, 0)), ValueError, "not 3 items"),
        (lambda: fusec.tensordot(A, B, 1.0), TypeError, "must be integers"),
        (lambda: fusec.tensordot(None, B), TypeError, "must be an array"),
        (lambda: fusec.transpose(A, (0, 1)), ValueError, "2 axes cannot order"),
        (lambda: fusec.transpose(A, (0, 1, -3)), ValueError, "repeated"),
    ],
)
def test_mistakes(call, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        call()
    assert isinstance(caught.value, fusec.FusecError)


@pytest.mark.parametrize("dtype", [object, np.longdouble])
def test_an_unsafe_cast_takes_dtypes_that_kernels_lack(dtype, tier):
    for start in range(3):  # the later calls are warm
        a = np.arange(start, start + 9, dtype=dtype)
        assert_same(fusec.einsum("i->", a, dtype="f4", casting="unsafe"), np.float32(36 + 9 * start))
    with pytest.raises(fusec.FusecError, match="is not supported"):
        fusec.einsum("i->", a, dtype="f4")
