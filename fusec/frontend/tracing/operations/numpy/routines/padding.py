"""`numpy.pad`, with the modes that compute their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusec.errors import FusecTypeError, FusecValueError
from fusec.frontend.tracing.operations import copies, views
from fusec.frontend.tracing.operations.indexing import sliced
from fusec.frontend.tracing.operations.numpy.routines.operands import Array, known, raise_where, traced
from fusec.frontend.tracing.values import has_array, is_number

_STATISTICS = {"maximum": np.max, "minimum": np.min, "mean": np.mean}
_KEYWORDS = {
    **{"constant": "constant_values", "linear_ramp": "end_values", "edge": None, "wrap": None, "empty": None},
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}
"""The one keyword that each mode takes."""


def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Array:
    a = traced(array)
    if mode not in _KEYWORDS:
        raise FusecTypeError(f"padding in the mode {mode!r} cannot be traced; these can: {', '.join(_KEYWORDS)}")
    setting = kwargs.pop(_KEYWORDS[mode] or "", None)
    if kwargs:
        raise FusecValueError(f"the mode {mode!r} does not take {', '.join(kwargs)}")
    if isinstance(pad_width, dict):
        by_axis = {views.axis_number(axis, a.ndim): _pairs(widths, 1)[0] for axis, widths in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(a.ndim)]
    widths = _pairs(known(pad_width, "a width"), a.ndim)
    for axis, ((before, after), pair) in enumerate(zip(widths, _pairs(setting, a.ndim))):
        if mode in ("constant", "empty"):
            first, last = (0 if each is None else _constant(each, a.dtype) for each in pair)
            if pair[0] is not pair[1]:
                a, before = copies.pad_axis(a, axis, before, 0, value=first), 0
            a = copies.pad_axis(a, axis, before, after, value=last)
        elif mode in copies.PAD_MODES and setting != "odd":
            a = copies.pad_axis(a, axis, before, after, mode)
        elif mode in copies.PAD_MODES and a.shape[axis] > 1:
            a = _reflected_oddly(a, axis, int(before), int(after), skipped=int(mode == "reflect"))
        elif before or after:
            a = _extended(a, axis, before, after, mode, pair)
    return a.copy()


def _constant(value: Any, dtype: np.dtype) -> Array:
    if dtype.kind in "iu":
        raise_where(~np.isfinite(traced(value)), "integers cannot be padded with NaN or an infinity")
    return traced(value).astype(dtype)


def _pairs(value: Any, rank: int) -> list[Any]:
    """The values before and after, for each axis."""
    if value is None or isinstance(value, str) or is_number(value):
        return [(value, value)] * rank
    table = np.broadcast_to(traced(value) if has_array(value) else np.asarray(value), (rank, 2))
    return [(row[0], row[1]) for row in table]


def _extended(a: Array, axis: int, before: int, after: int, mode: str, settings: Any) -> Array:
    if not a.shape[axis]:
        raise FusecValueError(f"an empty axis cannot be padded in the mode {mode!r}")
    head = _head(a, axis, int(before), mode, settings[0])
    tail = np.flip(_head(np.flip(a, axis), axis, int(after), mode, settings[1]), axis)
    return np.concatenate([head, a, tail], axis)


def _head(a: Array, axis: int, width: int, mode: str, setting: Any) -> Array:
    """What goes before the array."""
    edge, shape = sliced(a, axis, 0, 1), [*a.shape[:axis], width, *a.shape[axis + 1 :]]
    if mode == "linear_ramp":
        end = 0 if setting is None else setting
        return np.linspace(end, edge.squeeze(axis), width, endpoint=False, dtype=a.dtype, axis=axis)
    if mode in _STATISTICS:
        value = _STATISTICS[mode](sliced(a, axis, 0, known(setting, "a length")), axis, keepdims=True)  # type: ignore[operator]
        return np.broadcast_to((np.round(value) if a.dtype.kind in "iu" else value).astype(a.dtype), shape)
    return np.broadcast_to(edge, shape)  # the reflection of one element


def _reflected_oddly(a: Array, axis: int, before: int, after: int, skipped: int) -> Array:
    """Each round mirrors as many whole periods as there are, at both ends. Infinities make that order matter."""
    period = a.shape[axis] - skipped

    def head(grown: Array, width: int) -> Array:
        mirrored = np.flip(sliced(grown, axis, skipped, skipped + width), axis)
        return (2 * sliced(grown, axis, 0, 1) - mirrored).astype(a.dtype)

    while before or after:
        widest = (a.shape[axis] - skipped) // period * period
        left, right = min(before, widest), min(after, widest)
        a = np.concatenate([head(a, left), a, np.flip(head(np.flip(a, axis), right), axis)], axis)
        before, after = before - left, after - right
    return a
