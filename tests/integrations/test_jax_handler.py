"""The handler's way to a GPU, with stand-ins for XLA and the CUDA driver."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest

jax = pytest.importorskip("jax")
pytest.importorskip("cuda.bindings")
from fusec.integrations.jax import handlers  # noqa: E402
from fusec.integrations.jax.itineraries import Itinerary  # noqa: E402
from fusec.runtime.devices import cuda  # noqa: E402
from fusec.runtime.devices.itineraries import CheckStep, KernelStep, Word  # noqa: E402

STREAM, OPERAND, RESULT, WORKSPACE = 0x51, 0x1000, 0x2000, 0x3010
STEPS = (
    KernelStep(b"first", 3, 128, 0, (Word(0, -8), Word(2, 256), Word(None, 7))),
    CheckStep(("one", "two"), (Word(2, 256),)),
    KernelStep(b"other one", 5, 64, 1024, (Word(1, 16),)),
)


def address(value):
    return ctypes.cast(value, c_void_p).value


class Driver:
    def __init__(self, monkeypatch, verdict=0, status=0):
        self.calls = []

        @CFUNCTYPE(c_int, c_size_t, c_size_t, POINTER(POINTER(c_int64)), c_void_p)
        def launch(configuration, kernel, parameters, extra):
            own = cuda.cuda_driver.bindings().CUlaunchConfig(_ptr=configuration)
            assert own.numAttrs == 1
            sizes = [getattr(own, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
            words = parameters[0][: 3 if kernel == 5 else 1]
            self.calls.append((kernel, [*sizes, own.sharedMemBytes], int(own.hStream), words, extra))
            return status

        @CFUNCTYPE(c_int, POINTER(c_int), c_size_t, c_size_t, c_size_t)
        def copy(target, *others):
            target[0] = verdict
            self.calls.append(others)
            return 0

        self._functions = {"cuLaunchKernelEx": launch, "cuMemcpyDtoHAsync": copy}
        monkeypatch.setattr(handlers.cuda_driver, "address_of", lambda name: address(self._functions[name]))
        monkeypatch.setattr(handlers, "portable_function", lambda image, _: len(image))
        monkeypatch.setattr(cuda, "_device", lambda _: SimpleNamespace(attributes=[cuda._early_start()]))
        self.handler = handlers.handler_for(Itinerary(0, (0,), [], STEPS, (64, 512)))


def called_as_by_xla(handler):
    """Gives the messages of the errors that the handler has made."""
    messages, kept = [], []

    def words(*values):
        kept.append(made := (c_size_t * len(values))(*values))
        return ctypes.addressof(made)

    @CFUNCTYPE(c_size_t, POINTER(c_size_t))
    def create_error(request):
        messages.append(ctypes.string_at(request[2]).decode())
        return 1

    @CFUNCTYPE(c_size_t, POINTER(c_size_t))
    def get_stream(request):
        request[3] = STREAM
        return 0

    def buffers(*addresses):
        return 0, 0, len(addresses), 0, words(*[words(0, 0, 0, each) for each in addresses])

    functions = words(0, 0, 0, 0, 0, 0, address(create_error), 0, 0, 0, address(get_stream))
    error = handler(words(0, 0, functions, 0, 3, *buffers(OPERAND), *buffers(RESULT, WORKSPACE)))
    assert bool(error) == bool(messages)
    return messages


def test_kernels_are_launched_in_order_on_the_stream(monkeypatch):
    driver = Driver(monkeypatch)
    assert called_as_by_xla(driver.handler) == []
    aligned = -(-WORKSPACE // handlers.CACHE_LINE) * handlers.CACHE_LINE
    assert driver.calls == [
        (5, [3, 1, 1, 128, 1, 1, 0], STREAM, [OPERAND - 8, aligned + 256, 7], None),
        (aligned + 256, 4, STREAM),
        (9, [5, 1, 1, 64, 1, 1, 1024], STREAM, [RESULT + 16], None),
    ]


def test_a_failed_check_or_launch_ends_the_call(monkeypatch):
    driver = Driver(monkeypatch, verdict=2)
    assert (called_as_by_xla(driver.handler), len(driver.calls)) == (["two"], 2)
    driver = Driver(monkeypatch, status=1)
    assert (called_as_by_xla(driver.handler), len(driver.calls)) == (["fusec could not start a kernel"], 1)


def test_the_real_xla_is_asked_for_a_stream(monkeypatch):
    """A CPU has none, and XLA's own refusal shows that the right function was asked."""
    driver = Driver(monkeypatch)
    jax.ffi.register_ffi_target("fusec_test_of_streams", jax.ffi.pycapsule(driver.handler), platform="cpu")
    call = jax.ffi.ffi_call("fusec_test_of_streams", [jax.ShapeDtypeStruct((1,), np.float32)] * 2)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="GPU"):
        jax.block_until_ready(call(np.ones(1, np.float32)))
    assert not driver.calls
