"""The core of PyTorch's functions, methods and properties, by name. `aten` traces the others down to these.

`dim` and `keepdim` arrive as `axis` and `keepdims`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.modes import tensor_device, tensor_device_name
from fusec.frontend.rules import Category, OperandType, rules
from fusec.frontend.tracing.operations import (
    calling,
    contractions,
    creation,
    elementwise,
    indexing,
    reductions,
    reinterpreting,
    views,
)
from fusec.frontend.tracing.operations.creation import spread
from fusec.frontend.tracing.operations.elementwise import on_arrays
from fusec.frontend.tracing.operations.numpy import names as numpy_names
from fusec.frontend.tracing.operations.storing import store
from fusec.frontend.tracing.operations.torch import autocast, functions, releases
from fusec.frontend.tracing.operations.torch import checks as torch_checks
from fusec.frontend.tracing.operations.torch.functions import in_float32, reduction
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import Operation, TracedArray, pinned


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_method: bool = False) -> Any:
    function = (is_method and METHODS.get(name)) or FUNCTIONS[name]
    if kwargs.get("out") is None:
        args, kwargs = autocast.operands_for(name, (args, kwargs))
    torch_checks.check_operands(name, args, kwargs)
    return calling.call(name, function, args, kwargs, may_retry=recording().is_torch)


def _in_place(function: Operation) -> Operation:
    return lambda a, *args, **kwargs: store(a, function(a, *args, **kwargs))


def _activation(function: Operation) -> Operation:
    return lambda a, inplace=False: store(a, function(a)) if inplace else function(a)


def _overwritten(a: TracedArray, value: Any, non_blocking: bool = False) -> TracedArray:
    indexing.overwrite(a, value)
    return a


def _copy_of(function: Operation) -> Operation:
    """PyTorch copies in some functions of which NumPy's give views."""
    return lambda *args, **kwargs: TracedArray.of(function(*args, **kwargs).operand)


def _conjugate_view(a: TracedArray) -> TracedArray:
    conjugate = contractions.conjugate(a)
    return a if conjugate is a else TracedArray.of(conjugate.operand, a.buffer.storage)


def _matrix_transpose(a: TracedArray) -> TracedArray:
    return views.swapaxes(a, -1, -2) if a.shape else a


def _adjoint(a: TracedArray) -> TracedArray:
    return _conjugate_view(_matrix_transpose(a))


def _device(a: TracedArray) -> Any:
    return sys.modules["torch"].device(tensor_device_name())


def _to(
    a: TracedArray,
    *args: Any,
    dtype: Any = None,
    copy: bool = False,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: Any = None,
) -> TracedArray:
    """All the arrays of a call are on one device, so only the dtype can change."""
    flags = [each for each in args if isinstance(each, bool)]  # `non_blocking` and `copy`
    copy = copy or any(flags[1:])
    for each in (*args[: len(args) - len(flags)], device):
        if isinstance(each, TracedArray) or type(each).__name__ == "dtype":
            dtype = each.ir_dtype if isinstance(each, TracedArray) else each
        elif each is not None and str(each) not in (tensor_device() or "cpu", tensor_device_name()):
            raise FusecTypeError("a fused function cannot move an array to another device: move it outside")
    return creation.astype(a, a.ir_dtype if dtype is None else dtype, memory_format and "C", copy=copy)


def _type(a: TracedArray, dtype: Any, non_blocking: bool = False) -> TracedArray:
    """A class such as `torch.FloatTensor` names a device too."""
    if hasattr(dtype, "is_cuda"):
        return _to(a, dtype.dtype, device="cuda" if dtype.is_cuda else "cpu")
    return _to(a, dtype)


def _size(a: TracedArray, axis: int | None = None) -> Any:
    return sys.modules["torch"].Size(a.shape) if axis is None else a.shape[axis]


def _spreading(function: Operation) -> Operation:
    """Axes or a shape may come as one argument, as several, or by keyword."""
    return lambda a, *args, **kwargs: function(a, spread([*args, *kwargs.values()]))


def _unless_rank_zero(function: Operation) -> Operation:
    """A tensor of rank 0 takes the axes 0 and -1, and a view along those is the tensor itself."""
    return lambda a, *args, **kwargs: function(a, *args, **kwargs) if a.shape else a


def _view(a: TracedArray, *shape: Any, dtype: Any = None) -> TracedArray:
    if dtype is not None or type(shape[0]).__name__ == "dtype":
        return reinterpreting.view_as(a, dtype or shape[0])
    return views.reshape(a, creation.spread(shape))


def _flatten(a: TracedArray, start_dim: int = 0, end_dim: int = -1) -> TracedArray:
    start, end = (views.axis_number(each, a.ndim or 1) for each in (start_dim, end_dim))
    if start > end:
        raise FusecValueError(f"flatten cannot start at axis {start} and end at axis {end}")
    return views.reshape(a, (*a.shape[:start], math.prod(a.shape[start : end + 1]), *a.shape[end + 1 :]))


def _unflatten(a: TracedArray, axis: int, sizes: Any) -> TracedArray:
    axis, known = views.axis_number(axis, a.ndim), math.prod(size for size in sizes if size != -1)
    sizes = [a.shape[axis] // known if size == -1 else size for size in sizes]
    return views.reshape(a, (*a.shape[:axis], *sizes, *a.shape[axis + 1 :]))


def _expand(a: TracedArray, shape: Sequence[int]) -> TracedArray:
    return views.broadcast_to(a, [a.shape[axis] if n == -1 else n for axis, n in enumerate(shape, -len(shape))])


def _squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    return views.squeeze(a, [each for each in views.axis_numbers(axis, a.ndim) if a.shape[each] == 1])


def _split(a: TracedArray, size: Any, axis: int = 0) -> tuple[TracedArray, ...]:
    """Cuts an axis into pieces of one size or of several. An empty axis gives one empty piece."""
    if isinstance(size, list | tuple) and sum(size) != a.shape[axis]:
        raise FusecValueError(f"pieces of the sizes {pinned(size)} do not make up an axis of {a.shape[axis]}")
    ends = accumulate(size) if isinstance(size, list | tuple) else range(size, (a.shape[axis] or 1) + size, size)
    return tuple(indexing.cut(a, [0, *ends], axis))


def _chunk(a: TracedArray, chunks: int, axis: int = 0) -> tuple[TracedArray, ...]:
    return _split(a, -(-a.shape[axis] // chunks) or [0] * chunks, axis)


def _cat(tensors: Sequence[TracedArray], axis: int = 0) -> TracedArray:
    """Joins tensors along an axis. An empty vector may stand beside tensors of any shape."""
    parts = elementwise.promoted(*tensors)
    if kept := [each for each in parts if each.shape != (0,)]:
        return indexing.concatenate(kept, axis)
    return indexing.concatenate(parts)


def _full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> TracedArray:
    as_number = OperandType(elementwise.type_of(fill_value).dtype, Category.NUMBER)
    return creation.full(size, fill_value, dtype or rules().common([as_number]))


def _eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None) -> TracedArray:
    return creation.eye(n, m, dtype=dtype or sys.modules["torch"].get_default_dtype())


def _filled(value: int) -> Operation:
    def fill(*size: Any, dtype: Any = None, device: Any = None) -> TracedArray:
        return creation.full(spread(size), value, dtype or sys.modules["torch"].get_default_dtype())

    return fill


def _new(value: int) -> Operation:
    return lambda a, *size, dtype=None, device=None: creation.full_like(a, value, dtype, shape=spread(size))


def _full_like(a: TracedArray, fill_value: Any, *, dtype: Any = None, device: Any = None) -> TracedArray:
    return creation.full_like(a, fill_value, dtype)


def _new_tensor(a: TracedArray, data: Any, *, dtype: Any = None, device: Any = None) -> TracedArray:
    return TracedArray.of(creation.detach(creation.asarray(data, dtype or a.ir_dtype)).operand)


_FILLS = {"zeros": 0, "empty": 0, "ones": 1}

CREATORS: dict[str, Operation] = {
    **{name: _filled(value) for name, value in _FILLS.items()},
    "full": _full,
    "eye": _eye,
}
"""The functions that take no tensor but must give a traced one, since it may be changed in place later."""

_FORMULAS = {
    **{name: name for name in ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "square", "i0")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc", "erfinv", "reciprocal")},
    **{name: name for name in ("floor", "ceil", "trunc", "deg2rad", "rad2deg", "isnan", "isinf", "isfinite")},
    **{name: name for name in ("signbit", "copysign", "nextafter", "hypot", "logaddexp", "float_power")},
    **{name: name for name in ("maximum", "minimum", "floor_divide", "fmod")},
    **{f"logical_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"bitwise_not": "invert", "bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
    **{"mul": "multiply", "neg": "negative", "abs": "absolute"},
    **{"special_erfcx": "erfcx", "special_i1": "i1"},
}
"""The functions that are one elementwise formula, with the name of that."""

_ELEMENTWISE: dict[str, Operation] = {
    **{name: partial(on_arrays, formula) for name, formula in _FORMULAS.items()},
    **{"add": functions.with_alpha("add"), "sub": functions.with_alpha("subtract"), "div": functions.divide},
    **{"sign": functions.sign, "heaviside": functions.heaviside, "round": functions.rounded},
    **{"rsqrt": in_float32(functions.rsqrt), "angle": in_float32(releases.angle), "clamp": releases.clamp},
    **{name: partial(releases.extreme_of_numbers, name) for name in ("fmax", "fmin")},
    **{"masked_fill": functions.masked_fill, "conj_physical": contractions.conjugate},
    **{"pow": functions.power, "remainder": functions.remainder},
    **{"addcmul": functions.add_scaled("multiply"), "addcdiv": functions.add_scaled("divide")},
    **{"lerp": functions.lerp, "sigmoid": functions.sigmoid, "lgamma": functions.log_gamma},
    "clamp_min": lambda a, min: releases.clamp(a, min),
    "clamp_max": lambda a, max: releases.clamp(a, None, max),
    "relu": _activation(elementwise.relu),
    "tril": lambda a, diagonal=0: numpy_names.triangle(True, a, diagonal),
    "triu": lambda a, diagonal=0: numpy_names.triangle(False, a, diagonal),
}
"""The elementwise functions. Most have an in-place form, whose name ends in an underscore."""

_NEVER_IN_PLACE = {
    *("isnan", "isinf", "isfinite", "signbit", "angle", "logaddexp", "maximum", "minimum", "fmax", "fmin"),
    *("special_erfcx", "special_i1"),
}

_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"}
_CASTS |= {"int": "int32", "long": "int64", "short": "int16", "char": "int8", "byte": "uint8"}
_CASTS |= {"cfloat": "complex64", "cdouble": "complex128"}

FUNCTIONS: dict[str, Operation] = {
    **_ELEMENTWISE,
    **{f"{name}_": _in_place(function) for name, function in _ELEMENTWISE.items() if name not in _NEVER_IN_PLACE},
    **{"gelu": in_float32(functions.gelu), "silu": _activation(in_float32(functions.silu)), "positive": lambda a: a},
    **{"where": elementwise.where, "complex": functions.join_parts, "conj": _conjugate_view},
    **{"real": partial(elementwise.part, "real"), "imag": partial(elementwise.part, "imag")},
    # Products
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), contractions.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), functions.addmm),
    **{"einsum": functions.einsum, "tensordot": functions.tensordot, "inner": functions.inner},
    **{"dot": contractions.dot, "vdot": contractions.vdot, "outer": contractions.outer, "kron": contractions.kron},
    **{"linear": functions.linear, "linalg_vecdot": functions.vecdot, "linalg_multi_dot": contractions.multi_dot},
    # Reductions
    "sum": reduction(partial(reductions.accumulate, "add")),
    "prod": reduction(partial(reductions.accumulate, "multiply")),
    "amax": reduction(partial(reductions.extreme, "maximum")),
    "amin": reduction(partial(reductions.extreme, "minimum")),
    **{"max": partial(functions.extreme, "maximum"), "min": partial(functions.extreme, "minimum")},
    **{"any": functions.quantifier("add"), "all": functions.quantifier("multiply"), "trace": numpy_names.trace},
    **{"var": functions.statistic(reductions.var), "std": functions.statistic(functions.std)},
    "linalg_vector_norm": functions.vector_norm,
    **{"softmax": functions.normaliser(functions.softmax), "log_softmax": functions.normaliser(functions.log_softmax)},
    **{"mean": reduction(reductions.mean), "logsumexp": reduction(in_float32(reductions.log_sum_exp))},
    # Views
    "transpose": _unless_rank_zero(lambda a, dim0, dim1: views.swapaxes(a, dim0, dim1)),
    **{"movedim": _unless_rank_zero(views.moveaxis), "permute": _spreading(views.transpose), "t": views.transpose},
    **{"reshape": _spreading(views.reshape), "reshape_as": lambda a, other: views.reshape(a, other.shape)},
    **{"view": _view, "view_as_real": reinterpreting.view_as_real, "view_as_complex": reinterpreting.view_as_complex},
    **{"flatten": _flatten, "unflatten": _unflatten, "ravel": views.ravel, "adjoint": _adjoint},
    **{"squeeze": _unless_rank_zero(_squeeze), "unsqueeze": views.expand_dims, "expand": _spreading(_expand)},
    "expand_as": lambda a, other: views.broadcast_to(a, other.shape),
    "diagonal": lambda a, offset=0, dim1=0, dim2=1: views.diagonal(a, offset, dim1, dim2),
    **{"split": _split, "chunk": _chunk, "unbind": lambda a, axis=0: tuple(views.moveaxis(a, axis, 0))},
    **dict.fromkeys(("contiguous", "resolve_conj"), lambda a, memory_format=None: creation.asarray(a, order="C")),
    "narrow": indexing.narrow,
    "select": lambda a, axis, index: indexing.at_axis(a, axis, index),
    "detach": creation.detach,
    "__getitem__": indexing.get_item,
    # Copies
    **{name: partial(creation.astype, dtype=dtype, copy=False) for name, dtype in _CASTS.items()},
    **{
        "to": _to,
        "type": _type,
        "type_as": lambda a, other: _to(a, other),
    },
    **{device: partial(_to, device=device) for device in ("cpu", "cuda")},
    **{"clone": _copy_of(lambda a: a), "flip": _copy_of(_unless_rank_zero(_spreading(views.flip)))},
    "diag": _copy_of(lambda a, diagonal=0: numpy_names.diag(a, diagonal)),
    "cat": _cat,
    "stack": lambda tensors, axis=0: indexing.stack(elementwise.promoted(*tensors), axis),
    "index_select": indexing.index_select,
    **{"copy_": _overwritten, "fill_": _overwritten, "zero_": lambda a: _overwritten(a, 0)},
    # New tensors
    **CREATORS,
    **{f"new_{name}": _new(value) for name, value in _FILLS.items()},
    **{f"{name}_like": partial(_full_like, fill_value=value) for name, value in _FILLS.items()},
    **{"full_like": _full_like, "new_tensor": _new_tensor},
    # Facts
    "size": _size,
    "dim": lambda a: a.ndim,
    "numel": lambda a: math.prod(a.shape),
    "is_complex": lambda a: a.ir_dtype.kind == "c",
    "is_floating_point": lambda a: a.ir_dtype.kind == "f",
}

_ELEMENTWISE_ALIASES = {
    **{"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"absolute": "abs", "clip": "clamp"},
}

ALIASES = {
    **_ELEMENTWISE_ALIASES,
    **{f"{alias}_": f"{name}_" for alias, name in _ELEMENTWISE_ALIASES.items()},
    **{"view_as": "reshape_as", "broadcast_to": "expand", "moveaxis": "movedim"},
    **{"swapdims": "transpose", "swapaxes": "transpose"},
    # A tensor that the function made from plain numbers hands its operators over under these names.
    **{f"__{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"__lshift__": "bitwise_left_shift", "__rshift__": "bitwise_right_shift"},
    **{"__floordiv__": "floor_divide", "__pow__": "pow", "__eq__": "eq"},
}

METHODS: dict[str, Operation] = {"where": lambda a, condition, other: elementwise.where(condition, a, other)}
"""The methods that differ from the functions of the same name."""

OPERATORS = {formula: name for name, formula in _FORMULAS.items()} | {"power": "pow"}
"""The function behind each of Python's operators, by NumPy's name for it, where the two names differ."""

_OTHER_KINDS = ("nested", "sparse", "sparse_csr", "quantized", "mkldnn", "meta", "mps", "xpu", "xla")
"""A fused function takes no such tensors."""

PROPERTIES: dict[str, Operation] = {
    **{name: numpy_names.PROPERTIES[name] for name in ("T", "real", "imag", "itemsize")},
    **{"H": lambda a: _conjugate_view(views.transpose(a)), "mT": _matrix_transpose, "mH": _adjoint},
    **{"device": _device, "is_cuda": lambda a: tensor_device() == "cuda", "is_cpu": lambda a: tensor_device() == "cpu"},
    **{f"is_{kind}": lambda a: False for kind in _OTHER_KINDS},
    "layout": lambda a: sys.modules["torch"].strided,
    "nbytes": lambda a: math.prod(a.shape) * a.ir_dtype.itemsize,
    "data": creation.detach,
}
