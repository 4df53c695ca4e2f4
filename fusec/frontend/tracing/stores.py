"""Makes outputs of what a function has written to its arguments: one for each region that it has touched."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusec.frontend.operands import ZERO, Operand
from fusec.frontend.source import OVERLAPS, Write
from fusec.frontend.tracing.arguments import MOST_REGIONS, ArgumentBuffer, are_apart, extents_of
from fusec.frontend.tracing.recording import Recording
from fusec.ir.expr import Expr, transform
from fusec.ir.graph import Affine, Gather, Graph, Index, Read, Size, Tensor, accesses, substitute
from fusec.ir.graph.picks import Store, Window
from fusec.ir.graph.updates import needed_ops


class Stored(NamedTuple):
    argument: ArgumentBuffer
    window: Tensor | None
    """None for the whole argument."""
    value: Operand


def written(record: Recording) -> tuple[list[Write], list[Stored]]:
    """It must be called at the end of the trace, but inside it."""
    writes, stored = [], []
    for argument in record.arguments:
        if argument.regions:
            with record.gradients(True):
                writes.append(
                    Write(argument.position, record.copied(argument.read()), argument.is_tracked, argument.target)
                )
                stored += _regions(record, argument)
    return writes, stored


def _regions(record: Recording, argument: ArgumentBuffer) -> list[Stored]:
    if argument.whole in argument.regions or len(argument.regions) > MOST_REGIONS:
        return [Stored(argument, None, argument.seen(*argument.whole))]
    found: dict[Tensor, Stored] = {}
    for subscripts, shape in argument.regions:
        view = record.window(Read(argument.input, subscripts), shape)
        assert view
        window, value = record.windows[view.tensor], argument.seen(subscripts, shape)
        at = dict.fromkeys(extents_of(shape), ZERO)
        at |= {own.terms[0][0]: Affine.of(axis) for own, axis in zip(view.subscripts, window.axes)}
        turned = Operand(substitute(value.element, at), record.builder.shape(view.tensor))
        if (window.subscripts, turned.shape) == argument.whole:  # as after a write through a transpose
            return [Stored(argument, None, argument.seen(*argument.whole))]
        found[view.tensor] = Stored(argument, view.tensor, turned)
    return [*found.values()]


def with_stores(graph: Graph, record: Recording, stored: Sequence[Stored]) -> tuple[Graph, tuple[Store, ...]]:
    """The graph's last outputs are the stored values. It then reads each region through that region's window."""
    windows = [(each.argument.input, each.window) for each in stored if each.window]

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read):
            for whole, tensor in windows:
                if node.tensor == whole and (found := _in_window(node, tensor, record.windows[tensor], graph.extents)):
                    return found
        return node

    if wholes := {whole for whole, _ in windows}:
        ops = [op if wholes.isdisjoint(op.operands) else replace(op, body=transform(op.body, rule)) for op in graph.ops]
        graph = replace(graph, ops=tuple(ops))
    touched = [*_views_read(graph, record), *[_view_of(each, graph, record)._replace(source=each) for each in stored]]
    first = len(graph.outputs) - len(stored)
    return graph, tuple(
        Store(number, each.argument.position, each.window, _is_contested(each, touched, graph, record))
        for number, each in enumerate(stored, first)
    )


def _in_window(whole: Read, tensor: Tensor, window: Window, extents: Mapping[Size, int]) -> Read | None:
    """A read that goes through all of a window's elements and no others, as a read of that window."""
    single = {index: ZERO for each in whole.subscripts for index, _ in each.terms if extents[index.size] == 1}
    subscripts = [each.substitute(single) for each in whole.subscripts]
    pairs = [
        (own.terms[0][0], seen.terms[0][0])
        for own, seen in zip(window.subscripts, subscripts)
        if own.terms and seen.terms
    ]
    indices = [dict(pairs).get(axis) for axis in window.axes]
    if not all(index and extents[index.size] == extents[size] for index, size in zip(indices, tensor.shape)):
        return None
    at = {axis: Affine.of(index) for axis, index in zip(window.axes, indices) if index}
    return Read(tensor, (*at.values(),)) if [each.substitute(at) for each in window.subscripts] == subscripts else None


class _View(NamedTuple):
    """The elements of an argument that one input is read at, or that one store writes."""

    position: int
    subscripts: Sequence[Affine]
    """There are none if it may be any element."""
    extents: Mapping[Index, int]
    source: Tensor | Stored


def _views_read(graph: Graph, record: Recording) -> Iterator[_View]:
    positions = {each.input: each.position for each in record.arguments}
    for access in dict.fromkeys(each for op in needed_ops(graph.ops, graph.outputs) for each in accesses(op.body)):
        if access.tensor in record.windows:
            yield _view_of_window(access.tensor, graph, record)
        elif access.tensor in positions:
            subscripts = () if isinstance(access, Gather) else access.subscripts
            extents = {index: graph.extents[index.size] for each in subscripts for index, _ in each.terms}
            yield _View(positions[access.tensor], subscripts, extents, access.tensor)


def _view_of_window(tensor: Tensor, graph: Graph, record: Recording) -> _View:
    position, axes, subscripts = record.windows[tensor]
    return _View(position, subscripts, dict(zip(axes, graph.shape(tensor))), tensor)


def _view_of(stored: Stored, graph: Graph, record: Recording) -> _View:
    if stored.window:
        return _view_of_window(stored.window, graph, record)
    return _View(stored.argument.position, (), {}, stored.argument.input)


def _is_contested(stored: Stored, touched: Sequence[_View], graph: Graph, record: Recording) -> bool:
    """Whether the store's memory may be touched other than through the input that has its old values."""
    own, overlaps = _view_of(stored, graph, record), OVERLAPS.get()
    for other in touched:
        if other.source is stored or other.source == own.source:
            continue
        if other.position == own.position:
            if not are_apart(own.subscripts, own.extents, other.subscripts, other.extents):
                return True
        elif overlap := overlaps.get((own.position, other.position)):
            is_whole = isinstance(other.source, Tensor) and other.source not in record.windows and not stored.window
            lies_alike = (overlap.offset, overlap.strides, overlap.is_encoded_alike) == (
                0,
                overlap.written_strides,
                True,
            )
            if not (is_whole and lies_alike and graph.shape(other.source) == stored.value.shape):  # type: ignore[arg-type]
                return True
    return False
