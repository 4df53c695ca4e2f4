"""PyTorch's kernels. Only their forms with `out` are used, which autocast leaves alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from fusec.ir.dtypes import DType
from fusec.ir.expr import identity
from fusec.ir.operators import PREDICATES
from fusec.runtime.interpreter.backends.base import Backend, Contraction, Getter, Matrices, Rates
from fusec.runtime.interpreter.backends.gpu import PIECE_LENGTH, GpuBackend
from fusec.runtime.interpreter.backends.numpy import (
    DIRECT_TERM,
    NumPyBackend,
    kept_rows,
    may_branch,
    quietly,
)
from fusec.runtime.interpreter.steps import Binder, Instruction, Scalar, View
from fusec.support.forks import is_forked

_THREADED_TERMS = 1 << 20
# Where the tensor that spans all memory starts. It is a multiple of each dtype's size.
_ORIGIN = 256
_FLOPS_A_THREAD = 30e9


def _named(names: str, **renamed: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(torch, own) for name, own in (dict(zip(names.split(), names.split())) | renamed).items()}


def _by_parts(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch multiplies a complex term by 1 or -1, which makes NaN of an infinite part."""
    return lambda *values, out: function(*map(torch.view_as_real, values), out=torch.view_as_real(out))


_EQUALITY = _named("not_equal", equal="eq", select="where")
_ORDER = _named("less less_equal minimum maximum")
_RING = _named("add subtract multiply negative")
_BITS = _named("bitwise_and bitwise_or bitwise_xor", invert="bitwise_not")
_WRAPPING = _EQUALITY | _RING | _BITS | _named("", left_shift="bitwise_left_shift", shift_up="bitwise_left_shift")
_INTEGERS = _WRAPPING | _ORDER | _named("absolute", quotient="floor_divide", modulo="remainder", power="pow")
_INTEGERS |= _named("", right_shift="bitwise_right_shift", shift_down="bitwise_right_shift")
_ANALYTIC = _named("sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh divide absolute", power="pow")
_ANALYTIC |= _named("arcsin arccos arctan arcsinh arccosh arctanh")
_FLOATS = _EQUALITY | _ORDER | _RING | _ANALYTIC | _named("floor ceil trunc signbit fmod fmin fmax", rint="round")
_FLOATS |= _named("arctan2 hypot copysign nextafter erf erfc erfinv i0", gammaln="lgamma")
_FLOATS |= {"erfcx": torch.special.erfcx, "i1": torch.special.i1, "sigmoid": torch.sigmoid}
_FLOATS["threshold"] = lambda x, y, out: torch.ops.aten.threshold_backward.grad_input(y, x, 0, grad_input=out)
_COMPLEX = _EQUALITY | _named("multiply", conjugate="conj_physical")
_COMPLEX |= {name: _by_parts(_RING[name]) for name in ("add", "subtract", "negative")}
_FUNCTIONS = {"b": _EQUALITY | _ORDER | _BITS, "i": _INTEGERS, "u": _INTEGERS, "f": _FLOATS, "c": _ANALYTIC | _COMPLEX}

# PyTorch can only convert these, so the rest is done on signed integers of the same bits.
_SIGNED = {DType.UINT16: DType.INT16, DType.UINT32: DType.INT32, DType.UINT64: DType.INT64}
_WITH_A_NUMBER = frozenset({"add", "subtract", "multiply", "less", "less_equal", "equal", "not_equal", "bitwise_xor"})


class PyTorchBackend(Backend):
    """What is the same on the host and on a GPU."""

    name = "PyTorch"
    has_negative_strides = False
    takes_any_position = False
    has_shorthands = True
    most_dimensions = 25

    def __init__(self, place: str) -> None:
        self._device = torch.device(place)
        self._memory = cache(self._all_memory)

    def _all_memory(self, dtype: DType) -> Callable[..., torch.Tensor]:
        """Makes views of a tensor that spans all addresses. It is the quickest way to a tensor for an address."""
        storage = torch._C._construct_storage_from_data_pointer(_ORIGIN, self._device, 1 << 62)
        with torch.inference_mode(), torch._C._DisableFuncTorch():
            return torch.empty(0, dtype=_dtype(dtype), device=self._device).set_(storage).as_strided

    def getter(self, view: View, is_result: bool) -> Getter:
        buffer, offset, dtype, _, shape, byte_strides = view
        as_strided, size = self._memory(_SIGNED.get(dtype, dtype)), dtype.itemsize
        slot, offset, strides = buffer.slot, offset + buffer.start - _ORIGIN, [each // size for each in byte_strides]
        return lambda slots: as_strided(shape, strides, (slots[slot] + offset) // size)

    def scalar_getter(self, scalar: Scalar) -> Getter:
        own, seen, get = (
            scalar.dtype.numpy,
            _SIGNED.get(scalar.dtype, scalar.dtype).numpy,
            super().scalar_getter(scalar),
        )

        def number(slots: Any) -> Any:
            return np.asarray(get(slots), own).view(seen).item()

        return number if scalar.slot is not None else super().scalar_getter(scalar._replace(constant=number(())))

    def takes_scalar(self, operator: str, position: int, dtype: DType) -> bool:
        """Other operators have special cases for numbers. A division, for one, multiplies by the reciprocal."""
        return operator == "cast" or (position == 1 and operator in _WITH_A_NUMBER and dtype.kind in "iuf")

    def elementwise(self, operator: str, source: DType, dtype: DType, points: int) -> Binder | None:
        if operator == "cast":
            return self._cast(source, dtype)
        function = (_WRAPPING if source in _SIGNED else _FUNCTIONS[source.kind]).get(operator)
        return self.calling(function) if function else None

    def _cast(self, source: DType, dtype: DType) -> Binder | None:
        if source is dtype:
            return self.calling(_copy)
        rounds_twice = source is DType.FLOAT64 and dtype.is_half
        if rounds_twice or (source.kind == "f" and dtype.kind in "iu" and dtype not in (DType.INT32, DType.INT64)):
            return None
        if source in _SIGNED or dtype in _SIGNED:
            return self.calling(lambda value, out: out.view(_dtype(dtype)).copy_(value.view(_dtype(source))))
        return self.calling(_copy)

    def reduction(self, reducer: str, dtype: DType, dimensions: tuple[int, ...], terms: int) -> Binder | None:
        if dtype is DType.BOOL:
            reducer = {"add": "maximum", "multiply": "minimum"}.get(reducer, reducer)
        if reducer in ("maximum", "minimum"):
            function = torch.amax if reducer == "maximum" else torch.amin
            return None if dtype in _SIGNED or dtype.kind == "c" else self.calling(partial(function, dim=dimensions))
        kind = _dtype(_SIGNED.get(dtype, dtype))
        if reducer == "multiply":
            return self.calling(partial(torch.prod, dim=dimensions[0], dtype=kind))
        return self.calling(partial(torch.sum, dim=dimensions, dtype=kind))

    def arange(self) -> Binder:
        return self.calling(lambda first, step, out: torch.arange(first, first + step * len(out), step, out=out))

    def take(self, dimension: int) -> Binder:
        return self.calling(lambda table, positions, out: torch.index_select(table, dimension, positions, out=out))

    def scatter(self, reducer: str, dtype: DType) -> Binder | None:
        if dtype is DType.BOOL:
            reducer = {"add": "maximum", "multiply": "minimum"}.get(reducer, reducer)
        if (dtype in _SIGNED and reducer not in _RING) or (dtype.kind == "c" and reducer != "add"):
            return None
        start = identity(reducer, dtype.real).value
        return self.calling(partial(_sorted_scatter if dtype.kind in "fc" else _atomic_scatter, reducer, start))

    def put(self) -> Binder:
        return self.calling(_put)

    def zero_where(self) -> Binder:
        return self.calling(lambda mask, out: out.masked_fill_(mask, 0))

    def guarded(self, run: Callable[..., None]) -> Callable[..., None]:
        inference_mode, no_transforms = torch._C._InferenceMode, torch._C._DisableFuncTorch

        def without_autograd(*values: Any) -> None:
            with inference_mode(True), no_transforms():
                run(*values)

        return without_autograd


class CudaPyTorchBackend(GpuBackend, PyTorchBackend):
    def __init__(self, device_id: int) -> None:
        GpuBackend.__init__(self, device_id)
        PyTorchBackend.__init__(self, f"cuda:{device_id}")


class HostPyTorchBackend(PyTorchBackend):
    """NumPy does what PyTorch lacks, on the same memory. It leaves BLAS alone, whose threads would fight PyTorch's."""

    chunk_bytes = 16 << 20

    def __init__(self) -> None:
        super().__init__("cpu")
        self._numpy, threads = NumPyBackend(), 1 if is_forked() else torch.get_num_threads()
        self.host, self.cache_bytes = self._numpy, threads << 20
        self._has_few_threads = threads <= 4
        share, flop = threads**-0.5, 1 / (_FLOPS_A_THREAD * threads)
        self.rates = Rates(
            6e-6, 3e-11 * share, 1e-9 * share, 4e-9 * share, 2e-9 / threads, flop, 2e-7 * share, 8, DIRECT_TERM
        )

    def elementwise(self, operator: str, source: DType, dtype: DType, points: int) -> Binder | None:
        if operator == "select" and not may_branch(dtype, points):
            return None
        # Here PyTorch's complex functions lose special values, and its fmod fails on large ratios.
        is_doubtful = (source.kind == "c" and operator in _ANALYTIC) or operator == "fmod"
        is_slow = operator in PREDICATES and self._has_few_threads  # PyTorch's comparisons are not vectorised
        if not (is_doubtful or is_slow) and (own := super().elementwise(operator, source, dtype, points)):
            return own
        return None if DType.BFLOAT16 in (source, dtype) else self._numpy.elementwise(operator, source, dtype, points)

    def reduction(self, reducer: str, dtype: DType, dimensions: tuple[int, ...], terms: int) -> Binder | None:
        own = super().reduction(reducer, dtype, dimensions, terms)
        return own or self._numpy.reduction(reducer, dtype, dimensions, terms)

    def scatter(self, reducer: str, dtype: DType) -> Binder | None:
        is_sum = reducer == "add" and dtype.kind in "fc"
        return self.calling(_add_rows) if is_sum and not self._has_few_threads else self._numpy.scatter(reducer, dtype)

    def put(self) -> Binder:
        return self._numpy.put()

    def zero_where(self) -> Binder:
        return self._numpy.zero_where()  # which first looks whether there is anything to do

    def matrices(self, dtype: DType, points: int, may_round: bool) -> Matrices | None:
        return Matrices(self._matmul, 1) if dtype.kind in "fc" else None

    def _matmul(self, operands: Sequence[View]) -> Instruction:
        dtype = operands[0].dtype
        own = self.calling(torch.mm if len(operands[0].shape) == 2 else torch.bmm)(operands)
        if dtype is not DType.FLOAT32:
            return own
        exact = self._numpy.matrices(dtype, 1 << 62, False)
        assert exact
        return lambda slots: (exact.bind(operands) if _precision() in _ROUNDING else own)(slots)

    def longest_slow_row(self, reducer: str) -> int:
        return 4 if reducer == "add" else 8

    def is_small(self, points: int) -> bool:
        return self._numpy.is_small(points)

    def contraction(self, a: View, b: View, result: View, may_round: bool, rival: float) -> Contraction | None:
        return self._numpy.contraction(a, b, result, may_round, rival)

    def guarded(self, run: Callable[..., None]) -> Callable[..., None]:
        run = super().guarded(run)
        return quietly(lambda *values: _on_one_thread(run, values) if is_forked() else run(*values))


def _sorted_scatter(reducer: str, start: Any, keys: torch.Tensor, terms: torch.Tensor, out: torch.Tensor) -> None:
    """Sorts the rows by their keys, and reduces each run in order. PyTorch's own scatters use atomics on a GPU."""
    if out.is_complex():
        terms, out = (torch.view_as_real(each).flatten(1) for each in (terms, out))
    keys, order = torch.sort(keys, stable=True)
    rows = torch.arange(len(out) + 1, device=keys.device)
    offsets, terms = torch.searchsorted(keys, rows), terms.index_select(0, order)
    name = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}[reducer]
    if len(keys) > PIECE_LENGTH:  # one thread takes a whole run, so the runs are also cut at even steps
        cuts = torch.arange(PIECE_LENGTH, len(keys), PIECE_LENGTH, device=keys.device)
        pieces = torch.cat([offsets, cuts]).sort().values
        terms = torch.segment_reduce(terms, name, offsets=pieces, unsafe=True, initial=start)
        offsets = rows + torch.searchsorted(cuts, offsets)
    out.copy_(torch.segment_reduce(terms, name, offsets=offsets, unsafe=True, initial=start))


def _atomic_scatter(reducer: str, start: Any, keys: torch.Tensor, terms: torch.Tensor, out: torch.Tensor) -> None:
    """Integers come to the same result in any order. The lost terms go to a further row."""
    if out.dtype is torch.bool:
        terms, out = terms.view(torch.uint8), out.view(torch.uint8)
    name = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}[reducer]
    rows = out.new_full((len(out) + 1, out.shape[1]), start)
    out.copy_(rows.scatter_reduce_(0, keys.clamp(max=len(out))[:, None].expand_as(terms), terms, name)[:-1])


def _put(keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
    """To leave out the lost rows would wait for the GPU. So each repeats a row that is stored, or else an old one."""
    is_kept = keys < len(out)
    first = is_kept.view(torch.uint8).argmax(0, keepdim=True)
    spare_key = torch.where(is_kept[first], keys[first], 0)
    masks = is_kept.view(-1, *[1] * (values.ndim - 1))
    spare_row = torch.where(masks[first], values[first], out[:1])
    out.index_put_((torch.where(is_kept, keys, spare_key),), torch.where(masks, values, spare_row))


def _add_rows(keys: torch.Tensor, terms: torch.Tensor, out: torch.Tensor) -> None:
    """On the host, `index_add_` takes the terms of each row in their order."""
    out.zero_()
    for own, rows in kept_rows(keys, terms, len(out), _THREADED_TERMS):
        out.squeeze(1).index_add_(0, own, rows.squeeze(1))


def _on_one_thread(run: Callable[..., None], values: Sequence[Any]) -> None:
    """In a child of a fork, GNU OpenMP would wait for ever for the threads that the parent had."""
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        run(*values)
    finally:
        torch.set_num_threads(threads)


# The caller may have let PyTorch round float32 factors. The setting is global, so it cannot be changed for one call.
_ROUNDING = ("bf16", "tf32", "medium", "high")
_getter = getattr(torch._C, "_get_fp32_precision_getter", None)  # since PyTorch 2.9
_precision = partial(_getter, "mkldnn", "matmul") if _getter else torch.get_float32_matmul_precision


def _dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.label)


def _copy(source: Any, out: torch.Tensor) -> None:
    if isinstance(source, torch.Tensor):
        out.copy_(source)
    else:
        out.fill_(source)
