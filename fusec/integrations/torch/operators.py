"""A call as one of PyTorch's operators, which its compiler, its other tracers and its modes can all see."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from fusec.errors import FusecTypeError
from fusec.frontend.casting import as_dtype, is_scalar
from fusec.frontend.gradients.source import GradientSource
from fusec.frontend.modes import SavedModes
from fusec.frontend.subclasses import is_symbolic_tensor
from fusec.frontend.tracing.capture.leaves import example_of
from fusec.integrations.flat_calls import FlatSource, split
from fusec.integrations.torch.sites import Site, new_site, site_named
from fusec.integrations.torch.sizes import Sizes
from fusec.runtime.arrays import NUMPY, Strided
from fusec.runtime.dispatch.arguments import refuse_own_einsum
from fusec.runtime.dispatch.dispatcher import Dispatcher, as_sequence
from fusec.support.structures import flattened

_recorded: dict[tuple[Any, ...], str] = {}


def record(dispatcher: Dispatcher, arguments: Sequence[Any], out: Any) -> Any:
    """Makes a call through an operator, so that the tracer or mode that is active sees it."""
    outs = as_sequence(out)
    for each in (*arguments, *outs):
        if not is_symbolic_tensor(type(each)):
            refuse_own_einsum(type(each), "an array")
    values, constants = split(arguments)
    numbers = tuple([(place, each) for place, each in enumerate(values.values()) if is_scalar(each)])
    modes = SavedModes.now()
    given = [each for each in (*arguments, *outs) if isinstance(each, torch.Tensor)]
    # What is guessed for a graph with symbols must not be held against other calls.
    symbols = (sizes := Sizes.of(given)).places and sizes
    key = dispatcher.token, constants, modes, symbols, *[(place, type(each), repr(each)) for place, each in numbers]
    if (name := _recorded.get(key)) is None:
        flat = dispatcher.derived(FlatSource(dispatcher.source, constants, modes), dispatcher.options, dispatcher.order)
        name = _recorded[key] = new_site(Site(flat, modes, numbers))
    device = _on_calls_device(given).device
    arrays = [each for each in values.values() if not is_scalar(each)]
    tensors = [
        each if isinstance(each, torch.Tensor) else torch.tensor(np.array(each), device=device) for each in arrays
    ]
    if out is None:
        results = call(name_to_record(name, tensors, None), tensors)
        return site_named(name).structure.around(results)
    if torch.jit.is_tracing() or not all(isinstance(each, torch.Tensor) for each in outs):
        raise FusecTypeError("PyTorch cannot record a call with this out=: use the result that is returned")
    _call_into(name_to_record(name, tensors, outs), tensors, list(outs))
    return out


def name_to_record(name: str, tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor] | None) -> str:
    """An exported program gets the chain itself for a name, so that it needs nothing of this process."""
    if not torch.compiler.is_exporting():
        return name
    from fusec.integrations.torch.exporting import exported  # most programs never need it

    return exported(site_named(name), tensors, outs)


@torch.library.custom_op("fusec::call", mutates_args=())
def call(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    site = site_named(name)
    with torch.no_grad(), site.modes.restored():
        results = site.dispatcher(*site.arguments(tensors))
    arrays, structure = flattened(results, torch.is_tensor)
    site.check(tensors, arrays, structure)
    site.structure = structure
    return arrays


@torch.library.custom_op("fusec::call_into", mutates_args=("outs",))
def _call_into(name: str, tensors: list[torch.Tensor], outs: list[torch.Tensor]) -> None:
    site = site_named(name)
    with torch.no_grad(), site.modes.restored():
        site.dispatcher(*site.arguments(tensors), out=outs)


@call.register_fake
def _empty_results(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Gives fake results for fake tensors, and results without data for tensors on the meta device."""
    site, model = site_named(name), _on_calls_device(tensors)
    forecast, order = site.forecast(tensors), site.dispatcher.order_for([*map(_laid_out, tensors)])
    shapes = forecast.shapes([each.shape for each in tensors])
    return [
        model.new_empty_strided(shape, _dense_strides(shape, order), dtype=dtype)
        for shape, (dtype, _) in zip(shapes, forecast.types)
    ]


def _on_calls_device(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One of the tensors that is on the call's device."""
    return next((each for each in tensors if each.device.type != "cpu"), tensors[0])


def _laid_out(fake: torch.Tensor) -> Strided:
    dtype = as_dtype(fake.dtype)
    strides = tuple([example_of(stride) * dtype.itemsize for stride in fake.stride()])
    return Strided(NUMPY, dtype, (*map(example_of, fake.shape),), strides, address=16)


def _dense_strides(shape: Sequence[Any], order: str) -> list[Any]:
    strides = [1]
    for extent in shape if order == "F" else reversed(shape):
        strides.append(strides[-1] * torch.sym_max(extent, 1))
    return strides[:-1] if order == "F" else strides[:-1][::-1]


def _save(ctx: Any, inputs: tuple[str, list[torch.Tensor]], output: list[torch.Tensor]) -> None:
    ctx.site, tensors = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangents: list[torch.Tensor]) -> tuple[None, list[torch.Tensor | None]]:
    tensors = ctx.saved_tensors
    wrt = tuple([place for place, is_needed in enumerate(ctx.needs_input_grad[1]) if is_needed])
    gradients: list[torch.Tensor | None] = [None] * len(tensors)
    name = _site_of_gradients(ctx.site, len(tensors), len(cotangents), wrt)
    given = [*tensors, *cotangents]
    for place, gradient in zip(wrt, call(name_to_record(name, given, None), given)):
        if gradient.shape == tensors[place].shape:  # an unused argument's gradient is empty
            gradients[place] = gradient.to(tensors[place].device)
    return None, gradients


@cache
def _site_of_gradients(name: str, tensor_count: int, result_count: int, wrt: tuple[int, ...]) -> str:
    """The name of the site that gives a site's gradients. The positions in `wrt` count only the tensors."""
    site = site_named(name)
    forward, taken = site.dispatcher, dict(site.numbers)
    given = tensor_count + len(taken)
    positions = [position for position in range(given) if position not in taken]
    cotangents = range(given, given + result_count)
    source = GradientSource(forward.source, cotangents, tuple([positions[place] for place in wrt]))
    return new_site(Site(forward.derived(source, forward.options.for_gradients), site.modes, site.numbers))


call.register_autograd(_backward, setup_context=_save)
