"""The array libraries, one adapter each. An adapter is made only when its library's arrays are met."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from math import prod
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fusec.errors import DeviceError, FusecTypeError, FusecValueError
from fusec.frontend.casting import as_dtype
from fusec.ir.dtypes import DType
from fusec.ir.graph import View
from fusec.runtime.scripts import Script

Allocator = tuple[Callable[[], Any], Callable[[Any], int]]
"""One function gives an owner of fresh memory on each call, and the other gives an owner's address."""

# An ndarray's address is the first field of its C struct, and `array.ctypes.data` takes eight times as long.
_word_at, _OBJECT_HEADER = ctypes.c_size_t.from_address, object.__basicsize__
_CACHE_LINE = 64


class Strided(NamedTuple):
    """An array of any library, without its owner."""

    library: Library
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    address: int
    swapped: bool = False

    @staticmethod
    def dense(library: Library, dtype: DType, shape: tuple[int, ...], order: str) -> Strided:
        """What a fresh array in C or F order will be."""
        strides, stride = [], dtype.itemsize
        for extent in shape if order == "F" else reversed(shape):
            strides.append(stride)
            stride *= max(extent, 1)
        return Strided(library, dtype, shape, tuple(strides if order == "F" else reversed(strides)), address=0)

    def __str__(self) -> str:
        dtype = f"byte-swapped {self.dtype}" if self.swapped else self.dtype
        where = f"{self.address & 15} bytes past a multiple of 16 on {self.library.place}"
        return f"a {self.library.name} array of {dtype} with shape {self.shape} and strides {self.strides}, {where}"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def order(self) -> str:
        """Of a dense array."""
        return "C" if self == Strided.dense(self.library, self.dtype, self.shape, "C") else "F"

    @property
    def view(self) -> View:
        lowest_bit = self.address & -self.address
        return View(self.strides, min(lowest_bit or 16, 16), self.swapped)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first byte and the byte past the last, counted from the address."""
        steps = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides)]
        return sum([step for step in steps if step < 0]), sum(
            [step for step in steps if step > 0]
        ) + self.dtype.itemsize

    def as_numpy(self) -> np.ndarray:
        """A view of the same addresses. It keeps nothing alive, and only host memory may be touched through it."""
        interface = {"version": 3, "shape": self.shape, "strides": self.strides, "data": (self.address or 16, False)}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{self.dtype.itemsize}"}))


class Library:
    """A library's arrays on one device. This is NumPy's adapter, and the base of the others."""

    name = "NumPy"
    card: int | None = None
    """The number of the CUDA device, or None for the host."""
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    @property
    def place(self) -> str:
        return "cpu" if self.card is None else f"cuda:{self.card}"

    @staticmethod
    def read(script: Script, array: str, address: str) -> str:
        """Adds a line that sets `address`. Spells all else that a bound call depends on, but the alignment."""
        script.lines.append(f"{address} = {script.name(_word_at)}(id({array}) + {_OBJECT_HEADER}).value")
        return f"{array}.dtype, {array}.shape, {array}.strides"

    @staticmethod
    def describe(array: Any) -> Strided:
        address = _numpy_address(array)
        return Strided(NUMPY, _dtype(array.dtype), array.shape, array.strides, address, not array.dtype.isnative)

    @staticmethod
    def resolve(array: Any) -> Any:
        """An equal array that kernels can take as it is."""
        return array

    def claim(self, out: Any) -> None:
        """Called before each write to a user's array."""
        if not out.flags.writeable:
            raise FusecValueError("out is read-only")

    def allocator(self, dense: Strided) -> Allocator:
        if dense.nbytes > sys.maxsize:
            raise FusecValueError(f"a result of shape {dense.shape} is too large for any memory")
        return partial(np.empty, dense.shape, dense.dtype.numpy, dense.order), _numpy_address

    def workspace_allocator(self, size: int) -> Allocator:
        allocate, address_of = self.allocator(Strided.dense(self, DType.UINT8, (size + _CACHE_LINE,), "C"))
        return allocate, lambda owner: -(-address_of(owner) // _CACHE_LINE) * _CACHE_LINE

    def on_card(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.select_card():
            return function(*arguments)

    def current_card(self) -> int | None:
        return None

    def select_card(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def spell_stream(self, script: Script) -> str:
        """An expression for the handle of the current stream."""
        return "0"

    def synchronize(self) -> None:
        """Wait for the current stream."""

    def from_bytes(self, data: np.ndarray, dtype: DType, shape: tuple[int, ...]) -> Any:
        """A device array whose elements, in C order, are copied from the host's `data`."""
        raise NotImplementedError

    def to_bytes(self, array: Any) -> np.ndarray:
        """The inverse of `from_bytes`."""
        raise NotImplementedError


NUMPY = Library()


class CuPy(Library):
    name = "CuPy"

    def __init__(self, card: int) -> None:
        import cupy

        self.card, self._cupy = card, cupy
        self.current_card = cupy.cuda.runtime.getDevice  # type: ignore[method-assign]
        self._current_stream = cupy.cuda.get_current_stream

    @staticmethod
    def read(script: Script, array: str, address: str) -> str:
        script.lines.append(f"{address} = ({array}_data := {array}.data).ptr")
        return f"{array}_data.device_id, {array}.dtype, {array}.shape, {array}.strides"

    @staticmethod
    def describe(array: Any) -> Strided:
        library, dtype = _adapter(CuPy, array.data.device_id), array.dtype
        return Strided(library, _dtype(dtype), array.shape, array.strides, array.data.ptr, not dtype.isnative)

    def claim(self, out: Any) -> None:
        pass

    def allocator(self, dense: Strided) -> Allocator:
        layout = () if dense.order == "C" else (None, None, dense.order)
        return partial(self._cupy.ndarray, dense.shape, dense.dtype.numpy, *layout), attrgetter("data.ptr")

    def workspace_allocator(self, size: int) -> Allocator:
        return partial(self._cupy.cuda.alloc, size), attrgetter("ptr")

    def select_card(self) -> AbstractContextManager[Any]:
        return self._cupy.cuda.Device(self.card)

    def spell_stream(self, script: Script) -> str:
        return f"{script.name(self._current_stream)}({self.card}).ptr"

    def synchronize(self) -> None:
        self._current_stream(self.card).synchronize()

    def from_bytes(self, data: np.ndarray, dtype: DType, shape: tuple[int, ...]) -> Any:
        with self.select_card():
            return self._cupy.ndarray(shape, dtype.numpy, self._cupy.asarray(data).data)

    def to_bytes(self, array: Any) -> np.ndarray:
        with self.select_card():
            return self._cupy.ndarray((array.nbytes,), np.uint8, array.data).get()


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self, card: int | None) -> None:
        import torch

        self.card, self._torch, self._device = card, torch, torch.device("cpu" if card is None else f"cuda:{card}")
        self.memory_errors = MemoryError, torch.cuda.OutOfMemoryError
        if card is not None:
            # The public spellings of this and of the current stream take longer than a launch.
            self.current_card = torch._C._cuda_getDevice  # type: ignore[method-assign]

    @staticmethod
    def read(script: Script, array: str, address: str) -> str:
        script.lines.append(f"{array}_kind, {address} = {script.name(_read_tensor)}({array})")
        return f"{array}_kind"

    @staticmethod
    def describe(array: Any) -> Strided:
        if array.device.type not in ("cpu", "cuda"):
            raise FusecTypeError(f"tensors on {array.device} are not supported, only those on cpu and cuda")
        library, dtype = _adapter(PyTorch, array.device.index if array.is_cuda else None), _dtype(array.dtype)
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        return Strided(library, dtype, tuple(array.shape), strides, array.data_ptr())

    @staticmethod
    def resolve(array: Any) -> Any:
        import torch

        if array.requires_grad and torch.is_grad_enabled():
            raise FusecTypeError("fusec computes no gradients: detach the tensor, or call under torch.no_grad()")
        array = array.resolve_conj().resolve_neg()
        if _read_tensor(array)[0] is None:
            raise FusecTypeError(f"only dense tensors with data are supported, not {array.layout} on {array.device}")
        return array

    def claim(self, out: Any) -> None:
        self._torch.autograd.graph.increment_version(out)  # so that a backward pass that saved `out` notices

    def allocator(self, dense: Strided) -> Allocator:
        strides = tuple([stride // dense.dtype.itemsize for stride in dense.strides])
        kind = getattr(self._torch, dense.dtype.label)
        empty = partial(self._torch.empty_strided, dense.shape, strides, dtype=kind, device=self._device)
        return empty, self._torch.Tensor.data_ptr

    def spell_stream(self, script: Script) -> str:
        return "0" if self.card is None else f"{script.name(self._torch._C._cuda_getCurrentRawStream)}({self.card})"

    def select_card(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.card is None else self._torch.cuda.device(self.card)

    def synchronize(self) -> None:
        if self.card is not None:
            self._torch.cuda.current_stream(self.card).synchronize()

    def from_bytes(self, data: np.ndarray, dtype: DType, shape: tuple[int, ...]) -> Any:
        tensor = self.allocator(Strided.dense(self, dtype, shape, "C"))[0]()
        if data.size:
            tensor.view(-1).view(self._torch.uint8).copy_(self._torch.from_numpy(data))
        return tensor

    def to_bytes(self, array: Any) -> np.ndarray:
        return array.view(-1).view(self._torch.uint8).cpu().numpy()


@cache
def _adapter(kind: Callable[[Any], Library], card: int | None) -> Library:
    return kind(card)


_dtype = cache(as_dtype)


def current_cupy() -> Library:
    try:
        import cupy

        return _adapter(CuPy, cupy.cuda.runtime.getDevice())
    except ImportError as error:
        raise DeviceError("device='cuda' needs CuPy: install fusec with its extra cuda13 or cuda12") from error
    except RuntimeError as error:
        raise DeviceError(f"device='cuda' needs an NVIDIA card and its driver: {error}") from error


def _numpy_address(array: np.ndarray) -> int:
    return _word_at(id(array) + _OBJECT_HEADER).value


def _read_tensor(tensor: Any) -> tuple[Any, int]:
    """Its kind, or None if kernels cannot take it as it is; and its address."""
    if not (tensor.is_conj() or tensor.is_neg() or (tensor.requires_grad and sys.modules["torch"].is_grad_enabled())):
        try:
            if (address := tensor.data_ptr()) or not tensor.numel():
                return (tensor.device, tensor.dtype, tensor.shape, tensor.stride()), address
        except RuntimeError:  # it has no strided storage
            pass
    return None, 0
