"""Arrays that come through DLPack or the CUDA array interface. The fake driver runs most of the GPU tests too."""

import os
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import fusec
from fusec.runtime.arrays import dlpack
from fusec.runtime.dispatch.arguments import describe
from tests.conftest import Cuda
from tests.kits.runtime_kit import assert_same, copy_late, delay, whole

gpu = pytest.mark.gpu
PRODUCT = "ij,jk->ik"
A, B = whole(5, 7, dtype="f4"), whole(7, 6, dtype="f4")


class Packed:
    """Has nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)


class Unversioned(Packed):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Standard(Packed):
    """Of a library that follows the array API standard."""

    @staticmethod
    def from_dlpack(array):
        return Standard(np.from_dlpack(array))

    def __array_namespace__(self):
        return Standard


class PackedOnStream(Packed):
    def __init__(self, array, stream):
        self.array, self.stream = array, stream

    def __dlpack__(self, **request):
        with self.stream:
            return self.array.__dlpack__(**request)


class Interfaced:
    """Has nothing but the CUDA array interface."""

    def __init__(self, array, stream=None):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": (stream and stream.ptr) or None}


@pytest.fixture
def card():
    return Cuda()


@pytest.fixture
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@pytest.fixture
def to_jax(jax, device):
    try:
        place = jax.devices(device.name)[0]
    except RuntimeError:
        pytest.skip("needs JAX with CUDA")
    return lambda array: jax.device_put(array, place)


@pytest.fixture
def numba_cuda():
    cuda = pytest.importorskip("numba.cuda")
    if not cuda.is_available():
        pytest.skip("needs Numba with CUDA")
    return cuda


@pytest.mark.parametrize("kind", [Packed, Unversioned])
@pytest.mark.usefixtures("tier")
def test_dlpack_operands_give_the_native_librarys_results(device, kind):
    result = fusec.einsum(PRODUCT, kind(device.put(A.T.copy().T)), device.put(B))
    assert type(result) is device.array_type
    assert_same(device.get(result), A @ B)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f8", "c8", "c16"])
def test_dlpack_is_read_as_numpy_wrote_it(dtype):
    for array in (whole(4, 6, dtype=dtype)[::-1, 1::2], np.ones((), dtype), np.ones((0, 3), dtype)):
        described, is_writable = dlpack.describe(capsule := dlpack.export(array, None), None)
        assert (described.dtype.numpy, described.shape, is_writable) == (array.dtype, array.shape, True)
        assert described.as_numpy().tobytes() == array.tobytes() and capsule


@pytest.mark.usefixtures("tier")
def test_a_foreign_out_is_written_unless_it_may_be_immutable(device):
    memory = device.put((square := whole(6, 6)).copy())
    out = Packed(memory)
    assert fusec.contract(PRODUCT, out, out, 1.0, 2.0, out) is out
    assert_same(device.get(memory), want := square @ square + 2 * square)
    for immutable in (Unversioned(memory), Packed(np.frombuffer(bytes(288)).reshape(6, 6))):
        with pytest.raises(ValueError, match="out is immutable"):
            fusec.einsum(PRODUCT, memory, memory, out=immutable)
    assert_same(device.get(memory), want)


@pytest.mark.usefixtures("tier")
def test_a_standard_library_gets_its_own_arrays_back():
    results = fusec.fuse(lambda a, b: (a @ b, a.sum()))(A, Standard(B))
    assert [type(each) for each in results] == [Standard, Standard]
    assert_same(results[0].array, A @ B)
    assert results[0].array.ctypes.data % 64 == 0 and results[1].array == A.sum()


@pytest.mark.usefixtures("tier")
def test_an_exporter_may_give_temporaries():
    class Negated(Packed):
        def __dlpack__(self, **request):
            return (-self.array).__dlpack__(**request)

    assert_same(fusec.einsum("ij,kj->ik", Negated(A), Negated(A + 1)), A @ (A + 1).T)


def test_warm_calls_trace_nothing_and_keep_nothing(monkeypatch):
    product, a = fusec.fuse(lambda a, b: a @ b), A + 1
    plan = product.plan(Packed(A), B)
    monkeypatch.setattr(product.source, "trace", None)
    for call in (product, plan):
        assert_same(call(Packed(a), B), a @ B)
    a = weakref.ref(a)
    assert a() is None


def test_what_cannot_be_borrowed_is_refused():
    class Elsewhere(Packed):
        def __dlpack_device__(self):
            return 10, 0

    for array, message in [
        (Elsewhere(A), "argument 0 is on a device of DLPack type 10"),
        (Packed(A.astype(">f4")), "argument 0, a Packed, does not export its memory"),
        (SimpleNamespace(__cuda_array_interface__={"mask": A}), "argument 0 has a mask"),
    ]:
        with pytest.raises(TypeError, match=message) as caught:
            fusec.einsum("ij->", array)
        assert isinstance(caught.value, fusec.FusecError)


@gpu
def test_foreign_host_arrays_are_uploaded_only_on_request(card):
    out = np.zeros((5, 6), "f4")
    fusec.einsum(PRODUCT, Packed(A), Packed(card.put(B)), out=Packed(out), device="cuda")
    assert_same(out, A @ B)
    with pytest.raises(ValueError, match="argument 0 is on cpu but argument 1 is on cuda:0"):
        fusec.einsum(PRODUCT, Packed(A), Interfaced(card.put(B)))


@gpu
@pytest.mark.parametrize("is_default", [False, True])
@pytest.mark.parametrize("kind", [PackedOnStream, Interfaced])
def test_a_call_waits_for_the_lenders_stream_and_the_host_does_not(card, kind, is_default):
    a, b, late = card.put(0 * A), card.put(B), card.put(A)
    lenders = card.cupy.cuda.Stream.null if is_default else card.cupy.cuda.Stream(non_blocking=True)
    lent = kind(a, lenders)
    with card.cupy.cuda.Stream(non_blocking=True):
        fusec.einsum(PRODUCT, lent, b)
        with lenders:
            copy_late(a, late)
        result = fusec.einsum(PRODUCT, lent, b)
        assert not lenders.done
    assert_same(card.get(result), A @ B)


@gpu
def test_the_lenders_stream_waits_for_the_call(card):
    a, b, zeros, lenders = card.put(A), card.put(B), card.put(0 * A), card.cupy.cuda.Stream(non_blocking=True)
    lent = Interfaced(a, lenders)
    with card.cupy.cuda.Stream(non_blocking=True):
        fusec.einsum(PRODUCT, lent, b)
        delay()
        result = fusec.einsum(PRODUCT, lent, b)
    with lenders:
        a.data.copy_from_device_async(zeros.data, zeros.nbytes)
    assert_same(card.get(result), A @ B)


@gpu
def test_a_loan_lasts_until_its_kernels_have_run(card):
    b = card.put(B)
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        lent, other = Interfaced(card.put(A), stream), Interfaced(card.put(A), stream)
        fusec.einsum(PRODUCT, other, b)
        delay()
        fusec.einsum(PRODUCT, lent, b)
        lent = weakref.ref(lent)
        fusec.einsum(PRODUCT, other, b)
        assert lent() is not None
        stream.synchronize()
        fusec.einsum(PRODUCT, other, b)
        assert lent() is None


@gpu
def test_a_foreign_array_cannot_be_captured(card):
    lent = Packed(card.put(A))
    with card.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ValueError, match=r"a CUDA graph can capture only .* argument 0 is a foreign array"):
            fusec.einsum("ij->", lent)
        stream.end_capture()


@pytest.mark.usefixtures("tier")
def test_jax_operands_give_jax_arrays(jax, to_jax):
    a, b = to_jax(A), to_jax(B)
    for order in "CF":
        result = fusec.einsum(PRODUCT, a, b, order=order)
        assert isinstance(result, jax.Array) and result.devices() == a.devices()
        assert_same(np.asarray(result + 1), A @ B + 1)
    assert_same(np.asarray(fusec.einsum("ij->", a)), np.asarray(A.sum()))
    assert fusec.einsum(PRODUCT, to_jax(A[:0]), b).shape == (0, 6)
    assert_same(np.asarray(jax.jit(lambda x: x + fusec.einsum(PRODUCT, a, b))(1)), A @ B + 1)


@pytest.mark.usefixtures("tier")
def test_jax_bfloat16(to_jax):
    halves = A.astype(ml_dtypes.bfloat16)
    assert_same(np.asarray(fusec.einsum("ij->ji", to_jax(halves))), halves.T)


@pytest.mark.usefixtures("tier")
def test_jax_takes_over_a_result_without_a_copy(jax, to_jax, device):
    taken, library = [], describe(a := to_jax(A)).library
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_from_dlpack", lambda array: taken.append(array) or jax.dlpack.from_dlpack(array))
        result = fusec.einsum("ij->ji", a)
    assert result.unsafe_buffer_pointer() == describe(next(each for each in taken if each.ndim == 2)).address


def test_jax_outs_are_refused(to_jax):
    a = to_jax(A)
    with pytest.raises(ValueError, match="out is immutable"):
        fusec.einsum("ij->ij", a, out=to_jax(0 * A))


@gpu
@pytest.mark.parametrize("device", [pytest.param(SimpleNamespace(name="cuda"), id="cuda")])
def test_jax_and_a_call_wait_for_each_other(jax, to_jax, card):
    @jax.jit
    def slowly(x, square):
        """Adds 1, after many large products."""
        for _ in range(20):
            square = square @ square
        return x + square[0, 0]

    identity, b = to_jax(np.eye(6144, dtype="f4")), to_jax(B)
    overwrite = jax.jit(lambda x: 0 * x + 9, donate_argnums=0)
    with card.cupy.cuda.Stream(non_blocking=True):
        for _ in range(2):  # the first round compiles
            produced = fusec.einsum(PRODUCT, slowly(to_jax(A), identity), b)
            a = to_jax(A)
            delay()
            consumed = fusec.einsum(PRODUCT, a, b) + 1
            overwrite(a)
            dropped = slowly(fusec.einsum(PRODUCT, to_jax(A), b), identity)
            fusec.einsum(PRODUCT, to_jax(0 * A), b)  # may get the memory of the result before it
            for got, want in [(produced, (A + 1) @ B), (consumed, A @ B + 1), (dropped, A @ B + 1)]:
                assert_same(np.asarray(got), want)


@gpu
def test_numba_operands_give_numba_arrays_in_stream_order(numba_cuda, card):
    lenders, late = card.cupy.cuda.Stream(non_blocking=True), card.put(A)
    a, b = numba_cuda.to_device(0 * A), numba_cuda.to_device(B)
    numba_cuda.synchronize()
    target, lent = card.cupy.asarray(a), a.bind(numba_cuda.external_stream(lenders.ptr))
    with card.cupy.cuda.Stream(non_blocking=True):
        first = fusec.einsum(PRODUCT, lent, b)
        with lenders:
            copy_late(target, late)
        result = fusec.einsum(PRODUCT, lent, b)
    assert type(result) is type(a)
    assert_same(result.copy_to_host(), A @ B)
    assert fusec.contract(PRODUCT, a, b, 2.0, 1.0, first) is first
    assert_same(first.copy_to_host(), 2 * A @ B)


@gpu
def test_numba_and_jax_do_not_mix(numba_cuda, jax):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    with pytest.raises(TypeError, match="argument 0 is from Numba but argument 1 is from JAX"):
        fusec.einsum(PRODUCT, numba_cuda.to_device(A), jax.numpy.asarray(B))
