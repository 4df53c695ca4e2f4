"""The functions besides `einsum` that opt_einsum, cotengra and autoray take from a module named as their backend."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.api.entry_points import einsum
from fusec.errors import FusecIndexError, FusecTypeError, FusecValueError

_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


def tensordot(a: Any, b: Any, axes: Any = 2, **settings: Any) -> Any:
    """`numpy.tensordot(a, b, axes)`, as an einsum. The other keywords are `einsum`'s."""
    a, b = _with_shape(a), _with_shape(b)
    shape_a, shape_b = a.shape, b.shape
    left, right = _paired_axes(axes, len(shape_a), len(shape_b))
    for ours, theirs in zip(left, right):
        if shape_a[ours] != shape_b[theirs]:  # an einsum would broadcast an extent of 1
            raise FusecValueError(
                f"tensordot of shapes {tuple(shape_a)} and {tuple(shape_b)}: axis {ours} of the first operand is "
                f"{shape_a[ours]}, but axis {theirs} of the second is {shape_b[theirs]}"
            )
    first = [*range(len(shape_a))]
    second = [left[right.index(axis)] if axis in right else len(first) + axis for axis in range(len(shape_b))]
    output = [label for label in first + second if label not in left]
    result = einsum(f"{_spelled(first)},{_spelled(second)}->{_spelled(output)}", a, b, **settings)
    return np.asarray(result) if issubclass(type(result), np.generic) else result  # as NumPy's, even for rank 0


def transpose(a: Any, axes: Any = None) -> Any:
    """`numpy.transpose(a, axes)`. It is a view wherever the array's library has views, since kernels read any."""
    a = _with_shape(a)
    rank = len(a.shape)
    order = [*range(rank)][::-1] if axes is None else _axis_numbers(axes, rank)
    if len(order) != rank:
        raise FusecValueError(f"{len(order)} axes cannot order an array of shape {tuple(a.shape)}")
    if hasattr(a, "permute"):  # PyTorch's `transpose` only swaps two axes
        return a.permute(order)
    if hasattr(a, "__array_namespace__") or hasattr(a, "__array_function__"):
        return a.transpose(order) if hasattr(a, "transpose") else a.__array_namespace__().permute_dims(a, (*order,))
    return einsum(f"{_spelled(range(rank))}->{_spelled(order)}", a)


def _with_shape(value: Any) -> Any:
    """A list, a number, or an array that only exports its memory, as an array that has a shape."""
    return value if hasattr(value, "shape") else einsum("...", value)


def _paired_axes(axes: Any, first_rank: int, second_rank: int) -> tuple[list[int], list[int]]:
    if not _is_sequence(axes):
        count = _whole(axes)
        if not 0 <= count <= min(first_rank, second_rank):
            raise FusecIndexError(f"tensordot cannot sum {count} axes of arrays of rank {first_rank} and {second_rank}")
        return [*range(first_rank - count, first_rank)], [*range(count)]
    if len(axes) != 2:
        raise FusecValueError(f"axes must be a count, or the axes of each of the two operands, not {len(axes)} items")
    left, right = _axis_numbers(axes[0], first_rank), _axis_numbers(axes[1], second_rank)
    if len(left) != len(right):
        raise FusecValueError(f"tensordot cannot pair {len(left)} axes with {len(right)}")
    return left, right


def _axis_numbers(axes: Any, rank: int) -> list[int]:
    """One axis or several, checked and counted from the front."""
    given = [_whole(each) for each in axes] if _is_sequence(axes) else [_whole(axes)]
    for axis in given:
        if not -rank <= axis < rank:
            raise FusecIndexError(f"axis {axis} is out of range for an array of {rank} dimension(s)")
    numbers = [axis % rank for axis in given]
    if len(set(numbers)) < len(numbers):
        raise FusecValueError(f"an axis is repeated in {given}")
    return numbers


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or (hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0)


def _whole(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise FusecTypeError(f"axes must be integers, not {type(value).__name__}") from None


def _spelled(labels: Sequence[int]) -> str:
    """Subscripts that are a string take the quickest way through `einsum`."""
    return "".join([_LETTERS[label] if label < len(_LETTERS) else chr(0x100 + label) for label in labels])
