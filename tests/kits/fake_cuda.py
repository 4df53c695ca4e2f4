"""A pytest plugin that stands in for CuPy and the CUDA driver: `pytest -p tests.kits.fake_cuda -m gpu`.

NVRTC really compiles each kernel, and its launch runs in the emulator. Two GPUs have a context each, and the driver
refuses what the real one does: no context, another GPU's function or stream, shared memory that was not asked for.
Work runs at once, unless a RawKernel has stalled its stream. Then it runs only when the host waits for it, so that
a missing wait gives a wrong result. Freed memory is used again on its stream, as in CuPy's pool.
"""

import ctypes
import sys
import threading
import traceback
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager
from functools import partial
from itertools import count
from types import SimpleNamespace

import cuda.bindings
import numpy as np
import scipy.special
from cuda.bindings import driver as real_driver

from fusec.codegen import emulator
from fusec.codegen.cuda import nvrtc, printer
from fusec.ir.lanes import Buffer
from fusec.runtime.devices import cuda as runtime_cuda
from fusec.runtime.devices.vendors import cublas, cutensor
from tests.kits import fake_vendors

Status = real_driver.CUresult
OK = Status.CUDA_SUCCESS
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 4,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
    "L2_CACHE_SIZE": 50 << 20,
    "CLOCK_RATE": 1_980_000,
    "MEMORY_CLOCK_RATE": 2_619_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2,
    "INTEGRATED": 0,
}


MEMORY_BYTES = 1 << 32
# The work that is stalled, by stream.
queues = defaultdict(deque)
# The streams that are always stalled.
lazy = set()


def queue_of(stream):
    return queues[int(stream) or 1]


def submit(stream, work):
    queue = queue_of(stream)
    queue.append(work) if queue or int(stream) in lazy else work()


def drain(stream, up_to=None):
    queue = queue_of(stream)
    while queue and (up_to is None or up_to in queue):
        queue[0]()
        queue.popleft()
    return (OK,)


def stall(*_):
    queue_of(state.stream.ptr).append(lambda: None)


class Event:
    stream = mark = 0

    def synchronize(self):
        return drain(self.stream, self.mark)

    def record(self, stream):
        self.stream, self.mark = stream, lambda: None
        submit(stream, self.mark)
        return (OK,)

    def query(self):
        return (Status.CUDA_ERROR_NOT_READY if self.mark in queue_of(self.stream) else OK,)


def wait_for(stream, event, flags=0):
    if event.query() != (OK,):
        queue_of(stream).append(partial(drain, event.stream, event.mark))
    return (OK,)


def copy_to_device(target, source, size, stream):
    """A source that is pinned or large is read only when its turn comes."""
    assert_allocated(target, size)
    data = source if is_pinned(source) or size > 64 << 10 else ctypes.string_at(source, size)
    submit(stream, lambda: ctypes.memmove(target, data, size))
    return (OK,)


def assert_allocated(address, size):
    start, card = max(key for key in list(allocations) if key[0] <= address)
    assert address + size <= start + allocations[start, card].size


def is_pinned(address):
    return any(0 <= address - each.ctypes.data < each.size for each in pinned)


def memory_type(attribute, address):
    assert attribute.name == "CU_POINTER_ATTRIBUTE_MEMORY_TYPE"
    return (OK, 1) if is_pinned(address) else (Status.CUDA_ERROR_INVALID_VALUE, None)


def copy_from_device(target, source, size, stream):
    submit(stream, lambda: ctypes.memmove(target, source, size))
    return (OK,)


def allocate_pinned(size, flags):
    """If it is mapped, the current GPU reaches it at the host's address."""
    pinned.append(memory := np.full(size, 0xFF, np.uint8))
    if flags == real_driver.CU_MEMHOSTALLOC_DEVICEMAP:
        allocations[memory.ctypes.data, state.contexts[-1] - 100] = memory
    return OK, memory.ctypes.data


def allocate_unpooled(size):
    memory = alloc(size)
    unpooled[memory.ptr] = memory
    return OK, memory.ptr


def empty_pinned(shape, dtype=float):
    allocate_pinned(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0)
    return pinned[-1].view(dtype).reshape(shape)


def create_stream(flags):
    """The driver's own streams are for copies, which are never done before something waits for them."""
    lazy.add(stream := next(Stream.numbers))
    return OK, stream


def drain_all():
    for stream in list(queues):
        drain(stream)
    return (OK,)


def in_context(function):
    return lambda *arguments: function(*arguments) if state.contexts[-1] else (Status.CUDA_ERROR_INVALID_CONTEXT,)


class Stream:
    """A new stream takes the handle of one that has been destroyed."""

    numbers, destroyed = count(1000), deque()

    def __init__(self, non_blocking=False, null=False):
        self.ptr = 0 if null else self.destroyed.pop() if self.destroyed else next(self.numbers)

    def __del__(self):
        self.destroyed.append(self.ptr)

    def __enter__(self):
        self.before, state.stream = state.stream, self
        return self

    def __exit__(self, *_):
        state.stream = self.before

    @property
    def done(self):
        return not queue_of(self.ptr)

    def synchronize(self):
        drain(self.ptr)

    def begin_capture(self):
        captures[self.ptr] = []

    def end_capture(self):
        launches = captures.pop(self.ptr)
        return SimpleNamespace(launch=lambda: [emulator.run(*launch) for launch in launches])


NULL_STREAM = Stream.null = Stream(null=True)


class ThreadState(threading.local):
    def __init__(self):
        self.device_id, self.contexts, self.stream = 0, [0], NULL_STREAM
        self.capture_mode = real_driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


state = ThreadState()
allocations = weakref.WeakValueDictionary()
kernels, functions, captures, unpooled, pools, pinned = {}, {}, {}, {}, defaultdict(list), []


def context_of(card):
    return 100 + card


class Block:
    def __init__(self, size):
        self.pool = pools[state.device_id, state.stream.ptr, size]
        try:
            self.memory = self.pool.pop()
        except IndexError:
            padded = np.empty(size + 512, np.uint8)
            self.memory = padded[-padded.ctypes.data % 256 :][:size]

    def __del__(self):
        self.pool.append(self.memory)


class MemoryPointer:
    def __init__(self, block, ptr, device_id):
        self.mem, self.memory, self.ptr, self.device_id = block, block.memory, ptr, device_id

    @staticmethod
    def into(unowned, offset):
        """The GPU's allocation is looked up, so that a view beyond it fails."""
        address = unowned.ptr + offset
        start = max(start for start, card in list(allocations) if card == unowned.device_id and start <= address)
        return MemoryPointer(SimpleNamespace(memory=allocations[start, unowned.device_id]), address, unowned.device_id)

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr + offset, self.device_id)

    def __sub__(self, offset):
        return self + -offset

    def copy_from_host(self, address, size):
        ctypes.memmove(self.ptr, address, size)

    def copy_to_host(self, address, size):
        ctypes.memmove(address, self.ptr, size)

    def copy_from_device_async(self, source, size):
        copy_from_device(self.ptr, source.ptr, size, state.stream.ptr)


def alloc(size):
    if size > MEMORY_BYTES:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    memory = (block := Block(size)).memory
    submit(state.stream.ptr, lambda: memory.fill(0xFF))
    allocations[memory.ctypes.data, state.device_id] = memory
    return MemoryPointer(block, memory.ctypes.data, state.device_id)


def pointer_attributes(address):
    return SimpleNamespace(device=max(key for key in list(allocations) if key[0] <= address)[1])


class Exported(np.ndarray):
    """Has room for an owner."""


class ndarray:
    def __new__(cls, shape, dtype=float, memptr=None, strides=None, order="C"):
        self = super().__new__(cls)
        self.data = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        offset = self.data.ptr - self.data.memory.ctypes.data
        self.host = np.ndarray(shape, dtype, self.data.memory, offset, strides, order)
        for name in ("shape", "dtype", "strides", "size", "itemsize", "nbytes", "ndim", "flags"):
            setattr(self, name, getattr(self.host, name))
        return self

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        return self._around(self.host[key])

    @property
    def T(self):
        return self._around(self.host.T)

    def _around(self, view):
        return ndarray(view.shape, view.dtype, self.data + (view.ctypes.data - self.data.ptr), view.strides)

    def sum(self, axis, dtype, out):
        on_stream(np.sum, self, axis, dtype, out)

    def prod(self, axis, dtype, out):
        on_stream(np.prod, self, axis, dtype, out)

    def max(self, axis, function=np.max):
        result = ndarray([extent for at, extent in enumerate(self.shape) if at not in axis], self.dtype)
        on_stream(function, self, axis, result)
        return result

    def min(self, axis):
        return self.max(axis, np.min)

    def get(self):
        drain(state.stream.ptr)
        return self.host.copy()

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, stream=None, max_version=None):
        assert stream != 0
        if (stream or 1) != (state.stream.ptr or 1):
            (event := Event()).record(state.stream.ptr)
            wait_for(stream or 1, event)
        exported = self.host.view(Exported)
        exported.owner = self
        return exported.__dlpack__(max_version=max_version)

    @property
    def __cuda_array_interface__(self):
        return self.host.__array_interface__ | {"stream": state.stream.ptr or 1}

    def set(self, array):
        drain(state.stream.ptr)
        self.host[...] = array


def on_stream(function, *arguments):
    """Does on the current stream what a NumPy function does to the arrays' memory."""
    assert state.stream.ptr not in captures
    hosts = [each.host if isinstance(each, ndarray) else each for each in arguments]
    submit(state.stream.ptr, lambda: np.errstate(all="ignore")(function)(*hosts))


def ufuncs(module):
    def of(function):
        return lambda *arguments, out: on_stream(lambda *hosts: function(*hosts[:-1], out=hosts[-1]), *arguments, out)

    return {name: of(function) for name, function in vars(module).items() if isinstance(function, np.ufunc)}


def take_rows(table, keys, count, places, width, out):
    is_inside, rows = (keys >= 0) & (keys < count), table.reshape(-1, count, width)[:, keys % count]
    out[...] = np.where(is_inside[:, None], rows, table.dtype.type(0)).reshape(out.shape)


def put_rows(keys, values, width, count, out):
    out[keys[keys < count]] = values[keys < count]


def merge_runs(labels, run, merged):
    for start in range(0, len(labels), 2 * run):
        merged[start : start + 2 * run] = np.sort(labels[start : start + 2 * run])


def reduce_runs(ufunc, labels, terms, count, width, start, pieces, out):
    assert (np.diff(labels) > 0).all()
    keys, rows = np.divmod(labels[labels < count * len(out)], count)
    out[...] = start
    ufunc.at(out, keys, terms[rows])


def elementwise_kernel(inputs, outputs, source, name, preamble="", reduce_dims=True):
    meanings = {
        "fusec_select": lambda condition, a, b, out: np.copyto(out, np.where(condition, a, b)),
        "fusec_copy": lambda a, out: np.copyto(out, a),
        "fusec_arange": lambda first, step, out: np.copyto(out, first + step * np.arange(len(out))),
        "fusec_label": lambda keys, out: np.copyto(out, keys * len(keys) + np.arange(len(keys))),
        **{"fusec_take": take_rows, "fusec_put": put_rows, "fusec_merge": merge_runs},
    }
    for ufunc in (np.add, np.multiply, np.maximum, np.minimum):
        meanings[f"fusec_{ufunc.__name__}_runs"] = partial(reduce_runs, ufunc)
        meanings[f"fusec_{ufunc.__name__}_pieces"] = lambda *arguments: None  # the runs here take each term itself
    return lambda *arguments, size=None: on_stream(meanings[name], *arguments)


def asarray(array):
    result = ndarray(array.shape, array.dtype)
    result.set(array)
    return result


@contextmanager
def Device(card):
    before = state.device_id
    state.device_id, state.contexts[-1] = card, context_of(card)
    yield
    state.device_id, state.contexts[-1] = before, context_of(before)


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
    captures[stream].append(launch) if stream in captures else submit(stream, lambda: emulator.run(*launch))
    return (OK,)


@ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 4)
def launch_natively(config, function, parameters, extra):
    try:
        return int(launch_kernel(real_driver.CUlaunchConfig(_ptr=config), functions[function], parameters, extra)[0])
    except Exception:  # ctypes would drop it
        traceback.print_exc()
        return int(Status.CUDA_ERROR_UNKNOWN)


def address_of_function(name, version, flags):
    return OK, ctypes.cast({b"cuLaunchKernelEx": launch_natively}[name], ctypes.c_void_p).value


class Function(SimpleNamespace):
    def __int__(self):
        functions[id(self)] = self
        return id(self)


def encode_tensor_map(dtype, rank, address, *others):
    """The emulator reads the kernel's own parameters instead."""
    words = (ctypes.c_uint64 * 16)(address)
    return OK, SimpleNamespace(getPtr=lambda: ctypes.addressof(words))


def exchange_capture_mode(mode):
    before, state.capture_mode = state.capture_mode, mode
    return OK, before


def load_module(image):
    if captures and state.capture_mode.name != "CU_STREAM_CAPTURE_MODE_RELAXED":
        return (Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,)
    return OK, Function(kernel=kernels[image], context=state.contexts[-1], shared_limit=48 << 10)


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
    runtime_cuda.find_spec, fake_vendors.submit = bool, submit
    cuda.bindings.driver = SimpleNamespace(
        CUdevice_attribute=real_driver.CUdevice_attribute,
        CUfunction_attribute=real_driver.CUfunction_attribute,
        CUlaunchAttribute=real_driver.CUlaunchAttribute,
        CUlaunchAttributeID=real_driver.CUlaunchAttributeID,
        cuDriverGetVersion=lambda: (OK, 13000),
        cuInit=lambda flags: (OK,),
        cuDeviceGet=lambda card: (OK, card),
        cuDeviceGetCount=lambda: (OK, 2),
        cuDeviceGetUuid=lambda card: (OK, SimpleNamespace(bytes=bytes([card]) * 16)),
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
        cuGetProcAddress=address_of_function,
        cuTensorMapEncodeTiled=in_context(encode_tensor_map),
        **{name: value for name, value in vars(real_driver).items() if name.startswith(("CUtensorMap", "cuuint"))},
        CUresult=Status,
        CUstreamCaptureMode=real_driver.CUstreamCaptureMode,
        cuThreadExchangeStreamCaptureMode=exchange_capture_mode,
        cuStreamCreate=in_context(create_stream),
        cuStreamDestroy=lambda stream: (OK,),
        cuStreamIsCapturing=lambda stream: (
            OK if state.contexts[-1] else Status.CUDA_ERROR_INVALID_CONTEXT,
            stream in captures,
        ),
        cuStreamQuery=lambda stream: (Status.CUDA_ERROR_NOT_READY if queue_of(stream) else OK,),
        cuStreamSynchronize=in_context(drain),
        cuStreamWaitEvent=in_context(wait_for),
        cuEventCreate=in_context(lambda flags: (OK, Event())),
        cuEventRecord=in_context(Event.record),
        cuEventSynchronize=in_context(Event.synchronize),
        cuEventQuery=Event.query,
        cuEventDestroy=lambda event: (OK,),
        cuCtxSynchronize=in_context(drain_all),
        CU_MEMHOSTALLOC_DEVICEMAP=real_driver.CU_MEMHOSTALLOC_DEVICEMAP,
        cuMemAlloc=in_context(allocate_unpooled),
        cuMemFree=lambda address: (OK, unpooled.pop(address)),
        cuMemHostAlloc=in_context(allocate_pinned),
        cuMemHostGetDevicePointer=in_context(lambda address, flags: (OK, address)),
        CUpointer_attribute=real_driver.CUpointer_attribute,
        CUmemorytype=real_driver.CUmemorytype,
        cuPointerGetAttribute=in_context(memory_type),
        cuMemcpyHtoDAsync=in_context(copy_to_device),
        cuMemcpyDtoHAsync=in_context(copy_from_device),
    )
    runtime = SimpleNamespace(
        getDevice=lambda: state.device_id,
        getDeviceCount=lambda: 2,
        deviceSynchronize=drain_all,
        memGetInfo=lambda: (MEMORY_BYTES, MEMORY_BYTES),
        pointerGetAttributes=pointer_attributes,
    )
    namespace = SimpleNamespace(
        runtime=runtime, alloc=alloc, Device=Device, Stream=Stream, get_current_stream=lambda card=-1: state.stream
    )
    namespace.MemoryPointer = MemoryPointer.into
    namespace.get_allocator = lambda: alloc
    namespace.MemoryPool = namespace.MemoryAsyncPool = type("MemoryPool", (), {})
    namespace.Memory = type("Memory", (), {})  # an unpooled block, which `alloc` never gives
    namespace.UnownedMemory = lambda ptr, size, owner, device_id: SimpleNamespace(ptr=ptr, device_id=device_id)
    special = sys.modules["cupyx.scipy.special"] = SimpleNamespace(**ufuncs(scipy.special))
    sys.modules["cupyx"] = SimpleNamespace(scipy=SimpleNamespace(special=special), empty_pinned=empty_pinned)
    sys.modules["cupy"] = SimpleNamespace(
        __version__="14.0.0",
        **ufuncs(np),
        copyto=partial(on_stream, np.copyto),
        ElementwiseKernel=elementwise_kernel,
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None, get_limit=lambda: 0),
        ndarray=ndarray,
        empty=ndarray,
        asarray=asarray,
        RawKernel=lambda source, name: stall,
        cuda=namespace,
    )
