"""Nest -> Lanes for a GPU, whose tiles are spread over the threads of a block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusec.errors import CompilerFault
from fusec.ir import integers as ints
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Expr
from fusec.ir.lanes import Barrier, Let, Load, Scope, Statement, when
from fusec.ir.layout import Layout
from fusec.ir.nest import Contract, Loop, Map, Nest, Operation, Reduce, Step, Tile
from fusec.ir.nest.tile_scheduler import WHOLE_TILE
from fusec.ir.target.gpu import GpuTarget
from fusec.passes.facts import Facts
from fusec.passes.gpu import maps, sums, warpgroups
from fusec.passes.gpu.assembler import blocks_to_ask_for, has_functions_among_products, register_limit
from fusec.passes.gpu.early_loads import EarlyLoad, early_loads
from fusec.passes.gpu.edges import join_edges
from fusec.passes.gpu.layouts import Layouts
from fusec.passes.gpu.moves import Mover
from fusec.passes.gpu.occupancy import Occupancy, spare_register_bytes
from fusec.passes.gpu.pipeline import pipeline
from fusec.passes.gpu.prefetching import Hint, hints, prefetch
from fusec.passes.gpu.schedule import GpuSchedule
from fusec.passes.gpu.waits import postpone_waits
from fusec.passes.lower import Lowered, finished, lower, verified_body
from fusec.passes.lower.addressing import Addressing
from fusec.passes.lower.shared_memory import allocate, insert_barriers
from fusec.passes.schedule.memo import Memo

# A kernel that spills with more room than this has probably had its loops rearranged, and does not need that room.
_MOST_HIDDEN_BYTES = 128


def lower_kernel(
    nest: Nest,
    schedule: GpuSchedule,
    facts: Facts,
    target: GpuTarget,
    occupancy: Occupancy,
    surplus_bytes: int,
    may_prefetch: bool,
) -> Lowered:
    """Lays out, lowers, pipelines and synchronises a kernel. `surplus_bytes` is not 0 if one like it has spilled."""
    resident = blocks_to_ask_for(schedule.threads, occupancy.resident, occupancy.register_bytes, target)
    address = Addressing(nest, schedule.threads, facts, target, DType.INT32)
    layouts = Layouts(nest, schedule, facts, target, Memo())
    spare_bytes = [each - surplus_bytes for each in spare_register_bytes(layouts, occupancy.resident)]
    early = early_loads(nest, layouts, spare_bytes)
    wanted = list(hints(layouts, early)) if may_prefetch else []
    forms = [None if nest.scheduler.triangle else layouts.upper]
    if nest.scheduler.diagonal < WHOLE_TILE:
        assert layouts.upper  # without it, the partial sums that the diagonal lacks would not be cleared
        forms.append(layouts.upper)
    plain = lower(nest, address, *[GpuLowering(nest, Mover(address, layouts, each), early, wanted) for each in forms])
    barrier = Barrier(publishes=bool(layouts.warpgroups))
    body, rings = pipeline(postpone_waits(join_edges(plain)), schedule.stages, barrier)
    offsets = allocate(verified_body(body, address, after="pipelining"))
    body = verified_body(insert_barriers(body, offsets, rings, barrier), address, after="placing barriers")
    kernel, parameters, _ = finished(body, address, offsets, resident)
    if kernel.shared_bytes > target.shared_bytes:
        raise CompilerFault(f"a kernel was thought to fit, but needs {kernel.shared_bytes} bytes of shared memory")
    # Keeping the loops makes some kernels spill, so a small surplus is no reason for it.
    was_rearranged = surplus_bytes >= _MOST_HIDDEN_BYTES
    keeps_loops = kernel.uses_matrix_units and (was_rearranged or has_functions_among_products(body))
    room = max(0, register_limit(schedule.threads, resident, target) - occupancy.register_bytes)
    if kernel.uses_matrix_units and not keeps_loops:
        room = min(room, _MOST_HIDDEN_BYTES)
    return Lowered(replace(kernel, plain_body=plain, keeps_loops=keeps_loops), parameters, surplus_bytes + room)


class GpuLowering:
    """Hands each operation to `maps`, `sums` or `warpgroups`, after the early loads that are due."""

    def __init__(self, nest: Nest, move: Mover, early: Sequence[EarlyLoad], wanted: Sequence[Hint]) -> None:
        self._nest, self._move, self._early, self._hints = nest, move, early, wanted
        self._clustered = nest.clustered.steps if nest.clustered else ()

    def enter(self, loop: Loop | None) -> Iterator[Statement]:
        yield from (prefetch(hint, self._move.address) for hint in self._hints if hint.issuer is loop)

    def start(self, step: Step) -> Iterator[Statement]:
        if not (isinstance(step, Contract) and warpgroups.starts_its_sums(step, self._move)):
            yield from sums.start(step, self._move)

    def run(self, operation: Operation) -> Iterator[Statement]:
        yield from (self._move.load_early(load) for load in self._early if load.before is operation)
        if isinstance(operation, Contract):
            covering = self._move.layouts.coverings[operation]
            if covering.matrices:
                yield from warpgroups.multiply(covering, self._move)
            else:
                yield sums.multiply(covering, self._move)
        elif isinstance(operation, Reduce):
            yield sums.add(operation, self._move)
        else:
            yield (maps.fetch if operation.is_fetch else maps.compute)(operation, self._move)

    def finish(self, step: Step) -> Iterator[Statement]:
        return sums.finish(step, self._move, step in self._clustered)

    def scalar(self, tile: Tile) -> Expr:
        return Load(self._move.address.slot(self._move.in_registers[tile], Layout()))

    def mirror(self, is_off_diagonal: Expr) -> Iterator[Statement]:
        nest, move = self._nest, self._move
        if move.upper or nest.mirror:
            image = maps.compute(nest.stores[0], move, nest.image)
            yield Scope("mirror", (image if move.upper else when(is_off_diagonal, (image,)),))
        if move.upper and nest.scheduler.triangle:
            yield self._clear_a_spared_part()

    def _clear_a_spared_part(self) -> Statement:
        """The diagonal has at least half the other tiles' blocks, so each clears at most one missing partial sum."""
        (split,), (store,), address = self._nest.scheduler.splits, self._nest.stores, self._move.address
        part = address.tile_number(split)
        spared = ints.integer(address.named("spared", ints.add(part, address.ways[split])))
        zeros = maps.compute(store, Mover(address, self._move.layouts), Map(store.target, Const(0, store.value.dtype)))
        return when(ints.less(spared, address.extent(split.size)), (Scope("clear", (Let(part, spared), zeros)),))
