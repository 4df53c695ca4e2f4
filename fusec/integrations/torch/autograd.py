"""A call as one node of PyTorch's autograd. It is imported when the first tensor that requires gradients is met."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fusec.errors import FusecValueError
from fusec.frontend.gradients.source import GradientSource
from fusec.frontend.modes import SavedModes
from fusec.integrations.flat_calls import FlatSource, split
from fusec.integrations.torch.stops import Stops, stops_of
from fusec.runtime.arrays import library_of
from fusec.runtime.dispatch.dispatcher import Dispatcher, as_sequence
from fusec.support.structures import Structure, flattened

# To ask the engine about a leaf can take 20 µs, which a call with fewer elements than this would not repay.
_WORTH_ASKING = 1 << 15


def as_node(dispatcher: Dispatcher, arguments: Sequence[Any]) -> Any:
    results = Node.apply(call := _Call(dispatcher), *arguments)
    if stopped := call.stops.arguments:  # a node's edges are fixed before it runs, so another takes over its results
        call.results = results.detach() if isinstance(results, torch.Tensor) else tuple(x.detach() for x in results)
        results = Node.apply(call, *[each.detach() if at in stopped else each for at, each in enumerate(arguments)])
    return results if call.structure is None else call.structure.around(results)


class _Call:
    """What a node finds out as it runs."""

    results: Any = None
    """A tensor or a tuple of tensors, which is all that autograd sees."""
    structure: Structure | None = None
    """The structure of the results, if they have another."""
    stops = Stops()

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher

    def run(self, arguments: Sequence[Any], is_tracked: Sequence[bool]) -> Any:
        results, call = self.dispatcher.run(arguments)
        if not (isinstance(results, torch.Tensor) or _is_tuple_of_tensors(results)):
            arrays, self.structure = flattened(results, lambda each: library_of(type(each)) is not None)
            if not all(map(torch.is_tensor, results := tuple(arrays))):
                raise FusecValueError("device='cuda' gives CuPy results, which have no gradients: move tensors there")
        if self.dispatcher.stops_gradients:
            self.stops = stops_of(self.dispatcher, call, list(arguments), is_tracked)
        return results


class Node(torch.autograd.Function):
    """The node takes a call's flat arguments, so captured tensors get gradients too. It saves nothing but those."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *arguments: Any) -> Any:
        results = call.run(arguments, ctx.needs_input_grad[1:]) if call.results is None else call.results
        if call.stops.results:
            ctx.mark_non_differentiable(*[as_sequence(results)[number] for number in call.stops.results])
        ctx.set_materialize_grads(False)
        ctx.modes = SavedModes.now()
        ctx.save_for_backward(*[each if isinstance(each, torch.Tensor) else None for each in arguments])
        ctx.dispatcher = call.dispatcher
        ctx.others = [None if isinstance(each, torch.Tensor) else kept(each) for each in arguments]
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        """Calls the gradients' chain. Under `create_graph`, that call becomes a Node in its turn."""
        if torch.compiler.is_dynamo_compiling():  # a compiled function has called backward()
            from fusec.integrations.torch.dynamo import outside_the_graph

            return outside_the_graph(Node.backward, ctx, *cotangents)
        saved = ctx.saved_tensors
        values, constants = split([other if tensor is None else tensor for tensor, other in zip(saved, ctx.others)])
        needed = _needed(ctx, saved, cotangents)
        wanted = {position: place for place, position in enumerate(values) if position in needed}
        places = range(len(values), len(values) + len(cotangents))
        function = _gradients(ctx.dispatcher, constants, ctx.modes, places, tuple(wanted.values()))
        gradients: list[Any] = [None] * len(ctx.others)
        for position, gradient in zip(wanted, function(*values.values(), *cotangents)):
            if gradient.shape == (tensor := values[position]).shape:  # an unused argument's gradient is empty
                gradients[position] = gradient if gradient.device == tensor.device else gradient.to(tensor.device)
        return None, *gradients


def kept(value: Any) -> Any:
    """Autograd notices a change in place only to a tensor, so the backward pass gets a copy of any other array."""
    if isinstance(value, list | tuple):
        return np.array(value)
    return value.copy() if library_of(type(value)) else value


def _is_tuple_of_tensors(results: Any) -> bool:
    return type(results) is tuple and set(map(type, results)) == {torch.Tensor}


def _needed(ctx: Any, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[int]:
    """The positions of the arguments whose gradients this backward pass uses, as when it asks only for forces."""
    required = [position for position, is_required in enumerate(ctx.needs_input_grad[1:]) if is_required]
    elements = sum([each.numel() for each in (*saved, *cotangents) if each is not None])
    if len(required) == 1 or elements < _WORTH_ASKING:
        return required
    positions = [position for position, tensor in enumerate(saved) if tensor is not None]
    nodes = dict(zip(positions, ctx.next_functions))
    return [position for position in required if _is_used(nodes[position][0])] or required


def _is_used(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # PyTorch refuses to answer for a leaf whose gradient `autograd.grad` is to return
        return True


def _gradients(
    dispatcher: Dispatcher, constants: tuple[Any, ...], modes: SavedModes, cotangents: range, wrt: tuple[int, ...]
) -> Dispatcher:
    key = constants, modes, cotangents, wrt
    if not (function := dispatcher.related.get(key)):
        source = GradientSource(FlatSource(dispatcher.source, constants, modes, is_checked=True), cotangents, wrt)
        function = dispatcher.related.remember(key, dispatcher.derived(source, dispatcher.options.for_gradients))
    return function
