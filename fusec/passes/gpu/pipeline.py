"""Software pipelining: fetches run some steps ahead of the loop nest that uses them, into a ring of stages."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import reduce

from fusec.ir.lanes import (
    ONCE,
    Barrier,
    Body,
    Buffer,
    Commit,
    Loop,
    Pace,
    Scope,
    Statement,
    Wait,
    counted_loop,
    has_computed_stop,
    statements,
)
from fusec.ir.lanes.plain import Fetch, KSteps
from fusec.passes.gpu.rings import BulkRing, Ring, ThreadRing


def pipeline(body: Body, stages: int, barrier: Barrier) -> tuple[Body, set[Buffer]]:
    """Gives `body` without Fetch or KSteps, and the buffers of its rings, whose barriers are already in place."""
    pipeliner = _Pipeliner(stages, barrier)
    body, rings = pipeliner.rewrite(body), pipeliner.rings
    openings = [statement for ring in rings for statement in ring.opening()]
    return (*openings, *body), {buffer for ring in rings for buffer in ring.buffers.values()}


class _Pipeliner:
    def __init__(self, stages: int, barrier: Barrier) -> None:
        self.stages, self.barrier, self.rings = stages, barrier, list[Ring]()

    def rewrite(self, body: Body) -> Body:
        return tuple(part for statement in _merge_fetches(body) for part in self._rewrite(statement))

    def _rewrite(self, statement: Statement) -> Body:
        match statement:
            case Loop(var) if self.stages > 1 and var != ONCE and (loops := _path_to_only_fetch(statement)):
                fetch = reduce(_joined, [each for each in loops[-1].body if isinstance(each, Fetch)])
                kind = BulkRing if fetch.bulk else ThreadRing
                self.rings.append(ring := kind(loops, fetch, self.stages, self.barrier, f"ring{len(self.rings)}"))
                return self.rewrite(ring.nest())
            case Loop():
                return (replace(statement, body=self.rewrite(statement.body)),)
            case Fetch(_, copies, loads, produce, subscripts):
                issue, land = ((Commit(),), (Wait(0),)) if copies else ((), ())
                return (Scope("fetch", (*subscripts, *copies, *issue, *loads, *land, *produce)),)
            case KSteps(number, count):
                return (Scope("contract", (counted_loop(number, 0, count, statement.body, Pace.UNROLLED),)),)
        return (statement,)


def _merge_fetches(body: Body) -> Body:
    """Joins a body's fetches in the place of the first, so that they wait together."""
    fetches = [statement for statement in body if isinstance(statement, Fetch)]
    if len(fetches) < 2:
        return body
    merged = reduce(_joined, fetches)
    first = next(place for place, statement in enumerate(body) if statement is fetches[0])
    return (*body[:first], merged, *(statement for statement in body[first:] if not isinstance(statement, Fetch)))


def _joined(a: Fetch, b: Fetch) -> Fetch:
    return Fetch(*[getattr(a, part.name) + getattr(b, part.name) for part in fields(Fetch)])


def _path_to_only_fetch(loop: Loop) -> list[Loop]:
    """The loops from this one inwards, if all its fetches are directly in the innermost of them."""
    holders = [each for each in loop.body if any(isinstance(inner, Fetch) for inner in statements((each,)))]
    if holders and all(isinstance(holder, Fetch) for holder in holders):
        return [loop]
    if len(holders) == 1 and isinstance(holders[0], Loop) and (inner_loops := _path_to_only_fetch(holders[0])):
        return [] if has_computed_stop(holders[0]) else [loop, *inner_loops]
    return []
