"""PyTorch's functions, where they differ from NumPy's. `dim` and `keepdim` arrive as `axis` and `keepdims`."""

from __future__ import annotations

import math
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.casting import as_dtype, is_scalar
from fusec.frontend.einsum.source import EinsumSource
from fusec.frontend.einsum.subscripts import Subscripts, match, split_call
from fusec.frontend.modes import tensor_device
from fusec.frontend.rules import rules
from fusec.frontend.source import DIFFERENTIATING
from fusec.frontend.tracing.operations import contractions, creation, elementwise, reductions, scans, views
from fusec.frontend.tracing.operations.creation import astype, detach
from fusec.frontend.tracing.operations.elementwise import on_arrays, promoted, where
from fusec.frontend.tracing.operations.numpy import names as numpy_names
from fusec.frontend.tracing.operations.torch import autocast
from fusec.frontend.tracing.values import Operation, TracedArray, is_number, pinned
from fusec.ir.dtypes import DType


def in_float32(function: Operation) -> Operation:
    """A function of several steps rounds a half only at its end. It takes integers as the default dtype."""

    def rounded_once(a: TracedArray, *args: Any, **kwargs: Any) -> TracedArray:
        dtype = rules().inexact(a.ir_dtype)
        result = function(astype(a, dtype.arithmetic, copy=False), *args, **kwargs)
        return astype(result, dtype, copy=False) if dtype.is_half else result

    return rounded_once


def with_alpha(name: str) -> Operation:
    """Makes `add` or `subtract` with the keyword `alpha`, which scales the second operand."""

    def combine(a: Any, other: Any, *, alpha: Any = None) -> TracedArray:
        if alpha is None:
            return on_arrays(name, a, other)
        a, other = promoted(a, other)
        dtype = a.ir_dtype
        scaled = on_arrays("multiply", astype(other, dtype.arithmetic), creation.full((), alpha, dtype.arithmetic))
        return astype(on_arrays(name, astype(a, dtype.arithmetic), scaled), dtype, copy=False)

    return combine


def divide(a: Any, other: Any, *, rounding_mode: str | None = None) -> TracedArray:
    if rounding_mode not in (None, "floor", "trunc"):
        raise FusecValueError(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    if rounding_mode != "trunc":
        return on_arrays("floor_divide" if rounding_mode else "divide", a, other)
    if (rest := on_arrays("fmod", a, other)).ir_dtype.kind == "f":
        return on_arrays("trunc", detach(on_arrays("divide", a, other)))
    return on_arrays("floor_divide", on_arrays("subtract", a, rest), other)


def add_scaled(name: str) -> Operation:
    """Makes `addcmul` or `addcdiv`, from the step that joins their last two operands."""

    def combine(a: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> TracedArray:
        operands = promoted(a, tensor1, tensor2)
        dtype = operands[0].ir_dtype
        base, left, right = (astype(each, dtype.arithmetic, copy=False) for each in operands)
        step = on_arrays(name, on_arrays("multiply", left, creation.full((), value, dtype.arithmetic)), right)
        return astype(on_arrays("add", base, step), dtype, copy=False)

    return combine


def lerp(a: Any, end: Any, weight: Any) -> TracedArray:
    """Starts from the nearer end, so that the weights 0 and 1 give the ends exactly."""
    dtype = promoted(a, end, weight)[0].ir_dtype
    wide: list[Any] = [astype(each, dtype.arithmetic, copy=False) for each in (a, end, weight)]
    start, stop, portion = wide
    span = stop - start
    return astype(where(abs(portion) < 0.5, start + portion * span, stop - span * (1 - portion)), dtype, copy=False)


def sigmoid(a: TracedArray) -> TracedArray:
    """PyTorch takes the slope from the rounded result, so it is 0 where that is 1. A loss may magnify any other."""
    result: Any = on_arrays("expit", a)
    return where(result == 1, detach(result), result) if DIFFERENTIATING.get() else result


def rsqrt(a: TracedArray) -> TracedArray:
    return on_arrays("reciprocal", on_arrays("sqrt", a))


def power(a: Any, exponent: Any) -> TracedArray:
    """PyTorch computes a power of -0.5 as `rsqrt`, which differs at -0.0 and -inf, but not its gradient."""
    is_rsqrt = is_scalar(exponent) and exponent == -0.5 and a.ir_dtype is not DType.FLOAT16
    if is_rsqrt and not DIFFERENTIATING.get():
        return in_float32(rsqrt)(a)
    result = on_arrays("power", a, exponent)
    if result.ir_dtype.kind == "c" and not is_number(exponent) and tensor_device() == "cpu":
        # A CPU takes the exponential of `exponent * log(a)`, even where both are 0.
        is_undefined = on_arrays("logical_and", on_arrays("equal", a, 0), on_arrays("equal", exponent, 0))
        return where(is_undefined, complex(math.nan, math.nan), result)
    return result


def log_gamma(a: Any) -> TracedArray:
    """It is infinite at minus infinity, where SciPy's is negative."""
    return on_arrays("gammaln", where(a == -math.inf, math.inf, a) if a.ir_dtype.kind == "f" else a)


def remainder(a: Any, other: Any) -> TracedArray:
    """A remainder of 0 has the dividend's sign, where NumPy's has the divisor's."""
    rest = on_arrays("remainder", a, other)
    if rest.ir_dtype.kind != "f" or DIFFERENTIATING.get():
        return rest
    return where(on_arrays("equal", rest, 0), on_arrays("fmod", a, other), rest)


def sign(a: TracedArray) -> TracedArray:
    """PyTorch's sign, which is 0 for NaN."""
    signs = on_arrays("sign", a)
    return where(on_arrays("isnan", a), 0, signs) if a.ir_dtype.kind == "f" else signs


def heaviside(a: Any, values: Any) -> TracedArray:
    """PyTorch's step function, in which NaN counts as negative."""
    return where(a == 0, values, astype(a > 0, a.ir_dtype))


def rounded(a: TracedArray, *, decimals: int = 0) -> TracedArray:
    if a.ir_dtype.kind in "biu":
        return TracedArray.of(a.operand)
    return in_float32(numpy_names.rounded)(a, decimals)


def join_parts(real: TracedArray, imag: TracedArray) -> TracedArray:
    if real.ir_dtype is DType.FLOAT16:
        raise FusecTypeError("two float16 parts make a complex32, which cannot be traced: use .float() first")
    return elementwise.join_parts(real, imag)


def masked_fill(a: TracedArray, mask: Any, value: Any) -> TracedArray:
    if creation.array_of(mask).ir_dtype is not DType.BOOL:
        raise FusecTypeError("masked_fill takes a mask of bools")
    return where(mask, creation.full((), value, a.ir_dtype), a)


def gelu(a: Any, approximate: str = "none") -> TracedArray:
    if approximate not in ("none", "tanh"):
        raise FusecValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        step = on_arrays("tanh", math.sqrt(2 / math.pi) * (a + 0.044715 * (a * a * a)))
    else:
        step = on_arrays("erf", a * math.sqrt(0.5))
    return 0.5 * a * on_arrays("add", step, 1)


def silu(a: Any) -> TracedArray:
    return a * on_arrays("expit", a)


def einsum(*args: Any) -> TracedArray:
    if len(args) == 2 and isinstance(args[0], str) and isinstance(args[1], list | tuple):
        args = (args[0], *args[1])
    spelled, values = split_call(args)
    subscripts = EinsumSource(spelled).subscripts
    # PyTorch sums the axes under a `...` that the output lacks.
    whole = subscripts if ... in subscripts.output else replace(subscripts, output=(..., *subscripts.output))
    arrays = [creation.array_of(each) for each in values]
    is_integer = all(each.ir_dtype.kind in "biu" for each in arrays)
    source = EinsumSource(whole, DType.INT64, "unsafe") if is_integer and _sums_alone(whole, arrays) else None
    kept = contractions.einsum_of(source or EinsumSource(whole), arrays)
    hidden = range(0 if whole is subscripts else kept.ndim - len(subscripts.output))
    if not hidden:
        return kept
    return reductions.accumulate("add", kept, hidden, kept.ir_dtype if len(arrays) > 1 else None)


def _sums_alone(subscripts: Subscripts, arrays: list[TracedArray]) -> bool:
    """Whether an index of just one operand is summed. PyTorch uses `sum` for that, which widens integers."""
    inputs, output, extents = match(subscripts, [each.shape for each in arrays])
    uses = Counter(label for labels in inputs for label in set(labels) if label not in output)
    return any(count == 1 and (extents[label] != 1 or len(arrays) == 1) for label, count in uses.items())


def tensordot(a: TracedArray, b: TracedArray, dims: Any = 2) -> TracedArray:
    """On a CPU, autocast covers `tensordot` unless its result is one number, for then it is no matrix product."""
    product = contractions.tensordot(a, b, dims)
    lower = rules().autocast
    if lower is None or tensor_device() != "cpu" or math.prod(product.shape) == 1:
        return product
    return contractions.tensordot(autocast.converted(a, lower), autocast.converted(b, lower), dims)


def inner(a: TracedArray, b: TracedArray) -> TracedArray:
    return tensordot(a, b, (-1, -1)) if a.shape and b.shape else on_arrays("multiply", a, b)


def vecdot(x: TracedArray, y: TracedArray, *, axis: int = -1) -> TracedArray:
    """The operands broadcast along the summed axis too, and it is counted in their common shape."""
    shape = np.broadcast_shapes(x.shape, y.shape, (1,))
    return contractions.vecdot(views.broadcast_to(x, shape), views.broadcast_to(y, shape), axis)


def linear(a: Any, weight: Any, bias: Any = None) -> TracedArray:
    product = contractions.matmul(a, views.transpose(weight))
    return product if bias is None else on_arrays("add", product, bias)


def addmm(a: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> TracedArray:
    return scaled_sum(a, contractions.matmul(left, right), beta, alpha)


def scaled_sum(a: Any, product: Any, beta: Any, alpha: Any) -> TracedArray:
    """With beta 0 the first operand is not read, so that its NaNs do not matter."""
    dtype = promoted(product, a)[0].ir_dtype
    if dtype.kind in "biu":
        alpha, beta = int(alpha), int(beta)
    return astype(product * alpha + a * beta if beta else product * alpha, dtype, copy=False)


def reduction(function: Operation, empty_means_all: bool = True) -> Operation:
    """Gives a reduction PyTorch's arguments, in which an empty list of axes mostly stands for all of them."""

    def reduce(a: TracedArray, axis: Any = None, keepdims: bool = False, **kwargs: Any) -> TracedArray:
        chosen = reductions.summed_axes(a, axis)
        is_all = empty_means_all and not chosen
        return function(a, None if is_all else chosen, keepdims=keepdims, **kwargs)

    return reduce


def quantifier(reducer: str) -> Operation:
    """Makes `any` or `all`, which give uint8 for uint8."""

    def quantify(a: TracedArray, axis: Any, keepdims: bool) -> TracedArray:
        truth = reductions.quantify(reducer, a, axis, keepdims=keepdims)
        return astype(truth, DType.UINT8) if a.ir_dtype is DType.UINT8 else truth

    return reduction(quantify, empty_means_all=False)


def statistic(function: Operation) -> Operation:
    """Gives `var` or `std` PyTorch's arguments."""

    def compute(
        a: TracedArray, axis: Any = None, unbiased: bool = True, keepdims: bool = False, *, correction: Any = None
    ) -> TracedArray:
        if isinstance(axis, bool):
            axis, unbiased = None, axis
        return reduction(function)(a, axis, keepdims, ddof=int(unbiased) if correction is None else correction)

    return compute


def std(a: TracedArray, axis: Any, **kwargs: Any) -> TracedArray:
    """On a CPU the squares of float32 values are summed in float64, where they neither overflow nor vanish."""
    if a.ir_dtype is not DType.FLOAT32 or tensor_device() != "cpu":
        return reductions.std(a, axis, **kwargs)
    return astype(reductions.std(astype(a, DType.FLOAT64), axis, **kwargs), DType.FLOAT32)


def vector_norm(x: Any, ord: Any = 2, axis: Any = None, keepdims: bool = False, *, dtype: Any = None) -> TracedArray:
    converted = x if dtype is None else astype(x, dtype, copy=False)
    return reduction(partial(_norm, pinned(ord)))(converted, axis, keepdims)


def _norm(order: float, x: TracedArray, axis: Any, keepdims: bool) -> TracedArray:
    """The slope is 0 at an element of 0, and where the whole norm is 0."""
    if order == 2:
        return reductions.norm(x, None, axis, keepdims)
    sizes: Any = on_arrays("absolute", astype(x, x.ir_dtype.arithmetic, copy=False))
    if abs(order) == math.inf:
        result = reductions.extreme("maximum" if order > 0 else "minimum", sizes, axis, keepdims=keepdims)
    elif order in (0, 1):
        result = reductions.accumulate("add", sizes if order else sizes != 0, axis, keepdims=keepdims)
    else:
        total = reductions.accumulate("add", _power_flat_at_ends(sizes, order), axis, keepdims=keepdims)
        result = _power_flat_at_ends(total, 1 / order)
    return astype(result, x.ir_dtype.real, copy=False)


def _power_flat_at_ends(size: Any, exponent: float) -> TracedArray:
    if not DIFFERENTIATING.get():
        return on_arrays("power", size, exponent)
    is_end = (size == 0) | (size == math.inf)
    return where(
        is_end, on_arrays("power", detach(size), exponent), on_arrays("power", where(is_end, 1, size), exponent)
    )


def extreme(reducer: str, a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Traces `max` or `min` of two tensors, of all elements, or along one axis."""
    if isinstance(axis, TracedArray):
        return on_arrays(reducer, a, axis)
    is_routed = DIFFERENTIATING.get() and a.ir_dtype.kind == "f" and bool(a.shape)
    if axis is None:
        return _overall_extreme(reducer, a) if is_routed else reductions.extreme(reducer, a)
    places = scans.first_extreme(reducer, a, axis, keepdims=keepdims)
    if is_routed:  # the first extreme gets the whole gradient
        along = views.axis_number(axis, a.ndim)
        is_first = creation.positions(a.shape, along) == (places if keepdims else views.expand_dims(places, along))
        values = reductions.accumulate("add", where(is_first, a, 0), axis, keepdims=keepdims)
    else:
        values = reductions.extreme(reducer, a, axis, keepdims=keepdims)
    return getattr(sys.modules["torch"].return_types, reducer[:3])((values, places))


def _overall_extreme(reducer: str, a: Any) -> TracedArray:
    """NaNs share the gradient, as ties do. In `amax` they would make all of it NaN."""
    is_nan = on_arrays("isnan", a)
    count: Any = reductions.accumulate("add", is_nan)
    of_nans = on_arrays("divide", reductions.accumulate("add", where(is_nan, a, 0)), on_arrays("maximum", count, 1))
    return where(count > 0, of_nans, reductions.extreme(reducer, where(is_nan, 0, a)))


def softmax(a: Any, axis: Any) -> TracedArray:
    """With a reciprocal, the gradient's sum has the plain weights for factors, and so shares their pass."""
    weights: Any = on_arrays("exp", a - reductions.peak(a, axis))
    return weights * on_arrays("divide", 1, reductions.accumulate("add", weights, axis, keepdims=True))


def log_softmax(a: Any, axis: Any) -> TracedArray:
    shifted = a - reductions.peak(a, axis)
    return shifted - on_arrays("log", reductions.accumulate("add", on_arrays("exp", shifted), axis, keepdims=True))


def normaliser(function: Operation) -> Operation:
    """Gives `softmax` or `log_softmax` the arguments of both `torch` and `torch.nn.functional`."""

    def normalise(a: TracedArray, axis: int | None = None, dtype: Any = None, *, _stacklevel: int = 0) -> TracedArray:
        if axis is None:  # the choice of `torch.nn.functional`
            axis = 0 if a.ndim in (0, 1, 3) else 1
        converted = a if dtype is None else astype(a, as_dtype(dtype), copy=False)
        return in_float32(function)(converted, axis)

    return normalise
