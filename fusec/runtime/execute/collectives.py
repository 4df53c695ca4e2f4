"""What the ranks of a group exchange: checks that all make the same call, and the sums of their results."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from fusec.errors import FusecValueError
from fusec.ir.dtypes import DType
from fusec.ir.expr import Var, walk
from fusec.ir.graph import Graph, Size, Tensor, bytes_of
from fusec.passes.liveness import Pointer
from fusec.passes.partition.sharding import sharded_sizes
from fusec.runtime.arrays import NUMPY
from fusec.runtime.devices import cuda_driver
from fusec.runtime.execute.routines import Frame, Routine, Site, Use
from fusec.runtime.mpi.ranks import Ranks
from fusec.support.caches import digest


def require_same_graph(traced: Graph, constants: Mapping[Tensor, np.ndarray], site: Site, order: str | None) -> str:
    """Raises on all ranks unless their graphs differ only in the lengths of their shards. Gives their digest."""
    label, ranks = site.options.sharded, site.options.comm
    assert ranks
    graph, sharded = (traced, set[Size]()) if label is None else sharded_sizes(traced, label)
    lines = [f"sharded={label!r}", *_arrays(graph, sharded, label), f"a result in order {order}"]
    lines += [f"steps and constants of digest {_digest_of_steps(graph, sharded, constants)[:12]}"]
    lines += [f"min_slices={site.options.min_slices}"] if label is None else []  # each shard has its own
    _require_equal(ranks, "the ranks make different calls", lines)
    return digest(*lines)


class SameNumbers(Routine):
    """Runs a routine only if all ranks have the same scalars, and the same values in their operands of rank 0."""

    def __init__(self, routine: Routine, graph: Graph, old_outputs: Collection[str], site: Site) -> None:
        self._routine, self._graph, self._site = routine, graph, site
        self.workspace_bytes, self.slices = routine.workspace_bytes, routine.slices
        # A number that no step reads, such as the length of a shard that was only used as a shape, may differ.
        used = {node for op in graph.ops for node in walk(op.body) if isinstance(node, Var)}
        operands = {operand for op in graph.ops for operand in op.operands if not operand.shape}
        self._numbers = [each for each in graph.inputs if each in used or each in operands]
        self._numbers = [each for each in self._numbers if each.name not in old_outputs]

    def emit(self, frame: Frame) -> None:
        if self._numbers:
            given = ", ".join([frame.value_of(each.name) for each in self._numbers])
            frame.script.lines.append(f"{frame.script.name(self._compare)}({given})")
        self._routine.emit(frame)

    def parts(self) -> Iterable[tuple[Routine, int]]:
        return [(self._routine, 1)]

    def _compare(self, *given: Any) -> None:
        """Takes the value of each scalar, and the address of each array. As text, NaN equals NaN."""
        assert self._site.options.comm
        values = [
            np.asarray(each).item() if isinstance(number, Var) else self._read(number, each)
            for number, each in zip(self._numbers, given)
        ]
        problem = "alpha, beta and all other numbers must be the same on all ranks"
        _require_equal(self._site.options.comm, problem, list(map(repr, values)))

    def _read(self, tensor: Tensor, address: int) -> Any:
        library, size = self._site.library, tensor.dtype.itemsize
        data = np.empty(size, np.uint8)
        if library.device_id is None or self._graph.views[tensor.name].is_on_host:
            ctypes.memmove(data.ctypes.data, address, size)
        else:
            cuda_driver.copy("DtoH", library.device_id, data.ctypes.data, address, size, library.stream())
        if tensor.dtype is DType.BFLOAT16:  # NumPy lacks it, but it is the upper half of a float32
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).item()
        value = data.view(tensor.dtype.numpy)
        return (value.byteswap() if self._graph.views[tensor.name].swapped else value).item()


def sum_over_ranks(tensor: Tensor, whole: Graph, site: Site) -> Use:
    if whole.views[tensor.name].is_on_host:
        site = site._replace(library=NUMPY)
    return Use(_Sum(tensor, bytes_of(tensor, whole.extents), site), {tensor.name: Pointer(tensor.name, 0)})


class _Sum(Routine):
    def __init__(self, tensor: Tensor, size: int, site: Site) -> None:
        assert site.options.comm
        self._name, self._size = tensor.name, size
        self._add_up = partial(site.options.comm.add_up, site.library, tensor.dtype, size)

    def emit(self, frame: Frame) -> None:
        frame.script.lines.append(f"{frame.script.name(self._add_up)}({frame.value_of(self._name)})")

    def contents(self) -> Sequence[object]:
        return [f"an allreduce of {self._size:,} bytes"]


def _require_equal(ranks: Ranks, problem: str, lines: list[str]) -> None:
    if not ranks.agree(problem, digest(*lines)):
        first, *others = ranks.gather(lines)
        pairs = [(rank, *pair) for rank, theirs in enumerate(others, 1) for pair in zip_longest(first, theirs)]
        rank, ours, theirs = next(each for each in pairs if each[1] != each[2])
        raise FusecValueError(f"{problem}: rank 0 has {ours}, but rank {rank} has {theirs}")


def _arrays(graph: Graph, sharded: Collection[Size], label: str | None) -> list[str]:
    used = {*graph.outputs, *(operand for op in graph.ops for operand in op.operands)}
    names = [f"operand {number}" for number in range(len(graph.arrays) - len(graph.outputs))]
    names += ["a result"] * len(graph.outputs)
    lines = []
    for name, array in zip(names, graph.arrays):
        shape = ", ".join(str(label if size in sharded else graph.extents[size]) for size in array.shape)
        if array in used:
            lines.append(f"{name} of {array.dtype} and shape ({shape})")
    return lines


def _digest_of_steps(graph: Graph, sharded: Collection[Size], constants: Mapping[Tensor, np.ndarray]) -> str:
    """Covers all that the trace has fixed, even the extent of an index that no array has, as in `ones(n).sum()`."""
    sizes = [index.size for op in graph.ops for index in op.free + op.summed]
    extents = [int(graph.extents[size]) for size in sizes if size not in sharded]
    whole = {array.name for array in graph.arrays if not any(size in sharded for size in array.shape)}
    tables = [hashlib.sha256(values.tobytes()).hexdigest() for each, values in constants.items() if each.name in whole]
    return digest(repr((graph.ops, graph.numbers, extents)), *tables)
