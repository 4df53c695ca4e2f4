"""PyTorch's tensors, allocator and streams, on the host or on a GPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import dtype_of
from fusec.frontend.modes import autocast_dtypes
from fusec.frontend.source import Target
from fusec.runtime.arrays.base import Allocator, NativeLibrary, Strided, adapter
from fusec.runtime.arrays.numpy import NUMPY
from fusec.support.scripts import Script


class PyTorch(NativeLibrary):
    name = "PyTorch"
    array_class = "torch", "Tensor"
    precedence = 2

    def __init__(self, device_id: int | None) -> None:
        import torch

        self.device_id, self._torch = device_id, torch
        self._device = torch.device(self.place)
        self.memory_errors = MemoryError, torch.cuda.OutOfMemoryError
        # The public forms of these three each take about as long as a launch. PyTorch's compiler uses them too.
        self._quick_empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{self._device.type}", None)
        if device_id is not None:
            self.current_device = torch._C._cuda_getDevice  # type: ignore[method-assign]
            self._current_stream = torch._C._cuda_getCurrentRawStream

    @staticmethod
    def emit_signature(script: Script, array: str, address: str) -> str:
        torch = sys.modules["torch"]
        is_dual = f"{script.name(torch.autograd.forward_ad)}._current_level >= 0 and {script.name(_is_dual)}({array})"
        is_tracked = f"{array}.requires_grad and {script.name(torch.is_grad_enabled)}() or {is_dual}"
        script.lines += [
            f"try: {address}, {array}_strides, {array}_shape = {array}.data_ptr(), {array}.stride(), {array}.shape",
            f"except RuntimeError: {address} = {array}_strides = {array}_shape = 0",
        ]
        layout = f"{array}.device, {array}.dtype, {array}_shape, {array}_strides"
        return f"{layout}, {array}.is_conj(), {array}.is_neg(), not {address}, {is_tracked}"

    @staticmethod
    def emit_likeness(script: Script, arrays: Sequence[tuple[str, str, Any]]) -> str:
        """PyTorch's compiler compares layouts, dtypes, devices, lazy views and `requires_grad` in native code."""
        torch, (names, _, examples) = sys.modules["torch"], zip(*arrays)
        # It overlooks what the thread's dispatch ignores, which within `__torch_dispatch__` includes lazy views.
        lazy = torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative
        if any(map(torch._C._dispatch_tls_is_dispatch_key_excluded, lazy)) or not all(x.data_ptr() for x in examples):
            return ""
        guards = torch._C._dynamo.guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        tests = [f"{script.name(guards.check)}({', '.join(names)})"]
        tests.append(f"{script.name(torch.autograd.forward_ad)}._current_level < 0")
        if any(each.requires_grad for each in examples):
            tests.append(f"not {script.name(torch.is_grad_enabled)}()")
        for name, address, example in arrays:
            tests.append(f"({address} := {name}.data_ptr()) and {address} & 15 == {example.data_ptr() & 15}")
        return " and ".join(tests)

    @staticmethod
    def emit_modes(script: Script) -> str:
        """Emits the default dtype, autocast, any tracer and the deterministic mode, usually with no Python frame."""
        torch = sys.modules["torch"]
        autocast = f"{script.name(torch._C._is_any_autocast_enabled)}() and {script.name(autocast_dtypes)}()"
        watched = [torch._C._len_torch_dispatch_stack, torch._C._is_tracing, torch._C._is_torch_function_mode_enabled]
        may_be_watched = " or ".join(f"{script.name(each)}()" for each in watched)
        is_watched = f"({may_be_watched}) and {script.name(are_operators_watched)}()"
        deterministic = f"{script.name(torch._C._get_deterministic_algorithms)}()"
        return f"{script.name(torch.get_default_dtype)}(), {autocast}, {is_watched}, {deterministic}"

    @staticmethod
    def describe(array: Any) -> Strided:
        library, dtype = adapter(PyTorch, array.device.index if array.is_cuda else None), dtype_of(array.dtype)
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        pending = ("conjugate",) * array.is_conj() + ("negative",) * array.is_neg()
        return Strided(library, dtype, tuple(array.shape), strides, array.data_ptr(), pending=pending)

    @staticmethod
    def accept(array: Any, is_out: bool = False) -> Any:
        if array._is_zerotensor():  # autograd makes tensors of zeros that have no memory
            if is_out:
                raise FusecValueError("out is a tensor of zeros that has no memory")
            array = sys.modules["torch"].zeros((), dtype=array.dtype, device=array.device).expand(array.shape)
        if array.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise FusecTypeError("this tensor must not require gradients: detach it, or call under torch.no_grad()")
        if are_operators_watched():
            raise FusecTypeError("PyTorch's tracers and modes can record only a plain call: do this outside of them")
        if is_transformed(array):
            raise FusecTypeError("torch.func and dual tensors can go only through a plain call, with no out=")
        if array.is_nested:
            raise FusecTypeError("nested tensors are not supported: pad them, or call once for each part")
        if not _has_dense_data(array):
            raise FusecTypeError(f"only dense tensors with data are supported, not {array.layout} on {array.device}")
        if array.device.type not in ("cpu", "cuda"):
            raise FusecTypeError(f"tensors on {array.device} are not supported, only those on cpu and cuda")
        return array

    def claim(self, array: Any, target: Target) -> None:
        self._torch.autograd.graph.increment_version(array)  # so that a backward pass that saved it notices

    def allocator(self, dense: Strided) -> Allocator:
        shape, kind = tuple(map(int, dense.shape)), getattr(self._torch, dense.dtype.label)
        strides = tuple([int(stride) // dense.dtype.itemsize for stride in dense.strides])
        if self._quick_empty:
            return partial(self._quick_empty, shape, strides, kind), self._torch.Tensor.data_ptr
        empty = partial(self._torch.empty_strided, shape, strides, dtype=kind, device=self._device)
        return empty, self._torch.Tensor.data_ptr

    def workspace_allocator(self, size: int) -> Allocator:
        """On the host it is NumPy's, which asks for huge pages. Faults on small ones can take longer than the call."""
        return NUMPY.workspace_allocator(size) if self.device_id is None else super().workspace_allocator(size)

    def free_bytes(self) -> int:
        if self.device_id is None:
            return super().free_bytes()
        cuda = self._torch.cuda
        (free, total), used = cuda.mem_get_info(self.device_id), cuda.memory_allocated(self.device_id)
        cached = cuda.memory_reserved(self.device_id) - used
        # A workspace is one block, so it must fit in either.
        return min(max(free, cached), int(total * cuda.get_per_process_memory_fraction(self.device_id)) - used)

    def select_device(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device_id is None else self._torch.cuda.device(self.device_id)

    def stream(self) -> int:
        return 0 if self.device_id is None else self._current_stream(self.device_id)

    def emit_stream(self, script: Script) -> str:
        return "0" if self.device_id is None else f"{script.name(self._current_stream)}({self.device_id})"

    def synchronize(self) -> None:
        if self.device_id is not None:
            self._torch.cuda.current_stream(self.device_id).synchronize()


def are_operators_watched() -> bool:
    """Whether a tracer or a mode must see each operator. A kernel that is launched directly would escape it."""
    torch = sys.modules["torch"]
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    modes = torch.overrides._get_current_function_mode_stack() if torch._C._is_torch_function_mode_enabled() else ()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)  # that one only sets a default device


def is_transformed(tensor: Any) -> bool:
    """Whether the tensor is a dual one, or stands for another under a transform of `torch.func`."""
    return sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor) or _is_dual(tensor)


def _is_dual(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _has_dense_data(tensor: Any) -> bool:
    with suppress(RuntimeError):  # it has no strided storage
        return len(tensor.stride()) == len(tensor.shape) and bool(tensor.data_ptr() or not tensor.numel())
    return False
