"""Products on a GPU, which go to cuBLAS and cuTENSOR directly. No setting of an array library can then reach them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import gcd, prod
from typing import Any

from fusec.ir.dtypes import DType
from fusec.runtime.devices import cuda_driver
from fusec.runtime.devices.vendors import Missing, Refusal, cublas, cutensor
from fusec.runtime.interpreter.backends.base import Backend, Contraction, Matrices, Rates
from fusec.runtime.interpreter.steps import STREAM, Declined, Instruction, Scalar, Slots, View

_LARGE_POINTS = 1 << 30
_SMALL_WORKSPACE_BYTES = 4 << 20
_LARGEST_SIDE = 2**31 - 1
# A plan takes cuTENSOR a while, so it must be clearly the better for a product that cuBLAS can do in one call.
_CUTENSOR_HANDICAP = 1.3
# Copies that give cuBLAS its matrices take up to so many further calls.
_CALLS_OF_COPIES = 3

PIECE_LENGTH = 256
"""A scatter first reduces pieces of at most so many terms, so that no row holds up the GPU."""


class GpuBackend(Backend):
    """The rates are those of a data-centre GPU."""

    rates = Rates(1.2e-5, 5e-13, 1e-11, 2e-11, function=2e-12, flop=2.5e-14, matrix=2e-9, tile=16, depth=1e-8)
    chunk_bytes = 512 << 20
    scales = True
    # The whole search takes as long as a hundred calls here, and a worker makes it for the kernels anyway.
    search_effort = 1 / 4

    def __init__(self, device_id: int) -> None:
        self._device_id, self._thread = device_id, _WithContext(device_id)

    @cached_property
    def _cublas(self) -> cublas.Cublas:
        with cuda_driver.on_device(self._device_id):
            return cublas.Cublas()

    @cached_property
    def _cutensor(self) -> cutensor.Cutensor | None:
        try:
            with cuda_driver.on_device(self._device_id):
                return cutensor.Cutensor()
        except Missing:
            return None

    def matrices(self, dtype: DType, points: int, may_round: bool) -> Matrices | None:
        if dtype.kind not in "fc":
            return None
        size = cublas.WORKSPACE_BYTES if points >= _LARGE_POINTS else _SMALL_WORKSPACE_BYTES
        return Matrices(partial(self._gemm, may_round, size), 1, size)

    def _gemm(self, may_round: bool, workspace_bytes: int, operands: Sequence[Any]) -> Instruction:
        """cuBLAS's matrices run down their columns, so it multiplies the transposes: b's by a's."""
        a, b, result = operands[0], operands[1], operands[-1]
        (*batch, rows, columns), depth = result.shape, a.shape[-1]
        if max(*result.shape, depth) > _LARGEST_SIDE:
            raise Declined("a product is too large for cuBLAS")
        try:
            matrices, sides = (_matrix(b), _matrix(a), _matrix(result)), (columns, rows, depth)
            run = self._cublas.gemm(matrices, sides, prod(batch), may_round, workspace_bytes)
        except Missing as reason:
            raise Declined(f"cuBLAS is needed, but {reason}") from None
        return self._launch(run, [b, a, *operands[2:]])

    def contraction(self, a: View, b: View, result: View, may_round: bool, rival: float) -> Contraction | None:
        dtype, views, rates = a.dtype, (a, b, result), self.rates
        extents = dict(zip(a.axes + b.axes, a.shape + b.shape))
        traffic = sum([prod(view.shape) for view in views]) * dtype.itemsize
        seconds = rates.call + prod(extents.values()) * rates.term(dtype) + traffic * rates.byte
        if dtype.kind not in "fc" or result.dtype is not dtype or seconds * _CUTENSOR_HANDICAP + rates.call >= rival:
            return None
        if traffic * rates.byte > _CALLS_OF_COPIES * rates.call and _interleaves_matrices(a, b, result):
            return None
        if min([min(view.strides, default=0) for view in views]) <= 0 or not (library := self._cutensor):
            return None
        mode = dict(zip(extents, range(len(extents)))).__getitem__
        tensors = [
            cutensor.Tensor(
                tuple(map(mode, view.axes)),
                view.shape,
                tuple([stride // dtype.itemsize for stride in view.strides]),
                gcd(view.buffer.alignment, view.offset),
            )
            for view in views
        ]
        try:
            with cuda_driver.on_device(self._device_id):
                run, workspace_bytes = library.contraction(dtype, tuple(tensors), may_round)
        except Refusal:
            return None
        return Contraction(partial(self._launch, run), seconds, workspace_bytes)

    def _launch(self, run: Callable[..., None], operands: Sequence[Any]) -> Instruction:
        a, b, alpha, beta, workspace, result = operands
        places = [(view.buffer.slot, view.buffer.start + view.offset) for view in (a, b, result, workspace)]
        factors: list[Scalar] = [alpha, beta]
        thread = self._thread

        def launch(slots: Slots) -> None:
            _ = thread.has_context
            numbers = [each.constant if each.slot is None else slots[each.slot] for each in factors]
            run(*[slots[slot] + offset for slot, offset in places], slots[STREAM], *numbers)

        return launch


class _WithContext(threading.local):
    """A thread whose allocations all came from a pool has made no CUDA call that gives it a context."""

    has_context = True

    def __init__(self, device_id: int) -> None:
        if not int(cuda_driver.call("cuCtxGetCurrent")):
            cuda_driver.call("cuCtxSetCurrent", cuda_driver.context_of(device_id))


def _interleaves_matrices(a: View, b: View, result: View) -> bool:
    """Whether the result's adjacent elements are of different matrices, which slows cuTENSOR up to tenfold."""
    left, right, kept = set(a.axes), set(b.axes), set(result.axes)
    has_matrices = bool(left - right and right - left and (left & right) - kept)
    return has_matrices and min(zip(result.strides, result.axes))[1] in left & right


def _matrix(view: View) -> cublas.Matrix:
    """The transpose of the view's matrices. A dimension of extent 1 may have any stride."""
    *batch, down, across = [stride // view.dtype.itemsize for stride in view.strides]
    rows, columns = view.shape[-2:]
    if columns == 1 or (across == 1 and (rows == 1 or down >= columns)):
        return cublas.Matrix(view.dtype, cublas.AS_IT_IS, down if rows > 1 else columns, sum(batch))
    return cublas.Matrix(view.dtype, cublas.TRANSPOSED, across, sum(batch))
