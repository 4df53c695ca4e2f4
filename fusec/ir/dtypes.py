"""Element types. NumPy has no bfloat16, so the IRs have their own."""

from __future__ import annotations

from enum import Enum

import numpy as np


class DType(Enum):
    """An element type: NumPy's name for it, NumPy's kind letter, and its size in bytes."""

    BOOL = "bool", "b", 1
    INT8 = "int8", "i", 1
    INT16 = "int16", "i", 2
    INT32 = "int32", "i", 4
    INT64 = "int64", "i", 8
    UINT8 = "uint8", "u", 1
    UINT16 = "uint16", "u", 2
    UINT32 = "uint32", "u", 4
    UINT64 = "uint64", "u", 8
    FLOAT16 = "float16", "f", 2
    BFLOAT16 = "bfloat16", "f", 2
    FLOAT32 = "float32", "f", 4
    FLOAT64 = "float64", "f", 8
    COMPLEX64 = "complex64", "c", 8
    COMPLEX128 = "complex128", "c", 16

    __hash__ = object.__hash__  # Enum's own is a Python call, and every node's hash ends here

    def __init__(self, label: str, kind: str, itemsize: int) -> None:
        self.label, self.kind, self.itemsize = label, kind, itemsize

    def __str__(self) -> str:
        return self.label

    @property
    def is_half(self) -> bool:
        return self in (DType.FLOAT16, DType.BFLOAT16)

    @property
    def arithmetic(self) -> DType:
        """The type that values of this type are computed in."""
        return DType.FLOAT32 if self.is_half else self

    @property
    def real(self) -> DType:
        """The type of one part of a complex number."""
        return BY_NAME[f"float{4 * self.itemsize}"] if self.kind == "c" else self

    def holds(self, other: DType) -> bool:
        """Whether it is the other type, or both are floating and it is wider."""
        return self is other or (self.kind == other.kind == "f" and self.itemsize > other.itemsize)

    @property
    def unsigned(self) -> DType:
        """The unsigned integer of the same size."""
        return BY_NAME[f"uint{8 * self.itemsize}"]

    @property
    def numpy(self) -> np.dtype:
        if self is DType.BFLOAT16:
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(self.label)


BY_NAME = {dtype.label: dtype for dtype in DType}


def promote(*dtypes: DType) -> DType:
    """NumPy's promotion. bfloat16 promotes as float16 does, and the two together give float32."""
    stand_ins = [DType.FLOAT16 if dtype is DType.BFLOAT16 else dtype for dtype in dtypes]
    result = BY_NAME[np.result_type(*(dtype.numpy for dtype in stand_ins)).name]
    if result is DType.FLOAT16 and DType.BFLOAT16 in dtypes:
        return DType.FLOAT32 if DType.FLOAT16 in dtypes else DType.BFLOAT16
    return result
