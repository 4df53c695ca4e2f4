"""The methods `reduce`, `accumulate` and `reduceat` of ufuncs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.tracing.operations import reductions, scans, views
from fusec.frontend.tracing.operations.calling import call
from fusec.frontend.tracing.operations.creation import full
from fusec.frontend.tracing.operations.indexing import sliced
from fusec.frontend.tracing.operations.numpy.routines.operands import Array, traced
from fusec.frontend.tracing.operations.numpy.routines.subscripting import reduceat
from fusec.frontend.tracing.values import Operation, TracedArray

_REDUCERS = {
    **{name: name for name in ("add", "multiply", "maximum", "minimum")},
    **{"logical_or": "add", "logical_and": "multiply"},
}
_ASSOCIATIVE = {"fmax", "fmin", "hypot", "logaddexp2", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"}
_MOST_STEPS = 256


def fold(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    (out,) = kwargs.get("out", [None])
    a, keywords = traced(args[0]), dict(kwargs)
    asked = keywords.pop("dtype", None) or (out.dtype if isinstance(out, TracedArray) else None)
    try:
        dtype = getattr(ufunc, method.removesuffix("at"))(np.ones(2, a.dtype), dtype=asked).dtype
    except TypeError:
        raise FusecTypeError(f"{ufunc.__name__}.{method} is not defined for {a.ir_dtype}") from None
    function: Operation = {"reduce": _reduce, "accumulate": _accumulate}.get(method, reduceat)
    return call(method, function, [ufunc, a.astype(dtype, copy=False), *args[1:]], keywords)


def _reduce(
    ufunc: np.ufunc, a: Array, axis: Any = 0, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Array:
    name, summed = ufunc.__name__, reductions.summed_axes(a, axis)
    if name in ("maximum", "minimum"):
        return reductions.extreme(name, a, axis, keepdims, initial, where)
    if name in _REDUCERS:
        return reductions.accumulate(_REDUCERS[name], a, axis, a.dtype, keepdims, initial, where)
    if len(summed) > 1 and name not in (*_ASSOCIATIVE, "logaddexp"):
        raise FusecValueError(f"{name}.reduce takes one axis, since the order of its steps matters")
    start = None if initial is None else full((), initial, a.dtype)
    neutral = None if ufunc.identity is None else np.array(ufunc.identity).astype(a.dtype)
    if where is not True:
        if neutral is None and (start is None or name not in _ASSOCIATIVE):
            raise FusecValueError(f"{name}.reduce with where= cannot be traced, since it has no identity")
        a = np.where(where, a, start if neutral is None else neutral)
    if name == "logaddexp" and a.size:
        result = reductions.log_sum_exp(a, axis, keepdims)
        return result if start is None else ufunc(start, result)
    kept = [extent for number, extent in enumerate(a.shape) if number not in summed]
    rows = np.moveaxis(a, summed, range(len(summed))).reshape(math.prod(a.shape[each] for each in summed), *kept)
    if (first := neutral if start is None else start) is not None:
        rows = np.concatenate([np.broadcast_to(traced(first), [1, *kept]), rows])
    if not len(rows):
        raise FusecValueError(f"there is no {name} of an empty axis")
    result = (_by_halves(ufunc, rows) if name in _ASSOCIATIVE else _in_turn(ufunc, rows)[-1]).copy()
    return np.expand_dims(result, summed) if keepdims else result


def _by_halves(ufunc: np.ufunc, rows: Array) -> Array:
    while (half := len(rows) // 2) > 0:
        joined = ufunc(rows[:half], rows[half : 2 * half])
        rows = np.concatenate([joined, rows[-1:]]) if len(rows) % 2 else joined
    return rows[0]


def _in_turn(ufunc: np.ufunc, rows: Array) -> list[Array]:
    if len(rows) > _MOST_STEPS:
        raise FusecTypeError(
            f"{ufunc.__name__} along an axis of {len(rows)} cannot be traced, since each step waits for the last: "
            "use a sum or a product, or call it outside the fused function"
        )
    return list(itertools.accumulate((rows[number] for number in range(len(rows))), ufunc))


def _accumulate(ufunc: np.ufunc, a: Array, axis: int = 0) -> Array:
    name, axis = ufunc.__name__, views.axis_number(axis, a.ndim)
    if name in _REDUCERS or name == "logaddexp":
        return scans.scan(_REDUCERS.get(name, name), a, axis)
    if name not in _ASSOCIATIVE and a.shape[axis]:
        return np.stack(_in_turn(ufunc, np.moveaxis(a, axis, 0)), axis)
    reach = 1  # how many elements each one has taken in
    while reach < a.shape[axis]:
        a = np.concatenate([sliced(a, axis, 0, reach), ufunc(sliced(a, axis, 0, -reach), sliced(a, axis, reach))], axis)
        reach *= 2
    return a.copy()
