"""A JIT compiler that fuses chains of tensor contractions into few kernels."""

import sys as _sys
import typing as _typing

from fusec.api.backend import tensordot, transpose
from fusec.api.entry_points import compile, contract, einsum, fuse, ncon, vjp
from fusec.api.function import Function
from fusec.api.plan import Plan
from fusec.api.process import cache_info, wait
from fusec.api.sealing import constant, index
from fusec.benchmarking import benchmark
from fusec.errors import FusecError
from fusec.integrations.torch import loading as _loading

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
    "tensordot",
    "transpose",
    "vjp",
    "wait",
]

_loading.define_operators_when_needed()

if not _typing.TYPE_CHECKING:  # a type checker would then allow any name

    def __getattr__(name: str) -> object:
        """autoray takes all its functions from its backend's module. Only it is given those that fusec lacks."""
        if name.startswith("_") or not _sys._getframe(1).f_globals.get("__name__", "").startswith("autoray."):
            raise AttributeError(f"module 'fusec' has no attribute {name!r}")
        from fusec.integrations.autoray import OwnLibrary

        return OwnLibrary(name)
