"""Decides whether JAX must see a call. This file does not import JAX."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from fusec.errors import FusecTypeError
from fusec.support.forks import delaying_forks

_OLDEST = 0, 10


def has_arrays(arguments: Sequence[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether JAX's arrays or tracers are among the flat arguments, or in a tree that was not read to its end."""
    if not (jax := sys.modules.get("jax")) or not (array_class := getattr(jax, "Array", None)):
        return False
    if jax.__version_info__ < _OLDEST:  # its arrays are still borrowed like any library's
        if any(isinstance(each, jax.core.Tracer) for each in arguments):
            raise FusecTypeError(f"a call under JAX's transforms needs JAX 0.10 or newer, not {jax.__version__}")
        return False
    if any(isinstance(each, array_class) for each in arguments):
        return True
    try:
        return any(isinstance(each, array_class) for each in jax.tree.leaves([args, [*kwargs.values()]]))
    except (ValueError, TypeError, RecursionError):  # JAX takes no such tree, as one whose keys cannot be sorted
        return False


@cache
@delaying_forks
def calls() -> ModuleType:
    from fusec.integrations.jax import calls  # which imports JAX

    return calls
