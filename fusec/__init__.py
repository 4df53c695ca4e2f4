"""A JIT compiler that fuses chains of tensor contractions into few kernels."""

from fusec.errors import FusecError
from fusec.runtime.api import compile, contract, einsum, fuse, vjp
from fusec.runtime.compiler import cache_info
from fusec.runtime.function import Function, Plan

__all__ = ["Function", "FusecError", "Plan", "cache_info", "compile", "contract", "einsum", "fuse", "vjp"]
