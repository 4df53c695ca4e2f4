"""A machine, as data: capacities, rates and atoms. `gpu.py` and `cpu.py` add what only one kind of device has."""

from __future__ import annotations

from math import prod
from typing import ClassVar, NamedTuple

from fusec.ir.dtypes import DType
from fusec.ir.nodes import value_class


class Fragment(NamedTuple):
    """Where the digits of one operand of an atom lie, least significant first."""

    lanes: tuple[str, ...] = ()
    vector: tuple[str, ...] = ()
    registers: tuple[str, ...] = ()


@value_class
class Atom:
    """One instruction that does `c[m,n] += a[m,k] * b[k,n]`, and the layouts of its operands.

    A digit's name starts with its role: m, n, k, or b for an index that all three operands have.
    """

    name: str
    dtype: DType
    """The dtype of `c`."""
    operands: DType
    """The dtype of `a` and `b`."""
    digits: tuple[tuple[str, int], ...]
    """The name and size of each digit; within a role, the least significant comes first."""
    a: Fragment
    b: Fragment
    c: Fragment
    rate: float
    """Multiply-adds a cycle on one SM or core."""
    instruction: str | None = None
    """The PTX of a matrix instruction. Without one, the atom is a plain multiply-add, on vectors if `c` has them."""
    operand_bits: int | None = None
    """If set, operands are first rounded to this many leading bits."""
    most_columns: int = 0
    """If set, the atom is a warpgroup's. One instruction covers its copies along n up to this width, is asynchronous,
    and takes `b`, and `a` unless that is in registers, from shared memory."""

    @property
    def depth(self) -> int:
        """The number of terms that it adds to each sum."""
        return self.extent("k")

    def extent(self, role: str) -> int:
        return prod([size for name, size in self.digits if name[0] == role])


@value_class
class Target:
    """What every device has. The passes that GPUs and CPUs have in common read nothing else."""

    device: ClassVar[str]
    """`cuda` or `cpu`."""
    aligns_vectors: ClassVar[bool]
    """Whether a vector must be aligned in memory and is masked as a whole, so that odd extents are slow."""

    name: str
    """`sm_90`, say, or `avx2`."""
    processors: int
    """The number of SMs or cores."""
    atoms: tuple[Atom, ...]
    """The instructions that multiply and add, fastest first."""
    library_rates: tuple[tuple[DType, float], ...]
    """Multiply-adds a cycle on one processor, in the vendor's largest products. A later row overrides an earlier."""
    vector_bytes: int
    """The width of the widest load."""
    line_bytes: int
    cache_bytes: int
    """The usable size of the last cache, which all processors have in common."""
    cycles_per_us: float
    memory_rate: float
    """Bytes a cycle from main memory to the whole machine."""
    launch_us: float

    def with_rounding(self) -> Target:
        """This target with the atoms that `precision="tf32"` allows, if it has any."""
        return self
