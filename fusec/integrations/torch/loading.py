"""Defines fusec's operators in time for `torch.export.load`. This file does not import PyTorch.

Importing fusec must stay quick, with or without PyTorch, so they wait until PyTorch imports its reader of programs.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_READER = "torch.export.pt2_archive"
_OPERATORS = "fusec.integrations.torch.operators"


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _READER or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_define(module: ModuleType) -> None:
            execute(module)
            import_module(_OPERATORS)

        # A finder runs under the lock of all imports, where to import anything could deadlock.
        loader.exec_module = execute_and_define
        return spec


def define_operators_when_needed() -> None:
    if _READER in sys.modules:
        import_module(_OPERATORS)
    else:
        sys.meta_path.insert(0, _Finder())
