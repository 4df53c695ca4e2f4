"""Makes sealed arrays: copies that refuse to be changed, in a subclass of their library's own class."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fusec.errors import FusecValueError
from fusec.frontend.casting import dtype_of
from fusec.frontend.seals import Seal, Sealed
from fusec.runtime.arrays.cupy import CuPy
from fusec.runtime.arrays.libraries import library_of
from fusec.runtime.arrays.pytorch import PyTorch

SEALS: WeakValueDictionary[int, Seal] = WeakValueDictionary()
"""By their arrays' addresses, which are all that a bound call's launches are given."""
UNCHANGEABLE = "{} is from fusec.index or fusec.constant, and cannot be changed: make another"

_CHANGES = re.compile(
    r"__(setitem|i(add|sub|mul|(true|floor)?div|mod|pow|matmul|and|or|xor|[lr]shift))__"
    r"|(?!requires_grad|share_memory|detach)[a-z]\w*_"
)


def sealed(array: Any, is_constant: bool) -> Any:
    """A dense copy of a native array, on the same device."""
    library = library_of(type(array))
    assert library
    copy, values = (_of_tensor if library is PyTorch else _of_cupy if library is CuPy else _of_numpy)(array)
    copy._seal = SEALS[library.describe(copy).address] = Seal(values, is_constant)
    return copy


def _reduced(self: Any, protocol: int) -> tuple[Any, ...]:
    """A pickle or a deep copy is sealed anew."""
    plain = type(self).__bases__[1]
    view = self.as_subclass(plain) if hasattr(self, "as_subclass") else self.view(type=plain)
    return (sealed, (view, self._seal.is_constant)) if self._seal else view.__reduce_ex__(protocol)


class SealedNumPy(Sealed, np.ndarray):
    __reduce_ex__ = _reduced  # type: ignore[assignment]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """What is computed from it is a plain array. Unlike all else, `ufunc.at` would write to a read-only one."""
        if method == "at" and isinstance(args[0], SealedNumPy) and not args[0].flags.writeable:
            raise FusecValueError(UNCHANGEABLE.format("this array"))
        outs = kwargs.get("out")
        result = getattr(ufunc, method)(*_plain(args), **{name: _plain(each) for name, each in kwargs.items()})
        return outs[0] if outs and len(outs) == 1 else result


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return value.view(np.ndarray) if type(value) is SealedNumPy else value


def _of_numpy(array: np.ndarray) -> tuple[Any, np.ndarray]:
    """No flag can make an array over `bytes` writable. Python shares the shortest `bytes`, so these are padded."""
    values = np.frombuffer(array.tobytes() + bytes(2), array.dtype, array.size).reshape(array.shape)
    return values.view(SealedNumPy), values


def _of_cupy(array: Any) -> tuple[Any, np.ndarray]:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(array.data.device_id):
        cupy.copyto(copy := _cupy_class()(array.shape, array.dtype), array)
        return copy, copy.get()


def _of_tensor(tensor: Any) -> tuple[Any, np.ndarray]:
    torch, dtype = sys.modules["torch"], dtype_of(tensor.dtype)
    with torch.inference_mode(False):  # only then has it a version
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        values = (dense.float() if dtype.is_half else dense).numpy(force=True).astype(dtype.numpy)
        return dense.as_subclass(_tensor_class()), values


@cache
def _cupy_class() -> type:
    return _refusing("SealedCuPy", sys.modules["cupy"].ndarray, ["fill", "put", "set", "sort", "partition"], {})


@cache
def _tensor_class() -> type:
    def copied(self: Any, memo: Any) -> Any:
        return self.clone() if self._seal is None else sealed(self, self._seal.is_constant)

    def numpy(self: Any, **options: Any) -> np.ndarray:
        array = torch.Tensor.numpy(self, **options)
        array.flags.writeable = self._seal is None
        return array

    def moving(method: Callable[..., Any]) -> Callable[..., Any]:
        """A Seal is known by its array's address."""

        def move(self: Any, *args: Any) -> Any:
            self._seal = None
            return method(self, *args)

        return move

    torch = sys.modules["torch"]
    own = {"__torch_function__": torch._C._disabled_torch_function_impl, "__deepcopy__": copied, "numpy": numpy}
    # A write through the usual `.data` would not count as a version.
    own["data"] = property(torch.Tensor.detach, moving(torch.Tensor.data.__set__))
    own["share_memory_"] = moving(torch.Tensor.share_memory_)
    return _refusing("SealedTensor", torch.Tensor, [], own)


def _refusing(name: str, plain: type, others: list[str], attributes: dict[str, Any]) -> type:
    """A subclass whose methods refuse to change a sealed array, or a view of one."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        def change(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._seal or getattr(getattr(self, "base", None), "_seal", None):
                raise FusecValueError(UNCHANGEABLE.format("this array"))
            return method(self, *args, **kwargs)

        return change

    changes = {each: guarded(getattr(plain, each)) for each in dir(plain) if _CHANGES.fullmatch(each) or each in others}
    return type(name, (Sealed, plain), {**changes, **attributes, "__reduce_ex__": _reduced, "__module__": __name__})
