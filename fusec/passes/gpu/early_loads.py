"""Decides which loads from main memory start before the operations that use them, so that a block waits only once.

The assembler cannot do this itself, since it may not move a coherent load across a barrier.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fusec.ir.graph import Affine, Index, Read, indices_in, substitute
from fusec.ir.layout import Layout
from fusec.ir.nest import Contract, Map, Nest, Operation, Reduce, operations
from fusec.passes.gpu.assembler import register_bytes
from fusec.passes.gpu.layouts import Layouts


@dataclass
class EarlyLoad:
    """Fills registers ahead of the operation `before`, for reads that all want the same elements in each thread."""

    before: Operation
    readers: list[tuple[Map | Reduce, Read]] = field(default_factory=list)


def early_loads(nest: Nest, layouts: Layouts, spare_bytes: Sequence[int]) -> list[EarlyLoad]:
    """Moves each load up as far as a thread has `spare_bytes` of registers during every operation that it passes.

    A load never leaves or crosses a loop. Within one, it moves only if warpgroups' products can run meanwhile.
    """
    placed = list(operations(nest.body))
    room, has_warpgroups = list(spare_bytes), bool(layouts.warpgroups)
    loads: list[EarlyLoad] = []
    latest: dict[Hashable, tuple[EarlyLoad, int]] = {}
    for now, (operation, loops) in enumerate(placed):
        if (
            (loops and not has_warpgroups)
            or isinstance(operation, Contract)
            or not _loads_all_at_once(operation, layouts)
        ):
            continue
        may_move = has_warpgroups or not _follows_only_one_product([each for each, _ in placed[:now]])
        for read in operation.reads:
            footprint = layouts.of[operation].along(indices_in(read))
            size = register_bytes(footprint, read.dtype)
            elements = loops, _elements(read, footprint, nest)
            earlier, last_use = latest.get(elements, (None, -1))
            start = now
            while may_move and start > last_use + 1 and placed[start - 1][1] == loops and room[start - 1] >= size:
                start -= 1
                room[start] -= size
            if earlier and start <= last_use + 1:
                load = earlier
            else:
                loads.append(load := EarlyLoad(placed[start][0]))
            load.readers.append((operation, read))
            latest[elements] = load, now
    return [load for load in loads if any(reader is not load.before for reader, _ in load.readers)]


def _follows_only_one_product(earlier: Sequence[Operation]) -> bool:
    """Whether only fetches and one product come earlier. The assembler then spreads loads among the product's
    instructions, where they do not delay its operands."""
    others = [each for each in earlier if not _is_fetch(each)]
    return len(others) == 1 and isinstance(others[0], Contract)


def _is_fetch(operation: Operation) -> bool:
    return isinstance(operation, Map) and operation.is_fetch


def _loads_all_at_once(operation: Map | Reduce, layouts: Layouts) -> bool:
    return not _is_fetch(operation) and layouts.batches(operation)[0] is None


def _elements(read: Read, footprint: Layout, nest: Nest) -> Hashable:
    """A key that is equal for reads that differ only in their names for the indices that fit in one tile."""
    whole = [index for index in indices_in(read) if index not in nest.looped and not index.fused_from]
    names = {index: Index(f"#{number} of {nest.tiles[index]}", index.size) for number, index in enumerate(whole)}
    renamed = substitute(read, {index: Affine.of(name) for index, name in names.items()})
    return renamed, footprint.renamed({index: names.get(index, index) for index in indices_in(read)})
