"""Arrays of any library, seen as NumPy's on the host and as CuPy's on a GPU."""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from fusec.benchmarking.workloads import Array, Case
from fusec.support.structures import flattened


def has_gpu() -> bool:
    try:
        return bool(import_module("cupy").cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return False


def module_for(device: str) -> ModuleType:
    return np if device == "cpu" else import_module("cupy")


def dtype_name(array: Array) -> str:
    return getattr(array.dtype, "name", None) or str(array.dtype).removeprefix("torch.")


def is_tensor(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: Any) -> bool:
    """An array of rank 0 counts as a number."""
    return bool(getattr(value, "ndim", 0))


def is_dense(array: Array) -> bool:
    """Whether it fills its memory, in some order of its axes."""
    strides = array.stride() if is_tensor(array) else array.strides
    slowest_first = sorted(range(array.ndim), key=lambda axis: -strides[axis])
    if is_tensor(array):
        return array.permute(slowest_first).is_contiguous()
    return array.transpose(slowest_first).flags.c_contiguous and min(strides, default=0) >= 0


def cast(array: Array, dtype: str) -> Array:
    return array.to(getattr(sys.modules["torch"], dtype)) if is_tensor(array) else array.astype(dtype, copy=False)


def seen_by(xp: ModuleType, array: Array) -> Array:
    """The array as one of `xp`, in the same memory. Only bfloat16, which NumPy lacks, is copied to float32."""
    if is_tensor(array):
        array = array.detach().resolve_conj().resolve_neg()
    return xp.asarray(cast(array, "float32") if dtype_name(array) == "bfloat16" else array)


def exportable(xp: ModuleType, array: Array) -> Array:
    """The array in a form that every peer takes through DLPack. It is copied unless it is dense in some order."""
    if is_tensor(array) and dtype_name(array) == "bfloat16":
        return array.detach()
    array = seen_by(xp, array) if is_tensor(array) else xp.asarray(array)
    is_plain = xp is not np or (array.flags.writeable and array.flags.aligned and array.dtype.isnative)
    return array if is_dense(array) and is_plain else array.astype(array.dtype.newbyteorder("="), order="K")


def as_tuple(results: Any) -> tuple[Array, ...]:
    """The arrays among a call's results."""
    return tuple(flattened(results, lambda each: hasattr(type(each), "dtype"))[0])


def random_array(generator: Any, shape: list[int] | tuple[int, ...], dtype: str) -> Array:
    """Draws normal values, or integers from 0 to 3, which can serve as subscripts and whose sums stay small."""
    kind, normal = np.dtype(dtype).kind, generator.standard_normal
    if kind in "biu":
        return generator.integers(0, 4, shape).astype(dtype)
    return (normal(shape) + 1j * normal(shape) if kind == "c" else normal(shape)).astype(dtype, copy=False)


def random_operands(case: Case, xp: ModuleType) -> list[Array]:
    generator, operands = xp.random.default_rng(0), []
    for labels, layout in zip(case.operands.split(","), (case.layouts or case.operands).split(",")):
        values = random_array(generator, [case.extents[label] for label in layout], case.dtype)
        operands.append(values.transpose([layout.index(label) for label in labels]))
    return operands


def release_memory(xp: ModuleType) -> None:
    """Finishes pending work, and empties the libraries' pools so that none starves another."""
    gc.collect()
    if xp is not np:
        xp.cuda.Device().synchronize()
        xp.get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
