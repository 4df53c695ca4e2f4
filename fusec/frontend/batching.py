"""A chain for a whole batch of arguments: each Op that reads one of them gets one more free index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fusec.frontend.source import ArrayType, Probes, Source, Traced
from fusec.ir.expr import Expr, transform
from fusec.ir.graph import Affine, Gather, Op, Read, Tensor, position, read
from fusec.ir.graph.builder import GraphBuilder

T = TypeVar("T")


@dataclass(frozen=True)
class BatchedSource:
    """Takes the flat arguments of `single`, some with an axis for the batch. That is the first axis of every result."""

    single: Source
    axes: tuple[int | None, ...]
    """The batch's axis in each argument, or None in one that the whole batch shares."""

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        return args

    def steadiness(self, args: tuple[Any, ...]) -> Probes | None:
        return ()

    def trace(self, arguments: Sequence[Any], outs: Sequence[ArrayType] | None) -> Traced:
        axes = {at: axis for at, axis in enumerate(self.axes) if axis is not None}
        members = list(arguments)
        for at, axis in axes.items():
            dtype, shape = arguments[at]
            members[at], extent = ArrayType(dtype, shape[:axis] + shape[axis + 1 :]), shape[axis]
        return _Batching(self.single.trace(members, None), extent).run(axes)


class _Batching:
    def __init__(self, single: Traced, extent: int) -> None:
        self._single = single
        # Each level of batching starts from more sizes, and so has a prefix of its own.
        self._builder = GraphBuilder.rewriting(single.graph, f"b{len(single.graph.extents)}")
        self._batch = self._builder.index(extent)
        self._axes: dict[Any, int] = {}
        """The batch's axis in each tensor that has one."""

    def run(self, axes: Mapping[int, int]) -> Traced:
        """`axes` has the batch's axis by the position of the argument."""
        single, graph, windows = self._single, self._single.graph, {}
        self._axes = {each: axes[at] for each, at in zip(graph.inputs, single.feeds) if at in axes}
        for tensor, window in single.picked.windows.items():
            if window.position in axes:
                self._axes[tensor] = 0
                subscripts = _inserted(window.subscripts, axes[window.position], Affine.of(self._batch))
                window = window._replace(axes=(self._batch, *window.axes), subscripts=subscripts)
            windows[self._batched(tensor)] = window
        verdicts = {check.failed for check in single.checks}
        self._builder.ops = [self._batched_op(op, op.out in verdicts) for op in graph.ops]
        outputs = tuple([self._batched(each) if each in self._axes else self._repeated(each) for each in graph.outputs])
        inputs, ops = tuple(map(self._batched, graph.inputs)), tuple(self._builder.ops)
        return replace(
            single,
            graph=replace(graph, inputs=inputs, ops=ops, outputs=outputs, extents=self._builder.extents),
            detached=frozenset(map(self._batched, single.detached)),
            picked=single.picked._replace(windows=windows),
        )

    def _batched(self, tensor: Any) -> Any:
        if tensor not in self._axes:
            return tensor
        return tensor._replace(shape=_inserted(tensor.shape, self._axes[tensor], self._batch.size))

    def _batched_op(self, op: Op, is_verdict: bool) -> Op:
        if not any(each in self._axes for each in op.operands):
            return op
        body = transform(op.body, self._batched_access)
        if is_verdict:  # one check watches over the whole batch
            return replace(op, body=body, summed=(self._batch, *op.summed))
        self._axes[op.out] = 0
        return replace(op, out=self._batched(op.out), free=(self._batch, *op.free), body=body)

    def _batched_access(self, node: Expr) -> Expr:
        match node:
            case Read(tensor, subscripts) if tensor in self._axes:
                return Read(self._batched(tensor), _inserted(subscripts, self._axes[tensor], Affine.of(self._batch)))
            case Gather(tensor, keys) if tensor in self._axes:
                return Gather(self._batched(tensor), _inserted(keys, self._axes[tensor], position(self._batch)))
        return node

    def _repeated(self, shared: Tensor) -> Tensor:
        free = [self._builder.index(extent) for extent in self._builder.shape(shared)]
        return self._builder.define([self._batch, *free], read(shared, *free))


def _inserted(items: tuple[T, ...], place: int, item: T) -> tuple[T, ...]:
    return *items[:place], item, *items[place:]
