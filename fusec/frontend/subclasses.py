"""Tells the classes that compute as plain arrays and numbers do from those that have arithmetic of their own."""

from __future__ import annotations

import sys
from functools import lru_cache

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.seals import Sealed

_ARRAY_CLASSES = (("numpy", "ndarray"), ("cupy", "ndarray"), ("torch", "Tensor"))
_NUMBER_MODULES = ("builtins", "numpy", "ml_dtypes")
_OPERATORS = (
    *("__array_ufunc__", "__array_function__", "sum", "__neg__", "__abs__", "__invert__", "__lt__", "__gt__"),
    *(
        f"__{way}{name}__"
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
        for way in ("", "r")
    ),
)
_EXPORTS = ("__dlpack__", "__cuda_array_interface__")
_DISPATCHERS = frozenset({"__array_function__", "__torch_function__", "__torch_dispatch__"})
# A subclass may replace these without changing any value that is computed from it.
_HARMLESS = frozenset(
    f"__{name}__"
    for names in (
        "new init init_subclass class_getitem del dict weakref slots setattr delattr hash dir",
        "module doc annotations firstlineno static_attributes repr str format",
        "copy deepcopy reduce reduce_ex getstate setstate getnewargs",
        "array_finalize array_wrap array_priority",
    )
    for name in names.split()
)


def plain_class(kind: type) -> type | None:
    """The library's class of arrays or numbers that `kind` is, or derives from."""
    for module, name in _ARRAY_CLASSES:
        if issubclass(kind, base := getattr(sys.modules.get(module), name, ())):
            return base  # type: ignore[return-value]
    if issubclass(kind, int | float | complex | np.generic):
        return next(base for base in kind.__mro__ if base.__module__ in _NUMBER_MODULES)
    return None


@lru_cache(maxsize=1024)
def has_own_arithmetic(kind: type) -> bool:
    """Whether an operator, a method or a library's function can mean something else than on the plain array."""
    if plain_class(kind) is None:
        return is_wrapper(kind) and _has_operators(kind)
    return bool(_replaced(kind)) and not is_symbolic_tensor(kind)


@lru_cache(maxsize=1024)
def has_own_einsum(kind: type) -> bool:
    """Whether the library's einsum leaves the work to the class, or might take notice of a mask."""
    if plain_class(kind) is None:
        return is_wrapper(kind) and hasattr(kind, "__array_function__")
    is_masked = issubclass(kind, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))
    return is_masked or bool(_replaced(kind) & _DISPATCHERS)


def own_arithmetic_refusal(kind: type) -> FusecTypeError:
    return FusecTypeError(
        f"a {kind.__name__} has arithmetic of its own, which fusec cannot follow: "
        "pass its values as a plain array or number"
    )


def is_symbolic_tensor(kind: type) -> bool:
    """Whether PyTorch's own tracers put it in the place of a plain tensor."""
    return kind.__module__ in ("torch._subclasses.fake_tensor", "torch._subclasses.functional_tensor")


def is_wrapper(kind: type) -> bool:
    """Whether the class converts to an array, but is not the array of a library that lends its memory."""
    is_traced = kind.__module__.startswith("fusec.")
    return hasattr(kind, "__array__") and not is_traced and not any(hasattr(kind, name) for name in _EXPORTS)


def is_array_like(kind: type) -> bool:
    return any(hasattr(kind, name) for name in ("__array__", *_EXPORTS))


@lru_cache(maxsize=1024)
def is_container(kind: type) -> bool:
    """Whether a class that converts to an array only holds its values, and so is no library's array."""
    return plain_class(kind) is None and not _has_operators(kind)


def _has_operators(kind: type) -> bool:
    return any(name in vars(base) for base in kind.__mro__[:-1] for name in _OPERATORS)


def _replaced(kind: type) -> set[str]:
    """The names of the plain class that have another meaning in this one."""
    base = plain_class(kind)
    assert base is not None
    if issubclass(kind, Sealed):  # it only refuses changes
        return set()
    subclasses = [each for each in kind.__mro__ if each not in base.__mro__ and each is not np.memmap]
    names = {name for each in subclasses for name in vars(each) if hasattr(base, name)} - _HARMLESS
    if "__torch_function__" in names:  # a Parameter switches it off
        is_off = kind.__torch_function__ is sys.modules["torch"]._C._disabled_torch_function_impl  # type: ignore[attr-defined]
        return names - {"__torch_function__"} if is_off else names
    return names
