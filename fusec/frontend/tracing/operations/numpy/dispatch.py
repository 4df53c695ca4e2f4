"""Finds what one of NumPy's, CuPy's or SciPy's functions means on traced values, and calls that."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError
from fusec.frontend.modes import tensors_on
from fusec.frontend.tracing.operations.calling import call, untraceable
from fusec.frontend.tracing.operations.creation import array_of, astype
from fusec.frontend.tracing.operations.formulas import FORMULAS
from fusec.frontend.tracing.operations.numpy import names as numpy_names
from fusec.frontend.tracing.operations.storing import store
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Operation, TracedArray, has_array

_POSITIONS_OF_OUT = {
    **dict.fromkeys(("max", "min", "amax", "amin", "any", "all", "argmax", "argmin", "ptp", "round", "around"), 2),
    **dict.fromkeys(("dot", "outer", "concatenate", "concat", "stack", "choose"), 2),
    **dict.fromkeys(("nanmax", "nanmin", "nanargmax", "nanargmin"), 2),
    **dict.fromkeys(("sum", "prod", "mean", "var", "std", "cumsum", "cumprod", "clip", "take", "compress"), 3),
    **dict.fromkeys(("nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nancumsum", "nancumprod"), 3),
    "trace": 5,
}
_TAKE_LISTS = {"concatenate", "concat", "stack", *numpy_names.CONVERTERS}
_NO_VALUE = np._NoValue  # type: ignore[attr-defined]


def _routines() -> Any:
    """Most traces need none of them, so they are imported late."""
    return import_module("fusec.frontend.tracing.operations.numpy.routines")


@contextmanager
def _as_numpy() -> Iterator[None]:
    """NumPy's own functions follow its rules whatever they are given, since they convert tensors to its arrays."""
    record = recording()
    was_torch, record.is_torch = record.is_torch, False
    try:
        with tensors_on(None):
            yield
    finally:
        record.is_torch = was_torch


def call_by_name(library: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The name is the path below the library, such as `linalg.norm`. For CuPy it may be just the last part."""
    if name in FORMULAS:
        return _call_elementwise(name, numpy_names.FUNCTIONS[name], args, kwargs)
    function = numpy_names.FUNCTIONS.get(name) or _routines().named(name)
    if function is None:
        raise refusal(f"{library}.{name}", name)
    with _as_numpy():
        if name in numpy_names.FUNCTIONS and name not in _TAKE_LISTS and args and has_array(args[0]):
            args = [array_of(args[0]), *args[1:]]
        return _call(name, function, args, kwargs)


def name_in_cupy(module: str, name: str) -> str:
    """The name to call one of CuPy's functions by. Some of its packages have NumPy's names with other meanings."""
    if re.match(r"cupy\.(polynomial|testing)|cupyx(?!\.scipy\.special|\._scatter)", module):
        return f"{module.partition('.')[2]}.{name}"
    return re.sub(r"^cupyx?_(scipy_)?(special_)?", "", name).replace("linalg_", "linalg.")


def call_method(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _call(name, numpy_names.METHODS[name], args, kwargs)


def _call(name: str, function: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Our functions have NumPy's parameters but for `out`, and for the second names that it has for some."""
    keywords = {keyword: value for keyword, value in kwargs.items() if value is not _NO_VALUE and keyword != "like"}
    if "correction" in keywords:
        keywords["ddof"] = keywords.pop("correction")
    if (position := _POSITIONS_OF_OUT.get(name, len(args))) < len(args):
        args, keywords["out"] = [*args[:position], *args[position + 1 :]], args[position]
    return call(name, function, args, keywords)


def call_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = ufunc.__name__
    if name == "clip" and method == "__call__" and ufunc.nin == 3:  # a real array's method has called it
        return call_by_name("numpy", name, args, kwargs)
    if all(getattr(sys.modules.get(module), name, None) is not ufunc for module in ("numpy", "scipy.special")):
        raise untraceable(name)
    if method in ("reduce", "accumulate", "reduceat") and ufunc.nin == 2:
        with _as_numpy():
            return _routines().fold(ufunc, method, args, kwargs)
    if method == "at":
        with _as_numpy():
            return _routines().at(ufunc, *args)
    if method not in ("__call__", "outer"):
        raise refusal(f"{name}.{method}", method)
    if method == "outer":
        left, right = map(array_of, args)
        args = left[(..., *[None] * right.ndim)], right
    if name in FORMULAS:
        return _call_elementwise(name, partial(numpy_names.ufunc_call, name, ufunc=ufunc), args, kwargs)
    if ufunc.signature and name in numpy_names.FUNCTIONS:
        return call_by_name("numpy", name, args, _without_layout(kwargs))
    if name not in _routines().UFUNCS:
        raise refusal(name, name)
    return _call_elementwise(name, partial(_routines().call_ufunc, ufunc), args, kwargs)


def _call_elementwise(name: str, function: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Without `out`, the elements outside `where` may hold anything, so they are computed too."""
    keywords = _without_layout(kwargs)
    outs, mask = keywords.pop("out", None), keywords.pop("where", True)

    def stored(result: TracedArray, out: Any) -> TracedArray:
        if out is None or out is ...:
            return result
        is_forced = keywords.get("casting") == "unsafe" and isinstance(out, TracedArray)
        return store(out, astype(result, out.ir_dtype) if is_forced else result, mask, may_broadcast=True)

    if name.startswith("arc") and len(args) == 1 and array_of(args[0]).ir_dtype.kind == "c":
        function = _routines().OF_COMPLEX[name]
    with _as_numpy():
        results = call(name, function, args, keywords)
        if isinstance(results, tuple):
            return tuple(map(stored, results, outs or [None] * len(results)))
        return stored(results, outs[0] if isinstance(outs, tuple) else outs)


def _without_layout(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {keyword: value for keyword, value in kwargs.items() if keyword not in ("order", "subok")}


def refusal(spelling: str, name: str) -> FusecTypeError:
    """The error for a function or an attribute that is not traced, with the reason if one is known."""
    reason = _routines().reason_against(name)
    return untraceable(spelling) if reason is None else FusecTypeError(f"{spelling} cannot be traced: {reason}")
