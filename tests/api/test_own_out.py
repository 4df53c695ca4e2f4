"""A function's own parameter `out` means what the function says."""

import functools
import pickle

import numpy as np
import pytest

import fusec
from tests.kits.interpreted import assert_same, data

H, TOTAL = data(2, 3), data(2, 2)


def add(h, out=None):
    return h * 2 if out is None else out + h @ h.T


def product(h, out=None):
    return np.matmul(h, h.T, out=out)


def accumulate(h, out):
    out += h @ h.T
    out[0] *= 2
    return out


@functools.wraps(add)
def decorated(*args, **kwargs):
    return add(*args, **kwargs)


class Model:
    @fusec.fuse
    def fused(self, h, out=None):
        return add(h, out)

    def __call__(self, h, *, out):
        return add(h, out)


FUSED = fusec.fuse(add)
WAYS = {
    "plain": FUSED,
    "method": Model().fused,
    "object": fusec.fuse(Model()),
    "partial": fusec.fuse(functools.partial(add)),
    "decorated": fusec.fuse(decorated),
    "forwarded": fusec.fuse(lambda *args, **kwargs: add(*args, **kwargs)),
    "keywords": fusec.fuse(lambda h, **kwargs: add(h, kwargs.get("out"))),
    "nested": lambda h, out: fusec.fuse(lambda h, total: FUSED(h, out=total))(h, out),
    "plan": lambda h, out: FUSED.plan(h, out=out)(h, out=out),
    "slices": lambda h, out: FUSED.plan(h, out=out).run_slices(range(1), h, out=out),
    "tuned": lambda h, out: FUSED.tune(h, out=out, generations=1, population=2, elites=1, progress=False)(h, out=out),
    "pickled": lambda h, out: pickle.loads(pickle.dumps(FUSED.with_options(backend="generated")))(h, out=out),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.usefixtures("tier")
def test_it_is_read_and_left_alone(device, way):
    total = device.put(TOTAL.copy())
    assert_same(device.get(WAYS[way](device.put(H), out=total)), TOTAL + H @ H.T)
    assert_same(device.get(total), TOTAL)


@pytest.mark.usefixtures("tier")
def test_it_may_be_anything_and_have_any_default():
    fused = fusec.fuse(lambda h, out=3: h * (2 if out is None else out))
    assert_same((fused(H), fused(H, out=None), fused(H, out=5.0)), (H * 3, H * 2, H * 5))


@pytest.mark.usefixtures("tier")
def test_gradients_take_it_as_a_keyword():
    gradient = fusec.vjp(lambda h, out: h * out, wrt=0)
    assert_same(gradient(TOTAL, np.ones((2, 2)), out=(scale := TOTAL + 5)), TOTAL + 5)
    assert_same(scale, TOTAL + 5)


@pytest.mark.parametrize("function", [product, accumulate])
def test_the_function_may_fill_and_return_it(device, function):
    fused, want, total = fusec.fuse(function), TOTAL.copy(), device.put(TOTAL.copy())
    for call in (fused, fused, fused, fused.plan(device.put(H), out=total)):
        assert call(device.put(H), out=total) is total
        assert_same(device.get(total), function(H, out=want))


@pytest.mark.usefixtures("tier")
def test_a_nested_function_fills_a_temporary():
    inner = fusec.fuse(accumulate)

    def function(h):
        inner(h, out=(total := np.ones((2, 2))))
        return total

    assert_same(fusec.fuse(function)(H), accumulate(H, np.ones((2, 2))))


@pytest.mark.usefixtures("tier")
def test_it_is_written_like_any_argument():
    total, want = TOTAL.copy(), TOTAL.copy()
    assert_same(fusec.fuse(lambda h, out: accumulate(h, out) + 1)(H, out=total), accumulate(H, want) + 1)
    assert fusec.fuse(accumulate)(total, out=total) is total
    assert_same(total, accumulate(want, want))


@pytest.mark.parametrize(
    "function", [lambda h, **unused: -h, lambda out, /: -out, lambda *args, **kwargs: np.negative(*args, **kwargs)]
)
@pytest.mark.usefixtures("tier")
def test_otherwise_the_keyword_is_fusecs(function):
    result = np.empty_like(H)
    assert fusec.fuse(function)(H, out=result) is result
    assert_same(result, -H)


def test_under_autograd_and_torch_compile():
    torch = pytest.importorskip("torch")
    h, total = torch.tensor(H), torch.tensor(TOTAL, requires_grad=True)
    compiled = torch.compile(lambda h, total: FUSED(h, out=total) + FUSED(h, out=None).sum(), backend="aot_eager")
    result = compiled(h, total)
    result.sum().backward()
    assert_same((result.detach(), total.grad), (TOTAL + H @ H.T + 2 * H.sum(), np.ones((2, 2))))
