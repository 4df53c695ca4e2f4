"""Streams the host arrays of one part of a graph through buffers at the start of its workspace."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from fusec.ir.graph import Graph, Tensor, bytes_of
from fusec.passes.liveness import aligned
from fusec.passes.partition.host_arrays import axis_order, buffer_count, host_arrays, piece_key
from fusec.passes.partition.slice_grid import Tiles
from fusec.runtime.arrays import NUMPY, Strided
from fusec.runtime.devices import cuda_driver, streams
from fusec.runtime.devices.copiers import Copier, copier_on
from fusec.runtime.execute.routines import Frame, Routine, Site
from fusec.support.wording import counted, in_bytes


class _Passage(NamedTuple):
    """The way of one host array's pieces through the GPU."""

    names: list[str]
    """The part's arrays that are this piece. A total has two: its old values and its new ones."""
    offsets: list[int]
    """Those of its buffers in the workspace."""
    is_read: bool
    is_written: bool


class Streaming:
    """The buffers of a part that runs once for each slice. It adds no line to a script if the part needs none."""

    def __init__(self, largest: Graph, site: Site, tiles: Tiles, sources: Mapping[str, str]) -> None:
        """`largest` is the part for the largest slice, and `sources` tells which of its arrays are the same."""
        self._site, self._passages, self.bytes = site, list[_Passage](), 0
        alike: dict[object, list[Tensor]] = {}
        for each in host_arrays(largest, largest.ops):
            alike.setdefault(piece_key(sources.get(each.name, each.name), each, tiles), []).append(each)
        for arrays in alike.values():
            size, count = aligned(bytes_of(arrays[0], largest.extents)), buffer_count(arrays[0], tiles)
            offsets = [self.bytes + number * size for number in range(count)]
            written = [each in largest.outputs for each in arrays]
            self._passages.append(_Passage([each.name for each in arrays], offsets, not all(written), any(written)))
            self.bytes += count * size

    def __bool__(self) -> bool:
        return bool(self._passages)

    def contents(self) -> list[str]:
        arrays = counted(len(self._passages), "host array")
        return [f"streaming {arrays} through {in_bytes(self.bytes)} on the GPU"] if self else []

    @contextmanager
    def around_slices(self, frame: Frame) -> Iterator[None]:
        if not self:
            yield
            return
        with frame.script.block(f"with {frame.script.name(self._opened)}({frame.workspace}, stream) as conveyor:"):
            yield
            frame.script.lines.append("conveyor.finish()")

    def emit_slice(self, frame: Frame, graph: Graph, routine: Routine) -> None:
        """The routine is that of the `buffered` graph, and the frame has the addresses of the pieces on the host."""
        if not self:
            routine.emit(frame)
            return
        script, arrays = frame.script, {each.name: each for each in graph.arrays}
        layouts = [_layout(arrays[each.names[0]], graph) for each in self._passages]
        addresses = ", ".join([frame.value_of(each.names[0]) for each in self._passages])
        script.lines.append(f"buffered = conveyor.load({script.name(layouts)}, [{addresses}])")
        buffers = {name: f"buffered[{number}]" for number, each in enumerate(self._passages) for name in each.names}

        def value_of(name: str) -> str:
            return buffers.get(name) or frame.value_of(name)

        routine.emit(frame._replace(value_of=value_of, workspace=frame.moved(frame.workspace, self.bytes), buffers={}))
        script.lines.append("conveyor.unload()")

    @contextmanager
    def _opened(self, workspace: int, stream: int) -> Iterator[_Conveyor]:
        device_id, ranks = self._site.library.device_id, self._site.options.comm
        assert device_id is not None
        with copier_on(device_id, ranks.cores if ranks else None) as copier:
            yield _Conveyor(self._passages, copier, workspace, stream)


class Streamed(Routine):
    """Runs a routine once, between the copies of its whole host arrays."""

    def __init__(self, streaming: Streaming, graph: Graph, routine: Routine) -> None:
        self._streaming, self._graph, self._routine = streaming, graph, routine
        self.workspace_bytes = streaming.bytes + routine.workspace_bytes

    def emit(self, frame: Frame) -> None:
        with self._streaming.around_slices(frame):
            self._streaming.emit_slice(frame, self._graph, self._routine)

    def contents(self) -> Sequence[object]:
        return [*self._streaming.contents(), *self._routine.contents()]

    def parts(self) -> Iterable[tuple[Routine, int]]:
        return [(self._routine, 1)]


class ClearedOnHost(Routine):
    def __init__(self, array: Tensor, graph: Graph) -> None:
        self._name, self._clear = array.name, partial(_clear, _layout(array, graph))

    def emit(self, frame: Frame) -> None:
        frame.script.lines.append(f"{frame.script.name(self._clear)}({frame.value_of(self._name)})")

    def contents(self) -> Sequence[object]:
        return ["an array on the host is set to 0"]


class _Conveyor:
    """One run of a Streaming. A piece stays in its buffer until a slice needs another, which takes the other buffer.

    So a slice's pieces go up, and those of the slice before it come down, while the GPU runs the other's kernels.
    """

    def __init__(self, passages: Sequence[_Passage], copier: Copier, workspace: int, stream: int) -> None:
        self._passages, self._copier, self._stream = passages, copier, stream
        self._buffers = [[workspace + offset for offset in each.offsets] for each in passages]
        """For each passage, the buffer that is in use comes first."""
        self._pieces: list[Strided | None] = [None] * len(passages)
        self._leaving: list[tuple[Strided, int]] = []
        with cuda_driver.on_device(copier.device_id):
            # They follow the kernels of all slices before the present one, and of all before the previous one.
            self._latest, self._earlier = streams.event_on(stream), streams.Event()

    def load(self, layouts: Sequence[Strided], addresses: Sequence[int]) -> list[int]:
        """Comes before a slice's kernels, and gives the addresses of their buffers."""
        copier = self._copier
        with cuda_driver.on_device(copier.device_id):
            self._begin_slice()
            self._earlier.hold_back(copier.upward)
            for number, (passage, layout, address) in enumerate(zip(self._passages, layouts, addresses)):
                if (piece := layout._replace(address=address)) != self._pieces[number]:
                    self._vacate(number)
                    self._pieces[number] = piece
                    if passage.is_read:
                        copier.upload(self._buffers[number][0], piece.as_numpy())
            streams.order(copier.device_id, copier.upward, self._stream)
        return [buffers[0] for buffers in self._buffers]

    def unload(self) -> None:
        """Comes after a slice's kernels, and brings back the pieces that it has replaced."""
        if self._leaving:
            with cuda_driver.on_device(self._copier.device_id):
                self._latest.hold_back(self._copier.downward)
                for piece, buffer in self._leaving:
                    self._copier.download(piece.as_numpy(), buffer)
            self._leaving.clear()

    def finish(self) -> None:
        with cuda_driver.on_device(self._copier.device_id):
            self._begin_slice()
        for number in range(len(self._passages)):
            self._vacate(number)
        self.unload()

    def _begin_slice(self) -> None:
        self._latest, self._earlier = self._earlier, self._latest
        self._latest.record(self._stream)

    def _vacate(self, number: int) -> None:
        if self._passages[number].is_written and (piece := self._pieces[number]):
            self._leaving.append((piece, self._buffers[number][0]))
        self._buffers[number].reverse()


def _layout(array: Tensor, graph: Graph) -> Strided:
    """The array on the host, with its axes in the order of its buffer's."""
    view, shape = graph.views[array.name], graph.shape(array)
    axes = axis_order(view)[::-1]
    return Strided(NUMPY, array.dtype, (*[shape[at] for at in axes],), (*[view.strides[at] for at in axes],), 0)


def _clear(layout: Strided, address: int) -> None:
    array = layout._replace(address=address).as_numpy()
    array[...] = np.zeros((), array.dtype)
