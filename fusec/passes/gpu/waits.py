"""Postpones the waits for a warpgroup's products, so that the matrix units work while the threads do something else.

Lowering puts a wait right after each group of products.
"""

from __future__ import annotations

from dataclasses import replace

from fusec.ir.lanes import Body, Edge, Space, Statement, is_serial_loop, references, statements
from fusec.ir.lanes.hopper import MmaGroup, MmaWait, WarpgroupMma


def postpone_waits(body: Body) -> Body:
    """Moves each wait down to the first statement that needs it, or else to the end of its loop."""
    inner = [replace(each, body=postpone_waits(each.body)) if is_serial_loop(each) else each for each in body]
    moved, owed = _postponed(tuple(inner), None)
    return (*moved, owed) if owed else moved


def carry_last_wait(trip: Body) -> tuple[Body, MmaWait] | None:
    """If a loop's trip ends with a wait: a trip that leaves it to the next, and the wait to put after the loop.

    A trip's products have then ended by the end of the next trip.
    """
    if not (trip and isinstance(last := trip[-1], MmaWait)):
        return None
    moved, owed = _postponed(trip, last)
    assert owed
    if any(isinstance(each, MmaWait) for each in moved):
        return moved, owed
    return (*moved, MmaWait(sum(isinstance(each, MmaGroup) for each in moved))), owed


def _postponed(body: Body, owed: MmaWait | None) -> tuple[Body, MmaWait | None]:
    """Takes and gives the wait for the products that are still running."""
    moved: list[Statement] = []
    for statement in body:
        if isinstance(statement, MmaWait):
            owed = _joined(owed, statement) if owed else statement
            continue
        if owed and _must_wait(statement, owed):
            moved.append(owed)
            owed = None
        moved.append(statement)
    return tuple(moved), owed


def _joined(a: MmaWait, b: MmaWait) -> MmaWait:
    return MmaWait(0, tuple(dict.fromkeys(a.sums + b.sums)), tuple(dict.fromkeys(a.operands + b.operands)))


def _must_wait(statement: Statement, wait: MmaWait) -> bool:
    """Products may add to the sums of running ones. The assembler serialises products that run across a branch."""
    inside = list(statements((statement,)))
    busy = {ref.buffer for ref in wait.sums + wait.operands if ref.buffer.space is Space.PRIVATE}
    if isinstance(statement, MmaGroup):
        return any(isinstance(each, WarpgroupMma) and each.overwrites and each.c.buffer in busy for each in inside)
    return any(is_serial_loop(each) or isinstance(each, Edge) for each in inside) or any(
        ref.buffer in busy or (is_write and ref.buffer.space is Space.SHARED)
        for ref, is_write in references((statement,))
    )
