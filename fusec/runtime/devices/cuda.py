"""NVIDIA GPUs, through the CUDA driver."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from fusec.codegen.targets import CUDA_TARGETS, GpuFigures, cuda_target, device_target, typical_device
from fusec.driver.toolchains import Toolchain
from fusec.driver.toolchains.cuda import CudaToolchain
from fusec.errors import DeviceError, FusecValueError
from fusec.ir.lanes.kernel import Kernel
from fusec.ir.target import Target
from fusec.passes.plan.binding import Launch, LibraryCall
from fusec.passes.plan.choices import LibraryExclusion
from fusec.passes.plan.library_routes import CUBLAS, CUTENSOR, LIBRARIES, Routed
from fusec.runtime.devices import cuda_driver
from fusec.runtime.devices.parameters import gpu_packing
from fusec.runtime.devices.pending import PendingLaunch
from fusec.runtime.devices.vendors import Missing, Prepared, Vendor
from fusec.runtime.devices.vendors.cublas import Cublas
from fusec.runtime.devices.vendors.cutensor import Cutensor
from fusec.support.caches import BoundedCache, MachineCode
from fusec.support.scripts import Script

_MOST_PARAMETER_BYTES = 32 << 10
_POINTER_BYTES = 8
_SHARED_BYTES_WITHOUT_ASKING = 48 << 10
# A GPU that the table lacks takes the instructions of the first of these that it can run, and its own limits.
_PLAIN_TARGETS = ("sm_86", "sm_75", "sm_70")
_LIMITS = ("threads", "blocks", "shared_kib", "registers")
_FIRST_TO_CAPTURE_OVERLAPS = 12030
_VENDORS: dict[str, Callable[[], Vendor]] = {CUBLAS: Cublas, CUTENSOR: Cutensor}


class Gpu:
    """A GPU, or without one an architecture to compile for. A GPU can run the schedules of an older `target`."""

    def __init__(self, device_id: int | None, target: str | None) -> None:
        self._device = None if device_id is None else _device(device_id)
        own = self._device.target(target) if self._device else cuda_target(target or "")
        self.toolchain: Toolchain = CudaToolchain(own, self._device.architecture if self._device else own.name)
        self.exclusions = frozenset(
            LibraryExclusion(name, "there is no GPU to ask") for name in LIBRARIES["cuda"] if device_id is None
        )
        if device_id is not None and not find_spec("nvmath"):
            self.exclusions |= {
                LibraryExclusion(CUTENSOR, "it is not installed; the extra cutensor13 or cutensor12 brings it")
            }

    def emit_launch(
        self, script: Script, code: MachineCode, kernel: Kernel, launch: Launch, arguments: Sequence[str]
    ) -> None:
        if self._device is None:
            script.lines.append(f"{script.name(self._refuse)}()")
            return
        function = script.name(self._device.function(code.image, kernel.shared_bytes))
        configuration = f"{script.name(_Configurations(kernel, launch.blocks, self._device.attributes))}[stream]"
        layout, packed = gpu_packing(script, kernel, launch, arguments, self._device.number)
        launch_kernel = script.name(cuda_driver.bindings().cuLaunchKernelEx)
        script.lines += [
            f"buffer, address = {script.name(self._device.per_thread)}.parameters",
            f"{script.name(layout.pack_into)}(buffer, {_POINTER_BYTES}, {packed})",
            f"status, = {launch_kernel}({configuration}, {function}, address, 0)",
            f"if status: raise {script.name(cuda_driver.refusal)}('cuLaunchKernelEx', status)",
        ]

    def emit_run(self, script: Script, launches: Sequence[PendingLaunch]) -> None:
        from fusec.runtime.devices.itineraries import Table, steps_of  # it brings LLVM

        if (device := self._device) is None:
            self.emit_launch(script, *launches[0])
            return
        packing = partial(gpu_packing, device_id=device.number)
        steps, bases = steps_of(script, launches, packing, lambda kernel, _: kernel.threads)
        script.name(common := common_configuration(device.number))  # keeps it
        table = Table(
            steps,
            lambda step: int(device.function(step.image, step.shared_bytes)),
            launch=cuda_driver.address_of("cuLaunchKernelEx"),
            common=common.getPtr(),
        )
        refusal, as_result = map(script.name, (cuda_driver.refusal, cuda_driver.bindings().CUresult))
        script.lines += [
            f"{script.name(device.per_thread)}.parameters",  # gives a new thread its context
            f"status = {table.emit_walk(script, bases)}",
            f"if status: raise {refusal}('cuLaunchKernelEx', {as_result}(status))",
        ]

    def prepare(self, step: Routed, call: LibraryCall, may_round: bool) -> Prepared:
        assert self._device
        try:
            return self._device.prepare(step, call, may_round)
        except Missing as reason:
            self.exclusions |= {LibraryExclusion(step.library, str(reason))}
            raise

    def _refuse(self) -> None:
        raise FusecValueError(
            f"kernels for {self.toolchain.target.name} cannot run on host arrays: "
            "pass device='cuda' to upload them, or only look at the plan"
        )


class _Configurations(BoundedCache[int, Any]):
    """One kernel's launch configurations, by stream. Each spares the bindings eight conversions a launch."""

    def __init__(self, kernel: Kernel, blocks: int, attributes: list[Any]) -> None:
        super().__init__(limit=64)
        self._sizes, self._attributes = (blocks, kernel.threads, kernel.shared_bytes), attributes

    def __missing__(self, stream: int) -> Any:
        made = _configuration(self._attributes)
        made.gridDimX, made.blockDimX, made.sharedMemBytes = self._sizes
        made.hStream = stream
        return self.remember(stream, made)


class _Device:
    """One physical GPU: its limits, its loaded kernels and its libraries."""

    def __init__(self, number: int) -> None:
        self.number, self.per_thread = number, _PerThread(cuda_driver.context_of(number))
        self._device = cuda_driver.call("cuDeviceGet", number)
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._capability = 10 * major + minor
        self._functions: dict[bytes, Any] = {}
        self.architecture = f"sm_{self._capability}"
        self._vendors: dict[str, Vendor] = {}
        can_overlap = self._capability >= 90 and cuda_driver.call("cuDriverGetVersion") >= _FIRST_TO_CAPTURE_OVERLAPS
        self.attributes = [_early_start()] if can_overlap else []

    def target(self, name: str | None) -> Target:
        """The GPU's own, or the schedules of the older architecture `name` within this GPU's limits."""
        if name is None:
            name = self.architecture if self.architecture in CUDA_TARGETS else self._plain_target()
            return device_target(name, self._figures(typical_device(name)))
        typical = typical_device(name)
        if CUDA_TARGETS[name] > self._capability:
            raise DeviceError(f"this GPU is {self.architecture}, and cannot run kernels for {name}")
        own = self._figures(typical)
        limits = {limit: min(getattr(own, limit), getattr(typical, limit)) for limit in _LIMITS}
        target = device_target(name, typical._replace(multiprocessors=own.multiprocessors, **limits))
        # No later architecture has an earlier one's warpgroup instructions.
        return target if name == self.architecture else replace(target, warpgroup_atoms=())

    def _plain_target(self) -> str:
        for name in _PLAIN_TARGETS:
            if CUDA_TARGETS[name] <= self._capability:
                return name
        raise DeviceError(f"this GPU is {self.architecture}, and fusec needs {_PLAIN_TARGETS[-1]} or later")

    def _figures(self, typical: GpuFigures) -> GpuFigures:
        """All limits are the GPU's own. A rate that it cannot tell is that of a `typical` GPU."""
        # Memory moves two bits on each line in a cycle. The drivers of integrated GPUs count that clock in other ways.
        kilobits_per_s = 2 * self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH")
        gigabytes_per_s = 0 if self._attribute("INTEGRATED") else kilobits_per_s / 8e6
        return GpuFigures(
            multiprocessors=self._attribute("MULTIPROCESSOR_COUNT"),
            megahertz=self._attribute("CLOCK_RATE") / 1000 or typical.megahertz,
            gigabytes_per_s=gigabytes_per_s or typical.gigabytes_per_s,
            l2_mib=self._attribute("L2_CACHE_SIZE") / 2**20 or typical.l2_mib,
            threads=self._attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            blocks=self._attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            shared_kib=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") >> 10,
            float64_ratio=self._attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO") or typical.float64_ratio,
            registers=self._attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        )

    def function(self, image: bytes, shared_bytes: int) -> Any:
        """Modules are never unloaded: a captured CUDA graph may launch them at any later time."""
        if image not in self._functions:
            with cuda_driver.on_device(self.number):
                function = cuda_driver.call(
                    "cuModuleGetFunction", cuda_driver.call("cuModuleLoadData", image), b"fusec_kernel"
                )
                if shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
                    limit = cuda_driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    cuda_driver.call("cuFuncSetAttribute", function, limit, shared_bytes)
            self._functions[image] = function
        return self._functions[image]

    def prepare(self, step: Routed, call: LibraryCall, may_round: bool) -> Prepared:
        with cuda_driver.on_device(self.number):
            if step.library not in self._vendors:
                self._vendors[step.library] = _VENDORS[step.library]()
            run, workspace_bytes = self._vendors[step.library].prepare(step, call, may_round)

        def run_in_context(a: int, b: int, result: int, workspace: int, stream: int) -> None:
            _ = self.per_thread.parameters  # gives a new thread its context
            run(a, b, result, workspace, stream)

        return Prepared(run_in_context, workspace_bytes)

    def _attribute(self, name: str) -> int:
        attribute = getattr(cuda_driver.bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return cuda_driver.call("cuDeviceGetAttribute", attribute, self._device)


class _PerThread(threading.local):
    """A thread's buffer for parameters, which its first launch on a GPU makes."""

    def __init__(self, context: Any) -> None:
        # A thread whose allocations all came from a pool has made no CUDA call that gives it a context.
        if not int(cuda_driver.call("cuCtxGetCurrent")):
            cuda_driver.call("cuCtxSetCurrent", context)
        # The CUDA driver takes an array of pointers to parameters. The only parameter follows its pointer.
        buffer = (ctypes.c_uint64 * (1 + _MOST_PARAMETER_BYTES // _POINTER_BYTES))()
        buffer[0] = ctypes.addressof(buffer) + _POINTER_BYTES
        self.parameters = memoryview(buffer).cast("B"), ctypes.addressof(buffer)


_device = cache(_Device)


@cache
def portable_function(image: bytes, shared_bytes: int) -> int:
    """A kernel's handle for native callers. It runs on whichever GPU its stream belongs to, and is never unloaded."""
    library = cuda_driver.call("cuLibraryLoadData", image, [], [], 0, [], [], 0)
    kernel = cuda_driver.call("cuLibraryGetKernel", library, b"fusec_kernel")
    if shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
        limit = cuda_driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for number in range(cuda_driver.device_count()):
            # A GPU of another kind may refuse, and then refuses the launch too.
            cuda_driver.bindings().cuKernelSetAttribute(
                limit, shared_bytes, kernel, cuda_driver.call("cuDeviceGet", number)
            )
    return int(kernel)


def common_configuration(device_id: int) -> Any:
    """What all launches on a GPU share, for native callers, which fill in the sizes and the stream."""
    return _configuration(_device(device_id).attributes)


def _configuration(attributes: list[Any]) -> Any:
    made = cuda_driver.bindings().CUlaunchConfig()
    made.gridDimY = made.gridDimZ = made.blockDimY = made.blockDimZ = 1
    made.attrs, made.numAttrs = attributes, len(attributes)
    return made


def _early_start() -> Any:
    """Lets a kernel be set up while the one before it ends. Its first instruction waits for that one's results."""
    attribute = cuda_driver.bindings().CUlaunchAttribute()
    attribute.id = cuda_driver.bindings().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
