"""Matrix products in NumPy's own BLAS."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace

import numpy as np

from fusec.ir.graph import Index
from fusec.passes.pairwise import Operand
from fusec.passes.planning.routes import Routed
from fusec.passes.program import LibraryCall
from fusec.runtime.vendors import Prepared, Refusal, element_strides

_CORE_NAMES = ("scipy_openblas_get_corename64_", "openblas_get_corename64_", "openblas_get_corename")
_WITH_AVX512 = (b"skylakex", b"cooperlake", b"sapphirerapids")


def lacks_avx512() -> bool:
    """OpenBLAS takes older kernels on a processor that it does not know, or when it is told to."""
    library = ctypes.CDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
    for name in _CORE_NAMES:
        if core_name := getattr(library, name, None):
            core_name.restype = ctypes.c_char_p
            return core_name().lower() not in _WITH_AVX512
    return False


def prepare(step: Routed, call: LibraryCall) -> Prepared:
    assert step.gemm
    product, batch, m, n, k, _ = step.gemm
    if product.a.conjugated or product.b.conjugated:
        raise Refusal("NumPy would copy a conjugated operand")

    def interface(operand: Operand, *axes: Index) -> dict[str, object]:
        strides, itemsize = element_strides(operand, call, product.dtype), product.dtype.itemsize
        fast, slow = sorted(axes, key=strides.__getitem__)
        if strides[fast] != 1 or strides[slow] < call.extents[fast]:
            raise Refusal("an array's strides are not those of a matrix")
        order = (batch, *axes) if batch in strides else axes
        shape, steps = zip(*[(call.extents[index], strides[index] * itemsize) for index in order if index])
        return {"version": 3, "typestr": product.dtype.numpy.str, "shape": shape, "strides": steps}

    # The result's rows run along m, so it is b's transpose times a's.
    interfaces = interface(product.b, n, k), interface(product.a, k, m), interface(product.result, n, m)
    is_swapped = product.a != step.product.a

    def run(a: int, b: int, result: int, workspace: int, stream: int) -> None:
        addresses = (a, b, result) if is_swapped else (b, a, result)
        views = [
            SimpleNamespace(__array_interface__=each | {"data": (at, False)}) for each, at in zip(interfaces, addresses)
        ]
        with np.errstate(all="ignore"):
            np.matmul(*map(np.asarray, views))

    return Prepared(run, 0)
