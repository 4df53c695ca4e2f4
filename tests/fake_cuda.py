"""A pytest plugin that stands in for CuPy and the CUDA driver: `pytest -p tests.fake_cuda -m gpu`.

NVRTC really compiles each kernel, and its launch runs in the emulator. Two cards have a context each, and the driver
refuses what the real one does: no context, another card's function or stream, shared memory that was not asked for.
"""

import ctypes
import enum
import sys
import threading
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import cuda.bindings
import numpy as np
from cuda.bindings import driver as real_driver

from fusec.codegen import cuda as printer
from fusec.codegen import emulator, nvrtc
from fusec.ir.lanes import Buffer
from fusec.runtime import cuda as runtime_cuda
from fusec.runtime.vendors import cublas, cutensor
from tests import fake_vendors

Status = enum.IntEnum("Status", "CUDA_SUCCESS CUDA_ERROR_INVALID_CONTEXT CUDA_ERROR_INVALID_VALUE", start=0)
OK = Status.CUDA_SUCCESS
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 4,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
}


class ThreadState(threading.local):
    def __init__(self):
        self.card, self.contexts, self.stream = 0, [0], SimpleNamespace(ptr=0)


state = ThreadState()
allocations = weakref.WeakValueDictionary()
kernels, captures = {}, {}


def context_of(card):
    return 100 + card


class MemoryPointer:
    def __init__(self, memory, ptr, device_id):
        self.memory, self.ptr, self.device_id = memory, ptr, device_id

    def __add__(self, offset):
        return MemoryPointer(self.memory, self.ptr + offset, self.device_id)

    def __sub__(self, offset):
        return self + -offset

    def copy_from_host(self, address, size):
        ctypes.memmove(self.ptr, address, size)

    def copy_to_host(self, address, size):
        ctypes.memmove(address, self.ptr, size)


def alloc(size):
    padded = np.empty(size + 512, np.uint8)
    memory = padded[-padded.ctypes.data % 256 :][:size]
    memory[:] = 0xFF
    allocations[memory.ctypes.data, state.card] = memory
    return MemoryPointer(memory, memory.ctypes.data, state.card)


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.data = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        offset = self.data.ptr - self.data.memory.ctypes.data
        self.host = np.ndarray(shape, dtype, self.data.memory, offset, strides, order)
        for name in ("shape", "dtype", "strides", "size", "itemsize", "nbytes", "ndim", "flags"):
            setattr(self, name, getattr(self.host, name))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        return self._around(self.host[key])

    @property
    def T(self):
        return self._around(self.host.T)

    def _around(self, view):
        return ndarray(view.shape, view.dtype, self.data + (view.ctypes.data - self.data.ptr), view.strides)

    def get(self):
        return self.host.copy()

    def set(self, array):
        self.host[...] = array


def asarray(array):
    result = ndarray(array.shape, array.dtype)
    result.set(array)
    return result


@contextmanager
def Device(card):
    before = state.card
    state.card, state.contexts[-1] = card, context_of(card)
    yield
    state.card, state.contexts[-1] = before, context_of(before)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        self.before, state.stream = state.stream, self
        return self

    def __exit__(self, *_):
        state.stream = self.before

    def begin_capture(self):
        captures[self.ptr] = []

    def end_capture(self):
        launches = captures.pop(self.ptr)
        return SimpleNamespace(launch=lambda: [emulator.run(*launch) for launch in launches])


def argument(parameter, slot, card):
    if not isinstance(parameter, Buffer):
        return np.frombuffer(slot, parameter.dtype.numpy)[0]
    address = int.from_bytes(slot, "little")
    start = max(start for start, owner in list(allocations) if owner == card and start <= address)
    return allocations[start, card], address - start


def launch_kernel(config, function, parameters, extra):
    blocks, shared_bytes, stream = config.gridDimX, config.sharedMemBytes, int(config.hStream)
    if state.contexts[-1] != function.context:
        return (Status.CUDA_ERROR_INVALID_CONTEXT,)
    kernel = function.kernel
    if shared_bytes > function.shared_limit or not blocks:
        return (Status.CUDA_ERROR_INVALID_VALUE,)
    assert (config.blockDimX, shared_bytes, extra) == (kernel.threads, kernel.shared_bytes, 0)
    assert config.gridDimY == config.gridDimZ == config.blockDimY == config.blockDimZ == 1
    assert stream == state.stream.ptr
    packed = ctypes.c_uint64.from_address(parameters).value
    slots = [ctypes.string_at(packed + 8 * number, 8) for number in range(len(kernel.parameters))]
    launch = kernel, blocks, [argument(*each, function.context - 100) for each in zip(kernel.parameters, slots)]
    captures[stream].append(launch) if stream in captures else emulator.run(*launch)
    return (OK,)


def load_module(image):
    return OK, SimpleNamespace(kernel=kernels[image], context=state.contexts[-1], shared_limit=48 << 10)


def set_attribute(function, attribute, value):
    assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
    function.shared_limit = value
    return (OK,)


def pytest_configure():
    print_source, compile_source = printer.source, nvrtc.compile

    def source(kernel):
        kernels[text := print_source(kernel)] = kernel
        return text

    def compile(text, architecture):
        cubin = compile_source(text, architecture)
        kernels[cubin.image] = kernels.get(text)
        return cubin

    printer.source, nvrtc.compile = source, compile
    cublas.load, cutensor.load = lambda: fake_vendors.cublas, lambda: fake_vendors.cutensor
    runtime_cuda.find_spec = bool
    cuda.bindings.driver = SimpleNamespace(
        CUdevice_attribute=real_driver.CUdevice_attribute,
        CUfunction_attribute=real_driver.CUfunction_attribute,
        CUlaunchAttribute=real_driver.CUlaunchAttribute,
        CUlaunchAttributeID=real_driver.CUlaunchAttributeID,
        cuDriverGetVersion=lambda: (OK, 13000),
        cuInit=lambda flags: (OK,),
        cuDeviceGet=lambda card: (OK, card),
        cuDeviceGetAttribute=lambda which, card: (OK, ATTRIBUTES[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]),
        cuDevicePrimaryCtxRetain=lambda card: (OK, context_of(card)),
        cuCtxGetCurrent=lambda: (OK, state.contexts[-1]),
        cuCtxSetCurrent=lambda context: (OK, state.contexts.__setitem__(-1, context)),
        cuCtxPushCurrent=lambda context: (OK, state.contexts.append(context)),
        cuCtxPopCurrent=lambda: (OK, state.contexts.pop()),
        cuModuleLoadData=load_module,
        cuModuleGetFunction=lambda module, name: (OK, {b"fusec_kernel": module}[name]),
        cuFuncSetAttribute=set_attribute,
        CUlaunchConfig=real_driver.CUlaunchConfig,
        cuLaunchKernelEx=launch_kernel,
    )
    runtime = SimpleNamespace(getDevice=lambda: state.card, getDeviceCount=lambda: 2, deviceSynchronize=lambda: None)
    namespace = SimpleNamespace(
        runtime=runtime, alloc=alloc, Device=Device, Stream=Stream, get_current_stream=lambda card=-1: state.stream
    )
    sys.modules["cupy"] = SimpleNamespace(ndarray=ndarray, empty=ndarray, asarray=asarray, cuda=namespace)
