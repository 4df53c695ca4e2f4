"""Checks that a Nest is well formed."""

from __future__ import annotations

from fusec.errors import CompilerFault
from fusec.ir.graph import Index
from fusec.ir.nest import Body, Fold, Loop, Map, Nest, Tile, Update, operations
from fusec.ir.nest.printer import headline


def verify(nest: Nest) -> None:
    """Each looped index must be used inside its loop, and each tile only once it is whole and still in scope."""
    looped, last = nest.looped, nest.body[-1]
    if nest.scheduler.persistent != (last.index if isinstance(last, Loop) else None):
        raise CompilerFault(f"the last statement, `{headline(last)}`, does not agree with `{nest.scheduler}`")

    def agree(own: Index, given: Index | int) -> bool:
        is_as_long = isinstance(given, int) or (given.size, nest.tiles[given]) == (own.size, nest.tiles[own])
        return own == given or (own not in looped and is_as_long)

    def check(body: Body, bound: set[Index], whole: set[Tile]) -> set[Tile]:
        for statement in body:
            if isinstance(statement, Loop):
                if not whole.issuperset(statement.bounds) or (statement.stop and statement.split):
                    raise CompilerFault(f"{headline(statement)} has no bounds there, or is split")
                check(statement.body, bound | {statement.index}, whole)
            elif isinstance(statement, Fold):
                sums = {step.target for step in statement.steps}
                running = {each.target for each, _ in operations(statement.body) if isinstance(each, Update)} & sums
                whole = check(statement.body, bound, whole | running) | sums
            else:
                if stray := looped.intersection(statement.domain) - bound:
                    raise CompilerFault(f"{headline(statement)} is outside the loop over {min(stray)}")
                for read in statement.tile_reads:
                    if read.tile not in whole or not all(map(agree, read.tile.indices, read.subscripts)):
                        raise CompilerFault(f"{headline(statement)} reads {read}, which is not on chip there")
                if isinstance(statement, Map) and isinstance(statement.target, Tile):
                    whole = whole | {statement.target}
        return whole

    check(nest.body, set(nest.grid), set())
