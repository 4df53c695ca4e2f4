"""What NumPy's, CuPy's and PyTorch's names mean on traced values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import can_cast
from fusec.frontend.tracing import contractions, creation, elementwise, indexing, torch_spellings, views
from fusec.frontend.tracing.creation import array_of
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray, has_array, is_number, pinned

Function = Callable[..., Any]


def _ufunc(
    name: str, *values: Any, dtype: Any = None, casting: str = "same_kind", ufunc: np.ufunc | None = None
) -> TracedArray:
    if dtype is not None:
        values = tuple(creation.astype(each, dtype, casting=casting, copy=False) for each in values)
    return elementwise.on_arrays(name, *values, ufunc=ufunc)


def _filled(value: int) -> Function:
    return lambda shape, dtype=None, order="C", device=None: creation.full(shape, value, dtype or float)


def _filled_like(value: int) -> Function:
    return lambda a, dtype=None, order="K", shape=None: creation.full_like(a, value, dtype, shape=shape)


def _asarray(a: Any, *args: Any, **kwargs: Any) -> TracedArray:
    is_nested = isinstance(a, list | tuple) and has_array(a)
    return creation.asarray(indexing.stack([*map(_asarray, a)]) if is_nested else a, *args, **kwargs)


def _rounded(a: Any, decimals: int = 0) -> Any:
    if decimals:
        return _rounded(a * 10.0**decimals) / 10.0**decimals
    return elementwise.on_arrays("rint" if a.operand.dtype.kind in "fc" else "positive", a)


def _trace(a: TracedArray, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> TracedArray:
    return contractions.accumulate("add", views.diagonal(a, offset, axis1, axis2), -1, dtype)


def _triangle(is_lower: bool, m: TracedArray, k: int = 0) -> TracedArray:
    zero = creation.full((), 0, m.operand.dtype)
    below = creation.band(m.shape[-2:], k, "less_equal" if is_lower else "less")
    return elementwise.where(below, m, zero) if is_lower else elementwise.where(below, zero, m)


def _diag(v: TracedArray, k: int = 0) -> TracedArray:
    if v.ndim != 1:
        return views.diagonal(v, k)
    matrix = creation.full([len(v) + abs(k)] * 2, 0, v.operand.dtype)
    indexing.write(views.diagonal(matrix, k), v)
    return matrix


def _split(ary: TracedArray, indices_or_sections: Any, axis: int = 0) -> list[TracedArray]:
    extent = ary.shape[views.axis_number(axis, ary.ndim)]
    if not is_number(indices_or_sections):
        return indexing.cut(ary, [0, *indices_or_sections, extent], axis)
    if extent % (sections := pinned(indices_or_sections)):
        raise FusecValueError(f"an axis of {extent} cannot be split into {sections} equal parts")
    return indexing.cut(ary, [extent // sections * number for number in range(sections + 1)], axis)


def _result_type(*values: Any) -> np.dtype:
    return np.result_type(*(each.operand.dtype.numpy if has_array(each) else pinned(each) for each in values))


_REDUCTIONS: dict[str, Function] = {
    "add": partial(contractions.accumulate, "add"),
    "multiply": partial(contractions.accumulate, "multiply"),
    "maximum": partial(contractions.extreme, "maximum"),
    "minimum": partial(contractions.extreme, "minimum"),
    "logical_or": partial(contractions.quantify, "add"),
    "logical_and": partial(contractions.quantify, "multiply"),
}

CREATORS: dict[str, Function] = {
    **{"zeros": _filled(0), "empty": _filled(0), "ones": _filled(1), "full": creation.full, "eye": creation.eye},
    "identity": lambda n, dtype=float: creation.eye(n, dtype=dtype),
}
"""They take no array, but must give a traced one: it may be changed in place later."""

CONVERTERS: dict[str, Function] = {
    **dict.fromkeys(("asarray", "asanyarray"), _asarray),
    "array": partial(_asarray, copy=True),
    **dict.fromkeys(("ascontiguousarray", "asfortranarray"), partial(creation.asarray, order="C")),
}
"""They take an array, but NumPy does not ask it what to do."""

_ALIASES = {
    **{"abs": "absolute", "conj": "conjugate", "true_divide": "divide", "mod": "remainder", "pow": "power"},
    **{"amax": "max", "amin": "min", "around": "round", "concat": "concatenate", "permute_dims": "transpose"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
}

NUMPY: dict[str, Function] = {
    **{name: partial(_ufunc, name) for name in elementwise.FORMULAS},
    **dict(zip(("sum", "prod", "max", "min", "any", "all"), _REDUCTIONS.values())),
    **{
        function.__name__: function
        for function in (
            *(contractions.einsum, contractions.matmul, contractions.tensordot, contractions.dot, contractions.inner),
            *(contractions.outer, contractions.vdot, contractions.vecdot, contractions.mean, contractions.var),
            *(views.transpose, views.swapaxes, views.moveaxis, views.expand_dims, views.squeeze, views.broadcast_to),
            *(views.flip, views.diagonal, views.reshape, indexing.take, indexing.concatenate, indexing.stack),
            *(elementwise.where, elementwise.clip, creation.astype, creation.full_like, contractions.norm),
            *(contractions.kron, contractions.multi_dot),
        )
    },
    **CREATORS,
    **CONVERTERS,
    **{"zeros_like": _filled_like(0), "empty_like": _filled_like(0), "ones_like": _filled_like(1)},
    **{"real": partial(elementwise.part, "real"), "imag": partial(elementwise.part, "imag")},
    **{"round": _rounded, "trace": _trace, "tril": partial(_triangle, True), "triu": partial(_triangle, False)},
    "std": lambda *args, **kwargs: elementwise.on_arrays("sqrt", contractions.var(*args, **kwargs)),
    "angle": lambda z: elementwise.on_arrays("arctan2", z.imag, z.real),
    "diag": _diag,
    "split": _split,
    "matvec": lambda x1, x2: contractions.matmul(x1, array_of(x2)[..., None])[..., 0],
    "vecmat": lambda x1, x2: contractions.matmul(contractions.conjugate(x1)[..., None, :], x2)[..., 0, :],
    "copy": lambda a, order="K": TracedArray.of(a.operand),
    "ravel": lambda a, order="C": views.reshape(a, -1, order),
    "matrix_transpose": lambda x: views.swapaxes(x, -1, -2),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: math.prod(a.shape) if axis is None else a.shape[axis],
    "iscomplexobj": lambda x: x.operand.dtype.kind == "c",
    "isrealobj": lambda x: x.operand.dtype.kind != "c",
    "result_type": _result_type,
}
NUMPY |= {alias: NUMPY[name] for alias, name in _ALIASES.items()}

_METHODS: dict[str, Function] = {
    **{name: NUMPY[name] for name in ("sum", "prod", "max", "min", "any", "all", "mean", "var", "std", "trace", "dot")},
    **{name: NUMPY[name] for name in ("astype", "copy", "clip", "round", "take")},
    **{name: NUMPY[name] for name in ("swapaxes", "squeeze", "diagonal", "ravel")},
    "conj": contractions.conjugate,
    "conjugate": contractions.conjugate,
    "transpose": lambda a, *axes: views.transpose(a, creation.spread(axes) if axes and axes[0] is not None else None),
    "reshape": lambda a, *shape, order="C": views.reshape(a, creation.spread(shape), order),
    "flatten": lambda a, order="C": TracedArray.of(views.reshape(a, -1, order).operand),
    "fill": lambda a, value: indexing.write(a, value),
}

_PROPERTIES: dict[str, Function] = {
    **{"T": views.transpose, "mT": NUMPY["matrix_transpose"], "real": NUMPY["real"], "imag": NUMPY["imag"]},
    **{"size": NUMPY["size"], "itemsize": lambda a: a.operand.dtype.itemsize, "device": lambda a: None},
    "H": lambda a: contractions.conjugate(a.T),
    "mH": lambda a: contractions.conjugate(a.mT),
}

_LINALG = ("norm", "matmul", "multi_dot", "tensordot", "vecdot", "outer", "matrix_transpose")

_KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "a_min": "min", "a_max": "max"}


def _call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    keywords = {_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    out = keywords.pop("out", None)
    args = [*_popped(keywords, "input"), *args, *_popped(keywords, "other")]
    try:
        result = function(*args, **keywords)
    except TypeError as error:
        if mismatch := re.match(r"[\w.<>]+\(\) (?=got|takes|missing)", str(error)):  # names one of our own functions
            raise FusecTypeError(f"this form of the call cannot be traced: {str(error)[mismatch.end() :]}") from None
        raise
    return result if out is None else _store(out[0] if isinstance(out, tuple) else out, result)


def _popped(keywords: dict[str, Any], name: str) -> list[Any]:
    return [keywords.pop(name)] if name in keywords else []


def _store(out: Any, result: TracedArray) -> TracedArray:
    if not isinstance(out, TracedArray):
        raise FusecTypeError("only arrays from zeros(), empty() and the like can take a traced result in place")
    source, target = result.operand.dtype, out.buffer.value.dtype
    if not can_cast(source, target, "same_kind"):
        raise FusecTypeError(f"a {source} result cannot be stored in place in a {target} array")
    if result.ndim > out.ndim:
        raise FusecValueError(f"a result of shape {result.shape} cannot be stored in an array of shape {out.shape}")
    indexing.write(out, result)
    return out


def _untraceable(name: str) -> FusecTypeError:
    return FusecTypeError(f"{name} cannot be traced: call it outside the fused function")


def call_named(library: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`library.name(*args, **kwargs)`."""
    function = torch_spellings.find(name, NUMPY) if library == "torch" else NUMPY.get(name)
    if function is None:
        raise _untraceable(f"{library}.{name}")
    return _call(function, args, kwargs)


def call_function(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not has_array([*args, *kwargs.values()]):
        return function(*pinned(tuple(args)), **{name: pinned(value) for name, value in kwargs.items()})
    module = getattr(function, "__module__", None) or "torch"  # its tensors' methods have none
    if module.startswith("numpy.") and not (module == "numpy.linalg" and function.__name__ in _LINALG):
        raise _untraceable(f"{module}.{function.__name__}")
    return call_named(module.partition(".")[0], function.__name__, args, kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = ufunc.__name__
    if not has_array([*args, *kwargs.values()]):
        if method == "__call__" and not kwargs and all(map(is_number, args)):
            return elementwise.on_numbers(name, ufunc, args)
        return call_function(getattr(ufunc, method), args, kwargs)
    if method == "reduce" and name in _REDUCTIONS:
        return _call(_REDUCTIONS[name], args, {"axis": 0, **kwargs})
    if method == "outer":
        left, right = map(array_of, args)
        args, method = (left[(..., *[None] * right.ndim)], right), "__call__"
    if method != "__call__" or name not in NUMPY:
        raise _untraceable(name if method == "__call__" else f"{name}.{method}")
    function = partial(_ufunc, name, ufunc=ufunc) if name in elementwise.FORMULAS else NUMPY[name]
    if "where" in kwargs and "out" in kwargs:
        mask, (out,) = kwargs.pop("where"), kwargs.pop("out")
        return _store(out, elementwise.where(mask, _call(function, args, kwargs), out))
    return _call(function, args, kwargs)


def call_operator(python: Function, name: str, values: Sequence[Any]) -> Any:
    if all(map(is_number, values)):
        return elementwise.on_numbers(name, python, values)
    if any(isinstance(each, TracedArray) for each in values):
        return NUMPY[name](*values)
    return python(*pinned(tuple(values)))


def call_in_place(name: str, target: TracedArray, other: Any) -> TracedArray:
    result = NUMPY[name](target, other)
    is_numpy_scalar = not target.shape and not recording().is_torch  # which `+=` replaces, and does not change
    return result if is_numpy_scalar and not target.buffer.value.shape else _store(target, result)


def attribute(a: TracedArray, name: str) -> Any:
    """Each library's methods work on the other's arrays too, where the names do not clash."""
    is_torch = recording().is_torch
    if name in _PROPERTIES and not (is_torch and name == "size"):
        return _PROPERTIES[name](a)
    torch_method = torch_spellings.METHODS.get(name) or torch_spellings.find(name, NUMPY)
    if is_torch:
        method = torch_method or (_METHODS[name] if name in ("astype", "copy", "conjugate") else None)
    else:
        method = _METHODS.get(name) if hasattr(np.ndarray, name) else torch_method
    if method is None:
        raise _untraceable(f"the array attribute .{name}")
    return lambda *args, **kwargs: _call(method, (a, *args), kwargs)
