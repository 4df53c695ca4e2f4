"""Joins neighbouring Edges, since the assembler interleaves work only within one branch.

A softmax between two products then keeps the special-function unit and the others busy at once.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from fusec.ir.integers import all_of
from fusec.ir.lanes import Body, Edge, Scope, Space, Statement, is_serial_loop, references, statements


def join_edges(body: Body) -> Body:
    result: list[Statement] = []
    for may_join, group in groupby(body, _needs_no_barrier):
        run = tuple(group)
        conditions = [each.is_clear for each in statements(run) if isinstance(each, Edge)]
        if may_join and len(conditions) > 1:
            result.append(Edge(all_of(*dict.fromkeys(conditions)), _one_side(run, True), _one_side(run, False)))
        else:
            result += [replace(each, body=join_edges(each.body)) if is_serial_loop(each) else each for each in run]
    return tuple(result)


def _needs_no_barrier(statement: Statement) -> bool:
    spaces = {ref.buffer.space for ref, _ in references((statement,))}
    return isinstance(statement, Scope) and Space.SHARED not in spaces


def _one_side(body: Body, is_clear: bool) -> Body:
    result: list[Statement] = []
    for each in body:
        if isinstance(each, Edge):
            result += _one_side(each.clear if is_clear else each.general, is_clear)
        else:
            result.append(replace(each, body=_one_side(each.body, is_clear)) if isinstance(each, Scope) else each)
    return tuple(result)
