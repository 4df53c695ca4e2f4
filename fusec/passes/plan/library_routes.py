"""Which of the vendor's libraries could take a plain product, and how long each would need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from fusec.ir.graph import Index, Size, Tensor
from fusec.ir.graph.products import Roles
from fusec.ir.integers import ceil_div
from fusec.ir.target import Target
from fusec.passes.facts import Facts
from fusec.passes.plan.library_products import Pairwise
from fusec.passes.roofline import overlapped

CUBLAS, CUTENSOR, BLAS = "cuBLAS", "cuTENSOR", "BLAS"
LIBRARIES = {"cuda": (CUBLAS, CUTENSOR), "cpu": (BLAS,)}


class _LibraryModel(NamedTuple):
    """How fast a library is. The figures come from timings on Hopper, and of OpenBLAS on Zen 4 and 5."""

    call_us: float
    """The fixed time of a call, which includes the start and the end of a product of only a few waves."""
    real: float
    complex: float
    """The fractions of the target's library rate that real and complex products reach on whole tiles."""
    memory: float
    """The fraction of main memory's rate that the library reaches."""
    tile: int = 64
    """The multiple to which the result's rows and columns are padded."""
    each_matrix_us: float = 0
    among_kernels: float = 1
    """The fraction of its rate that is left in a longer chain. BLAS's threads go on spinning, and slow our own."""


# The keys are the library, and whether the product is a GEMM. On others cuTENSOR varies widely, so it counts as slow.
_LIBRARY_MODELS = {
    (CUBLAS, True): _LibraryModel(18, 1.02, 1.03, 0.92),
    (CUTENSOR, True): _LibraryModel(20, 1.02, 1.13, 0.9),
    (CUTENSOR, False): _LibraryModel(25, 0.5, 0.5, 0.25),
    (BLAS, True): _LibraryModel(30, 1, 1, 0.5, tile=32, each_matrix_us=2, among_kernels=0.8),
}
_TILE_DEPTH = 8
# The fastest GEMMs for half types need rows that are aligned to a whole vector.
_UNALIGNED_HALVES = 0.24
_OVERLAP = 3


class Gemm(NamedTuple):
    """A strided batch of products of column-major matrices, in which `a` has the rows."""

    product: Pairwise
    batch: Index | None
    m: Index
    n: Index
    k: Index
    transposed: tuple[bool, bool]

    @property
    def roles(self) -> Roles:
        return {"b": [self.batch] if self.batch else [], "m": [self.m], "n": [self.n], "k": [self.k]}


class Routed(NamedTuple):
    """A step that is left to a library."""

    library: str
    product: Pairwise
    gemm: Gemm | None
    microseconds: float
    fused: tuple[Tensor, ...]
    note: str = ""

    @property
    def result(self) -> Tensor:
        return self.product.result.read.tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [operand.read.tensor for operand in self.product.operands]

    def flops(self, extents: Mapping[Size, int]) -> int:
        points = prod([extents[index.size] for indices in self.product.roles.values() for index in indices])
        return points * (8 if self.product.dtype.kind == "c" else 2)


def _as_gemm(product: Pairwise, facts: Facts) -> Gemm | None:
    """The product as a GEMM, if it is one. A further row or column index serves as the batch."""
    a, b, result = (facts.order(operand.read) for operand in product.operands)
    if result and result[0] not in a:
        product, a, b = product._replace(a=product.b, b=product.a), b, a
    roles = product.roles
    if len(roles["k"]) != 1 or not roles["m"] or not roles["n"] or len(result) > 3:
        return None
    m, k = result[0], roles["k"][0]
    n = b[0] if b[0] in roles["n"] else max(roles["n"], key=facts.likely)
    transposed = a[0] != m, b[0] != k
    # There is no conjugation without a transposition.
    can_conjugate = all(is_turned or not each.conjugated for each, is_turned in zip(product.operands, transposed))
    is_contiguous = all(facts.memory(each.read.tensor).is_contiguous for each in product.operands)
    if m in roles["m"] and a[0] in (m, k) and b[0] in (k, n) and can_conjugate and is_contiguous:
        return Gemm(product, next((index for index in result if index not in (m, n)), None), m, n, k, transposed)
    return None


def route(library: str, product: Pairwise, fused: tuple[Tensor, ...], facts: Facts, target: Target) -> Routed | str:
    """The product as a step for this library, or the reason why the library cannot take it."""
    gemm, rates, is_complex = _as_gemm(product, facts), dict(target.library_rates), product.dtype.kind == "c"
    if product.dtype.real not in rates:
        return f"it has no {product.dtype} products for {target.name}"
    if (model := _LIBRARY_MODELS.get((library, gemm is not None))) is None:
        return "it is not a strided batched GEMM"
    roles = gemm.roles if gemm else product.roles
    rate = rates[product.dtype.real] * (model.complex / 4 if is_complex else model.real)
    rate *= model.among_kernels if len(facts.ops) > 1 + len(fused) else 1
    alignment = min(facts.memory(each.read.tensor).alignment for each in product.operands) * product.dtype.itemsize
    if gemm and product.dtype.is_half and alignment < target.vector_bytes:
        rate *= _UNALIGNED_HALVES
    tiles = {"m": model.tile, "n": model.tile, "k": _TILE_DEPTH, "b": 1}
    products = prod(_padded(indices, tiles[role], facts) for role, indices in roles.items())
    moved = sum(facts.size(each.read) for each in product.operands) * (1 + is_complex)
    cycles = overlapped(products / rate / target.processors, moved / target.memory_rate / model.memory, norm=_OVERLAP)
    calls_us = model.call_us + model.each_matrix_us * _padded(roles["b"], 1, facts)
    return Routed(library, product, gemm, calls_us + cycles / target.cycles_per_us, fused)


def _padded(indices: Sequence[Index], tile: int, facts: Facts) -> int:
    return ceil_div(prod(map(facts.likely, indices)), tile) * tile
