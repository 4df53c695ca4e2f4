"""How machines hold values: a half as its bits, a bool in memory as a byte, and a fragment as a run of elements."""

from __future__ import annotations

import math

import numpy as np

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const
from fusec.ir.target import Atom, Fragment


def stored(dtype: DType) -> DType:
    return DType.UINT8 if dtype is DType.BOOL else dtype


def slots(atom: Atom, fragment: Fragment) -> int:
    return math.prod(size for name, size in atom.digits if name in fragment.vector + fragment.registers)


def rounded(constant: Const) -> np.generic:
    with np.errstate(over="ignore"):
        return constant.dtype.numpy.type(constant.value)


def bits_of(constant: Const) -> int:
    if constant.dtype is DType.BFLOAT16:  # without ml_dtypes, which users of PyTorch may lack
        single = bits_of(Const(constant.value, DType.FLOAT32))
        return (single + 0x7FFF + (single >> 16 & 1)) >> 16
    return int(rounded(constant).view(constant.dtype.unsigned.numpy))
