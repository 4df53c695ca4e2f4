"""Shared memory: where its buffers lie, and the barriers that their dependences need."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from fusec.ir.lanes import Barrier, Body, Buffer, Loop, Space, Statement, has_computed_stop, references
from fusec.ir.lanes.hopper import PANEL_ROW_BYTES, SWIZZLED_ROWS, OpenSignals, has_warpgroups
from fusec.passes.liveness import Life, aligned, lay_out

_ALIGNMENT = 128
SWIZZLED_ALIGNMENT = SWIZZLED_ROWS * max(PANEL_ROW_BYTES)

# Buffers used since the last barrier, each with whether it was written.
_Uses = frozenset[tuple[Buffer, bool]]


def aligned_bytes(size: int) -> int:
    return aligned(size, _ALIGNMENT)


def allocate(body: Body) -> dict[Buffer, int]:
    """The byte offset of each buffer in shared memory. Buffers that are never live together may overlap."""
    lives = _lifetimes(body)
    largest_first = sorted(lives, key=lambda buffer: -_bytes(buffer))
    placed = [Life(buffer.name, _bytes(buffer), lives[buffer][0], lives[buffer][-1]) for buffer in largest_first]
    offsets, _ = lay_out(placed, SWIZZLED_ALIGNMENT if has_warpgroups(body) else _ALIGNMENT)
    return {buffer: offsets[buffer.name] for buffer in largest_first}


def insert_barriers(body: Body, offsets: Mapping[Buffer, int], rings: Collection[Buffer], barrier: Barrier) -> Body:
    """Puts the barrier between statements whose uses of shared memory conflict. The `rings` have their own.

    Within a statement other than a loop over tiles, no thread depends on another.
    """

    known: dict[int, _Uses] = {}  # a loop's statements are visited twice

    def conflict(earlier: _Uses, later: _Uses) -> bool:
        return any(
            (wrote or writes) and (a not in rings if a == b else _meet(_range(a, offsets[a]), _range(b, offsets[b])))
            for a, wrote in earlier
            for b, writes in later
        )

    def visit(body: Body, uses: _Uses) -> tuple[Body, _Uses]:
        result: list[Statement] = []
        for statement in body:
            if isinstance(statement, Barrier):
                uses = frozenset()
            elif isinstance(statement, Loop):
                # Barriers that a loop's later trips need serve the first one too. Only a computed stop allows no trip.
                inner, after = visit(statement.body, uses)
                inner, after = visit(inner, uses | after)
                uses = uses | after if has_computed_stop(statement) else after
                statement = replace(statement, body=inner)
            else:
                if id(statement) not in known:
                    known[id(statement)] = _uses(statement)
                own = known[id(statement)]
                if conflict(uses, own):
                    result.append(barrier)
                    uses = frozenset()
                uses |= own
            result.append(statement)
        return tuple(result), uses

    return visit(body, frozenset())[0]


def _uses(statement: Statement) -> _Uses:
    return frozenset(
        (ref.buffer, writes) for ref, writes in references((statement,)) if ref.buffer.space is Space.SHARED
    )


def _lifetimes(body: Body) -> dict[Buffer, range]:
    """The statements during which each buffer is live. What is written before a loop and used in it outlives the
    loop."""
    lives: dict[Buffer, range] = {}

    def visit(body: Body, now: int) -> tuple[int, set[Buffer]]:
        used: set[Buffer] = set()
        for statement in body:
            start = now
            if isinstance(statement, Loop):
                now, buffers = visit(statement.body, now)
                buffers |= {buffer for buffer, _ in _uses(replace(statement, body=()))}
            else:
                now, buffers = now + 1, {buffer for buffer, _ in _uses(statement)}
            used |= buffers
            for buffer in sorted(buffers, key=lambda buffer: buffer.name):
                born = lives[buffer].start if buffer in lives else start
                if born < start or not isinstance(statement, Loop):
                    lives[buffer] = range(born, now)
        return now, used

    end, _ = visit(body, 0)
    return lives | {each.target.buffer: range(end) for each in body if isinstance(each, OpenSignals)}


def _bytes(buffer: Buffer) -> int:
    return aligned_bytes(buffer.length * buffer.dtype.itemsize)


def _range(buffer: Buffer, offset: int) -> range:
    return range(offset, offset + _bytes(buffer))


def _meet(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
