"""Has the driver describe a launch's arrays to the copy engine."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

from fusec.errors import DeviceError
from fusec.ir.expr import Const, Expr
from fusec.ir.lanes.hopper import CHUNK_BYTES, TensorMap
from fusec.runtime.devices import cuda_driver

MAP_BYTES, MAP_ALIGNMENT, ADDRESS_BYTES = 128, 64, 8
_MADE_UP_ADDRESS = 0x7F12_3456_7890


def after_the_address(tensor_map: TensorMap, values: Mapping[Expr, int], device_id: int) -> bytes:
    """A map starts with its array's address, which is all that changes from call to call. This is the rest."""
    driver, itemsize = cuda_driver.bindings(), tensor_map.array.dtype.itemsize
    extents, strides = (
        [int(each.value.real) if isinstance(each, Const) else values[each] for each in part]
        for part in (tensor_map.extents, tensor_map.strides)
    )
    # The stride of an axis with one element may be anything, and the driver checks it all the same.
    pitches = [stride * itemsize if extent > 1 else CHUNK_BYTES for extent, stride in zip(extents[1:], strides)]
    element = "TFLOAT32" if tensor_map.leading_bits else f"UINT{8 * itemsize}"
    with cuda_driver.on_device(device_id):
        encoded = cuda_driver.call(
            "cuTensorMapEncodeTiled",
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(extents),
            _MADE_UP_ADDRESS,
            [*map(driver.cuuint64_t, extents)],
            [*map(driver.cuuint64_t, pitches)],
            [*map(driver.cuuint32_t, tensor_map.box)],
            [driver.cuuint32_t(1)] * len(extents),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.box[0] * itemsize}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    whole = ctypes.string_at(encoded.getPtr(), MAP_BYTES)
    if int.from_bytes(whole[:ADDRESS_BYTES], "little") != _MADE_UP_ADDRESS:
        raise DeviceError("this NVIDIA driver lays a tensor map out in an unknown way; target='sm_80' does without one")
    return whole[ADDRESS_BYTES:]
