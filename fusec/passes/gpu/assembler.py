"""What a kernel asks of the assembler, so that it neither spills registers nor takes seconds to compile."""

from __future__ import annotations

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, walk
from fusec.ir.integers import ceil_div
from fusec.ir.lanes import Body, Mma, is_serial_loop, statements
from fusec.ir.lanes.hopper import MmaGroup
from fusec.ir.layout import Layout
from fusec.ir.operators import COSTLY
from fusec.ir.target.gpu import GpuTarget

REGISTER_GRAIN_BYTES = 8 * 4
# An SM's registers are in so many parts, and each warp has all its own in one.
_PARTS = 4
SHORT_FUNCTIONS = frozenset(["divide", "sqrt", "exp", "exp2"])
"""Each of these is one step of the special-function unit, with a few instructions around it."""
_LONG_FUNCTIONS = COSTLY - SHORT_FUNCTIONS - {"fma"}


def register_bytes(layout: Layout, dtype: DType) -> int:
    """The registers that a thread's part of a tile takes. A narrow element takes a whole register."""
    return layout.slots * max(4, dtype.itemsize)


def register_limit(threads: int, resident: int, target: GpuTarget) -> int:
    """The bytes of registers that the assembler gives a thread, if so many blocks are to fit on one SM."""
    warps = ceil_div(resident * ceil_div(threads, target.warp_size), _PARTS)
    limit = min(target.register_bytes, target.register_file_bytes // (_PARTS * warps * target.warp_size))
    return limit if limit == target.register_bytes else limit - limit % REGISTER_GRAIN_BYTES


def blocks_to_ask_for(threads: int, resident: int, needed_bytes: int, target: GpuTarget) -> int:
    """The most blocks, up to `resident`, that leave each thread the registers that it is thought to need."""
    fitting = (count for count in range(resident, 0, -1) if register_limit(threads, count, target) >= needed_bytes)
    return next(fitting, 1)


def has_functions_among_products(body: Body) -> bool:
    """Whether an innermost loop has both matrix instructions and long functions.

    At its highest level, ptxas takes up to seconds over such a loop, and spills however many registers it has.
    """
    for loop in filter(is_serial_loop, statements(body)):
        inside = list(statements(loop.body))
        if any(isinstance(each, Mma | MmaGroup) for each in inside) and not any(map(is_serial_loop, inside)):
            values = [part for each in inside for part in vars(each).values() if isinstance(part, Expr)]
            operators = {node.operator for value in values for node in walk(value) if isinstance(node, Apply)}
            if operators & _LONG_FUNCTIONS:
                return True
    return False
