"""What changed between PyTorch's releases, whichever is installed. The expected values are those of eager code."""

from math import nan, pi

import pytest

import fusec

torch = pytest.importorskip("torch")

# x, low, high, and the gradient of each: up to 2.13, and from 2.14
CLAMPS = [
    (0, 0, 1, (1, 0, 0), (0.5, 0.5, 0)),
    (1, 0, 1, (1, 0, 0), (0.5, 0, 0.5)),
    (-1, 0, 0, (0, 0, 0), (0, 1, 0)),
    (0, 0, 0, (1, 0, 0), (1, 0, 0)),
    (0, 0, -1, (0, 0, 1), (0, 0, 1)),
    (nan, 0, 1, (0, 0, 0), (1, 0, 0)),
]


@pytest.fixture(params=[13, 14, 15, 16])
def minor(request, monkeypatch):
    def is_at_least(*release):
        return (2, request.param) >= release

    monkeypatch.setattr("fusec.frontend.tracing.operations.torch.releases.is_at_least", is_at_least)
    return request.param


def gradients(function, *columns):
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in columns]
    return [each.tolist() for each in torch.autograd.grad(fusec.fuse(function)(*tensors).sum(), tensors)]


def test_the_kinks_of_clamp(minor):
    *operands, old, new = zip(*CLAMPS)
    assert [*zip(*gradients(lambda x, low, high: x.clamp(low, high), *operands))] == [*(old if minor < 14 else new)]
    on_bound = int(minor < 14)
    assert gradients(lambda x: x.clamp(0, 1), [0, 0.5, 1, 2]) == [[on_bound, 1, on_bound, 0]]


def test_ties_of_fmax(minor):
    first, second = (1, 0) if minor < 14 else (0.5, 0.5)
    assert gradients(lambda x, y: x.fmax(y), [1, 2, 3], [1, nan, 4]) == [[first, 1, 0], [second, 0, 1]]


def test_the_gradient_of_a_bessel_function(minor):
    ((slope,),) = gradients(lambda x: torch.special.modified_bessel_i0(x) + x, [1])
    assert slope == pytest.approx(1 + (minor >= 15) * 0.5651591039924851)


def test_special_values(minor):
    angles = fusec.fuse(lambda x: x.angle())(torch.tensor([-0.0, 0.0, -1.0], dtype=torch.float64))
    assert angles.tolist() == [pi * (minor >= 16), 0, pi]
    clamped = fusec.fuse(lambda x: x.clamp(-1, 3))(torch.tensor([0, 5], dtype=torch.uint8))
    assert clamped.tolist() == ([3, 3] if minor < 15 else [0, 3])
