"""cuTENSOR through nvmath's thin bindings, which cost far less a call than its contraction objects."""

import math
import weakref
from collections.abc import Sequence
from functools import cache

import cupy
import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cutensor

from fusec.benchmarking.dialects import Skipped

# Each dtype has cuTENSOR's name for it, the type of its arithmetic, and the type of alpha and beta.
_TYPES = {
    "float16": (CudaDataType.CUDA_R_16F, cutensor.ComputeDesc.COMPUTE_32F, "float32"),
    "float32": (CudaDataType.CUDA_R_32F, cutensor.ComputeDesc.COMPUTE_32F, "float32"),
    "float64": (CudaDataType.CUDA_R_64F, cutensor.ComputeDesc.COMPUTE_64F, "float64"),
    "complex64": (CudaDataType.CUDA_C_32F, cutensor.ComputeDesc.COMPUTE_32F, "complex64"),
    "complex128": (CudaDataType.CUDA_C_64F, cutensor.ComputeDesc.COMPUTE_64F, "complex128"),
}


@cache
def _handle(has_jit: bool) -> int:
    """A handle caches plans, so those with compiled kernels have their own."""
    return cutensor.create()


class PlannedStep:
    """An einsum of up to three CuPy arrays. It is planned at the first call; later operands must lie as those did."""

    def __init__(self, subscripts: str, has_jit: bool = False) -> None:
        inputs, self._result = subscripts.split("->")
        self._inputs, self._has_jit, self._plan = inputs.split(","), has_jit, None

    def __call__(self, *operands: cupy.ndarray) -> cupy.ndarray:
        if self._plan is None:
            self._make_plan(operands)
        out = cupy.empty(self._shape, operands[0].dtype)
        sources, target = [operand.data.ptr for operand in operands], out.data.ptr
        self._run(*self._before, *sources, self._beta, target, target, *self._after, cupy.cuda.get_current_stream().ptr)
        return out

    def _make_plan(self, operands: Sequence[cupy.ndarray]) -> None:
        handle, dtype = _handle(self._has_jit), operands[0].dtype
        if dtype.name not in _TYPES:
            raise Skipped(f"it has no {dtype.name}")
        _, arithmetic, scalar = _TYPES[dtype.name]
        extents = {label: n for labels, x in zip(self._inputs, operands) for label, n in zip(labels, x.shape)}
        self._shape = tuple(extents[label] for label in self._result)
        sources = [part for pair in zip(operands, self._inputs) for part in _describe(handle, *pair)]
        target = _describe(handle, cupy.empty(self._shape, dtype), self._result)
        if len(operands) == 2:
            self._run = cutensor.contract
            operation = cutensor.create_contraction(handle, *sources, *target, *target[:2], arithmetic())
        elif len(operands) == 3:
            self._run = cutensor.contract_trinary
            operation = cutensor.create_contraction_trinary(handle, *sources, *target, *target[:2], arithmetic())
        else:
            self._run, add = cutensor.reduce, cutensor.Operator.OP_ADD
            operation = cutensor.create_reduction(handle, *sources, *target, *target[:2], add, arithmetic())
        jit_mode = cutensor.JitMode.DEFAULT if self._has_jit else cutensor.JitMode.NONE
        preference = cutensor.create_plan_preference(handle, cutensor.Algo.DEFAULT, jit_mode)
        size = cutensor.estimate_workspace_size(
            handle, operation, preference, cutensor.WorksizePreference.WORKSPACE_DEFAULT
        )
        self._plan = cutensor.create_plan(handle, operation, preference, size)
        weakref.finalize(self, cutensor.destroy_plan, self._plan)
        self._workspace, self._scalars = cupy.cuda.alloc(size), np.array([1, 0], scalar)
        alpha = self._scalars.ctypes.data
        self._before, self._beta = (handle, self._plan, alpha), alpha + self._scalars.itemsize
        self._after = self._workspace.ptr, size


def _describe(handle: int, array: cupy.ndarray, labels: str) -> tuple[int, list[int], int]:
    """The descriptor, modes and operator that cuTENSOR takes for each tensor."""
    strides = [stride // array.itemsize for stride in array.strides]
    data_type, alignment = _TYPES[array.dtype.name][0], math.gcd(array.data.ptr, 256)
    descriptor = cutensor.create_tensor_descriptor(handle, array.ndim, list(array.shape), strides, data_type, alignment)
    return descriptor, [ord(label) for label in labels], cutensor.Operator.OP_IDENTITY
