"""The functions that a transcript calls, in each array library. A transcript uses NumPy's names."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_SPECIAL = {
    "numpy": "scipy.special",
    "cupy": "cupyx.scipy.special",
    "jax.numpy": "jax.scipy.special",
    "torch": "torch.special",
}


class Skipped(Exception):
    """A peer has nothing of its own to offer for a chain. The message says why."""


def function_of(xp: ModuleType, name: str) -> Callable[..., Any]:
    found = _exceptions(xp).get(name) or getattr(xp, name, None)
    if not (found := found or getattr(import_module(_SPECIAL[xp.__name__]), name, None)):
        raise Skipped(f"it has no {name}")
    return found


def _exceptions(xp: ModuleType) -> dict[str, Callable[..., Any]]:
    common: dict[str, Callable[..., Any]] = {
        "diagonal": xp.einsum,
        "select": xp.where,
        "fma": lambda a, b, c: a * b + c,
    }
    if xp.__name__ != "torch":
        return common | {
            "cast": lambda x, dtype: x.astype(dtype, copy=False),
            "copy": xp.asarray if xp.__name__ == "jax.numpy" else partial(xp.array, order="C"),
            "complex": lambda real, imaginary: real + 1j * imaginary,
        }
    return common | {
        "cast": lambda x, dtype: x.to(getattr(xp, dtype)),
        "copy": partial(xp.clone, memory_format=xp.contiguous_format),
        "transpose": xp.permute,
        "conjugate": xp.conj,
        "rint": xp.round,
        "prod": lambda x, axes: x.flatten(axes[0]).prod(-1),  # a transcript reduces over the last axes
    }
