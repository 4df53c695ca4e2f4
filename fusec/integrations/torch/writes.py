"""A call that writes to its arguments while autograd is watching. PyTorch makes the writes, so it knows of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusec.frontend.source import ArrayType, Probes, Source, Traced, Write
from fusec.integrations.torch.autograd import as_node
from fusec.integrations.torch.stops import as_differentiated, reaches_in
from fusec.runtime.arrays import Strided
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.runtime.dispatch.overlap import Hazard
from fusec.runtime.dispatch.signatures import signature
from fusec.runtime.dispatch.stores import require_writable


@dataclass(frozen=True)
class _Pure:
    """The Source that gives the written arguments' new values as further results, and changes nothing."""

    source: Source

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        return args

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return None

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        return self.source.trace(arguments, outs).without_stores()


class _Effects(NamedTuple):
    traced: Traced
    reached: frozenset[int]
    """The positions of the arguments that the results' gradients reach."""
    sources: list[frozenset[int]]
    """For each write, the positions of the arguments that its gradient reaches."""


def with_writes(dispatcher: Dispatcher, arguments: Sequence[Any]) -> Any:
    """The node is given copies of the written arguments, since its backward pass needs their old values."""
    traced, reached, sources = _effects(dispatcher, arguments)
    if not traced.writes:
        return as_node(dispatcher, arguments)
    tracked = {at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor) and each.requires_grad}
    are_recorded = [
        write.is_tracked and bool(tracked & {write.position, *own}) for write, own in zip(traced.writes, sources)
    ]
    if not (any(are_recorded) or tracked & reached):  # as in an optimiser's step
        with torch.no_grad():
            return dispatcher.run_settled(arguments, None)
    given = [*arguments]
    for write, is_recorded in zip(traced.writes, are_recorded):
        _check(write, arguments, is_recorded)
        given[write.position] = arguments[write.position].clone()
    pure = dispatcher.related.get("pure") or dispatcher.related.remember(
        "pure", dispatcher.derived(_Pure(dispatcher.source), dispatcher.options)
    )
    arrays = as_node(pure, given)
    for write, value, is_recorded in zip(traced.writes, arrays[-len(traced.writes) :], are_recorded):
        with torch.set_grad_enabled(is_recorded):
            arguments[write.position].copy_(value)
    return traced.results(arrays, arguments)


def _effects(dispatcher: Dispatcher, arguments: Sequence[Any]) -> _Effects:
    """The trace is kept for each signature. Numbers that pick parts may change it, so they count as pinned."""
    key = signature(arguments)[0]
    numbers = dispatcher.related.get(key, ())
    if not (effects := dispatcher.related.get(signature(arguments, numbers, "effects")[0])):
        traced = as_differentiated(dispatcher, arguments)
        reaches = [each.gradient for each in reaches_in(traced.without_stores())]
        results = len(traced.graph.outputs) - len(traced.stores)
        numbers = dispatcher.related.remember(key, (*{*numbers, *traced.pinned, *traced.picked.positions},))
        effects = _Effects(traced, frozenset[int]().union(*reaches[:results]), reaches[results:])
        dispatcher.related.remember(signature(arguments, numbers, "effects")[0], effects)
    return effects


def _check(write: Write, arguments: Sequence[Any], is_recorded: bool) -> None:
    """Raises now where a later write would, so that a call that is refused changes nothing."""
    tensor = arguments[write.position]
    if not isinstance(tensor, torch.Tensor):
        raise write.target.refusal("under autograd only tensors can be written, and {} is none")
    base = tensor if tensor._base is None else tensor._base
    if is_recorded and base.is_leaf and base.requires_grad:
        raise write.target.refusal("{} is a leaf that requires gradients, which can be changed only under no_grad")
    require_writable(written := describe(tensor), write.target)
    for at, other in enumerate(map(describe, arguments)):
        is_beside = at != write.position and isinstance(other, Strided) and other.library is written.library
        if is_beside and Hazard((write.position, at), written, other).is_real(other.address - written.address):
            raise write.target.refusal("under autograd, {} must lie apart from the other arguments")
