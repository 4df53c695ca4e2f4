"""How both printers hold values: a half as its bits, and a bool in memory as a byte."""

from __future__ import annotations

import numpy as np

from fusec.ir.dtypes import BY_NAME, DType
from fusec.ir.expr import Const


def stored(dtype: DType) -> DType:
    return DType.UINT8 if dtype is DType.BOOL else dtype


def unsigned(dtype: DType) -> DType:
    return BY_NAME[f"uint{8 * dtype.itemsize}"]


def rounded(constant: Const) -> np.generic:
    with np.errstate(over="ignore"):
        return constant.dtype.numpy.type(constant.value)


def bits_of(constant: Const) -> int:
    if constant.dtype is DType.BFLOAT16:  # without ml_dtypes, which users of PyTorch may lack
        single = bits_of(Const(constant.value, DType.FLOAT32))
        return (single + 0x7FFF + (single >> 16 & 1)) >> 16
    return int(rounded(constant).view(unsigned(constant.dtype).numpy))
