"""CuPy's ufuncs and reductions. CuPy compiles each at its first use, and keeps it in a cache of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import cupy

from fusec.ir.dtypes import DType
from fusec.ir.expr import identity
from fusec.ir.operators import FLOATING
from fusec.runtime.interpreter.backends.base import Getter
from fusec.runtime.interpreter.backends.gpu import PIECE_LENGTH, GpuBackend
from fusec.runtime.interpreter.backends.numpy import SPECIAL
from fusec.runtime.interpreter.steps import Binder, Declined, Step, View

_HAS_BFLOAT16 = not cupy.__version__.startswith("13.")
_SECONDS_A_KERNEL = 0.1
_VENDORS_STEPS = ("matmul", "contract", "copy unless in place")


def _named(names: str, **renamed: str) -> dict[str, str]:
    return dict(zip(names.split(), names.split())) | renamed


# CuPy's other ufuncs differ from NumPy's at their corners, or lack these kinds of dtype.
_ANY = _named("equal not_equal less less_equal add multiply minimum maximum absolute")
_BITS = _named("bitwise_and bitwise_or bitwise_xor invert")
_INTEGERS = _ANY | _BITS | _named("subtract negative floor_divide remainder", quotient="floor_divide")
_INTEGERS |= _named("", modulo="remainder", natural_power="power", shift_up="left_shift", shift_down="right_shift")
_FLOATS = _ANY | _named("subtract negative power fmod signbit") | {name: name for name in FLOATING if name != "fma"}
_COMPLEX = _ANY | _named("subtract negative power conjugate divide sqrt exp exp2 expm1 log log1p rint")
_COMPLEX |= _named("sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh")
_UFUNCS = {"b": _ANY | _BITS, "i": _INTEGERS, "u": _INTEGERS, "f": _FLOATS, "c": _COMPLEX}

_SELECT = cupy.ElementwiseKernel("bool condition, T a, T b", "T out", "out = condition ? a : b", "fusec_select")
_COPY = cupy.ElementwiseKernel("T a", "T out", "out = a", "fusec_copy", reduce_dims=False)
_PADDED_RANKS, _RANK_STEP = range(5, 25), 8
_ARANGE = cupy.ElementwiseKernel("int64 first, int64 step", "int64 out", "out = first + i * step", "fusec_arange")
_TAKE = cupy.ElementwiseKernel(
    "raw T table, raw int64 keys, int64 count, int64 places, int64 width",
    "T out",
    """
    const long long row = i / width, key = keys[row % places];
    if (0 <= key && key < count) out = table[(row / places * count + key) * width + i % width]; else out = T(0);
    """,
    "fusec_take",
)
_PUT = cupy.ElementwiseKernel(
    "raw int64 keys, T value, int64 width, int64 count",
    "raw T out",
    "const long long key = keys[i / width]; if (key < count) out[key * width + i % width] = value",
    "fusec_put",
)

# A label is a row's key times the count of rows, plus its number. No two are equal, so any sort of them is stable.
_FIRST_NOT_BELOW = """
template <typename Labels>
__device__ long long first_not_below(Labels& labels, long long low, long long high, long long label) {
    while (low < high) {
        const long long middle = (low + high) / 2;
        if (labels[middle] < label) low = middle + 1; else high = middle;
    }
    return low;
}
"""
_LABEL = cupy.ElementwiseKernel("int64 key", "int64 label", "label = key * _ind.size() + i", "fusec_label")
_MERGE = cupy.ElementwiseKernel(
    "raw int64 labels, int64 run",
    "raw int64 merged",
    """
    const long long count = _ind.size(), own = i / run * run, other = (i / run ^ 1) * run;
    const long long end = other + run < count ? other + run : count;
    const long long before = first_not_below(labels, other, end, labels[i]) - other;
    merged[(own < other ? own : other) + i - own + before] = labels[i];
    """,
    "fusec_merge",
    preamble=_FIRST_NOT_BELOW,
)
_ACCUMULATIONS = {
    "add": "total + term",
    "multiply": "total * term",
    "maximum": "term > total || term != term ? term : total",
    "minimum": "term < total || term != term ? term : total",
}


class CuPyBackend(GpuBackend):
    name = "CuPy"
    takes_zeros = True

    def __init__(self, device_id: int) -> None:
        super().__init__(device_id)
        # Each spans all addresses. CuPy copies an operand that overlaps the result, unless they are in different ones.
        self._memories = [cupy.cuda.UnownedMemory(origin, 1 << 62, None, device_id) for origin in (256, 512)]
        self._compiled: set[object] = set()

    def getter(self, view: View, is_result: bool) -> Getter:
        buffer, offset, dtype, _, shape, strides = view
        if dtype is DType.BFLOAT16 and not _HAS_BFLOAT16:
            raise Declined("CuPy has bfloat16 only since version 14")
        memory, kind, ndarray, pointer = self._memories[is_result], dtype.numpy, cupy.ndarray, cupy.cuda.MemoryPointer
        slot, offset = buffer.slot, offset + buffer.start - memory.ptr
        return lambda slots: ndarray(shape, kind, pointer(memory, slots[slot] + offset), strides)

    def elementwise(self, operator: str, source: DType, dtype: DType, points: int) -> Binder | None:
        if operator == "cast":
            saturates = source.kind == "f" and dtype.kind in "iu" and dtype not in (DType.INT32, DType.INT64)
            rounds_twice = source is DType.FLOAT64 and dtype.is_half
            return None if saturates or rounds_twice else self.calling(_copy)
        if operator == "select":
            return self.calling(lambda condition, a, b, out: _SELECT(condition, a, b, out))
        if (name := _UFUNCS[source.kind].get(operator)) is None:
            return None
        if name in SPECIAL:
            import cupyx.scipy.special

            return self.calling(getattr(cupyx.scipy.special, name))
        return self.calling(getattr(cupy, name))

    def reduction(self, reducer: str, dtype: DType, dimensions: tuple[int, ...], terms: int) -> Binder | None:
        if dtype is DType.BOOL:
            reducer = {"add": "maximum", "multiply": "minimum"}.get(reducer, reducer)
        if reducer == "add":
            return self.calling(lambda operand, out: operand.sum(dimensions, out.dtype, out))
        if reducer == "multiply":
            return self.calling(lambda operand, out: operand.prod(dimensions, out.dtype, out))
        method = reducer[:3]  # CuPy's `min` takes its `out` for a dtype
        return self.calling(lambda operand, out: _copy(getattr(operand, method)(dimensions), out))

    def arange(self) -> Binder:
        return self.calling(lambda first, step, out: _ARANGE(first, step, out))

    def take(self, dimension: int) -> Binder:
        def take(table: cupy.ndarray, positions: cupy.ndarray, out: cupy.ndarray) -> None:
            _TAKE(table, positions, table.shape[dimension], positions.size, prod(table.shape[dimension + 1 :]), out)

        return self.calling(take)

    def scatter(self, reducer: str, dtype: DType) -> Binder | None:
        reduce_pieces, reduce_runs = _reducers(reducer)
        start = dtype.numpy.type(identity(reducer, dtype).value)

        def scatter(keys: cupy.ndarray, terms: cupy.ndarray, out: cupy.ndarray) -> None:
            labels, pieces = _sorted_labels(keys), cupy.empty((keys.size // PIECE_LENGTH + 1, out.shape[1]), out.dtype)
            reduce_pieces(labels, terms, *terms.shape, start, pieces)
            reduce_runs(labels, terms, *terms.shape, start, pieces, out)

        return self.calling(scatter)

    def put(self) -> Binder:
        return self.calling(lambda keys, values, out: _PUT(keys, values, values.size // keys.size, out.shape[0], out))

    def zero_where(self) -> Binder:
        return self.calling(lambda mask, out: _SELECT(mask, out.dtype.type(0), out, out))

    def startup_seconds(self, steps: Sequence[Step]) -> float:
        """It is less if CuPy has the kernels on disk, which cannot be asked."""
        results: list[tuple[str, Any]] = [(step.name, step.operands[-1]) for step in steps]
        kernels = {(name, view.dtype, len(view.shape)) for name, view in results if name not in _VENDORS_STEPS}
        new = kernels - self._compiled
        self._compiled |= new
        return len(new) * _SECONDS_A_KERNEL


def _sorted_labels(keys: cupy.ndarray) -> cupy.ndarray:
    """A merge sort. CuPy's own sorts wait for the GPU."""
    labels, merged = (cupy.empty(keys.shape, keys.dtype) for _ in range(2))
    _LABEL(keys, labels)
    for level in range((keys.size - 1).bit_length()):
        _MERGE(labels, 1 << level, merged, size=keys.size)
        labels, merged = merged, labels
    return labels


@cache
def _reducers(reducer: str) -> list[cupy.ElementwiseKernel]:
    """The first reduces each piece of the sorted labels that has only one key, and the second each key's whole run."""
    pieces = f"""
    const long long first = i / width * {PIECE_LENGTH}, end = first + {PIECE_LENGTH};
    T total = start;
    if (end <= count && labels[first] / count == labels[end - 1] / count) {{
        const long long least = labels[first] / count * count;
        for (long long at = first; at < end; at++) {{
            const T term = terms[(labels[at] - least) * width + i % width];
            total = {_ACCUMULATIONS[reducer]};
        }}
    }}
    out = total;
    """
    runs = f"""
    const long long least = i / width * count, end = first_not_below(labels, 0, count, least + count);
    T total = start;
    for (long long at = first_not_below(labels, 0, end, least); at < end;) {{
        const bool is_piece = at % {PIECE_LENGTH} == 0 && at + {PIECE_LENGTH} <= end;
        const long long row = is_piece ? at / {PIECE_LENGTH} : labels[at] - least;
        const T term = is_piece ? pieces[row * width + i % width] : terms[row * width + i % width];
        total = {_ACCUMULATIONS[reducer]};
        at += is_piece ? {PIECE_LENGTH} : 1;
    }}
    out = total;
    """
    operands = "raw int64 labels, raw T terms, int64 count, int64 width, T start"
    return [
        cupy.ElementwiseKernel(operands + more, "T out", body, f"fusec_{reducer}_{name}", preamble=_FIRST_NOT_BELOW)
        for name, more, body in (("pieces", "", pieces), ("runs", ", raw T pieces", runs))
    ]


def _copy(source: Any, out: cupy.ndarray) -> None:
    """CuPy compiles a kernel for each rank, so the high ranks of a network are padded to a few."""
    if not (out.ndim in _PADDED_RANKS and isinstance(source, cupy.ndarray) and source.dtype == out.dtype):
        cupy.copyto(out, source, "unsafe")
        return
    _COPY(source, out[(None,) * (-out.ndim % _RANK_STEP)])
