"""autoray inside a fused function. It finds a library's function, and the trace then treats that as any other."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import autoray
from autoray.autoray import LEAF, _choose_backend
from autoray.lazy import Function

from fusec.errors import FusecTypeError
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Operation, pinned

_FUSECS_OWN = ("einsum", "tensordot", "transpose")


def replacement_for(function: Any) -> Operation | None:
    """Gives None for a function that can run as it is."""
    match function.__qualname__:
        case "do":
            return _do
        case "DoFunc.__call__":
            return lambda self, /, *args, **kwargs: _do(self.fn, *args, **kwargs)
        case "get_lib_fn":
            return _function_of
        case "get_namespace":
            return _Namespace
        case "Function.__call__":
            return _call_lazy_function
    return None


def _do(name: str, /, *args: Any, like: Any = None, **kwargs: Any) -> Any:
    backend = _choose_backend(name, args, kwargs, like)  # which adds the dtype and the device of `like` to the keywords
    return _function_of(backend, name)(*args, **kwargs)


def _function_of(backend: str, fn: str) -> Any:
    """It is a read, since a user may register another function under the name."""
    if fn.startswith("random."):
        raise FusecTypeError("random numbers cannot be traced: draw them outside the fused function, and pass them")
    if backend == "fusec" and fn not in _FUSECS_OWN:
        backend = "torch" if recording().is_torch else "numpy"
    return environment().scene.read(autoray.get_lib_fn, backend, fn, name=f"{backend}.{fn}")


class _Namespace:
    """Stands for a namespace of autoray's, or for any function or submodule in it."""

    def __init__(self, like: Any = None, device: Any = None, dtype: Any = None, submodule: str | None = None) -> None:
        self._like, self._device, self._dtype, self._name = like, device, dtype, submodule

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Namespace(self._like, self._device, self._dtype, f"{self._name}.{name}" if self._name else name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real = attrgetter(self._name or "")(autoray.get_namespace(self._like, self._device, self._dtype))
        defaults = {name: value for name in ("device", "dtype") if (value := getattr(real, f"_{name}", None))}
        return _do(self._name or "", *args, like=self._like, **defaults | kwargs)


def _call_lazy_function(function: Any, /, *args: Any) -> Any:
    """A call changes the function's own variables, so it runs on a copy. cotengra's constants are among them."""
    copy = Function.__new__(Function)
    results = autoray.tree_map(lambda _: LEAF, function._out_tree)
    variables = {name: pinned(value) for name, value in function._locals.items()}
    copy.__setstate__((tuple(function._in_names), tuple(function._out_names), results, function._source, variables))
    return copy(*args)
