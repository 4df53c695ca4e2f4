"""Takes the inversion of index arrays that never change out of a Graph, so that it is done once for all calls."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from fusec.ir.dtypes import DType
from fusec.ir.expr import Var, walk
from fusec.ir.graph import Graph, Op, Scatter, Tensor, indices_in
from fusec.ir.graph.evaluate import evaluate
from fusec.ir.graph.inversions import TableShape, inverted, key_indices, with_table


class Hoisted(NamedTuple):
    """A table that a Graph takes as an input."""

    keys: Graph
    """Its inputs are arrays that never change, and its outputs are the keys of each term."""
    extents: tuple[int, ...]
    """The extent of each key's place."""

    @property
    def key(self) -> Hashable:
        """What decides the table, together with the values of the arrays."""
        return self.keys.ops, *self.keys.extents.items(), *self.keys.numbers.items(), self.extents

    def table(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        keys = [each.ravel() for each in evaluate(self.keys, [values[each.name] for each in self.keys.inputs])]
        shape = TableShape.of(prod(self.extents), len(keys[0]))
        is_inside = np.all([(key >= 0) & (key < extent) for key, extent in zip(keys, self.extents)], axis=0)
        return inverted(np.where(is_inside, np.ravel_multi_index(keys, self.extents, "clip"), shape.rows), shape)


def hoist_inversions(graph: Graph, fixed: Collection[Tensor]) -> tuple[Graph, list[Hoisted]]:
    """Gives each Scatter whose keys depend only on the `fixed` inputs its table, as one more input at the end."""
    ops, inputs, extents, hoisted = list(graph.ops), list(graph.inputs), dict(graph.extents), list[Hoisted]()
    for number, op in enumerate(graph.ops):
        if not isinstance(op.body, Scatter) or not (found := _hoisted(op, graph, fixed)):
            continue
        terms = prod([graph.extents[index.size] for index in key_indices(op)])
        table = Tensor(name := f"table{len(inputs)}", DType.INT32, (name,))
        extents[name] = TableShape.of(prod(found.extents), terms).length
        ops[number] = with_table(op, table, key_indices(op), graph)
        inputs.append(table)
        hoisted.append(found)
    return (replace(graph, inputs=tuple(inputs), ops=tuple(ops), extents=extents) if hoisted else graph), hoisted


def _hoisted(op: Op, graph: Graph, fixed: Collection[Tensor]) -> Hoisted | None:
    assert isinstance(op.body, Scatter)
    indices = tuple(key_indices(op))
    if not indices or not set(indices) <= set(op.summed) or not all(graph.extents[each.size] for each in op.indices):
        return None
    shape = tuple([index.size for index in indices])
    ops = [Op(Tensor(f"key{axis}", DType.INT64, shape), indices, key) for axis, key in enumerate(op.body.keys)]
    outputs, needed = tuple([each.out for each in ops]), {tensor for each in ops for tensor in each.operands}
    for earlier in reversed(graph.ops):
        if earlier.out in needed:
            needed = needed - {earlier.out} | set(earlier.operands)
            ops.insert(0, earlier)
    scalars = {node for each in ops for node in walk(each.body) if isinstance(node, Var)}
    if not needed <= set(fixed) or not scalars <= set(graph.numbers):
        return None
    keys = Graph(
        tuple([each for each in graph.inputs if each in needed]), tuple(ops), outputs, graph.extents, graph.numbers
    )
    return Hoisted(keys, tuple([graph.extents[indices_in(place)[0].size] for place in op.body.places]))
