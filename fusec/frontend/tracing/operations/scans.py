"""Running totals along an axis, and the position of an extreme.

The Graph has no scan, so one is made of reductions. The axis is cut into short blocks. Each element reduces those
before it in its block, and adds what the earlier blocks come to, which is a scan of their totals.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import accumulate
from typing import Any

from fusec.errors import FusecValueError
from fusec.frontend.casting import as_dtype, fits
from fusec.frontend.tracing.operations import copies, indexing, reductions, views
from fusec.frontend.tracing.operations.creation import array_of, astype, band, detach, positions
from fusec.frontend.tracing.operations.elementwise import clip, on_arrays, where
from fusec.frontend.tracing.operations.reinterpreting import bits_as
from fusec.frontend.tracing.recording import recording
from fusec.frontend.tracing.values import TracedArray
from fusec.ir.dtypes import DType, promote

_BLOCK = 8
_FRACTION_BITS, _BIAS = 52, 1023  # of a float64


def scan(reducer: str, a: Any, axis: int, dtype: Any = None) -> TracedArray:
    """The running sum, product, maximum, minimum or logaddexp, in the array's own dtype unless another is given."""
    a = array_of(a)
    dtype, axis = a.ir_dtype if dtype is None else as_dtype(dtype), views.axis_number(axis, a.ndim)
    if dtype.kind == "c" and reducer not in ("add", "multiply"):
        raise FusecValueError(f"a running {reducer} of complex numbers cannot be traced: use abs() or .real")
    terms = astype(a, dtype, copy=False)
    if reducer != "multiply" or dtype.kind not in "fc":
        return astype(_scanned(reducer, astype(terms, dtype.arithmetic, copy=False), axis), dtype)
    if recording().is_torch:  # NumPy rounds each product to the dtype, but PyTorch keeps it in a wider one
        terms = astype(terms, dtype.arithmetic if dtype.is_half else promote(dtype, DType.FLOAT64), copy=False)
    return astype(_running_product(terms, axis), dtype)


def _running_product(terms: TracedArray, axis: int) -> TracedArray:
    """Each block is multiplied in turn, from the product before it. So it overflows only where the library's does."""
    if (length := terms.shape[axis]) <= _BLOCK:
        return indexing.stack(_in_turn([], terms, axis), axis) if length else terms
    blocks = _in_blocks(terms, axis, 1)
    earlier = indexing.sliced(blocks, axis, 0, -1)
    fractions, exponents = _split(astype(earlier, promote(terms.ir_dtype, DType.FLOAT64), copy=False))
    totals = _total("multiply", fractions, axis + 1)
    ends = astype(_unbounded_products(totals, _total("add", exponents, axis + 1), axis), terms.ir_dtype, copy=False)
    starts = copies.pad_axis(indexing.sliced(detach(ends), axis, 0, -1), axis, 1, 0, value=1)
    reached = _in_turn([starts], detach(earlier), axis + 1)[-1]
    starts = copies.pad_axis(_with_lasting_limits(ends, reached, detach(totals), axis), axis, 1, 0, value=1)
    return _from_blocks(indexing.stack(_in_turn([starts], blocks, axis + 1)[1:], axis + 1), axis, length)


def _in_turn(first: list[TracedArray], terms: TracedArray, axis: int) -> list[TracedArray]:
    factors = (indexing.at_axis(terms, axis, place) for place in range(terms.shape[axis]))
    return list(accumulate([*first, *factors], partial(on_arrays, "multiply")))


def _split(a: Any) -> tuple[TracedArray, TracedArray]:
    """Fractions of which a block's product is in range, and the exponents of two that were taken out of them."""
    size: Any = on_arrays("absolute", detach(a)) if a.ir_dtype.kind == "c" else detach(a)
    field: Any = TracedArray.of(bits_as(DType.INT64, size.operand))
    biased: Any = on_arrays("minimum", (field >> _FRACTION_BITS) & (2 * _BIAS + 1), 2 * _BIAS - 1)
    exponents = (biased - _BIAS) * (size != 0)
    return on_arrays("multiply", a, _power_of_two(-exponents)), exponents


def _power_of_two(exponent: Any) -> TracedArray:
    """It must be a normal float64."""
    return TracedArray.of(bits_as(DType.FLOAT64, ((exponent + _BIAS) << _FRACTION_BITS).operand))


def _unbounded_products(fractions: Any, exponents: Any, axis: int) -> TracedArray:
    """The running products of `fractions * 2 ** exponents`, which are brought into range only at the end."""
    sizes = where(_is_usual(fractions), on_arrays("absolute", detach(fractions)), 1)
    drift: Any = astype(on_arrays("rint", _scanned("add", on_arrays("log2", sizes), axis)), DType.INT64)
    steps = drift - copies.pad_axis(indexing.sliced(drift, axis, 0, -1), axis, 1, 0)
    products: Any = _scanned("multiply", fractions * _power_of_two(-steps), axis)  # each is near 1
    rest = drift + _scanned("add", exponents, axis)
    for parts in (3, 2, 1):  # one factor could be out of range where the product is not
        step = clip(rest // parts, 1 - _BIAS, _BIAS)
        products, rest = products * _power_of_two(step), rest - step
    return products


def _with_lasting_limits(ends: TracedArray, reached: TracedArray, totals: TracedArray, axis: int) -> TracedArray:
    """Once a block has reached 0, infinity or NaN, only the signs of later totals matter, and their own limits."""
    places = positions(ends.shape, axis)
    limit = reductions.extreme("minimum", where(_is_usual(reached), ends.shape[axis], places), axis, keepdims=True)
    is_before = on_arrays("less", places, limit)
    signs = where(_is_usual(totals), on_arrays("divide", totals, on_arrays("absolute", totals)), totals)
    factors = where(is_before, 1, where(on_arrays("equal", places, limit), reached, signs))
    lasting = astype(_scanned("multiply", factors, axis), ends.ir_dtype, copy=False)
    # A product that is right is kept for its gradient.
    return where(on_arrays("logical_or", is_before, on_arrays("equal", ends, lasting)), ends, lasting)


def _is_usual(a: TracedArray) -> TracedArray:
    return on_arrays("logical_and", on_arrays("isfinite", a), on_arrays("not_equal", a, 0))


def _scanned(reducer: str, a: TracedArray, axis: int) -> TracedArray:
    length, neutral = a.shape[axis], reductions.neutral("maximum" if reducer == "logaddexp" else reducer, a.ir_dtype)
    if length <= 1:
        return a
    if length <= _BLOCK:
        is_earlier = views.expand_dims(band((length, length), 0, "less_equal"), range(2, a.ndim - axis + 1))
        return _total(reducer, where(is_earlier, views.expand_dims(a, axis), neutral), axis + 1)
    blocks = _in_blocks(a, axis, neutral)
    totals = _total(reducer, indexing.sliced(blocks, axis, 0, -1), axis + 1)
    carried = copies.pad_axis(_scanned(reducer, totals, axis), axis, 1, 0, value=neutral)
    result = on_arrays(reducer, views.expand_dims(carried, axis + 1), _scanned(reducer, blocks, axis + 1))
    return _from_blocks(result, axis, length)


def _in_blocks(a: TracedArray, axis: int, neutral: Any) -> TracedArray:
    padded = copies.pad_axis(a, axis, 0, -a.shape[axis] % _BLOCK, value=neutral)
    return views.reshape(padded, [*a.shape[:axis], padded.shape[axis] // _BLOCK, _BLOCK, *a.shape[axis + 1 :]])


def _from_blocks(blocks: TracedArray, axis: int, length: int) -> TracedArray:
    shape = [*blocks.shape[:axis], blocks.shape[axis] * _BLOCK, *blocks.shape[axis + 2 :]]
    return indexing.sliced(views.reshape(blocks, shape), axis, 0, length)


def _total(reducer: str, a: TracedArray, axis: int) -> TracedArray:
    if reducer == "logaddexp":
        return reductions.log_sum_exp(a, axis)
    return reductions.reduced(reducer, a, axis, a.ir_dtype, keepdims=False)


def first_extreme(reducer: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> TracedArray:
    """The position of the first maximum or minimum, or of the first NaN. With no axis it counts in C order."""
    a = array_of(a)
    is_extreme = on_arrays("equal", a, reductions.extreme(reducer, a, axis, keepdims=True))
    if a.ir_dtype.kind == "f":
        is_extreme = on_arrays("logical_or", is_extreme, on_arrays("isnan", a))
    along = reductions.summed_axes(a, None if axis is None else views.axis_number(axis, a.ndim or 1))
    count = math.prod(a.shape[each] for each in along)
    # A narrow product takes the interpreter far less time than a choice among int64s.
    narrow = next(dtype for dtype in (DType.INT16, DType.INT32, DType.INT64) if fits(count, dtype))
    to_end = astype(on_arrays("subtract", count, positions(a.shape, *along)), narrow)
    longest = reductions.extreme("maximum", on_arrays("multiply", is_extreme, to_end), axis, keepdims=keepdims)
    place = on_arrays("subtract", count, astype(longest, DType.INT64))
    # The bounds change nothing, but a read at this place then needs no check, which would find it a second time.
    return on_arrays("minimum", on_arrays("maximum", place, 0), count - 1)
