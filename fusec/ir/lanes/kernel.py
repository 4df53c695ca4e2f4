"""A whole kernel in Lanes: its body, with all that the body uses."""

from __future__ import annotations

from functools import cached_property

from fusec.ir.expr import Var
from fusec.ir.lanes import Body, Buffer, Mma, statements
from fusec.ir.lanes.hopper import TensorMap, WarpgroupMma
from fusec.ir.nodes import value_class


@value_class
class Kernel:
    parameters: tuple[Buffer | Var, ...]
    """The parameters arrive as one packed struct, each at the start of a slot of 8 bytes. None is a half."""
    body: Body
    threads: int
    resident: int
    """How many blocks should fit on one SM."""
    private: tuple[Buffer, ...]
    shared: tuple[tuple[Buffer, int], ...]
    """Each buffer with its byte offset, a multiple of 64. Buffers that are never live together may overlap."""
    plain_body: Body = ()
    """What `body` was before pipelining, if there was any. It is kept only so that FUSEC_DUMP can show it."""
    keeps_loops: bool = False
    """Whether the assembler is to leave out its costliest rearrangement of loops with matrix instructions."""
    tensor_maps: tuple[TensorMap, ...] = ()
    """They follow the parameters, from a multiple of 64 bytes on, in 128 bytes each."""
    cluster: int = 1
    """So many adjacent blocks run at the same time, and can read each other's shared memory."""

    @cached_property
    def shared_bytes(self) -> int:
        return max((start + buffer.length * buffer.dtype.itemsize for buffer, start in self.shared), default=0)

    @property
    def uses_matrix_units(self) -> bool:
        return any(isinstance(statement, Mma | WarpgroupMma) for statement in statements(self.body))
