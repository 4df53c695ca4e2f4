"""Arrays that depend on no argument of the fused function.

The library computes them while the function is traced, and `operand` puts them into the graph. In the other direction,
`known_values` gives the values of such a traced array, so that the library can run on it what cannot be traced.
"""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusec.errors import FusecError, FusecTypeError
from fusec.frontend.casting import as_dtype, convert
from fusec.frontend.modes import tensor_device
from fusec.frontend.operands import ZERO, Operand, axes
from fusec.frontend.subclasses import has_own_arithmetic, own_arithmetic_refusal
from fusec.frontend.tracing.operations import sealed
from fusec.frontend.tracing.recording import Constants, recording
from fusec.frontend.tracing.values import TracedArray, arrays_in, pinned
from fusec.ir.dtypes import DType
from fusec.ir.graph import Affine, Op, Position
from fusec.ir.graph.updates import needed_ops

_LONGEST_UNTRACED = 64
_RANDOM = re.compile(
    r"^(normal|log_normal|uniform|random|exponential|geometric|cauchy)_$|^(bernoulli|multinomial)_?$"
    r"|^(poisson|binomial|rrelu_?|gumbel_softmax|\w*dropout(\dd)?_?|randn?_like|randint_like)$"
)


def is_tensor(value: Any) -> bool:
    """Whether the value is a real tensor, and not a traced one."""
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].Tensor)


def operand(array: Any) -> Operand:
    """The present values of a real array, or of anything else that `numpy.asarray` takes."""
    kind: type = type(array)
    if has_own_arithmetic(kind):
        raise own_arithmetic_refusal(kind)
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].SymInt | sys.modules["torch"].SymFloat):
        raise FusecTypeError("a symbolic size cannot be passed as a number: apply it to the result, outside the call")
    values, dtype = _on_host(array)
    record, shape = recording(), values.shape
    if not values.size:
        return Operand(record.number(0, dtype), shape)
    values = _without_repeats(values)
    if values.size == 1:
        return Operand(record.number(values.item(), dtype), shape)
    ramp = _ramp(values)
    source = record.constant(values) if ramp is None else Operand(Position(ramp), values.shape)
    return record.define(shape, lambda at: convert(source.broadcast_at(at, shape), dtype))


def _on_host(array: Any) -> tuple[np.ndarray, DType]:
    """The values, with halves as float32, and their dtype."""
    if is_tensor(array):
        dtype = as_dtype(array.dtype)
        return (array.float() if dtype.is_half else array).numpy(force=True), dtype
    values = np.asarray(pinned(array))
    dtype = as_dtype(values.dtype)
    return values.astype(dtype.arithmetic.numpy, copy=False), dtype


def _without_repeats(values: np.ndarray) -> np.ndarray:
    """Cuts each axis along which nothing changes to one element. The bits are compared, as -0.0 is not 0.0."""
    for axis in range(values.ndim):
        first = values.take([0], axis)
        if np.broadcast_to(first, values.shape).tobytes() == values.tobytes():
            values = first
    return values


def _ramp(values: np.ndarray) -> Affine | None:
    """The affine function of the axes that gives `values`, as for `arange`, if there is one."""
    if values.dtype.kind not in "if" or not (abs(values.astype(float)) < 2**53).all():
        return None
    start = int(values.flat[0])
    steps = [int(values.take(min(1, extent - 1), axis).flat[0]) - start for axis, extent in enumerate(values.shape)]
    ramp = sum(map(operator.mul, steps, np.indices(values.shape, sparse=True)), start)
    if np.any(ramp != values) or np.signbit(values[ramp == 0]).any():
        return None
    return sum(map(operator.mul, axes(values.ndim), steps), ZERO + start)


def is_random(name: str) -> bool:
    """Whether PyTorch's function or method of this name draws random numbers."""
    return bool(_RANDOM.search(name))


def made(array: Any, is_evenly_spaced: bool = False) -> Any:
    """What the function gets for a new array that a library has computed from plain numbers.

    A long run of evenly spaced numbers is traced, so that a grid or a mask that is made from it is never stored.
    """
    record = recording()
    if not (is_tensor(array) if record.is_torch else type(array) is np.ndarray and array.dtype.kind in "biufc"):
        return array
    if record.made_as is Constants.BY_LENGTH:
        is_traced = is_evenly_spaced and array.ndim == 1 and len(array) > _LONGEST_UNTRACED
        record.untried.add(Constants.REAL if is_traced else Constants.TRACED)
    else:
        is_traced = record.made_as is Constants.TRACED
    return TracedArray.of(operand(array)) if is_traced else array


def maker(make: Callable[..., Any], is_evenly_spaced: bool = False) -> Callable[..., Any]:
    """Adapts a library's function that makes a new array from numbers."""
    return lambda *args, **kwargs: made(call_pinned(make, args, kwargs), is_evenly_spaced)


def call_pinned(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls a library with plain numbers in the place of traced ones."""
    return function(*pinned(tuple(args)), **{name: pinned(value) for name, value in kwargs.items()})


def _steps_of(a: TracedArray) -> list[Op]:
    """The Ops that compute the array, of which the last gives its elements."""
    record = recording()
    tensor = record.copied(a.operand)
    return needed_ops(record.builder.ops, [tensor])


def host_values(a: TracedArray) -> np.ndarray | None:
    """The values of `a`, or None if they depend on an argument that is not from `fusec.constant`."""
    if not ((record := recording()).is_known(a.operand) or record.sealed):
        return None
    from fusec.ir.graph.evaluate import evaluate  # most traces never need it

    steps = _steps_of(a)
    if (given := {} if record.is_known(a.operand) else sealed.constants_of(steps)) is None:
        return None
    inputs = record.constants | given
    graph = replace(record.builder.finish([steps[-1].out]), inputs=tuple(inputs), ops=tuple(steps))
    return evaluate(graph, list(inputs.values()))[0]


def known_values(a: TracedArray) -> Any:
    """As `host_values`, but an array of the trace's library."""
    if (values := host_values(a)) is None or not recording().is_torch:
        return values
    torch, dtype = sys.modules["torch"], a.ir_dtype
    wide = torch.from_numpy(np.array(values, dtype.arithmetic.numpy))
    return wide.to(tensor_device(), getattr(torch, dtype.label))


def traced_or_eager(
    trace: Callable[[], Any], function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Traces a call. If that is refused but the values of its arrays are known, the library itself makes the call."""
    try:
        return trace()
    except FusecError as error:
        arrays, refusal = arrays_in([*args, *kwargs.values()]), error
        are_known = all(recording().is_known(each.operand) or host_values(each) is not None for each in arrays)
        if not are_known or is_random(function.__name__) or _reads_strides(function.__name__, args, kwargs):
            raise
    real = {id(each): known_values(each) for each in arrays}
    before = {key: _on_host(each)[0].tobytes() for key, each in real.items()}
    keywords = {name: _replaced(value, real) for name, value in kwargs.items()}
    result = function(*_replaced(tuple(args), real), **keywords)
    for each in arrays:
        values = real[id(each)]
        if values.shape != each.shape:  # as after `resize` or `t_`
            raise refusal
        if _on_host(values)[0].tobytes() != before[id(each)]:
            each[...] = values
    return _linked(result, [(each, real[id(each)]) for each in arrays])


def _reads_strides(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call depends on how an array lies in memory, which known values do not keep."""
    keeps_order = any(type(each) is str and each in ("A", "K") for each in (*args, *kwargs.values()))
    return "stride" in name or name in ("is_contiguous", "storage_offset") or keeps_order


def _replaced(value: Any, real: Mapping[int, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, real) for each in value)
    return real[id(value)] if isinstance(value, TracedArray) else pinned(value)


def _linked(result: Any, pairs: Sequence[tuple[TracedArray, Any]]) -> Any:
    """Gives a result that is a view of a traced array's values that array's Storage, so that writes are noticed."""
    if type(result) in (list, tuple):
        return type(result)(_linked(each, pairs) for each in result)
    for traced, real in pairs:
        if result is real:
            return traced
        if _is_view_of(result, real):
            return TracedArray.of(operand(result), traced.buffer.storage)
    return made(result)


def _is_view_of(result: Any, real: Any) -> bool:
    if is_tensor(result) and is_tensor(real):
        return result.untyped_storage().data_ptr() == real.untyped_storage().data_ptr()
    if isinstance(result, np.ndarray) and is_tensor(real):  # as from `numpy()`
        return is_tensor(result.base) and _is_view_of(result.base, real)
    return isinstance(result, np.ndarray) and np.may_share_memory(result, real)
