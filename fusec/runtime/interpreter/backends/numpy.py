"""NumPy's ufuncs, einsum and BLAS."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from functools import cache, partial
from math import prod
from string import ascii_letters
from typing import Any

import numpy as np
from numpy._core.multiarray import c_einsum  # type: ignore[attr-defined]  # np.einsum, less a microsecond of Python

from fusec.ir.dtypes import DType
from fusec.ir.expr import identity
from fusec.ir.operators import OPERATORS
from fusec.runtime.interpreter.backends.base import Backend, Contraction, Getter, Matrices, Rates
from fusec.runtime.interpreter.steps import Binder, Instruction, Scalar, View, runs_of
from fusec.support.forks import delaying_forks
from fusec.support.limits import core_count

SPECIAL = frozenset("erf erfc erfcx erfinv erfcinv gamma gammaln j0 j1 y0 y1 i0 i1".split())  # noqa: SIM905
"""The operators that are in SciPy."""

# All addresses from 1 on, as one buffer. A view of it is several times quicker to make than one from an interface.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1))
_SMALL_POINTS, _FEWEST_TUNED_POINTS = 1500, 4000
_LONGEST_BRANCHING_SELECT = 2048
_LONGEST_NARROW_SUM = 1 << 14
# BLAS starts no threads for less, and then a fork cannot harm it.
_FEWEST_THREADED_POINTS = 2000
_MOST_EINSUM_AXES = 32
_EINSUM_CALL, _EINSUM_ROW = 2.5e-6, 14e-9
DIRECT_TERM = 0.35e-9
"""The seconds for each term of an einsum, at best."""
_LONGEST_SHORT_ROW, _LONGEST_EINSUM_ROW, _WIDEST_ELEMENT = 5, 64, 128
_LONG_SCATTERED_ROW, _SCATTERED_TERMS = 512, 1 << 14
_FLOPS_A_CORE = 35e9

_QUIET = Context()
_QUIET.run(np.seterr, all="ignore")


class NumPyBackend(Backend):
    name = "NumPy"
    cache_bytes: int | None = 256 << 10
    chunk_bytes = 16 << 20

    def __init__(self) -> None:
        flop = 1 / (_FLOPS_A_CORE * core_count())
        self.rates = Rates(
            2e-6, byte=3e-11, strided=1e-9, row=4e-9, function=4e-9, flop=flop, matrix=1e-7, tile=6, direct=DIRECT_TERM
        )
        self.host = self
        self._matmul = Matrices(self.calling(np.matmul), 30)
        self._threaded_matmul = Matrices(self.calling(delaying_forks(np.matmul)), 30)

    def getter(self, view: View, is_result: bool) -> Getter:
        return _getter(view, _dtype(view.dtype))

    def scalar_getter(self, scalar: Scalar) -> Getter:
        if scalar.slot is None:  # a ufunc takes an array sooner than a scalar
            scalar = scalar._replace(constant=np.asarray(scalar.constant))
        return super().scalar_getter(scalar)

    def elementwise(self, operator: str, source: DType, dtype: DType, points: int) -> Binder | None:
        if operator == "cast":
            return self.calling(_copy) if points <= _FEWEST_TUNED_POINTS or source is not dtype else self._large_copy
        if operator == "select":
            return self.calling(_select) if may_branch(dtype, points) else None
        if operator == "power" and dtype.kind == "i":  # NumPy raises for a negative exponent
            return None
        if operator in SPECIAL:
            import scipy.special

            return self.calling(getattr(scipy.special, operator))
        function = np.power if operator == "natural_power" else OPERATORS.get(operator)
        if not isinstance(function, np.ufunc):
            return None
        function = _real_power if operator == "power" and dtype.kind == "f" else function
        # NumPy computes some operators on bools in int8.
        function = partial(function, casting="unsafe") if source is DType.BOOL else function
        return self.calling(function) if points <= _FEWEST_TUNED_POINTS else partial(self._along_long_rows, function)

    def _along_long_rows(self, function: Callable[..., Any], operands: Sequence[Any]) -> Instruction:
        """A ufunc takes several nanoseconds for each row, so the last two dimensions swap if the last is short."""
        if operands[-1].shape[-1] <= _LONGEST_SHORT_ROW:
            operands = _merged(operands)
        rows, length = (1, 1, *operands[-1].shape)[-2:]
        if length > _LONGEST_SHORT_ROW or rows < 4 * length:
            return self.calling(function)(operands)
        swapped = [_swapped(each) if type(each) is View else each for each in operands]
        return self.calling(partial(function, order="C"))(swapped)

    def _large_copy(self, operands: Sequence[Any]) -> Instruction:
        """A short row that is adjacent on both sides is copied as one element."""
        size = operands[1].dtype.itemsize
        source, result = _merged(operands) if operands[1].shape[-1] * size <= _WIDEST_ELEMENT else operands
        if type(source) is not View or len(result.shape) < 2 or result.shape[-1] * size > _WIDEST_ELEMENT:
            return self.calling(_copy)(operands)
        if source.strides[-1] == result.strides[-1] == size:
            kind = np.dtype((np.void, result.shape[-1] * size))
            rows = [each._replace(shape=each.shape[:-1], strides=each.strides[:-1]) for each in (source, result)]
            get_source, get_result = [_getter(each, kind) for each in rows]
            return lambda slots: _copy(get_source(slots), get_result(slots))
        if result.dtype.kind in "fc" and not result.dtype.is_half and result.shape[-1] < _LONGEST_SHORT_ROW:
            return self._along_long_rows(np.positive, operands)
        return self.calling(_copy)(operands)

    def reduction(self, reducer: str, dtype: DType, dimensions: tuple[int, ...], terms: int) -> Binder | None:
        function = getattr(np, reducer).reduce

        def bind(operands: Sequence[View]) -> Instruction:
            # NumPy adds in pairs only along the fastest dimension.
            is_pairwise = dimensions == (len(operands[0].shape) - 1,)
            is_long = reducer == "add" and terms > _LONGEST_NARROW_SUM and not is_pairwise
            kind = _dtype(_WIDER.get(dtype, dtype) if is_long else dtype)
            operand, result = self.getter(operands[0], False), self.getter(operands[1], True)
            shape = operands[0].shape
            if reducer == "add" and not is_long and shape[-1] <= _LONGEST_EINSUM_ROW and prod(shape) > _SMALL_POINTS:
                letters = ascii_letters[: len(shape)]  # einsum takes a third of the time for each row
                subscripts = f"{letters}->{''.join(x for at, x in enumerate(letters) if at not in dimensions)}"
                return lambda slots: c_einsum(subscripts, operand(slots), out=result(slots))
            if kind != _dtype(dtype):
                return lambda slots: _copy(function(operand(slots), dimensions, kind), result(slots))
            return lambda slots: function(operand(slots), dimensions, kind, result(slots))

        return bind

    def longest_slow_row(self, reducer: str) -> int:
        return 0 if reducer == "add" else 16

    def arange(self) -> Binder:
        return self.calling(_arange)

    def take(self, dimension: int) -> Binder:
        return self.calling(lambda table, positions, out: table.take(positions, dimension, out, "clip"))

    def scatter(self, reducer: str, dtype: DType) -> Binder | None:
        return self.calling(partial(_scatter, getattr(np, reducer), identity(reducer, dtype).value))

    def put(self) -> Binder:
        return self.calling(_put)

    def zero_where(self) -> Binder:
        return self.calling(_zero_where)

    def matrices(self, dtype: DType, points: int, may_round: bool) -> Matrices | None:
        if dtype.kind not in "fc":
            return None
        return self._matmul if points < _FEWEST_THREADED_POINTS else self._threaded_matmul

    def is_small(self, points: int) -> bool:
        return points <= _SMALL_POINTS

    def contraction(self, a: View, b: View, result: View, may_round: bool, rival: float) -> Contraction | None:
        """einsum's innermost loop runs along the largest array. Where strides disagree, it follows the letters."""
        if (0 in a.strides or 0 in b.strides) and a.dtype.kind in "fc" and _has_constant_factor(a, b, result):
            return None
        views = a, b, result
        sizes = [prod(a.shape), prod(b.shape), prod(result.shape)]
        largest = views[sizes.index(max(sizes))]
        extents = dict(zip(a.axes + b.axes, a.shape + b.shape))
        points, seconds = prod(extents.values()), _EINSUM_CALL
        if points > _SMALL_POINTS:
            seconds += points * _einsum_point(views, a if largest is result else largest)
            # Its sums are not pairwise.
            is_too_long = a.dtype in _WIDER and points > _LONGEST_NARROW_SUM * sizes[2]
            if seconds >= rival or is_too_long or len(extents) > _MOST_EINSUM_AXES:
                return None
        letter = dict(zip(dict.fromkeys([*largest.axes, *extents]), ascii_letters)).__getitem__
        left, right, kept = ["".join(map(letter, view.axes)) for view in views]
        return Contraction(self.calling(partial(c_einsum, f"{left},{right}->{kept}")), seconds)

    def guarded(self, run: Callable[..., None]) -> Callable[..., None]:
        return quietly(run)


_WIDER = {DType.FLOAT32: DType.FLOAT64, DType.COMPLEX64: DType.COMPLEX128}


def may_branch(dtype: DType, points: int) -> bool:
    """A processor cannot predict the branches of a large choice, so that uses masks. It can for subscripts."""
    return points <= _LONGEST_BRANCHING_SELECT or dtype is DType.INT64


def quietly(run: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's error state is a context variable, and a context of our own is far quicker than `np.errstate`."""
    return lambda *values: _QUIET.copy().run(run, *values)


def _getter(view: View, kind: np.dtype) -> Getter:
    buffer, offset, _, _, shape, strides = view
    slot, offset, ndarray = buffer.slot, offset + buffer.start - 1, np.ndarray
    return lambda slots: ndarray(shape, kind, _MEMORY, slots[slot] + offset, strides)


def _merged(operands: Sequence[Any]) -> list[Any]:
    """The operands of an elementwise step, with as few dimensions as they can have."""
    shape, views = operands[-1].shape, [each for each in operands if type(each) is View]
    runs = runs_of(range(len(shape)), [dict(enumerate(view.strides)) for view in views], shape)
    merged = tuple([prod(shape[run[0] : run[-1] + 1]) for run in runs])
    return [
        View(*each[:3], (), merged, tuple([each.strides[run[-1]] for run in runs])) if type(each) is View else each
        for each in operands
    ]


def _swapped(view: View) -> View:
    shape, strides = [(*each[:-2], each[-1], each[-2]) for each in (view.shape, view.strides)]
    return view._replace(shape=shape, strides=strides)


def _has_constant_factor(a: View, b: View, result: View) -> bool:
    """einsum would take it out of the sum, which could then overflow, or hide a NaN."""
    return any(not stride and axis not in result.axes for axis, stride in zip(a.axes + b.axes, a.strides + b.strides))


def _einsum_point(views: Sequence[View], leading: View) -> float:
    """The seconds for each term, if the innermost loop follows this view."""
    layouts, extents = [dict(zip(view.axes, view.strides)) for view in views], dict(zip(leading.axes, leading.shape))
    row = runs_of(leading.axes, layouts, extents)[-1]
    is_adjacent = all(strides.get(row[-1], 0) in (0, leading.dtype.itemsize) for strides in layouts)
    point = 2e-9 if leading.dtype.kind == "c" else DIRECT_TERM if is_adjacent else 1.5e-9
    return point + _EINSUM_ROW / prod([extents[axis] for axis in row])


@cache
def _dtype(dtype: DType) -> np.dtype:
    return dtype.numpy


def _copy(source: Any, out: np.ndarray) -> None:
    out[...] = source


def _select(condition: Any, chosen: Any, otherwise: Any, out: np.ndarray) -> None:
    out[...] = np.where(condition, chosen, otherwise)


def _real_power(base: Any, exponent: Any, **keywords: Any) -> None:
    """np.power takes a square root for a broadcast 0.5, and that is not C's power at -0 and -inf."""
    exponent = np.asarray(exponent)
    distinct = exponent[tuple([slice(None) if stride else 0 for stride in exponent.strides])]
    is_broadcast = distinct.size < exponent.size or exponent.size == 1
    (np.float_power if is_broadcast and (distinct == 0.5).any() else np.power)(base, exponent, **keywords)


def _arange(first: Any, step: Any, out: np.ndarray) -> None:
    out[...] = np.arange(first, first + step * len(out), step)


def kept_rows(keys: Any, rows: Any, count: int, elements: int = _SCATTERED_TERMS) -> Iterator[tuple[Any, Any]]:
    """The rows that are not lost, with their keys. They come a few at a time, so that any copy is small."""
    step = max(elements * len(rows) // math.prod(rows.shape), 1)
    for first in range(0, len(keys), step):
        own, some = keys[first : first + step], rows[first : first + step]
        yield (own, some) if own.max() < count else (own[own < count], some[own < count])


def _put(keys: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for own, rows in kept_rows(keys, values, len(out)):
        out[own] = rows


def _scatter(ufunc: np.ufunc, start: Any, keys: np.ndarray, terms: np.ndarray, out: np.ndarray) -> None:
    """`ufunc.at` is quick only on vectors, so it gets the offset of each element."""
    out[...] = start
    if ufunc is np.add and out.dtype.kind == "f" and out.shape[1] % 2 == 0:  # one offset then serves two sums
        terms, out = (each.view(np.result_type(each, np.complex64)) for each in (terms, out))
    if (width := out.shape[1]) >= _LONG_SCATTERED_ROW:
        for key, row in zip(keys.tolist(), terms):
            if key < len(out):
                ufunc(out[key], row, out[key])
        return
    columns = np.arange(width)
    for own, rows in kept_rows(keys, terms, len(out)):
        ufunc.at(out.reshape(-1), (own[:, None] * width + columns).reshape(-1), rows.reshape(-1))


def _zero_where(mask: np.ndarray, out: np.ndarray) -> None:
    if mask.any():
        np.copyto(out, np.zeros((), out.dtype), where=mask)
