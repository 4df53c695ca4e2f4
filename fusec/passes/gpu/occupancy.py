"""How much of an SM's registers and on-chip memory one block takes, estimated from its Nest and layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusec.ir.graph import indices_in
from fusec.ir.integers import ceil_div
from fusec.ir.layout import Layout, count
from fusec.ir.nest import Access, Cases, Contract, Map, Nest, Operation, Reduce, Tile, is_repair
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.gpu.assembler import REGISTER_GRAIN_BYTES, register_bytes
from fusec.passes.gpu.layout_choices import Via
from fusec.passes.gpu.layouts import BATCH_BYTES, Layouts, loads_of_fetch
from fusec.passes.gpu.teams import HELD_OPERAND_BYTES
from fusec.passes.liveness import aligned
from fusec.passes.lower.shared_memory import SWIZZLED_ALIGNMENT, aligned_bytes
from fusec.passes.tile.loop_splitting import fold_for_clusters

_BOOKKEEPING_BYTES = 36 * 4
_FEWEST_FOR_MATRIX_UNITS_BYTES = 64 * 4
_FEWEST_LOADS_IN_FLIGHT_BYTES = 128
_MOST_RESIDENT_BLOCKS = 16
_RESERVED_SHARED_BYTES = 1024
_MOST_UNROLLED_NODES = 4096
# An element's addresses and masks count too.
_FEWEST_NODES = 32
# Tiles that do not suit their atom count as this far too large, so that no search tries to mend them.
_HOPELESS = 8


class Occupancy(NamedTuple):
    resident: int
    """The number of blocks that fit on one SM at once."""
    shared_bytes: int
    register_bytes: int
    needs: dict[str, float]
    """For each resource, what the kernel needs over what it may have."""


def occupancy(nest: Nest, layouts: Layouts, stages: int, target: GpuTarget, surplus_bytes: int) -> Occupancy:
    """`surplus_bytes` are the registers that each thread is known to need beyond the estimate."""
    outline, warpgroups = layouts.outline, layouts.warpgroups
    shared = epilogue = 0
    for operation, loops in outline.loops.items():
        tile = operation.target
        if isinstance(tile, Tile) and tile in layouts.in_shared and not is_repair(operation):
            is_ring = loops and loops[-1] in outline.pipelined and operation in outline.fetches
            size = aligned_bytes(layouts.in_shared[tile].length * tile.dtype.itemsize) * (stages if is_ring else 1)
            size = aligned(size, SWIZZLED_ALIGNMENT) if warpgroups else size
            if _outlives_the_rest(operation, nest, layouts):
                epilogue = size
            else:
                shared += size
        if isinstance(operation, Contract | Reduce) and (rounds := layouts.exchanges(operation)[1]):
            board = _held_bytes(operation, layouts) * layouts.threads
            shared += len(rounds) * (aligned(board, SWIZZLED_ALIGNMENT) if warpgroups else board)
    signals = len({outline.loops[fetch] for fetch in layouts.bulk}) * SWIZZLED_ALIGNMENT
    if layouts.schedule.cluster > 1:
        board = aligned_bytes(posted_bytes(nest, layouts))
        outlive = [each for each, loops in outline.loops.items() if not loops or isinstance(each, Contract | Reduce)]
        is_alone = not any(each.target in layouts.in_shared for each in outlive)
        shared = max(shared, board) if is_alone else shared + board
    shared = max(shared, epilogue) + signals
    registers = ceil_div(max(_live_register_bytes(layouts)), REGISTER_GRAIN_BYTES) * REGISTER_GRAIN_BYTES
    if any(contract.atom.instruction for contract in layouts.coverings):
        registers = max(registers, _FEWEST_FOR_MATRIX_UNITS_BYTES)
    registers += surplus_bytes
    unrolled = max([layout.slots * _nodes(each) for each, layout in layouts.of.items() if each not in layouts.bulk])
    resident = min(
        _MOST_RESIDENT_BLOCKS,
        target.blocks_per_sm,
        target.threads_per_sm // layouts.threads,
        target.register_file_bytes // (registers * layouts.threads),
        (target.shared_bytes + _RESERVED_SHARED_BYTES) // (shared + _RESERVED_SHARED_BYTES),
    )
    needs = {
        "shared memory": shared / target.shared_bytes,
        "registers": registers / min(target.register_bytes, target.register_file_bytes // layouts.threads),
        "unrolled code": unrolled / _MOST_UNROLLED_NODES,
        "whole matrices": 0 if all(map(layouts.suits, warpgroups)) else _HOPELESS,
    }
    return Occupancy(max(1, resident), shared, registers, needs)


def posted_bytes(nest: Nest, layouts: Layouts) -> int:
    """The sums that each block of a cluster leaves in its shared memory."""
    fold = fold_for_clusters(nest)
    tiles = [step.target for step in fold.steps] if fold else []
    return sum([layouts.in_registers[each].slots * each.dtype.itemsize * layouts.threads for each in tiles])


def _nodes(operation: Map | Reduce) -> int:
    """The length of the code for one element. The integers of subscripts serve many."""
    nodes = [node for node in operation.nodes if node.dtype.kind == "f"] if operation.gathers else operation.nodes
    if isinstance(operation.value, Cases):  # they have a limit of their own, and may always be there once
        return min(len(nodes), _MOST_UNROLLED_NODES)
    return max(len(nodes), _FEWEST_NODES)


def spare_register_bytes(layouts: Layouts, resident: int) -> list[int]:
    """What a thread may add to its registers during each operation, without crowding out a resident block."""
    target = layouts.target
    limit = min(target.register_bytes, target.register_file_bytes // (resident * layouts.threads))
    limit -= limit % REGISTER_GRAIN_BYTES
    return [limit - live for live in _live_register_bytes(layouts)]


def _outlives_the_rest(operation: Operation, nest: Nest, layouts: Layouts) -> bool:
    """Whether an operation stages the finished result from registers, so that its tile can overlap all others."""
    if operation not in nest.body[-2:-1] or nest.scheduler.persistent or not isinstance(operation, Map):
        return False
    reads = [read.tile for store in nest.stores for read in store.tile_reads]
    return reads == [operation.target] and not any(read.tile in layouts.in_shared for read in operation.tile_reads)


def _held_bytes(operation: Operation, layouts: Layouts) -> int:
    """The size of one thread's part of an operation's result."""
    tile = operation.target
    if not isinstance(tile, Tile) or tile not in layouts.in_registers or is_repair(operation):
        return 0
    layout = layouts.in_registers[tile]
    if isinstance(operation, Reduce):
        layout = layout._replace(vector=layouts.of[operation].vector)
    return round(register_bytes(layout, tile.dtype) * layouts.share(operation))


def _live_register_bytes(layouts: Layouts) -> list[int]:
    """The bytes of registers that a thread needs during each operation."""
    outline = layouts.outline
    # A warpgroup's operand is packed into registers of its own, which it keeps while the next products start.
    packed = [
        each.a.slots * count(each.k_steps) * each.atom.operands.itemsize
        for each in layouts.warpgroups
        if layouts.moves[each.contract][0].via is Via.REGISTERS
    ]
    live = [_BOOKKEEPING_BYTES + sum(packed) + _passing_bytes(operation, layouts) for operation in outline.loops]
    for operation, (start, end, readers) in outline.lifetimes.items():
        if isinstance(operation, Map) and outline.loops[operation] and operation in outline.fetches:
            held = layouts.memo.recall(layouts.placements[operation], _fetch_bytes, operation, layouts)
            held *= operation not in layouts.bulk
        elif held := _held_bytes(operation, layouts):
            ends = [
                until - _replaces(each, operation, until, layouts)
                for each, until in readers
                if _takes_from_registers(each, operation, layouts)
            ]
            end = max([end, *ends])
        for moment in range(start, end + 1):
            live[moment] += held
    return live


def _replaces(reader: Operation, writer: Operation, moment: int, layouts: Layouts) -> bool:
    """Whether a Map among half products can put each result in the register of the element that it reads."""
    if not (isinstance(reader, Map) and any(each.atom.operands.is_half for each in layouts.coverings.values())):
        return False
    is_last_use = layouts.outline.lifetimes[reader].start == moment
    return is_last_use and _held_bytes(reader, layouts) >= _held_bytes(writer, layouts)


def _takes_from_registers(reader: Operation, writer: Operation, layouts: Layouts) -> bool:
    return any(via is Via.REGISTERS and read.tile == writer.target for read, _, via in layouts.moves[reader])


def _passing_bytes(operation: Operation, layouts: Layouts) -> int:
    """The registers that an operation needs only while it runs."""
    if isinstance(operation, Contract):
        covering = layouts.coverings[operation]
        if covering.atom.most_columns:
            return 0
        return 2 * (covering.a.slots + covering.b.slots) * operation.atom.operands.itemsize
    if isinstance(operation.value, Cases):
        return min(len(operation.tile_reads) * operation.value.dtype.itemsize, HELD_OPERAND_BYTES)
    if not operation.loads or operation in layouts.outline.fetches:
        return 0
    if operation.gathers:  # all is loaded first, a batch at a time
        placement = layouts.placements[operation]
        return (
            layouts.memo.recall(placement, loaded_bytes, operation.loads, placement.layout)
            // layouts.batches(operation)[1]
        )
    loaded = sum([register_bytes(layouts.of[operation], read.dtype) for read in operation.reads])
    # A kernel without products lives on its loads, and would wait twice if it had no room for a whole batch.
    return min(loaded, _FEWEST_LOADS_IN_FLIGHT_BYTES if layouts.coverings else BATCH_BYTES)


def loaded_bytes(loads: Sequence[Access], layout: Layout) -> int:
    return sum([register_bytes(layout.along(indices_in(each)), each.dtype) for each in loads])


def _fetch_bytes(fetch: Map, layouts: Layouts) -> int:
    """The registers of a fetch: an offset for each copy and each value of a fused index, and what is loaded ahead."""
    layout, copied = layouts.of[fetch], layouts.placements[fetch].copied
    loaded = [loaded_bytes(each, layout) for each in loads_of_fetch(fetch, copied)]
    fused = [count(layout.along([index]).registers) for index in fetch.domain if index.fused_from]
    return sum(loaded) + 2 * count(layout.registers) + 4 * sum(fused)
