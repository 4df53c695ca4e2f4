"""Lowers the primitive to a custom call of XLA's. The kernels are compiled here, while XLA compiles the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from fusec.integrations.jax.chains import Chain, type_of
from fusec.integrations.jax.handlers import handler_for
from fusec.integrations.jax.itineraries import itinerary_of
from fusec.runtime.arrays import Strided
from fusec.runtime.arrays.numpy import NumPy
from fusec.runtime.devices.itineraries import address_of
from fusec.runtime.dispatch.aliases import without_twins
from fusec.runtime.execute.forms import Form
from fusec.support.forks import delaying_forks

_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""What XLA's registry of handlers calls each."""
_registered: set[str] = set()


class _Buffers(NumPy):
    """XLA's memory on one device, for planning only."""

    name = "JAX"

    def __init__(self, device: Any) -> None:
        self._device = device
        self.device_id = None if device.platform == "cpu" else device.local_hardware_id

    def free_bytes(self) -> int:
        if not (counts := self._device.memory_stats()) or not counts.get("bytes_limit"):
            return super().free_bytes()
        return counts["bytes_limit"] - counts["bytes_in_use"]


@delaying_forks
def lower(platform: str, ctx: Any, *operands: Any, chain: Chain) -> Sequence[Any]:
    """The graph's constants become further operands, and the workspace is a further result."""
    traced, library = chain.traced, _Buffers(jax.local_devices(backend=platform)[0])
    given = [*zip(operands, ctx.avals_in), *map(_embedded, traced.constants.values())]
    values = [value for value, _ in given]
    # An operand that is given twice has one address, which can make a result symmetric.
    arguments = [
        Strided.dense(library, *type_of(kind), "C")._replace(address=address_of(values.index(value)))
        for value, kind in given
    ]
    traced = replace(traced, feeds=(*traced.feeds, *range(len(operands), len(values))), constants={})
    # A library's call cannot be made without the interpreter.
    options = replace(chain.options, backend="generated", progress=False)
    itinerary = itinerary_of(Form(without_twins(traced, arguments), arguments, library, options, "C", {}))

    if (name := f"fusec_{itinerary.digest}") not in _registered:
        handler = jax.ffi.pycapsule(handler_for(itinerary))
        jax.ffi.register_ffi_target(name, handler, platform=_PLATFORMS[platform])
        _registered.add(name)
    workspace = jax.core.ShapedArray(itinerary.result_bytes[-1:], np.uint8)
    read = [given[at] for at in itinerary.operands] + [*map(_embedded, itinerary.tables)]
    own = ctx.replace(avals_in=[kind for _, kind in read], avals_out=[*ctx.avals_out, workspace])
    *results, _ = jax.ffi.ffi_lowering(name)(own, *[value for value, _ in read])
    return results


def _embedded(constant: np.ndarray) -> tuple[Any, Any]:
    """A constant of XLA's program, and its type."""
    return mlir.ir_constant(constant), jax.core.ShapedArray(constant.shape, constant.dtype)
