"""Chooses how the temporaries that pass between parts lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

from fusec.ir.graph import Graph, Op, Size, Tensor, bytes_of
from fusec.ir.target import Target
from fusec.passes.facts import facts_of
from fusec.passes.partition.regions import is_wide

# An input or output has a say in the layouts if it has this fraction of the largest temporary's bytes.
_WEIGHTY = 1 / 16


class AxisOrders:
    """The tensors of wide steps all follow one order of the sizes, so that most of a step's indices merge.

    The sizes of large arrays keep those arrays' order. Any other lies the slower, the sooner it is summed.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._facts = facts_of(graph, target)
        self._wide = {each for op in graph.ops if is_wide(op) for each in (op.out, *op.operands)}
        self._ranks = _ranks(graph) if self._wide else {}

    def of(self, tensor: Tensor) -> Sequence[int]:
        """The axes of a temporary, fastest first."""
        if tensor not in self._wide:
            return self._facts.memory(tensor).order
        return sorted(range(len(tensor.shape)), key=lambda axis: (self._ranks[tensor.shape[axis]], -axis))


def _ranks(graph: Graph) -> dict[Size, int]:
    """A number for each size, which is least for the fastest."""
    least = _WEIGHTY * max([bytes_of(op.out, graph.extents) for op in graph.ops])
    weighty = [each for each in graph.arrays if each in graph.outputs or bytes_of(each, graph.extents) >= least]
    strides: dict[Size, int] = {}
    for array in sorted(weighty, key=lambda each: bytes_of(each, graph.extents)):
        strides.update(zip(array.shape, map(abs, graph.views[array.name].strides)))
    sizes = sorted(strides, key=strides.__getitem__)
    for op in reversed(graph.ops):
        sizes += [*reversed(op.out.shape), *_sizes_read(op, graph)]
    return {size: rank for rank, size in enumerate(dict.fromkeys(sizes))}


def _sizes_read(op: Op, graph: Graph) -> list[Size]:
    """The larger operand's come first. Its axes are in the order in which they came together, so neighbours merge."""
    operands = sorted(op.operands, key=lambda each: -bytes_of(each, graph.extents))
    return [size for each in operands for size in reversed(each.shape)]
