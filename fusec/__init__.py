"""A JIT compiler that fuses chains of tensor contractions into few kernels."""

from fusec.api.entry_points import compile, contract, einsum, fuse, ncon, vjp
from fusec.api.function import Function
from fusec.api.plan import Plan
from fusec.api.process import cache_info, wait
from fusec.api.sealing import constant, index
from fusec.benchmarking import benchmark
from fusec.errors import FusecError

__all__ = [
    "Function",
    "FusecError",
    "Plan",
    "benchmark",
    "cache_info",
    "compile",
    "constant",
    "contract",
    "einsum",
    "fuse",
    "index",
    "ncon",
    "vjp",
    "wait",
]
