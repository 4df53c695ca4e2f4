"""What a traced function gets for those of a library's callables that would not hand a traced array over."""

from __future__ import annotations

import re
from functools import cache, partial, wraps
from importlib import import_module
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.operations import constants
from fusec.frontend.tracing.operations.creation import array_of
from fusec.frontend.tracing.operations.numpy import dispatch as numpy_dispatch
from fusec.frontend.tracing.values import Operation, TracedArray, arrays_in, pinned

_NOT_DISPATCHED = {
    *(("numpy", name) for name in ("require", "broadcast", "from_dlpack")),
    *(("scipy", f"special.{name}") for name in ("softmax", "log_softmax", "logsumexp", "softplus")),
    ("scipy", "trapezoid"),
}
_IMPURE_FOR_NETWORKS = re.compile(r"^(rand|make_(rand|arrays)|load_|save_|register_|set_|get_(backend|default_))")
_DISPATCHER = type(np.sum)
_OTHER_KINDS = np.broadcast, np.from_dlpack, np.r_, np.c_


def substitute_for(value: Any) -> Any:
    """Gives None for a value that needs no substitute, and else the same one each time."""
    may_need_one = isinstance(value, np.ufunc | _DISPATCHER | FunctionType)
    return _substitute(value) if may_need_one or any(value is each for each in _OTHER_KINDS) else None


@cache
def _substitute(value: Any) -> Any:
    if isinstance(value, np.ufunc):
        return _Ufunc(value)
    if value is np.r_ or value is np.c_:
        return _Concatenator(value)
    library, *below = (value.__module__ or "").split(".")
    name = f"special.{value.__name__}" if below[:1] == ["special"] else value.__name__
    if isinstance(value, _DISPATCHER):
        return in_place_of(value, partial(_call_function, value))
    if library == "numpy" and below[:1] == ["polynomial"]:
        return in_place_of(value, partial(_call_by_name, library, ".".join([*below, name]), value))
    if (library, name) in _NOT_DISPATCHED:
        return in_place_of(value, partial(_call_by_name, library, name, value))
    if (library, value.__qualname__) == ("opt_einsum", "ContractExpression.__call__"):
        return in_place_of(value, partial(_call_expression, value))
    if library in ("autoray", "cotengra"):
        return _from_network_library(library, value)
    if library in ("einops", "opt_einsum"):
        return in_place_of(value, partial(_call_with_backend, library, value))
    return None


def in_place_of(original: Any, replacement: Operation) -> Operation:
    """The replacement under the original's name. It keeps the original, for when the function hands it back."""

    @wraps(original, assigned=("__name__", "__doc__"), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    call.original = original  # type: ignore[attr-defined]
    return call


def _hidden_array(args: Any, kwargs: Any) -> TracedArray | None:
    """A traced array that is in a list, where NumPy may not look for one."""
    return next(iter(arrays_in([each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)])), None)


def _call_function(function: Operation, /, *args: Any, **kwargs: Any) -> Any:
    if (hidden := _hidden_array(args, kwargs)) is None:
        return function(*args, **kwargs)
    return hidden.__array_function__(function, (TracedArray,), args, kwargs)


def _call_by_name(library: str, name: str, function: Operation, /, *args: Any, **kwargs: Any) -> Any:
    if not arrays_in([*args, *kwargs.values()]):
        return constants.call_pinned(function, args, kwargs)
    trace = partial(numpy_dispatch.call_by_name, library, name, args, kwargs)
    return constants.traced_or_eager(trace, function, args, kwargs)


def _call_with_backend(library: str, function: Operation, /, *args: Any, **kwargs: Any) -> Any:
    """These libraries keep their plans in caches, which must get plain numbers."""
    if library == "einops":
        import_module("fusec.frontend.tracing.operations.einops_backend")
    return constants.call_pinned(function, args, kwargs)


def _from_network_library(library: str, function: Any) -> Operation | None:
    if _IMPURE_FOR_NETWORKS.search(function.__name__):
        return in_place_of(function, partial(_refuse_impure, f"{library}.{function.__name__}"))
    replacement = import_module(f"fusec.frontend.tracing.operations.{library}_calls").replacement_for(function)
    return replacement and in_place_of(function, replacement)


def _refuse_impure(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise FusecTypeError(
        f"{name} draws random numbers, or uses a file or a setting: call it outside the fused function"
    )


def _call_expression(call: Operation, /, *args: Any, **kwargs: Any) -> Any:
    """An expression would store what it computes from its constants, so it gets them as operands instead."""
    expression, *arrays = args
    if not (fixed := expression._constants_dict) or kwargs.get("evaluate_constants"):
        return call(*args, **kwargs)
    for position in sorted(fixed):
        arrays.insert(position, fixed[position])
    return call(expression, *arrays, **kwargs, evaluate_constants=True)


class _Proxy:
    """A substitute for an object that is more than a function."""

    def __init__(self, original: Any) -> None:
        self.original = original


class _Ufunc(_Proxy):
    """A ufunc that also takes a list of traced arrays, as in `np.maximum.reduce([a, b, c])`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ufunc

    def __getattr__(self, name: str) -> Any:
        is_method = name in ("reduce", "accumulate", "outer")
        return partial(self._call, name) if is_method else getattr(self.original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", *args, **kwargs)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        count = 1 if method in ("reduce", "accumulate") else self.original.nin
        operands = [each if _hidden_array([each], {}) is None else array_of(each) for each in args[:count]]
        return getattr(self.original, method)(*operands, *args[count:], **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)


class _Concatenator(_Proxy):
    """Stands for `np.r_` or `np.c_`."""

    def __getitem__(self, key: Any) -> Any:
        items = tuple(map(_with_plain_numbers, key if isinstance(key, tuple) else [key]))
        if not arrays_in(items):
            return constants.made(self.original[items])
        return numpy_dispatch.call_by_name("numpy", "r_" if self.original is np.r_ else "c_", [items], {})


def _with_plain_numbers(item: Any) -> Any:
    return slice(*pinned([item.start, item.stop, item.step])) if isinstance(item, slice) else pinned(item)
