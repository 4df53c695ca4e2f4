"""Joins a traced graph to the arguments of a call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fusec.frontend.source import Traced
from fusec.ir.expr import Expr, Var, apply, transform
from fusec.ir.graph import Gather, Op, Read, Tensor, View
from fusec.ir.graph.in_place import overwritable
from fusec.ir.graph.updates import in_single_steps
from fusec.runtime.arrays import NUMPY, Strided
from fusec.runtime.execute.checks import assuming_passed
from fusec.runtime.execute.constants import Constant, placed
from fusec.runtime.execute.routines import Site
from fusec.runtime.execute.windows import BoundWindow, bound_windows

if TYPE_CHECKING:
    from fusec.driver.requests import Request


class ArgumentMap:
    """Which argument each input and output of a graph is, and the graph with the views of those arguments.

    The outputs that are not stored are fresh arrays in `order`, which follow the given arguments.
    """

    def __init__(
        self,
        traced: Traced,
        given: Sequence[Any],
        site: Site,
        order: str = "C",
        constants: Mapping[str, Constant] | None = None,
        made_on_host: Collection[Tensor] = (),
    ) -> None:
        """The `constants` are the graph's own, if they are on the device already.

        If an output that is `made_on_host` is fresh, it is a NumPy array even in a call on a GPU.
        """
        graph, library = traced.graph, site.library
        self.site, self.library, self.traced, self.order = site, library, traced, order
        self.feeds = *traced.feeds, *traced.host_reads
        """The positions of the arguments that the call reads."""
        stored = {graph.outputs[each.output]: each for each in traced.stores}
        fresh = [each for each in graph.outputs if each not in stored]
        self.fresh = [
            Strided.dense(NUMPY if each in made_on_host else library, each.dtype, graph.shape(each), order)
            for each in fresh
        ]
        self.arguments = arguments = [*given, *self.fresh]
        self.given_count = len(given)

        fed = list(zip(graph.inputs[: len(traced.feeds)], traced.feeds, strict=True))
        positions = [*fed, *[(each, store.position) for each, store in stored.items() if not store.window]]
        positions += zip(fresh, range(len(given), len(arguments)))
        self.arrays = {each.name: at for each, at in positions if isinstance(each, Tensor)}
        self.scalars = {each: at for each, at in fed if isinstance(each, Var)}
        self.inputs: dict[Tensor, Strided] = {each: arguments[at] for each, at in fed if isinstance(each, Tensor)}
        views = {name: self._view_of(arguments[at]) for name, at in self.arrays.items()}

        self.windows: dict[str, BoundWindow] = {}
        for each, window in bound_windows(traced, arguments).items():
            self.windows[each.name], self.inputs[each] = window, window.array
            views[each.name] = self._view_of(window.array)

        self.olds: dict[Tensor, list[Tensor]] = {}
        """For each stored output, the inputs that are the very same elements."""
        for each, store in stored.items():
            array = self.inputs[store.window] if store.window else arguments[store.position]
            self.olds[each] = [tensor for tensor, other in self.inputs.items() if other == array]
            if store.window:
                self.windows[each.name], views[each.name] = self.windows[store.window.name], self._view_of(array)
            if self.olds[each] and (rest := overwritable(graph, each)) in self.olds[each]:
                views[each.name] = self._view_of(array)._replace(over=rest.name)
        self.late = [old.name for olds in self.olds.values() for old in olds]
        """The inputs that are read only after all slices."""

        self.constants = placed(traced.constants, library.device_id) if constants is None else constants
        for each in traced.constants:
            dense = Strided.dense(library, each.dtype, graph.shape(each), "C")
            self.inputs[each] = dense._replace(address=self.constants[each.name].address)
            views[each.name] = self.inputs[each].view
        for each in filter(graph.inputs.__contains__, traced.tables):
            views[each.name] = Strided.dense(library, each.dtype, graph.shape(each), "C").view

        ops = _with_pending_operators(graph.ops, self.inputs)
        self.graph = replace(graph, ops=ops, views=views)
        if self.late:
            self.graph = in_single_steps(self.graph, self.olds)
        if traced.checks and site.kind == "cpu":
            self.graph = assuming_passed(self.graph, traced.checks)
        self.is_streamed = any(view.is_on_host for view in views.values())
        self._request: Request | None = None

    @property
    def request(self) -> Request:
        """The request for the whole graph as one Program."""
        if self._request is None:  # on Python 3.11, a cached_property would make other threads wait for the rewrites
            self._request = self.site.request(self.graph)
        return self._request

    def _view_of(self, array: Strided) -> View:
        is_on_host = array.library.device_id is None and self.library.device_id is not None
        return array.view._replace(is_on_host=True) if is_on_host else array.view


def _with_pending_operators(ops: tuple[Op, ...], inputs: Mapping[Tensor, Strided]) -> tuple[Op, ...]:
    """Each read of a lazy view applies its operators, to the input that it is a view of if there is one."""
    if not any(array.pending for array in inputs.values()):
        return ops
    firsts = {array._replace(pending=()): tensor for tensor, array in reversed(list(inputs.items()))}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read | Gather) and (array := inputs.get(node.tensor)):
            node = replace(node, tensor=firsts[array._replace(pending=())])
            for operator in array.pending:
                node = apply(operator, node)
        return node

    return tuple(replace(op, body=transform(op.body, rule)) for op in ops)
