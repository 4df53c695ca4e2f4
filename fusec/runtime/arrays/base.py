"""What the runtime knows of any array, and what it asks of the array's library."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from math import prod
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fusec.driver.memory import SURELY_FREE
from fusec.frontend.source import Target
from fusec.ir.dtypes import DType
from fusec.ir.graph import View
from fusec.support.limits import free_host_bytes
from fusec.support.scripts import Script

Allocator = tuple[Callable[[], Any], Callable[[Any], int]]
"""One function gives an owner of fresh memory on each call, and the other gives an owner's address."""
Run = Callable[[Sequence[Any], Sequence[Any]], Any]
"""A bound call. It takes the values that `signature` gives, and the arguments themselves, and gives the results."""

CACHE_LINE = 64


class Origin(NamedTuple):
    """How the host array lies that an upload stands for."""

    strides: tuple[int, ...]
    alignment: int
    is_shared: bool
    """Whether it is an out that may overlap another of the call's arrays."""


class Strided(NamedTuple):
    """Describes an array of any library, without keeping its memory alive."""

    library: Library
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides are in bytes."""
    address: int
    swapped: bool = False
    """Whether the bytes of each element are in the opposite order to this machine's."""
    pending: tuple[str, ...] = ()
    """Operators that are still to be applied to what is in memory, as in PyTorch's lazy conjugates."""
    is_borrowed: bool = False
    """Whether the call is given a ForeignArray for it, in place of an address."""
    seal: int = 0
    """What a signature says of the array's Seal. It is 0 unless there is one."""
    origin: Origin | None = None
    """None unless the call is given an Upload for it."""

    @staticmethod
    def dense(library: Library, dtype: DType, shape: tuple[int, ...], order: str) -> Strided:
        """Describes a fresh array in C or F order before it is allocated."""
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
        """The order, C or F, of an array that is dense."""
        return "C" if self.strides == Strided.dense(self.library, self.dtype, self.shape, "C").strides else "F"

    @property
    def view(self) -> View:
        lowest_bit = self.address & -self.address
        return View(self.strides, min(lowest_bit or 16, 16), self.swapped)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first byte and the byte past the last, counted from the address."""
        low, high = 0, self.dtype.itemsize
        for extent, stride in zip(self.shape, self.strides):
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low, high

    def as_numpy(self) -> np.ndarray:
        """A view of the same addresses. It keeps nothing alive, and only host memory may be touched through it."""
        interface = {"version": 3, "shape": self.shape, "strides": self.strides, "data": (self.address or 16, False)}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{self.dtype.itemsize}"}))

    def emit_address(self, value: str) -> str:
        """Emits the array's address, given the script's variable that holds either that or a ForeignArray."""
        return f"{value}.address" if self.is_borrowed else value


class Library(ABC):
    """An array library on one device: its allocator and its stream. The defaults are those of the host."""

    name: str
    device_id: int | None = None
    """The number of the CUDA device, or None for the host."""
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)
    precedence = 0
    """Where a call mixes libraries, the one with the highest precedence gives the results."""

    @property
    def place(self) -> str:
        return "cpu" if self.device_id is None else f"cuda:{self.device_id}"

    @property
    @abstractmethod
    def native(self) -> NativeLibrary:
        """The library whose stream and workspace this one's calls use."""

    def claim(self, array: Any, target: Target) -> None:  # noqa: B027
        """Runs before each write to a user's array, and raises if the array cannot be written."""

    @abstractmethod
    def allocator(self, dense: Strided) -> Allocator:
        """Makes fresh arrays with this dtype, shape and order."""

    def result_allocator(self, dense: Strided) -> Allocator:
        """Makes the arrays that the user gets, which may need more than `allocator` gives."""
        return self.allocator(dense)

    def emit_result(self, script: Script, array: str, rank: int) -> str:
        """Emits what the user gets for an array from `result_allocator`, once it is filled."""
        return array

    def workspace_allocator(self, size: int) -> Allocator:
        allocate, address_of = self.allocator(Strided.dense(self, DType.UINT8, (size + CACHE_LINE,), "C"))
        return self._retrying(allocate, size), lambda owner: -(-address_of(owner) // CACHE_LINE) * CACHE_LINE

    def free_bytes(self) -> int:
        """The bytes that the allocator could give now, counting those in its own cache."""
        return free_host_bytes()

    def release_caches(self) -> None:
        """Hands back to the GPU what CuPy's default pool and PyTorch keep unused.

        Other pools of CuPy are left alone, because a captured CUDA graph may use their free blocks.
        """
        if self.device_id is None:
            return
        if cupy := sys.modules.get("cupy"):
            with cupy.cuda.Device(self.device_id):
                cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def _retrying(self, allocate: Callable[[], Any], size: int) -> Callable[[], Any]:
        """Releases the caches if a large allocation fails: it was planned without them, and they may have refilled."""
        if self.device_id is None or size <= SURELY_FREE:
            return allocate

        def retry() -> Any:
            try:
                return allocate()
            except (MemoryError, RuntimeError):  # an allocator without a pool passes on CUDA's own error
                self.release_caches()
            return allocate()

        return retry

    def begin(self) -> None:  # noqa: B027
        """Runs before a call on borrowed or uploaded arrays allocates anything on the GPU."""

    def finishing(self, run: Run) -> Run:
        """Wraps a bound call in whatever must follow its last launch."""
        return run

    def on_device(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.select_device():
            return function(*arguments)

    def current_device(self) -> int | None:
        return None

    def select_device(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def stream(self) -> int:
        """The handle of the current stream."""
        return 0

    def emit_stream(self, script: Script) -> str:
        """Emits an expression that equals `stream()` and needs no Python frame."""
        return "0"

    def synchronize(self) -> None:  # noqa: B027
        """Waits for the current stream."""


class NativeLibrary(Library):
    """A library whose arrays a warm call reads directly, at no more cost than a few attributes."""

    array_class: ClassVar[tuple[str, str]]
    """The module and the name of the arrays' class. They are text, so that fusec need not import the library."""

    @property
    def native(self) -> NativeLibrary:
        return self

    @staticmethod
    @abstractmethod
    def describe(array: Any) -> Strided:
        """Describes an array that `accept` has given."""

    @staticmethod
    @abstractmethod
    def emit_signature(script: Script, array: str, address: str) -> str:
        """Adds a line that sets `address`, and emits all else about the array that a bound call depends on."""

    @staticmethod
    def emit_likeness(script: Script, arrays: Sequence[tuple[str, str, Any]]) -> str:
        """Emits a quicker test that several arrays have their examples' signatures, or nothing if there is none.

        Each is given as its variable, that of its address, and its example. The test may fail for arrays that are
        alike. Where it holds, it has set the addresses, and none is 0.
        """
        return ""

    @staticmethod
    def emit_modes(script: Script) -> str:
        """Emits the library's global settings that a bound call depends on, or nothing if there are none."""
        return ""

    @staticmethod
    def accept(array: Any, is_out: bool = False) -> Any:
        """The array in a form that kernels can take. Raises if it has none."""
        return array


@cache
def adapter(kind: Callable[[Any], Library], place: object) -> Library:
    """The one adapter for this library and device. Adapters compare by identity."""
    return kind(place)
