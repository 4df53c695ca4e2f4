"""Gives successive calls different copies of their operands, so that none finds them in a cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

from fusec.benchmarking.arrays import is_array, is_dense, is_tensor
from fusec.errors import FusecValueError
from fusec.ir.integers import ceil_div

ROTATED_BYTES = 256 << 20  # over twice the largest L2 of a GPU
_MOST_COPIES = 4096


def copy_count(arguments: Sequence[Any]) -> int:
    """How many copies of the arrays among the arguments, the originals included, are too many for any cache."""
    arrays = {id(each): each for each in arguments if is_array(each)}.values()
    if not all(map(is_dense, arrays)):
        raise FusecValueError("only dense arrays can be rotated: a copy of a strided view would lie in another way")
    return min(ceil_div(ROTATED_BYTES, max(1, sum([each.nbytes for each in arrays]))), _MOST_COPIES)


def copies(arguments: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """So many lists of arguments, of which the first is the given one. An array that comes twice is copied once."""
    arrays = {id(each): each for each in arguments if is_array(each)}
    lists = [arguments]
    for _ in range(count - 1):
        copied = {key: each.clone() if is_tensor(each) else each.copy(order="K") for key, each in arrays.items()}
        lists.append([copied.get(id(each), each) for each in arguments])
    return lists


def in_turns(function: Callable[..., Any], argument_lists: Sequence[Sequence[Any]]) -> Callable[[], Any]:
    """A call that takes the next list each time. With only one, it adds nothing to the host's time."""
    calls = [partial(function, *arguments) for arguments in argument_lists]
    turns = cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()
