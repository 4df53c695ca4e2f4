"""The statements of Hopper's own units: the copy engine, the warpgroups' matrix instructions, and clusters."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from fusec.ir.expr import Expr
from fusec.ir.lanes import Barrier, Body, Buffer, Ref, Statement, statements
from fusec.ir.nodes import value_class
from fusec.ir.target import Atom

WARPGROUP = 128
"""The threads that issue a WarpgroupMma together."""
PANEL_ROW_BYTES = (32, 64, 128)
CHUNK_BYTES, SWIZZLED_ROWS = 16, 8


class TensorMap(NamedTuple):
    """An array in main memory, as the copy engine knows it. Its axes come fastest first, and the first has stride 1.

    The address and the other strides are multiples of 16 bytes, and not negative.
    """

    name: str
    array: Buffer
    extents: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    """Those of all axes but the first. Like the extents, each is a constant or a parameter."""
    box: tuple[int, ...]
    """The extents of what one BulkCopy moves."""
    leading_bits: int | None = None
    """If set, the elements are rounded to those of TF32."""

    @property
    def box_bytes(self) -> int:
        return prod(self.box) * self.array.dtype.itemsize


@value_class
class BulkCopy(Statement):
    """The copy engine fills one swizzled panel with the box at `corner`, and with zeros past the extents."""

    target: Ref
    source: TensorMap
    corner: tuple[Expr, ...]


@value_class
class OpenSignals(Statement):
    """Readies a shared buffer of uint64 for the stages of a ring: a signal of arrivals for each, then one of departures
    for each. A barrier must follow, and nothing else may ever use that memory."""

    target: Ref


@value_class
class Refill(Statement):
    """If `wanted`, one thread starts the BulkCopies of the body. They land together, at an Arrival on that signal.

    With `departures`, it does so once every warp has come here, and none of them waits for that.
    """

    arrivals: Ref
    departures: Ref | None
    wanted: Expr
    body: tuple[BulkCopy, ...]


@value_class
class Arrival(Statement):
    """Waits for a Refill, and makes it visible. `parity` is that of the signal's earlier Refills."""

    arrivals: Ref
    parity: Expr


class Panels(NamedTuple):
    """How a matrix lies in shared memory: in panels that are `stride` elements apart, of rows with `width` elements.

    The rows run along the sum, unless the matrix `is_transposed`. They are swizzled: in the 128 bytes at address
    128 l, chunk c has changed places with chunk c xor (l % the chunks in a row). The matrix starts at a row whose
    address is a multiple of 8 rows.
    """

    width: int
    stride: int
    is_transposed: bool


@value_class
class WarpgroupMma(Statement):
    """A warpgroup's matrix instruction, on so many `columns`. It stands in an MmaGroup, and ends only at its MmaWait.

    An operand with Panels is the first element of a matrix in shared memory, whose bits past the atom's
    `operand_bits` are ignored. Any other is as for an Mma.
    """

    atom: Atom
    columns: int
    c: Ref
    a: Ref
    b: Ref
    a_panels: Panels | None
    b_panels: Panels
    overwrites: bool = False
    """Whether the product replaces `c`, and is not added to it."""


@value_class
class MmaGroup(Statement):
    """Issues the WarpgroupMmas of its body, in order. Until they end, nothing may change their operands, and only
    further WarpgroupMmas may touch their sums."""

    body: Body


@value_class
class MmaWait(Statement):
    """Ends all but the newest `pending` MmaGroups of a warpgroup."""

    pending: int
    sums: tuple[Ref, ...] = ()
    operands: tuple[Ref, ...] = ()

    @property
    def freed(self) -> tuple[Ref, ...]:
        return self.sums + self.operands


@value_class
class ClusterBarrier(Barrier):
    """A Barrier for all blocks of a cluster."""


@value_class
class PeerCopy(Statement):
    """Moves `width` adjacent elements, as a Copy does, to registers from the shared memory of an earlier block of the
    cluster. That block must wait meanwhile, so a ClusterBarrier comes both before and after."""

    target: Ref
    source: Ref
    width: int
    rank: Expr


def has_warpgroups(body: Body) -> bool:
    return any(isinstance(statement, MmaGroup) for statement in statements(body))
