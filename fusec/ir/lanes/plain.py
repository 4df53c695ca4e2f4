"""The statements that only the plain form has.

Pipelining replaces them, so the CUDA and LLVM printers and the emulator never meet them.
"""

from __future__ import annotations

from fusec.ir.expr import Var
from fusec.ir.lanes import Body, Buffer, Loop, Statement
from fusec.ir.lanes.hopper import BulkCopy
from fusec.ir.nodes import value_class


@value_class
class Fetch(Statement):
    """Fills tiles in shared memory from main memory, in parts that a pipeline may run at different times.

    It depends on loop variables alone, and no thread needs another's part to do its own.
    """

    tiles: tuple[Buffer, ...]
    copies: tuple[Loop, ...]
    """Unrolled loops that each end in an asynchronous Copy."""
    loads: Body
    """The statements that load from main memory into registers."""
    produce: Body
    """The statements that finish the tiles, once the copies and the loads have arrived."""
    subscripts: Body = ()
    """The statements that load into registers what the addresses of the copies depend on."""
    bulk: tuple[BulkCopy, ...] = ()
    """If there are any, the copy engine does it all."""

    @property
    def body(self) -> Body:
        return self.subscripts + self.copies + self.loads + self.produce + self.bulk


@value_class
class KSteps(Statement):
    """A product's steps along its sum. For each `number` below `count`, `read` fills `fragments` for `multiply`.

    `multiply` cannot see `number` or the variables of `read`, so a pipeline may run `read` a step ahead.
    """

    number: Var
    count: int
    fragments: tuple[Buffer, ...]
    read: Body
    multiply: Body

    @property
    def body(self) -> Body:
        return self.read + self.multiply
