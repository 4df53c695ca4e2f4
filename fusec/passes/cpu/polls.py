"""Chooses the loops in which a kernel checks for an interrupt. It also checks after each block."""

from __future__ import annotations

from dataclasses import replace

from fusec.ir.lanes import Body, Loop, Scope, Statement, is_serial_loop


def polling_each_tile(statement: Statement) -> Statement:
    """Makes the loops over tiles poll. They are those outside the Scopes of the operations.

    That is enough for a product: one tile of it takes milliseconds at most, and its loops have no register to spare.
    """
    if not isinstance(statement, Loop):
        return statement
    return replace(statement, body=tuple(map(polling_each_tile, statement.body)), polls=True)


def polling_within(statement: Statement) -> Statement:
    """Makes all but the two innermost loops poll, for a Map or Reduce may call slow functions on millions of points."""
    if not isinstance(statement, Loop | Scope):
        return statement
    statement = replace(statement, body=tuple(map(polling_within, statement.body)))
    if is_serial_loop(statement) and _depth(statement.body) >= 2:
        return replace(statement, polls=True)
    return statement


def _depth(body: Body) -> int:
    """How deeply the serial loops of a body nest."""
    return max((is_serial_loop(each) + _depth(getattr(each, "body", ())) for each in body), default=0)
