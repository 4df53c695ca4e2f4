"""Finds the arguments and results that `detach` and `no_grad` keep out of autograd's graph.

An edge to such an argument would lead a backward pass into a history that may have been freed.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from fusec.frontend.source import Traced, differentiating
from fusec.ir.graph import Tensor
from fusec.runtime.arrays import Strided
from fusec.runtime.dispatch.arguments import describe
from fusec.runtime.dispatch.dispatcher import Dispatcher

if TYPE_CHECKING:
    from fusec.runtime.dispatch.calls import Call


class Stops(NamedTuple):
    arguments: Collection[int] = ()
    results: Collection[int] = ()


class _Reach(NamedTuple):
    """The positions of the arguments that one result is computed from, and of those that its gradient reaches."""

    values: frozenset[int]
    gradient: frozenset[int]


_reaches: WeakKeyDictionary[Call, list[_Reach]] = WeakKeyDictionary()


def stops_of(dispatcher: Dispatcher, first: Call | None, arguments: list[Any], is_tracked: Sequence[bool]) -> Stops:
    """`first` is what `Dispatcher.run` gave. `is_tracked` says of each argument whether it requires a gradient."""
    if not (call := first and first.fitting(arguments)):
        return Stops()
    if (reaches := _reaches.get(call)) is None:
        has_stops = any(values != gradient for values, gradient in reaches_in(call.traced))
        reaches = _reaches[call] = reaches_in(as_differentiated(dispatcher, arguments)) if has_stops else []
    if not reaches:
        return Stops()
    tracked = {position for position, flag in enumerate(is_tracked) if flag}
    read, reached = (set[int]().union(*each) for each in zip(*reaches))
    results = [at for at, each in enumerate(reaches) if each.values & tracked and not each.gradient & tracked]
    return Stops(tracked & read - reached, results)


def as_differentiated(dispatcher: Dispatcher, arguments: Sequence[Any]) -> Traced:
    """Only this trace is exact about gradients. Each array gets its own address, so that no two are taken for one."""
    described = list(map(describe, arguments))
    apart = [
        each._replace(address=16 * at, seal=0) if isinstance(each, Strided) else each
        for at, each in enumerate(described)
    ]
    with differentiating():
        return dispatcher.trace(apart, None)


def reaches_in(traced: Traced) -> list[_Reach]:
    windows = [(tensor, window.position) for tensor, window in traced.picked.windows.items()]
    fed = [*zip(traced.graph.inputs, traced.feeds), *windows]
    found = {each: _Reach(frozenset([at]), frozenset([at])) for each, at in fed if isinstance(each, Tensor)}
    for op in traced.graph.ops:
        operands = [found[each] for each in op.operands if each in found]
        values = frozenset[int]().union(*(each.values for each in operands))
        gradient = frozenset[int]().union(*(each.gradient for each in operands if op.out not in traced.detached))
        found[op.out] = _Reach(values, gradient)
    return [found[each] for each in traced.graph.outputs]
