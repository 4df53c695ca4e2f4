"""A call under `torch.func`'s transforms, or on dual tensors. Each transform gives another chain, which is fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

from fusec.errors import FusecTypeError
from fusec.frontend.batching import BatchedSource
from fusec.frontend.gradients.source import GradientSource, TangentSource
from fusec.frontend.modes import SavedModes
from fusec.frontend.source import Source
from fusec.integrations.flat_calls import FlatSource, split
from fusec.integrations.torch.autograd import kept
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.runtime.options import Options
from fusec.support.structures import Structure, flattened


def transformed(dispatcher: Dispatcher, arguments: Sequence[Any]) -> Any:
    if any(each.key() == TransformType.Functionalize for each in get_interpreter_stack() or ()):
        raise FusecTypeError("torch.func.functionalize cannot go through fusec: call it outside of that transform")
    values, constants = split(arguments)
    call = _Call(_related(dispatcher, FlatSource(dispatcher.source, constants, SavedModes.now()), dispatcher.options))
    results = _Node.apply(call, *values.values())
    return call.structures[0].around(results)


def _related(dispatcher: Dispatcher, source: Source, options: Options) -> Dispatcher:
    return dispatcher.related.get(source) or dispatcher.related.remember(source, dispatcher.derived(source, options))


@dataclass
class _Call:
    dispatcher: Dispatcher
    structures: list[Structure] = field(default_factory=list)
    """Gets the structure of the results when the call runs, however many batches deep that is."""

    def of(self, source: Source) -> _Call:
        return _Call(_related(self.dispatcher, source, self.dispatcher.options.for_gradients))


class _Node(torch.autograd.Function):
    """PyTorch binds the arguments of such a node by name on each call, which a plain training step is spared."""

    @staticmethod
    def forward(call: _Call, *values: Any) -> tuple[torch.Tensor, ...]:
        arrays, structure = flattened(call.dispatcher(*values), torch.is_tensor)
        call.structures.append(structure)
        return tuple(arrays)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call, *values = inputs
        tensors = [each if torch.is_tensor(each) else None for each in values]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.others = [None if torch.is_tensor(each) else kept(each) for each in values]
        ctx.are_inexact = [each.is_floating_point() or each.is_complex() for each in output]
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: _Call, *values: Any) -> tuple[Any, int]:
        batched = call.of(BatchedSource(call.dispatcher.source, in_dims[1:]))
        return _Node.apply(_Call(batched.dispatcher, call.structures), *values), 0

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        values, wrt = _values(ctx), [at for at, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        gradients: list[Any] = [None] * len(values)
        for at, gradient in zip(wrt, _derivatives(GradientSource, ctx.call, values, cotangents, wrt)):
            if gradient.shape == values[at].shape:  # an unused argument's gradient is empty
                gradients[at] = gradient.to(values[at].device)
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        given = {at: tangent for at, tangent in enumerate(tangents) if tangent is not None}
        # PyTorch turns forward mode off in here, and an enclosing jvp would then take the tangents for constants.
        with forward_ad._set_fwd_grad_enabled(True):
            values = [forward_ad.unpack_dual(each).primal if torch.is_tensor(each) else each for each in _values(ctx)]
            found = _derivatives(TangentSource, ctx.call, values, [*given.values()], [*given])
        return tuple([tangent if is_inexact else None for tangent, is_inexact in zip(found, ctx.are_inexact)])


def _values(ctx: Any) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]


def _derivatives(
    mode: type[GradientSource | TangentSource], call: _Call, values: list[Any], seeds: Sequence[Any], wrt: list[int]
) -> tuple[torch.Tensor, ...]:
    source = mode(call.dispatcher.source, range(len(values), len(values) + len(seeds)), tuple(wrt))
    return _Node.apply(call.of(source), *values, *seeds)
