"""NumPy's and CuPy's functions, methods and properties, by name."""

from __future__ import annotations

import math
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecValueError
from fusec.frontend.casting import as_dtype, limits
from fusec.frontend.rules import NUMPY_RULES, Category
from fusec.frontend.tracing.context import classes
from fusec.frontend.tracing.operations import (
    contractions,
    copies,
    creation,
    elementwise,
    indexing,
    parts,
    reductions,
    reinterpreting,
    scans,
    views,
)
from fusec.frontend.tracing.operations.creation import array_of, astype
from fusec.frontend.tracing.operations.elementwise import number_or_array, on_arrays, type_of
from fusec.frontend.tracing.operations.formulas import FORMULAS
from fusec.frontend.tracing.values import Operation, TracedArray, has_array, is_number, pinned
from fusec.ir.dtypes import DType, promote


def ufunc_call(
    name: str, *values: Any, dtype: Any = None, casting: str = "same_kind", ufunc: np.ufunc | None = None
) -> TracedArray:
    """A `dtype` is that of the result, so it says nothing of a comparison's operands."""
    if dtype is None or (name in _PREDICATES and as_dtype(dtype) is DType.BOOL):
        return on_arrays(name, *values, ufunc=ufunc)

    def converted(value: Any) -> TracedArray:
        is_integer = type_of(value) == (DType.INT64, Category.NUMBER)  # it may become an unsigned one too
        is_modulus = name == "absolute" and type_of(value).dtype.kind == "c"
        target = promote(as_dtype(dtype), DType.COMPLEX64) if is_modulus else dtype
        return astype(value, target, casting="unsafe" if is_integer else casting, copy=False)

    return on_arrays(name, *(converted(number_or_array(each)) for each in values), ufunc=ufunc)


def _in_dtype(function: Operation) -> Operation:
    """Gives a product the keywords of a ufunc."""

    def call(x1: Any, x2: Any, dtype: Any = None, casting: str = "same_kind", **kwargs: Any) -> TracedArray:
        operands = [each if dtype is None else astype(each, dtype, casting=casting, copy=False) for each in (x1, x2)]
        return function(*operands, **kwargs)

    return call


def _vecdot(x1: Any, x2: Any, axis: int = -1, keepdims: bool = False) -> TracedArray:
    product = contractions.vecdot(x1, x2, axis)
    return views.expand_dims(product, axis) if keepdims else product


def _filled(value: int) -> Operation:
    return lambda shape, dtype=None, order="C", device=None, like=None: creation.full(shape, value, dtype or float)


def _filled_like(value: int) -> Operation:
    return lambda a, *args, **kwargs: creation.full_like(a, value, *args, **kwargs)


def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> TracedArray:
    """`copy` may be one of NumPy's named modes, which have no truth value."""
    a = creation.asarray(object, dtype, order, copy=copy.name == "ALWAYS" if isinstance(copy, Enum) else copy)
    return views.expand_dims(a, range(ndmin - a.ndim)) if ndmin > a.ndim else a


def _dense(order: str, a: Any, dtype: Any = None) -> TracedArray:
    return _array(a, dtype, copy=None, order=order, ndmin=1)


def _reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None) -> TracedArray:
    result = views.reshape(array_of(a), newshape if shape is None else shape, order)
    return TracedArray.of(result.operand) if copy else result


def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None, casting: str = "same_kind") -> TracedArray:
    parts = [each if dtype is None else astype(each, dtype, casting=casting, copy=False) for each in arrays]
    if axis is None:
        parts = parts if dtype is not None or not any(map(is_number, parts)) else elementwise.promoted(*parts)
        return indexing.concatenate([views.reshape(array_of(each), -1) for each in parts])
    return indexing.concatenate(parts, axis)


def _stack(arrays: Any, axis: int = 0, **kwargs: Any) -> TracedArray:
    return _concatenate([views.expand_dims(array_of(each), axis) for each in arrays], axis, **kwargs)


def _running(reducer: str, a: Any, axis: int | None = None, dtype: Any = None) -> TracedArray:
    a = array_of(a)
    dtype = NUMPY_RULES.total(a.ir_dtype) if dtype is None else dtype
    return scans.scan(reducer, views.reshape(a, -1) if axis is None or not a.ndim else a, axis or 0, dtype)


def rounded(a: TracedArray, decimals: int = 0) -> TracedArray:
    dtype, decimals = a.ir_dtype, pinned(decimals)
    if dtype.kind in "iu" and decimals >= 0:
        return TracedArray.of(a.operand)
    if not decimals:
        return on_arrays("rint", a)
    if dtype.kind == "c":
        return elementwise.join_parts(*(rounded(elementwise.part(name, a), decimals) for name in ("real", "imag")))
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    return astype(on_arrays(back, on_arrays("rint", on_arrays(there, a, scale)), scale), dtype, copy=False)


def _clip(a: Any, min: Any = None, max: Any = None, *, dtype: Any = None, casting: str = "same_kind") -> TracedArray:
    """A Python integer beyond the range of the array's dtype is no bound."""
    a = array_of(a)
    if a.ir_dtype.kind in "iu" and a.ir_dtype is not DType.INT64:
        least, most = limits(a.ir_dtype)
        min = None if isinstance(min, int) and min <= least else min
        max = None if isinstance(max, int) and max >= most else max
    clipped = elementwise.clip(a, min, max)
    return clipped if dtype is None else astype(clipped, dtype, casting=casting)


def _i0(x: Any) -> TracedArray:
    """It is no ufunc, and takes all integers in double precision."""
    return on_arrays("i0", astype(x, NUMPY_RULES.inexact(array_of(x).ir_dtype), copy=False))


def _angle(z: TracedArray, deg: bool = False) -> TracedArray:
    imag = elementwise.part("imag", z) if z.ir_dtype.kind == "c" else 0
    radians = on_arrays("arctan2", imag, elementwise.part("real", z))
    return on_arrays("multiply", radians, 180 / math.pi) if deg else radians


def trace(a: TracedArray, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> TracedArray:
    return reductions.accumulate("add", views.diagonal(a, offset, axis1, axis2), -1, dtype)


def triangle(is_lower: bool, m: TracedArray, k: int = 0) -> TracedArray:
    zero = creation.full((), 0, m.ir_dtype)
    shape = m.shape[-2:] if m.ndim > 1 else m.shape * 2  # a vector stands for all the rows of a square
    below = creation.band(shape, k, "less_equal" if is_lower else "less")
    return elementwise.where(below, m, zero) if is_lower else elementwise.where(below, zero, m)


def diag(v: TracedArray, k: int = 0) -> TracedArray:
    if v.ndim != 1:
        return views.read_only(views.diagonal)(v, k)
    matrix = creation.full([len(v) + abs(k)] * 2, 0, v.ir_dtype)
    indexing.write(views.diagonal(matrix, k), v)
    return matrix


def _device(a: TracedArray) -> str | None:
    """The array's device. A GPU's is not known, and None stands for it wherever a device is taken."""
    return "cpu" if all(issubclass(kind, np.ndarray | np.generic) for kind in classes.possible_classes(a)) else None


def _result_type(*values: Any) -> np.dtype:
    return np.result_type(*(each.ir_dtype.numpy if has_array(each) else pinned(each) for each in values))


def _to_device(a: TracedArray, device: Any, stream: Any = None) -> TracedArray:
    if device != _device(a):
        raise FusecValueError("a fused function cannot move an array to another device: move it outside")
    return a


_PREDICATES = {name for name in FORMULAS if name.startswith(("less", "greater", "equal", "not_", "is", "logical_"))}

CREATORS: dict[str, Operation] = {
    **{"zeros": _filled(0), "empty": _filled(0), "ones": _filled(1)},
    "full": creation.full,
    "eye": creation.eye,
    "identity": lambda n, dtype=None: creation.eye(n, dtype=dtype),
}
"""The functions that take no array but must give a traced one, since it may be changed in place later."""

CONVERTERS: dict[str, Operation] = {
    "array": _array,
    "asarray": creation.asarray,
    "asanyarray": creation.asarray,
    "ascontiguousarray": partial(_dense, "C"),
    "asfortranarray": partial(_dense, "F"),
}
"""The functions that take an array, but that NumPy does not hand over to it."""

_ALIASES = {
    **{"abs": "absolute", "conj": "conjugate", "true_divide": "divide", "mod": "remainder", "pow": "power"},
    **{"amax": "max", "amin": "min", "around": "round", "concat": "concatenate", "permute_dims": "transpose"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{f"bitwise_{name}": name for name in ("invert", "left_shift", "right_shift")},
    "bitwise_not": "invert",
}

FUNCTIONS: dict[str, Operation] = {
    **{name: partial(ufunc_call, name) for name in FORMULAS},
    **{"sum": partial(reductions.accumulate, "add"), "prod": partial(reductions.accumulate, "multiply")},
    **{"max": partial(reductions.extreme, "maximum"), "min": partial(reductions.extreme, "minimum")},
    **{"any": partial(reductions.quantify, "add"), "all": partial(reductions.quantify, "multiply")},
    **{"argmax": partial(scans.first_extreme, "maximum"), "argmin": partial(scans.first_extreme, "minimum")},
    **{"cumsum": partial(_running, "add"), "cumprod": partial(_running, "multiply")},
    **{"broadcast_to": views.read_only(views.broadcast_to), "diagonal": views.read_only(views.diagonal)},
    **{
        function.__name__: function
        for function in (
            *(contractions.einsum, contractions.tensordot, contractions.dot, contractions.inner),
            *(contractions.outer, contractions.vdot, contractions.kron),
            *(reductions.mean, reductions.var, reductions.std, copies.roll, copies.repeat, copies.tile),
            *(views.transpose, views.swapaxes, views.moveaxis, views.expand_dims, views.squeeze),
            *(views.flip, views.ravel, indexing.take),
            *(elementwise.where, creation.full_like, trace, diag),
        )
    },
    **CREATORS,
    **CONVERTERS,
    **{"zeros_like": _filled_like(0), "empty_like": _filled_like(0), "ones_like": _filled_like(1)},
    **{"real": partial(parts.view_of, "real"), "imag": partial(parts.view_of, "imag"), "angle": _angle},
    **{"round": rounded, "clip": _clip, "tril": partial(triangle, True), "triu": partial(triangle, False)},
    **{"reshape": _reshape, "concatenate": _concatenate, "stack": _stack},
    **{"matmul": _in_dtype(contractions.matmul), "vecdot": _in_dtype(_vecdot)},
    "matvec": _in_dtype(lambda x1, x2: contractions.matmul(x1, array_of(x2)[..., None])[..., 0]),
    "vecmat": _in_dtype(lambda x1, x2: contractions.matmul(contractions.conjugate(x1)[..., None, :], x2)[..., 0, :]),
    "astype": lambda x, dtype, copy=True, device=None: astype(x, dtype, copy=copy),
    "copy": lambda a, order="K", subok=False: TracedArray.of(a.operand),
    "i0": _i0,
    "matrix_transpose": lambda x: views.swapaxes(x, -1, -2),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: math.prod(a.shape[each] for each in views.axis_numbers(axis, a.ndim)),
    "iscomplexobj": lambda x: x.ir_dtype.kind == "c",
    "isrealobj": lambda x: x.ir_dtype.kind != "c",
    "result_type": _result_type,
}
"""The functions that most programs use, by their names below `numpy`. The others are in `routines`."""
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}

METHODS: dict[str, Operation] = {
    **{name: FUNCTIONS[name] for name in ("sum", "prod", "max", "min", "any", "all", "mean", "var", "std", "trace")},
    **{name: FUNCTIONS[name] for name in ("argmax", "argmin", "cumsum", "cumprod", "repeat")},
    **{name: FUNCTIONS[name] for name in ("copy", "clip", "round", "take", "dot")},
    **{name: FUNCTIONS[name] for name in ("swapaxes", "squeeze", "diagonal", "ravel")},
    "astype": astype,
    "view": reinterpreting.view_as,
    "conj": contractions.conjugate,
    "conjugate": contractions.conjugate,
    "transpose": lambda a, *axes: views.transpose(a, creation.spread(axes) if axes and axes[0] is not None else None),
    "reshape": lambda a, *shape, order="C", copy=None: _reshape(a, creation.spread(shape), order, copy=copy),
    "flatten": lambda a, order="C": _reshape(a, -1, order, copy=True),
    "fill": lambda a, value: indexing.write(a, value),
    "to_device": _to_device,
    "choose": lambda a, choices, mode="raise": np.choose(a, choices, mode=mode),
    "compress": lambda a, condition, axis=None: np.compress(condition, a, axis),
    "put": lambda a, indices, values, mode="raise": np.put(a, indices, values, mode),
    "searchsorted": lambda a, *args, **kwargs: np.searchsorted(a, *args, **kwargs),
}

PROPERTIES: dict[str, Operation] = {
    **{"T": views.transpose, "mT": FUNCTIONS["matrix_transpose"], "real": FUNCTIONS["real"], "imag": FUNCTIONS["imag"]},
    **{"size": FUNCTIONS["size"], "itemsize": lambda a: a.ir_dtype.itemsize, "device": _device, "flat": parts.Flat},
    "nbytes": lambda a: math.prod(a.shape) * a.ir_dtype.itemsize,
}
