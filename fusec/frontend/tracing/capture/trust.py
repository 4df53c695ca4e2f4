"""The libraries that a trace runs as they are, because nothing in them changes from one call to the next."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache, partial
from logging import Logger
from operator import attrgetter, itemgetter
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from fusec.frontend.seals import Sealed

_PACKAGES = frozenset(
    {"numpy", "cupy", "cupyx", "torch", "scipy", "ml_dtypes", "opt_einsum", "einops", "autoray", "cotengra"}
)
_TRUSTED = _PACKAGES | {
    *("builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools", "collections"),
    *("typing", "types", "numbers", "fractions", "string", "re", "copy", "contextlib", "warnings", "logging"),
    *("fusec", "_collections", "bisect", "_bisect", "heapq", "_heapq", "_warnings"),
    "jax",  # which refuses a traced array at once, and then traces the function itself
    "_pytest",  # which rewrites `assert`
}
_AS_USERS = "fusec.benchmarking.functions"  # they must be traced as a user's would be
_OWN_PACKAGES = ("fusec.api.", "fusec.integrations.", "fusec.runtime.", "fusec.frontend.", "fusec.ir.")
_VALUE_TYPES = {
    *("_ArrayFunctionDispatcher", "dtype", "device", "Size", "memory_format", "finfo", "iinfo", "_tuplegetter"),
    *("RClass", "CClass", "IndexExpression", "ufunc", "MGridClass", "OGridClass", "layout"),
    *("Fraction", "Pattern", "ellipsis", "NoneType", "NotImplementedType", "bool", "str", "bytes"),
}
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
IMMUTABLE_CLASS = 1 << 8
"""The flag of a class that is written in C, and cannot be changed."""
C_METHODS = (WrapperDescriptorType, MethodDescriptorType)


def is_trusted(module: Any) -> bool:
    """Whether this is the name of a library's module."""
    top = module.partition(".")[0] if isinstance(module, str) else None
    return top in _TRUSTED and module != _AS_USERS and not _is_namesake(sys.modules.get(top))


def _is_namesake(module: Any) -> bool:
    """Whether a file of the user's has been imported in the place of a library."""
    if not (file := getattr(module, "__file__", None)) or not file.endswith(".py"):
        return False
    if module.__name__ in sys.stdlib_module_names:
        return not file.startswith(_STANDARD_LIBRARY)
    is_released = module.__name__ in ("fusec", "cupyx") or hasattr(module, "__version__")
    return not (is_released and hasattr(module, "__path__"))


def _is_library_namespace(namespace: Mapping[str, Any]) -> bool:
    """A module can be given any name, so it must also be where the library is."""
    if not is_trusted(name := namespace.get("__name__", "")):
        return False
    top = sys.modules.get(package := name.partition(".")[0])
    if name == package:
        return namespace is getattr(top, "__dict__", None)
    folder = _STANDARD_LIBRARY if package in sys.stdlib_module_names else os.path.dirname(getattr(top, "__file__", ""))
    return not (file := namespace.get("__file__")) or bool(folder and file.startswith(folder))


def is_library_class(cls: type) -> bool:
    """A class that `exec` or `make_dataclass` has made names one of Python's own modules, but is not found there."""
    if not is_trusted(module := cls.__module__) or cls.__flags__ & IMMUTABLE_CLASS:
        return is_trusted(module)
    is_found = (is_library_object(cls) and "." in module) or holder_of_name(cls) is cls
    return is_found and _is_library_namespace(getattr(sys.modules.get(module), "__dict__", {}))


def is_library_object(kind: type) -> bool:
    """Whether the class is a numerical library's own, as `torch.nn.Linear` is."""
    return str(kind.__module__).partition(".")[0] in _PACKAGES


def is_own(kind: type) -> bool:
    """Whether the class is one of fusec's."""
    return str(kind.__module__).startswith(_OWN_PACKAGES) and not issubclass(kind, Sealed)


def is_fixed(value: Any) -> bool:
    """Whether `value` means the same on every call, whatever else changes. It runs none of the user's code."""
    kind: type = type(value)
    if kind is np.ufunc:  # one from `frompyfunc` calls the user's code
        return not value.__name__.endswith("(vectorized)")
    if _has_fixed_instances(kind):
        return True
    if issubclass(kind, type):
        return is_library_class(value) or issubclass(value, BaseException)
    if issubclass(kind, Enum):
        return is_library_class(kind) or _is_plain_member(value)
    if issubclass(kind, ModuleType):
        return _is_library_namespace(vars(value))
    if kind is BuiltinMethodType:
        owner = value.__self__
        return is_trusted(value.__module__) if owner is None else is_fixed(owner)
    if kind in (attrgetter, itemgetter):
        return all(type(key) in (int, str) for key in value.__reduce__()[1])
    if hasattr(kind, "__code__"):
        return _is_library_function(value)
    if is_own(kind):  # a fused function has the user's inside it
        return not hasattr(getattr(value, "source", None), "function")
    return False


@lru_cache(maxsize=1024)
def _has_fixed_instances(kind: type) -> bool:
    if issubclass(kind, (np.dtype, np.str_, Logger, *C_METHODS, GetSetDescriptorType, MemberDescriptorType)):
        return True
    return is_trusted(kind.__module__) and kind.__name__ in _VALUE_TYPES


def _is_library_function(function: Any) -> bool:
    """One that a library has made for the user, as a decorator does, may hold the user's things in its closure."""
    if not (is_trusted(function.__module__) and _is_library_namespace(function.__globals__)):
        return False
    if not function.__closure__ or "<locals>" not in function.__code__.co_qualname:
        return True
    if function.__code__.co_name == "module_call_wrapper":  # it is Module.__call__ under make_fx and torch.export
        return True
    return function in (
        holder_of_name(function),
        getattr(sys.modules.get(function.__module__), function.__name__, None),
    )


def is_users_code(value: Any) -> bool:
    """Whether the value is code from outside the libraries, even if it has been put into one of their modules."""
    if type(value) is FunctionType:
        is_deprecated = value.__globals__.get("__name__") == "typing_extensions"  # which has wrapped it
        return not (is_deprecated or _is_library_namespace(value.__globals__))
    return type(value) in (partial, MethodType) and is_users_code(
        value.func if type(value) is partial else value.__func__
    )


def is_library_code(module: ModuleType, name: str, value: Any) -> bool:
    """Whether an attribute of a library's module is one of its own callables, and not one that the user put there."""
    kind = type(value)
    if not callable(value) or kind is MethodType or not is_library_class(kind) or is_users_code(value):
        return False
    is_named = hasattr(value, "__name__") or name in getattr(module, "__all__", ())
    return is_named and is_trusted(getattr(value, "__module__", kind.__module__))


def holder_of_name(function: Any) -> Any:
    """What the name of a function stands for in its module now, or None."""
    found = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


def _is_plain_member(member: Enum) -> bool:
    """Whether the member of an enum is just a name for a constant, with no code or attributes of the user's."""
    bases = [base for base in type(member).__mro__ if base.__module__ not in ("builtins", "enum")]
    own = {name for holder in (member, *bases) for name in vars(holder)} - type(member).__members__.keys()
    has_code = any(
        getattr(each, "__module__", "") != "enum"
        for base in bases
        for each in vars(base).values()
        if isinstance(each, FunctionType)
    )
    is_constant = type(member._value_) in (int, float, str, bool, type(None))
    return is_constant and not has_code and all(name.startswith("_") and name.endswith("_") for name in own)


def is_torch_module(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_autograd_function(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.autograd"), "Function", ()))


def is_autocast(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "autocast", ())) and is_library_object(kind)
