"""Changes a trace for the arguments that are sealed, and so are the same in every call that they are given to."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusec.errors import FusecIndexError
from fusec.frontend.source import Traced
from fusec.ir.expr import Var, walk
from fusec.ir.graph import Graph, Tensor
from fusec.ir.graph.builder import Check
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.graph.hoisting import hoist_inversions
from fusec.ir.graph.sparsity import over_nonzeros
from fusec.ir.graph.updates import needed_ops
from fusec.runtime.arrays.sealed import SEALS
from fusec.runtime.execute.checks import assuming_passed
from fusec.runtime.execute.tables import Table
from fusec.runtime.options import Options


def for_sealed(traced: Traced, arguments: Sequence[Any], options: Options) -> Traced:
    """A signature says which constant an argument is, but of an index array only that it is sealed."""
    arrays = [(each, at) for each, at in zip(traced.graph.inputs, traced.feeds) if isinstance(each, Tensor)]
    sealed = {each: at for each, at in arrays if arguments[at].seal and arguments[at].nbytes}
    if not sealed:
        return traced
    positions, device_id = (
        {each.name: at for each, at in sealed.items()},
        arguments[min(sealed.values())].library.device_id,
    )
    verdicts = {check: found for check in traced.checks if (found := _verdict(traced.graph, check, sealed))}
    tables = {check.failed: Table(each, positions, device_id) for check, each in verdicts.items()}
    values = {each: SEALS[arguments[at].address].values for each, at in sealed.items() if arguments[at].seal > 0}
    graph = assuming_passed(traced.graph, [*verdicts]) if verdicts else traced.graph
    # A path or a library that the user asks for takes the products as they are written.
    is_free = options.backend != "library" and isinstance(options.optimize, bool | str | None)
    graph, lists = over_nonzeros(graph, values) if is_free else (graph, {})
    graph, hoisted = hoist_inversions(graph, sealed)
    constants = {**traced.constants, **lists}
    for tensor, each in zip(graph.inputs[len(graph.inputs) - len(hoisted) :], hoisted):
        assert isinstance(tensor, Tensor)
        if each.keys.inputs:
            tables[tensor] = Table(each, positions, device_id)
        else:  # its keys are computed from plain numbers
            constants[tensor] = each.table({})
    checks = tuple([each for each in traced.checks if each not in verdicts])
    return replace(traced, graph=graph, checks=checks, constants=constants, tables=tables)


class _Verdict(NamedTuple):
    """A check of subscripts that is made once on the host, as a table of nothing."""

    keys: Graph
    message: str

    @property
    def key(self) -> Hashable:
        return self.keys.ops, *self.keys.extents.items(), *self.keys.numbers.items()

    def table(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        if evaluate(self.keys, [values[each.name] for each in self.keys.inputs])[0]:
            raise FusecIndexError(self.message)
        return np.empty(0)


def _verdict(graph: Graph, check: Check, sealed: Collection[Tensor]) -> _Verdict | None:
    """None unless the check depends on sealed arrays alone."""
    ops = needed_ops(graph.ops, [check.failed])
    read = {each for op in ops for each in op.operands} - {op.out for op in ops}
    scalars = {node for op in ops for node in walk(op.body) if isinstance(node, Var)}
    if not (read and read.issubset(sealed) and scalars.issubset(graph.numbers)):
        return None
    inputs = tuple([each for each in sealed if each in read])
    return _Verdict(Graph(inputs, tuple(ops), (check.failed,), graph.extents, graph.numbers), check.message)
